"""Graph convolution without weight matrices or nonlinearities, as in LightGCN."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from hyperrec_kernels.ops.spmm.propagation import propagate
from hyperrec_kernels.sparse import Csr, Entries, Sparse, SparseMatrix, read_unweighted, to_csr
from hyperrec_kernels.sparse.normalization import build_bipartite_csr

# The row indices, column indices and values of some entries of a matrix.
Block = tuple[Tensor, Tensor, Tensor]
_CHUNK_ENTRIES = 2**20  # weighting takes about 70 bytes of temporaries for each entry


def assemble_adjacency(blocks: Iterable[Block], node_count: int) -> Csr:
    """The square matrix that is the sum of `blocks`, in torch's default dtype."""
    rows, columns, values = (torch.cat(parts) for parts in zip(*blocks, strict=True))
    values = values.to(torch.get_default_dtype())
    return Entries(rows, columns, values, (node_count, node_count)).to_csr()


def _weight_rows(adjacency: Csr, rows: Tensor, confidences: Csr, keys: Tensor) -> Tensor:
    """The weighted values of `rows`. `keys` are the row-major indices of `confidences`' entries."""
    chunk, (user_count, item_count) = adjacency.take(rows), confidences.shape
    chunk_rows, lengths = chunk.get_row_indices(), chunk.offsets.diff()
    nodes, columns = rows[chunk_rows], chunk.columns.long()
    users, items = nodes.minimum(columns), nodes.maximum(columns) - user_count
    queries = (users * item_count + items).where((items >= 0) & (items < item_count), -1)
    indices = torch.searchsorted(keys, queries).clamp_(max=len(keys) - 1)
    is_interaction, old_values = keys[indices] == queries, chunk.values
    values = old_values * confidences.values[indices]
    old_sums, new_sums = (
        torch.segment_reduce(x.abs() * is_interaction, "sum", lengths=lengths)
        for x in (old_values, values)
    )
    values *= (old_sums / new_sums).nan_to_num_()[chunk_rows]
    return values.where(is_interaction, old_values)


class LGConv(nn.Module):
    """`Σ_l hop_weights[l] · Aˡ x` from l = 0, for a square `adjacency` A: (N, d) → (N, d).

    The default `hop_weights` give one hop, `A x`. If the rows of `x` are of several node types,
    such as users and then items, `node_counts` is the number of each type.
    """

    hop_weights: Tensor
    rounds_to_bfloat16 = False  # set during a step on a large graph, to halve the memory traffic

    def __init__(
        self,
        adjacency: Sparse,
        hop_weights: Tensor | Sequence[float] = (0.0, 1.0),
        node_counts: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.adjacency = SparseMatrix(adjacency)
        row_count = self.adjacency.shape[0]
        self.node_counts = [row_count] if node_counts is None else list(node_counts)
        expected_shape = (sum(self.node_counts),) * 2
        if self.adjacency.shape != expected_shape:
            raise ValueError(
                f"adjacency must have shape {expected_shape}, got {self.adjacency.shape}"
            )
        weights = torch.as_tensor(hop_weights, dtype=self.adjacency.dtype)
        self.register_buffer("hop_weights", weights.to(self.adjacency.device), persistent=False)

    @staticmethod
    def from_interactions(
        interactions: Sparse, hop_weights: Tensor | Sequence[float] = (0.0, 1.0)
    ) -> "LGConv":
        """The convolution over users and then items, with entries 1 / √(product of degrees)."""
        is_csr = isinstance(interactions, Csr)
        matrix = interactions if is_csr else read_unweighted(interactions, "interactions")
        return LGConv(build_bipartite_csr(matrix), hop_weights, matrix.shape)

    def forward(self, x: Tensor, row_mask: Tensor | None = None) -> Tensor:
        """Rows where `row_mask` is False are zero, and cost nothing in the last hop."""
        is_rounded = self.rounds_to_bfloat16 and x.dtype == torch.float32
        if not is_rounded or len(self.hop_weights) == 1:
            return propagate(self.adjacency, x, self.hop_weights, wanted=row_mask)
        return propagate(self.adjacency, x.bfloat16(), self.hop_weights, wanted=row_mask).float()

    def weight_interactions(self, confidences: Csr) -> None:
        """Scale the entries between users and items, the first two node types, by `confidences`.

        Each row's entries keep their sum, so a node becomes a weighted mean of its neighbours.
        """
        adjacency, device = to_csr(self.adjacency), self.adjacency.device
        confidences, values = confidences.to(device), torch.empty_like(adjacency.values)
        keys = confidences.get_row_indices() * confidences.shape[1] + confidences.columns
        chunk_indices = adjacency.offsets[:-1] // _CHUNK_ENTRIES
        row_counts = chunk_indices.unique_consecutive(return_counts=True)[1].tolist()
        for rows in torch.arange(adjacency.shape[0], device=device).split(row_counts):
            entries = slice(int(adjacency.offsets[rows[0]]), int(adjacency.offsets[rows[-1] + 1]))
            values[entries] = _weight_rows(adjacency, rows, confidences, keys)
        self.adjacency = SparseMatrix(adjacency._replace(values=values))

    def split_nodes(self, x: Tensor) -> tuple[Tensor, ...]:
        """One view of `x` for each node type."""
        return x.split(self.node_counts)
