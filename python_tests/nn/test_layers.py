import pytest
import torch
from support import assert_near

import hyperrec_kernels as hk
from hyperrec_kernels.nn.motif_conv import defer_motif_counting

USER_COUNT, ITEM_COUNT = 9, 14


def draw_graph(column_count):
    return (torch.rand(USER_COUNT, column_count) < 0.5).float()


def test_lgconv_is_a_polynomial_in_the_normalised_bipartite_graph():
    interactions, x = draw_graph(ITEM_COUNT), torch.randn(USER_COUNT + ITEM_COUNT, 3)
    a = torch.zeros(len(x), len(x))
    a[:USER_COUNT, USER_COUNT:], a[USER_COUNT:, :USER_COUNT] = interactions, interactions.T
    scales = a.sum(1).clamp(min=1).rsqrt()
    a = scales[:, None] * a * scales
    assert_near(hk.nn.LGConv.from_interactions(interactions.to_sparse())(x), a @ x)
    conv = hk.nn.LGConv.from_interactions(interactions.to_sparse(), [1, 0, 2])
    assert_near(conv.split_nodes(conv(x))[1], (x + 2 * a @ a @ x)[USER_COUNT:])


def test_lgconv_refuses_an_adjacency_that_is_not_square():
    with pytest.raises(ValueError, match=r"must have shape \(9, 9\), got \(9, 14\)"):
        hk.nn.LGConv(draw_graph(ITEM_COUNT).to_sparse())


@pytest.mark.parametrize("is_deferred", [False, True])
def test_motif_conv_sums_the_powers_of_its_channels(is_deferred):
    graphs = draw_graph(USER_COUNT).to_sparse(), draw_graph(ITEM_COUNT).to_sparse()
    with defer_motif_counting(is_deferred):
        conv = hk.nn.MotifConv(*graphs, ["purchase", "social"], min_shared=2).double()
    assert len(conv.channels) == (0 if is_deferred else 2)
    x, weights = torch.randn(USER_COUNT, 3).double(), torch.randn(2, 3).double()
    channels = hk.motif_channels(*graphs, min_shared=2)
    expected = sum(
        weight * channel.to_dense().double().matrix_power(hop) @ x
        for channel, row in zip((channels.purchase, channels.social), weights, strict=True)
        for hop, weight in enumerate(row)
    )
    assert_near(conv(x, weights), expected)


@pytest.mark.parametrize("score", ["dot", "cosine"])
@pytest.mark.parametrize("row_count", [3, 40])
def test_projecting_only_a_batchs_rows_gives_the_loss_of_the_projected_tables(score, row_count):
    users, items = torch.randn(USER_COUNT, 4).double(), torch.randn(ITEM_COUNT, 4).double()
    projections, sizes = torch.randn(2, 4, 4).double(), (USER_COUNT, ITEM_COUNT, ITEM_COUNT)
    indices = [torch.randint(size, (row_count,)) for size in sizes]
    head = hk.nn.RankingHead(USER_COUNT, ITEM_COUNT, score=score, loss="bpr")
    tables = users @ projections[0], items @ projections[1]
    expected = hk.ranking_loss(*tables, *indices, score=score, loss="bpr")
    assert_near(head(hk.nn.Batch(*indices), users, items, projections), expected)


def test_the_head_marks_exactly_the_rows_that_a_batch_reads():
    batch = hk.nn.Batch(torch.tensor([0, 4]), torch.tensor([1, 1]), torch.tensor([[13]]))
    mask = hk.nn.RankingHead(USER_COUNT, ITEM_COUNT).mark_used_rows(batch, torch.empty(30, 2))
    assert mask.nonzero()[:, 0].tolist() == [0, 4, USER_COUNT + 1, USER_COUNT + 13]


def test_deepen_applies_equation_5_with_the_relations_of_the_given_layer():
    transformer = hk.nn.HypergraphTransformer(4, 2, num_hyperedges=3, layers=2, depth=1)
    features, relations = torch.randn(3, 4), torch.randn(2, 3, 3)
    activations = torch.nn.functional.leaky_relu(relations[1] @ features, transformer.slope)
    assert_near(transformer.deepen(features, relations.unbind(), 1), activations + features)
