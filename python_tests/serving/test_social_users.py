"""Users who are known only from the links."""

import numpy as np
import pandas as pd
import pytest
from small_runs import build_small_data

import hyperrec_kernels as hk

# "follower" follows two users, "followed" only has a follower, and "remote" has no trained friend.
LINKS = [
    ("follower", "0"),
    ("follower", "4"),
    ("1", "follower"),
    ("2", "followed"),
    ("remote", "followed"),
]
TEST_ITEMS = {"follower": range(0, 60, 4), "followed": range(2, 60, 4), "remote": range(20)}


def list_pairs(matrix):
    return [(str(row), str(column)) for row, column in matrix.to_dense().nonzero().tolist()]


def fit_model(name, **changes):
    base, columns = build_small_data(), ["user", "item"]
    test_pairs = [(user, str(item)) for user, items in TEST_ITEMS.items() for item in items]
    data = hk.Dataset.from_frame(
        pd.DataFrame(list_pairs(base.train), columns=columns),
        social=pd.DataFrame(list_pairs(base.social) + LINKS, columns=["source", "target"]),
        test=pd.DataFrame(test_pairs, columns=columns),
    )
    model_class = hk.models.MODELS[name]
    config = model_class.recipes["default"].but(
        dim=8, epochs=2, min_steps=16, negatives=8, device="cpu", **changes
    )
    return hk.fit(model_class, data, config)


@pytest.fixture(scope="module")
def runs():
    return {name: fit_model(name, rerank_weight=1.0) for name in ("hmgcn", "lightgcn", "popular")}


def test_hmgcn_recommends_what_the_friends_have(runs, tmp_path):
    run = runs["hmgcn"]
    assert [row.source for row in run.recommend(list(TEST_ITEMS), 1)] == ["folded"] * 2 + [
        "popular"
    ]
    assert [int(row.item) % 4 for row in run.recommend("follower", 3)] == [0] * 3  # as the friends
    mean_user = run.users[run.trained_masks[0]].mean(0)
    vector = (run.users[0] + run.users[4] + 2 * mean_user) / 8
    scores, items = hk.topk(vector[None], run.items, 5, score=run.score)
    rows = run.recommend("follower", 5, rerank=False)
    assert [row.item for row in rows] == [run.data.item_ids[item] for item in items[0]]
    assert [row.score for row in rows] == pytest.approx(scores[0].tolist(), rel=1e-5)
    run.export(tmp_path / "vectors.npz")
    with np.load(tmp_path / "vectors.npz") as export:
        exported = export["items"] @ export["users"][run.data.user_ids.index("follower")]
    assert exported.argmax() == items[0, 0]


def test_a_friend_s_contribution_is_the_fall_of_the_score_without_them(runs):
    run = runs["hmgcn"]
    (reason,) = run.explain_score("followed", "2")
    prior = run.users[run.trained_masks[0]].mean(0, keepdim=True) / 2
    index = run.data.item_ids.index("2")
    prior_score = hk.topk(prior, run.items[index, None], 1, score=run.score)[0]
    fall = run.score_pairs("followed", "2") - run.reranking.item_biases[index] - prior_score
    assert (reason.reason, reason.kind) == ("2", "friend")
    assert reason.contribution == pytest.approx(float(fall), rel=1e-4)


def test_a_model_that_ignores_links_gives_the_popular_list(runs):
    popular = [row[1:] for row in runs["lightgcn"].recommend("unknown", unknown="popular")]
    for user in TEST_ITEMS:
        assert [row[1:] for row in runs["lightgcn"].recommend(user)] == popular


@pytest.mark.parametrize("name", ["hmgcn", "lightgcn", "popular"])
def test_the_served_lists_are_evaluated(runs, name):
    run = runs[name]
    recalls = {
        user: sum(int(row.item) in items for row in run.recommend(user, 10)) / len(items)
        for user, items in TEST_ITEMS.items()
    }
    assert all(recalls.values())
    by_user = run.evaluate(cutoffs=10, by="user")
    assert {user: x["recall@10"] for user, x in by_user.items()} == pytest.approx(recalls)
    assert run.metrics["test"]["recall@10"] == pytest.approx(np.mean(list(recalls.values())))
