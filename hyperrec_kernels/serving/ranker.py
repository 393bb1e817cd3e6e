"""Ranks items for the users of one request, who are given by their rows."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hyperrec_kernels.data.pairs import Indices
from hyperrec_kernels.serving.host_matrix import HostEntries
from hyperrec_kernels.serving.reranking import rerank_items
from hyperrec_kernels.serving.search import Search
from hyperrec_kernels.serving.tables import ServingTables

# A chunk holds up to this many users, and about this many results.
_MAX_CHUNK_USERS, _MAX_CHUNK_ROWS = 4096, 2**18
Ranking = list[tuple[int, str, float]]  # the rank, the id and the score of each result


def get_chunk_size(results_per_user: int) -> int:
    return min(_MAX_CHUNK_USERS, -(-_MAX_CHUNK_ROWS // results_per_user))


def label_rankings(labels: list[str], scores: Tensor, indices: Tensor) -> Iterator[Ranking]:
    """The results of `topk` for each query, without their padding."""
    for row, values in zip(indices.tolist(), scores.tolist(), strict=True):
        yield [(n + 1, labels[index], values[n]) for n, index in enumerate(row) if index >= 0]


class Catalog:
    """The items on offer, with the indexes over them. Each index is built on first use."""

    def __init__(self, search: Search) -> None:
        self.search = search
        self._popularity_order: Indices | None = None
        self._last_subset: tuple[Indices, Catalog] | None = None

    def restrict(self, rows: Indices) -> "Catalog":
        """Those of its items that are in `rows`. The last result is reused for the same array."""
        subset = self._last_subset
        if subset is None or subset[0] is not rows:
            self._last_subset = subset = rows, Catalog(self.search.restrict(rows))
        return subset[1]

    @cached_property
    def rows(self) -> Indices:
        rows = self.search.rows
        return np.arange(len(self.search.table)) if rows is None else rows

    def sort_by_popularity(self, popularities: np.ndarray) -> Indices:
        """`rows` in descending order of `popularities`, which must be the same in every call."""
        if self._popularity_order is None:
            self._popularity_order = self.rows[(-popularities[self.rows]).argsort(kind="stable")]
        return self._popularity_order


class Ranker(NamedTuple):
    """The options of a request. `excluded` are the item rows that no user of it is offered."""

    run: ServingTables
    catalog: Catalog
    excluded: Indices
    include_seen: bool
    rerank: bool

    @property
    def depth(self) -> int:
        """The number of each user's best items that are re-ranked."""
        return self.run.reranking.depth if self.rerank and self.run.reranking else 0

    def rank_users(self, rows: Indices, k: int) -> Iterator[tuple[Ranking, str]]:
        """The ranking of each of these users, and its source."""
        vectors, sources = self.run._take_users(rows)
        rankings = label_rankings(self.run.data.item_ids, *self.find_items(rows, vectors, k))
        for index, (ranking, source) in enumerate(zip(rankings, sources, strict=True)):
            if source == "popular":
                excluded = self.run._list_exclusions(rows[index, None], self.include_seen)
                ranking = self.rank_popular(k, *(entries.columns for entries in excluded))
            yield ranking, source

    def find_items(self, rows: Indices, vectors: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The best scores and items of the users `rows`, whose vectors are `vectors`."""
        run = self.run
        history = run._take_history(rows)
        if self.include_seen or run._trained_parts is not run._known_parts:
            excluded = run._list_exclusions(rows, self.include_seen)
        else:
            excluded = [history, *run._list_exclusions(rows, include_seen=True)]
        history = run._apply_recency(rows, history) if self.depth else history
        return self.rank_vectors(vectors, k, excluded, history, run._take_friends(rows))

    def rank_vectors(
        self,
        vectors: Tensor,
        k: int,
        excluded: list[HostEntries],
        history: HostEntries | None,
        friends: HostEntries | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The best scores and items for user vectors. The entries are in CSR order."""
        if len(self.excluded):
            rows = np.arange(len(vectors)).repeat(len(self.excluded))
            excluded = [*excluded, HostEntries(rows, np.tile(self.excluded, len(vectors)))]
        result = self.catalog.search.find_best(vectors, max(k, self.depth), excluded)
        if not self.depth or history is None or self.run.reranking is None:
            return result
        terms = self.run._list_terms(vectors.shape[0], history, friends)
        scores, item_idx = rerank_items(self.run.reranking, terms, *result)
        width = min(k, scores.shape[1])
        return scores.narrow(1, 0, width), item_idx.narrow(1, 0, width)

    def rank_popular(self, k: int, *excluded: Indices) -> Ranking:
        """The most popular items, other than the item rows in `excluded`."""
        scores, labels = self.run._item_popularities, self.run.data.item_ids
        skipped = np.concatenate([self.excluded, *excluded])
        best = self.catalog.sort_by_popularity(scores)[: k + len(skipped)]
        best = best[~np.isin(best, skipped)][:k]
        return [(n, labels[item], float(scores[item])) for n, item in enumerate(best.tolist(), 1)]
