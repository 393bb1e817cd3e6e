"""Trains a model until validation stops improving."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from hyperrec_kernels._core import native
from hyperrec_kernels._core.torch_internals import foreach_lerp_
from hyperrec_kernels.data import Dataset
from hyperrec_kernels.distributed import ProcessGroup, get_sharding
from hyperrec_kernels.metrics import METRIC_NAMES
from hyperrec_kernels.models import Model
from hyperrec_kernels.models.config import TrainConfig
from hyperrec_kernels.ops.topk.search import UnrankableError, rank_or_raise
from hyperrec_kernels.runs.checkpoints import Checkpoint, Weights
from hyperrec_kernels.runs.devices import preserve_rng_state, resolve_device, seed_rng
from hyperrec_kernels.runs.history import (
    SELECTION_CUTOFF,
    SELECTION_METRIC,
    Record,
    find_best_epoch,
)
from hyperrec_kernels.serving.evaluation import Evaluator
from hyperrec_kernels.serving.recommender import Recommender
from hyperrec_kernels.sparse import Sparse, read_pattern
from hyperrec_kernels.training.steps import Steps, create_steps

Callback = Callable[[Record], object]


class DivergenceError(RuntimeError):
    """The loss or an embedding table is no longer finite, or is too large to rank.

    `run` is the run of the best epoch before that, or None if the first epoch diverged.
    """

    def __init__(self, message: str, run: Recommender | None = None) -> None:
        super().__init__(message)
        self.run = run


class TrainingResult(NamedTuple):
    """One record for each completed epoch, and why the next one diverged, if it did."""

    history: list[Record]
    divergence: str | None = None


class _CallbackRecord(dict[str, float]):
    """A refit has no validation metrics, and a callback that reads one gets NaN."""

    def __missing__(self, key: str) -> float:
        if key in (f"{name}@{SELECTION_CUTOFF}" for name in METRIC_NAMES):
            return math.nan
        raise KeyError(key)


def train_epoch(model: Model, steps: Steps, epoch: int, averages: Sequence[Tensor] = ()) -> float:
    """Take the steps of `epoch`. Returns the mean loss, the only host synchronisation.

    `averages`, one tensor for each parameter, receive the parameters' means over the steps.
    """
    losses, weights = [], [p.detach() for p in model.parameters()]
    for step, loss in enumerate(steps.run_epoch(epoch), 1):
        losses.append(loss)
        if averages:
            foreach_lerp_(list(averages), weights, 1 / step)
    return float(get_sharding(model).process_group.all_reduce_sum(torch.stack(losses).mean()))


@contextmanager
def _substitute_weights(model: Model, weights: Sequence[Tensor]) -> Iterator[None]:
    """Within the block the model's parameters are `weights`, unless that is empty."""
    pairs = [
        (p, p.data, substitute) for p, substitute in zip(model.parameters(), weights, strict=False)
    ]
    try:
        for p, _, substitute in pairs:
            p.data = substitute
        yield
    finally:
        for p, original, _ in pairs:
            p.data = original


def _clone_state(model: Model) -> Weights:
    return {name: x.clone() for name, x in model.state_dict().items()}


@torch.no_grad()
def _validate_epoch(model: Model, evaluator: Evaluator | None, loss: float) -> Record:
    if not math.isfinite(loss):
        raise DivergenceError(f"the loss is {loss}")
    (users, items), score = model.compute_tables(), model.config.score
    sharding = get_sharding(model)
    items = sharding.item_partition.all_gather_rows(items)
    cause = None
    try:
        rank_or_raise(users, items, 0, score=score)  # raises if the tables could not be served
    except UnrankableError as error:
        cause = error
    if sharding.process_group.all_reduce_any(cause):
        raise DivergenceError(str(cause or "another rank's users cannot be ranked"))
    return (
        {"refit": True} if evaluator is None else evaluator(users, items, score, [SELECTION_CUTOFF])
    )


def compute_selection_metric(model: Model, evaluator: Evaluator) -> float:
    """The model's validation metric, or -inf if its tables cannot be ranked."""
    try:
        return _validate_epoch(model, evaluator, 0.0)[SELECTION_METRIC]
    except DivergenceError:
        return -math.inf


def create_evaluator(
    data: Dataset, config: TrainConfig, process_group: ProcessGroup | None = None
) -> Evaluator:
    """Scores the validation data of `config.validation_users` evenly spaced users, or of all."""
    valid, limit = read_pattern(data.valid, "valid"), config.validation_users
    users = valid.offsets.diff().nonzero()[:, 0]
    if 0 < limit < len(users):
        sample = users[torch.arange(limit, device=users.device) * len(users) // limit]
        is_sampled = torch.isin(valid.get_row_indices(), sample)
        data = dataclasses.replace(data, valid=valid._replace(values=is_sampled).to_torch())
    return Evaluator.for_validation(data, resolve_device(config.device), process_group)


@native.retain_freed_memory()
def train_model(
    model: Model,
    interactions: Sparse,
    config: TrainConfig,
    evaluator: Evaluator | None,
    checkpoint_file: Path | None,
    callback: Callback | None,
    progress: bool,
) -> TrainingResult:
    """Train until validation stops improving or an epoch diverges. Leave `model` at its best epoch.

    Without `evaluator` all of the epochs run. `checkpoint_file` is resumed from and updated.
    """
    from tqdm import tqdm

    if next(model.parameters(), None) is None:
        return TrainingResult([])
    steps = create_steps(model.train(), read_pattern(interactions, "interactions"), config)
    checkpoint = Checkpoint(checkpoint_file, model, steps.optimizer)
    seed_rng(config.get_seed(), steps.device)
    history, best_weights = checkpoint.restore()
    divergence = None

    def is_finished() -> bool:
        return len(history) >= min(config.epochs, find_best_epoch(history) + config.patience)

    progress_bar = tqdm(
        total=config.epochs, initial=len(history), unit="epoch", disable=not progress
    )
    with progress_bar, closing(steps):
        while not is_finished():
            epoch, start_time = len(history) + 1, time.perf_counter()
            model.set_heat(config.get_heat(epoch))
            averages = [torch.zeros_like(p) for p in model.parameters() if config.average]
            loss = train_epoch(model, steps, epoch, averages)
            with _substitute_weights(model, averages):
                try:
                    record = {
                        "epoch": epoch,
                        "loss": loss,
                        **_validate_epoch(model, evaluator, loss),
                    }
                except DivergenceError as error:
                    stage = "training" if evaluator else "the refit"
                    divergence = (
                        f"{stage} diverged in epoch {epoch}: {error}; try a lower learning rate"
                    )
                    break
                history.append(record | {"seconds": time.perf_counter() - start_time})
                if find_best_epoch(history) == epoch:
                    best_weights = _clone_state(model)
            progress_bar.set_postfix(
                {n: f"{record[n]:.4g}" for n in ("loss", SELECTION_METRIC) if n in record}, False
            )
            progress_bar.update()
            if callback is not None:
                with preserve_rng_state(steps.device):
                    callback(_CallbackRecord(history[-1]))
            checkpoint.save(history, best_weights, force=is_finished())
    if history:
        model.load_state_dict(best_weights)
        model.set_heat(config.get_heat(find_best_epoch(history)))
    return TrainingResult(history, divergence)
