"""Argument checks. Each error names the argument, the expected value and the actual one."""

import math
from collections.abc import Collection, Sequence
from contextvars import ContextVar
from numbers import Real
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from hyperrec_kernels._core import native
from hyperrec_kernels._core.dtypes import STORAGE_DTYPES, get_compute_dtype

# False while a reference's arguments are checked: under torch.func they may have no storage.
can_read_values = ContextVar("can_read_values", default=True)
Indices = Tensor | np.ndarray[Any, Any]


def convert_indices(indices: Indices, like: object = None) -> Tensor:
    """A NumPy array as a tensor on the device of `like`, with its integers as int64.

    Anything else is returned unchanged, for the checks to accept or reject.
    """
    if not isinstance(indices, np.ndarray) or indices.dtype.kind not in "biuf":
        return cast(Tensor, indices)
    # The copy also removes negative strides and the read-only flag, which torch does not support.
    copy = np.array(indices, np.int64 if indices.dtype.kind in "iu" else None, order="C")
    return torch.from_numpy(copy).to(like.device if isinstance(like, Tensor) else "cpu")


def check_dense_tensors(**tensors: object) -> None:
    """All are dense tensors."""
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if x.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor, got {x.layout}")


def check_floating_dtype(**tensors: Tensor) -> None:
    """All are dense, of one floating-point dtype that kernels take, and on one device."""
    first_name, first = next(iter(tensors.items()))
    for name, x in tensors.items():
        if not isinstance(x, Tensor) or x.layout != torch.strided:
            check_dense_tensors(**{name: x})
        if x.dtype not in STORAGE_DTYPES:
            raise TypeError(f"{name} must be float32, float64, bfloat16 or float16, got {x.dtype}")
        if x is not first and (x.dtype != first.dtype or x.device != first.device):
            check_same_device(first, name, x)
            raise TypeError(f"{name} must be {first.dtype}, like {first_name}, got {x.dtype}")


def check_weight_dtype(table_name: str, table: Tensor, /, **tensors: Tensor) -> None:
    """All match the checked `table` in device and dtype, or are float32 for a 16-bit table."""
    for name, x in tensors.items():
        if (
            x.dtype != get_compute_dtype(table)
            or x.device != table.device
            or x.layout != torch.strided
        ):
            check_floating_dtype(**{table_name: table, name: x})


def check_tensor_spec(
    name: str, x: Tensor, sizes: Sequence[int], dtype: torch.dtype, like: Tensor
) -> None:
    if x.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, got {x.dtype}")
    if x.shape != sizes:
        check_shape(name, x, *sizes)
    check_same_device(like, name, x)


def check_same_device(first: Tensor, name: str, x: Tensor) -> None:
    if x.device != first.device:
        raise ValueError(
            f"{name} must be on {first.device}, like the other tensors, got {x.device}"
        )


def check_shape(name: str, x: Tensor, *expected: int | str) -> None:
    """`x` has these sizes; a string stands for any size."""
    if x.dim() == len(expected):
        for expected_size, actual_size in zip(expected, x.shape):  # noqa: B905  (strict= doubles the cost)
            if not isinstance(expected_size, str) and expected_size != actual_size:
                break
        else:
            return
    description = ", ".join(str(size) for size in expected)
    raise ValueError(f"{name} must have shape ({description}), got {tuple(x.shape)}")


def check_choice(name: str, value: object, allowed: Collection[str]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(allowed)}, got {value!r}")


def check_numbers(**values: object) -> None:
    """All are Python numbers. A tensor would silently get no gradient."""
    for name, value in values.items():
        if not isinstance(value, (float, int, Real)):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")


def check_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")


def check_finite(name: str, value: float) -> None:
    if not abs(value) < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")


def check_index_dtype(first: Tensor, **tensors: Tensor) -> None:
    """All are int32 or int64, and on the device of `first`."""
    check_dense_tensors(**tensors)
    for name, x in tensors.items():
        if x.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be int32 or int64, got {x.dtype}")
        check_same_device(first, name, x)


def check_index_range(name: str, indices: Tensor, size: int, *, ascending: bool = False) -> Tensor:
    """Return `indices`, contiguous, once all lie in [0, size). On CUDA the device asserts it."""
    indices = indices.contiguous()
    if not can_read_values.get():
        return indices
    kernel = "check_int32" if indices.dtype == torch.int32 else "check_int64"
    count = indices.numel()
    native.launch_kernel(
        kernel, indices, name=name, indices=indices, count=count, size=size, ascending=ascending
    )
    return indices


def check_row_offsets(like: Tensor, offsets: Tensor) -> Tensor:
    """Return the offsets of a CSR matrix as kernels take them, without reading their values."""
    check_index_dtype(like, offsets=offsets)
    check_shape("offsets", offsets, "rows + 1")
    if offsets.shape[0] == 0:
        raise ValueError("offsets must have one entry more than there are rows, got none")
    return offsets.long().contiguous()


def check_csr_indices(
    like: Tensor, offsets: Tensor, columns: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    """Return the index arrays of a matrix with `size` columns in the dtypes that kernels take."""
    offsets = check_row_offsets(like, offsets)
    check_index_dtype(like, columns=columns)
    check_shape("columns", columns, "non-zeros")
    if columns.dtype != torch.int32:  # narrowing to int32 could wrap an invalid column into range
        columns = check_index_range("columns", columns, size).int()
    return offsets, columns.contiguous()


def check_sorted_rows(
    offsets: Tensor, columns: Tensor, size: int, row_indices: Tensor | None = None
) -> None:
    """The columns of `row_indices`, or of all rows, increase strictly within [0, size)."""
    rows = offsets.shape[0] - 1
    native.launch_kernel(
        "check_sets",
        offsets,
        offsets=offsets,
        columns=columns,
        row_indices=row_indices,
        count=rows if row_indices is None else row_indices.shape[0],
        rows=rows,
        nonzeros=columns.shape[0],
        size=size,
    )


def check_count(name: str, value: int, minimum: int = 0) -> int:
    """Return `value`, which must be an integer in [minimum, 2^31)."""
    if not isinstance(value, (int, torch.SymInt)):
        if not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        value = value.__index__()
    if not minimum <= value < 2**31:
        raise ValueError(f"{name} must be between {minimum} and 2^31 - 1, got {value}")
    return value
