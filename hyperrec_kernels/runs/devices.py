"""Chooses the device of a run."""

__lazy_modules__ = ["hyperrec_kernels.distributed", "hyperrec_kernels.ops.hyperedge.attention"]

import functools
import re
import warnings
from contextlib import AbstractContextManager

import torch

from hyperrec_kernels._core import native
from hyperrec_kernels.distributed import get_local_rank, get_process_group
from hyperrec_kernels.ops.hyperedge.attention import gram


@functools.cache
def _probe_cuda(index: int) -> str | None:
    """Why the kernels cannot run on the GPU `index`, or None if they can."""
    if "cuda" not in native.backends:
        return (
            "hyperrec_kernels was built without CUDA; install nvcc, then run "
            "`HYPERREC_CUDA=ON pip install .`"
        )
    try:
        gram(torch.ones(1, 1, device=f"cuda:{index}")).item()
    except RuntimeError as error:
        return f"a kernel failed on cuda:{index}: " + str(error).partition("\n")[0]
    return None


def _choose_device_type() -> str:
    if not torch.cuda.is_available():  # torch itself warns if its driver is too old
        return "cpu"
    local_rank = get_local_rank() if get_process_group().is_distributed else 0
    index = min(local_rank, max(torch.cuda.device_count() - 1, 0))
    if (reason := _probe_cuda(index)) is None:
        return "cuda"
    warnings.warn(f"using the CPU, because {reason}", stacklevel=1)
    return "cpu"


def resolve_device(name: str) -> torch.device:
    """`name` as a device that exists. "auto" is a GPU if the kernels run on it, else the CPU.

    With several ranks, each uses the GPU of its local rank, whatever index `name` has.
    """
    if name == "auto":
        name = _choose_device_type()
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}")
    device = torch.device(name)
    if device.type == "cuda" and get_process_group().is_distributed:
        if get_local_rank() >= (gpu_count := torch.cuda.device_count()):
            advice = "start fewer ranks, or pass --device cpu"
            raise ValueError(
                f"each rank needs a GPU of its own, and torch sees {gpu_count}; {advice}"
            )
        return torch.device("cuda")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device {name} does not exist: torch sees {torch.cuda.device_count()} GPUs"
        )
    return device


def preserve_rng_state(device: torch.device) -> AbstractContextManager[None]:
    """Restore torch's RNG state on exit. CUDA is not initialised if `device` is the CPU."""
    return torch.random.fork_rng(range(torch.cuda.device_count()) if device.type == "cuda" else ())


def seed_rng(seed: int, device: torch.device) -> None:
    """Seed the generators that `preserve_rng_state(device)` restores."""
    (torch if device.type == "cuda" else torch.default_generator).manual_seed(seed)
