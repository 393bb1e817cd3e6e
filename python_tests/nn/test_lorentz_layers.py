import copy
import io
import pickle
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches, assert_near, draw_points

import hyperrec_kernels as hk
from hyperrec_kernels import lorentz
from hyperrec_kernels.nn import (
    LearnedCurvature,
    LorentzClassifier,
    LorentzEmbedding,
    LorentzLinear,
    LorentzParameter,
)

K = 1.7


class Network(torch.nn.Module):
    def __init__(self, k, sparse=False):
        super().__init__()
        self.embedding = LorentzEmbedding(10, 4, k, sparse=sparse, init_std=0.5)
        self.anchor = LorentzParameter(self.embedding.weight[0].detach().clone(), k)
        self.linear = LorentzLinear(4, 3, k=k)
        self.classifier = LorentzClassifier(3, 2, k)

    def forward(self, indices):
        points = self.embedding(indices)
        distances = lorentz.dist(points, self.anchor, k=self.embedding.get_curvature())
        return self.classifier(self.linear(points)) + distances[..., None]


def assert_on_hyperboloid(points, k):
    assert_near(points.detach(), lorentz.projx(points.detach(), k=k), 2e-7)


def save_and_load(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def load_into_new_model(model):
    other = Network(create_curvature(type(model.anchor.k)))
    other.load_state_dict(model.state_dict())
    return other


def create_curvature(kind):
    return torch.nn.Parameter(torch.tensor(K)) if kind is torch.nn.Parameter else kind(K)


every_curvature = pytest.mark.parametrize("kind", [float, torch.nn.Parameter, LearnedCurvature])


@every_curvature
@pytest.mark.parametrize(
    "convert",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        save_and_load,
        lambda model: copy.deepcopy(model).to(torch.float64),
        load_into_new_model,
    ],
    ids=["deepcopy", "pickle", "torch.save", "to", "state dict"],
)
def test_a_converted_model_still_trains_on_its_own_hyperboloid(kind, convert):
    model, indices = Network(create_curvature(kind)), torch.arange(10)
    expected = model(indices)
    other = convert(model)
    assert_near(other(indices).float(), expected)
    assert other.anchor.k is other.embedding.weight.k or kind is float
    other(indices).square().sum().backward()
    hk.optim.RiemannianAdam(other.parameters(), lr=0.1).step()
    k = other.embedding.get_curvature()
    assert (abs(k - K) > 0.05) == (kind is not float)
    for points, start in zip(other.parameters(), model.parameters(), strict=True):
        assert type(points) is type(start)
        if isinstance(points, LorentzParameter):
            assert (points - start).norm() > 0.05
            assert_on_hyperboloid(points, k)
    assert torch.equal(model(indices), expected)


@every_curvature
def test_an_embedding_survives_the_conversions_that_replace_its_parameter(kind):
    source = LorentzEmbedding(5, 3, create_curvature(kind))
    layer = copy.deepcopy(source).to("meta").to_empty(device="cpu")
    assert isinstance(layer.weight, LorentzParameter) and layer.weight.k is layer.k
    layer.load_state_dict(source.state_dict(), assign=True)
    assert isinstance(layer.weight, LorentzParameter) and layer.weight.k is layer.k
    assert torch.equal(layer(), source(torch.arange(5).numpy()))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("optimizer_class", [hk.optim.RiemannianSGD, hk.optim.RiemannianAdam])
def test_points_without_a_gradient_follow_a_learned_curvature(backend, optimizer_class, sparse):
    curvature = LearnedCurvature(K)
    model = Network(curvature, sparse)
    model.anchor.requires_grad_(False)
    unread_rows = model.embedding.weight[5:].detach().clone()
    optimizer = optimizer_class(model.parameters(), lr=0.1)
    model(torch.arange(5)).square().sum().backward()
    optimizer.step()
    assert abs(curvature() - K) > 1e-3
    for points in (model.embedding.weight, model.anchor):
        assert_on_hyperboloid(points, curvature())
    assert torch.equal(model.embedding.weight[5:, 1:], unread_rows[:, 1:])


def test_a_network_compiles_as_one_graph():
    model, indices = Network(LearnedCurvature(K)), torch.arange(6).view(2, 3)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    actual, expected = (
        torch.autograd.grad(function(indices).square().sum(), list(model.parameters()))
        for function in (compiled, model)
    )
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("bias_scale", [0, 1])
def test_linear_is_the_composition_of_the_maps(backend, bias_scale):
    def compose(x, weight, bias, k):
        y = lorentz.expmap0(F.pad(lorentz.logmap0(x, k=k)[..., 1:] @ weight.T, (1, 0)), k=k)
        return lorentz.expmap(y, lorentz.transp0(y, F.pad(bias, (1, 0)), k=k), k=k)

    weight, bias = torch.randn(5, 6).double() / 2, bias_scale * torch.randn(5).double()
    inputs = [draw_points(2, 7, 6, k=K), weight, bias, torch.tensor(K).double()]
    assert_matches(lambda *xs: lorentz.linear(*xs[:3], k=xs[3]), compose, inputs)
    assert_matches(
        lambda x, k: lorentz.linear(x, weight, k=k),
        lambda x, k: compose(x, weight, 0 * bias, k),
        [inputs[0][0, 0], inputs[3]],
    )


def test_a_logit_is_the_scaled_distance_from_the_hyperplane():
    layer = LorentzClassifier(4, 3, K).double()
    offset = torch.nn.init.normal_(layer.offset).detach()[:, None]
    normal = F.pad(F.normalize(layer.weight.detach()), (1, 0))
    foot = lorentz.expmap0(offset * normal, k=K)
    # Move within each hyperplane, and then off it along its normal by a known distance.
    inside = F.pad(torch.randn(3, 4).double(), (1, 0))
    inside -= (inside * normal).sum(1, keepdim=True) * normal
    start = lorentz.expmap(foot, lorentz.transp0(foot, inside, k=K), k=K)
    normal = lorentz.transp(foot, start, lorentz.transp0(foot, normal, k=K), k=K)
    distances = torch.tensor([0.0, -0.8, 2.5]).double()
    points = lorentz.expmap(start, distances[:, None] * normal, k=K)
    assert_near(layer(points).diagonal(), distances * layer.weight.norm(dim=1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LorentzParameter(torch.randn(4, 3)), "lie on the hyperboloid with k=1"),
        (lambda: LorentzParameter(draw_points(4, 3), k=9.0), "with k=9"),
        (lambda: LorentzLinear(3, 2, k=-1.0), "k must be positive"),
        (lambda: LorentzLinear(3, 2, k=LearnedCurvature()()), "k must be a leaf tensor"),
        (lambda: LorentzEmbedding(5, 0), "embedding_dim must be between 1"),
        (lambda: LorentzLinear(3, 2)(torch.ones(5, 3)), r"x must have shape \(N, 4\)"),
        (lambda: LorentzClassifier(3, 2)(torch.ones(5, 3)), r"x must have shape \(5, 4\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_tree_embedding_example():
    example = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/tree_embedding.py"))
    distortion, accuracy, ball_points = example["embed_and_classify"]()
    assert distortion < 0.05
    assert accuracy > 0.9
    assert ball_points.norm(dim=1).max() < 1


@pytest.mark.parametrize("k", [K, LearnedCurvature(K)])
def test_a_saved_parameter_loads_with_weights_only(k):
    weight, file = LorentzEmbedding(5, 3, k).weight, io.BytesIO()
    torch.save(weight, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert type(loaded) is LorentzParameter
    assert torch.equal(loaded, weight)
    assert (loaded.k().item() if callable(k) else loaded.k) == pytest.approx(K)


@pytest.mark.parametrize("layer_class", [LorentzLinear, LorentzClassifier])
def test_reset_parameters_draws_as_the_constructor_does(layer_class):
    layer = layer_class(4, 3).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.fill_(5)
    torch.manual_seed(1)
    layer.reset_parameters()
    torch.manual_seed(1)
    torch.testing.assert_close(layer.state_dict(), layer_class(4, 3).state_dict())


@pytest.mark.parametrize("library", [lorentz, hk.reference.lorentz])
@pytest.mark.parametrize("weight_dtype", [torch.bool, torch.int64])
def test_centroids_of_one_hot_classes(library, weight_dtype):
    points, weights = lorentz.expmap0(torch.randn(9, 4) / 2), F.one_hot(torch.arange(9) % 3).T
    expected = lorentz.centroid(points, weights.float())
    assert_near(library.centroid(points, weights.to(weight_dtype)), expected)
