"""Row selection and squared norms, with gradients that take one pass in a fixed order."""

import torch
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.dtypes import get_compute_dtype
from hyperrec_kernels._core.library import define_fused_op, define_op
from hyperrec_kernels._core.reductions import sum_reproducibly
from hyperrec_kernels.ops.spmm.csr_products import scatter_add_rows


def gather_rows(table: Tensor, indices: Tensor, name: str = "indices") -> Tensor:
    """`table[indices]`. `name` is the name of `indices` in error messages."""
    checks.check_dense_tensors(table=table)
    return _gather_op(table, indices, name)


def compact_rows(table: Tensor, *indices: Tensor, name: str = "indices") -> tuple[Tensor, ...]:
    """An equivalent table and indices, with only the indexed rows if they are fewer.

    With several index tensors, equal indices stay equal: `ranking_loss` compares them.
    """
    sizes = [index.numel() for index in indices]
    if sum(sizes) >= table.shape[0]:
        return table, *indices
    flat = torch.cat([index.flatten() for index in indices])
    rows, positions = gather_rows(table, flat, name), torch.arange(sum(sizes), device=table.device)
    if len(indices) > 1:
        flat, last_positions = flat.long(), positions.new_zeros(table.shape[0])
        positions = last_positions.scatter_reduce_(0, flat, positions, "amax").gather(0, flat)
    parts = zip(positions.split(sizes), indices, strict=True)
    return rows, *(part.view(index.shape) for part, index in parts)


def _check_arguments(table: Tensor, indices: Tensor, name: str) -> tuple[Tensor, Tensor, str]:
    checks.check_floating_dtype(table=table)
    checks.check_shape("table", table, "N", "d")
    checks.check_index_dtype(table, **{name: indices})
    checks.check_shape(name, indices, "B")
    return (
        table,
        checks.check_index_range(
            name, indices, checks.check_count("the rows of table", len(table))
        ),
        name,
    )


def _select_rows(table: Tensor, indices: Tensor, name: str) -> Tensor:
    out = native.new_empty(table, (indices.shape[0], table.shape[1]))
    return torch.index_select(table, 0, indices, out=out)


_gather_op = define_fused_op(
    "gather",
    "Tensor table, Tensor indices, str name",
    check=_check_arguments,
    output_specs=lambda table, indices, _: [((indices.shape[0], table.shape[1]), table.dtype)],
    forward=_select_rows,
    gradients=lambda grad, table, indices, _: [scatter_add_rows(grad, indices, table.shape[0])],
    differentiable=[0],
    reference=lambda table, indices, _: table.index_select(0, indices),
)


def _compute_squared_norm(table: Tensor) -> Tensor:
    checks.check_floating_dtype(table=table)
    checks.check_shape("table", table, "N", "d")
    return sum_reproducibly(
        torch.linalg.vector_norm(table, dim=1, dtype=get_compute_dtype(table)).square()
    )


squared_norm = define_op(
    "squared_norm(Tensor table) -> Tensor",
    _compute_squared_norm,
    lambda table: table.new_empty((), dtype=get_compute_dtype(table)),
    backward=lambda grad, needs, table: {0: table * (2 * grad)},
    reference=lambda table: table.square().sum(),
)
