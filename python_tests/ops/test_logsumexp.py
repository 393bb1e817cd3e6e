"""`matmul_logsumexp` and `info_nce_loss`, beyond the shared contract."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from conftest import CPU_BACKENDS
from support import assert_matches, assert_near, draw_points, with_gradients
from torch.profiler import ProfilerActivity, profile

import hyperrec_kernels as hk
from hyperrec_kernels._core import native
from hyperrec_kernels.ops.logsumexp import matmul
from hyperrec_kernels.ops.logsumexp.passes import should_keep_terms

SCORES = ["dot", "lorentz", "lorentz_sq"]


def draw_table(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype) / max(shape[-1], 1) ** 0.5


def assert_matches_reference(*inputs, **settings):
    """`inputs` are the queries, the keys and optionally a temperature."""

    def call(library, queries, keys, temperature=0.5):
        return library.matmul_logsumexp(queries, keys, temperature=temperature, **settings)

    assert_matches(functools.partial(call, hk), functools.partial(call, hk.reference), inputs)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(
    ("batch", "query_count", "key_count", "width"),
    [(1, 70, 101, 12), (16, 3, 5, 32), (1, 9, 40, 51), (1, 9, 35, 128), (1, 5, 33, 260)],
)
def test_each_score_with_a_learned_temperature(
    backend, dtype, score, batch, query_count, key_count, width
):
    tables = [draw_table(batch, count, width, dtype=dtype) for count in (query_count, key_count)]
    assert_matches_reference(*tables, torch.tensor(0.5, dtype=dtype), score=score, curvature_k=0.6)


@pytest.mark.parametrize("score", SCORES[:2])
def test_several_chunks_of_queries_and_of_keys_in_one_task(score):
    assert_matches_reference(draw_table(2, 530, 5), draw_table(2, 200, 5), score=score)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("keeps_terms", [False, True])
@pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
def test_kept_and_recomputed_terms(backend, dtype, monkeypatch, keeps_terms, score):
    """First one task has several chunks of both tables, and then the tables have several parts."""
    monkeypatch.setattr(matmul, "should_keep_terms", lambda *_: keeps_terms)
    for min_part_size, shape in [(1000, (2, 267, 99, 3)), (16, (1, 75, 40, 11))]:
        monkeypatch.setattr(native.Backend, "get_threshold", lambda *_, n=min_part_size, **__: n)
        tables = [draw_table(shape[0], count, shape[3], dtype=dtype) for count in shape[1:3]]
        assert_matches_reference(*tables, torch.tensor(0.5, dtype=dtype), score=score)


def test_terms_are_kept_only_for_small_blocks_with_gradients():
    block, large = (draw_table(2, count, 64).requires_grad_() for count in (512, 513))
    assert should_keep_terms(block, block)
    assert not should_keep_terms(large, large)
    assert not should_keep_terms(block.detach(), block.detach())
    with torch.no_grad():
        assert not should_keep_terms(block, block)


def test_a_full_chunk_of_keys(backend):
    """A batch of 16 is not split into parts, so the sanitizers see the whole workspace in use."""
    assert_matches_reference(draw_table(16, 8, 4), draw_table(16, 97, 4))


@pytest.mark.parametrize(
    ("query_shape", "key_shape"),
    [
        ((2, 3, 5, 4), (7, 4)),
        ((5, 4), (2, 7, 4)),
        ((2, 1, 5, 4), (3, 7, 4)),
        ((0, 5, 4), (0, 7, 4)),
        ((5, 0), (7, 0)),
        ((5, 4), (1, 4)),
    ],
)
def test_shapes(backend, query_shape, key_shape):
    assert_matches_reference(draw_table(*query_shape), draw_table(*key_shape))


@pytest.mark.parametrize("score", SCORES[:2])
def test_no_keys_give_minus_infinity(backend, score):
    call = functools.partial(hk.matmul_logsumexp, score=score)
    out, grad_queries, _ = with_gradients(call, [draw_table(3, 4), draw_table(0, 4)])
    assert out.tolist() == [-math.inf] * 3
    assert not grad_queries.any()


@pytest.mark.parametrize("magnitude", [1e4, 1e17])
def test_large_logits_select_the_best_key(backend, magnitude):
    assert_matches_reference(magnitude * draw_table(20, 8), magnitude * draw_table(100, 8))


@pytest.mark.parametrize("logit", [1e30, -1e30])
def test_equal_large_logits_share_the_gradient(backend, logit):
    keys = torch.full((40, 1), logit, requires_grad=True)
    out = hk.matmul_logsumexp(torch.ones(1, 1), keys)
    out.backward()
    assert_near(out, torch.tensor([logit]))
    assert_near(keys.grad, torch.full((40, 1), 1 / 40))


def test_overflow_gives_infinity():
    assert hk.matmul_logsumexp(torch.tensor([[1e30]]), torch.tensor([[1e30], [1.0]])) == math.inf


@pytest.mark.parametrize("score", SCORES[:2])
def test_nan_reaches_only_the_rows_that_read_it(backend, score):
    queries, keys = draw_table(2, 5, 4), draw_table(2, 40, 4)
    queries[0, 1, 2] = keys[1, 33, 0] = math.nan
    out = hk.matmul_logsumexp(queries, keys, score=score)
    assert out.isnan().tolist() == [[False, True, False, False, False], [True] * 5]


@pytest.mark.parametrize("score", SCORES[1:])
@pytest.mark.parametrize("radius", [1e-3, 30.0])
def test_lorentz_scores_near_the_origin_and_far_from_it(backend, score, radius):
    tables = [radius * F.normalize(draw_table(count, 16), dim=1) for count in (9, 40)]
    temperature = 2 * radius if score == "lorentz" else 4 * radius**2
    assert_matches_reference(*tables, torch.tensor(temperature), score=score)


@pytest.mark.parametrize("radius", [0.0, 1e-3, 1.0, 4.0])
def test_coincident_rows_have_a_bounded_error_and_gradient(backend, radius):
    rows = radius * F.normalize(draw_table(20, 1, 8), dim=-1)
    call = functools.partial(hk.matmul_logsumexp, score="lorentz")
    out, *gradients = with_gradients(call, [rows, rows])
    assert out.abs().max() <= 2e-3 * math.sinh(radius) + 1e-12
    assert max(gradient.abs().max() for gradient in gradients) <= 0.2


def test_points_are_rejected():
    points = draw_points(6, 4)
    with pytest.raises(ValueError, match="takes tangents at the origin"):
        hk.matmul_logsumexp(points, points, score="lorentz")


@pytest.mark.parametrize("function", [hk.matmul_logsumexp, hk.info_nce_loss])
def test_memory_is_linear_in_the_rows(function):
    tables = [draw_table(2048, 4), draw_table(2048, 4)]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        with_gradients(function, tables)
    largest = max(event.self_cpu_memory_usage for event in profiler.events())
    assert tables[0].nbytes <= largest <= 8 * tables[0].nbytes


def test_info_nce_loss_is_the_cross_entropy_of_cosines(backend, dtype):
    def compute_expected(queries, keys, temperature):
        logits = F.cosine_similarity(queries[:, :, None], keys[:, None], dim=-1) / temperature
        return F.cross_entropy(logits.flatten(0, 1), torch.arange(11).repeat(2))

    inputs = [*draw_table(2, 2, 11, 6, dtype=dtype), torch.tensor([0.125], dtype=dtype)]
    for library in (hk, hk.reference):
        assert_matches(
            lambda *xs, library=library: library.info_nce_loss(*xs[:2], temperature=xs[2]),
            compute_expected,
            inputs,
        )


def test_info_nce_loss_over_several_chunks_with_and_without_gradients():
    tables = [draw_table(1, 2, 300, 5), draw_table(1, 2, 300, 5)]
    assert_matches(hk.info_nce_loss, hk.reference.info_nce_loss, tables)
    assert_near(hk.info_nce_loss(*tables), hk.reference.info_nce_loss(*tables))


@pytest.mark.parametrize("function", [hk.matmul_logsumexp, hk.info_nce_loss])
@pytest.mark.parametrize(
    ("temperature", "error"),
    [
        (0, ValueError),
        (math.nan, ValueError),
        (torch.tensor(-1.0), ValueError),
        (torch.ones(2), ValueError),
        ("1", TypeError),
    ],
)
def test_an_invalid_temperature_is_named(function, temperature, error):
    with pytest.raises(error, match="temperature must be"):
        function(*draw_table(2, 3, 4), temperature=temperature)


def test_invalid_shapes_and_settings_are_named():
    table = draw_table(3, 4)
    for queries, keys in [(table[0], table), (draw_table(2, 3, 4), draw_table(3, 3, 4))]:
        with pytest.raises(ValueError, match="queries and keys must have shapes"):
            hk.matmul_logsumexp(queries, keys)
    with pytest.raises(ValueError, match=r"keys must have shape \(3, 4\), got \(2, 4\)"):
        hk.info_nce_loss(table, table[:2])
    with pytest.raises(ValueError, match="score must be one of dot, lorentz, lorentz_sq"):
        hk.matmul_logsumexp(table, table, score="cosine")
    with pytest.raises(ValueError, match="curvature_k must be positive"):
        hk.matmul_logsumexp(table, table, score="lorentz", curvature_k=0)
