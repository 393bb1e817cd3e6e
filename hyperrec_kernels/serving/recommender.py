"""A trained model's tables, with the data that they were trained on."""

from __future__ import annotations  # `dataclass` would resolve a lazy import

__lazy_modules__ = [
    "hyperrec_kernels.distributed",
    "hyperrec_kernels.metrics",
    "hyperrec_kernels.models",
    "hyperrec_kernels.runs.building",
    "hyperrec_kernels.serving.breakdowns",
    "hyperrec_kernels.serving.evaluation",
    "hyperrec_kernels.serving.explanation",
    "hyperrec_kernels.serving.export",
    "hyperrec_kernels.serving.neighbors",
    "hyperrec_kernels.serving.new_users",
    "hyperrec_kernels.serving.part_rankings",
]

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperrec_kernels._core import checks
from hyperrec_kernels.data import Dataset, FilePath
from hyperrec_kernels.distributed import ProcessGroup, use_process_group
from hyperrec_kernels.metrics import Cutoffs, check_cutoffs
from hyperrec_kernels.models import MODELS, SHT, Model, Popular
from hyperrec_kernels.runs.building import (
    build_confidences,
    build_history,
    build_model,
    restore_config,
)
from hyperrec_kernels.runs.devices import preserve_rng_state
from hyperrec_kernels.runs.run import Reranking, Run
from hyperrec_kernels.serving.breakdowns import Groups, break_down_part
from hyperrec_kernels.serving.evaluation import CUTOFFS, Metrics, find_trained_rows, merge_matrices
from hyperrec_kernels.serving.explanation import (
    GraphTerms,
    record_graph_terms,
    split_mean_score,
    split_recency_shift,
    split_reranking_terms,
)
from hyperrec_kernels.serving.export import write_export
from hyperrec_kernels.serving.host_matrix import HostMatrix
from hyperrec_kernels.serving.ids import Ids
from hyperrec_kernels.serving.neighbors import rebuild_matrices
from hyperrec_kernels.serving.new_users import evaluate_new_users
from hyperrec_kernels.serving.part_rankings import choose_part, evaluate_parts, list_parts
from hyperrec_kernels.serving.recency import list_time_matrices
from hyperrec_kernels.serving.retrieval import Retriever
from hyperrec_kernels.sparse import Csr

# Building a model saves and restores torch's RNG state, which threads share.
_MODEL_LOCK = threading.RLock()


class Solidity(NamedTuple):
    user: str
    rank: int
    item: str
    solidity: float


class Reason(NamedTuple):
    """`reason` is the id of one of the user's items or friends, and `kind` says which."""

    item: str
    rank: int
    reason: str
    contribution: float
    kind: str


def _convert_parts(parts: Sequence[tuple[Tensor, Tensor | None]]) -> list[HostMatrix]:
    """The first of `parts`, matrices with their weights, and the others that have entries."""
    first, *others = starmap(HostMatrix.from_torch, parts)
    return [first, *(matrix for matrix in others if len(matrix.columns))]


def merge_main_splits(data: Dataset) -> Tensor:
    """The training split, with the splits that were held out of the main data."""
    return merge_matrices(*(matrix for matrix, _ in data.list_main_splits())).to_torch().float()


@dataclass(frozen=True, eq=False)
class Recommender(Run, Retriever):
    """What `fit` and `load` return.

    `users` and `items` are the final tables, whose rows follow `data.user_ids` and
    `data.item_ids`; `hk.topk(users, items, k, score=score)` ranks them. `reranking`, unless it
    is None, then reorders each user's best items. `weights` is the model's state dict, `settings`
    its configuration as plain values, and `history` one record per epoch.
    After a refit the tables and weights are the refitted model's, and `before_refit` holds the
    first model's tables. `divergence` says why training failed after `best_epoch`, if it did.
    `model_class`, if given, replaces the class that is registered as `model_name`.
    `updates` has one record for each `fit_incremental` since the training.
    `recency`, unless it is None, weights each user's items by their order in time. `users` then
    includes a shift towards the recent items, which the output of `model` does not.
    """

    model_class: type[Model] | None = field(default=None, repr=False)

    @property
    def score(self) -> str:
        """How a user and an item are compared, as `hk.topk` names it."""
        return str(self.settings["score"])

    @property
    def _uses_links(self) -> bool:
        model_class = self.model_class or MODELS.get(self.model_name)
        return model_class is None or model_class.needs_social

    @cached_property
    def positive_interactions(self) -> Csr:
        """All of the main data and the validation data. A separate test file is excluded."""
        held_out_test = [self.data.test] * self.data.test_is_from_main
        return merge_matrices(self.data.train, self.data.valid, *held_out_test).to(
            self.items.device
        )

    @property
    def trained_on(self) -> Tensor:  # not cached, since torch cannot deep-copy a CSR tensor
        """The interactions that the final tables were trained on."""
        return self.data.train if self.before_refit is None else merge_main_splits(self.data)

    @property
    def trained_confidences(self) -> Csr | None:
        """`trained_on` with each interaction's factor, or None if the data has no weights."""
        return build_confidences(self.data, is_refit=self.before_refit is not None)

    @cached_property
    def _known_parts(self) -> list[HostMatrix]:
        data = self.data
        held_out = [(data.valid, data.valid_weights)]
        held_out += [(data.test, data.test_weights)] * data.test_is_from_main
        return _convert_parts([(data.train, data.train_weights), *held_out])

    @cached_property
    def _trained_parts(self) -> list[HostMatrix]:
        parts = self.data.list_main_splits()[: 1 if self.before_refit is None else None]
        matrices = _convert_parts(parts)
        return self._known_parts if len(matrices) == len(self._known_parts) else matrices

    @cached_property
    def _time_matrices(self) -> list[HostMatrix]:
        return list_time_matrices(self.data, is_refit=self.before_refit is not None)

    @cached_property
    def trained_masks(self) -> tuple[Tensor, Tensor]:
        users, items = find_trained_rows(self.trained_interactions)
        if self.model_name == Popular.name:  # it learns no vectors
            return torch.ones_like(users), torch.ones_like(items)
        return users, items

    @cached_property
    def model(self) -> Model:
        """The trained model in evaluation mode, rebuilt from the data, settings and weights."""
        return self._rebuild_model()

    def _rebuild_model(self) -> Model:
        model_class = self._get_model_class()
        config = restore_config(model_class, self.settings, str(self.users.device))
        with _MODEL_LOCK, preserve_rng_state(self.users.device), use_process_group(ProcessGroup()):
            model = build_model(
                model_class,
                self.trained_on,
                self.data.social,
                config,
                confidences=self.trained_confidences,
                will_load=True,
            )
        model.to(self.users.dtype).load_state_dict(self.weights)
        model.set_heat(config.training.get_heat(self.best_epoch))
        return model.eval()

    def _get_model_class(self) -> type[Model]:
        model_class = self.model_class or MODELS.get(self.model_name)
        if model_class is None:
            raise ValueError(
                f"only {', '.join(MODELS)} can be rebuilt from a run, got {self.model_name!r}; "
                "import the module that registers it, or pass its class to load as model="
            )
        return model_class

    def fit_incremental(
        self,
        events: Any,
        *,
        social: Any = None,
        steps: int | None = None,
        out: FilePath | None = None,
        overwrite: bool = False,
        **options: Any,
    ) -> Recommender:
        """A new run that has also learned from `events`, whose users and items may be new.

        `events`, and the further links in `social`, are files, a frame or a sparse matrix. They are
        read as this run's data was, and `options`, fields of `ReadOptions`, override that. `steps`
        replaces the number of whole-graph steps, or of epochs on minibatches, that their share of
        the data sets. `out` names a new directory to save the run in, and `overwrite` replaces it.

        This run is unchanged. The new one offers every item, and has a further record in `updates`.
        """
        from hyperrec_kernels.training.incremental import fit_incremental

        with _MODEL_LOCK:
            return fit_incremental(self, events, social, steps, out, overwrite, options)

    def explain_score(
        self, user: Ids, item: Ids, k: int = 10, *, include_seen: bool = False, rerank: bool = True
    ) -> list[Reason]:
        """The user's k items and friends that most raise the pair's `score_pairs`, largest first.

        A contribution is the score's decrease without that item's or friend's terms, in the model's
        graph convolution, the shift of `recency` and the re-ranking. For a folded user, or a model
        with no convolution, those of the mean of `recommend_new` replace the first. Popular lists
        have no reasons.
        """
        k = checks.check_count("k", k, 1)
        users, items = self._user_map.require_rows(user), self._item_map.require_rows(item)
        if len(users) != 1 or len(items) != 1:
            raise ValueError(
                f"user and item must be one id each, got {len(users)} and {len(items)}"
            )
        run, pair = self._unrestricted, (int(users[0]), int(items[0]))
        (source,) = run._take_users(users)[1]
        if source == "popular" or self.model_name == Popular.name:
            return []
        if source == "model" and run._graph_terms is not None:
            contributions = run._graph_terms.split_score(*pair)
        else:
            contributions = split_mean_score(run, *pair, source)
        ranker, totals = self._create_ranker(None, (), include_seen, rerank), Counter(contributions)
        totals.update(split_reranking_terms(ranker, *pair))
        if source == "model":
            totals.update(split_recency_shift(run, *pair))
        labels = {"item": self.data.item_ids, "friend": self.data.user_ids}
        return [
            Reason(self.data.item_ids[pair[1]], rank, labels[kind][row], contribution, kind)
            for rank, ((kind, row), contribution) in enumerate(totals.most_common(k), 1)
        ]

    @cached_property
    def _graph_terms(self) -> GraphTerms | None:
        with torch.inference_mode(False):
            return record_graph_terms(self._rebuild_model())

    def __getstate__(self) -> dict[str, Any]:
        """An autograd graph cannot be copied, so a copy records its own."""
        return {name: x for name, x in vars(self).items() if name != "_graph_terms"}

    def solidity(self, users: Ids, items: Ids) -> Tensor:
        """SHT's score, from 0 for noise to 1, of each user with the item at the same index."""
        endpoints = [
            self._to_indices(id_map.require_rows(ids))
            for ids, id_map in ((users, self._user_map), (items, self._item_map))
        ]
        if len(endpoints[0]) != len(endpoints[1]):
            lengths = f"{len(endpoints[0])} and {len(endpoints[1])}"
            raise ValueError(f"there must be as many users as items, got {lengths}")
        return self._get_sht().solidity(*endpoints)

    def likeliest_noise(self, count: int | None = 100, user: Ids | None = None) -> list[Solidity]:
        """The least solid interactions that SHT trained on: of all users, or of some."""
        model = self._get_sht()
        user_idx, item_idx = model.labeller.get_endpoints()
        if user is not None:
            is_selected = torch.isin(user_idx, self._to_indices(self._user_map.require_rows(user)))
            user_idx, item_idx = user_idx[is_selected], item_idx[is_selected]
        scores, order = model.solidity(user_idx, item_idx).sort(stable=True)
        order = order[: None if count is None else checks.check_count("count", count, 1)]
        rows = zip(
            user_idx[order].tolist(),
            item_idx[order].tolist(),
            scores[: len(order)].tolist(),
            strict=True,
        )
        user_ids, item_ids = self.data.user_ids, self.data.item_ids
        return [Solidity(user_ids[u], n, item_ids[i], s) for n, (u, i, s) in enumerate(rows, 1)]

    def _get_sht(self) -> SHT:
        model_class = self.model_class or MODELS.get(self.model_name, Model)
        if not (issubclass(model_class, SHT) and isinstance(self.model, SHT)):
            raise ValueError(f"only sht scores solidity, and this run is of {self.model_name}")
        if not (self.model.config.solidity_weight or self.model.config.training.denoise):
            raise ValueError("this run never learned solidity: its solidity_weight is 0")
        return self.model

    @cached_property
    def metrics(self) -> dict[str, Metrics]:
        """`evaluate()`, computed once."""
        return self.evaluate()

    def evaluate(
        self,
        process_group: ProcessGroup | None = None,
        *,
        cutoffs: Cutoffs | None = None,
        by: str | None = None,
        part: str | None = None,
        groups: Groups | None = None,
    ) -> dict[str, Metrics]:
        """The metrics of the parts "valid" and "test", from tables that never saw them.

        `cutoffs` are the values of K, by default 5, 10, 20, 40 and 50, and `part` selects one part.
        A part with no interactions, as under `split="none"`, has no key. Unless `rerank_weight`
        is 0, "valid_without_reranking" and "test_without_reranking" score the tables alone.
        "new_users" scores the users who first appear after the data's `test_start_time`.

        With `by`, the result describes one part, by default "test", or without one "valid". For
        "user" its keys are user ids. For "user_degree" and "item_popularity" they are ranges of
        training degrees, such as "3–10"; `groups` is their number, by default 5, or a list of
        their lowest degrees.
        """
        cutoffs = check_cutoffs(CUTOFFS if cutoffs is None else cutoffs)
        if groups is not None and by in (None, "user"):
            raise ValueError(f"groups needs by to be user_degree or item_popularity, got {by!r}")
        if by is None:
            parts = list_parts(self.data) if part is None else [choose_part(self.data, part)]
            metrics = evaluate_parts(self, parts, cutoffs, process_group)
            return metrics | evaluate_new_users(self, cutoffs) if part is None else metrics
        return break_down_part(self, choose_part(self.data, part), cutoffs, by, groups)

    @cached_property
    def reranking_before_refit(self) -> Reranking | None:
        """`reranking` with the matrices of `data.train`, to evaluate the first model."""
        reranking, data = self.reranking, self.data
        return reranking and rebuild_matrices(reranking, build_history(data), data.social)

    def export(self, file: FilePath, *, double: bool = False, overwrite: bool = False) -> None:
        """Write an .npz file of ids, and of vectors whose inner product gives the tables' ranking.

        They are float32, or float64 if `double`. If rounding changes that ranking, it raises
        ValueError and writes nothing. The file also holds what is needed to apply `reranking`.
        """
        write_export(self, Path(file), double=double, overwrite=overwrite)
