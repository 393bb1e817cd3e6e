"""Weights from columns, events, repeats and recency, for a data set and for further events."""

import copy
import json
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from test_dataset import get_entries

import hyperrec_kernels as hk
from hyperrec_kernels.cli import main
from hyperrec_kernels.data import DataError, Dataset, read_events

EVENT_WEIGHTS = {"view": 1, "purchase": 5, "remove": 0}
DAY = 86_400
OPTIONS = {"weight_column": "quantity", "event_weights": EVENT_WEIGHTS, "half_life": "30d"}


@pytest.fixture
def log():
    """300 rows in time order, 12 hours apart, with many repeated pairs."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "user": rng.integers(0, 15, 300),
            "item": rng.integers(0, 25, 300),
            "kind": [*rng.choice(list(EVENT_WEIGHTS), 299), "view"],
            "quantity": rng.integers(1, 9, 300),
            "time": 1_699_920_000 + np.arange(300) * DAY // 2,
        }
    )


def compute_expected(log, row_weights):
    sums = (
        pd.Series(row_weights, log.index, float)
        .groupby([log.user.astype(str), log.item.astype(str)])
        .sum()
    )
    return pytest.approx(sums[sums > 0].to_dict(), rel=1e-6)


def compute_decay(log):
    return 0.5 ** ((log.time.max() - log.time) / (30 * DAY))


def get_weights(data, parts=("train", "valid", "test")):
    return {
        (data.user_ids[user], data.item_ids[item]): weight
        for part in parts
        for (user, item), weight in zip(
            get_entries(getattr(data, part)), getattr(data, f"{part}_weights").tolist(), strict=True
        )
    }


def test_each_option_is_a_factor_and_repeats_add_up(log):
    events, decay = log.kind.map(EVENT_WEIGHTS), compute_decay(log)
    for options, row_weights in [
        ({"count_repeats": True}, 1),
        ({"weight_column": "quantity"}, log.quantity),
        ({"event_weights": EVENT_WEIGHTS}, events),
        ({"event_weights": "VIEW=1, Purchase=5,remove=0", "event_column": 3}, events),
        ({"half_life": timedelta(days=30)}, decay),
        ({"half_life": 30 * DAY}, decay),
        (OPTIONS, log.quantity * events * decay),
    ]:
        data = Dataset.from_frame(log, **options)
        assert get_weights(data) == compute_expected(log, row_weights)
        assert data.train_weights.dtype == torch.float32
        assert data.train.values().eq(1).all()
    assert Dataset.from_frame(log).train_weights is None


@pytest.mark.parametrize("split", ["random", "per-user", "latest"])
def test_weights_do_not_change_the_split(log, split):
    plain, weighted = (Dataset.from_frame(log, split=split, **x) for x in ({}, {"half_life": "9d"}))
    assert get_entries(plain.train) == get_entries(weighted.train)


@pytest.mark.parametrize(
    "convert",
    [
        lambda seconds: seconds * 1000,
        lambda seconds: seconds * 10**9,
        lambda seconds: pd.to_datetime(seconds, unit="s", utc=True).dt.tz_convert("Asia/Tokyo"),
        lambda seconds: pd.to_datetime(seconds, unit="s").dt.strftime("%d.%m.%Y %H:%M"),
        lambda seconds: pd.to_datetime(seconds, unit="s").dt.strftime("%Y%m%d%H%M%S"),
    ],
)
def test_the_half_life_is_independent_of_the_time_format(log, tmp_path, convert):
    frame = log.assign(time=convert(log.time))
    frame.to_csv(tmp_path / "log.csv", index=False)
    for read, source in ((Dataset.from_frame, frame), (Dataset.from_files, tmp_path / "log.csv")):
        data = read(source, half_life="30 days")
        assert get_weights(data) == compute_expected(log, compute_decay(log))
        assert (data.reference_time, data.half_life) == (log.time.max(), 30 * DAY)


def test_a_decayed_weight_stays_positive(log):
    data = Dataset.from_frame(log, half_life=30)
    assert data.train_weights.min() > 0
    assert "check the unit of --half-life" in " ".join(data.notes)


def test_given_validation_data_has_its_own_weights(log):
    log = log.drop_duplicates(["user", "item"])
    main_rows, valid, test = log[:150], log[150:180], log[180:][["user", "item"]]
    data = Dataset.from_frame(main_rows, valid=valid, test=test, weight_column="quantity")
    assert get_weights(data, ["valid"]) == compute_expected(valid, valid.quantity)
    assert data.test_weights is None


def test_one_column_may_be_the_rating_and_the_weight(log):
    log = log.rename(columns={"quantity": "stars"})
    for options in ({}, {"rating_column": "stars"}):
        data = Dataset.from_frame(log, weight_column="stars", min_rating=4, **options)
        assert get_weights(data) == compute_expected(log, log.stars * (log.stars >= 4))


def test_the_cells_of_a_matrix_can_be_weights(log):
    matrix = scipy.sparse.coo_array((log.quantity, (log.user, log.item)))
    for data in (
        Dataset.from_sparse(matrix, weight_column="value"),
        Dataset.from_frame(pd.DataFrame(matrix.toarray()), weight_column="value"),
    ):
        assert get_weights(data) == compute_expected(log, log.quantity)
    with pytest.raises(DataError, match=f"row {log.user[0]}, column {log.item[0]}: .* negative"):
        Dataset.from_sparse(-matrix, weight_column="value")


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ("-1,view,2024-01-02", {"weight_column": "n"}, "line 3: the weight -1 is negative"),
        ("inf,view,2024-01-02", {"weight_column": "n"}, "line 3: the weight 'inf' is not"),
        ("nan,view,2024-01-02", {"weight_column": "n"}, "line 3: the weight is missing"),
        ("1e39,view,2024-01-02", {"weight_column": "n"}, "line 3: the weight 1e.39 is not finite"),
        ("1.200,view,2024-01-02", {"weight_column": "n"}, "line 3: .* may separate thousands"),
        ("(2),view,2024-01-02", {"weight_column": "n"}, "line 3: the weight -2 is negative"),
        ("2-,view,2024-01-02", {"weight_column": "n"}, "line 3: the weight -2 is negative"),
        ("−2,view,2024-01-02", {"weight_column": "n"}, "line 3: the weight -2 is negative"),
        (",view,2024-01-02", {"weight_column": "n"}, "line 3: the weight is missing"),
        ("1,,2024-01-02", {"event_weights": {"view": 1}}, "line 3: the event is missing"),
        ("1,cart,2024-01-02", {"event_weights": {"view": 1}}, "line 3: the event 'cart' has no"),
        ("1,view,2024-01-02", {"event_weights": {"buy": 1}}, "found no events"),
        ("1,view,2024-01-02", {"event_weights": {"view": -1}}, "got -1.0 for 'view'"),
        ("1,view,2024-01-02", {"event_weights": "view=nan"}, "got nan for 'view'"),
        ("1,view,2024-01-02", {"event_weights": "view"}, "as in view=1,purchase=5"),
        ("1,view,2024-01-02", {"event_column": "e"}, "needs --event-weights"),
        ("1,view,2024-01-02", {"half_life": "1 month"}, "a positive duration"),
        ("1,view,2024-01-02", {"half_life": 30}, "needs a unit, as in 30d"),
    ],
)
def test_invalid_weights_are_refused(tmp_path, row, options, message):
    (tmp_path / "log").write_text(f"user,item,n,e,date\na,x,1,view,2024-01-01\nb,y,{row}\n")
    with pytest.raises(DataError, match=message):
        Dataset.from_files(tmp_path / "log", split="none", **options)


def test_a_half_life_needs_the_day_told_from_the_month():
    frame = pd.DataFrame({"user": [1, 2], "item": [1, 2], "date": ["01/02/2024", "01/03/2024"]})
    with pytest.raises(DataError, match="cannot tell the day from the month"):
        Dataset.from_frame(frame, half_life="7d", split="none")


def test_further_events_give_the_weights_of_one_read(log, tmp_path):
    data = Dataset.from_frame(log[:200], split="none", **OPTIONS)
    later = log[200:].assign(time=pd.to_datetime(log.time[200:], unit="s"))
    later.to_csv(tmp_path / "later.csv", index=False)
    expected = Dataset.from_frame(log, split="none", **OPTIONS)
    for source in (later, tmp_path / "later.csv"):
        events = read_events(source, data)
        decayed = events.decay_weights(data.train_weights).tolist()
        weights = dict(zip(get_weights(data, ["train"]), decayed, strict=True))
        rows = zip(events.user_indices, events.item_indices, events.weights, strict=True)
        for user, item, weight in rows:
            pair = events.user_ids[user], events.item_ids[item]
            weights[pair] = weights.get(pair, 0) + weight
        assert weights == pytest.approx(get_weights(expected, ["train"]), rel=1e-5)
        assert events.reference_time == expected.reference_time


def test_further_events_keep_the_inferred_columns_and_rating_rule(log, tmp_path):
    frame = pd.DataFrame({"order_id": log.index, "title": log.item, "email": log.user})
    frame = frame.assign(liked=log.quantity % 2)
    events = read_events(frame[frame.liked == 1][:1], data := Dataset.from_frame(frame))
    row = frame[frame.liked == 1].iloc[0]
    assert (events.user_ids, events.item_ids) == ([str(row.email)], [str(row.title)])
    with pytest.raises(DataError, match="every row is rated 0 or less"):
        read_events(frame[frame.liked == 0], data)
    for source in ([("ann", 7)], {"item": [7], "user": ["ann"]}, [{"item": 7, "user": "ann"}]):
        events = read_events(source, data)
        assert (events.user_ids, events.item_ids, events.weights) == (["ann"], ["7"], None)
    (tmp_path / "first").write_text("4,1,2\n5,1,3\n")
    (tmp_path / "second").write_text("6,7,8\n")
    data = Dataset.from_files(tmp_path / "first", user_column=2, item_column=3, split="none")
    assert read_events(tmp_path / "second", data).user_ids == ["7"]
    assert read_events({"user": [1], "item": [2], "note": [3]}, data).user_ids == ["1"]


def test_a_run_keeps_its_weights_and_read_options(log, tmp_path, capsys):
    log.to_csv(tmp_path / "log.csv", index=False)
    (tmp_path / "flags.toml").write_text("event_weights = {view = 1, purchase = 5, remove = 0}")
    flags = ["--weight-column=quantity", "--half-life=30d"]
    command = ["train", "popular", f"--data={tmp_path}/log.csv", f"--out={tmp_path}/run", *flags]
    assert main([*command, f"--config={tmp_path}/flags.toml"]) == 0
    expected = Dataset.from_files(tmp_path / "log.csv", **OPTIONS)
    data = copy.deepcopy(hk.load(tmp_path / "run").data)
    assert get_weights(data) == get_weights(expected)
    for name in ("reference_time", "half_life", "read_options"):
        assert getattr(data, name) == getattr(expected, name)
    assert main([*command, "--event-weights=view=1,purchase=9,remove=0", "--resume"]) == 1
    assert "the data differ in weights" in capsys.readouterr().err
    flag = "--event-weights=view=1,purchase=5,remove=0"
    assert main(["data", f"{tmp_path}/log.csv", flag, "--json"]) == 0
    dropped = json.loads(capsys.readouterr().out)["dropped"]
    assert dropped["zero_weight"] == (log.kind == "remove").sum()
