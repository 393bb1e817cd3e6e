"""The inputs and comparisons that the tests of the models share."""

import torch
from support import assert_near

import hyperrec_kernels as hk
from hyperrec_kernels.data import synthetic
from hyperrec_kernels.models import HMGCN, SHT

USER_COUNT, ITEM_COUNT = 14, 23


def draw_graphs():
    """Interactions and links, with a user who has no item, an unused item and an unlinked user."""
    interactions, social = (
        torch.rand(USER_COUNT, ITEM_COUNT) < 0.4,
        torch.rand(USER_COUNT, USER_COUNT) < 0.35,
    )
    interactions[2] = interactions[:, 5] = social[4] = social[:, 4] = False
    return interactions.double(), social.fill_diagonal_(False).double()


def draw_batch(row_count, negatives):
    """Only shared negatives may hold a row's positive, as in training. The first row's is one."""
    user_idx, pos_idx = (
        torch.randint(USER_COUNT, (row_count,)),
        torch.randint(ITEM_COUNT, (row_count,)),
    )
    if negatives[0] == 1:
        return (
            user_idx,
            pos_idx,
            torch.cat([pos_idx[None, :1], torch.randint(ITEM_COUNT, negatives)], 1),
        )
    offsets = torch.randint(1, ITEM_COUNT, negatives)
    return (
        user_idx,
        pos_idx,
        (offsets + (pos_idx if offsets.dim() == 1 else pos_idx[:, None])) % ITEM_COUNT,
    )


def perturb_parameters(model):
    """Biases start at zero and mixing weights equal, which would hide mistakes."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() < 2:
                weight.add_(0.1 * torch.randn_like(weight))
    return dict(model.named_parameters())


def assert_same_loss(actual, expected, weights, project=lambda name, grad: grad):
    assert_near(actual, expected, 1e-10)
    actual_grads, expected_grads = (
        torch.autograd.grad(loss, list(weights.values())) for loss in (actual, expected)
    )
    for name, actual_grad, expected_grad in zip(weights, actual_grads, expected_grads, strict=True):
        assert expected_grad.any(), name
        assert_near(project(name, actual_grad), project(name, expected_grad), 1e-8)


def build_with_batch(name, recipe):
    data = synthetic()
    model = SHT(data.train, recipe) if name == "sht" else HMGCN(data.train, data.social, recipe)
    user_idx, pos_idx = data.train.to_sparse_coo().indices()[:, ::97]
    return model.eval(), (user_idx, pos_idx, hk.sample_negatives(data.train, user_idx, 2))
