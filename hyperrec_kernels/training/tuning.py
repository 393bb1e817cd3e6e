"""Searches a model's settings on validation, with Optuna. The test data are never read."""

import dataclasses
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from hyperrec_kernels.data import Dataset
from hyperrec_kernels.models import Model
from hyperrec_kernels.models.config import ModelConfig
from hyperrec_kernels.runs.building import build_confidences, build_model
from hyperrec_kernels.runs.devices import preserve_rng_state, resolve_device
from hyperrec_kernels.runs.plans import flatten_settings, hash_dataset
from hyperrec_kernels.serving.evaluation import check_mask
from hyperrec_kernels.training import loop
from hyperrec_kernels.training.calibration import Calibrator
from hyperrec_kernels.training.recency import check_recency
from hyperrec_kernels.training.search import search_temperature

# Searched log-uniformly within this factor of the recipe's value, if that is not zero.
_SEARCH_FACTORS = {
    "lr": 4,
    "decoupled_decay": 4,
    "temperature": 2.5,
    "popularity": 2,
    "l2": 30,
    "solidity_weight": 100,
}
# Searched among these and the recipe's value.
_SEARCH_CHOICES: dict[str, list[float]] = {
    "weight_decay": [0.0, 1e-7, 1e-6, 1e-5],
    "hops": [1, 2, 3, 4],
    "layers": [1, 2, 3],
    "motif_layers": [1, 2, 3],
}


def run_trial(model_class: type[Model], data: Dataset, config: ModelConfig) -> float | None:
    """The validation NDCG@20 after one training, or None if it diverged."""
    device = resolve_device(config.training.device)
    with preserve_rng_state(device):
        model = build_model(
            model_class, data.train, data.social, config, confidences=build_confidences(data)
        )
        evaluator, calibrator = loop.create_evaluator(data, config.training), Calibrator(data)
        search_temperature(model, data.train, config.training, calibrator, False)
        result = loop.train_model(model, data.train, config.training, evaluator, None, None, False)
        if result.divergence:
            return None
        calibrator.calibrate_model(model)
        return loop.compute_selection_metric(model, evaluator)


def _should_search(name: str, values: dict[str, Any]) -> bool:
    """Whether to search the setting `name`. One that the recipe disables stays disabled."""
    if name == "weight_decay" and values["decoupled_decay"]:
        return False
    if name == "popularity" and values["score"] == "cosine":
        return False
    return bool(values[name]) if name in (*_SEARCH_FACTORS, "hops") else name in _SEARCH_CHOICES


def _suggest_settings(trial: Any, initial_values: dict[str, Any]) -> dict[str, Any]:
    suggestions = {}
    for name, value in initial_values.items():
        if name in _SEARCH_FACTORS:
            low, high = value / _SEARCH_FACTORS[name], value * _SEARCH_FACTORS[name]
            suggestions[name] = trial.suggest_float(name, low, high, log=True)
        else:
            suggestions[name] = trial.suggest_categorical(
                name, sorted({value, *_SEARCH_CHOICES[name]})
            )
    return suggestions


def tune_settings(
    model_class: type[Model],
    data: Dataset,
    config: ModelConfig,
    file: Path,
    *,
    trials: int,
    fixed: Collection[str],
    report: Callable[[int, dict[str, Any], float | None], object],
) -> tuple[dict[str, Any], float]:
    """Run until the study in `file` has `trials` finished trials. Return the best one's settings
    and validation metric.

    The first trial is `config` itself. `report` gets each trial's metric, or None if it diverged.
    """
    try:
        import optuna
        from sqlalchemy import URL
        from sqlalchemy.exc import SQLAlchemyError
    except ModuleNotFoundError:
        raise RuntimeError('tuning needs Optuna: pip install "hyperrec_kernels[tune]"') from None
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    check_mask(data, config.training.mask)
    check_recency(data, config)
    values = flatten_settings(dataclasses.asdict(config))
    initial_values = {
        name: x for name, x in values.items() if name not in fixed and _should_search(name, values)
    }
    if not initial_values:
        raise ValueError("nothing is left to search: every setting that tune varies was given")
    storage = URL.create("sqlite", database=str(file.resolve())).render_as_string()
    try:
        study = optuna.create_study(
            study_name="tune", storage=storage, direction="maximize", load_if_exists=True
        )
    except SQLAlchemyError as error:
        raise OSError(f"cannot open {file}: {error.__cause__ or error}") from None
    states = optuna.trial.TrialState

    def count_finished_trials() -> int:
        return len(study.get_trials(False, (states.COMPLETE, states.PRUNED)))

    task = values | {
        "model": model_class.name,
        "data": hash_dataset(data),
        "searched": [*initial_values],
        "device": None,
    }
    del task["refit"]  # a trial never refits
    saved_task = study.user_attrs["task"] if count_finished_trials() else task
    if changed := [name for name in task if saved_task.get(name) != task[name]]:
        raise ValueError(f"{file.parent} holds a study that differs in {', '.join(changed)}")
    study.set_user_attr("task", task)

    while (finished_count := count_finished_trials()) < trials:
        if finished_count == 0:
            study.enqueue_trial(initial_values)
        # Seeded by the trial's number, so that a resumed search does not repeat its first samples.
        study.sampler = optuna.samplers.TPESampler(
            seed=(config.training.get_seed() + finished_count) % 2**32
        )
        trial = study.ask()
        changes = _suggest_settings(trial, initial_values)
        metric = run_trial(model_class, data, config.but(**changes))
        study.tell(trial, metric, states.PRUNED if metric is None else states.COMPLETE)
        report(finished_count + 1, changes, metric)
    if not study.get_trials(False, (states.COMPLETE,)):
        raise RuntimeError("every trial diverged; try a lower learning rate")
    return study.best_params, study.best_value
