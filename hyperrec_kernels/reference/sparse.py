"""Sparse products in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hyperrec_kernels.sparse import Sparse, expand_row_offsets, infer_square_shape, to_csr, view_csr


def multiply_csr(offsets: Tensor, columns: Tensor, values: Tensor, x: Tensor) -> Tensor:
    """`a @ x` from the arrays of `a`, in a form that every kind of autograd can differentiate."""
    out = x.new_zeros(offsets.shape[0] - 1, *x.shape[1:])
    rows = expand_row_offsets(offsets.long(), columns.shape[0])
    return out.index_add(0, rows, values[..., None] * x.index_select(0, columns))


def compute_edge_dots(offsets: Tensor, columns: Tensor, left: Tensor, right: Tensor) -> Tensor:
    rows = expand_row_offsets(offsets.long(), columns.shape[0])
    return (left.index_select(0, rows) * right.index_select(0, columns)).sum(-1)


def compute_row_softmax(offsets: Tensor, scores: Tensor) -> Tensor:
    rows = expand_row_offsets(offsets.long(), scores.shape[0])
    shape = offsets.shape[0] - 1, *scores.shape[1:]
    # A finite maximum gives zeros, and not NaN, for a row in which every score is -inf.
    maxima = scores.new_full(shape, torch.finfo(scores.dtype).min)
    index = (rows if scores.dim() == 1 else rows[:, None]).expand_as(scores)
    maxima = maxima.scatter_reduce(0, index, scores.detach(), "amax")
    weights = (scores - maxima.index_select(0, rows)).exp()
    totals = scores.new_zeros(shape).index_add(0, rows, weights)
    return weights / totals.where(totals != 0, 1).index_select(0, rows)


def apply_csr_polynomial(
    offsets: Tensor, columns: Tensor, values: Tensor, x: Tensor, weights: Tensor
) -> Tensor:
    total = weights[0] * x
    for weight in weights[1:]:
        x = multiply_csr(offsets, columns, values, x)
        total = total + weight * x
    return total


def spmm(a: Sparse, x: Tensor, *, values: Tensor | None = None) -> Tensor:
    offsets, columns, stored_values, _ = view_csr(a, (len(x), len(x)), x.device).to(x.device)
    return multiply_csr(offsets, columns, (stored_values if values is None else values).to(x), x)


def sddmm(a: Sparse, left: Tensor, right: Tensor) -> Tensor:
    offsets, columns, _, _ = view_csr(a, (len(left), len(right)), left.device).to(left.device)
    return compute_edge_dots(offsets, columns, left, right)


def edge_softmax(a: Sparse, scores: Tensor) -> Tensor:
    offsets = view_csr(a, infer_square_shape(a), scores.device).offsets
    return compute_row_softmax(offsets.to(scores.device), scores)


def propagate(
    a: Sparse,
    x: Tensor,
    weights: Tensor | Sequence[float],
    *,
    wanted: Tensor | None = None,
    noise: float = 0.0,
    return_layers: bool = False,
) -> Tensor | tuple[Tensor, list[Tensor]]:
    offsets, columns, values, _ = to_csr(a, shape=(len(x), len(x))).to(x.device)
    weights, layers = torch.as_tensor(weights, dtype=x.dtype, device=x.device), [x]
    total = weights[0] * x
    for weight in weights[1:]:
        x = multiply_csr(offsets, columns, values.to(x), x)
        if noise:
            x = x + noise * x.sign() * torch.nn.functional.normalize(torch.rand_like(x))
        total = total + weight * x
        layers.append(x)
    total = total if wanted is None else total.where(wanted[:, None], 0)
    return (total, layers) if return_layers else total
