import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_matches, assert_near, draw_skewed_mask, skip_on_gpu, with_gradients

import hyperrec_kernels as hk

INF = torch.inf


def build_matrix(row_lengths):
    mask = torch.arange(max(row_lengths)) < torch.tensor(row_lengths)[:, None]
    return hk.SparseMatrix(mask.to_sparse_coo())


def apply_softmax_by_row(row_lengths, scores):
    return torch.cat([row.softmax(0) for row in scores.split(row_lengths)])


@given(
    st.lists(st.sampled_from([0, 1, 2, 7, 8, 9, 17, 40]), min_size=1, max_size=6),
    st.sampled_from([(), (0,), (1,), (2,), (3,), (4,), (6,), (8,), (16,), (35,)]),
)
def test_rows_of_any_length_with_any_head_count(backend, row_lengths, heads):
    a = build_matrix(row_lengths)
    assert_matches(
        lambda scores: hk.edge_softmax(a, scores),
        lambda scores: apply_softmax_by_row(row_lengths, scores),
        [torch.randn(a.nnz, *heads)],
    )


@pytest.mark.parametrize("shift", [-1e4, 1e4])
def test_a_long_row_of_large_scores(backend, shift):
    row_lengths = [3, 2100, 2]
    a = build_matrix(row_lengths)
    assert_matches(
        lambda scores: hk.edge_softmax(a, scores),
        lambda scores: apply_softmax_by_row(row_lengths, scores),
        [torch.randn(a.nnz, 2) + shift],
    )


@pytest.mark.parametrize("library", [hk, hk.reference], ids=["kernel", "reference"])
def test_masked_and_invalid_scores_affect_only_their_row(backend, library):
    a, lowest = build_matrix([3, 2, 2, 2, 2, 1]), torch.finfo(torch.float32).min
    scores = torch.tensor([5, -INF, 5, -INF, -INF, lowest, lowest, torch.nan, 0, INF, 0, 7])
    out, grad = with_gradients(lambda scores: library.edge_softmax(a, scores), [scores])
    assert out.nan_to_num(-1).tolist() == [0.5, 0, 0.5, 0, 0, 0.5, 0.5, -1, -1, -1, -1, 1]
    assert grad[[1, 3, 4, 11]].tolist() == [0, 0, 0, 0]


def test_a_gradient_that_is_expanded_over_the_heads(backend):
    a = build_matrix([5, 9])
    assert_matches(
        lambda scores: hk.edge_softmax(a, scores).sum(1),
        lambda scores: apply_softmax_by_row([5, 9], scores).sum(1),
        [torch.randn(14, 3)],
    )


def test_every_form_takes_the_scores_in_csr_order():
    mask = draw_skewed_mask(9, 12)
    scores = torch.randn(int(mask.sum()))
    expected = apply_softmax_by_row(mask.sum(1).tolist(), scores)
    edge_index = mask.nonzero().T.flip(1)
    for a in (mask.to_sparse_csr(), scipy.sparse.csc_array(mask), edge_index, edge_index.numpy()):
        assert_near(hk.edge_softmax(a, scores), expected)


@pytest.mark.parametrize("offsets", [[0, 3, 2], [1, 1, 2], [0, 1, 1]])
def test_invalid_offsets_are_rejected(backend, offsets):
    skip_on_gpu(backend)
    with pytest.raises(IndexError):
        torch.ops.hyperrec.edge_softmax(torch.ones(2), torch.tensor(offsets))


def test_wrong_shapes_are_named():
    a = build_matrix([2, 1])
    with pytest.raises(ValueError, match=r"scores must have shape \(3, 2\), got \(4, 2\)"):
        hk.edge_softmax(a, torch.ones(4, 2))
    with pytest.raises(ValueError, match=r"scores must have shape \(E,\) or \(E, heads\)"):
        hk.edge_softmax(a, torch.ones(3, 2, 2))
