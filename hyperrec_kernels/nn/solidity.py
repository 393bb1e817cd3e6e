"""SHT's self-supervision, Eq. 9–12: a label for how likely an observed edge is not noise."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperrec_kernels._core.dtypes import upcast_half
from hyperrec_kernels.nn.initialization import create_xavier_parameter
from hyperrec_kernels.nn.transformer import HypergraphTransformer
from hyperrec_kernels.ops.product.matmul import multiply_matrices
from hyperrec_kernels.ops.solidity.labels import solidity_labels, solidity_loss
from hyperrec_kernels.ops.spmm.rows import compact_rows
from hyperrec_kernels.sparse import Csr, Entries

# The user side's transformer and the item side's. They share their key matrix.
Sides = Sequence[HypergraphTransformer]
# The user table and the item table.
Tables = Sequence[Tensor]
_RESIDUAL_UNITS = 2


class SolidityLabeller(nn.Module):
    """A meta network that users and items share, and a two-layer scorer of edges on top of it.

    An edge index refers to the entries of `interactions`, in CSR order. With `outer_residual`,
    Eq. 11 adds Γᵢ + Γⱼ after its activation, and otherwise before it.
    """

    edges: Tensor
    output_bias: Tensor

    def __init__(
        self,
        interactions: Csr,
        dim: int,
        *,
        meta: bool = True,
        output_bias: bool = True,
        outer_residual: bool = False,
    ) -> None:
        super().__init__()
        self.num_users, self.num_items = interactions.shape
        self.num_edges, self.meta = len(interactions.columns), meta
        self.outer_residual = outer_residual
        # Both endpoints are packed into one int64, so that a sampled edge costs one cache miss.
        edges = interactions.get_row_indices() << 32 | interactions.columns.long()
        self.register_buffer("edges", edges, persistent=False)
        self.weight_generator = create_xavier_parameter(dim * dim, dim)  # V₁
        self.weight_base = create_xavier_parameter(dim, dim)  # W₀
        self.shift_generator = create_xavier_parameter(dim, dim)  # V₂
        self.shift_bias = nn.Parameter(torch.zeros(dim))  # b₀
        self.mixer = create_xavier_parameter(dim, 2 * dim)  # T
        self.mixer_bias = nn.Parameter(torch.zeros(dim))  # c
        self.output = create_xavier_parameter(1, dim)  # d
        if output_bias:
            self.output_bias = nn.Parameter(torch.zeros(()))
        else:
            self.register_buffer("output_bias", torch.zeros(()), persistent=False)

    def forward(self, sides: Sides, tables: Tables, user_idx: Tensor, item_idx: Tensor) -> Tensor:
        """Eq. 9–11: the label, in (0, 1), of each pair of a user and an item."""
        users, items, user_idx, item_idx = self._select_rows(tables, user_idx, item_idx)
        rows = self._pad_rows(users), self._pad_rows(items), user_idx, item_idx
        return solidity_labels(*rows, *self._compute_scorer_arguments(sides))

    def compute_loss(
        self,
        sides: Sides,
        tables: Tables,
        edge_idx: Tensor,
        scale: float,
        prediction_tables: Tables | None = None,
    ) -> Tensor:
        """Eq. 12, which ranks the first half of `edge_idx` against the second half.

        `scale` multiplies the gap between two labels. Predictions are dot products of
        `prediction_tables`, by default of `tables`.
        """
        user_idx, item_idx = self.get_endpoints(edge_idx)

        def gather_endpoints(tables: Tables) -> tuple[Tensor, ...]:
            users, items, user_rows, item_rows = self._select_rows(tables, user_idx, item_idx)
            users, user_rows = compact_rows(users, user_rows)
            items, item_rows = compact_rows(items, item_rows)
            return self._pad_rows(users), self._pad_rows(items), user_rows, item_rows

        prediction_rows: Sequence[Tensor | None] = (None, None)
        if prediction_tables is not None:
            prediction_rows = gather_endpoints(prediction_tables)[:2]
        return solidity_loss(
            *gather_endpoints(tables),
            *self._compute_scorer_arguments(sides),
            scale,
            *prediction_rows,
        )

    def sample_edges(self, fraction: float, limit: int = 0) -> Tensor:
        """Edge indices for `compute_loss`: `fraction` of all, up to `limit` unless that is 0."""
        count = min(int(fraction * self.num_edges), limit or self.num_edges)
        return torch.randint(self.num_edges, (2 * max(count // 2, 1),), device=self.edges.device)

    def get_endpoints(self, edge_idx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The user and the item of each edge of `edge_idx`, by default of every edge."""
        edges = self.edges if edge_idx is None else self._select_edges(edge_idx)
        return edges >> 32, edges & 0xFFFFFFFF

    def get_interactions(self) -> Csr:
        """The pattern of the edges."""
        ones = torch.ones_like(self.edges, dtype=torch.bool)
        return Entries(*self.get_endpoints(), ones, (self.num_users, self.num_items)).to_csr()

    def layers(self, hyperedges: Tensor, w_key: Tensor) -> Tensor:
        """The two affine maps that Eq. 9–11 apply to an endpoint, from both sides' `hyperedges`.

        The result is (layer, side, d + 1, d), and the last row of each map is its bias.
        """
        dim, means = len(w_key), upcast_half(hyperedges).mean(1)[..., None]
        means = means if self.meta else torch.zeros_like(means)

        def expand_to_sides(matrix: Tensor) -> Tensor:
            return upcast_half(matrix).expand(2, -1, -1)

        # Eq. 9–10: Γ = σ(W k + b) for keys k, with W and b generated from the mean hyperedge.
        generated = multiply_matrices(expand_to_sides(self.weight_generator), means)
        weights = generated.view(2, dim, dim) + self.weight_base
        shifts = (
            multiply_matrices(expand_to_sides(self.shift_generator), means)
            + self.shift_bias[:, None]
        )
        key_weights = multiply_matrices(weights, expand_to_sides(w_key))
        meta_layer = torch.cat([key_weights, shifts], 2).to(w_key.dtype)
        # Eq. 11: T[Γᵢ; Γⱼ] + Γᵢ + Γⱼ + c is a user's term plus an item's, so an edge costs O(d).
        mixers = self.mixer.view(dim, 2, dim).transpose(0, 1)
        if not self.outer_residual:
            mixers = mixers + torch.eye(dim, dtype=w_key.dtype, device=w_key.device)
        mixer_layer = torch.cat([mixers, self.mixer_bias[:, None].expand(2, dim, 1) / 2], 2)
        return torch.stack([meta_layer, mixer_layer]).mT

    def _compute_scorer_arguments(self, sides: Sides) -> tuple[Tensor, float, Tensor, Tensor]:
        """The direction, slope, bias and layers that the solidity ops take."""
        layers = self.layers(torch.stack([side.hyperedges for side in sides]), sides[0].w_key)
        direction, slope = self.output[0], sides[0].slope
        if self.outer_residual:
            direction, layers = _append_residual_units(direction, slope, layers)
        return direction, slope, self.output_bias, layers

    def _pad_rows(self, table: Tensor) -> Tensor:
        """The ops take square layers, so the tables get a zero column for each residual unit."""
        return F.pad(table, (0, _RESIDUAL_UNITS)) if self.outer_residual else table

    def _select_edges(self, edge_idx: Tensor) -> Tensor:
        return self.edges.take(edge_idx)

    def _select_rows(
        self, tables: Tables, user_idx: Tensor, item_idx: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The tables, and the indices of these rows in them. The sharded form overrides this."""
        return tables[0], tables[1], user_idx, item_idx


def _append_residual_units(
    direction: Tensor, slope: float, layers: Tensor
) -> tuple[Tensor, Tensor]:
    """`direction` and `layers` with two more hidden units, which add x = d · (Γᵢ + Γⱼ) to a logit.

    The units compute x and -x, and σ(x) - σ(-x) = (1 + slope) x.
    """
    dim, signs = len(direction), 1 - 2 * torch.arange(_RESIDUAL_UNITS, device=direction.device)
    weights = F.pad(layers[..., :dim, :], (0, _RESIDUAL_UNITS, 0, _RESIDUAL_UNITS))
    weights[1, :, :dim, dim:] = direction[:, None] * signs
    layers = torch.cat([weights, F.pad(layers[..., dim:, :], (0, _RESIDUAL_UNITS))], 2)
    return torch.cat([direction, signs.to(direction.dtype) / (1 + slope)]), layers
