"""Inputs that an op could misinterpret without an error."""

import warnings

import pytest
import torch
from support import draw_points, skip_on_gpu

import hyperrec_kernels as hk
from hyperrec_kernels._core import dtypes


def test_editing_the_result_of_to_torch_leaves_the_matrix_unchanged():
    dense = torch.tensor([[0.0, 2, 3], [4, 0, 0]])
    matrix = hk.SparseMatrix(dense.to_sparse_csr())
    exported = matrix.to_torch()
    for array in (exported.values(), exported.crow_indices(), exported.col_indices()):
        array.mul_(1000)
    x = torch.eye(3, requires_grad=True)
    product = hk.spmm(matrix, x)
    assert torch.equal(product, dense)
    assert torch.equal(torch.autograd.grad(product, x, dense)[0], dense.T @ dense)


def test_a_dense_integer_exclude_with_two_rows_is_rejected():
    users, items = torch.ones(2, 1), torch.tensor([[4.0], [3.0], [2.0], [1.0]])
    exclude = torch.tensor([[0, 0, 1, 1], [1, 0, 0, 0]])
    for library in (hk, hk.reference):
        with pytest.raises(ValueError, match=r"exclude\.to_sparse\(\).*exclude, \(2, 4\)"):
            library.topk(users, items, 2, exclude=exclude)
    as_matrix, as_edges = exclude.to_sparse(), hk.SparseMatrix(exclude, (2, 4))
    assert hk.topk(users, items, 2, exclude=as_matrix)[1].tolist() == [[0, 1], [1, 2]]
    assert hk.topk(users, items, 2, exclude=as_edges)[1].tolist() == [[2, 3], [1, 2]]


def test_a_dense_integer_factor_with_two_rows_is_rejected():
    with pytest.raises(ValueError, match="could be a dense matrix or an edge index"):
        hk.spmm(torch.tensor([[1, 0, 1], [0, 1, 1]]), torch.eye(3))


@pytest.mark.parametrize("node_count", [2, 3])
def test_an_edge_index_with_one_edge_for_each_node_is_accepted(node_count):
    nodes = torch.arange(node_count)
    product = hk.spmm(torch.stack([nodes, nodes.roll(-1)]), torch.eye(node_count))
    assert torch.equal(product, torch.eye(node_count).roll(1, 1))


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_coo])
def test_a_complex_matrix_is_rejected(layout):
    matrix, x = (torch.eye(3) * 1j).to_sparse(layout=layout), torch.eye(3)
    for call in (hk.spmm, lambda *operands: hk.propagate(*operands, [1, 1])):
        with pytest.raises(TypeError, match=r"a must hold real numbers, got torch\.complex64"):
            call(matrix, x)


@pytest.mark.parametrize(
    ("model_name", "graph_name"),
    [*((name, "interactions") for name in hk.models.MODELS), ("hmgcn", "social")],
)
def test_models_warn_about_weights_and_reject_negative_values(model_name, graph_name):
    model_class = hk.models.MODELS[model_name]

    def build_model(value):
        names = ["interactions", *["social"] * model_class.needs_social]
        graphs = {name: torch.eye(4).roll(1, 1).to_sparse() for name in names}
        graphs[graph_name] = graphs[graph_name] * value
        return model_class(*graphs.values())

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*ignores weights")
        build_model(1)
    with pytest.warns(UserWarning, match=f"{graph_name} has 4 values other than 0 and 1"):
        build_model(5)
    with pytest.raises(ValueError, match=f"{graph_name} must have no negative or NaN values"):
        build_model(-1)


@pytest.mark.parametrize("score", ["lorentz", "lorentz_sq"])
@pytest.mark.parametrize("table_dtype", dtypes.STORAGE_DTYPES)
@pytest.mark.parametrize("radius", [1e-2, 4])
def test_lorentz_scores_reject_points(backend, score, table_dtype, radius):
    skip_on_gpu(backend)
    tables = [draw_points(count, 8, radius=radius, k=2.0).to(table_dtype) for count in (3, 40)]
    tangents = [hk.lorentz.logmap0(table, k=2.0)[:, 1:] for table in tables]
    indices, settings = torch.arange(3), {"score": score, "curvature_k": 2.0}
    calls = [
        lambda *t: hk.topk(*t, 2, **settings)[0],
        lambda *t: hk.ranking_loss(*t, indices, indices, indices + 1, **settings),
        lambda *t: hk.ranking_loss(*t, indices, indices, torch.arange(40)[None], **settings),
    ]
    for call in calls:
        with pytest.raises((ValueError, IndexError), match="points on the hyperboloid"):
            call(*tables)
        assert call(*tangents).isfinite().all()
