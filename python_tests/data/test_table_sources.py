"""Several files read as one table, and polars and Arrow tables read like pandas frames."""

import json
import shlex

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from test_dataset import get_split_pairs

from hyperrec_kernels import load
from hyperrec_kernels.cli import main
from hyperrec_kernels.data import DataError, Dataset

ROW = np.arange(60)
FRAME = pd.DataFrame(
    {
        "user": ROW // 5,
        "item": [f"i{n}" for n in (ROW // 5 * 3 + ROW % 5) % 20],
        "event": np.array(["view", "buy"])[ROW % 2],
        "date": pd.to_datetime(ROW % 5 * 8, unit="D", origin="2024-01-01"),
    }
)
OPTIONS = {"event_weights": {"view": 1, "buy": 5}, "half_life": "7d"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_matches_frame(data):
    expected = Dataset.from_frame(FRAME, **OPTIONS)
    assert get_split_pairs(data) == get_split_pairs(expected)
    assert data.train_weights.equal(expected.train_weights)


def test_polars_and_arrow_tables():
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame(pa.table(FRAME))
    categorical = frame.with_columns(polars.col("item", "event").cast(polars.Categorical))
    categorical.write_parquet("data.parquet")
    for table in (frame, categorical, pa.table(FRAME), pa.record_batch(FRAME)):
        assert_matches_frame(Dataset.from_frame(table, **OPTIONS))
    assert_matches_frame(Dataset.from_files("data.parquet", **OPTIONS))
    lists, pairs = frame.group_by("user").agg(items="item"), FRAME[["user", "item"]]
    assert get_split_pairs(Dataset.from_frame(lists)) == get_split_pairs(Dataset.from_frame(pairs))
    for value in (frame.lazy(), frame["user"]):
        with pytest.raises(DataError, match=f"got {type(value).__name__}"):
            Dataset.from_frame(value)


def test_a_partitioned_directory_of_parquet(tmp_path):
    FRAME.assign(date=FRAME.date.dt.date).to_parquet("log", partition_cols=["date", "event"])
    (tmp_path / "log/_SUCCESS").touch()
    (tmp_path / "log/.part-0.crc").write_bytes(bytes(8))
    data = Dataset.from_files("log", **OPTIONS)
    assert_matches_frame(data)
    assert sorted(data.source_paths) == sorted(map(str, tmp_path.glob("log/*/*/*.parquet")))


def test_files_of_different_formats_and_column_orders(tmp_path):
    texts = FRAME.assign(date=FRAME.date.dt.strftime("%Y-%m-%d"))
    texts[:20].to_csv("a.csv", index=False)
    texts[20:40].iloc[:, ::-1].assign(page=1).to_json("b.jsonl", orient="records", lines=True)
    FRAME[40:].astype({"user": float}).rename(columns=str.upper).to_parquet("c.parquet")
    texts[:0].to_csv("d.csv", index=False)
    for source in (["a.csv", "b.jsonl", tmp_path / "c.parquet", "d.csv", "a.csv"], "?.*", tmp_path):
        data = Dataset.from_files(source, **OPTIONS)
        assert_matches_frame(data)
        assert "d.csv: skipped, as it has no rows" in data.notes[0]


def test_daily_files_settle_the_date_format_together():
    for index, (_, rows) in enumerate(FRAME.groupby("date")):
        rows.to_csv(f"{index}.csv", index=False, date_format="%m/%d/%Y")
    assert_matches_frame(Dataset.from_files("*.csv", **OPTIONS))


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("user,item,rating\n3,4,5\n\n3,,5\n", "^b, line 4: the item is missing"),
        ("user,item\n3,4\n", r"^b: has \['user', 'item'\], but a has .*'rating'"),
        ("item,title,genre\n3,x,y\n", "^b: has .* give only files with the same columns"),
        ("3,4,5\n3,5,5\n", "^b: has 3 columns, but a has"),
        ('{"3": [4]}', "^b: only text, JSON and Parquet tables can be combined"),
    ],
)
def test_an_error_names_the_file_among_several(tmp_path, second, message):
    (tmp_path / "a").write_text("user,item,rating\n1,2,3\n")
    (tmp_path / "b").write_text(second)
    with pytest.raises(DataError, match=message):
        Dataset.from_files(["a", "b"])


def test_commands_take_several_files(tmp_path, capsys):
    FRAME[:30].to_csv("a.csv", index=False)
    FRAME[30:].to_csv("b.csv", index=False)
    assert main(["data", "a.csv", "b.csv", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["interactions"] == 60
    (tmp_path / "flags.toml").write_text('data = ["a.csv", "b.csv"]')
    for flags in ("--data a.csv b.csv", "--config flags.toml"):
        assert main(shlex.split(f"train popular {flags} --out run --overwrite")) == 0
        assert get_split_pairs(load("run").data) == get_split_pairs(Dataset.from_frame(FRAME))
