"""Motif-based hypergraph convolution in hyperbolic space, for social recommendation."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperrec_kernels._core.settings import setting
from hyperrec_kernels.models.base import Model
from hyperrec_kernels.models.config import (
    WHOLE_GRAPH_TRAINING,
    ModelConfig,
    TrainConfig,
    override_default,
)
from hyperrec_kernels.models.registry import register_model
from hyperrec_kernels.nn import Batch, LGConv, MotifConv
from hyperrec_kernels.nn.graph_conv import assemble_adjacency
from hyperrec_kernels.nn.motif_conv import CHANNEL_NAMES
from hyperrec_kernels.nn.spectral import compute_spectrum
from hyperrec_kernels.ops.lorentz.geometry import expmap0, logmap0, normalize
from hyperrec_kernels.sparse import Csr, Sparse, read_unweighted
from hyperrec_kernels.sparse.normalization import build_bipartite_csr

_INITIAL_POPULARITY = 0.5
_DEFAULT_TRAINING = replace(
    WHOLE_GRAPH_TRAINING,
    epochs=6,
    effective_negatives=128,
    lr=0.028,
    dense_lr_scale=0.2,
    decoupled_decay=0.1,
    refit_lr_scale=0.4,
)


@dataclass(frozen=True)
class HMGCNConfig(ModelConfig):
    """The field defaults are the `default` recipe."""

    score: str = override_default("score", "lorentz")
    temperature: float | None = override_default("temperature", 0.28)
    training: TrainConfig = _DEFAULT_TRAINING
    motif_layers: int = setting(2, "L₁, the hops of each motif channel", allow_zero=True)
    layers: int = setting(3, "L₂, the hops of the hyperbolic convolution")
    without: str = setting("none", "a motif channel to leave out", choices=("none", *CHANNEL_NAMES))
    curvature_k: float = setting(
        1.0, "k, for the curvature -1/k; a very large one makes space Euclidean"
    )
    min_shared: int = setting(4, "items that two users must share in the purchase channel")
    cap_purchases: bool = setting(
        True, "bound the purchase channel's size and the work to build it"
    )
    mean_aggregation: bool = setting(True, "average neighbours in Eq. 16–17, and then the layers")
    points: bool = setting(False, "store the tables as points on the hyperboloid, not as tangents")
    spectral_init: bool = setting(True, "start from the interactions' singular vectors")
    init_range: float = setting(0.05, "tangent coordinates start as if uniform within ± this")
    noise: float = setting(1.5, "norm of the noise added to each user in the loss", allow_zero=True)
    friend_weight: float | None = override_default("friend_weight", None)
    popularity: float | None = setting(
        None,
        "with a Lorentz score: rank an item as if it were closer by "
        "this × temperature × log(1 + its users); None chooses it on validation",
        allow_zero=True,
    )


_MINIBATCH_RECIPE = HMGCNConfig(
    spectral_init=False,
    popularity=0.0,
    training=TrainConfig(
        epochs=100, patience=6, batch_size=16384, min_steps=12, negatives=256, average=True, lr=7e-3
    ),
)
_PAPER_RECIPE = replace(
    _MINIBATCH_RECIPE,
    score="lorentz_sq",
    loss="margin",
    margin=0.1,
    temperature=1.0,
    reduction="sum",
    cap_purchases=False,
    points=True,
    init_range=0.1,
    noise=0.0,
    rerank_weight=0.0,
    training=TrainConfig(
        epochs=300, patience=30, optimizer="sgd", momentum=0.95, weight_decay=1e-3
    ),
)
_RECIPES = {"default": HMGCNConfig(), "minibatch": _MINIBATCH_RECIPE, "paper": _PAPER_RECIPE}


@register_model("hmgcn")
class HMGCN(Model):
    """`interactions` is users × items, and `social` users × users with (i, j) if i trusts j.

    `config` is an `HMGCNConfig` or a recipe's name. The tables that `model()` returns are
    tangents at the origin; the Lorentz scores apply Eq. 19–20 to them without forming the points.
    """

    title = "Hyperbolic motif-based graph convolution; needs social links"
    recipes: ClassVar = _RECIPES
    needs_social = True
    table_names = ("users", "items", "influence", "item_rarities")
    config: HMGCNConfig
    item_rarities: Tensor

    def __init__(
        self, interactions: Sparse, social: Sparse, config: HMGCNConfig | str | None = None
    ) -> None:
        matrix = read_unweighted(interactions, "interactions")
        device = matrix.offsets.device
        links = read_unweighted(social, "social", (matrix.shape[0],) * 2).to(device)
        super().__init__(matrix, config, social=links)
        c = self.config
        names = [name for name in CHANNEL_NAMES if name != c.without]
        self.motif_conv = MotifConv(
            social, interactions, names, min_shared=c.min_shared, cap_purchases=c.cap_purchases
        )
        self.conv = _create_social_conv(matrix, links, c)
        self.head.curvature_k, self.head.noise = c.curvature_k, c.noise
        self.users, self.items, self.influence = _create_tables(matrix, c)
        self.layer_weights = nn.Parameter(torch.full((c.motif_layers + 1,), 1 / 3))  # α
        self.channel_weights = nn.Parameter(torch.full((len(names),), 1 / 3))  # β
        self._set_item_totals(matrix.columns.bincount(minlength=self.num_items))
        self.lengthens_items = c.score.startswith("lorentz") and c.popularity != 0
        if self.lengthens_items and c.popularity is None:
            self.register_buffer("base_popularity", torch.tensor(_INITIAL_POPULARITY))
        self.to(device)

    def forward(self) -> tuple[Tensor, Tensor]:
        users, items = self.tangents()
        if self.lengthens_items:
            factor = self.get_popularity() * self.temperature
            items = _lengthen_items(items, self.item_rarities, factor)
        scale = self.config.curvature_k**-0.5  # the same ranking, for scores with k = 1
        return scale * users, scale * items

    def tangents(self, batch: Batch | None = None) -> tuple[Tensor, Tensor]:
        """Eq. 6–18. Given a `batch`, the rows that it does not read may be zero."""
        tables: list[Tensor] = [self.users, self.items, self.influence]
        if self.config.points:
            tables = [logmap0(table, k=self.config.curvature_k)[:, 1:] for table in tables]
        users, items, influence = tables
        users = self.motif_conv(users, self.channel_weights.outer(self.layer_weights))  # Eq. 6
        # Eq. 7–15 map these to the hyperboloid and back, and log₀(exp₀ u) = u.
        nodes = torch.cat([users, items, influence])
        row_mask = None if batch is None else self.head.mark_used_rows(batch, nodes)
        users, items, _ = self.conv.split_nodes(self.conv(nodes, row_mask))  # Eq. 16–18
        return users, items

    def loss(
        self, user_idx: Tensor, pos_idx: Tensor, neg_idx: Tensor, weight: Tensor | None = None
    ) -> Tensor:
        """Eq. 19–21."""
        batch = Batch(user_idx, pos_idx, neg_idx, weight)
        return self._compute_ranking_loss(batch, *self.tangents(batch))

    def parameter_groups(self) -> list[dict[str, Any]]:
        tables, dense = super().parameter_groups()
        manifold = "lorentz" if self.config.points else "euclidean"
        return [tables | {"manifold": manifold, "k": self.config.curvature_k}, dense]

    @property
    def notes(self) -> list[str]:
        return self.motif_conv.notes

    def compute_popularity_slopes(self, scores: Tensor, log_degrees: Tensor) -> Tensor:
        return log_degrees * (2 * scores.abs().sqrt() if self.config.score == "lorentz_sq" else 1)

    def _set_item_totals(self, totals: Tensor) -> None:
        log_totals = totals[:, None].log1p()
        rarities = (log_totals.max() - log_totals).to(self.items)
        self.register_buffer("item_rarities", rarities, persistent=False)

    def _compute_training_tables(self) -> tuple[Tensor, Tensor]:
        lengthens_items, self.lengthens_items = self.lengthens_items, False
        try:
            users, items = (self.config.curvature_k**0.5 * table for table in self())
        finally:
            self.lengthens_items = lengthens_items
        return users, items


def _lengthen_items(items: Tensor, rarities: Tensor, factor: float) -> Tensor:
    """Drawing negatives by popularity pushes popular items away. To undo that, the other tangents
    are lengthened, which adds about as much to their distances from users."""
    return items.addcmul(normalize(items), rarities, value=factor)


def _create_tables(interactions: Csr, config: HMGCNConfig) -> list[nn.Parameter]:
    """The users, items and influences: tangents at the origin or, with `points`, their images."""
    (num_users, num_items), bound = interactions.shape, config.init_range
    tables = [
        torch.empty(row_count, config.dim).uniform_(-bound, bound)
        for row_count in (num_users, num_items, num_users)
    ]
    spectrum = compute_spectrum(interactions, config.dim) if config.spectral_init else None
    if spectrum is not None:
        spectrum.initialize_tables(tables[0], tables[1], bound / math.sqrt(3))
    if config.points:
        tables = [expmap0(F.pad(table, (1, 0)), k=config.curvature_k) for table in tables]
    return [nn.Parameter(table) for table in tables]


def _create_social_conv(interactions: Csr, social: Csr, config: HMGCNConfig) -> LGConv:
    """Eq. 16–18 summed over the layers, on the stacked users, items and social influences."""
    num_users, num_items = interactions.shape
    bipartite = build_bipartite_csr(interactions, "row" if config.mean_aggregation else "sym")
    user_degrees = interactions.offsets.diff().double()
    sources, targets = social.get_row_indices(), social.columns.long()
    is_kept = (sources != targets) & (user_degrees[sources] > 0)
    sources, targets = sources[is_kept], targets[is_kept]
    influence_weights = (user_degrees[sources] * sources.bincount()[sources]).rsqrt()
    all_users, influence_start = (
        torch.arange(num_users, device=sources.device),
        num_users + num_items,
    )
    blocks = [
        (bipartite.get_row_indices(), bipartite.columns, bipartite.values),  # Eq. 16 and 17
        (all_users, influence_start + all_users, torch.ones_like(user_degrees)),  # Eq. 16
        (influence_start + sources, targets, influence_weights),  # Eq. 18
    ]
    # A layer is I + A, so the sum of layers 1 to L is a polynomial in A.
    layers, node_counts = config.layers, (num_users, num_items, num_users)
    coefficients = [float(math.comb(layers + 1, hop + 1) - (hop == 0)) for hop in range(layers + 1)]
    hop_weights = torch.tensor(coefficients) / (layers if config.mean_aggregation else 1)
    return LGConv(assemble_adjacency(blocks, sum(node_counts)), hop_weights, node_counts)
