"""What requests read of a run: its vectors, and each user's interactions."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hyperrec_kernels.data import Dataset
from hyperrec_kernels.data.pairs import Indices
from hyperrec_kernels.runs.run import Recency, Reranking
from hyperrec_kernels.serving.fold_in import FoldedTable, fold_in, transpose_matrix
from hyperrec_kernels.serving.host_matrix import (
    HostEntries,
    HostMatrix,
    count_degrees,
    merge_entries,
    to_tensor,
)
from hyperrec_kernels.serving.recency import compute_age_factors, compute_ages
from hyperrec_kernels.serving.reranking import Term, list_terms
from hyperrec_kernels.serving.social_users import (
    SocialOnlyUsers,
    embed_social_only_users,
    find_social_only_users,
    select_friends,
)
from hyperrec_kernels.serving.table_cache import cache_by_version
from hyperrec_kernels.sparse import Csr, read_pattern, to_csr
from hyperrec_kernels.sparse.confidence import compute_confidences, compute_item_totals


class ServingTables(ABC):
    """The methods that take `rows` read only those users' data, if all of them were trained.

    The properties are computed once, and threads that race to do so get equal values.
    """

    data: Dataset
    users: Tensor
    items: Tensor
    reranking: Reranking | None
    recency: Recency | None

    @property
    @abstractmethod
    def score(self) -> str:
        """How a user and an item are compared."""

    @property
    @abstractmethod
    def positive_interactions(self) -> Csr:
        """Each user's known interactions."""

    @property
    @abstractmethod
    def trained_on(self) -> Tensor:
        """The interactions that the tables were trained on."""

    @property
    @abstractmethod
    def trained_masks(self) -> tuple[Tensor, Tensor]:
        """Which rows of `users` and of `items` were learned from an interaction."""

    @property
    @abstractmethod
    def _uses_links(self) -> bool:
        """Whether the model was trained on the links."""

    @property
    @abstractmethod
    def _known_parts(self) -> list[HostMatrix]:
        """The matrices whose union is `positive_interactions`."""

    @property
    @abstractmethod
    def _trained_parts(self) -> list[HostMatrix]:
        """The matrices whose union is `trained_on`. It is `_known_parts` if they are equal."""

    @property
    @abstractmethod
    def _time_matrices(self) -> list[HostMatrix]:
        """The matrices whose union is `trained_on`, with times as weights. It needs `recency`."""

    @cached_property
    def trained_interactions(self) -> Csr:
        """`trained_on` as plain arrays, on the device of the tables."""
        return read_pattern(self.trained_on, "interactions").to(self.items.device)

    @cache_by_version("users", "items")
    def folded_users(self) -> FoldedTable:
        """`users`, with each untrained user at the mean of their trained items and friends.

        An item has its confidence as its weight, and a friend has 1.
        For a user who has only links, that mean also includes the mean user, and is halved.
        """
        is_trained_user, is_trained_item = self.trained_masks
        neighbors = []
        if not is_trained_user.all():
            neighbors.append((self.reranking_history, self.items, is_trained_item))
            if self.data.social is not None:
                links = to_csr(self.data.social).to(self.users.device)
                links = links._replace(values=torch.ones_like(links.values))
                neighbors.append((links, self.users, is_trained_user))
        folded = fold_in(self.users, is_trained_user, neighbors, self.score)
        if (social_only := self._social_only) is None:
            return folded
        return embed_social_only_users(folded, social_only, self.score)

    @cached_property
    def _social_only(self) -> SocialOnlyUsers | None:
        """The users who have links and no known interaction, or None if there are none."""
        if self.data.social is None:
            return None
        links = to_csr(self.data.social).to(self.users.device)
        is_social_only = find_social_only_users(self.positive_interactions, links)
        if not is_social_only.any():
            return None
        friends = select_friends(links, is_social_only & self._uses_links, self.trained_masks[0])
        return SocialOnlyUsers(is_social_only, friends)

    @cache_by_version("users", "items")
    def folded_items(self) -> FoldedTable:
        """`items`, with each untrained item at the weighted mean of its trained users."""
        is_trained_user, is_trained_item = self.trained_masks
        neighbors = []
        if not is_trained_item.all():
            matrix = self._compute_known_confidences() or self.positive_interactions
            matrix = transpose_matrix(matrix.to(self.users.device))
            neighbors.append((matrix, self.users, is_trained_user))
        return fold_in(self.items, is_trained_item, neighbors, self.score)

    @property
    def excluded_items(self) -> Csr:
        """The items that are not recommended to each user: the known and the low-rated ones."""
        parts = self._list_exclusions(np.arange(len(self.users)))
        return merge_entries(parts).to_csr((len(self.users), len(self.items)), self.items.device)

    @property
    def reranking_history(self) -> Csr:
        """The items that re-rank each user's list: those trained on, or if none, all known ones."""
        return self._build_history(np.arange(len(self.users)))

    @cached_property
    def _low_rated(self) -> HostMatrix:
        return HostMatrix.from_flat_indices(self.data.low_rated, (len(self.users), len(self.items)))

    @cached_property
    def _item_popularities(self) -> NDArray[Any]:
        """Each item's number of users or, with weights, its total confidence."""
        if (confidences := self._compute_known_confidences()) is None:
            return count_degrees(self._known_parts, len(self.items))[1]
        return compute_item_totals(confidences).float().numpy()

    def _compute_known_confidences(self) -> Csr | None:
        """`positive_interactions` with their confidences, on the CPU, or None without weights."""
        if self.data.train_weights is None:
            return None
        shape = len(self.users), len(self.items)
        entries = merge_entries([x.take_rows(np.arange(shape[0])) for x in self._known_parts])
        weights = entries.to_csr(shape, torch.device("cpu"))
        return compute_confidences(weights, discounts_users=self.data.half_life is not None)

    def _to_indices(self, rows: Indices | list[int]) -> Tensor:
        return to_tensor(np.asarray(rows, np.int64), self.items.device)

    def _has_training_rows(self, rows: Indices) -> NDArray[np.bool_]:
        first, *others = self._trained_parts
        mask = first.count_entries(rows) > 0
        for part in () if mask.all() else others:
            mask |= part.count_entries(rows) > 0
        return mask

    def _take_users(self, rows: Indices) -> tuple[Tensor, list[str]]:
        """The vector of each of these users, and the `source` of their recommendations."""
        if self._has_training_rows(rows).all():
            if len(rows) == 1:
                return self.users.narrow(0, int(rows[0]), 1), ["model"]
            return self.users.index_select(0, self._to_indices(rows)), ["model"] * len(rows)
        vectors, *masks = (x[self._to_indices(rows)] for x in self.folded_users)
        sources = np.select([x.numpy(force=True) for x in masks], ["model", "folded"], "popular")
        return vectors, sources.tolist()

    def _list_exclusions(self, rows: Indices, include_seen: bool = False) -> list[HostEntries]:
        parts = [] if include_seen else self._known_parts
        return [x.take_rows(rows) for x in parts + [self._low_rated] * bool(self.data.low_rated)]

    def _take_history(self, rows: Indices) -> HostEntries:
        """These rows of `reranking_history`."""
        parts = [x.take_rows(rows) for x in self._trained_parts]
        if self._trained_parts is not self._known_parts:
            is_untrained = ~self._has_training_rows(rows)
            known = (x.take_rows(rows) for x in self._known_parts if is_untrained.any())
            parts += [entries.select(is_untrained[entries.rows]) for entries in known]
        entries = merge_entries(parts)
        if entries.weights is None:
            return entries
        weights = entries.to_csr((len(rows), len(self.items)), torch.device("cpu"))
        # Only the friends' term compares users, so only it needs the mean of all weights.
        has_friends = self.reranking is not None and self.reranking.friends is not None
        discounts_users = has_friends and self.data.half_life is not None
        confidences = compute_confidences(
            weights,
            discounts_users=discounts_users,
            mean_weight=self._mean_weight if discounts_users else None,
        )
        return entries._replace(weights=confidences.values.numpy())

    def _compute_age_factors(self, rows: Indices, history: HostEntries) -> NDArray[np.float32]:
        """The factor of each entry of `_take_history(rows)`. An untrained user's are all 1."""
        assert self.recency is not None
        factors = compute_age_factors(compute_ages(self._time_matrices, rows), self.recency.power)
        if len(factors) == len(history.rows):
            return factors
        padded_factors = np.ones(len(history.rows), np.float32)
        padded_factors[self._has_training_rows(rows)[history.rows]] = factors
        return padded_factors

    def _apply_recency(self, rows: Indices, history: HostEntries) -> HostEntries:
        """`history`, which is `_take_history(rows)`, with the weights of the item term."""
        if self.recency is None:
            return history
        factors = self._compute_age_factors(rows, history)
        weights = factors if history.weights is None else history.weights * factors
        return history._replace(weights=weights)

    @cached_property
    def _mean_weight(self) -> float:
        """The mean raw weight of the interactions that the tables were trained on."""
        weights = [x.weights for x in self._trained_parts if x.weights is not None]
        return float(sum(x.sum(dtype=np.float64) for x in weights) / sum(map(len, weights)))

    def _take_friends(self, rows: Indices) -> HostEntries | None:
        """These rows of the re-ranking's `friends`, if it has any."""
        if self.reranking is None or self.reranking.friends is None:
            return None
        return self._friends.take_rows(rows)

    @cached_property
    def _friends(self) -> HostMatrix:
        assert self.reranking is not None and self.reranking.friends is not None
        return HostMatrix(*(x.numpy(force=True) for x in self.reranking.friends[:3]))

    def _list_terms(
        self, user_count: int, history: HostEntries, friends: HostEntries | None
    ) -> list[Term]:
        """The re-ranking's terms for users with these entries, which are in CSR order."""
        assert self.reranking is not None
        device = self.items.device
        return list_terms(
            self.reranking,
            history.to_csr((user_count, self.items.shape[0]), device),
            friends and friends.to_csr((user_count, self.users.shape[0]), device),
            lambda rows: self._build_history(rows.numpy(force=True)),
        )

    def _build_history(self, rows: Indices) -> Csr:
        return self._take_history(rows).to_csr((len(rows), len(self.items)), self.items.device)
