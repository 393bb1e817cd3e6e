import pytest
import torch
from support import assert_near, draw_points

from hyperrec_kernels.optim import RiemannianAdam, RiemannianSGD

RULES = [
    (RiemannianSGD, {}),
    (RiemannianSGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (RiemannianAdam, {"weight_decay": 0.1}),
    (RiemannianAdam, {"amsgrad": True, "betas": (0.9, 0.5)}),
]


def draw_gradient(table, rows):
    values = torch.randn(len(rows), *table.shape[1:], dtype=table.dtype) / 3
    return torch.sparse_coo_tensor(rows[None], values, table.shape, check_invariants=True)


@pytest.mark.parametrize("manifold", ["euclidean", "lorentz"])
@pytest.mark.parametrize(("optimizer_class", "options"), RULES)
def test_touched_rows_take_the_dense_step_and_the_rest_stay(
    backend, dtype, optimizer_class, options, manifold
):
    table, rows = draw_points(20, 2, 5).to(dtype), torch.tensor([17, 3, 9, 3, 0, 3])
    start, touched = table.clone(), rows.unique()
    expected = table[touched]
    sparse, dense = (
        optimizer_class([x], 0.1, **options, manifold=manifold) for x in (table, expected)
    )
    for _ in range(3):
        table.grad = draw_gradient(table, rows)
        expected.grad = table.grad.to_dense()[touched]
        sparse.step(), dense.step()
    assert_near(table[touched], expected)
    assert torch.equal(table, start.index_copy(0, touched, table[touched]))


def test_euclidean_adam_is_sparse_adam(backend):
    x, y = torch.randn(30, 4).double().repeat(2, 1, 1)
    ours, theirs = RiemannianAdam([x], 0.1, eps=1e-30), torch.optim.SparseAdam([y], 0.1, eps=1e-30)
    for count in (12, 12, 0, 40):
        x.grad = y.grad = draw_gradient(x, torch.randint(30, (count,)))
        ours.step(), theirs.step()
    assert_near(x, y)


def test_a_strided_table_and_a_vector_take_sparse_steps(backend):
    for table in (torch.zeros(4, 6).T, torch.zeros(6)):
        table.grad = draw_gradient(table, torch.tensor([5, 1, 5]))
        RiemannianSGD([table], 0.5).step()
        assert_near(table, -0.5 * table.grad.to_dense())


def test_a_gradient_of_single_elements_is_rejected_before_any_update():
    first, second = torch.zeros(2, 3, 3)
    first.grad, second.grad = torch.ones(3, 3), torch.eye(3).to_sparse()
    with pytest.raises(TypeError, match="COO tensor of whole rows"):
        RiemannianAdam([first, second]).step()
    assert not first.any()


def test_an_index_out_of_range_is_rejected():
    table = torch.zeros(3, 2)
    table.grad = torch.sparse_coo_tensor([[3]], torch.ones(1, 2), (3, 2), check_invariants=False)
    with pytest.raises(IndexError, match="the gradient's indices"):
        RiemannianSGD([table]).step()


def test_repeated_bfloat16_rows_are_summed_in_float32():
    table = torch.zeros(3, 2, dtype=torch.bfloat16)
    indices, values = torch.ones(1, 1024, dtype=torch.int64), table.new_ones(1024, 2)
    table.grad = torch.sparse_coo_tensor(indices, values, table.shape, check_invariants=True)
    RiemannianSGD([table], 1.0).step()
    assert table[:, 0].tolist() == [0, -1024, 0]
