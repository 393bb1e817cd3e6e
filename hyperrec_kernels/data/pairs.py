"""What every reader returns: pairs of text ids, exactly as in the input."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hyperrec_kernels.data.messages import Report

Indices = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
Numbers = NDArray[Any]


class Ids(NamedTuple):
    """A column of ids: entry n is `labels[codes[n]]`, and the labels are distinct."""

    labels: list[str]
    codes: Indices

    def find_label(self, *labels: str) -> Mask:
        """Which entries have one of `labels`."""
        return np.isin(self.codes, [self.labels.index(x) for x in labels if x in self.labels])

    def to_list(self) -> list[str]:
        return [self.labels[code] for code in self.codes.tolist()]

    def select(self, keep: Mask) -> Ids:
        """These entries, without the labels that none of them has."""
        codes = self.codes[keep]
        used = np.bincount(codes, minlength=len(self.labels)) > 0
        return Ids(list(compress(self.labels, used)), (used.cumsum() - 1)[codes])


@dataclass(frozen=True)
class Pairs:
    """(user, item) or (user, user) pairs. `name` is the file or the argument they came from.

    `values` holds one number for each pair under the noun of each role that the input has. Dates
    are `datetime64`, an event is its weight, and a link's weight is its "rating". `columns` says
    where each role was found, as `Role.previous` does. `drops_zero_ratings` is None unless
    earlier data has determined that. `rating_candidates` names the numeric columns of
    an input whose required rating was not found. `shape` is that of a matrix, and None for a table.
    """

    name: str
    left: Ids
    right: Ids
    report: Report
    values: dict[str, Numbers] = field(default_factory=dict)
    layout: str | None = None
    columns: dict[str, str | list[int]] = field(default_factory=dict)
    ratings_are_counts: bool = False
    drops_zero_ratings: bool | None = None
    rating_candidates: list[str] = field(default_factory=list)
    shape: tuple[int, ...] | None = None
    paths: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.left.codes)

    def select(self, keep: Mask) -> Pairs:
        left, right = self.left.select(keep), self.right.select(keep)
        values = {noun: numbers[keep] for noun, numbers in self.values.items()}
        return replace(self, left=left, right=right, values=values)


class Sources(NamedTuple):
    main: Pairs
    social: Pairs | None
    valid: Pairs | None
    test: Pairs | None
