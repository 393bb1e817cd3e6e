"""Fits the popularity and the re-ranking's weights to validation data, from one top-k search.

The model is a softmax over each user's best items, whose logit is linear in the score and in each
term. Its likelihood is concave, and far less noisy than a ranking metric.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hyperrec_kernels.data import Dataset
from hyperrec_kernels.distributed import get_sharding
from hyperrec_kernels.metrics import compute_ranking_metrics
from hyperrec_kernels.models import Model
from hyperrec_kernels.ops.rerank.candidates import compute_affinities
from hyperrec_kernels.ops.topk.search import rank_or_raise
from hyperrec_kernels.runs.building import build_history
from hyperrec_kernels.runs.history import SELECTION_CUTOFF
from hyperrec_kernels.runs.run import Reranking
from hyperrec_kernels.serving.neighbors import compute_bias_terms
from hyperrec_kernels.serving.reranking import Term, select_terms
from hyperrec_kernels.sparse import Csr, read_pattern

_SIGNED_TERMS = "popularity", "bias"  # the weights of the other terms cannot be negative
_MAX_USER_COUNT = 4096
_MIN_USER_COUNT = 30  # with fewer, the standard errors themselves are unreliable
_PLAIN_DEPTH = 100
_STANDARD_ERRORS = 2  # by which a term's coefficient must differ from 0
_MAX_WEIGHT = 8.0
_POPULARITY_RANGE = 0.01, 5.0
# The score is linearised in the popularity, so a larger change is measured again.
_MAX_LINEAR_CHANGE, _MAX_ROUNDS = 0.5, 3
_PRIOR_PRECISION = 1.0  # of each coefficient, around 1 for the score and 0 for the others
_NEWTON_STEPS, _MIN_DECREMENT = 30, 1e-2
_PADDING_LOGIT = -1e9
_DECIMALS = 2  # rounding hides the last bits, which depend on the thread count


class Calibration(NamedTuple):
    """`weights` has the terms that help, by kind.

    `metric` is the mean of the sample's validation NDCG with and without them. After a short
    training, the first alone favours too low a temperature, and the second too high a one.
    """

    popularity_change: float
    weights: dict[str, float]
    metric: float


def fit_softmax(features: Tensor, targets: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The w that maximises `Σ targets · log_softmax(w · features + offsets)`, and its errors.

    `features` is (count, users, candidates), and the others are (users, candidates).
    """
    prior, masses = torch.eye(len(features)).to(features)[0], targets.sum(1)
    features = features - features.mean(2, keepdim=True)
    flat, precision = features.flatten(1), _PRIOR_PRECISION * torch.eye(len(prior)).to(prior)
    observed = flat @ targets.flatten()

    def evaluate(w: Tensor) -> tuple[Tensor, Tensor]:
        log_probabilities = ((w @ flat).view_as(targets) + offsets).log_softmax(1)
        penalty = (w - prior) @ precision @ (w - prior) / 2
        return penalty - log_probabilities.flatten() @ targets.flatten(), log_probabilities

    w = torch.zeros_like(prior)
    loss, log_probabilities = evaluate(w)
    for _ in range(_NEWTON_STEPS):
        weighted = features * log_probabilities.exp()
        means = weighted.sum(2)
        gradient = means @ masses - observed + precision @ (w - prior)
        hessian = weighted.mul_(masses[:, None]).flatten(1) @ flat.T
        hessian += precision - (means * masses) @ means.T
        step = torch.linalg.solve(hessian, gradient)
        if not step @ gradient > _MIN_DECREMENT:
            break
        while (result := evaluate(w - step))[0] > loss:
            step /= 2
        w, (loss, log_probabilities) = w - step, result
    return w, hessian.inverse().diagonal().sqrt()


def compute_log_likelihood(logits: Tensor, targets: Tensor, offsets: Tensor) -> float:
    """The log-likelihood of `targets` under a softmax of `logits`, maximised over their scale."""
    rows = targets.any(1).nonzero()[:, 0]
    if len(rows) < _MIN_USER_COUNT:
        return 0.0
    logits, targets, offsets = logits[rows], targets[rows], offsets[rows]
    scale = fit_softmax(logits[None], targets, offsets)[0]
    return round(float(((scale * logits + offsets).log_softmax(1) * targets).sum()), _DECIMALS)


class Calibrator:
    """Holds the validation items of evenly spaced users, and the terms of `reranking` to try."""

    def __init__(self, data: Dataset, reranking: Reranking | None = None) -> None:
        history, valid = build_history(data), read_pattern(data.valid.cpu(), "valid")
        rows = ((history.offsets.diff() > 0) & (valid.offsets.diff() > 0)).nonzero()[:, 0]
        if len(rows) > _MAX_USER_COUNT:
            rows = rows[torch.arange(_MAX_USER_COUNT) * len(rows) // _MAX_USER_COUNT]
        self.rows, self.relevant, self.history = rows, valid.take(rows), history.take(rows)
        self.bias_terms = compute_bias_terms(history)
        self.depth = _PLAIN_DEPTH if reranking is None else reranking.depth
        self.terms = [] if reranking is None else select_terms(reranking, history, rows)

    def calibrate_model(self, model: Model) -> Calibration:
        """Set the popularity of `model`, if that is automatic. Every rank must call this."""
        sharding, result = get_sharding(model), Calibration(0.0, {}, 0.0)
        fits_popularity = _should_fit_popularity(model)
        for _ in range(_MAX_ROUNDS if len(self.rows) else 0):
            users, items = sharding.gather_tables()
            users = users[self.rows.to(users.device)]
            fit = partial(self.fit_terms, model, users, items, self.terms, fits_popularity)
            result = sharding.process_group.run_on_rank_zero(fit)
            if result.popularity_change:
                model.set_popularity(model.get_popularity() + result.popularity_change)
            if abs(result.popularity_change) <= _MAX_LINEAR_CHANGE:
                break
        return result

    def replace_history(self, history: Csr) -> list[Term]:
        """`terms` with `history`, which has a row for each of `rows`, in the item term."""
        return [
            x._replace(sources=history.to(x.sources.offsets.device)) if x.kind == "item" else x
            for x in self.terms
        ]

    def label_candidates(self, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """The `targets` and `offsets` of `fit_softmax`."""
        item_count = self.relevant.shape[1]
        keys = self.relevant.get_row_indices() * item_count + self.relevant.columns
        queries = torch.arange(len(candidates))[:, None] * item_count + candidates
        is_hit = keys[torch.searchsorted(keys, queries).clamp_(max=len(keys) - 1)] == queries
        targets = (is_hit & (candidates >= 0)).double() / self.relevant.offsets.diff()[:, None]
        return targets, (candidates < 0) * _PADDING_LOGIT

    def take_bias_terms(self, candidates: Tensor) -> dict[str, Tensor]:
        return {name: values[candidates] for name, values in self.bias_terms.items()}

    def fit_terms(
        self,
        model: Model,
        users: Tensor,
        items: Tensor,
        reranking_terms: list[Term],
        fits_popularity: bool = False,
    ) -> Calibration:
        """The popularity is that of the tables alone. The re-ranking must raise their metric.

        `users` has the vector of each of `rows`.
        """
        scores, candidates = self.find_candidates(model, users, items)
        targets, offsets = self.label_candidates(candidates)
        bias_terms = self.take_bias_terms(candidates)
        logits, change = scores / model.temperature, 0.0
        if fits_popularity:
            slopes = model.compute_popularity_slopes(scores, bias_terms["bias"])
            weights = fit_weights(logits, {"popularity": slopes}, targets, offsets)
            low, high = (bound - model.get_popularity() for bound in _POPULARITY_RANGE)
            change = min(max(weights.get("popularity", 0.0), low), high)
            logits += change * slopes

        def measure(weights: dict[str, float]) -> Calibration:
            totals = sum((terms[name] * w for name, w in weights.items()), logits + offsets)
            cutoff = min(SELECTION_CUTOFF, totals.shape[1])
            ranked = candidates.gather(1, totals.topk(cutoff)[1])
            metrics = compute_ranking_metrics(ranked, self.relevant, [cutoff], names=["ndcg"])
            return Calibration(change, weights, metrics[f"ndcg@{cutoff}"])

        terms = {term.kind: compute_gains(term, candidates) for term in reranking_terms}
        results = [measure({})]
        if terms:
            terms |= bias_terms
            results.append(measure(fit_weights(logits, terms, targets, offsets)))
        best = max(results, key=lambda result: result.metric)
        return best._replace(metric=(best.metric + results[0].metric) / 2)

    def find_candidates(self, model: Model, users: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
        """The best scores of `users`, with 0 for padding, and their items, on the CPU."""
        scores, candidates = rank_or_raise(
            users,
            items,
            min(self.depth, len(items)),
            exclude=self.history.to(items.device),
            score=model.config.score,
        )
        return scores.where(candidates >= 0, 0).cpu().double(), candidates.cpu()


def _should_fit_popularity(model: Model) -> bool:
    """Whether the popularity is automatic and affects the tables, which a subclass may prevent."""
    if not (model.has_automatic_popularity and model.has_custom_forward):
        return model.has_automatic_popularity
    popularity, items = model.get_popularity(), model.compute_tables()[1]
    model.set_popularity(popularity + 1)
    has_changed = not torch.equal(items, model.compute_tables()[1])
    model.set_popularity(popularity)
    return get_sharding(model).process_group.all_reduce_any(has_changed)


def compute_gains(term: Term, candidates: Tensor) -> Tensor:
    """The gain of each of `candidates` from `term` at a scale of 1, on the CPU."""
    device = term.sources.offsets.device
    affinities = compute_affinities(term.sources, term.targets, candidates.to(device)).cpu()
    means = affinities.double().sum(1) / (candidates >= 0).sum(1)
    return (affinities / means[:, None]).nan_to_num_().log1p_()


def fit_weights(
    logits: Tensor, terms: dict[str, Tensor], targets: Tensor, offsets: Tensor
) -> dict[str, float]:
    """The weights of `terms` beside `logits`, without those that are within the noise of 0."""
    rows = targets.any(1).nonzero()[:, 0]
    if not terms or len(rows) < _MIN_USER_COUNT:
        return {}
    features = torch.stack([x[rows] for x in (logits, *terms.values())])
    coefficients, errors = fit_softmax(features, targets[rows], offsets[rows])
    z_scores = dict(zip(terms, (coefficients / errors)[1:].tolist(), strict=True))
    z_scores |= {name: abs(z) for name, z in z_scores.items() if name in _SIGNED_TERMS}
    weakest = min(terms, key=z_scores.__getitem__)
    if z_scores[weakest] < _STANDARD_ERRORS:
        others = {name: x for name, x in terms.items() if name != weakest}
        return fit_weights(logits, others, targets, offsets)
    ratios = coefficients[1:] / coefficients[0].maximum(errors[0])
    rounded = (round(x, _DECIMALS) for x in ratios.clamp(-_MAX_WEIGHT, _MAX_WEIGHT).tolist())
    return dict(zip(terms, rounded, strict=True))
