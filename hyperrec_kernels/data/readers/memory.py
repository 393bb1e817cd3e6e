"""Reads data frames, sparse matrices and index tensors."""

__lazy_modules__ = ["torch", "hyperrec_kernels._core.torch_internals", "hyperrec_kernels.sparse"]

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse
import torch

from hyperrec_kernels._core.torch_internals import get_coo_arrays
from hyperrec_kernels.data.messages import DataError, Report, note_count
from hyperrec_kernels.data.pairs import Ids, Pairs
from hyperrec_kernels.data.readers.columns import Roles, refuse_chosen_columns
from hyperrec_kernels.data.readers.containers import read_columns, read_list
from hyperrec_kernels.data.readers.table_reader import read_table
from hyperrec_kernels.data.readers.tables import (
    SAMPLE_ROWS,
    SEQUENCE_TYPES,
    Table,
    convert_objects,
    is_total_row,
    wrap_arrow_table,
    wrap_records,
)
from hyperrec_kernels.data.readers.values import assign_cells
from hyperrec_kernels.sparse import SparseMatrix

_MAX_EMPTY_ROWS = 10_000_000  # each row gets an id, so a shape alone could fill the memory


def read_frame(name: str, frame: Any, roles: Roles) -> Pairs:
    """A pandas, polars or Arrow table, a dict of columns, or a list of tuples or of dicts."""
    if hasattr(frame, "iloc") and frame.ndim == 2:
        return read_table(_wrap_pandas_frame(name, frame, roles), roles)
    if hasattr(frame, "__arrow_c_stream__") and len(getattr(frame, "shape", (0, 0))) == 2:
        return read_table(wrap_arrow_table(name, pa.table(frame)), roles)
    if isinstance(frame, dict) and frame and all(map(_is_column, frame.values())):
        return read_columns(name, [*map(str, frame)], [*map(list, frame.values())], roles)
    if isinstance(frame, list) and frame and isinstance(frame[0], dict):
        return read_table(wrap_records(name, frame), roles)
    if isinstance(frame, list) and frame and all(isinstance(row, tuple | list) for row in frame):
        return read_list(name, frame, roles, "pairs", None)
    raise DataError(
        f"{name}: expected a pandas DataFrame, a polars or Arrow table, a dict of columns or a "
        f"non-empty list of rows, got {type(frame).__name__}"
    )


def _is_column(value: Any) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str | bytes | dict)


def _wrap_pandas_frame(name: str, frame: Any, roles: Roles) -> Table:
    report = Report()
    index = frame.index
    names = [str(level) for level in index.names if level is not None]
    has_role_name = any(role.find(names) is not None for role in roles)
    if index_is_data := bool(names) and (
        has_role_name or index.nlevels > 1 or not index.is_unique or index.dtype.kind == "M"
    ):
        frame = frame.reset_index(allow_duplicates=True)

    if len(frame) > 1 and is_total_row(*frame.iloc[-2:].to_numpy(object, na_value=None).tolist()):
        frame, index = frame.iloc[:-1], index[:-1]
        report.record_dropped("total_rows", name, 1, "total row", "dropped {}")

    def convert_sample(position: int) -> Any:
        series = frame.iloc[:SAMPLE_ROWS, position]
        try:
            return _convert_series(series)
        except ValueError:  # a fault in a column matters only once that column is selected
            return _convert_series(series.map(str))

    # The levels of `pivot_table`'s columns end with the item.
    header = [str(label) for label in frame.columns.get_level_values(-1)]
    if frame.columns.nlevels > 1:
        header = [x or str(labels[0]) for x, labels in zip(header, frame.columns, strict=True)]
    has_default_header = header == [str(position) for position in range(len(header))]
    return Table(
        name,
        None if has_default_header else header,
        len(header),
        lambda position: _convert_series(frame.iloc[:, position]),
        locate_row=lambda row: f"{name}, row {index[row]}",
        read_sample=convert_sample,
        read_index=None if index_is_data else lambda: _convert_series(index.to_series()),
        report=report,
    )


def _convert_series(series: Any) -> Any:
    if series.dtype.kind in "iufM":
        return pa.table([series], ["values"])[0]
    if series.dtype.kind == "O" and any(
        isinstance(value, (*SEQUENCE_TYPES, dict)) for value in series.iloc[:SAMPLE_ROWS]
    ):
        return convert_objects(series.tolist())
    codes, values = series.factorize()  # these may mix types, which Arrow cannot
    return convert_objects(values.tolist()).take(pa.array(codes, mask=codes < 0))


def read_sparse(name: str, matrix: Any, roles: Roles, first: int = 0) -> Pairs:
    """Each non-zero entry is a pair and its rating. Rows and columns are numbered from `first`."""
    refuse_chosen_columns(name, roles, "a matrix")
    rows, columns, values, shape = _get_entries(name, matrix)
    if max(shape) > len(rows) + _MAX_EMPTY_ROWS:
        raise DataError(
            f"{name}: its shape {tuple(shape)} leaves over {_MAX_EMPTY_ROWS:,} rows or columns "
            "empty; give ids with such gaps as a table of pairs"
        )
    notes: list[str] = []
    ratings = {}
    if values is not None:
        if values.dtype.kind not in "biuf" or np.isnan(values).any():
            raise DataError(f"{name}: holds NaN or other values that are not real; remove them")
        stored = values != 0
        rows, columns = rows[stored], columns[stored]

        def create_error(index: int, problem: str) -> DataError:
            position = f"row {first + rows[index]}, column {first + columns[index]}"
            return DataError(f"{name}, {position}: {problem}")

        ratings = assign_cells(values[stored], roles, create_error)
        note_count(notes, name, int((~stored).sum()), "stored zero", "dropped {}")
        if len(rows) and "weight" not in ratings and np.ptp(ratings["rating"].astype(float)) > 0:
            advice = "; --weight-column value makes them weights" * (roles[0].noun == "user")
            notes.append(f"{name}: its values only filter entries{advice}.")
    left, right = (
        Ids([str(n) for n in range(first, first + size)], positions)
        for positions, size in zip((rows, columns), shape, strict=True)
    )
    return Pairs(name, left, right, Report(notes), ratings, shape=tuple(shape))


def is_sparse(matrix: Any) -> bool:
    if isinstance(matrix, torch.Tensor):
        return matrix.layout != torch.strided
    return isinstance(matrix, SparseMatrix) or scipy.sparse.issparse(matrix)


def _get_entries(name: str, matrix: Any) -> tuple[Any, Any, Any, tuple[int, ...]]:
    """Rows, columns, values (None for an index tensor) and shape."""
    if scipy.sparse.issparse(matrix) and matrix.ndim == 2:
        coo = matrix.tocoo()
        return coo.row, coo.col, coo.data, coo.shape
    if isinstance(matrix, SparseMatrix):
        matrix = matrix.to_torch()
    if isinstance(matrix, torch.Tensor) and matrix.ndim == 2:
        if is_sparse(matrix):
            # Not coalesced, which would add up the ratings of a repeated pair.
            coo = matrix.detach().cpu().to_sparse(layout=torch.sparse_coo)
            indices, values = get_coo_arrays(coo)
            rows, columns = indices.numpy()
            values = values.float() if values.dtype == torch.bfloat16 else values
            return rows, columns, values.numpy(), coo.shape
        if not matrix.is_floating_point():
            matrix = matrix.numpy(force=True)
    is_array = isinstance(matrix, np.ndarray) and matrix.ndim == 2
    if not (is_array and len(matrix) == 2 and matrix.dtype.kind in "iu"):
        raise DataError(
            f"{name}: expected 2 x E integer indices or a 2-D SciPy or torch sparse matrix, "
            f"got {type(matrix).__name__} of shape {tuple(getattr(matrix, 'shape', ()))}"
        )
    if (matrix < 0).any():
        raise DataError(f"{name}: holds the negative index {matrix.min()}; remove any padding")
    rows, columns = np.asarray(matrix, np.int64)
    return rows, columns, None, tuple(int(side.max(initial=0)) + 1 for side in np.asarray(matrix))
