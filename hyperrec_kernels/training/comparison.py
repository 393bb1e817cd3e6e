"""Trains several models with several seeds, and tests each one against the first."""

import csv
import io
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperrec_kernels._core import checks
from hyperrec_kernels._core.reductions import sum_reproducibly
from hyperrec_kernels.data import Dataset
from hyperrec_kernels.metrics import (
    DEFAULT_NAMES,
    USER_METRIC_NAMES,
    Cutoffs,
    check_cutoffs,
    check_names,
    compute_user_metrics,
)
from hyperrec_kernels.models import Model
from hyperrec_kernels.models.config import ModelConfig
from hyperrec_kernels.serving.evaluation import check_mask
from hyperrec_kernels.serving.part_rankings import choose_part, rank_part
from hyperrec_kernels.serving.text_tables import (
    escape_formula,
    escape_markdown,
    format_markdown_table,
    format_mean,
)
from hyperrec_kernels.training import model_checks
from hyperrec_kernels.training.fitting import fit
from hyperrec_kernels.training.loop import DivergenceError
from hyperrec_kernels.training.model_specs import ModelSpec, resolve_model_specs
from hyperrec_kernels.training.recency import check_recency


class Trial(NamedTuple):
    """One model's training with one seed. `metrics` is empty if it diverged."""

    model: str
    seed: int
    seconds: float
    metrics: dict[str, float]


@dataclass(frozen=True)
class Comparison:
    """What `compare_models` returns. It prints as `to_markdown()`.

    `trials` has the `model`, `seed`, `seconds` and `metrics` of each training, and `p_values`
    maps a model's label and a metric's key to the p-value of its test against the first model.
    """

    part: str
    metric_keys: list[str]
    trials: list[Trial] = field(repr=False)
    p_values: dict[str, dict[str, float]] = field(repr=False)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """For each model: `model`, `seeds`, each metric's mean, `_std` and `_p`, and `seconds`.

        Trials that diverged are left out. An undefined value is None.
        """
        rows = []
        for label, trials in self._group_trials().items():
            row: dict[str, Any] = {"model": label, "seeds": len(trials)}
            for key in self.metric_keys:
                row |= _summarize_values(key, [trial.metrics[key] for trial in trials])
                row[f"{key}_p"] = self.p_values[label].get(key)
            rows.append(row | _summarize_values("seconds", [trial.seconds for trial in trials]))
        return rows

    def to_markdown(self) -> str:
        """A table of each metric's mean ± standard deviation and p-value, and the time to fit."""
        header = ["model", "seeds", *(x for key in self.metric_keys for x in (key, "p")), "seconds"]
        rows = []
        for label, trials in self._group_trials().items():
            row = [escape_markdown(label), str(len(trials))]
            for key in self.metric_keys:
                values, p_value = [x.metrics[key] for x in trials], self.p_values[label].get(key)
                row.append(format_mean(values) if trials else "diverged")
                row.append("–" if p_value is None else f"{p_value:.2g}")
            rows.append([*row, format_mean([x.seconds for x in trials], 2) if trials else "–"])
        return format_markdown_table(header, rows)

    def to_csv(self) -> str:
        """`rows` as CSV text. A label that a spreadsheet would run gets an apostrophe."""
        stream, rows = io.StringIO(), self.rows
        writer = csv.DictWriter(stream, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(row | {"model": escape_formula(row["model"])} for row in rows)
        return stream.getvalue()

    def __str__(self) -> str:
        return self.to_markdown()

    def _repr_markdown_(self) -> str:
        return self.to_markdown()

    def _group_trials(self) -> dict[str, list[Trial]]:
        return {
            label: [trial for trial in self.trials if trial.model == label and trial.metrics]
            for label in self.p_values
        }


def compare_models(
    models: Iterable[ModelSpec] | Mapping[str, ModelSpec],
    data: Dataset,
    seed_count: int = 3,
    *,
    cutoffs: Cutoffs = (20,),
    names: Sequence[str] = DEFAULT_NAMES,
    part: str | None = None,
    settings: Mapping[str, Any] | None = None,
    callback: Callable[[Trial], object] | None = None,
) -> Comparison:
    """Fit each model `seed_count` times on the one split of `data`, and compare their metrics.

    A model is a name such as `"sht"`, `"sht:paper"` or `"sht:layers=0"`, a class, or a pair of
    either and a config. A mapping gives their labels. `settings` changes every model's recipe,
    before a name's own settings, and leaves a given config as it is. The seeds count from the
    config's, or else from `data.seed`.

    `cutoffs` and `names` are as for `hk.metrics.compute_user_metrics`, and `part` as for
    `Recommender.evaluate`. The p-values are of two-sided paired t-tests over the users, on each
    user's mean over the seeds. `callback` gets each finished trial. One that diverges warns.
    """
    if not isinstance(data, Dataset):
        raise TypeError(f"data must be a Dataset, got {type(data).__name__}")
    seed_count, part = checks.check_count("seed_count", seed_count, 1), choose_part(data, part)
    cutoffs, names = check_cutoffs(cutoffs), check_names(names, USER_METRIC_NAMES)
    candidates = resolve_model_specs(models, settings or {})
    for model_class, config in candidates.values():
        model_checks.check_social(model_class, data)
        check_mask(data, config.training.mask)
        check_recency(data, config)
    trials: list[Trial] = []
    user_means = {}
    for label, (model_class, config) in candidates.items():
        first_seed, seed_values = config.training.get_seed(data.seed), []
        for seed in range(first_seed, first_seed + seed_count):
            seeded = config.but(seed=seed)
            seconds, values = _run_trial(label, model_class, seeded, data, part, cutoffs, names)
            means = {key: float(sum_reproducibly(x)) / len(x) for key, x in values.items()}
            trials.append(Trial(label, seed, seconds, means))
            seed_values += [values] * bool(values)
            if callback is not None:
                callback(trials[-1])
        user_means[label] = {
            key: torch.stack([values[key] for values in seed_values]).mean(0)
            for key in next(iter(seed_values), ())
        }
    (first_label, baseline), *others = user_means.items()
    p_values = {label: _compute_p_values(means, baseline) for label, means in others}
    metric_keys = [f"{name}@{k}" for name in names for k in cutoffs]
    return Comparison(part, metric_keys, trials, {first_label: {}} | p_values)


def _run_trial(
    label: str,
    model_class: type[Model],
    config: ModelConfig,
    data: Dataset,
    part: str,
    cutoffs: Sequence[int],
    names: Sequence[str],
) -> tuple[float, dict[str, Tensor]]:
    """The seconds that `fit` took, and the metrics of the users of `part`: none if it diverged."""
    start_time = time.perf_counter()
    try:
        run = fit(model_class, data, config)
    except DivergenceError as error:
        warnings.warn(f"{label}, seed {config.training.seed}, is left out: {error}", stacklevel=3)
        return time.perf_counter() - start_time, {}
    seconds = time.perf_counter() - start_time
    rankings = rank_part(run, part, max(cutoffs))
    values = compute_user_metrics(rankings.expand_served(), rankings.held_out, cutoffs, names=names)
    return seconds, {key: x[~x.isnan()] for key, x in values.items()}


def _compute_p_values(values: dict[str, Tensor], baseline: dict[str, Tensor]) -> dict[str, float]:
    """1 if no user's value differs. A test that is undefined, as with one user, has no key."""
    from scipy.stats import ttest_rel

    p_values = {}
    for key in values.keys() & baseline.keys():
        if torch.allclose(values[key], baseline[key], rtol=1e-12, atol=0):
            p_values[key] = 1.0
        elif len(values[key]) > 1:
            p_values[key] = float(ttest_rel(values[key].numpy(), baseline[key].numpy()).pvalue)
    return {key: p_values[key] for key in values if not math.isnan(p_values.get(key, math.nan))}


def _summarize_values(key: str, values: Sequence[float]) -> dict[str, float | None]:
    return {
        key: statistics.mean(values) if values else None,
        f"{key}_std": statistics.stdev(values) if len(values) > 1 else None,
    }
