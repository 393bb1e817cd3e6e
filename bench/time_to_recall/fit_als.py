"""Fits implicit's ALS. It needs only implicit, so it can run in another interpreter.

Usage: fit_als.py DIRECTORY FACTORS ALPHA REGULARIZATION THREADS ITERATION...
It reads DIRECTORY/matrix.npz, and saves the tables and the time after each listed iteration.
"""

import sys
import time
from pathlib import Path

import numpy as np
import scipy.sparse
from implicit.als import AlternatingLeastSquares
from threadpoolctl import threadpool_limits

directory = Path(sys.argv[1])
factors, alpha, regularization, threads, *iterations = map(int, sys.argv[2:])
matrix, snapshots = scipy.sparse.load_npz(directory / "matrix.npz"), []


def record_iteration(index, *_):
    if index + 1 in iterations:
        elapsed = time.perf_counter() - start
        snapshots.append((elapsed, model.user_factors.copy(), model.item_factors.copy()))


with threadpool_limits(1, "blas"):  # as implicit advises; its own threads use the cores
    start = time.perf_counter()
    model = AlternatingLeastSquares(
        factors,
        regularization,
        alpha,
        iterations=max(iterations),
        num_threads=threads,
        random_state=0,
    )
    model.fit(matrix, show_progress=False, callback=record_iteration)
for iteration, (seconds, users, items) in zip(iterations, snapshots, strict=True):
    np.savez(directory / f"{iteration}.npz", seconds=seconds, users=users, items=items)
