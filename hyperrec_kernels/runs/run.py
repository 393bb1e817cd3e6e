"""The content of a finished run."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from hyperrec_kernels.data import Dataset
from hyperrec_kernels.runs import plans
from hyperrec_kernels.runs.history import Record
from hyperrec_kernels.sparse import Csr


class Reranking(NamedTuple):
    """A user's best `depth` items gain `weight · temperature · log(1 + K / mean K)`.

    K is the sum of the rows of `neighbors`, items × items, over the user's items. Each row holds
    co-occurrences, over the neighbour's degree to `degree_power`, raised to `neighbor_power` and
    scaled to sum to 1. If `neighbor_power` is None it holds the plain similarities.
    With `friends`, users × users, there is a second such term with `friend_weight`. Its K is the
    sum of the friends' items, each friend weighted by `friends` over the root of their item count.
    With `item_biases`, those items also gain `temperature · (popularity_weight · log(1 + degree)
    − rarity_weight / (1 + degree))`, shifted so that the least gain is 0.
    """

    neighbors: Csr
    weight: float
    temperature: float
    depth: int
    neighbor_power: float | None = None
    friends: Csr | None = None
    friend_weight: float = 0.0
    item_biases: Tensor | None = None
    popularity_weight: float = 0.0
    rarity_weight: float = 0.0
    degree_power: float = 0.5

    @property
    def scale(self) -> float:
        return self.weight * self.temperature

    @property
    def friend_scale(self) -> float:
        return self.friend_weight * self.temperature


class Recency(NamedTuple):
    """An interaction has the factor `(1 + age) ** -power`, where age counts the user's later ones.

    The factors multiply the weights of the user's items in the item term of a `Reranking`. The
    user's vector gains `shift_weight` times the change that they cause in the mean of those items.
    """

    power: float
    shift_weight: float


@dataclass(frozen=True, eq=False)
class Run:
    """A trained model's tables and weights, with its data, settings and history."""

    model_name: str
    settings: dict[str, Any] = field(repr=False)
    data: Dataset
    users: Tensor = field(repr=False)
    items: Tensor = field(repr=False)
    weights: dict[str, Tensor] = field(repr=False)
    history: list[Record] = field(repr=False)
    best_epoch: int
    refit_history: list[Record] = field(default_factory=list, repr=False)
    before_refit: tuple[Tensor, Tensor] | None = field(default=None, repr=False)
    divergence: str | None = None
    reranking: Reranking | None = field(default=None, repr=False)
    updates: list[Record] = field(default_factory=list, repr=False)
    recency: Recency | None = field(default=None, repr=False, kw_only=True)

    @cached_property
    def split_hash(self) -> str:
        """The SHA-256 of the ids, the three splits, their weights and times, and the links."""
        return plans.hash_dataset(self.data)
