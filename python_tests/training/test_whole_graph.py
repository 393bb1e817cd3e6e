"""Training on the whole graph: the loss, its sampling, the initial weights and the schedule."""

import dataclasses
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from small_runs import build_small_data, get_bits, interrupt_in
from support import assert_near

import hyperrec_kernels as hk
from hyperrec_kernels.data import synthetic
from hyperrec_kernels.models import MF, SHT, WHOLE_GRAPH_TRAINING, LightGCN, ModelConfig
from hyperrec_kernels.nn.graph_loss import GraphLoss, choose_block_size
from hyperrec_kernels.nn.spectral import compute_spectrum
from hyperrec_kernels.sparse import read_pattern
from hyperrec_kernels.training import loop, steps
from hyperrec_kernels.training.search import find_best_factor

SMALL = {"dim": 4, "epochs": 2, "min_steps": 2, "negatives": 8, "refit": False, "device": "cpu"}


def to_pattern(dense):
    return read_pattern(dense.to_sparse_csr(), "interactions")


def create_loss(interactions, **options):
    defaults = {"score": "cosine", "curvature_k": 1.0, "negative_count": 5, "block_size": 4}
    weights = {"effective_negatives": 15, "negative_power": 0.5}
    return GraphLoss(to_pattern(interactions), **defaults | weights | options)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("score", ["dot", "cosine", "lorentz", "lorentz_sq"])
def test_the_loss_equals_its_formula(score, reduction):
    interactions = torch.rand(11, 7) < 0.4
    interactions[3] = False
    loss = create_loss(interactions, score=score, reduction=reduction, curvature_k=2.0)
    loss.temperature.fill_(0.3)
    tables = [torch.randn(count, 3, dtype=torch.float64, requires_grad=True) for count in (11, 7)]
    if score.startswith("lorentz"):
        users, items = (hk.reference.lorentz.expmap0(F.pad(x, (1, 0)), k=2.0) for x in tables)
        distances = hk.reference.lorentz.dist(users[:, None], items[None], k=2.0)
        scores = -(distances ** (1 + (score == "lorentz_sq")))
    else:
        users, items = map(F.normalize, tables) if score == "cosine" else tables
        scores = users @ items.T
    blocks, weights = loss.sample_blocks(), (scores / 0.3).exp()
    sums = weights.gather(1, blocks.neg_idx[blocks.slot_idx // 4]).sum(1, keepdim=True)
    expected = getattr((3 * sums / weights).log1p()[interactions], reduction)()
    actual = loss(blocks, *tables)
    assert_near(actual, expected, 1e-9)
    gradients = (torch.autograd.grad(x, tables) for x in (actual, expected))
    for actual_gradient, expected_gradient in zip(*gradients, strict=True):
        assert_near(actual_gradient, expected_gradient, 1e-8)


def test_every_user_has_a_slot_and_every_item_its_expected_draws():
    interactions = torch.arange(15)[:, None] < torch.tensor([0, 15, 3, 0, 8])
    blocks = create_loss(interactions, negative_count=110).sample_blocks()
    assert torch.equal(blocks.user_idx.flatten()[blocks.slot_idx], torch.arange(15))
    assert blocks.neg_idx.flatten().bincount().tolist() == [40, 160, 80, 40, 120]
    assert len(blocks.neg_idx.unique(dim=0)) == 4


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((10**6, 10**5), 256), ((2000, 2000), 64), ((2000, 20_000), 32), ((5, 10**6), 16)],
)
def test_blocks_shrink_until_their_negatives_cover_the_items(shape, expected):
    assert choose_block_size(*shape, 256) == expected


@pytest.mark.parametrize("shape", [(90, 60), (60, 90)])
def test_the_spectrum_spans_the_leading_singular_vectors(shape):
    rows, columns = (torch.arange(count) % 3 for count in shape)
    interactions = (torch.rand(shape) < 0.02 + 0.8 * (rows[:, None] == columns)).double()
    degrees = (interactions.sum(1, keepdim=True) + 10) * (interactions.sum(0) + 10)
    left, values, right = torch.linalg.svd(interactions / degrees.sqrt())
    spectrum = compute_spectrum(to_pattern(interactions), 3)
    assert torch.equal(compute_spectrum(to_pattern(interactions), 3).users, spectrum.users)
    for actual, expected in ((spectrum.users, left[:, :3]), (spectrum.items, right[:3].T)):
        cosines = torch.linalg.svdvals(F.normalize(actual.double(), dim=0).T @ expected)
        assert cosines.min() > 0.999
    noise_edge = (interactions / degrees).sum().sqrt() * (60**-0.5 + 90**-0.5)
    assert spectrum.signal_ratio == pytest.approx(float(values[:3].mean() / noise_edge), rel=1e-3)


@pytest.mark.parametrize("name", ["sht", "hmgcn", "lightgcn", "mf"])
def test_a_graph_of_lower_rank_than_the_width_trains(name):
    interactions = (torch.arange(6)[:, None] % 2 == torch.arange(20) % 2).to_sparse_csr()
    data = hk.Dataset.from_sparse(interactions, social=torch.eye(6).roll(2, 0).to_sparse_csr())
    run = hk.fit(hk.models.MODELS[name], data)
    assert run.evaluate()["test"]["ndcg@5"] > 0.95


def test_the_bits_do_not_depend_on_the_thread_count():
    data, thread_count, results = synthetic(), torch.get_num_threads(), []
    config = SHT.recipes["default"].but(
        epochs=1, min_steps=2, temperature=0.2, popularity=1.2, refit=False
    )
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(get_bits(hk.fit(SHT, data, config))[0])
    finally:
        torch.set_num_threads(thread_count)
    assert results[0] == results[1]


def test_the_steps_are_adamw_under_a_cosine_schedule():
    class Quadratic(MF):
        def loss(self, *batch):
            return self.embeddings.square().sum() + 0 * super().loss(*batch)

    data, config = build_small_data(), MF.recipes["default"].but(**SMALL)
    model = Quadratic(data.train, config)
    expected = model.embeddings.detach().clone().requires_grad_()
    optimizer = torch.optim.AdamW([expected], 0.035, (0.6, 0.9), 1e-12, weight_decay=1.0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    for _ in range(4):
        expected.grad = 2 * expected.detach()
        optimizer.step()
        schedule.step()
    loop.train_model(model, data.train, config.training, None, None, None, False)
    assert_near(model.embeddings, expected)


@pytest.mark.parametrize("name", ["sht", "hmgcn"])
def test_only_the_steps_on_a_large_graph_propagate_in_bfloat16(name):
    data, model_class = build_small_data(), hk.models.MODELS[name]
    exact, small, rounded = (
        hk.fit(model_class, data, model_class.recipes["default"].but(**SMALL, bfloat16_min_nodes=n))
        for n in (0, 1000, 10)
    )
    assert torch.equal(small.items, exact.items)
    assert 0 < abs(rounded.history[-1]["loss"] / exact.history[-1]["loss"] - 1) < 0.01
    assert torch.equal(rounded.model()[1], rounded.items)


@pytest.mark.parametrize(
    ("peak", "expected"), [(1.0, 1.0), (0.6, 0.6), (2.1, 2.1), (100.0, 1.35**4)]
)
def test_the_search_finds_the_peak_within_its_range(peak, expected):
    assert find_best_factor(lambda x: -(math.log(x / peak) ** 2)) == pytest.approx(expected)


@pytest.mark.parametrize("metric", [0.5, -math.inf])
def test_the_search_keeps_the_estimate_if_every_probe_is_equal_or_diverges(metric):
    assert find_best_factor(lambda _: metric) == 1


def test_the_searched_values_are_resumed_refitted_and_rebuilt(tmp_path):
    data, config = synthetic(), MF.recipes["default"].but(**SMALL | {"refit": True})
    estimate, run = MF(data.train, config).temperature, hk.fit(MF, data, config)
    with pytest.raises(KeyboardInterrupt):
        hk.fit(MF, data, config, out=tmp_path, callback=interrupt_in(2))
    assert get_bits(hk.fit(MF, data, config, out=tmp_path, resume=True)) == get_bits(run)
    model = hk.load(tmp_path).model
    assert model.temperature == float(run.weights["base_temperature"])
    assert model.temperature != pytest.approx(estimate, rel=0.02)
    popularity = float(run.weights["base_popularity"])
    assert popularity != pytest.approx(1.2, rel=0.02)
    assert_near(run.items.norm(dim=1), (1 + model.item_degrees) ** (popularity * model.temperature))
    assert torch.equal(model()[1], run.items)
    assert hk.fit(MF, data, config.but(temperature=0.4)).model.temperature == 0.4


def test_the_refit_continues_from_the_first_model():
    data = build_small_data()
    config = LightGCN.recipes["default"].but(
        **SMALL | {"refit": True, "epochs": 3, "refit_epochs": 2}
    )
    model = LightGCN(data.train, config)
    run = hk.fit(model, data)
    expected = LightGCN(run.trained_on, config)
    expected.load_state_dict(model.state_dict())
    refit_config = config.but(epochs=2, lr=0.3 * 0.035).training
    loop.train_model(expected, run.trained_on, refit_config, None, None, None, False)
    assert torch.equal(run.items, expected()[1])


def test_epochs_are_scored_on_a_sample_of_the_validation_users():
    data = synthetic()
    sample, everyone = (
        loop.create_evaluator(data, hk.TrainConfig(validation_users=count)) for count in (50, 0)
    )
    assert sample.user_count == 50 < everyone.user_count
    expected = everyone.relevant.take(torch.isin(everyone.users, sample.users).nonzero()[:, 0])
    assert torch.equal(sample.relevant.columns, expected.columns)


class Factorization(hk.models.Model):
    def __init__(self, interactions, config=None):
        super().__init__(interactions, config)
        self.users, self.items = (
            torch.nn.Parameter(0.03 * torch.randn(count, 8)) for count in interactions.shape
        )

    def forward(self):
        return self.users, self.items


def test_the_extra_terms_of_an_overridden_loss_are_trained():
    class WithExtraTerm(Factorization):
        def loss(self, user_idx, pos_idx, neg_idx, weight=None):
            assert data.train.to_dense()[user_idx, pos_idx].all()
            return super().loss(user_idx, pos_idx, neg_idx, weight) + factor * self.items.sum()

    def train_items(model_class):
        training = dataclasses.replace(WHOLE_GRAPH_TRAINING, epochs=1, refit=False)
        config = ModelConfig(score="cosine", temperature=None, training=training)
        return hk.fit(model_class, data, config).items

    data, factor = build_small_data(), 0
    assert torch.equal(train_items(WithExtraTerm), train_items(Factorization))
    factor = 100
    assert (train_items(WithExtraTerm) < 0).all()


class Reweighted(MF):
    def loss(self, user_idx, pos_idx, neg_idx, weight=None):
        return super().loss(user_idx, pos_idx, neg_idx, weight * (user_idx > 3))


@pytest.mark.parametrize(
    ("model_class", "changes", "reason"),
    [
        (Reweighted, {}, "Reweighted.loss does not pass its batch on"),
        (MF, {"loss": "bpr"}, "the loss is bpr"),
        (MF, {"pairs_per_user": 2}, "pairs_per_user is 2"),
    ],
)
def test_other_losses_train_on_minibatches_with_a_warning(model_class, changes, reason):
    train, config = build_small_data().train, MF.recipes["default"].but(**SMALL, **changes)
    with pytest.warns(UserWarning, match=reason):
        actual = steps.create_steps(model_class(train, config), to_pattern(train), config.training)
    assert isinstance(actual, steps.MinibatchSteps)


def test_training_does_not_import_dynamo():
    script = (
        "import sys, hyperrec_kernels as hk; from hyperrec_kernels.data import synthetic;"
        f"config = hk.models.MF.recipes['default'].but(**{SMALL});"
        "hk.fit(hk.models.MF, synthetic(), config); print('torch._dynamo' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
