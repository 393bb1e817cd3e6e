"""The base class of recommenders."""

import hashlib
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hyperrec_kernels._core import checks
from hyperrec_kernels.models.config import ModelConfig
from hyperrec_kernels.nn import Batch, LGConv, RankingHead
from hyperrec_kernels.nn.support import compute_denoising_weights
from hyperrec_kernels.sparse import Csr, Sparse, read_pattern, read_unweighted
from hyperrec_kernels.sparse.confidence import compute_item_totals

_INITIAL_TEMPERATURE = 0.15  # where `fit` starts its search, unless the model has an estimate
_INITIAL_RERANK_WEIGHT = 0.6


def hash_graph(graph: Csr) -> bytes:
    """The SHA-256 of the sparsity pattern of `graph`."""
    digest = hashlib.sha256()
    for array in (graph.offsets.long(), graph.columns.int()):
        digest.update(array.contiguous().numpy(force=True).data)
    return digest.digest()


class Model(nn.Module):
    """A recommender: `model()` returns the user and item tables that `config.score` compares.

    A subclass defines its parameters and `forward`. Its constructor takes `(interactions, config)`,
    or `(interactions, social, config)` if it sets `needs_social`, and passes them on to this one.
    `config` is a recipe's name, or an instance of the class of `recipes["default"]`.
    """

    name: ClassVar[str]  # set by `register_model`
    title: ClassVar[str]  # one line for `hyperrec train --help`
    recipes: ClassVar[Mapping[str, ModelConfig]] = {"default": ModelConfig()}
    needs_social: ClassVar[bool] = False
    # The parameters and buffers with a row for each user, each item, or each user and then item.
    table_names: tuple[str, ...] = ()
    config: ModelConfig
    base_temperature: Tensor  # only if `config.temperature` is None, which it then stands for
    base_popularity: Tensor  # likewise, in a model whose config has a `popularity`
    _heat = 1.0
    interaction_confidences: Tensor | None = None  # see `weight_interactions`

    def __init__(
        self,
        interactions: Sparse,
        config: ModelConfig | str | None = None,
        *,
        social: Sparse | None = None,
    ) -> None:
        super().__init__()
        self.config = c = self._resolve_config(config)
        if self.needs_social and social is None:
            raise TypeError(f"{type(self).__name__} sets needs_social, so it must pass social=")
        if not isinstance(interactions, Csr):
            interactions = read_unweighted(interactions, "interactions")
        self.num_users, self.num_items = interactions.shape
        # Keyed by the field of `Dataset` that `fit` compares each graph with.
        self.graph_hashes = {"train": hash_graph(interactions)}
        if social is not None:
            links = read_pattern(social, "social", (self.num_users, self.num_users))
            self.graph_hashes["social"] = hash_graph(links)
        self.head = RankingHead(
            self.num_users,
            self.num_items,
            score=c.score,
            loss=c.loss,
            margin=c.margin,
            temperature=c.temperature or _INITIAL_TEMPERATURE,
            reduction=c.reduction,
        )
        if c.temperature is None:
            self.register_buffer("base_temperature", torch.tensor(_INITIAL_TEMPERATURE))
            self.register_load_state_dict_post_hook(Model._restore_temperature)  # type: ignore[no-untyped-call]
        # True if `forward` is defined outside this package; see `_compute_ranking_loss`.
        self.has_custom_forward = not type(self).forward.__module__.startswith(f"{__package__}.")
        self.has_custom_loss = not type(self).loss.__module__.startswith(f"{__package__}.")

    def forward(self) -> tuple[Tensor, Tensor]:
        """The tables of all users, (num_users, d), and of all items, (num_items, d)."""
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def loss(
        self, user_idx: Tensor, pos_idx: Tensor, neg_idx: Tensor, weight: Tensor | None = None
    ) -> Tensor:
        """The loss of a batch, given as for `ranking_loss`, on the tables from `forward`."""
        return self.head(Batch(user_idx, pos_idx, neg_idx, weight), *self())

    def weight_interactions(self, confidences: Csr) -> None:
        """Make each interaction count in proportion to its value in `confidences`.

        `fit` calls this once, before sharding, if the data has weights. They reach the ranking
        loss and each `LGConv` whose first node types are the users and the items.
        """
        self.interaction_confidences = confidences.values.cpu()
        for module in self.modules():
            if isinstance(module, LGConv) and module.node_counts[:2] == list(confidences.shape):
                module.weight_interactions(confidences)
        self._set_item_totals(compute_item_totals(confidences))

    def compute_loss_weights(self, interactions: Csr, denoise: bool) -> Tensor | None:
        """The factor on each interaction's ranking loss, on the CPU, or None if all are equal."""
        confidences = self.interaction_confidences
        if not denoise:
            return confidences
        if "_denoising_weights" not in vars(self):  # each trial of the temperature asks again
            self._denoising_weights = compute_denoising_weights(interactions)
        if self._denoising_weights is None:
            return confidences
        return self._denoising_weights * (1 if confidences is None else confidences)

    def _set_item_totals(self, totals: Tensor) -> None:
        """Use each item's total weight wherever the model uses its number of users."""

    @torch.no_grad()
    def compute_tables(self) -> tuple[Tensor, Tensor]:
        """`forward` in evaluation mode and without gradients. The mode is restored afterwards."""
        modes = {module: module.training for module in self.modules()}
        try:
            users, items = self.eval()()
        finally:
            for module, is_training in modes.items():
                module.training = is_training
        return users.detach(), items.detach()

    def parameter_groups(self) -> list[dict[str, Any]]:
        """For `hk.optim`: the parameters in `table_names`, then the others.

        With no `table_names`, every parameter is in the first group.
        """
        tensor_names = [name for name, _ in (*self.named_parameters(), *self.named_buffers())]
        for name in self.table_names:
            checks.check_choice(f"each of {type(self).__name__}.table_names", name, tensor_names)
        tables: list[Tensor] = []
        dense: list[Tensor] = []
        for name, parameter in self.named_parameters():
            is_table = not self.table_names or name in self.table_names
            (tables if is_table else dense).append(parameter)
        return [{"params": tables}, {"params": dense}]

    @property
    def temperature(self) -> float:
        """The current temperature of the loss."""
        return self.head.temperature

    def set_heat(self, heat: float) -> None:
        """Set the temperature of the loss to `heat` times the configured or the chosen one."""
        self._heat = heat
        self.head.temperature = heat * (self.config.temperature or float(self.base_temperature))

    def _restore_temperature(self, _: object) -> None:
        """`head` holds a copy of `base_temperature`, which `load_state_dict` replaces."""
        Model.set_heat(self, self._heat)

    @property
    def has_automatic_popularity(self) -> bool:
        """Whether `fit` chooses the model's `popularity` on validation."""
        return hasattr(self, "base_popularity")

    def get_popularity(self) -> float:
        """How strongly the tables favour popular items: the configured value, or the chosen one."""
        if self.has_automatic_popularity:
            return float(self.base_popularity)
        return getattr(self.config, "popularity", None) or 0.0

    def set_popularity(self, popularity: float) -> None:
        """Set the value that stands for a `config.popularity` of None."""
        self.base_popularity.fill_(popularity)

    def compute_popularity_slopes(self, scores: Tensor, log_degrees: Tensor) -> Tensor:
        """The derivative of `scores / temperature` by the popularity, given log(1 + degree)."""
        return log_degrees

    def estimate_rerank_weight(self) -> float:
        """The value that stands for a `config.rerank_weight` of None without validation data."""
        return _INITIAL_RERANK_WEIGHT

    @property
    def notes(self) -> list[str]:
        """Messages for the user about settings that the model derived from the data."""
        return []

    def _resolve_config(self, config: ModelConfig | str | None) -> ModelConfig:
        if config is None or isinstance(config, str):
            checks.check_choice("the recipe", config or "default", self.recipes)
            config = self.recipes[config or "default"]
        expected = type(self.recipes["default"])
        if not isinstance(config, expected):
            actual = type(config).__name__
            raise TypeError(
                f"config must be a recipe's name or a {expected.__name__}, got {actual}"
            )
        return config

    def _compute_ranking_loss(self, batch: Batch, *head_inputs: Tensor | None) -> Tensor:
        """The head's loss on `head_inputs`, a cheaper equivalent of a built-in `forward`.

        If a subclass overrides `forward`, the loss uses its tables instead of `head_inputs`.
        """
        if not self.has_custom_forward:
            return self.head(batch, *head_inputs)
        return self.head(batch, *self._compute_training_tables())

    def _compute_training_tables(self) -> tuple[Tensor, Tensor]:
        """The tables from `forward`, without the transforms that only their ranking needs."""
        users, items = self()
        return users, items
