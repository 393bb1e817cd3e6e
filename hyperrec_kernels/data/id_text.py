"""Converts Python, NumPy and torch scalars to the text of an id."""

from typing import Any

import numpy as np

from hyperrec_kernels.data.messages import DataError


def find_inexact_floats(values: Any) -> Any:
    """Where the dtype of `values` cannot represent consecutive integers."""
    return ~(np.spacing(np.abs(values)) <= 1)


def format_id(value: Any) -> str:
    """pandas converts integers to floats beside a float or a missing value, so 7.0 is "7"."""
    if isinstance(value, str | int):
        return str(value)
    if isinstance(value, bytes | bytearray):
        return value.decode()
    if hasattr(value, "numpy"):
        value = value.numpy(force=True)
    if isinstance(value, np.ndarray):
        if value.size != 1:
            raise DataError(f"expected one id, got an array of shape {value.shape}")
        return format_id(value.flat[0])
    if isinstance(value, float | np.floating) and float(value).is_integer():
        if find_inexact_floats(value):
            raise DataError(
                f"the id {value} is too large for a float to hold exactly; "
                "keep ids as text or integers"
            )
        return str(int(value))
    return str(value)
