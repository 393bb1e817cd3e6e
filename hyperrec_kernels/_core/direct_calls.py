"""Calls an op's Python implementation without torch's dispatcher, where the result is the same.

The dispatcher converts every argument to C++ and back, once for autograd and once for the device.
On small inputs that costs more than the kernel.
"""

from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from hyperrec_kernels._core.fallbacks import Op
from hyperrec_kernels._core.torch_internals import get_schema_arguments, has_default_dispatch

_TENSOR_TYPES = frozenset({Tensor, torch.nn.Parameter})
# The Python types that the dispatcher passes on unchanged, by schema type.
_EXACT_TYPES: dict[str, frozenset[type]] = {
    "Tensor": _TENSOR_TYPES,
    **{cls.__name__: frozenset({cls}) for cls in (bool, int, float, str)},
}


def _get_exact_types(schema_type: Any) -> tuple[frozenset[type], frozenset[type]]:
    """The exact types of an argument, and those of its elements if it is a list."""
    if isinstance(schema_type, torch.OptionalType):
        types, element_types = _get_exact_types(schema_type.getElementType())
        return types | {NoneType}, element_types
    if isinstance(schema_type, torch.ListType):
        return frozenset({list}), _get_exact_types(schema_type.getElementType())[0]
    return _EXACT_TYPES.get(str(schema_type), frozenset()), frozenset()


def wrap_direct_call(op: Any, implementation: Op) -> Op:
    """A function that calls `implementation` on plain CPU or CUDA tensors, and otherwise `op`.

    Tracing, modes, transforms, autocast, the profiler, tensor subclasses and arguments that need
    a conversion all take `op`.
    """
    parameters = [_get_exact_types(parameter.real_type) for parameter in get_schema_arguments(op)]

    def can_call_directly(arguments: tuple[Any, ...]) -> bool:
        if len(arguments) != len(parameters) or has_torch_function(arguments):
            return False
        tensors = []
        for argument, (types, element_types) in zip(arguments, parameters):  # noqa: B905
            if (argument_type := type(argument)) not in types:
                return False
            if argument_type in _TENSOR_TYPES:
                tensors.append(argument)
            elif argument_type is list:
                if not element_types.issuperset(map(type, argument)):
                    return False
                tensors += [x for x in argument if type(x) in _TENSOR_TYPES]
        return has_default_dispatch(tensors)

    def call_op(*arguments: Any) -> Any:
        if is_dynamo_compiling() or not can_call_directly(arguments):
            return op(*arguments)
        return implementation(*arguments)

    return call_op
