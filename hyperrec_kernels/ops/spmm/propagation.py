"""Polynomials of sparse matrices, with each hop's scaling and sum inside its product."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.checks import Indices
from hyperrec_kernels._core.dtypes import get_compute_dtype, is_autocast_enabled, upcast_half
from hyperrec_kernels._core.library import define_op
from hyperrec_kernels._core.reductions import sum_reproducibly
from hyperrec_kernels.ops.ranking.scores import pair_products
from hyperrec_kernels.ops.sddmm.products import compute_values_gradient
from hyperrec_kernels.ops.spmm.csr_products import CsrArrays, multiply_csr
from hyperrec_kernels.ops.spmm.matmul import (
    CSR_SCHEMA,
    NOT_STORED,
    TRANSPOSE_SCHEMA,
    StoredTranspose,
    check_csr_arrays,
    get_transpose,
    read_operands,
    spmm_op,
)
from hyperrec_kernels.reference import sparse as reference
from hyperrec_kernels.sparse import Sparse, get_arrays, split_csr_arrays

Weights = Tensor | Sequence[float]


@overload
def propagate(
    a: Sparse,
    x: Tensor,
    weights: Weights,
    *,
    wanted: Indices | None = None,
    noise: float = 0.0,
    return_layers: Literal[False] = False,
) -> Tensor: ...
@overload
def propagate(
    a: Sparse,
    x: Tensor,
    weights: Weights,
    *,
    wanted: Indices | None = None,
    noise: float = 0.0,
    return_layers: Literal[True],
) -> tuple[Tensor, list[Tensor]]: ...
def propagate(
    a: Sparse,
    x: Tensor,
    weights: Weights,
    *,
    wanted: Indices | None = None,
    noise: float = 0.0,
    return_layers: bool = False,
) -> Tensor | tuple[Tensor, list[Tensor]]:
    """`Σ_l weights[l] · aˡ x` from l = 0, for a square `a`, differentiable in `x` and `weights`.

    `wanted`, a bool for each row, makes the other rows zero and skips their last hop.

    `noise` is SimGCL's ε: after each hop, every row gains a vector of that norm, whose elements
    are uniform draws with the signs of the row's own. With `return_layers` the result is the sum
    and the list of its unweighted terms, `x` first, whose rows `wanted` does not mask.
    """
    checks.check_numbers(noise=noise)
    if not 0 <= noise < math.inf:
        raise ValueError(f"noise must be non-negative and finite, got {noise}")
    arrays, stored = read_operands(a, x)
    if arrays[0].shape[0] - 1 != x.shape[0]:
        raise ValueError(f"a must be square, got shape {(arrays[0].shape[0] - 1, x.shape[0])}")
    if not isinstance(weights, Tensor):
        # Filled one by one, since a copy from the host would synchronise with a GPU.
        weight_list, weights = weights, x.new_empty(len(weights), dtype=get_compute_dtype(x))
        for hop, weight in enumerate(weight_list):
            weights[hop].fill_(weight)
    mask = [] if wanted is None else [checks.convert_indices(wanted, x)]
    if noise or return_layers:
        if is_autocast_enabled(x):
            x, weights = upcast_half(x), upcast_half(weights)
        _check_weights(x, weights, *mask)
        layers = _compute_layers(arrays, stored, x, len(weights) - 1, noise)
        total = _sum_layers(layers, upcast_half(weights))
        total = _mask_rows(total, *mask) if mask else total
        return (total, layers) if return_layers else total
    if not mask:
        return _propagate_op(*arrays, x, weights, *stored)
    return _masked_propagate_op(*arrays, x, weights, *stored, *mask, False)


def _compute_layers(
    arrays: CsrArrays, stored: StoredTranspose, x: Tensor, hop_count: int, noise: float
) -> list[Tensor]:
    layers = [x]
    for _ in range(hop_count):
        x = spmm_op(*arrays, x, *stored)
        if noise:
            draws = torch.rand_like(x, dtype=get_compute_dtype(x))
            norms = torch.linalg.vector_norm(draws, dim=1, keepdim=True).clamp_(min=1e-12)
            x = x.addcmul(draws.div_(norms), x.detach().sign(), value=noise).to(x.dtype)
        layers.append(x)
    return layers


def _sum_layers(layers: Sequence[Tensor], weights: Tensor) -> Tensor:
    total = weights[0] * upcast_half(layers[0])
    for hop in range(1, len(layers)):
        total = total.addcmul(layers[hop], weights[hop])
    return total.to(layers[0].dtype)


def propagate_channels(channels: Iterable[Any], x: Tensor, weights: Tensor) -> Tensor:
    """`Σ_c propagate(channels[c], x, weights[c])` over `SparseMatrix` channels, in one table."""
    checks.check_dense_tensors(x=x, weights=weights)
    arrays = [get_arrays(channel) for channel in channels]
    if any(values.requires_grad for _, _, values, *_ in arrays):
        raise ValueError("the channels' values must be constants, got some that require a gradient")
    forward, transpose = ([a for channel in arrays for a in channel[i : i + 3]] for i in (0, 3))
    return _channels_op(x, weights, forward, transpose)


def _mask_rows(x: Tensor, rows: Tensor) -> Tensor:
    return x.where(rows[:, None], 0)


def _check_arguments(
    offsets: Tensor, columns: Tensor, values: Tensor, x: Tensor, weights: Tensor, *rest: Any
) -> CsrArrays:
    arrays = check_csr_arrays(offsets, columns, values, x)
    checks.check_shape("offsets", offsets, x.shape[0] + 1)
    _check_weights(x, weights, *rest[3:4])
    return arrays


def _check_weights(x: Tensor, weights: Tensor, mask: Tensor | None = None) -> None:
    checks.check_weight_dtype("x", x, weights=weights)
    if weights.dim() != 1 or len(weights) == 0:
        raise ValueError(f"weights must have shape (hops + 1,), got {tuple(weights.shape)}")
    if mask is not None:
        checks.check_tensor_spec("wanted", mask, x.shape[:1], torch.bool, x)


def _evaluate_horner(*arguments: Any) -> Tensor:
    """Given a mask, it zeroes the result's other rows or, if `of_input`, those of x."""
    arrays, (x, weights) = _check_arguments(*arguments), arguments[3:5]
    mask, of_input = arguments[8:] or (None, False)
    *scales, highest = upcast_half(weights).unbind()
    if mask is not None:
        mask = mask.contiguous()
        scales = [mask * scale for scale in scales] if of_input else scales
    if not scales:
        return (highest * (x if mask is None else _mask_rows(x, mask))).contiguous()
    total = x = native.as_matrix(x)
    for hop in reversed(range(len(scales))):
        first = hop == len(scales) - 1
        total = multiply_csr(
            arrays,
            total,
            scale=highest if first else 1.0,
            addend=x,
            addend_scale=scales[hop],
            row_mask=mask if hop == 0 and not of_input else None,
            column_mask=mask if first and of_input else None,
        )
    return total


def _backward(
    grad: Tensor,
    needs: Sequence[bool],
    offsets: Tensor,
    columns: Tensor,
    values: Tensor,
    x: Tensor,
    weights: Tensor,
    *rest: Any,
) -> dict[int, Tensor | None]:
    arrays, (mask, of_input) = (offsets, columns, values), rest[3:] or (None, False)
    transpose = get_transpose(arrays, x.shape[0], rest[:3])
    if not (needs[2] or needs[4]):
        if mask is None:
            return {3: _propagate_op(*transpose, grad, weights, *NOT_STORED)}
        return {3: _masked_propagate_op(*transpose, grad, weights, *NOT_STORED, mask, not of_input)}
    if mask is not None:
        grad, x = (grad, _mask_rows(x, mask)) if of_input else (_mask_rows(grad, mask), x)
    grad_x, grad_weights = _channels_backward_op(grad, x, weights[None], list(transpose))
    gradients: dict[int, Tensor | None] = {
        3: _mask_rows(grad_x, mask) if of_input else grad_x,
        4: grad_weights[0],
    }
    if needs[2]:
        grad_values = torch.zeros_like(values, dtype=get_compute_dtype(x))
        for hop in range(1, len(weights)):
            grad = spmm_op(*transpose, grad, *NOT_STORED) if hop > 1 else grad
            inner = _propagate_op(*arrays, x, weights[hop:], *NOT_STORED)
            grad_values += compute_values_gradient(grad, inner, offsets, columns)
        gradients[2] = grad_values.to(values.dtype)
    return gradients


def _run_masked_reference(
    offsets: Tensor, columns: Tensor, values: Tensor, x: Tensor, *rest: Any
) -> Tensor:
    weights, *_, mask, of_input = rest
    if of_input:
        return reference.apply_csr_polynomial(
            offsets, columns, values, _mask_rows(x, mask), weights
        )
    return _mask_rows(reference.apply_csr_polynomial(offsets, columns, values, x, weights), mask)


_SIGNATURE = f"{CSR_SCHEMA}, Tensor x, Tensor weights, {TRANSPOSE_SCHEMA}"
_MASKED_SIGNATURE = f"{_SIGNATURE}, Tensor mask, bool of_input"
_propagate_op, _masked_propagate_op = (
    define_op(
        schema,
        _evaluate_horner,
        lambda offsets, columns, values, x, *_: x.new_empty(x.shape),
        backward=_backward,
        reference=reference_function,
        check=_check_arguments,
    )
    for schema, reference_function in {
        f"propagate({_SIGNATURE}) -> Tensor": lambda *a: reference.apply_csr_polynomial(*a[:5]),
        f"propagate_some({_MASKED_SIGNATURE}) -> Tensor": _run_masked_reference,
    }.items()
)


def _check_channels(x: Tensor, weights: Tensor, arrays: Sequence[Tensor]) -> list[CsrArrays]:
    checks.check_floating_dtype(x=x)
    checks.check_weight_dtype("x", x, weights=weights)
    checks.check_shape("weights", weights, "channels", "hops + 1")
    if len(arrays) != 3 * len(weights) or weights.numel() == 0:
        actual = f"{len(arrays)} and shape {tuple(weights.shape)}"
        raise ValueError(f"there must be three arrays for each row of weights, got {actual}")
    channels = [check_csr_arrays(*triple, x) for triple in split_csr_arrays(arrays)]
    for offsets, _, _ in channels:
        checks.check_shape("offsets", offsets, x.shape[0] + 1)
    return channels


def _sum_powers(
    x: Tensor, weights: Tensor, arrays: Sequence[Tensor], dot_operand: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Σ weights[c,l] · a_cˡ x, and `dot_operand` · a_cˡ x row by row, for each l > 0."""
    channels, x, weights = (
        _check_channels(x, weights, arrays),
        native.as_matrix(x),
        upcast_half(weights),
    )
    hops, total, scale = weights.shape[1] - 1, x, weights[:, 0].sum()
    dots = weights.new_zeros(len(channels), hops, 0 if dot_operand is None else len(x))
    if hops == 0:
        return (scale * x).contiguous(), dots
    out, one = native.new_empty(x, x.shape), scale.new_ones(())
    powers = [native.new_empty(x, x.shape) for _ in range(min(hops - 1, 2))]
    for c, channel in enumerate(channels):
        source = x
        for hop in range(hops):
            product = powers[hop % 2] if hop + 1 < hops else None
            sums = {"addend": total, "addend_scale": scale, "out": out, "product": product}
            if dot_operand is not None:
                sums |= {"dot_operand": dot_operand, "dots": dots[c, hop]}
            multiply_csr(channel, source, scale=weights[c, hop + 1], **sums)
            total, scale, source = out, one, x if product is None else product
    return out, dots


def _compute_channel_gradients(
    grad: Tensor, x: Tensor, weights: Tensor, transpose: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    checks.check_tensor_spec("x", x, grad.shape, grad.dtype, grad)
    grad_x, dots = _sum_powers(grad, weights, transpose, native.as_matrix(x))
    rows = torch.arange(len(x), device=x.device)
    first_column = sum_reproducibly(pair_products(grad, x, rows, rows)).expand(len(weights), 1)
    return grad_x, torch.cat([first_column, sum_reproducibly(dots)], 1).to(weights.dtype)


def _run_channels_reference(
    x: Tensor, weights: Tensor, arrays: Sequence[Tensor], _: object
) -> Tensor:
    terms = [
        reference.apply_csr_polynomial(offsets, columns, values.to(x.dtype), x, row)
        for (offsets, columns, values), row in zip(split_csr_arrays(arrays), weights, strict=True)
    ]
    return sum(terms[1:], terms[0])


_channels_backward_op = define_op(
    "propagate_channels_backward(Tensor grad, Tensor x, Tensor weights, Tensor[] transposed) "
    "-> (Tensor, Tensor)",
    _compute_channel_gradients,
    lambda grad, x, weights, _: (x.new_empty(x.shape), weights.new_empty(weights.shape)),
    autocast=False,
)
_channels_op = define_op(
    "propagate_channels(Tensor x, Tensor weights, Tensor[] arrays, Tensor[] transposed) -> Tensor",
    lambda x, weights, arrays, _: _sum_powers(x, weights, arrays)[0],
    lambda x, *_: x.new_empty(x.shape),
    backward=lambda grad, needs, x, weights, _, transpose: dict(
        enumerate(_channels_backward_op(grad, x, weights, transpose))
    ),
    reference=_run_channels_reference,
    check=lambda x, weights, arrays, _: _check_channels(x, weights, arrays),
)
