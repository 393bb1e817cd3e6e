"""The log-sum-exp of each query's scores, in linear memory; see csrc/logsumexp/."""

from typing import Any

import torch
from torch import Tensor

from hyperrec_kernels._core import checks
from hyperrec_kernels._core.library import OutputSpecs, define_fused_op
from hyperrec_kernels._core.scalars import split_scalar
from hyperrec_kernels.ops.logsumexp.passes import (
    SCORES,
    SIGNATURE,
    Arguments,
    check_arguments,
    run_passes,
    run_reference,
    should_keep_terms,
)
from hyperrec_kernels.ops.lorentz.rescaling import get_result_dtype, rescale_tangents


def matmul_logsumexp(
    queries: Tensor,
    keys: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    score: str = "dot",
    curvature_k: float | Tensor = 1.0,
) -> Tensor:
    """`logsumexp(queries @ keys.mT / temperature, -1)`, in memory that is linear in the rows.

    (..., M, d) and (..., N, d) give (..., M), and the leading dimensions broadcast. `temperature`
    is a number or a one-element tensor, which may be learned. With `score` "lorentz" (-d) or
    "lorentz_sq" (-d²) in place of the dot product, the rows are tangents at the origin, as in
    `lorentz.tangent_dist` with k = `curvature_k`, which may be learned too.
    """
    checks.check_dense_tensors(queries=queries, keys=keys)
    checks.check_choice("score", score, SCORES)
    if isinstance(curvature_k, Tensor):
        if score == "dot":
            return matmul_logsumexp(queries, keys, temperature=temperature)
        number, tensor = split_scalar("temperature", temperature, queries)
        factor, rescaled = rescale_tangents(score, curvature_k, queries=queries, keys=keys)
        temperature = (number if tensor is None else tensor) / factor
        out = matmul_logsumexp(*rescaled, temperature=temperature, score=score)
        return out.to(get_result_dtype(queries))
    checks.check_numbers(curvature_k=curvature_k)
    settings = *split_scalar("temperature", temperature, queries), score, curvature_k
    leading = zip(reversed(queries.shape[:-2]), reversed(keys.shape[:-2]), strict=False)
    if (
        min(queries.dim(), keys.dim()) < 2
        or queries.shape[-1] != keys.shape[-1]
        or any(m != n and m != 1 and n != 1 for m, n in leading)
    ):
        raise ValueError(
            "queries and keys must have shapes (..., M, d) and (..., N, d), "
            f"got {tuple(queries.shape)} and {tuple(keys.shape)}"
        )
    if queries.dim() <= 3 and queries.shape[:-2] == keys.shape[:-2]:
        return _call_op(queries, keys, *settings)
    if keys.dim() == 2:  # all queries share the keys, so they form one matrix
        return _call_op(queries.flatten(0, -2), keys, *settings).view(queries.shape[:-1])
    batch_shape = torch.broadcast_shapes(queries.shape[:-2], keys.shape[:-2])
    tables = (x.expand(*batch_shape, -1, -1).flatten(0, -3) for x in (queries, keys))
    return _call_op(*tables, *settings).view(*batch_shape, queries.shape[-2])


def _call_op(queries: Tensor, keys: Tensor, *settings: Any) -> Tensor:
    return _logsumexp_op(queries, keys, *settings, should_keep_terms(queries, keys))


def _get_output_specs(*arguments: Any) -> OutputSpecs:
    args = Arguments(*arguments)
    return [(args.queries.shape[:-1], args.queries.dtype), *args.get_saved_specs()]


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    (out, *saved), _ = run_passes(Arguments(*arguments))
    return out.to(arguments[0].dtype), *saved


def _compute_gradients(grad: Tensor, *arguments: Any) -> list[Tensor]:
    args = Arguments(*arguments[:-4])
    _, gradients = run_passes(args, grad, arguments[-4:])
    return [x.to(args.queries.dtype) for x in gradients[:2]] + gradients[2:]


_logsumexp_op = define_fused_op(
    "matmul_logsumexp",
    SIGNATURE,
    check=check_arguments,
    output_specs=_get_output_specs,
    forward=_forward,
    gradients=_compute_gradients,
    differentiable=[0, 1, 3],
    reference=run_reference,
    saved_count=4,
)
