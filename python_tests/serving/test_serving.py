import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch
from small_runs import build_small_data, build_small_model

import hyperrec_kernels as hk
from hyperrec_kernels.ops.ranking.scores import SCORES
from hyperrec_kernels.serving import ranker


@pytest.fixture(scope="module")
def data():
    return build_small_data()


def build_recommender(data, score="dot", spread=1.0):
    """A recommender with random tables, whose norms differ widely."""
    users, items = (
        spread * torch.randn(size, 8) * torch.rand(size, 1)
        for size in (data.num_users, data.num_items)
    )
    return hk.Recommender("random", {"score": score}, data, users, items, {}, [], 0)


def get_interaction_mask(data):
    return sum(part.to_dense() for part in (data.train, data.valid, data.test)).bool()


def group_rankings(rows):
    actual = {}
    for owner, rank, item, *_ in rows:
        actual.setdefault(int(owner), []).append(int(item))
        assert rank == len(actual[int(owner)])
    return actual


def compute_exact_rankings(queries, items, k, excluded, score):
    tables = queries.double(), items.double()
    ranked = hk.reference.topk(*tables, k, exclude=excluded.to_sparse_csr(), score=score)[1]
    return {
        n: kept for n, row in enumerate(ranked.tolist()) if (kept := [i for i in row if i >= 0])
    }


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("candidates", [None, [40, 7, 3, 7, 59, 12], [4]], ids=str)
@pytest.mark.parametrize("k", [5, 10**9])
def test_one_user_and_chunks_of_all_get_the_exact_ranking(data, score, candidates, k, monkeypatch):
    monkeypatch.setattr(ranker, "_MAX_CHUNK_USERS", 7)
    run, excluded = build_recommender(data, score), get_interaction_mask(data)
    if candidates:
        excluded |= ~torch.isin(torch.arange(data.num_items), torch.tensor(candidates))
    rows = run.recommend(None, k, candidates=candidates)
    assert group_rankings(rows) == compute_exact_rankings(
        run.users, run.items, min(k, 60), excluded, score
    )
    single_user_rows = [
        row for user in data.user_ids for row in run.recommend(user, k, candidates=candidates)
    ]
    assert single_user_rows == rows


@pytest.mark.parametrize("radius", [1e-4, 12, 100])
def test_one_user_is_ranked_exactly_where_the_product_cancels_or_overflows(data, radius):
    run = build_recommender(data, "lorentz", spread=1e-5)
    for table in (run.users, run.items):
        table[:, 0] += radius
    assert [row for user in data.user_ids for row in run.recommend(user)] == run.recommend()


def test_ties_go_to_the_same_item_for_one_user_and_for_all(data):
    run = dataclasses.replace(build_recommender(data), items=torch.ones(data.num_items, 8))
    assert (
        group_rankings(run.recommend(0))[0]
        == (~get_interaction_mask(data)[0]).nonzero()[:10, 0].tolist()
    )
    assert run.recommend(0) == run.recommend()[:10]


def test_all_that_a_user_has_is_excluded_except_for_a_test_file():
    def build_frame(*rows):
        return pd.DataFrame(rows, columns=["user", "item", "rating"])

    main = build_frame(("007", "a", 5), ("007", "b", 1), *(("7", item, 5) for item in "abcde"))
    parts = {"valid": build_frame(("007", "c", 5)), "test": build_frame(("007", "d", 5))}
    run = build_recommender(hk.Dataset.from_frame(main, **parts, min_rating=3))
    assert {row.item for row in run.recommend("007")} == {"d", "e"}
    assert run.recommend(7) == []


def test_ids_come_in_any_container(data):
    run = build_recommender(data)
    expected = run.recommend(["12", "3"])
    for ids in ((12, 3), np.array([12, 3]), torch.tensor([12, 3]), pd.Series(["12", "3"])):
        assert run.recommend(ids) == expected
    assert run.recommend("12") == run.recommend(np.int64(12)) == expected[:10]
    assert run.recommend([]) == run.similar_items([]) == []


@pytest.mark.parametrize(
    "ids",
    [
        [12.0, np.float32(3)],
        pd.DataFrame({"first": [12], "second": [3.0]}).iloc[0],
        torch.tensor([12.0, 3.0]),
        list(torch.tensor([12, 3])),
        [b"12", bytearray(b"3")],
        np.array([b"12", b"3"]),
        ["12 ", "\t3"],
    ],
)
def test_equivalent_forms_of_an_id_resolve_to_it(data, ids):
    run, labels = build_recommender(data), ["12", "3"]
    assert run.recommend(ids) == run.recommend(ids, unknown="popular") == run.recommend(labels)
    assert run.recommend(0, candidates=ids) == run.recommend(0, candidates=labels)
    assert run.similar_items(ids) == run.similar_items(labels)
    assert run.recommend_new(ids, friends=ids) == run.recommend_new(labels, friends=labels)


def test_the_exact_spelling_of_an_id_has_priority(data):
    run = build_recommender(
        dataclasses.replace(data, user_ids=["a", "a ", "7.0", *data.user_ids[8:]])
    )
    assert [row.user for row in run.recommend(["a ", "a", 7.0], 1)] == ["a ", "a", "7.0"]


def test_bytes_are_one_id_and_ambiguous_containers_are_rejected(data):
    run = build_recommender(data)
    assert run.recommend(b"7") == run.recommend("7")
    for ids, message in [
        (2.0**60, "too large for a float"),
        (torch.tensor([2.0**25]), "too large for a float"),
        (pd.DataFrame({0: [5]}), r"shape \(1, 1\)"),
        ([torch.tensor([1, 2])], "expected one id"),
        ({"1": 2}, "values would be ignored"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            run.recommend(ids, unknown="popular")


def test_a_mapping_weights_the_mean_of_a_new_user(data):
    run = build_recommender(data)
    rows = run.recommend_new({2: 3, 6: 0.5, 9: 0}, 60, friends=[1])
    scores = run.items @ (3 * run.items[2] + 0.5 * run.items[6] + run.users[1]) / 4.5
    expected = {str(item): float(scores[item]) for item in set(range(60)) - {2, 6, 9}}
    assert {row.item: row.score for row in rows} == pytest.approx(expected, abs=1e-6)
    for weight in (-1, float("nan"), "5"):
        with pytest.raises(ValueError, match="items: the weight of '2' must be"):
            run.recommend_new({2: weight})


@pytest.mark.parametrize("filters", [{"min_rating": 3}, {"k_core": 3}], ids=str)
def test_a_filtered_user_is_not_offered_their_own_items(filters, tmp_path):
    rows = [(user, item, 5) for user in range(4) for item in "abcde"]
    rows += [("removed", "a", 1), ("removed", "c", 2), ("other", "b", 1)]
    data = hk.Dataset.from_frame(pd.DataFrame(rows, columns=["user", "item", "rating"]), **filters)
    hk.fit(hk.models.Popular(data.train), data, out=tmp_path / "run")
    offered = {"removed": "", "other": "", "visitor": ""}
    for row in hk.load(tmp_path / "run").recommend([*offered], unknown="popular"):
        offered[row.user] += row.item
    assert offered == {"removed": "bde", "other": "acde", "visitor": "abcde"}


def test_an_unknown_user_is_an_error_or_gets_a_labelled_popular_list(data):
    run, counts = build_recommender(data), get_interaction_mask(data).sum(0)
    with pytest.raises(ValueError, match=r"2 unknown users \('x', '99'\).*popular"):
        run.stream(["0", "x", 99])
    rows = run.recommend([1, "x", 0], 3, unknown="popular")
    assert rows[:3] + rows[6:] == run.recommend([1, 0], 3)
    best = counts.argsort(descending=True, stable=True)[:3].tolist()
    assert rows[3:6] == [("x", n + 1, str(i), counts[i], "popular") for n, i in enumerate(best)]
    assert [row.item for row in run.recommend("x", candidates=[5], unknown="popular")] == ["5"]


@pytest.mark.parametrize("score", SCORES)
def test_similar_items_are_the_nearest_others(data, score):
    run = build_recommender(data, score)
    nearest = compute_exact_rankings(
        run.items, run.items, 4, torch.eye(60), "cosine" if score == "dot" else score
    )
    assert group_rankings(run.similar_items(data.item_ids, 4)) == nearest
    assert group_rankings(run.similar_items(9, 4)) == {9: nearest[9]}


@pytest.mark.parametrize(("items", "friends"), [([2, 6, 10], []), ([], [2, 6, 10])])
def test_a_new_user_gets_items_of_their_community(data, items, friends):
    run = hk.fit(build_small_model(data, epochs=30, patience=30, negatives=8, lr=0.03), data)
    with pytest.warns(UserWarning, match="items: skipped unknown item 'gone'"):
        rows = run.recommend_new([*items, "gone"], 8, friends=friends)
    assert sum(int(row.item) % 4 == 2 for row in rows) >= 7
    assert not {int(row.item) for row in rows} & set(items)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("spread", [1e-3, 1, 2.5])
def test_faiss_reproduces_the_ranking_from_an_export(data, score, spread, tmp_path):
    faiss, run = pytest.importorskip("faiss"), build_recommender(data, score, spread)
    run.export(tmp_path / "vectors.npz")
    with np.load(tmp_path / "vectors.npz") as export:
        index = faiss.IndexFlatIP(export["items"].shape[1])
        index.add(export["items"])
        interactions = np.split(export["seen_items"], export["seen_offsets"][1:-1])
        ranked = index.search(export["users"], data.num_items)[1]
        actual = [
            (user, item)
            for user, row, excluded in zip(export["user_ids"], ranked, interactions, strict=True)
            for item in export["item_ids"][row[~np.isin(row, excluded)][:10]]
        ]
    assert actual == [(row.user, row.item) for row in run.recommend()]


def test_an_export_is_refused_when_float32_cannot_hold_the_ranking(data, tmp_path):
    run = build_recommender(data, "lorentz", spread=1e-3)
    for table in (run.users, run.items):
        table[:, 0] += 8
    with pytest.raises(ValueError, match=r"the vectors keep only .* as double"):
        run.export(tmp_path / "vectors.npz")
    assert not any(tmp_path.iterdir())
    run.export(tmp_path / "vectors.npz", double=True)
