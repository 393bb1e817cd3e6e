"""The textbook Lorentz formulas at k = 1: the least work for torch.compile to fuse."""

import torch

from bench.baselines.sparse import pair_products


def _norm(x):
    return x.square().sum(-1, keepdim=True).clamp(min=1e-16).sqrt()


def inner(x, y):
    return (x * y).sum(-1, keepdim=True) - 2 * x[..., :1] * y[..., :1]


def exp_origin(u):
    norm = _norm(u)
    return torch.cat([norm.cosh(), norm.sinh() / norm * u], -1)


def expmap0(u):
    return exp_origin(u[..., 1:])


def logmap0(x):
    norm = _norm(x[..., 1:])
    return torch.nn.functional.pad(norm.asinh() / norm * x[..., 1:], (1, 0))


def dist(x, y):
    return (-inner(x, y)[..., 0]).clamp(min=1 + 1e-7).acosh()


def tangent_dist(users, items, user_idx, item_idx):
    """The points are formed once a row, which leaves one product a pair."""
    mirrored = exp_origin(-users.index_select(0, user_idx))
    return pair_products(mirrored, exp_origin(items), item_idx).clamp(min=1 + 1e-7).acosh()


def softmax_loss(distances, temperature):
    """The positive is column 0."""
    return -(-distances / temperature).log_softmax(1)[:, 0]


def momentum_step(x, grad, momentum, rate, beta):
    flipped = torch.cat([-grad[:, :1], grad[:, 1:]], 1)
    velocity = beta * momentum + flipped + inner(x, flipped) * x
    norm = rate * inner(velocity, velocity).clamp(min=1e-16).sqrt()
    moved = norm.cosh() * x - rate * norm.sinh() / norm * velocity
    momentum.copy_(velocity + inner(moved, velocity) / (1 - inner(x, moved)) * (x + moved))
    x.copy_(moved)


def normalize_sums(sums):
    return sums / (-inner(sums, sums)).clamp(min=1e-8).sqrt()


def dense_centroid(x, weights):
    return normalize_sums(weights @ x)


def edge_centroid(x, rows, columns, values):
    return normalize_sums(torch.zeros_like(x).index_add(0, rows, values[:, None] * x[columns]))


def linear(x, weight, bias):
    """HGCN's layer. The bias is added by the same closed form as ours, a boost of exp₀(bias)."""
    norm = _norm(x[..., 1:])
    tangents = (x[..., 1:] @ weight.T) * (norm.asinh() / norm)
    norm, point = _norm(tangents), exp_origin(bias)
    time, space = norm.cosh(), norm.sinh() / norm * tangents
    product = (space * point[1:]).sum(-1, keepdim=True)
    moved = point[1:] + (point[0] + product / (1 + time)) * space
    return torch.cat([point[0] * time + product, moved], -1)
