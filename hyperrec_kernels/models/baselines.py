"""The baselines: LightGCN, matrix factorisation and the most popular items."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from hyperrec_kernels._core.settings import setting
from hyperrec_kernels.models.base import Model
from hyperrec_kernels.models.bipartite import MINIBATCH_SETTINGS, BipartiteConfig, BipartiteModel
from hyperrec_kernels.models.config import ModelConfig, TrainConfig
from hyperrec_kernels.models.registry import register_model
from hyperrec_kernels.nn import Batch
from hyperrec_kernels.nn.penalties import BatchPenalty
from hyperrec_kernels.sparse import Sparse, read_unweighted


@dataclass(frozen=True)
class LightGCNConfig(BipartiteConfig):
    """The field defaults are the `default` recipe."""

    l2: float = setting(
        0.0, "factor on half the squared norm of a row's embeddings", allow_zero=True
    )


_MINIBATCH_RECIPE = LightGCNConfig(**MINIBATCH_SETTINGS)
_PAPER_RECIPE = replace(
    _MINIBATCH_RECIPE,
    loss="bpr",
    temperature=1.0,
    hops=3,
    init_std=0.1,
    popularity=0.0,
    l2=1e-4,
    rerank_weight=0.0,
    training=TrainConfig(epochs=1000, patience=50),
)


@register_model("lightgcn")
class LightGCN(BipartiteModel):
    """He et al. (SIGIR 2020). `config` is a `LightGCNConfig` or a recipe's name."""

    title = "Light graph convolution, a baseline"
    recipes: ClassVar = {
        "default": LightGCNConfig(),
        "minibatch": _MINIBATCH_RECIPE,
        "paper": _PAPER_RECIPE,
    }
    config: LightGCNConfig

    def __init__(self, interactions: Sparse, config: LightGCNConfig | str | None = None) -> None:
        matrix = read_unweighted(interactions, "interactions")
        super().__init__(matrix, config)
        self.conv.hop_weights /= self.conv.hop_weights.sum()  # the mean of the hops
        self.penalty = BatchPenalty(self.num_users, self.num_items)
        self.to(matrix.offsets.device)

    def forward(self) -> tuple[Tensor, Tensor]:
        return self.scale_for_ranking(*self.smoothed())

    def loss(
        self, user_idx: Tensor, pos_idx: Tensor, neg_idx: Tensor, weight: Tensor | None = None
    ) -> Tensor:
        batch, l2 = Batch(user_idx, pos_idx, neg_idx, weight), self.config.l2
        total = self._compute_ranking_loss(batch, *self.smoothed())
        return total + l2 / 2 * self.penalty(batch, self.embeddings) if l2 else total


@register_model("mf")
class MF(LightGCN):
    """LightGCN with no hops. Its `paper` recipe is BPR (Rendle et al., UAI 2009)."""

    title = "Matrix factorisation, a baseline"
    recipes: ClassVar = {
        "default": LightGCNConfig(hops=0),
        "minibatch": _MINIBATCH_RECIPE.but(hops=0, lr=0.005),
        "paper": replace(_PAPER_RECIPE, hops=0),
    }


@register_model("popular")
class Popular(Model):
    """Ranks items by their number of users. It has no parameters."""

    title = "The most popular items, a baseline"
    recipes = dict.fromkeys(("default", "paper"), ModelConfig(dim=1, rerank_weight=0.0))
    table_names = ("users", "item_degrees")
    users: Tensor
    item_degrees: Tensor

    def __init__(self, interactions: Sparse, config: ModelConfig | str | None = None) -> None:
        matrix = read_unweighted(interactions, "interactions")
        super().__init__(matrix, config)
        if self.config.score != "dot":
            raise ValueError(f"score must be dot for the popular items, got {self.config.score!r}")
        degrees = matrix.columns.bincount(minlength=self.num_items).to(torch.get_default_dtype())
        self.register_buffer("users", degrees.new_ones(self.num_users, 1), persistent=False)
        self.register_buffer("item_degrees", degrees[:, None], persistent=False)

    def forward(self) -> tuple[Tensor, Tensor]:
        return self.users.clone(), self.item_degrees.clone()

    def _set_item_totals(self, totals: Tensor) -> None:
        self.item_degrees = totals[:, None].to(self.item_degrees)
