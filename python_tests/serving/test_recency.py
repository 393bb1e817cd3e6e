"""Weights by age: the times of a data set, the choice of a `Recency`, and every use of it."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from mock_device import mock_cuda

import hyperrec_kernels as hk
from hyperrec_kernels.data import DataError, read_events
from hyperrec_kernels.models import MF, Popular
from hyperrec_kernels.runs import curves, manifest
from hyperrec_kernels.runs.run import Recency
from hyperrec_kernels.serving.explanation import split_recency_shift, split_reranking_terms
from hyperrec_kernels.training.comparison import compare_models
from hyperrec_kernels.training.tuning import tune_settings

CONFIG = MF.recipes["default"].but(dim=8, epochs=1, device="cpu", temperature=0.2, popularity=1.0)
FIXED_CONFIG = CONFIG.but(rerank_weight=2.0, recency_power=1.5)
ITEM_COUNT = 60


def build_events(user_count=120, *, is_ordered=True):
    """Each user takes 12 random steps along a ring of items. Every third time is a tie."""
    rng = np.random.default_rng(0)
    starts = rng.integers(ITEM_COUNT, size=(user_count, 1))
    items = (starts + rng.integers(1, 4, (user_count, 12)).cumsum(1)) % ITEM_COUNT
    columns = {
        "user": np.arange(user_count).repeat(12),
        "item": (items if is_ordered else rng.permuted(items, axis=1)).ravel(),
        "time": np.tile([0, 1, 1, 2, 3, 3, 4, 5, 5, 6, 7, 8], user_count),
        "amount": rng.uniform(0.5, 4, user_count * 12),
    }
    return pd.DataFrame(columns).sample(frac=1, random_state=0)


def to_dense(data, name, kind):
    """The split's times or weights, with NaN where it has no entry."""
    mask = getattr(data, name).to_dense() > 0
    values = getattr(data, f"{name}_{kind}").double()
    return torch.full(mask.shape, torch.nan, dtype=torch.float64).masked_scatter(mask, values)


def compute_dense_histories(data, names, power):
    """The confidences of the splits `names`, without and with the factors of their ages."""

    def merge_splits(kind):
        values = torch.stack([to_dense(data, name, kind) for name in names])
        return values.nansum(0).where(~values.isnan().all(0), torch.nan)

    times = merge_splits("times")
    history = (~times.isnan()).double()
    if data.train_weights is not None:
        weights = merge_splits("weights")
        history = (1 + weights / weights.nanmean(1, True)).log2().nan_to_num()
    ages = (times[:, None, :] > times[:, :, None]).sum(2)
    return history, history * (1.0 + ages) ** -power


def compute_dense_shifts(histories, items):
    history, recent_history = (F.normalize(x, p=1) for x in histories)
    return (recent_history - history) @ items.double()


def assert_follows_formulas(run, names):
    histories = compute_dense_histories(run.data, names, run.recency.power)
    users, items = run.model.compute_tables()
    assert run.recency.shift_weight > 0
    shifted = users + run.recency.shift_weight * compute_dense_shifts(histories, items)
    torch.testing.assert_close(run.users, shifted.float())
    affinities = histories[1] @ run.reranking.neighbors.to_torch().to_dense().double()
    is_offered = run.positive_interactions.to_torch().to_dense() == 0
    means = (affinities * is_offered).sum(1, True) / is_offered.sum(1, True)
    expected = shifted @ items.double().T + run.reranking.scale * (affinities / means).log1p()
    expected += run.reranking.item_biases
    rows = run.recommend(None, 5)
    user_rows, item_rows = (
        [ids.index(getattr(row, name)) for row in rows]
        for name, ids in (("user", run.data.user_ids), ("item", run.data.item_ids))
    )
    scores = [row.score for row in rows]
    assert scores == pytest.approx(expected[user_rows, item_rows].tolist(), abs=1e-5)
    best_scores = expected.where(is_offered, -torch.inf).topk(5)[0]
    assert scores == pytest.approx(best_scores.flatten().tolist(), abs=1e-5)
    assert run.recommend(rows[0].user, 5) == rows[:5]


@pytest.fixture(autouse=True)
def skip_curves(monkeypatch):
    monkeypatch.setattr(curves, "plot_curves", lambda run, file: file.touch())


@pytest.fixture(scope="module")
def events():
    return build_events()


@pytest.fixture(scope="module")
def run(events):
    return hk.fit(MF, hk.Dataset.from_frame(events, weight_column="amount"), FIXED_CONFIG)


def test_each_pair_has_its_earliest_time_in_any_row_order(events):
    repeats = events.assign(time=events.time + 100)
    data = hk.Dataset.from_frame(pd.concat([repeats, events]))
    times = sum(to_dense(data, name, "times").nan_to_num() for name in ("train", "valid", "test"))
    assert times[events.user.tolist(), events.item.tolist()].tolist() == events.time.tolist()


def test_times_are_kept_without_a_split_and_ignored_by_a_random_one(events):
    held_out = {"valid": events[events.time == 7], "test": events[events.time == 8]}
    for options in ({"split": "none"}, held_out):
        data = hk.Dataset.from_frame(events[events.time < 7], **options)
        assert len(data.train_times) == (events.time < 7).sum()
        assert data.valid_times is data.test_times is None
    for split in ("random", "per-user"):
        assert hk.Dataset.from_frame(events, split=split, half_life=3).train_times is None
    assert hk.Dataset.from_frame(events[["user", "item"]]).train_times is None


def test_invalid_times_that_no_option_needs_are_ignored_with_a_note(events):
    events = events.assign(time=events.time.where(events.user != 3))
    data = hk.Dataset.from_frame(events, split="none")
    assert data.train_times is None
    assert "The time column was ignored" in data.notes[-1]
    with pytest.raises(DataError, match="the time is missing"):
        hk.Dataset.from_frame(events, split="none", time_column="time")


def test_the_refit_counts_held_out_rows_as_the_latest(run):
    assert_follows_formulas(run, ["train", "valid", "test"])


def test_held_out_times_do_not_reach_the_first_model_or_its_metrics(run):
    earlier_times = {f"{x}_times": -getattr(run.data, f"{x}_times") for x in ("valid", "test")}
    data = dataclasses.replace(run.data, **earlier_times)
    first_run = hk.fit(MF, data, FIXED_CONFIG.but(refit=False))
    assert_follows_formulas(first_run, ["train"])
    assert torch.equal(first_run.users, run.before_refit[0])
    assert first_run.metrics == run.metrics


@pytest.mark.parametrize("refit", [False, True])
def test_test_metrics_are_those_of_the_recommendations(events, refit):
    test = events[events.time == 8]
    data = hk.Dataset.from_frame(events[events.time < 8], test=test)
    run = hk.fit(MF, data, FIXED_CONFIG.but(refit=refit))
    relevant = {(str(row.user), str(row.item)) for row in test.itertuples()}
    ranks = [row.rank for row in run.recommend(None, 20) if (row.user, row.item) in relevant]
    assert run.metrics["test"]["mrr@20"] == pytest.approx(sum(1 / x for x in ranks) / len(test))


@pytest.mark.parametrize("score", ["dot", "cosine", "lorentz_sq"])
def test_validation_selects_recency_if_the_order_predicts(events, score):
    data, config = hk.Dataset.from_frame(events), CONFIG.but(refit=False, score=score)
    run, baseline = (hk.fit(MF, data, config.but(recency_power=x)) for x in (None, 0))
    assert baseline.recency is None
    assert run.recency.shift_weight > 0
    assert run.metrics["test"]["ndcg@20"] > 1.2 * baseline.metrics["test"]["ndcg@20"]


def test_an_uninformative_order_leaves_the_run_unchanged():
    data = hk.Dataset.from_frame(build_events(is_ordered=False))
    run, baseline = (hk.fit(MF, data, CONFIG.but(recency_power=x)) for x in (None, 0))
    assert run.recency is None
    assert run.recommend() == baseline.recommend()


def test_the_default_without_validation_and_invalid_settings(events):
    data = hk.Dataset.from_frame(events, split="none")
    run = hk.fit(MF, data, CONFIG)
    assert run.recency.power == 0.5
    assert_follows_formulas(run, ["train"])
    assert hk.fit(MF, data, CONFIG.but(rerank_weight=0)).recency is None
    decayed_data = hk.Dataset.from_frame(events, split="none", half_life=3)
    assert hk.fit(MF, decayed_data, CONFIG).recency is None
    with pytest.raises(ValueError, match=r"recency_power=1\.5 needs data with times"):
        hk.fit(MF, dataclasses.replace(data, train_times=None), FIXED_CONFIG)
    with pytest.raises(ValueError, match="train_times must have the shape"):
        hk.fit(MF, dataclasses.replace(data, train_times=data.train_times[1:]), CONFIG)


def test_recency_does_not_reverse_the_popular_items():
    """Each user has the popular item 0, and then two items that no other user has."""
    users, times = np.arange(50).repeat(3), np.tile([0, 1, 2], 50)
    events = pd.DataFrame({"user": users, "item": (2 * users + times) * (times > 0), "time": times})
    data = hk.Dataset.from_frame(events, split="none")
    run = hk.fit(Popular, data, Popular.recipes["default"].but(recency_power=1.0, device="cpu"))
    (row,) = run.recommend(0, 1, include_seen=True)
    assert (row.item, row.score) == ("0", 50)


def test_compare_and_tune_reject_recency_without_times_before_training(events, tmp_path):
    data, trials = hk.Dataset.from_frame(events.assign(time=1)), []
    message = "needs data with times that are not all equal"
    with pytest.raises(ValueError, match=message):
        compare_models(["popular", "mf:recency_power=1"], data, 1, callback=trials.append)
    assert not trials
    pytest.importorskip("optuna")
    with pytest.raises(ValueError, match=message):
        tune_settings(MF, data, FIXED_CONFIG, tmp_path / "study", trials=1, fixed=(), report=print)


def test_an_untrained_user_is_ranked_as_a_basket_in_any_order(events):
    basket = pd.DataFrame({"user": 999, "item": [3, 5, 8], "time": [1, 2, 3]})
    valid = pd.concat([events[events.time == 8], basket])
    run = hk.fit(MF, hk.Dataset.from_frame(events[events.time < 8], valid=valid), FIXED_CONFIG)
    rows, expected = run.recommend([999, 1]), run.recommend_new([8, 3, 5]) + run.recommend(1)
    assert [row.score for row in rows] == pytest.approx([row.score for row in expected], abs=1e-5)
    assert run.recommend_new([8, 3, 5]) == run.recommend_new([3, 5, 8])


def test_pair_scores_and_best_users_agree_with_recommendations(run):
    rows = run.recommend(None, ITEM_COUNT)
    scores = run.score_pairs([row.user for row in rows], [row.item for row in rows])
    assert scores.tolist() == pytest.approx([row.score for row in rows], abs=1e-5)
    expected = sorted((row for row in rows if row.item == "7"), key=lambda row: -row.score)[:5]
    assert [row.user for row in run.recommend_users(7, 5)] == [row.user for row in expected]


def test_a_contribution_is_the_decrease_without_that_item(run):
    item, names = int(run.recommend(0, 1)[0].item), ["train", "valid", "test"]
    histories = [x[:1] for x in compute_dense_histories(run.data, names, run.recency.power)]
    neighbors = run.reranking.neighbors.to_torch().to_dense().double()

    def compute_terms(mask):
        shift = compute_dense_shifts([x * mask for x in histories], run.items)[0]
        affinities = (histories[1] * mask @ neighbors)[0]
        gain = (affinities[item] / affinities[histories[0][0] == 0].mean()).log1p()
        shift_score = run.recency.shift_weight * shift @ run.items[item].double()
        return torch.stack([shift_score, run.reranking.scale * gain])

    shift_decreases = split_recency_shift(run, 0, item)
    gain_decreases = split_reranking_terms(run._create_ranker(None, (), False, True), 0, item)
    plain_run = dataclasses.replace(run, recency=None)
    plain_decreases = {
        x.reason: x.contribution for x in plain_run.explain_score(0, item, 12, rerank=False)
    }
    for reason in run.explain_score(0, item, 12):
        key, mask = ("item", int(reason.reason)), torch.arange(ITEM_COUNT) != int(reason.reason)
        expected = (compute_terms(1) - compute_terms(mask)).tolist()
        assert [shift_decreases[key], gain_decreases[key]] == pytest.approx(expected, abs=1e-5)
        total = plain_decreases[reason.reason] + sum(expected)
        assert reason.contribution == pytest.approx(total, abs=1e-5)


def test_an_update_orders_events_by_their_times_or_else_last(run, events):
    old_item = events[(events.user == 0) & (events.time == 0)].item.iloc[0]
    added = pd.DataFrame(
        {"user": [0, 0, 0, 500], "item": [60, 61, old_item, 60], "time": [20, -1, 30, 4]}
    ).assign(amount=1.0)
    updated = run.fit_incremental(added)
    assert to_dense(updated.data, "train", "times")[0, [60, 61, old_item]].tolist() == [20, -1, 0]
    assert updated.recency == run.recency
    assert_follows_formulas(updated, ["train"])
    untimed = read_events(added.drop(columns="time"), updated.data)
    assert len(set(untimed.times)) == 1
    assert untimed.times[0] > 20
    assert "has no times" in untimed.notes[-1]


def test_repeated_updates_do_not_accumulate_the_shift(run):
    for time in (20, 21):
        added = pd.DataFrame({"user": [0, 1], "item": 40 + time, "time": time, "amount": 1.0})
        run = run.fit_incremental(added)
    assert_follows_formulas(run, ["train"])


def test_event_times_on_another_scale_count_as_the_latest(events):
    start_time = 1_704_067_200  # 2024-01-01
    data = hk.Dataset.from_frame(events.assign(time=start_time + 86_400 * events.time))
    latest_time = start_time + 86_400 * 8

    def read_times(time):
        result = read_events(pd.DataFrame({"user": [0], "item": [1], "time": [time]}), data)
        return result.times.tolist(), result.notes[-1]

    times, note = read_times(45_301)  # a spreadsheet's serial number for 2024-01-10
    assert times == [np.nextafter(latest_time, np.inf)]
    assert "has no dates or Unix times" in note
    times, note = read_times("2024-01-02")
    assert times == [start_time + 86_400]
    assert "every row is older" in note
    times, note = read_times("2024-01-10")
    assert times == [latest_time + 86_400]
    assert "earlier data" not in note


def test_a_saved_run_keeps_its_recency_and_requires_the_feature(run, tmp_path, monkeypatch):
    hk.fit(MF, run.data, FIXED_CONFIG, out=tmp_path)
    assert "recency" in json.loads((tmp_path / "run.json").read_text())["required_features"]
    monkeypatch.setattr(manifest, "_MIN_MAPPED_BYTES", 0)
    for mmap in (False, True):
        loaded = hk.load(tmp_path, device="cpu", mmap=mmap)
        assert isinstance(loaded.recency, Recency)
        assert loaded.recommend() == run.recommend()
        assert loaded.metrics == run.metrics
    other_data = dataclasses.replace(run.data, train_times=-run.data.train_times)
    with pytest.raises(ValueError, match="the data differ in times"):
        hk.fit(MF, other_data, FIXED_CONFIG, out=tmp_path, resume=True)


def test_the_documented_code_reproduces_the_ranking_from_an_export(run, tmp_path):
    pytest.importorskip("faiss")
    run.export(tmp_path / "vectors.npz")
    page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page.split("## Export")[1], re.DOTALL)
    code, names = "".join(blocks).replace("shop.npz", str(tmp_path / "vectors.npz")), {}
    exec(code.replace('"007"', '"5"'), names)
    expected = [row.score for row in run.recommend(5, ITEM_COUNT)]
    assert sorted(names["scores"])[::-1] == pytest.approx(expected, abs=1e-5)


def test_recency_is_fitted_and_served_on_a_device(monkeypatch):
    monkeypatch.setattr("hyperrec_kernels.training.calibration._MIN_USER_COUNT", 1)
    monkeypatch.setattr("hyperrec_kernels.training.calibration._STANDARD_ERRORS", 0)
    data, config = hk.Dataset.from_frame(build_events(12)), FIXED_CONFIG.but(min_steps=1)
    config = config.but(refit=False, negatives=4)
    expected = hk.fit(MF, data, config)
    with mock_cuda():
        run = hk.fit(MF, data, config.but(device="cuda"))
        assert run.users.is_cuda
        assert run.recency.shift_weight > 0
        assert run.metrics.keys() == expected.metrics.keys()
        row = run.recommend(0, 1)[0]
        assert len(run.explain_score(0, row.item, 3)) == 3
        host_run = dataclasses.replace(
            expected, users=run.users.cpu(), items=run.items.cpu(), recency=run.recency
        )
    assert host_run.recommend(0, 1)[0].score == pytest.approx(row.score, abs=1e-4)
