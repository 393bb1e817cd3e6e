import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_matches, assert_near, draw_skewed_mask, with_gradients
from torch.utils.checkpoint import checkpoint

import hyperrec_kernels as hk


def draw_dense(row_count=7, column_count=9):
    return draw_skewed_mask(row_count, column_count) * torch.randn(row_count, column_count)


def test_the_transpose_shares_the_arrays():
    dense = draw_dense()
    a = hk.SparseMatrix(dense.to_sparse())
    assert a.T.shape == (9, 7)
    assert torch.equal(a.T.to_dense(), dense.T)
    assert torch.equal(a.T.T.to_dense(), dense)
    assert {x.data_ptr() for x in a.T.buffers()} == {x.data_ptr() for x in a.buffers()}
    assert torch.equal(a.values[a.transposed_order], a.T.values)
    assert_matches(lambda x: a.T @ x, lambda x: dense.double().T @ x, [torch.randn(7, 3)])
    assert_matches(lambda x: a @ x, lambda x: dense.double() @ x, [torch.randn(9)])


def test_the_matrix_products_of_torch_take_a_sparse_matrix():
    dense, x = draw_dense(), torch.randn(9, 3)
    a = hk.SparseMatrix(dense.to_sparse())
    for multiply in (torch.matmul, torch.mm, torch.spmm, torch.sparse.mm):
        assert_near(multiply(a, x), dense @ x)
    for multiply in (torch.add, lambda a, x: torch.mm(a, x, out=x), lambda a, x: x @ a):
        with pytest.raises(TypeError):
            multiply(a, x)


def test_products_stay_in_a_compiled_graph():
    dense, x = draw_dense(), torch.randn(9, 3)
    a = hk.SparseMatrix(dense.to_sparse())

    def multiply(a, x):
        return a.T @ (a @ x + torch.mm(a, x) + (a @ x[:, 0])[:, None])

    assert_near(torch.compile(multiply, backend="eager", fullgraph=True)(a, x), multiply(dense, x))


def test_the_order_of_compiled_operands_is_kept():
    dense, x = draw_dense(7, 7), torch.randn(7, 7)
    a = hk.SparseMatrix(dense.to_sparse())
    assert_near(torch.compile(lambda x: a @ x, backend="eager")(x), dense @ x)
    with pytest.raises(TypeError):
        torch.compile(lambda x: x @ a, backend="eager")(x)


def test_edge_ops_on_the_transpose():
    mask = draw_skewed_mask(7, 9)
    transpose = hk.SparseMatrix(mask.to_sparse()).T
    assert_matches(
        lambda left, right: hk.sddmm(transpose, left, right),
        lambda left, right: (left @ right.T)[mask.T],
        [torch.randn(9, 3), torch.randn(7, 3)],
    )


def test_the_transpose_keeps_the_gradient_of_the_values():
    indices = draw_skewed_mask(7, 9).nonzero().T

    def multiply(convert, values, x):
        a = convert(torch.sparse_coo_tensor(indices, values, (7, 9)))
        return a.T.T @ (a.T @ x)

    assert_matches(
        lambda *inputs: multiply(hk.SparseMatrix, *inputs),
        lambda *inputs: multiply(torch.Tensor.to_dense, *inputs),
        [torch.randn(indices.shape[1]), torch.randn(7, 3)],
    )


def test_a_matrix_of_learned_values_can_be_copied():
    source = draw_dense().to_sparse().requires_grad_()
    original = hk.SparseMatrix(source)
    for a in (original, original.T, original.to(torch.float64)):
        first, second = copy.deepcopy([a, a])
        assert first is second
        assert torch.equal(first.to_dense(), a.to_dense())
        assert first.values.data_ptr() != a.values.data_ptr()
        assert (first.values.requires_grad, a.values.requires_grad) == (False, True)


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc], ids=["csr", "csc"])
@pytest.mark.parametrize("prepare", [lambda a: a, hk.SparseMatrix])
def test_the_gradient_of_compressed_values_is_never_dense(layout, prepare):
    size = 2**19  # a dense gradient would take a terabyte
    offsets = torch.arange(size + 1).clamp(max=2)
    values = torch.ones(2, requires_grad=True)
    a = torch.sparse_compressed_tensor(
        offsets, torch.tensor([0, 1]), 3 * values, (size, size), layout=layout
    )
    hk.spmm(prepare(a), torch.arange(1.0, size + 1)[:, None]).sum().backward()
    assert values.grad.tolist() == [3, 6]


def test_compressed_values_under_checkpointing_and_after_the_backward_pass():
    def build_matrix(values):
        return torch.sparse_csr_tensor(torch.arange(3), torch.arange(2), values, (2, 2))

    values, x = torch.ones(2, requires_grad=True), torch.tensor([[2.0], [3.0]])
    out = checkpoint(lambda v: hk.spmm(build_matrix(v), x), values, use_reentrant=False)
    assert torch.autograd.grad(out.sum(), values)[0].tolist() == [2, 3]
    released = build_matrix(values)
    released.values().sum().backward()
    assert torch.equal(hk.spmm(released, x), x)


@given(st.integers(0, 40), st.sampled_from([3, 50]), st.sampled_from([torch.float32, torch.int8]))
def test_unsorted_entries_with_repeats(backend, entry_count, column_count, value_dtype):
    shape = 5, column_count
    indices = torch.stack([torch.randint(size, (entry_count,)) for size in shape])
    values = torch.randint(1, 100, (entry_count,)).to(value_dtype)
    dense = torch.zeros(shape).index_put(tuple(indices), values.float(), accumulate=True)
    coo = torch.sparse_coo_tensor(indices, values, shape)
    a = hk.SparseMatrix(coo)
    assert a.columns.tolist() == dense.nonzero()[:, 1].tolist()
    assert torch.equal(a.to_dense(), dense)
    assert_matches(lambda x: hk.spmm(coo, x), lambda x: dense.double() @ x, [torch.eye(shape[1])])


@pytest.mark.parametrize("norm", ["sym", "row", None])
def test_the_bipartite_adjacency(norm):
    interactions = draw_skewed_mask(8, 6)
    interactions[:, -1] = False
    expected = torch.zeros(14, 14, dtype=torch.float64)
    expected[:8, 8:], expected[8:, :8] = interactions, interactions.T
    degrees = expected.sum(1, keepdim=True).clamp(min=1)
    expected /= {"sym": (degrees * degrees.T).sqrt(), "row": degrees, None: 1}[norm]
    a = hk.build_bipartite_adjacency(interactions.to_sparse(), norm, dtype=torch.float64)
    assert_near(a.to_dense(), expected)
    assert_near(a.T @ torch.eye(14), expected.T)


def test_the_bipartite_adjacency_names_wrong_arguments():
    with pytest.raises(ValueError, match="or None, got 'col'"):
        hk.build_bipartite_adjacency(torch.eye(2).to_sparse(), "col")
    with pytest.raises(TypeError, match="dtype must be a floating-point type"):
        hk.build_bipartite_adjacency(torch.eye(2).to_sparse(), dtype=torch.int32)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("index_dtype", ["int64", "uint8", ">i4"])
def test_index_arguments_take_numpy_arrays(index_dtype):
    array = np.array([[3, 1, 0], [2, 2, 1]], index_dtype)[:, ::-1]
    array.flags.writeable = False
    x, row_mask = torch.randn(4, 5), np.array([True, False, True, True])

    def call_ops(edges, row_mask):
        torch.manual_seed(0)
        seen = hk.SparseMatrix(edges, (4, 4))
        return [
            *with_gradients(lambda x: hk.spmm(edges, x), [x]),
            hk.sddmm(edges, x, x),
            hk.propagate(edges, x, [1, 2], wanted=row_mask),
            hk.ranking_loss(x, x, edges[0], edges[1], edges[:1]),
            hk.solidity_logits(x, x, *edges, x[0], 0.5),
            hk.sample_negatives(seen, edges[0], 2),
            hk.topk(x, x, 2, exclude=edges)[1],
            hk.motif_adjacency(edges)["M5"].to_dense(),
        ]

    expected = call_ops(torch.tensor(array.tolist()), torch.tensor(row_mask))
    assert all(map(torch.equal, call_ops(array, row_mask), expected))
    with pytest.raises(TypeError, match=r"user_idx must be int32 or int64, got torch\.float64"):
        hk.solidity_logits(x, x, np.ones(3), array[0], x[0], 0.5)
