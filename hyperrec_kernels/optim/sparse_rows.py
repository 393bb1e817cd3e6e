"""Gives an optimiser step the rows that a sparse gradient holds, as dense tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.torch_internals import get_coo_arrays
from hyperrec_kernels.ops.spmm.csr_products import multiply_csr

_MAX_WORKSPACE_BYTES = 64 << 20


class Update(NamedTuple):
    """The tensors of one step. Each in `state`, but the step count, has the rows of `values`."""

    values: Tensor
    grad: Tensor
    state: dict[str, Tensor]


class Workspace:
    """CPU memory that the steps share. The page faults of a new buffer cost more than a step."""

    def __init__(self) -> None:
        self._buffers: dict[torch.dtype, Tensor] = {}

    def get_buffer(self, like: Tensor, size: int) -> Tensor:
        if not like.is_cpu or size * like.itemsize > _MAX_WORKSPACE_BYTES:
            return native.new_empty(like, (size,))
        if like.dtype not in self._buffers or len(self._buffers[like.dtype]) < size:
            self._buffers[like.dtype] = native.new_empty(like, (size + size // 8,))
        return self._buffers[like.dtype][:size]


def check_gradient_layout(grad: Tensor, is_points: bool) -> None:
    if grad.layout == torch.strided:
        return
    if not grad.is_sparse or grad.sparse_dim() != 1 or grad.dim() < 1 + is_points:
        actual = f"{grad.layout} with {grad.sparse_dim()} of {grad.dim()} dimensions sparse"
        raise TypeError(
            "a gradient must be dense, or a COO tensor of whole rows as from "
            f"nn.Embedding(sparse=True), got {actual}"
        )


def _copy_rows(table: Tensor, rows: Tensor, indices: Tensor, *, to_table: bool) -> Tensor:
    """Copy `table[indices]` into `rows`, or the reverse. Returns `rows`."""
    is_cpu = table.is_cpu and not native.get_backend(table).is_cuda
    if is_cpu and table.is_contiguous():
        sizes = {"count": len(indices), "width": table.shape[1:].numel()}
        native.launch_kernel(
            "copy_rows", table, table=table, rows=rows, indices=indices, **sizes, to_table=to_table
        )
    elif to_table:
        table.index_copy_(0, indices, rows)
    else:
        torch.index_select(table, 0, indices, out=rows)
    return rows


def _group_entries(indices: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct `indices`, and the CSR offsets and columns that list each one's positions."""
    checks.check_count("the rows of a sparse gradient", max(size, len(indices)))
    # torch does not check the indices of a sparse tensor.
    indices = checks.check_index_range("the gradient's indices", indices, size)
    keys = indices << 32 | torch.arange(len(indices), device=indices.device)
    keys.numpy().sort()  # several times faster than torch's sort, which tracks positions
    distinct, counts = (keys >> 32).unique_consecutive(return_counts=True)
    return distinct, F.pad(counts.cumsum(0), (1, 0)), (keys & 0xFFFFFFFF).int()


@contextmanager
def select_rows(update: Update, workspace: Workspace) -> Iterator[Update]:
    """Yield copies of the rows that a sparse `update.grad` holds, and then write them back."""
    size, is_cpu = len(update.values), update.values.is_cpu
    # On the CPU, summing the repeated rows into the workspace takes half the time of `coalesce`.
    (indices,), grad = get_coo_arrays(update.grad if is_cpu else update.grad.coalesce())
    checks.check_floating_dtype(parameter=update.values, grad=grad)
    if is_cpu:
        indices, offsets, positions = _group_entries(indices, size)
    tables = {"values": update.values} | update.state
    tables.pop("step", None)
    widths = [x.shape[1:].numel() for x in (grad, *tables.values())]
    sizes = [len(indices) * width for width in widths]
    sums, *buffers = workspace.get_buffer(update.values, sum(sizes)).split(sizes)
    if is_cpu:
        arrays = offsets, positions, grad.new_ones(len(grad))
        multiply_csr(
            arrays, grad.reshape(len(grad), widths[0]), out=sums.view(len(indices), widths[0])
        )
        grad = sums.view(len(indices), *grad.shape[1:])
    selected = {}
    for (name, table), buffer in zip(tables.items(), buffers, strict=True):
        checks.check_tensor_spec(name, table, (size, *table.shape[1:]), buffer.dtype, buffer)
        rows = buffer.view(len(indices), *table.shape[1:])
        selected[name] = _copy_rows(table, rows, indices, to_table=False)
    state = {name: selected.get(name, x) for name, x in update.state.items()}
    yield Update(selected["values"], grad.contiguous(), state)
    for name, table in tables.items():
        _copy_rows(table, selected[name], indices, to_table=True)
    torch.autograd.graph.increment_version(update.values)
