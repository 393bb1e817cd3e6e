"""The arguments, checks and reduction that the three ranking-loss algorithms share."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels._core.dtypes import (
    Curvature,
    get_compute_dtype,
    get_widest_dtype,
    upcast_half,
)
from hyperrec_kernels._core.reductions import normalize_weights, sum_reproducibly
from hyperrec_kernels._core.scalars import check_positive_scalar
from hyperrec_kernels.ops.ranking.scores import ALL_SCORES, POINT_SCORES, check_tables
from hyperrec_kernels.reference import ranking as reference

LOSSES = ("margin", "bpr", "softmax")
REDUCTIONS = ("mean", "sum", "none")
SIGNATURE = (
    "Tensor users, Tensor items, Tensor user_idx, Tensor pos_idx, Tensor neg_idx, str score, "
    "str loss, float margin, float temperature, Tensor? weight, str reduction, float k, "
    "Tensor? temperature_tensor, Tensor? k_tensor"
)
DIFFERENTIABLE = [0, 1, 12, 13]


class LossArguments(NamedTuple):
    """The arguments of a ranking loss. Tables of points have only their space coordinates."""

    users: Tensor
    items: Tensor
    user_idx: Tensor
    pos_idx: Tensor
    neg_idx: Tensor
    score: str
    loss: str
    margin: float
    temperature: float
    weight: Tensor | None
    reduction: str
    k: float
    temperature_tensor: Tensor | None  # these two override the numbers
    k_tensor: Tensor | None

    def get_curvature(self) -> Curvature:
        return self.k if self.k_tensor is None else self.k_tensor

    def check(self, *negative_shape: int | str) -> None:
        """Check all but the range of the indices."""
        users, items, user_idx, pos_idx, neg_idx = self[:5]
        check_tables(users, items)
        checks.check_index_dtype(users, user_idx=user_idx, pos_idx=pos_idx, neg_idx=neg_idx)
        checks.check_shape("user_idx", user_idx, "B")
        checks.check_shape("pos_idx", pos_idx, user_idx.shape[0])
        checks.check_shape("neg_idx", neg_idx, *negative_shape)
        if neg_idx.dim() == 2:
            checks.check_count("the number of negatives per row", neg_idx.shape[1], 1)
        checks.check_choice("score", self.score, ALL_SCORES)
        checks.check_choice("loss", self.loss, LOSSES)
        checks.check_choice("reduction", self.reduction, REDUCTIONS)
        check_positive_scalar("temperature", self.temperature, self.temperature_tensor, users)
        check_positive_scalar("curvature_k", self.k, self.k_tensor, users)
        checks.check_finite("margin", self.margin)
        if self.weight is not None:
            checks.check_weight_dtype("users", users, weight=self.weight)
            checks.check_shape("weight", self.weight, user_idx.shape[0])

    def get_result_spec(self) -> tuple[tuple[int, ...], torch.dtype]:
        return (self.user_idx.shape[0],) if self.reduction == "none" else (), self.users.dtype

    def get_score_terms_spec(self) -> tuple[tuple[int, ...], torch.dtype]:
        """Each row's Σ score · gradient, which only a tensor `temperature` or `k` needs."""
        is_needed = self.temperature_tensor is not None or self.k_tensor is not None
        return (self.user_idx.shape[0] if is_needed else 0,), get_compute_dtype(self.users)

    def compute_row_weights(self) -> Tensor:
        """The factor of each row's loss in the result."""
        rows, mean = self.user_idx.shape[0], self.reduction == "mean"
        if self.weight is None:
            return self.users.new_full(
                (rows,), 1 / max(mean * rows, 1), dtype=get_compute_dtype(self.users)
            )
        return normalize_weights(upcast_half(self.weight), self.reduction)

    def reduce_losses(self, losses: Tensor, row_weights: Tensor) -> Tensor:
        losses = losses.mul_(row_weights)
        return (losses if self.reduction == "none" else sum_reproducibly(losses)).to(
            self.users.dtype
        )

    def compute_losses(
        self,
        scores: tuple[Tensor, Tensor],
        item_idx: tuple[Tensor, Tensor],
        row_weights: Tensor,
        out: Tensor,
        score_terms: Tensor,
    ) -> None:
        """Fill `out` with the rows' losses. The scores become the gradient of Σ row_weights · out.

        `scores` and the int32 `item_idx` are those of the positives, and then of the negatives.
        `score_terms` is filled unless it is empty.
        """
        positive, negative = scores
        native.launch_kernel(
            "score_loss",
            out,
            loss=native.ENUMS["Loss"][self.loss],
            margin=self.margin,
            temperature=self.temperature
            if self.temperature_tensor is None
            else self.temperature_tensor,
            positive=positive,
            negative=negative,
            positive_idx=item_idx[0],
            negative_idx=item_idx[1],
            weight=row_weights,
            rows=negative.shape[0],
            columns=negative.shape[1],
            out=out,
            score_terms=score_terms if score_terms.numel() else None,
        )

    def complete_gradients(
        self, grad: Tensor, score_terms: Tensor, gradients: list[Tensor]
    ) -> list[Tensor]:
        """The tables' `gradients` in their dtype, then those of a tensor `temperature` and `k`.

        The loss depends on the scores over the temperature. A Lorentz score s is homogeneous, of
        degree 1 or 2, in the rows and √k, so degree · s = u·∂s/∂u + v·∂s/∂v + 2k ∂s/∂k.
        """
        result = [gradient.to(self.users.dtype) for gradient in gradients]
        if self.temperature_tensor is None and self.k_tensor is None:
            return result
        total = sum_reproducibly(score_terms * grad)
        if self.temperature_tensor is not None:
            result.append(-total / self.temperature_tensor)
        if self.k_tensor is not None and not self.score.startswith("lorentz"):
            result.append(torch.zeros_like(self.k_tensor))
        elif self.k_tensor is not None:
            pairs = zip((self.users, self.items), gradients, strict=True)
            radial = sum(sum_reproducibly((table * gradient).sum(1)) for table, gradient in pairs)
            degree = 2 if self.score.endswith("_sq") else 1
            result.append((degree * total - radial) / (2 * self.k_tensor))
        return result


def run_reference(*arguments: Any) -> Tensor:
    args = LossArguments(*arguments)
    settings = {name: getattr(args, name) for name in LossArguments._fields[5:11]}
    if args.temperature_tensor is not None:
        settings["temperature"] = args.temperature_tensor
    tables, k = [args.users, args.items], args.get_curvature()
    if args.score.startswith("lorentz"):  # the kernel computes these in float64
        dtype = get_widest_dtype(args.users)
        tables, k = [x.to(dtype) for x in tables], k.to(dtype) if isinstance(k, Tensor) else k
    users, items = (F.pad(x, (1, 0)) if args.score in POINT_SCORES else x for x in tables)
    result = reference.ranking_loss(users, items, *arguments[2:5], **settings, curvature_k=k)
    return result.to(args.users.dtype)
