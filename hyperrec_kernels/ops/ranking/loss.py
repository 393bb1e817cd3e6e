"""Pairwise and softmax ranking losses, straight from the embedding tables."""

import torch
from torch import Tensor

from hyperrec_kernels._core import checks
from hyperrec_kernels._core.dtypes import Curvature, get_compute_dtype, upcast_half
from hyperrec_kernels._core.library import define_composite_op
from hyperrec_kernels._core.reductions import reduce_losses
from hyperrec_kernels._core.scalars import split_scalar
from hyperrec_kernels.ops.ranking import many_negatives
from hyperrec_kernels.ops.ranking.arguments import LOSSES, REDUCTIONS, SIGNATURE
from hyperrec_kernels.ops.ranking.own_negatives import own_loss
from hyperrec_kernels.ops.ranking.scores import ALL_SCORES, POINT_SCORES, check_tables
from hyperrec_kernels.ops.ranking.shared_negatives import shared_loss

# Up to this many pairs, shared negatives are faster expanded to (B, n) than as a matrix product.
_MAX_EXPANDED_PAIRS = 4096


def ranking_loss(
    users: Tensor,
    items: Tensor,
    user_idx: checks.Indices,
    pos_idx: checks.Indices,
    neg_idx: checks.Indices,
    *,
    score: str = "dot",
    loss: str = "margin",
    margin: float = 1.0,
    temperature: float | Tensor = 1.0,
    weight: Tensor | None = None,
    reduction: str = "mean",
    curvature_k: Curvature = 1.0,
) -> Tensor:
    """The loss of ranking `items[pos_idx]` above `items[neg_idx]` for `users[user_idx]`.

    `user_idx` and `pos_idx` are (B,). `neg_idx` is (B,), (B, n), or (1, n) when all rows share it.
    `score` is "dot", "cosine", "lorentz" (-d) or "lorentz_sq" (-d²); for the last two the rows are
    tangents at the origin, as in `lorentz.tangent_dist`. "lorentz_points" and "lorentz_points_sq"
    take points instead. With gaps t = (negative - positive) / temperature, a row's `loss` is

        "margin"   mean(max(0, margin + t))
        "bpr"      mean(log(1 + exp(t)))
        "softmax"  log(1 + Σ exp(t))

    A negative that is the row's own positive, as with `neg_idx=pos_idx[None]`, is excluded.
    Rows are scaled by `weight`, (B,), and reduced by "mean" (over the weights), "sum" or "none".
    `temperature` and `curvature_k` are numbers or one-element tensors, which may be learned.
    """
    user_idx, pos_idx, neg_idx = [
        checks.convert_indices(x, users) for x in (user_idx, pos_idx, neg_idx)
    ]
    checks.check_dense_tensors(
        users=users, items=items, user_idx=user_idx, pos_idx=pos_idx, neg_idx=neg_idx
    )
    checks.check_choice("score", score, ALL_SCORES)
    checks.check_choice("loss", loss, LOSSES)
    checks.check_choice("reduction", reduction, REDUCTIONS)
    checks.check_numbers(margin=margin)
    temperature, temperature_tensor = split_scalar("temperature", temperature, users)
    k, k_tensor = split_scalar("curvature_k", curvature_k, users)
    if weight is not None:
        checks.check_dense_tensors(weight=weight)
    settings = score, loss, margin, temperature, weight, reduction, k, temperature_tensor, k_tensor
    return _dispatch_loss(users, items, user_idx, pos_idx, neg_idx, *settings)


def _dispatch_loss(
    users: Tensor,
    items: Tensor,
    user_idx: Tensor,
    pos_idx: Tensor,
    neg_idx: Tensor,
    score: str,
    loss: str,
    margin: float,
    temperature: float,
    weight: Tensor | None,
    reduction: str,
    k: float,
    temperature_tensor: Tensor | None = None,
    k_tensor: Tensor | None = None,
) -> Tensor:
    if score in POINT_SCORES:
        check_tables(users, items)
        checks.check_count("the width of a table of points", users.shape[1], 1)
        users, items = users[:, 1:], items[:, 1:]
    checks.check_shape("user_idx", user_idx, "B")
    rows, op = user_idx.shape[0], own_loss
    if neg_idx.dim() == 2 and neg_idx.shape[0] == 1:
        # A traced program must be valid for every batch size.
        if torch.compiler.is_compiling() or rows * neg_idx.shape[1] > _MAX_EXPANDED_PAIRS:
            op = shared_loss
        else:
            neg_idx = neg_idx.expand(rows, -1)
    batch = users, items, user_idx, pos_idx, neg_idx, score, loss, margin, temperature
    # The ops treat `weight` as a constant, and a reduced shared loss always computes its
    # gradients. So a learned weight, or a shared loss without gradients, is reduced here instead.
    scalars = k, temperature_tensor, k_tensor
    needs_grad = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in (users, items, temperature_tensor, k_tensor)
    )
    if (needs_grad or op is own_loss) and (weight is None or not weight.requires_grad):
        is_eager = needs_grad and op is own_loss and not torch.compiler.is_compiling()
        if is_eager and many_negatives.is_applicable(users, items, neg_idx, reduction):
            op = many_negatives.many_loss
        return op(*batch, weight, reduction, *scalars)
    checks.check_choice("reduction", reduction, REDUCTIONS)
    losses = op(*batch, None, "none", *scalars)
    if weight is not None:
        weight = upcast_half(weight)
        checks.check_tensor_spec("weight", weight, losses.shape, get_compute_dtype(losses), losses)
    return reduce_losses(upcast_half(losses), weight, reduction).to(losses.dtype)


_PUBLIC_SIGNATURE = SIGNATURE.replace("_tensor", "_tensor=None")
define_composite_op(f"ranking_loss({_PUBLIC_SIGNATURE}) -> Tensor", _dispatch_loss)
