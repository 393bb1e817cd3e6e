"""What a column's values indicate about its role."""

import re
from collections.abc import Callable
from functools import cached_property

import pyarrow as pa

from hyperrec_kernels.data.readers.tables import SAMPLE_ROWS, Table, encode_values
from hyperrec_kernels.data.readers.values import BOOLEAN_WORDS, MISSING_WORDS

NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
MIN_EVIDENCE_ROWS = 20  # with fewer rows, the count of distinct values indicates nothing
MAX_CATEGORIES = 10
_FRACTION = re.compile(r"[-+]?\d+[.,]\d*[1-9]0*")
_BRACKETED_LIST = re.compile(r"""\[([-\d\s]*|['"].*|.*,.*)\]""", re.DOTALL)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = re.compile(
    rf"(\d{{4}}[-/]\d\d?[-/]\d\d?|\d\d?[-/]\d\d?[-/]\d\d(\d\d)?|\d\d?\.\d\d?\.\d{{4}}"
    rf"|\d\d?[- ]{_MONTH}[- ]\d\d(\d\d)?|(\w{{3}},? )?({_MONTH} \d\d?,?|\d\d? {_MONTH}) \d{{4}})"
    r"([T ,]+\d\d?:\d\d.*)?",
    re.IGNORECASE,
)
# From 1995 to 2039, in seconds, milliseconds, microseconds or nanoseconds.
_UNIX_TIME = re.compile(r"([89]|1\d|2[01])\d{8}(\d{3}){0,3}(\.\d+)?")


class Profile:
    """The type of a column comes from its first rows, and its cardinality from all of them."""

    def __init__(self, table: Table, position: int) -> None:
        self.table, self.position, self.name = table, position, table.get_name(position)

    @cached_property
    def _sample(self) -> pa.Array:
        return (self.table.read_sample or self.table.read_column)(self.position)[:SAMPLE_ROWS]

    @property
    def sample_size(self) -> int:
        return len(self._sample)

    @cached_property
    def texts(self) -> list[str]:
        """The values of the first rows, other than missing ones."""
        texts = map(str, self._sample.to_pylist())
        return [text for text in texts if text.casefold() not in MISSING_WORDS]

    def _matches_most(self, predicate: Callable[[str], object]) -> bool:
        return 2 * sum(bool(predicate(text)) for text in self.texts) > len(self.texts)

    @property
    def is_numeric(self) -> bool:
        return self._matches_most(NUMBER.fullmatch)

    @property
    def is_boolean(self) -> bool:
        return self._matches_most(lambda text: text.casefold() in BOOLEAN_WORDS)

    @property
    def is_date(self) -> bool:
        return self._matches_most(DATE.fullmatch)

    @property
    def is_unix_time(self) -> bool:
        return self._matches_most(_UNIX_TIME.fullmatch)

    @property
    def has_years(self) -> bool:
        return self._matches_most(re.compile(r"\b(19|20)\d\d\b").search)

    @property
    def is_fractional(self) -> bool:
        return self.is_numeric and any(map(_FRACTION.fullmatch, self.texts))

    @property
    def is_nested(self) -> bool:
        return bool(pa.types.is_nested(self._sample.type))

    @property
    def is_bracketed(self) -> bool:
        """Whether the values are lists written as text, such as `[1, 2]`."""
        return self._matches_most(_BRACKETED_LIST.fullmatch)

    @cached_property
    def _counts(self) -> tuple[int, int]:
        """The number of distinct values, and of rows."""
        values = self.table.read_column(self.position)
        return len(values if self.is_nested else encode_values(values)[0]), len(values)

    @property
    def distinct_ratio(self) -> float:
        return self._counts[0] / max(self._counts[1], 1)

    @property
    def is_categorical(self) -> bool:
        """Whether a few values fill many rows, as in a column of event types."""
        if len(set(self.texts)) > MAX_CATEGORIES:
            return False
        distinct_count, row_count = self._counts
        is_large = row_count >= max(MIN_EVIDENCE_ROWS, 4 * distinct_count)
        return is_large and distinct_count <= MAX_CATEGORIES

    @property
    def has_repeats(self) -> bool:
        return len(set(self.texts)) < len(self.texts)

    @property
    def is_sample_unique(self) -> bool:
        """Whether each of the first rows has a value of its own."""
        return len(set(self.texts)) == self.sample_size

    @property
    def is_unique(self) -> bool:
        """Whether no value repeats in many rows, as in a column of order numbers."""
        if not self.is_sample_unique:
            return False
        return self._counts[0] == self._counts[1] >= MIN_EVIDENCE_ROWS

    @property
    def has_id_cardinality(self) -> bool:
        return not (self.is_categorical or self.is_unique)
