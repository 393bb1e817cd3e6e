import functools
import itertools

import torch
import torch.nn.functional as F

import hyperrec_kernels as hk
from bench.baselines import lorentz as baseline
from bench.baselines.sparse import BagProduct, to_bag_arguments
from bench.harness import (
    GPU_SHAPES,
    BenchmarkCase,
    TableShape,
    compare_with,
    compile_static,
    with_backward,
)
from bench.inputs import generate_power_law, randn
from bench.measure import DEVICE, ON_GPU

SHAPES = GPU_SHAPES if ON_GPU else [TableShape(200_000, 64)]


def draw_tangents(shape):
    return F.pad(randn(shape.rows, shape.width, scale=shape.width**-0.5), (1, 0))


@functools.cache
def manifold():
    import geoopt

    return geoopt.Lorentz().to(DEVICE)


@compare_with(
    "geoopt",
    "textbook formula",
    "textbook formula, compiled",
    variants=["expmap0", "logmap0", "dist"],
    shapes=SHAPES,
)
def test_map(name, shape):
    return build_map_case(name, shape)


@compare_with(
    "textbook formula", "textbook formula, compiled", shapes=[TableShape(SHAPES[0].rows, 50)]
)
def test_dist_at_another_width(shape):
    return build_map_case("dist", shape)


def build_map_case(name, shape):
    inputs = [draw_tangents(shape) for _ in range(2 if name == "dist" else 1)]
    inputs = inputs if name == "expmap0" else [baseline.expmap0(u) for u in inputs]
    functions = {
        "ours": getattr(hk.lorentz, name),
        "geoopt": lambda *xs: getattr(manifold(), name)(*xs),
        "textbook formula": getattr(baseline, name),
        "textbook formula, compiled": compile_static(getattr(baseline, name)),
    }

    def comparable(result):
        """Gradients are only defined along the manifold."""
        out, *grads = result
        if name == "expmap0":
            return out, grads[0][:, 1:]
        return out, *map(hk.lorentz.egrad2rgrad, inputs, grads)

    implementations = {
        label: with_backward(function, *inputs) for label, function in functions.items()
    }
    tables = 6 if name == "dist" else 5
    title = f"`{name}`, {shape.rows:,} × {shape.width + 1}"
    return BenchmarkCase(title, implementations, comparable, bytes=tables * inputs[0].nbytes)


def compare_along_manifold(x):
    """The `comparable` of a function whose first input is the points x."""
    return lambda result: (result[0], hk.lorentz.egrad2rgrad(x, result[1]), *result[2:])


@compare_with("textbook formula", "textbook formula, compiled", shapes=SHAPES[:1])
def test_linear(shape):
    x, width = baseline.expmap0(draw_tangents(shape)), shape.width
    inputs = x, randn(width, width, scale=width**-0.5), randn(width, scale=width**-0.5)
    functions = {
        "ours": hk.lorentz.linear,
        "textbook formula": baseline.linear,
        "textbook formula, compiled": compile_static(baseline.linear),
    }
    return BenchmarkCase(
        f"`LorentzLinear`, {shape.rows:,} × {width + 1}",
        {name: with_backward(function, *inputs) for name, function in functions.items()},
        compare_along_manifold(x),
        bytes=5 * x.nbytes,
        flops=6 * shape.rows * width**2,
    )


@compare_with("`index_add`", "`index_add`, compiled", "`embedding_bag`, compiled")
def test_sparse_centroid():
    shape = TableShape(1_000_000 if ON_GPU else 70_000, 64)
    x, a = (
        baseline.expmap0(draw_tangents(shape)),
        generate_power_law(*[shape.rows] * 2, 8 * shape.rows),
    )
    loops = torch.arange(shape.rows, device=DEVICE).expand(2, -1)  # so that no row is empty
    edges = torch.cat([a.to_sparse_coo().indices(), loops], 1)
    matrix = hk.SparseMatrix(edges, a.shape).to(x.dtype)
    a = matrix.to_torch()
    arrays, bags = (
        [t.clone() for t in (*a.to_sparse_coo().indices(), a.values())],
        to_bag_arguments(a),
    )
    edge_centroid, normalize = map(
        compile_static, (baseline.edge_centroid, baseline.normalize_sums)
    )
    functions = {
        "ours": lambda x: hk.lorentz.centroid(x, matrix),
        "`index_add`": lambda x: baseline.edge_centroid(x, *arrays),
        "`index_add`, compiled": lambda x: edge_centroid(x, *arrays),
        "`embedding_bag`, compiled": lambda x: normalize(BagProduct.apply(x, bags)),
    }
    return BenchmarkCase(
        f"`centroid`, {shape.rows:,} × {shape.width + 1}, {matrix.nnz / 1e6:.1f}M weights",
        {name: with_backward(function, x) for name, function in functions.items()},
        compare_along_manifold(x),
    )


@compare_with("textbook formula", "textbook formula, compiled")
def test_dense_centroid():
    x = baseline.expmap0(draw_tangents(TableShape(64, 64)))
    weights = randn(1_000_000 if ON_GPU else 100_000, len(x)).softmax(1)
    functions = {
        "ours": hk.lorentz.centroid,
        "textbook formula": baseline.dense_centroid,
        "textbook formula, compiled": compile_static(baseline.dense_centroid),
    }
    return BenchmarkCase(
        f"`centroid`, {len(weights):,} × {len(x)} dense weights",
        {name: with_backward(function, x, weights) for name, function in functions.items()},
        compare_along_manifold(x),
        flops=6 * weights.numel() * x.shape[1],
    )


@compare_with("`SparseAdam`")
def test_sparse_adam_step():
    table, count = randn(1000, 64).repeat(1000, 1), 10_000
    # A new set of rows for each step, so that no step finds its rows in the cache.
    batches, values = torch.randint(len(table), (16, 1, count), device=DEVICE), randn(count, 64)

    def build_step(optimizer_class):
        x = table.clone()
        optimizer, indices = optimizer_class([x], eps=1e-12), itertools.cycle(batches)

        def step():
            x.grad = torch.sparse_coo_tensor(next(indices), values, x.shape, check_invariants=False)
            optimizer.step()
            return x

        return step

    classes = {"ours": hk.optim.RiemannianAdam, "`SparseAdam`": torch.optim.SparseAdam}
    return BenchmarkCase(
        "Row-sparse Adam step, 1% of 1,000,000 × 64",
        {name: build_step(optimizer_class) for name, optimizer_class in classes.items()},
        lambda x: [(x - table)[batches[0, 0]]],
        bytes=7 * values.nbytes,
    )


@compare_with("geoopt", "textbook formula, compiled", shapes=SHAPES[:1])
def test_optimizer_step(shape):
    start = baseline.expmap0(draw_tangents(shape))
    grad, settings = randn(*start.shape, scale=0.1), (1e-3, 0.9)

    def ours():
        x = start.clone()
        x.grad = grad
        return x, hk.optim.RiemannianSGD([x], *settings, manifold="lorentz").step

    def with_geoopt():
        import geoopt

        x = geoopt.ManifoldParameter(start.clone(), manifold())
        optimizer = geoopt.optim.RiemannianSGD([x], *settings)
        optimizer.state[x]["momentum_buffer"] = torch.zeros_like(start)
        x.grad = grad.clone()  # geoopt overwrites it
        return x.detach(), optimizer.step

    def textbook():
        x, step = start.clone(), compile_static(baseline.momentum_step)
        return x, functools.partial(step, x, grad, torch.zeros_like(x), *settings)

    def build_step(make):
        make = functools.cache(make)
        return lambda: (make()[1](), make()[0])[1]

    makers = {"ours": ours, "geoopt": with_geoopt, "textbook formula, compiled": textbook}
    implementations = {name: build_step(make) for name, make in makers.items()}
    title = f"`RiemannianSGD` step with momentum, {shape.rows:,} × {shape.width + 1}"
    return BenchmarkCase(
        title, implementations, lambda x: [(x - start)[:, 1:]], bytes=5 * start.nbytes
    )
