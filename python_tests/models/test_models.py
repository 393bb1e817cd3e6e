"""SHT and HMGCN as torch modules: training, compilation, dtypes, copies and settings."""

import copy
import dataclasses
import pickle

import pytest
import torch
from model_support import (
    build_with_batch,
)
from support import OpRecorder, assert_near

import hyperrec_kernels as hk
from hyperrec_kernels.data import synthetic
from hyperrec_kernels.models import SHT, HMGCNConfig, SHTConfig


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("sht", {"gram", "project", "propagate", "solidity_loss_backward", "own_loss_backward"}),
        ("hmgcn", {"motif_counts", "propagate_channels", "propagate_some", "own_loss_backward"}),
    ],
)
def test_every_parameter_learns_through_the_kernels(name, kernels, recipe):
    with OpRecorder() as recorder:
        model, batch = build_with_batch(name, recipe)
        # The squared norm alone would give every parameter a gradient.
        model.config = dataclasses.replace(model.config, **({"l2": 0} if name == "sht" else {}))
        model.loss(*batch).backward()
    for parameter_name, parameter in model.named_parameters():
        assert parameter.grad.isfinite().all(), parameter_name
        assert parameter.grad.any(), parameter_name
    arguments_by_op = {
        op.__name__.removesuffix(".default"): arguments for op, arguments in recorder.calls
    }
    assert kernels <= set(arguments_by_op)
    if name == "hmgcn":
        assert arguments_by_op["own_loss_backward"][6].startswith("lorentz")
        assert (
            {"lorentz_expmap0", "lorentz_logmap0"} <= set(arguments_by_op)
        ) == model.config.points


@pytest.mark.parametrize("name", ["sht", "hmgcn"])
def test_a_model_trains_in_a_plain_torch_loop(name):
    original, batch = build_with_batch(name, "default")
    model = copy.deepcopy(original).double()
    optimizer, first = torch.optim.Adam(model.parameters(), 3e-3), model.loss(*batch).item()
    for _ in range(10):
        optimizer.zero_grad()
        model.loss(*batch).backward()
        optimizer.step()
    assert model.loss(*batch) < 0.7 * first
    assert [table.shape for table in model()] == [(model.num_users, 64), (model.num_items, 64)]


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("name", ["sht", "hmgcn"])
def test_a_loss_compiles_as_one_graph_for_any_batch_size(name, recipe):
    model, batch = build_with_batch(name, recipe)
    fixed_edges = {"edges": model.labeller.sample_edges(0.1, 4096)} if name == "sht" else {}
    torch.compiler.reset()
    compiled = torch.compile(model.loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for row_count, stance in ((41, "default"), (33, "fail_on_recompile")):
        sliced_batch = [indices[:row_count].clone() for indices in batch]
        with torch.compiler.set_stance(stance):
            actual = compiled(*sliced_batch, **fixed_edges)
        losses = actual, model.loss(*sliced_batch, **fixed_edges)
        assert_near(*losses)
        grads = (torch.autograd.grad(x, list(model.parameters())) for x in losses)
        for pair in zip(*grads, strict=True):
            assert_near(*pair)


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("name", ["sht", "hmgcn"])
def test_training_gives_the_same_bits_for_any_thread_count(name, recipe):
    data, thread_count, runs = synthetic(), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            torch.manual_seed(0)
            model, _ = build_with_batch(name, recipe)
            runs.append(hk.fit(model, data, model.config.but(epochs=1, refit=False).training))
    finally:
        torch.set_num_threads(thread_count)
    assert runs[0].history[0]["loss"] == runs[1].history[0]["loss"]
    assert all(map(torch.equal, *(run.weights.values() for run in runs)))


@pytest.mark.parametrize("precision", ["autocast", "bfloat16"])
@pytest.mark.parametrize("name", ["sht", "hmgcn"])
def test_a_model_in_reduced_precision(name, precision):
    model, batch = build_with_batch(name, "default")
    fixed_edges = {"edges": model.labeller.sample_edges(0.1, 4096)} if name == "sht" else {}
    other = copy.deepcopy(model).bfloat16() if precision == "bfloat16" else model
    with torch.autocast("cpu", enabled=precision == "autocast"):
        actual = other.loss(*batch, **fixed_edges)
    expected = model.loss(*batch, **fixed_edges)
    assert_near(actual, expected, 0.02)
    grads = (
        torch.autograd.grad(x, m.parameter_groups()[0]["params"][0])[0]
        for x, m in ((actual, other), (expected, model))
    )
    assert_near(*grads, 0.05)


@pytest.mark.parametrize("name", ["sht", "hmgcn"])
def test_a_pickled_model_gives_the_same_tables(name):
    model, _ = build_with_batch(name, "default")
    assert all(map(torch.equal, pickle.loads(pickle.dumps(model))(), model()))


def test_an_invalid_setting_is_named_in_the_error():
    interactions = torch.eye(3).to_sparse_csr()
    with pytest.raises(
        ValueError, match="one of default, minibatch, paper, simplified, got 'best'"
    ):
        SHT(interactions, "best")
    with pytest.raises(TypeError, match="or a SHTConfig, got HMGCNConfig"):
        SHT(interactions, HMGCNConfig())
    with pytest.raises(ValueError, match="dim must be positive, got 0"):
        SHTConfig(dim=0)
    with pytest.raises(TypeError, match=r"epochs must be of type int, got 1\.5"):
        hk.TrainConfig(epochs=1.5)
