"""Layers on the hyperboloid. Their sizes count space coordinates: a point has one more."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperrec_kernels import lorentz
from hyperrec_kernels._core import checks
from hyperrec_kernels._core.dtypes import Curvature, upcast_half
from hyperrec_kernels.nn.initialization import create_xavier_parameter
from hyperrec_kernels.nn.lorentz_parameter import (
    CurvatureSource,
    LorentzParameter,
    check_curvature_source,
    evaluate_curvature,
)
from hyperrec_kernels.ops.lorentz.rescaling import get_result_dtype
from hyperrec_kernels.ops.product.matmul import multiply_matrices


class _LorentzLayer(nn.Module):
    def __init__(self, k: CurvatureSource, **sizes: int) -> None:
        super().__init__()
        self.k = check_curvature_source(k)
        self._size_names = tuple(sizes)
        for name, size in sizes.items():
            setattr(self, name, checks.check_count(name, size, 1))

    def get_curvature(self) -> Curvature:
        """The current k, to pass to the ops."""
        return evaluate_curvature(self.k)

    def extra_repr(self) -> str:
        names = self._size_names + ("k",) * isinstance(self.k, int | float)
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class LorentzEmbedding(_LorentzLayer):
    """A table of points, `weight`, of shape (num_embeddings, embedding_dim + 1).

    They start at `expmap0` of normal tangents with deviation `init_std`. With `sparse` the
    gradient holds only the rows that were read, and `hk.optim` updates only those.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        k: CurvatureSource = 1.0,
        *,
        sparse: bool = False,
        init_std: float = 0.01,
    ) -> None:
        super().__init__(k, num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        checks.check_finite("init_std", init_std)
        self.sparse, self.init_std = sparse, init_std
        self.weight = LorentzParameter(
            self._draw_points(torch.empty(num_embeddings, embedding_dim + 1)), k
        )
        self.register_load_state_dict_post_hook(_restore_weight_class)  # type: ignore[no-untyped-call]

    @torch.no_grad()
    def _draw_points(self, like: Tensor) -> Tensor:
        return lorentz.expmap0(torch.randn_like(like).mul_(self.init_std), k=self.get_curvature())

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the points again."""
        self.weight.copy_(self._draw_points(self.weight))

    def forward(self, indices: checks.Indices | None = None) -> Tensor:
        """The points at `indices`, (..., embedding_dim + 1), or all of them."""
        if indices is None:
            return lorentz.projx(self.weight, k=self.get_curvature())
        indices = checks.convert_indices(indices, self.weight)
        checks.check_index_dtype(self.weight, indices=indices)
        rows = F.embedding(indices, self.weight, sparse=self.sparse)
        return lorentz.projx(rows, k=self.get_curvature())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        _restore_weight_class(self)
        return self


def _restore_weight_class(layer: Any, *_: Any) -> None:
    """`to_empty`, `to("meta")` and `load_state_dict(assign=True)` leave a plain Parameter."""
    if type(layer.weight) is nn.Parameter:
        layer.weight.__class__ = LorentzParameter
    layer.weight.k = layer.k


class LorentzLinear(_LorentzLayer):
    """`lorentz.linear`, the layer of HGCN: (..., in_features + 1) → (..., out_features + 1).

    `weight`, (out_features, in_features), and `bias` are Euclidean parameters.
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, k: CurvatureSource = 1.0
    ) -> None:
        super().__init__(k, in_features=in_features, out_features=out_features)
        self.weight = create_xavier_parameter(out_features, in_features)
        self.bias = nn.Parameter(torch.zeros(out_features)) if bias else None

    def reset_parameters(self) -> None:
        """Glorot's uniform distribution, and a zero bias."""
        nn.init.xavier_uniform_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return lorentz.linear(x, self.weight, self.bias, k=self.get_curvature())


class LorentzClassifier(_LorentzLayer):
    """Logits from hyperplanes: (..., in_features + 1) → (..., num_classes).

    Class c's hyperplane is orthogonal to the geodesic from the origin along `weight[c]`, and meets
    it at distance `offset[c]`. Its logit is ‖weight[c]‖ times the signed distance from it.
    """

    def __init__(self, in_features: int, num_classes: int, k: CurvatureSource = 1.0) -> None:
        super().__init__(k, in_features=in_features, num_classes=num_classes)
        self.weight = create_xavier_parameter(num_classes, in_features)
        self.offset = nn.Parameter(torch.zeros(num_classes))

    def reset_parameters(self) -> None:
        """Glorot's uniform distribution, and zero offsets."""
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.offset)

    def forward(self, x: Tensor) -> Tensor:
        checks.check_floating_dtype(x=x)
        checks.check_shape("x", x, *x.shape[:-1], self.weight.shape[1] + 1)
        k, weight = self.get_curvature(), upcast_half(self.weight)
        points = lorentz.projx(upcast_half(x), k=k)
        checks.check_floating_dtype(weight=weight, x=points)
        root = (k.reshape(()).to(weight) if isinstance(k, Tensor) else k) ** 0.5
        angle = upcast_half(self.offset)[:, None] / root
        # The product of a point with a row is the sinh of its signed distance over √k.
        normals = torch.cat([-angle.sinh(), angle.cosh() * F.normalize(weight, dim=1)], 1) / root
        products = multiply_matrices(points[None].flatten(0, -2), normals.T)
        logits = products.asinh() * (root * weight.norm(dim=1))
        return logits.view(*x.shape[:-1], len(weight)).to(get_result_dtype(x))
