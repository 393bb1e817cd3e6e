"""`evaluate` at any cutoffs, by group and for each user, in Python and on the command line."""

import csv
import dataclasses
import io
import json
import statistics

import pytest
import torch
from small_runs import SAVED_RUNS, build_small_data

import hyperrec_kernels as hk
from hyperrec_kernels.cli import main

SAVED_RUN = SAVED_RUNS / "format-3"


@pytest.fixture(scope="module")
def run():
    """Random tables, over data in which user 0 has no training row."""
    data, generator = build_small_data(), torch.Generator().manual_seed(0)
    train, test = data.train.to_dense(), data.test.to_dense()
    test[0] += train[0]
    train[0] = 0
    data = dataclasses.replace(data, train=train.to_sparse_csr(), test=test.to_sparse_csr())
    tables = (torch.randn(size, 3, generator=generator) for size in train.shape)
    settings = {"score": "dot", "training": {"mask": "seen"}}
    return hk.Recommender("random", settings, data, *tables, {}, [], 0)


def find_test_hits(run, k):
    """The dense matrices of the test interactions, and of those among each user's first `k`."""
    train, valid, test = (getattr(run.data, x).to_dense() for x in ("train", "valid", "test"))
    scores = (run.users @ run.items.T).masked_fill(train + valid > 0, -torch.inf)
    is_listed = torch.zeros_like(test).scatter(1, scores.topk(k).indices, 1) * train.any(1, True)
    return test, test * is_listed, is_listed * test.any(1, True)


def test_any_cutoffs(run):
    metrics = run.evaluate(cutoffs=[7, 10**6], part="test")
    test, hits, _ = find_test_hits(run, 7)
    assert list(metrics) == ["test"]
    assert metrics["test"]["recall@7"] == pytest.approx(
        float((hits.sum(1) / test.sum(1)).nanmean())
    )
    assert metrics["test"]["recall@1000000"] == pytest.approx(1 - 1 / int(test.any(1).sum()))


def test_each_user_s_metrics(run):
    test, hits, _ = find_test_hits(run, 7)
    by_user = run.evaluate(cutoffs=7, by="user")
    assert [int(user) for user in by_user] == test.any(1).nonzero()[:, 0].tolist()
    for user, values in by_user.items():
        counts = [int(x[int(user)].sum()) for x in (run.data.train.to_dense(), test, hits)]
        assert [values["degree"], values["interactions"]] == counts[:2]
        assert values["recall@7"] == pytest.approx(counts[2] / counts[1])


@pytest.mark.parametrize(
    ("by", "groups", "labels"),
    [
        ("user_degree", [0, 1, 9, 99], {"0": (0, 0), "1–8": (1, 8), "9–98": (9, 98)}),
        ("item_popularity", [1, 3], {"1–2": (1, 2), "3+": (3, 99)}),
    ],
)
def test_groups_score_only_their_own_interactions(run, by, groups, labels):
    (test, hits, listed), train = find_test_hits(run, 7), run.data.train.to_dense()
    degrees = train.sum(1 if by == "user_degree" else 0, keepdim=True).expand_as(test)
    results = run.evaluate(cutoffs=7, by=by, groups=groups)
    assert list(results) == list(labels)
    for label, (lowest, highest) in labels.items():
        mask = (degrees >= lowest) & (degrees <= highest)
        expected = {
            "users": (test * mask).any(1).sum(),
            "interactions": (test * mask).sum(),
            "recall@7": ((hits * mask).sum(1) / (test * mask).sum(1)).nanmean(),
            "coverage@7": (listed * mask).any(0).sum() / mask.any(0).sum(),
        }
        for key, value in expected.items():
            assert results[label][key] == pytest.approx(float(value)), key


@pytest.mark.parametrize("part", ["valid", "test"])
def test_the_breakdowns_of_a_refitted_and_reranked_run_average_to_its_metrics(part):
    run = hk.load(SAVED_RUN, device="cpu")
    saved = json.loads((SAVED_RUN / "metrics.json").read_text())[part]
    users = run.evaluate(by="user", part=part).values()
    assert statistics.mean(x["ndcg@10"] for x in users) == pytest.approx(saved["ndcg@10"])
    groups = run.evaluate(by="user_degree", part=part, groups=3).values()
    assert 1 < len(groups) <= 3
    total = sum(x["users"] * x["ndcg@10"] for x in groups)
    assert total == pytest.approx(len(users) * saved["ndcg@10"])
    (all_items,) = run.evaluate(by="item_popularity", part=part, groups=1).values()
    assert all_items["mrr@5"] == pytest.approx(saved["mrr@5"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "item"}, "by must be one of user, user_degree, item_popularity, got 'item'"),
        ({"part": "train"}, "part must be one of valid, test, got 'train'"),
        ({"groups": 3}, "groups needs by"),
        ({"by": "user_degree", "groups": [5, 2]}, r"increasing lowest degrees, got \[5, 2\]"),
        ({"by": "user_degree", "groups": 0}, "groups must be between 1"),
    ],
)
def test_invalid_options_are_named(run, options, message):
    with pytest.raises(ValueError, match=message):
        run.evaluate(**options)


def test_the_command_prints_each_form(capsys):
    def evaluate(flags):
        assert main(["evaluate", str(SAVED_RUN), "--device", "cpu", *flags.split()]) == 0
        return capsys.readouterr().out

    run = hk.load(SAVED_RUN, device="cpu")
    assert evaluate("--cutoffs 3,7 100").split()[:3] == ["@3", "@7", "@100"]
    groups = run.evaluate(cutoffs=3, by="item_popularity", groups=[1, 4])
    assert json.loads(evaluate("--cutoffs 3 --by item-popularity --groups 1 4 --json")) == groups
    table = evaluate("--cutoffs 3 --by item-popularity --groups 1 4").replace("|", "").splitlines()
    assert table[0].split() == ["item_popularity", "users", "interactions", "recall@3", "ndcg@3"]
    assert table[3].split()[::4] == ["4+", f"{groups['4+']['ndcg@3']:.4f}"]
    rows = csv.DictReader(io.StringIO(evaluate("--cutoffs 3 --by user")))
    actual = {row.pop("user"): pytest.approx({n: float(x) for n, x in row.items()}) for row in rows}
    assert run.evaluate(cutoffs=3, by="user") == actual
    assert main(["evaluate", str(SAVED_RUN), "--cutoffs", "ten"]) == 1
    assert "--cutoffs must be integers, got 'ten'" in capsys.readouterr().err


def test_a_user_s_id_stays_text(run, monkeypatch, capsys):
    data = dataclasses.replace(run.data, user_ids=["=1|<b>", *run.data.user_ids[1:]])
    renamed = dataclasses.replace(run, data=data)
    monkeypatch.setattr("hyperrec_kernels.cli.evaluate.load", lambda *_, **__: renamed)
    assert main(["evaluate", "run", "--by", "user"]) == 1
    assert capsys.readouterr().out == ""
    for flag, cell in (("--ids=safe", "\n'=1|<b>,"), ("--format=markdown", r"| =1\|\<b\> |")):
        assert main(["evaluate", "run", "--by", "user", flag]) == 0
        assert cell in capsys.readouterr().out
