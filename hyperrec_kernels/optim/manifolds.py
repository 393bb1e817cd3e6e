"""Decides whether a parameter holds Lorentz points, and at which curvature."""

from typing import Any

from torch import Tensor, nn

from hyperrec_kernels._core.dtypes import Curvature
from hyperrec_kernels.nn.lorentz_parameter import LorentzParameter, evaluate_curvature


def get_curvature(parameter: Tensor, group: dict[str, Any]) -> Curvature | None:
    """The k of the hyperboloid that `parameter` lies on, or None if it is Euclidean.

    A `LorentzParameter`, or geoopt's `ManifoldParameter`, overrides the settings of `group`.
    """
    if isinstance(parameter, LorentzParameter):
        return evaluate_curvature(parameter.k)
    manifold = getattr(parameter, "manifold", None)
    if manifold is None:
        return group["k"] if group["manifold"] == "lorentz" else None
    # By class name, so that geoopt need not be importable.
    class_names = {base.__name__ for base in type(manifold).__mro__}
    if "Lorentz" in class_names:
        return manifold.k
    if "Euclidean" in class_names:
        return None
    raise ValueError(
        f"a parameter's manifold must be Lorentz or Euclidean, got {type(manifold).__name__}; "
        "use geoopt.optim for it"
    )


def has_own_manifold(parameter: Tensor) -> bool:
    return isinstance(parameter, LorentzParameter) or hasattr(parameter, "manifold")


def has_learned_curvature(points: Tensor, group: dict[str, Any]) -> bool:
    k = points.k if isinstance(points, LorentzParameter) else get_curvature(points, group)
    tensors = k.parameters() if isinstance(k, nn.Module) else [k]
    return any(isinstance(x, Tensor) and x.requires_grad for x in tensors)
