"""`sddmm`, and `spmm` with given values. Each gives the other's gradients; see csrc/sddmm/."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.dtypes import get_compute_dtype, upcast_half
from hyperrec_kernels._core.library import define_op
from hyperrec_kernels.ops.sddmm.pattern import (
    PATTERN_SCHEMA,
    build_pattern_fields,
    check_pattern,
    get_transposed_pattern,
    read_pattern_arguments,
)
from hyperrec_kernels.ops.spmm.csr_products import multiply_csr
from hyperrec_kernels.reference import sparse as reference
from hyperrec_kernels.sparse import Sparse, SparseMatrix, get_pattern_arrays


def sddmm(a: Sparse, left: Tensor, right: Tensor) -> Tensor:
    """`left[i] · right[j]` for each edge (i, j) of a sparse (M, N), differentiable in both tables.

    (M, d) and (N, d) give (E,). With heads, (M, H, p) and (N, H, p) give (E, H). The edges are the
    stored entries of `a`, by row and then by column, and its values are ignored.
    """
    checks.check_dense_tensors(left=left, right=right)
    _check_table("left", left)
    _check_table("right", right)
    pattern, shape = read_pattern_arguments(a, (left.shape[0], right.shape[0]), left.device)
    checks.check_shape("right", right, shape[1], *left.shape[1:])
    return _sddmm_op(left, right, *pattern)


def multiply_with_values(a: Sparse, x: Tensor, values: Tensor) -> Tensor:
    """`spmm(a, x, values=values)`."""
    checks.check_dense_tensors(x=x, values=values)
    _check_table("x", x)
    pattern, shape = read_pattern_arguments(a, (x.shape[0], x.shape[0]), x.device)
    checks.check_shape("x", x, shape[1], *x.shape[1:])
    return _spmm_op(x, values, *pattern)


def multiply_transposed(a: SparseMatrix, x: Tensor, values: Tensor) -> Tensor:
    """`spmm(a.T, x, values=...)` for `values` in the order of the edges of `a` itself."""
    offsets, columns, transposed_offsets, transposed_columns, order = get_pattern_arrays(a)
    checks.check_dense_tensors(x=x, values=values)
    return _transposed_op(
        x, values, offsets, columns, transposed_offsets, transposed_columns, order
    )


def gather_values(values: Tensor, order: Tensor, scale: Tensor | float = 1.0) -> Tensor:
    """`scale · values[order].T` for (E,) or (E, H) values: a contiguous row for each head."""
    values, heads = upcast_half(values).contiguous(), values.shape[1:].numel()
    out = native.new_empty(values, (heads, values.shape[0]))
    native.launch_kernel(
        "gather_values",
        values,
        values=values,
        order=_check_order(order, values),
        nonzeros=values.shape[0],
        heads=heads,
        scale=scale,
        out=out,
    )
    return out


def _check_order(order: Tensor, values: Tensor) -> Tensor:
    checks.check_tensor_spec("transposed_order", order, values.shape[:1], torch.int32, values)
    return order.contiguous()


def _check_table(name: str, table: Tensor) -> None:
    if table.dim() not in (2, 3):
        raise ValueError(
            f"{name} must have shape (rows, d) or (rows, heads, p), got {tuple(table.shape)}"
        )


def _check_sddmm(
    left: Tensor, right: Tensor, offsets: Tensor, columns: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    checks.check_floating_dtype(left=left, right=right)
    _check_table("left", left)
    checks.check_shape("right", right, "N", *left.shape[1:])
    offsets, columns = check_pattern(left, offsets, columns, right.shape[0])
    checks.check_shape("left", left, offsets.shape[0] - 1, *left.shape[1:])
    return offsets, columns


def _check_spmm(
    x: Tensor, values: Tensor, offsets: Tensor, columns: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    checks.check_floating_dtype(x=x)
    checks.check_weight_dtype("x", x, values=values)
    _check_table("x", x)
    offsets, columns = check_pattern(x, offsets, columns, x.shape[0])
    checks.check_shape("values", values, columns.shape[0], *x.shape[1:-1])
    return offsets, columns


def _compute_dots(left: Tensor, right: Tensor, offsets: Tensor, columns: Tensor) -> Tensor:
    offsets, columns = _check_sddmm(left, right, offsets, columns)
    out = native.new_empty(left, (columns.shape[0], *left.shape[1:-1]), get_compute_dtype(left))
    native.launch_kernel(
        "sddmm",
        left,
        **build_pattern_fields(offsets, columns, right.shape[0]),
        left=native.as_matrix(left.flatten(1)),
        right=native.as_matrix(right.flatten(1)),
        heads=left.shape[1:-1].numel(),
        width=left.shape[-1],
        out=out,
    )
    return out


def _multiply_heads(
    x: Tensor, values: Tensor, offsets: Tensor, columns: Tensor, order: Tensor | None = None
) -> Tensor:
    """The sparse product of each head, with the values `values[order]`."""
    offsets, columns = _check_spmm(x, values, offsets, columns)
    heads, values = x.shape[1:-1].numel(), upcast_half(values).contiguous()
    out = native.new_empty(x, (offsets.shape[0] - 1, *x.shape[1:]))
    options: dict[str, Any] = {}
    if heads != 1:
        order = None if order is None else _check_order(order, values)
        options = {"heads": heads, "value_order": order}
    elif order is not None:
        values = gather_values(values, order)
    if heads > 0:
        multiply_csr((offsets, columns, values), x.flatten(1), out=out.flatten(1), **options)
    return out


def _create_fake_dots(left: Tensor, right: Tensor, offsets: Tensor, columns: Tensor) -> Tensor:
    return left.new_empty((columns.shape[0], *left.shape[1:-1]), dtype=get_compute_dtype(left))


def _create_fake_product(x: Tensor, values: Tensor, offsets: Tensor, *_: object) -> Tensor:
    return x.new_empty((offsets.shape[0] - 1, *x.shape[1:]))


# The two products for backward passes, which need no gradients of their own. The first keeps the
# compute dtype, since the values beside a 16-bit table may be float32.
compute_values_gradient = define_op(
    "spmm_values_backward(Tensor grad, Tensor x, Tensor offsets, Tensor columns) -> Tensor",
    _compute_dots,
    _create_fake_dots,
    autocast=False,
)
_compute_table_gradient = define_op(
    "sddmm_backward(Tensor x, Tensor values, Tensor offsets, Tensor columns, Tensor? order) "
    "-> Tensor",
    _multiply_heads,
    _create_fake_product,
    autocast=False,
)


def _backward_sddmm(
    grad: Tensor, needs: Sequence[bool], left: Tensor, right: Tensor, *pattern: Any
) -> dict[int, Tensor | None]:
    gradients: dict[int, Tensor | None] = {}
    if needs[0]:
        gradients[0] = _compute_table_gradient(right, grad, *pattern[:2], None)
    if needs[1]:
        transpose = get_transposed_pattern(pattern, right.shape[0])
        gradients[1] = _compute_table_gradient(left, grad, *transpose)
    return gradients


def _backward_spmm(
    grad: Tensor, needs: Sequence[bool], x: Tensor, values: Tensor, *pattern: Any
) -> dict[int, Tensor | None]:
    gradients: dict[int, Tensor | None] = {}
    if needs[1]:
        gradients[1] = compute_values_gradient(grad, x, *pattern[:2]).to(values.dtype)
    if needs[0]:
        transpose = get_transposed_pattern(pattern, x.shape[0])
        gradients[0] = _compute_table_gradient(grad, values, *transpose)
    return gradients


def _check_transposed(x: Tensor, values: Tensor, *pattern: Tensor) -> None:
    _check_spmm(x, values, *pattern[2:4])
    checks.check_shape("x", x, pattern[0].numel() - 1, *x.shape[1:])


def _multiply_by_transpose(x: Tensor, values: Tensor, *pattern: Tensor) -> Tensor:
    _check_transposed(x, values, *pattern)
    return _multiply_heads(x, values, *pattern[2:])


def _backward_transposed(
    grad: Tensor, needs: Sequence[bool], x: Tensor, values: Tensor, *pattern: Tensor
) -> dict[int, Tensor | None]:
    gradients: dict[int, Tensor | None] = {}
    if needs[1]:
        gradients[1] = compute_values_gradient(x, grad, *pattern[:2]).to(values.dtype)
    if needs[0]:
        gradients[0] = _compute_table_gradient(grad, values, *pattern[:2], None)
    return gradients


_sddmm_op = define_op(
    f"sddmm(Tensor left, Tensor right, {PATTERN_SCHEMA}) -> Tensor",
    lambda *arguments: _compute_dots(*arguments[:4]).to(arguments[0].dtype),
    lambda *arguments: _create_fake_dots(*arguments[:4]).to(arguments[0].dtype),
    backward=_backward_sddmm,
    reference=lambda left, right, offsets, columns, *_: reference.compute_edge_dots(
        offsets, columns, left, right
    ),
    check=_check_sddmm,
)
_spmm_op = define_op(
    f"spmm_values(Tensor x, Tensor values, {PATTERN_SCHEMA}) -> Tensor",
    lambda *arguments: _multiply_heads(*arguments[:4]),
    _create_fake_product,
    backward=_backward_spmm,
    reference=lambda x, values, offsets, columns, *_: reference.multiply_csr(
        offsets, columns, values, x
    ),
    check=_check_spmm,
)
_transposed_op = define_op(
    f"spmm_transposed(Tensor x, Tensor values, {PATTERN_SCHEMA.replace('?', '')}) -> Tensor",
    _multiply_by_transpose,
    lambda x, values, *pattern: _create_fake_product(x, values, pattern[2]),
    backward=_backward_transposed,
    reference=lambda x, values, *pattern: reference.multiply_csr(
        pattern[2], pattern[3], values.index_select(0, pattern[4]), x
    ),
    check=_check_transposed,
)
