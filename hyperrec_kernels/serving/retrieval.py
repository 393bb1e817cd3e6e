"""The requests that a trained model's tables answer, by the user's ids."""

__lazy_modules__ = ["hyperrec_kernels.serving.baskets", "hyperrec_kernels.serving.pair_scores"]

import copy
from collections.abc import Iterator
from functools import cached_property
from itertools import batched
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from hyperrec_kernels._core import checks
from hyperrec_kernels.data.pairs import Indices
from hyperrec_kernels.serving.baskets import Basket, pair_baskets, rank_baskets
from hyperrec_kernels.serving.host_matrix import HostEntries, HostMatrix
from hyperrec_kernels.serving.ids import IdMap, Ids, resolve_ids
from hyperrec_kernels.serving.pair_scores import compute_pair_scores, find_best_users
from hyperrec_kernels.serving.ranker import Catalog, Ranker, get_chunk_size, label_rankings
from hyperrec_kernels.serving.search import Search
from hyperrec_kernels.serving.table_cache import cache_by_version
from hyperrec_kernels.serving.tables import ServingTables


class Recommendation(NamedTuple):
    """`source` is "model", "folded" for an untrained user, or "popular", scored by popularity."""

    user: str
    rank: int
    item: str
    score: float
    source: str


class RankedUser(NamedTuple):
    item: str
    rank: int
    user: str
    score: float


class Similar(NamedTuple):
    item: str
    rank: int
    similar: str
    score: float


class Retriever(ServingTables):
    """The serving methods of a `Recommender`. Several threads may call them at once.

    Ids are text, and a number stands for its digits. A list has up to k rows, best first.
    """

    def recommend(
        self,
        ids: Ids | None = None,
        k: int = 10,
        *,
        candidates: Ids | None = None,
        exclude: Ids = (),
        include_seen: bool = False,
        unknown: str = "error",
        rerank: bool = True,
    ) -> list[Recommendation]:
        """The best unseen items of one user, of several, or with None of all.

        `candidates` limits the items to choose from, and `exclude` lists items to leave out.
        `include_seen` also offers the items that the user has, but not the low-rated ones. With
        `rerank=False`, the ranking is that of the tables alone.

        An unknown user is an error, or with `unknown="popular"` gets the most popular items. A
        user whom the filters removed is unknown, and is not recommended the items of their rows.
        """
        ranker = self._create_ranker(candidates, exclude, include_seen, rerank)
        labels = self._resolve_users(ids, unknown)
        return list(self._generate_rows(ranker, labels, checks.check_count("k", k, 1)))

    def stream(
        self,
        ids: Ids | None = None,
        k: int = 10,
        *,
        candidates: Ids | None = None,
        exclude: Ids = (),
        include_seen: bool = False,
        unknown: str = "error",
        rerank: bool = True,
    ) -> Iterator[Recommendation]:
        """The rows of `recommend`, computed a chunk of users at a time."""
        ranker = self._create_ranker(candidates, exclude, include_seen, rerank)
        labels = self._resolve_users(ids, unknown)
        return self._generate_rows(ranker, labels, checks.check_count("k", k, 1))

    def recommend_new(
        self,
        items: Ids = (),
        k: int = 10,
        *,
        friends: Ids = (),
        candidates: Ids | None = None,
        exclude: Ids = (),
        include_seen: bool = False,
        rerank: bool = True,
    ) -> list[Recommendation]:
        """The best other items for a user "new", embedded at the mean of `items` and `friends`.

        Either may be a mapping from id to weight in that mean; an id in a list has weight 1. With
        no known id of positive weight, the user gets the popular items, with that `source`.
        The order of the ids does not matter, so give recent items larger weights.

        For several users, give a mapping from each user's id to such a collection, or a list of
        collections, whose users are "new-0", "new-1" and so on. The other options are as for
        `recommend`.
        """
        ranker = self._create_ranker(candidates, exclude, include_seen, rerank)
        k, users = checks.check_count("k", k, 1), pair_baskets(items, friends)
        item_weights = self._item_map.find_row_weights("items", [x[0] for x in users.values()])
        friend_weights = self._user_map.find_row_weights("friends", [x[1] for x in users.values()])
        rankings = rank_baskets(ranker, map(Basket, item_weights, friend_weights), k)
        return [
            Recommendation(label, *row, source)
            for label, (ranking, source) in zip(users, rankings, strict=True)
            for row in ranking
        ]

    def score_pairs(
        self, user_ids: Ids, item_ids: Ids, *, include_seen: bool = False, rerank: bool = True
    ) -> Tensor:
        """The score of each user with the item at the same index, as `recommend` would list it.

        One user or one item is paired with all of the others. An item that `recommend` would not
        offer, such as a seen one without `include_seen`, has the score of the tables alone.
        """
        users, items = self._user_map.require_rows(user_ids), self._item_map.require_rows(item_ids)
        if len(users) != len(items) and 1 not in (len(users), len(items)):
            raise ValueError(
                "user_ids and item_ids must have the same length, or one of them a single id, "
                f"got {len(users)} and {len(items)}"
            )
        pairs = (np.array(rows) for rows in np.broadcast_arrays(users, items))
        return compute_pair_scores(self._create_ranker(None, (), include_seen, rerank), *pairs)

    def recommend_users(
        self, item_ids: Ids, k: int = 10, *, include_seen: bool = False, rerank: bool = True
    ) -> list[RankedUser]:
        """For each item, the users who do not have it and whose `score_pairs` with it is highest.

        `include_seen` also lists those who have it. Users who get the popular list are left out.
        """
        k, rows = checks.check_count("k", k, 1), self._item_map.require_rows(item_ids)
        ranker, distinct_rows = self._create_ranker(None, (), include_seen, rerank), np.unique(rows)
        rankings = find_best_users(ranker, self._unrestricted._user_search, distinct_rows, k)
        return [
            RankedUser(self.data.item_ids[row], *result)
            for row, index in zip(rows, distinct_rows.searchsorted(rows), strict=True)
            for result in rankings[index]
        ]

    def similar_items(
        self, ids: Ids, k: int = 10, *, candidates: Ids | None = None, exclude: Ids = ()
    ) -> list[Similar]:
        """The trained items nearest to each of these: by the Lorentz score, or else by cosine."""
        k, rows = checks.check_count("k", k, 1), self._item_map.require_rows(ids)
        search = self._similarity_search
        if self.items.shape[1] == 1 and search.score == "cosine":
            raise ValueError("this run has one number for each item, so it cannot compare items")
        folded_items = self._unrestricted.folded_items
        vectors, is_trained, is_folded = (x[self._to_indices(rows)] for x in folded_items)
        labels = [self.data.item_ids[row] for row in rows]
        for label, has_vector in zip(labels, (is_trained | is_folded).tolist(), strict=True):
            if not has_vector:
                raise ValueError(f"neither item {label!r} nor any of its users was trained on")
        if candidates is not None:
            search = search.restrict(self._find_candidates(candidates))
            if search.rows is not None and not len(search.rows):
                raise ValueError("candidates must hold at least one item that was trained on")
        ranker = Ranker(self, Catalog(search), self._find_excluded(exclude), False, False)
        result = ranker.rank_vectors(vectors, k, [HostEntries(np.arange(len(rows)), rows)], None)
        pairs = zip(labels, label_rankings(self.data.item_ids, *result), strict=True)
        return [Similar(label, *row) for label, ranking in pairs for row in ranking]

    def restrict_items(self, item_ids: Ids) -> Self:
        """A recommender that offers only these items, as if they were always its `candidates`.

        It shares this one's tables, and its requests do not look the ids up again. Unknown ids
        are skipped with a warning. With no known id, every list is empty.
        """
        rows = self._item_map.find_rows("item_ids", item_ids)
        restricted = copy.copy(self)
        vars(restricted).pop("_similarity_search", None)
        vars(restricted).update(
            _catalog=Catalog(self._catalog.search.restrict(rows)),
            _user_map=self._user_map,
            _restricted_from=self._unrestricted,
        )
        return restricted

    @property
    def _unrestricted(self) -> Self:
        """The run before any `restrict_items`. It caches what does not depend on a restriction."""
        run: Self = vars(self).get("_restricted_from", self)
        return run

    def _resolve_users(self, ids: Ids | None, unknown: str) -> list[str]:
        checks.check_choice("unknown", unknown, ("error", "popular"))
        if ids is None:
            return self.data.user_ids
        if unknown == "popular":
            return resolve_ids(ids, self._user_map, self._filtered_user_map)
        return self._user_map.require_labels(
            ids, "; set unknown to popular for a most-popular list"
        )

    def _generate_rows(self, ranker: Ranker, labels: list[str], k: int) -> Iterator[Recommendation]:
        popular = None
        for chunk in batched(labels, get_chunk_size(max(k, len(ranker.excluded)))):
            rows = self._user_map.get_rows(chunk)
            rankings = ranker.rank_users(rows[rows >= 0], k)
            for label, row in zip(chunk, rows.tolist(), strict=True):
                if row >= 0:
                    ranking, source = next(rankings)
                elif label in self._filtered_user_map:
                    entries = self._filtered.take_rows(self._filtered_user_map.get_rows([label]))
                    ranking, source = ranker.rank_popular(k, entries.columns), "popular"
                else:
                    ranking, source = (popular := popular or ranker.rank_popular(k)), "popular"
                yield from (Recommendation(label, *result, source) for result in ranking)

    def _create_ranker(
        self, candidates: Ids | None, exclude: Ids, include_seen: bool, rerank: bool
    ) -> Ranker:
        catalog = self._catalog
        if candidates is not None:
            catalog = catalog.restrict(self._find_candidates(candidates))
        excluded = self._find_excluded(exclude)
        return Ranker(self._unrestricted, catalog, excluded, include_seen, rerank)

    def _find_candidates(self, ids: Ids) -> Indices:
        if not len(rows := self._item_map.find_rows("candidates", ids)):
            raise ValueError("candidates must hold at least one item that the run knows")
        return rows

    def _find_excluded(self, ids: Ids) -> Indices:
        return self._item_map.find_rows("exclude", ids)

    @cached_property
    def _user_map(self) -> IdMap:
        return IdMap("user", self.data.user_ids)

    @cached_property
    def _filtered_user_map(self) -> IdMap:
        return IdMap("user", self.data.filtered_user_ids)

    @cached_property
    def _filtered(self) -> HostMatrix:
        assert self.data.filtered is not None
        return HostMatrix.from_torch(self.data.filtered)

    @cached_property
    def _item_map(self) -> IdMap:
        return IdMap("item", self.data.item_ids)

    @cached_property
    def _catalog(self) -> Catalog:
        return Catalog(Search(self.items, self.score))

    @cached_property
    def _similarity_search(self) -> Search:
        search = self._catalog.search
        if self.score == "dot":  # by which the longest vectors would be near to everything
            search = Search(self.items, "cosine", search.rows)
        return search.restrict(_find_true_rows(self._unrestricted.trained_masks[1]))

    @cache_by_version("users", "items")
    def _user_search(self) -> Search:
        table, is_trained, is_folded = self.folded_users
        return Search(table, self.score, _find_true_rows(is_trained | is_folded))


def _find_true_rows(mask: Tensor) -> Indices | None:
    """The indices where `mask` is True, or None if that is all of them."""
    return None if mask.all() else np.flatnonzero(mask.numpy(force=True))
