"""Finds the rows of the ids that a caller names."""

import math
import os
import warnings
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import count, islice, repeat
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from hyperrec_kernels.data.id_text import format_id
from hyperrec_kernels.data.messages import format_count
from hyperrec_kernels.data.pairs import Indices

Ids = str | bytes | int | float | Iterable[Any]
_MAX_SCAN_COUNT = 4


def is_id_collection(value: Any) -> bool:
    """Whether `value` holds ids, and is not itself one."""
    is_iterable = isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray)
    return is_iterable and getattr(value, "ndim", 1) > 0


def _list_ids(ids: Any) -> list[Any]:
    """One id or several, in any container. Floats keep their dtype, which bounds their range."""
    if type(ids) in (list, tuple):
        return list(ids)
    if isinstance(ids, Mapping):
        raise TypeError("expected ids, got a mapping whose values would be ignored; pass its keys")
    if hasattr(ids, "ndim"):
        array = ids.numpy(force=True) if hasattr(ids, "numpy") else np.asarray(ids)
        if array.ndim > 1:
            raise ValueError(f"ids must have at most one dimension, got shape {array.shape}")
        return list(array.flat) if array.dtype.kind == "f" else array.ravel().tolist()
    return list(ids) if is_id_collection(ids) else [ids]


def resolve_ids(ids: Ids, *known: Container[str]) -> list[str]:
    """Each id as text: its exact spelling if that is in `known`, or else an equivalent one that is.

    Text may have surrounding whitespace, and a number may be known as "7.0".
    """

    def resolve_id(value: Any) -> str:
        label = format_id(value)
        alternative = label.strip() if isinstance(value, str | bytes) else f"{label}.0"
        for spelling in (label, alternative):
            for labels in known:
                if spelling in labels:
                    return spelling
        return label

    return [resolve_id(value) for value in _list_ids(ids)]


class _Lookup(NamedTuple):
    """A list of ids, their distinct rows in ascending order, and a description of unknown ones."""

    ids: list[str]
    rows: Indices
    unknown: str


class IdMap:
    """The row of each label.

    The first few labels are found by a scan, since a process that serves one request would spend
    ten times as long on building the dict.
    """

    def __init__(self, noun: str, labels: list[str]) -> None:
        self.noun, self.labels = noun, labels
        self._scanned_rows: dict[str, int] = {}
        self._last_lookups: dict[str, _Lookup] = {}

    @cached_property
    def _rows(self) -> dict[str, int]:
        return dict(zip(self.labels, count()))

    def _get_row(self, label: str) -> int:
        if (row := self._scanned_rows.get(label)) is not None:
            return row
        if len(self._scanned_rows) >= _MAX_SCAN_COUNT:
            return self._rows.get(label, -1)
        try:
            row = self.labels.index(label)
        except ValueError:
            row = -1
        self._scanned_rows[label] = row
        return row

    def __contains__(self, label: Any) -> bool:
        return self._get_row(label) >= 0

    def get_rows(self, labels: Sequence[str]) -> Indices:
        """The row of each label, or -1."""
        if len(labels) <= _MAX_SCAN_COUNT:
            return np.fromiter(map(self._get_row, labels), np.int64)
        return np.fromiter(map(self._rows.get, labels, repeat(-1)), np.int64, len(labels))

    def _resolve(self, ids: list[Any]) -> tuple[list[str], Indices]:
        """The label and the row of each id. Most are text that is spelled exactly as its label."""
        if set(map(type, ids)) <= {str} and ((rows := self.get_rows(ids)) >= 0).all():
            return ids, rows
        labels = resolve_ids(ids, self if len(ids) <= _MAX_SCAN_COUNT else self._rows)
        return labels, self.get_rows(labels)

    def _describe_unknown(self, labels: list[str], rows: Indices) -> str:
        """Those of `labels` that have no row, for a message. Empty if there are none."""
        missing = list(dict.fromkeys(labels[index] for index in np.flatnonzero(rows < 0)))
        examples = ", ".join(map(repr, missing[:3])) + ", ..." * (len(missing) > 3)
        if len(missing) > 1:
            return f"{format_count(len(missing), f'unknown {self.noun}')} ({examples})"
        return examples and f"unknown {self.noun} {examples}"

    def require_labels(self, ids: Ids, advice: str = "") -> list[str]:
        """The label of each id. An unknown id raises ValueError."""
        if type(ids) is str and ids in self:
            return [ids]
        labels, rows = self._resolve(_list_ids(ids))
        if unknown := self._describe_unknown(labels, rows):
            raise ValueError(f"{unknown}: this run's ids look like {self.labels[0]!r}{advice}")
        return labels

    def require_rows(self, ids: Ids) -> Indices:
        """The row of each id. An unknown id raises ValueError."""
        return self.get_rows(self.require_labels(ids))

    def find_rows(self, name: str, ids: Ids) -> Indices:
        """The distinct rows of `ids`, ascending. Unknown ids are skipped with a warning.

        If the last call with this `name` had the same text ids, it returns the same array.
        """
        values, lookup = ids if type(ids) is list else _list_ids(ids), self._last_lookups.get(name)
        if not values:
            return np.empty(0, np.int64)
        if lookup is None or type(values[0]) is not str or lookup.ids != values:
            labels, rows = self._resolve(values := list(values))
            unknown = self._describe_unknown(labels, rows)
            lookup = _Lookup(values, np.unique(rows[rows >= 0]), unknown)
            if set(map(type, values)) == {str}:
                self._last_lookups[name] = lookup
        _warn_skipped(name, lookup.unknown)
        return lookup.rows

    def find_row_weights(self, name: str, collections: list[Ids]) -> list[dict[int, float]]:
        """For each collection, the weight of each row: its value in a mapping, and otherwise 1."""
        id_lists = [[*ids] if isinstance(ids, Mapping) else _list_ids(ids) for ids in collections]
        labels, rows = self._resolve([value for ids in id_lists for value in ids])
        _warn_skipped(name, self._describe_unknown(labels, rows))
        resolved, results = zip(labels, rows.tolist(), strict=True), []
        for ids, id_list in zip(collections, id_lists, strict=True):
            pairs = list(islice(resolved, len(id_list)))
            if isinstance(ids, Mapping):
                weights = _sum_weights(name, pairs, ids.values())
            else:
                weights = {row: 1.0 for _, row in pairs}
            results.append({row: weights[row] for row in sorted(weights) if row >= 0})
        return results


def _sum_weights(
    name: str, pairs: list[tuple[str, int]], values: Iterable[Any]
) -> dict[int, float]:
    weights: dict[int, float] = {}
    for (label, row), weight in zip(pairs, values, strict=True):
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(
                f"{name}: the weight of {label!r} must be a finite number that is not "
                f"negative, got {weight!r}"
            )
        weights[row] = weights.get(row, 0.0) + float(weight)
    return weights


def _warn_skipped(name: str, unknown: str) -> None:
    if unknown:
        warnings.warn(f"{name}: skipped {unknown}", skip_file_prefixes=(os.path.dirname(__file__),))
