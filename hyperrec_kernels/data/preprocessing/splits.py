"""Splits the main data into training, validation and test data."""

import numpy as np

from hyperrec_kernels.data.messages import DataError, format_count, note_count
from hyperrec_kernels.data.pairs import Indices, Numbers
from hyperrec_kernels.data.preprocessing.matrices import Matrix
from hyperrec_kernels.data.preprocessing.times import argsort_stable

_SPLIT_DIVISOR = 10  # each held-out split gets a tenth


def split_interactions(
    name: str,
    matrix: Matrix,
    times: Numbers | None,
    held_out_count: int,
    split: str | None,
    seed: int,
    notes: list[str],
) -> list[Matrix]:
    """The training matrix, then `held_out_count` matrices of held-out entries, the latest last.

    `times` has one value for each entry. Sampling is over the sorted entries, so it is independent
    of the order of the input rows. Without `split`, data with times is split by time.
    """
    if split == "none":
        return [matrix, *(type(matrix)(matrix.shape, dtype=bool) for _ in range(held_out_count))]
    if not held_out_count:
        if split not in (None, "random"):
            notes.append(f"{name}: not split, as validation and test data were both given.")
        return [matrix]
    degrees = np.diff(matrix.indptr)
    if split is None and times is not None:
        split = "latest" if degrees.max() > held_out_count else "time"
        notes.append(f"{name}: has times, so the latest rows are held out (--split {split}).")
    split = split or "random"
    rng = np.random.default_rng(int(seed) % 2**64)
    split_indices = np.zeros(matrix.nnz, np.int8)
    if split in ("random", "time"):
        size = matrix.nnz // _SPLIT_DIVISOR
        if not size:
            raise DataError(
                f"{name}: {format_count(matrix.nnz, 'interaction')} cannot be split; "
                f"give at least {_SPLIT_DIVISOR}, or separate validation and test data"
            )
        if split == "random":
            held_out_entries = rng.choice(matrix.nnz, (held_out_count, size), replace=False)
        else:
            held_out_entries = _order_by_time(matrix.nnz, times, rng)[
                -held_out_count * size :
            ].reshape(held_out_count, size)
        split_indices[held_out_entries] = np.arange(1, held_out_count + 1)[:, None]
    else:
        if degrees.max() <= held_out_count:
            raise DataError(
                f"{name}: a {split} split needs users with "
                f"{held_out_count + 1} or more interactions"
            )
        skipped_count = int(((degrees > 0) & (degrees <= held_out_count)).sum())
        note_count(
            notes, name, skipped_count, "user", "held nothing out for {} with too few interactions"
        )
        sizes = (
            np.ones_like(degrees)
            if split == "leave-last-out"
            else np.maximum(degrees // _SPLIT_DIVISOR, 1)
        )
        users = np.repeat(np.arange(len(degrees)), degrees)
        order = _order_by_time(matrix.nnz, times, rng)
        order = order[argsort_stable(users[order])]
        recency_ranks = matrix.indptr[users + 1] - 1 - np.arange(matrix.nnz)
        split_indices[order] = (
            np.maximum(held_out_count - recency_ranks // sizes[users], 0)
            * (degrees > held_out_count)[users]
        )
    matrices = [matrix.copy() for _ in range(held_out_count + 1)]
    for split_index, part in enumerate(matrices):
        part.data = split_indices == split_index
        part.eliminate_zeros()
    return matrices


def _order_by_time(count: int, times: Numbers | None, rng: np.random.Generator) -> Indices:
    """The entries from earliest to latest, with ties in random order."""
    order = rng.permutation(count)
    if times is None:
        return order
    keys = times.view(np.int64) if times.dtype.kind == "M" else times  # integers sort faster
    return order[argsort_stable(keys[order])]
