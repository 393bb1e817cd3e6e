"""Ranking metrics, and the items that each evaluation excludes."""

import math

import numpy as np
import pytest
import torch

import hyperrec_kernels as hk
from hyperrec_kernels.serving.evaluation import Evaluator, merge_matrices

CPU = torch.device("cpu")


def test_metrics_of_a_hand_computed_case():
    # Everyone ranks the items 0, 1, 2, 3. User 2 holds nothing out; user 3 and item 4 are unknown.
    held_out = torch.tensor([[0, 1, 0, 1, 0], [1, 0, 0, 0, 1], [0, 0, 0, 0, 0], [1, 0, 0, 0, 0]])
    excluded = torch.tensor([[1, 0, 0, 0], [0, 1, 1, 1], [0, 0, 0, 0]])
    evaluate = Evaluator(held_out.to_sparse_csr(), merge_matrices(excluded.to_sparse_csr()), CPU)
    actual = evaluate(torch.ones(3, 1), -torch.arange(4.0)[:, None], "dot", [1, 3])
    ideal = 1 + 1 / math.log2(3)
    assert actual == pytest.approx(
        {
            "recall@1": (0.5 + 0.5) / 3,
            "recall@3": (1 + 0.5) / 3,
            "ndcg@1": (1 + 1) / 3,
            "ndcg@3": (1.5 / ideal + 1 / ideal) / 3,
            "precision@1": (1 + 1) / 3,
            "precision@3": (2 / 3 + 1 / 3) / 3,
            "hit_rate@1": 2 / 3,
            "hit_rate@3": 2 / 3,
            "mrr@1": 2 / 3,
            "mrr@3": 2 / 3,
            "coverage@1": 2 / 4,
            "coverage@3": 4 / 4,
        }
    )


@pytest.mark.parametrize("k", [1, 5, 20])
def test_metrics_equal_those_of_trec_eval(k):
    pytrec_eval = pytest.importorskip("pytrec_eval")
    random_values, users, items = torch.rand(40, 300), torch.randn(40, 8), torch.randn(300, 8)
    excluded, held_out = (
        random_values < 0.1,
        random_values > 1 - torch.linspace(0, 0.15, 40)[:, None],
    )
    excluded[-1] = random_values[-1] < 0.97  # fewer candidates than k
    held_out &= ~excluded
    evaluate = Evaluator(held_out.to_sparse_csr(), merge_matrices(excluded.to_sparse_csr()), CPU)
    actual = evaluate(users, items, "dot", [k, 50])

    relevant, rankings = {}, {}
    for user in held_out.any(1).nonzero()[:, 0].tolist():
        relevant[str(user)] = {str(item): 1 for item in held_out[user].nonzero()[:, 0].tolist()}
        scores = items @ users[user]
        order = [
            item for item in scores.argsort(descending=True).tolist() if not excluded[user, item]
        ]
        rankings[str(user)] = {str(item): float(scores[item]) for item in order[:k]}
    names = {"recall": "recall", "ndcg": "ndcg_cut", "precision": "P", "hit_rate": "success"}
    names = {name: f"{trec_name}_{k}" for name, trec_name in names.items()} | {"mrr": "recip_rank"}
    user_metrics = (
        pytrec_eval.RelevanceEvaluator(relevant, set(names.values())).evaluate(rankings).values()
    )
    for name, trec_name in names.items():
        assert actual[f"{name}@{k}"] == pytest.approx(
            np.mean([user[trec_name] for user in user_metrics])
        )
    assert actual[f"coverage@{k}"] == pytest.approx(len(set().union(*rankings.values())) / 300)


def test_the_mask_decides_whether_a_validation_file_is_excluded():
    parts = [[1, 0, 0], [0, 1, 1]], [[0, 1, 0], [0, 0, 0]], [[0, 0, 1], [0, 0, 0]]
    train, valid, test = (torch.tensor(part).to_sparse_csr() for part in parts)
    data = hk.Dataset.from_sparse(train, valid=valid, test=test)
    tables = torch.ones(2, 1), -torch.arange(3.0)[:, None]
    for mask, recall in {"seen": 1, "train": 0}.items():
        assert Evaluator.for_test(data, mask, CPU)(*tables, "dot", [1])["recall@1"] == recall
