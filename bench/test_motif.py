import functools

import torch

import hyperrec_kernels as hk
from bench.baselines import motif as baseline
from bench.harness import BenchmarkCase, compare_with
from bench.inputs import generate_social_graph, load_social_data
from bench.measure import ON_GPU
from hyperrec_kernels.ops.motif.neighbors import find_item_neighbors
from hyperrec_kernels.ops.rerank.candidates import compute_affinities
from hyperrec_kernels.sparse import to_csr

BASELINES = ["torch.sparse"] if ON_GPU else ["SciPy", "torch.sparse", "GraphBLAS"]


def extract_arrays(actual):
    """Every matrix's offsets, columns and counts, whichever library made it."""
    for matrix in actual.values():
        if isinstance(matrix, torch.Tensor):
            parts = matrix.crow_indices(), matrix.col_indices(), matrix.values()
        elif hasattr(matrix, "to_csr"):
            parts = (part.astype("int64") for part in matrix.to_csr())
        else:
            matrix = matrix.tocsr().sorted_indices()
            parts = matrix.indptr, matrix.indices, matrix.data
        yield from (torch.as_tensor(part).long() for part in parts)


def build_benchmark(title, inputs, motifs, min_shared):
    """Each baseline starts from its own matrix type. On the CPU, ours starts from SciPy's."""
    settings = {"motifs": motifs, "min_shared": min_shared}
    converted = functools.cache(lambda convert: [convert(a) for a in inputs])
    implementations = {
        "ours": lambda: hk.motif_adjacency(
            *(inputs if ON_GPU else converted(baseline.to_scipy)), **settings
        ),
        "torch.sparse": lambda: hk.reference.motif_adjacency(*inputs, **settings),
        "SciPy": lambda: baseline.count_with_scipy(
            *converted(baseline.to_scipy), min_shared=min_shared
        ),
        "GraphBLAS": lambda: baseline.count_with_graphblas(
            *converted(baseline.to_graphblas), min_shared=min_shared
        ),
    }
    return BenchmarkCase(title, implementations, lambda actual: list(extract_arrays(actual)))


@compare_with(*BASELINES)
def test_triangles():
    label, social, _ = load_social_data("soc-Epinions1")
    return build_benchmark(f"M1–M7, {label}", [social], None, 1)


@compare_with("torch.sparse" if ON_GPU else "GraphBLAS")
def test_mutual_triangles():
    title = "M1–M7, generated, 82,000 users, mostly mutual links"
    return build_benchmark(title, [generate_social_graph()], None, 1)


@compare_with(*BASELINES)
def test_purchases():
    label, *inputs = load_social_data("yelp-social")
    return build_benchmark(f"M8–M10, `min_shared=4`, {label}", inputs, ["M8", "M9", "M10"], 4)


@compare_with("torch, in chunks")
def test_item_neighbors():
    label, _, interactions = load_social_data("yelp-social")
    matrix, neighbor_count = to_csr(interactions), 200
    item_count, rows, columns = matrix.shape[1], matrix.get_row_indices(), matrix.columns.long()

    def search_in_chunks():
        values = (matrix.offsets.diff()[rows] * columns.bincount()[columns]).rsqrt()
        normalized = matrix._replace(values=values).to_torch()
        transposed, weights = to_csr(normalized.to_sparse_coo().t()), []
        for items in torch.arange(item_count, device=rows.device).split(1024):
            products = (transposed.take(items).to_torch() @ normalized).to_dense()
            products.diagonal(int(items[0])).zero_()
            weights.append(products.topk(neighbor_count).values)
        return torch.cat(weights)

    def sum_weights(result):
        """Ties may be broken differently, so rows are compared by their total weight."""
        if isinstance(result, torch.Tensor):
            return [result.sum(1)]
        return [torch.segment_reduce(result.values, "sum", offsets=result.offsets)]

    implementations = {
        "ours": lambda: find_item_neighbors(matrix, neighbor_count, item_count),
        "torch, in chunks": search_in_chunks,
    }
    return BenchmarkCase(f"Each item's 200 neighbours, {label}", implementations, sum_weights)


@compare_with("torch, in chunks")
def test_affinities():
    label, _, interactions = load_social_data("yelp-social")
    history = to_csr(interactions)
    (user_count, item_count), device = history.shape, interactions.device
    neighbors = find_item_neighbors(history, 200, item_count)
    weights = neighbors.to_torch()
    candidates = torch.randint(item_count, (user_count, 200), device=device)

    def multiply_in_chunks():
        return torch.cat(
            [
                (history.take(users).to_torch() @ weights).to_dense().gather(1, candidates[users])
                for users in torch.arange(user_count, device=device).split(1024)
            ]
        )

    implementations = {
        "ours": lambda: compute_affinities(history, neighbors, candidates),
        "torch, in chunks": multiply_in_chunks,
    }
    title = f"Each user's affinity to 200 items, {label}"
    return BenchmarkCase(title, implementations, lambda result: [result])
