"""The Lorentz (hyperboloid) model, with geoopt's conventions.

Points and tangent vectors have d + 1 coordinates, time first, and points satisfy ⟨x,x⟩ = -k.
Leading dimensions broadcast. `k` is a number or a one-element tensor, which may be learned.
Points and tangents are read by their space coordinates alone, since their time follows from those.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperrec_kernels._core import checks
from hyperrec_kernels._core.dtypes import Curvature
from hyperrec_kernels._core.library import define_fused_op
from hyperrec_kernels._core.scalars import check_positive_scalar, split_scalar
from hyperrec_kernels.ops.lorentz.programs import (
    differentiate_program,
    get_result_shape,
    run_program,
    wrap_float64_reference,
)
from hyperrec_kernels.reference import lorentz as reference


def _define_row_op(
    name: str, *inputs: str, custom_reference: Callable[..., Tensor] | None = None
) -> Callable[..., Tensor]:
    """Define the op `lorentz_<name>` and its backward op, and return a call that broadcasts."""
    count = len(inputs)

    def check(*arguments: Any) -> tuple[Any, ...]:
        x, named = arguments[0], dict(zip(inputs, arguments, strict=False))
        checks.check_floating_dtype(**named)
        shape = x.shape
        if not shape or shape[-1] == 0:
            raise ValueError(f"{inputs[0]} must have shape (..., d + 1), got {tuple(shape)}")
        for input_name in inputs[1:]:
            if named[input_name].shape != shape:
                checks.check_shape(input_name, named[input_name], *shape)
        k = check_positive_scalar("k", arguments[count], arguments[count + 1], x)
        return *arguments[:count], k

    signature = ", ".join(f"Tensor {input_name}" for input_name in inputs)
    op = define_fused_op(
        f"lorentz_{name}",
        f"{signature}, float k, Tensor? k_tensor",
        check=check,
        output_specs=lambda x, *_: [(get_result_shape(name, x), x.dtype)],
        forward=lambda *arguments: run_program(name, arguments[:count], arguments[count]),
        gradients=lambda grad, needs, *arguments: differentiate_program(
            name, grad, arguments[:count], arguments[count], needs
        ),
        differentiable=[*range(count), count + 1],
        reference=wrap_float64_reference(custom_reference or getattr(reference, name)),
        selects_gradients=True,
    )

    def call(*tensors: Tensor, k: Curvature, keepdim: bool = False) -> Tensor:
        out = op(*_broadcast_inputs(inputs, tensors), *split_scalar("k", k, tensors[0]))
        return out.unsqueeze(-1) if keepdim else out

    return call


def _broadcast_inputs(names: Sequence[str], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    first, has_same_shape = tensors[0], True
    for name, x in zip(names, tensors, strict=True):
        if not isinstance(x, Tensor) or x.layout != torch.strided:
            checks.check_dense_tensors(**{name: x})
        has_same_shape = has_same_shape and x.shape == first.shape
    if has_same_shape:
        return tensors
    if all(x.shape[-1:] == first.shape[-1:] for x in tensors):
        try:
            return torch.broadcast_tensors(*tensors)
        except RuntimeError:
            pass
    actual = " and ".join(str(tuple(x.shape)) for x in tensors)
    raise ValueError(
        f"{' and '.join(names)} must broadcast and have the same last dimension, got {actual}"
    )


_expmap0 = _define_row_op("expmap0", "u")
_logmap0 = _define_row_op("logmap0", "x")
_projx = _define_row_op("projx", "x")
_expmap = _define_row_op("expmap", "x", "u")
_logmap = _define_row_op("logmap", "x", "y")
_transp = _define_row_op("transp", "x", "y", "v")
_transp0 = _define_row_op("transp0", "y", "u")
_proju = _define_row_op("proju", "x", "v")
_egrad2rgrad = _define_row_op("egrad2rgrad", "x", "g")
_dist0 = _define_row_op("dist0", "x")
_dist = _define_row_op("dist", "x", "y")
_sqdist = _define_row_op("sqdist", "x", "y")
_tangent_dist = _define_row_op("tangent_dist", "u", "v")
_inner = _define_row_op("inner", "u", "v")
_arcosh = _define_row_op("arcosh", "x", custom_reference=lambda x, k: reference.arcosh(x[..., 0]))
# The kernel keeps the width, so its rows in the ball have an unused first column.
_to_poincare = _define_row_op(
    "to_poincare", "x", custom_reference=lambda x, k: F.pad(reference.to_poincare(x, k=k), (1, 0))
)
_from_poincare = _define_row_op(
    "from_poincare", "p", custom_reference=lambda p, k: reference.from_poincare(p[..., 1:], k=k)
)
_normalize = _define_row_op("normalize", "x", custom_reference=lambda x, k: F.normalize(x, dim=-1))


def expmap0(u: Tensor, *, k: Curvature = 1.0) -> Tensor:
    """The point (√k cosh n, sinh(n)/n · u) reached from the origin along u; n = ‖u‖/√k."""
    return _expmap0(u, k=k)


def logmap0(x: Tensor, *, k: Curvature = 1.0) -> Tensor:
    """The tangent at the origin that leads to x: the inverse of `expmap0`."""
    return _logmap0(x, k=k)


def expmap(x: Tensor, u: Tensor, *, k: Curvature = 1.0) -> Tensor:
    """cosh(n) x + sinh(n)/n · u for u tangent at x, with n = √(⟨u,u⟩/k)."""
    return _expmap(x, u, k=k)


def logmap(x: Tensor, y: Tensor, *, k: Curvature = 1.0) -> Tensor:
    """The tangent at x that leads to y: the inverse of `expmap`."""
    return _logmap(x, y, k=k)


def transp(x: Tensor, y: Tensor, v: Tensor, *, k: Curvature = 1.0) -> Tensor:
    """The parallel transport of v from x to y: v + ⟨y,v⟩/(k - ⟨x,y⟩) · (x + y)."""
    return _transp(x, y, v, k=k)


def transp0(y: Tensor, u: Tensor, *, k: Curvature = 1.0) -> Tensor:
    """The parallel transport to y of u, a tangent at the origin."""
    return _transp0(y, u, k=k)


def to_poincare(x: Tensor, *, k: Curvature = 1.0) -> Tensor:
    """The point's d coordinates in the unit Poincaré ball: its space over x₀ + √k."""
    return _to_poincare(x, k=k)[..., 1:].contiguous()


def from_poincare(p: Tensor, *, k: Curvature = 1.0) -> Tensor:
    """The inverse of `to_poincare`: √k (1 + ‖p‖², 2p) / (1 - ‖p‖²), and NaN outside the ball."""
    checks.check_dense_tensors(p=p)
    if p.dim() == 0:
        raise ValueError("p must have shape (..., d), got ()")
    return _from_poincare(F.pad(p, (1, 0)), k=k)


def projx(x: Tensor, *, k: Curvature = 1.0) -> Tensor:
    """The point with the space coordinates of x."""
    return _projx(x, k=k)


def proju(x: Tensor, v: Tensor, *, k: Curvature = 1.0) -> Tensor:
    """The part of any vector v that is tangent at x: v + ⟨x,v⟩/k · x."""
    return _proju(x, v, k=k)


def egrad2rgrad(x: Tensor, g: Tensor, *, k: Curvature = 1.0) -> Tensor:
    """The Riemannian gradient at x from the Euclidean one: `proju` of g with its time negated."""
    return _egrad2rgrad(x, g, k=k)


def dist0(x: Tensor, *, k: Curvature = 1.0, keepdim: bool = False) -> Tensor:
    """The distance from the origin."""
    return _dist0(x, k=k, keepdim=keepdim)


def dist(x: Tensor, y: Tensor, *, k: Curvature = 1.0, keepdim: bool = False) -> Tensor:
    """√k arcosh(-⟨x,y⟩/k). Where x = y it is exactly 0, and so is its gradient."""
    return _dist(x, y, k=k, keepdim=keepdim)


def sqdist(x: Tensor, y: Tensor, *, k: Curvature = 1.0, keepdim: bool = False) -> Tensor:
    """The square of `dist`."""
    return _sqdist(x, y, k=k, keepdim=keepdim)


def tangent_dist(u: Tensor, v: Tensor, *, k: Curvature = 1.0, keepdim: bool = False) -> Tensor:
    """The distance between exp₀(0, u) and exp₀(0, v), from d coordinates each and no time."""
    return _tangent_dist(u, v, k=k, keepdim=keepdim)


def inner(u: Tensor, v: Tensor, *, k: Curvature = 1.0, keepdim: bool = False) -> Tensor:
    """⟨u,v⟩ = -u₀v₀ + Σ uᵢvᵢ, for any vectors. It does not depend on k."""
    return _inner(u, v, k=1.0, keepdim=keepdim)


def arcosh(x: Tensor) -> Tensor:
    """Elementwise. At and below 1, where rounding leaves -⟨x,x⟩, value and gradient are 0."""
    checks.check_dense_tensors(x=x)
    return _arcosh(x.unsqueeze(-1), k=1.0)


def normalize(x: Tensor) -> Tensor:
    """`F.normalize` of each row. It is Euclidean, but fits this kernel's row-wise form."""
    return _normalize(x, k=1.0)


def compute_normalize_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """The gradient of `normalize`, for use inside an op."""
    return differentiate_program("normalize", grad, [x], 1.0, [True, False])[0]
