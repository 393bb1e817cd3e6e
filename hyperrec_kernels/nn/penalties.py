"""L2 penalties on a model's parameters."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hyperrec_kernels._core.reductions import normalize_weights
from hyperrec_kernels.nn.ranking_head import Batch
from hyperrec_kernels.ops.spmm.rows import gather_rows, squared_norm


class ParameterPenalty(nn.Module):
    """The sum of the squares of all elements of some embedding tables and dense parameters."""

    def forward(self, tables: Sequence[Tensor], dense_parameters: Sequence[Tensor]) -> Tensor:
        dense = torch.cat([parameter.flatten() for parameter in dense_parameters])
        return sum((squared_norm(table) for table in tables), self._compute_dense_term(dense))

    def _compute_dense_term(self, dense: Tensor) -> Tensor:
        return squared_norm(dense[None])


class BatchPenalty(nn.Module):
    """The weighted mean over a batch's samples of the summed squared norms of their embeddings.

    A sample is a user, a positive and its negatives. `table` holds the users, and then the items.
    """

    def __init__(self, num_users: int, num_items: int) -> None:
        super().__init__()
        self.num_users, self.num_items = num_users, num_items

    def forward(self, batch: Batch, table: Tensor) -> Tensor:
        user_idx, pos_idx, neg_idx, weight = batch
        weight = normalize_weights(
            table.new_ones(len(user_idx)) if weight is None else weight, "mean"
        )
        # Shared negatives count once, with the mean weight of a row.
        neg_weight = weight if len(neg_idx) == len(weight) else weight.mean()[None]
        neg_weight = neg_weight.repeat_interleave(neg_idx.numel() // max(len(neg_idx), 1))
        node_idx = torch.cat([user_idx, self.num_users + torch.cat([pos_idx, neg_idx.flatten()])])
        return self._sum_squared_norms(table, node_idx, torch.cat([weight, weight, neg_weight]))

    def _sum_squared_norms(self, table: Tensor, node_idx: Tensor, weight: Tensor) -> Tensor:
        return squared_norm(gather_rows(table, node_idx) * weight[:, None].sqrt())
