"""All Lorentz distances between two sets of points, from one matrix product."""

import torch
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.dtypes import Curvature, get_widest_dtype
from hyperrec_kernels._core.library import define_composite_op, define_fused_op
from hyperrec_kernels._core.scalars import split_scalar
from hyperrec_kernels.ops.lorentz.geometry import dist
from hyperrec_kernels.ops.lorentz.rescaling import compute_curvature_root
from hyperrec_kernels.ops.ranking.scores import (
    check_tables,
    compute_table_gradients,
    score_all_pairs,
)
from hyperrec_kernels.reference.ranking import compute_all_scores


def cdist(x: Tensor, y: Tensor, *, k: Curvature = 1.0) -> Tensor:
    """All distances between the rows of (..., N, d + 1) and (..., M, d + 1), as (..., N, M)."""
    checks.check_dense_tensors(x=x, y=y)
    return _cdist_op(x, y, *split_scalar("k", k, x))


def _cdist(x: Tensor, y: Tensor, k: float, k_tensor: Tensor | None) -> Tensor:
    checks.check_floating_dtype(x=x, y=y)
    leading = zip(reversed(x.shape[:-2]), reversed(y.shape[:-2]), strict=False)
    is_incompatible = any(m != n and m != 1 and n != 1 for m, n in leading)
    if (
        min(x.dim(), y.dim()) < 2
        or x.shape[-1] != y.shape[-1]
        or x.shape[-1] == 0
        or is_incompatible
    ):
        actual = f"{tuple(x.shape)} and {tuple(y.shape)}"
        raise ValueError(
            f"x and y must have shapes (..., N, d + 1) and (..., M, d + 1), got {actual}"
        )
    if x.dim() > 2 or y.dim() > 2:
        if x.numel() == 0 or y.numel() == 0:
            return dist(x.unsqueeze(-2), y.unsqueeze(-3), k=k)
        shape = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
        xs, ys = (t.expand(*shape, -1, -1).unbind() for t in (x, y))
        return torch.stack([_cdist(a, b, k, k_tensor) for a, b in zip(xs, ys, strict=True)])
    # A float32 matrix product would lose the angle between all but distant pairs.
    a, b = x[:, 1:].to(get_widest_dtype(x)), y[:, 1:].to(get_widest_dtype(x))
    if k_tensor is None:
        return _distances_op(a, b, k).to(x.dtype)
    root = compute_curvature_root(k_tensor, a)
    return (root * _distances_op(a / root, b / root, 1.0)).to(x.dtype)


_cdist_op = define_composite_op(
    "lorentz_cdist(Tensor x, Tensor y, float k, Tensor? k_tensor) -> Tensor", _cdist
)


def _check_arguments(x: Tensor, y: Tensor, k: float) -> tuple[Tensor, Tensor, float]:
    check_tables(x, y)
    checks.check_tensor_spec("x", x, x.shape, torch.float64, x)
    checks.check_positive("k", k)
    return x, y, k


def _compute_distances(x: Tensor, y: Tensor, k: float, derivatives: Tensor | None = None) -> Tensor:
    out = native.new_empty(x, (len(x), len(y)))
    score_all_pairs(x, y, out, "points", k, derivatives)
    return out


def _compute_gradients(grad: Tensor, x: Tensor, y: Tensor, k: float) -> list[Tensor]:
    derivatives = native.new_empty(x, (3, len(x), len(y)))
    _compute_distances(x, y, k, derivatives)
    gradients = compute_table_gradients(x, y, derivatives.mul_(grad), "points", k)
    return [side.contiguous() for side in gradients]


# The rows of x and y are the points' space coordinates.
_distances_op = define_fused_op(
    "all_distances",
    "Tensor x, Tensor y, float k",
    check=_check_arguments,
    output_specs=lambda x, y, k: [((x.shape[0], y.shape[0]), x.dtype)],
    forward=_compute_distances,
    gradients=_compute_gradients,
    differentiable=[0, 1],
    reference=lambda x, y, k: compute_all_scores(x, y, "points", k),
)
