"""The settings of every model and of its training."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from hyperrec_kernels._core.settings import Settings, setting
from hyperrec_kernels.ops.ranking.arguments import LOSSES
from hyperrec_kernels.ops.ranking.scores import SCORES


@dataclass(frozen=True)
class TrainConfig(Settings):
    """How `fit` trains a model. Each recipe has one, as `model.config.training`."""

    epochs: int = setting(100, "maximum number of epochs")
    patience: int = setting(10, "epochs without a better validation NDCG@20 before stopping")
    validation_users: int = setting(
        0, "score each epoch on a fixed sample of this many users; 0 for all", allow_zero=True
    )
    whole_graph: bool = setting(
        False, "learn from every interaction in each step, if the loss is softmax"
    )
    batch_size: int = setting(2048, "interactions a step, or users when sampling by user")
    min_steps: int = setting(
        1, "steps an epoch on the whole graph; a minibatch shrinks until an epoch has this many"
    )
    block_size: int = setting(
        0,
        "users who share their negatives on the whole graph; 0 chooses it from the data",
        allow_zero=True,
    )
    bfloat16_min_nodes: int = setting(
        0,
        "on a whole graph of at least this many nodes, steps propagate in bfloat16; 0 for never",
        allow_zero=True,
    )
    pairs_per_user: int = setting(
        0,
        "sample by user, with up to this many items each; 0 passes over all interactions",
        allow_zero=True,
    )
    users_per_epoch: int = setting(10_000, "users an epoch when sampling by user")
    sample_empty_users: bool = setting(
        False, "when sampling by user, also draw users with no items, who add no loss"
    )
    negatives: int = setting(1, "negative items for each interaction")
    effective_negatives: int = setting(
        0,
        "on the whole graph, weight the negatives to count as this many; 0 for no weight",
        allow_zero=True,
    )
    shared_negatives: bool = setting(
        False, "draw one set of negatives, from all items, for a whole batch"
    )
    negative_power: float = setting(
        0.0,
        "draw shared negatives in proportion to this power of their user counts",
        allow_zero=True,
    )
    denoise: bool = setting(
        False, "weight each interaction's loss by how well the rest of the graph supports it"
    )
    heat: float = setting(1.0, "factor on the temperature in the first epoch")
    cooling: float = setting(1.0, "factor on the temperature after each epoch")
    average: bool = setting(
        False, "evaluate and keep the mean of the weights over an epoch's steps"
    )
    optimizer: str = setting(
        "adam", "the optimiser, Riemannian for points", choices=("adam", "sgd")
    )
    lr: float = setting(1e-3, "learning rate")
    lr_decay: float = setting(1.0, "factor on the learning rate after each epoch")
    lr_decay_steps: int = setting(
        0, "apply `lr_decay` after every this many steps instead; 0 for epochs", allow_zero=True
    )
    cosine_decay: bool = setting(
        False, "also lower the learning rate to 0 over all epochs, along a half cosine"
    )
    dense_lr_scale: float = setting(1.0, "factor on the learning rate of all but the embeddings")
    weight_decay: float = setting(
        0.0, "the optimiser's weight decay on the embeddings", allow_zero=True
    )
    decoupled_decay: float = setting(
        0.0, "AdamW's weight decay on the embeddings, unless they are points", allow_zero=True
    )
    momentum: float = setting(0.0, "momentum of SGD", allow_zero=True)
    adam_beta1: float = setting(0.9, "decay of Adam's first moment", allow_zero=True)
    adam_beta2: float = setting(0.999, "decay of Adam's second moment", allow_zero=True)
    adam_eps: float = setting(1e-8, "added to the denominator of Adam's step")
    seed: int | None = setting(
        None,
        "seed of the split, the initial weights and the sampling (default: that of the data, or 0)",
        allow_zero=True,
    )
    device: str = setting("auto", "cpu, cuda or cuda:N; auto takes a GPU if the kernels run on it")
    mask: str = setting(
        "seen",
        "excluded at test time: all seen items, or the training file's",
        choices=("seen", "train"),
    )
    refit: bool = setting(True, "then train again, on all of the main data")
    refit_epochs: int = setting(
        0,
        "epochs of a refit that continues from the first model, up to `epochs`; "
        "0 repeats its epochs from the initial weights",
        allow_zero=True,
    )
    refit_lr_scale: float = setting(0.2, "factor on the learning rate of a refit that continues")

    def get_seed(self, default: int = 0) -> int:
        """`seed`, or `default` if that is None."""
        return default if self.seed is None else self.seed

    def get_heat(self, epoch: int) -> float:
        """The factor on the temperature in `epoch`, clamped to 0.01 to keep scores finite."""
        return max(self.heat * self.cooling ** (epoch - 1), 0.01)


# 40 steps of AdamW, each over every interaction. It suits embeddings under a cosine score.
WHOLE_GRAPH_TRAINING = TrainConfig(
    epochs=5,
    patience=100,  # much of the gain comes at the end of the decay, after a plateau
    validation_users=4096,
    whole_graph=True,
    batch_size=4096,
    min_steps=8,
    bfloat16_min_nodes=250_000,
    negatives=256,
    effective_negatives=8192,
    shared_negatives=True,
    negative_power=0.5,
    lr=0.035,
    cosine_decay=True,
    dense_lr_scale=0.03,
    decoupled_decay=1.0,
    adam_beta1=0.6,
    adam_beta2=0.9,
    adam_eps=1e-12,
    refit_epochs=2,
    refit_lr_scale=0.3,
)


@dataclass(frozen=True)
class ModelConfig(Settings):
    """The settings of every model. `training` holds its `TrainConfig`."""

    dim: int = setting(64, "embedding width")
    score: str = setting("dot", "how a user and an item are compared", choices=SCORES)
    loss: str = setting("softmax", "the ranking loss", choices=LOSSES)
    margin: float = setting(1.0, "margin of the margin loss", allow_zero=True)
    temperature: float | None = setting(
        1.0, "scores are divided by this in the loss; None chooses it from the data"
    )
    reduction: str = setting("mean", "reduction of a batch's losses", choices=("mean", "sum"))
    training: TrainConfig = field(default_factory=TrainConfig)
    rerank_weight: float | None = setting(
        None,
        "weight of the re-ranking by item neighbours; 0 for none (default: chosen on validation)",
        allow_zero=True,
    )
    friend_weight: float | None = setting(
        0.0,
        "weight of the re-ranking by friends' items; 0 for none; None chooses it on validation",
        allow_zero=True,
    )
    recency_power: float | None = setting(
        None,
        "on data with times, weight a user's items by (1 + the number of later ones) to minus this "
        "power; 0 for none (default: chosen on validation)",
        allow_zero=True,
    )

    def but(self, **changes: Any) -> Self:
        """A copy with other values for some settings, of the model or of its training."""
        training_names = {item.name for item in fields(TrainConfig)}
        training_changes = {name: changes.pop(name) for name in training_names & changes.keys()}
        config = replace(self, **changes)
        return replace(config, training=replace(config.training, **training_changes))


def override_default[T](name: str, default: T) -> T:
    """The `ModelConfig` setting `name`, with another default."""
    inherited = next(item for item in fields(ModelConfig) if item.name == name)
    return field(default=default, metadata=inherited.metadata)
