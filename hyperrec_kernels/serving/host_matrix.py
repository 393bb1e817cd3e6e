"""Rows of the interaction matrices, selected on the host at a cost that only those rows set.

NumPy is used because a call on a few rows costs a fraction of torch's dispatch.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hyperrec_kernels.data.pairs import Indices
from hyperrec_kernels.sparse import Csr, Shape

_CPU = torch.device("cpu")


class HostEntries(NamedTuple):
    """Entries of a matrix. `weights` is None if all are 1."""

    rows: Indices
    columns: Indices
    weights: NDArray[Any] | None = None

    def select(self, mask: NDArray[np.bool_]) -> "HostEntries":
        weights = None if self.weights is None else self.weights[mask]
        return HostEntries(self.rows[mask], self.columns[mask], weights)

    def to_csr(self, shape: Shape, device: torch.device) -> Csr:
        """The matrix, with float32 values, of entries that are in CSR order."""
        offsets = self.rows.searchsorted(np.arange(shape[0] + 1))
        # The remainder keeps the columns of a damaged file within the bounds that kernels assume.
        columns = (self.columns % max(shape[1], 1)).astype(np.int32, copy=False)
        values = np.ones(len(columns), np.float32) if self.weights is None else self.weights
        arrays = offsets, columns, values.astype(np.float32, copy=False)
        offset_tensor, column_tensor, value_tensor = (to_tensor(x, device) for x in arrays)
        return Csr(offset_tensor, column_tensor, value_tensor, shape)


_NO_ENTRIES = HostEntries(np.empty(0, np.int64), np.empty(0, np.int64))


class HostMatrix(NamedTuple):
    """The arrays of a CSR matrix. They share memory with a tensor that is on the CPU."""

    offsets: Indices
    columns: Indices
    weights: NDArray[Any] | None = None

    @staticmethod
    def from_torch(matrix: Tensor, weights: Tensor | None = None) -> "HostMatrix":
        offsets, columns = (
            x.numpy(force=True) for x in (matrix.crow_indices(), matrix.col_indices())
        )
        return HostMatrix(offsets, columns, None if weights is None else weights.numpy(force=True))

    @staticmethod
    def from_flat_indices(flat_indices: Iterable[int], shape: Shape) -> "HostMatrix":
        """The matrix with an entry at each `row · shape[1] + column`."""
        keys = np.sort(np.fromiter(flat_indices, np.int64))
        return HostMatrix(keys.searchsorted(np.arange(shape[0] + 1) * shape[1]), keys % shape[1])

    def count_entries(self, rows: Indices) -> Indices:
        return self.offsets[rows + 1] - self.offsets[rows]

    def take_rows(self, rows: Indices) -> HostEntries:
        """The entries of `rows`. An entry's row in the result is its index in `rows`."""
        indices: slice | Indices
        if len(rows) == 1:
            indices = slice(self.offsets[row := int(rows[0])], self.offsets[row + 1])
            new_rows = np.zeros(len(self.columns[indices]), np.int64)
        else:
            counts = self.count_entries(rows)
            new_rows = np.arange(len(rows)).repeat(counts)
            shifts = self.offsets[rows + 1] - counts.cumsum()
            indices = shifts[new_rows] + np.arange(len(new_rows))
        weights = None if self.weights is None else self.weights[indices]
        return HostEntries(new_rows, self.columns[indices], weights)


def count_degrees(parts: list[HostMatrix], width: int) -> tuple[Indices, Indices]:
    """The number of entries in each row and in each column of the disjoint `parts` together."""
    row_counts = np.sum([np.diff(x.offsets) for x in parts], 0)
    return row_counts, np.sum([np.bincount(x.columns, minlength=width) for x in parts], 0)


def to_tensor(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device == _CPU else tensor.to(device)


def sort_entries(parts: Sequence[HostEntries]) -> HostEntries:
    """The union of `parts` in CSR order. The weights of a repeated entry are summed."""
    keys = np.concatenate([_NO_ENTRIES.rows, *((x.rows << 32) + x.columns for x in parts)])
    weights = None
    if all(x.weights is None for x in parts):
        keys.sort(kind="stable")
    else:
        order = keys.argsort(kind="stable")
        values = [np.ones(len(x.rows)) if x.weights is None else x.weights for x in parts]
        keys, weights = keys[order], np.concatenate(values, dtype=np.float32)[order]
    if not (is_new := keys[1:] != keys[:-1]).all():
        starts = np.flatnonzero(np.append(True, is_new))
        with np.errstate(over="ignore"):
            keys, weights = (
                keys[starts],
                None if weights is None else np.add.reduceat(weights, starts),
            )
    return HostEntries(keys >> 32, keys & 0xFFFFFFFF, weights)


def merge_entries(parts: Sequence[HostEntries]) -> HostEntries:
    """`sort_entries` for parts that are each in CSR order, with no repeated entry."""
    parts = [x for x in parts if len(x.rows)]
    return sort_entries(parts) if len(parts) > 1 else parts[0] if parts else _NO_ENTRIES
