"""Builds an op's autograd function, which uses the reference for higher-order derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperrec_kernels._core.fallbacks import Op
from hyperrec_kernels._core.torch_internals import is_legacy_batchedtensor, is_transformed

# (gradient of the result, which arguments need one, *arguments, *saved) → gradients by index
Backward = Callable[..., dict[int, Tensor | None]]


def build_autograd_function(
    name: str, run: Op, backward: Backward, reference: Op, saved_count: int
) -> Any:
    """A `torch.autograd.Function` that calls `run`, and saves its last `saved_count` outputs."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        out = run(*arguments)
        if saved_count:
            ctx.mark_non_differentiable(*out[1:])
            ctx.set_materialize_grads(False)
            arguments += out[1:]
        ctx.save_for_backward(*[a if isinstance(a, Tensor) else None for a in arguments])
        ctx.non_tensors = [None if isinstance(a, Tensor) else a for a in arguments]
        return out

    def compute_gradients(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        saved = zip(ctx.saved_tensors, ctx.non_tensors, strict=True)
        arguments = [non_tensor if tensor is None else tensor for tensor, non_tensor in saved]
        needs_grad = ctx.needs_input_grad
        if grad is None:
            gradients = {}
        elif torch.is_grad_enabled() or is_transformed() or is_legacy_batchedtensor(grad):
            function = (lambda *a: reference(*a)[0]) if saved_count else reference
            gradients = _differentiate_reference(
                function, grad, needs_grad, arguments[: len(needs_grad)]
            )
        else:
            gradients = backward(grad, needs_grad, *arguments)
        return tuple([gradients.get(i) if needed else None for i, needed in enumerate(needs_grad)])

    methods = {"forward": staticmethod(forward), "backward": staticmethod(compute_gradients)}
    return type(name, (torch.autograd.Function,), methods)


def _differentiate_reference(
    reference: Op, grad: Tensor, needs_grad: Sequence[bool], arguments: Sequence[Any]
) -> dict[int, Tensor | None]:
    input_indices = [i for i, needed in enumerate(needs_grad) if needed]

    def call_reference(*tensors: Tensor) -> Any:
        replaced = dict(zip(input_indices, tensors, strict=True))
        return reference(*(replaced.get(i, a) for i, a in enumerate(arguments)))

    if is_transformed():
        gradients = torch.func.vjp(call_reference, *(arguments[i] for i in input_indices))[1](grad)
    else:  # torch.func raises under activation checkpointing
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            inputs = [arguments[i].view_as(arguments[i]) for i in input_indices]
            out = call_reference(*inputs)
        gradients = torch.autograd.grad(
            out, inputs, grad, create_graph=create_graph, allow_unused=True
        )
    return dict(zip(input_indices, gradients, strict=True))
