"""The serving commands keep every id exact, or stop before the first row."""

import csv
import io
import json
import sys

import pandas as pd
import pytest

import hyperrec_kernels as hk
from hyperrec_kernels.cli import main, output

UNSAFE_USER, UNSAFE_ITEM = "-9e1ONYQuAa", "\x1b[2J\x9b"


def parse_csv(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def print_ids(ids, style):
    options = output.OutputOptions(format="csv", ids=style)
    output.print_rows(["user", "rank", "item", "score"], [(x, 1, x, -0.5) for x in ids], options)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    users, items = ["007", "ann", "Zoë", UNSAFE_USER], [*"abcdefg", UNSAFE_ITEM]
    rows = [(user, items[(2 * n + k) % 8]) for n, user in enumerate(users) for k in range(4)]
    data = hk.Dataset.from_frame(pd.DataFrame(rows, columns=["user", "item"]))
    directory = tmp_path_factory.mktemp("output") / "run"
    hk.fit(hk.models.Popular(data.train), data, out=directory)
    return directory


@pytest.fixture
def recommend(run_directory, capsysbinary):
    def recommend(*arguments):
        status = main(["recommend", str(run_directory), *map(str, arguments)])
        stdout, messages = capsysbinary.readouterr()
        return status, stdout, messages.decode()

    return recommend


ORDINARY = ["42", "u1", "007", "1" * 20, "-5", "Zoë 李", "a, b", 'a "b"', "a@b.c", "'tis", "a\rb"]
FORMULAS = {
    "=1+1": "'=1+1",
    "+A1": "'+A1",
    "-1+A1": "'-1+A1",
    "@SUM(A1)": "'@SUM(A1)",
    " =A1": "' =A1",
    "\t=A1": "'\t'=A1",
    "a;=A1": "a;'=A1",
    "'=1+1": "''=1+1",
    "\x1b]0;a\x07\x9b": r"\x1b]0;a\x07\x9b",
}


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("safe", {label: label for label in ORDINARY} | FORMULAS),
        (None, {label: label for label in ORDINARY}),
        ("raw", {label: label for label in [*ORDINARY, *FORMULAS]}),
        (
            "spreadsheet",
            {
                "007": '="007"',
                "\x1b": r'="\x1b"',
                '"&A1&"': '="""&A1&"""',
                "a;=A1": "a;'=A1",
                "=" * 256: "'" + "=" * 256,
            },
        ),
    ],
)
def test_ids_in_csv(capsys, style, expected):
    print_ids(expected, style)
    header, *rows = parse_csv(capsys.readouterr().out)
    assert header[0] == "\ufeff" * (style == "spreadsheet") + "user"
    assert rows == [[cell, "1", cell, "-0.5"] for cell in expected.values()]


@pytest.mark.parametrize("label", FORMULAS)
def test_an_unsafe_id_stops_csv_before_the_first_row(capsys, label):
    with pytest.raises(ValueError, match=r"--format jsonl.*parquet.*raw.*spreadsheet.*safe"):
        print_ids([*ORDINARY, label], None)
    assert not capsys.readouterr().out


def test_only_ids_in_the_output_stop_it(recommend, tmp_path):
    for arguments in ([], ["--user", "007"], ["--user", "=A1", "--unknown", "popular"]):
        status, stdout, messages = recommend(*arguments)
        assert (status, stdout) == (1, b"")
        assert messages.strip().isprintable()
    (tmp_path / "users").write_text("007 \n")
    (tmp_path / "items").write_text("e\t\n f \n")
    stdout = recommend("--users", tmp_path / "users", "--candidates", tmp_path / "items")[1]
    assert {(row[0], row[2]) for row in parse_csv(stdout.decode())[1:]} == {
        ("007", "e"),
        ("007", "f"),
    }


def test_json_lines_and_parquet_keep_every_id(recommend, run_directory, monkeypatch):
    monkeypatch.setattr(output, "_PARQUET_BATCH_ROWS", 3)
    expected = [row._asdict() for row in hk.load(run_directory).recommend()]
    assert {UNSAFE_USER, UNSAFE_ITEM} < {value for row in expected for value in row.values()}
    lines = recommend("--format", "jsonl")[1].decode().splitlines()
    assert all(map(str.isprintable, lines))
    assert list(map(json.loads, lines)) == expected
    table = pd.read_parquet(io.BytesIO(recommend("--format", "parquet")[1]))
    assert table.to_dict("records") == expected
    assert "applies only to CSV" in recommend("--format", "jsonl", "--ids", "safe")[2]


def test_a_terminal_gets_no_control_character(recommend, monkeypatch):
    assert UNSAFE_ITEM in recommend("--ids", "raw")[1].decode()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert r"\x1b[2J\x9b" in recommend("--ids", "raw")[1].decode()
    assert recommend("--format", "parquet")[:2] == (1, b"")
