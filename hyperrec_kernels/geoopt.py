"""geoopt's Lorentz manifold on the fused kernels. It needs geoopt, which the rest does not."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyperrec_kernels import lorentz

try:
    import geoopt
except AttributeError as error:
    if (error.obj, error.name) != (torch.jit, "script"):
        raise
    raise ImportError(
        f"the installed geoopt needs torch.jit.script, which torch {torch.__version__} no longer "
        "has. Use hyperrec_kernels.lorentz and hyperrec_kernels.optim, which do not need geoopt, "
        "or set `torch.jit.script = lambda function: function` before this import"
    ) from error

__all__ = ["Lorentz"]


class Lorentz(geoopt.Lorentz):  # type: ignore[misc]
    """`geoopt.Lorentz`, with its signatures, computed by `hyperrec_kernels.lorentz`.

    Points and tangents are read by their space coordinates. The maps always land on the
    hyperboloid, so `project` has nothing left to do.
    """

    def _apply_along(
        self, dim: int, op: Callable[..., Tensor], *tensors: Tensor, **options: bool
    ) -> Tensor:
        """`op` at this curvature, on tensors whose coordinates run along `dim`."""
        if dim == -1:
            return op(*tensors, k=self.k, **options)
        rank = max(x.dim() for x in tensors)
        # Counted from the end, it is the same dimension in all tensors that broadcast.
        dim = dim - rank if 0 <= dim < rank else dim
        out = op(*(x.movedim(dim, -1) for x in tensors), k=self.k, **options)
        return out.movedim(-1, dim) if out.dim() == rank else out

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False, dim: int = -1) -> Tensor:
        return self._apply_along(dim, lorentz.dist, x, y, keepdim=keepdim)

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return lorentz.sqdist(x, y, k=self.k, keepdim=keepdim)

    def dist0(self, x: Tensor, *, dim: int = -1, keepdim: bool = False) -> Tensor:
        return self._apply_along(dim, lorentz.dist0, x, keepdim=keepdim)

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False, dim: int = -1
    ) -> Tensor:
        return self._apply_along(dim, lorentz.inner, u, u if v is None else v, keepdim=keepdim)

    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        """`inner` of tangents at x, taken at the origin, where a square cannot round below zero."""
        u = self.transp0back(x, u)
        return self.inner(x, u, u if v is None else self.transp0back(x, v), keepdim=True)

    def norm(self, u: Tensor, *, keepdim: bool = False, dim: int = -1) -> Tensor:
        return self.inner(u, u, keepdim=keepdim, dim=dim).clamp(min=1e-8).sqrt()  # geoopt's floor

    def projx(self, x: Tensor, *, dim: int = -1) -> Tensor:
        return self._apply_along(dim, lorentz.projx, x)

    def proju(self, x: Tensor, v: Tensor, *, dim: int = -1) -> Tensor:
        return self._apply_along(dim, lorentz.proju, x, v)

    def egrad2rgrad(self, x: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        return self._apply_along(dim, lorentz.egrad2rgrad, x, u)

    def expmap(
        self, x: Tensor, u: Tensor, *, norm_tan: bool = True, project: bool = True, dim: int = -1
    ) -> Tensor:
        u = self.proju(x, u, dim=dim) if norm_tan else u
        return self._apply_along(dim, lorentz.expmap, x, u)

    retr = expmap  # the inherited name is bound to geoopt's own `expmap`

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """An optimiser's step. Far out, projecting its tangent again would only add noise."""
        y = self.retr(x, u, norm_tan=False)
        return y, self.transp(x, y, v)

    def expmap0(self, u: Tensor, *, project: bool = True, dim: int = -1) -> Tensor:
        return self._apply_along(dim, lorentz.expmap0, u)

    def logmap(self, x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
        return self._apply_along(dim, lorentz.logmap, x, y)

    def logmap0(self, y: Tensor, *, dim: int = -1) -> Tensor:
        return self._apply_along(dim, lorentz.logmap0, y)

    def logmap0back(self, x: Tensor, *, dim: int = -1) -> Tensor:
        return self.logmap(x, _origin_like(x), dim=dim)

    def transp(self, x: Tensor, y: Tensor, v: Tensor, *, dim: int = -1) -> Tensor:
        return self._apply_along(dim, lorentz.transp, x, y, v)

    def transp0(self, y: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        return self._apply_along(dim, lorentz.transp0, y, u)

    def transp0back(self, x: Tensor, u: Tensor, *, dim: int = -1) -> Tensor:
        return self.transp(x, _origin_like(x), u, dim=dim)

    def random_normal(
        self,
        *size: Any,
        mean: float | Tensor = 0,
        std: float | Tensor = 1,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> Tensor:
        """geoopt's own points for a seed. They depend on a time that our `expmap0` ignores."""
        plain = geoopt.Lorentz(self.k.detach())
        drawn = plain.random_normal(*size, mean=mean, std=std, dtype=dtype, device=device)
        return geoopt.ManifoldTensor(drawn, manifold=self)

    # Both checks compare time coordinates. The quadratic forms cancel, and would refuse correctly
    # rounded float32 points a few units from the origin.

    def _check_point_on_manifold(
        self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5, dim: int = -1
    ) -> tuple[bool, str | None]:
        ok = torch.allclose(x, self.projx(x, dim=dim), atol=atol, rtol=rtol)
        return ok, None if ok else "the time of 'x' is not √(k + ‖space‖²)"

    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5, dim: int = -1
    ) -> tuple[bool, str | None]:
        excess = self.inner(x, x, u, dim=dim) / x.select(dim, 0)
        ok = bool((excess.abs() <= atol + rtol * u.norm(dim=dim)).all())
        return ok, None if ok else "the Lorentz product of 'x' and 'u' is not zero"


def _origin_like(x: Tensor) -> Tensor:
    """The origin at any curvature, since a point's time is not read. It takes no memory."""
    return x.new_zeros(()).expand(x.shape)
