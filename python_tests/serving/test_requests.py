"""Filters, baskets, pair scores and users for an item all agree with `recommend`."""

import copy
import dataclasses
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from small_runs import SAVED_RUNS, build_small_data

import hyperrec_kernels as hk
from hyperrec_kernels.cli import main
from hyperrec_kernels.ops.ranking.scores import SCORES
from hyperrec_kernels.runs import manifest
from hyperrec_kernels.runs.run import Reranking
from hyperrec_kernels.serving import ranker
from hyperrec_kernels.serving.neighbors import build_neighbors
from hyperrec_kernels.sparse import read_pattern

SAVED_RUN = SAVED_RUNS / "format-3"
LOW_RATED_ITEMS = {"4": "7", "9": "30"}


@pytest.fixture(scope="module")
def data():
    """User 0 is folded in, and user 1 has neither items nor friends."""
    data = build_small_data()
    parts = {name: getattr(data, name).to_dense() for name in ("train", "valid", "test", "social")}
    parts["valid"][0] += parts["train"][0]
    parts["train"][0] = 0
    for part in parts.values():
        part[1] = 0
    low_rated = [int(user) * 60 + int(item) for user, item in LOW_RATED_ITEMS.items()]
    parts = {name: x.to_sparse_csr() for name, x in parts.items()}
    return dataclasses.replace(data, **parts, low_rated=low_rated)


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(ranker, "_MAX_CHUNK_USERS", 7)


def build_run(data, score="dot"):
    """Random tables, of which each user's best 12 items are re-ranked."""
    tables = (torch.randn(size, 8).double() / 3 for size in data.train.shape)
    reranking = Reranking(
        build_neighbors(read_pattern(data.train, "train"), None, 0.5), 2.0, 0.25, 12
    )
    return hk.Recommender("random", {"score": score}, data, *tables, {}, [], 0, reranking=reranking)


def drop_users(rows):
    return [row[1:] for row in rows]


@pytest.mark.parametrize("score", ["dot", "lorentz"])
def test_restricting_and_excluding_equal_candidates(data, score):
    run, stock = build_run(data, score), [str(item) for item in range(60) if item % 3]
    others, unrestricted_rows = set(data.item_ids) - set(stock), run.recommend()
    restricted = run.restrict_items(stock)
    for request in (
        lambda run, **options: run.recommend([*data.user_ids, "x"], unknown="popular", **options),
        lambda run, **options: run.recommend_new([[2, 6], [], {3: 2}], **options),
        lambda run, **options: run.similar_items([0, 1], **options),
    ):
        expected = request(run, candidates=stock)
        assert {row[2] for row in expected} <= set(stock)
        assert request(restricted) == request(run, exclude=others) == expected != request(run)
        assert request(restricted, candidates=range(20)) == request(run, candidates=stock[:13])
    assert run.recommend() == unrestricted_rows
    assert restricted.restrict_items(range(20)).recommend() == run.recommend(candidates=stock[:13])


def test_restrictions_share_the_caches_of_their_run():
    run = hk.load(SAVED_RUN)
    restricted = run.restrict_items(range(40)).restrict_items(range(20))
    restricted.recommend_new([[2], []])
    restricted.explain_score(3, 4)
    restricted.similar_items(3)
    restricted.recommend_users(3)
    caches = {"folded_items", "trained_masks", "_item_popularities", "_graph_terms", "_user_search"}
    assert caches <= vars(run).keys()
    assert not caches & vars(restricted).keys()


def test_the_popular_list_follows_the_weights():
    frame = {"user": [*"abcab"], "item": ["old"] * 3 + ["recent"] * 2, "time": [0, 0, 0, 9, 9]}
    for options, expected in (({}, "old"), ({"half_life": 1.0}, "recent")):
        run = hk.fit(hk.models.Popular, hk.Dataset.from_frame(frame, split="none", **options))
        rows = run.recommend("visitor", unknown="popular")
        assert rows[0].item == expected
        model_scores = run.items[:, 0].sort(descending=True).values.tolist()
        assert [row.score for row in rows] == pytest.approx(model_scores)


def test_an_empty_stock_gives_empty_lists(data):
    run = build_run(data)
    with pytest.warns(UserWarning, match="item_ids: skipped unknown item 'gone'") as records:
        empty = run.restrict_items(["gone"])
    assert records[0].filename == __file__
    assert empty.recommend() == empty.recommend_new([[2], []]) == empty.similar_items(2) == []


def test_a_list_of_candidates_that_is_edited_between_requests_is_read_again(data):
    run, stock = build_run(data), ["3", "5", "gone"]
    for expected in ({"3", "5"}, {"3", "5"}, {"3", "8"}):
        stock[1] = max(expected)
        with pytest.warns(UserWarning, match="skipped unknown item 'gone'"):
            assert {row.item for row in run.recommend(1, candidates=stock)} == expected


def test_include_seen_offers_all_but_the_low_rated_items(data):
    run = build_run(data)
    rows = run.recommend(None, 99, include_seen=True, rerank=False)
    for user in data.user_ids:
        expected = set(data.item_ids) - {LOW_RATED_ITEMS.get(user)}
        assert {row.item for row in rows if row.user == user} == expected
    best = (run.items @ run.users[5]).argsort(descending=True).tolist()
    assert [int(row.item) for row in rows if row.user == "5"] == best
    assert len(run.recommend_new([2, 6], 99, include_seen=True)) == 60


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("options", [{}, {"include_seen": True}, {"rerank": False}], ids=str)
@pytest.mark.parametrize("stock", [range(60), range(0, 60, 2)], ids=str)
def test_pairs_and_users_have_the_scores_of_recommend(data, score, options, stock):
    run = build_run(data, score).restrict_items(stock)
    rows = run.recommend(None, 99, **options)
    rows = [rows[index] for index in torch.randperm(len(rows))] + rows[:3]
    scores = run.score_pairs([row.user for row in rows], [row.item for row in rows], **options)
    assert scores.tolist() == pytest.approx([row.score for row in rows], abs=1e-9)
    for item_ids in (["8"], ["30", "2", "30"], list(map(str, stock))):
        expected = []
        for item in item_ids:
            offers = {row for row in rows if row.item == item and row.source != "popular"}
            expected += sorted(offers, key=lambda row: -row.score)[:3]
        actual = run.recommend_users(item_ids, 3, **options)
        assert [(row.item, row.user) for row in actual] == [(x.item, x.user) for x in expected]
        assert [row.score for row in actual] == pytest.approx([row.score for row in expected])


def test_pairs_broadcast_and_a_seen_item_has_the_score_of_the_tables(data):
    run, seen = build_run(data), data.train[5].to_dense().nonzero()[:, 0]
    torch.testing.assert_close(run.score_pairs(5, seen), run.items[seen] @ run.users[5])
    assert run.score_pairs([2, 3], 9).tolist() == run.score_pairs([2, 3], [9, 9]).tolist()
    assert run.score_pairs([], []).tolist() == run.recommend_users([]) == []
    with pytest.raises(ValueError, match=r"same length.*got 2 and 3"):
        run.score_pairs([2, 3], [4, 5, 6])
    with pytest.raises(ValueError, match="unknown item 'x'"):
        run.recommend_users("x")


@pytest.mark.parametrize("score", ["cosine", "lorentz"])
def test_many_baskets_are_ranked_as_each_alone(data, score):
    run = build_run(data, score)
    items = [[2, 6], {"3": 2.5, 7: 1}, [], np.array([4]), [], *([n] for n in range(9))]
    friends = [[], [5], [], [], {8: 2}, *[()] * 9]
    alone = [run.recommend_new(x, 4, friends=y) for x, y in zip(items, friends, strict=True)]
    rows = run.recommend_new(items, 4, friends=friends)
    assert drop_users(rows) == [row for basket_rows in alone for row in drop_users(basket_rows)]
    assert [row.user for row in rows[::4]] == [f"new-{n}" for n in range(len(items))]
    table = pd.DataFrame({"user": ["a", "b", "a"], "item": [2, 4, 6]})
    for baskets in ({"a": [2, 6], "b": [4]}, table.groupby("user")["item"].agg(list)):
        rows = run.recommend_new(baskets, 4)
        assert drop_users(rows) == drop_users(alone[0] + alone[3])
        assert [row.user for row in rows[::4]] == ["a", "b"]


def test_an_empty_basket_gets_the_labelled_popular_list(data):
    run = build_run(data)
    expected = drop_users(run.recommend("x", 60, unknown="popular"))
    assert drop_users(run.recommend_new([], 60)) == drop_users(run.recommend_new(k=60)) == expected
    assert {row[-1] for row in expected} == {"popular"}
    with pytest.warns(UserWarning, match="skipped unknown item 'gone'"):
        assert drop_users(run.recommend_new(["gone"], 60)) == expected
    assert [row.item for row in run.recommend_new({expected[0][1]: 0}, 1)] == [expected[1][1]]


@pytest.mark.parametrize(
    ("items", "friends", "message"),
    [
        ([[2], 3], (), "mixes ids with collections"),
        ([[2], [3]], [5], "friends must hold one collection for each"),
        ([[2], [3]], [[5]], "only one has 'new-1'"),
        ({7: [2], "7": [3]}, (), "more than once"),
        ({2: 1e308, 3: 1e308}, (), "finite sum"),
    ],
)
def test_ambiguous_baskets_are_refused(data, items, friends, message):
    with pytest.raises(ValueError, match=message):
        build_run(data).recommend_new(items, friends=friends)


def test_threads_get_the_results_of_a_single_thread():
    def send_request(run, n):
        stock = [str(item) for item in range(n % 3, 60, 3)]
        return (
            run.recommend(n % 24, candidates=stock, exclude=stock[:2]),
            run.restrict_items(stock).recommend_new([[n], []]),
            run.recommend_users(n),
            run.explain_score(n % 24, n),
        )

    run, interval = hk.load(SAVED_RUN), sys.getswitchinterval()
    expected = [send_request(run, n) for n in range(24)]
    assert copy.deepcopy(run).recommend() == run.recommend()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(send_request, [hk.load(SAVED_RUN)] * 24, range(24))) == expected
    finally:
        sys.setswitchinterval(interval)


def test_a_request_reads_only_the_rows_of_its_users():
    run = hk.load(SAVED_RUN)
    assert run.recommend("3") and run.score_pairs("3", "4")
    assert not {"positive_interactions", "trained_interactions", "folded_users"} & vars(run).keys()


@pytest.fixture
def map_every_archive(monkeypatch):
    monkeypatch.setattr(manifest, "_MIN_MAPPED_BYTES", 0)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_mapped_run_equals_a_loaded_one(version, map_every_archive):
    loaded, mapped = (hk.load(SAVED_RUNS / f"format-{version}", mmap=x) for x in (False, True))
    assert mapped.recommend() == loaded.recommend()
    assert (mapped.metrics, mapped.split_hash) == (loaded.metrics, loaded.split_hash)
    assert all(map(torch.equal, mapped.model(), loaded.model()))
    mapped.items.zero_()  # which must not reach the file
    assert hk.load(SAVED_RUNS / f"format-{version}").recommend() == loaded.recommend()


def test_a_mapped_file_is_checked_for_its_size_and_its_indices(tmp_path, map_every_archive):
    directory = shutil.copytree(SAVED_RUN, tmp_path / "run")
    file, columns = directory / "tables.npz", hk.load(directory).reranking.neighbors.columns
    content = file.read_bytes()
    file.write_bytes(content[:-1])
    with pytest.raises(ValueError, match=r"tables\.npz is damaged"):
        hk.load(directory, mmap=True)
    file.write_bytes(content.replace(columns.numpy().tobytes(), (columns + 60).numpy().tobytes()))
    with pytest.raises(ValueError, match="neighbour lists are damaged"):
        hk.load(directory, mmap=True).recommend("3")
    assert main(["recommend", str(directory), "--user", "3", "--verify"]) == 1


def test_each_request_has_a_command(tmp_path, capsys):
    run, baskets = hk.load(SAVED_RUN), tmp_path / "baskets.jsonl"
    baskets.write_text('{"user": "a", "items": {"2": 3, "6": 1}, "friends": [5]}\n{"user": 7}\n')
    best = run.recommend(3, include_seen=True)[0].item
    new_users = {"items": {"a": {2: 3, 6: 1}, "7": []}, "friends": {"a": [5], "7": []}}
    for command, expected in {
        f"recommend --user 3 --include-seen --exclude {best}": run.recommend(
            3, include_seen=True, exclude=best
        ),
        "recommend --new": run.recommend_new(),
        f"recommend --baskets {baskets}": run.recommend_new(**new_users),
        "recommend-users --item 3 --item 4 -k 2": run.recommend_users([3, 4], 2),
        "score --user 3 --item 4 --item 5": zip(
            "33", "45", run.score_pairs(3, [4, 5]).tolist(), strict=True
        ),
        "explain --user 3 --item 4 -k 2": run.explain_score(3, 4, 2),
        "similar --item 3 --exclude 7": run.similar_items(3, exclude=7),
    }.items():
        name, *flags = command.split()
        assert main([name, str(SAVED_RUN), *flags, "--format", "jsonl"]) == 0
        rows = [tuple(json.loads(line).values()) for line in capsys.readouterr().out.splitlines()]
        assert rows == list(expected) != []
    assert main(["score", str(SAVED_RUN), "--user", "3", "--item", "4"]) == 0
    assert capsys.readouterr().out == f"user,item,score\n3,4,{run.score_pairs(3, 4)[0]:.7g}\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("user,item", "in the line 'user,item'"),
        ('{"user": 1, "item": [2]}', "expected an object"),
        ('{"user": 1, "items": "2"}', "items must be a list"),
        ('{"user": 1}\n{"user": "1"}', "is repeated"),
        ("", "holds no baskets"),
    ],
)
def test_an_invalid_file_of_baskets_is_refused(tmp_path, capsys, content, message):
    (tmp_path / "baskets").write_text(content)
    assert main(["recommend", str(SAVED_RUN), "--baskets", str(tmp_path / "baskets")]) == 1
    assert message in capsys.readouterr().err
