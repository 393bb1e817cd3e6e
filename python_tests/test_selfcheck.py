"""`hyperrec info --check` passes on correct kernels and reports planted faults."""

import functools
import inspect
import json

import pytest
import torch

import hyperrec_kernels as hk
from hyperrec_kernels import selfcheck
from hyperrec_kernels._core import native
from hyperrec_kernels.cli import info, main

GPU = pytest.param(
    "cuda", id="gpu", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
)


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_every_public_op_is_checked_and_passes(device, capsys):
    random_state = torch.get_rng_state()
    status = main(["info", "--check", "--json", "--device", device])
    report = json.loads(capsys.readouterr().out)
    assert [check for check in report["checks"] if not check["passed"]] == []
    assert (status, report["checked device"]) == (0, device)
    expected = {name for name in hk.__all__ if inspect.isfunction(getattr(hk.reference, name, 0))}
    expected |= {f"lorentz.{name}" for name in hk.lorentz.__all__}
    assert {check["name"].split()[0] for check in report["checks"]} >= expected
    assert torch.equal(torch.get_rng_state(), random_state)


def scale_scores(arguments):
    arguments["out"].mul_(1.001)


def scale_derivatives(arguments):
    if arguments["derivatives"] is not None:
        arguments["derivatives"].mul_(1.001)


def write_nan(arguments):
    arguments["out"].fill_(torch.nan)


def raise_error(arguments):
    raise RuntimeError("CUDA error: no kernel image")


@pytest.mark.parametrize(
    ("plant_fault", "expected"),
    [
        (scale_scores, "error "),
        (scale_derivatives, "error 1.0e-03, gradient"),
        (write_nan, "error inf"),
        (raise_error, "error inf, RuntimeError: CUDA error: no kernel image"),
    ],
)
def test_a_planted_fault_is_reported(monkeypatch, capsys, plant_fault, expected):
    launch = native.launch_kernel

    def launch_with_fault(kernel, like, /, **arguments):
        launch(kernel, like, **arguments)
        if kernel == "pair_scores":
            plant_fault(arguments)

    monkeypatch.setattr(native, "launch_kernel", launch_with_fault)
    monkeypatch.setattr(info, "run_checks", functools.partial(selfcheck.run_checks, widths=[5]))
    assert main(["info", "--check", "--device", "cpu"]) == 1
    output, errors = capsys.readouterr()
    assert f"FAILED ranking_loss lorentz softmax (float32, width 5): {expected}" in output
    assert "FAILED models.HMGCN (float64)" in output
    assert "FAILED spmm" not in output
    assert str(torch.__version__) in output
    assert "checks failed on cpu" in errors


def test_a_device_without_check_is_an_error(capsys):
    assert main(["info", "--device", "cpu"]) == 1
    assert "--device needs --check" in capsys.readouterr().err
