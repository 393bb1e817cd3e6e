"""Reads MATLAB, NumPy and pickle files. Each holds one table, matrix or dict of lists."""

import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import scipy.sparse

from hyperrec_kernels.data.messages import DataError, Report, report_damage
from hyperrec_kernels.data.pairs import Pairs
from hyperrec_kernels.data.readers import matlab
from hyperrec_kernels.data.readers.columns import Roles
from hyperrec_kernels.data.readers.containers import read_dict, read_list
from hyperrec_kernels.data.readers.limits import (
    EXPANSION_PROBLEM,
    check_expansion,
    get_expansion_limit,
)
from hyperrec_kernels.data.readers.memory import read_sparse
from hyperrec_kernels.data.readers.pickles import unpickle
from hyperrec_kernels.data.readers.pivots import read_pivot
from hyperrec_kernels.data.readers.table_reader import read_table
from hyperrec_kernels.data.readers.tables import Table

_MAX_TABLE_WIDTH = 16  # anything wider is a dense users x items matrix, not rows of ids


class BinaryFile(NamedTuple):
    """`stored_bytes` is the size on disk. `layout` and `hint` are as for `read_files`."""

    name: str
    content: bytes
    stored_bytes: int
    layout: str | None
    hint: str | None


def read_binary(file: BinaryFile, kind: str, roles: Roles) -> Pairs:
    with report_damage(file.name, kind):
        return _READERS[kind](file, roles)


def _read_matlab(file: BinaryFile, roles: Roles) -> Pairs:
    try:
        pickled = matlab.convert_to_pickle(file.content, get_expansion_limit(file.stored_bytes))
    except MemoryError:
        raise DataError(f"{file.name}: is damaged, or {EXPANSION_PROBLEM}") from None
    matrix = unpickle(file.name, io.BytesIO(pickled), len(pickled))
    if scipy.sparse.issparse(matrix):
        return read_sparse(file.name, _validate_matrix(matrix), roles, first=1)
    return _read_rows(file.name, matrix, roles, [], first_index=1)


def _read_npz(file: BinaryFile, roles: Roles) -> Pairs:
    name, archive = file.name, np.load(io.BytesIO(file.content), allow_pickle=False)
    members = archive.zip.infolist()
    if not members or not all(member.filename.endswith(".npy") for member in members):
        raise DataError(f"{name}: zip and .xlsx files are not supported; unzip it, or save as CSV")
    check_expansion(name, sum(member.file_size for member in members), file.stored_bytes)
    if {"format", "shape", "data"} <= set(archive.files):
        return _read_object(file, scipy.sparse.load_npz(io.BytesIO(file.content)), roles)
    arrays = dict(archive)
    if len(arrays) == 1:
        return _read_object(file, arrays.popitem()[1], roles)
    return _read_columns(name, arrays, roles)


def _read_npy(file: BinaryFile, roles: Roles) -> Pairs:
    npy, stream = np.lib.format, io.BytesIO(file.content)
    is_first = npy.read_magic(stream) == (1, 0)
    dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(stream)[2]
    if dtype.hasobject:
        return _read_object(file, unpickle(file.name, stream, file.stored_bytes), roles)
    stream.seek(0)
    return _read_object(file, np.load(stream, allow_pickle=False), roles)


def _read_pickle(file: BinaryFile, roles: Roles) -> Pairs:
    content = unpickle(file.name, io.BytesIO(file.content), file.stored_bytes)
    return _read_object(file, content, roles)


def _read_object(file: BinaryFile, content: Any, roles: Roles) -> Pairs:
    name = file.name
    if scipy.sparse.issparse(content):
        return read_sparse(name, _validate_matrix(content), roles)
    if isinstance(content, dict):
        return read_dict(name, content, roles)
    if isinstance(content, list):
        return read_list(name, content, roles, file.layout, file.hint)
    if isinstance(content, np.ndarray) and content.dtype.names:
        return _read_columns(name, {key: content[key] for key in content.dtype.names}, roles)
    if not isinstance(content, np.ndarray) or content.ndim != 2:
        raise DataError(
            f"{name}: holds a {type(content).__name__} that is no table of pairs, matrix "
            "or collection of lists; save one of those"
        )
    if len(content) == 2 < content.shape[1]:
        return _read_rows(name, content.T, roles, [f"{name}: read the two rows as the two ids."])
    return _read_rows(name, content, roles, [])


def _validate_matrix(matrix: Any) -> Any:
    """SciPy's conversions trust a compressed matrix's indices, and its check skips an empty one."""
    if hasattr(matrix, "indptr"):
        matrix.check_format(full_check=True)
        if (matrix.indptr[1:] < matrix.indptr[:-1]).any():
            raise ValueError("its row offsets decrease")
    return matrix


def _read_rows(
    name: str, array: Any, roles: Roles, notes: list[str], first_index: int = 0
) -> Pairs:
    if not array.nbytes:
        raise DataError(f"{name}: holds an empty array of shape {array.shape}; check the export")
    table = Table(
        name,
        None,
        array.shape[1],
        lambda n: _convert_array(array[:, n]),
        first_index=first_index,
        report=Report(notes),
    )
    if table.width > _MAX_TABLE_WIDTH:
        if (pairs := read_pivot(table, roles)) is not None:
            return pairs
    else:
        pairs = read_table(table, roles)
        labels = (*pairs.left.labels, *pairs.right.labels)
        if array.dtype.kind != "f" or all(label.lstrip("-").isdecimal() for label in labels):
            return pairs
    raise DataError(
        f"{name}: is neither a table with two columns of whole-number ids nor a matrix with "
        "many zeros; if it is a matrix of users by items, save it as sparse"
    )


def _read_columns(name: str, arrays: dict[str, Any], roles: Roles) -> Pairs:
    shapes, columns = {key: array.shape for key, array in arrays.items()}, list(arrays.values())
    if len(set(shapes.values())) > 1 or columns[0].ndim != 1:
        raise DataError(f"{name}: holds the arrays {shapes}; save one, or columns of one length")
    return read_table(
        Table(name, [*arrays], len(columns), lambda n: _convert_array(columns[n])), roles
    )


def _convert_array(column: Any) -> Any:
    return pa.array(column.astype(column.dtype.newbyteorder("=")))


_READERS: dict[str, Callable[[BinaryFile, Roles], Pairs]] = {
    "MATLAB": _read_matlab,
    ".npz": _read_npz,
    ".npy": _read_npy,
    "pickle": _read_pickle,
}
