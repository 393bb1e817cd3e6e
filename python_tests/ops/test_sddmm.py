import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import (
    assert_matches,
    assert_near,
    draw_points,
    draw_skewed_mask,
    skip_on_gpu,
    with_gradients,
)

import hyperrec_kernels as hk
from hyperrec_kernels._core import native
from hyperrec_kernels.ops.sddmm.edge_loss import compute_edge_loss

FORMS = {
    "coo": lambda mask: mask.to_sparse_coo(),
    "csr": lambda mask: mask.float().to_sparse_csr(),
    "csc": lambda mask: mask.float().to_sparse_csc(),
    "prepared": lambda mask: hk.SparseMatrix(mask.to_sparse_coo()).to(torch.float16),
    "scipy": lambda mask: scipy.sparse.csc_array(mask.cpu().numpy()),
    "unsorted edge index": lambda mask: mask.nonzero().T.flip(1),
}
SCORES = ["dot", "lorentz", "lorentz_sq"]
ROW_LENGTHS = st.lists(st.sampled_from([0, 0, 1, 7, 8, 9, 31, 32, 33, 130]), min_size=1, max_size=9)


def build_mask(row_lengths):
    return torch.arange(130) < torch.tensor(row_lengths)[:, None]


def compute_dense_dots(mask, left, right):
    return torch.einsum("m...p,n...p->mn...", left, right)[mask]


def compute_dense_product(mask, x, values):
    dense = values.new_zeros(*mask.shape, *values.shape[1:]).index_put((mask,), values)
    return torch.einsum("mn...,n...p->m...p", dense, x)


def compute_dense_loss(mask, users, items, user_offsets, score, temperature, k=1.0):
    scores = hk.reference.ranking.compute_all_scores(users, items, score, k)
    return F.softplus(user_offsets[:, None] - scores / temperature, threshold=50)[mask].sum()


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_dense_results_in_csr_order(backend, form):
    mask = draw_skewed_mask(20, 20)
    a, (left, right) = FORMS[form](mask), torch.randn(2, 20, 3, 5)
    assert_matches(
        lambda *tables: hk.sddmm(a, *tables),
        lambda *tables: compute_dense_dots(mask, *tables),
        [left, right],
    )
    assert_matches(
        lambda x, values: hk.spmm(a, x, values=values),
        lambda x, values: compute_dense_product(mask, x, values),
        [right, torch.randn(int(mask.sum()), 3)],
    )


@given(ROW_LENGTHS, st.sampled_from([(1,), (8,), (1, 4), (3, 8), (40, 1), (0, 4), (2, 0)]))
def test_sddmm_on_rows_of_any_length(backend, row_lengths, row_shape):
    mask = build_mask(row_lengths)
    a = hk.SparseMatrix(mask.to_sparse_coo())
    tables = [torch.randint(-9, 10, (size, *row_shape)).float() for size in mask.shape]
    assert_matches(lambda *x: hk.sddmm(a, *x), lambda *x: compute_dense_dots(mask, *x), tables)


@pytest.mark.parametrize(
    "row_shape", [(4, 16), (8, 8), (16, 4), (5, 1), (3, 2), (2, 32), (3, 10), (3, 40)], ids=str
)
def test_heads_of_any_width_take_one_launch(backend, monkeypatch, row_shape):
    mask, kernels, launch = build_mask([130, 0, 3, 9]), [], native.launch_kernel
    a = hk.SparseMatrix(mask.to_sparse_coo())

    def record_launch(kernel, like, /, **arguments):
        kernels.append(kernel)
        launch(kernel, like, **arguments)

    monkeypatch.setattr(native, "launch_kernel", record_launch)
    assert_matches(
        lambda x, values: hk.spmm(a, x, values=values),
        lambda x, values: compute_dense_product(mask, x, values),
        [torch.randn(130, *row_shape), torch.randn(a.nnz, row_shape[0])],
    )
    assert kernels == ["spmm", "sddmm", "spmm"]


def test_a_stored_zero_is_an_edge():
    a = torch.sparse_coo_tensor(torch.tensor([[0, 1], [1, 0]]), torch.tensor([0.0, 5.0]))
    x = torch.tensor([[2.0], [3.0]])
    for matrix in (a, hk.SparseMatrix(a)):
        assert hk.sddmm(matrix, x, x + 1).tolist() == [8, 9]


def test_float32_values_beside_a_16_bit_table_keep_their_precision(backend):
    mask = draw_skewed_mask(12, 9)
    inputs = [torch.randn(9, 2, 8).bfloat16(), torch.randn(int(mask.sum()), 2)]
    a = hk.SparseMatrix(mask.to_sparse_coo())
    out, _, grad_values = with_gradients(lambda x, values: hk.spmm(a, x, values=values), inputs)
    expected = with_gradients(
        lambda *xs: compute_dense_product(mask, *xs), [x.double() for x in inputs]
    )
    assert (out.dtype, grad_values.dtype) == (torch.bfloat16, torch.float32)
    assert_near(grad_values, expected[2])


def test_a_sparse_matrix_is_not_transposed_again(monkeypatch):
    mask, kernels, launch = draw_skewed_mask(9, 9), set(), native.launch_kernel
    a = hk.SparseMatrix(mask.to_sparse_coo())

    def record_launch(kernel, like, /, **arguments):
        kernels.add(kernel)
        launch(kernel, like, **arguments)

    def attend(a, x):
        return hk.spmm(a, x, values=hk.sddmm(a, x, x))

    monkeypatch.setattr(native, "launch_kernel", record_launch)
    with_gradients(lambda x: attend(a, x), [torch.randn(9, 2, 4)])
    assert kernels == {"sddmm", "spmm"}
    with_gradients(lambda x: attend(mask.to_sparse_csr(), x), [torch.randn(9, 2, 4)])
    assert "transpose" in kernels


def test_the_order_is_kept_when_denormals_are_flushed():
    """The transpose kernel moves it as the bits of float32 numbers, which are denormal."""
    mask = draw_skewed_mask(30, 20)
    torch.set_flush_denormal(True)
    try:
        order = hk.SparseMatrix(mask.to_sparse_coo()).transposed_order
    finally:
        torch.set_flush_denormal(False)
    assert order.tolist() == mask.nonzero()[:, 1].argsort(stable=True).tolist()


@pytest.mark.parametrize(
    ("offsets", "columns"),
    [([0, 1, 2], [0, 3]), ([0, 1, 2], [-1, 0]), ([0, 3, 2], [0, 1]), ([1, 1, 2], [0, 1])],
)
def test_an_invalid_matrix_is_rejected(backend, offsets, columns):
    skip_on_gpu(backend)
    arrays = torch.tensor(offsets).int(), torch.tensor(columns).int(), torch.ones(2)
    a = torch.sparse_csr_tensor(*arrays, (2, 3), check_invariants=False)
    with pytest.raises(IndexError):
        hk.sddmm(a, torch.ones(2, 4), torch.ones(3, 4))


def test_wrong_shapes_are_named():
    a, ones = torch.eye(3, 4).to_sparse_csr(), torch.ones
    with pytest.raises(ValueError, match=r"left must have shape \(3, 2\), got \(4, 2\)"):
        hk.sddmm(a, ones(4, 2), ones(4, 2))
    with pytest.raises(ValueError, match=r"right must have shape \(4, 2, 5\), got \(5, 2, 5\)"):
        hk.sddmm(a, ones(3, 2, 5), ones(5, 2, 5))
    with pytest.raises(ValueError, match=r"left must have shape \(rows, d\) or \(rows, heads, p\)"):
        hk.sddmm(a, ones(3), ones(4))
    with pytest.raises(ValueError, match=r"values must have shape \(3, 2\), got \(3,\)"):
        hk.spmm(a, ones(4, 2, 5), values=ones(3))
    with pytest.raises(ValueError, match=r"x must have shape \(4, 5\), got \(6, 5\)"):
        hk.spmm(a, ones(6, 5), values=ones(3))


@pytest.mark.parametrize("score", ["dot", "lorentz"])
def test_edge_loss_factors_multiply_each_term(backend, score):
    mask = build_mask([0, 3, 70, 1, 9])
    a, counts = hk.SparseMatrix(mask.to_sparse_coo()), mask * torch.randint(1, 4, mask.shape)
    options = {"score": score, "temperature": 0.5, "factors": counts[counts > 0]}
    assert_matches(
        lambda *x: compute_edge_loss(a, *x, **options),
        lambda *x: sum(compute_dense_loss(counts > n, *x, score, 0.5, 1) for n in range(3)),
        [*(torch.randn(size, 5).double() / 2 for size in mask.shape), torch.randn(5).double()],
    )


@pytest.mark.parametrize("score", SCORES)
@given(ROW_LENGTHS, st.sampled_from([5, 16]))
def test_edge_loss_on_rows_of_any_length(backend, score, row_lengths, width):
    mask = build_mask(row_lengths)
    a, temperature = hk.SparseMatrix(mask.to_sparse_coo()), torch.tensor([0.25])
    tables = [torch.randn(size, width).double() / width**0.5 for size in mask.shape]
    assert_matches(
        lambda *x: compute_edge_loss(a, *x, score=score, temperature=temperature, curvature_k=2),
        lambda *x: compute_dense_loss(mask, *x, score, 0.25, 2),
        [*tables, torch.randn(len(mask)).double() - 2],
    )


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(("radius", "offset"), [(1e-3, 0), (0.3, -30), (4, 0), (4, 300)])
def test_edge_loss_at_any_scale(backend, score, radius, offset):
    mask = draw_skewed_mask(9, 12)
    a, tables = hk.SparseMatrix(mask.to_sparse_coo()), torch.randn(21, 16) * radius / 4
    tables[0] = 0
    assert_matches(
        lambda *x: compute_edge_loss(a, *x, score=score, temperature=1),
        lambda *x: compute_dense_loss(mask, *x, score, 1),
        [*tables.split(mask.shape), torch.full((9,), float(offset))],
    )


@pytest.mark.parametrize("gap", [0, 1e-6, 1e-3])
def test_edge_loss_has_bounded_gradients_near_distance_zero(backend, gap):
    a, users = hk.SparseMatrix(torch.eye(40).to_sparse_coo()), torch.randn(40, 8) / 3
    users[0] = 0
    tables = [x.requires_grad_() for x in (users, users + gap * torch.randn(40, 8))]
    loss = compute_edge_loss(a, *tables, torch.zeros(40), score="lorentz", temperature=1)
    assert_near(loss, 40 * torch.tensor(2.0).log(), 5e-3)
    # The sigmoid is 1/2, and exp₀ stretches a direction by less than 2 at these radii.
    assert all(grad.norm(dim=1).max() < 1 for grad in torch.autograd.grad(loss, tables))


@pytest.mark.parametrize("coordinate", [-50.0, torch.nan])
def test_edge_loss_is_not_finite_after_overflow_or_nan(backend, coordinate):
    a, users = hk.SparseMatrix(torch.eye(1).to_sparse_coo()), torch.tensor([[50.0, 0]])
    items = torch.tensor([[coordinate, 0]])
    loss = compute_edge_loss(a, users, items, torch.zeros(1), score="lorentz", temperature=1)
    assert not loss.isfinite()


def test_edge_loss_names_wrong_arguments():
    a, table = hk.SparseMatrix(torch.eye(3).to_sparse_coo()), torch.ones(3, 2)

    def call(a=a, users=table, items=table, score="lorentz", temperature=1):
        compute_edge_loss(a, users, items, torch.ones(3), score=score, temperature=temperature)

    points = draw_points(3, 2).float()
    for arguments, error, message in [
        ({"a": a.to_torch()}, TypeError, "interactions must be a SparseMatrix"),
        ({"users": table[:2]}, ValueError, r"users must have shape \(3, d\)"),
        ({"items": table.repeat(2, 1)}, ValueError, r"items must have shape \(3, d\)"),
        ({"users": points, "items": points}, ValueError, "hold points on the hyperboloid"),
        ({"score": "cosine"}, ValueError, "score must be one of dot, lorentz, lorentz_sq"),
        ({"temperature": torch.zeros(1)}, ValueError, "temperature must be positive"),
        ({"temperature": torch.ones(2)}, ValueError, "temperature must be one number"),
        ({"temperature": torch.ones(1).requires_grad_()}, ValueError, "must be a constant"),
    ]:
        with pytest.raises(error, match=message):
            call(**arguments)
