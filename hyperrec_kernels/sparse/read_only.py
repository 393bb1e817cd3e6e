"""Read-only aliases of the arrays of a `SparseMatrix`.

A write raises where it is made. A version check in each op would miss writes through `.data` or
NumPy, and would not run in a replayed CUDA graph.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperrec_kernels._core.torch_internals import may_alias

WRITE_ERROR = (
    "the arrays of a SparseMatrix are read-only, because its stored transpose is derived from "
    "them: clone the array, and pass it as spmm(a, x, values=...) or build a new SparseMatrix"
)
# The other augmented assignments arrive under the names of their methods, such as `add_`.
_WRITING_OPERATORS = frozenset(
    f"__{name}__"
    for name in ("setitem", "iand", "ior", "ixor", "ilshift", "irshift", "ipow", "ifloordiv")
)
_METADATA_METHODS = frozenset({"requires_grad_", "share_memory_"})


class ReadOnlyTensor(Tensor):
    """Forwards each operation to `source`, unless it would write. Its views are read-only too."""

    source: Tensor

    def __copy__(self) -> Tensor:
        """A shallow copy of a tensor shares its storage, so it must also be read-only."""
        return make_read_only(self.source)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "").partition(".")[0]
        sources: list[Tensor] = []
        _unwrap_aliases(_get_destinations(function, name, args, kwargs), sources)
        if sources:
            raise RuntimeError(WRITE_ERROR)
        kwargs = {key: _unwrap_aliases(x, sources) for key, x in kwargs.items()}
        return _protect_result(function(*_unwrap_aliases(args, sources), **kwargs), sources, name)


def make_read_only(x: Tensor) -> Tensor:
    if type(x) is not Tensor:  # such as the fake tensors of torch.export
        return x
    alias = x.view_as(x).as_subclass(ReadOnlyTensor)  # Dynamo needs the view if `x` is an input
    alias.source = x
    return alias


def _get_destinations(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The arguments to which `function` writes."""
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _METADATA_METHODS
    sets_data = name == "__set__" and function.__self__.__name__ == "data"
    if is_in_place or sets_data or name in _WRITING_OPERATORS or kwargs.get("inplace"):
        return args[0] if args else next(iter(kwargs.values()))
    return kwargs.get("out")


def _unwrap_aliases(argument: Any, sources: list[Tensor]) -> Any:
    """`argument` with each `ReadOnlyTensor` replaced by its source, which `sources` receives."""
    if isinstance(argument, ReadOnlyTensor):
        sources.append(argument.source)
        return argument.source
    if isinstance(argument, tuple | list) and any(
        isinstance(x, ReadOnlyTensor | tuple | list) for x in argument
    ):
        elements = [_unwrap_aliases(x, sources) for x in argument]
        return elements if isinstance(argument, list) else tuple(elements)
    if isinstance(argument, slice):
        return slice(*_unwrap_aliases((argument.start, argument.stop, argument.step), sources))
    return argument


def _protect_result(result: Any, sources: Sequence[Tensor], function_name: str) -> Any:
    if isinstance(result, Tensor) and result.layout == torch.strided:
        is_alias = any(may_alias(result, source, function_name) for source in sources)
        return make_read_only(result) if is_alias else result
    if type(result) is tuple:
        return tuple(_protect_result(x, sources, function_name) for x in result)
    if isinstance(result, np.ndarray) and not result.flags.owndata:
        result.flags.writeable = False
    return result
