"""One entry for each differentiable op. test_contract.py checks the same contract for each.

A case takes a row count and a width. It returns a function of (library, *inputs), where the
library is `hk` or `hk.reference`, and the float64 inputs. Ops that only the models call are here
too.
"""

import zlib

import literal
import torch
from support import draw_points, draw_skewed_mask, draw_tangents

import hyperrec_kernels as hk
from hyperrec_kernels.ops.hyperedge import transformer
from hyperrec_kernels.ops.sddmm.edge_loss import compute_edge_loss
from hyperrec_kernels.ops.sddmm.products import multiply_transposed
from hyperrec_kernels.ops.solidity import labels as solidity
from hyperrec_kernels.ops.spmm import propagation, rows

K = 1.7
CASES = {}


def register_case(name, make):
    """Give the case its own seed: with few rows, a random draw can be too ill-conditioned for any
    float32 result to meet the tolerance, so every device and test order gets the same inputs."""

    def make_seeded(row_count, width):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(f"{name}-{row_count}-{width}".encode()))
            return make(row_count, width)

    CASES[name] = make_seeded


def register(make):
    register_case(make.__name__, make)
    return make


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


@register
def gram(n, d):
    return lambda lib, x: lib.gram(x), [randn(n, d)]


@register
def kv_aggregate(n, d):
    inputs = [randn(n // 2, 2, d), randn(n, 2, d), randn(n, 2, d // 2 + 2)]
    return lambda lib, *qkv: lib.kv_aggregate(*qkv), inputs


@register
def kv_aggregate_batch(n, d):
    inputs = [randn(3, n // 4, 2, d), randn(3, n // 2, 2, d), randn(3, n // 2, 2, d // 2)]
    return lambda lib, *qkv: lib.kv_aggregate(*qkv), inputs


def choose_heads(d):
    return next(heads for heads in (4, 3, 2, 1) if d % heads == 0)


@register
def hyperedge_aggregate(n, d):
    inputs = [randn(n, d), randn(5, d), randn(d, d), randn(d, d)]
    return lambda lib, *tensors: lib.hyperedge_aggregate(*tensors, choose_heads(d)), inputs


@register
def hyperedge_broadcast(n, d):
    inputs = [randn(n, d), randn(5, d), randn(5, d), randn(d, d), randn(d, d)]
    return lambda lib, *tensors: lib.hyperedge_broadcast(*tensors, choose_heads(d)), inputs


def register_transformer_case(name, printed, normalize):
    def make(n, d):
        heads = choose_heads(d)
        settings = transformer.TransformerSettings(heads, 2, 2, 0.5, printed, normalize)

        def call(lib, x, *weights):
            if lib is hk:
                return transformer.apply_transformer(x, weights, settings)
            scale = x.square().sum().clamp(min=1e-30).sqrt() if normalize else 1
            form = {"heads": heads, "layers": 2, "printed": printed}
            return literal.hypergraph_transformer(x / scale, *weights, **form) * scale

        weights = [randn(5, d) / d**0.5, randn(d, d) / d**0.5, randn(d, d) / d**0.5]
        return call, [randn(n, d) / (n + 1) ** 0.5, *weights, randn(1 if printed else 4, 5, 5) / 3]

    register_case(name, make)


register_transformer_case("transformer", printed=False, normalize=True)
register_transformer_case("transformer-printed", printed=True, normalize=False)


def draw_matrix(rows, columns):
    """A matrix that follows the dtype of x, with values that float32 holds exactly."""
    values = torch.randint(1, 4, (rows, columns)) * (2 * torch.randint(2, (rows, columns)) - 1)
    return hk.SparseMatrix((draw_skewed_mask(rows, columns) * values).to_sparse_coo())


@register
def spmm(n, d):
    a = draw_matrix(n, n + 3)
    return lambda lib, x: lib.spmm(a, x), [randn(n + 3, d)]


def register_edge_cases(suffix, *heads):
    def make_sddmm(n, d):
        a = draw_matrix(n, n + 3)
        tables = [randn(n, *heads, d), randn(n + 3, *heads, d)]
        return lambda lib, left, right: lib.sddmm(a, left, right), tables

    def make_spmm(n, d):
        a = draw_matrix(n, n + 3)
        inputs = [randn(n + 3, *heads, d), randn(a.nnz, *heads)]
        return lambda lib, x, values: lib.spmm(a, x, values=values), inputs

    register_case(f"sddmm{suffix}", make_sddmm)
    register_case(f"spmm-values{suffix}", make_spmm)


register_edge_cases("")
register_edge_cases("-heads", 2)


@register
def edge_softmax(n, d):
    a = draw_matrix(n, n + 3)
    # Every second edge, since the sum over all of them is constant.
    return lambda lib, scores: lib.edge_softmax(a, scores)[::2], [randn(a.nnz, d)]


@register
def spmm_transposed(n, d):
    a = draw_matrix(n, n + 3)
    transpose = hk.SparseMatrix(a.T)

    def call(lib, x, values):
        if lib is hk:
            return multiply_transposed(a, x, values)
        return lib.spmm(transpose, x, values=values[a.transposed_order])

    return call, [randn(n, 2, d), randn(a.nnz, 2)]


def register_edge_loss_case(score):
    def make(n, d):
        a = draw_matrix(n, n + 3)

        def call(lib, *tensors):
            if lib is hk:
                return compute_edge_loss(a, *tensors, score=score, temperature=0.7, curvature_k=K)
            return lib.ranking.sum_edge_losses(a.offsets, a.columns, *tensors, score, 0.7, K)

        return call, [randn(n, d) / d**0.5, randn(n + 3, d) / d**0.5, randn(n) - 1]

    register_case(f"edge_loss-{score}", make)


register_edge_loss_case("dot")
register_edge_loss_case("lorentz")


@register
def propagate(n, d):
    a = draw_matrix(n, n)
    return lambda lib, x, weights: lib.propagate(a, x, weights), [randn(n, d), randn(4)]


@register
def propagate_to_some_rows(n, d):
    a, row_mask = draw_matrix(n, n), torch.rand(n) < 0.7
    return lambda lib, x: lib.propagate(a, x, [0.5, -1.0, 0.25], wanted=row_mask), [randn(n, d)]


@register
def propagate_channels(n, d):
    channels = [draw_matrix(n, n) for _ in range(2)]
    doubles = [channel.to(torch.float64) for channel in channels]

    def call(lib, x, weights):
        if lib is hk:
            wide = torch.is_tensor(x) and x.dtype == torch.float64
            return propagation.propagate_channels(doubles if wide else channels, x, weights)
        return sum(lib.propagate(a, x, row) for a, row in zip(channels, weights, strict=True))

    return call, [randn(n, d), randn(2, 4)]


@register
def gather(n, d):
    indices = torch.randint(n + 1, (2 * n,))
    return lambda lib, x: rows.gather_rows(x, indices, "i") if lib is hk else x[indices], [
        randn(n + 1, d)
    ]


@register
def solidity_loss(n, d):
    ends = torch.randint(5, (2 * n,)), torch.randint(n + 2, (2 * n,))

    def call(lib, users, items, scorer, layers):
        direction, bias = scorer[1:], scorer[0]
        function = (solidity if lib is hk else lib.solidity).solidity_loss
        return function(users, items, *ends, direction, 0.3, bias, layers, 2.0, None, None)

    tables = [randn(5, d) / d**0.25, randn(n + 2, d) / d**0.25]
    return call, [*tables, randn(d + 1) / d**0.25, randn(2, 2, d + 1, d) / d**0.5]


@register
def solidity_logits(n, d):
    user_idx, item_idx = torch.randint(3, (n,)), torch.randint(n + 2, (n,))

    def call(lib, users, items, direction):
        return lib.solidity_logits(users, items, user_idx, item_idx, direction, 0.3)

    return call, [randn(3, d), randn(n + 2, d), randn(d)]


@register
def matmul_logsumexp(n, d):
    def call(lib, queries, keys, temperature):
        return lib.matmul_logsumexp(queries, keys, temperature=temperature)

    tables = [randn(2, n // 2, d) / d**0.25, randn(2, n // 8 + 3, d) / d**0.25]
    return call, [*tables, torch.tensor([0.75], dtype=torch.float64)]


@register
def matmul_logsumexp_lorentz(n, d):
    def call(lib, *tables):
        return lib.matmul_logsumexp(*tables, temperature=0.7, score="lorentz", curvature_k=K)

    return call, [randn(min(n, 40), d) / d**0.5, randn(n // 8 + 3, d) / d**0.5]


@register
def info_nce_loss(n, d):
    rows = min(n, 40 + n // 10)
    return lambda lib, *tables: lib.info_nce_loss(*tables), [randn(rows, d), randn(rows, d)]


def register_lorentz_case(name, make_inputs):
    def make(n, d):
        def call(lib, *inputs):
            return getattr(lib.lorentz, name)(*inputs, k=K)

        return call, make_inputs(draw_points(n, d, k=K), draw_points(n, d, k=K))

    register_case(name, make)


register_lorentz_case("expmap0", lambda x, y: [hk.reference.lorentz.logmap0(x)])
register_lorentz_case("logmap0", lambda x, y: [x])
register_lorentz_case("dist0", lambda x, y: [x])
register_lorentz_case("projx", lambda x, y: [torch.randn_like(x)])
register_lorentz_case("expmap", lambda x, y: [x, draw_tangents(x, K)])
register_lorentz_case("logmap", lambda x, y: [x, y])
register_lorentz_case("transp", lambda x, y: [x, y, draw_tangents(x, K)])
register_lorentz_case("transp0", lambda x, y: [x, hk.reference.lorentz.logmap0(y)])
register_lorentz_case("to_poincare", lambda x, y: [x])
register_lorentz_case("from_poincare", lambda x, y: [hk.reference.lorentz.to_poincare(x)])
register_lorentz_case("centroid", lambda x, y: [x, randn(len(x) // 2, len(x)).abs()])
register_lorentz_case("linear", lambda x, y: [x, randn(5, x.shape[1] - 1) / 2, randn(5) / 2])
register_lorentz_case("proju", lambda x, y: [x, torch.randn_like(x)])
register_lorentz_case("egrad2rgrad", lambda x, y: [x, torch.randn_like(x)])
register_lorentz_case("dist", lambda x, y: [x, y])
register_lorentz_case("sqdist", lambda x, y: [x, y])
register_lorentz_case("cdist", lambda x, y: [x, y[:7]])
register_lorentz_case("inner", lambda x, y: [x, torch.randn_like(x)])
register_lorentz_case("tangent_dist", lambda x, y: [x[:, 1:], y[:, 1:]])


@register
def centroid_sparse(n, d):
    a = hk.SparseMatrix((draw_skewed_mask(n, n + 3) * torch.randint(1, 4, (n, n + 3))).to_sparse())
    return lambda lib, x: lib.lorentz.centroid(x, a, k=K), [draw_points(n + 3, d, k=K)]


@register
def arcosh(n, d):
    return lambda lib, x: lib.lorentz.arcosh(x), [1.01 + randn(n, d).square()]


def register_ranking_case(score, loss, negatives, reduced):
    def make(n, d):
        users, items = n // 2 + 2, n + 5
        shape = {"one": (n,), "own": (n, 9), "many": (n, 37), "shared": (1, 19)}[negatives]
        # With shared negatives, a reduced loss takes another path.
        weight, reduction = torch.randint(1, 5, (n,)).float(), "mean" if reduced else "none"
        wide = weight.double()
        pos_idx, neg_idx = torch.randint(items, (n,)), torch.randint(items, shape)
        if negatives == "one":
            # Were it the positive, the gradient would be 0 and its relative error undefined.
            neg_idx = (pos_idx + torch.randint(1, items, shape)) % items
        indices = torch.randint(users, (n,)), pos_idx, neg_idx
        settings = {"score": score, "loss": loss, "margin": 0.4, "temperature": 0.7}

        def call(lib, *tables):
            row_weights = (wide if tables[1].dtype == wide.dtype else weight) if reduced else None
            return lib.ranking_loss(
                *tables,
                *indices,
                **settings,
                curvature_k=K,
                reduction=reduction,
                weight=row_weights,
            )

        return call, [randn(users, d) / d**0.5, randn(items, d) / d**0.5]

    register_case(f"ranking-{score}-{loss}-{negatives}", make)


# Every pair of a score, a loss and a form of negatives occurs at least once.
for i, score in enumerate(["dot", "cosine", "lorentz", "lorentz_sq"]):
    for j, loss in enumerate(["margin", "bpr", "softmax"]):
        register_ranking_case(score, loss, ["one", "own", "shared"][(i + j) % 3], reduced=i % 2)
# On the CPU these take a path of their own.
register_ranking_case("dot", "bpr", "many", reduced=True)
register_ranking_case("lorentz", "softmax", "many", reduced=True)
