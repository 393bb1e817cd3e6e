"""Splits text into rows of fields, keeping each row's line number for error messages.

The work is done in blocks. They run on several threads, and their small temporaries reuse memory,
where whole-file ones spend half the time on page faults.
"""

from __future__ import annotations

import csv
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hyperrec_kernels.data.messages import DataError, make_line_error
from hyperrec_kernels.data.pairs import Indices, Mask

_BLOCK_CHARACTERS = 2**20


@dataclass(frozen=True)
class Lines:
    """Some lines of the text `source`, as a chunked Arrow array, and their numbers."""

    name: str
    source: str
    texts: Any
    numbers: Indices

    def skip(self, count: int) -> Lines:
        return replace(self, texts=self.texts[count:], numbers=self.numbers[count:])

    def select(self, keep: Mask) -> Lines:
        if keep.all():
            return self
        return replace(self, texts=self.texts.filter(keep), numbers=self.numbers[keep])


@dataclass(frozen=True)
class Rows:
    """Row n has the fields `lists[n]`, and spans lines `numbers[n]` to `last_numbers[n]`."""

    name: str
    lists: Any
    numbers: Indices
    last_numbers: Indices

    @cached_property
    def widths(self) -> Indices:
        return np.asarray(pc.list_value_length(self.lists))

    @property
    def fields(self) -> Any:
        return pc.list_flatten(self.lists)

    def get_column(self, position: int) -> Any:
        """Null in the rows that have no such field."""

        def take_field(lists: Any) -> Any:
            offsets = np.asarray(lists.offsets)
            indices = offsets[:-1] + position
            return lists.values.take(pa.array(indices, mask=indices >= offsets[1:]))

        return pa.chunked_array(_map_blocks(take_field, self.lists.chunks))

    def get_first(self, count: int) -> Rows:
        return Rows(self.name, self.lists[:count], self.numbers[:count], self.last_numbers[:count])

    def find_uncovered(self, line_numbers: Indices) -> Indices:
        """Those of `line_numbers` that are in no row."""
        preceding = np.searchsorted(self.numbers, line_numbers, side="right") - 1
        return line_numbers[(preceding < 0) | (self.last_numbers[preceding] < line_numbers)]

    def create_error(self, row: int, problem: str) -> DataError:
        return make_line_error(self.name, int(self.numbers[row]), problem)


def split_lines(name: str, text: str) -> Lines:
    """The lines that hold more than separators and empty fields."""

    def split_block(block: slice) -> tuple[Any, Mask]:
        texts = pc.split_pattern(pa.array([text[block]]), "\n").flatten()
        keep = np.asarray(pc.binary_length(pc.ascii_ltrim(texts, ' \t,;|"'))) > 0
        # An odd count of quotes opens or closes a field that spans lines.
        keep[~keep] = np.asarray(pc.count_substring(texts.filter(~keep), '"')) % 2
        return texts if keep.all() else texts.filter(keep), keep

    blocks, kept = zip(*_map_blocks(split_block, _iterate_blocks(text)), strict=True)
    return Lines(name, text, pa.chunked_array(blocks), np.flatnonzero(np.concatenate(kept)) + 1)


def split_fields(lines: Lines, separator: str) -> Rows:
    """Split on `separator`, where a space stands for any run of spaces and tabs."""

    def split_block(texts: Any, unquote: Callable[[Any, str], Any] = _unquote_fields) -> Any:
        if separator == " ":
            lists = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(texts))
        else:
            lists = pc.split_pattern(texts, separator)
        fields = pc.ascii_trim_whitespace(lists.flatten())
        if separator != "::" and pc.any(pc.starts_with(fields, '"')).as_py():
            return unquote(lists, separator)
        return pa.ListArray.from_arrays(lists.offsets, fields)

    blocks = _map_blocks(split_block, lines.texts.chunks)
    if any(block is None for block in blocks):
        try:
            return _parse_quoted(lines, separator)
        except DataError:
            if separator != "\t":
                raise
        # Tab-separated files are often written with no quoting, since values seldom hold a tab.
        blocks = _map_blocks(
            partial(split_block, unquote=_unquote_valid_fields), lines.texts.chunks
        )
    return Rows(lines.name, pa.chunked_array(blocks), lines.numbers, lines.numbers)


def _iterate_blocks(text: str) -> Iterator[slice]:
    """Runs of whole lines, each without its last line break."""
    start = 0
    while (end := text.find("\n", start + _BLOCK_CHARACTERS)) >= 0:
        yield slice(start, end)
        start = end + 1
    yield slice(start, None)


def _map_blocks(function: Callable[[Any], Any], blocks: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return list(pool.map(function, blocks))


def _unquote_fields(segments: Any, separator: str) -> Any:
    """Rejoin the fields that were split inside quotes, and remove the quotes.

    None where that is not enough: for a line break in quotes, or a misplaced quote.
    """
    fields, offsets = segments.flatten(), np.asarray(segments.offsets)
    quotes = np.asarray(pc.count_substring(fields, '"'))
    if (quotes & 1).any():
        is_boundary = np.r_[0, quotes.cumsum()] & 1 == 0
        if separator == " " or not is_boundary[offsets].all():
            return None
        fields = pc.binary_join(
            pa.ListArray.from_arrays(is_boundary.nonzero()[0], fields), separator
        )
        quotes = np.add.reduceat(quotes, is_boundary[:-1].nonzero()[0])
        offsets = is_boundary.cumsum()[offsets] - 1
    fields = pc.ascii_trim_whitespace(fields)
    is_quoted = np.asarray(pc.and_(pc.starts_with(fields, '"'), pc.ends_with(fields, '"')))
    if (is_quoted != (quotes > 0)).any():
        return None
    if (quotes <= 2).all():
        return pa.ListArray.from_arrays(offsets, pc.ascii_trim(fields, '" \t'))
    inner = pc.if_else(is_quoted, pc.utf8_slice_codeunits(fields, 1, -1), fields)
    if (np.asarray(pc.count_substring(inner, '""')) + is_quoted != quotes // 2).any():
        return None
    fields = pc.ascii_trim_whitespace(pc.replace_substring(inner, '""', '"'))
    return pa.ListArray.from_arrays(offsets, fields)


def _unquote_valid_fields(lists: Any, _separator: str) -> Any:
    """Remove the quotes of the fields that are quoted by CSV rules. Other quotes are text."""
    fields = pc.ascii_trim_whitespace(lists.flatten())
    inner = pc.replace_substring(pc.utf8_slice_codeunits(fields, 1, -1), '""', '"')
    is_quoted = pc.match_substring_regex(fields, r'^"([^"]|"")*"$')
    unquoted = pc.if_else(is_quoted, pc.ascii_trim_whitespace(inner), fields)
    return pa.ListArray.from_arrays(lists.offsets, unquoted)


def _parse_quoted(lines: Lines, separator: str) -> Rows:
    """Rows start only on `lines`, but a quoted field keeps every line of the source within it."""
    # Arrow's own CSV reader cannot say which line a row came from, nor see an unclosed quote.
    can_start_row = np.zeros(lines.source.count("\n") + 2, bool)
    can_start_row[lines.numbers] = True
    first_numbers: list[int] = []
    last_numbers: list[int] = []
    number = 0

    def iterate_lines() -> Iterator[str]:
        nonlocal number
        for block in _iterate_blocks(lines.source):
            for text in lines.source[block].split("\n"):
                number += 1
                if len(first_numbers) == len(last_numbers):
                    if not can_start_row[number]:
                        continue
                    first_numbers.append(number)
                    text = text.strip(" ") if '"' not in text else text.lstrip(" ")
                stripped = text.rstrip(" ")
                yield (stripped if stripped.endswith('"') else text) + "\n"

    def iterate_rows() -> Iterator[list[str]]:
        reader = csv.reader(
            iterate_lines(), delimiter=separator, skipinitialspace=True, strict=True
        )
        for row in reader:
            last_numbers.append(number)
            yield row

    try:
        lists = pa.array(iterate_rows(), pa.large_list(pa.large_string()))
    except csv.Error:
        raise make_line_error(
            lines.name,
            first_numbers[-1],
            'a quote does not close at the end of its field; close it, and write "" inside it',
        ) from None
    lists = pa.LargeListArray.from_arrays(lists.offsets, pc.ascii_trim_whitespace(lists.values))
    numbers = np.array(first_numbers), np.array(last_numbers)
    return Rows(lines.name, pa.chunked_array([lists]), *numbers)
