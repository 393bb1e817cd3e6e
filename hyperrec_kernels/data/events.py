"""Reads further events in the way that an existing data set was read."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hyperrec_kernels.data.dataset import Dataset
from hyperrec_kernels.data.messages import DataError, Report
from hyperrec_kernels.data.option_values import MAX_WEIGHT
from hyperrec_kernels.data.options import ReadOptions
from hyperrec_kernels.data.pairs import Ids, Numbers, Pairs
from hyperrec_kernels.data.preprocessing.filters import filter_links, filter_rows, select_low_rated
from hyperrec_kernels.data.preprocessing.matrices import build_id_map, lookup_indices
from hyperrec_kernels.data.preprocessing.times import (
    is_unix_seconds,
    normalize_times,
    require_times,
)
from hyperrec_kernels.data.preprocessing.weights import (
    MIN_WEIGHT,
    Decay,
    check_weight_columns,
    compute_row_weights,
)
from hyperrec_kernels.data.readers.columns import Roles
from hyperrec_kernels.data.readers.files import read_files

# These would put the new weights on another scale than the data set's, or they select its rows.
FIXED_OPTIONS = ("half_life", "count_repeats", "k_core", "split", "test_start_time")
# These apply only to events that have the same columns, which the "inferred" record lists.
_INFERRED_OPTIONS = tuple(f"{noun}_column" for noun in ("user", "item", "rating", "time", "event"))


@dataclass(frozen=True, eq=False)
class Events:
    """Event n is `user_ids[user_indices[n]]` with `item_ids[item_indices[n]]`, in input order.

    `weights` is None if the data set has none. They are decayed to `reference_time`, the latest
    time of the data set and the events, and `decay_weights` brings the data set's to that time.
    `times` is None unless the data set has times or a `half_life`. Events without valid times all
    have one time, just after the data set's latest. `low_rated` has the (user, item) ids of the
    rows that were dropped for their rating.
    """

    user_ids: list[str]
    item_ids: list[str]
    user_indices: Numbers
    item_indices: Numbers
    weights: Numbers | None
    times: Numbers | None
    reference_time: float | None
    decay_factor: float
    low_rated: list[tuple[str, str]]
    notes: list[str]
    source_paths: list[str]

    def __len__(self) -> int:
        return len(self.user_indices)

    def decay_weights(self, weights: Any) -> Any:
        """The data set's `weights`, a tensor or an array, decayed to `reference_time`."""
        return (weights * self.decay_factor).clip(MIN_WEIGHT, MAX_WEIGHT)


def read_events(events: Any, data: Dataset, **options: Any) -> Events:
    """Read files, a frame or a sparse matrix with `data.read_options`, which `options` override.

    Ratings and weights filter the rows. Nothing is split, and `k_core` does not apply.
    """
    if fixed := [name for name in FIXED_OPTIONS if name in options]:
        raise DataError(f"{fixed[0]} applies to a whole data set, and not to further events")
    (read_options, inferred), report = _restore_options(data, options), Report()
    if read_options.has_weights != (data.train_weights is not None):
        raise DataError("further events must have weights if and only if the data set has them")
    has_times = data.train_times is not None
    roles = tuple(
        role._replace(previous=inferred.get("columns", {}).get(role.noun))
        for role in read_options.get_interaction_roles(is_main=True, keeps_times=has_times)
    )
    given = _read_source("events", events, roles, read_options.layout, inferred.get("layout"))
    given = replace(given, drops_zero_ratings=inferred.get("drops_zero_ratings"))
    if read_options.min_rating is not None and "rating" not in given.values:
        raise DataError(f"{given.name}: found no ratings for --min-rating; pass --rating-column")
    if (
        data.low_rated
        and not inferred
        and read_options.min_rating is None
        and "rating" in given.values
    ):
        raise DataError(
            f"{given.name}: the data set was filtered by rating, but its min_rating was not saved; "
            "pass --min-rating"
        )
    pairs = filter_rows(given, read_options, report)
    check_weight_columns(pairs, read_options)
    times, decay, decay_factor = None, None, 1.0
    if data.half_life is not None and data.reference_time is not None:
        times = normalize_times(require_times(pairs, "--half-life")).values
        decay = Decay(max(data.reference_time, float(times.max())), data.half_life)
        decay_factor = float(decay.compute_factors(data.reference_time))
        decay.note_age(report.notes, f"{pairs.name}: the median row", float(np.median(times)))
        decay.note_age(report.notes, f"after {pairs.name}, the earlier data", data.reference_time)
    elif has_times:
        times = _read_times(pairs, data, report.notes)
    weights = compute_row_weights(pairs, decay) if read_options.has_weights else None
    low_rated = select_low_rated(given, read_options)
    return Events(
        pairs.left.labels,
        pairs.right.labels,
        pairs.left.codes.astype(np.int64),
        pairs.right.codes.astype(np.int64),
        None if weights is None else weights.astype(np.float32),
        times,
        None if decay is None else decay.reference_time,
        decay_factor,
        list(zip(low_rated.left.to_list(), low_rated.right.to_list(), strict=True)),
        report.notes,
        pairs.paths,
    )


def _read_times(pairs: Pairs, data: Dataset, notes: list[str]) -> Numbers:
    """The times of `pairs` on the scale of `data`. Without such times, one after its latest."""
    splits = [getattr(data, f"{name}_times") for name in data.list_main_split_names()]
    known_times = np.concatenate([times.numpy(force=True) for times in splits])
    latest_time, problem = known_times.max(), "has no times"
    if "time" in pairs.values:
        times = normalize_times(pairs.values["time"])
        if times.is_calendar or not is_unix_seconds(latest_time):
            if (known_times > times.values.max()).mean() > 0.5:
                notes.append(
                    f"{pairs.name}: every row is older than most of the earlier data; "
                    "check that both have the same time format and origin."
                )
            return times.values
        problem = "has no dates or Unix times, unlike the earlier data"
    notes.append(f"{pairs.name}: {problem}, so its rows count as later than all earlier rows.")
    return np.full(len(pairs), np.nextafter(latest_time, np.inf))


def read_links(links: Any, data: Dataset, **options: Any) -> Pairs:
    """Further links, read as `read_events` reads events. An undirected one comes both ways."""
    if data.social is None:
        raise DataError("the data set has no links, so social cannot add any")
    read_options, report = _restore_options(data, options)[0], Report()
    pairs = filter_links(_read_source("social", links, read_options.get_link_roles()), report)
    if read_options.undirected:
        users = build_id_map(pairs.left, pairs.right)
        codes = [lookup_indices(ids, users) for ids in (pairs.left, pairs.right)]
        left, right = (Ids(list(users), np.concatenate(x)) for x in (codes, codes[::-1]))
        pairs = replace(pairs, left=left, right=right, values={})
    return replace(pairs, report=report)


def _restore_options(data: Dataset, options: dict[str, Any]) -> tuple[ReadOptions, dict[str, Any]]:
    """The options of `data` under `options`, and what its reader inferred."""
    saved = dict(data.read_options)
    inferred = saved.pop("inferred", {})
    for name in ("test_start_time", *(_INFERRED_OPTIONS if inferred else ())):
        saved.pop(name, None)
    return ReadOptions(**saved | options), inferred


def _read_source(
    name: str, source: Any, roles: Roles, layout: str | None = None, hint: str | None = None
) -> Pairs:
    first = source[0] if isinstance(source, list | tuple) and source else source
    if isinstance(first, str | os.PathLike):
        return read_files(source, roles, layout, hint)

    from hyperrec_kernels.data.readers.memory import is_sparse, read_frame, read_sparse

    is_matrix = is_sparse(source) or hasattr(source, "__dlpack__")
    return (read_sparse if is_matrix else read_frame)(name, source, roles)
