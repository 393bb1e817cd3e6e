import dataclasses
import re
import shlex
from pathlib import Path

import pytest
import torch

import hyperrec_kernels as hk
from hyperrec_kernels.cli import main

ROOT = Path(__file__).parents[1]


def python_blocks(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    return blocks


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/ops.md", "docs/lorentz.md", "docs/training.md", "docs/evaluation.md"],
)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"hk": hk, "torch": torch, "dataclasses": dataclasses}
    for block in python_blocks(page):
        exec(block, names)
    assert all(x.isfinite().all() for x in names.values() if torch.is_tensor(x) and not x.is_sparse)


@pytest.mark.parametrize("block", python_blocks("docs/migrating.md"), ids=lambda _: "example")
def test_each_migration_stands_alone_and_gives_the_same_answer(block):
    if "geoopt" in block:
        pytest.importorskip("geoopt")
    if "torch_geometric" in block:
        pytest.importorskip("torch_geometric")
    assert "assert" in block.splitlines()[-1]
    exec(block, {"hk": hk, "torch": torch})


def test_the_tutorial_and_the_serving_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = "".join((ROOT / "docs" / page).read_text() for page in ("tutorial.md", "serving.md"))
    names, printed = {}, ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, names)
        elif language == "toml":
            Path(block.split()[1]).write_text(block)
        elif language == "csv":  # what the last command printed; ranks and scores may vary
            shown, found = (
                {tuple(line.split(",")[::2]) for line in lines.split()}
                for lines in (block, printed)
            )
            assert found == shown
        elif language == "sh":
            for line in block.splitlines():
                command, _, file = line.partition(" > ")
                assert main(shlex.split(command)[1:]) == 0
                printed = capsys.readouterr().out
                if file:
                    Path(file).write_text(printed, "utf-8")
    assert names["best"].tolist() == [row.item for row in names["run"].recommend("007", 3)]
