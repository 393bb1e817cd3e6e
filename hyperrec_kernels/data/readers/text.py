"""Reads text as pairs (one to a row) or as lists (a user and then the items)."""

import re
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from hyperrec_kernels.data.messages import NoRowsError, Report, format_count, note_count
from hyperrec_kernels.data.pairs import Mask
from hyperrec_kernels.data.readers.columns import Roles, refuse_chosen_columns
from hyperrec_kernels.data.readers.comments import find_comments, report_comments
from hyperrec_kernels.data.readers.dialect import find_dialect
from hyperrec_kernels.data.readers.fields import Rows, split_fields, split_lines
from hyperrec_kernels.data.readers.stray_quotes import refuse_stray_quotes
from hyperrec_kernels.data.readers.tables import SAMPLE_ROWS, Table, is_total_row

_REPEAT_SAMPLE_ROWS = 100_000  # a repeat among these spares a pass over the whole column


def open_text(
    name: str, text: str, roles: Roles, layout: str | None, hint: str | None, report: Report
) -> Table:
    """`layout` overrides the inferred layout; `hint` applies only to an ambiguous file."""
    if directive := re.match(r"sep=.\n", text):  # for Excel, which does not infer the separator
        text = text[directive.end() - 1 :]
    header, rows = _parse_rows(name, text, roles, report.notes)
    if len(rows.numbers) > 1 and is_total_row(*rows.lists[-2:].to_pylist()):
        rows = rows.get_first(len(rows.numbers) - 1)
        report.record_dropped("total_rows", name, 1, "total row", "dropped {}")
    if layout is None:
        required = [role for role in roles if role.required]
        has_columns = header is not None or any(role.chosen is not None for role in required)
        needs_values = len(required) > 2
        layout = "pairs" if has_columns else _find_layout(rows, "pairs" if needs_values else hint)
    if layout == "pairs":
        table = _build_pair_table(rows, header)
    else:
        refuse_chosen_columns(name, roles, "read as lists")
        note_count(report.notes, name, header is not None, "line", "skipped {} as a header")
        table = _build_list_table(rows, report.notes)
    return replace(table, report=report, source_texts=[text], layout=layout)


def _parse_rows(
    name: str, text: str, roles: Roles, notes: list[str]
) -> tuple[list[str] | None, Rows]:
    separator, header, width, body = find_dialect(split_lines(name, text), roles, notes)
    is_comment, ambiguous = find_comments(body, separator, width)
    if is_comment.all():
        raise NoRowsError(f"{name}: has a header and no rows; check the export")
    rows = split_fields(body.select(~is_comment), separator)
    report_comments(rows, body.numbers[is_comment], ambiguous, notes)
    refuse_stray_quotes(rows, text, separator)
    return header, rows


def _build_pair_table(rows: Rows, header: list[str] | None) -> Table:
    width = int(rows.widths.max()) if header is None else len(header)
    if header is not None:
        _require_width(rows, rows.widths != width, width)
        _refuse_second_header(rows, header)
    elif rows.widths.min() == width and rows.lists[0].as_py()[-1] == "":
        width -= rows.get_column(width - 1).unique().to_pylist() == [""]  # a trailing separator
    return Table(
        rows.name,
        header,
        max(width, 2),
        rows.get_column,
        locate_row=lambda row: f"{rows.name}, line {rows.numbers[row]}",
        read_sample=rows.get_first(SAMPLE_ROWS).get_column,
    )


def _refuse_second_header(rows: Rows, header: list[str]) -> None:
    position = header.index(max(header, key=len))
    is_repeated = np.asarray(pc.equal(rows.fields, header[position]))[position :: len(header)]
    for row in np.flatnonzero(is_repeated).tolist():
        if rows.lists[row].as_py() == header:
            raise rows.create_error(
                row, "the header appears again, as in joined files; remove this line"
            )


def _require_width(rows: Rows, is_invalid: Mask, width: int, advice: str = "") -> None:
    if is_invalid.any():
        row = int(is_invalid.argmax())
        raise rows.create_error(
            row,
            f"has {format_count(int(rows.widths[row]), 'field')} where {width} are expected; "
            f"fix or remove the line, and quote values that hold the separator{advice}",
        )


def _find_layout(rows: Rows, hint: str | None) -> str:
    """A table repeats its users and has rows of one width; lists do the opposite."""
    rows_of_width = np.bincount(rows.widths)
    width = int(rows_of_width.argmax())
    is_irregular = rows.widths != width
    if width == 2 and not is_irregular.any():
        return "pairs"
    users = rows.get_column(0)
    if any(len(values.unique()) < len(values) for values in (users[:_REPEAT_SAMPLE_ROWS], users)):
        _require_width(rows, is_irregular, width, ", or pass --layout lists if each line is a list")
        return "pairs"
    if not is_irregular.any() and len(rows.widths) > 1 and width > 2:
        second, third = (rows.get_column(n).unique().to_pylist() for n in (1, 2))
        if all(map(str.isdigit, second)) and any("." in value for value in third):
            return "pairs"
    # Two widths, or a few irregular rows, may be a table with gaps in its ratings.
    is_ragged = np.count_nonzero(rows_of_width) > 2 and is_irregular.mean() > 0.1
    if is_ragged and np.asarray(pc.ascii_is_decimal(rows.fields)).mean() > 0.9:
        return "lists"
    if hint is None:
        row = int(rows.widths.argmax())
        raise rows.create_error(
            row,
            f"cannot tell whether these {rows.widths[row]} fields are two ids and details such as "
            "a rating, or one id and a list; pass --layout pairs or --layout lists",
        )
    return hint


def _build_list_table(rows: Rows, notes: list[str]) -> Table:
    is_item = np.asarray(pc.binary_length(rows.fields)) > 0  # spreadsheets pad short rows
    starts = np.cumsum(rows.widths) - rows.widths
    is_item[starts] = False
    parents = np.repeat(np.arange(len(rows.widths)), rows.widths)[is_item]
    empty_count = len(rows.widths) - np.count_nonzero(np.bincount(parents))
    note_count(notes, rows.name, int(empty_count), "line", "dropped {} with an empty list")
    columns = (rows.get_column(0).take(parents), rows.fields.filter(is_item))
    numbers = rows.numbers[parents]
    return Table(
        rows.name, None, 2, columns.__getitem__, lambda n: f"{rows.name}, line {numbers[n]}"
    )
