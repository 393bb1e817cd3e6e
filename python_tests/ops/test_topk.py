import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import TOLERANCE, draw_skewed_mask

import hyperrec_kernels as hk
from hyperrec_kernels.reference.ranking import compute_all_scores

SCORES = ["dot", "cosine", "lorentz", "lorentz_sq"]


def assert_best(users, items, k, **settings):
    """The true scores of the returned items are the true best scores, up to rounding."""
    scores, indices = hk.topk(users, items, k, **settings)
    best, expected = hk.reference.topk(users.double(), items.double(), k, **settings)
    assert torch.equal(indices < 0, expected < 0)
    score = settings["score"]
    table = compute_all_scores(
        users.double(), items.double(), score, settings.get("curvature_k", 1.0)
    )
    true_values = F.pad(table, (1, 0), value=-torch.inf).gather(1, indices + 1)
    tolerance = TOLERANCE[users.dtype]
    floor = 0 if score.startswith("lorentz") else tolerance
    for actual in (scores.double(), true_values):
        torch.testing.assert_close(actual, best, rtol=tolerance, atol=floor)
    assert all(len(set(row) - {-1}) == sum(i >= 0 for i in row) for row in indices.tolist())


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(
    ("users", "items", "d", "k"), [(1, 700, 3, 5), (83, 333, 37, 20), (20, 9, 16, 12)]
)
def test_matches_the_reference(backend, dtype, score, users, items, d, k):
    tables = (torch.randn(rows, d, dtype=dtype) / d**0.5 for rows in (users, items))
    exclude = draw_skewed_mask(users + 1, items)[-users:].to_sparse_csr()
    assert_best(*tables, k, exclude=exclude, score=score, curvature_k=0.6)


@pytest.mark.parametrize("radius", [0, 1e-5, 3, 12, 100])
@pytest.mark.parametrize("spread", [1e-5, 1e-2, 1])
def test_lorentz_neighbours_in_a_tight_cluster(backend, radius, spread):
    centre = radius * F.normalize(torch.randn(1, 8))
    users, items = (centre + spread * torch.randn(rows, 8) for rows in (5, 200))
    assert_best(users, items, 4, score="lorentz")


@pytest.mark.parametrize("score", ["dot", "lorentz"])
def test_ties_go_to_the_lower_index(backend, score):
    users, kinds = torch.randint(-3, 4, (7, 4)).float(), torch.randint(-3, 4, (3, 4)).float()
    kind, exclude = torch.randint(3, (600,)), draw_skewed_mask(8, 600)[1:]
    table = compute_all_scores(users, kinds, score, 1.0)[:, kind].masked_fill(exclude, -torch.inf)
    actual = hk.topk(users, kinds[kind], 9, exclude=exclude.to_sparse_csr(), score=score)[1]
    assert torch.equal(actual, table.argsort(descending=True, stable=True)[:, :9])
    assert hk.topk(0 * users, 0 * kinds[kind], 3, score=score)[1].tolist() == [[0, 1, 2]] * 7


@pytest.mark.parametrize(("users", "items", "k"), [(0, 5, 2), (3, 0, 2), (3, 5, 0)])
def test_nothing_to_rank(backend, users, items, k):
    scores, indices = hk.topk(torch.ones(users, 2), torch.ones(items, 2), k)
    assert scores.tolist() == [[-torch.inf] * k] * users
    assert indices.tolist() == [[-1] * k] * users


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("score", SCORES)
def test_rows_that_cannot_be_ranked_are_refused(score, value):
    items = torch.ones(5, 2)
    items[3, 1] = value
    with pytest.raises(ValueError, match="items must have finite rows"):
        hk.topk(torch.ones(1, 2), items, 2, score=score)


def test_bad_arguments_are_named():
    table = torch.ones(3, 2)
    with pytest.raises(ValueError, match=r"exclude must have shape \(3, 3\), got \(3, 4\)"):
        hk.topk(table, table, 1, exclude=torch.eye(3, 4).to_sparse_csr())
    with pytest.raises(ValueError, match="k must be between 0"):
        hk.topk(table, table, -1)
    with pytest.raises(TypeError, match="k must be an integer"):
        hk.topk(table, table, 1.5)


@pytest.mark.parametrize("score", ["dot", "cosine"])
@pytest.mark.parametrize("scale", [1e-18, 1, 1e15])
def test_gaps_far_finer_than_the_screen(backend, dtype, score, scale):
    users = torch.randn(12, 40, dtype=dtype)
    items = scale * (torch.randn(40, dtype=dtype) + 1e-4 * torch.randn(200, 40, dtype=dtype))
    batched = hk.topk(users, items, 5, score=score)
    separately = [
        hk.topk(user[None], items, 5, score=score) for user in users
    ]  # without the screen
    assert all(map(torch.equal, batched, map(torch.cat, zip(*separately, strict=True))))


@given(
    st.sampled_from(SCORES),
    st.integers(1, 70),
    st.integers(0, 200),
    st.integers(1, 40),
    st.integers(0, 9),
)
def test_any_sizes_and_rows_of_very_different_lengths(backend, score, users, items, d, k):
    tables = (torch.randn(n, d) * 10 ** (-4 * torch.rand(n, 1)) / d**0.5 for n in (users, items))
    assert_best(*tables, k, score=score)


@pytest.mark.parametrize("score", SCORES)
def test_prepared_items_and_item_mask(backend, dtype, score):
    users, items = torch.randn(3, 70, dtype=dtype) / 4, torch.randn(700, 70, dtype=dtype) / 4
    settings = {"score": score, "curvature_k": 0.6}
    prepared = hk.prepare_items(items, **settings)
    settings["item_mask"] = (torch.rand(700, 2) < 0.5)[:, 0]
    settings["exclude"] = draw_skewed_mask(4, 700)[1:].to_sparse_csr()
    assert_best(users, items, 9, **settings)
    actual, expected = (hk.topk(users, table, 9, **settings) for table in (prepared, items))
    assert all(map(torch.equal, actual, expected))


def test_prepared_items_can_be_memory_mapped(tmp_path):
    users, items = torch.randn(2, 5), torch.randn(100, 5)
    torch.save(tuple(hk.prepare_items(items)), tmp_path / "items.pt")
    prepared = hk.PreparedItems(*torch.load(tmp_path / "items.pt", mmap=True))
    assert torch.equal(hk.topk(users, prepared, 7)[1], hk.reference.topk(users, items, 7)[1])


def test_prepared_items_are_checked():
    items = torch.ones(3, 2)
    prepared = hk.prepare_items(items, score="cosine")
    with pytest.raises(ValueError, match=r"must be 'cosine' and 1\.0, as in prepare_items"):
        hk.topk(items, prepared, 1)
    with pytest.raises(ValueError, match="codes must have shape"):
        hk.topk(items, prepared._replace(items=torch.ones(65, 2)), 1, score="cosine")
    with pytest.raises(ValueError, match="codes and terms must be given together"):
        hk.topk(items, prepared._replace(terms=None), 1, score="cosine")
    with pytest.raises(ValueError, match="items must have finite rows"):
        hk.prepare_items(items / 0)
    with pytest.raises(ValueError, match="users must have finite rows"):
        hk.topk(items / 0, prepared, 1, score="cosine")


@pytest.fixture
def cpu_backend(backend):
    if backend in ("emulated", "gpu"):
        pytest.skip("tests the CPU's screen and selection")


@pytest.mark.usefixtures("cpu_backend")
@pytest.mark.parametrize("d", [1, 2, 4, 31, 64, 65, 200])
@pytest.mark.parametrize("score", ["dot", "lorentz"])
def test_rows_at_the_limits_of_the_integer_sums(score, d):
    """Equal magnitudes in few columns saturate a pair, and those of one group overflow its sum."""
    columns = torch.arange(d)
    supports = torch.stack([columns < 1, columns < 2, columns % 4 < 2, columns < 64, columns >= 0])
    users = torch.cat([supports, supports * torch.randn(5, d).sign()]) / d**0.5
    items = torch.cat([users, -users]).repeat(20, 1) * (1 + torch.rand(400, 1))
    assert_best(torch.cat([users, -users]), items, 3, score=score)


@pytest.mark.usefixtures("cpu_backend")
@pytest.mark.parametrize("score", ["dot", "lorentz"])
@pytest.mark.parametrize(("spread", "k"), [(1, 600), (1e-3, 3), (1e-3, 600), (0, 600)])
def test_long_lists_and_full_buffers(dtype, score, spread, k):
    users = torch.randn(48, 6, dtype=dtype)
    items = torch.randn(6, dtype=dtype) + spread * torch.randn(6000, 6, dtype=dtype)
    scores, indices = hk.topk(users, items, k, score=score)
    all_scores, all_indices = hk.topk(users[:2], items, len(items), score=score)
    assert torch.equal(scores[:2], all_scores[:, :k])
    assert torch.equal(indices[:2], all_indices[:, :k])
    assert ((scores.diff() < 0) | ((scores.diff() == 0) & (indices.diff() > 0))).all()
    assert_best(users[:2], items, k, score=score)


@pytest.mark.usefixtures("cpu_backend")
@pytest.mark.parametrize("radius", [1e-3, 1, 40])
def test_lorentz_scores_that_tie_only_after_rounding(radius):
    users, items = radius * F.normalize(torch.randn(12, 8)), 1e-8 * radius * torch.randn(300, 8)
    all_indices = hk.topk(users, items, 300, score="lorentz")[1]
    assert torch.equal(hk.topk(users, items, 5, score="lorentz")[1], all_indices[:, :5])


@pytest.mark.usefixtures("cpu_backend")
@pytest.mark.parametrize("score", SCORES)
def test_users_whose_threshold_is_below_that_of_the_users_before(score):
    users, items = torch.randn(1, 8) + 0.01 * torch.randn(300, 8), torch.randn(400, 8)
    exclude = torch.zeros(300, 400, dtype=torch.bool)
    table = compute_all_scores(users, items, score, 1.0)
    exclude[100::99] = table[100::99] > table.median()
    exclude[-1, 3:] = True
    assert_best(users, items, 5, exclude=exclude.to_sparse_csr(), score=score)


@pytest.mark.usefixtures("cpu_backend")
@pytest.mark.parametrize("score", ["dot", "cosine", "lorentz"])
@pytest.mark.parametrize(("spread", "d"), [(0, 1), (1e-6, 9), (1e-3, 70), (0.1, 3), (0.5, 32)])
def test_collapsed_tables_rank_as_without_the_screen(dtype, score, spread, d):
    centre = torch.randn(d, dtype=dtype)
    users, items = (centre + spread * torch.randn(rows, d, dtype=dtype) for rows in (12, 300))
    users[::3], users[1], users[2] = torch.randn(4, d), -users[1], 0
    items[1::7] *= torch.randn(43, 1)
    items[5], items[6], items[7] = 0, 1e-20 * centre, torch.randn(d)
    actual = hk.topk(users, hk.prepare_items(items, score=score), 5, score=score)
    expected = hk.topk(users, items, len(items), score=score)
    assert all(torch.equal(x, y[:, :5]) for x, y in zip(actual, expected, strict=True))


@pytest.mark.usefixtures("cpu_backend")
def test_the_margins_of_the_screen_shrink_with_the_spread_of_the_items():
    signs = torch.randn(200, 1).sign()
    items = F.normalize(signs * torch.randn(64) + 0.01 * torch.randn(200, 64))
    assert hk.prepare_items(items).terms[1, :200].max() < 1e-3  # 0.02 for unrelated items


def test_a_numpy_mask_and_items_prepared_at_a_learned_curvature():
    points, k = hk.lorentz.expmap0(torch.randn(30, 5)), hk.nn.LearnedCurvature(0.7)()
    settings = {"score": "lorentz_points", "curvature_k": k}
    prepared = hk.prepare_items(points, **settings)
    settings["item_mask"] = (torch.arange(30) % 2 == 1).numpy()
    expected = hk.reference.topk(points, points, 4, **settings)[1]
    assert torch.equal(hk.topk(points, prepared, 4, **settings)[1], expected)
    with pytest.raises(ValueError, match="as in prepare_items"):
        hk.topk(points, prepared, 4, **settings | {"curvature_k": 2 * k})
