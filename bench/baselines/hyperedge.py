"""SHT's attention as printed, and in the same Gram form that the library uses."""

import torch
import torch.nn.functional as F


def einsum(q, k, v):
    return torch.einsum("mhp,hpr->mhr", q, torch.einsum("nhp,nhr->hpr", k, v))


def attend(q, k, v, heads):
    return einsum(*(x.unflatten(1, (heads, -1)) for x in (q, k, v))).flatten(1)


def mask(like, heads):
    head = torch.arange(len(like), device=like.device) // (len(like) // heads)
    return head[:, None] == head


def block_diagonal(q, k, v):
    """kv_aggregate as two plain matrix products, which BLAS runs faster than batched ones."""
    summed = k.flatten(1).T @ v.flatten(1)
    return (q.flatten(1) @ (summed * mask(summed, q.shape[1]))).view_as(q)


def aggregate(x, z, w_key, w_value, heads):
    return attend(z, x @ w_key.T, x @ w_value.T, heads)


def broadcast(x, z, features, w_key, w_value, heads):
    return attend(x @ w_key.T, z, features @ w_value.T, heads)


class Gram(torch.autograd.Function):
    """One product in the backward pass, where autograd would take two."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.T @ x

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0] @ (grad + grad.T)


def gram_aggregate(x, z, w_key, w_value, heads):
    return z @ (w_key @ Gram.apply(x) @ w_value.T * mask(w_key, heads))


def gram_broadcast(x, z, features, w_key, w_value, heads):
    return x @ (w_key.T @ (z.T @ features @ w_value.T * mask(w_key, heads)))


def _mix(features, relations):
    for relation in relations:
        features = F.leaky_relu(relation @ features, 0.5) + features
    return features


def transformer(x, z, w_key, w_value, relations, heads, normalize=False):
    keys, total, queries = x @ w_key.T, x, z / x.square().sum() if normalize else z
    for pair in relations.split(2):
        features = _mix(attend(queries, keys, x @ w_value.T, heads), pair)
        x = attend(keys, z, features @ w_value.T, heads)
        total = total + x
    return total


def transformer_matrix(x, z, w_key, w_value, relations, heads, normalize=False):
    gram, blocks = Gram.apply(x), mask(w_key, heads)
    keyed = w_key @ (gram / gram.trace() if normalize else gram)
    total = layer = torch.eye(len(w_key), device=x.device)
    for pair in relations.split(2):
        features = _mix(z @ (keyed @ layer @ w_value.T * blocks), pair)
        layer = w_key.T @ (z.T @ features @ w_value.T * blocks)
        total = total + layer
    return total


def gram_transformer(x, *weights, heads):
    return x @ transformer_matrix(x, *weights, heads)
