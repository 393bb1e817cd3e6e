"""The package on a mock CUDA device: no mixed devices, and a budget for each training step."""

import dataclasses
import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cases import CASES
from input_device import InputDevice
from mock_device import mock_cuda
from small_runs import build_small_data

import hyperrec_kernels as hk
from hyperrec_kernels import selfcheck
from hyperrec_kernels._core import native
from hyperrec_kernels.cli import main
from hyperrec_kernels.distributed import ProcessGroup, parallelize_model, use_process_group
from hyperrec_kernels.sparse import read_pattern
from hyperrec_kernels.training import loop
from hyperrec_kernels.training.capture import CapturedStep
from hyperrec_kernels.training.steps import create_steps

# The most that one training step may take, from sampling its batch to the optimiser's update.
# A torch operation counts as one launch.
STEP_BUDGETS = {
    # (model, recipe): (launches, host synchronisations)
    ("sht", "default"): (268, 0),
    ("sht", "minibatch"): (257, 0),
    ("sht", "paper"): (289, 0),
    ("sht", "simplified"): (181, 0),
    ("hmgcn", "default"): (121, 0),
    ("hmgcn", "minibatch"): (97, 0),
    ("hmgcn", "paper"): (100, 0),
}


@pytest.fixture
def device():
    with mock_cuda() as mode:
        yield mode


def build_model(name, data, recipe="default", **training):
    """A model of the recipe's structure, at sizes that the emulator runs quickly."""
    torch.manual_seed(0)
    model_class = hk.models.MODELS[name]
    config = model_class.recipes[recipe]
    settings = {"negatives": min(config.training.negatives, 8), "min_steps": 2, **training}
    sizes = {"dim": 8, "training": dataclasses.replace(config.training, **settings)}
    sizes |= {"num_hyperedges": 4} if name == "sht" else {}
    graphs = data.train, *[data.social] * model_class.needs_social
    return model_class(*graphs, dataclasses.replace(config, **sizes))


@pytest.mark.parametrize(
    "mix_devices",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, torch.arange(3.0)]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.cpu() * x,
        lambda x: native.launch_kernel("check_int64", x, indices=torch.arange(3)),
    ],
    ids=["add", "cat", "index", "transfer", "kernel"],
)
def test_mixed_devices_raise(device, mix_devices):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        mix_devices(torch.ones(3, device="cuda"))


def test_a_missing_device_argument_inside_an_op_raises(device, monkeypatch):
    tables, indices = torch.ones(2, 70, 3, device="cuda"), torch.arange(70, device="cuda")
    assert hk.ranking_loss(*tables, indices, indices, indices[None]).is_cuda
    arange = torch.arange
    monkeypatch.setattr(torch, "arange", lambda *args, device=None: arange(*args))
    with pytest.raises(RuntimeError, match="same device in the kernel pair_scores"):
        hk.ranking_loss(*tables, indices, indices, indices[None])


def test_launches_and_synchronizations_are_counted(device):
    x = torch.ones(4, 2, device="cuda")
    with device.count_operations() as counts:
        hk.lorentz.expmap0(x[1:] * torch.tensor(2.0)).view(-1)
    assert (counts.launches.total(), counts.synchronizations.total()) == (2, 0)
    for wait in (
        x.tolist,
        x.nonzero,
        x.cpu,
        x[0, 0].item,
        lambda: x[x > 0],
        lambda: x.new_tensor(1),
    ):
        with device.count_operations() as counts:
            wait()
        assert counts.synchronizations.total() == 1
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()


@pytest.mark.usefixtures("low_shared_negatives_threshold")
@pytest.mark.parametrize("name", CASES)
def test_a_differentiable_op_stays_on_the_device_and_never_waits(device, name):
    with InputDevice("cuda"):
        call, inputs = CASES[name](9, 4)
    leaves = [x.float().requires_grad_() for x in inputs]
    with device.count_operations() as counts:
        result = call(hk, *leaves)
        gradients = torch.autograd.grad(result, leaves, result.detach())
    assert all(x.is_cuda for x in (result, *gradients))
    assert counts.synchronizations.total() == 0, counts.synchronizations


def test_the_self_check_passes(device, monkeypatch):
    monkeypatch.setattr(selfcheck.cases, "_ROW_COUNT", 90)
    results = selfcheck.run_checks(torch.device("cuda"), widths=[5])
    assert [result for result in results if not result.passed] == []


@pytest.mark.parametrize(("name", "recipe"), STEP_BUDGETS)
def test_a_training_step_keeps_its_budget(device, name, recipe):
    data = build_small_data()
    model = build_model(name, data, recipe, epochs=1).cuda()
    config = model.config.training
    steps = create_steps(model, read_pattern(data.train, "train"), config).run_epoch(1)
    for _ in range(2):  # the first step also shuffles and creates the optimiser's state
        with device.count_operations() as counts:
            next(steps)
    launch_budget, synchronization_budget = STEP_BUDGETS[name, recipe]
    assert counts.synchronizations.total() <= synchronization_budget, counts.synchronizations
    launch_count = counts.launches.total()
    assert 0 < launch_count <= launch_budget, str(counts.launches)


class LoopbackGroup(ProcessGroup):
    """One rank that runs the sharded layers."""

    is_distributed = True


def create_sharded_steps(name, monkeypatch):
    monkeypatch.setattr(dist, "all_to_all_single", lambda out, x, *_: out.copy_(x))
    monkeypatch.setattr(dist, "all_reduce", lambda *_, **__: None)
    data = build_small_data()
    with use_process_group(LoopbackGroup()):
        model = parallelize_model(build_model(name, data, epochs=4)).cuda()
    return create_steps(model, read_pattern(data.train, "train"), model.config.training)


@pytest.mark.parametrize("name", ["sht", "hmgcn"])
def test_a_sharded_step_on_a_small_graph_never_waits(device, name, monkeypatch):
    steps = create_sharded_steps(name, monkeypatch)
    assert isinstance(steps.run_step, CapturedStep)
    with device.count_operations() as counts:
        losses = list(steps.run_epoch(1))
    assert counts.synchronizations.total() == 0, counts.synchronizations
    assert torch.stack(losses).isfinite().all()


@pytest.mark.parametrize("limit", ["_MAX_FIXED_SHAPE_EDGES", "_MAX_FIXED_SHAPE_NODES"])
def test_a_sharded_step_on_a_large_graph_is_not_captured(device, limit, monkeypatch):
    monkeypatch.setattr(f"hyperrec_kernels.training.steps.{limit}", 50)
    steps = create_sharded_steps("mf", monkeypatch)
    assert not isinstance(steps.run_step, CapturedStep)
    assert steps.batches.interactions.columns.is_cpu
    with device.count_operations() as counts:
        next(steps.run_epoch(1))
    assert counts.synchronizations.total() > 0


def test_a_traceback_does_not_keep_a_captured_graph_alive(device):
    graphs = weakref.WeakSet()

    class Graph:
        def replay(self):
            graphs.add(self)

    def interrupt(record):
        assert graphs
        raise KeyboardInterrupt

    data = build_small_data()
    model = build_model("mf", data, epochs=1, min_steps=8).cuda()
    runtime = {"stream": nullcontext, "Stream": object, "graph": lambda *_, **__: nullcontext()}
    with (
        mock.patch.multiple(torch.cuda, CUDAGraph=Graph, **runtime),
        pytest.raises(KeyboardInterrupt) as raised,
    ):
        loop.train_model(model, data.train, model.config.training, None, None, interrupt, False)
    assert raised.tb is not None
    assert not graphs


def test_a_failed_capture_warns_and_keeps_launching(device, monkeypatch):
    def fail_capture():
        raise RuntimeError("operation not permitted")

    monkeypatch.setattr(torch.cuda, "CUDAGraph", fail_capture)
    data = build_small_data()
    with pytest.warns(UserWarning, match="plain launches.*operation not permitted"):
        run = hk.fit(build_model("mf", data, epochs=1, min_steps=8, refit=False), data)
    assert len(run.history) == 1


@pytest.mark.parametrize("name", ["sht", "hmgcn"])
def test_a_model_trains_resumes_evaluates_and_serves(device, name, tmp_path, capsys):
    data, run_directory = build_small_data(), tmp_path / "run"

    def fit_model(**options):
        return hk.fit(build_model(name, data, epochs=2, refit=True), data, **options)

    def interrupt(record):
        if record["epoch"] == 2:
            raise KeyboardInterrupt

    expected = fit_model()
    with pytest.raises(KeyboardInterrupt):
        fit_model(out=run_directory, callback=interrupt)
    resumed = fit_model(out=run_directory, resume=True)
    assert resumed.items.is_cuda
    assert torch.equal(resumed.items, expected.items)

    on_device, on_host = (hk.load(run_directory, device=where) for where in ("cuda", "cpu"))
    assert on_device.items.is_cuda
    assert on_device.evaluate()["test"] == pytest.approx(on_host.evaluate()["test"])
    assert on_device.model()[1].shape == on_host.items.shape
    for query in (
        lambda run: run.recommend(["1", "unknown"], 3, unknown="popular"),
        lambda run: run.recommend("2", 3, candidates=list(range(30))),
        lambda run: run.recommend_new(["1", "5"], 3, friends=["2"]),
        lambda run: run.similar_items("3", 3),
    ):
        actual_rows, expected_rows = (
            [row[:3] for row in query(run)] for run in (on_device, on_host)
        )
        assert actual_rows == expected_rows != []
    on_device.export(tmp_path / "vectors.npz")
    for command in ("evaluate", "recommend", *["solidity"] * (name == "sht")):
        assert main([command, str(run_directory), "--device", "cuda"]) == 0, capsys.readouterr().err


@pytest.mark.parametrize("name", hk.models.MODELS)
def test_a_model_follows_the_device_of_its_graphs(device, name):
    data = build_small_data()
    data = dataclasses.replace(data, train=data.train.cuda(), social=data.social.cuda())
    assert all(table.is_cuda for table in build_model(name, data)())


def test_topk_never_waits(device):
    users, items = torch.randn(5, 4, device="cuda"), torch.randn(70, 4, device="cuda")
    exclude = hk.SparseMatrix(torch.eye(5, 70, device="cuda").to_sparse())
    with device.count_operations() as counts:
        hk.topk(users, items, 3, exclude=exclude, score="lorentz")
    assert counts.synchronizations.total() == 0, counts.synchronizations
