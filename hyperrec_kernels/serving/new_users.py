"""Scores the users who first appear after `test_start_time`, as `recommend_new` serves them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import batched, pairwise
from typing import TYPE_CHECKING

import numpy as np

from hyperrec_kernels.metrics import METRIC_NAMES, compute_ranking_metrics
from hyperrec_kernels.serving.evaluation import WITHOUT_RERANKING, Metrics

if TYPE_CHECKING:
    from hyperrec_kernels.serving.recommender import Recommender

NEW_USERS = "new_users"
_CHUNK_USERS = 4096


def evaluate_new_users(run: Recommender, cutoffs: Sequence[int]) -> dict[str, Metrics]:
    """The metrics on `data.new_user_targets`, with and without re-ranking like those of a part."""
    if (targets := run.data.new_user_targets) is None:
        return {}

    def compute_metrics(rerank: bool) -> Metrics:
        indices = _rank_baskets(run, max(cutoffs), rerank)
        metrics = compute_ranking_metrics(indices, targets, cutoffs, names=METRIC_NAMES)
        for k in cutoffs:  # as for a part, coverage is of the items that the run knows
            metrics[f"coverage@{k}"] *= targets.shape[1] / run.data.num_items
        return metrics

    metrics = {NEW_USERS: compute_metrics(rerank=True)}
    if run.settings.get("rerank_weight", 0) != 0:
        metrics[NEW_USERS + WITHOUT_RERANKING] = compute_metrics(rerank=False)
    return metrics


def _rank_baskets(run: Recommender, k: int, rerank: bool) -> np.ndarray:
    """The indices of the first `k` items of each new user, padded with -1."""
    data, matrix = run.data, run.data.new_user_baskets
    assert matrix is not None
    items = [data.item_ids[column] for column in matrix.col_indices().tolist()]
    given_weights = data.new_user_basket_weights
    weights = (matrix.values() if given_weights is None else given_weights).tolist()
    baskets = (
        (str(row), dict(zip(items[start:end], weights[start:end], strict=True)))
        for row, (start, end) in enumerate(pairwise(matrix.crow_indices().tolist()))
    )
    columns = {item: column for column, item in enumerate(data.item_ids)}
    indices = np.full((matrix.shape[0], k), -1)
    for chunk in batched(baskets, _CHUNK_USERS):
        for result in run._unrestricted.recommend_new(dict(chunk), k, rerank=rerank):
            indices[int(result.user), result.rank - 1] = columns[result.item]
    return indices
