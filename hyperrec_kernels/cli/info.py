"""`hyperrec info`."""

__lazy_modules__ = ["hyperrec_kernels.selfcheck", "hyperrec_kernels.runs.devices"]

import json
import math
import platform
from dataclasses import dataclass
from importlib.metadata import version

import torch

from hyperrec_kernels._core import native
from hyperrec_kernels.cli.options import JsonOptions
from hyperrec_kernels.cli.parser import Switch
from hyperrec_kernels.runs.devices import resolve_device
from hyperrec_kernels.selfcheck import TOLERANCES, Result, run_checks


@dataclass(kw_only=True)
class Options(JsonOptions):
    """Show versions, the instruction set, CUDA architectures and devices, and check the ops."""

    check: Switch = False
    """compare every op with its reference"""
    device: str | None = None
    """the device to check: cpu, cuda or cuda:N; by default a GPU if torch sees one"""


def collect_build_info() -> dict[str, object]:
    binary, gpus = native.binary, range(torch.cuda.device_count())
    cuda = "not built; run `HYPERREC_CUDA=ON pip install .`"
    if "cuda" in native.backends:
        cuda = f"nvcc {binary.cuda_version}, for {binary.cuda_architectures}"
    return {
        "hyperrec_kernels": binary.version,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": version("numpy"),
        "compiler": binary.compiler,
        "instruction set": native.backends["cpu"].name,
        "available sets": ", ".join(native.get_instruction_sets()),
        "threads": torch.get_num_threads(),
        "cuda kernels": cuda,
        "devices": ", ".join(
            ["cpu", *(f"cuda:{i} ({torch.cuda.get_device_name(i)})" for i in gpus)]
        ),
    }


def _get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _print_results(results: list[Result]) -> None:
    """A table of each op's largest error for each dtype, and a line for each failure."""
    largest_errors: dict[str, dict[torch.dtype, float]] = {}
    for result in results:
        row = largest_errors.setdefault(result.name, {})
        row[result.dtype] = max(row.get(result.dtype, 0), result.error)
    print(f"\n{'largest relative error':32}", *(f"{_get_dtype_name(d):>9}" for d in TOLERANCES))
    for name, row in (largest_errors | {"tolerance": TOLERANCES}).items():
        print(f"{name:32}", *(f"{row[d]:9.1e}" if d in row else f"{'-':>9}" for d in TOLERANCES))
    print()
    for name, dtype, width, error, detail in (result for result in results if not result.passed):
        size = "" if width is None else f", width {width}"
        print(f"FAILED {name} ({_get_dtype_name(dtype)}{size}): error {error:.1e}, {detail}")
    print(f"{sum(result.passed for result in results)} of {len(results)} checks passed")


def _to_json(result: Result) -> dict[str, object]:
    error = result.error if math.isfinite(result.error) else None
    changes = {"dtype": _get_dtype_name(result.dtype), "error": error, "passed": result.passed}
    return result._asdict() | changes


def run_command(options: Options) -> None:
    if options.device and not options.check:
        raise ValueError("--device needs --check")
    report = collect_build_info()
    if options.check:
        # Unlike "auto", this does not pass over a GPU on which the kernels fail.
        device = resolve_device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        report["checked device"] = str(device)
    if not options.json:
        print(*(f"{name:18}{value}" for name, value in report.items()), sep="\n", flush=True)
    results = run_checks(device) if options.check else []
    if options.json:
        checks = {"checks": [_to_json(result) for result in results]} if results else {}
        print(json.dumps(report | checks, indent=1))
    elif results:
        _print_results(results)
    if failure_count := sum(not result.passed for result in results):
        raise RuntimeError(f"{failure_count} of {len(results)} checks failed on {device}")
