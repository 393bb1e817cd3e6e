"""Hypergraph convolution over the motif channels of a social graph: HMGCN's Eq. 6."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor, nn

from hyperrec_kernels._core import checks
from hyperrec_kernels.ops.motif.adjacency import motif_channels
from hyperrec_kernels.ops.spmm.propagation import propagate_channels
from hyperrec_kernels.sparse import Csr, Sparse, SparseMatrix, read_pattern
from hyperrec_kernels.sparse.motifs import MotifChannels

CHANNEL_NAMES = MotifChannels._fields
# Counting M10 costs one addition for each pair of an item's users. This limits it to seconds.
_MAX_PURCHASE_ADDITIONS = 4 * 10**9
_is_counting_deferred = ContextVar("is_counting_deferred", default=False)


@contextmanager
def defer_motif_counting(enabled: bool) -> Iterator[None]:
    """A `MotifConv` created in this block counts its motifs on first use.

    Its sharded form can then count only the rows of its own shard.
    """
    token = _is_counting_deferred.set(enabled)
    try:
        yield
    finally:
        _is_counting_deferred.reset(token)


class MotifConv(nn.Module):
    """`Σ_c Σ_l weights[c, l] · A_cˡ x` over the named `motif_channels` A_c: (U, d) → (U, d).

    `min_shared` is as for `motif_channels`. With `cap_purchases`, the purchase channel is limited
    to about the size of `interactions`, and `notes` describes the limits that took effect.
    """

    def __init__(
        self,
        social: Sparse,
        interactions: Sparse,
        channel_names: Sequence[str] = CHANNEL_NAMES,
        *,
        min_shared: int = 4,
        cap_purchases: bool = True,
    ) -> None:
        super().__init__()
        checks.check_count("the number of channel_names", len(channel_names), 1)
        for name in channel_names:
            checks.check_choice("each of channel_names", name, CHANNEL_NAMES)
        self.channel_names, self.channels = tuple(channel_names), nn.ModuleList()
        self.user_count = int(interactions.shape[0])
        self.notes: list[str] = []
        self._limits: dict[str, Any] = {}
        if "purchase" not in channel_names:
            self._limits = {"max_item_degree": 1}  # no pair of users shares such an item
        elif cap_purchases:
            self._limits = _choose_purchase_limits(read_pattern(interactions, "interactions"))
        self._count_motifs: Callable[..., MotifChannels] | None = partial(
            motif_channels, social, interactions, min_shared=min_shared, **self._limits
        )
        if not _is_counting_deferred.get():
            self._build_channels()

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        """`weights` is (channels, hops + 1)."""
        if self._count_motifs is not None:
            self._build_channels()
            self.channels.to(weights.device, weights.dtype)
        return propagate_channels(self.channels, x, weights)

    def _build_channels(self, rows: slice = slice(None)) -> None:
        """Count the motifs of `rows`, and release the input graphs."""
        assert self._count_motifs is not None
        matrices, self._count_motifs = self._count_motifs(rows=rows), None
        self.channels.extend(getattr(matrices, name) for name in self.channel_names)
        if "purchase" in self.channel_names and self._limits:
            self._describe_limits(matrices.purchase)

    def _describe_limits(self, purchase: SparseMatrix) -> None:
        neighbor_limit = self._limits["max_neighbors"]
        if self._has_row_of_length(purchase, neighbor_limit):
            self.notes.append(
                f"the purchase channel keeps each user's {neighbor_limit} closest users"
            )
        if (degree_limit := self._limits.get("max_item_degree")) is not None:
            self.notes.append(f"the purchase channel skips items with over {degree_limit:,} users")

    def _has_row_of_length(self, matrix: SparseMatrix, length: int) -> bool:
        return length in matrix.offsets.diff()


def _choose_purchase_limits(interactions: Csr) -> dict[str, Any]:
    """The keywords of `motif_channels` that bound M10's size and the additions to count it."""
    mean_user_degree = len(interactions.columns) // max(interactions.shape[0], 1)
    limits = {"max_neighbors": max(32, mean_user_degree)}
    item_degrees = interactions.columns.bincount().sort().values
    kept_count = int((item_degrees.double().square().cumsum(0) <= _MAX_PURCHASE_ADDITIONS).sum())
    if kept_count < len(item_degrees):
        limits["max_item_degree"] = int(item_degrees[kept_count]) - 1
    return limits
