"""Reads Python containers, as from a pickle: columns, rows, or a list of items for each user."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from hyperrec_kernels.data.messages import DataError
from hyperrec_kernels.data.pairs import Pairs
from hyperrec_kernels.data.readers.columns import Roles, find_named_ids, refuse_chosen_columns
from hyperrec_kernels.data.readers.table_reader import read_table
from hyperrec_kernels.data.readers.tables import Table, convert_objects

_MAX_COLUMNS = 16
_MAX_CONVENTIONAL_WIDTH = 4  # two ids, a rating and a time


def read_dict(name: str, content: dict[Any, list[Any]], roles: Roles) -> Pairs:
    """A dict of columns, or a dict from each user to their items."""
    if _holds_columns(content, roles):
        return read_columns(name, list(content), list(content.values()), roles)
    refuse_chosen_columns(name, roles, "a dict of lists")
    values = (value for owner, members in content.items() for value in (owner, *members))
    if not set(map(type, values)) <= {int, str}:
        raise DataError(f"{name}: its lists hold ids that are neither whole numbers nor text")
    columns = (convert_objects(list(content)), convert_objects(list(content.values())))
    return read_table(Table(name, None, 2, columns.__getitem__), roles)


def read_list(
    name: str, content: list[Any], roles: Roles, layout: str | None, hint: str | None
) -> Pairs:
    """A list of rows, or a list whose element n holds the items of user n."""
    widths = set(map(len, content))
    if (layout or _infer_layout(name, content, widths, hint)) == "lists":
        pairs = read_dict(name, dict(enumerate(content)), roles)
        pairs.report.notes.append(f"{name}: read list n as the items of user n, from 0.")
        return replace(pairs, layout="lists")
    if len(widths) != 1:
        raise DataError(f"{name}: its rows have the lengths {sorted(widths)[:5]}; expected one")
    return read_columns(name, None, list(zip(*content, strict=True)), roles)


def _infer_layout(name: str, content: list[Any], widths: set[int], hint: str | None) -> str:
    if len(widths) != 1 or isinstance(content[0], set | frozenset):
        return "lists"
    (width,) = widths
    if hint is not None:
        return hint
    has_repeated_users = 2 * len({str(row[0]) for row in content}) <= len(content)
    if width < 2 or (width > _MAX_CONVENTIONAL_WIDTH and not has_repeated_users):
        return "lists"
    is_tuple = isinstance(content[0], tuple)
    if (is_tuple and width <= _MAX_CONVENTIONAL_WIDTH) or (width == 2 and has_repeated_users):
        return "pairs"
    raise DataError(
        f"{name}: cannot tell whether its lists of {width} values are the rows of a table or "
        "the items of one user each; pass --layout pairs or --layout lists"
    )


def _holds_columns(content: dict[Any, list[Any]], roles: Roles) -> bool:
    """Columns have one length and usual names, or repeat values, which a user's list does not."""
    if not 2 <= len(content) <= _MAX_COLUMNS or not all(isinstance(key, str) for key in content):
        return False
    named_ids = find_named_ids(list(content), roles)
    if None not in named_ids or any(role.chosen in content for role in roles[:2]):
        return True
    return len(set(map(len, content.values()))) == 1 and (
        named_ids != (None, None)
        or any(3 * len(set(map(str, values))) <= 2 * len(values) for values in content.values())
    )


def read_columns(name: str, header: list[str] | None, columns: list[Any], roles: Roles) -> Pairs:
    if len(lengths := set(map(len, columns))) > 1:
        raise DataError(f"{name}: its columns have the lengths {sorted(lengths)}; expected one")

    def convert_column(position: int) -> Any:
        values = columns[position]
        is_float = all(isinstance(value, float) for value in values)
        return pa.array(np.array(values)) if is_float else convert_objects(values)

    return read_table(Table(name, header, len(columns), convert_column), roles)
