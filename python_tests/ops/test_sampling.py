import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import draw_skewed_mask, skip_on_gpu

import hyperrec_kernels as hk
from hyperrec_kernels._core import native


@given(st.lists(st.booleans(), min_size=1, max_size=24).filter(lambda seen: not all(seen)))
def test_draws_are_exactly_the_unseen_items(backend, seen):
    mask = torch.tensor([seen])
    drawn = hk.sample_negatives(mask.to_sparse_csr(), torch.zeros(3, dtype=torch.int32), 211)
    assert drawn.unique().tolist() == (~mask[0]).nonzero()[:, 0].tolist()


def test_a_long_list_of_seen_items(backend):
    seen = torch.rand(1, 1000) < 0.97
    drawn = hk.sample_negatives(seen.to_sparse_csr(), torch.tensor([0]), 1001)
    assert drawn.unique().tolist() == (~seen[0]).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("library", [hk, hk.reference])
def test_draws_are_uniform_and_independent(backend, library):
    seen = torch.zeros(2, 12)
    seen[1, [0, 1, 5, 11]] = 1
    drawn = library.sample_negatives(seen.to_sparse_coo(), torch.ones(200, dtype=torch.int64), 100)
    rank = (seen[1] == 0).cumsum(0)[drawn] - 1
    for pairs in (rank[:, ::2] * 8 + rank[:, 1::2], rank[::2] * 8 + rank[1::2]):
        assert scipy.stats.chisquare(pairs.flatten().bincount(minlength=64).tolist()).pvalue > 1e-3


def test_one_key_gives_the_same_samples_on_every_backend(backend, monkeypatch):
    a, user_idx = (
        hk.SparseMatrix(draw_skewed_mask(40, 90)[1:].to_sparse_csr()),
        torch.randint(39, (50,)),
    )
    arguments = a.offsets, a.columns, 90, user_idx, 37, torch.tensor(12345)
    samples = torch.ops.hyperrec.sample_negatives(*arguments)
    monkeypatch.setitem(native.backends, "cpu", native.Backend(native.binary, "baseline"))
    on_cpu = (x.cpu() if torch.is_tensor(x) else x for x in arguments)
    assert torch.equal(samples.cpu(), torch.ops.hyperrec.sample_negatives(*on_cpu))


def test_draws_follow_the_torch_seed(backend):
    def draw():
        return hk.sample_negatives(torch.eye(50).to_sparse_csr(), torch.arange(50), 4)

    first, second = draw(), draw()
    torch.manual_seed(0)
    assert torch.equal(draw(), first)
    assert not torch.equal(second, first)


@pytest.mark.parametrize("prepare", [lambda a: a, hk.SparseMatrix])
def test_a_stored_zero_is_unseen(prepare):
    seen = torch.sparse_coo_tensor([[0, 0, 0], [0, 1, 2]], [3.0, 0.0, -1.0], (1, 3))
    assert hk.sample_negatives(prepare(seen), torch.tensor([0]), 3).tolist() == [[1, 1, 1]]


def test_a_user_who_has_every_item_or_does_not_exist(backend):
    skip_on_gpu(backend)
    seen = torch.tensor([[1, 0], [1, 1]]).to_sparse_csr()
    with pytest.raises((ValueError, IndexError), match="must name users with an unseen item"):
        hk.sample_negatives(seen, torch.tensor([0, 1]), 1)
    with pytest.raises(IndexError):
        hk.sample_negatives(seen, torch.tensor([2]), 1)
