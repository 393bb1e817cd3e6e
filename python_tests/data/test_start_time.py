"""The split at one moment, and the baskets and targets of the users who first appear after it."""

import json
from datetime import date

import numpy as np
import pandas as pd
import pytest
import torch
from test_dataset import get_entries, get_id_pairs

import hyperrec_kernels as hk
from hyperrec_kernels.cli import main
from hyperrec_kernels.data import DataError, Dataset

START = pd.Timestamp("2024-01-26")
OPTIONS = {"weight_column": "quantity", "half_life": "9d", "min_rating": 2}


@pytest.fixture
def log():
    """800 hourly rows, of which the last 200 are from `START` on. Users and items keep arriving."""
    rng, hours = np.random.default_rng(0), np.arange(800)
    return pd.DataFrame(
        {
            "user": rng.integers(0, np.where(hours < 600, 25, 60)).astype(str),
            "item": rng.integers(0, 20 + hours // 20).astype(str),
            "rating": rng.integers(1, 6, 800),
            "quantity": rng.integers(1, 9, 800),
            "time": pd.to_datetime(hours, unit="h", origin="2024-01-01"),
        }
    )


def get_frame_pairs(frame):
    return set(zip(frame.user, frame.item, strict=True))


@pytest.mark.parametrize("options", [{}, OPTIONS, OPTIONS | {"k_core": 6}], ids=str)
def test_training_data_is_that_of_the_earlier_rows_alone(log, options):
    earlier, later = log[:600], log[600:]
    links = log[["user", "item", "time"]].set_axis(["source", "target", "time"], axis=1)
    data = Dataset.from_frame(log, social=links, test_start_time=START, **options)
    expected = Dataset.from_frame(earlier, social=links[:600], test=later, split="time", **options)
    for name in ("user_ids", "item_ids", "low_rated", "filtered_user_ids", "reference_time"):
        assert getattr(data, name) == getattr(expected, name)
    for name in ("train", "valid", "social"):
        assert get_entries(getattr(data, name)) == get_entries(getattr(expected, name))
    if options:
        assert data.train_weights.equal(expected.train_weights)
        assert data.valid_weights.equal(expected.valid_weights)
    assert (data.valid_is_from_main, data.test_is_from_main) == (True, False)


def test_the_test_data_has_the_later_interactions_of_earlier_users(log):
    data, earlier = Dataset.from_frame(log, test_start_time=START), log[:600]
    expected = get_frame_pairs(log[log.user.isin(earlier.user)]) - get_frame_pairs(earlier)
    assert len(data.test.values()) == len(expected)
    known_items = data.test.to_dense()[:, : data.num_items].to_sparse_csr()
    assert get_id_pairs(data, known_items) == {x for x in expected if x[1] in data.item_ids}


def test_a_new_user_s_basket_precedes_the_targets(log):
    data = Dataset.from_frame(log, test_start_time=START, weight_column="quantity")
    histories = {
        user: rows
        for user, rows in log[~log.user.isin(log.user[:600])].groupby("user")
        if rows.item.nunique() > 1
    }
    assert sorted(data.new_user_ids) == sorted(histories)
    baskets, targets = data.new_user_baskets, data.new_user_targets.to_dense()
    weights = torch.zeros(baskets.shape)
    weights[baskets.to_dense() > 0] = data.new_user_basket_weights
    for row, user in enumerate(data.new_user_ids):
        firsts = histories[user].drop_duplicates("item")
        later = firsts[len(firsts) // 2 :]
        earlier = histories[user].query("time < @later.time.min() and item in @data.item_ids")
        basket = {data.item_ids[n]: x for n, x in enumerate(weights[row].tolist()) if x}
        assert basket == earlier.groupby("item").quantity.sum().to_dict()
        known = {data.item_ids[n] for n in targets[row, : data.num_items].nonzero()[:, 0]}
        assert (known, targets[row].sum()) == ({*later.item} & {*data.item_ids}, len(later))


def test_every_later_user_may_be_new(log):
    log.loc[600:, "user"] = "new " + log.user
    data = Dataset.from_frame(log, test_start_time=START)
    assert (len(data.test.values()), data.test.shape) == (0, data.train.shape)
    assert data.new_user_ids


def test_the_time_may_be_written_in_any_unit(log):
    expected = get_entries(Dataset.from_frame(log, test_start_time=START).test)
    seconds = log.time.astype("datetime64[s]").astype(int)
    for times, start in [
        (log.time, "2024-01-26T02:00+02:00"),
        (log.time, date(2024, 1, 26)),
        (log.time, np.datetime64("2024-01-26T00:00", "ns")),
        (log.time, seconds[600]),
        (seconds * 10**9, "2024-01-26"),
        (seconds * 1000, str(seconds[600] * 1000)),
        (log.time.dt.strftime("%Y%m%d").astype(int), 20240126),
        (log.index, 600),
    ]:
        data = Dataset.from_frame(log.assign(time=times), test_start_time=start)
        assert get_entries(data.test) == expected


def test_an_invalid_time_is_refused(log):
    for frame, options, message in [
        (log, {"test_start_time": "2020-01-01"}, "no row is before .* range from 2024-01-01"),
        (log, {"test_start_time": "2030-01-01"}, "no row is at or after"),
        (log, {"test_start_time": "01/02/2024"}, "a number or a date like"),
        (log, {"test_start_time": 600}, "must be a date"),
        (log.assign(time=log.index), {"test_start_time": START}, "must be a number"),
        (log.drop(columns="time"), {"test_start_time": START}, "pass --time-column"),
        (log, {"test_start_time": START, "test": log}, "remove --valid and --test"),
    ]:
        with pytest.raises(DataError, match=message):
            Dataset.from_frame(frame, **options)


def test_new_users_are_scored_apart_as_they_are_served(log, tmp_path, capsys):
    log.to_csv(tmp_path / "log.csv", index=False)
    (tmp_path / "flags.toml").write_text("test_start_time = 2024-01-26")
    flags = ["--data", f"{tmp_path}/log.csv", "--weight-column=quantity"]
    command = ["train", "mf", *flags, "--epochs=1", "--rerank-weight=1", f"--out={tmp_path}/run"]
    assert main([*command, f"--config={tmp_path}/flags.toml"]) == 0
    printed, run = capsys.readouterr().out, hk.load(tmp_path / "run")
    data, metrics = run.data, run.evaluate(cutoffs=[5])
    targets, weights = data.new_user_targets.to_dense(), data.new_user_basket_weights.tolist()
    baskets = [{} for _ in data.new_user_ids]
    for (row, item), weight in zip(get_entries(data.new_user_baskets), weights, strict=True):
        baskets[row][data.item_ids[item]] = weight
    for part, rerank in (("new_users", True), ("new_users_without_reranking", False)):
        lists = [
            [data.item_ids.index(row.item) for row in run.recommend_new(basket, 5, rerank=rerank)]
            for basket in baskets
        ]
        recall = (targets.gather(1, torch.tensor(lists)).sum(1) / targets.sum(1)).mean().item()
        assert metrics[part]["recall@5"] == pytest.approx(recall)
        assert metrics[part]["coverage@5"] == pytest.approx(len(np.unique(lists)) / data.num_items)
        assert f"new_users recall   {recall:8.4f}" in printed
    assert run.restrict_items(data.item_ids[:2]).evaluate(cutoffs=[5]) == metrics
    assert main(["data", *flags[1:], "--test-start-time=2024-01-26", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["new_users"] == len(baskets)
