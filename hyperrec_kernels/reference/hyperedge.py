"""Multi-head key-value attention through hyperedges in plain PyTorch, as SHT prints it."""

import torch
from torch import Tensor

from hyperrec_kernels._core.dtypes import get_widest_dtype


def gram(x: Tensor) -> Tensor:
    x = x.to(get_widest_dtype(x))
    return x.T @ x


def kv_aggregate(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.einsum("...mhp,...hpr->...mhr", q, torch.einsum("...nhp,...nhr->...hpr", k, v))


def _attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    q, k, v = (t.unflatten(1, (heads, -1)) for t in (q, k, v))
    return kv_aggregate(q, k, v).flatten(1)


def hyperedge_aggregate(
    x: Tensor, hyperedges: Tensor, w_key: Tensor, w_value: Tensor, heads: int
) -> Tensor:
    return _attend(hyperedges, x @ w_key.T, x @ w_value.T, heads)


def hyperedge_broadcast(
    x: Tensor, hyperedges: Tensor, features: Tensor, w_key: Tensor, w_value: Tensor, heads: int
) -> Tensor:
    return _attend(x @ w_key.T, hyperedges, features @ w_value.T, heads)
