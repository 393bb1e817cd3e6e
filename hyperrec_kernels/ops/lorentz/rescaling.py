"""Gives a Lorentz score at any curvature to kernels that take k as a number, or only tangents."""

import torch
from torch import Tensor

from hyperrec_kernels._core import checks
from hyperrec_kernels._core.dtypes import (
    Curvature,
    get_compute_dtype,
    is_autocast_enabled,
    upcast_half,
)
from hyperrec_kernels.ops.lorentz.geometry import logmap0, projx


def compute_curvature_root(k: Tensor, like: Tensor) -> Tensor:
    """√k in the compute dtype of `like`. As the time of the origin, it has k checked."""
    return projx(like.new_zeros(1, dtype=get_compute_dtype(like)), k=k)[0]


def _upcast_tables(tables: dict[str, Tensor]) -> list[Tensor]:
    """The tables in their compute dtype, once they are alike as an op would receive them."""
    if is_autocast_enabled(next(iter(tables.values()))):
        tables = {name: upcast_half(table) for name, table in tables.items()}
    checks.check_floating_dtype(**tables)
    return [upcast_half(table) for table in tables.values()]


def rescale_tangents(score: str, k: Tensor, **tables: Tensor) -> tuple[Tensor, list[Tensor]]:
    """A factor, and tables whose scores at k = 1 times that factor are those of `tables` at `k`."""
    wide_tables = _upcast_tables(tables)
    root = compute_curvature_root(k, wide_tables[0])
    factor = root.square() if score.endswith("_sq") else root
    return factor, [table / root for table in wide_tables]


def convert_points(k: Curvature, **tables: Tensor) -> list[Tensor]:
    """The tangents at the origin of tables of points, without their time coordinate."""
    width: int | str = "d + 1"
    for name, table in tables.items():
        checks.check_shape(name, table, name, width)
        width = table.shape[1]
    return [logmap0(table, k=k)[:, 1:] for table in _upcast_tables(tables)]


def get_result_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which an op returns a result of `x`: never a 16-bit one under autocast."""
    return get_compute_dtype(x) if is_autocast_enabled(x) else x.dtype
