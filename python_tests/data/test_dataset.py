"""Id maps, splits, links and the built-in data set."""

import random
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from hyperrec_kernels.data import DataError, Dataset, read_graph, synthetic
from hyperrec_kernels.sparse.csr import build_csr_tensor

ROWS = [(f"u{user}", f"i{(user + step) % 25}") for user in range(20) for step in range(5)]


@pytest.fixture
def write(tmp_path):
    def write(name, rows, header="user,item"):
        path = tmp_path / name
        path.write_text("\n".join([header, *map(",".join, rows)]))
        return path

    return write


def get_entries(matrix):
    return [tuple(entry) for entry in matrix.to_sparse_coo().indices().T.tolist()]


def get_id_pairs(data, part):
    return {(data.user_ids[user], data.item_ids[item]) for user, item in get_entries(part)}


def get_split_pairs(data):
    return [get_id_pairs(data, part) for part in (data.train, data.valid, data.test)]


def get_split_sizes(*matrices):
    return [len(matrix.values()) for matrix in matrices]


def as_scipy(matrix):
    arrays = (matrix.values(), matrix.col_indices(), matrix.crow_indices())
    return scipy.sparse.csr_matrix(tuple(a.numpy() for a in arrays), tuple(matrix.shape))


def torch_csr(dense):
    matrix = scipy.sparse.csr_array(dense)
    return build_csr_tensor(
        *map(torch.tensor, (matrix.indptr, matrix.indices, matrix.data)), dense.shape
    )


def test_default_split_partitions_the_interactions(write):
    data = Dataset.from_files(write("main", ROWS + ROWS[:3]))
    assert get_split_sizes(data.train, data.valid, data.test) == [80, 10, 10]
    assert set.union(*get_split_pairs(data)) == set(ROWS)
    assert data.user_ids == [f"u{n}" for n in range(20)]
    assert (data.valid_is_from_main, data.test_is_from_main, data.social) == (True, True, None)
    assert data.notes[0].endswith("merged 3 duplicates.")
    for part in (data.train, data.valid, data.test):
        assert part.shape == (data.num_users, data.num_items) == (20, 24)
        assert part.crow_indices().dtype == part.col_indices().dtype == torch.int64
        assert part.dtype == torch.float32
        assert (part.values() == 1).all()
        assert as_scipy(part).has_canonical_format


def test_split_depends_on_the_seed_and_not_on_row_order(write):
    data = Dataset.from_files(write("main", ROWS))
    shuffled = write("shuffled", random.Random(0).sample(ROWS, len(ROWS)))
    assert get_split_pairs(Dataset.from_files(shuffled)) == get_split_pairs(data)
    assert get_split_pairs(Dataset.from_files(shuffled, seed=1)) != get_split_pairs(data)


def test_nothing_else_depends_on_the_test_file(write):
    main = write("main", ROWS)
    plain = Dataset.from_files(main, test=write("a", [("u0", "i9")]))
    rows = [("u1", "i9"), ("a", "i0"), ("u2", "b"), ROWS[0]]
    data = Dataset.from_files(main, test=write("b", rows))
    assert (data.user_ids, data.item_ids) == (plain.user_ids, plain.item_ids)
    assert get_entries(data.train) == get_entries(plain.train)
    assert get_entries(data.valid) == get_entries(plain.valid)
    assert get_split_sizes(data.train, data.valid) == [90, 10]
    assert (data.valid_is_from_main, data.test_is_from_main) == (True, False)
    assert data.test.shape == (21, 25)
    assert get_entries(data.test) == [(1, 9), (2, 24), (20, 0)]
    assert "dropped 1 interaction also in the training data" in data.notes[0]
    assert "kept 2 interactions whose user or item is not" in data.notes[1]


def test_split_none_holds_nothing_out(write):
    rows = [(*row, f"2020-01-{1 + index % 28:02}") for index, row in enumerate(ROWS[:7])]
    main = write("main", rows, "user,item,date")
    data = Dataset.from_files(main, split="none")
    assert get_split_pairs(data) == [set(ROWS[:7]), set(), set()]
    assert data.valid.shape == data.test.shape == data.train.shape
    assert not (data.has_validation or data.valid_is_from_main or data.test_is_from_main)
    data = Dataset.from_files(main, valid=write("valid", [("u1", "i0")]), split="none")
    assert get_split_pairs(data) == [set(ROWS[:7]), {("u1", "i0")}, set()]
    assert data.has_validation


def test_given_validation(write):
    main, rows = write("main", ROWS), [("u0", "i9"), ("new", "i1")]
    valid = write("valid", [*rows, ROWS[0]])
    data = Dataset.from_files(main, valid=valid)
    assert get_id_pairs(data, data.valid) == set(rows)
    assert data.valid.shape == data.train.shape == (21, 24)
    assert get_split_sizes(data.train, data.test) == [90, 10]
    assert (data.valid_is_from_main, data.test_is_from_main) == (False, True)
    data = Dataset.from_files(main, valid=valid, test=write("test", [("u0", "i9"), ("u1", "i9")]))
    assert get_split_pairs(data) == [set(ROWS), set(rows), {("u1", "i9")}]
    assert "dropped 1 interaction also in the validation data" in data.notes[-1]


def test_ambiguous_test_file_takes_the_main_file_s_layout(tmp_path):
    (tmp_path / "train").write_text("0 0 1 2 3 4\n1 0 1 5\n2 2 3 4 5\n")
    (tmp_path / "test").write_text("1 2 3\n2 0 1\n")
    data = Dataset.from_files(tmp_path / "train", test=tmp_path / "test")
    assert get_entries(data.test) == [(1, 2), (1, 3), (2, 0), (2, 1)]


def test_links(write):
    rows = [("u1", "u0"), ("u1", "u0"), ("u2", "u2"), ("u3", "guest")]
    main, social = write("main", ROWS), write("social", rows, "source,target")
    data = Dataset.from_files(main, social=social, drop_social_only=True)
    assert data.social.shape == (20, 20)
    assert get_entries(data.social) == [(1, 0)]
    assert [note.removeprefix(f"{social}: ") for note in data.notes] == [
        "dropped 1 user known only from the links.",
        "dropped 1 link with a user known only there.",
        "dropped 1 self-link.",
        "merged 1 duplicate.",
    ]
    graph = read_graph(social, main)
    assert graph.user_ids == [*data.user_ids, "guest"]
    assert get_entries(graph.social) == [(1, 0), (3, 20)]
    assert (graph.interactions.shape, get_split_sizes(graph.interactions)) == ((21, 24), [100])
    assert read_graph(social).interactions is None


def test_users_known_only_from_the_links_are_appended(write):
    rows = [("u1", "u0"), ("b", "u3"), ("u3", "a"), ("a", "b"), ("alone", "alone"), ("low", "u0")]
    ratings = [(*row, "5") for row in ROWS] + [("low", ROWS[0][1], "-1")]
    files = {"path": write("main", ratings, "user,item,rating")}
    plain, files["social"] = Dataset.from_files(**files), write("social", rows, "source,target")
    data = Dataset.from_files(**files)
    assert data.user_ids == [*plain.user_ids, "a", "b"]
    assert data.filtered_user_ids == ["low"]
    assert get_entries(data.social) == [(1, 0), (3, 20), (20, 21), (21, 3)]
    assert get_split_pairs(data) == get_split_pairs(plain)
    assert f"{files['social']}: kept 2 users known only from the links." in data.notes
    assert Dataset.from_files(**files, k_core=1).user_ids == plain.user_ids
    data = Dataset.from_files(**files, test=write("test", [("b", ROWS[0][1])]))
    assert (data.test.shape, get_entries(data.test)[0][0]) == (data.train.shape, 21)


@pytest.mark.parametrize(
    ("argument", "rows", "message"),
    [
        ("path", ROWS[:9], "9 interactions cannot be split"),
        ("test", ROWS[:9], "every interaction is also in the training"),
        ("valid", [("0", "9")], "no interaction has both its user and its item"),
        ("social", [("0", "1")], "no link joins two different users"),
    ],
)
def test_unusable_data(write, argument, rows, message):
    arguments = {"path": write("main", ROWS), argument: write("bad", rows)}
    with pytest.raises(DataError, match=f"bad: {message}"):
        Dataset.from_files(**arguments)


def test_frame_equals_file(write):
    frame = pd.DataFrame(ROWS, columns=["UserId", "ItemId"]).iloc[:, ::-1].astype("category")
    data = Dataset.from_frame(frame, social=pd.DataFrame([("u2", "u1")]))
    assert get_split_pairs(data) == get_split_pairs(Dataset.from_files(write("main", ROWS)))
    assert get_entries(data.social) == [(2, 1)]


def test_frame_ids_become_text():
    frame = pd.DataFrame({"user": [7, "7", "007", 10**20] * 3, "item": np.arange(12.0)})
    data = Dataset.from_frame(frame)
    assert data.user_ids == ["7", "007", str(10**20)]
    assert data.item_ids == [str(n) for n in range(12)]
    frame.loc[5, "item"] = np.nan
    with pytest.raises(DataError, match="row 5: the item is missing"):
        Dataset.from_frame(frame)
    with pytest.raises(DataError, match="holds no interactions"):
        Dataset.from_frame(frame[:0])


@pytest.mark.parametrize(
    "sparse", [scipy.sparse.csc_array, lambda a: torch.tensor(a).to_sparse(), torch_csr]
)
def test_sparse_matrices_keep_their_positions(sparse):
    dense = np.random.default_rng(0).integers(0, 3, (12, 15))
    dense[[3, -1]] = 0
    data = Dataset.from_sparse(sparse(dense), social=sparse(np.eye(12, k=1)))
    assert data.user_ids == [str(n) for n in range(12)]
    total = sum(as_scipy(part) for part in (data.train, data.valid, data.test))
    np.testing.assert_array_equal(total.toarray(), dense > 0)
    assert get_entries(data.social) == [(n, n + 1) for n in range(11)]
    with pytest.raises(DataError, match="expected users x users"):
        Dataset.from_sparse(sparse(dense), social=sparse(dense))
    with pytest.raises(DataError, match="sparse matrix, got ndarray"):
        Dataset.from_sparse(dense)


def test_stored_zeros_are_not_interactions():
    data = Dataset.from_sparse(scipy.sparse.coo_array((range(11), (range(11), range(11)))))
    assert ("0", "0") not in set.union(*get_split_pairs(data))
    assert data.notes[0] == "matrix: dropped 1 stored zero."


def test_synthetic_is_seeded_skewed_and_clustered():
    data = synthetic()
    assert (data.num_users, data.num_items, data.notes) == (2000, 3000, [])
    assert 58_000 < sum(get_split_sizes(data.train, data.valid, data.test)) < 62_000
    assert (
        get_entries(synthetic().train) == get_entries(data.train) != get_entries(synthetic(1).train)
    )
    for matrix in (as_scipy(data.train), as_scipy(data.social)):
        rows, columns = matrix.nonzero()
        assert np.mean(rows % 20 == columns % 20) > 0.6
        assert matrix.getnnz(axis=0).max() > 5 * np.median(matrix.getnnz(axis=0))


def test_synthetic_holds_all_ten_motifs():
    data = synthetic()
    links, bought = as_scipy(data.social), as_scipy(data.train)
    both = links.multiply(links.T)
    one = links - both
    shared = bought @ bought.T
    closed_paths = [
        (one @ one, one.T),
        (both @ one, one.T),
        (both @ both, one),
        (both @ both, both),
        (one @ one, one),
        (one.T @ one, both),
        (one @ one.T, both),
        (shared, both),
        (shared, one),
    ]
    assert all(paths.multiply(closing).sum() > 0 for paths, closing in closed_paths)
    assert shared.nnz > 2 * links.nnz + data.num_users


def test_import_loads_no_parser():
    check = (
        "import sys, hyperrec_kernels.data; print({'scipy', 'pandas', 'pyarrow'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("main", "social", "counts"),
    [
        ("filmtrust/ratings.txt", "trust.txt", (1642, 2071, 35_494, 1853)),
        ("lastfm/user_artists.dat", "user_friends.dat", (1892, 17_632, 92_834, 25_434)),
        ("lastfm-recbole/lastfm.inter", "lastfm.net", (1892, 17_632, 92_834, 25_434)),
        ("ciao/rating.mat", "trustnetwork.mat", (7375, 105_114, 282_650, 111_781)),
        ("yelp-social/ratings.csv.gz", "trust.csv.gz", (19_539, 22_228, 450_884, 727_384)),
        ("gowalla/train.txt", None, (29_858, 40_981, 810_128, None)),
        ("movietweetings/ratings.dat", None, (3794, 3096, 10_000, None)),
    ],
)
def test_public_data_sets(real_data, main, social, counts):
    data = Dataset.from_files(
        real_data / main, social=social and (real_data / main).with_name(social)
    )
    total = sum(get_split_sizes(data.train, data.valid, data.test))
    assert (
        data.num_users,
        data.num_items,
        total,
        social and get_split_sizes(data.social)[0],
    ) == counts


def test_gowalla_s_published_split(real_data):
    data = Dataset.from_files(real_data / "gowalla/train.txt", test=real_data / "gowalla/test.txt")
    assert (sum(get_split_sizes(data.train, data.valid)), *get_split_sizes(data.test)) == (
        810_128,
        217_242,
    )


@pytest.mark.parametrize(
    ("name", "triangles"),
    [
        ("graphs/Wiki-Vote.txt", 608_389),
        ("graphs/email-Eu-core.txt.gz", 105_461),
        ("graphs/soc-Epinions1.mat", 1_624_481),
        ("ciao/trustnetwork.mat", 359_867),
        ("filmtrust/trust.txt", 749),
        ("lastfm/user_friends.dat", 19_690),
    ],
)
def test_public_graphs_have_their_known_triangles(real_data, name, triangles):
    links = as_scipy(read_graph(real_data / name).social)
    upper = scipy.sparse.triu(links + links.T > 0, format="csr").astype(np.int64)
    assert (upper @ upper).multiply(upper).sum() == triangles


@pytest.mark.parametrize(
    ("name", "message"), [("bad-token.txt", "line 15: .*'152oo'"), ("truncated.txt.gz", "cut off")]
)
def test_damaged_public_files(real_data, name, message):
    with pytest.raises(DataError, match=message):
        read_graph(real_data / "damaged" / name)


@pytest.mark.parametrize(
    ("values", "has_note"), [([2.0, 2.0, 2.0], False), ([1.0, 2.0, 5.0], True)]
)
def test_a_matrix_with_unequal_values_notes_that_they_are_not_weights(values, has_note):
    notes = Dataset.from_sparse(torch.tensor(values * 4).diag().to_sparse()).notes
    assert any("only filter entries" in note for note in notes) == has_note
