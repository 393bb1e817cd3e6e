"""Drops interactions by their rating or weight, or outside the k-core."""

import numpy as np

from hyperrec_kernels.data.messages import DataError, Report, note_count
from hyperrec_kernels.data.options import ReadOptions
from hyperrec_kernels.data.pairs import Mask, Pairs
from hyperrec_kernels.data.preprocessing.matrices import IdMap, build_boolean_matrix, lookup_indices


def filter_main(pairs: Pairs, options: ReadOptions, report: Report) -> Pairs:
    if options.min_rating is not None and "rating" not in pairs.values:
        raise DataError(
            f"{pairs.name}: found no ratings for --min-rating; pass --rating-column if it has them"
        )
    kept = filter_rows(pairs, options, report)
    if options.k_core is not None:
        kept = _select_core_rows(
            kept, _find_k_core_rows(kept, options.k_core), options.k_core, report
        )
    for noun, before, after in (("user", pairs.left, kept.left), ("item", pairs.right, kept.right)):
        removed_count = len(before.labels) - len(after.labels)
        note_count(report.notes, pairs.name, removed_count, noun, "the filters removed {}")
    return kept


def filter_held_out(
    pairs: Pairs, options: ReadOptions, users: IdMap, items: IdMap, report: Report
) -> Pairs:
    """The core is that of the main data alone, whose ids are `users` and `items`."""
    pairs = filter_rows(pairs, options, report)
    if options.k_core is None:
        return pairs
    is_known = (lookup_indices(pairs.left, users) >= 0) & (lookup_indices(pairs.right, items) >= 0)
    return _select_core_rows(pairs, is_known, options.k_core, report)


def filter_links(links: Pairs, report: Report) -> Pairs:
    """Drop the links whose weight is not positive, which state distrust."""
    report.extend(links.report)
    if "rating" not in links.values or not links.values["rating"].any():
        return links
    keep = ~(links.values["rating"] <= 0)
    if keep.all():
        return links
    if not keep.any():
        raise DataError(f"{links.name}: no link has a weight above 0; check that column")
    template = "dropped {} with a weight of 0 or less"
    report.record_dropped("distrust_links", links.name, int((~keep).sum()), "link", template)
    return links.select(keep)


def select_low_rated(pairs: Pairs, options: ReadOptions) -> Pairs:
    return pairs.select(_find_low_ratings(pairs, options.min_rating))


def should_drop_zero_ratings(pairs: Pairs) -> bool | None:
    """Whether 0 is a dislike, or None without ratings.

    It is, except on a scale such as 0 to 10, where it may mean "not rated", and in a column that
    holds nothing else.
    """
    if pairs.drops_zero_ratings is not None or (ratings := pairs.values.get("rating")) is None:
        return pairs.drops_zero_ratings
    is_scale = (ratings > 1).any() and not (pairs.ratings_are_counts or (ratings < 0).any())
    return bool((ratings > 0).any() and not is_scale)


def _find_low_ratings(pairs: Pairs, min_rating: float | None) -> Mask:
    """The rows that do not reach `min_rating`, or without it those that record a dislike."""
    if (ratings := pairs.values.get("rating")) is None:
        return np.zeros(len(pairs), bool)
    if min_rating is not None:
        # A Python float is cast to the ratings' dtype, so float32 3.1 is not below 3.1.
        return ~(ratings >= float(min_rating))
    return ratings <= 0 if should_drop_zero_ratings(pairs) else ratings < 0


def filter_rows(pairs: Pairs, options: ReadOptions, report: Report) -> Pairs:
    """Drop rows by their rating and their weight.

    It is the first filter of every interaction input, so it also adds the reader's notes.
    """
    report.extend(pairs.report)
    if not len(pairs) and "no_user" in pairs.report.dropped:
        raise DataError(f"{pairs.name}: no row has a user; check the export, or pass --user-column")
    if not len(pairs):
        raise DataError(f"{pairs.name}: holds no interactions; check the export")
    pairs = _filter_by_rating(pairs, options, report)
    for noun in ("event", "weight"):
        if noun in pairs.values and not (keep := pairs.values[noun] > 0).all():
            if not keep.any():
                raise DataError(f"{pairs.name}: every row has a weight of 0; check the {noun}s")
            pairs = _select_rows(pairs, keep, "zero_weight", "with a weight of 0", report)
    return pairs


def _filter_by_rating(pairs: Pairs, options: ReadOptions, report: Report) -> Pairs:
    is_low = _find_low_ratings(pairs, options.min_rating)
    if options.min_rating is None:
        if is_low.any():
            return _select_rows(pairs, ~is_low, "not_positive", "rated 0 or less", report)
        if "rating" in pairs.values:
            zero_count = int((pairs.values["rating"] == 0).sum())
            template = "kept {} rated 0, which --min-rating would drop"
            note_count(report.notes, pairs.name, zero_count, "row", template)
        return pairs
    if "rating" in pairs.values:
        if (is_unrated := np.isnan(pairs.values["rating"])).any():
            if is_unrated.all():
                raise DataError(f"{pairs.name}: no row has a rating; check --rating-column")
            pairs = _select_rows(pairs, ~is_unrated, "no_rating", "with no rating", report)
            is_low = is_low[~is_unrated]
        reason = f"rated below {options.min_rating:g}"
        return _select_rows(pairs, ~is_low, "below_min_rating", reason, report)
    if pairs.rating_candidates:
        raise DataError(
            f"{pairs.name}: found no ratings for --min-rating, but column "
            f"{' or '.join(pairs.rating_candidates[:8])} may hold them; "
            "name it rating, pass --rating-column, or remove it if it does not"
        )
    report.notes.append(f"{pairs.name}: found no ratings, so --min-rating dropped nothing.")
    return pairs


def _select_core_rows(pairs: Pairs, keep: Mask, k: int, report: Report) -> Pairs:
    return _select_rows(pairs, keep, "outside_k_core", f"outside the {k}-core", report)


def _select_rows(pairs: Pairs, keep: Mask, cause: str, reason: str, report: Report) -> Pairs:
    if not keep.any():
        raise DataError(f"{pairs.name}: every row is {reason}; lower that limit")
    report.record_dropped(cause, pairs.name, int((~keep).sum()), "row", f"dropped {{}} {reason}")
    return pairs.select(keep)


def _find_k_core_rows(pairs: Pairs, k: int) -> Mask:
    """The rows left after repeatedly removing the users and items of degree below `k`.

    An iteration visits only the removed nodes' neighbours, because a path takes many iterations.
    """
    users, items = pairs.left.codes, pairs.right.codes + np.int64(len(pairs.left.labels))
    node_count = len(pairs.left.labels) + len(pairs.right.labels)
    graph = build_boolean_matrix(users, items, (node_count, node_count))
    graph = graph + graph.T
    degrees, is_in_core = np.diff(graph.indptr), np.ones(node_count, bool)
    removed = np.flatnonzero(degrees < k)
    while len(removed):
        is_in_core[removed] = False
        neighbors, removed_edge_counts = np.unique(graph[removed].indices, return_counts=True)
        degrees[neighbors] -= removed_edge_counts
        removed = neighbors[is_in_core[neighbors] & (degrees[neighbors] < k)]
    return is_in_core[users] & is_in_core[items]
