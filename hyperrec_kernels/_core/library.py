"""Registers kernels under torch.ops.hyperrec, with shapes for tracing and with autograd."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.autograd import Backward, build_autograd_function
from hyperrec_kernels._core.direct_calls import wrap_direct_call
from hyperrec_kernels._core.fallbacks import (
    Op,
    require_same_device,
    wrap_cpu_fallback,
    wrap_reference,
)
from hyperrec_kernels._core.torch_internals import (
    any_requires_grad,
    dispatch_below_autograd,
    is_transformed,
)

OutputSpecs = list[tuple[Sequence[int], torch.dtype]]  # the shape and dtype of each output

_library = torch.library.Library("hyperrec", "DEF")


def define_op(
    schema: str,
    kernel: Op,
    fake: Op,
    *,
    backward: Backward | None = None,
    reference: Op | None = None,
    check: Op | None = None,
    saved_count: int = 0,
    autocast: bool = True,
    synchronizes: bool = False,
) -> Op:
    """Define an op that runs `kernel` on the CPU and on CUDA. Returns a function that calls it.

    `kernel` returns several outputs as a tuple, and `fake` returns empty ones, for tracing.
    `reference` is the same function in plain PyTorch, which other devices run; without one they
    copy their arguments to the CPU. A differentiable op also gives `backward`, built from other
    ops, and may return `saved_count` more outputs that only `backward` reads. Kernels give first
    derivatives only, so second derivatives, forward mode and torch.func differentiate the
    reference, after `check`. An op that `synchronizes` with the device cannot be part of a CUDA
    graph.
    """
    name = _library.define(schema, tags=(torch.Tag.cudagraph_unsafe,) * synchronizes)
    _library.impl(name, kernel, "CPU")
    _library.impl(name, kernel, "CUDA")
    op: Any = getattr(torch.ops.hyperrec, name).default
    torch.library.register_fake(op, require_same_device(op, fake), lib=_library)
    if autocast:
        _register_float32_autocast(name)

    redispatch, run_kernel = _wrap_below_autograd(op), _wrap_below_autograd(kernel)
    if reference is None:
        _library.impl(name, redispatch, "Autograd")
        _library.impl(
            name, require_same_device(op, wrap_cpu_fallback(op)), "CompositeExplicitAutograd"
        )
        return wrap_direct_call(op, run_kernel)
    fallback = require_same_device(op, wrap_reference(reference, check, fake, saved_count))

    def wrap_autograd(run: Op) -> Op:
        function = backward and build_autograd_function(name, run, backward, fallback, saved_count)

        def dispatch_autograd(*arguments: Any) -> Any:
            if not native.has_native_backend(arguments[0]) or (function and is_transformed()):
                return fallback(*arguments)
            if function and torch.is_grad_enabled() and any_requires_grad(*arguments):
                return function.apply(*arguments)
            return run(*arguments)

        return dispatch_autograd

    _library.impl(name, wrap_autograd(redispatch), "Autograd")
    _library.impl(name, fallback, "CompositeExplicitAutograd")
    _library.impl(name, fallback, "FuncTorchBatchedDecomposition")
    return wrap_direct_call(op, wrap_autograd(run_kernel))


def _wrap_below_autograd(function: Op) -> Op:
    def run_below_autograd(*arguments: Any) -> Any:
        with dispatch_below_autograd():
            return function(*arguments)

    return run_below_autograd


def define_fused_op(
    name: str,
    signature: str,
    *,
    check: Op,
    output_specs: Callable[..., OutputSpecs],
    forward: Op,
    gradients: Op,
    differentiable: Sequence[int],
    reference: Op,
    saved_count: int = 0,
    selects_gradients: bool = False,
) -> Callable[..., Tensor]:
    """Define an op, and its backward pass as a second op. Returns a function that calls the op.

    `check(*arguments)` validates the arguments, and returns the tuple that `forward` and
    `gradients` receive. `forward` returns the result or, with a `saved_count`, a tuple of it and
    that many saved tensors. `output_specs(*arguments)` lists their shapes and dtypes.
    `gradients(grad, *arguments, *saved)` returns a list with the gradient of each argument whose
    index is in `differentiable`, except those that are None. With `selects_gradients` it is
    `gradients(grad, needs, ...)`, and returns only those whose flag in `needs` is true.
    """
    argument_count = signature.count(",") + 1

    def run_backward(grad: Tensor, *inputs: Any) -> Any:
        needs, inputs = inputs[:selects_gradients], inputs[selects_gradients:]
        arguments, saved = check(*inputs[:argument_count]), inputs[argument_count:]
        for x, (shape, dtype) in zip((grad, *saved), output_specs(*arguments), strict=True):
            checks.check_tensor_spec("grad and the saved tensors", x, shape, dtype, arguments[0])
        return gradients(grad, *needs, *arguments, *[x.contiguous() for x in saved])

    def create_fake_gradients(grad: Tensor, *inputs: Any) -> list[Tensor]:
        tensors = [inputs[selects_gradients + i] for i in differentiable]
        if selects_gradients:
            tensors = list(itertools.compress(tensors, inputs[0]))
        return [x.new_empty(x.shape) for x in tensors if x is not None]

    def backward(
        grad: Tensor, needs_grad: Sequence[bool], *inputs: Any
    ) -> dict[int, Tensor | None]:
        if selects_gradients:
            indices = [i for i in differentiable if needs_grad[i]]
            inputs = [needs_grad[i] for i in differentiable], *inputs
        else:
            indices = [i for i in differentiable if inputs[i] is not None]
        return dict(zip(indices, backward_op(grad, *inputs), strict=True))

    def fake(*arguments: Any) -> Any:
        outputs = [
            arguments[0].new_empty(shape, dtype=dtype) for shape, dtype in output_specs(*arguments)
        ]
        return tuple(outputs) if saved_count else outputs[0]

    saved_schema = "".join(f", Tensor saved{i}" for i in range(saved_count))
    needs_schema = "bool[] needs, " * selects_gradients
    backward_op = define_op(
        f"{name}_backward(Tensor grad, {needs_schema}{signature}{saved_schema}) -> Tensor[]",
        run_backward,
        create_fake_gradients,
        autocast=False,
    )
    return_types = ", ".join(["Tensor"] * (1 + saved_count))
    op = define_op(
        f"{name}{'_forward' * bool(saved_count)}({signature}) -> ({return_types})",
        lambda *arguments: forward(*check(*arguments)),
        fake,
        backward=backward,
        reference=reference,
        check=check,
        saved_count=saved_count,
    )
    if not saved_count:
        return op

    def get_result(*arguments: Any) -> Tensor:
        return op(*arguments)[0]

    define_composite_op(f"{name}({signature}) -> Tensor", get_result)
    return get_result


def define_composite_op(schema: str, function: Op) -> Op:
    """Define an op that is made of other ops, and so needs no backward of its own."""
    name = _library.define(schema)
    _library.impl(name, function, "CompositeImplicitAutograd")
    _library.impl(name, function, "FuncTorchBatchedDecomposition")
    _register_float32_autocast(name)
    return wrap_direct_call(getattr(torch.ops.hyperrec, name).default, function)


def _register_float32_autocast(name: str) -> None:
    """Run the op in float32 under autocast, as torch does for distances, losses and sums."""
    for device in ("cpu", "cuda"):
        torch.library.register_autocast(f"hyperrec::{name}", device, torch.float32, lib=_library)
