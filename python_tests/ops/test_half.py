"""The 16-bit formats, bit for bit against torch's conversions."""

import pytest
import torch

import hyperrec_kernels as hk

pytestmark = pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)


@pytest.mark.parametrize("width", [4, 64])
@pytest.mark.parametrize("factor", [1.0, 1.5, 0.3])
def test_every_number_is_read_and_rounded_as_torch_does(backend, half, width, factor):
    x = torch.arange(-(2**15), 2**15).short().view(half).view(-1, width)
    x = x[:: 16 if backend == "emulated" and width == 4 else 1]
    diagonal = torch.arange(len(x)).expand(2, -1)
    a = torch.sparse_coo_tensor(diagonal, torch.full((len(x),), factor))
    expected = (x.float() * factor).to(half)
    torch.testing.assert_close(hk.spmm(a, x), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("values", [torch.float32, None])
def test_a_long_row_is_summed_in_float32(backend, half, values):
    ones = torch.ones(1, 4096, dtype=values or half).to_sparse_csr()
    assert hk.spmm(ones, torch.ones(4096, 3, dtype=half)).tolist() == [[4096] * 3]


@pytest.mark.parametrize("score", ["dot", "cosine", "lorentz"])
def test_topk_ranks_by_the_float32_scores(backend, half, score):
    users, items = torch.randn(9, 20).to(half), torch.randn(300, 20).to(half)
    scores, indices = hk.topk(users, items, 7, score=score)
    expected = hk.topk(users.float(), items.float(), 7, score=score)
    assert torch.equal(indices, expected[1])
    assert torch.equal(scores, expected[0].to(half))
