"""A parameter of Lorentz points, and a curvature that stays positive while it is learned."""

import copy
import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from hyperrec_kernels._core import checks
from hyperrec_kernels._core.dtypes import Curvature
from hyperrec_kernels.ops.lorentz.steps import is_on_hyperboloid

CurvatureSource = float | Tensor | nn.Module  # a module returns k when it is called


class LearnedCurvature(nn.Module):
    """A learned k = exp(`log_k`), which a call returns. Pass the module as a layer's `k`."""

    def __init__(self, k: float = 1.0) -> None:
        super().__init__()
        checks.check_numbers(k=k)
        checks.check_positive("k", k)
        self.log_k = nn.Parameter(torch.tensor(math.log(k)))

    def forward(self) -> Tensor:
        return self.log_k.exp()


def check_curvature_source(k: CurvatureSource) -> CurvatureSource:
    if isinstance(k, Tensor):
        if k.numel() != 1:
            raise ValueError(f"k must be one number, got shape {tuple(k.shape)}")
        if not k.is_leaf:
            raise ValueError(
                "k must be a leaf tensor, got the result of an operation, which would not follow "
                "its inputs; pass a module that computes it, such as LearnedCurvature"
            )
    elif not isinstance(k, nn.Module):
        checks.check_numbers(k=k)
        checks.check_positive("k", k)
    return k


def evaluate_curvature(k: CurvatureSource) -> Curvature:
    return k() if isinstance(k, nn.Module) else k


class LorentzParameter(nn.Parameter):
    """Points (..., d + 1) with ⟨x,x⟩ = -k, which `hk.optim` keeps on their hyperboloid.

    `k` is a number, a one-element tensor or a module that returns one, such as `LearnedCurvature`.
    To learn it, register it in your module too.
    """

    k: CurvatureSource

    def __new__(cls, points: Tensor, k: CurvatureSource = 1.0, requires_grad: bool = True) -> Self:
        checks.check_floating_dtype(points=points)
        curvature = evaluate_curvature(check_curvature_source(k))
        if not (points.is_meta or is_on_hyperboloid(points, curvature)):
            raise ValueError(
                f"points must have shape (..., d + 1) and lie on the hyperboloid with k={curvature}"
                f", got other values of shape {tuple(points.shape)}; apply lorentz.expmap0 to "
                "tangents, or lorentz.projx to space coordinates"
            )
        return _build_parameter(cls, points.detach(), requires_grad, {"k": k})

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        data, attributes = self.detach().clone(), copy.deepcopy(vars(self), memo)
        return _build_parameter(type(self), data, self.requires_grad, attributes)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _build_parameter, (type(self), self.detach(), self.requires_grad, vars(self))


def _build_parameter(
    cls: type[nn.Parameter], data: Tensor, requires_grad: bool, attributes: dict[str, Any]
) -> Any:
    parameter = nn.Parameter.__new__(cls, data, requires_grad)
    vars(parameter).update(attributes)
    return parameter


# A plain Parameter loads with torch.load's default, weights_only=True, and so must this one.
torch.serialization.add_safe_globals([_build_parameter, LorentzParameter, LearnedCurvature])
