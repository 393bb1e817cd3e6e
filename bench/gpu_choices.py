"""Times the alternatives behind each tile and path that the CUDA kernels choose.

Usage: python -m bench.gpu_choices [RESULTS.json]. Times are milliseconds in a CUDA graph.
"""

import dataclasses
import json
import sys
from pathlib import Path
from unittest import mock

import torch

import hyperrec_kernels as hk
from bench.harness import capture_graph, with_backward
from bench.inputs import generate_power_law, randn
from hyperrec_kernels._core import native
from hyperrec_kernels.ops.hyperedge.dense import project, sum_products

TABLE_SIZE = 2**27  # elements


def time_graph(run, repeats=5):
    replay = capture_graph(run)
    replay()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        replay()
    end.record()
    end.synchronize()
    return round(start.elapsed_time(end) / repeats, 3)


def time_overrides(kernel, run, **alternatives):
    """The time with the defaults, and with each alternative value of each kernel argument."""
    times = {"default": time_graph(run)}
    for name, values in alternatives.items():
        for value in values:
            overrides = {kernel: {name: value}}
            backend = dataclasses.replace(native.backends["cuda"], overrides=overrides)
            with mock.patch.dict(native.backends, cuda=backend):
                times[f"{name}={value}"] = time_graph(run)
    return times


def compare_products(dtype, width):
    x, y = (randn(TABLE_SIZE // width, width).to(dtype) for _ in range(2))
    weights = randn(width, width)
    rounded, label = weights.to(dtype), f"{dtype}, {len(x):,} × {width}"
    for name, ours, with_torch in (
        ("xᵀy", lambda: sum_products(x, y), lambda: x.T @ y),
        ("xW", lambda: project(x, weights), lambda: x @ rounded),
    ):
        yield f"{name}, {label}", {"default": time_graph(ours), "cuBLAS": time_graph(with_torch)}


def compare_lorentz_tiles(width):
    """`arithmetic` 1 is float64, and 2 compensated float32."""
    points = [randn(TABLE_SIZE // width, width, scale=width**-0.5) for _ in range(2)]
    for name, count in (("expmap0", 1), ("dist", 2)):
        run = with_backward(getattr(hk.lorentz, name), *points[:count])
        times = time_overrides("lorentz", run, lane_bytes=(144, 288, 544), arithmetic=(1, 2))
        yield f"{name} and its gradient, {len(points[0]):,} × {width}", times


def compare_spmm_lane_counts(row_count, entry_count):
    matrix = hk.SparseMatrix(generate_power_law(row_count, row_count, entry_count))
    for width in (32, 64, 128):
        x = randn(row_count, width)
        times = time_overrides(
            "spmm", lambda x=x: hk.spmm(matrix, x), lanes_per_row=(8, 16, 32), gather_depth=(8,)
        )
        yield f"spmm, {row_count:,} rows, {matrix.nnz:,} non-zeros, d = {width}", times


def main():
    dtypes, results = (torch.float32, torch.bfloat16), {}
    comparisons = [
        *(compare_products(dtype, d) for dtype in dtypes for d in (16, 32, 64, 65, 128, 256)),
        *map(compare_lorentz_tiles, (33, 64, 65, 129)),
        compare_spmm_lane_counts(1_000_000, 5_000_000),
        compare_spmm_lane_counts(1_000_000, 40_000_000),
        compare_spmm_lane_counts(70_000, 1_640_000),
    ]
    for comparison in comparisons:
        for title, times in comparison:
            print(title, times)
            results[title] = times
        if sys.argv[1:]:
            Path(sys.argv[1]).write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
