import itertools

import literal
import pytest
import torch
from support import assert_matches, assert_near, get_input_device

import hyperrec_kernels as hk
from hyperrec_kernels._core import native


def test_kv_aggregate_is_attention_without_a_softmax(backend, dtype):
    q, k, v = (torch.randn(shape, dtype=dtype) for shape in [(9, 3, 4), (50, 3, 4), (50, 3, 70)])

    def through_the_attention_matrix(q, k, v):
        return torch.einsum("mnh,nhr->mhr", torch.einsum("mhp,nhp->mnh", q, k), v)

    assert_matches(hk.kv_aggregate, through_the_attention_matrix, [q, k, v])


@pytest.mark.parametrize(
    "batch_shapes",
    [
        ((3,), (3,), (3,)),
        ((), (2,), (2,)),
        ((2, 3), (), ()),
        ((2, 1), (3,), (1,)),
        ((0,), (0,), ()),
    ],
    ids=str,
)
def test_kv_aggregate_treats_a_batch_as_separate_problems(backend, batch_shapes):
    shapes = zip(batch_shapes, [(5, 2, 8), (70, 2, 8), (70, 2, 16)], strict=True)
    inputs = [torch.randn(*batch_shape, *shape) for batch_shape, shape in shapes]
    batch_shape, actual = torch.broadcast_shapes(*batch_shapes), hk.kv_aggregate(*inputs)
    assert actual.shape == (*batch_shape, 5, 2, 16)
    for index in itertools.product(*map(range, batch_shape)):
        tables = (x.expand(*batch_shape, -1, -1, -1)[index].double() for x in inputs)
        assert_near(actual[index], hk.reference.kv_aggregate(*tables))
    assert_matches(hk.kv_aggregate, hk.reference.kv_aggregate, inputs)


def test_kv_aggregate_rejects_batches_that_do_not_broadcast():
    q, k = torch.randn(2, 5, 1, 4), torch.randn(3, 7, 1, 4)
    with pytest.raises(ValueError, match=r"must broadcast, got \(2, 5, 1, 4\), \(3, 7, 1, 4\)"):
        hk.kv_aggregate(q, k, k)


def test_gram_is_float64_and_exactly_symmetric(backend):
    products = hk.gram(torch.randn(500, 70))
    assert products.dtype == torch.float64
    assert torch.equal(products, products.T)


def test_gram_over_several_runs_of_a_slab(backend, monkeypatch):
    monkeypatch.setattr(native.Backend, "get_threshold", lambda *_, **__: 10**6)
    for width in (5, 20, 40):
        assert_matches(hk.gram, hk.reference.gram, [torch.randn(1300, width)])


def test_keys_that_cancel_a_large_mean(backend):
    rows = 20_000 if backend == "emulated" else 2_000_000
    x = 100 + torch.randn(rows, 16)
    hyperedges, w_key, w_value = torch.randn(8, 16), torch.randn(16, 16), torch.randn(16, 16)
    w_key -= w_key.mean(1, keepdim=True)
    inputs = [x, hyperedges, w_key, w_value]
    expected = hk.reference.hyperedge_aggregate(*(t.double() for t in inputs), 2)
    assert_near(hk.hyperedge_aggregate(*inputs, 2), expected)


@pytest.mark.parametrize("printed", [False, True])
def test_transformer_equals_the_equations(backend, dtype, printed):
    layer = hk.nn.HypergraphTransformer(12, 3, 7, 3, printed=printed).to(get_input_device(), dtype)
    names = [name for name, _ in layer.named_parameters()]

    def ours(x, *weights):
        return torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), x)

    def equations(x, *weights):
        return literal.hypergraph_transformer(x, *weights, heads=3, layers=3, printed=printed)

    assert_matches(ours, equations, [torch.randn(40, 12, dtype=dtype) / 8, *layer.parameters()])


def test_a_normalised_transformer_ignores_scale_and_repetition():
    layer, x = hk.nn.HypergraphTransformer(8, 2, 5, 2, normalize=True), torch.randn(30, 8)
    assert_near(layer(100 * x.repeat(3, 1))[:30], 100 * layer(x))


def test_heads_must_divide_the_width():
    x, square = torch.randn(5, 6), torch.randn(6, 6)
    with pytest.raises(ValueError, match="heads must divide the width 6, got 4"):
        hk.hyperedge_aggregate(x, x, square, square, 4)
    with pytest.raises(ValueError, match="heads must divide the width 6, got 4"):
        hk.nn.HypergraphTransformer(6, 4)


def test_an_outlier_in_a_row_that_is_masked_out(backend):
    q, k, v = (torch.randn(rows, 1, 8) for rows in (5, 2000, 2000))
    k[0], v[0] = 1e6, 0
    assert_near(
        hk.kv_aggregate(q, k, v), hk.reference.kv_aggregate(q.double(), k.double(), v.double())
    )
