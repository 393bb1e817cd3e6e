"""Chosen columns, filters and splits, alike from files, frames and matrices."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from test_dataset import get_entries, get_id_pairs, get_split_pairs

from hyperrec_kernels.data import DataError, Dataset, read_graph

SPLITS = ["random", "latest", "per-user", "leave-last-out", "time"]


@pytest.fixture
def frame():
    """Skewed, with repeated pairs and with users of one and of dozens of interactions."""
    rng = np.random.default_rng(0)
    users, items = (rng.random((2, 500)) ** 3 * [[90], [120]]).astype(int)
    stars, times = rng.integers(2, 11, 500) / 2, rng.permutation(500)
    return pd.DataFrame({"user": users, "item": items, "rating": stars, "timestamp": times})


@pytest.fixture
def save(tmp_path):
    def save(frame, name="main.csv", **how):
        frame.to_csv(tmp_path / name, index=False, **how)
        return tmp_path / name

    return save


def get_frame_pairs(frame):
    return set(zip(frame.user.astype(str), frame.item.astype(str), strict=True))


def compute_core(pairs, k):
    users, items = (Counter(side) for side in zip(*pairs, strict=True))
    kept = {(user, item) for user, item in pairs if users[user] >= k and items[item] >= k}
    return kept if kept == pairs else compute_core(kept, k)


def test_the_random_split_is_the_released_one(frame):
    data = Dataset.from_frame(frame[:40], seed=3, split="random")
    assert (get_entries(data.valid), get_entries(data.test)) == (
        [(1, 20), (17, 0), (19, 6), (22, 0)],
        [(0, 9), (0, 22), (11, 7), (14, 26)],
    )


@pytest.mark.parametrize("split", SPLITS)
def test_every_source_gives_the_same_data(frame, save, tmp_path, split):
    options = {"min_rating": 2.5, "k_core": 2, "split": split, "seed": 5}
    expected = Dataset.from_frame(frame, **options)
    frame.to_parquet(tmp_path / "main.parquet")
    np.save(tmp_path / "main.npy", frame.to_numpy())
    paths = [save(frame[::-1]), save(frame, "bare", header=False, sep=";", decimal=",")]
    found = [Dataset.from_files(path, **options) for path in (*paths, *tmp_path.glob("main.[np]*"))]
    if split in ("random", "per-user"):
        where, values = frame[["user", "item"]].to_numpy().T, frame.rating.to_numpy()
        tensor = torch.sparse_coo_tensor(torch.tensor(where), torch.tensor(values))
        matrices = (scipy.sparse.coo_array((values, tuple(where))), tensor)
        found += [Dataset.from_sparse(matrix, **options) for matrix in matrices]
    for data in found:
        assert (data.user_ids, data.item_ids) == (expected.user_ids, expected.item_ids)
        assert (get_split_pairs(data), data.low_rated) == (
            get_split_pairs(expected),
            expected.low_rated,
        )


def test_filters_keep_the_core_of_the_well_rated(frame):
    liked = get_frame_pairs(frame[frame.rating >= 2.5])
    core = compute_core(liked, 3)
    data = Dataset.from_frame(frame, min_rating=2.5, k_core=3)
    assert set.union(*get_split_pairs(data)) == core
    assert set(data.user_ids) == {user for user, _ in core}
    assert set(data.item_ids) == {item for _, item in core}
    assert f"frame: dropped {(frame.rating < 2.5).sum()} rows rated below 2.5." in data.notes
    places = (divmod(place, data.num_items) for place in data.low_rated)
    assert {(data.user_ids[user], data.item_ids[item]) for user, item in places} == {
        (user, item)
        for user, item in get_frame_pairs(frame[frame.rating < 2.5])
        if user in data.user_ids and item in data.item_ids
    }


@pytest.mark.parametrize("missing_text", ["", "NULL", "n/a", "nan"])
def test_min_rating_drops_and_counts_the_rows_with_no_rating(frame, save, missing_text):
    frame.loc[::10, "rating"] = None
    path = save(frame, na_rep=missing_text)
    for data in (Dataset.from_frame(frame, min_rating=3), Dataset.from_files(path, min_rating=3)):
        assert set.union(*get_split_pairs(data)) == get_frame_pairs(frame[frame.rating >= 3])
        assert "dropped 50 rows with no rating" in data.notes[1]
        assert f"dropped {(frame.rating < 3).sum()} rows rated below 3" in data.notes[2]


def test_a_float32_rating_reaches_the_limit_it_was_written_as(frame):
    frame["rating"] = np.where(frame.user > 0, 3.1, 3).astype(np.float32)
    assert Dataset.from_frame(frame, min_rating=3.1).num_users == frame.user.nunique() - 1


def test_held_out_data_is_filtered_and_restores_no_id(frame):
    main, valid, test = frame[:400], frame[400:450], frame[450:].drop(columns="rating")
    data = Dataset.from_frame(main, valid=valid, test=test, min_rating=2, k_core=2)
    core = compute_core(get_frame_pairs(main[main.rating >= 2]), 2)
    users, items = map(set, zip(*core, strict=True))
    assert (set(data.user_ids), set(data.item_ids)) == (users, items)
    liked = get_frame_pairs(valid[valid.rating >= 2]) - core
    assert get_id_pairs(data, data.valid) == {(u, i) for u, i in liked if u in users and i in items}
    assert data.test.shape == data.train.shape
    assert "test: found no ratings, so --min-rating dropped nothing." in data.notes


@pytest.mark.parametrize("given_valid", [False, True])
@pytest.mark.parametrize("filters", [{}, {"min_rating": 2}, {"k_core": 3}], ids=str)
@pytest.mark.parametrize("split", SPLITS)
def test_nothing_else_depends_on_the_test_data(frame, split, filters, given_valid):
    def rest(test):
        valid = frame[400:440] if given_valid else None
        links = frame[["user", "item"]]
        data = Dataset.from_frame(
            frame[:400], social=links, valid=valid, test=test, split=split, **filters
        )
        matrices = [get_entries(part) for part in (data.train, data.valid, data.social)]
        return data.user_ids, data.item_ids, data.low_rated, matrices

    assert rest(frame[440:]) == rest(pd.concat([frame[300:], frame + 50]))


def test_per_user_split(frame):
    data = Dataset.from_frame(frame, split="per-user")
    counts = Counter(user for user, _ in get_frame_pairs(frame))
    expected = {user: max(count // 10, 1) for user, count in counts.items() if count > 2}
    assert max(expected.values()) > 1
    for part in get_split_pairs(data)[1:]:
        assert Counter(user for user, _ in part) == expected
    assert set.union(*get_split_pairs(data)) == get_frame_pairs(frame)
    assert f"held nothing out for {len(counts) - len(expected)} users" in data.notes[-1]
    assert get_split_pairs(Dataset.from_frame(frame, split="per-user", seed=1)) != get_split_pairs(
        data
    )


def test_leave_last_out_goes_by_a_pair_s_first_time(frame):
    firsts = frame.sort_values("timestamp").drop_duplicates(["user", "item"])
    by_user = firsts.groupby("user")
    age, count = by_user.cumcount(ascending=False), by_user.item.transform("size")
    expected = [get_frame_pairs(firsts[(age == n) & (count > 2)]) for n in (1, 0)]
    assert get_split_pairs(Dataset.from_frame(frame, split="leave-last-out"))[1:] == expected
    data = Dataset.from_frame(frame, test=frame.assign(item=1), split="leave-last-out")
    assert get_id_pairs(data, data.valid) == get_frame_pairs(firsts[(age == 0) & (count > 1)])


@pytest.mark.parametrize(
    "form",
    [
        *(None, "%Y-%m-%d", "%Y/%m/%d %H:%M", "%Y-%m-%dT%H:%M:%S.%f+02:00", "%Y%m%d"),
        *("%Y-%m-%d %H:%M:%S UTC", "%Y-%m-%d %H:%M:%S +0100", "%d.%m.%Y", "%-d %b %Y"),
        *("%-m/%-d/%Y %-H:%M", "%d/%m/%Y %I:%M %p", "%B %d, %Y", "%a %b %d %H:%M:%S %z %Y"),
    ],
)
def test_time_split(frame, save, form):
    firsts = frame.sort_values("timestamp").drop_duplicates(["user", "item"])
    tenth = len(firsts) // 10
    frame["timestamp"] = pd.to_datetime(frame.timestamp, unit="D", utc=True)
    if form is None:
        data = Dataset.from_frame(frame, split="time")
    else:
        data = Dataset.from_files(save(frame, date_format=form), split="time")
    assert get_split_pairs(data)[1:] == [
        get_frame_pairs(firsts[-2 * tenth : -tenth]),
        get_frame_pairs(firsts[-tenth:]),
    ]


@pytest.mark.parametrize(
    "source", ["named", "suffixed", "serial", "dates", "headerless", "unix column 3"]
)
def test_data_with_times_holds_out_each_user_s_latest_rows_by_default(frame, save, source):
    firsts = frame.sort_values("timestamp").drop_duplicates(["user", "item"])
    by_user = firsts.groupby("user")
    count = by_user.item.transform("size")
    part = by_user.cumcount(ascending=False) // (count // 10).clip(lower=1)
    expected = [get_frame_pairs(firsts[(part == n) & (count > 2)]) for n in (1, 0)]
    frame["timestamp"] += 1_700_000_000
    if source == "suffixed":
        frame = frame.rename(columns={"timestamp": "PurchaseTime"})
    elif source == "serial":
        frame["OrderDate"] = frame.pop("timestamp") - 1_700_000_000 + 45_000.5
    elif source == "dates":
        frame["when"] = pd.to_datetime(frame.pop("timestamp"), unit="s")
    elif source == "unix column 3":
        del frame["rating"]
    data = Dataset.from_files(save(frame, header=source not in ("headerless", "unix column 3")))
    assert get_split_pairs(data)[1:] == expected
    assert "(--split latest)" in " ".join(data.notes)


def test_the_default_split_is_random_without_event_times(frame):
    expected = get_split_pairs(Dataset.from_frame(frame, split="random"))
    dates = pd.to_datetime(frame.pop("timestamp"), unit="D")
    for columns in ({}, {"timestamp": 7}, {"release_date": dates}, {"watch_time": frame.index}):
        assert get_split_pairs(Dataset.from_frame(frame.assign(**columns))) == expected


def test_the_default_split_is_by_global_time_if_no_user_has_enough_rows():
    rows = pd.DataFrame({"user": np.arange(20) // 2, "item": np.arange(20) % 3, "ts": range(20)})
    assert get_split_pairs(Dataset.from_frame(rows))[1:] == [
        get_frame_pairs(rows[16:18]),
        get_frame_pairs(rows[18:]),
    ]


@pytest.mark.parametrize("prefix", ["1700000000000000", "1700000000.000000"])
def test_nanoseconds_keep_their_order(frame, save, prefix):
    expected = get_split_pairs(Dataset.from_frame(frame, split="leave-last-out"))
    frame["timestamp"] = frame.timestamp.map(lambda time: f"{prefix}{time:03}")
    assert get_split_pairs(Dataset.from_files(save(frame), split="leave-last-out")) == expected


@pytest.mark.parametrize(
    ("name", "values", "kept_count"),
    [
        ("rating", [1, 0, 1, 1], 3),
        ("is_liked", [True, False, True, True], 3),
        ("Book-Rating", [-2.5, 0, 3, 7], 2),
        ("quantity", [2, 0, 12, 1], 3),
        ("rating", [0, 5, 10, 7], 4),
        ("rating", [0, 0, 0, 0], 4),
        ("rating", [1, 0, "", "unrated"], 3),
    ],
)
def test_rows_that_record_no_positive_interaction_are_excluded(save, name, values, kept_count):
    rows = [(u, (u + n) % 12, value) for u in range(12) for n, value in enumerate(values)]
    path = save(pd.DataFrame(rows, columns=["user", "item", name]))
    data = Dataset.from_files(path)
    assert len(set.union(*get_split_pairs(data))) == 12 * kept_count
    assert len(data.low_rated) == 12 * (4 - kept_count)
    assert kept_count == 4 or f"{path}: dropped {len(data.low_rated)} rows" in data.notes[1]
    if "" not in values:
        assert len(set.union(*get_split_pairs(Dataset.from_files(path, min_rating=-10)))) == 48


@pytest.mark.parametrize("header", ["source,target,weight\n", "source,target,polarity\n", ""])
def test_distrust_is_not_a_link(tmp_path, header):
    (tmp_path / "links").write_text(header + "0,1,1\n0,2,-1\n1,2,0\n2,0,1\n")
    graph = read_graph(tmp_path / "links")
    assert get_entries(graph.social) == [(0, 1), (2, 0)]
    assert graph.notes[-1].endswith("dropped 2 links with a weight of 0 or less.")
    social = scipy.sparse.coo_array([[0, 1, -1], [0, 0, 0], [1, 0, 0]])
    data = Dataset.from_sparse(scipy.sparse.coo_array(np.ones((3, 4))), social=social)
    assert get_entries(data.social) == [(0, 1), (2, 0)]


def test_min_rating_never_skips_a_held_out_rating_column(frame):
    def read_test_part(rating_name, **options):
        test = frame[400:].rename(columns={"rating": rating_name})
        return get_entries(Dataset.from_frame(frame[:400], test=test, min_rating=3, **options).test)

    assert read_test_part("user_score") == read_test_part("rating")
    assert read_test_part("grade", rating_column=3) == read_test_part("rating")
    with pytest.raises(DataError, match=r"test: found no ratings .* 'grade' may hold them"):
        read_test_part("grade")


@pytest.mark.parametrize("part", ["valid", "test"])
def test_a_transposed_held_out_matrix_is_refused(part):
    cells = np.random.default_rng(0).integers(0, 4, (12, 20))
    main, held_out = (scipy.sparse.coo_array(cells == value) for value in (1, 2))
    for transposed in (held_out.T, held_out.tocsr()[:11, :18].T, np.stack(held_out.coords[::-1])):
        with pytest.raises(DataError, match=f"{part}: its shape .* looks transposed"):
            Dataset.from_sparse(main, **{part: transposed})
    held_out.resize((15, 20))
    assert get_entries(getattr(Dataset.from_sparse(main, **{part: held_out}), part)) == list(
        zip(*held_out.coords, strict=True)
    )


def test_ties_in_time_do_not_follow_the_row_order(frame):
    frame["timestamp"] //= 200
    first, again, other = (
        get_split_pairs(Dataset.from_frame(rows, split="time", seed=seed))
        for rows, seed in ((frame, 0), (frame[::-1], 0), (frame, 1))
    )
    assert first == again != other


def test_chosen_columns(frame, save):
    options = {"min_rating": 3, "split": "time"}
    expected = get_split_pairs(Dataset.from_frame(frame, **options))
    odd = frame.iloc[:, ::-1].set_axis(["When?", "Note", "user", "Wer"], axis=1)
    by_name = {"time_column": "when", "rating_column": "Note", "item_column": "user"}
    by_position = {"time_column": 1, "rating_column": "2", "item_column": 3, "user_column": 4}
    assert get_split_pairs(Dataset.from_frame(odd, **by_name, **options)) == expected
    assert get_split_pairs(Dataset.from_files(save(odd), **by_name, **options)) == expected
    assert (
        get_split_pairs(Dataset.from_files(save(odd, header=False), **by_position, **options))
        == expected
    )


def test_chosen_names_find_a_header_of_words_below_a_title(tmp_path):
    (tmp_path / "links").write_text("Who follows whom\nstar;fan\nann;bob\n")
    graph = read_graph(tmp_path / "links", source_column="Fan", target_column="Star")
    assert (graph.user_ids, get_entries(graph.social)) == (["ann", "bob"], [(1, 0)])


def test_index_tensors_and_undirected_links(frame):
    index, links = torch.tensor(frame[["user", "item"]].to_numpy().T), np.array([[0, 1], [1, 3]])
    data = Dataset.from_sparse(index, social=links, undirected=True)
    assert data.user_ids == [str(n) for n in range(frame.user.max() + 1)]
    assert set.union(*get_split_pairs(data)) == get_frame_pairs(frame)
    assert get_entries(data.social) == [(0, 1), (1, 0), (1, 3), (3, 1)]
    for bad, options, message in [
        (index.T, {}, r"2 x E .* shape \(500, 2\)"),
        (index.float(), {}, "integer indices"),
        (index - 1, {}, "negative index -1"),
        (index * 10**9, {}, "rows or columns empty"),
        (index, {"min_rating": 1}, "found no ratings"),
        (index, {"split": "time"}, "found no times"),
        (index, {"user_column": 2}, "does not apply"),
        (index, {"layout": "lists"}, "only to files"),
    ]:
        with pytest.raises(DataError, match=message):
            Dataset.from_sparse(bad, **options)


HEADER = "user,item,rating,date\n1,1,4,2024-01-31\n"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (HEADER, {"layout": "table"}, "layout must be one of"),
        (HEADER, {"k_core": 0}, "k_core must be positive"),
        (HEADER, {"k_core": "5"}, "k_core must be of type int"),
        (HEADER, {"min_rating": float("nan")}, "must be a finite number"),
        (HEADER, {"user_column": "usr"}, r"no column 'usr' among \['user'"),
        (HEADER, {"user_column": 0}, "a position from 1 to 4"),
        (HEADER, {"user_column": 1, "item_column": "user"}, "chosen twice"),
        ("1,2\n", {"user_column": "who"}, "and no header"),
        (HEADER, {"min_rating": 5}, "every row is rated below 5"),
        (HEADER, {"k_core": 2}, "every row is outside the 2-core"),
        (HEADER, {"split": "per-user"}, "needs users with 3 or more"),
        (HEADER, {"split": "time"}, "every row has the same time"),
        ("1,2,9,4,1\n", {"min_rating": 1}, "pass --rating-column"),
        ("1,2,3\n1,3,4\n", {"split": "time"}, "pass --time-column"),
        ("user,item,rating\n1,2,\n", {"min_rating": 1}, "no row has a rating"),
        (HEADER + "1,2,inf,2024-02-01\n", {"min_rating": 1}, "line 3: the rating 'inf'"),
        (HEADER + '1,2,"1,234",2024-02-01\n', {"min_rating": 1}, "line 3: the rating '1,234'"),
        (HEADER + "1,2,4,01/02/2024\n", {"split": "time"}, "line 3: the time '01/02/2024'"),
        (HEADER + "1,2,4,\n", {}, "line 3: the time is missing.*--split random"),
        ("user,item,date\n1,1,01/02/2024\n1,2,02/01/2024\n", {}, "the day from the month"),
        ("user,item,date\n1,1,week 5 of 2024\n", {}, "line 2: the time .*--split random"),
    ],
)
def test_invalid_options_are_refused(tmp_path, text, options, message):
    (tmp_path / "main").write_text(text)
    with pytest.raises(DataError, match=message):
        Dataset.from_files(tmp_path / "main", **options)
