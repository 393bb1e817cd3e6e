"""LightGCN against its equations."""

import literal
import torch
import torch.nn.functional as F
from model_support import ITEM_COUNT, USER_COUNT, assert_same_loss, draw_batch, draw_graphs
from support import assert_near

from hyperrec_kernels.models import LightGCN


def test_lightgcn_equals_its_equations(backend, double_by_default):
    interactions, (user_idx, pos_idx, neg_idx) = draw_graphs()[0], draw_batch(30, (30,))
    model = LightGCN(interactions.to_sparse_csr(), LightGCN.recipes["paper"].but(dim=5, l2=0.1))
    a = literal.divide(
        interactions,
        interactions.sum(1, keepdim=True).sqrt() * interactions.sum(0, keepdim=True).sqrt(),
    )
    layers = [model.embeddings.split([USER_COUNT, ITEM_COUNT])]
    for _ in range(3):
        layers.append((a @ layers[-1][1], a.T @ layers[-1][0]))
    users, items = (sum(side) / 4 for side in zip(*layers, strict=True))
    gaps = (users[user_idx] * (items[pos_idx] - items[neg_idx])).sum(1)
    initial_rows = torch.cat([layers[0][0][user_idx], layers[0][1][pos_idx], layers[0][1][neg_idx]])
    expected = -F.logsigmoid(gaps).mean() + 0.1 / 2 * initial_rows.square().sum() / 30
    assert_same_loss(
        model.loss(user_idx, pos_idx, neg_idx), expected, dict(model.named_parameters())
    )
    assert_near(model()[1], items)
