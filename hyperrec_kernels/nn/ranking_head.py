"""The last layer of a recommender in training: from user and item tables to a ranking loss."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hyperrec_kernels._core import checks
from hyperrec_kernels.ops.hyperedge.attention import transform_rows
from hyperrec_kernels.ops.product.matmul import multiply_matrices
from hyperrec_kernels.ops.ranking.loss import ranking_loss
from hyperrec_kernels.ops.spmm.rows import compact_rows, gather_rows

TableLoss = Callable[[Tensor, Tensor], Tensor]  # a loss of the user and item tables


class Batch(NamedTuple):
    """The indices and row weights of a training step, with the shapes of `ranking_loss`."""

    user_idx: Tensor
    pos_idx: Tensor
    neg_idx: Tensor
    weight: Tensor | None = None

    def check_indices(self, table: Tensor) -> None:
        """Raise unless the indices are integers on the device of `table`."""
        checks.check_index_dtype(
            table, user_idx=self.user_idx, pos_idx=self.pos_idx, neg_idx=self.neg_idx
        )


class RankingHead(nn.Module):
    """`ranking_loss` with fixed settings, over tables of `num_users` and `num_items` rows.

    In training mode, Gaussian noise whose root-mean-square norm is `noise` is added to each user.
    """

    def __init__(
        self,
        num_users: int,
        num_items: int,
        *,
        score: str = "dot",
        loss: str = "margin",
        margin: float = 1.0,
        temperature: float = 1.0,
        reduction: str = "mean",
        curvature_k: float = 1.0,
        noise: float = 0.0,
    ) -> None:
        super().__init__()
        self.num_users, self.num_items = num_users, num_items
        self.score, self.loss, self.margin, self.reduction = score, loss, margin, reduction
        self.temperature, self.curvature_k, self.noise = temperature, curvature_k, noise
        self._substitute: tuple[Batch, TableLoss] | None = None

    @contextmanager
    def substitute_loss(self, batch: Batch, compute_loss: TableLoss) -> Iterator[None]:
        """In this block the loss of `batch` is `compute_loss(users, items)`.

        That is how `fit` trains any model on the whole graph. A batch of other tensors, such as
        one that the model has reweighted, keeps its own loss.
        """
        self._substitute = batch, compute_loss
        try:
            yield
        finally:
            self._substitute = None

    def forward(
        self, batch: Batch, users: Tensor, items: Tensor, projections: Tensor | None = None
    ) -> Tensor:
        """The loss of `batch`.

        With `projections`, (2, d, d), the tables are `users @ projections[0]` and
        `items @ projections[1]`, of which only the rows that `batch` reads are computed.
        """
        batch.check_indices(users)
        has_noise = self.noise and self.training
        if has_noise and projections is not None:
            raise ValueError(f"projections need a head with noise=0, got {self.noise}")
        if (compute_loss := self._find_substitute(batch)) is not None:
            if projections is not None:
                users, items = map(transform_rows, (users, items), projections)
            if has_noise:
                scale = self.noise / math.sqrt(users.shape[1])
                users = users.add(self._draw_noise(self.num_users, users), alpha=scale)
            return compute_loss(users, items)
        if has_noise:
            batch, users, items = self._select_rows_with_noise(batch, users, items)
        else:
            batch, users, items = self._select_rows(batch, users, items)
        if projections is not None:
            batch, users, items = self._project_rows(batch, users, items, projections)
        return ranking_loss(
            users,
            items,
            *batch[:3],
            weight=batch.weight,
            score=self.score,
            loss=self.loss,
            margin=self.margin,
            temperature=self.temperature,
            reduction=self.reduction,
            curvature_k=self.curvature_k,
        )

    def mark_used_rows(self, batch: Batch, nodes: Tensor) -> Tensor | None:
        """A mask of the rows that `batch` may read in `nodes`, which starts with users and items.

        The sharded form returns None, meaning all rows. `forward` reports indices out of range.
        """
        batch.check_indices(nodes)
        if self._find_substitute(batch) is not None:
            return torch.arange(len(nodes), device=nodes.device) < self.num_users + self.num_items
        mask = batch.user_idx.new_zeros(nodes.shape[0], dtype=torch.bool)
        indices = [batch.user_idx]
        if batch.neg_idx.numel() < self.num_items:
            indices += [self.num_users + batch.pos_idx, self.num_users + batch.neg_idx]
        else:
            mask[self.num_users : self.num_users + self.num_items] = True
        rows = torch.cat([index.flatten() for index in indices]).long().clamp(0, len(mask) - 1)
        return mask.index_fill(0, rows, True)

    def _find_substitute(self, batch: Batch) -> TableLoss | None:
        if self._substitute is None or any(map(operator.is_not, batch, self._substitute[0])):
            return None
        return self._substitute[1]

    def _select_rows(
        self, batch: Batch, users: Tensor, items: Tensor
    ) -> tuple[Batch, Tensor, Tensor]:
        """The batch to score, and tables that hold its rows. The sharded form overrides this."""
        return batch, users, items

    def _draw_noise(self, row_count: int, users: Tensor) -> Tensor:
        return users.new_empty(row_count, users.shape[1]).normal_()

    def _select_rows_with_noise(
        self, batch: Batch, users: Tensor, items: Tensor
    ) -> tuple[Batch, Tensor, Tensor]:
        """`_select_rows` with one noise vector per user, or per row of `batch` if it has fewer."""
        row_count, scale = batch.user_idx.shape[0], self.noise / math.sqrt(users.shape[1])
        noise = self._draw_noise(min(row_count, self.num_users), users)
        if row_count >= self.num_users:
            return self._select_rows(batch, users.add(noise, alpha=scale), items)
        batch, users, items = self._select_rows(batch, users, items)
        users = gather_rows(users, batch.user_idx, "user_idx").add(noise, alpha=scale)
        return Batch(torch.arange(users.shape[0], device=users.device), *batch[1:]), users, items

    def _project_rows(
        self, batch: Batch, users: Tensor, items: Tensor, projections: Tensor
    ) -> tuple[Batch, Tensor, Tensor]:
        user_idx, pos_idx, neg_idx, weight = batch
        users, user_idx = compact_rows(users, user_idx, name="user_idx")
        if self.score == "dot":  # (uA)·(vB) = (uABᵀ)·v
            users = transform_rows(users, multiply_matrices(projections[0], projections[1].T))
        else:
            items, pos_idx, neg_idx = compact_rows(
                items, pos_idx, neg_idx, name="pos_idx and neg_idx"
            )
            users, items = (
                transform_rows(users, projections[0]),
                transform_rows(items, projections[1]),
            )
        return Batch(user_idx, pos_idx, neg_idx, weight), users, items
