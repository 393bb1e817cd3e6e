"""Launches the row-wise Lorentz kernel on checked tensors; see csrc/lorentz/kernel.h."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hyperrec_kernels._core import native
from hyperrec_kernels._core.dtypes import Curvature, get_widest_dtype, upcast_half
from hyperrec_kernels._core.fallbacks import Op
from hyperrec_kernels._core.reductions import sum_reproducibly

_CODES = native.ENUMS["LorentzOp"]
_SCALAR_OPS = frozenset({"dist0", "dist", "sqdist", "tangent_dist", "inner", "arcosh"})
_INPUTS, _OUTPUTS = ("in0", "in1", "in2"), ("out0", "out1", "out2")


def get_result_shape(name: str, x: Tensor) -> Sequence[int]:
    return x.shape[:-1] if name in _SCALAR_OPS else x.shape


def _needs_upcast(name: str, x: Tensor) -> bool:
    return x.itemsize == 2 and _CODES[name] >= _CODES["normalize"]


def _launch(name: str, inputs: Sequence[Tensor], k: Curvature, fields: dict[str, Any]) -> None:
    x = inputs[0]
    for field, table in zip(_INPUTS, inputs, strict=False):
        fields[field] = native.as_matrix(table)
    width = x.shape[-1]
    native.launch_kernel(
        "lorentz", x, op=_CODES[name], rows=x.numel() // width, width=width, k=k, **fields
    )


def run_program(
    name: str, inputs: Sequence[Tensor], k: Curvature, out: Tensor | None = None
) -> Tensor:
    """The op `name` on tables of one shape. `out`, a contiguous table, may be one of them."""
    x = inputs[0]
    if _needs_upcast(name, x):
        return run_program(name, [table.float() for table in inputs], k).to(x.dtype)
    out = native.new_empty(x, get_result_shape(name, x)) if out is None else out
    is_scalar = name in _SCALAR_OPS
    fields = {"scalar_out": out.view(-1)} if is_scalar else {"out0": native.as_matrix(out)}
    _launch(name, inputs, k, fields)
    return out


def differentiate_program(
    name: str,
    grad: Tensor,
    inputs: Sequence[Tensor],
    k: Curvature,
    needs: Sequence[bool],
    *,
    overwrite_grad: bool = False,
) -> list[Tensor]:
    """The gradients that `needs` selects: those of `inputs`, and then that of k.

    With `overwrite_grad`, the gradient of the first input is stored in the contiguous `grad`.
    """
    x, (*needs_tables, needs_k) = inputs[0], needs
    if _needs_upcast(name, x):
        wide = differentiate_program(name, grad.float(), [t.float() for t in inputs], k, needs)
        return [gradient.to(x.dtype) if gradient.dim() else gradient for gradient in wide]
    fields: dict[str, Any] = {"backward": True}
    if name in _SCALAR_OPS:
        fields["scalar_in"] = grad if grad.dim() == 1 else grad.reshape(-1)
    else:
        fields["in3"] = native.as_matrix(grad)
    gradients = []
    for field, is_needed in zip(_OUTPUTS[: len(inputs)], needs_tables, strict=True):
        if is_needed:
            is_in_place = overwrite_grad and field == "out0"
            gradients.append(grad if is_in_place else native.new_empty(x, x.shape))
            fields[field] = native.as_matrix(gradients[-1])
    if needs_k:
        fields["scalar_out"] = native.new_empty(x, (x.shape[:-1].numel(),))
    _launch(name, inputs, k, fields)
    if needs_k:
        gradients.append(sum_reproducibly(upcast_half(fields["scalar_out"])))
    return gradients


def wrap_float64_reference(reference: Op) -> Op:
    """`reference` as a function of an op's arguments, which end with `k` and `k_tensor`.

    It runs in float64, as the kernel does.
    """

    def run_reference(*arguments: Any) -> Tensor:
        *tensors, k, k_tensor = (
            a.to(get_widest_dtype(a)) if isinstance(a, Tensor) and a.is_floating_point() else a
            for a in arguments
        )
        return reference(*tensors, k=k if k_tensor is None else k_tensor).to(arguments[0].dtype)

    return run_reference
