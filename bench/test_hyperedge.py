from functools import partial

import torch

import hyperrec_kernels as hk
from bench.baselines import hyperedge as baseline
from bench.harness import (
    GPU_SHAPES,
    BenchmarkCase,
    TableShape,
    compare_with,
    compile_static,
    with_backward,
)
from bench.inputs import randn
from bench.measure import DEVICE, ON_GPU

SHAPES = GPU_SHAPES if ON_GPU else [TableShape(50_000, 64)]
K, HEADS = 128, 2
BASELINES = "literal equations", "Gram form", "Gram form, compiled"


def build_benchmark(
    title, shape, inputs, ours, literal, tuned, *, tables, products, names=BASELINES
):
    """The case must move `tables` tables, and do the arithmetic of `products` table × (d × d)."""
    functions = zip(["ours", *names], [ours, literal, tuned, compile_static(tuned)], strict=True)
    implementations = {name: with_backward(function, *inputs) for name, function in functions}
    size = shape.rows * shape.width
    # On a GPU the ceiling for arithmetic is that of the tensor cores, which is not measured.
    flops = 0 if ON_GPU else products * 2 * size * shape.width
    title = f"{title}, {shape.rows:,} × {shape.width}"
    return BenchmarkCase(title, implementations, bytes=tables * 4 * size, flops=flops)


def with_heads(*functions):
    return [partial(function, heads=HEADS) for function in functions]


@compare_with(*BASELINES, shapes=SHAPES)
def test_transformer(shape):
    layer = hk.nn.HypergraphTransformer(shape.width, HEADS, K, 2).to(DEVICE)
    weights = dict(layer.named_parameters())

    def ours(x, *values):
        return torch.func.functional_call(layer, dict(zip(weights, values, strict=True)), x)

    inputs = [randn(shape.rows, shape.width, scale=shape.rows**-0.5), *weights.values()]
    baselines = with_heads(baseline.transformer, baseline.gram_transformer)
    title = "`HypergraphTransformer`, 2 layers"
    return build_benchmark(title, shape, inputs, ours, *baselines, tables=8, products=4.5)


@compare_with(*BASELINES, shapes=SHAPES)
def test_aggregate(shape):
    inputs = [randn(rows, shape.width) for rows in (shape.rows, K, shape.width, shape.width)]
    functions = with_heads(hk.hyperedge_aggregate, baseline.aggregate, baseline.gram_aggregate)
    return build_benchmark(
        "`hyperedge_aggregate`", shape, inputs, *functions, tables=3, products=1.5
    )


@compare_with(*BASELINES, shapes=SHAPES)
def test_broadcast(shape):
    inputs = [randn(rows, shape.width) for rows in (shape.rows, K, K, shape.width, shape.width)]
    functions = with_heads(hk.hyperedge_broadcast, baseline.broadcast, baseline.gram_broadcast)
    return build_benchmark("`hyperedge_broadcast`", shape, inputs, *functions, tables=5, products=3)


KV_BASELINES = "einsum", "block-diagonal products", "block-diagonal products, compiled"


@compare_with(*KV_BASELINES, shapes=SHAPES)
def test_kv_aggregate(shape):
    inputs = [randn(rows, HEADS, shape.width // HEADS) for rows in (K, shape.rows, shape.rows)]
    functions = hk.kv_aggregate, baseline.einsum, baseline.block_diagonal
    return build_benchmark(
        "`kv_aggregate`",
        shape,
        inputs,
        *functions,
        tables=6,
        products=3 / HEADS,
        names=KV_BASELINES,
    )
