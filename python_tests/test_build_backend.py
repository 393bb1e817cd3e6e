"""The build's choice of nvcc, of its wheels and of the architectures, with stub programs."""

import importlib
import json
import sys
from pathlib import Path

import pytest

WHEELS = ["cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]>=13,<14"]


@pytest.fixture
def cuda(monkeypatch, tmp_path):
    """The build's module, on a machine with no GPU and no nvcc."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "build_backend")
    module = importlib.import_module("hyperrec_cuda")
    for name in ("CUDACXX", "CUDA_HOME", "CUDA_PATH", "HYPERREC_CUDA", "HYPERREC_DISTRIBUTABLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(module, "SYSTEM_TOOLKITS", ())
    monkeypatch.setattr(sys, "argv", ["hyperrec_cuda.py"])
    entries = [entry for entry in sys.path if not Path(entry, "nvidia/cu13/bin/nvcc").exists()]
    monkeypatch.setattr(sys, "path", [*entries, str(tmp_path / "site")])
    return module


def write_program(path, *lines, status=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines) + f"exit {status}\n"
    )
    path.chmod(0o755)
    return str(path)


def write_nvcc(directory, version, capabilities=(75, 80, 86, 90)):
    architectures = (f"compute_{capability}" for capability in capabilities)
    return write_program(directory / "nvcc", f"release {version}, V{version}.1", *architectures)


def write_gpus(directory, *rows):
    write_program(directory / "nvidia-smi", "compute_cap, driver_version", *rows)


@pytest.mark.parametrize(
    ("gpus", "nvcc_version", "environment", "expected"),
    [
        ([], None, {}, []),
        (["9.0, 580.65.06"], None, {}, WHEELS),
        (["9.0, 580.65.06"], "11.8", {}, WHEELS),
        (["9.0, 580.65.06"], "12.4", {}, []),
        (["9.0, 580.65.06"], None, {"HYPERREC_CUDA": "OFF"}, []),
        (["9.0, 550.54.15"], None, {}, []),
        (["6.1, 580.65.06"], None, {}, []),
        ([], None, {"HYPERREC_CUDA": "ON"}, WHEELS),
        ([], "12.4", {"HYPERREC_DISTRIBUTABLE": "ON"}, WHEELS),
        ([], "12.10", {"HYPERREC_DISTRIBUTABLE": "ON"}, []),
    ],
    ids=str,
)
def test_the_wheels_are_required_only_without_a_usable_nvcc(
    cuda, tmp_path, monkeypatch, gpus, nvcc_version, environment, expected
):
    write_gpus(tmp_path, *gpus)
    if nvcc_version:
        write_nvcc(tmp_path, nvcc_version)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert cuda.list_build_requirements() == expected


def test_an_installed_toolkit_precedes_the_wheels(cuda, tmp_path, monkeypatch):
    assert cuda.find_nvcc() is None
    for directory, version in [
        ("site/nvidia/cu13/bin", "13.0"),
        (".", "12.4"),
        ("home/bin", "12.1"),
    ]:
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
        expected = write_nvcc(tmp_path / directory, version)
        assert cuda.find_nvcc() == expected


@pytest.mark.parametrize(
    ("capabilities", "is_distributable", "expected"),
    [
        ([], False, "80"),
        (["9.0", "9.0"], False, "90-real"),
        (["9.0", "8.6", "6.1"], False, "86-real;90-real"),
        (["12.0"], False, "90-virtual"),
        (["9.0"], True, "75-virtual;80-real;90-real;100-real;120"),
    ],
    ids=str,
)
def test_the_architectures_are_those_of_the_visible_cards(
    cuda, tmp_path, monkeypatch, capsys, capabilities, is_distributable, expected
):
    nvcc = write_nvcc(tmp_path, "13.0")
    write_gpus(tmp_path, *(f"{capability}, 580.65.06" for capability in capabilities))
    monkeypatch.setenv("HYPERREC_DISTRIBUTABLE", "ON" if is_distributable else "OFF")
    cuda.main()
    assert json.loads(capsys.readouterr().out) == {"compiler": nvcc, "architectures": expected}


def test_a_failing_driver_counts_as_no_card(cuda, tmp_path):
    write_program(tmp_path / "nvidia-smi", "NVIDIA-SMI has failed", status=9)
    assert cuda.list_gpus() == []


def test_a_distributable_build_fails_without_nvcc(cuda, monkeypatch):
    monkeypatch.setenv("HYPERREC_DISTRIBUTABLE", "ON")
    with pytest.raises(SystemExit, match=r"needs nvcc 12\.8"):
        cuda.main()
