"""Ranks all items for the users who have held-out interactions, and scores the result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hyperrec_kernels._core.reductions import sum_reproducibly
from hyperrec_kernels.data import Dataset
from hyperrec_kernels.distributed import ProcessGroup
from hyperrec_kernels.metrics import (
    USER_METRIC_NAMES,
    compute_coverage,
    compute_user_metrics,
    find_best_positions,
)
from hyperrec_kernels.ops.topk.search import rank_or_raise
from hyperrec_kernels.runs.run import Reranking
from hyperrec_kernels.serving.reranking import rerank_items, select_terms
from hyperrec_kernels.sparse import Csr, Entries, Sparse, read_entries, read_pattern

CUTOFFS = (5, 10, 20, 40, 50)
Metrics = dict[str, float]
WITHOUT_RERANKING = "_without_reranking"  # the suffix of a part's metrics from the tables alone
_CHUNK_USERS = 2**14


def merge_matrices(*matrices: Sparse) -> Csr:
    """The union of the nonzero entries of equally shaped matrices."""
    rows, columns, values, shapes = zip(
        *(read_entries(a, "matrix").nonzero() for a in matrices), strict=True
    )
    return Entries(torch.cat(rows), torch.cat(columns), torch.cat(values), shapes[0]).to_csr()


def find_trained_rows(interactions: Sparse) -> tuple[Tensor, Tensor]:
    """Masks of the users and of the items that have an entry in `interactions`."""
    matrix = read_pattern(interactions, "interactions")
    return matrix.offsets.diff() > 0, matrix.columns.bincount(minlength=matrix.shape[1]) > 0


def check_mask(data: Dataset, mask: str) -> None:
    if mask == "train" and data.test_is_from_main:
        raise ValueError("mask 'train' needs a separate test set, as from --test")


class Evaluator:
    """Scores user and item tables on held-out interactions, averaged over the users who have some.

    `held_out` may have more rows and columns than `excluded`. Those are users and items that the
    tables do not know, and they count as misses. So do users with no entry in `trained_on`, if it
    is given, unless the mask `is_served` has them. Each rank of `process_group` scores its own
    users.
    """

    def __init__(
        self,
        held_out: Sparse,
        excluded: Csr,
        device: torch.device,
        process_group: ProcessGroup | None = None,
        trained_on: Sparse | None = None,
        is_served: Tensor | None = None,
    ) -> None:
        relevant = read_pattern(held_out, "held_out")
        self.process_group = process_group or ProcessGroup()
        counts = relevant.offsets.diff()
        local_users = self.process_group.get_local_slice(excluded.shape[0])
        is_scored = counts[local_users] > 0
        if trained_on is not None:
            has_ranking = find_trained_rows(trained_on)[0].to(counts.device)
            if is_served is not None:
                has_ranking |= is_served.to(counts.device)
            is_scored &= has_ranking[local_users]
        users = is_scored.nonzero()[:, 0]
        self.user_count, self.users = int((counts > 0).sum()), users.to(device)
        self.rows = rows = users + local_users.start
        self.excluded = excluded.take(rows.to(excluded.offsets.device)).to(device)
        self.relevant = relevant.take(rows).to(device)

    @classmethod
    def for_validation(
        cls, data: Dataset, device: torch.device, process_group: ProcessGroup | None = None
    ) -> "Evaluator":
        return cls(data.valid, merge_matrices(data.train), device, process_group, data.train)

    @classmethod
    def for_test(
        cls,
        data: Dataset,
        mask: str,
        device: torch.device,
        process_group: ProcessGroup | None = None,
        trained_on: Sparse | None = None,
        is_served: Tensor | None = None,
    ) -> "Evaluator":
        """`trained_on` defaults to `data.train`."""
        excludes_valid = mask == "seen" or data.valid_is_from_main
        trained_on = data.train if trained_on is None else trained_on
        excluded = merge_matrices(data.train, *[data.valid] * excludes_valid)
        return cls(data.test, excluded, device, process_group, trained_on, is_served)

    def __call__(
        self, users: Tensor, items: Tensor, score: str, cutoffs: Sequence[int] = CUTOFFS
    ) -> Metrics:
        """`users` are this rank's, and `items` are all of them. Empty if nothing is held out."""
        if not self.user_count:
            return {}
        ranked = self.rank_items(users, items, score, max(cutoffs))
        return self.compute_metrics(ranked, len(items), cutoffs)

    def rank_items(self, users: Tensor, items: Tensor, score: str, k: int) -> Tensor:
        """The best `k` items of each of `self.users`, or with fewer items all of them and a -1."""
        k = min(k, len(items) + 1)
        return rank_or_raise(users[self.users], items, k, exclude=self.excluded, score=score)[1]

    def rerank_items(
        self,
        users: Tensor,
        items: Tensor,
        score: str,
        k: int,
        reranking: Reranking,
        history: Csr,
        recent_history: Csr | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`rank_items` with `reranking` and without it.

        `history` has the items of all users, and `recent_history` is as for `select_terms`.
        """
        k, device = min(k, len(items) + 1), items.device
        reranking = reranking._replace(neighbors=reranking.neighbors.to(device))
        rankings = self.users.new_empty(2, len(self.users), k)
        for start in range(0, len(self.users), _CHUNK_USERS):
            chunk = slice(start, start + _CHUNK_USERS)
            excluded = self.excluded.take(torch.arange(len(self.users), device=device)[chunk])
            scores, ranked = rank_or_raise(
                users[self.users[chunk]],
                items,
                max(k, reranking.depth),
                exclude=excluded,
                score=score,
            )
            terms = select_terms(reranking, history, self.rows[chunk], recent_history)
            rankings[0, chunk] = rerank_items(reranking, terms, scores, ranked)[1][:, :k]
            rankings[1, chunk] = ranked[:, :k]
        return rankings[0], rankings[1]

    def compute_metrics(
        self, ranked: Tensor, num_items: int, cutoffs: Sequence[int] = CUTOFFS
    ) -> Metrics:
        """The metrics of all ranks' users, from the best items of each of `self.users`."""
        values = compute_user_metrics(ranked, self.relevant, cutoffs, names=USER_METRIC_NAMES)
        totals = torch.stack([sum_reproducibly(x) for x in values.values()]).to(ranked.device)
        means = self.process_group.all_reduce_sum(totals) / max(self.user_count, 1)
        positions = self.process_group.all_reduce_min(find_best_positions(ranked, num_items))
        return dict(zip(values, means.tolist(), strict=True)) | compute_coverage(positions, cutoffs)
