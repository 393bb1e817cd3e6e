"""Multi-head key-value attention between nodes and hyperedges.

Keys and values are linear in the node table x, so Σ v kᵀ = V (xᵀx) Kᵀ, and the broadcast to the
nodes is x times one d × d matrix. So only two kernels read the nodes, `gram` and `project`, and the
matrices between them are small. The keys can cancel a mean that the nodes share, so their product
with the Gram matrix is computed in float64.
"""

from typing import Any

import torch
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.dtypes import get_compute_dtype, get_widest_dtype
from hyperrec_kernels._core.library import OutputSpecs, define_fused_op, define_op
from hyperrec_kernels.ops.hyperedge.dense import project, sum_products, symmetrize
from hyperrec_kernels.ops.product.matrix_program import MatrixProgram, cache_programs
from hyperrec_kernels.reference import hyperedge as reference


def gram(x: Tensor) -> Tensor:
    """`xᵀx` in float64, for x of shape (N, d). It stays accurate when rows share a large mean."""
    checks.check_dense_tensors(x=x)
    return _gram_op(x)


def kv_aggregate(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`out[m,h] = Σ_n (q[m,h] · k[n,h]) v[n,h]`, with no M × N matrix.

    Shapes: (..., M, H, p), (..., N, H, p), (..., N, H, r) → (..., M, H, r). The leading dimensions
    are a batch of independent problems, and broadcast.
    """
    checks.check_dense_tensors(q=q, k=k, v=v)
    batch_shapes = q.shape[:-3], k.shape[:-3], v.shape[:-3]
    if min(q.dim(), k.dim(), v.dim()) < 3 or (
        q.dim() <= 4 and batch_shapes[0] == batch_shapes[1] == batch_shapes[2]
    ):
        return _kv_aggregate_op(q, k, v)
    if k.dim() == v.dim() == 3:  # all queries share the keys and values, so they form one table
        return _kv_aggregate_op(q.flatten(0, -3), k, v).unflatten(0, q.shape[:-2])
    try:
        batch_shape = torch.broadcast_shapes(*batch_shapes)
    except RuntimeError:
        actual = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise ValueError(
            f"the leading dimensions of q, k and v must broadcast, got {actual}"
        ) from None
    tables = (x.expand(*batch_shape, -1, -1, -1).flatten(0, -4) for x in (q, k, v))
    return _kv_aggregate_op(*tables).unflatten(0, batch_shape)


def hyperedge_aggregate(
    x: Tensor, hyperedges: Tensor, w_key: Tensor, w_value: Tensor, heads: int
) -> Tensor:
    """Nodes to hyperedges, SHT's Eq. 3–4: (N, d), (K, d), (d, d), (d, d) → (K, d).

    It is `kv_aggregate` with queries `hyperedges`, keys `x @ w_key.T` and values `x @ w_value.T`,
    each split into `heads` slices.
    """
    checks.check_dense_tensors(x=x, hyperedges=hyperedges, w_key=w_key, w_value=w_value)
    heads = checks.check_count("heads", heads, 1)
    return _aggregate_op(x, hyperedges, w_key, w_value, heads)


def hyperedge_broadcast(
    x: Tensor, hyperedges: Tensor, features: Tensor, w_key: Tensor, w_value: Tensor, heads: int
) -> Tensor:
    """Hyperedges to nodes, SHT's Eq. 6–7, with `features` (K, d) being Ẑ: → (N, d).

    It is `kv_aggregate` with queries `x @ w_key.T`, keys `hyperedges` and values
    `features @ w_value.T`, each split into `heads` slices.
    """
    checks.check_dense_tensors(
        x=x, hyperedges=hyperedges, features=features, w_key=w_key, w_value=w_value
    )
    heads = checks.check_count("heads", heads, 1)
    return _broadcast_op(x, hyperedges, features, w_key, w_value, heads)


def transform_rows(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix` for a tall x. The small matrix is rounded to float32 unless x is float64."""
    return _project_op(x, matrix.to(get_compute_dtype(x)))


def check_heads(dim: int, heads: int) -> None:
    if heads < 1 or dim % heads:
        raise ValueError(f"heads must divide the width {dim}, got {heads}")


def _check_table(x: Tensor) -> Tensor:
    checks.check_floating_dtype(x=x)
    checks.check_shape("x", x, "N", "d")
    return x


_gram_op = define_op(
    "gram(Tensor x) -> Tensor",
    lambda x: sum_products(_check_table(x)),
    lambda x: x.new_empty(x.shape[1], x.shape[1], dtype=get_widest_dtype(x)),
    backward=lambda grad, needs, x: {0: transform_rows(x, grad + grad.T).to(x.dtype)},
    reference=reference.gram,
    check=_check_table,
)


def _check_project(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    checks.check_shape("weights", weights, _check_table(x).shape[1], "r")
    checks.check_tensor_spec("weights", weights, weights.shape, get_compute_dtype(x), x)
    return x, weights


def _compute_project_gradients(grad: Tensor, x: Tensor, weights: Tensor) -> list[Tensor]:
    grad = native.as_matrix(grad)  # once, for both kernels
    return [project(grad, weights.T), sum_products(x, grad).to(weights.dtype)]


_project_op = define_fused_op(
    "project",
    "Tensor x, Tensor weights",
    check=_check_project,
    output_specs=lambda x, weights: [((x.shape[0], weights.shape[1]), x.dtype)],
    forward=project,
    gradients=_compute_project_gradients,
    differentiable=[0, 1],
    reference=torch.mm,
)


def _check_attention(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    checks.check_floating_dtype(q=q, k=k, v=v)
    checks.check_shape("k", k, *("B", "N", "H", "p")[k.dim() < 4 :])
    checks.check_shape("v", v, *k.shape[:-1], "r")
    checks.check_shape("q", q, *k.shape[:-3], "M", *k.shape[-2:])
    return q, k, v


def _compute_attention(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    summed = sum_products(k, v).to(get_compute_dtype(q))
    return project(q, summed), summed


def _compute_attention_gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, summed: Tensor
) -> list[Tensor]:
    grad_summed = sum_products(q, grad).to(summed.dtype)
    return [project(grad, summed.mT), project(v, grad_summed.mT), project(k, grad_summed)]


_kv_aggregate_op = define_fused_op(
    "kv_aggregate",
    "Tensor q, Tensor k, Tensor v",
    check=_check_attention,
    output_specs=lambda q, k, v: [
        ((*q.shape[:-1], v.shape[-1]), q.dtype),
        ((*k.shape[:-3], *k.shape[-2:], v.shape[-1]), get_compute_dtype(q)),
    ],
    forward=_compute_attention,
    gradients=_compute_attention_gradients,
    differentiable=[0, 1, 2],
    reference=reference.kv_aggregate,
    saved_count=1,
)


def _check_layer(x: Tensor, *rest: Any) -> tuple[Any, ...]:
    *edges, w_key, w_value, heads = rest
    named = dict(zip(("hyperedges", "features"), edges, strict=False))
    checks.check_floating_dtype(x=x, **named, w_key=w_key, w_value=w_value)
    checks.check_shape("x", x, "N", "d")
    dim = x.shape[1]
    checks.check_shape("hyperedges", edges[0], "K", dim)
    checks.check_shape("features", edges[-1], *edges[0].shape)
    checks.check_shape("w_key", w_key, dim, dim)
    checks.check_shape("w_value", w_value, dim, dim)
    check_heads(dim, heads)
    return x, *rest


def _compute_features(algebra: Any, gram: Any, z: Any, w_key: Any, w_value: Any) -> Any:
    multiply = algebra.multiply
    return multiply(z, multiply(multiply(w_key, gram), w_value.mT, within_heads=True))


def _compute_matrix(algebra: Any, z: Any, features: Any, w_key: Any, w_value: Any) -> Any:
    multiply = algebra.multiply
    return multiply(w_key.mT, multiply(multiply(z.mT, features), w_value.mT, within_heads=True))


@cache_programs
def _record_aggregate(size: int, dim: int, like: torch.dtype, heads: int) -> MatrixProgram:
    square = (dim, dim), like
    inputs = [((dim, dim), torch.float64), ((size, dim), like), square, square]
    return MatrixProgram(
        _compute_features, inputs, heads, dtype=torch.float64, result_dtype=like, grad_dtype=like
    )


@cache_programs
def _record_broadcast(size: int, dim: int, like: torch.dtype, heads: int) -> MatrixProgram:
    inputs = [(shape, like) for shape in [(size, dim), (size, dim), (dim, dim), (dim, dim)]]
    dtype = torch.promote_types(like, torch.float32)
    return MatrixProgram(
        _compute_matrix, inputs, heads, dtype=dtype, result_dtype=dtype, grad_dtype=torch.float64
    )


def _get_aggregate_layout(x: Tensor, z: Tensor, *rest: Any) -> OutputSpecs:
    return [
        *_record_aggregate(*z.shape, x.dtype, rest[2]).outputs,
        (rest[0].shape, get_widest_dtype(x)),
    ]


def _run_aggregate(
    x: Tensor, z: Tensor, key: Tensor, value: Tensor, heads: int
) -> tuple[Tensor, ...]:
    program, products = _record_aggregate(*z.shape, x.dtype, heads), sum_products(x)
    return *program.run_forward([products, z, key, value]), products


def _compute_aggregate_gradients(grad: Tensor, x: Tensor, *rest: Any) -> list[Tensor]:
    z, key, value, heads, *workspaces, products = rest
    program = _record_aggregate(*z.shape, x.dtype, heads)
    grad_products, *others = program.run_backward([products, z, key, value], grad, workspaces)
    return [project(x, symmetrize(grad_products, get_compute_dtype(x))), *others]


def _get_broadcast_layout(x: Tensor, z: Tensor, *rest: Any) -> OutputSpecs:
    return [(x.shape, x.dtype), *_record_broadcast(*z.shape, x.dtype, rest[3]).outputs]


def _run_broadcast(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    saved = _record_broadcast(*rest[0].shape, x.dtype, rest[4]).run_forward(rest[:4])
    return project(x, saved[0]), *saved


def _compute_broadcast_gradients(grad: Tensor, x: Tensor, *rest: Any) -> list[Tensor]:
    grad, (heads, matrix, *workspaces) = native.as_matrix(grad), rest[4:]
    grad_x, grad_matrix = project(grad, matrix.T), sum_products(x, grad)
    program = _record_broadcast(*rest[0].shape, x.dtype, heads)
    return [grad_x, *program.run_backward(rest[:4], grad_matrix, workspaces)]


def _run_aggregate_reference(
    x: Tensor, z: Tensor, key: Tensor, value: Tensor, heads: int
) -> Tensor:
    """The reference in float64, so that a large shared mean cancels as in the kernel."""
    nodes, z, key, value = (w.to(get_widest_dtype(x)) for w in (x, z, key, value))
    return reference.hyperedge_aggregate(nodes, z, key, value, heads).to(x.dtype)


_WEIGHTS = "Tensor w_key, Tensor w_value, int heads"
_aggregate_op = define_fused_op(
    "hyperedge_aggregate",
    f"Tensor x, Tensor hyperedges, {_WEIGHTS}",
    check=_check_layer,
    output_specs=_get_aggregate_layout,
    forward=_run_aggregate,
    gradients=_compute_aggregate_gradients,
    differentiable=range(4),
    reference=_run_aggregate_reference,
    saved_count=3,
)
_broadcast_op = define_fused_op(
    "hyperedge_broadcast",
    f"Tensor x, Tensor hyperedges, Tensor features, {_WEIGHTS}",
    check=_check_layer,
    output_specs=_get_broadcast_layout,
    forward=_run_broadcast,
    gradients=_compute_broadcast_gradients,
    differentiable=range(5),
    reference=reference.hyperedge_broadcast,
    saved_count=3,
)
