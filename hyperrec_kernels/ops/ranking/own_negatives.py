"""The ranking loss with separate negatives for each row.

Its backward pass is sparse products or, for few pairs on the CPU, one loop over the pairs.
"""

from typing import Any

import torch
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.dtypes import get_compute_dtype, upcast_half
from hyperrec_kernels._core.library import OutputSpecs, define_fused_op
from hyperrec_kernels.ops.ranking.arguments import (
    DIFFERENTIABLE,
    SIGNATURE,
    LossArguments,
    run_reference,
)
from hyperrec_kernels.ops.ranking.scores import add_near_gradients, check_tangent_rows, score_pairs
from hyperrec_kernels.ops.spmm.csr_products import multiply_csr, scatter_add_rows
from hyperrec_kernels.sparse.grouping import transpose_csr

_MAX_SCATTERED_PAIRS = 2**16
_MAX_SCATTERED_PAIRS_PER_ROW = 1024  # of either table, since each row is one float32 sum


def check_arguments(*arguments: Any) -> LossArguments:
    args = LossArguments(*arguments)
    args.check(*args.user_idx.shape, *["n"] * (args.neg_idx.dim() != 1))
    return args


def _get_output_specs(*arguments: Any) -> OutputSpecs:
    """The result; then each pair's item and derivatives, the positive first, and score terms."""
    args = LossArguments(*arguments)
    pairs = args.user_idx.shape[0], 1 + (args.neg_idx.shape[1] if args.neg_idx.dim() > 1 else 1)
    derivatives = 1 if args.score == "dot" else 3, *pairs
    return [
        args.get_result_spec(),
        (pairs, torch.int32),
        (derivatives, get_compute_dtype(args.users)),
        args.get_score_terms_spec(),
    ]


def check_user_indices(args: LossArguments) -> Tensor:
    return checks.check_index_range("user_idx", args.user_idx, args.users.shape[0]).long()


def _pack_item_indices(args: LossArguments, user_idx: Tensor) -> Tensor:
    """Each row's positive and negatives as int32, once all indices of the batch are in range."""
    neg_idx = args.neg_idx if args.neg_idx.dim() == 1 else native.as_matrix(args.neg_idx)
    rows, count = len(user_idx), neg_idx.shape[1:].numel()
    item_idx = native.new_empty(user_idx, (rows, 1 + count), torch.int32)
    native.launch_kernel(
        "pack_int32_pairs" if neg_idx.dtype == torch.int32 else "pack_int64_pairs",
        user_idx,
        user_idx=user_idx,
        pos_idx=args.pos_idx.long(),
        neg_idx=neg_idx,
        rows=rows,
        count=count,
        user_count=args.users.shape[0],
        item_count=args.items.shape[0],
        item_idx=item_idx,
    )
    return item_idx


def compute_pair_derivatives(
    args: LossArguments, row_weights: Tensor, losses: Tensor, score_terms: Tensor
) -> tuple[Tensor, Tensor]:
    """Fill `losses`. Returns each pair's item, and its derivatives of Σ row_weights · losses."""
    user_idx = args.user_idx.long().contiguous()
    item_idx, k = _pack_item_indices(args, user_idx), args.get_curvature()
    scores = native.new_empty(row_weights, item_idx.shape)
    derivatives = None if args.score == "dot" else native.new_empty(row_weights, (3, *scores.shape))
    pairs = {"user_idx": user_idx, "item_idx": item_idx}
    score_pairs(args.users, args.items, scores, args.score, k, derivatives, **pairs)
    args.compute_losses(
        (scores, scores[:, 1:]), (item_idx, item_idx[:, 1:]), row_weights, losses, score_terms
    )
    return item_idx, scores[None] if derivatives is None else derivatives.mul_(scores)


def compute_row_gradients(
    args: LossArguments,
    user_rows: Tensor,
    item_idx: Tensor,
    derivatives: Tensor,
    out: Tensor | None = None,
) -> Tensor:
    """The gradient of `user_rows`, which holds each row's user embedding."""
    items = args.items
    offsets = torch.arange(0, item_idx.numel() + 1, item_idx.shape[1], device=items.device)
    arrays = offsets, item_idx.view(-1), derivatives[0]
    if args.score == "dot":
        return multiply_csr(arrays, items, out=out)
    out = multiply_csr(arrays, items, out=out, addend=user_rows, addend_terms=derivatives[1])
    terms, k = (derivatives[0], derivatives[1]), args.get_curvature()
    add_near_gradients(out, user_rows, items, terms, args.score, k, columns=item_idx)
    return out


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    args = LossArguments(*arguments)
    check_tangent_rows(args.users, args.items, args.score, args.get_curvature())
    row_weights = args.compute_row_weights()
    losses = native.new_empty(row_weights, row_weights.shape)
    score_terms = native.new_empty(row_weights, args.get_score_terms_spec()[0])
    saved = compute_pair_derivatives(args, row_weights, losses, score_terms)
    return args.reduce_losses(losses, row_weights), *saved, score_terms


def _should_scatter(users: Tensor, items: Tensor, pair_count: int) -> bool:
    """Whether one loop over the pairs is supported, and faster than grouping them by row."""
    backend = native.get_backend(users)
    max_pairs = min(
        backend.get_threshold(cpu=_MAX_SCATTERED_PAIRS, cuda=0),
        _MAX_SCATTERED_PAIRS_PER_ROW * min(users.shape[0], items.shape[0]),
    )
    return not backend.is_cuda and users.itemsize > 2 and pair_count <= max_pairs


def _scatter_gradients(
    args: LossArguments, user_idx: Tensor, item_idx: Tensor, derivatives: Tensor
) -> list[Tensor]:
    users, items = native.as_matrix(args.users), native.as_matrix(args.items)
    grad_users, grad_items = (native.new_empty(x, x.shape) for x in (users, items))
    terms = {"cross": derivatives}
    if args.score != "dot":
        terms = dict(zip(("cross", "user_own", "item_own"), derivatives, strict=True))
    native.launch_kernel(
        "scatter_pairs",
        users,
        users=users,
        items=items,
        user_idx=user_idx,
        item_idx=item_idx,
        rows=item_idx.shape[0],
        columns=item_idx.shape[1],
        user_count=users.shape[0],
        item_count=items.shape[0],
        width=users.shape[1],
        grad_users=grad_users,
        grad_items=grad_items,
        **terms,
    )
    if args.score != "dot":
        cross, user_own, item_own = terms.values()
        settings = args.score, args.get_curvature()
        pattern = {"columns": item_idx, "row_indices": user_idx}
        add_near_gradients(grad_users, users, items, (cross, user_own), *settings, **pattern)
        add_near_gradients(
            grad_items, items, users, (cross, item_own), *settings, transposed=True, **pattern
        )
    return [grad_users, grad_items]


def _multiply_gradients(
    args: LossArguments, user_idx: Tensor, item_idx: Tensor, derivatives: Tensor
) -> list[Tensor]:
    users, items, is_dot = args.users, args.items, args.score == "dot"
    user_rows = users[:0] if is_dot else users.index_select(0, user_idx)
    grad_user_rows = compute_row_gradients(args, user_rows, item_idx, derivatives)
    by_item = transpose_csr(item_idx, items.shape[0], *derivatives[::2], labels=user_idx)
    if is_dot:
        grad_items = multiply_csr(by_item, users)
    else:
        offsets, columns, cross, item_own = by_item
        grad_items = multiply_csr(by_item[:3], users, addend=items, addend_terms=item_own)
        settings, pattern = (
            (args.score, args.get_curvature()),
            {"offsets": offsets, "columns": columns},
        )
        add_near_gradients(grad_items, items, users, (cross, item_own), *settings, **pattern)
    return [scatter_add_rows(grad_user_rows, user_idx, users.shape[0]), grad_items]


def _compute_gradients(grad: Tensor, *arguments: Any) -> list[Tensor]:
    args, (item_idx, derivatives, score_terms) = LossArguments(*arguments[:-3]), arguments[-3:]
    derivatives = derivatives * (grad[:, None] if grad.dim() else grad)
    user_idx = check_user_indices(args)
    item_idx = checks.check_index_range("the saved indices", item_idx, args.items.shape[0])
    wide_args = args
    if args.k_tensor is not None:  # its gradient comes from those of the tables, and cancels
        wide_args = args._replace(users=upcast_half(args.users), items=upcast_half(args.items))
    is_scattered = _should_scatter(wide_args.users, args.items, item_idx.numel())
    compute = _scatter_gradients if is_scattered else _multiply_gradients
    gradients = compute(wide_args, user_idx, item_idx, derivatives)
    return args.complete_gradients(grad, score_terms, gradients)


own_loss = define_fused_op(
    "own_loss",
    SIGNATURE,
    check=check_arguments,
    output_specs=_get_output_specs,
    forward=_forward,
    gradients=_compute_gradients,
    differentiable=DIFFERENTIABLE,
    reference=run_reference,
    saved_count=3,
)
