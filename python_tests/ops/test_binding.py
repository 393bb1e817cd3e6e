"""The native binding: declared arguments, exported enums and the interface hash."""

import shutil
from pathlib import Path

import pytest
import torch

from hyperrec_kernels._core import interface, native
from hyperrec_kernels._core.dtypes import STORAGE_DTYPES
from hyperrec_kernels.ops.ranking.arguments import LOSSES
from hyperrec_kernels.ops.ranking.scores import ALL_SCORES

SOURCE_DIRECTORY = Path(__file__).parents[2] / "csrc"


def build_arguments():
    """Valid arguments of `check_sets`, without the optional `row_indices`."""
    arrays = {"offsets": torch.tensor([0, 2]), "columns": torch.tensor([0, 3]).int()}
    return arrays | {"count": 1, "rows": 1, "nonzeros": 2, "size": 4}


def launch_check(arguments):
    native.launch_kernel("check_sets", torch.empty(0), **arguments)


@pytest.mark.parametrize("name", build_arguments())
def test_a_required_argument_cannot_be_absent_or_none(name):
    arguments = build_arguments()
    del arguments[name]
    for invalid in (arguments, arguments | {name: None}):
        with pytest.raises(TypeError, match=f"check_sets requires the argument {name}$"):
            launch_check(invalid)


@pytest.mark.parametrize("optional", [{}, {"row_indices": None}])
def test_the_kernel_runs_without_an_optional_argument(optional):
    with pytest.raises(IndexError, match="in row 0"):
        launch_check(build_arguments() | optional | {"size": 3})


@pytest.mark.parametrize("value", [1, None])
def test_an_unknown_argument_is_rejected_before_the_kernel_runs(value):
    with pytest.raises(TypeError, match=r"check_sets has no argument row_indexes$"):
        launch_check(build_arguments() | {"size": 3, "row_indexes": value})


def test_an_unknown_kernel_is_rejected():
    with pytest.raises(ValueError, match="no kernel named sort"):
        native.launch_kernel("sort", torch.empty(0))


def test_the_enums_cover_the_python_choices():
    assert set(native.ENUMS["Score"]) == {*ALL_SCORES, "points"}
    assert set(native.ENUMS["Loss"]) == set(LOSSES)
    assert set(native.DTYPE_CODES) == set(STORAGE_DTYPES)


@pytest.mark.parametrize(
    ("file_name", "addition", "changes_hash"),
    [
        ("spmm/bind.cpp", "int added;", True),
        ("ranking/kernel.h", "int added;", True),
        ("module.cpp", "int added;", True),
        ("spmm/bind.cpp", "\n// A comment.\n", False),
        ("spmm/cpu.cpp", "int added;", False),
    ],
)
def test_the_hash_covers_only_the_interface(tmp_path, file_name, addition, changes_hash):
    directory = shutil.copytree(SOURCE_DIRECTORY, tmp_path / "csrc")
    with (directory / file_name).open("a") as file:
        file.write(addition)
    assert (interface.compute_hash(directory) != native.binary.interface) == changes_hash


def test_an_installed_package_needs_no_sources(tmp_path, monkeypatch):
    (tmp_path / "interface.txt").write_text("0123")
    monkeypatch.setattr(interface, "_INSTALLED_HASH_FILE", tmp_path / "interface.txt")
    monkeypatch.setattr(interface, "_SOURCE_DIRECTORY", tmp_path / "csrc")
    assert interface.get_expected_hash() == "0123"
