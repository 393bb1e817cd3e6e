"""Training batches. All have one shape, padded with rows of weight 0."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperrec_kernels.models.config import TrainConfig
from hyperrec_kernels.nn import Batch
from hyperrec_kernels.ops.sampling.negatives import sample_negatives
from hyperrec_kernels.sparse import Csr, SparseMatrix, to_csr

_NO_SAMPLES = "nothing to train on: every user has either all items or none"


class Batches:
    """Each iteration is one epoch. A sample is an interaction or, with `pairs_per_user`, a user."""

    def __init__(
        self,
        interactions: SparseMatrix,
        config: TrainConfig,
        dtype: torch.dtype,
        edge_weights: Tensor | None = None,
    ) -> None:
        self.interactions, self.config, self.dtype = interactions, config, dtype
        self.edge_weights = (
            None if edge_weights is None else edge_weights.to(interactions.device, dtype)
        )
        self.arrays = to_csr(interactions)
        self.edge_users, self.degrees = self.arrays.get_row_indices(), self.arrays.offsets.diff()
        # A user who has every item has no negative to be ranked against.
        is_eligible = (self.degrees > 0) & (self.degrees < interactions.shape[1])
        if not is_eligible.any():
            raise ValueError(_NO_SAMPLES)
        self.padding_user = is_eligible.int().argmax()
        if not config.pairs_per_user:
            is_eligible = is_eligible[self.edge_users]
        elif config.sample_empty_users:
            is_eligible |= self.degrees == 0
        self.eligible_idx = is_eligible.nonzero()[:, 0]
        self.sample_count = len(self.eligible_idx)
        if config.pairs_per_user:
            self.sample_count = min(self.sample_count, config.users_per_epoch)
        popularity = interactions.T.offsets.diff().double() ** config.negative_power
        self.negative_cdf = popularity.cumsum(0) / popularity.sum()
        self.batch_size = min(config.batch_size, -(-self.sample_count // config.min_steps))

    def __len__(self) -> int:
        return -(-self.sample_count // self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        order = torch.randperm(len(self.eligible_idx), device=self.eligible_idx.device)
        order = order[: self.sample_count]
        padding, shape = (0, len(self) * self.batch_size - len(order)), (-1, self.batch_size)
        samples = self.eligible_idx[F.pad(order, padding)].view(shape)
        weights = F.pad(torch.ones_like(order, dtype=self.dtype), padding).view(shape)
        for sample_idx, weight in zip(samples, weights, strict=True):
            yield self._build_batch(sample_idx, weight)

    def _build_batch(self, sample_idx: Tensor, weight: Tensor) -> Batch:
        edge_idx, pair_count = sample_idx, self.config.pairs_per_user
        if pair_count:
            degrees, device = self.degrees[sample_idx, None], sample_idx.device
            is_used = torch.arange(pair_count, device=device) < degrees
            if self.config.sample_empty_users:  # their rows have weight 0, but need a valid edge
                sample_idx = sample_idx.where(is_used[:, 0], self.padding_user)
                degrees = self.degrees[sample_idx, None]
            random_values = torch.randint(2**62, (self.batch_size, pair_count), device=device)
            offsets = self.arrays.offsets[sample_idx, None]
            edge_idx = (offsets + random_values % degrees).flatten()
            weight = (weight[:, None] * is_used).flatten()
        if self.edge_weights is not None:
            weight = weight * self.edge_weights[edge_idx]
        user_idx = self.edge_users[edge_idx]
        pos_idx = self.arrays.columns[edge_idx].long()
        return Batch(user_idx, pos_idx, self._sample_negatives(user_idx), weight)

    def _sample_negatives(self, user_idx: Tensor) -> Tensor:
        shape, device = (1, self.config.negatives), user_idx.device
        if not self.config.shared_negatives:
            return sample_negatives(self.interactions, user_idx, self.config.negatives)
        if not self.config.negative_power:
            return torch.randint(self.interactions.shape[1], shape, device=device)
        quantiles = torch.rand(shape, dtype=torch.float64, device=device)
        return torch.searchsorted(self.negative_cdf[:-1], quantiles, right=True)


class UniformBatches:
    """Interactions that are drawn with replacement, with no index of all of them."""

    def __init__(self, interactions: Csr, config: TrainConfig, dtype: torch.dtype) -> None:
        degrees = interactions.offsets.diff()
        if not ((degrees > 0) & (degrees < interactions.shape[1])).any():
            raise ValueError(_NO_SAMPLES)
        self.interactions, self.dtype = interactions, dtype
        self.batch_size = min(config.batch_size, -(-len(interactions.columns) // config.min_steps))

    def sample_batch(self, neg_idx: Tensor) -> Batch:
        offsets, columns = self.interactions.offsets, self.interactions.columns
        edge_idx = torch.randint(len(columns), (self.batch_size,), device=columns.device)
        user_idx = torch.searchsorted(offsets[1:], edge_idx, right=True)
        weight = torch.ones_like(edge_idx, dtype=self.dtype)
        return Batch(user_idx, columns[edge_idx].long(), neg_idx, weight)
