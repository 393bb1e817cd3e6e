import copy
import dataclasses
import math

import numpy as np
import pytest
import torch
from small_runs import build_small_data, build_small_model, build_small_sht, get_bits
from support import assert_near

import hyperrec_kernels as hk
from hyperrec_kernels.data import synthetic
from hyperrec_kernels.models import HMGCN, SHT
from hyperrec_kernels.serving.evaluation import Evaluator, merge_matrices
from hyperrec_kernels.training import loop

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def data():
    return synthetic()


def build_model(model_class, data, recipe="default", **training):
    config = model_class.recipes[recipe]
    training = dataclasses.replace(config.training, **{"epochs": 2, "refit": False, **training})
    config = dataclasses.replace(config, dim=16, training=training)
    torch.manual_seed(0)
    return SHT(data.train, config) if model_class is SHT else HMGCN(data.train, data.social, config)


@pytest.mark.parametrize(
    ("model_class", "recipe", "epochs"),
    [(SHT, "default", 5), (HMGCN, "default", 5), (HMGCN, "paper", 15)],
)
def test_a_model_beats_popularity(data, model_class, recipe, epochs):
    popularity = data.train.to_dense().sum(0)[:, None]
    baseline = Evaluator.for_test(data, "seen", CPU)(
        torch.ones(data.num_users, 1), popularity, "dot"
    )
    actual = hk.fit(build_model(model_class, data, recipe, epochs=epochs), data).evaluate()["test"]
    assert actual["recall@20"] > 1.2 * baseline["recall@20"]


def test_the_paper_recipe_of_hmgcn_trains_on_dense_data_with_popular_items():
    """The data has FilmTrust's shape, on which the printed sums of Eq. 16–17 diverge."""
    torch.manual_seed(0)
    interactions = torch.rand(500, 300) < torch.where(torch.arange(300) < 50, 0.45, 0.005)
    links = torch.rand(500, 500) < 0.002
    data = hk.Dataset.from_sparse(interactions.to_sparse_csr(), social=links.to_sparse_csr())
    config = HMGCN.recipes["paper"].but(dim=16, epochs=6, refit=False, device="cpu")
    assert hk.fit(HMGCN, data, config).metrics["test"]["recall@20"] > 0.3
    with pytest.raises(hk.DivergenceError):
        hk.fit(HMGCN, data, config.but(mean_aggregation=False))


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("model_class", [SHT, HMGCN])
def test_a_seed_fixes_the_weights_independently_of_the_test_set(data, model_class, recipe):
    other_test = dataclasses.replace(data, test=data.valid)
    first, second = (hk.fit(build_model(model_class, data, recipe), d) for d in (data, other_test))
    assert all(torch.equal(x, second.weights[name]) for name, x in first.weights.items())
    assert first.history[1]["loss"] < first.history[0]["loss"]
    model = build_model(model_class, data, recipe, seed=1)
    before = torch.get_rng_state()
    assert not torch.equal(hk.fit(model, data).items, first.items)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_seed_of_the_data_also_fixes_the_initial_weights_and_the_sampling():
    config, data = (
        SHT.recipes["default"].but(dim=4, epochs=1, min_steps=2),
        build_small_data(seed=3),
    )
    state = torch.get_rng_state()
    run = hk.fit(SHT, data, config)
    assert torch.equal(torch.get_rng_state(), state)
    assert run.settings["training"]["seed"] == 3
    torch.manual_seed(3)
    model = SHT(data.train.to(run.items.device), config.but(seed=3))
    assert get_bits(hk.fit(model, data)) == get_bits(run) == get_bits(hk.fit(SHT, data, config))
    other = hk.fit(SHT, data, config.but(seed=0))
    assert other.settings["training"]["seed"] == 0
    assert not torch.equal(other.items, run.items)


def test_fit_builds_a_model_class_from_its_default_recipe():
    data = build_small_data()
    run = hk.fit(HMGCN, data, hk.TrainConfig(epochs=1))
    assert (run.settings["dim"], len(run.history)) == (HMGCN.recipes["default"].dim, 1)
    with pytest.raises(TypeError, match="a TrainConfig or a HMGCNConfig, got dict"):
        hk.fit(HMGCN, data, {"epochs": 1})
    with pytest.raises(ValueError, match="needs social links"):
        hk.fit(HMGCN, dataclasses.replace(data, social=None))


def test_training_stops_early_and_returns_to_the_best_epoch(data):
    settings = {"epochs": 50, "patience": 2, "lr": 0.03, "popularity": 0.5, "refit": False}
    model = HMGCN(data.train, data.social, HMGCN.recipes["default"].but(**settings))
    run = hk.fit(model, data)
    curve = [record["ndcg@20"] for record in run.history]
    assert len(curve) == run.best_epoch + 2 < 50
    assert run.evaluate()["valid_without_reranking"]["ndcg@20"] == pytest.approx(
        max(curve), abs=1e-12
    )
    assert torch.equal(model()[0], run.users)


@pytest.mark.parametrize(("model_class", "lr"), [(HMGCN, 10.0), (SHT, 1e12)])
def test_divergence_is_an_error_and_leaves_no_run(data, model_class, lr, tmp_path):
    with pytest.raises(hk.DivergenceError, match=r"diverged in epoch 1: .*lower learning rate"):
        hk.fit(build_model(model_class, data, "paper", lr=lr), data, out=tmp_path / "run")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("separate_parts", [(), ("test",), ("valid",), ("valid", "test")], ids=str)
def test_a_refit_trains_on_the_main_data_and_is_never_scored_on_it(separate_parts, tmp_path):
    data = dataclasses.replace(
        build_small_data(), **{f"{part}_is_from_main": False for part in separate_parts}
    )
    settings = {"epochs": 30, "patience": 2, "lr": 0.03, "lr_decay": 0.9}
    unrefitted = hk.fit(build_small_model(data, **settings), data)
    hk.fit(build_small_model(data, **settings, refit=True), data, out=tmp_path)
    run = hk.load(tmp_path)
    assert unrefitted.best_epoch < len(unrefitted.history)

    main = merge_matrices(
        *(getattr(data, part) for part in ("train", "valid", "test") if part not in separate_parts)
    )
    manual_model = build_small_model(dataclasses.replace(data, train=main.to_torch()), **settings)
    config = dataclasses.replace(manual_model.config.training, epochs=unrefitted.best_epoch)
    device = run.items.device
    loop.train_model(manual_model.to(device), main.to_torch(), config, None, None, None, False)
    assert torch.equal(run.items, manual_model()[1])
    assert torch.equal(run.items, unrefitted.items) == (len(separate_parts) == 2)

    refitted = Evaluator.for_test(data, "seen", device)(run.users, run.items, run.score)
    assert run.evaluate()["valid"] == unrefitted.metrics["valid"]
    assert run.evaluate()["test"] == (
        refitted if "test" in separate_parts else unrefitted.metrics["test"]
    )


def test_the_callback_gets_each_record_and_cannot_modify_the_run():
    data, records = build_small_data(), []

    def mutate_record(record):
        assert math.isnan(record["ndcg@20"]) == ("refit" in record)
        records.append(dict(record))
        record.clear()
        torch.rand(3)

    run = hk.fit(build_small_model(data, refit=True), data, callback=mutate_record)
    assert records == run.history + run.refit_history
    assert [r["epoch"] for r in records if r.get("refit")] == list(range(1, run.best_epoch + 1))
    assert torch.equal(run.items, hk.fit(build_small_model(data, refit=True), data).items)


class Popular(hk.models.Model):
    name = "counts"

    def __init__(self, interactions, config=None):
        super().__init__(interactions, config)
        self.register_buffer("counts", interactions.to_dense().sum(0)[:, None])

    def forward(self):
        return self.counts.new_ones(self.num_users, 1), self.counts


def test_a_model_without_parameters_is_scored_refitted_and_saved(tmp_path, monkeypatch):
    monkeypatch.setitem(hk.models.MODELS, Popular.name, Popular)
    data = build_small_data()
    hk.fit(Popular(data.train), data, hk.TrainConfig(), out=tmp_path)
    run = hk.load(tmp_path)
    assert run.items.sum() == len(run.positive_interactions.columns)
    assert run.before_refit[1].sum() == len(data.train.values())


def test_numpy_settings_no_grad_and_copies(data, tmp_path):
    again = hk.Dataset.from_sparse(
        hk.SparseMatrix(data.train), social=data.social, seed=np.int64(1)
    )
    with torch.no_grad():
        run = hk.fit(
            build_model(HMGCN, again, epochs=np.int64(1), lr=np.float32(0.01)), again, out=tmp_path
        )
    assert copy.deepcopy(run).evaluate() == hk.load(tmp_path).evaluate()


def test_the_kept_weights_are_the_mean_over_the_epochs_steps(monkeypatch):
    data, after_each = build_small_data(), []
    model, step = build_small_sht(data, average=True), hk.optim.RiemannianAdam.step

    def record_step(optimizer):
        step(optimizer)
        after_each.append(model.embeddings.detach().clone())

    monkeypatch.setattr(hk.optim.RiemannianAdam, "step", record_step)
    run = hk.fit(model, data)
    assert_near(
        run.weights["embeddings"],
        torch.stack(after_each).view(3, 3, -1, 4)[run.best_epoch - 1].mean(0),
    )


def test_changes_to_a_config_apply_over_a_new_training():
    config = hk.models.SHTConfig().but(training=hk.TrainConfig(epochs=2), lr=0.5, dim=8)
    assert (config.dim, config.training) == (8, hk.TrainConfig(epochs=2, lr=0.5))
