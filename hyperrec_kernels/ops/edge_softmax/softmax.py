"""`edge_softmax`; see csrc/edge_softmax/kernel.h."""

from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.dtypes import get_compute_dtype
from hyperrec_kernels._core.library import define_fused_op
from hyperrec_kernels.ops.spmm.csr_products import get_segment_size
from hyperrec_kernels.reference import sparse as reference
from hyperrec_kernels.sparse import Sparse, infer_square_shape, view_csr


def edge_softmax(a: Sparse, scores: Tensor) -> Tensor:
    """The softmax of `scores` over the edges of each row of `a`: (E,), or (E, H) with heads.

    The edges are the stored entries of `a`, by row and then by column, and its values are ignored.
    A score of -inf masks its edge, and a row whose edges are all masked gives zeros.
    """
    checks.check_dense_tensors(scores=scores)
    offsets, columns, _, _ = view_csr(a, infer_square_shape(a), scores.device)
    checks.check_shape("scores", scores, columns.shape[0], *scores.shape[1:])
    return _softmax_op(scores, offsets)


def _check_arguments(scores: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    checks.check_floating_dtype(scores=scores)
    if scores.dim() not in (1, 2):
        raise ValueError(f"scores must have shape (E,) or (E, heads), got {tuple(scores.shape)}")
    return scores, checks.check_row_offsets(scores, offsets)


def _launch_softmax(scores: Tensor, offsets: Tensor, grad: Tensor | None = None) -> Tensor:
    """The softmax or, given the `grad` of that, the gradient of `scores`."""
    out, heads = native.new_empty(scores, scores.shape), scores.shape[1:].numel()
    segment_size, workspace = get_segment_size(scores), None
    if native.get_backend(scores).is_cuda:
        shape = scores.shape[0] // segment_size, heads, 3
        workspace = native.new_empty(scores, shape, get_compute_dtype(scores))
    native.launch_kernel(
        "edge_softmax",
        scores,
        offsets=offsets,
        rows=offsets.shape[0] - 1,
        nonzeros=scores.shape[0],
        heads=heads,
        scores=scores.contiguous(),
        grad=None if grad is None else grad.contiguous(),
        out=out,
        segment_size=segment_size,
        segment_totals=workspace,
    )
    return out


_softmax_op = define_fused_op(
    "edge_softmax",
    "Tensor scores, Tensor offsets",
    check=_check_arguments,
    output_specs=lambda scores, _: [(scores.shape, scores.dtype)],
    forward=_launch_softmax,
    gradients=lambda grad, scores, offsets: [_launch_softmax(scores, offsets, grad)],
    differentiable=[0],
    reference=lambda scores, offsets: reference.compute_row_softmax(offsets, scores),
)
