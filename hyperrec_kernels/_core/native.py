"""Loads the native module, chooses a backend for a tensor and launches kernels on it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import ModuleType

import torch  # isort: skip  # first, so that the native module shares torch's OpenMP runtime
from torch import Tensor

from hyperrec_kernels._core.dtypes import STORAGE_DTYPES
from hyperrec_kernels._core.interface import get_expected_hash
from hyperrec_kernels._core.torch_internals import get_cuda_state

try:
    import _hyperrec_kernels_C
except ModuleNotFoundError as error:
    raise ImportError(
        "the kernels of hyperrec_kernels are not built; run `pip install .` in its source directory"
    ) from error
binary: ModuleType = _hyperrec_kernels_C
if binary.interface != (_expected_hash := get_expected_hash()):
    raise ImportError(
        f"{binary.__file__} was built from other sources (interface {binary.interface}, "
        f"expected {_expected_hash}); run `pip install .` again"
    )


@dataclass(frozen=True)
class Backend:
    """One build of the kernels."""

    module: ModuleType
    name: str
    # Divides every size at which a kernel splits its work. Tests raise it, so that small inputs
    # take the paths of large ones.
    threshold_divisor: int = 1
    # Arguments to add to a kernel's launches, by kernel. Tests and benchmarks force its tile or
    # path with them.
    overrides: Mapping[str, Mapping[str, object]] = field(default_factory=dict)

    @property
    def is_cuda(self) -> bool:
        return self.name == "cuda"

    def get_threshold(self, *, cpu: int, cuda: int) -> int:
        """The size at which this backend splits its work: `cpu` or `cuda`, scaled for tests."""
        return max(1, (cuda if self.is_cuda else cpu) // self.threshold_divisor)


def get_instruction_sets() -> list[str]:
    """The CPU backends that this processor can run, slowest first."""
    return [name for name in binary.backends if name != "cuda"]


def _select_default_backends() -> dict[str, Backend]:
    supported = get_instruction_sets()
    name = os.environ.get("HYPERREC_ISA") or supported[-1]
    if name not in supported:
        raise ImportError(f"HYPERREC_ISA must be one of {supported} here, got {name!r}")
    by_device_type = {"cpu": Backend(binary, name)}
    if "cuda" in binary.backends:
        by_device_type["cuda"] = Backend(binary, "cuda")
    return by_device_type


backends = _select_default_backends()  # by device type
# The C++ enums, as `ENUMS["Score"]["dot"]`.
ENUMS: dict[str, dict[str, int]] = binary.enums
DTYPE_CODES = {getattr(torch, name): code for name, code in ENUMS["Dtype"].items()}


def has_native_backend(like: Tensor) -> bool:
    """Whether the device of `like` has kernels. Other devices run the reference."""
    return like.is_cpu or like.is_cuda or like.is_meta


def get_backend(like: Tensor) -> Backend:
    """The backend for the device of `like`."""
    if like.is_cpu:
        return backends["cpu"]
    if "cuda" not in backends:
        raise RuntimeError(
            "hyperrec_kernels was built without CUDA, so it cannot take a CUDA tensor. Install "
            "nvcc (or set CUDA_HOME) and run `HYPERREC_CUDA=ON pip install .` in its source "
            "directory"
        )
    return backends["cuda"]


def launch_kernel(kernel: str, like: Tensor, /, **arguments: object) -> None:
    """Run a kernel on the device and in the dtype of `like`. Its bind.cpp declares `arguments`."""
    backend = get_backend(like)
    if kernel in backend.overrides:
        arguments.update(backend.overrides[kernel])
    device = like.get_device()
    kernel_variant = kernel, backend.module.backends[backend.name], DTYPE_CODES.get(like.dtype, 0)
    if device < 0:
        backend.module.launch(*kernel_variant, torch.get_num_threads(), device, 0, arguments)
        return
    stream, current_device = get_cuda_state(device)
    with nullcontext() if device == current_device else torch.cuda.device(device):
        backend.module.launch(*kernel_variant, 1, device, stream, arguments)


def new_empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised tensor on the device of `like`, on huge pages when it is large."""
    out = like.new_empty(shape) if dtype is None else like.new_empty(shape, dtype=dtype)
    if out.nbytes >= 4 << 20 and out.is_cpu:
        binary.advise_huge_pages(out.data_ptr(), out.nbytes)
    return out


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep freed memory mapped, so that a loop's next iteration causes no page faults."""
    binary.keep_freed_memory(1 << 30)
    try:
        yield
    finally:
        binary.keep_freed_memory(64 << 20)


def as_matrix(x: Tensor) -> Tensor:
    """`x` as a kernel's Matrix: two dimensions, the last contiguous. Copies only if it must."""
    if x.dim() != 2:
        x = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    if x.stride(1) == 1 or x.shape[1] == 1:
        return x
    if x.stride(0) == 1 and x.dtype in STORAGE_DTYPES[:2] and not get_backend(x).is_cuda:
        out = new_empty(x, x.shape)
        launch_kernel("transposed_copy", x, source=x.T, rows=x.shape[1], columns=len(x), out=out)
        return out
    # A third dimension avoids torch's single-threaded copy of transposed matrices.
    return new_empty(x, (1, *x.shape)).copy_(x)[0]
