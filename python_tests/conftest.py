"""The fixtures that run an op's tests on every backend."""

import os
import runpy
import zlib
from contextlib import nullcontext
from pathlib import Path

import emulator
import pytest
import torch
from hypothesis import HealthCheck, settings
from input_device import InputDevice

from hyperrec_kernels._core import native
from hyperrec_kernels.ops.ranking import loss as ranking
from hyperrec_kernels.ops.ranking import many_negatives

runpy.run_path(str(Path(__file__).parents[1] / "bench/jit_shim.py"))

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=20,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

if emulator.SANITIZED:
    native.backends["cpu"] = native.Backend(emulator.load(), "baseline")
CPU_MODULE = native.backends["cpu"].module
HAS_GPU = torch.cuda.is_available() and "cuda" in native.backends
CPU_BACKENDS = [name for name in CPU_MODULE.backends if name != "cuda"]
BACKENDS = [*CPU_BACKENDS, "emulated", *(["gpu"] if HAS_GPU else [])]
THRESHOLD_DIVISOR = 32


def new_poisoned_empty(like, shape, dtype=None):
    """Outputs start as NaN or 77, so an element that a kernel forgets to write fails its test."""
    out = like.new_empty(shape, dtype=dtype)
    return out.fill_(torch.nan if out.is_floating_point() else 77)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def low_shared_negatives_threshold(monkeypatch):
    """Send small batches to the algorithms for shared and for many negatives too."""
    monkeypatch.setattr(many_negatives, "_MIN_PAIRS", 0)
    monkeypatch.setattr(ranking, "_MAX_EXPANDED_PAIRS", 30)


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Route every op to one backend, with work split at small sizes, and create inputs on it."""
    name = request.param
    monkeypatch.setattr(native, "new_empty", new_poisoned_empty)
    if name == "gpu":
        monkeypatch.setitem(
            native.backends, "cuda", native.Backend(native.binary, "cuda", THRESHOLD_DIVISOR)
        )
    elif name == "emulated":
        monkeypatch.setitem(
            native.backends, "cpu", native.Backend(emulator.load(), "cuda", THRESHOLD_DIVISOR)
        )
        emulator.seed(zlib.crc32(request.node.name.encode()))
    else:
        monkeypatch.setitem(
            native.backends, "cpu", native.Backend(CPU_MODULE, name, THRESHOLD_DIVISOR)
        )
    with InputDevice("cuda") if name == "gpu" else nullcontext():
        yield name


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def double_by_default():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def real_data(request):
    """The directory of public data sets, which are not part of the repository."""
    if "HYPERREC_DATA" not in os.environ:
        pytest.skip("HYPERREC_DATA is not set")
    if "backend" in request.fixturenames and request.getfixturevalue("backend") == "emulated":
        pytest.skip("the public data sets are too large for the emulator")
    return Path(os.environ["HYPERREC_DATA"])
