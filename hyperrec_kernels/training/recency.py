"""Chooses a run's `Recency`: on validation data by likelihood, and otherwise a fixed default."""

from functools import partial

import torch
from torch import Tensor

from hyperrec_kernels._core.dtypes import get_compute_dtype
from hyperrec_kernels._core.reductions import sum_reproducibly
from hyperrec_kernels.data import Dataset
from hyperrec_kernels.distributed import get_sharding
from hyperrec_kernels.models import Model, Popular
from hyperrec_kernels.models.config import ModelConfig
from hyperrec_kernels.ops.ranking.scores import score_pairs
from hyperrec_kernels.runs.run import Recency
from hyperrec_kernels.serving.fold_in import normalize_anchors
from hyperrec_kernels.serving.recency import (
    compute_ages,
    compute_shifts,
    list_time_matrices,
    weight_by_age,
)
from hyperrec_kernels.training.calibration import (
    Calibration,
    Calibrator,
    compute_gains,
    compute_log_likelihood,
    fit_weights,
)

_POWERS = 0.5, 1.0, 2.0
# The 5% level of a likelihood-ratio test of two parameters, the power and the shift's weight.
_MIN_LOG_LIKELIHOOD_GAIN = 3.0
_DEFAULT_POWER, _DEFAULT_SHIFT_WEIGHT = 0.5, 0.5  # without validation data
_SIGNIFICANT_DIGITS = 3


def check_recency(data: Dataset, config: ModelConfig) -> None:
    """Raise before the training if `config.recency_power` cannot be applied to `data`."""
    if data.train_times is not None and config.recency_power != 0:
        list_time_matrices(data, is_refit=True)
    elif config.recency_power:
        raise ValueError(
            f"recency_power={config.recency_power:g} needs data with times that are not all "
            "equal, and a split other than random or per-user"
        )


def choose_recency(
    model: Model,
    tables: tuple[Tensor, Tensor],
    data: Dataset,
    calibrator: Calibrator | None,
    calibration: Calibration | None,
) -> tuple[Recency | None, Calibration | None]:
    """The recency for the `tables` of `model`, and `calibration` fitted again under it.

    Every rank must call this.
    """
    config, fixed_power = model.config, model.config.recency_power
    is_disabled = config.rerank_weight == 0 if fixed_power is None else fixed_power == 0
    if data.train_times is None or is_disabled:
        return None, calibration
    # The user vector of `Popular` is a constant factor, which a shift could make negative.
    norm_ratio = 0.0 if isinstance(model, Popular) else _compute_norm_ratio(tables, config.score)
    if calibrator is None or calibration is None:
        if fixed_power is None and data.half_life is not None:  # the weights already decay
            return None, None
        shift_weight = _round_weight(_DEFAULT_SHIFT_WEIGHT * norm_ratio)
        return Recency(fixed_power or _DEFAULT_POWER, shift_weight), None
    fit = partial(_fit_recency, model, tables, data, calibrator, calibration, norm_ratio)
    return get_sharding(model).process_group.run_on_rank_zero(fit)


def _compute_norm_ratio(tables: tuple[Tensor, Tensor], score: str) -> float:
    """The users' mean norm over the items'. It converts a shift to the scale of the users."""
    norms = (normalize_anchors(table, score).norm(dim=1).double() for table in tables)
    user_norm, item_norm = (float(sum_reproducibly(x)) / len(x) for x in norms)
    return _round_weight(user_norm / item_norm) if item_norm else 0.0


def _round_weight(weight: float) -> float:
    return float(f"{weight:.{_SIGNIFICANT_DIGITS}g}")


def _score_candidates(users: Tensor, items: Tensor, candidates: Tensor, score: str) -> Tensor:
    """The float64 score of each user with their row of `candidates`, on the CPU."""
    user_idx = torch.arange(len(users), device=users.device).repeat_interleave(candidates.shape[1])
    item_idx = candidates.clamp(min=0).flatten().to(users.device)
    scores = users.new_empty(len(item_idx), dtype=get_compute_dtype(users))
    score_pairs(users, items, scores, score, user_idx=user_idx, item_idx=item_idx)
    return scores.view(candidates.shape).cpu().double()


def _fit_recency(
    model: Model,
    tables: tuple[Tensor, Tensor],
    data: Dataset,
    calibrator: Calibrator,
    calibration: Calibration,
    norm_ratio: float,
) -> tuple[Recency | None, Calibration]:
    """The shift is one more term of the calibration's softmax, linearised in its weight.

    The maximum-likelihood power is then evaluated with a search from the shifted vectors.
    """
    fixed_power, score = model.config.recency_power, model.config.score
    if not len(calibrator.rows):
        return Recency(fixed_power, 0.0) if fixed_power else None, calibration
    users, items = tables[0][calibrator.rows.to(tables[0].device)], tables[1]
    users, history = normalize_anchors(users, score), calibrator.history
    ages = compute_ages(list_time_matrices(data), calibrator.rows.numpy())
    scores, candidates = calibrator.find_candidates(model, users, items)
    logits, labels = scores / model.temperature, calibrator.label_candidates(candidates)
    fixed_terms = {term.kind: compute_gains(term, candidates) for term in calibrator.terms}
    if fixed_terms:
        fixed_terms |= calibrator.take_bias_terms(candidates)

    def fit_power(power: float) -> tuple[float, Recency]:
        terms = dict(fixed_terms)
        if power:
            recent_history = weight_by_age(history, ages, power)
            for term in calibrator.replace_history(recent_history):
                if term.kind == "item":
                    terms["item"] = compute_gains(term, candidates)
            shifted = users + norm_ratio * compute_shifts(history, recent_history, items, score)
            changes = _score_candidates(shifted, items, candidates, score) - scores
            terms["shift"] = changes.where(candidates >= 0, 0) / model.temperature
        weights = fit_weights(logits, terms, *labels)
        totals = sum((terms[name] * weight for name, weight in weights.items()), logits)
        shift_weight = _round_weight(weights.get("shift", 0.0) * norm_ratio)
        return compute_log_likelihood(totals, *labels), Recency(power, shift_weight)

    log_likelihood, recency = max(map(fit_power, [fixed_power] if fixed_power else _POWERS))
    if not fixed_power and not log_likelihood - fit_power(0)[0] > _MIN_LOG_LIKELIHOOD_GAIN:
        return None, calibration
    recent_history = weight_by_age(history, ages, recency.power)
    shifted = users + recency.shift_weight * compute_shifts(history, recent_history, items, score)
    result = calibrator.fit_terms(model, shifted, items, calibrator.replace_history(recent_history))
    is_accepted = fixed_power or result.metric > calibration.metric
    return (recency, result) if is_accepted else (None, calibration)
