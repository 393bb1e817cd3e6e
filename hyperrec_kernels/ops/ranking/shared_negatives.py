"""The ranking loss when all rows share their negatives, which makes the scores a matrix product.

Each block of rows is scored and accumulated into the gradients of the batch while it is in cache.
So the forward pass also computes the gradients, unless `reduction` is "none".
"""

from typing import Any

import torch
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.dtypes import get_compute_dtype, upcast_half
from hyperrec_kernels._core.library import OutputSpecs, define_fused_op
from hyperrec_kernels.ops.lorentz.geometry import compute_normalize_gradient, normalize
from hyperrec_kernels.ops.ranking.arguments import (
    DIFFERENTIABLE,
    SIGNATURE,
    LossArguments,
    run_reference,
)
from hyperrec_kernels.ops.ranking.scores import (
    add_near_gradients,
    check_tangent_rows,
    compute_table_gradients,
    score_all_pairs,
    score_pairs,
)
from hyperrec_kernels.ops.spmm.csr_products import scatter_add_rows


def _check_arguments(*arguments: Any) -> LossArguments:
    args = LossArguments(*arguments)
    args.check(1, "n")
    for name, table in (("user_idx", args.users), ("pos_idx", args.items), ("neg_idx", args.items)):
        checks.check_index_range(name, getattr(args, name), table.shape[0])
    return args


def _get_output_specs(*arguments: Any) -> OutputSpecs:
    """The result; then its gradient in the gathered users, positives and negatives; score terms."""
    args = LossArguments(*arguments)
    rows = 0 if args.reduction == "none" else 2 * args.user_idx.shape[0] + args.neg_idx.shape[1]
    return [
        args.get_result_spec(),
        ((rows, args.users.shape[1]), get_compute_dtype(args.users)),
        args.get_score_terms_spec(),
    ]


def _compute_losses(
    args: LossArguments, row_weights: Tensor, with_gradients: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, and the gradient and score terms of Σ row_weights · losses."""
    batch, count, k = args.user_idx.shape[0], args.neg_idx.shape[1], args.get_curvature()
    score_terms = native.new_empty(args.users, *args.get_score_terms_spec())
    gathered = native.new_empty(args.users, (2 * batch + count, args.users.shape[1]))
    torch.index_select(args.users, 0, args.user_idx, out=gathered[:batch])
    item_idx = torch.cat([args.pos_idx, args.neg_idx[0]]).int()
    torch.index_select(args.items, 0, item_idx, out=gathered[batch:])
    pos_idx, neg_idx = item_idx[:batch], item_idx[batch:].expand(batch, count)
    gathered = upcast_half(gathered)
    rows, score = (normalize(gathered), "dot") if args.score == "cosine" else (gathered, args.score)
    user_rows, positive_rows, negative_rows = rows.split([batch, batch, count])
    grads = native.new_empty(rows, rows.shape if with_gradients else (0, rows.shape[1]))
    has_norm_terms = with_gradients and score != "dot"

    positive, losses = native.new_empty(rows, (batch,)), native.new_empty(rows, (batch,))
    norm_terms = native.new_empty(rows, (3, batch)) if has_norm_terms else None
    user_positions = torch.arange(batch, device=rows.device)
    diagonal = user_positions.int()
    score_pairs(
        user_rows,
        positive_rows,
        positive,
        score,
        k,
        norm_terms,
        user_idx=user_positions,
        item_idx=diagonal,
    )

    block = max(native.get_backend(rows).get_threshold(cpu=2**20, cuda=2**24) // count, 8)
    workspace = native.new_empty(rows, (1 + 3 * has_norm_terms, min(block, batch), count))
    grad_negative_rows: Any = 0
    for start in range(0, batch, block):
        chunk = slice(start, min(start + block, batch))
        planes = workspace[:, : chunk.stop - start]
        scores, derivatives = planes[0], planes[1:] if has_norm_terms else None
        score_all_pairs(user_rows[chunk], negative_rows, scores, score, k, derivatives)
        args.compute_losses(
            (positive[chunk], scores),
            (pos_idx[chunk], neg_idx[chunk]),
            row_weights[chunk],
            losses[chunk],
            score_terms[chunk],
        )
        if with_gradients:
            derivatives = planes if derivatives is None else derivatives.mul_(scores)
            grads[chunk], grad_block = compute_table_gradients(
                user_rows[chunk], negative_rows, derivatives, score, k
            )
            grad_negative_rows += grad_block
    if not with_gradients:
        return losses, grads, score_terms

    grad_user_rows, grad_positive_rows, _ = grads.split([batch, batch, count])
    grads[2 * batch :] = grad_negative_rows
    cross, *scales = (positive[None] if norm_terms is None else norm_terms * positive)[..., None]
    grad_user_rows.addcmul_(cross, positive_rows)
    torch.mul(cross, user_rows, out=grad_positive_rows)
    sides = (
        (grad_user_rows, user_rows, positive_rows),
        (grad_positive_rows, positive_rows, user_rows),
    )
    for (grad, own, other), scale in zip(sides, scales, strict=False):
        grad.addcmul_(scale, own)
        add_near_gradients(grad, own, other, (cross, scale), score, k, columns=diagonal)
    if args.score == "cosine":
        grads = compute_normalize_gradient(grads, gathered)
    return losses, grads, score_terms


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    args = LossArguments(*arguments)
    check_tangent_rows(args.users, args.items, args.score, args.get_curvature())
    row_weights = args.compute_row_weights()
    losses, *saved = _compute_losses(args, row_weights, args.reduction != "none")
    return args.reduce_losses(losses, row_weights), *saved


def _compute_gradients(grad: Tensor, *arguments: Any) -> list[Tensor]:
    args, (grads, score_terms) = LossArguments(*arguments[:-2]), arguments[-2:]
    batch = args.user_idx.shape[0]
    scale: Tensor | float = upcast_half(grad)
    if args.reduction == "none":
        grads, scale = _compute_losses(args, args.compute_row_weights() * grad, True)[1], 1.0
    item_idx = torch.cat([args.pos_idx, args.neg_idx[0]])
    sides = (args.users, args.user_idx, grads[:batch]), (args.items, item_idx, grads[batch:])
    gradients = [scatter_add_rows(rows, idx, len(table), scale=scale) for table, idx, rows in sides]
    return args.complete_gradients(grad, score_terms, gradients)


shared_loss = define_fused_op(
    "shared_loss",
    SIGNATURE,
    check=_check_arguments,
    output_specs=_get_output_specs,
    forward=_forward,
    gradients=_compute_gradients,
    differentiable=DIFFERENTIABLE,
    reference=run_reference,
    saved_count=2,
)
