"""Reads pickled arrays without running anything that the file names.

Even NumPy's and SciPy's own classes trust the state that a pickle hands them. So each name on the
allow-list stands for a class here that only records its arguments, and the arrays are built from
those records afterwards, through constructors that check them.
"""

import pickle
import re
from abc import ABC, abstractmethod
from typing import IO, Any

import numpy as np
import scipy.sparse

from hyperrec_kernels.data.readers.limits import check_expansion, check_value_size

_CONTAINERS = (list, tuple, set, frozenset)
_REFERENCE_BYTES = 32  # the memory that a reader needs for each member of a container


class _Record(ABC):
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    @abstractmethod
    def build(self) -> Any:
        """The real object that the record describes."""


class _Bytes(_Record):
    def build(self) -> Any:
        return self.arguments[0] if self.arguments else b""


class _Collection(_Record):
    def build(self) -> Any:
        return set(map(_build_value, self.arguments[0])) if self.arguments else set()


class _Dtype(_Record):
    def build(self) -> Any:
        if not re.fullmatch(r"[biufUO]\d+", code := self.arguments[0]):
            raise ValueError(f"arrays of type {code!r} are not allowed")
        return np.dtype("O" if code[0] == "O" else code).newbyteorder(self.state[1])


class _Array(_Record):
    def build(self) -> Any:
        _, shape, dtype, is_fortran, data = self.state
        if shape == () and dtype.build().hasobject:  # how np.save wraps a dict or a matrix
            return _build_value(data[0])
        if len(shape) == 1 and dtype.build().hasobject and isinstance(data, list):
            return data  # how np.save wraps lists of different lengths
        return _build_array(data, dtype, shape, "F" if is_fortran else "C")


class _Buffer(_Record):
    def build(self) -> Any:
        return _build_array(*self.arguments)


class _Scalar(_Record):
    def build(self) -> Any:
        dtype, data = self.arguments
        return _build_array(data, dtype, (), "C").item()


class _Coo(_Record):
    def build(self) -> Any:
        state = self.state
        where = _build_indices(
            *(state["coords"] if "coords" in state else (state["row"], state["col"]))
        )
        return scipy.sparse.coo_matrix((state["data"].build(), where), _read_shape(state))


class _Csr(_Record):
    kind: Any = scipy.sparse.csr_matrix

    def build(self) -> Any:
        where = _build_indices(self.state["indices"], self.state["indptr"])
        return self.kind((self.state["data"].build(), *where), _read_shape(self.state))


class _Csc(_Csr):
    kind = scipy.sparse.csc_matrix


class _Mapping(_Record, dict[Any, Any]):
    def build(self) -> Any:
        return dict(self)


_ALLOWED = {
    r"numpy\.dtype": _Dtype,
    r"numpy\.(ndarray|_?core\.(multiarray|_multiarray_umath)\._reconstruct)": _Array,
    r"numpy\._?core\.numeric\._frombuffer": _Buffer,
    r"numpy\._?core\.(multiarray|_multiarray_umath)\.scalar": _Scalar,
    r"scipy\.sparse\.\w+\.coo_(matrix|array)": _Coo,
    r"scipy\.sparse\.\w+\.csr_(matrix|array)": _Csr,
    r"scipy\.sparse\.\w+\.csc_(matrix|array)": _Csc,
    r"_codecs\.encode|__builtin__\.bytes": _Bytes,
    r"collections\.(defaultdict|OrderedDict)": _Mapping,
    r"(builtins|__builtin__)\.(list|set)": _Collection,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        for pattern, stand_in in _ALLOWED.items():
            if re.fullmatch(pattern, f"{module}.{name}"):
                return stand_in
        raise ValueError(
            f"it holds {f'{module}.{name}'!r}, and only NumPy arrays, SciPy COO, CSR and CSC "
            "matrices, lists and dicts of lists are allowed"
        )


def unpickle(name: str, stream: IO[bytes], stored_bytes: int) -> Any:
    """An array, a sparse matrix, or a dict or list of lists. `stored_bytes` bounds its size."""
    content = _Unpickler(stream, encoding="latin-1").load()
    if stream.read(1):
        raise ValueError("more data follows its first object")
    check_expansion(name, _measure_expanded_size(content, {}), stored_bytes)
    content = _build_value(content)
    if isinstance(content, dict):
        return {_build_member(key): _build_sequence(members) for key, members in content.items()}
    return list(map(_build_sequence, content)) if isinstance(content, list | tuple) else content


def _measure_expanded_size(value: Any, sizes: dict[int, int]) -> int:
    """The size in bytes with every reference copied: a pickle stores a shared object once."""
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    if isinstance(value, _Dtype | type):  # shared by every scalar, and never copied
        return 0
    if id(value) not in sizes:
        members = list(value) if isinstance(value, (*_CONTAINERS, dict)) else []
        if isinstance(value, dict):
            members += value.values()
        if isinstance(value, _Record):
            members += [*value.arguments, value.state]
        nested = (x for x in members if not isinstance(x, int | float))
        size = sum(_measure_expanded_size(member, sizes) for member in nested)
        sizes[id(value)] = size + _REFERENCE_BYTES * len(members)
    return sizes[id(value)]


def _build_value(value: Any) -> Any:
    return value.build() if isinstance(value, _Record) else value


def _build_member(value: Any) -> Any:
    """Refuses long text before the readers copy it."""
    if isinstance(value, str | bytes):
        check_value_size(len(value))
    return _build_value(value)


def _build_sequence(members: Any, may_nest: bool = True) -> Any:
    members = _build_value(members)
    if isinstance(members, np.ndarray):
        return members.tolist()
    if not isinstance(members, _CONTAINERS):
        raise ValueError(f"it holds a {type(members).__name__} where a list is expected")
    return type(members)(
        _build_sequence(member, may_nest=False)
        if may_nest and isinstance(member, (*_CONTAINERS, np.ndarray))
        else member
        for member in map(_build_member, members)
    )


def _build_array(data: Any, dtype: Any, shape: Any, order: Any) -> Any:
    """`frombuffer` refuses an array of objects, whose bytes would be taken for pointers."""
    data = _build_value(data)
    data = data.encode("latin-1") if isinstance(data, str) else data
    array = np.frombuffer(data, dtype.build()).reshape(shape, order=order)
    return array.astype(array.dtype.newbyteorder("="))


def _build_indices(*records: Any) -> tuple[Any, ...]:
    arrays = tuple(record.build() for record in records)
    if any(array.dtype.kind not in "iu" for array in arrays):
        raise ValueError("its indices are not integers")
    return arrays


def _read_shape(state: dict[str, Any]) -> tuple[int, ...]:
    return tuple(map(_build_value, state["_shape"]))
