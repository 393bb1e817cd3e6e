"""The log-sum-exp of a score matrix from torch's fused attention, which also forms no matrix.

`scaled_dot_product_attention` does not return its log-sum-exp, so this calls the kernels behind it.
"""

import torch
import torch.nn.functional as F


def compute_attention(queries, keys, values, scale):
    """The attention of (1, B, rows, d) tensors, and the log-sum-exp of each query's logits."""
    if queries.is_cpu:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return kernel(queries, keys, values, scale=scale)
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    out, totals, *_ = kernel(queries, keys, values, None, True, scale=scale)
    return out, totals[..., : queries.shape[-2]]


class AttentionLogSumExp(torch.autograd.Function):
    """Two forward passes of attention, with four matrix products in all, give both gradients."""

    @staticmethod
    def forward(ctx, queries, keys, temperature):
        queries, keys = queries[None], keys[None]
        mean_keys, totals = compute_attention(queries, keys, keys, 1 / temperature)
        ctx.save_for_backward(queries, keys, mean_keys, totals)
        ctx.temperature = temperature
        return totals[0].clone()

    @staticmethod
    def backward(ctx, grad):
        queries, keys, mean_keys, totals = ctx.saved_tensors
        weights = grad[..., None] / ctx.temperature
        # With the roles exchanged, one more column subtracts each query's total from its logits.
        # The kernels need widths that are multiples of 4.
        mean_queries, key_totals = compute_attention(
            F.pad(F.pad(keys, (0, 1), value=-ctx.temperature), (0, 3)),
            F.pad(torch.cat([queries, totals[..., None]], -1), (0, 3)),
            F.pad(weights * queries, (0, 4)),
            1 / ctx.temperature,
        )
        grad_keys = mean_queries[..., :-4] * key_totals.exp()[..., None]
        return (weights * mean_keys)[0], grad_keys[0], None
