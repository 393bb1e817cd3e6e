"""Reads a MATLAB file in a child process, because SciPy's reader can crash on a damaged one.

This file is also the child's script, so it imports nothing from the package.
"""

import io
import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_OUT_OF_MEMORY_STATUS = 3


def convert_to_pickle(content: bytes, memory_limit: int) -> bytes:
    """The file's only matrix, pickled. MemoryError if reading it takes over `memory_limit`."""
    command = [sys.executable, "-P", __file__, str(memory_limit)]
    child = subprocess.run(command, input=content, capture_output=True)
    if child.returncode == _OUT_OF_MEMORY_STATUS:
        raise MemoryError
    if child.returncode < 0:
        raise ValueError(f"it is damaged: {signal.strsignal(-child.returncode)} in SciPy's reader")
    if child.returncode:
        raise ValueError(child.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return child.stdout


def _find_matrices(variables: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in variables.items():
        if isinstance(value, dict):
            yield from _find_matrices(value, f"{prefix}{key}.")
        elif getattr(value, "ndim", 0) == 2 and value.dtype.kind in "biuf":
            yield prefix + key, value


def _run_child(memory_limit: int) -> None:
    import scipy.io

    stream = io.BytesIO(sys.stdin.buffer.read())
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    inherited_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    if inherited_limit == resource.RLIM_INFINITY or used_bytes + memory_limit < inherited_limit:
        resource.setrlimit(resource.RLIMIT_AS, (used_bytes + memory_limit, hard_limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        matrices = dict(
            _find_matrices(scipy.io.loadmat(stream, simplify_cells=True, spmatrix=False))
        )
        if len(matrices) != 1:
            sys.exit(f"it holds the matrices {list(matrices)}; save exactly one")
        pickle.dump(matrices.popitem()[1], sys.stdout.buffer, protocol=5)
    except MemoryError:
        sys.exit(_OUT_OF_MEMORY_STATUS)


if __name__ == "__main__":
    _run_child(int(sys.argv[1]))
