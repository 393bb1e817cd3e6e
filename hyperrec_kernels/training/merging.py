"""Appends events to a data set, keeping the index of every user and item."""

import dataclasses
import warnings
from itertools import count, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperrec_kernels.data import Dataset, Events
from hyperrec_kernels.data.messages import format_count
from hyperrec_kernels.data.option_values import MAX_WEIGHT
from hyperrec_kernels.data.pairs import Indices, Numbers, Pairs
from hyperrec_kernels.data.preprocessing.times import find_first_times
from hyperrec_kernels.serving.host_matrix import HostEntries, HostMatrix, sort_entries
from hyperrec_kernels.serving.recency import list_time_matrices
from hyperrec_kernels.sparse import Shape


class _ExtendedIds:
    """`known_ids`, and then the other `event_ids` in the order in which a data set lists ids."""

    def __init__(self, known_ids: list[str], event_ids: list[str]) -> None:
        self.rows = dict(zip(known_ids, count()))
        added_ids = sorted({x for x in event_ids if x not in self.rows}, key=lambda x: (len(x), x))
        self.rows.update(zip(added_ids, count(len(known_ids))))
        self.labels = known_ids + added_ids

    def get_rows(self, labels: list[str]) -> Indices:
        """The row of each label, or -1."""
        return np.fromiter(map(self.rows.get, labels, repeat(-1)), np.int64, len(labels))


def _normalize_number(label: str) -> str:
    return label.removesuffix(".0").lstrip("0")


def _warn_reformatted_ids(noun: str, labels: list[str], known_count: int) -> None:
    """pandas and spreadsheets turn the id `007` into `7`, and `7` into `7.0`."""
    added = {key: x for x in labels[known_count:] if (key := _normalize_number(x)).isdigit()}
    known = labels[:known_count] if added else []
    if matches := {added[key]: x for x in known if (key := _normalize_number(x)) in added}:
        new_label, known_label = next(iter(matches.items()))
        warnings.warn(
            f"added {format_count(len(matches), f'new {noun}')} like {new_label!r}, which is the "
            f"same number as the known {known_label!r}; ids are text, so check that the events' "
            "ids were not converted to numbers",
            stacklevel=1,
        )


def _read_entries(matrix: Tensor, weights: Tensor | None = None) -> HostEntries:
    offsets, columns, values = HostMatrix.from_torch(matrix, weights)
    return HostEntries(np.arange(len(offsets) - 1).repeat(np.diff(offsets)), columns, values)


def _build_matrix(parts: list[HostEntries], shape: Shape) -> tuple[Tensor, Tensor]:
    """The union of `parts` as a CSR tensor of ones, and the summed weight of each entry."""
    matrix = sort_entries(parts).to_csr(shape, torch.device("cpu"))
    ones = torch.ones_like(matrix.values)
    return matrix._replace(values=ones).to_torch(), matrix.values.clamp(max=MAX_WEIGHT)


def _merge_times(data: Dataset, added: HostEntries, added_times: Numbers) -> Tensor:
    """The earliest time of each distinct pair of the main data and `added`, in CSR order."""
    rows = np.arange(data.num_users)
    parts = [matrix.take_rows(rows) for matrix in list_time_matrices(data, is_refit=True)]
    parts.append(added._replace(weights=added_times))
    users, items, times = map(np.concatenate, zip(*parts, strict=True))
    return torch.from_numpy(find_first_times(times, users * (int(items.max()) + 1) + items))


def _remove_entries(entries: HostEntries, removed: HostEntries) -> HostEntries:
    keys, removed_keys = ((x.rows << 32) + x.columns for x in (entries, removed))
    return entries.select(~np.isin(keys, removed_keys))


def append_events(
    data: Dataset, events: Events, links: Pairs | None
) -> tuple[Dataset, HostEntries]:
    """The data set whose `train` is the main data of `data` with `events`, and those as entries.

    Separate validation and test data stay held out, apart from the pairs that are among `events`.
    The ids that only the test data holds have no labels, so they stay unknown. The new
    users of a `test_start_time` are dropped.
    """
    linked_ids = []
    if links is not None and not data.read_options.get("drop_social_only"):
        linked_ids = links.left.labels + links.right.labels
    users = _ExtendedIds(data.user_ids, events.user_ids + linked_ids)
    items = _ExtendedIds(data.item_ids, events.item_ids)
    _warn_reformatted_ids("user", users.labels, data.num_users)
    _warn_reformatted_ids("item", items.labels, data.num_items)
    shape = len(users.labels), len(items.labels)
    added = HostEntries(
        users.get_rows(events.user_ids)[events.user_indices],
        items.get_rows(events.item_ids)[events.item_indices],
        events.weights,
    )
    train, valid, test = (
        _read_entries(matrix, None if weights is None else events.decay_weights(weights))
        for matrix, weights in (
            (data.train, data.train_weights),
            (data.valid, data.valid_weights),
            (data.test, data.test_weights),
        )
    )
    main = [train, *[valid] * data.valid_is_from_main, *[test] * data.test_is_from_main, added]
    added_counts = shape[0] - data.num_users, shape[1] - data.num_items
    test = HostEntries(
        test.rows + added_counts[0] * (test.rows >= data.num_users),
        test.columns + added_counts[1] * (test.columns >= data.num_items),
    )
    test_shape = data.test.shape[0] + added_counts[0], data.test.shape[1] + added_counts[1]
    fields: dict[str, Any] = {}
    fields["train"], fields["train_weights"] = _build_matrix(main, shape)
    fields["valid"], fields["valid_weights"] = _build_matrix(
        [] if data.valid_is_from_main else [_remove_entries(valid, added)], shape
    )
    fields["test"], _ = _build_matrix(
        [] if data.test_is_from_main else [_remove_entries(test, added)], test_shape
    )
    if data.train_weights is None:
        fields["train_weights"] = fields["valid_weights"] = None
    if data.train_times is not None and events.times is not None:
        fields["train_times"] = _merge_times(data, added, events.times)
    if data.social is not None:
        link_parts = [_read_entries(data.social)]
        if links is not None:
            link_parts.append(_select_links(links, users))
        fields["social"], _ = _build_matrix(link_parts, (shape[0], shape[0]))
    merged = dataclasses.replace(
        data,
        **fields,
        **_extend_exclusions(data, events, users, items, added),
        user_ids=users.labels,
        item_ids=items.labels,
        notes=events.notes + (links.report.notes if links else []),
        valid_is_from_main=False,
        test_is_from_main=False,
        test_weights=None,
        valid_times=None,
        test_times=None,
        new_user_ids=[],
        new_user_baskets=None,
        new_user_basket_weights=None,
        new_user_targets=None,
        reference_time=events.reference_time,
        source_paths=data.source_paths + events.source_paths + list(links.paths if links else ()),
    )
    return merged, added


def _select_links(links: Pairs, users: _ExtendedIds) -> HostEntries:
    """The links between two different members of `users`."""
    sources, targets = (users.get_rows(x.labels)[x.codes] for x in (links.left, links.right))
    is_kept = (sources >= 0) & (targets >= 0) & (sources != targets)
    return HostEntries(sources, targets).select(is_kept)


def _extend_exclusions(
    data: Dataset, events: Events, users: _ExtendedIds, items: _ExtendedIds, added: HostEntries
) -> dict[str, Any]:
    """The fields `low_rated`, `filtered` and `filtered_user_ids`.

    A filtered user who has an event becomes a user, and is still not offered their earlier items.
    """
    width = len(items.labels)
    parts = [HostEntries(*np.divmod(np.array(data.low_rated, np.int64), data.num_items))]
    fields: dict[str, Any] = {}
    if data.filtered is not None:
        entries, rows = _read_entries(data.filtered), users.get_rows(data.filtered_user_ids)
        parts.append(entries._replace(rows=rows[entries.rows]))
        labels = [data.filtered_user_ids[index] for index in np.flatnonzero(rows < 0)]
        kept = entries._replace(rows=(rows < 0).cumsum()[entries.rows] - 1)
        matrix, _ = _build_matrix([kept.select(rows[entries.rows] < 0)], (len(labels), width))
        fields = {"filtered_user_ids": labels, "filtered": matrix if labels else None}
    parts = [_remove_entries(part, added) for part in parts]
    user_ids, item_ids = ([pair[side] for pair in events.low_rated] for side in (0, 1))
    parts.append(HostEntries(users.get_rows(user_ids), items.get_rows(item_ids)))
    keys = [(x.rows * width + x.columns)[(x.rows >= 0) & (x.columns >= 0)] for x in parts]
    return fields | {"low_rated": np.unique(np.concatenate(keys)).tolist()}
