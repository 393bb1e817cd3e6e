"""The solidity scores of a trained SHT, and their plot."""

import csv
import io

import pytest
import torch
from small_runs import build_small_data, build_small_sht
from support import assert_near

import hyperrec_kernels as hk
from hyperrec_kernels.cli import main


def test_solidity_from_python_and_the_command_line(tmp_path, capsys):
    data, directory, plot = build_small_data(), str(tmp_path / "run"), tmp_path / "user.png"
    run = hk.fit(build_small_sht(data), data, out=directory)
    every = run.likeliest_noise(None)
    assert len(every) == len(data.train.values())
    users, _, items, scores = zip(*every, strict=True)
    assert list(scores) == sorted(scores)
    assert_near(run.solidity(users, items), torch.tensor(scores))

    assert main(["solidity", directory, "--user", "5", "-n", "2", "--plot", str(plot)]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [row["item"] for row in rows] == [edge.item for edge in every if edge.user == "5"][:2]
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert main(["solidity", directory, "--user", "5", "--plot", str(plot)]) == 1
    assert "already exists" in capsys.readouterr().err
    with pytest.raises(ValueError, match="only sht scores solidity"):
        hk.fit(hk.models.Popular(data.train), data).likeliest_noise()
    with pytest.raises(ValueError, match="as many users as items, got 1 and 2"):
        run.solidity(users[0], items[:2])
    with pytest.raises(ValueError, match="cannot compare items"):
        hk.fit(hk.models.Popular(data.train), data).similar_items(items[0])
