"""The calls that small-matrix equations are written with, on tensors."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperrec_kernels._core.dtypes import get_widest_dtype


@dataclass(frozen=True)
class Algebra:
    """Results have this `dtype`. matrix_program.py records the same calls for its kernel."""

    dtype: torch.dtype
    heads: int
    slope: float
    matmul: Callable[[Tensor, Tensor], Tensor] = torch.matmul

    def multiply(
        self,
        left: Tensor,
        right: Tensor,
        *,
        addend: Tensor | None = None,
        adds_identity: bool = False,
        within_heads: bool = False,
        in_float64: bool = False,
    ) -> Tensor:
        """`left @ right + addend`, in the widest dtype among the factors and the result.

        `within_heads` zeroes the entries whose row and column belong to different heads.
        """
        dtype = get_widest_dtype(left) if in_float64 else self.dtype
        compute_dtype = torch.promote_types(torch.promote_types(left.dtype, right.dtype), dtype)
        out = self.matmul(left.to(compute_dtype), right.to(compute_dtype)).to(dtype)
        size = out.shape[-1]
        if addend is not None:
            out = out + addend
        if adds_identity:
            out = out + torch.eye(size, dtype=dtype, device=out.device)
        if within_heads:
            head = torch.arange(size, device=out.device) // (size // self.heads)
            out = out * (head[:, None] == head)
        return out

    def activate(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """The leaky ReLU of `x`, plus `residual`."""
        out = F.leaky_relu(x, self.slope)
        return out if residual is None else out + residual
