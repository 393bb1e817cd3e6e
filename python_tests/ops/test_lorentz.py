import functools

import pytest
import torch
import torch.nn.functional as F
from cases import CASES, K
from lorentz_oracle import accuracy
from support import assert_matches, assert_near, draw_points, draw_tangents, with_gradients

import hyperrec_kernels as hk
from hyperrec_kernels import lorentz
from hyperrec_kernels.ops.ranking.scores import score_pairs

every_radius = pytest.mark.parametrize("radius", accuracy.RADII)
both_distances = pytest.mark.parametrize("name", ["dist", "tangent_dist"])


def test_conventions_are_geoopts(backend):
    geoopt = pytest.importorskip("geoopt")
    manifold = geoopt.Lorentz(torch.tensor(K, dtype=torch.float64))
    x, y = draw_points(20, 5, k=K), draw_points(20, 5, k=K)
    v, anything = draw_tangents(x, K), torch.randn_like(x)
    for name, inputs in {
        "expmap0": [F.pad(anything[:, 1:], (1, 0))],
        "logmap0": [x],
        "expmap": [x, v],
        "logmap": [x, y],
        "dist": [x, y],
        "dist0": [x],
        "transp": [x, y, v],
        "projx": [anything],
        "proju": [x, anything],
    }.items():
        assert_near(getattr(lorentz, name)(*inputs, k=K), getattr(manifold, name)(*inputs), 1e-9)
    assert_near(lorentz.inner(v, anything), manifold.inner(x, v, anything))
    expected = manifold.egrad2rgrad(x, anything.clone())  # geoopt overwrites its argument
    assert_near(lorentz.egrad2rgrad(x, anything, k=K), expected)
    ours, theirs = (
        with_gradients(f, [x, y])[1] for f in (functools.partial(lorentz.dist, k=K), manifold.dist)
    )
    assert_near(lorentz.egrad2rgrad(x, ours, k=K), lorentz.egrad2rgrad(x, theirs, k=K), 1e-9)


def test_identities(backend):
    x, y = draw_points(30, 6, radius=3, k=K), draw_points(30, 6, radius=3, k=K)
    u, v = lorentz.logmap(x, y, k=K), draw_tangents(x, K)
    assert_near(lorentz.expmap(x, u, k=K), y, 1e-9)
    assert_near(lorentz.inner(u, u), lorentz.sqdist(x, y, k=K), 1e-9)
    assert_near(lorentz.transp(x, y, u, k=K), -lorentz.logmap(y, x, k=K), 1e-9)
    assert_near(lorentz.transp(y, x, lorentz.transp(x, y, v, k=K), k=K), v, 1e-9)
    assert_near(K**0.5 * lorentz.arcosh(-lorentz.inner(x, y) / K), lorentz.dist(x, y, k=K))
    at_origin = (lorentz.logmap0(p, k=K)[:, 1:] for p in (x, y))
    assert_near(lorentz.tangent_dist(*at_origin, k=K), lorentz.dist(x, y, k=K))


def bind_space_coordinates(name):
    """An op as a function of space coordinates."""
    if name == "tangent_dist":
        return lorentz.tangent_dist
    return lambda *rows: getattr(lorentz, name)(*(F.pad(x, (1, 0)) for x in rows))


def assert_accurate(name, inputs, *, ulps=0):
    """The value and gradients are within 1e-5 of mpmath's, plus `ulps` times one ulp's effect."""
    assert all(x.dtype == torch.float32 for x in inputs)
    exact = functools.partial(accuracy.compute_exact, getattr(accuracy, name))
    true_values, allowed = exact(inputs), 1e-5
    if ulps:
        perturbed = (
            [x.nextafter(torch.randn_like(x) * torch.inf) for x in inputs] for _ in range(4)
        )
        allowed += ulps * torch.stack(
            [accuracy.compute_errors(exact(xs), true_values) for xs in perturbed]
        ).amax(0)
    actual = accuracy.compute_errors(
        accuracy.evaluate_with_gradients(bind_space_coordinates(name), inputs), true_values
    )
    assert (actual / allowed).max() <= 1


@every_radius
@pytest.mark.parametrize("name", ["expmap0", "logmap0", "dist0"])
def test_float32_origin_maps_against_mpmath(backend, name, radius):
    assert_accurate(name, [accuracy.draw_rows(radius, 4, 0, tangents=name == "expmap0")])


@every_radius
@both_distances
def test_float32_independent_near_and_origin_pairs_against_mpmath(backend, name, radius):
    for pair in accuracy.draw_pairs(radius, 2, tangents=name == "tangent_dist").values():
        assert_accurate(name, pair)


@every_radius
@both_distances
def test_ranking_scores_and_cdist_are_as_accurate(backend, name, radius):
    for x, y in accuracy.draw_pairs(radius, 2, tangents=name == "tangent_dist").values():
        if name == "tangent_dist":
            rows, scores = torch.arange(len(x)), torch.empty(len(x))
            score_pairs(x, y, scores, "lorentz", user_idx=rows, item_idx=rows)
        else:
            scores = -bind_space_coordinates("cdist")(x, y).diagonal()
        true_values = accuracy.compute_exact(getattr(accuracy, name), [x, y])[0][:, 0]
        assert (scores / true_values + 1).abs().max() < 1e-5


def test_tangent_dist_at_norm_200_against_mpmath(backend):
    far = [accuracy.draw_rows(200, 2, seed, tangents=True) for seed in (0, 1)]
    for pair in (far, *accuracy.draw_pairs(200, 2, tangents=True).values()):
        assert_accurate("tangent_dist", pair)


@every_radius
@both_distances
def test_other_pairs_may_add_four_times_the_effect_of_one_ulp(backend, name, radius):
    x, noise = (
        accuracy.draw_rows(radius, 2, seed, tangents=name == "tangent_dist") for seed in (0, 1)
    )
    for y in (x.nextafter(2 * x), 1.001 * x, -0.7 * x, 0.9 * x + 1e-5 * noise):
        assert_accurate(name, [x, y], ulps=4)


@every_radius
@both_distances
def test_pairs_that_only_rounding_keeps_from_being_collinear(backend, name, radius):
    x = accuracy.draw_rows(radius, 4, 0, tangents=name == "tangent_dist")
    assert_accurate(name, [x, 0.3 * x], ulps=4)


@every_radius
@both_distances
def test_exactly_collinear_pairs_are_accurate_to_radius_5_and_finite_beyond(backend, name, radius):
    x = accuracy.draw_rows(radius, 2, 0, tangents=name == "tangent_dist")
    on_axis = F.pad(x.norm(dim=1, keepdim=True), (0, x.shape[1] - 1))
    for pair in ([x, x / 2], [x / 1024, x], [x, -x], [on_axis, 0.999 * on_axis]):
        if radius <= 5:
            assert_accurate(name, pair, ulps=4)
        assert all(
            actual.isfinite().all()
            for actual in accuracy.evaluate_with_gradients(bind_space_coordinates(name), pair)
        )


@pytest.mark.parametrize("name", ["dist", "sqdist", "tangent_dist"])
def test_the_self_distance_is_exactly_zero(backend, dtype, name):
    radii = 0, 8.75, *accuracy.RADII
    x = torch.cat([accuracy.draw_rows(r, 3, 0, tangents=name == "tangent_dist") for r in radii]).to(
        dtype
    )
    for actual in with_gradients(bind_space_coordinates(name), [x, x]):
        assert not actual.any()
    assert not bind_space_coordinates("cdist")(x, x).diagonal().any()


def test_the_origin_maps_have_the_identity_as_their_gradient_at_zero(backend):
    jacobian = torch.autograd.functional.jacobian(
        lambda u: lorentz.logmap0(lorentz.expmap0(u)), torch.zeros(4)
    )
    assert torch.equal(jacobian, torch.tensor([0.0, 1, 1, 1]).diag())


@pytest.mark.parametrize(("a", "b"), [(4, -4), (200, -200), (200, 199), (20, 60), (1e-3, 200)])
def test_tangents_along_one_axis(backend, a, b):
    u, v = (torch.tensor([float(c), 0.0], requires_grad=True) for c in (a, b))
    d = lorentz.tangent_dist(u, v)
    d.backward()
    assert d.item() == pytest.approx(abs(a - b), rel=1e-6)
    assert u.grad.tolist() == pytest.approx([1 if a > b else -1, 0], rel=1e-5)


def test_arcosh_at_its_edges(backend):
    x = torch.tensor([0.5, 1, 1 + 2**-23, 3e38, torch.inf, torch.nan])
    expected = x.double().clamp(min=1).acosh().float()
    torch.testing.assert_close(lorentz.arcosh(x), expected, equal_nan=True, atol=0, rtol=1e-6)


@pytest.mark.parametrize(
    "name", [name for name in lorentz.__all__ if name not in ("arcosh", "inner")]
)
def test_learnable_curvature(backend, name):
    inputs = [*CASES[name](9, 4)[1], torch.tensor([K], dtype=torch.float64)]

    def bind_library(library):
        return lambda *xs: getattr(library.lorentz, name)(*xs[:-1], k=xs[-1])

    assert_matches(bind_library(hk), bind_library(hk.reference), inputs)


@pytest.mark.parametrize("name", ["dist", "logmap", "cdist"])
@pytest.mark.parametrize("shapes", [[(3, 1, 5), (4, 5)], [(1, 5), (2, 3, 1, 5)], [(6, 5), (1, 5)]])
def test_leading_dimensions_broadcast(backend, name, shapes):
    inputs = [draw_points(*shape) for shape in shapes]
    assert_matches(getattr(lorentz, name), getattr(hk.reference.lorentz, name), inputs)


def test_keepdim_and_a_single_point():
    x, y = draw_points(4), draw_points(2, 3, 4)
    assert lorentz.dist(x, x).shape == ()
    assert lorentz.dist(x, y, keepdim=True).shape == (2, 3, 1)


@pytest.mark.parametrize("k", [0, -1.0, float("nan"), torch.tensor(-1.0)])
def test_curvature_must_be_positive(k):
    for call in (lorentz.dist, lorentz.cdist):
        with pytest.raises(ValueError, match="k must be positive"):
            call(draw_points(2, 3), draw_points(2, 3), k=k)


@pytest.mark.parametrize("width", [*range(1, 12), 17, 18, 33, 51])
def test_every_width_and_every_remainder_of_rows(backend, width):
    x, y = (draw_points(43, width, k=K).float() for _ in range(2))
    for name in ("dist", "logmap"):
        ours, reference = (
            functools.partial(getattr(library.lorentz, name), k=K) for library in (hk, hk.reference)
        )
        assert_matches(ours, reference, [x[width % 8 :], y[width % 8 :]])


def test_transp0_and_the_poincare_maps(backend):
    x, y = draw_points(9, 4, k=K), draw_points(9, 4, k=K)
    u, origin = lorentz.logmap0(y, k=K), torch.zeros_like(x)
    assert_near(lorentz.transp0(x, u, k=K), lorentz.transp(origin, x, u, k=K))
    p, q = lorentz.to_poincare(x, k=K), lorentz.to_poincare(y, k=K)
    assert_near(lorentz.from_poincare(p, k=K), x)
    ratio = (p - q).square().sum(1) / (1 - p.square().sum(1)) / (1 - q.square().sum(1))
    assert_near(K**0.5 * (1 + 2 * ratio).acosh(), lorentz.dist(x, y, k=K))
    assert lorentz.from_poincare(torch.tensor([[1.0, 0], [3, 4]])).isnan().all()


def test_the_centroid_of_two_points_is_their_midpoint_and_of_none_the_origin(backend):
    x = draw_points(2, 5, k=K)
    weights = torch.tensor([[3.0, 3], [0, 0.1], [0, 0]]).double()
    midpoint = lorentz.expmap(x[0], lorentz.logmap(x[0], x[1], k=K) / 2, k=K)
    expected = torch.stack([midpoint, x[1], lorentz.projx(0 * x[0], k=K)])
    for form in (weights, weights.to_sparse(), hk.SparseMatrix(weights.to_sparse())):
        assert_near(lorentz.centroid(x, form, k=K), expected)


@pytest.mark.parametrize("radius", [0.5, 1.4, 1.9, 9])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_float32_centroids_of_a_cluster_far_from_the_origin(backend, is_sparse, radius):
    center = lorentz.expmap0(F.pad(radius * F.normalize(torch.randn(1, 6)), (1, 0)))
    x = lorentz.expmap(center, lorentz.transp0(center, torch.randn(30, 7) / 10))
    weights = torch.rand(5, 30) * (torch.rand(5, 30) < 0.4)

    def bind_library(library):
        return lambda x, w: library.lorentz.centroid(x, w.to_sparse() if is_sparse else w)

    assert_matches(bind_library(hk), bind_library(hk.reference), [x, weights])


def test_centroids_under_tall_dense_weights(backend, dtype):
    inputs = [draw_points(5, 6).to(dtype), torch.rand(70, 5, dtype=dtype)]
    assert_matches(lorentz.centroid, hk.reference.lorentz.centroid, inputs)
