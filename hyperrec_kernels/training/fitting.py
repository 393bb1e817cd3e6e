"""A complete run: select the best epoch, refit, and save."""

import dataclasses
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hyperrec_kernels.data import Dataset, FilePath
from hyperrec_kernels.distributed import get_sharding, parallelize_model
from hyperrec_kernels.models import Model
from hyperrec_kernels.models.config import ModelConfig, TrainConfig
from hyperrec_kernels.models.registry import check_model_class
from hyperrec_kernels.runs import storage
from hyperrec_kernels.runs.building import build_confidences, build_history, build_model
from hyperrec_kernels.runs.checkpoints import Weights
from hyperrec_kernels.runs.devices import preserve_rng_state, resolve_device
from hyperrec_kernels.runs.directory import RunDirectory
from hyperrec_kernels.runs.history import Record, find_best_epoch
from hyperrec_kernels.runs.manifest import WEIGHTS_BEFORE_REFIT
from hyperrec_kernels.runs.plans import Plan
from hyperrec_kernels.runs.run_files import read_run
from hyperrec_kernels.serving.evaluation import check_mask
from hyperrec_kernels.serving.neighbors import rebuild_matrices
from hyperrec_kernels.serving.recency import list_time_matrices, shift_users
from hyperrec_kernels.serving.recommender import Recommender, merge_main_splits
from hyperrec_kernels.sparse import read_pattern
from hyperrec_kernels.training import loop, model_checks
from hyperrec_kernels.training.calibration import Calibrator
from hyperrec_kernels.training.recency import check_recency, choose_recency
from hyperrec_kernels.training.reranking import draft_reranking, set_weights
from hyperrec_kernels.training.search import SEARCHED_BUFFERS, search_temperature


def fit(
    model: Model | type[Model],
    data: Dataset,
    config: TrainConfig | ModelConfig | None = None,
    *,
    out: FilePath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    source: dict[str, Any] | None = None,
    callback: loop.Callback | None = None,
    progress: bool = False,
) -> Recommender:
    """Train `model`, which must be built from `data.train`, and leave it at its best epoch.

    `config` is a `TrainConfig`, by default the one of the model's recipe. If its seed is None,
    `data.seed` fixes the sampling. `model` may also be a model class. Then `config` may be its
    full config, and the same seed also fixes the initial weights.

    `out` names a new directory to save the run in; `resume` continues the run there, and
    `overwrite` replaces it. `source`, plain values that say where the data came from, is saved
    with it. `callback` gets each epoch's record. `progress` shows a bar on standard error.

    Torch's RNG state is preserved. The refit trains a second model, whose tables and weights the
    result holds. If training diverges, the best epoch is saved, and is the `run` of the
    `DivergenceError`.
    """
    if isinstance(model, type):
        model, config = _build_from_class(model, data, config), None
    config = model.config.training if config is None else config
    if not isinstance(config, TrainConfig):
        raise TypeError(f"config must be a TrainConfig, got {type(config).__name__}")
    config = dataclasses.replace(config, seed=config.get_seed(data.seed))
    if resume and out is None:
        raise ValueError("resume needs out, the directory of the run")
    model_checks.check_trainable(model, data)
    model_checks.check_optimizer(model, config)
    if out is not None:
        model_checks.check_savable(model)
    if _should_refit(config, data):
        model_checks.check_refittable(model)
    check_mask(data, config.mask)
    check_recency(data, model.config)
    _weight_interactions(model, data)
    device = resolve_device(config.device)
    sharding = get_sharding(parallelize_model(model).to(device))
    process_group = sharding.process_group
    process_group.broadcast_parameters(sharding.get_replicated_parameters())
    model_checks.check_tables(model)
    model_config = dataclasses.replace(
        model.config, training=dataclasses.replace(config, device=str(device))
    )
    plan = Plan(model_checks.get_model_name(model), dataclasses.asdict(model_config), data, source)
    train = partial(_train_and_refit, model, model_config, plan, callback, progress)
    with preserve_rng_state(device), ExitStack() as stack:
        if out is None:
            return _check_divergence(train(None, None), None)
        directory, initial_weights = RunDirectory(out), sharding.gather_state_dict()

        def lock_and_begin() -> bool:
            stack.enter_context(directory.lock())
            return directory.begin_run(plan, initial_weights, resume=resume, overwrite=overwrite)

        is_unfinished = process_group.run_on_rank_zero(lock_and_begin)
        initial_weights.clear()
        if not is_unfinished:
            run = _restore_finished(model, config, directory, device)
            return _check_divergence(run, directory.path)
        if resume:
            sharding.load_full_state_dict(storage.read_file(directory.staging.initial_weights))
        try:
            run = train(*directory.staging.checkpoints)
        except loop.DivergenceError:
            if process_group.rank == 0:
                directory.staging.remove()
            raise
        before_refit: Weights = {} if run.before_refit is None else sharding.gather_state_dict()
        finish = partial(directory.finish_run, run, run.metrics, before_refit)
        return _check_divergence(run, process_group.run_on_rank_zero(finish))


def _build_from_class(
    model_class: type[Model], data: Dataset, config: TrainConfig | ModelConfig | None
) -> Model:
    check_model_class(model_class)
    model_checks.check_social(model_class, data)
    if not isinstance(config, ModelConfig):
        default = model_class.recipes["default"]
        if not isinstance(config, TrainConfig | None):
            raise TypeError(
                f"config must be a TrainConfig or a {type(default).__name__}, "
                f"got {type(config).__name__}"
            )
        config = default.but(training=config or default.training)
    config = config.but(seed=config.training.get_seed(data.seed))
    confidences = build_confidences(data)
    return build_model(model_class, data.train, data.social, config, confidences=confidences)


def _weight_interactions(model: Model, data: Dataset) -> None:
    """Give `model` the weights of `data.train`, unless it already has them."""
    confidences = build_confidences(data)
    if (current := model.interaction_confidences) is not None:
        if confidences is None or not torch.equal(current, confidences.values):
            raise ValueError("the model has other weights than data.train_weights; rebuild it")
    elif confidences is not None:
        if get_sharding(model).process_group.is_distributed:
            raise ValueError("with weighted data, give fit a model that is not yet sharded")
        model.weight_interactions(confidences)


def _should_refit(config: TrainConfig, data: Dataset) -> bool:
    """With no split held out of the main data, a refit would only repeat the training."""
    return config.refit and (data.valid_is_from_main or data.test_is_from_main)


def _check_divergence(run: Recommender, directory: Path | None) -> Recommender:
    if run.divergence is None:
        return run
    location = "this error's `run`" if directory is None else f"saved in {directory}"
    message = f"{run.divergence}. The best epoch, {run.best_epoch}, is {location}, with no refit"
    raise loop.DivergenceError(message, run)


def _restore_finished(
    model: Model, config: TrainConfig, directory: RunDirectory, device: torch.device
) -> Recommender:
    """Load the finished run, and put `model` at its best epoch."""
    sharding = get_sharding(model)
    device = torch.device("cpu") if sharding.process_group.is_distributed else device
    with directory.open_snapshot() as snapshot:
        run = read_run(snapshot, device, Recommender)
        if run.before_refit is None:
            weights = run.weights
        elif WEIGHTS_BEFORE_REFIT in snapshot.record["files"]:
            weights = snapshot.read_file(WEIGHTS_BEFORE_REFIT)
        else:  # format 2 did not keep them
            return run
    sharding.load_full_state_dict(weights)
    model.set_heat(config.get_heat(run.best_epoch))
    return run


def _get_refit_config(config: TrainConfig, best_epoch: int) -> TrainConfig:
    """A refit that continues from the first model also keeps its temperature."""
    if not config.refit_epochs:
        return dataclasses.replace(config, epochs=max(best_epoch, 1))
    epochs, heat = min(config.refit_epochs, config.epochs), config.get_heat(best_epoch)
    lr = config.refit_lr_scale * config.lr
    return dataclasses.replace(config, epochs=epochs, lr=lr, heat=heat, cooling=1.0)


def _copy_parameters(model: Model) -> Weights:
    return {name: p.detach().to("cpu", copy=True) for name, p in model.named_parameters()}


def _transfer_state(model: Model, refit_model: Model, weights: Weights | None) -> None:
    """Copy the searched values, the frozen flags, and `weights` or else the model's parameters."""
    parameters = dict(model.named_parameters())
    refit_model.load_state_dict(parameters if weights is None else weights, strict=False)
    for name, p in refit_model.named_parameters():
        p.requires_grad_(parameters.get(name, p).requires_grad)
    searched = {name: x for name, x in model.named_buffers() if name in SEARCHED_BUFFERS}
    refit_model.load_state_dict(searched, strict=False)


def _train_and_refit(
    model: Model,
    model_config: ModelConfig,
    plan: Plan,
    callback: loop.Callback | None,
    progress: bool,
    checkpoint_file: Path | None,
    refit_checkpoint_file: Path | None,
) -> Recommender:
    """The run of the best epoch. It raises DivergenceError only if there is no such epoch."""
    data, config = plan.data, model_config.training
    refit, process_group = _should_refit(config, data), get_sharding(model).process_group
    initial_weights = _copy_parameters(model) if refit and not config.refit_epochs else None
    device = torch.device("cpu") if process_group.is_distributed else resolve_device(config.device)
    evaluator = loop.create_evaluator(data, config, process_group)
    reranking = draft_reranking(data, model_config, device)
    calibrator = Calibrator(data, reranking) if data.has_validation else None
    if calibrator and not (checkpoint_file and checkpoint_file.is_file()):
        search_temperature(model, data.train, config, calibrator, progress)
    history, divergence = loop.train_model(
        model, data.train, config, evaluator, checkpoint_file, callback, progress
    )
    if divergence is not None and not history:
        raise loop.DivergenceError(divergence)
    calibration = calibrator.calibrate_model(model) if calibrator else None
    best_epoch, tables = find_best_epoch(history), get_sharding(model).gather_tables()
    recency, calibration = choose_recency(model, tables, data, calibrator, calibration)
    reranking = first_reranking = reranking and set_weights(reranking, data, model, calibration)
    if recency is not None:
        times = list_time_matrices(data)
        tables = shift_users(tables, build_history(data), times, recency, model_config.score)
    before_refit = None
    refit_history: list[Record] = []
    if refit and divergence is None:
        interactions, confidences = merge_main_splits(data), build_confidences(data, is_refit=True)
        refit_model = build_model(
            type(model),
            interactions,
            data.social,
            model_config,
            confidences=confidences,
            will_load=True,
        )
        _transfer_state(model, refit_model.to(tables[0].dtype), initial_weights)
        config = _get_refit_config(config, best_epoch)
        refit_history, divergence = loop.train_model(
            refit_model, interactions, config, None, refit_checkpoint_file, callback, progress
        )
        if divergence is None:
            model, before_refit = refit_model, tables
            tables = get_sharding(model).gather_tables()
            weighted = confidences or read_pattern(interactions, "interactions")
            reranking = reranking and rebuild_matrices(reranking, weighted, data.social)
            if recency is not None:
                times = list_time_matrices(data, is_refit=True)
                tables = shift_users(tables, weighted, times, recency, model_config.score)
    run = Recommender(
        plan.model_name,
        plan.settings,
        data,
        *tables,
        weights=get_sharding(model).gather_state_dict(),
        history=history,
        best_epoch=best_epoch,
        refit_history=refit_history,
        before_refit=before_refit,
        divergence=divergence,
        reranking=reranking,
        recency=recency,
    )
    vars(run)["reranking_before_refit"] = first_reranking
    if process_group.is_distributed:  # evaluate now, while every rank can take part
        vars(run)["metrics"] = run.evaluate(process_group)
    return run
