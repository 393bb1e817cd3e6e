"""Ranking metrics of recommended items against held-out interactions."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperrec_kernels._core import checks
from hyperrec_kernels._core.reductions import sum_reproducibly
from hyperrec_kernels.sparse import Csr, Sparse, read_pattern

__all__ = ["compute_ranking_metrics", "compute_user_metrics"]

USER_METRIC_NAMES = ("recall", "ndcg", "precision", "hit_rate", "mrr")
METRIC_NAMES = (*USER_METRIC_NAMES, "coverage")
DEFAULT_NAMES = ("recall", "ndcg")
Cutoffs = int | Iterable[int]
_CHUNK_ELEMENTS = 2**20


def compute_ranking_metrics(
    indices: Any, test: Sparse, cutoffs: Cutoffs = (20,), *, names: Sequence[str] = DEFAULT_NAMES
) -> dict[str, float]:
    """`{"recall@20": …, "ndcg@20": …}`: means over the users who have an entry in `test`.

    `indices` is a (users, K) tensor or array of each user's items, best first and padded with -1,
    as from `topk`. `test` is the sparse users × items matrix of held-out interactions; its rows
    beyond those of `indices` count as misses, with a warning. No cutoff may exceed K, unless the
    lists are complete. `names` may also have "precision", "hit_rate", "mrr" and "coverage".
    """
    cutoffs, names = check_cutoffs(cutoffs), check_names(names, METRIC_NAMES)
    indices, relevant = _check_arguments(indices, test, cutoffs)
    is_tested = relevant.offsets.diff() > 0
    if not (user_count := int(is_tested.sum())):
        raise ValueError("test must hold at least one interaction, got none")
    values = _score_users(indices, relevant, cutoffs, [x for x in names if x != "coverage"])
    metrics = {
        key: float(sum_reproducibly(x.nan_to_num())) / user_count for key, x in values.items()
    }
    if "coverage" in names:
        positions = find_best_positions(indices[is_tested[: len(indices)]], relevant.shape[1])
        metrics |= compute_coverage(positions, cutoffs)
    return metrics


def compute_user_metrics(
    indices: Any, test: Sparse, cutoffs: Cutoffs = (20,), *, names: Sequence[str] = DEFAULT_NAMES
) -> dict[str, Tensor]:
    """The values that `compute_ranking_metrics` averages, which excludes "coverage".

    Each is a float64 CPU tensor with one value for each row of `test`, NaN if the row is empty.
    """
    cutoffs, names = check_cutoffs(cutoffs), check_names(names, USER_METRIC_NAMES)
    return _score_users(*_check_arguments(indices, test, cutoffs), cutoffs, names)


def check_cutoffs(cutoffs: Cutoffs) -> list[int]:
    """The distinct cutoffs, in the given order."""
    values = cutoffs if isinstance(cutoffs, Iterable) else [cutoffs]
    if not (checked := [checks.check_count("each of cutoffs", k, 1) for k in values]):
        raise ValueError("cutoffs must hold at least one value, got none")
    return list(dict.fromkeys(checked))


def check_names(names: Sequence[str], choices: Sequence[str]) -> list[str]:
    """The distinct metric names, in the given order."""
    if not (checked := [names] if isinstance(names, str) else list(dict.fromkeys(names))):
        raise ValueError(f"the metric names must include one of {', '.join(choices)}, got none")
    for name in checked:
        checks.check_choice("each metric name", name, choices)
    return checked


def find_best_positions(indices: Tensor, item_count: int) -> Tensor:
    """Each item's lowest column in `indices`, or the largest int64 if it is in no row."""
    columns = torch.arange(indices.shape[1], device=indices.device).repeat(len(indices))
    positions = indices.new_full((1 + item_count,), torch.iinfo(torch.int64).max)
    return positions.scatter_reduce_(0, 1 + indices.flatten(), columns, "amin")[1:]


def compute_coverage(best_positions: Tensor, cutoffs: Sequence[int]) -> dict[str, float]:
    """The fraction of the items that are among some user's first K, for each cutoff K."""
    positions = best_positions.cpu()
    return {f"coverage@{k}": int((positions < k).sum()) / len(positions) for k in cutoffs}


def _check_arguments(indices: Any, test: Sparse, cutoffs: Sequence[int]) -> tuple[Tensor, Csr]:
    """The columns of `indices` that the cutoffs read, and `test` on their device."""
    indices = checks.convert_indices(indices)
    if not isinstance(indices, Tensor):
        actual = type(indices).__name__
        raise TypeError(
            f"indices must be a tensor or an array, as topk's second result, got {actual}"
        )
    if indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise TypeError(f"indices must hold integers, as topk's second result, got {indices.dtype}")
    checks.check_shape("indices", indices, "users", "K")
    relevant = read_pattern(test, "test").to(indices.device)
    (user_count, width), (row_count, item_count) = indices.shape, relevant.shape
    if row_count < user_count:
        raise ValueError(f"test must have the {user_count} rows of indices, got {row_count}")
    if width < min(max(cutoffs), item_count) and (not width or (indices[:, -1] >= 0).any()):
        raise ValueError(
            f"the cutoff {max(cutoffs)} needs that many columns in indices, got {width}"
        )
    indices = indices[:, : max(cutoffs)].long()
    for chunk in indices.split(_get_chunk_rows(indices)):
        ordered = chunk.sort(1).values
        if len(invalid := ordered[(ordered < -1) | (ordered >= item_count)]):
            raise IndexError(
                f"indices must be -1 or lie in [0, {item_count}), got {int(invalid[0])}"
            )
        if len(repeated := ordered[:, 1:][(ordered.diff() == 0) & (ordered[:, 1:] >= 0)]):
            raise ValueError(f"a row of indices has the item {int(repeated[0])} more than once")
    if missing_count := int(relevant.offsets[user_count:].diff().count_nonzero()):
        warnings.warn(
            f"{missing_count:,} users of test are beyond the {user_count:,} rows of indices, "
            "and count as misses",
            stacklevel=3,
        )
    return indices, relevant


def _get_chunk_rows(indices: Tensor) -> int:
    return max(_CHUNK_ELEMENTS // max(indices.shape[1], 1), 1)


def _find_hits(indices: Tensor, relevant: Csr) -> Tensor:
    """The row and the column of each element of `indices` that is in `relevant`, as (hits, 2)."""
    item_count, chunk_rows = relevant.shape[1], _get_chunk_rows(indices)
    keys = relevant.get_row_indices() * item_count + relevant.columns
    keys = F.pad(keys, (0, 1), value=2**62)  # above every query, so that each search finds a key
    rows = torch.arange(len(indices), device=indices.device)[:, None]
    is_hit = []
    for chunk, chunk_row_idx in zip(indices.split(chunk_rows), rows.split(chunk_rows), strict=True):
        queries = (chunk_row_idx * item_count + chunk).contiguous()
        is_hit.append((keys[torch.searchsorted(keys, queries)] == queries) & (chunk >= 0))
    return torch.cat(is_hit).nonzero()


def _score_users(
    indices: Tensor, relevant: Csr, cutoffs: Sequence[int], names: Sequence[str]
) -> dict[str, Tensor]:
    """Hits are few, so they are summed on the CPU, where the order of each sum is fixed."""
    rows, positions = _find_hits(indices, relevant).cpu().unbind(1)
    counts = relevant.offsets.diff().cpu()
    longest = max(indices.shape[1], min(int(F.pad(counts, (0, 1)).max()), max(cutoffs)))
    gains = 1 / torch.arange(2, longest + 2, dtype=torch.float64, device="cpu").log2()
    ideal_gains = F.pad(gains.cumsum(0), (1, 0))
    zeros = gains.new_zeros(len(counts))

    def score_cutoff(name: str, k: int) -> Tensor:
        hit_rows, hit_positions = rows[positions < k], positions[positions < k]
        if name == "ndcg":
            total_gains = hit_rows.bincount(gains[hit_positions], len(counts))
            return total_gains / ideal_gains[counts.clamp(max=k)]
        if name == "mrr":
            return zeros.scatter_reduce(0, hit_rows, 1 / (hit_positions + 1).double(), "amax")
        hit_counts = hit_rows.bincount(minlength=len(counts)).double()
        if name == "hit_rate":
            return hit_counts.clamp(max=1)
        return hit_counts / (counts if name == "recall" else k)

    return {
        f"{name}@{k}": score_cutoff(name, k).where(counts > 0, torch.nan)
        for name in names
        for k in cutoffs
    }
