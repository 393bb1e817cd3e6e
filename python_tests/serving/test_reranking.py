"""Re-ranking in a run: its rankings and metrics, and its files."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from mock_device import mock_cuda
from small_runs import SAVED_RUNS, build_small_data

import hyperrec_kernels as hk
from hyperrec_kernels.cli import main
from hyperrec_kernels.ops.ranking.scores import SCORES
from hyperrec_kernels.runs import curves, manifest
from hyperrec_kernels.runs.building import build_history
from hyperrec_kernels.runs.directory import RunDirectory
from hyperrec_kernels.serving import evaluation, neighbors
from hyperrec_kernels.serving.explanation import split_reranking_terms
from hyperrec_kernels.sparse import to_csr
from hyperrec_kernels.training import reranking

CONFIG = hk.models.MF.recipes["default"].but(dim=4, epochs=1, device="cpu", rerank_weight=2)
DEPTH, TEMPERATURE = 12, 0.25
FRIEND_WEIGHT, POPULARITY_WEIGHT, RARITY_WEIGHT = 0.7, -0.4, 1.5


@pytest.fixture(scope="module")
def data():
    return build_small_data()


@pytest.fixture(scope="module")
def weighted_data(data):
    generator, parts = torch.Generator().manual_seed(0), ("train", "valid", "test")
    sizes = {f"{part}_weights": getattr(data, part).values().shape for part in parts}
    weights = {name: torch.randn(size, generator=generator).exp() for name, size in sizes.items()}
    return dataclasses.replace(data, **weights)


@pytest.fixture(autouse=True)
def use_small_sizes(monkeypatch):
    monkeypatch.setattr(reranking, "_DEPTH", DEPTH)
    monkeypatch.setattr(evaluation, "_CHUNK_USERS", 5)
    monkeypatch.setattr(curves, "plot_curves", lambda run, file: file.touch())


def add_reranking(run):
    config = CONFIG.but(friend_weight=FRIEND_WEIGHT)
    draft = reranking.draft_reranking(run.data, config, run.items.device)._replace(
        weight=2.0,
        temperature=TEMPERATURE,
        friend_weight=FRIEND_WEIGHT * (run.data.social is not None),
        popularity_weight=POPULARITY_WEIGHT,
        rarity_weight=RARITY_WEIGHT,
    )
    result = neighbors.rebuild_matrices(draft, build_history(run.data), run.data.social)
    return dataclasses.replace(run, reranking=result)


def build_run(data, score="dot"):
    """A run with random tables, and every term of the re-ranking."""
    tables = (torch.randn(size, 8).double() / 3 for size in data.train.shape)
    settings = {"score": score, "rerank_weight": 2.0, "training": {"mask": "seen"}}
    return add_reranking(hk.Recommender("random", settings, data, *tables, {}, [], 0))


def compute_dense_history(data):
    train = data.train.to_dense().double()
    if data.train_weights is None:
        return train
    weights = train.masked_scatter(train > 0, data.train_weights.double())
    return (1 + weights * train.sum(1, True) / weights.sum(1, True)).log2().nan_to_num()


def compute_dense_friends(data):
    train, links = data.train.to_dense().double(), data.social.to_dense().double()
    links.fill_diagonal_(0)
    undirected = (links + links.T).clamp(max=1)
    triangles, shared_items = undirected @ undirected, train @ train.T
    factors = ((1 + triangles.sqrt()) * (1 + shared_items.sqrt())).square()
    return links * factors / links.sum(0).clamp(min=1)


def rerank_densely(run, rows, history, friends):
    """The items and scores of all `rows` of one user's ranking, by the documented formula."""
    train, histories = run.trained_on.to_dense().double(), compute_dense_history(run.data)
    squares = (train.T @ (train / train.sum(1, True).clamp(min=1))).fill_diagonal_(0).square()
    item_term = history.double() @ (squares / squares.sum(1, True)).nan_to_num()
    friend_term = friends.double() / train.sum(1).clamp(min=1).sqrt() @ histories
    totals = histories.sum(0) * train.sum() / histories.sum()
    biases = POPULARITY_WEIGHT * totals.log1p() - RARITY_WEIGHT / (1 + totals)
    items = torch.tensor([int(row.item) for row in rows])
    scores = torch.tensor([row.score for row in rows], dtype=torch.float64)
    scores[:DEPTH] += TEMPERATURE * (biases - biases.min())[items[:DEPTH]]
    for weight, term in ((2.0, item_term), (FRIEND_WEIGHT, friend_term)):
        ratios = term[items[:DEPTH]] / term[items[:DEPTH]].mean()
        scores[:DEPTH] += weight * TEMPERATURE * ratios.nan_to_num().log1p()
    scores, order = scores.sort(descending=True, stable=True)
    return items[order].tolist(), scores.tolist()


def assert_rows_equal(rows, items, scores):
    assert [int(row.item) for row in rows] == items
    assert [row.score for row in rows] == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("candidates", [None, range(0, 60, 2), [3, 4, 7, 12]], ids=str)
def test_recommendations_follow_the_formula_for_any_k(data, weighted_data, score, candidates):
    data = weighted_data if score == "dot" else data
    run = build_run(data, score)
    histories, friends = compute_dense_history(data), compute_dense_friends(data)
    all_rows = run.recommend(None, 99, candidates=candidates)
    assert all_rows != run.recommend(None, 99, candidates=candidates, rerank=False)
    for user in (0, 5, 23):
        plain = run.recommend(user, 99, candidates=candidates, rerank=False)
        rows = [row for row in all_rows if row.user == str(user)]
        assert_rows_equal(rows, *rerank_densely(run, plain, histories[user], friends[user]))
        for k in (1, DEPTH, DEPTH + 1):
            assert run.recommend(user, k, candidates=candidates) == rows[:k]


def test_a_new_user_is_reranked_by_their_weighted_items(data):
    run, items, history = build_run(data), {6: 0.5, 2: 3e300, 9: 1e300}, torch.zeros(60)
    history[2], history[9] = 3, 1
    friends, friend_weights = {4: 1e300, 1: 2e300}, torch.zeros(data.num_users)
    friend_weights[4], friend_weights[1] = 1, 2
    plain = run.recommend_new(items, 99, friends=friends, rerank=False)
    rows = run.recommend_new(items, 99, friends=friends)
    assert_rows_equal(rows, *rerank_densely(run, plain, history, friend_weights))


@pytest.mark.parametrize("k", [1, 3])
def test_the_best_users_of_an_item_follow_every_term(data, k):
    run = build_run(data)
    rows = run.recommend(None, data.num_items)
    for item in data.item_ids[::7]:
        expected = sorted((x for x in rows if x.item == item), key=lambda x: -x.score)[:k]
        assert [x.user for x in run.recommend_users(item, k)] == [x.user for x in expected]


def test_a_friend_who_has_the_item_is_a_reason(data):
    run = build_run(data)
    friends, histories = compute_dense_friends(data), compute_dense_history(data)
    user = int(friends.count_nonzero(1).argmax())
    item = next(
        int(x.item) for x in run.recommend(user, DEPTH) if friends[user] @ histories[:, int(x.item)]
    )
    terms = split_reranking_terms(run._create_ranker(None, (), False, True), user, item)
    raising = {row for (kind, row), gain in terms.items() if kind == "friend" and gain > 0}
    assert raising
    assert raising <= set((friends[user] * histories[:, item]).nonzero()[:, 0].tolist())


def test_a_folded_user_is_reranked_as_a_new_user(data):
    train, valid = data.train.to_dense(), data.valid.to_dense()
    train[0], valid[0] = 0, train[0] + valid[0]
    items = (valid + data.test.to_dense())[0].nonzero()[:, 0]
    train[1, items] = 1  # so that all of them are trained
    parts = {"train": train.to_sparse_csr(), "valid": valid.to_sparse_csr(), "social": None}
    run = build_run(dataclasses.replace(data, **parts))
    expected = run.recommend_new(items)
    assert_rows_equal(
        run.recommend(0), [int(x.item) for x in expected], [x.score for x in expected]
    )
    assert run.recommend(0) != run.recommend(0, rerank=False)


@pytest.mark.parametrize("half_life", [None, 1.0])
@pytest.mark.parametrize("refit", [False, True])
def test_the_metrics_are_those_of_the_recommendations(weighted_data, refit, half_life):
    data = dataclasses.replace(
        weighted_data, test_is_from_main=False, test_weights=None, half_life=half_life
    )
    run = hk.fit(hk.models.MF, data, CONFIG.but(refit=refit, friend_weight=1))
    relevant = data.test.to_dense()
    users = relevant.any(1).nonzero()[:, 0]
    for part, rerank in (("test", True), ("test_without_reranking", False)):
        rows = run.recommend(users, 50, rerank=rerank)
        hits = [row for row in rows if relevant[int(row.user), int(row.item)]]
        reciprocal_ranks = {row.user: 1 / row.rank for row in reversed(hits)}
        expected = sum(reciprocal_ranks.values()) / len(users)
        assert run.metrics[part]["mrr@50"] == pytest.approx(expected)
    assert run.metrics["test"] != run.metrics["test_without_reranking"]


def test_held_out_rows_do_not_reach_the_metrics_through_a_refit(data, tmp_path):
    config = CONFIG.but(friend_weight=1)
    hk.fit(hk.models.MF, data, config, out=tmp_path)
    run, unrefitted = hk.load(tmp_path), hk.fit(hk.models.MF, data, config.but(refit=False))
    assert len(run.reranking.neighbors.columns) > len(unrefitted.reranking.neighbors.columns)
    assert run.metrics == unrefitted.metrics


def test_only_default_recipes_and_new_runs_rerank():
    for name in ("sht", "hmgcn", "lightgcn", "mf", "popular"):
        recipes = hk.models.MODELS[name].recipes
        assert recipes["default"].rerank_weight == (0 if name == "popular" else None)
        assert recipes["paper"].rerank_weight == 0
    for version in (1, 2):
        run = hk.load(SAVED_RUNS / f"format-{version}")
        assert (run.reranking, run.model.config.rerank_weight) == (None, 0)
        assert set(run.metrics) == {"valid", "test"}


def test_a_run_with_cosine_neighbors_ranks_as_saved_and_updates_by_its_own_formula():
    directory = SAVED_RUNS / "format-3-reranking-terms"
    run = hk.load(directory, device="cpu")
    assert_rows_equal(run.recommend("0", 3), [47, 49, 16], [0.395197, 0.349182, 0.314882])
    assert run.metrics["test"] == pytest.approx(
        json.loads((directory / "metrics.json").read_text())["test"]
    )
    rebuilt = neighbors.rebuild_matrices(run.reranking, build_history(run.data), run.data.social)
    torch.testing.assert_close(rebuilt.neighbors[:3], run.reranking.neighbors[:3])
    torch.testing.assert_close(rebuilt.item_biases, run.reranking.item_biases)


def test_neighbors_are_selected_with_a_discount_for_their_popularity(monkeypatch):
    """Item 1 shares 3 users with item 0 and has 32. Item 2 shares 2 users and has no others."""
    monkeypatch.setattr(neighbors, "_NEIGHBOR_COUNT", 1)
    dense = torch.tensor([[1, 1, 0]] * 3 + [[0, 1, 0]] * 29 + [[1, 0, 1]] * 2)
    actual = neighbors.build_neighbors(to_csr(dense.float().to_sparse_csr()), 2.0, 0.0)
    assert actual.columns.tolist() == [2, 0, 0]


def test_a_saved_run_reranks_and_requires_a_reader_that_does(data, tmp_path, monkeypatch, capsys):
    run = hk.fit(hk.models.MF, data, CONFIG, out=tmp_path)
    assert hk.load(tmp_path, device="cpu").recommend() == run.recommend()
    assert json.loads((tmp_path / "metrics.json").read_text()) == run.metrics
    for flags, expected in {
        "--user 3": run.recommend(3),
        "--user 3 --no-rerank": run.recommend(3, rerank=False),
        "--item 3": run.recommend_new(3),
        "--item 3 --no-rerank": run.recommend_new(3, rerank=False),
    }.items():
        assert main(["recommend", str(tmp_path), "--format", "jsonl", *flags.split()]) == 0
        rows = map(json.loads, capsys.readouterr().out.splitlines())
        assert [row["item"] for row in rows] == [row.item for row in expected]
    assert main(["evaluate", str(tmp_path)]) == 0
    assert "no re-ranking" in capsys.readouterr().out
    monkeypatch.setattr(manifest, "_SUPPORTED_FEATURES", frozenset())
    with pytest.raises(ValueError, match="needs reranking"):
        hk.load(tmp_path)


@pytest.mark.parametrize("mmap", [False, True])
def test_every_term_is_saved(data, tmp_path, mmap):
    run = add_reranking(hk.fit(hk.models.MF, data, CONFIG.but(refit=False)))
    with (directory := RunDirectory(tmp_path / "run")).lock_for_saving(False):
        directory.save_run(run, run.metrics)
    assert hk.load(tmp_path / "run", device="cpu", mmap=mmap).recommend() == run.recommend()


def test_neighbor_lists_out_of_range_are_refused(data, tmp_path):
    hk.fit(hk.models.MF, data, CONFIG, out=tmp_path)
    arrays, record = dict(np.load(tmp_path / "tables.npz")), tmp_path / "run.json"
    arrays["neighbors.columns"][-1] = data.num_items
    np.savez(tmp_path / "tables.npz", **arrays)
    content = json.loads(record.read_text())
    manifest.write_manifest(record, content, content["files"], [])
    with pytest.raises(ValueError, match="is damaged"):
        hk.load(tmp_path, device="cpu")


@pytest.mark.parametrize("score", SCORES)
def test_the_documented_code_reproduces_the_ranking_from_an_export(weighted_data, score, tmp_path):
    pytest.importorskip("faiss")
    data = weighted_data
    run, page = build_run(data, score), Path(__file__).parents[2] / "docs" / "serving.md"
    run.export(tmp_path / "vectors.npz")
    blocks = re.findall(r"```python\n(.*?)```", page.read_text().split("## Export")[1], re.DOTALL)
    code = "".join(blocks).replace("shop.npz", str(tmp_path / "vectors.npz"))
    for user in data.user_ids:
        names = {}
        exec(code.replace('"007"', repr(user)), names)
        rows = run.recommend(user, DEPTH)
        assert names["best"].tolist() == [row.item for row in rows[:3]]
        assert sorted(names["scores"])[::-1] == pytest.approx([x.score for x in rows], abs=1e-5)


def test_a_run_on_a_device_reranks_as_on_the_host(data, monkeypatch):
    monkeypatch.setattr(neighbors, "_MAX_HYPEREDGE_SIZE", 8)
    expected = build_run(data)

    def collect_results(run):
        rows = run.recommend([1, 2], DEPTH + 1) + run.recommend_new([3, 7], candidates=range(30))
        return [row.item for row in rows], list(run.metrics["test"].values())

    expected_items, expected_metrics = collect_results(expected)
    with mock_cuda():
        run = dataclasses.replace(
            expected, users=expected.users.cuda(), items=expected.items.cuda()
        )
        run = add_reranking(run)
        assert run.reranking.neighbors.values.is_cuda
        actual_items, actual_metrics = collect_results(run)
    assert actual_items == expected_items
    assert actual_metrics == pytest.approx(expected_metrics)
