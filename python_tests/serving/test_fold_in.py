"""How users and items with no training row are scored and served."""

import dataclasses

import numpy as np
import pytest
import torch
from small_runs import build_small_data

import hyperrec_kernels as hk
from hyperrec_kernels.models import LightGCN, LightGCNConfig
from hyperrec_kernels.serving.explanation import split_mean_score

CONFIG = LightGCNConfig().but(dim=4, epochs=1, min_steps=1, negatives=4, device="cpu")


@pytest.fixture(scope="module")
def data():
    return build_small_data()


@pytest.fixture(scope="module")
def cold_data(data):
    """Users 0 and 1 and item 0 have only test rows. Users 2 and 3 have none; 2 follows 0 and 5."""
    train, valid, test, social = (
        x.to_dense() for x in (data.train, data.valid, data.test, data.social)
    )
    for part in (train, valid):
        test[:2] += part[:2]
        test[:, 0] += part[:, 0] * (torch.arange(24) > 1)
        part[:4] = part[:, 0] = 0
    test[2:4] = social[:4] = 0
    social[2, [0, 5]] = 1
    parts = {"train": train, "valid": valid, "test": test, "social": social}
    return dataclasses.replace(data, **{name: x.to_sparse_csr() for name, x in parts.items()})


def test_the_default_run_has_learned_from_users_with_only_held_out_rows(cold_data):
    run = hk.fit(LightGCN(cold_data.train, CONFIG), cold_data)
    sources = [row.source for row in run.recommend(range(5), 1)]
    assert sources == ["model", "model", "popular", "popular", "model"]


def test_users_with_no_training_row_are_folded_in(cold_data, tmp_path):
    run = hk.fit(LightGCN(cold_data.train, CONFIG.but(refit=False)), cold_data)
    is_trained, own = cold_data.train.to_dense().any(0), cold_data.test.to_dense()[0].bool()
    scores = (run.items @ run.items[own & is_trained].mean(0)).masked_fill(own, -torch.inf)
    rows = run.recommend(0, 5)
    assert [int(row.item) for row in rows] == scores.topk(5).indices.tolist()
    assert {row.source for row in rows} == {"folded"}
    popular = run.recommend("unknown", unknown="popular")
    assert [row[1:] for row in run.recommend(3)] == [row[1:] for row in popular]
    run.export(tmp_path / "vectors.npz")
    with np.load(tmp_path / "vectors.npz") as export:
        exported = torch.from_numpy(export["items"] @ export["users"][0])
    torch.testing.assert_close(exported[~own], scores[~own])


def test_an_untrained_item_is_never_listed_as_similar(cold_data):
    run = hk.fit(LightGCN(cold_data.train, CONFIG.but(refit=False)), cold_data)
    trained = cold_data.train.to_dense().any(0).nonzero()[:, 0]
    assert {int(row.similar) for row in run.similar_items(0, 60)} == set(trained.tolist())
    assert "0" not in {row.similar for row in run.similar_items(trained, 60)}
    owners = cold_data.test.to_dense()[:, 0].bool() & cold_data.train.to_dense().any(1)
    cosines = torch.cosine_similarity(run.items[trained], run.users[owners].mean(0, True))
    assert int(run.similar_items(0, 1)[0].similar) == trained[cosines.argmax()]


def test_a_test_user_with_no_training_row_is_a_miss(cold_data):
    train, test = cold_data.train.to_dense(), cold_data.test.to_dense()
    users = torch.eye(24)
    items = test.T.contiguous()  # a perfect ranking for every user
    settings = {"score": "dot", "training": {"mask": "seen"}}
    run = hk.Recommender("oracle", settings, cold_data, users, items, {}, [], 0)
    expected = (test.any(1) & train.any(1)).sum() / test.any(1).sum()
    assert expected < 1
    assert run.metrics["test"]["recall@50"] == pytest.approx(float(expected))


def test_folding_in_follows_the_weights_of_the_interactions(cold_data):
    splits = {name: getattr(cold_data, name) for name in ("train", "valid", "test")}
    raw = torch.randn(24, 60).mul(2).exp()
    weights = {f"{name}_weights": raw[x.to_dense().bool()] for name, x in splits.items()}
    users, items = torch.randn(24, 4), torch.randn(60, 4)
    data = dataclasses.replace(cold_data, **weights)
    run = hk.Recommender("mf", {"score": "dot"}, data, users, items, {}, [], 0)
    raw *= sum(x.to_dense() for x in splits.values())
    confidences = (
        1 + raw / (raw.sum(1) / raw.count_nonzero(1).clamp(min=1) + 1e-30)[:, None]
    ).log2()
    is_trained_user, is_trained_item = run.trained_masks
    user_weights, item_weights = (
        confidences[0] * is_trained_item,
        confidences[:, 0] * is_trained_user,
    )
    expected = user_weights @ items / user_weights.sum()
    torch.testing.assert_close(run.score_pairs(0, range(60)), items @ expected)
    torch.testing.assert_close(run.folded_items.table[0], item_weights @ users / item_weights.sum())

    contributions = split_mean_score(run, 0, 7, "folded")
    removed = int(user_weights.argmax())
    user_weights[removed] = 0
    change = float((expected - user_weights @ items / user_weights.sum()) @ items[7])
    assert contributions["item", removed] == pytest.approx(change, rel=1e-4)
