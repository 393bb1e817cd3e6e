"""Every private torch API that the package uses. Check this file when torch is upgraded."""

import copy
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

__all__ = ["is_legacy_batchedtensor", "tree_map_only"]

any_requires_grad = torch._C._any_requires_grad
dispatch_below_autograd = torch._C._AutoDispatchBelowAutograd
disable_transforms = torch._C._DisableFuncTorch
foreach_lerp_ = torch._foreach_lerp_


def _get_key_mask(*names: str) -> int:
    keys: Any = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names)
    return functools.reduce(operator.or_, keys).raw_repr()


_CPU_KEYS, _CUDA_KEYS = (
    _get_key_mask(name, f"Autograd{name}", f"Autocast{name}", "ADInplaceOrView", "BackendSelect")
    for name in ("CPU", "CUDA")
)
_AUTOGRAD_KEY = torch._C.DispatchKey.AutogradFunctionality


def has_default_dispatch(tensors: Sequence[Tensor]) -> bool:
    """Whether an op on `tensors` would run only its autograd kernel and its CPU or CUDA kernel."""
    state: Any = torch._C
    keys = state._dispatch_tls_local_include_set().raw_repr()
    for x in tensors:
        keys |= state._dispatch_keys(x).raw_repr()
    return not (
        (keys & ~_CPU_KEYS and keys & ~_CUDA_KEYS)
        or (torch.is_grad_enabled() and state._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD_KEY))
        or state._is_any_autocast_enabled()
        or state._autograd._profiler_enabled()
    )


def is_transformed() -> bool:
    """Whether forward-mode AD or a torch.func transform is active."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def avoid_dynamo_import[F: Callable[..., Any]](method: F) -> F:
    """`method` of torch's `Optimizer`, without the wrapper that disables Dynamo if none is loaded.

    That wrapper imports Dynamo, which takes as long as importing torch.
    """
    return method if "torch._dynamo" in sys.modules else getattr(method, "__wrapped__", method)


def get_cuda_state(device_index: int) -> tuple[int, int]:
    """The current stream handle of `device_index`, and the index of the current device.

    `torch.cuda.current_stream` constructs a Python object, which costs more than a launch.
    """
    return torch._C._cuda_getCurrentRawStream(device_index), torch._C._cuda_getDevice()


def get_schema_arguments(op: Any) -> list[Any]:
    return op._schema.arguments


def get_coo_arrays(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the detached values of a COO tensor, which need not be coalesced."""
    return matrix._indices(), matrix._values()


def get_compressed_values(matrix: Tensor) -> Tensor:
    """The differentiable values of a CSR or CSC tensor.

    The backward pass of torch's constructor makes the gradient dense. So this returns the tensor
    that the constructor was given, unless a saved-tensor hook holds that or it has been released.
    """
    node: Any = matrix.grad_fn
    if (
        node is not None
        and node.name() == "SparseCompressedTensorBackward0"
        and node._raw_saved_values.unpack_hook is None
    ):
        with suppress(RuntimeError):
            return node._saved_values
    return matrix.values()


def get_version(x: Tensor) -> int | None:
    """The count of in-place writes, except through `.data` or NumPy, if `x` has one."""
    return None if x.is_inference() else x._version


def may_alias(result: Tensor, source: Tensor, function_name: str) -> bool:
    """Whether `result`, which `function_name` computed from `source`, can share its memory."""
    if torch.compiler.is_dynamo_compiling():  # which cannot compare storages
        is_view = result._base is not None or function_name in ("detach", "__get__")
        return is_view or result is source
    return torch._C._is_alias_of(result, source)  # type: ignore[attr-defined]


def get_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def copy_module[M: torch.nn.Module](module: M) -> M:
    """A shallow copy whose buffers can be replaced without affecting `module`."""
    duplicate = copy.copy(module)
    duplicate._buffers = dict(module._buffers)
    return duplicate
