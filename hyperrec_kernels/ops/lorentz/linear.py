"""The hyperbolic linear map of HGCN: a matrix product in the tangent space at the origin."""

from collections.abc import Sequence
from typing import Any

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
from hyperrec_kernels.reference import lorentz as reference


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, k: Curvature = 1.0) -> Tensor:
    """y = expmap0(weight · logmap0(x)), and then expmap(y, transp0(y, bias)).

    `weight`, (m, d), and `bias`, (m,), act on space coordinates: (..., d + 1) → (..., m + 1).
    """
    checks.check_dense_tensors(x=x, weight=weight, **{} if bias is None else {"bias": bias})
    if x.dim() == 0:
        raise ValueError("x must have shape (..., d + 1), got ()")
    settings = weight, bias, *split_scalar("k", k, x)
    if x.dim() == 2:
        return _linear_op(x, *settings)
    out = _linear_op(x[None].flatten(0, -2), *settings)
    return out.view(*x.shape[:-1], out.shape[1])


def _check_arguments(
    x: Tensor, weight: Tensor, bias: Tensor | None, k: float, k_tensor: Tensor | None
) -> tuple[Any, ...]:
    checks.check_floating_dtype(x=x, weight=weight)
    checks.check_shape("weight", weight, "m", "d")
    checks.check_shape("x", x, "N", weight.shape[1] + 1)
    if bias is not None:
        checks.check_floating_dtype(x=x, bias=bias)
        checks.check_shape("bias", bias, weight.shape[0])
    return x, weight, bias, check_positive_scalar("k", k, k_tensor, x)


def _get_output_specs(x: Tensor, weight: Tensor, *_: Any) -> OutputSpecs:
    """The result; then the tangents before and after the product."""
    shape, dtype = (x.shape[0], weight.shape[0] + 1), get_compute_dtype(x)
    return [(shape, x.dtype), (x.shape, dtype), (shape, dtype)]


def _multiply_tangents(tangents: Tensor, matrix: Tensor) -> Tensor:
    """The tangents at the origin whose space coordinates are those of `tangents` times `matrix`."""
    out = native.new_empty(tangents, (len(tangents), matrix.shape[1] + 1))
    project(tangents[:, 1:], matrix, out=out[:, 1:])
    return out


def _select_output_program(hidden: Tensor, bias: Tensor | None) -> tuple[str, list[Tensor]]:
    if bias is None:
        return "expmap0", [hidden]
    tangent = hidden.new_zeros(hidden.shape[1])
    tangent[1:] = bias
    return "expmap0_biased", [hidden, tangent.expand_as(hidden)]


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, k: Curvature
) -> tuple[Tensor, Tensor, Tensor]:
    tangents = run_program("logmap0", [upcast_half(x)], k)
    hidden = _multiply_tangents(tangents, upcast_half(weight).T)
    hidden[:, 0] = 0
    return run_program(*_select_output_program(hidden, bias), k).to(x.dtype), tangents, hidden


def _compute_gradients(
    grad: Tensor,
    needs: Sequence[bool],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    k: Curvature,
    tangents: Tensor,
    hidden: Tensor,
) -> list[Tensor]:
    needs_x, needs_weight, needs_bias, needs_k = needs
    name, inputs = _select_output_program(hidden, bias)
    selection = [True, needs_k] if bias is None else [True, needs_bias, needs_k]
    grad_hidden, *others = differentiate_program(name, upcast_half(grad), inputs, k, selection)
    gradients = []
    if needs_weight:
        gradients.append(sum_products(grad_hidden[:, 1:], tangents[:, 1:]))
    if needs_bias:
        gradients.append(sum_products(hidden[:, :0], others.pop(0)[:, 1:], biased=True)[0])
    if needs_x or needs_k:
        grad_tangents = _multiply_tangents(grad_hidden, upcast_half(weight))
        grad_tangents[:, 0] = 0
        first = differentiate_program(
            "logmap0", grad_tangents, [upcast_half(x)], k, [needs_x, needs_k], overwrite_grad=True
        )
        gradients = first[:needs_x] + gradients
    gradients = [gradient.to(x.dtype) for gradient in gradients]
    return [*gradients, first[-1] + others[0]] if needs_k else gradients


_linear_op = define_fused_op(
    "lorentz_linear",
    "Tensor x, Tensor weight, Tensor? bias, float k, Tensor? k_tensor",
    check=_check_arguments,
    output_specs=_get_output_specs,
    forward=_forward,
    gradients=_compute_gradients,
    differentiable=[0, 1, 2, 4],
    reference=wrap_float64_reference(reference.linear),
    saved_count=2,
    selects_gradients=True,
)
