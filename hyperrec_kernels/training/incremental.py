"""Updates a run with further events, in a few steps from its weights.

A graph convolution already spreads the new edges to their neighbours. The steps then move each row
in proportion to how much of its data is new, so that many updates do not wear the others down.
"""

import dataclasses
import math
import time
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hyperrec_kernels._core import checks, native
from hyperrec_kernels.data import FilePath
from hyperrec_kernels.data.events import read_events, read_links
from hyperrec_kernels.distributed import ProcessGroup, use_process_group
from hyperrec_kernels.models import Model
from hyperrec_kernels.models.config import TrainConfig
from hyperrec_kernels.ops.topk.search import UnrankableError, rank_or_raise
from hyperrec_kernels.runs.building import build_model, restore_config
from hyperrec_kernels.runs.devices import preserve_rng_state, seed_rng
from hyperrec_kernels.runs.directory import RunDirectory
from hyperrec_kernels.serving.host_matrix import count_degrees
from hyperrec_kernels.serving.neighbors import update_matrices
from hyperrec_kernels.serving.recency import shift_users
from hyperrec_kernels.serving.recommender import Recommender
from hyperrec_kernels.sparse import Csr
from hyperrec_kernels.training.growth import Table, initialize_new_rows, load_grown_weights
from hyperrec_kernels.training.loop import DivergenceError, train_epoch
from hyperrec_kernels.training.merging import append_events
from hyperrec_kernels.training.steps import create_steps

# These were chosen on validation data. The first two multiply the root of the share of new events.
_TRAINING_FRACTION = 1 / 3  # of the steps of the first training
_MIN_ROW_RATE = 4.0  # the part of its steps that a row with no new event keeps
_MIN_STEP_COUNT = 2
_LR_SCALE = 1.75  # of the refit's learning rate, on the whole graph


def fit_incremental(
    run: Recommender,
    events: Any,
    social: Any,
    steps: int | None,
    out: FilePath | None,
    overwrite: bool,
    read_options: dict[str, Any],
) -> Recommender:
    """See `Recommender.fit_incremental`."""
    if steps is not None:
        checks.check_count("steps", steps, 1)
    if out is None and overwrite:
        raise ValueError("overwrite needs out, the directory of the new run")
    directory = None if out is None else RunDirectory(out)
    with nullcontext() if directory is None else directory.lock_for_saving(overwrite):
        with preserve_rng_state(run.items.device), use_process_group(ProcessGroup()):
            updated = _update_run(run, events, social, steps, read_options)
        if directory is not None:
            directory.save_run(updated, updated.metrics)
    return updated


@native.retain_freed_memory()
def _update_run(
    run: Recommender, events: Any, social: Any, steps: int | None, read_options: dict[str, Any]
) -> Recommender:
    start_time, model_class, device = time.perf_counter(), run._get_model_class(), run.items.device
    added = read_events(events, run.data, **read_options)
    links = None if social is None else read_links(social, run.data, **read_options)
    data, added_entries = append_events(run.data, added, links)
    pending = dataclasses.replace(run, data=data, before_refit=None, divergence=None)
    interactions, config = (
        pending.trained_interactions,
        restore_config(model_class, run.settings, str(device)),
    )
    confidences = pending.trained_confidences
    model = build_model(
        model_class,
        pending.trained_on,
        data.social,
        config,
        confidences=confidences,
        will_load=True,
    )
    tables = load_grown_weights(
        model.to(run.users.dtype), run.weights, (len(run.users), len(run.items))
    )
    model.set_heat(config.training.get_heat(run.best_epoch))
    old_degrees = [
        torch.from_numpy(x).to(device) for x in count_degrees(run._trained_parts, len(run.items))
    ]
    record = {
        "events": len(added),
        "new_users": data.num_users - run.data.num_users,
        "new_items": data.num_items - run.data.num_items,
    }
    if tables:
        initialize_new_rows(tables, interactions, [degrees > 0 for degrees in old_degrees])
        event_counts = (
            torch.from_numpy(np.bincount(x, minlength=n))
            for x, n in zip(added_entries[:2], interactions.shape, strict=True)
        )
        shares, total_share = _compute_new_shares(interactions, old_degrees, list(event_counts))
        training = _get_update_config(config.training, run.best_epoch, total_share, steps)
        seed_rng((training.get_seed() + len(run.updates) + 1) % 2**63, device)
        record |= _train_tables(model, tables, interactions, training, shares, total_share)
    users, items = model.compute_tables()
    history = confidences or interactions
    if run.recency is not None:
        times = pending._time_matrices
        users, items = shift_users((users, items), history, times, run.recency, run.score)
    try:
        rank_or_raise(users, items, 0, score=run.score)
    except UnrankableError as error:
        raise DivergenceError(f"the update diverged, and was discarded: {error}") from error
    reranking = run.reranking and update_matrices(
        run.reranking, old_degrees[1], history.to(device), data.social
    )
    return dataclasses.replace(
        pending,
        users=users,
        items=items,
        weights=dict(model.state_dict()),
        reranking=reranking,
        updates=[*run.updates, record | {"seconds": time.perf_counter() - start_time}],
    )


def _compute_new_shares(
    interactions: Csr, old_degrees: list[Tensor], event_counts: list[Tensor]
) -> tuple[list[Tensor], float]:
    """The share of each user's and each item's interactions that is new, and that of all.

    An event that repeats a pair counts, and so does a held-out row that was never trained on.
    """
    degrees = (
        interactions.offsets.diff(),
        interactions.columns.bincount(minlength=interactions.shape[1]),
    )
    new_counts = [
        torch.maximum(new - F.pad(old, (0, len(new) - len(old))), events.to(new.device)).minimum(
            new
        )
        for new, old, events in zip(degrees, old_degrees, event_counts, strict=True)
    ]
    shares = [x / total.clamp(min=1) for x, total in zip(new_counts, degrees, strict=True)]
    return shares, int(new_counts[0].sum()) / len(interactions.columns)


def _get_update_config(
    config: TrainConfig, best_epoch: int, new_share: float, steps: int | None
) -> TrainConfig:
    """On the whole graph, one epoch of `steps` steps. On minibatches, `steps` epochs."""
    epochs = best_epoch * _TRAINING_FRACTION * math.sqrt(new_share)
    lr = config.lr * config.refit_lr_scale
    config = dataclasses.replace(config, lr=lr, lr_decay=1.0, cosine_decay=True)
    if not config.whole_graph:
        return dataclasses.replace(config, epochs=steps or max(math.ceil(epochs), 1))
    steps = steps or max(math.floor(epochs * config.min_steps), _MIN_STEP_COUNT)
    return dataclasses.replace(config, epochs=1, min_steps=steps, lr=_LR_SCALE * lr)


def _train_tables(
    model: Model,
    tables: list[Table],
    interactions: Csr,
    config: TrainConfig,
    shares: list[Tensor],
    total_share: float,
) -> dict[str, Any]:
    """Train only `tables`, and return the number of steps and their mean loss."""
    addresses = {table.values.data_ptr() for table in tables}
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.data_ptr() in addresses)
    initial_values = [table.values.clone() for table in tables]
    steps = create_steps(model.train(), interactions, config)
    losses = [train_epoch(model, steps, epoch) for epoch in range(1, config.epochs + 1)]
    min_rate = min(_MIN_ROW_RATE * math.sqrt(total_share), 1.0)
    for table, initial in zip(tables, initial_values, strict=True):
        rates = min_rate + (1 - min_rate) * torch.cat([shares[x] for x in table.sides]).sqrt()
        table.values.lerp_(initial, 1 - rates.to(initial).view(-1, *[1] * (initial.dim() - 1)))
        table.project_points()
    return {"steps": config.epochs * len(steps), "loss": sum(losses) / len(losses)}
