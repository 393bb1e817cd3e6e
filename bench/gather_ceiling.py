"""The time that the CPU needs only to read the rows that a sparse product gathers."""

import ctypes
import functools
import itertools
import os
import subprocess
import tempfile
import timeit
from pathlib import Path

import torch
import torch.nn.functional as F

PREFETCH_DISTANCES = 16, 32


@functools.cache
def compile_reader(row_bytes):
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "gather_ceiling.so")
        flags = "-O2", "-fopenmp", "-shared", "-fPIC", f"-DROW_BYTES={row_bytes}"
        source = Path(__file__).with_suffix(".cpp")
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        read_rows = ctypes.CDLL(str(library)).read_rows
    read_rows.argtypes = [ctypes.c_void_p] * 2 + [
        ctypes.c_int64,
        ctypes.c_int,
        ctypes.c_bool,
        ctypes.c_int,
    ]
    return read_rows


def measure_gather_seconds(csr, x):
    """The best time for the reads of `csr @ x` and `csr.T @ x` together, or 0 on a GPU."""
    if not x.is_cpu:
        return 0.0
    read_rows, seconds = compile_reader(x[0].nbytes), 0.0
    for matrix in (csr, csr.t().to_sparse_csr()):
        indices = F.pad(matrix.col_indices().int(), (0, max(PREFETCH_DISTANCES)))
        arguments = x.data_ptr(), indices.data_ptr(), len(matrix.values())
        calls = [
            functools.partial(read_rows, *arguments, *settings, torch.get_num_threads())
            for settings in itertools.product(PREFETCH_DISTANCES, (False, True))
        ]
        seconds += min(min(timeit.repeat(call, number=1, repeat=5)) for call in calls)
    return seconds
