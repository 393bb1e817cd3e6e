"""Columns are inferred from names and values together, or the error names the candidates."""

import pickle

import numpy as np
import pandas as pd
import pytest
from test_dataset import get_split_pairs

from hyperrec_kernels.data import DataError, Dataset

ROW = np.arange(72)
USERS, ITEMS = ROW // 6, (ROW // 6 * 5 + ROW % 6) % 24
PAIRS = set(zip(map(str, USERS), map(str, ITEMS), strict=True))
COLUMNS = {
    "U": USERS,
    "I": ITEMS,
    "serial": ROW + 1000,
    "order": ROW // 3 + 5000,
    "kind": np.array(["view", "like", "buy"])[ROW % 3],
    "city": [f"city {n % 17}" for n in ROW],
    "number": ROW % 19 + 1,
    "stars": ROW % 5 + 1,
    "fraction": ROW % 23 + 0.25,
    "date": pd.to_datetime(ROW, unit="h"),
    "unix": ROW + 1_700_000_000,
}
MATRIX = np.zeros((12, 24))
MATRIX[USERS, ITEMS] = COLUMNS["stars"]
LISTS = ITEMS.reshape(12, 6).tolist()


def create_frame(description):
    """`email=U kind` has the column `email` with the users, and `kind` with a few categories."""
    columns = [column.split("=") for column in description.split()]
    return pd.DataFrame({column[0]: COLUMNS[column[-1]] for column in columns})


def get_pairs(data):
    return set.union(*get_split_pairs(data))


@pytest.fixture
def read_csv(tmp_path):
    def read_csv(frame, *, header=True, index=False, **options):
        frame.to_csv(tmp_path / "data.csv", header=header, index=index)
        return Dataset.from_files(tmp_path / "data.csv", **options)

    return read_csv


@pytest.mark.parametrize(
    "description",
    [
        "InvoiceNo=order StockCode=I Description=city Quantity=stars SoldOn=date CustomerID=U",
        "timestamp=unix eventType=kind contentId=I personId=U",
        "user_id=U location=kind restaurant_id=I",
        "user_id=U location=city restaurant_id=I",
        "user_id=U user_name=city session_id=order dish=I",
        "order_id=serial email=U title=I",
        "order_id=order title=I email=U",
        "action=kind diner_id=U when=date dish_id=I city",
        "parent_asin_code=I reviewing_user_id=U",
        "session_id=U item_id=I kind",
        "who=U what=I listen_count=number",
    ],
)
def test_id_columns_are_inferred_and_reported(read_csv, description):
    frame = create_frame(description)
    user_name, item_name = (description.split(f"={key}")[0].split()[-1] for key in "UI")
    for data in (read_csv(frame), Dataset.from_frame(frame)):
        assert get_pairs(data) == PAIRS
        assert f"{user_name!r} as the user" in data.notes[0]
        assert f"{item_name!r} as the item" in data.notes[0]


@pytest.mark.parametrize(
    "description", ["U date I kind", "U date fraction I", "unix U I", "U I number stars city"]
)
def test_times_are_not_ids_without_a_header(read_csv, description):
    assert get_pairs(read_csv(create_frame(description), header=False, layout="pairs")) == PAIRS


@pytest.mark.parametrize(
    ("description", "header", "message"),
    [
        ("a=U b=I c=city", True, "the user and the item among 'a', 'b', 'c'; pass --user-column"),
        ("user=U store_id=city dish_id=I", True, "the item among 'store_id', 'dish_id'"),
        ("user=U restaurant=I location=city", True, "'restaurant', 'location'"),
        ("session_id=U item=I store_id=city", True, "the user among 'session_id', 'store_id'"),
        ("user=U product=kind dish_id=I", True, r"'product' \(few values\), 'dish_id'"),
        ("user=U action=kind price=number", True, r"'action' \(few values\)"),
        ("user=U when=date", True, "found no item column"),
        ("U kind I", False, r"1, 2 \(few values\), 3"),
        ("serial U I", False, r"1 \(never repeats\), 2, 3"),
    ],
)
def test_ambiguous_columns_are_refused(read_csv, description, header, message):
    with pytest.raises(DataError, match=message):
        read_csv(create_frame(description), header=header, layout="pairs")


def test_rows_without_a_user_are_dropped_and_counted(read_csv):
    frame = create_frame("user=U item=I unix").astype(object)
    guests = pd.DataFrame({"user": [None, ""], "item": ["guest item", 1], "unix": None})
    frame = pd.concat([guests, frame])
    for data in (Dataset.from_frame(frame), read_csv(frame), read_csv(frame.replace("", "NULL"))):
        assert (get_pairs(data), data.num_items) == (PAIRS, 24)
        assert "dropped 2 rows with no user" in " ".join(data.notes)


def test_a_total_row_is_dropped_and_counted(read_csv):
    total = pd.DataFrame({"user": ["Total"], "stars": [COLUMNS["stars"].sum()]})
    frame = pd.concat([create_frame("user=U item=I stars date").astype(object), total])
    for data in (Dataset.from_frame(frame), read_csv(frame)):
        assert get_pairs(data) == PAIRS
        assert "dropped 1 total row" in data.notes[0]


def test_large_floats_among_objects_are_refused():
    frame = create_frame("user=U item=I").astype(object)
    frame.loc[3, "user"] = 1.2e18
    with pytest.raises(DataError, match="too large for a float"):
        Dataset.from_frame(frame)


@pytest.mark.parametrize("empty_value", [0, np.nan])
@pytest.mark.parametrize("scale", [1, np.arange(1, 25)], ids=["ratings", "counts"])
def test_a_pivot_table_is_a_matrix(read_csv, tmp_path, empty_value, scale):
    cells = np.where(MATRIX, MATRIX * scale, empty_value)
    pivot = pd.DataFrame(cells).rename_axis("user")
    np.save(tmp_path / "dense.npy", cells)
    pivot.rename(columns=str).to_parquet(tmp_path / "pivot.parquet")
    for data in (
        Dataset.from_frame(pivot),
        Dataset.from_frame(pivot.reset_index()),
        Dataset.from_frame(pivot.T.rename_axis("movie")),
        Dataset.from_frame(pd.DataFrame(cells)[::-1]),
        read_csv(pivot, index=True),
        read_csv(pivot.astype(object).fillna("NA"), index=True),
        read_csv(pivot.rename_axis(None), index=True),
        read_csv(pivot.fillna(0), header=False),
        Dataset.from_files(tmp_path / "dense.npy"),
        Dataset.from_files(tmp_path / "pivot.parquet"),
    ):
        assert get_pairs(data) == PAIRS
        assert "read as a matrix" in data.notes[0]
    assert len(get_pairs(Dataset.from_frame(pivot, min_rating=3))) == (cells >= 3).sum()


def test_a_parquet_pivot_table_keeps_its_range_index(tmp_path):
    frame = pd.DataFrame(MATRIX, pd.RangeIndex(1, 13), [str(item) for item in range(24)])
    frame.to_parquet(tmp_path / "pivot.parquet")
    expected = {(str(int(user) + 1), item) for user, item in PAIRS}
    assert get_pairs(Dataset.from_files(tmp_path / "pivot.parquet")) == expected


def test_a_header_may_be_long(read_csv):
    pivot = pd.DataFrame(np.eye(12, 120, 100, int)).add_prefix("long title " * 10)
    data = read_csv(pivot.rename_axis("user"), index=True)
    assert get_pairs(data) == {(str(n), pivot.columns[100 + n]) for n in range(12)}


def test_the_margins_of_a_pivot_table_are_not_ids(read_csv):
    pivot = pd.crosstab(pd.Series(USERS, name="user"), ITEMS, margins=True)
    for table in (pivot, pivot.iloc[:-1], pivot.iloc[:, :-1], pivot.rename({"All": "Total"})):
        data = Dataset.from_frame(table)
        assert (get_pairs(data), data.num_users, data.num_items) == (PAIRS, 12, 24)
        assert "dropped 1 total" in " ".join(data.notes)
    padded = pivot.iloc[:-1, :-1].assign(**{"": None})
    assert read_csv(padded, index=True).num_items == 24


def test_a_named_index_is_a_column_unless_it_only_numbers_the_rows():
    frame = create_frame("who=U what=I")
    for table in (frame.rename_axis("line"), frame.set_index("who"), frame.set_index([*frame])):
        assert get_pairs(Dataset.from_frame(table)) == PAIRS


def test_a_narrow_dense_array_is_a_matrix(tmp_path):
    np.save(tmp_path / "dense.npy", MATRIX.T)
    assert get_pairs(Dataset.from_files(tmp_path / "dense.npy")) == {(i, u) for u, i in PAIRS}


def test_a_list_column_gives_every_member(read_csv, tmp_path):
    frame = pd.DataFrame({"user": range(12), "items": LISTS})
    history = [" ".join(map(str, items[:-1])) for items in LISTS]
    sequences = frame[["user"]].assign(
        **{"item_id_list:token_seq": history, "item_id:token": ITEMS[5::6]}
    )
    assert get_pairs(Dataset.from_frame(frame)) == PAIRS
    arrays = pd.DataFrame({"items": map(np.array, LISTS), "user": range(12)})
    assert get_pairs(Dataset.from_frame(arrays)) == PAIRS
    assert get_pairs(Dataset.from_frame(frame.rename(columns={"items": "item"}))) == PAIRS
    for table in (frame, sequences, frame.assign(items=[np.array(x).astype(str) for x in LISTS])):
        assert get_pairs(read_csv(table)) == PAIRS
    for content in (LISTS, {"u": USERS.tolist(), "i": ITEMS.tolist()}):
        (tmp_path / "data.pkl").write_bytes(pickle.dumps(content))
        assert get_pairs(Dataset.from_files(tmp_path / "data.pkl")) == PAIRS


def test_titles_with_spaces_or_brackets_are_single_items(read_csv):
    for template in ("Star Wars {}", "[Part {}]"):
        frame = pd.DataFrame({"user": USERS, "movies": map(template.format, ITEMS)})
        assert get_pairs(read_csv(frame)) == {(user, template.format(item)) for user, item in PAIRS}
