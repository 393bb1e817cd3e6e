"""SGD and Adam that move Lorentz points along geodesics, with one kernel launch for each table."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import Optimizer, ParamsT
from torch.optim.sgd import sgd

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.dtypes import Curvature, get_compute_dtype
from hyperrec_kernels._core.scalars import split_scalar
from hyperrec_kernels._core.torch_internals import avoid_dynamo_import
from hyperrec_kernels.ops.lorentz.steps import is_on_hyperboloid, lorentz_step, project_in_place
from hyperrec_kernels.optim.manifolds import get_curvature, has_learned_curvature, has_own_manifold
from hyperrec_kernels.optim.sparse_rows import Update, Workspace, check_gradient_layout, select_rows

ParamGroup = dict[str, Any]


def _convert_lr(lr: float | Tensor, parameter: Tensor) -> Tensor:
    """Unlike new_tensor, new_full does not synchronise with the GPU."""
    if isinstance(lr, Tensor):
        return lr.to(parameter.device, get_compute_dtype(parameter)).reshape(())
    return parameter.new_full((), lr, dtype=get_compute_dtype(parameter))


def _check_group(group: ParamGroup) -> None:
    checks.check_choice("manifold", group["manifold"], ("euclidean", "lorentz"))
    for name in ("lr", "weight_decay", "momentum", "eps"):
        if not group.get(name, 0) >= 0:
            raise ValueError(f"{name} must not be negative, got {group[name]}")
    if not all(0 <= beta < 1 for beta in group.get("betas", ())):
        raise ValueError(f"betas must lie in [0, 1), got {group['betas']}")
    if group.get("nesterov") and (group["momentum"] == 0 or group["dampening"] != 0):
        raise ValueError("nesterov needs a momentum and no dampening")
    if group.get("amsgrad") and "betas" in group and group["betas"][1] == 0:
        raise ValueError(f"amsgrad needs betas[1] > 0, got {group['betas']}")
    for name in ("maximize", "decoupled_weight_decay"):
        if group.get(name):
            raise ValueError(f"{name} is not supported, got {name}={group[name]}")


class _RiemannianOptimizer(Optimizer):
    @cached_property
    def _verified_points(self) -> set[Tensor]:
        """The parameters that were found on their hyperboloid, and are not checked again."""
        return set()

    @cached_property
    def _workspace(self) -> Workspace:
        return Workspace()

    def _verify_points(self, p: Tensor, group: ParamGroup) -> bool:
        """False if only its group declares `p` to be points, and its values are not."""
        k = get_curvature(p, group)
        if k is None or has_own_manifold(p) or p in self._verified_points:
            return True
        if is_valid := is_on_hyperboloid(p, k):
            self._verified_points.add(p)
        return is_valid

    def add_param_group(self, param_group: ParamGroup) -> None:
        _check_group(self.defaults | param_group)
        avoid_dynamo_import(Optimizer.add_param_group)(self, param_group)
        # Verified here, `step` need not synchronise. A failure is left for `step` to
        # report, since the parameter may still be initialised or loaded.
        for p in self.param_groups[-1]["params"]:
            self._verify_points(p, self.param_groups[-1])

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in `torch.optim.Optimizer`."""
        avoid_dynamo_import(Optimizer.zero_grad)(self, set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """As in `torch.optim.Optimizer`."""
        return avoid_dynamo_import(Optimizer.state_dict)(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this class, or of geoopt's or torch's optimiser of the same algorithm.

        Settings that it lacks keep their values, and so does a curvature that is a tensor.
        """
        groups = list(state_dict["param_groups"])
        for index, (current, saved) in enumerate(zip(self.param_groups, groups, strict=False)):
            kept_names = ["fused"] * ("fused" in current) + ["k"] * isinstance(current["k"], Tensor)
            groups[index] = current | saved | {name: current[name] for name in kept_names}
            _check_group(groups[index])
        super().load_state_dict(state_dict | {"param_groups": groups})
        # torch copies the groups.
        for group, merged in zip(self.param_groups, groups, strict=True):
            group["k"] = merged["k"]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what `closure` returns."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            splits = [(group, *self._split_parameters(group)) for group in self.param_groups]
            for group, euclidean, _ in splits:
                self._step_tensors(euclidean, group)
            # Points go last, so that they end on the hyperboloid of a k that was just updated.
            for group, _, tables in splits:
                for p in tables:
                    self._step_table(p, group)
        return loss

    def _split_parameters(self, group: ParamGroup) -> tuple[list[Tensor], list[Tensor]]:
        """The Euclidean parameters that have a gradient, and all tables of points.

        Raises if a parameter cannot be updated.
        """
        euclidean, tables = [], []
        for p in group["params"]:
            is_points = get_curvature(p, group) is not None
            if is_points:
                tables.append(p)
            if p.grad is None:
                continue
            check_gradient_layout(p.grad, is_points)
            if not is_points:
                euclidean.append(p)
            elif not self._verify_points(p, group):
                raise ValueError(
                    f'a parameter of shape {tuple(p.shape)} in a group with manifold="lorentz" '
                    f"is not on the hyperboloid with k={group['k']}; move it to another group, or "
                    "apply lorentz.projx if it holds points"
                )
        return euclidean, tables

    def _step_tensors(self, params: list[Tensor], group: ParamGroup) -> None:
        """Torch's fused CPU steps ignore strides, and do not increment version counters."""
        dense = []
        for p in params:
            assert p.grad is not None
            update = Update(p, p.grad, self._get_state(p, group, is_points=False))
            if p.grad.is_sparse:
                with select_rows(update, self._workspace) as rows:
                    self._step_euclidean([rows], group)
            else:
                dense.append((p, Update(p.contiguous(), p.grad.contiguous(), update.state)))
        if dense:
            self._step_euclidean([update for _, update in dense], group)
        for p, update in dense:
            if update.values is not p:
                p.copy_(update.values)
        torch.autograd.graph.increment_version(params)

    def _step_table(self, p: Tensor, group: ParamGroup) -> None:
        k = get_curvature(p, group)
        assert k is not None
        if p.grad is not None:
            update = Update(p, p.grad, self._get_state(p, group, is_points=True))
            with (
                select_rows(update, self._workspace)
                if p.grad.is_sparse
                else nullcontext(update) as rows
            ):
                self._step_points(rows, _convert_lr(group["lr"], p), k, group)
        has_stale_rows = (p.grad is None or p.grad.is_sparse) and has_learned_curvature(p, group)
        if has_stale_rows and (has_own_manifold(p) or p in self._verified_points):
            project_in_place(p, *split_scalar("k", k, p))

    def _get_buffers(self, p: Tensor, **shapes: Sequence[int]) -> dict[str, Tensor]:
        state = self.state[p]
        for name, shape in shapes.items():
            if name not in state:
                state[name] = native.new_empty(p, shape).zero_()
        return {name: state[name] for name in shapes}

    def _get_state(self, p: Tensor, group: ParamGroup, is_points: bool) -> dict[str, Tensor]:
        raise NotImplementedError

    def _step_points(self, update: Update, lr: Tensor, k: Curvature, group: ParamGroup) -> None:
        raise NotImplementedError

    def _step_euclidean(self, updates: list[Update], group: ParamGroup) -> None:
        raise NotImplementedError


class RiemannianSGD(_RiemannianOptimizer):
    """SGD, for points as well as ordinary parameters.

    A group with `manifold="lorentz"` holds points (..., d + 1) with ⟨x,x⟩ = -k, and so does a
    `LorentzParameter` or geoopt's `ManifoldParameter`, in any group and at its own k. Points move
    by the exponential map, and their momentum is transported with them. Momentum starts at zero.

    A sparse gradient updates only its own rows, of the parameter and of the optimiser's state.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        manifold: str = "euclidean",
        k: Curvature = 1.0,
    ) -> None:
        options = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        common_options = {"lr": lr, "weight_decay": weight_decay, "manifold": manifold, "k": k}
        super().__init__(params, common_options | options)

    def _get_state(self, p: Tensor, group: ParamGroup, is_points: bool) -> dict[str, Tensor]:
        return self._get_buffers(p, momentum_buffer=p.shape) if group["momentum"] else {}

    def _step_points(self, update: Update, lr: Tensor, k: Curvature, group: ParamGroup) -> None:
        p, grad, state = update
        tensors = p, grad, state.get("momentum_buffer"), None, lr, None
        options = group["momentum"], group["dampening"], 0.0, 0.0, group["nesterov"]
        lorentz_step(*tensors, *split_scalar("k", k, p), group["weight_decay"], *options)

    def _step_euclidean(self, updates: list[Update], group: ParamGroup) -> None:
        names = "lr", "weight_decay", "momentum", "dampening", "nesterov"
        values, grads, states = map(list, zip(*updates, strict=True))
        buffers = [state.get("momentum_buffer") for state in states]
        sgd(values, grads, buffers, fused=True, maximize=False, **{n: group[n] for n in names})


class RiemannianAdam(_RiemannianOptimizer):
    """Adam, with groups of points as in `RiemannianSGD`.

    A point has one second moment, of its gradient's Lorentz norm (Bécigneul and Ganea, 2019).
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        manifold: str = "euclidean",
        k: Curvature = 1.0,
    ) -> None:
        common_options = {"lr": lr, "weight_decay": weight_decay, "manifold": manifold, "k": k}
        # `fused` makes load_state_dict keep the step count on the parameter's device.
        options = {"betas": betas, "eps": eps, "amsgrad": amsgrad, "fused": True}
        super().__init__(params, common_options | options)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # geoopt counts steps in an int, and repeats a point's second moment for each coordinate.
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state.get(p, {})
                if "step" in state:
                    state["step"] = torch.as_tensor(state["step"]).to(p.device, torch.float32)
                for name in state.keys() & {"exp_avg_sq", "max_exp_avg_sq"}:
                    if get_curvature(p, group) is not None and state[name].shape == p.shape:
                        state[name] = state[name].mean(-1)

    def _get_state(self, p: Tensor, group: ParamGroup, is_points: bool) -> dict[str, Tensor]:
        if is_points and p.dtype == torch.float16:  # their second moment would underflow
            raise TypeError("Adam's points must be float32, float64 or bfloat16, got torch.float16")
        names = ("exp_avg_sq", "max_exp_avg_sq")[: 1 + group["amsgrad"]]
        shapes = dict.fromkeys(names, p.shape[:-1] if is_points else p.shape)
        buffers = self._get_buffers(p, exp_avg=p.shape, **shapes)
        if "step" not in self.state[p]:
            self.state[p]["step"] = p.new_zeros((), dtype=torch.float32)
        return buffers | {"step": self.state[p]["step"]}

    def _step_points(self, update: Update, lr: Tensor, k: Curvature, group: ParamGroup) -> None:
        p, grad, state = update
        momentum, second_moment = state["exp_avg"], state["exp_avg_sq"]
        beta1, beta2 = group["betas"]
        step = state["step"].add_(1).to(get_compute_dtype(p))
        options = group["weight_decay"], beta1, beta1, beta2, group["eps"], False
        settings = lr, step, *split_scalar("k", k, p), *options
        if group["amsgrad"]:
            # A step on copies updates the second moment. The real step then starts from the
            # value that its own update takes to the running maximum.
            previous = second_moment.clone()
            lorentz_step(p.clone(), grad, momentum.clone(), second_moment, *settings)
            maximum = state["max_exp_avg_sq"].clamp_(min=second_moment)
            second_moment = previous.add_(maximum - second_moment, alpha=1 / beta2)
        lorentz_step(p, grad, momentum, second_moment, *settings)

    def _step_euclidean(self, updates: list[Update], group: ParamGroup) -> None:
        values, grads, states = map(list, zip(*updates, strict=True))
        adam(
            values,
            grads,
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states if group["amsgrad"]],
            [state["step"] for state in states],
            fused=True,
            amsgrad=group["amsgrad"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
