"""The loss of whole-graph training on every edge; see `EdgeLoss` in csrc/sddmm/kernel.h.

The forward pass also gives the gradients of the users and the offsets, and each edge's weight. The
backward pass is one sparse product for the items.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.dtypes import get_compute_dtype, get_widest_dtype, upcast_half
from hyperrec_kernels._core.library import OutputSpecs, define_fused_op
from hyperrec_kernels._core.reductions import sum_reproducibly
from hyperrec_kernels.ops.ranking.scores import check_tables, check_tangent_rows
from hyperrec_kernels.ops.sddmm.pattern import build_pattern_fields, check_pattern
from hyperrec_kernels.ops.sddmm.products import gather_values
from hyperrec_kernels.ops.spmm.csr_products import get_segment_size, multiply_csr
from hyperrec_kernels.reference import ranking as reference
from hyperrec_kernels.sparse import SparseMatrix, get_pattern_arrays

_SCORES = ("dot", "lorentz", "lorentz_sq")
# A segment's row of the workspace also holds two sums, and is padded to keep 16-byte packs aligned.
_SEGMENT_PADDING = 8


def compute_edge_loss(
    interactions: SparseMatrix,
    users: Tensor,
    items: Tensor,
    user_offsets: Tensor,
    *,
    score: str,
    temperature: Tensor | float,
    curvature_k: float = 1.0,
    factors: Tensor | None = None,
) -> Tensor:
    """`Σ softplus(user_offsets[u] - score(u, i) / temperature)` over the stored entries (u, i).

    `factors`, one constant for each entry in CSR order, multiply the terms.

    It is differentiable in `users`, `items` and `user_offsets`, and float32 for 16-bit tables. A
    tensor `temperature` is read on the device. The Lorentz scores read the rows as tangents at the
    origin and use the law of cosines, so for rows at radii r and s, cosh(distance) has an error of
    about ε·cosh(r)·cosh(s). A distance within that error counts as 0. In float32 the loss is not
    finite once r + s passes about 88.
    """
    if not isinstance(interactions, SparseMatrix):
        raise TypeError(f"interactions must be a SparseMatrix, got {type(interactions).__name__}")
    checks.check_dense_tensors(users=users, items=items, user_offsets=user_offsets)
    checks.check_shape("items", items, interactions.shape[1], "d")
    checks.check_numbers(curvature_k=curvature_k)
    temperature_tensor = None
    if not isinstance(temperature, Tensor):
        checks.check_numbers(temperature=temperature)
    elif temperature.numel() != 1:
        raise ValueError(f"temperature must be one number, got shape {tuple(temperature.shape)}")
    elif temperature.requires_grad:
        raise ValueError("temperature must be a constant, got a tensor that requires a gradient")
    else:
        temperature_tensor = temperature.reshape(()).to(get_compute_dtype(users))
        temperature = 1.0
    if factors is not None:
        factors = factors.detach().to(get_compute_dtype(users))
    settings = score, temperature, temperature_tensor, curvature_k, factors
    return _edge_loss_op(users, items, user_offsets, *get_pattern_arrays(interactions), *settings)


class _Arguments(NamedTuple):
    users: Tensor
    items: Tensor
    user_offsets: Tensor
    offsets: Tensor
    columns: Tensor
    transposed_offsets: Tensor
    transposed_columns: Tensor
    transposed_order: Tensor
    score: str
    temperature: float
    temperature_tensor: Tensor | None  # overrides `temperature`
    k: float
    factors: Tensor | None

    def get_temperature(self) -> Tensor | float:
        return self.temperature if self.temperature_tensor is None else self.temperature_tensor


def _check_arguments(*arguments: Any) -> _Arguments:
    args = _Arguments(*arguments)
    users, temperature = args.users, args.temperature_tensor
    check_tables(users, args.items)
    checks.check_count("the width of users", users.shape[1], 1)
    offsets, columns = check_pattern(users, args.offsets, args.columns, args.items.shape[0])
    checks.check_shape("users", users, offsets.shape[0] - 1, "d")
    checks.check_weight_dtype("users", users, user_offsets=args.user_offsets)
    checks.check_shape("user_offsets", args.user_offsets, users.shape[0])
    checks.check_choice("score", args.score, _SCORES)
    checks.check_positive("curvature_k", args.k)
    checks.check_positive("temperature", args.temperature)
    if temperature is not None:
        checks.check_tensor_spec("temperature", temperature, (), get_compute_dtype(users), users)
        if temperature.is_cpu and checks.can_read_values.get():  # a GPU would make the host wait
            checks.check_positive("temperature", temperature.item())
    if args.factors is not None:
        shape = tuple(columns.shape)
        checks.check_tensor_spec("factors", args.factors, shape, get_compute_dtype(users), users)
    return args._replace(offsets=offsets, columns=columns)


def _get_output_specs(*arguments: Any) -> OutputSpecs:
    """The loss; then the gradients of the users and the offsets, and the edges' weights."""
    args = _Arguments(*arguments)
    weights = args.columns.shape[0], 1 if args.score == "dot" else 2
    shapes = (), args.users.shape, args.user_offsets.shape, weights
    return [(shape, get_compute_dtype(args.users)) for shape in shapes]


def _compute_radial_terms(table: Tensor, k: float) -> Tensor:
    norms = torch.linalg.vector_norm(table, dim=1, dtype=get_compute_dtype(table))
    out = native.new_empty(norms, (len(norms), 3))
    native.launch_kernel("radial_terms", norms, norms=norms, rows=len(norms), k=k, out=out)
    return out


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    args = _Arguments(*arguments)
    users, items = native.as_matrix(args.users), native.as_matrix(args.items)
    check_tangent_rows(users, items, args.score, args.k)
    grad_users, grad_offsets, weights = (
        native.new_empty(users, *spec) for spec in _get_output_specs(*args)[1:]
    )
    losses = native.new_empty(grad_offsets, grad_offsets.shape)
    width, segment_size = users.shape[1], get_segment_size(users)
    segment_count = len(weights) // segment_size if native.get_backend(users).is_cuda else 0
    is_lorentz = args.score != "dot"
    native.launch_kernel(
        "edge_loss",
        users,
        **build_pattern_fields(args.offsets, args.columns, len(items)),
        score=native.ENUMS["Score"][args.score],
        k=args.k,
        temperature=args.get_temperature(),
        users=users,
        items=items,
        width=width,
        user_offsets=upcast_half(args.user_offsets).contiguous(),
        factors=None if args.factors is None else args.factors.contiguous(),
        user_terms=_compute_radial_terms(users, args.k) if is_lorentz else None,
        item_terms=_compute_radial_terms(items, args.k) if is_lorentz else None,
        losses=losses,
        grad_offsets=grad_offsets,
        grad_users=grad_users,
        weights=weights,
        segment_size=segment_size,
        segment_sums=native.new_empty(losses, (segment_count, width + _SEGMENT_PADDING)),
    )
    return sum_reproducibly(losses), grad_users, grad_offsets, weights


def _compute_gradients(grad: Tensor, *arguments: Any) -> list[Tensor]:
    args = _Arguments(*arguments[:-3])
    users, items, (grad_users, grad_offsets, weights) = args.users, args.items, arguments[-3:]
    transpose = check_pattern(users, args.transposed_offsets, args.transposed_columns, len(users))
    checks.check_shape("transposed_offsets", transpose[0], len(items) + 1)
    checks.check_shape("transposed_columns", transpose[1], len(weights))
    cross, *own = gather_values(weights, args.transposed_order, grad)
    addends: dict[str, Any] = {"addend": items, "addend_terms": own[0]} if own else {}
    return [
        torch.mul(grad_users, grad, out=native.new_empty(users, users.shape)),
        multiply_csr((*transpose, cross), users, **addends),
        (grad_offsets * grad).to(args.user_offsets.dtype),
    ]


def _run_reference(*arguments: Any) -> Tensor:
    args = _Arguments(*arguments)
    # The Lorentz formulas of the reference lose digits in float32.
    dtype = args.users.dtype if args.score == "dot" else get_widest_dtype(args.users)
    users, items, offsets = (x.to(dtype) for x in (args.users, args.items, args.user_offsets))
    settings = args.score, args.get_temperature(), args.k, args.factors
    loss = reference.sum_edge_losses(args.offsets, args.columns, users, items, offsets, *settings)
    return loss.to(args.users.dtype)


_edge_loss_op = define_fused_op(
    "edge_loss",
    "Tensor users, Tensor items, Tensor user_offsets, Tensor offsets, Tensor columns, "
    "Tensor transposed_offsets, Tensor transposed_columns, Tensor transposed_order, "
    "str score, float temperature, Tensor? temperature_tensor, float k, Tensor? factors",
    check=_check_arguments,
    output_specs=_get_output_specs,
    forward=_forward,
    gradients=_compute_gradients,
    differentiable=[0, 1, 2],
    reference=_run_reference,
    saved_count=3,
)
