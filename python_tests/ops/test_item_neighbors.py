"""The kernels of re-ranking: each item's neighbours, and the reordering of candidates."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import draw_skewed_mask

from hyperrec_kernels._core import native
from hyperrec_kernels.ops.motif.neighbors import _split_hyperedges, find_item_neighbors
from hyperrec_kernels.ops.rerank.candidates import compute_affinities, rerank_candidates
from hyperrec_kernels.sparse import to_csr


def as_csr(dense):
    return to_csr(dense.to_sparse_csr())


def compute_dense_weights(mask):
    normalized = mask.double() / (mask.sum(1, True) * mask.sum(0)).clamp(min=1).double().sqrt()
    return (normalized.T @ normalized).fill_diagonal_(0)


def assert_are_strongest(actual, expected, neighbor_count):
    """Which of two weights that are equal to within rounding is kept is left open."""
    assert torch.equal(actual.offsets.diff(), (expected > 0).sum(1).clamp(max=neighbor_count))
    keys = actual.get_row_indices() * len(expected) + actual.columns
    assert (keys.diff() > 0).all()
    torch.testing.assert_close(actual.values, expected.flatten()[keys].float(), rtol=1e-4, atol=0)
    kept_totals = actual.to_torch().to_dense().sum(1)
    best_totals = expected.topk(min(neighbor_count, len(expected))).values.sum(1)
    torch.testing.assert_close(kept_totals, best_totals.float(), rtol=1e-4, atol=0)


@settings(max_examples=8)
@given(
    st.integers(1, 12), st.integers(1, 9), st.floats(0, 1), st.integers(1, 9), st.integers(0, 99)
)
def test_random_neighbors_equal_the_dense_product(backend, users, items, density, count, seed):
    torch.manual_seed(seed)
    mask = torch.rand(users, items) < density
    assert_are_strongest(
        find_item_neighbors(as_csr(mask), count, 99), compute_dense_weights(mask), count
    )


@pytest.mark.parametrize("degree_power", [0.0, 0.25])
def test_a_lower_degree_power_is_scaled_by_the_largest_degree(backend, degree_power):
    mask = torch.rand(30, 9) < torch.linspace(0, 1, 9)
    degrees = mask.sum(0).double()
    expected = compute_dense_weights(mask) * degrees.outer(degrees) ** (0.5 - degree_power)
    actual = find_item_neighbors(as_csr(mask), 3, 99, degree_power=degree_power)
    assert_are_strongest(actual, expected / 30 ** (1 - 2 * degree_power), 3)


@pytest.mark.parametrize("uses_scratch", [False, True])
def test_items_whose_sums_would_overflow_32_bits(backend, uses_scratch, monkeypatch):
    overrides = {"copurchases": {"uses_scratch": uses_scratch}}
    for device_type, current in list(native.backends.items()):
        replacement = dataclasses.replace(current, overrides=overrides)
        monkeypatch.setitem(native.backends, device_type, replacement)
    mask = torch.rand(1500, 36) < 0.03
    mask[:, [2, 35]] = True
    expected = compute_dense_weights(mask)
    assert expected[2, 35] * 1500 * 2**24 > 2**32
    assert_are_strongest(find_item_neighbors(as_csr(mask), 7, 99), expected, 7)


@pytest.mark.parametrize("density", [0.005, 0.4])
def test_short_and_long_rows_among_many_items(density):
    """The CPU lists a short row's candidates sparsely, and filters those of a long row."""
    mask = torch.rand(30, 1200) < density
    assert_are_strongest(find_item_neighbors(as_csr(mask), 5, 999), compute_dense_weights(mask), 5)


def test_ties_in_long_rows_go_to_the_lower_index():
    neighbors = find_item_neighbors(as_csr(torch.ones(1, 1100)), 3, 1100)
    assert neighbors.columns.view(-1, 3)[[1, -1]].tolist() == [[0, 2, 3], [0, 1, 2]]


def test_tied_neighbors_go_to_the_lower_index(backend):
    neighbors = find_item_neighbors(as_csr(torch.ones(2, 4)), 2, 99)
    assert neighbors.columns.tolist() == [1, 2, 0, 2, 0, 1, 0, 1]
    assert neighbors.values.tolist() == pytest.approx([0.25] * 8)


def test_neighbors_have_the_same_bits_on_every_backend(backend, monkeypatch):
    mask = draw_skewed_mask(50, 20)
    actual = find_item_neighbors(as_csr(mask), 6, 8)
    monkeypatch.undo()
    expected = find_item_neighbors(as_csr(mask.cpu()), 6, 8)
    assert [x.tolist() for x in actual[:3]] == [x.tolist() for x in expected[:3]]


def test_large_users_are_split_without_bias():
    mask = torch.rand(600, 60) < torch.linspace(0, 1, 600)[:, None]
    matrix = as_csr(mask)
    offsets, members = _split_hyperedges(matrix, 25)
    assert offsets.diff().max() == 25
    assert torch.isin(matrix.offsets, offsets).all()
    owners = matrix.get_row_indices()
    assert torch.equal((owners * 60 + members).sort().values, owners * 60 + matrix.columns)
    actual = find_item_neighbors(matrix, 60, 25).to_torch().to_dense()
    expected = compute_dense_weights(mask)
    for distance in (1, 2, 30):  # contiguous or interleaved parts would favour some distances
        ratio = actual.diagonal(distance).sum() / expected.diagonal(distance).sum()
        assert ratio == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize(("user_count", "candidate_count"), [(0, 3), (1, 1), (20, 37)])
def test_affinities_equal_the_dense_product(backend, user_count, candidate_count):
    history = torch.rand(user_count, 50) * draw_skewed_mask(user_count, 50)
    neighbors = torch.rand(50, 50) * draw_skewed_mask(50, 50)
    candidates = (torch.rand(user_count, 51).argsort(1) - 1)[:, :candidate_count]
    actual = compute_affinities(as_csr(history), as_csr(neighbors), candidates)
    expected = (history @ neighbors).gather(1, candidates.clamp(min=0)) * (candidates >= 0)
    torch.testing.assert_close(actual, expected)


def test_reranking_equals_a_stable_sort(backend, dtype):
    scores = torch.randint(9, (20, 45)).sort(descending=True).values.to(dtype)
    candidates, affinities = torch.rand(20, 45).argsort(1), torch.randn(20, 45).relu()
    is_padding = torch.arange(45) >= 3 * torch.arange(20)[:, None]
    scores[is_padding], candidates[is_padding], affinities[is_padding] = -torch.inf, -1, 0
    affinities[7] = 0
    means = affinities.sum(1, True) / (~is_padding).sum(1, True)
    adjusted = scores + 1.5 * (affinities / means).nan_to_num().log1p()
    expected, order = adjusted.sort(descending=True, stable=True)
    actual_scores, actual_candidates = rerank_candidates(scores, candidates, affinities, 1.5)
    torch.testing.assert_close(actual_scores, expected, rtol=1e-6, atol=1e-6)
    assert torch.equal(actual_candidates, candidates.gather(1, order))
