"""Each file format gives the right pairs, or an error that names the cause."""

import csv
import gzip
import io
import json

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from hyperrec_kernels.data import DataError
from hyperrec_kernels.data.readers import fields
from hyperrec_kernels.data.readers.columns import INTERACTIONS, LINKS
from hyperrec_kernels.data.readers.files import read_files

CLEAN = "user,item,rating\n1,007,4.5\n1,7,3\n2,007,2\n"
BODY = CLEAN.partition("\n")[2]
PAIRS = [("1", "007"), ("1", "7"), ("2", "007")]
NUMBERED = "".join(f"{n % 3}\t{n}\n" for n in range(20))


@pytest.fixture(autouse=True, params=[2**20, 8], ids=["one block", "many blocks"])
def block_size(request, monkeypatch):
    monkeypatch.setattr(fields, "_BLOCK_CHARACTERS", request.param)


def read(directory, content, roles=INTERACTIONS, **options):
    path = directory / "data.txt"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    pairs = read_files(path, roles, **options)
    left, right = ([ids.labels[code] for code in ids.codes] for ids in (pairs.left, pairs.right))
    return list(zip(left, right, strict=True)), " ".join(pairs.report.notes)


def matlab(**variables):
    buffer = io.BytesIO()
    scipy.io.savemat(buffer, variables)
    return buffer.getvalue()


@pytest.mark.parametrize("separator", [",", ", ", ";", "\t", "|", " ", "   ", "::"])
@pytest.mark.parametrize("text", [CLEAN, BODY], ids=["header", "bare"])
def test_separators(tmp_path, text, separator):
    assert read(tmp_path, text.replace(",", separator))[0] == PAIRS


SAME_DATA = {
    "bom": "\ufeff" + BODY,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "no final newline": CLEAN.strip(),
    "blank rows": CLEAN.replace("\n", "\n\n  \n,,\n"),
    "comments": '# a 12" record\n' + CLEAN.replace("1,7", "# checked\n1,7"),
    "percent comments": "% bip unweighted\n% 3 2 2\n" + BODY,
    "commented header without a space": "#item,user\n007,1\n7,1\n007,2\n",
    "row number column": "#,user,item\n1,1,007\n2,1,7\n3,2,007\n",
    "padded comment": CLEAN.replace("1,7", "# checked,,\n1,7"),
    "comments between spaces": "#made by hand\n1 007\n# checked\n1 7\n#seen by Ann\n2 007\n",
    "title": "User and item export\n\n" + CLEAN,
    "padded title": "Ratings,,\n" + CLEAN,
    "excel separator line": "sep=,\n" + CLEAN,
    "header case": "User ID , ITEM_ID,Rating\n" + BODY,
    "unknown header": "who,what,stars\n" + BODY,
    "recbole": "item_id:token\tuser_id:token\n007\t1\n7\t1\n007\t2\n",
    "commented header": "# item user\n007 1\n7 1\n007 2\n",
    "index column": ",who,what\n0,1,007\n1,1,7\n2,2,007\n",
    "likeliest name": "user,location_id,item\n1,5,007\n1,5,7\n2,5,007\n",
    "quoted": '"user","item"\n"1","007"\n"1","7"\n"2","007"\n',
    "quoted review": 'review,user,item\n"a, ""b""\nc",1,007\n,1,7\n"d",2,007\n',
    "empty first column": ",1,007\n,1,7\n,2,007\n",
    "decimal comma": "1;007;4,5\n1;7;3,0\n2;007;2,0\n",
    "gap in first rating": BODY.replace("4.5", "n/a"),
    "total row": CLEAN + "Total,,9.5\n",
    "short total row": BODY + "Grand total:,3\n",
    "separator line with no header": "sep=,\n" + BODY,
    "missing user among numbers": CLEAN + "NA,9,1\n#N/A,8,1\n",
    "null user": CLEAN + "NULL,9,1\n",
    "json lines": '{"item": "007", "user": 1}\n\n{"user": 1, "item": "7"}\n'
    '{"user": 2, "item": "007", "note": [1]}',
    "json lines of mixed types": '\ufeff{"user": 1, "item": "007"}\r\n{"user": "1", "item": 7}\r\n'
    '{"user": 2.0, "item": "007"}\r\n',
    "nested json lines": "".join(
        json.dumps({"user": {"id": user, "age": 9}, "item": {"id": item}}) + "\n"
        for user, item in PAIRS
    ),
    "json lines with half a surrogate pair": "".join(
        json.dumps({"user": user, "item": item, "text": "\ud83d"}) + "\n" for user, item in PAIRS
    ),
    "json records": json.dumps([{"user": user, "item": item} for user, item in PAIRS], indent=1),
    "json lists": '{"1": ["007", 7], "2": ["007"]}',
    "lists": "1 007 7\n2 007\n3\n",
}


@pytest.mark.parametrize("content", SAME_DATA.values(), ids=SAME_DATA)
def test_common_file_variants(tmp_path, content):
    assert read(tmp_path, content)[0] == PAIRS


@pytest.mark.parametrize("header", ["", "user,item\n", "# comment\n"])
@pytest.mark.parametrize("separator", [",", " ", "\t"])
@pytest.mark.parametrize("users", ["#1fan ann bob", "ann #1fan bob", "#a #b #c", "%20 ann #"])
def test_an_id_may_start_with_a_comment_marker(tmp_path, header, separator, users):
    rows = [(user, str(n)) for user in users.split() for n in range(2)]
    if separator != ",":  # before whitespace, a bare # starts a comment
        rows = [row for row in rows if row[0] != "#"]
    text = header + "".join(f"{user},{item}\n" for user, item in rows)
    assert read(tmp_path, text.replace(",", separator))[0] == rows


@pytest.mark.parametrize("item", ["a\n\nb", "a\n# b, c\n#d\n,,\n  e", "a \n b"])
def test_a_quoted_field_keeps_all_of_its_lines(tmp_path, item):
    pairs, notes = read(tmp_path, f'user,item\n1,"{item}"\n\n# a "comment\n2,x\n')
    assert pairs == [("1", item), ("2", "x")]
    assert "skipped 1 line starting with #" in notes


def test_a_quote_alone_on_its_line_opens_a_field(tmp_path):
    assert read(tmp_path, 'note,user,item\n"\nlate",1,007\n')[0] == [("1", "007")]


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("last_row", [2, 7])
def test_stray_quotes_are_refused_with_both_lines(tmp_path, position, last_row):
    rows = [[f"u{n // 3}", f"i{n}", "ten inch"] for n in range(9)]
    rows[1][position] = '"' + rows[1][position]
    rows[last_row][position] += '"'
    with pytest.raises(DataError, match=f"line 3: a quote opens .* on line {last_row + 2}"):
        read(tmp_path, "\n".join(["user,item,note", *map(",".join, rows)]))


def test_prose_with_commas_and_line_breaks_is_one_field(tmp_path):
    text = 'user,item,review\nann,tea,fine\nbob,jam,"good\nwell, sweet, cheap"\n'
    assert read(tmp_path, text)[0] == [("ann", "tea"), ("bob", "jam")]


@pytest.mark.parametrize(
    ("text", "roles"),
    [
        ("user2,user1\nuser3,user4\nuser5,user6\n", LINKS),
        ("follower,friend\nann,friend\nfollower,bob\n", LINKS),
        ("ann,video\nbob,video\nann,radio\n", INTERACTIONS),
    ],
)
def test_a_first_row_that_resembles_the_others_is_data(tmp_path, text, roles):
    assert read(tmp_path, text, roles)[0] == [tuple(line.split(",")) for line in text.split()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_is_decoded_as_excel_saves_it(tmp_path, encoding):
    text = "user\titem\r\nZoë\tcafé 5 €\r\n"
    assert read(tmp_path, text.encode(encoding))[0] == [("Zoë", "café 5 €")]


def test_a_word_among_the_node_numbers_of_an_edge_list_must_be_quoted(tmp_path):
    with pytest.raises(DataError, match="line 23: the target '152oo' is not a whole number"):
        read(tmp_path, "# c\n\n" + NUMBERED + "1\t152oo\n", LINKS)
    assert read(tmp_path, NUMBERED + '1\t"152oo"\n', LINKS)[0][-1] == ("1", "152oo")


def test_a_user_with_several_rows_may_be_named_total(tmp_path):
    assert read(tmp_path, CLEAN + "total,1,1\ntotal,2,1\n")[0][3:] == [
        ("total", "1"),
        ("total", "2"),
    ]


def test_a_tab_separated_file_may_have_literal_quotes(tmp_path):
    values = {
        '"big" band': '"big" band',
        '"a" or "b"': '"a" or "b"',
        '"open': '"open',
        '"x ""y"""': 'x "y"',
    }
    text = "user\titem\n" + "".join(f"1\t{value}\n" for value in values)
    assert read(tmp_path, text)[0] == [("1", value) for value in values.values()]


def test_ids_are_text(tmp_path):
    ids = ["007", "7", "NA", "null", "Zoë Ng", "饭袋", "12345678901234567890", '12" single']
    text = "user\titem\n" + "".join(f"{name}\t{name}\n" for name in ids)
    assert read(tmp_path, text)[0] == list(zip(ids, ids, strict=True))


ID = st.text('ab é,;"\t', max_size=5).map(lambda middle: f"x{middle}y")


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    rows=st.lists(st.tuples(ID, ID), min_size=1, max_size=6),
    separator=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_reads_what_the_csv_module_writes(tmp_path_factory, rows, separator, quoting):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, quoting=quoting).writerows([("user", "item"), *rows])
    assert read(tmp_path_factory.mktemp("csv"), buffer.getvalue())[0] == rows


@pytest.mark.parametrize(
    "header", ["target,source", "friendID,userID", "trustee,truster", "user_id,follower_id"]
)
def test_link_direction_follows_the_header(tmp_path, header):
    assert read(tmp_path, f"{header}\n1,2\n", LINKS)[0] == [("2", "1")]


def test_layout_settles_an_ambiguous_file(tmp_path):
    text = "1 5 3\n2 6 4\n"
    assert read(tmp_path, text, layout="pairs")[0] == [("1", "5"), ("2", "6")]
    assert read(tmp_path, text, layout="lists")[0] == [tuple(p) for p in ("15", "13", "26", "24")]
    assert read(tmp_path, BODY, hint="lists")[0] == PAIRS
    assert read(tmp_path, "1,007,7\n2,007,\n", layout="lists")[0] == PAIRS


def test_matlab_table_and_sparse_matrix_number_alike(tmp_path):
    expected = [("1", "3"), ("2", "1")]
    matrix = scipy.sparse.csc_matrix(([1.0, 1.0], ([0, 1], [2, 0])))
    assert read(tmp_path, matlab(rating=np.array([[1, 3, 4.5], [2, 1, 2]])))[0] == expected
    assert sorted(read(tmp_path, matlab(Problem={"name": "x", "A": matrix}))[0]) == expected


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (CLEAN, "ignored 1 column"),
        (CLEAN + "#checked\n", "skipped 1 line starting with #"),
        ("Ratings\n" + CLEAN, "skipped 1 line above the header"),
        ("who,what\n1,2\n", "read column 'who' as the user and 'what' as the item"),
        ("ann,tea\nbob,jam\n", "found no header, so read 'ann,tea' as data"),
        ("user,item\nann,1\nAnn,1\n", "differ only in letter case"),
        ("user,item\n1,2.0\n", "decimals like '2.0'"),
        (NUMBERED + "1\t85123A\n", "line 21: kept 1 item id like '85123A' among numbers"),
        ("1,2\n", "read column 1 as the user and 2 as the item"),
        (SAME_DATA["lists"], "read each line as a user and its items"),
        (SAME_DATA["total row"], "dropped 1 total row"),
        ("user,item\nZoë,1\n".encode("cp1252"), "read as windows-1252"),
        ("1,2\n１,2\n", "kept 1 user id like '１' among numbers"),
        (BODY.replace("\n", ",\n"), "ignored 1 column"),
        (SAME_DATA["lists"], "dropped 1 line with an empty list"),
    ],
)
def test_guesses_and_omissions_are_noted(tmp_path, content, note):
    assert note in read(tmp_path, content)[1]


REFUSED = {
    "is empty": b"",
    "only blank lines": "# nothing\n\n",
    "a header and no rows": "user,item\n",
    "line 1: found only one column": "1\n2\n",
    "no user column": "item,rating\n1,5\n",
    "line 1: 'Sales,,' is neither a header nor two ids": "Sales,,\n" + BODY,
    "line 5: has 1 field where 3": CLEAN + "3\n",
    "line 4: has 4 fields where 3": BODY + "3,4,5,6\n",
    "line 5: the item is missing": CLEAN + "3,,9.5\n",
    "line 6: the item is missing": CLEAN + "3,4,5\n3,nan,1\n",
    "line 4: the item is missing": 'user,item\n1,"a\nb"\n2,\n',
    "line 5: the header appears again": CLEAN + CLEAN,
    "line 1: this could be data": BODY + CLEAN,
    "line 3: a quote does not close": 'user,item\n1,a\n1,"b\n2,c\n',
    "line 2: a quote does not close": 'user,item\n1,"a"b"c"\n',
    "line 2: the item '9.78E.12' was rounded": "user,item\n1,9.78E+12\n",
    "line 2: the user '1.2345678901234568e.18' was rounded": "user,item\n1.2345678901234568e+18,a",
    "line 2: the user '1234567890123456768.0' was rounded": "user,item\n1234567890123456768.0,a",
    "line 1: names few of the columns": "Details,Values,,,\nuser,a,b,c,d\nx,1,0,0,2\ny,0,3,0,0\n",
    "line 5: could be a comment or a row": CLEAN + "# 1 fan,5,1\n",
    "line 1: cannot tell .* --layout": "1 5 3\n2 6 4\n",
    "line 2: cannot tell .* --layout": "1 5\n2 6 4\n3 7\n",
    "either ',' or ';'": "a,b;c\nd,e;f\n",
    "line 2: holds a NUL": "1,2\n1\0,3\n",
    "gzip data is cut off": gzip.compress(CLEAN.encode())[:-12],
    "gzip data is damaged": gzip.compress(CLEAN.encode())[:-8] + bytes(8),
    "line 1502: is not valid JSON": '{"user": 1, "item": 2}\n' * 1500 + '\n{"user": 1, "it',
    "line 3: is not valid JSON": '[\n{"user": 1, "item": 2},\n{"user" 1}]',
    "line 3: the item is missing": '{"user": 1, "item": 2}\n\n{"user": 1}\n',
    "line 2: expected an object": '{"user": 1, "item": 2}\n[1, 2]\n',
    "one object of objects": '{"user": {"0": 1}, "item": {"0": 2}}',
    "cannot be read as a MATLAB file": matlab(a=np.ones((9, 2)))[:-20],
    "save exactly one": matlab(a=np.ones((2, 2)), b=np.ones((2, 2))),
    "save it as sparse": matlab(a=np.arange(1600).reshape(40, 40)),
}


@pytest.mark.parametrize(("message", "content"), REFUSED.items(), ids=REFUSED)
def test_bad_files_are_refused_in_one_line(tmp_path, message, content):
    with pytest.raises(DataError, match=rf"data\.txt.*{message}") as caught:
        read(tmp_path, content)
    assert "\n" not in str(caught.value)


def test_missing_file_and_directory(tmp_path):
    with pytest.raises(DataError, match=r"absent\.csv: No such file"):
        read_files(tmp_path / "absent.csv", INTERACTIONS)
    with pytest.raises(DataError, match="has no file with rows"):
        read_files(tmp_path, INTERACTIONS)
