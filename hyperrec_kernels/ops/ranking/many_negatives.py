"""The ranking loss on the CPU when the rows' own negatives far outnumber the items.

Each block of rows is scored and accumulated into the gradients while it is in cache. So the
forward pass also computes the gradients, and the pairs are never sorted by item.
"""

from typing import Any

import torch
from torch import Tensor

from hyperrec_kernels._core import native
from hyperrec_kernels._core.dtypes import get_compute_dtype
from hyperrec_kernels._core.library import OutputSpecs, define_fused_op
from hyperrec_kernels.ops.ranking import own_negatives
from hyperrec_kernels.ops.ranking.arguments import (
    DIFFERENTIABLE,
    SIGNATURE,
    LossArguments,
    run_reference,
)
from hyperrec_kernels.ops.ranking.scores import add_near_gradients, check_tangent_rows
from hyperrec_kernels.ops.spmm.csr_products import scatter_add_rows

_MIN_PAIRS = 2048  # below this, the calls for each block cost more than the pairs
_MIN_NEGATIVES_PER_ROW = 8
_MIN_PAIRS_PER_ITEM = 4
_MAX_PAIRS_PER_ITEM = 4096  # above this, float32 accumulation exceeds the gradient tolerance


def _is_supported(users: Tensor, reduction: str) -> bool:
    is_cpu = users.is_cpu and not native.get_backend(users).is_cuda
    is_full_precision = users.dtype == get_compute_dtype(users) or torch.is_autocast_enabled("cpu")
    return is_cpu and is_full_precision and reduction != "none"


def is_applicable(users: Tensor, items: Tensor, neg_idx: Tensor, reduction: str) -> bool:
    """Whether this algorithm is supported, and faster than `own_negatives`, for these arguments."""
    if not _is_supported(users, reduction) or neg_idx.dim() != 2 or items.dim() != 2:
        return False
    min_pairs = max(_MIN_PAIRS_PER_ITEM * len(items), _MIN_PAIRS)
    max_pairs = _MAX_PAIRS_PER_ITEM * len(items)
    return neg_idx.shape[1] >= _MIN_NEGATIVES_PER_ROW and min_pairs <= neg_idx.numel() <= max_pairs


def _check_arguments(*arguments: Any) -> LossArguments:
    args = own_negatives.check_arguments(*arguments)
    if not _is_supported(args.users, args.reduction):
        raise ValueError("many_loss needs float32 or float64 tables on the CPU, and a reduction")
    return args


def _get_output_specs(*arguments: Any) -> OutputSpecs:
    """The result; then its gradients in each row's user and in the items, and score terms."""
    args = LossArguments(*arguments)
    rows = args.user_idx.shape[0], args.users.shape[1]
    return [
        args.get_result_spec(),
        (rows, args.users.dtype),
        (args.items.shape, args.users.dtype),
        args.get_score_terms_spec(),
    ]


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    args = LossArguments(*arguments)
    k = args.get_curvature()
    check_tangent_rows(args.users, args.items, args.score, k)
    score_terms = native.new_empty(args.users, *args.get_score_terms_spec())
    row_weights = args.compute_row_weights()
    user_rows = args.users.index_select(0, own_negatives.check_user_indices(args))
    losses, grad_user_rows = (native.new_empty(x, x.shape) for x in (row_weights, user_rows))
    grad_items = native.new_empty(args.items, args.items.shape).zero_()
    # For each item, the coefficient of the item's own row in its gradient.
    norm_terms = args.items.new_zeros(len(args.items), 1)
    count = 1 + args.neg_idx.shape[1:].numel()
    block = max(native.get_backend(norm_terms).get_threshold(cpu=2**19, cuda=0) // count, 1)
    for start in range(0, len(row_weights), block):
        chunk = slice(start, start + block)
        rows = args._replace(
            **{n: getattr(args, n)[chunk] for n in ("user_idx", "pos_idx", "neg_idx")}
        )
        item_idx, derivatives = own_negatives.compute_pair_derivatives(
            rows, row_weights[chunk], losses[chunk], score_terms[chunk]
        )
        own_negatives.compute_row_gradients(
            args, user_rows[chunk], item_idx, derivatives, grad_user_rows[chunk]
        )
        native.launch_kernel(
            "transposed_product",
            norm_terms,
            columns=item_idx,
            values=derivatives[0],
            terms=derivatives[2] if len(derivatives) > 1 else None,
            x=user_rows[chunk],
            rows=len(item_idx),
            count=count,
            size=len(norm_terms),
            width=user_rows.shape[1],
            out=grad_items,
            sums=norm_terms,
        )
        terms, pattern = (
            (derivatives[0], derivatives[-1]),
            {"columns": item_idx, "transposed": True},
        )
        add_near_gradients(
            grad_items, args.items, user_rows[chunk], terms, args.score, k, **pattern
        )
    if args.score != "dot":
        grad_items.addcmul_(norm_terms, args.items)
    return args.reduce_losses(losses, row_weights), grad_user_rows, grad_items, score_terms


def _compute_gradients(grad: Tensor, *arguments: Any) -> list[Tensor]:
    args = LossArguments(*arguments[:-3])
    grad_user_rows, grad_items, score_terms = arguments[-3:]
    grad_users = scatter_add_rows(
        grad_user_rows, own_negatives.check_user_indices(args), len(args.users), scale=grad
    )
    grad_items = torch.mul(grad_items, grad, out=native.new_empty(grad, grad_items.shape))
    return args.complete_gradients(grad, score_terms, [grad_users, grad_items])


many_loss = define_fused_op(
    "many_loss",
    SIGNATURE,
    check=_check_arguments,
    output_specs=_get_output_specs,
    forward=_forward,
    gradients=_compute_gradients,
    differentiable=DIFFERENTIABLE,
    reference=run_reference,
    saved_count=3,
)
