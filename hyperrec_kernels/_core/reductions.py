"""Reductions whose bits do not depend on the thread count."""

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK_SIZE = 16384  # torch sums this many numbers on one thread


def sum_reproducibly(x: Tensor) -> Tensor:
    """The sum over the last dimension."""
    if x.shape[-1] > _CHUNK_SIZE:
        x = F.pad(x, (0, -x.shape[-1] % _CHUNK_SIZE)).unflatten(-1, (-1, _CHUNK_SIZE)).sum(-1)
    return x.sum(-1)


def normalize_weights(weight: Tensor, reduction: str) -> Tensor:
    """Each row's factor in the result. "mean" divides by the sum, so weight 0 marks padding."""
    if reduction != "mean":
        return weight
    total = sum_reproducibly(weight)
    return weight / torch.where(total == 0, 1, total)


def reduce_losses(losses: Tensor, weight: Tensor | None, reduction: str) -> Tensor:
    if weight is not None:
        losses = (losses * normalize_weights(weight, reduction)).to(losses.dtype)
    elif reduction == "mean":
        return sum_reproducibly(losses) / max(losses.shape[0], 1)
    return losses if reduction == "none" else sum_reproducibly(losses)
