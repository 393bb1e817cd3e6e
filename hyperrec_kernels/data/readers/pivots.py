"""Reads a dense matrix of users by items, such as a pivot table, where 0 is no interaction."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from hyperrec_kernels.data.messages import DataError
from hyperrec_kernels.data.pairs import Ids, Pairs
from hyperrec_kernels.data.readers import columns
from hyperrec_kernels.data.readers.columns import RATING, Roles
from hyperrec_kernels.data.readers.profiles import MAX_CATEGORIES, NUMBER, Profile
from hyperrec_kernels.data.readers.tables import TOTAL_LABEL, Table, encode_ids
from hyperrec_kernels.data.readers.values import (
    BOOLEAN_WORDS,
    assign_cells,
    find_missing_values,
    parse_ratings,
)

_MIN_CELL_COLUMNS = 4  # a narrower table may be two ids, a rating and a time
_MIN_EMPTY_SHARE = 0.3
_MAX_SAMPLED_COLUMNS = 32
_PANDAS_MARGIN_LABEL = "All"


def read_pivot(table: Table, roles: Roles) -> Pairs | None:
    """The non-zero cells of `table`, or None if it is not a matrix."""
    if any(
        r.chosen is not None and r.required and not columns.selects_matrix_cells(r) for r in roles
    ):
        return None
    left, right = columns.find_named_ids(table.header or (), roles)
    if table.width < _MIN_CELL_COLUMNS or None not in (left, right):
        return None
    if right is not None and not Profile(table, right).is_sample_unique:
        if not Profile(table, right).is_numeric:
            return None
        right = None  # an item whose title is a usual name
    label_position = _find_label_column(table, left if right is None else right)
    if label_position is not None and Profile(table, label_position).has_repeats:
        return None
    cell_positions = [position for position in range(table.width) if position != label_position]
    if not _are_cells([Profile(table, n) for n in cell_positions[:_MAX_SAMPLED_COLUMNS]]):
        return None

    row_noun, column_noun = (role.noun for role in (roles[:2] if right is None else roles[1::-1]))
    if table.header:  # a trailing separator gives a column with no name and no values
        cell_positions = [n for n in cell_positions if table.header[n] or Profile(table, n).texts]
    rows, values = [], []
    for position in cell_positions:
        cells = _parse_cells(table, position)
        rows.append(np.flatnonzero(cells))
        values.append(cells[rows[-1]])
    if label_position is not None:
        labels = table.read_column(label_position)
    else:
        labels = (
            table.read_index() if table.read_index else pa.array(_number_labels(table, len(cells)))
        )
    row_ids = encode_ids(table, labels, row_noun)
    table.refuse_missing(row_ids.find_label(""), row_noun)
    names = table.header or _number_labels(table, table.width)
    column_ids = encode_ids(table, pa.array([names[n] for n in cell_positions]), column_noun)
    if "" in column_ids.labels:
        raise DataError(f"{table.name}: a column of this matrix has no {column_noun} in the header")
    cell_rows = np.concatenate(rows)
    ids = [
        Ids(row_ids.labels, row_ids.codes[cell_rows]),
        Ids(column_ids.labels, column_ids.codes.repeat([len(found) for found in rows])),
    ]
    table.report.notes.append(
        f"{table.name}: read as a matrix with a row for each {row_noun} and a column for each "
        f"{column_noun}; 0 and an empty cell are no entry."
    )
    first, second = ids if right is None else ids[::-1]
    ratings = assign_cells(
        np.concatenate(values),
        roles,
        lambda n, problem: table.create_error(int(cell_rows[n]), problem),
    )
    pairs = Pairs(table.name, first, second, table.report, ratings)
    for margin, noun in zip(ids, ("total row", "total column"), strict=True):
        if TOTAL_LABEL.fullmatch(label := margin.labels[-1]) or label == _PANDAS_MARGIN_LABEL:
            pairs = pairs.select(
                ~(pairs.left if margin is first else pairs.right).find_label(label)
            )
            table.report.record_dropped("total_rows", table.name, 1, noun, "dropped {}")
    return pairs


def _number_labels(table: Table, count: int) -> list[str]:
    return [str(table.first_index + index) for index in range(count)]


def _find_label_column(table: Table, named_position: int | None) -> int | None:
    if named_position is not None:
        return named_position
    if table.header and table.header[-1] == "__index_level_0__":  # pandas's index in Parquet
        return table.width - 1
    first = Profile(table, 0)
    if first.texts and not (first.is_numeric or first.is_boolean):
        return 0
    if not table.header:
        return None
    has_label_name = columns.suggests_row_index(first.name) or columns.has_id_suffix(first.name)
    return 0 if has_label_name or (not table.read_index and first.is_sample_unique) else None


def _are_cells(profiles: Sequence[Profile]) -> bool:
    """Whether the columns hold a matrix: numbers that are often 0, or that come from one scale."""
    if len(profiles) < _MIN_CELL_COLUMNS or any(
        columns.has_id_suffix(profile.name) for profile in profiles
    ):
        return False
    distinct = {text for profile in profiles for text in profile.texts}
    if not all(NUMBER.fullmatch(text) or text.casefold() in BOOLEAN_WORDS for text in distinct):
        return False
    zeros = {text for text in distinct if not text.strip("0.,") or text.casefold() == "false"}
    row_count = profiles[0].sample_size
    filled_counts = [sum(text not in zeros for text in profile.texts) for profile in profiles]
    if distinct and len(distinct - zeros) <= MAX_CATEGORIES < row_count:
        return True
    # In a table of pairs or of padded lists, the first columns are ids and so are filled.
    most_filled = (1 - _MIN_EMPTY_SHARE) * row_count
    is_sparse = sum(filled_counts) < most_filled * len(profiles)
    return is_sparse and min(filled_counts[:2]) < most_filled and filled_counts[0] < row_count


def _parse_cells(table: Table, position: int) -> np.ndarray:
    values = table.read_column(position)
    cells = parse_ratings(table, values, RATING._replace(required=False))
    is_nan = np.isnan(cells)
    if is_nan.any() and not pa.types.is_floating(values.type):
        texts = values.cast(pa.large_string()).fill_null("")
        if (is_invalid := is_nan & ~find_missing_values(texts)).any():
            row = int(is_invalid.argmax())
            problem = f"the cell {texts[row].as_py()[:60]!r} of this matrix is not a number"
            raise table.create_error(row, f"{problem}; correct it or leave it empty")
    return np.where(is_nan, 0, cells)
