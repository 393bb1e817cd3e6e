"""Splits the input at `test_start_time`, before anything is filtered, indexed or weighted."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hyperrec_kernels.data.messages import DataError, Report, format_count, note_count
from hyperrec_kernels.data.option_values import parse_time
from hyperrec_kernels.data.options import ReadOptions
from hyperrec_kernels.data.pairs import Mask, Numbers, Pairs, Sources
from hyperrec_kernels.data.preprocessing.filters import filter_rows, should_drop_zero_ratings
from hyperrec_kernels.data.preprocessing.matrices import (
    IdMap,
    Matrix,
    build_boolean_matrix,
    build_id_map,
    lookup_flat_indices,
    lookup_indices,
)
from hyperrec_kernels.data.preprocessing.times import (
    find_first_times,
    normalize_times,
    require_times,
)
from hyperrec_kernels.data.preprocessing.weights import Decay, build_weight_matrix, gather_weights


class NewUsers(NamedTuple):
    """Row n of `baskets` and `targets` is `ids[n]`. `targets` has extra columns for new items."""

    ids: list[str]
    baskets: Matrix
    basket_weights: Numbers | None
    targets: Matrix


def cut_sources(sources: Sources, options: ReadOptions) -> tuple[Sources, Pairs | None]:
    """`sources` with the later rows of earlier users as `test`, and the rows of the new users."""
    if (start := options.test_start_time) is None:
        return sources, None
    if sources.valid is not None or sources.test is not None:
        raise DataError("--test-start-time splits the main data; remove --valid and --test")
    main, links = sources.main, sources.social
    is_later = _find_later_rows(main, start)
    if is_later.all() or not is_later.any():
        times = main.values["time"]
        raise DataError(
            f"{main.name}: no row is {'before' if is_later.all() else 'at or after'} "
            f"--test-start-time {start}; the times range from {times.min()} to {times.max()}"
        )
    earlier = replace(main.select(~is_later), report=Report())
    earlier.report.extend(main.report)
    later = replace(
        main.select(is_later),
        name=f"{main.name} from {start}",
        report=Report(),
        paths=[],
        drops_zero_ratings=should_drop_zero_ratings(earlier),
    )
    later = filter_rows(later, options, earlier.report)
    is_new = lookup_indices(later.left, build_id_map(earlier.left)) < 0
    test = None if is_new.all() else later.select(~is_new)
    links = None if links is None else _drop_later_links(links, start)
    return Sources(earlier, links, None, test), later.select(is_new)


def _find_later_rows(pairs: Pairs, start: str | float) -> Mask:
    times, start_time = require_times(pairs, "--test-start-time"), parse_time(start)
    rows, limit = normalize_times(times), normalize_times(start_time)
    if rows.is_calendar and limit.is_calendar:
        return rows.values >= limit.values
    if "M" in (times.dtype.kind, start_time.dtype.kind):
        expected = "a date like 2024-01-31" if rows.is_calendar else "a number like its times"
        raise DataError(f"{pairs.name}: --test-start-time must be {expected}, got {start!r}")
    return times >= start_time


def _drop_later_links(links: Pairs, start: str | float) -> Pairs:
    if "time" not in links.values:
        note = f"{links.name}: has no times, so every link is taken to precede --test-start-time."
        links.report.notes.append(note)
        return links
    is_later, template = _find_later_rows(links, start), "dropped {} from --test-start-time on"
    links.report.record_dropped("later_links", links.name, int(is_later.sum()), "link", template)
    return links.select(~is_later)


def split_new_users(
    pairs: Pairs, items: IdMap, options: ReadOptions, decay: Decay | None, notes: list[str]
) -> NewUsers | None:
    """The earlier half of each user's interactions is the basket, and the rest are the targets."""
    if options.k_core is not None:
        pairs = pairs.select(lookup_indices(pairs.right, items) >= 0)
    all_items, users = build_id_map(pairs.right, known=items), build_id_map(pairs.left)
    rows, columns = lookup_indices(pairs.left, users), lookup_indices(pairs.right, all_items)
    matrix = build_boolean_matrix(rows, columns, (len(users), len(all_items)))
    degrees = np.diff(matrix.indptr)
    template = "did not score {} with a single interaction"
    note_count(notes, pairs.name, int((degrees == 1).sum()), "new user", template)
    if not (is_scored := degrees > 1).any():
        return None

    times = normalize_times(pairs.values["time"]).values
    first_times = find_first_times(times, lookup_flat_indices(pairs, users, all_items))
    entry_rows = np.arange(len(users)).repeat(degrees)
    tie_breakers = np.random.default_rng(0).permutation(matrix.nnz)
    order = np.lexsort((tie_breakers, first_times, entry_rows))
    first_targets = matrix.indptr[:-1] + degrees // 2
    baskets = matrix.copy()
    baskets.data[order] = np.arange(matrix.nnz) < first_targets[entry_rows]
    baskets.eliminate_zeros()
    targets, baskets = (matrix > baskets)[is_scored], baskets[is_scored, : len(items)]

    basket_weights = None
    if options.has_weights:
        # A repeat after the first target is not yet known when the user is served.
        known = pairs.select(times <= first_times[order[first_targets]][rows])
        decay = decay and decay._replace(reference_time=float(times.max()))
        weights = build_weight_matrix(known, users, all_items, decay)
        basket_weights = gather_weights(weights[is_scored, : len(items)], baskets)
    ids = [label for label, row in users.items() if is_scored[row]]
    notes.append(
        f"{pairs.name}: {format_count(len(ids), 'new user')} will be scored apart, on the later "
        f"half of their interactions ({targets.nnz:,}), from the earlier half."
    )
    return NewUsers(ids, baskets, basket_weights, targets)
