"""Sparse × dense products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hyperrec_kernels._core import checks
from hyperrec_kernels._core.dtypes import get_compute_dtype
from hyperrec_kernels._core.library import define_op
from hyperrec_kernels.ops.sddmm.pattern import check_transposable
from hyperrec_kernels.ops.sddmm.products import compute_values_gradient, multiply_with_values
from hyperrec_kernels.ops.spmm.csr_products import CsrArrays, multiply_csr
from hyperrec_kernels.reference import sparse as reference
from hyperrec_kernels.sparse import Sparse, SparseMatrix, get_arrays, has_own_dtype, view_csr
from hyperrec_kernels.sparse.grouping import transpose_csr

CSR_SCHEMA = "Tensor offsets, Tensor columns, Tensor values"
TRANSPOSE_SCHEMA = (
    "Tensor? transposed_offsets, Tensor? transposed_columns, Tensor? transposed_values"
)
StoredTranspose = Sequence[Tensor | None]  # the arrays of a matrix's transpose, if they are stored
NOT_STORED = None, None, None


def spmm(a: Sparse, x: Tensor, *, values: Tensor | None = None) -> Tensor:
    """`a @ x` for a sparse (M, N) and a dense (N, d), differentiable in `x` and in `a`'s values.

    `values`, (E,), replace those of `a`, by row and then by column, and are differentiable too.
    With heads, (E, H) values and an (N, H, p) `x` give (M, H, p).

    Wrap a matrix that is used more than once in `SparseMatrix`, which keeps the transpose that
    the backward pass needs.
    """
    if values is not None:
        return multiply_with_values(a, x, values)
    arrays, stored = read_operands(a, x)
    return spmm_op(*arrays, x, *stored)


def read_operands(a: Sparse, x: Tensor) -> tuple[CsrArrays, StoredTranspose]:
    """The CSR arrays of `a`, checked against `x`, and those of its transpose if stored."""
    checks.check_floating_dtype(x=x)
    stored: StoredTranspose = NOT_STORED
    if isinstance(a, SparseMatrix):
        (offsets, columns, values, *stored), shape = get_arrays(a), a.shape
    else:
        size = x.shape[0] if x.dim() else 0
        offsets, columns, values, shape = view_csr(a, (size, size), x.device, get_compute_dtype(x))
    checks.check_shape("x", x, shape[1], "d")
    if values.dtype != x.dtype and not has_own_dtype(a):
        values = values.to(get_compute_dtype(x))
    return (offsets, columns, values), stored


def check_csr_arrays(offsets: Tensor, columns: Tensor, values: Tensor, x: Tensor) -> CsrArrays:
    """The arrays as the kernel takes them. It checks the indices themselves as it reads them."""
    checks.check_floating_dtype(x=x)
    checks.check_weight_dtype("x", x, a=values)
    checks.check_shape("x", x, "N", "d")
    offsets, columns = checks.check_csr_indices(
        x, offsets, columns, checks.check_count("the rows of x", x.shape[0])
    )
    checks.check_shape("values", values, columns.shape[0])
    return offsets, columns, values.contiguous()


def _transpose(offsets: Tensor, columns: Tensor, values: Tensor, size: int) -> CsrArrays:
    checks.check_floating_dtype(values=values)
    offsets, columns = checks.check_csr_indices(
        values, offsets, columns, checks.check_count("size", size)
    )
    checks.check_shape("values", values, columns.shape[0])
    check_transposable(offsets, columns, size)
    return transpose_csr(columns, size, values, offsets=offsets)


# An op, so that backward passes can be traced.
_transpose_op = define_op(
    f"csr_transpose({CSR_SCHEMA}, SymInt size) -> (Tensor, Tensor, Tensor)",
    _transpose,
    lambda offsets, columns, values, size: (
        offsets.new_empty(size + 1, dtype=torch.int64),
        columns.new_empty(columns.shape, dtype=torch.int32),
        values.new_empty(values.shape),
    ),
    autocast=False,
)


def get_transpose(arrays: CsrArrays, size: int, stored: StoredTranspose) -> CsrArrays:
    if stored[0] is not None and stored[1] is not None and stored[2] is not None:
        return stored[0], stored[1], stored[2].to(arrays[2].dtype)
    return _transpose_op(*arrays, size)


def _backward(
    grad: Tensor,
    needs: Sequence[bool],
    offsets: Tensor,
    columns: Tensor,
    values: Tensor,
    x: Tensor,
    *stored: Tensor | None,
) -> dict[int, Tensor | None]:
    gradients: dict[int, Tensor | None] = {}
    if needs[2]:
        gradients[2] = compute_values_gradient(grad, x, offsets, columns).to(values.dtype)
    if needs[3]:
        arrays = get_transpose((offsets, columns, values), x.shape[0], stored)
        gradients[3] = spmm_op(*arrays, grad, *NOT_STORED)
    return gradients


spmm_op = define_op(
    f"spmm({CSR_SCHEMA}, Tensor x, {TRANSPOSE_SCHEMA}) -> Tensor",
    lambda offsets, columns, values, x, *_: multiply_csr(
        check_csr_arrays(offsets, columns, values, x), x
    ),
    lambda offsets, columns, values, x, *_: x.new_empty(offsets.shape[0] - 1, x.shape[1]),
    backward=_backward,
    reference=lambda *arguments: reference.multiply_csr(*arguments[:4]),
    check=lambda *arguments: check_csr_arrays(*arguments[:4]),
)
