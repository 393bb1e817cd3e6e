"""Reads JSON lines, and a JSON document of records, columns or lists."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.json

from hyperrec_kernels.data.messages import DataError, Report, make_line_error
from hyperrec_kernels.data.pairs import Pairs
from hyperrec_kernels.data.readers.columns import Roles
from hyperrec_kernels.data.readers.containers import read_dict, read_list
from hyperrec_kernels.data.readers.tables import SAMPLE_ROWS, Table, wrap_arrow_table, wrap_records

_TWO_RECORDS = re.compile(r"\s*\{.*\}[ \t,]*\n\s*\S")


def open_json(
    name: str, text: str, roles: Roles, layout: str | None, hint: str | None, report: Report
) -> Table | Pairs:
    if _TWO_RECORDS.match(text):
        return replace(_open_lines(name, text), report=report)
    document = _parse_json(name, text, 1)
    members = document.values() if isinstance(document, dict) else document
    if all(isinstance(member, list) for member in members):
        if isinstance(document, dict):
            return read_dict(name, document, roles)
        return read_list(name, document, roles, layout, hint)
    if isinstance(document, dict) and not any(isinstance(x, str | int) for x in members):
        raise DataError(f"{name}: is one object of objects; save one record on each line")
    records = [document] if isinstance(document, dict) else document
    return replace(wrap_records(name, records), report=report)


def _open_lines(name: str, text: str) -> Table:
    """The first records give the columns and their types, so that stray keys cost no memory."""

    def parse_records(count: int | None) -> list[Any]:
        lines = islice(_iterate_lines(text), count)
        return [_parse_json(name, line, number) for number, line in lines]

    def locate_row(row: int) -> str:
        return f"{name}, line {next(islice(_iterate_lines(text), row, None))[0]}"

    sample = parse_records(SAMPLE_ROWS)
    try:
        options = pyarrow.json.ParseOptions(
            pa.schema(pa.array(sample).type), unexpected_field_behavior="ignore"
        )
        columns = pyarrow.json.read_json(io.BytesIO(text.encode()), parse_options=options)
    except (pa.ArrowException, TypeError, OverflowError, UnicodeError):
        # Arrow reports no line for a syntax error, and accepts no key whose values mix types.
        return wrap_records(name, parse_records(None), locate_row)
    return replace(wrap_arrow_table(name, columns), locate_row=locate_row)


def _iterate_lines(text: str) -> Iterator[tuple[int, str]]:
    """The number and the text of each line that is not blank."""
    lines = enumerate(re.finditer(r"(?m)^.*", text), 1)
    return ((number, line[0]) for number, line in lines if line[0].strip())


def _parse_json(name: str, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        problem = f"is not valid JSON ({getattr(error, 'msg', error)}); fix or remove the line"
        raise make_line_error(name, line, problem) from None
