"""A held-out part's metrics for each user, and for groups of users or items of similar degree."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hyperrec_kernels._core import checks
from hyperrec_kernels.metrics import (
    USER_METRIC_NAMES,
    compute_coverage,
    compute_ranking_metrics,
    compute_user_metrics,
    find_best_positions,
)
from hyperrec_kernels.serving.evaluation import Metrics
from hyperrec_kernels.serving.part_rankings import PartRankings, rank_part
from hyperrec_kernels.sparse import read_pattern

if TYPE_CHECKING:
    from hyperrec_kernels.serving.recommender import Recommender

_GROUP_COUNT = 5
Groups = int | Iterable[int]


def break_down_part(
    run: Recommender, part: str, cutoffs: Sequence[int], by: str, groups: Groups | None
) -> dict[str, Metrics]:
    """The result of `Recommender.evaluate` with `by`."""
    checks.check_choice("by", by, ("user", "user_degree", "item_popularity"))
    groups = _check_groups(_GROUP_COUNT if groups is None else groups)
    rankings = rank_part(run, part, max(cutoffs))
    if by == "user":
        return _evaluate_users(rankings, run.data.user_ids, cutoffs)
    return _evaluate_groups(rankings, by, groups, cutoffs)


def _check_groups(groups: Groups) -> int | list[int]:
    """A number of groups, or the increasing degrees at which the groups start."""
    if not isinstance(groups, Iterable):
        return checks.check_count("groups", groups, 1)
    starts = [checks.check_count("each of groups", start) for start in groups]
    if not starts or any(lower >= upper for lower, upper in pairwise(starts)):
        raise ValueError(f"groups must be a count, or increasing lowest degrees, got {starts}")
    return starts


def _evaluate_users(
    rankings: PartRankings, user_ids: Sequence[str], cutoffs: Sequence[int]
) -> dict[str, Metrics]:
    """By user id: the training degree, the number of held-out interactions, and the metrics."""
    counts = rankings.held_out.offsets.diff().cpu()
    columns = {"degree": rankings.trained_on.offsets.diff().cpu(), "interactions": counts}
    columns |= compute_user_metrics(
        rankings.expand_served(), rankings.held_out, cutoffs, names=USER_METRIC_NAMES
    )
    if unknown_count := int(counts[len(user_ids) :].count_nonzero()):
        warnings.warn(
            f"{unknown_count:,} users who are only in the test data are not listed, since a run "
            "does not keep their ids; all of their metrics are 0",
            stacklevel=4,
        )
    rows = counts[: len(user_ids)].nonzero()[:, 0]
    values = zip(*(column[rows].tolist() for column in columns.values()), strict=True)
    return {
        user_ids[row]: dict(zip(columns, user_values, strict=True))
        for row, user_values in zip(rows.tolist(), values, strict=True)
    }


def _evaluate_groups(
    rankings: PartRankings, by: str, groups: int | list[int], cutoffs: Sequence[int]
) -> dict[str, Metrics]:
    """By range of training degrees: the counts and metrics of the held-out interactions in it.

    Only the held-out interactions are filtered, so every user is still ranked over all items.
    """
    indices = rankings.expand_served().cpu()
    held_out, trained_on = (x.to(indices.device) for x in (rankings.held_out, rankings.trained_on))
    entry_rows, item_count = held_out.get_row_indices(), trained_on.shape[1]
    item_degrees = trained_on.columns.bincount(minlength=held_out.shape[1])
    if by == "user_degree":
        user_degrees = trained_on.get_row_indices().bincount(minlength=held_out.shape[0])
        entry_degrees, samples = user_degrees[entry_rows], user_degrees[held_out.offsets.diff() > 0]
    else:
        entry_degrees = samples = item_degrees[held_out.columns]
    starts = _choose_starts(samples, groups) if isinstance(groups, int) else groups
    results = {}
    for start, stop in zip(starts, [*starts[1:], None], strict=True):
        is_member = _is_in_range(entry_degrees, start, stop)
        if not is_member.any():
            continue
        part = read_pattern(held_out._replace(values=is_member).to_torch(), "held_out")
        metrics = compute_ranking_metrics(indices, part, cutoffs, names=USER_METRIC_NAMES)
        users = entry_rows[is_member].unique()
        if by == "user_degree":
            positions = find_best_positions(indices[users], item_count)
        else:
            is_group_item = _is_in_range(item_degrees, start, stop)
            positions = find_best_positions(indices, len(item_degrees))[is_group_item]
        counts = {"users": len(users), "interactions": len(part.columns)}
        results[_format_range(start, stop)] = (
            counts | metrics | compute_coverage(positions, cutoffs)
        )
    return results


def _choose_starts(degrees: Tensor, group_count: int) -> list[int]:
    """The lowest degree of each quantile group. Equal degrees share a group, so some may merge."""
    ordered, group_count = degrees.sort().values, min(group_count, len(degrees))
    return ordered[[n * len(ordered) // group_count for n in range(group_count)]].unique().tolist()


def _is_in_range(degrees: Tensor, start: int, stop: int | None) -> Tensor:
    return (degrees >= start) & (degrees < (torch.inf if stop is None else stop))


def _format_range(start: int, stop: int | None) -> str:
    if stop is None:
        return f"{start}+"
    return str(start) if stop == start + 1 else f"{start}–{stop - 1}"
