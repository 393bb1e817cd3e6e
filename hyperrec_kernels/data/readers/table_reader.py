"""Reads pairs from a table: a pair in each row, a list of items in each row, or a matrix."""

import ast
import re
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hyperrec_kernels.data.messages import DataError, note_count
from hyperrec_kernels.data.pairs import Indices, Numbers, Pairs
from hyperrec_kernels.data.readers import columns
from hyperrec_kernels.data.readers.column_selection import HISTORY, holds_lists, select_columns
from hyperrec_kernels.data.readers.columns import Role, Roles
from hyperrec_kernels.data.readers.id_checks import check_ids, find_missing_ids
from hyperrec_kernels.data.readers.pivots import read_pivot
from hyperrec_kernels.data.readers.profiles import Profile
from hyperrec_kernels.data.readers.tables import Table, convert_objects, encode_ids
from hyperrec_kernels.data.readers.values import PARSERS

_SQL_NULLS = ("NULL", r"\N")


def read_table(table: Table, roles: Roles) -> Pairs:
    if (pivot := read_pivot(table, roles)) is not None:
        return pivot
    notes = table.report.notes
    table = replace(table, read_column=cache(table.read_column))
    positions = select_columns(table, roles)
    if HISTORY in positions:  # the row's rating and time are those of its single item only
        roles = roles[:2]
        positions = {noun: positions[noun] for noun in (roles[0].noun, roles[1].noun, HISTORY)}
    _note_columns(table, roles, positions, notes)
    unused = [Profile(table, n) for n in range(table.width) if n not in positions.values()]
    needs_rating = any(r.noun == "rating" and r.required for r in roles[2:])
    rating_candidates = [
        table.format_column(column.position)
        for column in unused
        if needs_rating and "rating" not in positions and _can_be_rating(column)
    ]
    is_count = "rating" in positions and columns.suggests_count(table.get_name(positions["rating"]))

    table = _expand_lists(table, positions, roles[1].noun, notes)
    left = encode_ids(table, table.read_column(positions[roles[0].noun]), roles[0].noun)
    if roles[0].noun == "user":
        is_anonymous = find_missing_ids(left, *_SQL_NULLS)
        if is_anonymous.any():
            count, template = int(is_anonymous.sum()), "dropped {} with no user"
            table.report.record_dropped("no_user", table.name, count, "row", template)
            table = _take_rows(table, np.flatnonzero(~is_anonymous))
            left = left.select(~is_anonymous)
    right = encode_ids(table, table.read_column(positions[roles[1].noun]), roles[1].noun)
    for ids, role in zip((left, right), roles[:2], strict=True):
        table.refuse_missing(find_missing_ids(ids), role.noun)
        if table.source_texts:
            check_ids(table, ids, role.noun)

    values = {}
    for role in roles[2:]:
        if role.noun in positions and len(left.codes):
            try:
                values[role.noun] = _parse_column(table, positions[role.noun], role)
            except DataError as error:
                if not role.ignores_errors:
                    raise
                notes.append(f"{error}. The {role.noun} column was ignored.")
    return Pairs(
        table.name,
        left,
        right,
        table.report,
        values,
        layout=table.layout,
        columns={noun: table.get_name(n) or [n, table.width] for noun, n in positions.items()},
        ratings_are_counts=is_count,
        rating_candidates=rating_candidates,
    )


def _parse_column(table: Table, position: int, role: Role) -> Numbers:
    column = table.read_column(position)
    try:
        return PARSERS[role.noun](table, column, role)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise DataError(
            f"{table.name}: the {role.noun} column holds {column.type}; save it as text or numbers"
        ) from error


def _can_be_rating(column: Profile) -> bool:
    if column.table.header and (
        columns.suggests_row_index(column.name) or columns.suggests_time(column.name)
    ):
        return False
    return (column.is_numeric or column.is_boolean) and not column.is_unix_time


def _note_columns(table: Table, roles: Roles, positions: dict[str, int], notes: list[str]) -> None:
    is_evident = table.width == 2 and None not in columns.find_named_ids(table.header or (), roles)
    if table.layout == "lists":
        notes.append(f"{table.name}: read each line as a {roles[0].noun} and its {roles[1].noun}s.")
    elif not is_evident:
        names = {"rating": "weight"} if columns.LINK_WEIGHT in roles else {}
        uses = [f"{table.format_column(n)} as the {names.get(x, x)}" for x, n in positions.items()]
        notes.append(f"{table.name}: read column {', '.join(uses[:-1])} and {uses[-1]}.")
    note_count(notes, table.name, table.width - len({*positions.values()}), "column", "ignored {}")


def _take_rows(table: Table, rows: Indices) -> Table:
    return replace(
        table,
        read_column=lambda position: table.read_column(position).take(rows),
        locate_row=lambda row: table.get_location(int(rows[row])),
        read_sample=None,
    )


def _expand_lists(table: Table, positions: dict[str, int], noun: str, notes: list[str]) -> Table:
    """A table with one row for each member of the lists in the columns of `noun`, if any."""
    profiles = [Profile(table, positions[key]) for key in (HISTORY, noun) if key in positions]
    if not any(map(holds_lists, profiles)):
        return table
    row_count = len(table.read_column(positions[noun]))
    members, parents = [], []
    for profile in profiles:
        values = table.read_column(profile.position)
        if holds_lists(profile):
            lists = values if profile.is_nested else _parse_lists(table, values, profile)
            lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
            values, rows = pc.list_flatten(lists), np.arange(row_count).repeat(lengths)
        else:
            rows = np.arange(row_count)
        ids = encode_ids(_take_rows(table, rows), values, noun)
        members.append(pa.array(ids.labels, pa.large_string()).take(ids.codes))
        parents.append(rows)
    rows = np.concatenate(parents)
    empty_count = row_count - len(np.unique(rows))
    note_count(notes, table.name, empty_count, "row", "dropped {} with an empty list")
    expanded, items = _take_rows(table, rows), pa.chunked_array(members)
    return replace(
        expanded, read_column=lambda n: items if n == positions[noun] else expanded.read_column(n)
    )


def _parse_lists(table: Table, values: Any, profile: Profile) -> Any:
    """Lists written as text: `a b c`, `a,b,c`, `[1 2 3]` or `['a b', 'c']`."""
    lists = []
    for row, text in enumerate(values.cast(pa.large_string()).fill_null("").to_pylist()):
        if not (profile.is_bracketed and re.search("['\"]", text)):
            lists.append(re.findall(r"[^\s,|\[\]]+", text))
            continue
        try:
            # NumPy separates quoted members by whitespace, which Python would concatenate.
            lists.append(list(ast.literal_eval(re.sub(r"(['\"])\s+(?=['\"])", r"\1,", text))))
        except (ValueError, SyntaxError, TypeError, RecursionError):
            raise table.create_error(
                row, f"{text[:60]!r} is not a list of ids; correct it"
            ) from None
    return convert_objects(lists)
