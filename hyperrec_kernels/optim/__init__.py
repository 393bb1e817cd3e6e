"""Optimisers for parameters that mix Lorentz points with ordinary tensors."""

from hyperrec_kernels.optim.riemannian import RiemannianAdam, RiemannianSGD

__all__ = ["RiemannianAdam", "RiemannianSGD"]
