"""The base of SHT and its baselines: embeddings that are propagated over the user-item graph."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hyperrec_kernels._core.settings import setting
from hyperrec_kernels.models.base import Model
from hyperrec_kernels.models.config import (
    WHOLE_GRAPH_TRAINING,
    ModelConfig,
    TrainConfig,
    override_default,
)
from hyperrec_kernels.nn import LGConv
from hyperrec_kernels.nn.initialization import draw_xavier_uniform
from hyperrec_kernels.nn.spectral import compute_spectrum
from hyperrec_kernels.ops.lorentz.geometry import normalize
from hyperrec_kernels.sparse import Csr

_INITIAL_POPULARITY = 1.2
# The best temperature differs fourfold between data sets, so it is annealed over that range
# and validation selects the epoch.
_MINIBATCH_TRAINING = TrainConfig(
    epochs=60,
    patience=4,
    batch_size=16384,
    min_steps=12,
    negatives=1024,
    shared_negatives=True,
    negative_power=0.5,
    heat=2.5,
    cooling=0.95,
    average=True,
    lr=0.02,
    dense_lr_scale=0.03,
)
# What the `minibatch` recipes change in the `default` ones.
MINIBATCH_SETTINGS: dict[str, Any] = {
    "temperature": 0.15,
    "popularity": _INITIAL_POPULARITY,
    "hops": 2,
    "self_weight": 1.0,
    "spectral_init": False,
    "training": _MINIBATCH_TRAINING,
}


@dataclass(frozen=True)
class BipartiteConfig(ModelConfig):
    temperature: float | None = override_default("temperature", None)
    training: TrainConfig = WHOLE_GRAPH_TRAINING
    hops: int = setting(2, "hops of the graph convolution", allow_zero=True)
    self_weight: float = setting(
        0.5, "weight of a node's own embedding among those hops, if any", allow_zero=True
    )
    spectral_init: bool = setting(True, "start from the interactions' singular vectors")
    init_std: float = setting(
        0.03, "standard deviation of the initial embeddings; 0 for Xavier's", allow_zero=True
    )
    popularity: float | None = setting(
        None,
        "with the dot score: train on cosines, and give an item the length "
        "(1 + its users) ^ (this × temperature); 0 leaves lengths to be learned; "
        "None chooses it on validation",
        allow_zero=True,
    )

    @property
    def scales_by_popularity(self) -> bool:
        """Whether training uses cosines, and ranking scales each item by a power of its degree."""
        return self.score == "dot" and self.popularity != 0


class BipartiteModel(Model):
    """One embedding table for users and items, and an `LGConv` over their interactions."""

    table_names: tuple[str, ...] = ("embeddings", "item_degrees")
    config: BipartiteConfig
    item_degrees: Tensor
    length_power: Tensor  # an item's norm is (1 + degree) ** length_power

    def __init__(self, interactions: Csr, config: BipartiteConfig | str | None) -> None:
        super().__init__(interactions, config)
        c = self.config
        hop_weights = [c.self_weight if c.hops else 1.0] + [1.0] * c.hops
        self.conv = LGConv.from_interactions(interactions, hop_weights)
        # One table, users first, so that a hop over the bipartite graph is one product.
        tables = [_draw_embeddings(row_count, c) for row_count in interactions.shape]
        needs_spectrum = c.spectral_init or c.temperature is None
        if needs_spectrum and (spectrum := compute_spectrum(interactions, c.dim)) is not None:
            if c.spectral_init:
                spectrum.initialize_tables(tables[0], tables[1], c.init_std or c.dim**-0.5)
            if c.temperature is None:
                self.base_temperature.fill_(estimate_temperature(spectrum.signal_ratio))
        self.embeddings = nn.Parameter(torch.cat(tables))
        item_degrees = interactions.columns.bincount(minlength=self.num_items)
        self.register_buffer("item_degrees", item_degrees, persistent=False)
        if c.scales_by_popularity:
            self.head.score = "cosine"
            self.register_buffer("length_power", torch.zeros(()))
            if c.popularity is None:
                self.register_buffer("base_popularity", torch.tensor(_INITIAL_POPULARITY))
        self.set_heat(1.0)

    def set_heat(self, heat: float) -> None:
        super().set_heat(heat)
        self._update_length_power()

    def set_popularity(self, popularity: float) -> None:
        super().set_popularity(popularity)
        self._update_length_power()

    def compute_popularity_slopes(self, scores: Tensor, log_degrees: Tensor) -> Tensor:
        return scores * log_degrees

    def estimate_rerank_weight(self) -> float:
        """Data that suits a low temperature has more structure than the tables can hold."""
        if not self.config.scales_by_popularity:
            return super().estimate_rerank_weight()
        return round(min(2.0 * (0.1 / self.temperature) ** 2, 2.0), 2)

    def _set_item_totals(self, totals: Tensor) -> None:
        self.item_degrees = totals.to(self.embeddings)

    def _update_length_power(self) -> None:
        if self.config.scales_by_popularity:
            self.length_power.fill_(self.get_popularity() * self.temperature)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Other tables, such as SHT's `incidence`, train at the dense learning rate."""
        dense_parameters = [p for p in self.parameters() if p is not self.embeddings]
        return [{"params": [self.embeddings]}, {"params": dense_parameters}]

    def smoothed(self) -> tuple[Tensor, Tensor]:
        """The user and item rows of `Σ_l hop_weights[l] · Āˡ e`, for the embeddings e."""
        users, items = self.conv.split_nodes(self.conv(self.embeddings))
        return users, items

    def scale_for_ranking(self, users: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
        """With `config.scales_by_popularity`, unit-norm users and items scaled by their degree.

        This restores the popularity that cosines and popularity-weighted negatives remove.
        Otherwise it returns copies of the inputs.
        """
        if not self.config.scales_by_popularity:
            return users.clone(), items.clone()
        item_norms = (1 + self.item_degrees[:, None]) ** self.length_power
        return normalize(users), normalize(items) * item_norms


def estimate_temperature(signal_ratio: float) -> float:
    """A temperature for cosine scores, from `Spectrum.signal_ratio`.

    A high temperature suppresses the weak components of the embeddings, which pays off if those
    are noise. The power law is fitted to the best temperatures on validation data.
    """
    return min(max(0.245 * signal_ratio**-1.45, 0.1), 0.3)


def _draw_embeddings(row_count: int, config: BipartiteConfig) -> Tensor:
    if config.init_std:
        return config.init_std * torch.randn(row_count, config.dim)
    return draw_xavier_uniform(row_count, config.dim)
