"""Rows of ids and scores as CSV, JSON lines or Parquet."""

import csv
import functools
import io
import itertools
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import IO, Annotated, Any, Literal

from tyro.conf import arg

from hyperrec_kernels.serving.text_tables import escape_controls, escape_formula

Rows = Iterable[Sequence[Any]]
# The Arrow type of each column that does not hold ids.
_COLUMN_TYPES = dict.fromkeys(("rank", "degree", "users", "interactions"), "int64")
_COLUMN_TYPES |= dict.fromkeys(("source", "kind"), "string")
_COLUMN_TYPES |= dict.fromkeys(("score", "solidity", "contribution"), "float64")

_MAX_LITERAL_LENGTH = 255  # in an Excel formula
_CACHED_IDS = _PARQUET_BATCH_ROWS = 2**16
_CSV_BATCH_ROWS = 256
_SPOOL_MEMORY_BYTES = 2**24


def _get_column_type(name: str) -> str | None:
    """None for a column of ids. A metric's name has the form recall@20."""
    return "float64" if "@" in name else _COLUMN_TYPES.get(name)


def _format_raw(label: str) -> str:
    return escape_controls(label) if sys.stdout.isatty() else label


def _format_for_spreadsheet(label: str) -> str:
    label = escape_controls(label)
    if len(label) > _MAX_LITERAL_LENGTH or not set(label).isdisjoint(";\t\r\n"):
        return escape_formula(label)
    return '="' + label.replace('"', '""') + '"'


def _require_safe(label: str) -> str:
    if (safe := escape_formula(label)) != label:
        raise ValueError(
            f"a spreadsheet or a terminal may interpret the id {label!r} in CSV; pass --format "
            "jsonl, --format parquet or --ids raw to keep ids exact, --ids spreadsheet to open "
            f"the file in one, or --ids safe to write it as {safe!r}"
        )
    return label


_STYLES: dict[str, Callable[[str], str]] = {
    "safe": escape_formula,
    "raw": _format_raw,
    "spreadsheet": _format_for_spreadsheet,
}

_IDS_HELP = (
    "for CSV: safe puts an apostrophe before what a spreadsheet would run as a formula; "
    "raw changes nothing; spreadsheet makes every id a text cell, so that 007 keeps its zeros "
    "(default: change nothing, and stop if an id is unsafe)"
)
IdStyle = Annotated[
    Literal["safe", "raw", "spreadsheet"] | None, arg(help=_IDS_HELP, help_behavior_hint="")
]


@dataclass(kw_only=True)
class OutputOptions:
    format: Literal["csv", "jsonl", "parquet"] = "csv"
    """jsonl and parquet keep every id exact"""
    ids: IdStyle = None


def check_output_options(options: OutputOptions) -> None:
    if options.ids is not None and options.format != "csv":
        raise ValueError(f"--ids applies only to CSV; --format {options.format} changes no id")
    if options.format == "parquet" and sys.stdout.isatty():
        raise ValueError("--format parquet is binary; redirect the output to a file")


def print_rows(
    header: Sequence[str],
    rows: Rows,
    options: OutputOptions,
    possible_ids: Iterable[str] | None = None,
) -> None:
    """Print `rows`, cut to the length of `header`, in the format of `options`.

    CSV without --ids is buffered until every id in it has been checked. If `possible_ids`, a
    superset of those ids, are all safe, it is streamed instead.
    """
    rows = (row[: len(header)] for row in rows)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    if options.format == "jsonl":
        for row in rows:
            print(json.dumps(dict(zip(header, row, strict=True))))
    elif options.format == "parquet":
        _write_parquet(header, rows)
    elif options.ids is not None:
        if options.ids == "spreadsheet":
            print(end="\ufeff")  # without a BOM, Excel assumes the locale's encoding
        _write_csv(sys.stdout, header, rows, _STYLES[options.ids])
    elif possible_ids is not None and all(escape_formula(x) == x for x in possible_ids):
        _write_csv(sys.stdout, header, rows, str)
    else:
        with tempfile.SpooledTemporaryFile(
            _SPOOL_MEMORY_BYTES, "w+", encoding="utf-8", newline=""
        ) as spool:
            _write_csv(spool, header, rows, _require_safe)
            spool.seek(0)
            shutil.copyfileobj(spool, sys.stdout)


def _write_csv(
    stream: IO[str], header: Sequence[str], rows: Rows, format_id: Callable[[str], str]
) -> None:
    # Lines end in \n, but the writer quotes a \r only if its line terminator is \r\n.
    writer = csv.writer(SimpleNamespace(write=lambda line: stream.write(line[:-2] + "\n")))
    by_type: dict[str | None, Callable[[Any], str]] = {
        None: functools.lru_cache(_CACHED_IDS)(format_id),
        "float64": "{:.7g}".format,
    }
    formatters = [by_type.get(_get_column_type(name), str) for name in header]
    writer.writerow(header)
    for batch in itertools.batched(rows, _CSV_BATCH_ROWS):
        writer.writerows(zip(*map(map, formatters, zip(*batch, strict=True)), strict=True))


def _write_parquet(header: Sequence[str], rows: Rows) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    schema = pa.schema([(name, _get_column_type(name) or "string") for name in header])
    with pyarrow.parquet.ParquetWriter(sys.stdout.buffer, schema) as writer:
        for batch in itertools.batched(rows, _PARQUET_BATCH_ROWS):
            writer.write_batch(pa.record_batch(list(zip(*batch, strict=True)), schema))
