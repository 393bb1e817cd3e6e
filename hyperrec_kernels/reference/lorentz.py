"""The Lorentz model in plain PyTorch, in the dtype of the input.

Distances go through s = sinh²(d/2), built from differences, because arcosh(-⟨x,y⟩) cancels. A
branch that is not taken is given harmless input, or its NaN would reach the gradient.
"""

import torch
from torch import Tensor

from hyperrec_kernels._core.dtypes import Curvature
from hyperrec_kernels.reference.sparse import spmm
from hyperrec_kernels.sparse import Sparse, is_edge_index


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _compute_time(x: Tensor, k: Curvature) -> Tensor:
    return (k + _dot(x, x)).sqrt()


def _lift_tangent(x: Tensor, v: Tensor, k: Curvature) -> Tensor:
    """The tangent vector at the point with space coordinates x that has space coordinates v."""
    return torch.cat([_dot(x, v) / _compute_time(x, k), v], -1)


def _sinhc(s: Tensor) -> Tensor:
    """sinh(√s) / √s"""
    is_small = s < 1e-3
    root, t = torch.where(is_small, 1, s).sqrt(), torch.where(is_small, s, 0)
    return torch.where(is_small, 1 + t / 6 * (1 + t / 20 * (1 + t / 42)), root.sinh() / root)


def _asinhc(s: Tensor) -> Tensor:
    """arsinh(√s) / √s"""
    is_small = s < 1e-3
    root, t = torch.where(is_small, 1, s).sqrt(), torch.where(is_small, s, 0)
    series = 1 + t * (-1 / 6 + t * (3 / 40 + t * (-15 / 336 + t * 105 / 3456)))
    return torch.where(is_small, series, root.asinh() / root)


def _cosh_minus_one(s: Tensor) -> Tensor:
    """cosh(√s) - 1"""
    return s / 2 * _sinhc(s / 4) ** 2


def _compute_distance(s: Tensor) -> Tensor:
    return torch.where(s <= 0, 0, 2 * torch.where(s <= 0, 1, s).sqrt().asinh())


def _compute_squared_wedge(x: Tensor, y: Tensor) -> Tensor:
    """‖x∧y‖² = ‖x‖²‖y‖² - (x·y)², from the component of y orthogonal to x."""
    xx = _dot(x, x)
    is_tiny = xx < torch.finfo(x.dtype).tiny ** 0.25
    orthogonal = y - _dot(x, y) / torch.where(is_tiny, 1, xx) * x
    expanded = xx * _dot(y, y) - torch.where(is_tiny, _dot(x, y), 0) ** 2
    return torch.where(is_tiny, expanded, xx * _dot(orthogonal, orthogonal))


def _compute_squared_area(x: Tensor, y: Tensor) -> Tensor:
    delta = x - y
    return _compute_squared_wedge(x, torch.where(_dot(delta, delta) < _dot(x, y), delta, y))


def _compute_point_haversine(x: Tensor, y: Tensor, k: Curvature) -> Tensor:
    """sinh²(d/2√k), the hyperbolic haversine, from points with a time coordinate."""
    x, y = x[..., 1:], y[..., 1:]
    xx, yy, xy = _dot(x, x) / k, _dot(y, y) / k, _dot(x, y) / k
    times = (1 + xx).sqrt() * (1 + yy).sqrt() + 1
    acute = (_dot(x - y, x - y) + _compute_squared_area(x, y) / k) / k / (times + xy.clamp(min=0))
    return torch.where(xy > 0, acute, (xx + yy + xx * yy) / times - xy) / 2


def _compute_tangent_haversine(u: Tensor, v: Tensor, k: Curvature) -> Tensor:
    uu, vv, uv = _dot(u, u) / k, _dot(v, v) / k, _dot(u, v) / k
    scale = _sinhc(uu) * _sinhc(vv)
    is_near_origin = 4 * torch.minimum(uu, vv) <= torch.maximum(uu, vv).clamp(max=1)
    coshm1_u, coshm1_v = _cosh_minus_one(uu), _cosh_minus_one(vv)
    cosines = coshm1_u + coshm1_v + coshm1_u * coshm1_v - scale * uv
    a, b = torch.where(is_near_origin, 1, uu).sqrt(), torch.where(is_near_origin, 1, vv).sqrt()
    gap = _dot(u - v, u + v) / k / (a + b)
    angular = torch.where(
        uv > 0, _compute_squared_area(u, v) / k**2 / (a * b + uv.clamp(min=0)), a * b - uv
    )
    return torch.where(is_near_origin, cosines, _cosh_minus_one(gap**2) + scale * angular) / 2


def _compute_squared_distance(s: Tensor, k: Curvature) -> Tensor:
    return 4 * k * s * _asinhc(s) ** 2


def _apply_keepdim(column: Tensor, keepdim: bool) -> Tensor:
    return column if keepdim else column[..., 0]


def arcosh(x: Tensor) -> Tensor:
    return _compute_distance((x - 1) / 2)


def inner(u: Tensor, v: Tensor, *, k: Curvature = 1.0, keepdim: bool = False) -> Tensor:
    return _apply_keepdim(_dot(u[..., 1:], v[..., 1:]) - u[..., :1] * v[..., :1], keepdim)


def projx(x: Tensor, *, k: Curvature = 1.0) -> Tensor:
    return torch.cat([_compute_time(x[..., 1:], k), x[..., 1:]], -1)


def proju(x: Tensor, v: Tensor, *, k: Curvature = 1.0) -> Tensor:
    x = projx(x, k=k)
    return v + inner(x, v, keepdim=True) / k * x


def egrad2rgrad(x: Tensor, g: Tensor, *, k: Curvature = 1.0) -> Tensor:
    return proju(x, torch.cat([-g[..., :1], g[..., 1:]], -1), k=k)


def expmap0(u: Tensor, *, k: Curvature = 1.0) -> Tensor:
    u = u[..., 1:]
    square = _dot(u, u) / k
    return torch.cat([k**0.5 * (1 + _cosh_minus_one(square)), _sinhc(square) * u], -1)


def logmap0(x: Tensor, *, k: Curvature = 1.0) -> Tensor:
    x = x[..., 1:]
    return torch.nn.functional.pad(_asinhc(_dot(x, x) / k) * x, (1, 0))


def expmap(x: Tensor, u: Tensor, *, k: Curvature = 1.0) -> Tensor:
    x, u = torch.broadcast_tensors(x, u)
    space, u = x[..., 1:], u[..., 1:]
    square = (_dot(u, u) + _compute_squared_wedge(space, u) / k) / (k + _dot(space, space))
    return (1 + _cosh_minus_one(square)) * projx(x, k=k) + _sinhc(square) * _lift_tangent(
        space, u, k
    )


def _subtract_points(x: Tensor, y: Tensor, k: Curvature) -> Tensor:
    """y - x, with a time coordinate that does not cancel."""
    x, y = x[..., 1:], y[..., 1:]
    return torch.cat([_dot(y - x, y + x) / (_compute_time(x, k) + _compute_time(y, k)), y - x], -1)


def logmap(x: Tensor, y: Tensor, *, k: Curvature = 1.0) -> Tensor:
    s = _compute_point_haversine(x, y, k)
    return _asinhc(s) / (1 + s).sqrt() * (_subtract_points(x, y, k) - 2 * s * projx(x, k=k))


def transp(x: Tensor, y: Tensor, v: Tensor, *, k: Curvature = 1.0) -> Tensor:
    x, y, v = torch.broadcast_tensors(x, y, v)
    v = _lift_tangent(x[..., 1:], v[..., 1:], k)
    coefficient = inner(_subtract_points(x, y, k), v, keepdim=True) / (
        2 * k * (1 + _compute_point_haversine(x, y, k))
    )
    return v + coefficient * (projx(x, k=k) + projx(y, k=k))


def transp0(y: Tensor, u: Tensor, *, k: Curvature = 1.0) -> Tensor:
    y, u = y[..., 1:], u[..., 1:]
    time = _dot(y, u) / k**0.5
    return torch.cat([time, u + time / (k**0.5 + _compute_time(y, k)) * y], -1)


def to_poincare(x: Tensor, *, k: Curvature = 1.0) -> Tensor:
    return x[..., 1:] / (_compute_time(x[..., 1:], k) + k**0.5)


def from_poincare(p: Tensor, *, k: Curvature = 1.0) -> Tensor:
    square = _dot(p, p)
    return (
        k**0.5 / torch.where(square < 1, 1 - square, torch.nan) * torch.cat([1 + square, 2 * p], -1)
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, k: Curvature = 1.0) -> Tensor:
    pad = torch.nn.functional.pad
    y = expmap0(pad(logmap0(x, k=k)[..., 1:] @ weight.T, (1, 0)), k=k)
    if bias is None:
        return y
    # expmap(y, transp0(y, bias)) is linear in the point that the bias reaches from the origin.
    point = expmap0(pad(bias, (1, 0)), k=k)
    return point[:1] / k**0.5 * y + transp0(y, point, k=k)


def normalize_timelike(s: Tensor, k: Curvature) -> Tensor:
    """The multiple of s that is a point, or the origin if s is zero."""
    is_zero = (s == 0).all(-1, keepdim=True)
    velocity = torch.where(is_zero, 0, s[..., 1:]) / torch.where(is_zero, 1, s[..., :1])
    time = (k / (1 - _dot(velocity, velocity))).sqrt()
    return torch.cat([time, time * velocity], -1)


def is_dense_matrix(weights: Tensor | Sparse) -> bool:
    """Whether `weights` is dense. A 2 × E tensor of integers is an edge index."""
    is_strided = isinstance(weights, Tensor) and weights.layout == torch.strided
    return is_strided and not is_edge_index(weights)


def convert_integer_weights(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Integer and bool weights in `dtype`. Others keep their own."""
    return weights if weights.is_floating_point() or weights.is_complex() else weights.to(dtype)


def centroid(x: Tensor, weights: Tensor | Sparse, *, k: Curvature = 1.0) -> Tensor:
    x = projx(x, k=k)
    if is_dense_matrix(weights):
        return normalize_timelike(convert_integer_weights(weights, x.dtype) @ x, k)
    return normalize_timelike(spmm(weights, x), k)


def dist0(x: Tensor, *, k: Curvature = 1.0, keepdim: bool = False) -> Tensor:
    return _apply_keepdim(k**0.5 * _compute_distance(_dot(x[..., 1:], x[..., 1:]) / k) / 2, keepdim)


def dist(x: Tensor, y: Tensor, *, k: Curvature = 1.0, keepdim: bool = False) -> Tensor:
    return _apply_keepdim(k**0.5 * _compute_distance(_compute_point_haversine(x, y, k)), keepdim)


def sqdist(x: Tensor, y: Tensor, *, k: Curvature = 1.0, keepdim: bool = False) -> Tensor:
    return _apply_keepdim(_compute_squared_distance(_compute_point_haversine(x, y, k), k), keepdim)


def cdist(x: Tensor, y: Tensor, *, k: Curvature = 1.0) -> Tensor:
    return dist(x.unsqueeze(-2), y.unsqueeze(-3), k=k)


def tangent_dist(u: Tensor, v: Tensor, *, k: Curvature = 1.0, keepdim: bool = False) -> Tensor:
    return _apply_keepdim(k**0.5 * _compute_distance(_compute_tangent_haversine(u, v, k)), keepdim)


def tangent_sqdist(u: Tensor, v: Tensor, *, k: Curvature = 1.0) -> Tensor:
    """The square of `tangent_dist`, which unlike it is smooth where u = v."""
    return _compute_squared_distance(_compute_tangent_haversine(u, v, k), k)[..., 0]
