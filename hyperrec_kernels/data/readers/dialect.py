"""Infers a text file's separator and header from its first lines."""

import csv
import re
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from hyperrec_kernels.data.messages import DataError, NoRowsError, make_line_error, note_count
from hyperrec_kernels.data.readers.columns import Roles, find_named_ids, has_id_suffix
from hyperrec_kernels.data.readers.comments import SPACED_COMMENT
from hyperrec_kernels.data.readers.fields import Lines
from hyperrec_kernels.data.readers.limits import MAX_ID_BYTES
from hyperrec_kernels.data.readers.profiles import DATE, NUMBER

_SEPARATORS = ("::", "\t", ",", ";", "|", " ")
_SAMPLE_LINES = 100
_MIN_PIVOT_WIDTH = 5


class Dialect(NamedTuple):
    """`width` is the field count of every row, or None if it varies."""

    separator: str
    header: list[str] | None
    width: int | None
    body: Lines


def find_dialect(lines: Lines, roles: Roles, notes: list[str]) -> Dialect:
    start = _count_leading_comments(lines)
    head = lines.skip(start).texts[:_SAMPLE_LINES].to_pylist()
    indices = [start + n for n, text in enumerate(head) if not re.match(SPACED_COMMENT, text)]
    sample = [head[index - start] for index in indices]
    tables = {
        separator: [_split_line(text, separator) for text in sample] for separator in _SEPARATORS
    }
    usable = {s: rows for s, rows in tables.items() if _is_majority([len(row) > 1 for row in rows])}
    for separator, rows in usable.items():
        for row_index, row in enumerate(rows):
            if _names_both_ids(row, rows[row_index + 1 :], roles):
                _check_title(lines.name, lines.numbers[indices].tolist(), rows[:row_index], row)
                note_count(notes, lines.name, row_index, "line", "skipped {} above the header")
                return Dialect(separator, row, len(row), lines.skip(indices[row_index] + 1))
        first = _find_first_row(lines, start, rows, separator)
        # NumPy and SNAP put their header in the comment above the first row.
        for index in range(max(first - 1, 0), min(first + 1, start)):
            row = _split_line(lines.texts[index].as_py().lstrip("#% "), separator)
            is_header = len(row) == len(rows[0]) and _names_both_ids(row, rows, roles)
            if is_header and not _is_header(rows, roles):
                return Dialect(separator, row, len(row), lines.skip(index + 1))

    separator = _choose_separator(lines.skip(start), usable)
    rows = tables[separator]
    if sum(map(bool, rows[0])) == 1 and not any(map(NUMBER.fullmatch, rows[0])):
        raise make_line_error(
            lines.name,
            int(lines.numbers[start]),
            f"{sample[0][:60]!r} is neither a header nor two ids; remove it or start it with #",
        )
    widths = {len(row) for row, text in zip(rows, sample, strict=True) if text[0] != "#"}
    if (
        not _is_header(rows, roles)
        and (first := _find_first_row(lines, start, rows, separator)) < start
    ):
        rows, start = [_split_line(lines.texts[first].as_py(), separator), *rows], first
    if _is_header(rows, roles):
        if rows[1:] and _is_majority([not a and bool(b) for a, b in zip(*rows[:2], strict=False)]):
            raise make_line_error(
                lines.name,
                int(lines.numbers[start]),
                "names few of the columns, as the first of two header rows does; keep one such row",
            )
        return Dialect(separator, rows[0], len(rows[0]), lines.skip(start + 1))
    if not any(map(NUMBER.fullmatch, rows[0])):
        first_line = lines.texts[start].as_py()
        notes.append(f"{lines.name}: found no header, so read {first_line[:60]!r} as data.")
    return Dialect(separator, None, widths.pop() if len(widths) == 1 else None, lines.skip(start))


def _count_leading_comments(lines: Lines) -> int:
    """If every line starts with a comment marker, those without a space after it are rows."""
    for pattern in ("^[#%]", SPACED_COMMENT):
        start = 0
        for texts in lines.texts.chunks:
            is_comment = np.asarray(pc.match_substring_regex(texts, pattern))
            if not is_comment.all():
                return start + int(is_comment.argmin())
            start += len(texts)
    raise NoRowsError(f"{lines.name}: holds only blank lines and # comments; check the export")


def _find_first_row(lines: Lines, start: int, rows: list[list[str]], separator: str) -> int:
    """Lines such as `#1,5` just above line index `start` are rows if they have a row's width."""
    widths = {len(row) for row in rows}
    while start and not re.match(SPACED_COMMENT, text := lines.texts[start - 1].as_py()):
        row = _split_line(text, separator)
        if sum(map(bool, row)) < 2 or (len(widths) == 1 and len(row) not in widths):
            break
        start -= 1
    return start


def _split_line(text: str, separator: str) -> list[str]:
    if separator == "::":
        return text.split(separator)
    try:
        row = next(csv.reader([text.strip(" ")], delimiter=separator, skipinitialspace=True))
    except csv.Error:  # a field is above the csv module's size limit
        row = [field[:MAX_ID_BYTES] for field in text.split(separator)]
    return [field.strip() for field in row]


def _is_majority(votes: list[bool]) -> bool:
    return 2 * sum(votes) > len(votes)


def _names_both_ids(row: list[str], below: list[list[str]], roles: Roles) -> bool:
    """Tells a header from a title that mentions users and items, and from ids such as `user1`."""
    positions = [position for position in find_named_ids(row, roles) if position is not None]
    return (
        len(positions) == 2
        and (not below or any(len(other) == len(row) for other in below))
        and not all(_resembles_data(row, position, below) for position in positions)
    )


def _resembles_data(row: list[str], position: int, below: list[list[str]]) -> bool:
    """Whether `row[position]` recurs in its column, or differs from most of it only in digits."""
    field = row[position]
    column = [other[position] for other in below if position < len(other) and other != row]
    pattern = re.sub(r"\d+", r"\\d+", re.escape(field))
    return field in column or _is_majority([bool(re.fullmatch(pattern, value)) for value in column])


def _check_title(name: str, numbers: list[int], above: list[list[str]], header: list[str]) -> None:
    for number, row in zip(numbers, above, strict=False):
        if len(row) == len(header) and all(row):
            raise make_line_error(
                name,
                number,
                f"this could be data, but the header is on line {numbers[len(above)]}; "
                "move the header to the top, or start this line with # and a space",
            )


def _choose_separator(lines: Lines, usable: dict[str, list[list[str]]]) -> str:
    if not usable:
        raise make_line_error(
            lines.name,
            int(lines.numbers[0]),
            "found only one column; put two ids on a line, with a comma, tab or space between",
        )
    for separator, rows in usable.items():
        if _is_majority([len(row) > 1 and row[0].isdigit() and row[1].isdigit() for row in rows]):
            return separator
    # Ids hold spaces and punctuation far more often than they hold tabs or "::".
    best = next(iter(usable))
    candidates = [separator for separator in usable if separator in ",;|"]
    if best in candidates and len(candidates) > 1:
        raise DataError(
            f"{lines.name}: either {candidates[0]!r} or {candidates[1]!r} could separate the "
            "columns; add a header line that names them"
        )
    return best


def _is_header(rows: list[list[str]], roles: Roles) -> bool:
    """Whether the first row is words, with the name of an id among them or numbers below one."""
    first, below = rows[0], rows[1:]
    named_positions = {
        *(position for position in find_named_ids(first, roles) if position is not None),
        *(n for n, field in enumerate(first) if has_id_suffix(field)),
    }
    if len(first) >= _MIN_PIVOT_WIDTH and (not first[0] or 0 in named_positions):
        return not _resembles_data(first, 0, below)  # the items of a pivot table may be numbers
    if any(NUMBER.fullmatch(field) for field in first[:2]):
        return False
    if named_positions:
        return not all(_resembles_data(first, position, below) for position in named_positions)
    return not any(map(DATE.fullmatch, first)) and any(
        field
        and not NUMBER.fullmatch(field)
        and _is_majority([n < len(row) and bool(NUMBER.fullmatch(row[n])) for row in below])
        and not any(row[:1] == first[:1] or row[1:2] == first[1:2] for row in below)
        for n, field in enumerate(first)
    )
