"""The self-supervision of SHT's PyTorch release: two views learn each other's predictions."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperrec_kernels._core.dtypes import upcast_half
from hyperrec_kernels._core.reductions import sum_reproducibly
from hyperrec_kernels.ops.hyperedge.attention import transform_rows
from hyperrec_kernels.ops.product.matmul import multiply_matrices
from hyperrec_kernels.ops.spmm.rows import gather_rows


class PredictionAlignment(nn.Module):
    """Compares the scores of two user-item pairs, in the tables and in their projections.

    Each view's sigmoid of the score difference over `temperature` is the other's constant target,
    under binary cross-entropy. The projected view does not train the tables.
    """

    def __init__(self, num_users: int, num_items: int, temperature: float) -> None:
        super().__init__()
        self.num_users, self.num_items, self.temperature = num_users, num_items, temperature

    def sample_pairs(self, comparison_count: int, device: torch.device) -> Tensor:
        """Uniform user indices and item indices, as (2, 2, `comparison_count`)."""
        sizes, shape = (self.num_users, self.num_items), (2, comparison_count)
        return torch.stack([torch.randint(size, shape, device=device) for size in sizes])

    def forward(self, tables: Sequence[Tensor], projections: Tensor, pairs: Tensor) -> Tensor:
        """The sum of both views' mean losses. `projections` is as for `RankingHead`."""
        users, items = map(upcast_half, self._gather_pairs(tables, pairs))
        projection = multiply_matrices(*map(upcast_half, (projections[0], projections[1].T)))
        projected_scores = (transform_rows(users.detach(), projection) * items.detach()).sum(1)
        scores = torch.stack([(users * items).sum(1), projected_scores])
        logits = torch.sub(*scores.unflatten(1, (2, -1)).unbind(1)) / self.temperature
        targets = logits.detach().flip(0).sigmoid()
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return sum_reproducibly(losses.flatten()) / pairs.shape[2]

    def _gather_pairs(self, tables: Sequence[Tensor], pairs: Tensor) -> list[Tensor]:
        """The user rows and the item rows of `pairs`. The sharded form overrides this."""
        return [gather_rows(x, indices.flatten()) for x, indices in zip(tables, pairs, strict=True)]
