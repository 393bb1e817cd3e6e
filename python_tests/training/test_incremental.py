"""`fit_incremental` and `hyperrec update`: what they learn, and what they never lose."""

import dataclasses
import json
import os
import shutil
import stat

import pandas as pd
import pytest
import torch
from mock_device import mock_cuda
from small_runs import SAVED_RUNS, build_small_data, get_bits, read_contents, simulate_full_disk

import hyperrec_kernels as hk
from hyperrec_kernels.cli import main
from hyperrec_kernels.runs import manifest
from hyperrec_kernels.serving.neighbors import build_neighbors
from hyperrec_kernels.training import incremental
from hyperrec_kernels.training.growth import load_grown_weights

# A new user with items of community 2, a new item with its users, and a pair of known ids.
EVENTS = pd.DataFrame(
    [
        *(("ann", str(n)) for n in (2, 6, 10, 14)),
        *((str(n), "gift") for n in (2, 6, 10)),
        ("1", "3"),
    ],
    columns=["user", "item"],
)


@pytest.fixture(scope="module")
def data():
    return build_small_data()


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The working directory has `events.csv`, and the format-3 run `old`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SAVED_RUNS / "format-3", "old")
    EVENTS.to_csv("events.csv", index=False)


def fit_run(data, name, recipe="default", **changes):
    model_class = hk.models.MODELS[name]
    settings = {"dim": 1 if name == "popular" else 8, "epochs": 2, "device": "cpu"}
    return hk.fit(model_class, data, model_class.recipes[recipe].but(**settings | changes))


def list_pairs(data, matrix, values=None):
    """The entries of `matrix` by their ids, or by None for an id that has no label."""
    users, items = (dict(enumerate(ids)) for ids in (data.user_ids, data.item_ids))
    pairs = [(users.get(u), items.get(i)) for u, i in matrix.to_sparse_coo().indices().T.tolist()]
    return set(pairs) if values is None else dict(zip(pairs, values.tolist(), strict=True))


def build_frame(*rows, columns=("user", "item", "rating")):
    return pd.DataFrame(rows, columns=columns[: len(rows[0])])


@pytest.mark.parametrize("name", ["sht", "hmgcn", "mf"])
def test_new_users_and_items_join_their_community(data, name):
    run = fit_run(data, name, rerank_weight=1)
    before, rng_state = get_bits(run), torch.get_rng_state()
    updated = run.fit_incremental(EVENTS)
    assert get_bits(run) == before
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert updated.data.user_ids == [*data.user_ids, "ann"]
    assert updated.data.item_ids == [*data.item_ids, "gift"]
    expected = list_pairs(data, run.trained_on) | set(EVENTS.itertuples(index=False))
    assert list_pairs(updated.data, updated.trained_on) == expected
    rows = updated.recommend("ann", 6)
    assert {row.source for row in rows} == {"model"}
    assert sum(row.item == "gift" or int(row.item) % 4 == 2 for row in rows) >= 5
    scores = updated.score_pairs(range(12, 24), "gift").view(3, 4)
    assert scores.mean(0).argmax() == 2
    assert "3" not in {row.item for row in updated.recommend("1", 99)}
    torch.testing.assert_close(updated.model.compute_tables(), (updated.users, updated.items))
    assert get_bits(run.fit_incremental(EVENTS)) == get_bits(updated)


def test_rows_without_new_events_move_least(data):
    run = fit_run(data, "mf")
    updated = run.fit_incremental(EVENTS[:4], steps=3)
    changes = (updated.weights["embeddings"][:24] - run.weights["embeddings"][:24]).norm(dim=1)
    item_changes = (updated.weights["embeddings"][25:] - run.weights["embeddings"][24:]).norm(dim=1)
    assert 0 < changes.mean() < item_changes[[2, 6, 10, 14]].mean()
    assert updated.updates[0]["steps"] == 3


@pytest.mark.parametrize(
    ("name", "recipe"), [("hmgcn", "paper"), ("sht", "paper"), ("popular", "default")]
)
def test_points_minibatches_and_no_parameters_are_updated(data, name, recipe):
    updated = fit_run(data, name, recipe).fit_incremental(EVENTS)
    assert len(updated.recommend("ann")) == 10
    if name == "hmgcn":
        points = updated.weights["items"]
        torch.testing.assert_close(points[:, 0], (1 + points[:, 1:].square().sum(1)).sqrt())
    if name == "popular":
        assert updated.score_pairs("ann", "gift").tolist() == [3]


def test_the_neighbors_of_items_that_have_grown_are_recomputed(data):
    run = fit_run(data, "mf", rerank_weight=1)
    updated = run.fit_incremental(EVENTS)
    old, actual, fresh = (
        x.to_torch().to_dense()
        for x in (
            run.reranking.neighbors,
            updated.reranking.neighbors,
            build_neighbors(updated.trained_interactions, 2.0, 0.0),
        )
    )
    grown, unchanged = [2, 6, 10, 14, 60], [0, 1, 4, 59]
    assert torch.equal(actual[grown], fresh[grown])
    assert torch.equal(actual[unchanged, :60], old[unchanged])


def test_weights_decay_and_add_up_as_if_all_rows_were_read_at_once():
    columns, options = ("user", "item", "event", "time"), {"half_life": 10.0, "split": "none"}
    options["event_weights"] = {"view": 1, "purchase": 5}
    first = build_frame(
        *((f"u{n % 5}", f"i{n % 7}", "view", n) for n in range(20)), columns=columns
    )
    second = build_frame(("u0", "i0", "purchase", 30), ("v", "j", "view", 25), columns=columns)
    actual = fit_run(hk.Dataset.from_frame(first, **options), "mf").fit_incremental(second).data
    expected = hk.Dataset.from_frame(pd.concat([first, second]), **options)
    assert list_pairs(actual, actual.train, actual.train_weights) == pytest.approx(
        list_pairs(expected, expected.train, expected.train_weights)
    )


@pytest.mark.parametrize(("time", "subject"), [(999, "the earlier data"), (-999, "the median row")])
def test_a_time_that_decays_other_weights_to_zero_gets_a_note(time, subject):
    frame = {"user": [*"aab"], "item": [*"pqp"], "time": [1, 2, 3]}
    run = fit_run(hk.Dataset.from_frame(frame, half_life=1.0, split="none"), "popular")

    def get_notes(time):
        return str(run.fit_incremental({"user": ["b"], "item": ["q"], "time": [time]}).data.notes)

    assert f"{subject} is " in get_notes(time)
    assert "half-lives old" not in get_notes(4)


@pytest.mark.parametrize(("user", "item"), [(7, "1"), ("007", "1.0")])
def test_an_id_that_was_converted_to_a_number_warns(user, item):
    frame = {"user": ["007", "007", "008"], "item": [*"121"]}
    run = fit_run(hk.Dataset.from_frame(frame, split="none"), "popular")
    with pytest.warns(UserWarning, match="1 new .* the same number as the known '(007|1)'"):
        run.fit_incremental({"user": [user], "item": [item]})


def test_the_tables_of_a_square_matrix_keep_their_sides():
    matrix = torch.eye(6).to_sparse_csr()
    model = hk.models.HMGCN(matrix, matrix, hk.models.HMGCN.recipes["minibatch"])
    tables = load_grown_weights(model, model.state_dict(), (6, 6))
    assert [table.sides for table in tables] == [(0,), (1,), (0,)]


@pytest.mark.parametrize("denoise", [False, True])
def test_an_update_denoises_if_the_training_did(denoise):
    config = incremental._get_update_config(hk.TrainConfig(denoise=denoise), 5, 0.01, None)
    assert config.denoise is denoise


def test_an_earlier_run_reads_events_with_the_flags_of_its_training(workspace, tmp_path):
    file = tmp_path / "old/run.json"
    record = json.loads(file.read_text())
    del record["sha256"]
    record["source"] = {"data": "x.csv", "min_rating": 3.0, "user_column": "2", "item_column": "1"}
    manifest.write_manifest(file, record, record["files"], [])
    (tmp_path / "rated.csv").write_text("gift,ann,5\ncard,bob,1\n")
    run = hk.load("old")
    for _ in range(2):
        run = run.fit_incremental("rated.csv", out="new", overwrite=True)
        assert (run.data.user_ids[24:], run.data.item_ids[60:]) == (["ann"], ["gift"])
        run = hk.load("new")


def test_a_min_rating_that_was_not_saved_is_required():
    run, events = hk.load(SAVED_RUNS / "format-3"), build_frame(("ann", "2", 5), ("bob", "2", 1))
    run = dataclasses.replace(run, data=dataclasses.replace(run.data, low_rated=[1]))
    with pytest.raises(ValueError, match="pass --min-rating"):
        run.fit_incremental(events)
    assert run.fit_incremental(events, min_rating=3).data.user_ids[24:] == ["ann"]


def test_held_out_files_low_ratings_and_filtered_users_carry_over():
    rows = [(user, item, 5) for user in "abc" for item in "pqr"] + [("a", "s", 5), ("b", "t", 5)]
    data = hk.Dataset.from_frame(
        build_frame(*rows, ("c", "s", 1), ("x", "p", 1), ("y", "q", 1)),
        valid=build_frame(("a", "t", 5), ("c", "t", 5)),
        test=build_frame(("b", "s", 5), ("a", "unlabelled", 5)),
        min_rating=3,
    )
    events = build_frame(("a", "t", 5), ("x", "q", 4), ("b", "new", 5), ("a", "new", 1))
    updated = fit_run(data, "popular").fit_incremental(events)
    merged = updated.data
    assert list_pairs(merged, merged.valid) == {("c", "t")}
    assert list_pairs(merged, merged.test) == {("b", "s"), ("a", None)}
    assert merged.filtered_user_ids == ["y"]
    offered = {user: set() for user in "acxy"}
    for row in updated.recommend([*offered], unknown="popular"):
        offered[row.user].add(row.item)
    assert offered == {"a": set(), "c": {"new"}, "x": {*"rst", "new"}, "y": {*"prst", "new"}}
    assert set(updated.metrics) == {"valid", "test"}


@pytest.mark.parametrize("undirected", [False, True])
def test_further_links_are_added(data, undirected):
    links = build_frame(("ann", "2"), ("bob", "ann"), ("5", "5"), columns=("source", "target"))
    run = fit_run(data, "hmgcn")
    social = run.fit_incremental(EVENTS, social=links, undirected=undirected).data.social
    added = {(24, 2), (25, 24)} | ({(2, 24), (24, 25)} if undirected else set())
    assert torch.equal(social.to_dense()[:24, :24], data.social.to_dense())
    assert {(u, v) for u, v in social.to_dense().nonzero().tolist() if max(u, v) > 23} == added


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_update_of_each_format_is_saved_and_can_be_updated(workspace, version, capsys):
    source = SAVED_RUNS / f"format-{version}"
    assert main(["update", str(source), "--data", "events.csv", "--out", "second"]) == 0
    assert "learned from 8 events, 1 new user, 1 new item" in capsys.readouterr().err
    expected = hk.load(source).fit_incremental(EVENTS)
    assert get_bits(hk.load("second")) == get_bits(expected)
    further = build_frame(("bob", "gift"))
    hk.load("second", mmap=True).fit_incremental(further, out="third")
    assert get_bits(hk.load("third")) == get_bits(expected.fit_incremental(further))
    assert [record["events"] for record in hk.load("third").updates] == [8, 1]


def test_a_refused_update_changes_nothing(workspace, tmp_path, monkeypatch):
    run, before = hk.load("old"), read_contents(tmp_path)
    for events, options, message in [
        (EVENTS, {"out": "old"}, "holds a finished run"),
        (EVENTS, {"out": "new", "steps": 0}, "steps must be"),
        (EVENTS, {"overwrite": True}, "overwrite needs out"),
        (EVENTS[:0], {"out": "new"}, "no interactions"),
        ("missing.csv", {"out": "new"}, "missing.csv"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            run.fit_incremental(events, **options)

    def diverge(model, *_):
        next(model.parameters()).data.fill_(torch.nan)
        return torch.nan

    monkeypatch.setattr(incremental, "train_epoch", diverge)
    with pytest.raises(hk.DivergenceError, match="the update diverged"):
        run.fit_incremental(EVENTS, out="old", overwrite=True)
    assert read_contents(tmp_path) == before
    assert sorted(os.listdir()) == ["events.csv", "old"]


def test_an_update_is_no_more_readable_than_its_events(workspace, tmp_path):
    os.chmod("events.csv", 0o600)
    hk.load("old").fit_incremental("events.csv", out="new")
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "new").iterdir()} == {0o600}


@pytest.mark.parametrize("out", ["new", "old"])
def test_a_kill_between_any_two_file_operations_loses_nothing(
    workspace, tmp_path, monkeypatch, out
):
    run, states = hk.load("old"), []
    old_contents = read_contents(tmp_path / "old")

    def copy_first(operation):
        def spy(*arguments, **keywords):
            if not states or read_contents(tmp_path / out) != states[-1][1]:
                copy = shutil.copytree(tmp_path / out, tmp_path / f"state-{len(states)}")
                states.append((copy, read_contents(tmp_path / out)))
            return operation(*arguments, **keywords)

        return spy

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, copy_first(getattr(os, name)))
        expected = get_bits(run.fit_incremental(EVENTS, out=out, overwrite=out == "old"))
    assert out == "old" or read_contents(tmp_path / "old") == old_contents
    outcomes = set()
    for state, _ in states:
        is_committed = any((state / name).exists() for name in ("run.json", ".partial/run.json"))
        if not is_committed or not hk.load(state).updates:
            assert not is_committed or hk.load(state).recommend(1) == run.recommend(1)
            run.fit_incremental(EVENTS, out=state, overwrite=out == "old")
            outcomes.add("repeated")
        else:
            outcomes.add("committed")
        assert get_bits(hk.load(state)) == expected
    assert outcomes == {"repeated", "committed"}


@pytest.mark.parametrize("out", ["new", "old --overwrite"])
@pytest.mark.parametrize("file", ["data.npz", "tables.npz", "run.json"])
def test_a_full_disk_leaves_no_trace(workspace, tmp_path, capsys, file, out):
    command, before = f"update old --data events.csv --out {out}".split(), read_contents(tmp_path)
    with simulate_full_disk(file):
        assert main(command) == 1
    assert file in capsys.readouterr().err.splitlines()[-1]
    assert read_contents(tmp_path) == before
    assert main(command) == 0
    assert hk.load(out.split()[0]).recommend("ann")


def test_an_update_and_every_request_run_on_a_device():
    def list_results(device):
        run = hk.load(SAVED_RUNS / "format-3", device=device)
        rows = run.recommend_users(3, 2) + run.explain_score(3, 4, 2)
        rows += run.restrict_items(range(30)).recommend_new([[2], []], 2, exclude=3)
        assert run.score_pairs(3, [4, 5]).device.type == device
        assert run.fit_incremental(EVENTS, steps=1).items.device.type == device
        return [row[:3] for row in rows]

    expected = list_results("cpu")
    with mock_cuda():
        assert list_results("cuda") == expected
