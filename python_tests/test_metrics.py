"""`hk.metrics`. The tests of `Evaluator` also compare it with trec_eval."""

import math

import pytest
import scipy.sparse
import torch

import hyperrec_kernels as hk
from hyperrec_kernels import metrics

INDICES = torch.tensor([[2, 0, 1], [3, -1, -1], [0, 1, 2]])
TEST = torch.tensor([[1, 1, 0, 1, 0], [0, 0, 0, 1, 0], [0, 0, 0, 0, 0]]).to_sparse_csr()


def test_a_hand_computed_case():
    gain = 1 / math.log2(3)
    expected = {
        "recall@3": (2 / 3 + 1) / 2,
        "recall@1": 1 / 2,
        "ndcg@3": ((gain + 0.5) / (1 + gain + 0.5) + 1) / 2,
        "ndcg@1": 1 / 2,
    }
    assert hk.metrics.compute_ranking_metrics(INDICES, TEST, (3, 1)) == pytest.approx(expected)
    as_arrays = INDICES.int().numpy(), scipy.sparse.coo_array(TEST.to_dense().numpy())
    assert metrics.compute_ranking_metrics(*as_arrays, [3, 1, 3]) == pytest.approx(expected)
    assert metrics.compute_ranking_metrics(INDICES, TEST, 1, names=["mrr", "coverage"]) == {
        "mrr@1": 1 / 2,
        "coverage@1": 2 / 5,
    }
    values = metrics.compute_user_metrics(INDICES, TEST, 3, names="mrr")["mrr@3"]
    assert values[:2].tolist() == [0.5, 1]
    assert values[2].isnan()


def test_chunks_do_not_change_the_result(monkeypatch):
    indices, test = torch.rand(50, 30).argsort(1)[:, :7], (torch.rand(50, 30) < 0.1).to_sparse()
    expected = metrics.compute_ranking_metrics(indices, test, (2, 7), names=metrics.METRIC_NAMES)
    monkeypatch.setattr(metrics, "_CHUNK_ELEMENTS", 20)
    actual = metrics.compute_ranking_metrics(indices, test, (2, 7), names=metrics.METRIC_NAMES)
    assert actual == expected


def test_a_cutoff_may_exceed_complete_lists():
    padded = torch.nn.functional.pad(INDICES, (0, 1), value=-1)
    actual = metrics.compute_ranking_metrics(padded, TEST, 10**9, names=["recall", "precision"])
    assert list(actual.values()) == pytest.approx([5 / 6, 1.5e-9], rel=1e-12, abs=0)


def test_lists_with_no_hit_score_zero():
    names = metrics.USER_METRIC_NAMES
    actual = metrics.compute_ranking_metrics(torch.full((3, 1), 4), TEST, 1, names=names)
    assert list(actual.values()) == [0] * 5


def test_users_beyond_the_indices_are_misses():
    with pytest.warns(UserWarning, match="1 users of test are beyond the 1 rows of indices"):
        assert metrics.compute_ranking_metrics(INDICES[:1], TEST, 3)["recall@3"] == 1 / 3


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"indices": INDICES.float()}, TypeError, "must hold integers"),
        ({"indices": (INDICES.float(), INDICES)}, TypeError, "topk's second result"),
        ({"indices": INDICES[0]}, ValueError, "indices must have shape"),
        ({"indices": INDICES.repeat(2, 1)}, ValueError, "the 6 rows of indices, got 3"),
        ({"indices": INDICES + 2}, IndexError, r"lie in \[0, 5\), got 5"),
        ({"indices": INDICES - 1}, IndexError, "got -2"),
        ({"indices": INDICES.clamp(max=1)}, ValueError, "the item 1 more than once"),
        ({"cutoffs": 4}, ValueError, "the cutoff 4 needs that many columns in indices, got 3"),
        ({"cutoffs": [0]}, ValueError, "each of cutoffs must be between 1"),
        ({"cutoffs": 1.5}, TypeError, "must be an integer"),
        ({"cutoffs": ()}, ValueError, "at least one value"),
        ({"names": ["auc"]}, ValueError, "must be one of recall, .* got 'auc'"),
        ({"test": torch.zeros(3, 5).to_sparse()}, ValueError, "at least one interaction"),
    ],
)
def test_invalid_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        metrics.compute_ranking_metrics(
            **{"indices": INDICES, "test": TEST, "cutoffs": 3} | changes
        )


def test_indices_of_either_byte_order():
    expected = metrics.compute_ranking_metrics(INDICES, TEST, 3)
    assert metrics.compute_ranking_metrics(INDICES.numpy().astype(">i4"), TEST, 3) == expected
