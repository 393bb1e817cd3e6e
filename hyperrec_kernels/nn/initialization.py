"""Initial values of weights."""

import torch
from torch import Tensor, nn


def draw_xavier_uniform(*shape: int) -> Tensor:
    """A Xavier-uniform matrix over the last two dimensions, or a stack of them."""
    bound = (6 / (shape[-2] + shape[-1])) ** 0.5
    return torch.empty(shape).uniform_(-bound, bound)


def create_xavier_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(draw_xavier_uniform(*shape))
