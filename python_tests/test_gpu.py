"""What only hardware can show: streams, graph capture and a host that never waits."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cases import CASES
from input_device import InputDevice
from small_runs import get_bits

import hyperrec_kernels as hk
from hyperrec_kernels.data import synthetic
from hyperrec_kernels.sparse import read_pattern
from hyperrec_kernels.training import steps

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.usefixtures("low_shared_negatives_threshold")
@pytest.mark.parametrize("name", CASES)
def test_a_captured_graph_gives_the_same_bits(name):
    """Capture runs on a side stream, and fails on a launch elsewhere or on any wait."""
    with InputDevice("cuda"):
        call, inputs = CASES[name](700, 24)
    inputs = [x.float() for x in inputs]

    def run():
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = call(hk, *leaves)
        return [out, *torch.autograd.grad(out, leaves, out.detach())]

    expected, graph = run(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = run()
    graph.replay()
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("recipe", ["default", "minibatch", "paper"])
@pytest.mark.parametrize("name", ["sht", "hmgcn"])
def test_a_training_step_never_waits_for_the_device(name, recipe):
    data, kind = synthetic(), hk.models.MODELS[name]
    model = kind(data.train, *[data.social] * kind.needs_social, recipe).cuda()
    config, before = model.config.training, model()[1].detach()
    epoch = steps.create_steps(model, read_pattern(data.train, "train"), config).run_epoch(1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        next(epoch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(model()[1], before)


@pytest.mark.filterwarnings("error:using plain launches")
@pytest.mark.parametrize("name", ["sht", "hmgcn", "lightgcn", "mf"])
def test_captured_training_gives_the_bits_of_plain_launches(name, monkeypatch):
    data, model_class = synthetic(), hk.models.MODELS[name]
    config = model_class.recipes["default"].but(epochs=2)
    captured = hk.fit(model_class, data, config)
    monkeypatch.setattr(steps, "_MIN_CAPTURED_STEPS", math.inf)
    assert get_bits(captured) == get_bits(hk.fit(model_class, data, config))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_captured_training_on_two_ranks_gives_the_bits_of_plain_launches():
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    script = Path(__file__).parent / "distributed" / "captured_runs.py"
    with subprocess.Popen([sys.executable, *launcher, "--nproc-per-node", "2", script]) as process:
        try:
            assert process.wait(timeout=300) == 0
        finally:
            process.terminate()  # torchrun then stops its ranks
