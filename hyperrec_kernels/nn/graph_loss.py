"""A softmax ranking loss over every interaction, at about the cost of a graph convolution."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperrec_kernels._core.dtypes import get_compute_dtype
from hyperrec_kernels.ops.logsumexp.matmul import matmul_logsumexp
from hyperrec_kernels.ops.lorentz.geometry import normalize
from hyperrec_kernels.ops.sddmm.edge_loss import compute_edge_loss
from hyperrec_kernels.ops.spmm.rows import gather_rows
from hyperrec_kernels.sparse import Csr, SparseMatrix
from hyperrec_kernels.sparse.confidence import compute_item_totals, divide_by_mean

_BLOCK_SIZES = 256, 128, 64, 32, 16
# An item that is rarely drawn gets a noisy gradient, and one that is never drawn stays on top.
_MIN_DRAWS_PER_ITEM = 0.7
_MIN_BLOCK_COUNT = 16


class Blocks(NamedTuple):
    """The users of a step, shuffled into blocks, and the negative items of each block."""

    user_idx: Tensor  # (blocks, block_size); a few users appear twice, as padding
    slot_idx: Tensor  # (users,): the index of each user in the flattened `user_idx`
    neg_idx: Tensor  # (blocks, negatives)


def choose_block_size(num_users: int, num_items: int, negative_count: int) -> int:
    """The largest block size at which a step still draws enough negatives to cover the items."""
    block_count = max(_MIN_DRAWS_PER_ITEM * num_items / negative_count, _MIN_BLOCK_COUNT)
    return next((n for n in _BLOCK_SIZES if n * block_count <= num_users), _BLOCK_SIZES[-1])


class GraphLoss(nn.Module):
    """Over all edges (u, i), the mean of `log(1 + w Σ_j exp((s(u, j) - s(u, i)) / temperature))`.

    The negatives j are those of u's block, so their sum is computed once for each user. They are
    drawn in proportion to `(1 + their users) ** negative_power`, and `w` is
    `effective_negatives / negative_count`. A `block_size` of 0 is chosen from the shape.
    `edge_weights`, in CSR order, weight the edges and the items' user counts.
    """

    negative_cdf: Tensor
    edge_weights: Tensor | None
    temperature: Tensor  # on the device, so that a captured step sees it change

    def __init__(
        self,
        interactions: Csr,
        *,
        score: str,
        curvature_k: float,
        negative_count: int,
        effective_negatives: float,
        negative_power: float,
        block_size: int = 0,
        reduction: str = "mean",
        edge_weights: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.num_users, self.num_items = interactions.shape
        self.interactions = SparseMatrix(interactions)
        self.score, self.curvature_k, self.negative_count = score, curvature_k, negative_count
        self.scale = 1 / self.interactions.nnz if reduction == "mean" else 1.0
        self.shift = math.log(effective_negatives / negative_count)
        block_size = block_size or choose_block_size(*interactions.shape, negative_count)
        self.block_size = min(block_size, self.num_users)
        item_totals = self.interactions.T.offsets.diff()
        if edge_weights is not None:
            totals = compute_item_totals(interactions._replace(values=edge_weights))
            item_totals = totals.to(item_totals.device)
            edge_weights = divide_by_mean(edge_weights).to(item_totals.device)
        self.register_buffer("edge_weights", edge_weights)
        popularity = (1 + item_totals.double()) ** negative_power
        self.register_buffer("negative_cdf", popularity.cumsum(0)[:-1] / popularity.sum())
        self.register_buffer("temperature", popularity.new_ones(()))

    def sample_blocks(self) -> Blocks:
        """Negatives are stratified, so each item is drawn almost exactly its expected count."""
        device, block_count = self.negative_cdf.device, -(-self.num_users // self.block_size)
        order = torch.randperm(block_count * self.block_size, device=device)
        slots = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=device))
        draw_count = block_count * self.negative_count
        quantiles = torch.rand(draw_count, dtype=torch.float64, device=device)
        quantiles.add_(torch.arange(draw_count, device=device)).div_(draw_count)
        draws = torch.searchsorted(self.negative_cdf, quantiles, right=True)
        return Blocks(
            (order % self.num_users).view(block_count, -1),
            slots[: self.num_users],
            draws[torch.randperm(draw_count, device=device)].view(block_count, -1),
        )

    def forward(self, blocks: Blocks, users: Tensor, items: Tensor) -> Tensor:
        score = self.score
        if score == "cosine":
            users, items, score = normalize(users), normalize(items), "dot"
        temperature = self.temperature.to(get_compute_dtype(users))
        options: dict[str, Any] = {
            "score": score,
            "temperature": temperature,
            "curvature_k": self.curvature_k,
        }
        sums = matmul_logsumexp(*self._gather_blocks(blocks, users, items), **options)
        offsets = self._select_user_values(blocks, sums) + self.shift
        items = self._select_linked_items(items)
        return self.scale * compute_edge_loss(
            self.interactions, users, items, offsets, factors=self.edge_weights, **options
        )

    def _gather_blocks(self, blocks: Blocks, users: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of each block's users and negatives."""
        return (
            gather_rows(users, blocks.user_idx.flatten()).unflatten(0, blocks.user_idx.shape),
            gather_rows(items, blocks.neg_idx.flatten()).unflatten(0, blocks.neg_idx.shape),
        )

    def _select_user_values(self, blocks: Blocks, values: Tensor) -> Tensor:
        """One value for each row of `self.interactions`, from one for each slot of the blocks."""
        return values.flatten().index_select(0, blocks.slot_idx)

    def _select_linked_items(self, items: Tensor) -> Tensor:
        """One row for each column of `self.interactions`."""
        return items
