"""Fallbacks for devices without kernels, and for higher-order derivatives."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from hyperrec_kernels._core import checks
from hyperrec_kernels._core.dtypes import HALF_DTYPES, is_autocast_enabled, upcast_half
from hyperrec_kernels._core.torch_internals import get_schema_arguments, tree_map_only

Op = Callable[..., Any]


def require_same_device(op: Any, function: Op) -> Op:
    """Wrap `function` to require dense tensors on one device.

    One argument on another device or with another layout makes torch dispatch to `function`
    instead of the kernel, which skips the kernel's checks.
    """

    def check_and_call(*arguments: Any) -> Any:
        for parameter, argument in zip(get_schema_arguments(op), arguments, strict=True):
            for x in argument if isinstance(argument, list) else [argument]:
                if isinstance(x, Tensor):
                    checks.check_dense_tensors(**{parameter.name: x})
                    checks.check_same_device(arguments[0], parameter.name, x)
        return function(*arguments)

    return check_and_call


def wrap_cpu_fallback(op: Any) -> Op:
    """Run `op` on CPU copies, and copy its outputs and mutated arguments back."""

    def run_on_cpu(*arguments: Any) -> Any:
        copies = tree_map_only(Tensor, Tensor.cpu, arguments)
        out = op(*copies)
        for parameter, x, copy in zip(get_schema_arguments(op), arguments, copies, strict=True):
            if parameter.is_write and x is not None:
                x.copy_(copy)
        return tree_map_only(Tensor, lambda x: x.to(arguments[0].device), out)

    return run_on_cpu


def wrap_reference(reference: Op, check: Op | None, fake: Op, saved_count: int) -> Op:
    """`reference`, with the kernel's checks and outputs, and never in 16-bit arithmetic."""

    def run_reference(*arguments: Any) -> Any:
        if check is not None:
            token = checks.can_read_values.set(False)
            try:
                check(*arguments)
            finally:
                checks.can_read_values.reset(token)
        device = arguments[0].device.type
        is_autocast = is_autocast_enabled(arguments[0])
        with torch.autocast(device, enabled=False) if is_autocast else nullcontext():
            out = reference(*(upcast_half(a) if isinstance(a, Tensor) else a for a in arguments))
        if any(isinstance(a, Tensor) and a.dtype in HALF_DTYPES for a in arguments):
            expected = fake(*arguments)
            if isinstance(out, Tensor):
                out = out.to((expected[0] if saved_count else expected).dtype)
            else:
                out = tuple(x.to(y.dtype) for x, y in zip(out, expected, strict=True))
        return (out, *(out.new_empty(0) for _ in range(saved_count))) if saved_count else out

    return run_reference
