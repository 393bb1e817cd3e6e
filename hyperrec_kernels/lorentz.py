"""The Lorentz model of hyperbolic space. See `hyperrec_kernels.ops.lorentz` for the conventions."""

from hyperrec_kernels.ops.lorentz.cdist import cdist
from hyperrec_kernels.ops.lorentz.centroid import centroid
from hyperrec_kernels.ops.lorentz.geometry import (
    arcosh,
    dist,
    dist0,
    egrad2rgrad,
    expmap,
    expmap0,
    from_poincare,
    inner,
    logmap,
    logmap0,
    proju,
    projx,
    sqdist,
    tangent_dist,
    to_poincare,
    transp,
    transp0,
)
from hyperrec_kernels.ops.lorentz.linear import linear

__all__ = [
    "arcosh",
    "cdist",
    "centroid",
    "dist",
    "dist0",
    "egrad2rgrad",
    "expmap",
    "expmap0",
    "from_poincare",
    "inner",
    "linear",
    "logmap",
    "logmap0",
    "proju",
    "projx",
    "sqdist",
    "tangent_dist",
    "to_poincare",
    "transp",
    "transp0",
]
