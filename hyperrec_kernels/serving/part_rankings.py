"""A run's rankings for the users of a held-out part, from tables that never saw that part."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hyperrec_kernels._core import checks
from hyperrec_kernels.data import Dataset
from hyperrec_kernels.distributed import ProcessGroup
from hyperrec_kernels.ops.topk.search import rank_or_raise
from hyperrec_kernels.runs.building import build_history
from hyperrec_kernels.runs.devices import resolve_device
from hyperrec_kernels.serving.evaluation import WITHOUT_RERANKING, Evaluator, Metrics
from hyperrec_kernels.serving.recency import compute_ages, list_time_matrices, weight_by_age
from hyperrec_kernels.sparse import Csr, read_pattern

if TYPE_CHECKING:
    from hyperrec_kernels.serving.recommender import Recommender

PARTS = ("valid", "test")


class PartRankings(NamedTuple):
    """The best items of each of `evaluator.users`: as they are served, and by the tables alone."""

    evaluator: Evaluator
    served: Tensor
    plain: Tensor
    held_out: Csr
    trained_on: Csr

    def expand_served(self) -> Tensor:
        """`served` with a row for each row of `held_out`. Users who were not ranked have -1."""
        indices = self.served.new_full((self.held_out.shape[0], self.served.shape[1]), -1)
        return indices.index_put_((self.evaluator.rows.to(indices.device),), self.served)


def list_parts(data: Dataset) -> list[str]:
    """The held-out parts that have interactions."""
    return [part for part in PARTS if len(getattr(data, part).values())]


def choose_part(data: Dataset, part: str | None) -> str:
    """`part`, which must have interactions. The default is "test", or without one "valid"."""
    if part is not None:
        checks.check_choice("part", part, PARTS)
    if not (parts := [name for name in list_parts(data) if part in (None, name)]):
        raise ValueError(f"the data has no {part or 'held-out'} interactions to evaluate on")
    return parts[-1]


def rank_part(
    run: Recommender, part: str, k: int, process_group: ProcessGroup | None = None
) -> PartRankings:
    """The first `k` items of each user of `part`. A rank of `process_group` ranks its own users."""
    data, training = run.data, run.settings["training"]
    group, device = process_group or ProcessGroup(), run.users.device
    if group.is_distributed:
        device = resolve_device(training["device"])
    users, items, reranking = run.users, run.items, run.reranking
    is_social_only = is_popular = None
    uses_final_tables = part == "test" and not data.test_is_from_main
    if uses_final_tables:
        trained_on = run.trained_confidences or run.trained_interactions
        if run._social_only is not None:  # only a separate test set can hold such users
            users, is_trained, is_folded = run.folded_users
            is_social_only, is_popular = run._social_only.mask, ~(is_trained | is_folded)
    else:
        trained_on = build_history(data)
        if run.before_refit is not None:
            (users, items), reranking = run.before_refit, run.reranking_before_refit
    if part == "valid":
        evaluator = Evaluator.for_validation(data, device, group)
    else:
        evaluator = Evaluator.for_test(
            data, training["mask"], device, group, trained_on, is_social_only
        )
    tables = users[group.get_local_slice(len(users))].to(device), items.to(device)
    if reranking is None:
        served = plain = evaluator.rank_items(*tables, run.score, k)
    else:
        recent_history = None
        if run.recency is not None:
            times = run._time_matrices if uses_final_tables else list_time_matrices(data)
            ages = compute_ages(times, np.arange(len(users)))
            recent_history = weight_by_age(trained_on, ages, run.recency.power)
        served, plain = evaluator.rerank_items(
            *tables, run.score, k, reranking, trained_on, recent_history
        )
    if is_popular is not None:
        is_popular = is_popular.to(device)[evaluator.rows.to(device)]
        served[is_popular] = plain[is_popular] = _rank_popular(run, served.shape[1]).to(device)
    return PartRankings(
        evaluator, served, plain, read_pattern(getattr(data, part), part), trained_on
    )


def evaluate_parts(
    run: Recommender,
    parts: Sequence[str],
    cutoffs: Sequence[int],
    process_group: ProcessGroup | None,
) -> dict[str, Metrics]:
    """The metrics of each part and, unless `rerank_weight` is 0, those without re-ranking."""
    metrics, plain_metrics = {}, {}
    for part in parts:
        evaluator, served, plain, *_ = rank_part(run, part, max(cutoffs), process_group)
        metrics[part] = evaluator.compute_metrics(served, len(run.items), cutoffs)
        plain_metrics[part + WITHOUT_RERANKING] = (
            dict(metrics[part])
            if plain is served
            else evaluator.compute_metrics(plain, len(run.items), cutoffs)
        )
    return metrics | plain_metrics if run.settings.get("rerank_weight", 0) != 0 else metrics


def _rank_popular(run: Recommender, k: int) -> Tensor:
    scores = torch.from_numpy(run._item_popularities)[:, None].double()
    return rank_or_raise(torch.ones_like(scores[:1]), scores, k, score="dot")[1][0]
