"""Filters the inputs, indexes their ids and builds their matrices, ready to be split."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hyperrec_kernels.data.messages import DataError, Report, note_count
from hyperrec_kernels.data.options import ReadOptions
from hyperrec_kernels.data.pairs import Numbers, Pairs, Sources
from hyperrec_kernels.data.preprocessing.cutoff import NewUsers, cut_sources, split_new_users
from hyperrec_kernels.data.preprocessing.filters import (
    filter_held_out,
    filter_links,
    filter_main,
    select_low_rated,
    should_drop_zero_ratings,
)
from hyperrec_kernels.data.preprocessing.matrices import (
    IdMap,
    Matrix,
    append_social_only_users,
    build_boolean_matrix,
    build_id_map,
    build_interaction_matrix,
    build_link_matrix,
    lookup_flat_indices,
    lookup_indices,
)
from hyperrec_kernels.data.preprocessing.splits import split_interactions
from hyperrec_kernels.data.preprocessing.times import find_first_times, require_times
from hyperrec_kernels.data.preprocessing.weights import (
    Decay,
    build_weight_matrix,
    check_weight_columns,
    resolve_decay,
)

# A shape inferred from indices can fit when transposed by chance, but few entries lie outside.
_MAX_NEW_ID_SHARE = 0.1


@dataclass(frozen=True)
class UnsplitData:
    """The inputs as matrices. `valid` and `test` are None where they were not given.

    `times` has the earliest time of each entry of `main`.
    `main_weights` and `valid_weights` have the summed weights of the rows of those inputs.
    `inferred` has the properties of the main data that `read_events` applies to further rows.
    """

    name: str
    users: IdMap
    items: IdMap
    main: Matrix
    times: Numbers | None
    options: ReadOptions
    valid: Matrix | None
    test: Matrix | None
    social: Matrix | None
    low_rated: list[int]
    filtered_users: IdMap
    filtered: Matrix | None
    report: Report
    main_weights: Matrix | None
    valid_weights: Matrix | None
    decay: Decay | None
    inferred: dict[str, Any]
    new_users: NewUsers | None
    paths: list[str]

    def split(self, seed: int) -> list[Matrix]:
        """The training, validation and test matrices."""
        given = (self.valid, self.test)
        held_out_count = sum(part is None for part in given)
        default = None if self.options.test_start_time is None else "time"
        method, notes = self.options.split or default, self.report.notes
        train, *held_out = split_interactions(
            self.name, self.main, self.times, held_out_count, method, seed, notes
        )
        return [train, *(held_out.pop(0) if part is None else part for part in given)]


def assemble_matrices(sources: Sources, options: ReadOptions) -> UnsplitData:
    """The test data is processed last, so that nothing else depends on it."""
    report = Report()
    sources, new_user_rows = cut_sources(sources, options)
    for held_out in filter(None, (sources.valid, sources.test)):
        _refuse_transposed(held_out, sources.main)
    main = filter_main(sources.main, options, report)
    users, items = main_ids = build_id_map(main.left), build_id_map(main.right)
    check_weight_columns(main, options)
    decay = resolve_decay(main, options, report.notes)
    valid = test = social = main_weights = valid_weights = None
    if sources.valid is not None:
        pairs = filter_held_out(sources.valid, options, *main_ids, report)
        users, items = build_id_map(main.left, pairs.left), build_id_map(main.right, pairs.right)
    unfiltered = [given for given in (sources.main, sources.valid) if given]
    interacting_user_count, link_report = len(users), Report()
    if sources.social is not None:
        links = filter_links(sources.social, link_report)
        if options.k_core is None and not options.drop_social_only:
            users = append_social_only_users(users, links, unfiltered, link_report)
        social = build_link_matrix(links, users, options.undirected, link_report)
    matrix = build_interaction_matrix(main, users, items, report)
    if options.has_weights:
        main_weights = build_weight_matrix(main, users, items, decay)
        low, median, high = np.quantile(main_weights.data, [0, 0.5, 1])
        report.notes.append(
            f"{main.name}: the weights range from {low:.3g} to {high:.3g}, median {median:.3g}."
        )
    if sources.valid is not None:
        valid = _build_held_out_matrix(pairs, users, items, matrix, None, report)
        if options.has_weights:
            valid_weights = build_weight_matrix(pairs, users, items, decay)
    report.notes += link_report.notes
    report.dropped |= link_report.dropped
    is_unfiltered = main is sources.main and sources.valid is None
    exclusions = _collect_exclusions([] if is_unfiltered else unfiltered, users, items, options)
    needs_split = sources.valid is None or sources.test is None
    times = _find_first_times(main, users, items, options, needs_split)
    if sources.test is not None:
        pairs = filter_held_out(sources.test, options, *main_ids, report)
        test_id_maps = build_id_map(pairs.left, known=users), build_id_map(pairs.right, known=items)
        social_only_rows = slice(interacting_user_count, None)
        test = _build_held_out_matrix(pairs, *test_id_maps, matrix, valid, report, social_only_rows)
    new_users = None
    if new_user_rows is not None:
        test = type(matrix)(matrix.shape, dtype=bool) if test is None else test
        new_users = split_new_users(new_user_rows, items, options, decay, report.notes)
    return UnsplitData(
        main.name,
        users,
        items,
        matrix,
        times,
        options,
        valid,
        test,
        social,
        *exclusions,
        report,
        main_weights,
        valid_weights,
        decay,
        {
            "columns": main.columns,
            "layout": main.layout,
            "drops_zero_ratings": should_drop_zero_ratings(sources.main),
        },
        new_users,
        [path for pairs in sources if pairs is not None for path in pairs.paths],
    )


def _refuse_transposed(held_out: Pairs, main: Pairs) -> None:
    """Raise if the matrix `held_out` fits the shape of `main` only when it is transposed."""
    if held_out.shape is None or main.shape is None:
        return
    (height, width), (user_count, item_count) = held_out.shape, main.shape
    if (height > user_count or width > item_count) and width <= user_count and height <= item_count:
        is_outside = (held_out.left.codes >= user_count) | (held_out.right.codes >= item_count)
        if (width, height) == main.shape or is_outside.mean() > _MAX_NEW_ID_SHARE:
            raise DataError(
                f"{held_out.name}: its shape {held_out.shape} looks transposed, given the shape "
                f"{main.shape} of {main.name}; give it as users x items, or with at least "
                f"{user_count} rows and {item_count} columns"
            )


def _collect_exclusions(
    sources: list[Pairs], users: IdMap, items: IdMap, options: ReadOptions
) -> tuple[list[int], IdMap, Matrix | None]:
    """What `Dataset` holds as `low_rated`, `filtered_user_ids` and `filtered`."""
    if not sources:
        return [], {}, None
    low_rated_pairs = (select_low_rated(given, options) for given in sources)
    flat_indices = [lookup_flat_indices(given, users, items) for given in low_rated_pairs if given]
    low_rated = np.unique(np.concatenate(flat_indices)).tolist() if flat_indices else []
    removed = [pairs.select(lookup_indices(pairs.left, users) < 0) for pairs in sources]
    removed = [pairs.select(lookup_indices(pairs.right, items) >= 0) for pairs in removed]
    removed_users = build_id_map(*(pairs.left for pairs in removed))
    rows = np.concatenate([lookup_indices(pairs.left, removed_users) for pairs in removed])
    columns = np.concatenate([lookup_indices(pairs.right, items) for pairs in removed])
    filtered = build_boolean_matrix(rows, columns, (len(removed_users), len(items)))
    return low_rated, removed_users, filtered


def _find_first_times(
    pairs: Pairs, users: IdMap, items: IdMap, options: ReadOptions, needs_split: bool
) -> Numbers | None:
    """Each matrix entry's earliest time, which for a repeated pair is its first occurrence."""
    is_required = needs_split and options.is_by_time
    if not is_required and (options.ignores_order or "time" not in pairs.values):
        return None
    times = require_times(pairs, f"--split {options.split}")
    if times.min() == times.max():
        if not is_required:
            return None
        raise DataError(f"{pairs.name}: every row has the same time; check --time-column")
    return find_first_times(times, lookup_flat_indices(pairs, users, items))


def _build_held_out_matrix(
    pairs: Pairs,
    users: IdMap,
    items: IdMap,
    main: Matrix,
    valid: Matrix | None,
    report: Report,
    social_only_rows: slice = slice(0),
) -> Matrix:
    """The `pairs` that are in neither `main` nor `valid`. Their ids are a prefix of the id maps."""
    matrix = build_interaction_matrix(pairs, users, items, report)
    for noun, other in (("training", main), ("validation", valid)):
        if other is not None:
            padded = other.copy()
            padded.resize(matrix.shape)
            before, matrix = matrix.nnz, matrix > padded
            template = f"dropped {{}} also in the {noun} data"
            report.record_dropped(
                f"also_in_{noun}", pairs.name, before - matrix.nnz, "interaction", template
            )
    if not matrix.nnz:
        raise DataError(
            f"{pairs.name}: every interaction is also in the training or validation data; "
            "give data that was held out"
        )
    is_scored_user = main.getnnz(axis=1) > 0
    is_scored_user[social_only_rows] = True
    trained = matrix[np.flatnonzero(is_scored_user)][:, np.flatnonzero(main.getnnz(axis=0))]
    if not trained.nnz:
        raise DataError(
            f"{pairs.name}: no interaction has both its user and its item in the training data; "
            "check that the ids are written the same way"
        )
    template = "kept {} whose user or item is not in the training data"
    note_count(report.notes, pairs.name, matrix.nnz - trained.nnz, "interaction", template)
    return matrix
