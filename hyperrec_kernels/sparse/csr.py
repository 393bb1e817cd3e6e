"""Sparse matrices as plain arrays, in CSR and in COO form."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hyperrec_kernels._core.dtypes import get_widest_dtype
from hyperrec_kernels._core.torch_internals import is_transformed
from hyperrec_kernels.sparse.grouping import sort_entries, transpose_csr

Shape = tuple[int, int]


def build_csr_tensor(
    offsets: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]
) -> Tensor:
    """Wrap arrays already known to be valid, without torch's notice that CSR is in beta."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        return torch.sparse_csr_tensor(
            offsets, columns, values, shape, device=values.device, check_invariants=False
        )


class Csr(NamedTuple):
    """Row offsets (int64), columns (int32, ascending and unique within a row) and values."""

    offsets: Tensor
    columns: Tensor
    values: Tensor
    shape: tuple[int, int]

    def get_row_indices(self) -> Tensor:
        """The row of each entry."""
        return expand_row_offsets(self.offsets, self.columns.shape[0])

    def take(self, rows: Tensor) -> "Csr":
        """The matrix of the given rows."""
        starts = self.offsets[rows]
        offsets = torch.nn.functional.pad((self.offsets[rows + 1] - starts).cumsum(0), (1, 0))
        shifts = (starts - offsets[:-1]).repeat_interleave(offsets.diff())
        entry_indices = shifts + torch.arange(len(shifts), device=rows.device)
        return Csr(
            offsets,
            self.columns[entry_indices],
            self.values[entry_indices],
            (len(rows), self.shape[1]),
        )

    def to(self, device: torch.device) -> "Csr":
        return Csr(
            self.offsets.to(device), self.columns.to(device), self.values.to(device), self.shape
        )

    def to_torch(self) -> Tensor:
        return build_csr_tensor(self.offsets, self.columns.long(), self.values, self.shape)


def split_csr_arrays(arrays: Sequence[Tensor]) -> list[tuple[Tensor, Tensor, Tensor]]:
    """The offsets, columns and values of each matrix, from the flat list that an op takes."""
    return list(zip(arrays[0::3], arrays[1::3], arrays[2::3], strict=True))


def expand_row_offsets(offsets: Tensor, entries: int) -> Tensor:
    """The row of each entry of a CSR matrix."""
    starts = offsets.new_zeros(entries + 1)
    return starts.index_add(0, offsets[1:], torch.ones_like(offsets[1:])).cumsum(0)[:-1]


class Entries(NamedTuple):
    """The stored entries of a matrix, in any order and possibly with duplicates."""

    rows: Tensor
    columns: Tensor
    values: Tensor
    shape: tuple[int, int]

    def nonzero(self) -> "Entries":
        mask = self.values != 0
        if mask.all():
            return self._replace(values=mask)
        return Entries(self.rows[mask], self.columns[mask], mask[mask], self.shape)

    def check(self, name: str) -> None:
        for axis, indices, size in zip(("row", "column"), self[:2], self.shape, strict=True):
            if size >= 2**31:
                raise ValueError(f"{name} may have at most 2^31 - 1 {axis}s, got {size}")
            for index in map(int, torch.aminmax(indices)) if len(indices) else ():
                if not 0 <= index < size:
                    raise IndexError(
                        f"{axis} indices of {name} must lie in [0, {size}), got {index}"
                    )

    def to_csr(self) -> Csr:
        """Entries at one position are summed."""
        rows, columns, values, shape = self
        keys = torch.add(columns.long(), rows, alpha=shape[1])
        if (keys[1:] > keys[:-1]).all():
            return Csr(_find_row_offsets(keys, shape), columns.int().contiguous(), values, shape)
        # A counting sort needs a counter for each column.
        if keys.is_cpu and shape[1] <= len(keys) < 2**31 and not is_transformed():
            offsets, columns, order = sort_entries(rows, columns, shape)
        else:
            keys, order = torch.sort(keys, stable=True)
            offsets, columns = _find_row_offsets(keys, shape), columns.int()[order]
        return _merge_repeats(Csr(offsets, columns, values.index_select(0, order), shape))

    def group_by_row(self) -> Csr:
        """Checked entries with constant floating-point values, for a product.

        It takes one counting sort, and leaves the columns of a row unsorted and repeated.
        """
        labels = self.columns.long().contiguous()
        offsets, columns, values = transpose_csr(
            self.rows, self.shape[0], self.values, labels=labels
        )
        return Csr(offsets, columns, values, self.shape)


def _find_row_offsets(sorted_keys: Tensor, shape: Shape) -> Tensor:
    bounds = torch.arange(shape[0] + 1, device=sorted_keys.device) * shape[1]
    return torch.searchsorted(sorted_keys, bounds)


def _merge_repeats(matrix: Csr) -> Csr:
    """Sum the entries at one position, which must be consecutive."""
    offsets, columns, values, shape = matrix
    is_start = torch.nn.functional.pad(columns[1:] != columns[:-1], (1, 1)).index_fill_(
        0, offsets, True
    )
    if is_start.all():
        return matrix
    starts = is_start.nonzero()[:, 0]
    sums = torch.segment_reduce(values.to(get_widest_dtype(values)), "sum", lengths=starts.diff())
    may_overflow = not values.is_floating_point() and values.dtype != torch.bool
    values = sums.to(torch.int64 if may_overflow else values.dtype)
    return Csr(
        torch.searchsorted(starts, offsets), columns.index_select(0, starts[:-1]), values, shape
    )
