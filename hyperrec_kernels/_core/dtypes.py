"""The dtypes in which tables are stored, and those in which they are computed."""

import torch
from torch import Tensor

STORAGE_DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.float16
HALF_DTYPES = STORAGE_DTYPES[2:]
Curvature = float | Tensor  # the `k` of the Lorentz ops


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """float32 for a 16-bit `x`, and otherwise its own dtype."""
    return torch.float32 if x.dtype in HALF_DTYPES else x.dtype


def upcast_half(x: Tensor) -> Tensor:
    return x.float() if x.dtype in HALF_DTYPES else x


def is_autocast_enabled(x: Tensor) -> bool:
    """Whether autocast is on for the device of `x`, which may not support it."""
    device = x.device.type
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def get_widest_dtype(x: Tensor) -> torch.dtype:
    """float64, unless the device of `x` lacks it."""
    return torch.float32 if x.is_mps else torch.float64
