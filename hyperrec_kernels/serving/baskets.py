"""New users, who are described by weighted items and friends and embedded at their mean."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hyperrec_kernels.data.id_text import format_id
from hyperrec_kernels.serving.fold_in import normalize_anchors
from hyperrec_kernels.serving.host_matrix import HostEntries, to_tensor
from hyperrec_kernels.serving.ids import is_id_collection
from hyperrec_kernels.serving.ranker import Ranker, Ranking, get_chunk_size, label_rankings


class Basket(NamedTuple):
    """The weight of each item row and of each friend's row."""

    items: dict[int, float]
    friends: dict[int, float]

    @property
    def total_weight(self) -> float:
        return sum(self.items.values()) + sum(self.friends.values())


def pair_baskets(items: Any, friends: Any) -> dict[str, tuple[Any, Any]]:
    """The items and the friends of each new user, by the id under which the user is listed."""
    arguments = {"items": _split_baskets("items", items)}
    arguments["friends"] = _split_baskets("friends", friends)
    (item_sets, has_many_items), (friend_sets, has_many_friends) = arguments.values()
    if not (has_many_items or has_many_friends):
        return {"new": (item_sets, friend_sets)}
    for name, (baskets, is_many) in arguments.items():
        if not is_many and (not is_id_collection(baskets) or len(baskets)):
            raise ValueError(f"with several new users, {name} must hold one collection for each")
    item_sets, friend_sets = (baskets if is_many else {} for baskets, is_many in arguments.values())
    if item_sets and friend_sets and item_sets.keys() != friend_sets.keys():
        label = min(item_sets.keys() ^ friend_sets.keys())
        raise ValueError(f"items and friends must list the same users, but only one has {label!r}")
    return {x: (item_sets.get(x, ()), friend_sets.get(x, ())) for x in item_sets | friend_sets}


def _split_baskets(name: str, argument: Any) -> tuple[Any, bool]:
    """`(argument, False)` for one user's ids; for several users, a dict by user id and True."""
    if isinstance(argument, Mapping):
        labels, members = list(argument), list(argument.values())
    elif is_id_collection(argument) and getattr(argument, "ndim", 0) != 1:
        if hasattr(argument, "columns"):
            raise TypeError(f"{name} must be ids or collections of ids, got a table")
        members = argument = list(argument)
        labels = [f"new-{index}" for index in range(len(members))]
    elif getattr(argument, "dtype", None) == np.dtype(object):  # a pandas groupby's lists
        members = list(argument)
        labels = list(getattr(argument, "index", (f"new-{n}" for n in range(len(members)))))
    else:
        return argument, False
    is_nested = [is_id_collection(member) for member in members]
    if not any(is_nested):
        return argument, False
    if not all(is_nested):
        raise ValueError(f"{name} mixes ids with collections of ids; give each user a collection")
    baskets = dict(zip(map(format_id, labels), members, strict=True))
    if len(baskets) < len(members):
        raise ValueError(f"{name} lists a user more than once")
    return baskets, True


def rank_baskets(
    ranker: Ranker, baskets: Iterable[Basket], k: int
) -> Iterator[tuple[Ranking, str]]:
    """The ranking of each basket and its source. One with no weight gets the popular items."""
    for chunk in batched(baskets, get_chunk_size(k)):
        weighted = [basket for basket in chunk if basket.total_weight]
        rankings = _rank_means(ranker, weighted, k)
        for basket in chunk:
            if basket.total_weight:
                yield next(rankings), "folded"
            else:
                own_items = np.fromiter(() if ranker.include_seen else basket.items, np.int64)
                yield ranker.rank_popular(k, own_items), "popular"


def _rank_means(ranker: Ranker, baskets: list[Basket], k: int) -> Iterator[Ranking]:
    run = ranker.run
    totals = np.array([basket.total_weight for basket in baskets])
    if not np.isfinite(totals).all():
        raise ValueError("the weights of a new user must have a finite sum")
    items = _collect_entries([basket.items for basket in baskets], totals)
    friends = _collect_entries([basket.friends for basket in baskets], totals)
    vectors = run.items.new_zeros(len(baskets), run.items.shape[1])
    if len(items.rows):
        vectors += _sum_anchors(items, run.folded_items.table, run.score, len(baskets))
    if len(friends.rows):
        vectors += _sum_anchors(friends, run.folded_users.table, run.score, len(baskets))
    excluded = [] if ranker.include_seen else [items]
    result = ranker.rank_vectors(vectors, k, excluded, items, friends)
    yield from label_rankings(run.data.item_ids, *result)


def _collect_entries(weights: list[dict[int, float]], totals: Any) -> HostEntries:
    """A row for each of `weights`, divided by its entry of `totals`."""
    rows = np.arange(len(weights)).repeat([len(row) for row in weights])
    columns = np.array([column for row in weights for column in row], np.int64)
    values = np.array([weight for row in weights for weight in row.values()], np.float64)
    return HostEntries(rows, columns, values / totals[rows])


def _sum_anchors(entries: HostEntries, table: Tensor, score: str, row_count: int) -> Tensor:
    assert entries.weights is not None
    arrays = entries.columns, entries.weights, np.bincount(entries.rows, minlength=row_count)
    columns, weights, lengths = (to_tensor(x, table.device) for x in arrays)
    terms = normalize_anchors(table[columns], score) * weights[:, None].to(table.dtype)
    return torch.segment_reduce(terms, "sum", lengths=lengths)
