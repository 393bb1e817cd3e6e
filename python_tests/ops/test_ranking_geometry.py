"""Ranking with a learned curvature and temperature, on points, and on near pairs."""

import pytest
import torch
import torch.nn.functional as F
from support import OpRecorder, assert_matches, assert_near, draw_points, with_gradients

import hyperrec_kernels as hk
from hyperrec_kernels import lorentz
from hyperrec_kernels.ops.ranking import own_negatives

pytestmark = pytest.mark.usefixtures("low_shared_negatives_threshold")
K = 1.7
ROW_COUNT = 12
NEGATIVE_SHAPES = {"scattered": (12, 3), "grouped": (12, 3), "many": (12, 9), "shared": (1, 5)}
LORENTZ_SCORES = ["lorentz", "lorentz_sq", "lorentz_points", "lorentz_points_sq"]


@pytest.fixture(params=NEGATIVE_SHAPES)
def batch(request, monkeypatch):
    """Indices into tables of ROW_COUNT rows that select one algorithm. User i's positive is i."""
    if request.param == "grouped":
        monkeypatch.setattr(own_negatives, "_MAX_SCATTERED_PAIRS_PER_ROW", 0)
    rows = torch.randperm(ROW_COUNT)
    return rows, rows, torch.randint(ROW_COUNT, NEGATIVE_SHAPES[request.param])


def draw_table(score, radius=1.0):
    points = draw_points(ROW_COUNT, 6, radius=radius, k=K)
    return points if "points" in score else hk.reference.lorentz.logmap0(points, k=K)[:, 1:]


@pytest.mark.parametrize(
    ("score", "loss", "reduction"),
    [
        ("dot", "bpr", "mean"),
        ("cosine", "softmax", "none"),
        ("lorentz", "softmax", "sum"),
        ("lorentz_sq", "margin", "none"),
        ("lorentz_points", "margin", "mean"),
        ("lorentz_points_sq", "bpr", "sum"),
    ],
)
def test_temperature_and_curvature_may_be_learned(backend, batch, score, loss, reduction):
    inputs = [draw_table(score), draw_table(score), *torch.tensor([[0.7], [K]]).double()]
    settings = {"score": score, "loss": loss, "reduction": reduction}

    def bind_library(library):
        return lambda users, items, temperature, k: library.ranking_loss(
            users, items, *batch, **settings, temperature=temperature, curvature_k=k
        )

    assert_matches(bind_library(hk), bind_library(hk.reference), inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_only_the_settings_need_a_gradient(batch, dtype):
    tables = [draw_table("lorentz", radius=2).to(dtype) for _ in range(2)]

    def bind_library(library, tables):
        return lambda temperature, k: library.ranking_loss(
            *tables, *batch, score="lorentz", loss="bpr", temperature=temperature, curvature_k=k
        )

    settings = torch.tensor([0.7, K])
    actual = with_gradients(bind_library(hk, tables), settings)
    expected = with_gradients(
        bind_library(hk.reference, [x.double() for x in tables]), settings.double()
    )
    # The gradient of k is a difference, of terms as large as the gradient of the temperature.
    assert_near(torch.stack(actual[1:]), torch.stack(expected[1:]))


def test_learned_settings_compile_and_have_second_derivatives():
    rows = torch.arange(ROW_COUNT)

    def compute_loss(users, items, temperature, k):
        settings = {"score": "lorentz_points", "temperature": temperature, "curvature_k": k}
        return hk.ranking_loss(users, items, rows, rows, rows.roll(1), loss="bpr", **settings)

    inputs = [draw_table("points"), draw_table("points"), *torch.tensor([0.7, K]).double()]
    compiled = torch.compile(compute_loss, backend="aot_eager", fullgraph=True)
    assert_matches(compiled, compute_loss, inputs)
    leaves = [x.clone().requires_grad_() for x in inputs]
    assert torch.autograd.gradgradcheck(compute_loss, leaves, fast_mode=True)


def test_a_ranking_head_learns_its_temperature_and_curvature(batch):
    settings = {"temperature": torch.tensor(0.7), "curvature_k": torch.tensor(K)}
    parameters = {name: torch.nn.Parameter(x) for name, x in settings.items()}
    head = hk.nn.RankingHead(ROW_COUNT, ROW_COUNT, score="lorentz", **parameters)
    head(hk.nn.Batch(*batch), *torch.randn(2, ROW_COUNT, 3)).backward()
    assert [bool(p.grad != 0) for p in head.parameters()] == [True, True]


@pytest.mark.parametrize("name", ["temperature", "curvature_k"])
def test_a_tensor_setting_must_be_one_positive_number(batch, name):
    tables = torch.randn(2, ROW_COUNT, 3)
    for value, message in ((torch.tensor(-1.0), "positive"), (torch.ones(2), "one number")):
        with pytest.raises(ValueError, match=f"{name} must be {message}"):
            hk.ranking_loss(*tables, *batch, score="lorentz", **{name: value})


@pytest.mark.parametrize("score", LORENTZ_SCORES)
def test_near_pairs_have_the_gradient_of_the_distance(backend, dtype, batch, score):
    """Every negative is the last item, so each other item's gradient is that of its near pair."""
    users = draw_table(score, radius=2).to(dtype)
    offset = 1e-6 if dtype == torch.float32 else 1e-13
    items = users * (1 + offset * torch.randn_like(users))
    rows = batch[0].clamp(max=ROW_COUNT - 2)
    indices = rows, rows, torch.full_like(batch[2], ROW_COUNT - 1)
    measure = lorentz.dist if "points" in score else lorentz.tangent_dist

    def compute_loss(users, items):
        settings = {"score": score, "margin": 100.0, "reduction": "sum", "curvature_k": K}
        return hk.ranking_loss(users, items, *indices, **settings)

    def compose_loss(users, items):
        positive, negative = (
            measure(users[rows], x, k=K) ** (2 if score.endswith("sq") else 1)
            for x in (items[rows], items[-1])
        )
        return (100 + positive - negative).sum()

    _, grad_users, grad_items = with_gradients(compute_loss, [users, items])
    _, expected_users, expected_items = with_gradients(compose_loss, [users, items])
    assert_near(grad_users, expected_users)
    assert_near(grad_items[:-1], expected_items[:-1], 4 * torch.finfo(dtype).eps ** 0.9)


def test_near_negatives_have_the_gradient_of_the_distance(backend, batch):
    """All rows lie in one tight cluster, so every pair is near."""
    users, items = torch.randn(6) * (1 + 1e-5 * torch.randn(2, ROW_COUNT, 6))

    def bind_library(library):
        return lambda *tables: library.ranking_loss(*tables, *batch, score="lorentz", loss="bpr")

    assert_matches(bind_library(hk), bind_library(hk.reference), [users, items])


def test_cdist_has_the_gradient_of_dist_for_near_pairs(backend):
    x, y = draw_points(5) * (1 + 1e-12 * torch.randn(2, 40, 6).double())
    assert_matches(lorentz.cdist, lambda x, y: lorentz.dist(x[:, None], y), [x, y])


@pytest.mark.parametrize("radius", [1e-3, 5, 12, 30])
def test_float32_points_at_any_radius(backend, batch, radius):
    tangents = F.pad(radius * F.normalize(torch.randn(2, ROW_COUNT, 6), dim=-1), (1, 0))

    def bind_library(library):
        return lambda *t: library.ranking_loss(*t, *batch, score="lorentz_points", margin=100.0)

    assert_matches(bind_library(hk), bind_library(hk.reference), lorentz.expmap0(tangents))


def test_both_backward_algorithms_give_the_same_bits_for_any_thread_count(monkeypatch):
    tables, indices = torch.randn(2, 900, 2), torch.randint(900, (3, 30_000))
    threads = torch.get_num_threads()
    for limit in (0, 1024):
        monkeypatch.setattr(own_negatives, "_MAX_SCATTERED_PAIRS_PER_ROW", limit)
        results = []
        try:
            for count in (1, 3):
                torch.set_num_threads(count)
                with OpRecorder() as recorder:
                    results.append(
                        with_gradients(
                            lambda *t: hk.ranking_loss(*t, *indices, score="lorentz"), tables
                        )
                    )
        finally:
            torch.set_num_threads(threads)
        assert recorder.calls[0][0].name() == "hyperrec::own_loss_forward"
        assert all(map(torch.equal, *results))


@pytest.mark.parametrize("score", LORENTZ_SCORES)
@pytest.mark.parametrize("k", [K, torch.tensor(K, requires_grad=True)], ids=["number", "tensor"])
def test_topk_takes_points_and_a_tensor_curvature(backend, score, k):
    users, items = draw_table(score).float(), draw_table(score).float()
    settings = {"score": score, "curvature_k": torch.as_tensor(k).item()}
    expected_scores, expected_indices = hk.reference.topk(users, items, 5, **settings)
    prepared = hk.prepare_items(items, **settings)
    for table, curvature in ((items, k), (prepared, prepared.curvature_k)):
        scores, indices = hk.topk(users, table, 5, score=score, curvature_k=curvature)
        assert torch.equal(indices, expected_indices)
        assert_near(scores, expected_scores)
        assert not scores.requires_grad


@pytest.mark.parametrize("score", ["lorentz", "lorentz_sq"])
def test_logsumexp_learns_its_curvature(backend, score):
    inputs = [draw_table(score), draw_table(score), *torch.tensor([[0.7], [K]]).double()]

    def bind_library(library):
        return lambda queries, keys, temperature, k: library.matmul_logsumexp(
            queries, keys, score=score, temperature=temperature, curvature_k=k
        )

    assert_matches(bind_library(hk), bind_library(hk.reference), inputs)
