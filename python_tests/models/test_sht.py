"""SHT against its equations, and its ablations."""

import dataclasses

import literal
import pytest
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

from hyperrec_kernels.models import SHT, SHTConfig


def compute_hinge_loss(users, items, user_idx, pos_idx, neg_idx):
    p = users @ items.T
    return F.relu(1 - (p[user_idx, pos_idx] - p[user_idx, neg_idx])).sum()


def compute_cosine_softmax_loss(users, items, user_idx, pos_idx, neg_idx):
    p = F.normalize(users) @ F.normalize(items).T / SHT.recipes["minibatch"].temperature
    negatives = p[user_idx][:, neg_idx[0]].masked_fill(neg_idx == pos_idx[:, None], -torch.inf)
    candidates = torch.column_stack([p[user_idx, pos_idx], negatives])
    return -candidates.log_softmax(1)[:, 0].mean()


# Each variant: the recipe, the changes to it, and the same options for `literal.sht_loss`.
SHT_VARIANTS = {
    "printed": (
        "paper",
        {"printed": True, "ranking_weight": 1.0, "solidity_scale": 1.0},
        {"printed": True, "ranking": compute_hinge_loss, "scale": 1, "lambda2": 1e-2},
    ),
    "authors": (
        "paper",
        {},
        {
            "printed": False,
            "ranking": lambda *a: compute_hinge_loss(*a) / 256,
            "scale": 100,
            "outer": True,
            "lambda2": 1e-2,
        },
    ),
    "minibatch": (
        "minibatch",
        {},
        {
            "printed": False,
            "normalize": True,
            "ranking": compute_cosine_softmax_loss,
            "scale": 10,
            "lambda2": 0,
        },
    ),
}


@pytest.mark.parametrize("row_count", [4, 60], ids=["gathered rows", "whole tables"])
@pytest.mark.parametrize("variant", SHT_VARIANTS)
def test_sht_equals_its_equations(backend, double_by_default, variant, row_count):
    recipe, changes, literal_options = SHT_VARIANTS[variant]
    sizes = {"dim": 6, "num_hyperedges": 5, "solidity_weight": 0.3}
    interactions, _ = draw_graphs()
    model = SHT(
        interactions.to_sparse_csr(), dataclasses.replace(SHT.recipes[recipe], **sizes, **changes)
    )
    weights = perturb_parameters(model)
    batch = draw_batch(row_count, (1, 7) if recipe == "minibatch" else (row_count,))
    edges = torch.randint(int(interactions.sum()), (2 * row_count,))
    expected = literal.sht_loss(
        weights,
        interactions,
        batch,
        interactions.nonzero()[edges],
        heads=2,
        layers=2,
        lambda1=0.3,
        **literal_options,
    )
    assert_same_loss(model.loss(*batch, edges=edges), expected, weights)


def test_simplified_sht_equals_its_equations(backend, double_by_default):
    interactions, batch = draw_graphs()[0], draw_batch(9, (9,))
    config = SHT.recipes["simplified"].but(dim=6, num_hyperedges=5, l2=0.01, alignment_weight=1.0)
    model = SHT(interactions.to_sparse_csr(), config)
    names = "embeddings", "user_side.hyperedges", "item_side.hyperedges"
    weights = {name: model.get_parameter(name) for name in names}
    pairs = torch.stack([torch.randint(size, (2, 11)) for size in interactions.shape])
    expected, expected_scores = literal.compute_simplified_sht(
        weights, interactions, batch, pairs, temperature=0.2, lambda2=0.01
    )
    assert_same_loss(model.loss(*batch, pairs=pairs), expected, weights)
    users, items = model()
    assert_near(users @ items.T, expected_scores)


@pytest.mark.parametrize("printed", [False, True])
def test_the_meta_network_s_base_starts_at_zero_in_the_authors_code(printed):
    model = SHT(torch.eye(3).to_sparse_csr(), SHT.recipes["paper"].but(printed=printed))
    assert bool(model.labeller.weight_base.any()) == printed


@pytest.mark.parametrize(
    "ablation",
    [
        {"hops": 0},
        {"attention": False},
        {"depth": 1},
        {"layers": 1},
        {"layers": 0},
        {"meta": False},
        {"solidity_weight": 0.0},
    ],
    ids=str,
)
def test_each_ablation_of_sht_zeroes_only_its_own_gradients(ablation):
    model, batch = build_with_batch("sht", SHTConfig(dim=8, **ablation))
    model.loss(*batch).backward()
    unused_names = {n for n, p in model.named_parameters() if p.grad is None or not p.grad.any()}
    assert {n.split(".")[-1] for n in unused_names} == {
        "attention": {"w_value"},
        "meta": {"weight_generator", "shift_generator"},
        "solidity_weight": {n for n, _ in model.labeller.named_parameters()},
        "layers": set() if model.config.layers else {"w_value", "relations"},
    }.get(next(iter(ablation)), set())
    relation_count = model.config.depth * max(model.config.layers, 1)
    assert len(model.user_side.relations) == relation_count
    assert torch.equal(model.smoothed()[0], model.embeddings[: model.num_users]) == (
        "hops" in ablation
    )


def test_sht_without_attention_equals_its_equations(double_by_default):
    config = SHTConfig(dim=6, num_hyperedges=5, attention=False, depth=1, popularity=0)
    model = SHT(draw_graphs()[0].to_sparse_csr(), config)
    x = total = model.smoothed()[0]
    for relation in model.user_side.relations:
        features = model.incidence[:USER_COUNT].T @ x
        x = model.incidence[:USER_COUNT] @ (literal.sigma(relation @ features) + features)
        total = total + x
    assert_near(model()[0], total)


@pytest.mark.parametrize("outer_residual", [False, True])
def test_solidity_scores_are_the_labels_of_the_loss(double_by_default, outer_residual):
    config = SHTConfig(dim=6, outer_residual=outer_residual).but(denoise=False)
    model, edges = SHT(draw_graphs()[0].to_sparse_csr(), config), torch.tensor([3, 40])
    perturb_parameters(model)
    user_idx, item_idx = model.labeller.get_endpoints(edges)
    users, items = model.smoothed()
    gaps = torch.sub(*(users[user_idx] * items[item_idx]).sum(1)) * torch.sub(
        *model.solidity(user_idx, item_idx)
    )
    assert_near(model.solidity_loss(users, items, edges) - 1, -10 * gaps, 1e-8)


def test_sht_ranks_with_the_tables_that_it_trains(double_by_default):
    model = SHT(
        draw_graphs()[0].to_sparse_csr(),
        SHTConfig(dim=6, solidity_weight=0, temperature=0.15, popularity=1.2),
    )
    batch = draw_batch(4, (1, 7))
    assert_near(model.loss(*batch), compute_cosine_softmax_loss(*model(), *batch))
    model.set_heat(2)
    lengths = (1 + model.item_degrees) ** (2 * model.config.temperature * model.config.popularity)
    assert_near(model()[1].norm(dim=1), lengths)
