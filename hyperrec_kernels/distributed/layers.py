"""The sharded form of each layer. It takes and returns this rank's rows of each table.

Every rank passes the same batch, and a loss is this rank's term of the total.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperrec_kernels._core import checks
from hyperrec_kernels._core.reductions import normalize_weights
from hyperrec_kernels.distributed.partition import RowPartition, plan_exchange
from hyperrec_kernels.distributed.process_group import ProcessGroup
from hyperrec_kernels.distributed.sharded_matrix import ShardedMatrix
from hyperrec_kernels.nn import Batch, HypergraphTransformer, LGConv, MotifConv, RankingHead
from hyperrec_kernels.nn.alignment import PredictionAlignment
from hyperrec_kernels.nn.graph_loss import Blocks, GraphLoss
from hyperrec_kernels.nn.penalties import BatchPenalty, ParameterPenalty
from hyperrec_kernels.nn.solidity import SolidityLabeller, Tables
from hyperrec_kernels.nn.transformer import matrices
from hyperrec_kernels.ops.hyperedge.attention import transform_rows
from hyperrec_kernels.sparse import Csr, SparseMatrix, to_csr


class ShardedLayer(nn.Module):
    """A layer becomes an instance of a subclass in place, so it keeps its parameters and names."""

    process_group: ProcessGroup

    def shard_state(self) -> None:
        """Replace the full graphs and tables that the layer holds by this rank's shards."""

    def _partition(self, *sizes: int) -> RowPartition:
        return RowPartition(self.process_group, *sizes)


def _take_local_rows(matrix: SparseMatrix, partition: RowPartition) -> Csr:
    rows = torch.arange(matrix.shape[0], device=matrix.device)
    return to_csr(matrix).take(partition.get_local_shard(rows))


class ShardedLGConv(ShardedLayer, LGConv):
    def shard_state(self) -> None:
        partition = self._partition(*self.node_counts)
        local_rows = _take_local_rows(self.adjacency, partition)
        del self.adjacency
        self.local_adjacency = ShardedMatrix(partition, local_rows)
        self.node_counts = partition.local_sizes

    def forward(self, x: Tensor, row_mask: Tensor | None = None) -> Tensor:
        """It computes every row, whatever `row_mask` is."""
        return self.local_adjacency(x, self.hop_weights)


class ShardedMotifConv(ShardedLayer, MotifConv):
    def shard_state(self) -> None:
        partition = self._partition(self.user_count)
        is_deferred = self._count_motifs is not None
        if is_deferred:
            self._build_channels(partition.local_slices[0])
        for index, channel in enumerate(self.channels):
            assert isinstance(channel, SparseMatrix)
            local_rows = to_csr(channel) if is_deferred else _take_local_rows(channel, partition)
            self.channels[index] = ShardedMatrix(partition, local_rows)

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        first, *rest = (a(x, row) for a, row in zip(self.channels, weights, strict=True))
        return sum(rest, first)

    def _has_row_of_length(self, matrix: SparseMatrix, length: int) -> bool:
        return self.process_group.all_reduce_any(super()._has_row_of_length(matrix, length))


class ShardedHypergraphTransformer(ShardedLayer, HypergraphTransformer):
    def forward(self, x: Tensor) -> Tensor:
        return transform_rows(x, matrices([self], [x])[0])

    def _reduce_node_sums(self, sums: Tensor) -> Tensor:
        return self.process_group.all_reduce_sum(sums)


class ShardedSolidityLabeller(ShardedLayer, SolidityLabeller):
    def shard_state(self) -> None:
        self.edges = self._partition(self.num_edges).get_local_shard(self.edges)

    def _select_edges(self, edge_idx: Tensor) -> Tensor:
        """This rank's shard of the pairs of edges, each of which has one edge in either half."""
        group = self.process_group
        edge_idx = checks.check_index_range("edge_idx", edge_idx.long(), self.num_edges)
        local_idx = edge_idx - group.get_local_slice(self.num_edges).start
        is_local = (local_idx >= 0) & (local_idx < len(self.edges))
        edges = self.edges.take(local_idx * is_local) if len(self.edges) else edge_idx
        pairs = group.all_reduce_sum(edges * is_local).view(2, -1)
        return pairs[:, group.get_local_slice(pairs.shape[1])].flatten()

    def _select_rows(
        self, tables: Tables, user_idx: Tensor, item_idx: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        users, user_idx = self._partition(self.num_users).fetch_rows(tables[0], user_idx)
        items, item_idx = self._partition(self.num_items).fetch_rows(tables[1], item_idx)
        return users, items, user_idx, item_idx


class ShardedPredictionAlignment(ShardedLayer, PredictionAlignment):
    def _gather_pairs(self, tables: Tables, pairs: Tensor) -> list[Tensor]:
        pairs = pairs[..., self.process_group.get_local_slice(pairs.shape[2])]
        users, user_idx = self._partition(self.num_users).fetch_rows(tables[0], pairs[0])
        items, item_idx = self._partition(self.num_items).fetch_rows(tables[1], pairs[1])
        return super()._gather_pairs((users, items), torch.stack([user_idx, item_idx]))


class ShardedRankingHead(ShardedLayer, RankingHead):
    def shard_state(self) -> None:
        # A mean is over the full batch, so `_select_rows` divides the weights by their total.
        self.batch_reduction, self.reduction = self.reduction, "sum"

    def mark_used_rows(self, batch: Batch, nodes: Tensor) -> None:
        return None

    def _select_rows(
        self, batch: Batch, users: Tensor, items: Tensor
    ) -> tuple[Batch, Tensor, Tensor]:
        user_idx, pos_idx, neg_idx, weight = batch
        weight = users.new_ones(len(user_idx)) if weight is None else weight
        rows = self.process_group.get_local_slice(len(user_idx))
        neg_idx = neg_idx[rows] if len(neg_idx) == len(user_idx) else neg_idx
        users, user_idx = self._partition(self.num_users).fetch_rows(users, user_idx[rows])
        item_partition = self._partition(self.num_items)
        items, pos_idx, neg_idx = item_partition.fetch_rows(items, pos_idx[rows], neg_idx)
        weight = normalize_weights(weight, self.batch_reduction)[rows]
        return Batch(user_idx, pos_idx, neg_idx, weight), users, items

    def _draw_noise(self, row_count: int, users: Tensor) -> Tensor:
        """Every rank draws all rows, so that the ranks' random states stay equal."""
        return super()._draw_noise(row_count, users)[self.process_group.get_local_slice(row_count)]


class ShardedGraphLoss(ShardedLayer, GraphLoss):
    """A rank sums over the negatives of its share of the blocks, and over its own users' edges."""

    def shard_state(self) -> None:
        local_rows = _take_local_rows(self.interactions, self._partition(self.num_users))
        if self.edge_weights is not None:
            first_user = self.process_group.get_local_slice(self.num_users).start
            start = int(self.interactions.offsets[first_user])
            self.edge_weights = self.edge_weights[start : start + len(local_rows.columns)].clone()
        item_partition = self._partition(self.num_items)
        self.exchange, columns = plan_exchange(item_partition, local_rows.columns.long())
        shape = local_rows.shape[0], sum(self.exchange.receive_counts)
        self.interactions = SparseMatrix(local_rows._replace(columns=columns.int(), shape=shape))

    def _gather_blocks(self, blocks: Blocks, users: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.process_group.get_local_slice(len(blocks.user_idx))
        users, user_idx = self._partition(self.num_users).fetch_rows(users, blocks.user_idx[rows])
        items, neg_idx = self._partition(self.num_items).fetch_rows(items, blocks.neg_idx[rows])
        return super()._gather_blocks(Blocks(user_idx, blocks.slot_idx, neg_idx), users, items)

    def _select_user_values(self, blocks: Blocks, values: Tensor) -> Tensor:
        group, block_count = self.process_group, len(blocks.user_idx)
        rows = group.get_local_slice(block_count)
        values = group.all_reduce_sum(F.pad(values, (0, 0, rows.start, block_count - rows.stop)))
        return super()._select_user_values(blocks, values)[group.get_local_slice(self.num_users)]

    def _select_linked_items(self, items: Tensor) -> Tensor:
        return self.exchange(items)


class ShardedParameterPenalty(ShardedLayer, ParameterPenalty):
    def _compute_dense_term(self, dense: Tensor) -> Tensor:
        """Dense parameters are replicated, so each rank contributes an equal fraction."""
        return super()._compute_dense_term(dense) / self.process_group.world_size


class ShardedBatchPenalty(ShardedLayer, BatchPenalty):
    def _sum_squared_norms(self, table: Tensor, node_idx: Tensor, weight: Tensor) -> Tensor:
        rows = self.process_group.get_local_slice(len(node_idx))
        partition = self._partition(self.num_users, self.num_items)
        table, node_idx = partition.fetch_rows(table, node_idx[rows])
        return super()._sum_squared_norms(table, node_idx, weight[rows])


SHARDED_FORMS: dict[type[nn.Module], type[ShardedLayer]] = {
    BatchPenalty: ShardedBatchPenalty,
    GraphLoss: ShardedGraphLoss,
    HypergraphTransformer: ShardedHypergraphTransformer,
    LGConv: ShardedLGConv,
    MotifConv: ShardedMotifConv,
    ParameterPenalty: ShardedParameterPenalty,
    PredictionAlignment: ShardedPredictionAlignment,
    RankingHead: ShardedRankingHead,
    SolidityLabeller: ShardedSolidityLabeller,
}
