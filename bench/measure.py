"""The device under test, its peak bandwidth and FLOP rate, and peak memory."""

import ctypes
import os
import platform
import re
import timeit
from pathlib import Path

import torch

from hyperrec_kernels._core import native
from hyperrec_kernels.ops.hyperedge.attention import transform_rows
from hyperrec_kernels.runs.devices import resolve_device

DEVICE = resolve_device(os.environ.get("HYPERREC_BENCH_DEVICE", "auto"))
ON_GPU = DEVICE.type == "cuda"


def with_synchronize(run):
    """`run`, followed by a wait for the device."""

    def call():
        result = run()
        if ON_GPU:
            torch.cuda.synchronize()
        return result

    return call


def describe_hardware():
    if ON_GPU:
        return torch.cuda.get_device_name(DEVICE)
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = names[0] if names else platform.machine()
    return f"{name}, {native.backends['cpu'].name}, {torch.get_num_threads()} threads"


def measure_ceilings():
    """Bytes read and written a second by a large copy, and the best float32 product rate."""

    def measure_seconds(run):
        return min(timeit.repeat(with_synchronize(run), number=1, repeat=10))

    # On huge pages, as our outputs are.
    like, side = torch.ones(1, device=DEVICE), 8192 if ON_GPU else 1024
    source, target = (
        native.new_empty(like, (2**28 if ON_GPU else 2**26,)).fill_(1) for _ in range(2)
    )
    square, tall = torch.randn(side, side, device=DEVICE), torch.randn(16384, 128, device=DEVICE)
    # torch's BLAS is well below the peak of some processors, so our own product counts too.
    rates = (
        2 * side**3 / measure_seconds(lambda: square @ square),
        2 * tall.numel() * 128 / measure_seconds(lambda: transform_rows(tall, tall[:128])),
    )
    return {
        "bytes": 2 * source.nbytes / measure_seconds(lambda: target.copy_(source)),
        "flops": max(rates),
    }


def measure_peak_bytes(run):
    """The most memory that one call holds beyond what was held before it."""
    if ON_GPU:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated() - before

    def read_status_bytes(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = read_status_bytes("VmRSS")
    run()
    return max(read_status_bytes("VmHWM") - before, 0)
