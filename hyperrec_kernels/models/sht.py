"""Self-supervised Hypergraph Transformer (Xia, Huang and Zhang, KDD 2022)."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from hyperrec_kernels._core.settings import setting
from hyperrec_kernels.models.bipartite import MINIBATCH_SETTINGS, BipartiteConfig, BipartiteModel
from hyperrec_kernels.models.config import WHOLE_GRAPH_TRAINING, TrainConfig
from hyperrec_kernels.models.registry import register_model
from hyperrec_kernels.nn import Batch, HypergraphTransformer
from hyperrec_kernels.nn.alignment import PredictionAlignment
from hyperrec_kernels.nn.initialization import create_xavier_parameter
from hyperrec_kernels.nn.penalties import ParameterPenalty
from hyperrec_kernels.nn.solidity import SolidityLabeller
from hyperrec_kernels.nn.support import compute_support
from hyperrec_kernels.nn.transformer import matrices
from hyperrec_kernels.ops.hyperedge.attention import transform_rows
from hyperrec_kernels.ops.product.matmul import multiply_matrices
from hyperrec_kernels.sparse import Csr, Sparse, read_unweighted

_DEFAULT_TRAINING = replace(WHOLE_GRAPH_TRAINING, denoise=True)


@dataclass(frozen=True)
class SHTConfig(BipartiteConfig):
    """The field defaults are the `default` recipe."""

    training: TrainConfig = _DEFAULT_TRAINING
    heads: int = setting(2, "attention heads")
    num_hyperedges: int = setting(128, "hyperedges of each side")
    layers: int = setting(2, "hypergraph transformer layers", allow_zero=True)
    depth: int = setting(2, "hyperedge layers within each of those, Eq. 5")
    attention: bool = setting(True, "link nodes to hyperedges by attention, not by learned tables")
    meta: bool = setting(True, "generate the weights of Eq. 10 from the hyperedges")
    slope: float = setting(0.5, "negative slope of the leaky ReLU", allow_zero=True)
    printed: bool = setting(False, "follow the printed equations rather than the authors' code")
    outer_residual: bool = setting(
        False, "unless `printed`: add Γᵢ + Γⱼ outside the activation of Eq. 11"
    )
    meta_base_as_bias: bool = setting(
        False, "unless `printed`: W₀ of Eq. 10 starts at zero, and λ₂ excludes it"
    )
    simplified: bool = setting(
        False, "the model of the authors' PyTorch release, in which Eq. 3–8 are one linear map"
    )
    alignment_weight: float = setting(
        1.0, "with `simplified`: factor on the alignment of its two views", allow_zero=True
    )
    alignment_temperature: float = setting(0.2, "score differences are divided by this there")
    alignment_share: float = setting(0.1, "comparisons a step there, as a fraction of all edges")
    normalize: bool = setting(True, "divide the nodes' Gram matrix by its trace")
    hyperedge_init: float = setting(0.3, "factor on the hyperedges' initial values")
    ranking_weight: float = setting(1.0, "factor on the ranking loss")
    solidity_weight: float = setting(1e-6, "λ₁, the factor on the solidity loss", allow_zero=True)
    solidity_share: float = setting(0.1, "fraction of all edges that a step samples for that loss")
    solidity_limit: int = setting(
        4096, "maximum size of that sample; 0 for no limit", allow_zero=True
    )
    solidity_scale: float = setting(10.0, "factor on the gap between two solidity labels")
    l2: float = setting(0.0, "λ₂, the factor on the parameters' squared norm", allow_zero=True)


_MINIBATCH_RECIPE = SHTConfig(**MINIBATCH_SETTINGS)
_PAPER_RECIPE = replace(
    _MINIBATCH_RECIPE,
    dim=32,
    init_std=0.0,
    popularity=0.0,
    loss="margin",
    temperature=1.0,
    reduction="sum",
    normalize=False,
    hyperedge_init=1.0,
    ranking_weight=1 / 256,
    solidity_weight=1e-5,
    solidity_limit=0,
    solidity_scale=100.0,
    outer_residual=True,
    meta_base_as_bias=True,
    l2=1e-2,
    rerank_weight=0.0,
    training=TrainConfig(
        epochs=150,
        patience=30,
        batch_size=256,
        pairs_per_user=40,
        sample_empty_users=True,
        lr_decay=0.96,
        lr_decay_steps=39,
    ),
)
_SIMPLIFIED_RECIPE = replace(
    _PAPER_RECIPE,
    simplified=True,
    loss="bpr",
    reduction="mean",
    ranking_weight=1.0,
    solidity_weight=0.0,
    alignment_weight=0.1,
    l2=3e-6,
    training=TrainConfig(epochs=1000, patience=50, batch_size=4096),
)


@register_model("sht")
class SHT(BipartiteModel):
    """`interactions` is users × items, and `config` an `SHTConfig` or a recipe's name."""

    title = "Self-supervised hypergraph transformer"
    recipes: ClassVar = {
        "default": SHTConfig(),
        "minibatch": _MINIBATCH_RECIPE,
        "paper": _PAPER_RECIPE,
        "simplified": _SIMPLIFIED_RECIPE,
    }
    table_names = (*BipartiteModel.table_names, "incidence")
    config: SHTConfig

    def __init__(self, interactions: Sparse, config: SHTConfig | str | None = None) -> None:
        matrix = read_unweighted(interactions, "interactions")
        super().__init__(matrix, config)
        c = self.config
        self.user_side, self.item_side = _create_transformers(c)
        self.labeller = _create_labeller(matrix, c)
        self.alignment = PredictionAlignment(*matrix.shape, c.alignment_temperature)
        self.penalty = ParameterPenalty()
        if not c.attention:
            self.incidence = create_xavier_parameter(sum(matrix.shape), c.num_hyperedges)
        self.to(matrix.offsets.device)

    @property
    def sides(self) -> tuple[HypergraphTransformer, HypergraphTransformer]:
        return self.user_side, self.item_side

    def forward(self) -> tuple[Tensor, Tensor]:
        users, items = self.smoothed()  # Eq. 1–2
        users, items, projections = self.hypergraph(users, items)  # Eq. 3–8
        if projections is not None:
            users, items = map(transform_rows, (users, items), projections)
        return self.scale_for_ranking(users, items)

    def hypergraph(self, users: Tensor, items: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Eq. 3–8, as `(users, items, projections)`.

        Unless `projections` is None, the results are `users @ projections[0]` and
        `items @ projections[1]`.
        """
        if self.config.simplified:
            projections = [multiply_matrices(s.hyperedges.T, s.hyperedges) for s in self.sides]
            return users, items, torch.stack(projections)
        if self.config.layers == 0:
            return users, items, None
        if self.config.attention:
            return users, items, matrices(self.sides, (users, items))
        user_incidence, item_incidence = self.conv.split_nodes(self.incidence)
        users = self.user_side.apply_incidence(user_incidence, users)
        return users, self.item_side.apply_incidence(item_incidence, items), None

    @torch.no_grad()
    def solidity(self, user_idx: Tensor, item_idx: Tensor) -> Tensor:
        """For any pairs, observed or not: near 0 for noise, and near 1 otherwise.

        With `denoise` it is their support in the graph, which weights the loss; else Eq. 9–11.
        """
        if self.config.training.denoise:
            return compute_support(self.labeller.get_interactions(), user_idx, item_idx)
        return self.labeller(self.sides, self.smoothed(), user_idx, item_idx)

    def solidity_loss(self, users: Tensor, items: Tensor, edges: Tensor | None = None) -> Tensor:
        """Eq. 12 over pairs of edge indices: the first half of `edges` against the second."""
        c = self.config
        if edges is None:
            edges = self.labeller.sample_edges(c.solidity_share, c.solidity_limit)
        prediction_tables = self.conv.split_nodes(self.embeddings) if c.printed else None
        return self.labeller.compute_loss(
            self.sides, (users, items), edges, c.solidity_scale, prediction_tables
        )

    def loss(
        self,
        user_idx: Tensor,
        pos_idx: Tensor,
        neg_idx: Tensor,
        weight: Tensor | None = None,
        *,
        edges: Tensor | None = None,
        pairs: Tensor | None = None,
    ) -> Tensor:
        """Eq. 13. `edges` and `pairs` replace the samples of the solidity and alignment losses."""
        c, batch = self.config, Batch(user_idx, pos_idx, neg_idx, weight)
        users, items = self.smoothed()
        inputs = (users.detach(), items.detach()) if c.simplified else (users, items)
        *tables, projections = self.hypergraph(*inputs)
        total = c.ranking_weight * self._compute_ranking_loss(batch, *tables, projections)
        if c.simplified:
            total = total + _compute_local_view_loss(self, batch, users, items, projections, pairs)
        if c.solidity_weight:
            total = total + c.solidity_weight * self.solidity_loss(users, items, edges)
        return total + c.l2 * _compute_squared_norm(self) if c.l2 else total


def _compute_local_view_loss(
    model: SHT,
    batch: Batch,
    users: Tensor,
    items: Tensor,
    projections: Tensor | None,
    pairs: Tensor | None,
) -> Tensor:
    """With `simplified`: the ranking loss of Eq. 2's tables, and their alignment with Eq. 8's."""
    c = model.config
    total = c.ranking_weight * model.head(batch, users, items)
    if not c.alignment_weight:
        return total
    if pairs is None:
        comparison_count = max(int(c.alignment_share * model.labeller.num_edges), 1)
        pairs = model.alignment.sample_pairs(comparison_count, users.device)
    return total + c.alignment_weight * model.alignment((users, items), projections, pairs)


def _compute_squared_norm(model: SHT) -> Tensor:
    """‖Θ‖². The authors' TensorFlow code excludes the hyperedge relations H and the biases."""
    c, excluded_suffixes = model.config, model.table_names
    if c.simplified:
        return model.penalty([model.embeddings], [side.hyperedges for side in model.sides])
    if not c.printed:
        excluded_suffixes += ("relations", "bias") + ("weight_base",) * c.meta_base_as_bias
    tables = [p for name, p in model.named_parameters() if name in model.table_names]
    dense = [p for name, p in model.named_parameters() if not name.endswith(excluded_suffixes)]
    return model.penalty(tables, dense)


def _create_labeller(interactions: Csr, config: SHTConfig) -> SolidityLabeller:
    follows_code = not config.printed
    labeller = SolidityLabeller(
        interactions,
        config.dim,
        meta=config.meta,
        output_bias=follows_code,
        outer_residual=follows_code and config.outer_residual,
    )
    if follows_code and config.meta_base_as_bias:
        labeller.weight_base.detach().zero_()
    return labeller


def _create_transformers(config: SHTConfig) -> tuple[HypergraphTransformer, HypergraphTransformer]:
    """The user side and the item side, which share their key and value matrices."""
    sizes = config.dim, config.heads, config.num_hyperedges, max(config.layers, 1)
    options = {name: getattr(config, name) for name in ("depth", "slope", "printed", "normalize")}
    user_side, item_side = (HypergraphTransformer(*sizes, **options) for _ in range(2))
    item_side.w_key, item_side.w_value = user_side.w_key, user_side.w_value
    with torch.no_grad():
        user_side.hyperedges.mul_(config.hyperedge_init)
        item_side.hyperedges.mul_(config.hyperedge_init)
    return user_side, item_side
