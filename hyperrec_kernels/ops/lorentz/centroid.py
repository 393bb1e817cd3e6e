"""Lorentz centroids: weighted sums of points, scaled back onto the hyperboloid.

The Lorentz norm of a sum cancels by cosh²(r), for a centroid at radius r. So the CPU keeps a
float32 sum only if every centroid is near the origin, and otherwise repeats it in float64. CUDA,
where that test would wait for the device, always sums in float64.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.dtypes import Curvature, get_compute_dtype, upcast_half
from hyperrec_kernels._core.library import OutputSpecs, define_fused_op
from hyperrec_kernels._core.scalars import check_positive_scalar, split_scalar
from hyperrec_kernels.ops.hyperedge.dense import project, sum_products
from hyperrec_kernels.ops.lorentz.programs import (
    differentiate_program,
    run_program,
    wrap_float64_reference,
)
from hyperrec_kernels.ops.product.matmul import multiply_without_autograd
from hyperrec_kernels.ops.sddmm.products import compute_values_gradient
from hyperrec_kernels.ops.spmm.csr_products import multiply_csr
from hyperrec_kernels.ops.spmm.matmul import (
    TRANSPOSE_SCHEMA,
    StoredTranspose,
    check_csr_arrays,
    get_transpose,
    read_operands,
)
from hyperrec_kernels.reference import lorentz as reference
from hyperrec_kernels.reference import sparse as sparse_reference
from hyperrec_kernels.sparse import Sparse

_MAX_FLOAT32_COSH = 2.5  # at radius 1.57, where the sum's rounding error grows 6 times


def centroid(x: Tensor, weights: Tensor | Sparse, *, k: Curvature = 1.0) -> Tensor:
    """The points √k s / √(-⟨s,s⟩) with s = weights @ x: (N, d + 1) and (M, N) → (M, d + 1).

    `weights` is a dense tensor or any sparse argument, and is differentiable. Its entries must not
    be negative, and its rows need not sum to 1. A row of zeros gives the origin.
    """
    checks.check_dense_tensors(x=x)
    curvature = split_scalar("k", k, x)
    if reference.is_dense_matrix(weights):
        weights = reference.convert_integer_weights(weights, get_compute_dtype(x))
        return _centroid_op(x, weights, None, None, None, None, None, *curvature)
    (offsets, columns, values), stored = read_operands(weights, x)
    return _centroid_op(x, values, offsets, columns, *stored, *curvature)


class _Weights(NamedTuple):
    """A dense matrix in `values`, or the arrays of a sparse one."""

    values: Tensor
    offsets: Tensor | None
    columns: Tensor | None
    stored: StoredTranspose

    def is_tall(self) -> bool:
        """Whether a dense matrix suits the kernels for tall tables."""
        return self.values.shape[0] > 4 * self.values.shape[1] > 0

    def multiply(self, x: Tensor) -> Tensor:
        values = self.values.to(x.dtype)
        if self.offsets is None or self.columns is None:
            return project(values, x) if self.is_tall() else multiply_without_autograd(values, x)
        return multiply_csr((self.offsets, self.columns, values), x)

    def multiply_transposed(self, grad: Tensor, size: int) -> Tensor:
        values = self.values.to(grad.dtype)
        if self.offsets is None or self.columns is None:
            if self.is_tall():
                return sum_products(values, grad).to(grad.dtype)
            return multiply_without_autograd(values.T, grad)
        arrays = get_transpose((self.offsets, self.columns, values), size, self.stored)
        checks.check_shape("transposed_offsets", arrays[0], size + 1)
        return multiply_csr(check_csr_arrays(arrays[0], arrays[1], arrays[2], grad), grad)

    def compute_gradient(self, grad: Tensor, x: Tensor) -> Tensor:
        if self.offsets is None or self.columns is None:
            multiply = project if self.is_tall() else multiply_without_autograd
            return multiply(grad, x.T).to(self.values.dtype)
        return compute_values_gradient(grad, x, self.offsets, self.columns).to(self.values.dtype)


def _check_arguments(
    x: Tensor, weights: Tensor, offsets: Tensor | None, columns: Tensor | None, *rest: Any
) -> tuple[Any, ...]:
    checks.check_floating_dtype(x=x)
    if x.dim() != 2 or x.shape[1] == 0:
        raise ValueError(f"x must have shape (N, d + 1), got {tuple(x.shape)}")
    checks.check_weight_dtype("x", x, weights=weights)
    if offsets is not None and columns is not None:
        offsets, columns, weights = check_csr_arrays(offsets, columns, weights, x)
    elif offsets is not None or columns is not None:
        raise ValueError("offsets and columns must be given together, got only one")
    else:
        checks.check_shape("weights", weights, "M", x.shape[0])
    *stored, k, k_tensor = rest
    return x, weights, offsets, columns, stored, check_positive_scalar("k", k, k_tensor, x)


def _get_output_specs(x: Tensor, weights: Tensor, offsets: Tensor | None, *_: Any) -> OutputSpecs:
    """The result; then the sums, and whether those are accurate enough for the backward pass."""
    shape = weights.shape[0] if offsets is None else offsets.shape[0] - 1, x.shape[1]
    return [(shape, x.dtype), (shape, get_compute_dtype(x)), ((), torch.bool)]


def _to_float64(x: Tensor, k: Curvature) -> tuple[Tensor, Curvature]:
    return native.new_empty(x, x.shape, torch.float64).copy_(x), (
        k.double() if isinstance(k, Tensor) else k
    )


def _compute_centroids(x: Tensor, k: Curvature, weights: _Weights) -> tuple[Tensor, Tensor]:
    points = run_program("projx", [x], k)
    sums = weights.multiply(points)
    out = points if points.shape == sums.shape else None
    return run_program("normalize_timelike", [sums], k, out), sums


def _forward(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    weights, k = _Weights(*arguments[:4]), arguments[4]
    is_accurate = x.dtype == torch.float64
    if is_accurate or not native.get_backend(x).is_cuda:
        out, sums = _compute_centroids(upcast_half(x), k, weights)
        is_accurate = (
            is_accurate or len(out) == 0 or bool(out[:, 0].amax() <= _MAX_FLOAT32_COSH * k**0.5)
        )
    if not is_accurate:
        out, sums = _compute_centroids(*_to_float64(x, k), weights)
    return (
        out.to(x.dtype),
        sums.to(get_compute_dtype(x)),
        x.new_full((), is_accurate, dtype=torch.bool),
    )


def _compute_gradients(
    grad: Tensor, needs: Sequence[bool], x: Tensor, *arguments: Any
) -> list[Tensor]:
    weights, (k, sums, is_accurate) = _Weights(*arguments[:4]), arguments[4:]
    needs_x, needs_weights, needs_k = needs
    can_reuse_sums = x.dtype == torch.float64 or (
        not native.get_backend(x).is_cuda and bool(is_accurate)
    )
    wide_x, k = (upcast_half(x), k) if can_reuse_sums else _to_float64(x, k)
    if needs_weights or not can_reuse_sums:
        points = run_program("projx", [wide_x], k)
        sums = sums if can_reuse_sums else weights.multiply(points)
    grad_sums, *k_terms = differentiate_program(
        "normalize_timelike", grad.to(sums.dtype), [sums], k, [True, needs_k]
    )
    gradients = [weights.compute_gradient(grad_sums, points)] if needs_weights else []
    if needs_x or needs_k:
        grad_points = weights.multiply_transposed(grad_sums, len(x))
        first = differentiate_program(
            "projx", grad_points, [wide_x], k, [needs_x, needs_k], overwrite_grad=True
        )
        gradients = [gradient.to(x.dtype) for gradient in first[:needs_x]] + gradients
    return [*gradients, (first[-1] + k_terms[0]).to(get_compute_dtype(x))] if needs_k else gradients


def _run_reference(
    x: Tensor, weights: Tensor, offsets: Tensor | None, columns: Tensor, *_: Any, k: Curvature
) -> Tensor:
    if offsets is None:
        return reference.centroid(x, weights, k=k)
    sums = sparse_reference.multiply_csr(offsets, columns, weights, reference.projx(x, k=k))
    return reference.normalize_timelike(sums, k)


_centroid_op = define_fused_op(
    "lorentz_centroid",
    f"Tensor x, Tensor weights, Tensor? offsets, Tensor? columns, {TRANSPOSE_SCHEMA}, "
    "float k, Tensor? k_tensor",
    check=_check_arguments,
    output_specs=_get_output_specs,
    forward=_forward,
    gradients=_compute_gradients,
    differentiable=[0, 1, 8],
    reference=wrap_float64_reference(_run_reference),
    saved_count=2,
    selects_gradients=True,
)
