"""HMGCN against its equations, and its ablations."""

import literal
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from model_support import (
    USER_COUNT,
    assert_same_loss,
    build_with_batch,
    draw_batch,
    draw_graphs,
    perturb_parameters,
)
from support import assert_near

import hyperrec_kernels as hk
from hyperrec_kernels.data import synthetic
from hyperrec_kernels.models import HMGCN, HMGCNConfig
from hyperrec_kernels.nn import ranking_head


@pytest.mark.parametrize("without", ["social", "joint", "purchase"])
def test_hmgcn_without_a_channel_is_that_channel_weighted_zero(without):
    full, ablated = (
        build_with_batch("hmgcn", HMGCNConfig(without=x))[0] for x in ("none", without)
    )
    full.channel_weights.data[["social", "joint", "purchase"].index(without)] = 0
    ablated.load_state_dict(full.state_dict() | {"channel_weights": ablated.channel_weights})
    assert_near(ablated()[0], full()[0])


def test_hmgcn_adds_noise_to_users_only_while_training(monkeypatch):
    model, batch = build_with_batch("hmgcn", "default")
    monkeypatch.setattr(
        ranking_head, "ranking_loss", lambda users, items, user_idx, *_, **__: users[user_idx]
    )
    noise = model.train().loss(*batch) - model.eval().loss(*batch)
    assert noise.square().sum(1).mean().sqrt().item() == pytest.approx(model.config.noise, rel=0.05)
    assert torch.equal(model.loss(*batch), model()[0][batch[0]])


def test_hmgcn_is_euclidean_at_a_very_large_k():
    model, (user_idx, pos_idx, neg_idx) = build_with_batch(
        "hmgcn", HMGCNConfig(curvature_k=1e8, init_range=0.3, popularity=0)
    )
    users, items = model.tangents()
    d = (users[user_idx, None] - items[torch.column_stack([pos_idx, neg_idx])]).norm(dim=2)
    expected = -(-d / model.temperature).log_softmax(1)[:, 0].mean()
    assert_near(model.loss(user_idx, pos_idx, neg_idx), expected)
    nearest = hk.topk(*model(), 1, score="lorentz")[1][:, 0]
    assert torch.equal(nearest, torch.cdist(users.double(), items.double()).argmin(1))


def test_hmgcn_ranks_rare_items_further_out_than_it_trains_them():
    model = build_with_batch("hmgcn", HMGCNConfig(popularity=0.7))[0]
    degrees = synthetic().train.to_dense().sum(0)
    ranked, trained = model()[1], model.tangents()[1]
    expected_lengths = (
        trained.norm(dim=1) + 0.7 * 0.28 * ((1 + degrees.max()) / (1 + degrees)).log()
    )
    assert_near(ranked, F.normalize(trained) * expected_lengths[:, None])


@pytest.mark.parametrize(("recipe", "mean"), [("paper", False), ("default", True)])
def test_hmgcn_equals_its_equations(backend, double_by_default, recipe, mean):
    interactions, social = draw_graphs()
    config = HMGCN.recipes[recipe].but(dim=5, init_range=0.1, noise=0.0, mean_aggregation=mean)
    model = HMGCN(
        interactions.to_sparse_csr(), (social + torch.eye(USER_COUNT)).to_sparse_coo(), config
    )
    weights = perturb_parameters(model)
    tables = "users", "items", "influence"
    as_points = weights | {n: literal.exp_origin(weights[n]) for n in tables if not config.points}
    d = literal.hmgcn_distances(as_points, interactions, social, min_shared=4, layers=3, mean=mean)
    user_idx, pos_idx, neg_idx = draw_batch(40, (40, 1 if recipe == "paper" else 6))
    positive, negative = d[user_idx, pos_idx, None], d[user_idx[:, None], neg_idx]
    if recipe == "paper":
        expected = F.relu(positive**2 - negative**2 + 0.1).sum()  # Eq. 21
    else:
        expected = (
            -(-torch.cat([positive, negative], 1) / config.temperature).log_softmax(1)[:, 0].mean()
        )

    def project_to_tangent_space(name, grad):
        """A point's Euclidean gradient is only defined up to a normal part."""
        if not (config.points and name in tables):
            return grad
        x, flipped = weights[name], torch.cat([-grad[:, :1], grad[:, 1:]], 1)
        return flipped + (x * grad).sum(1, keepdim=True) * x

    assert_same_loss(
        model.loss(user_idx, pos_idx, neg_idx), expected, weights, project_to_tangent_space
    )


def test_the_default_recipe_bounds_the_purchase_channel_and_reports_it():
    users = 100_000
    interactions = torch.ones(users, 5)
    interactions[200:, 1:] = 0
    links = scipy.sparse.eye_array(users, k=1)
    model = HMGCN(interactions.to_sparse_csr(), links, HMGCNConfig(dim=2))
    assert model.motif_conv.channels[2].nnz == 200 * 32
    assert model.notes == [
        "the purchase channel keeps each user's 32 closest users",
        "the purchase channel skips items with over 99,999 users",
    ]
