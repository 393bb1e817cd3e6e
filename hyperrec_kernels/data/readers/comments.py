"""Separates comment lines from rows whose first id starts with `#`."""

import re

import numpy as np
import pyarrow.compute as pc

from hyperrec_kernels.data.messages import make_line_error, note_count
from hyperrec_kernels.data.pairs import Indices, Mask
from hyperrec_kernels.data.readers.fields import Lines, Rows

# A comment marker followed by whitespace. `#1` and `%20` may be ids.
SPACED_COMMENT = r"^[#%]+(\s|$)"


def find_comments(lines: Lines, separator: str, width: int | None) -> tuple[Mask, Indices]:
    """Which lines are comments, and the numbers of those among them that could also be rows.

    `width` is the field count of every row, or None if it varies.
    """
    is_comment = np.asarray(pc.starts_with(lines.texts, "#")).copy()
    indices = np.flatnonzero(is_comment)
    if not len(indices):
        return is_comment, indices
    texts = lines.texts.take(indices)
    is_spaced = np.asarray(pc.match_substring_regex(texts, SPACED_COMMENT))
    trimmed = pc.ascii_rtrim(texts, " \t" + separator)
    pattern = r"\s+" if separator == " " else re.escape(separator)
    field_counts = np.asarray(pc.count_substring_regex(trimmed, pattern)) + 1
    is_prose = field_counts == 1
    if separator == " " and width is not None:
        is_prose |= field_counts != width
    is_comment[indices] = is_spaced | is_prose
    is_ambiguous = is_spaced & (field_counts == width) & (separator != " ")
    return is_comment, lines.numbers[indices[is_ambiguous]]


def report_comments(rows: Rows, comments: Indices, ambiguous: Indices, notes: list[str]) -> None:
    """Count the `comments` outside quoted fields, and refuse an `ambiguous` one. Both are line
    numbers.
    """
    if unresolved := rows.find_uncovered(ambiguous).tolist():
        raise make_line_error(
            rows.name,
            unresolved[0],
            "could be a comment or a row whose id starts with #; "
            "remove the line, or put the id in double quotes",
        )
    comment_count = len(rows.find_uncovered(comments))
    note_count(notes, rows.name, comment_count, "line", "skipped {} starting with #")
