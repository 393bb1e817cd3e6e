"""Detects two stray quotes that enclose rows, which CSV rules would read as one field."""

import re
from collections.abc import Sequence

import numpy as np

from hyperrec_kernels.data.readers.fields import Rows

_SAMPLE_ROWS = 1000


def _get_format(field: str) -> str:
    """`field` with each run of letters as `a` and of digits as `0`: `u12` becomes `a0`."""
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", field.rstrip()))


def refuse_stray_quotes(rows: Rows, text: str, separator: str) -> None:
    """Raise if most further lines of a quoted field have the width and formats of real rows."""
    is_multiline = rows.last_numbers > rows.numbers
    if not is_multiline.any():
        return
    lines = text.split("\n")

    def split_line(number: int) -> list[str]:
        return lines[number - 1].split(None if separator == " " else separator)

    def collect_formats(fields: Sequence[str]) -> set[tuple[int, str]]:
        return set(enumerate(map(_get_format, fields)))

    def is_row(fields: Sequence[str], formats: set[tuple[int, str]], quoted_position: int) -> bool:
        matches = [n for n, _ in collect_formats(fields) & formats if n != quoted_position]
        return 2 * len(matches) >= len(fields)

    known_formats = set[tuple[int, str]]().union(
        *(collect_formats(split_line(n)) for n in rows.numbers[~is_multiline][:_SAMPLE_ROWS])
    )
    for row in np.flatnonzero(is_multiline).tolist():
        first, last = int(rows.numbers[row]), int(rows.last_numbers[row])
        opening = split_line(first)
        enclosed = [split_line(n) for n in range(first + 1, last + 1) if lines[n - 1].strip()]
        full_width = [fields for fields in enclosed if len(fields) == rows.widths[row]]
        if len(opening) < rows.widths[row] or 2 * len(full_width) <= len(enclosed):
            continue
        quoted_position = next(n for n, field in enumerate(opening) if '"' in field)
        formats = known_formats or collect_formats(opening)
        row_count = sum(is_row(fields, formats, quoted_position) for fields in full_width)
        if 2 * row_count > len(enclosed) and is_row(
            opening[: rows.widths[row]], formats, quoted_position
        ):
            raise rows.create_error(
                row,
                f"a quote opens here and closes on line {last}, so the rows between would become "
                "one field; remove both quotes, or save the data as Parquet if the field is real",
            )
