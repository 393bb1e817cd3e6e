"""SHT's solidity labels and their loss, Eq. 10–12, with no edges × d temporary."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.dtypes import get_compute_dtype, get_widest_dtype, upcast_half
from hyperrec_kernels._core.library import OutputSpecs, define_fused_op
from hyperrec_kernels._core.reductions import sum_reproducibly
from hyperrec_kernels.ops.hyperedge.dense import project, sum_products
from hyperrec_kernels.ops.ranking.scores import check_edges, score_pairs
from hyperrec_kernels.ops.spmm.csr_products import multiply_csr
from hyperrec_kernels.reference import solidity as reference
from hyperrec_kernels.sparse.grouping import transpose_csr

_MAX_SCATTER_WIDTH = 16
_MAX_SCATTER_SIZE = 2**18  # for wider tables: (rows + edges) × width


def solidity_logits(
    users: Tensor,
    items: Tensor,
    user_idx: checks.Indices,
    item_idx: checks.Indices,
    direction: Tensor,
    slope: float,
) -> Tensor:
    """`leaky_relu(users[user_idx] + items[item_idx], slope) @ direction`, one number an edge."""
    user_idx, item_idx = [checks.convert_indices(x, users) for x in (user_idx, item_idx)]
    checks.check_dense_tensors(users=users, items=items, user_idx=user_idx, item_idx=item_idx)
    checks.check_dense_tensors(direction=direction)
    checks.check_numbers(slope=slope)
    return _logits_op(users, items, user_idx, item_idx, direction, slope)


def _check_logits(
    users: Tensor,
    items: Tensor,
    user_idx: Tensor,
    item_idx: Tensor,
    direction: Tensor,
    slope: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, float]:
    edges = check_edges(users, items, user_idx, item_idx)
    checks.check_floating_dtype(users=users, direction=direction)
    checks.check_shape("direction", direction, users.shape[1])
    return users, items, *edges, direction, slope


def _compute_logits(
    users: Tensor,
    items: Tensor,
    user_idx: Tensor,
    item_idx: Tensor,
    direction: Tensor,
    slope: float,
    out: Tensor | None = None,
) -> Tensor:
    out = native.new_empty(users, user_idx.shape, get_compute_dtype(users)) if out is None else out
    native.launch_kernel(
        "solidity_logits",
        users,
        users=native.as_matrix(users),
        items=native.as_matrix(items),
        user_idx=user_idx,
        item_idx=item_idx,
        direction=upcast_half(direction).contiguous(),
        slope=slope,
        edges=out.shape[0],
        width=users.shape[1],
        out=out,
    )
    return out


def _should_scatter(users: Tensor, items: Tensor, edge_count: int) -> bool:
    """Whether adding each edge into its rows costs less than sorting the edges."""
    backend, (user_count, width) = native.get_backend(users), users.shape
    size = (user_count + items.shape[0] + edge_count) * width
    return not backend.is_cuda and (
        width <= _MAX_SCATTER_WIDTH or size <= _MAX_SCATTER_SIZE // backend.threshold_divisor
    )


def _scatter_logit_gradients(grad: Tensor, *arguments: Any) -> list[Tensor]:
    users, items, user_idx, item_idx, direction, slope = arguments
    gradients = [native.new_empty(users, x.shape) for x in (users, items, direction)]
    native.launch_kernel(
        "solidity_scatter",
        users,
        users=native.as_matrix(users),
        items=native.as_matrix(items),
        user_idx=user_idx,
        item_idx=item_idx,
        user_count=users.shape[0],
        item_count=items.shape[0],
        direction=upcast_half(direction).contiguous(),
        grad=upcast_half(grad).contiguous(),
        slope=slope,
        edges=grad.shape[0],
        width=users.shape[1],
        sums=native.new_empty(users, (users.numel() + items.numel(),), torch.float64),
        grad_users=gradients[0],
        grad_items=gradients[1],
        grad_direction=gradients[2],
    )
    return gradients


def _compute_logit_gradients(grad: Tensor, *arguments: Any) -> list[Tensor]:
    tables, endpoints, (direction, slope) = arguments[:2], arguments[2:4], arguments[4:]
    if _should_scatter(tables[0], tables[1], grad.shape[0]):
        return _scatter_logit_gradients(grad, *arguments)
    gradients = []
    grad_direction = direction.new_zeros(direction.shape, dtype=get_widest_dtype(direction))
    for side, table in enumerate(map(native.as_matrix, tables)):
        arrays = transpose_csr(
            endpoints[side], table.shape[0], upcast_half(grad), labels=endpoints[1 - side]
        )
        # Each node's Σ grad · σ'. Since σ(x) = x σ'(x), they give the direction's gradient too.
        derivatives = multiply_csr(arrays, tables[1 - side], gate=table, slope=slope)
        grad_direction += sum_products(derivatives[:, :0], derivatives * table, biased=True)[0]
        gradients.append(derivatives.mul_(direction))
    return [*gradients, grad_direction.to(direction.dtype)]


_logits_op = define_fused_op(
    "solidity_logits",
    "Tensor users, Tensor items, Tensor user_idx, Tensor item_idx, Tensor direction, float slope",
    check=_check_logits,
    output_specs=lambda users, items, user_idx, *_: [(user_idx.shape, users.dtype)],
    forward=lambda *arguments: _compute_logits(*arguments).to(arguments[0].dtype),
    gradients=_compute_logit_gradients,
    differentiable=[0, 1, 4],
    reference=reference.solidity_logits,
)


def solidity_labels(
    users: Tensor,
    items: Tensor,
    user_idx: Tensor,
    item_idx: Tensor,
    direction: Tensor,
    slope: float,
    bias: Tensor,
    layers: Tensor,
) -> Tensor:
    """The labels that `solidity_loss` compares."""
    user_terms, item_terms = (
        F.leaky_relu(table @ first[:-1] + first[-1], slope) @ second[:-1] + second[-1]
        for table, (first, second) in zip((users, items), layers.unbind(1), strict=True)
    )
    return (
        solidity_logits(user_terms, item_terms, user_idx, item_idx, direction, slope) + bias
    ).sigmoid()


def solidity_loss(users: Tensor, *rest: Any) -> Tensor:
    """`reference.solidity_loss`. Its layers are in float32 even for 16-bit tables."""
    checks.check_floating_dtype(users=users)
    return _loss_op(*(upcast_half(x) if isinstance(x, Tensor) else x for x in (users, *rest)))


class _LossArguments(NamedTuple):
    """The arguments of `solidity_loss`."""

    users: Tensor
    items: Tensor
    user_idx: Tensor
    item_idx: Tensor
    direction: Tensor
    slope: float
    bias: Tensor
    layers: Tensor
    scale: float
    local_users: Tensor | None
    local_items: Tensor | None

    def get_prediction_tables(self) -> tuple[Tensor, Tensor]:
        if self.local_users is None or self.local_items is None:
            return self.users, self.items
        return self.local_users, self.local_items


def _check_loss(*arguments: Any) -> _LossArguments:
    args = _LossArguments(*_check_logits(*arguments[:6]), *arguments[6:])
    dim = args.users.shape[1]
    checks.check_floating_dtype(users=args.users, bias=args.bias, layers=args.layers)
    checks.check_tensor_spec("bias", args.bias, (), get_compute_dtype(args.users), args.users)
    checks.check_shape("layers", args.layers, 2, 2, dim + 1, dim)
    checks.check_shape("user_idx", args.user_idx, args.user_idx.shape[0] // 2 * 2)
    if not args.slope >= 0:
        raise ValueError(f"slope must not be negative, got {args.slope}")
    if (args.local_users is None) != (args.local_items is None):
        raise ValueError("local_users and local_items must be given together, got only one")
    for table, local in zip(args[:2], args.get_prediction_tables(), strict=True):
        checks.check_tensor_spec("a local table", local, table.shape, table.dtype, table)
    return args


def _get_loss_output_specs(users: Tensor, items: Tensor, user_idx: Tensor, *_: Any) -> OutputSpecs:
    """The loss; its derivatives for each edge's prediction and logit; each side's two layers."""
    layers = [(table.shape, users.dtype) for table in (users, items)] * 2
    return [((), users.dtype), ((2, user_idx.shape[0]), users.dtype), *layers]


def _compute_loss(*arguments: Any) -> tuple[Tensor, ...]:
    args = _LossArguments(*arguments)
    first, second = args.layers
    hidden = [project(x, layer, slope=args.slope) for x, layer in zip(args[:2], first, strict=True)]
    terms = [project(hidden[side], second[side]) for side in (0, 1)]
    derivatives = native.new_empty(first, (2, args.user_idx.shape[0]))
    predicted, logits = derivatives
    score_pairs(
        *args.get_prediction_tables(), predicted, user_idx=args.user_idx, item_idx=args.item_idx
    )
    _compute_logits(terms[0], terms[1], *args[2:6], out=logits)
    hinges = native.new_empty(derivatives, (len(logits) // 2,))
    settings = {"bias": args.bias, "scale": args.scale, "pairs": len(hinges)}
    native.launch_kernel(
        "solidity_hinge", derivatives, predicted=predicted, logits=logits, **settings, out=hinges
    )
    return sum_reproducibly(hinges), derivatives, *hidden, *terms


def _compute_loss_gradients(grad: Tensor, *arguments: Any) -> list[Tensor]:
    args, derivatives, hidden, terms = (
        _LossArguments(*arguments[:-5]),
        arguments[-5],
        arguments[-4:-2],
        arguments[-2:],
    )
    (first, second), direction = args.layers, args.direction
    endpoints, prediction_tables = args[2:4], args.get_prediction_tables()
    grad_tables, grad_local_tables, grad_first, side_products = [], [], [], []
    for side, table in enumerate(args[:2]):
        offsets, neighbors, grad_predictions, grad_logits = transpose_csr(
            endpoints[side], len(table), *derivatives, labels=endpoints[1 - side]
        )
        # The gradient of a node's term is `direction` times its Σ grad_logits · σ'.
        gated = {"gate": terms[side], "slope": args.slope, "scale": grad}
        sums = multiply_csr((offsets, neighbors, grad_logits), terms[1 - side], **gated)
        side_products.append(sum_products(hidden[side], sums, biased=True))
        backward_weights = (second[side, :-1] * direction).T
        grad_hidden = project(sums, backward_weights, slope=args.slope, gate=hidden[side])
        grad_first.append(sum_products(table, grad_hidden, biased=True))
        grad_tables.append(project(grad_hidden, first[side, :-1].T, out=sums))
        accumulate = {"addend": sums, "addend_scale": grad.new_ones(()), "out": sums}
        arrays = offsets, neighbors, grad_predictions
        if args.local_users is None:
            multiply_csr(arrays, prediction_tables[1 - side], scale=grad, **accumulate)
        else:
            grad_local_tables.append(multiply_csr(arrays, prediction_tables[1 - side], scale=grad))
    products = torch.stack(side_products)
    grad_direction = (products * second).sum((0, 1))  # since σ(x) = x σ'(x)
    grad_layers = torch.stack([torch.stack(grad_first), products * direction])
    parameter_gradients = grad_direction, grad * sum_reproducibly(derivatives[1]), grad_layers
    return [
        *grad_tables,
        *(x.to(args.users.dtype) for x in parameter_gradients),
        *grad_local_tables,
    ]


_loss_op = define_fused_op(
    "solidity_loss",
    "Tensor users, Tensor items, Tensor user_idx, Tensor item_idx, Tensor direction, float slope, "
    "Tensor bias, Tensor layers, float scale, Tensor? local_users, Tensor? local_items",
    check=_check_loss,
    output_specs=_get_loss_output_specs,
    forward=_compute_loss,
    gradients=_compute_loss_gradients,
    differentiable=[0, 1, 4, 6, 7, 9, 10],
    reference=reference.solidity_loss,
    saved_count=5,
)
