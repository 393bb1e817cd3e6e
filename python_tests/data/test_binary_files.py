"""Parquet, NumPy and pickle files give the same pairs as text, and a pickle runs no code."""

import collections
import decimal
import gzip
import io
import os
import pickle
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.sparse
from test_readers import read

from hyperrec_kernels.data import DataError, Dataset

USERS, ITEMS = [0, 0, 2], [1, 3, 0]
PAIRS = [("0", "1"), ("0", "3"), ("2", "0")]
MATRIX = scipy.sparse.coo_matrix(([4.0, 2.0, 5.0], (USERS, ITEMS)))
TABLE = np.c_[USERS, ITEMS, MATRIX.data]
LISTS = {0: [1, 3], 1: [], 2: [0]}


def serialize(save, *arguments, **named):
    buffer = io.BytesIO()
    save(buffer, *arguments, **named)
    return buffer.getvalue()


def parquet(**columns):
    return serialize(lambda file: pyarrow.parquet.write_table(pa.table(columns), file, 2))


def write_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("ratings.csv", "1,2\n")


def replace_arrays(matrix, **arrays):
    matrix = matrix.copy()
    vars(matrix).update({name: np.array(values) for name, values in arrays.items()})
    return matrix


class Call:
    """Unpickles as `function(*arguments)`, with `state` applied to the result."""

    def __init__(self, function, *arguments, state=None):
        self.recipe = (function, arguments, state)

    def __reduce__(self):
        return self.recipe


SAME_DATA = {
    "parquet": parquet(tags=[[1], [], [2]], item_id=ITEMS, user_id=USERS),
    "parquet categories": parquet(user=pa.array(list("002")).dictionary_encode(), item=ITEMS),
    "parquet floats": parquet(user=[0.0, -0.0, 2.0], item=[b"1", b"3", b"0"]),
    "parquet with an index": serialize(
        pd.DataFrame({"a": USERS, "b": ITEMS}, [5, 1, 2]).to_parquet
    ),
    "scipy npz": serialize(scipy.sparse.save_npz, MATRIX.tocsc()),
    "npz columns": serialize(np.savez_compressed, item=ITEMS, user=list("002")),
    "npz table": serialize(np.savez, TABLE),
    "npy table": serialize(np.save, TABLE.astype(">i4")),
    "npy index": serialize(np.save, [USERS, ITEMS]),
    "npy records": serialize(np.save, np.rec.fromarrays([ITEMS, USERS], names="item,user")),
    "npy lists": serialize(np.save, LISTS),
    "npy sets": serialize(
        np.save, collections.defaultdict(set, {np.int64(0): {np.int32(1), 3}, 2: {0}})
    ),
    "pickled arrays by user": pickle.dumps({0: np.array([1, 3]), 2: np.array([0])}),
    "pickled columns": pickle.dumps({"item": np.array(ITEMS), "user": USERS}),
    "pickled pairs": pickle.dumps(PAIRS),
    "pickled lists": pickle.dumps(list(LISTS.values())),
    "pickled sets, protocol 2": pickle.dumps({0: {1, 3}, 2: {np.int64(0)}}, 2),
    "pickled columns of lists": pickle.dumps({"user": [0, 2], "items": [[1, 3], [0]]}),
    "npy list of lists": serialize(np.save, np.array(list(LISTS.values()), object)),
    "parquet lists": parquet(user=list(LISTS), item_ids=list(LISTS.values())),
    "pickle with NumPy's private module name": pickle.dumps(TABLE, 2).replace(
        b"multiarray", b"_multiarray_umath"
    ),
    "pickled table": pickle.dumps(np.asfortranarray(TABLE)),
    "gzipped pickle": gzip.compress(pickle.dumps(MATRIX)),
}


@pytest.mark.parametrize("content", SAME_DATA.values(), ids=SAME_DATA)
def test_every_form_gives_the_same_pairs(tmp_path, content):
    assert sorted(read(tmp_path, content)[0]) == PAIRS


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("kind", ["coo_matrix", "csr_matrix", "csc_array"])
def test_pickled_matrices(tmp_path, kind, protocol):
    content = pickle.dumps(getattr(scipy.sparse, kind)(MATRIX), protocol)
    assert sorted(read(tmp_path, content)[0]) == PAIRS


def test_parquet_ids_come_back_unchanged(tmp_path):
    users, items = ["007", "7", " Zoë "], [10**19 + n for n in range(3)]
    for column in (pa.array(items, pa.uint64()), [decimal.Decimal(n) for n in items]):
        pairs = read(tmp_path, parquet(user=users, item=column))[0]
        assert pairs == list(zip(users, map(str, items), strict=True))


@pytest.mark.parametrize("wrap", [pickle.dumps, lambda x: serialize(np.save, {0: [x]})])
def test_a_pickle_runs_no_code(tmp_path, wrap):
    marker = tmp_path / "ran"
    with pytest.raises(DataError, match=r"holds '\w+\.mkdir', and only NumPy arrays"):
        read(tmp_path, wrap(Call(os.mkdir, str(marker))))
    assert not marker.exists()
    pickle.loads(pickle.dumps(Call(os.mkdir, str(marker))))
    assert marker.exists()


def array_with(shape, dtype, data):
    return Call(np.ndarray, 0, state=(1, shape, np.dtype(dtype), False, data))


REFUSED = {
    "pandas.*DataFrame": pickle.dumps(pd.DataFrame(TABLE)),
    "lil_matrix": pickle.dumps(MATRIX.tolil()),
    "holds a str that is no table": pickle.dumps("abc"),
    "cannot tell .* --layout": pickle.dumps([[0, 1, 4], [0, 3, 2], [2, 0, 5]]),
    "more data follows": pickle.dumps(MATRIX) * 2,
    "holds a str where a list": pickle.dumps({1: "abc"}),
    "neither whole numbers nor text": pickle.dumps({1: [(2, 4.5)]}),
    "OBJECT array": pickle.dumps(array_with((1, 2), "O", bytes(16))),
    "cannot reshape": pickle.dumps(array_with((10**9, 2), "i8", bytes(16))),
    "type 'c16' are not allowed": pickle.dumps(TABLE.astype(complex)),
    "indices must be <": pickle.dumps(replace_arrays(MATRIX.tocsr(), indices=[1, 3, 99])),
    "indices are not integers": pickle.dumps(replace_arrays(MATRIX.tocsr(), indices=[1, 2.5, 0])),
    "offsets decrease": pickle.dumps(replace_arrays(MATRIX.tocsr(), indptr=[0, 99, 99, 0])),
    "indices must be >=": serialize(
        scipy.sparse.save_npz, replace_arrays(MATRIX.tocsr(), indices=[-1] * 3)
    ),
    "rows or columns empty": pickle.dumps(scipy.sparse.coo_matrix(([1], ([0], [2**40])))),
    "holds NaN": pickle.dumps(MATRIX * np.nan),
    "Object arrays cannot be loaded": serialize(np.savez, lists=LISTS),
    "columns of one length": serialize(np.savez, train=TABLE, test=TABLE),
    "whole-number ids": serialize(np.save, TABLE / 4),
    "zip and .xlsx files are not supported": serialize(write_zip),
    "row 3: the item is missing": parquet(user=USERS, item=[1, 3, None]),
    "row 2: the user 1e.20 is too large for a float": parquet(user=[1, 1e20, 2], item=ITEMS),
    "user column holds list": parquet(item=ITEMS, user=[[1], [2], [3]]),
}


@pytest.mark.parametrize(("message", "content"), REFUSED.items(), ids=REFUSED)
def test_bad_files_are_refused_in_one_line(tmp_path, message, content):
    with pytest.raises(DataError, match=rf"data\.txt.*{message}") as caught:
        read(tmp_path, content)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("form", ["parquet", "scipy npz", "npy table", "npy sets", "pickled table"])
def test_a_file_cut_off_anywhere_is_refused(tmp_path, form):
    content = SAME_DATA[form]
    for length in range(8, len(content), len(content) // 20):
        with pytest.raises(DataError, match="cannot be read as"):
            read(tmp_path, content[:length])


@pytest.mark.parametrize(
    ("directory", "counts"),
    [
        ("lastfm-adagcl", (1892, 17_632, 64_983, 18_566, 9285)),
        ("yelp-sparse", (42_712, 26_822, 182_357, 13_025, 65_128)),
    ],
)
def test_public_pickles(real_data, directory, counts):
    train, valid, test = (
        real_data / directory / f"{part}Mat.pkl" for part in ("trn", "val", "tst")
    )
    data = Dataset.from_files(train, valid=valid, test=test)
    sizes = (len(part.values()) for part in (data.train, data.valid, data.test))
    assert (data.num_users, data.num_items, *sizes) == counts
