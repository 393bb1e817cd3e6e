"""The models that `fit` refuses, and what a refit preserves."""

import dataclasses

import pytest
import torch
from small_runs import build_small_data, build_small_model

import hyperrec_kernels as hk
from hyperrec_kernels.models import HMGCN, MODELS, LightGCN, LightGCNConfig
from hyperrec_kernels.runs.building import build_model
from hyperrec_kernels.serving.recommender import merge_main_splits

CONFIG = LightGCNConfig().but(dim=4, epochs=1, min_steps=1, negatives=4, device="cpu")


@pytest.fixture(scope="module")
def data():
    return build_small_data()


@pytest.mark.parametrize("model_class", MODELS.values())
def test_a_model_built_on_the_held_out_rows_is_refused(data, model_class):
    model = build_model(
        model_class, merge_main_splits(data), data.social, model_class.recipes["default"]
    )
    with pytest.raises(ValueError, match=r"graph differs from data\.train"):
        hk.fit(model, data)


def test_other_social_links_are_refused(data):
    with pytest.raises(ValueError, match=r"graph differs from data\.social"):
        hk.fit(HMGCN(data.train, data.social.to_sparse_coo().t()), data)
    with pytest.raises(ValueError, match=r"data\.social is None"):
        hk.fit(build_small_model(data), dataclasses.replace(data, social=None))


def test_the_same_graph_in_another_form_is_accepted(data):
    assert hk.fit(LightGCN(data.train.to_sparse_coo(), CONFIG), data).best_epoch == 1


def test_adam_in_float16_is_refused(data):
    with pytest.raises(ValueError, match="underflows in float16"):
        hk.fit(LightGCN(data.train, CONFIG).half(), data)
    assert hk.fit(LightGCN(data.train, CONFIG).bfloat16(), data).items.isfinite().all()


class Negated(LightGCN):
    def forward(self):
        users, items = super().forward()
        return -users, items


class Scaled(LightGCN):
    def __init__(self, interactions, config=None, scale=1.0):
        super().__init__(interactions, config)


@dataclasses.dataclass(frozen=True)
class ExtendedConfig(LightGCNConfig):
    extra: int = 0


@pytest.mark.parametrize(
    ("model_class", "config"), [(Negated, CONFIG), (LightGCN, ExtendedConfig())]
)
def test_a_subclass_is_not_saved_as_its_parent(data, tmp_path, model_class, config):
    with pytest.raises(ValueError, match=r"is not a registered model.*hk\.register_model"):
        hk.fit(model_class(data.train, config), data, out=tmp_path / "run")
    assert not any(tmp_path.iterdir())


def test_a_subclass_is_refitted_as_itself_and_not_rebuilt_as_its_parent(data):
    run = hk.fit(Negated(data.train, CONFIG), data)
    refitted = Negated(run.trained_on, CONFIG)
    refitted.load_state_dict(run.weights)
    assert run.before_refit is not None
    assert torch.equal(run.users, refitted()[0])
    with pytest.raises(ValueError, match=r"can be rebuilt from a run, got .*Negated"):
        _ = run.model


def test_a_refit_that_would_drop_a_constructor_argument_is_refused(data):
    model = Scaled(data.train, CONFIG, scale=2.0)
    with pytest.raises(ValueError, match=r"\(interactions, config, scale\).*refit=False"):
        hk.fit(model, data)
    assert hk.fit(model, data, CONFIG.but(refit=False).training).before_refit is None


def test_a_frozen_parameter_stays_frozen_in_the_refit(data):
    model = build_small_model(data, refit=True)
    model.items.requires_grad_(False)
    assert torch.equal(hk.fit(model, data).weights["items"], model.items)


@pytest.mark.parametrize("model_class", MODELS.values())
def test_every_recipe_refits(model_class):
    assert all(recipe.training.refit for recipe in model_class.recipes.values())
