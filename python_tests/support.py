"""Inputs and comparisons that several test files share."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hyperrec_kernels as hk

TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-11}


def compute_relative_error(actual, expected):
    """The norm-wise relative error."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-300))


def assert_near(actual, expected, tolerance=None):
    assert compute_relative_error(actual, expected) <= (tolerance or TOLERANCE[actual.dtype])


def with_gradients(function, inputs):
    """A function's result, and its gradients under a fixed random cotangent, exact in any dtype."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    generator = torch.Generator().manual_seed(1)
    cotangent = torch.randn(out.shape, generator=generator, device="cpu").bfloat16().to(out)
    return [out, *torch.autograd.grad(out, leaves, cotangent, materialize_grads=True)]


def assert_matches(function, reference, inputs):
    """The result and the gradients equal those that `reference` gives in float64."""
    actual = with_gradients(function, inputs)
    expected = with_gradients(reference, [x.double() for x in inputs])
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert_near(actual_part, expected_part, TOLERANCE[inputs[0].dtype])


def draw_points(*shape, radius=1.0, k=1.0):
    """Float64 points at a typical distance `radius` from the origin; the last size is d."""
    space = torch.randn(shape, dtype=torch.float64) * radius / shape[-1] ** 0.5
    return hk.reference.lorentz.expmap0(torch.nn.functional.pad(space, (1, 0)), k=k)


def draw_tangents(x, k=1.0):
    return hk.reference.lorentz.proju(x, torch.randn_like(x) / x.shape[-1] ** 0.5, k=k) / 2


def draw_skewed_mask(rows, columns):
    """A dense 0/1 matrix with a full first row, a full first column and some empty rows."""
    density = 1 / torch.arange(1, rows + 1)[:, None] + 1 / torch.arange(1, columns + 1)
    mask = torch.rand(rows, columns) < density
    mask[3::7] = False
    return mask


def get_input_device():
    """The device on which the `backend` fixture creates the test's inputs."""
    return torch.empty(0).device


def skip_on_gpu(backend):
    if backend == "gpu":
        pytest.skip("a device-side assertion would end the CUDA context")


class OpRecorder(TorchDispatchMode):
    """Records the calls that reach the library's kernels."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "hyperrec":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))
