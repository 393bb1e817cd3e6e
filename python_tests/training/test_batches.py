"""The batches of an epoch, and their negatives."""

import pytest
import torch
from small_runs import build_small_data
from support import assert_near

import hyperrec_kernels as hk
from hyperrec_kernels.sparse import read_pattern
from hyperrec_kernels.training.batches import Batches
from hyperrec_kernels.training.steps import create_steps


def test_an_epoch_has_every_usable_interaction_once_in_batches_of_one_shape():
    interactions = torch.rand(9, 11) < 0.4
    interactions[0] = True
    config = hk.TrainConfig(batch_size=8, negatives=3)
    batches = list(Batches(hk.SparseMatrix(interactions.to_sparse_csr()), config, torch.float32))
    user_idx, pos_idx, neg_idx, weight = map(torch.stack, zip(*batches, strict=True))
    visits = torch.zeros(9, 11).index_put((user_idx, pos_idx), weight, accumulate=True)
    assert not visits[0].any()
    assert torch.equal(visits[1:], interactions[1:].float())
    assert not interactions[user_idx[..., None], neg_idx].any()


def test_sampling_by_user_caps_each_users_pairs():
    interactions = torch.arange(9) < torch.arange(8)[:, None]
    config = hk.TrainConfig(batch_size=3, pairs_per_user=4)
    batches = list(Batches(hk.SparseMatrix(interactions.to_sparse_csr()), config, torch.float32))
    user_idx, pos_idx, _, weight = map(torch.cat, zip(*batches, strict=True))
    assert interactions[user_idx, pos_idx].all()
    assert user_idx.bincount(weight).tolist() == [0, 1, 2, 3, 4, 4, 4, 4]


def test_users_with_no_items_can_stay_in_the_sample_and_have_no_weight():
    degrees = torch.tensor([0, 9, 2, 0, 0, 5, 0])
    interactions = torch.arange(9) < degrees[:, None]
    config = hk.TrainConfig(batch_size=2, pairs_per_user=4, sample_empty_users=True)
    batches = list(Batches(hk.SparseMatrix(interactions.to_sparse_csr()), config, torch.float32))
    user_idx, pos_idx, neg_idx, weight = map(torch.cat, zip(*batches, strict=True))
    assert len(batches) == 3
    assert interactions[user_idx, pos_idx].all()
    assert not interactions[user_idx[:, None], neg_idx].any()
    assert user_idx.bincount(weight, minlength=7).tolist() == [0, 0, 2, 0, 0, 4, 0]


@pytest.mark.parametrize(("interval", "decay_counts"), [(0, [1, 2, 3]), (4, [0, 1, 2])])
def test_the_learning_rate_decays_by_epochs_or_by_steps(interval, decay_counts):
    data = build_small_data()
    config = hk.TrainConfig(min_steps=3, lr=1.0, lr_decay=0.5, lr_decay_steps=interval)
    model = hk.models.MF(data.train, hk.models.MF.recipes["paper"].but(dim=2))
    steps = create_steps(model, read_pattern(data.train, "train"), config)
    for epoch, decay_count in enumerate(decay_counts, 1):
        assert len(list(steps.run_epoch(epoch))) == 3
        assert steps.optimizer.param_groups[0]["lr"] == 0.5**decay_count


def test_shared_negatives_follow_a_power_of_popularity():
    interactions = hk.SparseMatrix(
        (torch.arange(16)[:, None] < torch.tensor([0, 16, 4, 0, 1, 0])).to_sparse_csr()
    )
    config = hk.TrainConfig(shared_negatives=True, negatives=70_000, negative_power=0.5)
    drawn = (
        next(iter(Batches(interactions, config, torch.float32))).neg_idx[0].bincount(minlength=6)
    )
    assert drawn.tolist() == pytest.approx([0, 40_000, 20_000, 0, 10_000, 0], rel=0.03)


@pytest.mark.parametrize("negatives", [(8,), (8, 3)])
def test_padding_rows_are_not_penalised(negatives):
    model = hk.models.LightGCN(build_small_data().train, hk.models.LightGCNConfig(dim=4, l2=100.0))
    batch = [torch.randint(5, shape) for shape in ((8,), (8,), negatives)]
    weight = (torch.arange(8) < 2).float()
    assert_near(model.loss(*batch, weight), model.loss(*(x[:2] for x in batch)))
