"""Interaction weights and solidity reach the graph, the loss and the ranking."""

import dataclasses

import pytest
import torch
from small_runs import build_small_data
from support import assert_near

import hyperrec_kernels as hk
from hyperrec_kernels.models import MF, SHT
from hyperrec_kernels.nn import LGConv, graph_conv
from hyperrec_kernels.nn.spectral import decompose_interactions
from hyperrec_kernels.nn.support import EdgeSupport, compute_denoising_weights, compute_support
from hyperrec_kernels.sparse import Csr, read_pattern, to_csr
from hyperrec_kernels.sparse.confidence import compute_confidences, compute_item_totals

QUICK = {"dim": 8, "epochs": 2, "device": "cpu", "temperature": 0.2, "rerank_weight": 0}


def build_two_tastes(weights):
    """Users 0–39 have the items of one of two groups. User 40 has ten items of each."""
    matrix = (torch.arange(41)[:, None] % 2 == torch.arange(200) % 2) & (torch.rand(41, 200) < 0.5)
    matrix = matrix.float()
    matrix[40] = 0
    matrix[40, :20] = torch.tensor(weights).repeat(10)
    users, items = matrix.nonzero().T
    frame = {"user": users.numpy(), "item": items.numpy(), "weight": matrix[users, items].numpy()}
    social = {"source": [0, 1], "target": [2, 3]}
    return hk.Dataset.from_frame(frame, social=social, weight_column="weight", split="none")


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("sht", "default"), ("hmgcn", "default"), ("mf", "default"), ("mf", "minibatch")],
)
@pytest.mark.parametrize("group", [0, 1])
def test_the_heavier_taste_is_recommended(name, recipe, group):
    model_class, weights = hk.models.MODELS[name], [1.0, 1.0]
    weights[group] = 20.0
    config = model_class.recipes[recipe].but(**QUICK | {"lr": 0.05})
    run = hk.fit(model_class, build_two_tastes(weights), config)
    assert {int(row.item) % 2 for row in run.recommend(40, 5)} == {group}


def test_confidences_ignore_a_users_scale_unless_they_decay():
    raw = torch.tensor([[1.0, 3.0, 0.0], [0.0, 0.0, 0.0], [1e-30, 0.0, 3e-30], [0.0, 1e38, 3e38]])
    expected = torch.tensor([1.5, 2.5]).log2().repeat(3)
    assert_near(compute_confidences(to_csr(raw.to_sparse_csr())).values, expected)
    discounted = compute_confidences(to_csr(raw.to_sparse_csr()), discounts_users=True)
    assert_near(discounted.values, expected * torch.tensor([0.01] * 4 + [1.0] * 2))


def test_item_totals_do_not_depend_on_the_thread_count():
    offsets, columns = torch.arange(0, 200_001, 4), torch.arange(4).int().repeat(50_000)
    thread_count, results = torch.get_num_threads(), set()
    weights = Csr(offsets, columns, (3 * torch.randn(200_000)).exp(), (50_000, 4))
    try:
        for count in (1, 2, 3, 4):
            torch.set_num_threads(count)
            results.add(tuple(compute_item_totals(weights).tolist()))
    finally:
        torch.set_num_threads(thread_count)
    assert len(results) == 1


@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_subclass_may_define_edge_weights(is_weighted):
    class EdgeWeightedMF(MF):
        def __init__(self, interactions, config=None):
            super().__init__(interactions, config)
            self.register_buffer("edge_weights", torch.zeros(3))

    data = build_two_tastes([1.0, 20.0]) if is_weighted else build_small_data()
    config = MF.recipes["default"].but(**QUICK, min_steps=2)
    assert torch.equal(*(hk.fit(cls, data, config).items for cls in (EdgeWeightedMF, MF)))


@pytest.mark.parametrize("chunk_entries", [1, 7, 1000])
def test_a_weighted_convolution_keeps_each_rows_sum(chunk_entries, monkeypatch):
    monkeypatch.setattr(graph_conv, "_CHUNK_ENTRIES", chunk_entries)
    weights = torch.rand(7, 5).add(0.1) * (torch.rand(7, 5) < 0.5)
    weights[:, -1] = 0
    conv = LGConv.from_interactions((weights > 0).to_sparse_csr())
    plain = conv(torch.eye(12))
    conv.weight_interactions(to_csr(weights.to_sparse_csr()))
    expected = plain * torch.block_diag(weights, weights.T).roll(7, 1)
    expected *= (plain.sum(1, True) / expected.sum(1, True)).nan_to_num()
    assert_near(conv(torch.eye(12)), expected)


def test_a_weighted_run_is_rebuilt_refitted_and_updated(tmp_path):
    data = build_small_data()
    sizes = {f"{x}_weights": getattr(data, x).values().shape for x in ("train", "valid", "test")}
    weighted = dataclasses.replace(data, **{x: torch.randn(n).exp() for x, n in sizes.items()})
    config = SHT.recipes["default"].but(**QUICK)
    model = SHT(data.train, config)
    run = hk.fit(model, weighted, out=tmp_path)
    assert torch.equal(hk.load(tmp_path, device="cpu").model()[1], run.items)
    assert not torch.allclose(run.items, hk.fit(SHT, data, config).items, atol=1e-2)
    with pytest.raises(ValueError, match="has other weights"):
        hk.fit(model, data)
    with pytest.raises(ValueError, match="needs as many weights"):
        hk.fit(MF, dataclasses.replace(weighted, train_weights=torch.ones(3)))


def test_support_leaves_out_only_an_edge_that_exists():
    mask = torch.rand(50, 40) < 0.2
    matrix = read_pattern(mask.to_sparse_csr(), "mask")
    spectrum = decompose_interactions(matrix, 32, 2)
    users, items = (torch.nn.functional.normalize(x) for x in spectrum[:2])
    logits = torch.empty(50, 40)
    for user, item in torch.cartesian_prod(torch.arange(50), torch.arange(40)).tolist():
        others = mask.float()
        others[user, item] = 0
        logits[user, item] = torch.cosine_similarity(
            others[user] @ items, others[:, item] @ users, 0
        )
    logits += 0.1 * mask.sum(0).log1p()
    logits -= logits[mask].median()
    expected = (2 * (logits / logits[mask].square().mean().sqrt().clamp(min=0.1) + 1.3)).sigmoid()
    actual = compute_support(matrix, *torch.ones_like(mask).nonzero().T)
    torch.testing.assert_close(actual.view(50, 40), expected, atol=1e-3, rtol=0)
    assert torch.equal(EdgeSupport(matrix).edge_solidity, actual[mask.flatten()])


def test_the_likeliest_noise_is_the_planted_noise():
    is_same_cluster = torch.arange(400)[:, None] % 40 == torch.arange(800) % 40
    is_noise = (torch.rand(400, 800) < 0.001) & ~is_same_cluster
    matrix = (torch.rand(400, 800) < 0.7) & is_same_cluster | is_noise
    data = hk.Dataset.from_sparse(matrix.to_sparse_csr(), split="none")
    run = hk.fit(SHT, data, SHT.recipes["default"].but(**QUICK))
    rows = run.likeliest_noise(int(is_noise.sum()))
    assert sum(is_noise[int(x.user), int(x.item)] for x in rows) > 0.7 * len(rows)


def test_denoising_lowers_the_weight_of_noise_alone():
    is_same_cluster = torch.arange(400)[:, None] % 20 == torch.arange(800) % 20
    clean, noise = (torch.rand(400, 800) < 0.5) & is_same_cluster, torch.rand(400, 800) < 0.04
    clean_graph, noisy_graph = (
        read_pattern(x.to_sparse_csr(), "x") for x in (clean, clean | noise)
    )
    assert compute_denoising_weights(clean_graph).mean() > 0.8
    assert compute_denoising_weights(noisy_graph.take(torch.arange(100))) is None
    weights, is_real = compute_denoising_weights(noisy_graph), is_same_cluster[clean | noise]
    assert weights[is_real].mean() > weights[~is_real].mean() + 0.1
    data = hk.Dataset.from_sparse(noisy_graph.to_torch(), split="none")
    config = SHT.recipes["default"].but(**QUICK)
    denoised, plain = (hk.fit(SHT, data, config.but(denoise=x)).items for x in (True, False))
    assert not torch.allclose(denoised, plain, atol=1e-2)
