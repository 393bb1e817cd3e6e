"""Runs each case on the device, and its reference on the CPU in float64."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hyperrec_kernels as hk
from hyperrec_kernels._core.dtypes import HALF_DTYPES
from hyperrec_kernels.runs.devices import preserve_rng_state
from hyperrec_kernels.selfcheck.cases import Case, build_fixed_size_cases, build_table_cases

WIDTHS = 5, 32, 64, 128
# Norm-wise and relative. A 16-bit result may be rounded at two stages.
TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-10}
TOLERANCES |= {dtype: 2 * torch.finfo(dtype).eps for dtype in HALF_DTYPES}


class Result(NamedTuple):
    """The largest error among a case's outputs, and which output has it, or the exception."""

    name: str
    dtype: torch.dtype
    width: int | None
    error: float
    detail: str

    @property
    def passed(self) -> bool:
        return self.error <= TOLERANCES[self.dtype]


def _evaluate(
    case: Case, library: Any, arguments: Sequence[Tensor], device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """The result and its gradients under a fixed cotangent, in float64 on the CPU."""
    inputs = [
        x.to(device, dtype if x.is_floating_point() else x.dtype, copy=True) for x in arguments
    ]
    leaves = {i: x.requires_grad_() for i, x in enumerate(inputs) if x.is_floating_point()}
    result = case.call(library, *inputs)
    outputs = {"the result": result}
    if result.requires_grad:
        generator = torch.Generator().manual_seed(0)
        cotangent = torch.randn(result.shape, generator=generator).bfloat16().to(result)
        gradients = torch.autograd.grad(result, list(leaves.values()), cotangent)
        outputs |= {f"gradient {i}": x for i, x in zip(leaves, gradients, strict=True)}
    return {name: x.detach().cpu().double() for name, x in outputs.items()}


def _compute_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return math.inf
    error = (actual - expected).norm() / expected.norm().clamp(min=1e-300)
    return math.inf if error.isnan() else float(error)


def _run_case(case: Case, device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    arguments = [x.to(dtype) if x.is_floating_point() else x for x in case.arguments]
    try:
        actual = _evaluate(case, hk, arguments, device, dtype)
        expected = _evaluate(case, hk.reference, arguments, torch.device("cpu"), torch.float64)
        return max((_compute_error(actual[name], x), name) for name, x in expected.items())
    except Exception as error:  # any failure belongs in the report
        return math.inf, f"{type(error).__name__}: " + str(error).partition("\n")[0]


@torch.enable_grad()
def run_checks(device: torch.device, widths: Sequence[int] = WIDTHS) -> list[Result]:
    """One result for each case, dtype and width. The inputs are the same on every device."""
    results = []
    with preserve_rng_state(device):
        for width in (*widths, None):
            torch.default_generator.manual_seed(0)
            cases = list(build_fixed_size_cases() if width is None else build_table_cases(width))
            results += [
                Result(case.name, dtype, width, *_run_case(case, device, dtype))
                for case in cases
                for dtype in case.dtypes
            ]
    return results
