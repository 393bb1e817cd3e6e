"""Products of small matrices whose bits do not depend on the thread count."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.dtypes import STORAGE_DTYPES
from hyperrec_kernels._core.library import define_op


def multiply_matrices(*factors: Tensor) -> Tensor:
    """The product, from the left, of float32 or float64 matrices or of equal stacks of them."""
    out, *rest = factors
    for factor in rest:
        out = _product_op(out, factor)
    return out


def multiply_without_autograd(*factors: Tensor) -> Tensor:
    """The product of matrices, for use inside an op."""
    return functools.reduce(_multiply, factors)


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    has_valid_dtype = left.dtype == right.dtype and left.dtype in STORAGE_DTYPES[:2]
    has_valid_shape = (
        left.dim() in (2, 3) and (*left.shape[:-2], left.shape[-1]) == right.shape[:-1]
    )
    if not (has_valid_dtype and has_valid_shape):
        actual = " and ".join(f"{x.dtype} {tuple(x.shape)}" for x in (left, right))
        raise ValueError(
            f"left and right must be float matrices of compatible shapes, got {actual}"
        )
    checks.check_same_device(left, "right", right)
    (*batch, rows, depth), width = left.shape, right.shape[-1]
    out = left.new_empty((*batch, rows, width))
    if native.get_backend(left).is_cuda:
        return torch.matmul(left, right, out=out)  # with `out`, autocast does not apply
    left = left if 1 in left.stride()[-2:] else left.contiguous()
    sizes = {"batch": batch[0] if batch else 1, "rows": rows, "depth": depth, "width": width}
    native.launch_kernel("product", out, left=left, right=right, **sizes, out=out)
    return out


def _transpose(x: Tensor) -> Tensor:
    return x.transpose(-2, -1)  # unlike mT, an IndexError for a vector


def _backward(
    grad: Tensor, needs: Sequence[bool], left: Tensor, right: Tensor
) -> dict[int, Tensor | None]:
    return dict(enumerate(_backward_op(grad, left, right)))


_backward_op = define_op(
    "product_backward(Tensor grad, Tensor left, Tensor right) -> (Tensor, Tensor)",
    lambda grad, left, right: (
        _multiply(grad, _transpose(right)),
        _multiply(_transpose(left), grad),
    ),
    lambda grad, left, right: (left.new_empty(left.shape), right.new_empty(right.shape)),
    autocast=False,
)
_product_op = define_op(
    "product(Tensor left, Tensor right) -> Tensor",
    _multiply,
    lambda left, right: left.new_empty(*left.shape[:-1], right.shape[-1]),
    backward=_backward,
    reference=torch.matmul,
)
