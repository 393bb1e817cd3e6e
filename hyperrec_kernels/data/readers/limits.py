"""Limits on the size of input, which bound the memory that a damaged file can take."""

from hyperrec_kernels.data.messages import DataError

MAX_ID_BYTES = 4096
MAX_LINE_BYTES = 2**24
_MAX_EXPANSION_RATIO = 100  # tables of ids compress by a factor of 3 to 30
_EXPANSION_ALLOWANCE_BYTES = 2**24
EXPANSION_PROBLEM = (
    f"expands to more than {_MAX_EXPANSION_RATIO} times its size plus "
    f"{_EXPANSION_ALLOWANCE_BYTES >> 20} MiB, which is the limit; "
    "if the data is real, save it uncompressed or as CSV"
)


def get_expansion_limit(stored_bytes: int) -> int:
    return _EXPANSION_ALLOWANCE_BYTES + _MAX_EXPANSION_RATIO * stored_bytes


def check_expansion(name: str, expanded_bytes: int, stored_bytes: int) -> None:
    if expanded_bytes > get_expansion_limit(stored_bytes):
        raise DataError(f"{name}: {EXPANSION_PROBLEM}")


def check_value_size(size: int) -> None:
    """For a value of a binary file, which need not be an id."""
    if size > MAX_LINE_BYTES:
        raise ValueError(
            f"a value is longer than the limit of {MAX_LINE_BYTES >> 20} MiB, and an id may have "
            f"{MAX_ID_BYTES:,} bytes"
        )
