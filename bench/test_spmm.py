import functools

import torch

import hyperrec_kernels as hk
from bench.baselines.sparse import (
    BagProduct,
    CsrPolynomial,
    CsrProduct,
    to_bag_arguments,
    to_int32_csr,
)
from bench.gather_ceiling import measure_gather_seconds
from bench.harness import BenchmarkCase, TableShape, compare_with, with_backward
from bench.inputs import generate_power_law, randn
from bench.measure import ON_GPU

ENTRY_COUNTS = {1_000_000: 40_000_000, 70_000: 1_640_000, 55_000: 2_140_000}  # by row count
SHAPES = [TableShape(55_000, 64), TableShape(55_000, 80)]
if ON_GPU:
    SHAPES = [*(TableShape(1_000_000, d) for d in (64, 32, 128)), TableShape(70_000, 64)]
STORED_TRANSPOSE = f"{'cuSPARSE' if ON_GPU else 'torch CSR'}, stored transpose"
HOPS = 3


@functools.lru_cache(maxsize=1)
def build_matrix(row_count):
    return generate_power_law(row_count, row_count, ENTRY_COUNTS[row_count])


def build_benchmark(name, csr, x, functions, products=1):
    implementations = {label: with_backward(function, x) for label, function in functions.items()}
    entries, width = len(csr.values()), x.shape[1]
    return BenchmarkCase(
        f"{name}, {entries / 1e6:.1f}M non-zeros, d = {width}",
        implementations,
        bytes=2 * products * (8 * entries + 2 * x.nbytes),
        flops=4 * products * entries * width,
        measure_min_seconds=lambda: products * measure_gather_seconds(csr, x),
    )


@compare_with("torch CSR", "torch COO", STORED_TRANSPOSE, "`embedding_bag` twice", shapes=SHAPES)
def test_spmm(shape):
    csr = build_matrix(shape.rows)
    prepared, coo, both = hk.SparseMatrix(csr), csr.to_sparse_coo(), to_bag_arguments(csr)
    narrow = to_int32_csr(csr)
    functions = {
        "ours": lambda x: hk.spmm(prepared, x),
        "torch CSR": lambda x: csr @ x,
        "torch COO": lambda x: torch.sparse.mm(coo, x),
        STORED_TRANSPOSE: lambda x: CsrProduct.apply(x, narrow),
        "`embedding_bag` twice": lambda x: BagProduct.apply(x, both),
    }
    return build_benchmark("`spmm`", csr, randn(shape.rows, shape.width), functions)


@compare_with(
    "torch CSR", STORED_TRANSPOSE, "`embedding_bag`", shapes=SHAPES if ON_GPU else SHAPES[:1]
)
def test_propagate(shape):
    csr = build_matrix(shape.rows)
    prepared, narrow, both = hk.SparseMatrix(csr), to_int32_csr(csr), to_bag_arguments(csr)
    weights = csr.values().new_full((HOPS + 1,), 1 / (HOPS + 1))

    def average_hops(multiply, x):
        total = x
        for _ in range(HOPS):
            total = x + multiply(total)
        return total / (HOPS + 1)

    functions = {
        "ours": lambda x: hk.propagate(prepared, x, weights),
        "torch CSR": functools.partial(average_hops, csr.matmul),
        STORED_TRANSPOSE: lambda x: CsrPolynomial.apply(x, narrow, HOPS),
        "`embedding_bag`": functools.partial(average_hops, lambda x: BagProduct.apply(x, both)),
    }
    x = randn(shape.rows, shape.width)
    return build_benchmark(f"`propagate`, {HOPS} hops", csr, x, functions, HOPS)


@compare_with(
    "`embedding_bag` twice, float32",
    "`embedding_bag` twice",
    shapes=SHAPES[:1] if ON_GPU else SHAPES,
)
def test_spmm_in_bfloat16(shape):
    """The first baseline is the fastest in float32, which shows the gain from bfloat16."""
    csr, x = build_matrix(shape.rows), randn(shape.rows, shape.width).bfloat16()
    prepared, wide, narrow = (
        hk.SparseMatrix(csr),
        to_bag_arguments(csr),
        to_bag_arguments(csr.bfloat16()),
    )
    implementations = {
        "ours": with_backward(lambda x: hk.spmm(prepared, x), x),
        "`embedding_bag` twice, float32": with_backward(
            lambda x: BagProduct.apply(x, wide), x.float()
        ),
        "`embedding_bag` twice": with_backward(lambda x: BagProduct.apply(x, narrow), x),
    }
    return BenchmarkCase(
        f"`spmm` in bfloat16, {prepared.nnz / 1e6:.1f}M non-zeros, d = {shape.width}",
        implementations,
        lambda actual: [part.bfloat16().float() for part in actual],
        bytes=2 * (8 * prepared.nnz + 2 * x.nbytes),
        flops=4 * prepared.nnz * shape.width,
        measure_min_seconds=lambda: measure_gather_seconds(csr, x),
    )


@compare_with("torch COO", variants=["an unsorted COO tensor", "`values`"])
def test_edge_dropout(form):
    """Each call drops a fixed half of the edges of a graph that is stored in a random order."""
    csr = build_matrix(70_000)
    prepared, x = hk.SparseMatrix(csr), randn(70_000, 64)
    order = torch.randperm(prepared.nnz, device=x.device)
    is_kept = torch.rand(prepared.nnz, device=x.device) < 0.5
    indices, values = csr.to_sparse_coo().indices()[:, order], csr.values()[order]
    is_shuffled_kept = is_kept[order]

    def drop_edges():
        kept = is_shuffled_kept.nonzero()[:, 0]
        arrays = indices.index_select(1, kept), 2 * values.index_select(0, kept)
        return torch.sparse_coo_tensor(*arrays, csr.shape, check_invariants=False)

    def multiply(x):
        if form == "`values`":
            return hk.spmm(prepared, x, values=2 * is_kept * prepared.values)
        return hk.spmm(drop_edges(), x)

    return BenchmarkCase(
        f"Edge dropout and `spmm` with {form}, {prepared.nnz / 1e6:.1f}M edges, d = 64",
        {
            "ours": with_backward(multiply, x),
            "torch COO": with_backward(lambda x: torch.sparse.mm(drop_edges(), x), x),
        },
    )
