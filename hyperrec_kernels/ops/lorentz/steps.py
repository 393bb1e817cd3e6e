"""In-place updates of a table of Lorentz points: a fused optimiser step, and a projection."""

import torch
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.dtypes import Curvature, get_compute_dtype
from hyperrec_kernels._core.library import define_op
from hyperrec_kernels._core.scalars import check_positive_scalar
from hyperrec_kernels.ops.lorentz.geometry import projx
from hyperrec_kernels.ops.lorentz.programs import run_program

_STEP_NAMES = "sgd_step", "momentum_step", "adam_step"  # by the number of buffers
# Relative, in the time coordinate. It admits bfloat16 points and a learned k that has since moved.
_TIME_TOLERANCE = 0.05


@torch.no_grad()
def is_on_hyperboloid(points: Tensor, k: Curvature) -> bool:
    """Whether each row's time coordinate is close to √(k + ‖space‖²). It synchronises."""
    if points.dim() == 0 or points.shape[-1] == 0 or points.is_meta:
        return False
    expected_time = projx(points, k=k)[..., 0]
    return torch.allclose(points[..., 0], expected_time, rtol=_TIME_TOLERANCE, atol=0)


def _check_points(points: Tensor) -> None:
    checks.check_floating_dtype(points=points)
    if points.dim() == 0 or points.shape[-1] == 0:
        raise ValueError(f"points must have shape (..., d + 1), got {tuple(points.shape)}")


def _project_points(points: Tensor, k: float, k_tensor: Tensor | None) -> None:
    _check_points(points)
    contiguous = points.contiguous()
    run_program("projx", [contiguous], check_positive_scalar("k", k, k_tensor, points), contiguous)
    if contiguous is not points:
        points.copy_(contiguous)
    torch.autograd.graph.increment_version(points)


project_in_place = define_op(
    "lorentz_project_(Tensor(a!) points, float k, Tensor? k_tensor) -> ()",
    _project_points,
    lambda *_: None,
    autocast=False,
)


def _apply_step(
    points: Tensor,
    grad: Tensor,
    momentum_buffer: Tensor | None,
    second_moment: Tensor | None,
    rate: Tensor,
    step: Tensor | None,
    k: float,
    k_tensor: Tensor | None,
    weight_decay: float,
    momentum: float,
    dampening: float,
    beta2: float,
    epsilon: float,
    nesterov: bool,
) -> None:
    _check_points(points)
    if second_moment is not None and (momentum_buffer is None or step is None):
        raise ValueError("second_moment needs momentum_buffer and step, got None")
    for name, x, shape in (
        ("grad", grad, points.shape),
        ("momentum_buffer", momentum_buffer, points.shape),
        ("second_moment", second_moment, points.shape[:-1]),
    ):
        if x is not None:
            checks.check_floating_dtype(points=points, **{name: x})
            checks.check_shape(name, x, *shape)
    checks.check_tensor_spec("rate", rate, (), get_compute_dtype(points), points)
    if step is not None:
        checks.check_tensor_spec("step", step, (), get_compute_dtype(points), points)
    state = [x for x in (points, momentum_buffer, second_moment) if x is not None]
    contiguous_state = [x.contiguous() for x in state]
    position_rows, (velocity, variance) = (
        native.as_matrix(contiguous_state[0]),
        (*contiguous_state, None, None)[1:3],
    )
    velocity_rows = None if velocity is None else native.as_matrix(velocity)
    variance_rows = None if variance is None else variance.view(-1)
    native.launch_kernel(
        "lorentz",
        points,
        op=native.ENUMS["LorentzOp"][_STEP_NAMES[len(state) - 1]],
        rows=points.numel() // points.shape[-1],
        width=points.shape[-1],
        in0=position_rows,
        in1=native.as_matrix(grad),
        in2=velocity_rows,
        scalar_in=variance_rows,
        out0=position_rows,
        out1=velocity_rows,
        scalar_out=variance_rows,
        k=check_positive_scalar("k", k, k_tensor, points),
        rate=rate,
        step=step,
        weight_decay=weight_decay,
        momentum=momentum,
        dampening=dampening,
        beta2=beta2,
        epsilon=epsilon,
        nesterov=nesterov,
    )
    for original, updated in zip(state, contiguous_state, strict=True):
        if updated is not original:
            original.copy_(updated)
    torch.autograd.graph.increment_version(state)


# Plain SGD with no buffers, momentum SGD with `momentum_buffer`, Adam with `second_moment` too.
lorentz_step = define_op(
    "lorentz_step(Tensor(a!) points, Tensor grad, Tensor(b!)? momentum_buffer, "
    "Tensor(c!)? second_moment, Tensor rate, Tensor? step, float k, Tensor? k_tensor, "
    "float weight_decay, float momentum, float dampening, float beta2, float epsilon, "
    "bool nesterov) -> ()",
    _apply_step,
    lambda *_: None,
    autocast=False,
)
