"""The InfoNCE loss between two views of the same rows.

The loss is a mean, so the gradient of each log-sum-exp is known up to one factor. The forward pass
therefore computes the gradients too, and on the CPU that saves one of four matrix products.
"""

from typing import Any

from torch import Tensor

from hyperrec_kernels._core import checks
from hyperrec_kernels._core.dtypes import get_compute_dtype, upcast_half
from hyperrec_kernels._core.library import OutputSpecs, define_composite_op, define_fused_op
from hyperrec_kernels._core.reductions import reduce_losses
from hyperrec_kernels._core.scalars import split_scalar
from hyperrec_kernels.ops.logsumexp.matmul import matmul_logsumexp
from hyperrec_kernels.ops.logsumexp.passes import (
    Arguments,
    check_arguments,
    run_passes,
    run_reference,
)
from hyperrec_kernels.ops.lorentz.geometry import normalize


def info_nce_loss(queries: Tensor, keys: Tensor, *, temperature: float | Tensor = 0.2) -> Tensor:
    """The mean cross-entropy of matching each query to the key of the same index.

    Both are (..., N, d), and the logits are cosines over `temperature`: a number or a one-element
    tensor, which may be learned. No N × N matrix is formed.
    """
    checks.check_dense_tensors(queries=queries, keys=keys)
    temperatures = split_scalar("temperature", temperature, queries)
    return _loss_op(queries, keys, *temperatures)


def _compute_loss(
    queries: Tensor, keys: Tensor, temperature: float, temperature_tensor: Tensor | None
) -> Tensor:
    checks.check_floating_dtype(queries=queries, keys=keys)
    if queries.dim() < 2 or queries.shape[-1] == 0:
        raise ValueError(f"queries must have shape (..., N, d > 0), got {tuple(queries.shape)}")
    checks.check_shape("keys", keys, *queries.shape)
    divisor = temperature if temperature_tensor is None else temperature_tensor
    unit_queries, unit_keys = normalize(upcast_half(queries)), normalize(upcast_half(keys))
    mean_cosine = _compute_mean((unit_queries * unit_keys).sum(-1))
    if unit_queries.requires_grad or unit_keys.requires_grad:
        tables = (x if x.dim() <= 3 else x.flatten(0, -3) for x in (unit_queries, unit_keys))
        mean_total = _mean_logsumexp_op(*tables, temperature, temperature_tensor)
    else:
        mean_total = _compute_mean(matmul_logsumexp(unit_queries, unit_keys, temperature=divisor))
    return (mean_total - mean_cosine / divisor).to(queries.dtype)


def _compute_mean(x: Tensor) -> Tensor:
    return reduce_losses(x.flatten(), None, "mean")


def _check_arguments(*arguments: Any) -> Any:
    check_arguments(*arguments, "dot", 1.0)
    return arguments


def _get_output_specs(
    queries: Tensor, keys: Tensor, _: float, temperature_tensor: Tensor | None
) -> OutputSpecs:
    """The mean; then its gradients, of which the temperature's is empty for a number."""
    shapes = (), queries.shape, keys.shape, (0,) if temperature_tensor is None else ()
    return [(shape, get_compute_dtype(queries)) for shape in shapes]


def _forward(
    queries: Tensor, keys: Tensor, temperature: float, temperature_tensor: Tensor | None
) -> tuple[Tensor, ...]:
    shape = queries.shape[:-1]
    grad = queries.new_full(shape, 1 / max(shape.numel(), 1), dtype=get_compute_dtype(queries))
    args = Arguments(queries, keys, temperature, temperature_tensor, "dot", 1.0)
    (totals, *_), gradients = run_passes(args, grad)
    if temperature_tensor is None:
        gradients.append(grad.new_empty(0))
    return _compute_mean(totals), *gradients


def _scale_gradients(grad: Tensor, *inputs: Any) -> list[Tensor]:
    queries, keys, _, temperature_tensor, *gradients = inputs
    pairs = zip((queries, keys, temperature_tensor), gradients, strict=True)
    return [(grad * gradient).to(x.dtype) for x, gradient in pairs if x is not None]


_SIGNATURE = "Tensor queries, Tensor keys, float temperature, Tensor? temperature_tensor"
_mean_logsumexp_op = define_fused_op(
    "mean_logsumexp",
    _SIGNATURE,
    check=_check_arguments,
    output_specs=_get_output_specs,
    forward=_forward,
    gradients=_scale_gradients,
    differentiable=[0, 1, 3],
    reference=lambda *arguments: _compute_mean(run_reference(*arguments, "dot", 1.0)),
    saved_count=3,
)
_loss_op = define_composite_op(f"info_nce_loss({_SIGNATURE}) -> Tensor", _compute_loss)
