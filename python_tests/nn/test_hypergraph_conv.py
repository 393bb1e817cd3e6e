import copy
import runpy
import weakref
from pathlib import Path

import pytest
import torch
from support import assert_near, with_gradients

import hyperrec_kernels as hk
from hyperrec_kernels.nn import HypergraphConv, incidence_cache

ROOT = Path(__file__).parents[2]
SETTINGS = {
    "plain": {},
    "no bias": {"bias": False},
    "node": {"use_attention": True, "heads": 3, "negative_slope": 0.1},
    "edge": {"use_attention": True, "attention_mode": "edge", "heads": 2, "concat": False},
    "one head": {"use_attention": True},
}
# Nodes 2 and 6 are isolated, hyperedges 1 and 4 are empty, and (0, 0) and (5, 3) are repeated.
INDEX = torch.tensor([[5, 0, 1, 0, 3, 4, 1, 5, 0, 5], [3, 0, 0, 0, 2, 2, 2, 3, 3, 3]])


def draw_inputs():
    """The node features, the hyperedge weights and the hyperedge features."""
    return [torch.randn(7, 4).double(), torch.rand(5).double() + 0.5, torch.randn(5, 4).double()]


def run_layer(layer, index, inputs, **options):
    """The result, and the gradients of the inputs and of the parameters."""
    parameters = dict(layer.named_parameters())

    def call(x, weights, features, *values):
        state = dict(zip(parameters, values, strict=True))
        return torch.func.functional_call(layer, state, (x, index, weights, features), options)

    return with_gradients(call, [*inputs, *parameters.values()])


@pytest.fixture(scope="module")
def pyg_layer_class():
    pytest.importorskip("torch_geometric")
    return runpy.run_path(str(ROOT / "bench/pyg_shim.py"))["import_pyg_layers"]().HypergraphConv


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("num_edges", [None, 5])
def test_results_and_gradients_match_pyg(pyg_layer_class, name, num_edges):
    ours, theirs = (
        cls(4, 5, **SETTINGS[name]).double() for cls in (HypergraphConv, pyg_layer_class)
    )
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    inputs = draw_inputs()
    expected = run_layer(theirs, INDEX, inputs, num_edges=num_edges)
    for index in (INDEX, INDEX.int(), INDEX.numpy(), hk.SparseMatrix(INDEX, (7, 5))):
        torch.testing.assert_close(run_layer(ours, index, inputs, num_edges=num_edges), expected)
    x, _, features = inputs
    for index in (INDEX, INDEX[:, :0]) if name == "plain" else (INDEX,):
        assert_near(ours(x, index, None, features), theirs(x, index, None, features))


@pytest.mark.parametrize("name", SETTINGS)
def test_a_seed_gives_the_initial_weights_of_pyg(pyg_layer_class, name):
    states = []
    for cls in (HypergraphConv, pyg_layer_class):
        torch.manual_seed(0)
        states.append(cls(4, 5, **SETTINGS[name]).state_dict())
    torch.testing.assert_close(*states)


@pytest.mark.parametrize("name", ["plain", "node", "edge"])
def test_the_dense_formula(backend, name):
    layer, (x, weights, features) = HypergraphConv(4, 5, **SETTINGS[name]).double(), draw_inputs()
    layer, index = layer.to(x.device), INDEX.to(x.device)
    counts = x.new_zeros(7, 5).index_put(tuple(index), x.new_ones(()), accumulate=True)
    nodes, hyperedges = (layer.lin(t).unflatten(1, (-1, 5)).transpose(0, 1) for t in (x, features))
    h = counts
    if layer.use_attention:
        left, right = layer.att[0, :, :, None].split(5, 1)
        scores = torch.nn.functional.leaky_relu(
            nodes @ left + (hyperedges @ right).mT, layer.negative_slope
        )
        h = (scores + counts.log()).softmax(1 if name == "node" else 2).nan_to_num()
    heads = (h @ (h.mT @ nodes / counts.sum(0).clamp(min=1)[:, None])).transpose(0, 1)
    out = heads.flatten(1) if layer.concat else heads.mean(1)
    expected = out / (counts @ weights).clamp(min=0.1)[:, None] + layer.bias
    assert_near(layer(x, index, weights, features), expected)


def test_the_index_is_prepared_once_until_it_changes_and_is_then_freed(monkeypatch):
    matrices, build = [], incidence_cache._build_incidence

    def record_build(*arguments):
        matrix = build(*arguments)
        matrices.append(weakref.ref(matrix))
        return matrix

    monkeypatch.setattr(incidence_cache, "_build_incidence", record_build)
    layer, x, index = HypergraphConv(4, 4), torch.randn(7, 4), INDEX.clone()
    with torch.inference_mode():
        layer(x, index)
    copy.deepcopy(layer)(layer(x, index), index).sum().backward()
    assert len(matrices) == 1
    index.numpy()[0, 0] = 6  # which does not increase its version
    assert_near(layer(x, index), layer(x, hk.SparseMatrix(index, (7, 4))))
    assert layer(torch.randn(9, 4), index).shape == (9, 4)
    assert [matrix() is None for matrix in matrices] == [True, True, False]
    del index
    assert matrices[-1]() is None


def test_a_new_index_under_a_transform():
    layer, x = HypergraphConv(4, 4), torch.randn(7, 4, requires_grad=True)
    actual = torch.func.grad(lambda x, index: layer(x, index).square().sum())(x, INDEX.clone())
    assert_near(actual, torch.autograd.grad(layer(x, INDEX).square().sum(), x)[0])


@pytest.mark.parametrize("is_prepared", [True, False])
def test_compilation(is_prepared):
    layer, (x, _, features) = HypergraphConv(4, 5, **SETTINGS["node"]), draw_inputs()
    index = hk.SparseMatrix(INDEX, (7, 5)) if is_prepared else INDEX
    arguments = x.float(), index, None, features.float()
    compiled = torch.compile(layer, backend="eager", fullgraph=is_prepared)
    assert_near(compiled(*arguments), layer(*arguments))


def test_dropout_applies_only_in_training():
    layer, (x, _, features) = HypergraphConv(4, 5, True, dropout=1).double(), draw_inputs()
    assert not layer(x, INDEX, None, features).any()
    assert layer.eval()(x, INDEX, None, features).any()


def test_a_large_hyperedge_does_not_overflow_float16():
    layer, x = HypergraphConv(1, 1).half(), torch.full((100, 1), 1000.0).half()
    torch.nn.init.ones_(layer.lin.weight)
    index = torch.stack([torch.arange(100), torch.zeros(100).long()])
    torch.testing.assert_close(layer(x, index), x)


def test_the_input_width_can_be_inferred():
    x, source = torch.randn(7, 4), HypergraphConv(4, 5)
    lazy, loaded = HypergraphConv(-1, 5), HypergraphConv(-1, 5)
    assert lazy(x, INDEX).shape == (7, 5)
    assert 0.5 < lazy.lin.weight.abs().max() <= (6 / 9) ** 0.5
    loaded.load_state_dict(source.state_dict())
    assert torch.equal(loaded(x, INDEX), source(x, INDEX))


def test_wrong_arguments_are_named():
    layer, x = HypergraphConv(4, 5, True), torch.randn(7, 4)
    for arguments, error, message in [
        ((x, INDEX), ValueError, "needs hyperedge_attr"),
        ((x[:, :3], INDEX), ValueError, r"x must have shape \(N, 4\)"),
        ((x[:5], INDEX), IndexError, r"row indices of hyperedge_index must lie in \[0, 5\)"),
        ((x, INDEX, None, x, 3), IndexError, r"column indices of hyperedge_index .* \[0, 3\)"),
        ((x, INDEX.T), TypeError, r"integers of shape \(2, E\), got Tensor"),
        ((x, INDEX, x[0, :3]), ValueError, r"hyperedge_weight must have shape \(4\)"),
        ((x, INDEX, None, x[:, :2]), ValueError, r"hyperedge_attr must have shape \(4, 4\)"),
        ((x, hk.SparseMatrix(INDEX, (8, 5))), ValueError, r"must have shape \(7, 5\)"),
    ]:
        with pytest.raises(error, match=message):
            layer(*arguments)
    for name, value in {"attention_mode": "nodes", "aggr": "max", "dropout": 2, "heads": 0}.items():
        with pytest.raises(ValueError, match=f"{name} must be"):
            HypergraphConv(4, 5, **{name: value})


def test_the_node_classification_example():
    example = runpy.run_path(str(ROOT / "docs/examples/node_classification.py"))
    accuracy, feature_only_accuracy = example["compare_classifiers"]()
    assert accuracy > 0.85 > 0.6 > feature_only_accuracy
