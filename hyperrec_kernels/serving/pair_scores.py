"""The scores that `recommend` gives to chosen pairs, and the users who score an item highest.

Re-ranking raises only a user's best items, so a pair's score depends on that user's whole list.
"""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from hyperrec_kernels._core.dtypes import get_compute_dtype
from hyperrec_kernels.data.pairs import Indices
from hyperrec_kernels.ops.ranking import scores as score_ops
from hyperrec_kernels.serving.host_matrix import HostEntries, HostMatrix, sort_entries, to_tensor
from hyperrec_kernels.serving.ranker import Ranker, Ranking, get_chunk_size
from hyperrec_kernels.serving.search import Search


def compute_pair_scores(ranker: Ranker, user_rows: Indices, item_rows: Indices) -> Tensor:
    run = ranker.run
    users, user_indices = np.unique(user_rows, return_inverse=True)
    vectors, sources = run._take_users(users)
    scores = vectors.new_empty(len(user_rows), dtype=get_compute_dtype(vectors))
    indices = {"user_idx": run._to_indices(user_indices), "item_idx": run._to_indices(item_rows)}
    score_ops.score_pairs(vectors, run.items, scores, run.score, 1.0, None, **indices)
    values, is_popular = scores.numpy(force=True), np.array(sources, str) == "popular"
    keys = user_rows * len(run.items) + item_rows
    order = keys.argsort(kind="stable")
    sorted_keys = keys[order]
    for chunk in _rerank_users(ranker, users[~is_popular]):
        assert chunk.weights is not None
        # The chunks ascend by user, so each covers one range of the sorted pairs.
        start, stop = sorted_keys.searchsorted((chunk.rows[[0, -1]] + [0, 1]) * len(run.items))
        chunk_keys = chunk.rows * len(run.items) + chunk.columns
        chunk_order = chunk_keys.argsort()
        matches = chunk_keys.searchsorted(sorted_keys[start:stop], sorter=chunk_order)
        matches = chunk_order[matches.clip(max=len(chunk_keys) - 1)]
        is_found = chunk_keys[matches] == sorted_keys[start:stop]
        values[order[start:stop][is_found]] = chunk.weights[matches[is_found]]
    if (is_counted := is_popular[user_indices]).any():
        values[is_counted] = run._item_popularities[item_rows[is_counted]]
    return to_tensor(values, scores.device)


def _rerank_users(ranker: Ranker, rows: Indices) -> Iterator[HostEntries]:
    """The re-ranked items of these users with their scores, a chunk of users at a time."""
    if not ranker.depth:
        return
    step = get_chunk_size(ranker.depth)
    for start in range(0, len(rows), step):
        chunk = rows[start : start + step]
        result = ranker.find_items(chunk, ranker.run._take_users(chunk)[0], ranker.depth)
        scores, items = (x.numpy(force=True) for x in result)
        entries = HostEntries(chunk.repeat(items.shape[1]), items.ravel(), scores.ravel())
        if (is_item := entries.columns >= 0).any():
            yield entries.select(is_item)


def find_best_users(ranker: Ranker, search: Search, item_rows: Indices, k: int) -> list[Ranking]:
    """The best users of each of the distinct `item_rows`. `search` ranks the users' vectors.

    No score falls in re-ranking, so they are among the best k by the tables, the users whom an
    item's bias can lift to those, and the users with an affinity to an item of `item_rows`.
    """
    run = ranker.run
    item_indices = np.full(len(run.items), -1)
    item_indices[item_rows] = np.arange(len(item_rows))
    parts = [] if ranker.include_seen else run._known_parts
    excluded = [_find_entries(x, item_indices >= 0) for x in (*parts, run._low_rated)]
    excluded = [sort_entries([HostEntries(item_indices[x.columns], x.rows) for x in excluded])]
    scores, users = _find_contenders(ranker, search, item_rows, k, excluded)
    indices = np.arange(len(item_rows)).repeat(len(users) // max(len(item_rows), 1))
    found = [HostEntries(users, indices, scores).select(users >= 0)]
    raised_users = _find_raised_users(ranker, search, item_indices >= 0)
    if run.reranking is not None and run.reranking.item_biases is not None:
        raised_users = np.union1d(raised_users, users[users >= 0])
    for chunk in _rerank_users(ranker, raised_users):
        chunk = chunk._replace(columns=item_indices[chunk.columns])
        found.append(chunk.select(chunk.columns >= 0))
    users, indices, scores = map(np.concatenate, zip(*found, strict=True))
    order = np.lexsort((users, -scores, indices))
    # A user who was found twice keeps the first entry, which has the higher score.
    order = order[np.sort(np.unique((indices * len(run.users) + users)[order], True)[1])]
    bounds = indices[order].searchsorted(np.arange(len(item_rows) + 1))
    return [
        [(n, run.data.user_ids[users[x]], float(scores[x])) for n, x in enumerate(best[:k], 1)]
        for best in np.split(order, bounds[1:])[:-1]
    ]


def _find_contenders(
    ranker: Ranker, search: Search, item_rows: Indices, k: int, excluded: list[HostEntries]
) -> tuple[np.ndarray, Indices]:
    """Each item's best scores and users, down to its bias below the k-th score. Both are flat."""
    run, indices, count = ranker.run, ranker.run._to_indices(item_rows), k
    biases = run.reranking.item_biases if ranker.depth and run.reranking else None
    while True:
        scores, users = search.find_best(run.items[indices], count, excluded)
        if (
            biases is None
            or scores.shape[1] < count
            or not (scores[:, -1] + biases[indices] > scores[:, k - 1]).any()
        ):
            return scores.numpy(force=True).ravel(), users.numpy(force=True).ravel()
        count *= 8


def _find_entries(matrix: HostMatrix, column_mask: np.ndarray) -> HostEntries:
    """The entries of `matrix` in the columns where `column_mask` is True."""
    indices = np.flatnonzero(column_mask[matrix.columns])
    return HostEntries(matrix.offsets.searchsorted(indices, "right") - 1, matrix.columns[indices])


def _find_raised_users(ranker: Ranker, search: Search, item_mask: np.ndarray) -> Indices:
    """The users of `search` who have an affinity to an item of `item_mask`, ascending."""
    run = ranker.run
    if not ranker.depth or run.reranking is None:
        return np.empty(0, np.int64)
    neighbors = HostMatrix(*(x.numpy(force=True) for x in run.reranking.neighbors[:2]))
    is_source = np.zeros_like(item_mask)
    is_source[_find_entries(neighbors, item_mask).rows] = True
    parts = [_find_entries(x, is_source).rows for x in run._known_parts]
    if run.reranking.friends is not None:
        has_item = np.zeros(len(run.users), bool)
        for part in run._known_parts:
            has_item[_find_entries(part, item_mask).rows] = True
        parts.append(_find_entries(run._friends, has_item).rows)
    rows = np.unique(np.concatenate(parts))
    return rows if search.rows is None else np.intersect1d(rows, search.rows, assume_unique=True)
