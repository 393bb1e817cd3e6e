import functools

import torch

import hyperrec_kernels as hk
from bench.baselines import sddmm as baselines
from bench.harness import BenchmarkCase, compare_with, compile_static, with_backward
from bench.inputs import generate_power_law, randn
from bench.measure import ON_GPU
from bench.pyg_shim import import_pyg_layers
from hyperrec_kernels.ops.sddmm.edge_loss import compute_edge_loss

# Rows, columns and entries. The CPU's are those of gowalla.
SIZES = (1_000_000, 500_000, 20_000_000) if ON_GPU else (29_858, 40_981, 830_000)
WIDTH, TEMPERATURE = 64, 0.2
HEAD_COUNTS = [1, 4]
BASELINES = "gather and `index_add`", "compiled", "`sampled_addmm`, stored transpose"


@functools.cache
def build_graph():
    """Our matrix, the rows and columns of its edges, and the baseline's matrix."""
    csr = generate_power_law(*SIZES)
    return hk.SparseMatrix(csr), tuple(csr.to_sparse_coo().indices()), baselines.StoredPattern(csr)


def draw_table(row_count, heads=1):
    return randn(row_count, heads, WIDTH // heads, scale=WIDTH**-0.5).squeeze(1)


def build_benchmark(title, ours, eager, sampled, inputs, heads=1):
    a = build_graph()[0]
    functions = zip(
        ("ours", *BASELINES), (ours, eager, compile_static(eager), sampled), strict=True
    )
    return BenchmarkCase(
        f"{title}, {a.nnz / 1e6:.1f}M edges, d = {WIDTH}" + f" in {heads} heads" * (heads > 1),
        {label: with_backward(function, *inputs) for label, function in functions},
        bytes=4 * (a.nnz * (3 + 2 * heads) + 2 * sum(a.shape) * WIDTH),
        flops=6 * a.nnz * WIDTH,
    )


@compare_with(*BASELINES, "`sampled_addmm`", variants=HEAD_COUNTS)
def test_sddmm(heads):
    a, edges, pattern = build_graph()
    tables = [draw_table(size, heads) for size in a.shape]
    benchmark_case = build_benchmark(
        "`sddmm`",
        functools.partial(hk.sddmm, a),
        lambda left, right: baselines.gather_dots(*edges, left, right),
        functools.partial(baselines.SampledDots.apply, pattern),
        tables,
        heads,
    )
    stock = functools.partial(baselines.compute_stock_dots, a.to_torch())
    benchmark_case.implementations["`sampled_addmm`"] = with_backward(stock, *tables)
    return benchmark_case


@compare_with(*BASELINES, variants=HEAD_COUNTS)
def test_spmm_with_values(heads):
    a, edges, pattern = build_graph()
    return build_benchmark(
        "`spmm` with `values`",
        lambda x, values: hk.spmm(a, x, values=values),
        lambda x, values: baselines.scatter_messages(*edges, SIZES[0], x, values),
        functools.partial(baselines.WeightedProduct.apply, pattern),
        [draw_table(a.shape[1], heads), randn(a.nnz, heads).squeeze(1)],
        heads,
    )


@compare_with("gather and scatter", "compiled", variants=HEAD_COUNTS)
def test_edge_softmax(heads):
    a, (rows, _), _ = build_graph()
    eager = functools.partial(baselines.scatter_softmax, rows, a.shape[0])
    functions = {
        "ours": functools.partial(hk.edge_softmax, a),
        "gather and scatter": eager,
        "compiled": compile_static(eager),
    }
    scores = randn(a.nnz, heads).squeeze(1)
    return BenchmarkCase(
        f"`edge_softmax`, {a.nnz / 1e6:.1f}M edges" + f", {heads} heads" * (heads > 1),
        {label: with_backward(function, scores) for label, function in functions.items()},
        bytes=5 * scores.nbytes,
    )


@compare_with("PyG", variants=[0, *HEAD_COUNTS])
def test_hypergraph_conv(heads):
    """Without attention if `heads` is 0. The gradients are those of the features and parameters."""
    a, edges, _ = build_graph()
    index, (x, features) = torch.stack(edges), (randn(size, WIDTH) for size in a.shape)
    settings = {"out_channels": WIDTH // max(heads, 1), "use_attention": heads > 0}
    settings |= {"in_channels": WIDTH, "heads": max(heads, 1)}
    ours = hk.nn.HypergraphConv(**settings).to(x.device)
    parameters = dict(ours.named_parameters())

    def bind_layer(create_layer):
        def call(x, *values):
            state = dict(zip(parameters, values, strict=True))
            return torch.func.functional_call(create_layer(), state, (x, index, None, features))

        return with_backward(call, x, *parameters.values())

    create_pyg_layer = functools.cache(lambda: import_pyg_layers().HypergraphConv(**settings))
    return BenchmarkCase(
        f"`HypergraphConv`, {a.nnz / 1e6:.1f}M entries, d = {WIDTH}"
        + f", attention with heads = {heads}" * (heads > 0),
        {"ours": bind_layer(lambda: ours), "PyG": bind_layer(create_pyg_layer)},
    )


@compare_with(*BASELINES, variants=["dot", "lorentz"])
def test_edge_loss(score):
    a, edges, pattern = build_graph()

    def bind_dots(*function):
        dots = functools.partial(*function)
        return lambda *x: baselines.compute_edge_loss(dots, *edges, score, TEMPERATURE, *x)

    return build_benchmark(
        f"Loss on every edge, {score}",
        functools.partial(compute_edge_loss, a, score=score, temperature=TEMPERATURE),
        bind_dots(baselines.gather_dots, *edges),
        bind_dots(baselines.SampledDots.apply, pattern),
        [*map(draw_table, a.shape), randn(a.shape[0])],
    )
