"""Re-ranking by users as hyperedges: tables of low rank cannot hold an item's exact neighbours."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hyperrec_kernels._core import checks
from hyperrec_kernels.ops.rerank.candidates import compute_affinities, rerank_candidates
from hyperrec_kernels.runs.run import Reranking
from hyperrec_kernels.sparse import Csr


class Term(NamedTuple):
    """A candidate gains `scale · log(1 + K / mean K)`, for the affinities K = sources @ targets.

    `sources` has a row for each user. `kind`, "item" or "friend", says what its columns are.
    """

    kind: str
    sources: Csr
    targets: Csr
    scale: float


def list_terms(
    reranking: Reranking,
    history: Csr,
    friends: Csr | None,
    take_history: Callable[[Tensor], Csr],
) -> list[Term]:
    """The terms for users with the weighted items `history` and the weighted `friends`.

    `take_history` gives the items of any users. A friend term's columns are the distinct friends.
    """
    terms = [Term("item", history, reranking.neighbors, reranking.scale)]
    if friends is not None and reranking.friend_weight:
        rows, columns = friends.columns.unique(return_inverse=True)
        targets = take_history(rows.long())
        values = friends.values * targets.offsets.diff().clamp(min=1).rsqrt()[columns]
        sources = Csr(friends.offsets, columns.int(), values, (friends.shape[0], len(rows)))
        terms.append(Term("friend", sources, targets, reranking.friend_scale))
    return terms


def select_terms(
    reranking: Reranking, history: Csr, rows: Tensor, recent_history: Csr | None = None
) -> list[Term]:
    """`list_terms` for the users `rows` of `history`, on the device of the neighbours.

    `recent_history`, which is `history` weighted by age, replaces it in the item term.
    """
    device = reranking.neighbors.offsets.device

    def take_rows(matrix: Csr, rows: Tensor) -> Csr:
        return matrix.take(rows.to(matrix.offsets.device)).to(device)

    friends = reranking.friends and take_rows(reranking.friends, rows)
    sources = take_rows(recent_history or history, rows)
    return list_terms(reranking, sources, friends, lambda x: take_rows(history, x))


def compute_checked_affinities(sources: Csr, targets: Csr, candidates: Tensor) -> Tensor:
    """`compute_affinities`, after a check of the rows that it reads, which may be unverified."""
    entry_count = sources.columns.shape[0]
    rows = sources.columns.long() if entry_count < targets.shape[0] else None
    try:
        if entry_count:
            checks.check_sorted_rows(targets.offsets, targets.columns, targets.shape[1], rows)
    except IndexError as error:
        raise ValueError(f"the run's neighbour lists are damaged: {error}") from error
    return compute_affinities(sources, targets, candidates)


def rerank_items(
    reranking: Reranking, terms: Sequence[Term], scores: Tensor, item_idx: Tensor
) -> tuple[Tensor, Tensor]:
    """Reorder the first `reranking.depth` results of `topk`.

    No score falls, so the later items are still in order.
    """
    if item_idx.shape[1] > (depth := reranking.depth):
        best_scores, best_items = rerank_items(
            reranking, terms, scores[:, :depth], item_idx[:, :depth]
        )
        return (
            torch.cat([best_scores, scores[:, depth:]], 1),
            torch.cat([best_items, item_idx[:, depth:]], 1),
        )
    if reranking.item_biases is not None:
        scores = scores + reranking.item_biases.to(scores.device)[item_idx]
    for _, sources, targets, scale in terms:
        affinities = compute_checked_affinities(sources, targets, item_idx)
        scores, item_idx = rerank_candidates(scores, item_idx, affinities, scale)
    return scores, item_idx
