"""Orders times, and converts them to a scale that is the same for every file."""

from typing import NamedTuple

import numpy as np

from hyperrec_kernels.data.messages import DataError
from hyperrec_kernels.data.pairs import Indices, Numbers, Pairs
from hyperrec_kernels.data.preprocessing.matrices import Matrix

_COMPACT_DATE_FORMATS = {8: "%Y%m%d", 14: "%Y%m%d%H%M%S"}  # by the number of digits
_MIN_UNIX_SECONDS, _MAX_UNIX_SECONDS = 1e8, 1e10  # 1973 and 2286


class Times(NamedTuple):
    """`values` are float64: seconds since 1970 if `is_calendar`, and else the column's numbers.

    `ticks` is how many of the column's units make one unit of `values`, and None for dates.
    """

    values: Numbers
    is_calendar: bool
    ticks: float | None


def require_times(pairs: Pairs, option: str) -> Numbers:
    if "time" not in pairs.values:
        raise DataError(
            f"{pairs.name}: found no times for {option}; pass --time-column if it has them"
        )
    return pairs.values["time"]


def is_unix_seconds(time: float) -> bool:
    return _MIN_UNIX_SECONDS <= time < _MAX_UNIX_SECONDS


def normalize_times(times: Numbers) -> Times:
    """Numbers are dates if written like 20240131, and Unix times if of that magnitude."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if times.dtype.kind == "M":
        return Times((times - np.datetime64(0, "s")) / np.timedelta64(1, "s"), True, None)
    latest = float(times.max())
    if date_format := _COMPACT_DATE_FORMATS.get(len(f"{latest:.0f}")):
        texts = pa.array(times.astype(np.int64)).cast(pa.string())
        dates = pc.strptime(texts, date_format, "s", error_is_null=True)
        if not dates.null_count:
            return normalize_times(np.asarray(dates))
    for ticks in (1, 1e3, 1e6, 1e9):
        if is_unix_seconds(latest / ticks):
            return Times(times.astype(np.float64) / ticks, True, ticks)
    return Times(times.astype(np.float64), False, 1)


def argsort_stable(keys: Numbers) -> Indices:
    """Integer keys are packed with their index if both fit in 63 bits, since `sort` is faster."""
    index_bits = len(keys).bit_length()
    if keys.dtype.kind != "i" or (int(keys.max()) - int(keys.min())) >> (63 - index_bits):
        return np.argsort(keys, kind="stable")
    packed = (keys.astype(np.int64) - keys.min()) << index_bits | np.arange(len(keys))
    packed.sort()
    return packed & (2**index_bits - 1)


def find_first_times(times: Numbers, flat_indices: Indices) -> Numbers:
    """The earliest of `times` for each distinct flat index, in ascending order of the index."""
    order = argsort_stable(flat_indices)
    starts = np.flatnonzero(np.diff(flat_indices[order], prepend=-1))
    return np.minimum.reduceat(times[order], starts)


def gather_times(times: Numbers, matrix: Matrix, part: Matrix) -> Numbers:
    """The time of each entry of `part`, a subset of `matrix`. `times` has those of `matrix`."""
    arrays = np.arange(1, matrix.nnz + 1), matrix.indices, matrix.indptr
    positions = type(matrix)(arrays, matrix.shape).multiply(part).tocsr()
    positions.sort_indices()
    return times[positions.data - 1]
