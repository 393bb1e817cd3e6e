"""Weights each user's items by their order in time. `Recency` has the formulas."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hyperrec_kernels.data import Dataset
from hyperrec_kernels.data.pairs import Indices
from hyperrec_kernels.ops.spmm.matmul import spmm
from hyperrec_kernels.runs.run import Recency
from hyperrec_kernels.serving.fold_in import normalize_anchors
from hyperrec_kernels.serving.host_matrix import HostMatrix
from hyperrec_kernels.sparse import Csr


def list_time_matrices(data: Dataset, *, is_refit: bool = False) -> list[HostMatrix]:
    """The training split, or all main splits, with the times of the entries as their weights."""
    matrices = []
    for name in data.list_main_split_names()[: None if is_refit else 1]:
        matrix = HostMatrix.from_torch(getattr(data, name), getattr(data, f"{name}_times"))
        shape = None if matrix.weights is None else matrix.weights.shape
        if shape != matrix.columns.shape:
            raise ValueError(
                f"{name}_times must have the shape {matrix.columns.shape}, with one time for each "
                f"interaction of {name}, got {shape}; set train_times=None to ignore the times"
            )
        matrices.append(matrix)
    return matrices


def compute_ages(time_matrices: Sequence[HostMatrix], rows: Indices) -> Indices:
    """The number of later entries in its row, for each entry of `rows` of the matrices' union.

    The result is in CSR order.
    """
    parts = [matrix.take_rows(rows) for matrix in time_matrices]
    entry_rows, columns, times = map(np.concatenate, zip(*parts, strict=True))
    if len(parts) > 1:
        order = ((entry_rows << 32) + columns).argsort(kind="stable")
        entry_rows, times = entry_rows[order], times[order]
    if len(rows) == 1:
        return len(times) - np.sort(times).searchsorted(times, "right")
    keys = (entry_rows << 32) + np.unique(times, return_inverse=True)[1]
    return np.bincount(entry_rows).cumsum()[entry_rows] - np.sort(keys).searchsorted(keys, "right")


def compute_age_factors(ages: Indices, power: float) -> NDArray[np.float32]:
    return ((1.0 + ages) ** -power).astype(np.float32)


def weight_by_age(history: Csr, ages: Indices, power: float) -> Csr:
    """`history` with each value multiplied by the factor of its entry of `ages`."""
    factors = torch.from_numpy(compute_age_factors(ages, power)).to(history.values.device)
    return history._replace(values=history.values * factors)


def compute_shifts(history: Csr, recent_history: Csr, items: Tensor, score: str) -> Tensor:
    """Each row's mean of `items` under the weights `recent_history`, minus that under `history`."""
    lengths = history.offsets.diff()

    def normalize_rows(values: Tensor) -> Tensor:
        sums = torch.segment_reduce(values.double(), "sum", lengths=lengths)
        return values / sums.repeat_interleave(lengths)

    values = normalize_rows(recent_history.values) - normalize_rows(history.values)
    matrix = history._replace(values=values.to(items.dtype)).to(items.device)
    return spmm(matrix.to_torch(), normalize_anchors(items, score))


def shift_users(
    tables: tuple[Tensor, Tensor],
    history: Csr,
    time_matrices: Sequence[HostMatrix],
    recency: Recency,
    score: str,
) -> tuple[Tensor, Tensor]:
    """A model's user and item `tables`, with each user shifted towards their recent items.

    `history` has the weights of the entries of `time_matrices`, on which the model was trained.
    """
    if not recency.shift_weight:
        return tables
    users, items = tables
    ages = compute_ages(time_matrices, np.arange(len(users)))
    shifts = compute_shifts(history, weight_by_age(history, ages, recency.power), items, score)
    return normalize_anchors(users, score) + recency.shift_weight * shifts, items
