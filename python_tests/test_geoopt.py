"""Our subclass of geoopt's manifold, against the manifold itself."""

import copy
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from cases import K
from lorentz_oracle import accuracy
from support import (
    OpRecorder,
    assert_near,
    compute_relative_error,
    draw_points,
    draw_tangents,
    with_gradients,
)

import hyperrec_kernels as hk

geoopt = pytest.importorskip("geoopt")
Lorentz = pytest.importorskip("hyperrec_kernels.geoopt").Lorentz

# Arguments by letter: points x and y, tangents u and v at x, o at the origin, and any vector a.
METHODS = {
    "dist": "xy",
    "dist2": "xy",
    "dist0": "x",
    "inner": "xua",
    "component_inner": "xuv",
    "norm": "u",
    "projx": "a",
    "proju": "xa",
    "egrad2rgrad": "xa",
    "expmap": "xa",
    "retr": "xa",
    "expmap0": "o",
    "logmap": "xy",
    "logmap0": "x",
    "logmap0back": "x",
    "transp": "xyv",
    "transp0": "yo",
    "transp0back": "xv",
    "retr_transp": "xuv",
    "expmap_transp": "xuv",
    "transp_follow_retr": "xuv",
    "transp_follow_expmap": "xuv",
}


def taking(keyword):
    return [m for m in METHODS if keyword in inspect.signature(getattr(Lorentz, m)).parameters]


def manifolds(**settings):
    k = torch.tensor(K, dtype=torch.float64)
    return [kind(k.clone(), **settings) for kind in (Lorentz, geoopt.Lorentz)]


def arguments(letters):
    x, y = draw_points(2, 3, 4, 5, k=K)
    named = {
        "x": x,
        "y": y,
        "u": draw_tangents(x, K),
        "v": draw_tangents(x, K),
        "a": torch.randn_like(x) / 4,
    }
    named["o"] = F.pad(named["a"][..., 1:], (1, 0))
    return [named[letter] for letter in letters]


def assert_same(name, ours, theirs, inputs, **options):
    with OpRecorder() as recorder:
        found = getattr(ours, name)(*inputs, **options)
    assert recorder.calls
    expected = getattr(theirs, name)(*inputs, **options)  # second, since it may overwrite them
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


def test_the_package_does_not_import_geoopt():
    code = "import sys, hyperrec_kernels; sys.exit('geoopt' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_method_has_geoopts_signature():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert issubclass(Lorentz, geoopt.Lorentz)
    for name, theirs in inspect.getmembers(geoopt.Lorentz, inspect.isfunction):
        assert parameters(getattr(Lorentz, name)) == parameters(theirs), name


@pytest.mark.parametrize("name", METHODS)
def test_each_method_runs_a_kernel_and_gives_geoopts_answer(name):
    assert_same(name, *manifolds(), arguments(METHODS[name]))


@pytest.mark.parametrize(
    ("name", "letters", "options"),
    [
        *((name, METHODS[name], {"keepdim": True}) for name in taking("keepdim")),
        *((name, METHODS[name], {"project": False}) for name in taking("project")),
        *((name, "xu", {"norm_tan": False}) for name in taking("norm_tan")),
        ("inner", "xu", {}),
        ("component_inner", "xu", {}),
    ],
)
def test_optional_arguments(name, letters, options):
    assert_same(name, *manifolds(), arguments(letters), **options)


@pytest.mark.parametrize("dim", [0, 1, -2, 2])
@pytest.mark.parametrize("name", taking("dim"))
def test_coordinates_along_another_dimension(name, dim):
    """Against the last dimension, since several of geoopt's methods forget `dim` midway."""
    method, inputs = getattr(manifolds()[0], name), arguments(METHODS[name])
    moved, expected = [x.movedim(-1, dim) for x in inputs], method(*inputs)
    if name in taking("keepdim"):
        assert_near(method(*moved, dim=dim, keepdim=True), expected.unsqueeze(dim))
    else:
        expected = expected.movedim(-1, dim)
    assert_near(method(*moved, dim=dim), expected)


def test_a_positive_dim_counts_in_the_broadcast_shape():
    x, y = arguments("xy")
    assert_same("dist", *manifolds(), [x.mT, y[0].mT], dim=1)


@pytest.mark.parametrize("name", ["dist", "dist2", "retr", "expmap0"])
def test_inside_geoopts_scaled_manifold(name):
    scaled = (geoopt.Scaled(manifold, 2) for manifold in manifolds())
    assert_same(name, *scaled, arguments(METHODS[name]))


@pytest.mark.parametrize("name", ["origin", "random_normal"])
def test_new_points_are_geoopts_and_belong_to_our_manifold(name):
    made = []
    for manifold in manifolds():
        torch.manual_seed(1)
        made.append(getattr(manifold, name)(7, 4))
        assert made[-1].manifold is manifold
    assert torch.equal(*made)


@pytest.mark.parametrize("radius", [0, 1, 5, 15])
def test_the_checks_accept_what_is_rounded_and_refuse_what_is_wrong(dtype, radius):
    manifold = Lorentz(K)
    u = F.pad(accuracy.draw_rows(radius, 50, 0, tangents=True), (1, 0)).to(dtype)
    x = manifold.expmap0(u)
    v = manifold.transp0(x, F.pad(torch.randn_like(u[:, 1:]), (1, 0)))
    later = F.pad(torch.full((1,), 1e-3), (0, accuracy.WIDTH))
    manifold.assert_check_vector_on_tangent(x, v)
    assert not manifold.check_point_on_manifold(x * (1 + later))
    assert not manifold.check_point_on_manifold(-x)
    assert not manifold.check_vector_on_tangent(x, v + later * v.norm(dim=-1, keepdim=True))


@pytest.mark.parametrize("name", ["dist", "dist2", "dist0", "logmap0"])
def test_point_gradients_are_geoopts_after_egrad2rgrad(name):
    inputs = arguments(METHODS[name])
    ours, theirs = manifolds()
    grads = (with_gradients(getattr(manifold, name), inputs)[1:] for manifold in (ours, theirs))
    for x, found, expected in zip(inputs, *grads, strict=True):
        assert not found[..., 0].any()
        assert compute_relative_error(found, expected) > 0.1
        assert_near(ours.egrad2rgrad(x, found), theirs.egrad2rgrad(x, expected), 1e-9)


def test_curvature_gradients_are_geoopts_through_expmap0():
    u, v = (arguments("o")[0] for _ in range(2))

    def slope(manifold, detach):
        x, y = (p.detach() if detach else p for p in map(manifold.expmap0, (u, v)))
        return torch.autograd.grad(manifold.dist(x, y).sum(), manifold.k)[0]

    assert_near(*(slope(manifold, False) for manifold in manifolds(learnable=True)), 1e-9)
    assert (
        compute_relative_error(*(slope(manifold, True) for manifold in manifolds(learnable=True)))
        > 0.1
    )


def descend(library, manifold, name, rule, *, zero_buffer=False):
    """The points after a few steps, from the same start on every call."""
    torch.manual_seed(1)
    start, target = arguments("xy")
    x = geoopt.ManifoldParameter(start, manifold)
    own = {"manifold": "lorentz", "k": manifold.k} if library is hk else {"stabilize": 2}
    optimizer = getattr(library.optim, name)([x], 0.05, **rule, **own)
    if zero_buffer:
        optimizer.state[x]["momentum_buffer"] = torch.zeros_like(x)
    for _ in range(5):
        optimizer.zero_grad()
        manifold.dist2(x, target).sum().backward()
        optimizer.step()
    return x


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("RiemannianSGD", {"weight_decay": 0.01}),
        ("RiemannianSGD", {"momentum": 0.9, "dampening": 0.1}),
        ("RiemannianSGD", {"momentum": 0.9, "nesterov": True}),
        ("RiemannianAdam", {"weight_decay": 0.01}),
    ],
)
def test_either_librarys_optimiser_takes_geoopts_steps_from_a_zero_buffer(name, rule):
    (ours, theirs), zero = manifolds(), "momentum" in rule
    expected = descend(geoopt, theirs, name, rule, zero_buffer=zero)
    assert_near(descend(geoopt, ours, name, rule, zero_buffer=zero), expected, 1e-8)
    assert_near(descend(hk, ours, name, rule), expected, 1e-8)
    if zero:
        assert compute_relative_error(descend(geoopt, theirs, name, rule), expected) > 0.01


@pytest.mark.parametrize("radius", [5, 10])
@pytest.mark.parametrize(
    ("name", "rule"), [("RiemannianSGD", {"momentum": 0.9}), ("RiemannianAdam", {})]
)
def test_geoopts_optimisers_bring_float32_points_far_out_to_their_targets(name, rule, radius):
    manifold, (start, target) = Lorentz(), accuracy.draw_starts_and_targets(256, radius)
    x = geoopt.ManifoldParameter(start, manifold)
    optimizer = getattr(geoopt.optim, name)([x], 0.05, **rule)
    assert (accuracy.optimize_and_measure(x, target, optimizer, manifold.dist2) < 0.01).all()


@pytest.mark.parametrize(
    "change",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: m.to(torch.float32)],
)
def test_a_module_of_points_can_be_copied_pickled_and_converted(change):
    model, (x, y) = torch.nn.Module(), arguments("xy")
    model.manifold = manifolds(learnable=True)[0]
    model.points = geoopt.ManifoldParameter(x.clone(), model.manifold)
    changed = change(model)
    manifold, moved = changed.manifold, changed.points
    assert type(manifold) is Lorentz
    assert moved.manifold is manifold
    assert moved.dtype == manifold.k.dtype
    found = manifold.dist(moved, y.to(moved.dtype))
    assert_near(found, hk.reference.lorentz.dist(x, y, k=K))
    found.sum().backward()
    assert moved.grad.any()
    assert manifold.k.grad.any()


def test_the_error_table_prints(capsys):
    accuracy.main()
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if " / " in line]
    assert max(float(cell.split(" / ")[0]) for row in rows[1:] for cell in row[1:]) <= 1e-5


OPTIMIZER_RULES = [
    ("RiemannianSGD", {}),
    ("RiemannianSGD", {"momentum": 0.9}),
    ("RiemannianAdam", {}),
    ("RiemannianAdam", {"amsgrad": True, "betas": (0.9, 0.5)}),
]


def make_mixed_parameters():
    """Points at a curvature other than the default, and two kinds of Euclidean parameter."""
    manifold = geoopt.Lorentz(torch.tensor(K, dtype=torch.float64))
    return [
        geoopt.ManifoldParameter(draw_points(6, 4, k=K), manifold=manifold),
        geoopt.ManifoldParameter(torch.randn(3, 5).double(), manifold=geoopt.Euclidean()),
        torch.nn.Parameter(torch.randn(2, 5).double()),
    ]


def make_geoopt_optimizer(name, params, rule):
    optimizer = getattr(geoopt.optim, name)(params, lr=0.05, **rule)
    for p in params if "momentum" in rule else ():
        optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)
    return optimizer


def assert_same_steps(actual, expected):
    """Give both optimisers the same shrinking gradients, so that `amsgrad` has an effect."""
    pairs = list(zip(*(o.param_groups[0]["params"] for o in (actual, expected)), strict=True))
    for scale in (1, 0.1, 0.3):
        for p, q in pairs:
            p.grad = scale * torch.randn_like(p)
            q.grad = p.grad.clone()
        actual.step(), expected.step()
    for p, q in pairs:
        assert_near(p, q, 1e-7)  # geoopt clamps norms at 1e-8


@pytest.mark.parametrize(("name", "rule"), OPTIMIZER_RULES, ids=str)
@pytest.mark.parametrize("group", [{}, {"manifold": "lorentz"}], ids=str)
def test_our_optimisers_follow_the_manifold_of_a_parameter(name, rule, group):
    params = make_mixed_parameters()[: 2 if group else 3]
    expected = make_geoopt_optimizer(name, copy.deepcopy(params), rule)
    assert_same_steps(getattr(hk.optim, name)(params, lr=0.05, **rule, **group), expected)


@pytest.mark.parametrize(("name", "rule"), OPTIMIZER_RULES, ids=str)
def test_our_optimisers_continue_from_a_geoopt_checkpoint(name, rule):
    params = make_mixed_parameters()
    expected = make_geoopt_optimizer(name, params, rule)
    for p in params:
        p.grad = 2 * torch.randn_like(p)
    expected.step()
    actual = getattr(hk.optim, name)(copy.deepcopy(params))
    actual.load_state_dict(copy.deepcopy(expected.state_dict()))
    assert_same_steps(actual, expected)


def test_our_optimisers_reject_other_manifolds():
    for manifold in (geoopt.PoincareBall(), geoopt.Scaled(geoopt.Lorentz(), 2)):
        with pytest.raises(ValueError, match="must be Lorentz or Euclidean, got"):
            hk.optim.RiemannianAdam([geoopt.ManifoldParameter(torch.zeros(2), manifold=manifold)])
