"""The weights that `fit` chooses on validation data."""

import pytest
import torch

import hyperrec_kernels as hk
from hyperrec_kernels.models import HMGCN, MF
from hyperrec_kernels.training import calibration

# Tables that are too narrow for the data, so that the re-ranking has something to add.
WEAK = {"dim": 2, "epochs": 1, "refit": False, "device": "cpu", "temperature": 0.2}


def build_clustered_data(**options):
    """Each user has about half of the items of one of ten clusters."""
    is_same_cluster = torch.arange(200)[:, None] % 10 == torch.arange(120) % 10
    matrix = (torch.rand(200, 120) < 0.5) & is_same_cluster
    return hk.Dataset.from_sparse(matrix.to_sparse_csr(), **options)


def draw_choices(coefficients, user_count=3000):
    features = torch.randn(len(coefficients), user_count, 12).double()
    offsets = torch.zeros(user_count, 12).double()
    offsets[:, -2:] = -1e9
    logits = torch.tensordot(torch.tensor(coefficients).double(), features, 1) + offsets
    targets = torch.zeros_like(logits).scatter_(1, logits.softmax(1).multinomial(1), 1)
    return features, targets, offsets


def test_the_coefficients_of_a_softmax_are_recovered_within_their_errors():
    expected = [2.5, -0.7, 0.0]
    actual, errors = calibration.fit_softmax(*draw_choices(expected))
    assert ((actual - torch.tensor(expected)).abs() < 4 * errors).all()
    assert (errors < 0.06).all()


def test_a_term_is_dropped_if_it_is_noise_or_a_negative_affinity():
    (logits, *features), targets, offsets = draw_choices([2.0, 1.0, -1.0, -1.0, -1.0, 0.0])
    terms = dict(zip(("item", "friend", "rarity", "bias", "popularity"), features, strict=True))
    weights = calibration.fit_weights(logits, terms, targets, offsets)
    assert weights == pytest.approx({"item": 0.5, "bias": -0.5}, abs=0.05)
    few_users = {name: x[:20] for name, x in terms.items()}
    assert calibration.fit_weights(logits[:20], few_users, targets[:20], offsets[:20]) == {}


def test_item_neighbors_make_up_for_narrow_tables():
    run = hk.fit(MF, build_clustered_data(), MF.recipes["default"].but(**WEAK))
    assert run.reranking.weight >= 1
    assert run.reranking.friends is None
    assert run.metrics["test"]["ndcg@20"] > 1.5 * run.metrics["test_without_reranking"]["ndcg@20"]


class UnscaledMF(MF):
    def forward(self):
        return tuple(torch.nn.functional.normalize(table) for table in self.smoothed())


class WrappedMF(MF):
    def forward(self):
        return super().forward()


def test_the_popularity_is_fitted_only_if_forward_applies_it():
    """Otherwise the re-ranking's weights would be fitted beside scores that no table gives."""
    matrix = torch.rand(200, 120) < 0.7 * torch.linspace(0.1, 1, 120) ** 2
    data, config = hk.Dataset.from_sparse(matrix.to_sparse_csr()), MF.recipes["default"].but(**WEAK)
    automatic, fixed = (hk.fit(UnscaledMF, data, config.but(popularity=x)) for x in (None, 1.2))
    assert automatic.reranking.popularity_weight == fixed.reranking.popularity_weight > 0
    assert automatic.weights["base_popularity"] == pytest.approx(1.2)
    assert automatic.metrics == fixed.metrics
    assert hk.fit(WrappedMF, data, config).weights["base_popularity"] > 1.3


@pytest.mark.parametrize("is_informative", [True, False])
def test_friends_count_only_if_they_share_tastes(is_informative):
    """Pairs of users have the same random items."""
    matrix = (torch.rand(150, 200) < 0.05).repeat_interleave(2, 0)
    users = torch.arange(300)
    links = torch.zeros(300, 300)
    links[users, users ^ 1 if is_informative else (users + 50) % 300] = 1
    data = hk.Dataset.from_sparse(matrix.to_sparse_csr(), social=links.to_sparse_csr())
    run = hk.fit(HMGCN, data, HMGCN.recipes["default"].but(**WEAK))
    assert (run.reranking.friend_weight > 0) == is_informative
    assert (run.reranking.friends is not None) == is_informative


def test_the_weights_without_validation_and_when_turned_off():
    data, config = build_clustered_data(split="none"), MF.recipes["default"].but(**WEAK)
    reranking = hk.fit(MF, data, config).reranking
    assert reranking.weight == 0.5
    assert (reranking.popularity_weight, reranking.rarity_weight) == pytest.approx((-0.35, 2))
    fixed = hk.fit(MF, data, config.but(rerank_weight=2)).reranking
    assert (fixed.weight, fixed.popularity_weight, fixed.rarity_weight) == (2, -0.6, 0)
    assert hk.fit(MF, data, config.but(rerank_weight=0)).reranking is None
