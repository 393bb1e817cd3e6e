"""The two kernels that pass over a tall table, on checked tensors; see csrc/hyperedge/kernel.h.

Tables are (N, H, p), or (N, p) for a single head, or (B, N, H, p) for a batch. On CUDA, float64
tables and very deep projections use torch's product, which the kernels do not beat.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperrec_kernels._core import native

_MAX_CUDA_ROW_BYTES = 1024
Term = tuple[Tensor, Tensor]  # a table and its weights


def _get_table_sizes(table: Tensor) -> tuple[int, ...]:
    """(B, N, H, p)."""
    shape = table.shape
    return (1, shape[0], 1, shape[1]) if len(shape) == 2 else (1, *shape)[-4:]


def _flatten_table(table: Tensor) -> Tensor:
    """`table` as a kernel's Matrix of B · N rows and H · p columns."""
    if table.dim() < 4 and table.is_contiguous():  # a kernel reads only the first stride
        return table
    return native.as_matrix(table if table.dim() == 2 else table.flatten(-2))


def _swap_rows_and_heads(table: Tensor) -> Tensor:
    """(..., N, H, p) as (..., H, N, p), and the reverse."""
    return table if table.dim() == 2 else table.transpose(-3, -2)


def _count_slabs(backend: native.Backend, batch: int, rows: int, size: int) -> int:
    """Enough slabs to occupy the device, within a workspace of a few million elements."""
    slabs = rows // backend.get_threshold(cpu=2048 if size < 2**14 else 256, cuda=128) + 1
    if slabs == 1:
        return 1
    batch = max(batch, 1)
    if backend.is_cuda:  # a slab is summed in float32, so its length has a limit too
        return min(slabs, max(min(2048, 2**23 // (size + 1)) // batch, rows // 8192 + 1))
    limit = max(min(32, max(8, 2**18 // (size + 1))) // batch, 1)
    return 1 << min(slabs, limit).bit_length() - 1  # a power of two divides evenly among threads


def sum_products(left: Tensor, right: Tensor | None = None, *, biased: bool = False) -> Tensor:
    """Σ_n left[n,h] ⊗ right[n,h] in float64; without `right`, of `left` with itself."""
    backend = native.get_backend(left)
    if backend.is_cuda and left.dtype == torch.float64:
        return _sum_products_with_torch(left, right, biased)
    batch, rows, heads, left_width = _get_table_sizes(left)
    right_width = left_width if right is None else right.shape[-1]
    shape = (batch, heads, left_width + biased, right_width)[4 - left.dim() :]
    slabs = _count_slabs(backend, batch, rows, heads * left_width * right_width)
    out, flat = native.new_empty(left, shape, torch.float64), _flatten_table(left)
    native.launch_kernel(
        "key_value",
        left,
        left=flat,
        right=flat if right is None else _flatten_table(right),
        batch=batch,
        rows=rows,
        heads=heads,
        left_width=left_width,
        right_width=right_width,
        symmetric=right is None,
        biased=biased,
        slabs=slabs,
        slab_sums=out if slabs == 1 else native.new_empty(out, (slabs, *shape)),
        out=out,
    )
    return out


def _sum_products_with_torch(left: Tensor, right: Tensor | None, biased: bool) -> Tensor:
    if right is None:
        return symmetrize(left.T @ left, left.dtype).div_(2)
    right = _swap_rows_and_heads(right)
    out = _swap_rows_and_heads(left).mT @ right
    return torch.cat([out, right.sum(-2, keepdim=True)], -2) if biased else out


def symmetrize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """`matrix + matrix.T`, rounded to `dtype`: the gradient of xᵀx is x times this."""
    return torch.add(matrix, matrix.T, out=matrix.new_empty(matrix.shape, dtype=dtype))


def project(
    x: Tensor,
    weights: Tensor,
    *,
    second_term: Term | None = None,
    slope: float = 1.0,
    gate: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """x[n,h] @ weights[h], through a leaky ReLU. An extra last row of `weights` is a bias.

    `second_term`, a table and weights of the same shapes, is multiplied and added in the same pass.
    A batch takes neither it nor a `gate`.
    """
    (batch, rows, heads, depth), width = _get_table_sizes(x), weights.shape[-1]
    out = native.new_empty(x, (*x.shape[:-1], width)) if out is None else out
    terms = [(x, weights)] if second_term is None else [(x, weights), second_term]
    if native.get_backend(x).is_cuda and (
        x.dtype == torch.float64 or len(terms) * depth * x.itemsize > _MAX_CUDA_ROW_BYTES
    ):
        return _project_with_torch(terms, slope, gate, out)
    is_batched = x.dim() == 4
    native.launch_kernel(
        "project",
        x,
        table0=_flatten_table(x),
        weights0=weights.flatten(0, 1) if is_batched else weights,
        table1=second_term and _flatten_table(second_term[0]),
        weights1=second_term and second_term[1],
        batch=batch,
        rows=rows,
        heads=heads,
        depth=depth,
        width=width,
        biased=weights.shape[-2] > depth,
        slope=slope,
        gate=gate,
        out=out.view(batch * rows, heads * width) if is_batched else out,
    )
    return out


def _project_with_torch(
    terms: list[Term], slope: float, gate: Tensor | None, out: Tensor
) -> Tensor:
    (x, weights), *others = ((_swap_rows_and_heads(x.to(w.dtype)), w) for x, w in terms)
    is_in_place = out.dtype == x.dtype and out.dim() == 2
    result = out if is_in_place else x.new_empty(*x.shape[:-1], out.shape[-1])
    torch.matmul(x, weights[..., : x.shape[-1], :], out=result)  # autocast skips a call with `out`
    for other in others:
        (result.addmm_ if result.dim() == 2 else result.baddbmm_)(*other)
    if weights.shape[-2] > x.shape[-1]:
        result += weights[..., -1:, :]
    result = _swap_rows_and_heads(result)
    if gate is not None:
        torch.where(gate > 0, result, result * slope, out=result)
    elif slope != 1:
        F.leaky_relu(result, slope, inplace=True)
    return out if is_in_place else out.copy_(result)
