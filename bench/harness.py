"""Turns a benchmark case into a pytest-benchmark test for each implementation."""

import functools
import importlib.util
import itertools
import os
import timeit
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import pytest
import torch

from bench.measure import DEVICE, measure_peak_bytes, with_synchronize

SECONDS = float(os.environ.get("HYPERREC_BENCH_SECONDS", 1.5))
# Baselines that are separate libraries, and the module that each needs.
BASELINE_MODULES = {
    "geoopt": "geoopt",
    "GraphBLAS": "suitesparse_graphblas",
    "faiss": "faiss",
    "PyG": "torch_geometric",
}


@dataclass
class BenchmarkCase:
    """`implementations` are "ours", then the code as users write it, then the other baselines.

    `comparable` maps a result to the tensors that must agree. `bytes` and `flops` are the minimum
    memory traffic and arithmetic of the case, for the roofline; 0 if that does not apply.
    `measure_min_seconds` measures a further lower bound on the time, in the same run.
    """

    title: str
    implementations: dict[str, Callable]
    comparable: Callable = lambda result: result
    bytes: int = 0
    flops: int = 0
    measure_min_seconds: Callable = lambda: 0.0


class TableShape(NamedTuple):
    """With `is_captured`, every implementation is replayed from a CUDA graph."""

    rows: int
    width: int
    is_captured: bool = False

    def __str__(self):
        return f"{self.rows}x{self.width}" + "-graph" * self.is_captured


GPU_SHAPES = [
    TableShape(4_000_000, 64),
    TableShape(4_000_000, 32),
    TableShape(2_000_000, 128),
    TableShape(70_000, 64),
    TableShape(70_000, 64, is_captured=True),
]


def capture_graph(run):
    """`run` as the replay of a CUDA graph, which its first call records."""

    @functools.cache
    def record():
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            run()  # compiles, and allocates what a capture may not
        with torch.cuda.graph(graph, stream=stream):
            return graph, run()

    def replay():
        graph, result = record()
        graph.replay()
        return result

    return replay


def with_backward(function, *inputs):
    """A call that returns the result and its gradients under a fixed dense cotangent."""
    leaves = [x.detach().requires_grad_() for x in inputs]

    @functools.cache
    def cotangent(shape, dtype):
        generator = torch.Generator(DEVICE).manual_seed(1)
        return torch.randn(shape, device=DEVICE, generator=generator).bfloat16().to(dtype)

    def run():
        out = function(*leaves)
        return out, *torch.autograd.grad(out, leaves, cotangent(out.shape, out.dtype))

    return run


def compile_static(function):
    return torch.compile(function, dynamic=False)


def assert_agree(actual, expected):
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert actual_part.shape == expected_part.shape
        if expected_part.is_floating_point():
            assert (actual_part - expected_part).norm() <= 1e-3 * expected_part.norm()
        else:
            assert torch.equal(actual_part, expected_part)


def _is_captured(variant):
    return any(getattr(part, "is_captured", False) for part in variant)


@functools.lru_cache(maxsize=1)
def _prepare_case(make, variant):
    torch.manual_seed(0)
    torch.compiler.reset()
    benchmark_case = make(*variant)
    if _is_captured(variant):
        implementations = {
            name: capture_graph(run) for name, run in benchmark_case.implementations.items()
        }
        benchmark_case = replace(
            benchmark_case,
            title=f"{benchmark_case.title}, in a CUDA graph",
            implementations=implementations,
        )
    return benchmark_case, benchmark_case.comparable(benchmark_case.implementations["ours"]())


def compare_with(*baselines, variants=(), shapes=()):
    """Decorates a function that returns the BenchmarkCase for an optional variant and shape."""
    cases = list(itertools.product(*filter(None, (variants, shapes))))

    def decorate(make):
        @pytest.mark.parametrize("name", ["ours", *baselines])
        @pytest.mark.parametrize("variant", cases, ids=lambda case: "-".join(map(str, case)))
        def test(benchmark, variant, name):
            benchmark_case, expected = _prepare_case(make, variant)
            missing = [
                p
                for p, module in BASELINE_MODULES.items()
                if p in name and not importlib.util.find_spec(module)
            ]
            if missing:
                pytest.skip(f"{missing[0]} is not installed")
            run = with_synchronize(benchmark_case.implementations[name])
            if name != "ours":
                assert_agree(benchmark_case.comparable(run()), expected)
            benchmark.group = benchmark_case.title
            benchmark.extra_info.update(
                name=name,
                baselines=baselines,
                peak=None
                if _is_captured(variant)
                else measure_peak_bytes(run),  # a replay allocates none
                bytes=benchmark_case.bytes,
                flops=benchmark_case.flops,
                min_seconds=benchmark_case.measure_min_seconds() if name == "ours" else None,
            )
            rounds = min(max(int(SECONDS / timeit.timeit(run, number=1)), 3), 200)
            benchmark.pedantic(run, rounds=rounds)

        return test

    return decorate
