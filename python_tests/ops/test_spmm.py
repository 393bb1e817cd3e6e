import copy
import pickle

import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_matches, assert_near, draw_skewed_mask, skip_on_gpu

import hyperrec_kernels as hk
from hyperrec_kernels._core import native

FORMS = {
    "coo": lambda dense: dense.to_sparse_coo(),
    "csr": lambda dense: dense.to_sparse_csr(),
    "csc": lambda dense: dense.to_sparse_csc(),
    "prepared": lambda dense: hk.SparseMatrix(dense.to_sparse_csr()),
    "scipy": lambda dense: scipy.sparse.csr_array(dense.double().cpu().numpy()),
    "prepared scipy": lambda dense: hk.SparseMatrix(FORMS["scipy"](dense)).to(dense.device),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_dense_product(backend, form):
    dense = draw_skewed_mask(90, 70) * torch.randn(90, 70)
    a = FORMS[form](dense)
    assert_matches(lambda x: hk.spmm(a, x), lambda x: dense.double() @ x, [torch.randn(70, 300)])


@given(st.lists(st.sampled_from([0, 1, 7, 8, 9, 31, 32, 33, 64, 200]), min_size=1, max_size=12))
def test_rows_of_any_length_around_the_segment_size(backend, lengths):
    dense = (torch.arange(200) < torch.tensor(lengths)[:, None]) * torch.randint(1, 5, (200,))
    x = torch.randint(-9, 10, (200, 4)).float()
    assert torch.equal(hk.spmm(dense.to_sparse_csr(), x), dense.float() @ x)


def test_a_row_of_many_full_segments(backend, monkeypatch):
    monkeypatch.setattr(native.Backend, "get_threshold", lambda *_, **__: 100)
    dense, x = draw_skewed_mask(5, 4000).float(), torch.randint(-9, 10, (4000, 8)).float()
    assert torch.equal(hk.spmm(dense.to_sparse_csr(), x), dense @ x)


@pytest.mark.parametrize("prepare", [lambda a: a, hk.SparseMatrix])
@pytest.mark.parametrize("weights", [None, [0.5, -1.0, 2.0, 0.25]])
def test_gradient_of_the_stored_values(backend, dtype, prepare, weights):
    mask = draw_skewed_mask(40, 40)
    indices = mask.nonzero().T

    def ours(values, x):
        a = prepare(torch.sparse_coo_tensor(indices, values, mask.shape))
        return hk.propagate(a, x, weights) if weights else hk.spmm(a, x)

    def dense(values, x):
        a = values.new_zeros(mask.shape).index_put(tuple(indices), values)
        return sum(w * a.matrix_power(i) @ x for i, w in enumerate(weights or [0, 1]))

    inputs = [torch.randn(indices.shape[1], dtype=dtype), torch.randn(40, 5, dtype=dtype)]
    assert_matches(ours, dense, inputs)


@pytest.mark.parametrize("weights", [[2.0], [0.0, 1.0], [1.0, 0.5, 0.25]])
def test_propagate_with_fixed_weights(backend, weights):
    dense = draw_skewed_mask(50, 50) * torch.randn(50, 50)
    a = hk.SparseMatrix(dense.to_sparse_csr())

    def expected(x):
        return sum(w * dense.double().matrix_power(i) @ x for i, w in enumerate(weights))

    assert_matches(lambda x: hk.propagate(a, x, weights), expected, [torch.randn(50, 6)])


def test_a_list_of_weights_keeps_their_gradients():
    weight = torch.tensor(2.0, requires_grad=True)
    hk.propagate(3 * torch.eye(2).to_sparse_coo(), torch.ones(2, 1), [1, weight]).sum().backward()
    assert weight.grad == 6


@pytest.mark.parametrize("prepare", [lambda a: a, hk.SparseMatrix])
def test_unsorted_and_repeated_columns_add_up(backend, prepare):
    arrays = torch.tensor([0, 3, 4]), torch.tensor([2, 0, 2, 1]), torch.tensor([1.0, 2, 4, 8])
    a = prepare(torch.sparse_csr_tensor(*arrays, (2, 3), check_invariants=False))
    assert hk.spmm(a, torch.eye(3)).tolist() == [[2, 0, 5], [0, 8, 0]]


@pytest.mark.parametrize(
    ("offsets", "columns"),
    [
        ([0, 1, 2], [0, 3]),
        ([0, 1, 2], [-1, 0]),
        ([0, 2, 1], [0, 1]),
        ([0, 1, 9], [0, 1]),
        ([1, 1, 2], [0, 1]),
        ([0, 1, 1], [0, 1]),
    ],
)
def test_an_invalid_matrix_is_refused(backend, offsets, columns):
    skip_on_gpu(backend)
    arrays = torch.tensor(offsets), torch.tensor(columns), torch.ones(2)
    a = torch.sparse_csr_tensor(*arrays, (2, 3), check_invariants=False)
    with pytest.raises(IndexError):
        hk.spmm(a, torch.eye(3))
    with pytest.raises((IndexError, ValueError), match=" of a must "):
        hk.SparseMatrix(a)


def test_wrong_arguments_are_named():
    a = torch.eye(3, 4).to_sparse_csr()
    with pytest.raises(ValueError, match=r"x must have shape \(4, d\), got \(3, 2\)"):
        hk.spmm(a, torch.ones(3, 2))
    with pytest.raises(TypeError, match=r"a must be torch\.float64, like x, got torch\.float32"):
        hk.spmm(a, torch.ones(4, 2).double())
    with pytest.raises(TypeError, match="got a dense tensor"):
        hk.spmm(torch.eye(3), torch.eye(3))
    with pytest.raises(ValueError, match="a must be square"):
        hk.propagate(a, torch.ones(4, 2), [1, 1])


def test_a_sparse_matrix_follows_its_module_and_not_its_source():
    source, x = (draw_skewed_mask(9, 9) * torch.randn(9, 9)).to_sparse_csr(), torch.randn(9, 2)
    expected = source @ x
    holder = torch.nn.ModuleDict({"a": hk.SparseMatrix(source)})
    source.values().zero_()
    assert not holder.state_dict()
    for duplicate in (copy.deepcopy(holder), pickle.loads(pickle.dumps(holder))):
        assert_near(hk.spmm(duplicate.double().a, x.double()), expected, 1e-6)
    assert holder.a.to(torch.float64).dtype == torch.float64
    assert_near(hk.spmm(holder.a, x), expected)


@pytest.mark.parametrize("hops", [0, 1, 3])
def test_masked_rows_with_learned_weights_and_values(backend, hops):
    indices, row_mask = draw_skewed_mask(40, 40).nonzero().T, torch.rand(40) < 0.3

    def bind_library(library):
        def call(values, x, weights):
            a = torch.sparse_coo_tensor(indices, values, (40, 40))
            return library.propagate(a, x, weights, wanted=row_mask)

        return call

    inputs = [torch.randn(indices.shape[1]), torch.randn(40, 150), torch.randn(hops + 1)]
    assert_matches(bind_library(hk), bind_library(hk.reference), inputs)


@pytest.mark.parametrize("weights", [[2.0], [2.0, 1.0]])
def test_a_masked_row_is_zero_even_if_it_was_nan(backend, weights):
    x, row_mask = torch.tensor([[1.0], [torch.nan]]), torch.tensor([True, False])
    actual = hk.propagate(torch.eye(2).to_sparse_csr(), x, weights, wanted=row_mask)
    assert actual.tolist() == [[sum(weights)], [0]]


def test_an_output_large_enough_to_bypass_the_cache(backend):
    if backend == "emulated":
        pytest.skip("only the CPU kernels have this path")
    x, order = torch.randn(2**14, 128), torch.randperm(2**14)
    a = hk.SparseMatrix(torch.stack([torch.arange(2**14), order]), (2**14, 2**14))
    assert torch.equal(hk.propagate(a, x, [1, 2]), x + 2 * x[order])


@pytest.mark.parametrize("width", [16, 65, 72, 80, 81])
def test_widths_around_the_widest_panel(backend, width):
    dense, x = draw_skewed_mask(9, 9).float(), torch.randint(-9, 10, (9, width)).float()
    for a, table in [(dense, x), (dense, x.bfloat16()), (dense.bfloat16(), x.bfloat16())]:
        assert torch.equal(hk.spmm(a.to_sparse_csr(), table).float(), dense @ x)


@pytest.mark.parametrize("weights", [[2.0], [0.0, 0.5, 0.25]])
@pytest.mark.parametrize("noise", [0, 0.1])
def test_layers_and_noise_match_the_reference(weights, noise):
    a = hk.SparseMatrix((draw_skewed_mask(20, 20) * torch.randn(20, 20)).to_sparse().double())
    settings = {"wanted": torch.rand(20) < 0.5, "noise": noise, "return_layers": True}

    def bind_library(library):
        def call(x, weights):
            torch.manual_seed(1)
            total, layers = library.propagate(a, x, weights, **settings)
            return torch.stack([total, *layers])

        return call

    inputs = [torch.randn(20, 6).double(), torch.tensor(weights).double()]
    assert_matches(bind_library(hk), bind_library(hk.reference), inputs)


def test_noise_has_the_given_norm_and_the_signs_of_its_row():
    a, x = torch.eye(20).to_sparse(), torch.randn(20, 6)
    added = hk.propagate(a, x, [0, 1], noise=0.25) - x
    assert_near(added.norm(dim=1), torch.full((20,), 0.25))
    assert torch.equal(added.sign(), x.sign())
    assert hk.propagate(a, x.bfloat16(), [0, 1], noise=0.25).dtype == torch.bfloat16
    with pytest.raises(ValueError, match="noise must be non-negative and finite, got -1"):
        hk.propagate(a, x, [0, 1], noise=-1)
    with pytest.raises(ValueError, match=r"weights must have shape \(hops \+ 1,\)"):
        hk.propagate(a, x, [], return_layers=True)
