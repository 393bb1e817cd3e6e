"""The reasons for a score predict what happens when one of them is removed."""

import dataclasses

import numpy as np
import pytest
from small_runs import build_small_data

import hyperrec_kernels as hk
from hyperrec_kernels.reference.ranking import compute_scores


@pytest.fixture(scope="module")
def data():
    return build_small_data()


def fit_run(data, name, recipe="default", **changes):
    model_class = hk.models.MODELS[name]
    settings = {"dim": 8, "epochs": 2, "refit": False, "rerank_weight": 0, "device": "cpu"}
    return hk.fit(model_class, data, model_class.recipes[recipe].but(**settings | changes))


def score_without(run, user, item, reason):
    """The score from the same weights on the graph without that reason's edge."""
    name = {"item": "train", "friend": "social"}[reason.kind]
    matrix = getattr(run.data, name).to_dense()
    assert matrix[user, int(reason.reason)]
    matrix[user, int(reason.reason)] = 0
    data = dataclasses.replace(run.data, **{name: matrix.to_sparse_csr()})
    users, items = dataclasses.replace(run, data=data).model.compute_tables()
    return float(dataclasses.replace(run, users=users, items=items).score_pairs(user, item))


@pytest.mark.parametrize("name", ["sht", "hmgcn", "lightgcn"])
def test_removing_the_first_reason_lowers_the_score_more_than_a_random_item(data, name):
    run, first_falls, random_falls = fit_run(data, name, rerank_weight=1), [], []
    generator, kinds, contributions = np.random.default_rng(0), set(), []
    for row in run.recommend(range(12), 1):
        user, reasons = int(row.user), run.explain_score(row.user, row.item, 99)
        assert reasons == sorted(reasons, key=lambda reason: -reason.contribution)
        items = [reason for reason in reasons if reason.kind == "item"]
        assert len(items) == data.train[user].to_dense().sum()
        kinds |= {reason.kind for reason in reasons}
        contributions.append(reasons[0].contribution)
        for falls, reason in (
            (first_falls, reasons[0]),
            (random_falls, items[generator.integers(len(items))]),
        ):
            falls.append(row.score - score_without(run, user, row.item, reason))
    assert kinds == ({"item", "friend"} if name == "hmgcn" else {"item"})
    assert min(contributions) > 0
    assert np.mean(first_falls) > 2 * abs(np.mean(random_falls))
    assert np.mean(np.array(first_falls) >= random_falls) > 0.8


@pytest.mark.parametrize(("name", "recipe"), [("lightgcn", "default"), ("sht", "simplified")])
def test_a_contribution_is_the_exact_fall_of_a_linear_score(data, name, recipe):
    run = fit_run(data, name, recipe, popularity=0.0, hops=1)
    best = run.recommend(3, 1)[0]
    for reason in run.explain_score(3, best.item, 3):
        fall = best.score - score_without(run, 3, best.item, reason)
        assert reason.contribution == pytest.approx(fall, rel=1e-3)


def test_without_a_convolution_the_reasons_are_those_of_the_mean(data):
    run = fit_run(data, "mf")
    items = data.train[3].to_dense().nonzero()[:, 0]

    def score_mean(items):
        return float(compute_scores(run.items[items].mean(0), run.items[9], run.score, 1.0))

    expected = {str(int(x)): score_mean(items) - score_mean(items[items != x]) for x in items}
    actual = {reason.reason: reason.contribution for reason in run.explain_score(3, 9, 99)}
    assert actual == pytest.approx(expected, abs=1e-6)


def test_the_reranking_adds_its_own_fall(data):
    run = fit_run(data, "lightgcn", rerank_weight=2)
    best = run.recommend(3, 1)[0]
    plain = {x.reason: x.contribution for x in run.explain_score(3, best.item, 99, rerank=False)}
    for reason in run.explain_score(3, best.item, 2):
        parts = {name: getattr(data, name).to_dense() for name in ("train", "valid")}
        parts["train"][3, int(reason.reason)], parts["valid"][3, int(reason.reason)] = 0, 1
        moved = dataclasses.replace(data, **{name: x.to_sparse_csr() for name, x in parts.items()})
        fall = best.score - float(dataclasses.replace(run, data=moved).score_pairs(3, best.item))
        assert reason.contribution - plain[reason.reason] == pytest.approx(fall, abs=1e-5)
        assert fall > 0


def test_a_popular_list_has_no_reasons_and_a_pair_is_required(data):
    run = hk.fit(hk.models.Popular, data)
    assert run.explain_score(3, 9) == []
    with pytest.raises(ValueError, match="one id each, got 2 and 1"):
        run.explain_score([3, 4], 9)
