"""After an in-place write to a tensor, what was derived from it is updated, or the write raises."""

import copy
import dataclasses
import operator
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from small_runs import build_small_data
from support import assert_near

import hyperrec_kernels as hk
from hyperrec_kernels.runs.building import build_confidences

WRITES = {
    "method": lambda a: a.values.mul_(2),
    "operator": lambda a: operator.ipow(a.values, 2),
    "item": lambda a: operator.setitem(a.values, 0, 5),
    "view": lambda a: a.values[1:].split(2)[0].zero_(),
    "shallow copy": lambda a: copy.copy(a.values).zero_(),
    "data": lambda a: a.values.data.zero_(),
    "data assignment": lambda a: setattr(a.values, "data", torch.ones(6)),
    "assignment": lambda a: setattr(a, "values", torch.ones(6)),
    "parameter": lambda a: torch.nn.init.normal_(torch.nn.Parameter(a.values)),
    "out": lambda a: torch.ones(6, out=a.values),
    "inplace": lambda a: F.dropout(a.values, inplace=True),
    "aten": lambda a: torch.ops.aten.mul_.Scalar(a.values, 2),
    "list": lambda a: torch._foreach_mul_([torch.ones(1), a.values], 2),
    "numpy": lambda a: np.asarray(a.values).fill(0),
    "transpose": lambda a: a.T.values.detach().neg_(),
    "columns": lambda a: operator.iand(a.columns, 1),
    "offsets": lambda a: a.offsets.long().zero_(),
    "order": lambda a: a.transposed_order.zero_(),
}
DENSE = torch.arange(1.0, 7).view(2, 3)


def assert_products_unchanged(a):
    x = torch.eye(3, requires_grad=True)
    product = a @ x
    assert torch.equal(product, DENSE)
    assert torch.equal(torch.autograd.grad(product, x, torch.eye(2, 3))[0][:, :2], DENSE.T)


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_sparse_matrix_raises(name):
    a = hk.SparseMatrix(DENSE.to_sparse())
    with pytest.raises((RuntimeError, AttributeError, ValueError), match="read-only"):
        WRITES[name](a)
    assert_products_unchanged(a)


def test_a_sparse_matrix_shares_no_memory_with_its_source_or_with_copies():
    source = DENSE.to_sparse_csr()
    a = hk.SparseMatrix(source)
    arrays = [source.crow_indices(), source.col_indices(), source.values(), a.to_torch().values()]
    arrays += [a.values.clone(), a.values + 1, torch.empty(6).copy_(a.values)]
    for array in [*arrays, copy.deepcopy(a.values), pickle.loads(pickle.dumps(a.values))]:
        assert type(array) is torch.Tensor
        array.zero_()
    assert_products_unchanged(a)


def test_read_only_values_are_differentiable():
    a = hk.SparseMatrix(DENSE.to_sparse())
    a.values.requires_grad_()
    ((a @ torch.ones(3)).sum() + a.values.square().sum()).backward()
    assert torch.equal(a.values.grad, 1 + 2 * DENSE.flatten())


def test_compiled_code_reads_a_sparse_matrix_and_cannot_write_to_it():
    a = hk.SparseMatrix(DENSE.to_sparse())

    def multiply(values):
        return hk.spmm(a, torch.eye(3), values=(a.values + values).mul_(0.5)), a.values[1:]

    product, view = torch.compile(multiply, backend="eager", fullgraph=True)(a.values)
    assert torch.equal(product, DENSE)
    for write in (view.zero_, torch.compile(lambda: a.values.data[1:].zero_(), backend="eager")):
        with pytest.raises(RuntimeError, match="read-only"):
            write()
    assert_products_unchanged(a)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_prepared_items_follow_a_write(is_compiled):
    users, items = torch.randn(2, 8), torch.randn(500, 8)
    prepared = hk.prepare_items(items)
    topk = torch.compile(hk.topk, backend="eager", fullgraph=True) if is_compiled else hk.topk
    for _ in range(2):
        assert torch.equal(topk(users, prepared, 5)[1], (users @ items.T).topk(5).indices)
        items.neg_()


def test_a_recommender_follows_a_write_to_its_tables():
    data = build_small_data()
    train = data.train.to_dense()
    train[0] = train[:, 0] = 0
    data = dataclasses.replace(data, train=train.to_sparse_csr())
    tables = torch.randn(data.num_users, 8), torch.randn(data.num_items, 8)
    run = hk.Recommender("custom", {"score": "dot"}, data, *tables, {}, [], 0)

    def send_requests(run):
        return [
            run.recommend([0, 1], 3),
            run.recommend(1, 3, candidates=range(30)),
            run.recommend_new([0, 1], 3, friends=[0]),
            run.recommend_users(1, 3),
            run.similar_items(1, 3),
        ]

    restricted, previous = run.restrict_items(range(40)), send_requests(run)
    send_requests(restricted)
    for table in tables:
        table.normal_()
        rebuilt = dataclasses.replace(run)
        assert send_requests(run) == send_requests(rebuilt) != previous
        assert send_requests(restricted) == send_requests(rebuilt.restrict_items(range(40)))


def test_a_model_takes_the_temperature_of_a_loaded_state_dict():
    model = hk.models.LightGCN(DENSE.bool().to_sparse_csr(), hk.models.LightGCNConfig(dim=2))
    model.set_heat(2)
    model.load_state_dict(model.state_dict() | {"base_temperature": torch.tensor(0.375)})
    assert model.temperature == 0.75


def test_a_captured_hypergraph_convolution_needs_a_sparse_matrix(monkeypatch):
    layer, x, index = hk.nn.HypergraphConv(3, 2), DENSE, torch.tensor([[0, 1, 1], [0, 0, 1]])
    expected = layer(x, index)
    assert_near(layer(x, hk.SparseMatrix(index, (2, 2))), expected)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="pass it as a SparseMatrix"):
        layer(x, index)


def test_confidences_are_computed_again_only_after_a_write():
    data = build_small_data()
    data = dataclasses.replace(data, train_weights=torch.ones(len(data.train.values())))
    assert build_confidences(data) is build_confidences(data)
    data.train_weights[0] = 3
    expected = build_confidences(dataclasses.replace(data)).values
    assert expected[0] > 1
    assert torch.equal(build_confidences(data).values, expected)
