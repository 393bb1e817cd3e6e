"""Combines the tables of several files into one."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import pyarrow as pa

from hyperrec_kernels.data.messages import DataError, Report, format_count
from hyperrec_kernels.data.readers.columns import Roles, normalize_name
from hyperrec_kernels.data.readers.tables import SAMPLE_ROWS, Table, convert_objects

_MAX_NOTES = 10


def concatenate_tables(name: str, tables: Sequence[Table], roles: Roles, report: Report) -> Table:
    """The rows of `tables` in order. Columns are matched by name, or with no header by position."""
    if not tables:
        raise DataError(f"{name}: has no file with rows; check the export")
    for table in tables:
        report.extend(table.report)
    if (omitted_count := len(report.notes) - _MAX_NOTES) > 1:
        report.notes[_MAX_NOTES:] = [f"{name}: omitted {omitted_count:,} more notes on its files."]
    report.notes.append(f"{name}: read {format_count(len(tables), 'file')}.")
    positions = _match_columns(tables, roles)

    def read_column(index: int) -> Any:
        parts = zip(tables, positions, strict=True)
        return _concatenate_columns(table.read_column(own[index]) for table, own in parts)

    def read_sample(index: int) -> Any:
        samples = []
        for table, own in zip(tables, positions, strict=True):
            samples.append((table.read_sample or table.read_column)(own[index]))
            if sum(map(len, samples)) >= SAMPLE_ROWS:
                break
        return _concatenate_columns(samples)

    def locate_row(row: int) -> str:
        ends = accumulate(len(table.read_column(0)) for table in tables)
        table, end = next((x, end) for x, end in zip(tables, ends, strict=True) if row < end)
        return table.get_location(row - end + len(table.read_column(0)))

    first = tables[0]
    return Table(
        name,
        first.header and [first.header[position] for position in positions[0]],
        len(positions[0]),
        read_column,
        locate_row,
        read_sample,
        report=report,
        source_texts=[text for table in tables for text in table.source_texts],
        layout=first.layout,
    )


def _match_columns(tables: Sequence[Table], roles: Roles) -> list[Sequence[int]]:
    """Each table's positions of the columns that all have. No role may name any other column."""
    first = tables[0]
    if all((table.header, table.width) == (first.header, first.width) for table in tables):
        return [range(first.width)] * len(tables)
    headers = [[normalize_name(name) for name in table.header or ()] for table in tables]
    is_chosen_by_position = any(str(role.chosen).isdecimal() for role in roles)
    for table, header in zip(tables[1:], headers[1:], strict=True):
        unmatched = [*set(header) ^ set(headers[0])]
        if (table.header, table.width) != (first.header, first.width) and (
            is_chosen_by_position
            or len(set(header) & set(headers[0])) <= max(1, len(unmatched) // 2)
            or any(role.find(unmatched) is not None for role in roles if not role.ignores_errors)
        ):
            raise DataError(
                f"{table.name}: has {table.format_columns()}, but {first.name} has "
                f"{first.format_columns()}; give only files with the same columns"
            )
    common = [name for name in headers[0] if all(name in header for header in headers)]
    return [[header.index(name) for name in common] for header in headers]


def _concatenate_columns(columns: Iterable[Any]) -> Any:
    """Columns of different types, such as integer ids beside float ids, are combined as text."""
    parts = list(columns)
    parts = [part for part in parts if len(part)] or parts
    if len({part.type for part in parts}) > 1:
        parts = [
            convert_objects(part.to_pylist())
            if pa.types.is_floating(part.type) or pa.types.is_nested(part.type)
            else part.cast(pa.large_string())
            for part in parts
        ]
    return pa.chunked_array(
        [chunk for part in parts for chunk in getattr(part, "chunks", [part])], parts[0].type
    )
