import torch
import torch.nn.functional as F

import hyperrec_kernels as hk
from bench.baselines import lorentz as baseline
from bench.baselines.logsumexp import AttentionLogSumExp
from bench.harness import BenchmarkCase, TableShape, compare_with, compile_static, with_backward
from bench.inputs import randn
from bench.measure import DEVICE, ON_GPU

TEMPERATURE = 0.2
LARGE_ROW_COUNT = 30_000 if ON_GPU else 12_000  # the eager baseline holds four score matrices
SHAPES = [TableShape(4096, 32), TableShape(4096, 128), TableShape(LARGE_ROW_COUNT, 64)]


def build_case(title, functions, batch, query_count, key_count, width, *, products=3):
    """`functions` by name, and the eager one compiled, on (batch, rows, width) tables.

    The scores and the two gradients take three `products`. A fourth computes the scores again
    where they are too many to save.
    """
    tables = [randn(batch, rows, width, scale=width**-0.5) for rows in (query_count, key_count)]
    functions = functions | {"compiled": compile_static(functions["eager"])}
    blocks = f"{batch:,} blocks of " * (batch > 1)
    return BenchmarkCase(
        f"{title}, {blocks}{query_count:,} × {key_count:,}, d = {width}",
        {name: with_backward(function, *tables) for name, function in functions.items()},
        flops=0 if ON_GPU else 2 * products * batch * query_count * key_count * width,
    )


DOT_FUNCTIONS = {
    "ours": lambda *tables: hk.matmul_logsumexp(*tables, temperature=TEMPERATURE),
    "eager": lambda queries, keys: (queries / TEMPERATURE @ keys.mT).logsumexp(-1),
    "attention": lambda *tables: AttentionLogSumExp.apply(*tables, TEMPERATURE),
}


@compare_with("eager", "compiled", "attention", shapes=SHAPES)
def test_matmul_logsumexp(shape):
    return build_case(
        "`matmul_logsumexp`", DOT_FUNCTIONS, 1, shape.rows, shape.rows, shape.width, products=4
    )


@compare_with("eager", "compiled", "attention", variants=[120])
def test_matmul_logsumexp_of_blocks(batch):
    return build_case("`matmul_logsumexp`", DOT_FUNCTIONS, batch, 256, 256, 64)


@compare_with("eager", "compiled", variants=[300])
def test_matmul_logsumexp_of_lorentz_blocks(batch):
    def ours(*tables):
        return hk.matmul_logsumexp(*tables, temperature=TEMPERATURE, score="lorentz")

    def eager(*tables):
        x, y = map(baseline.exp_origin, tables)
        products = torch.cat([x[..., :1], -x[..., 1:]], -1) @ y.mT
        return (products.clamp(min=1 + 1e-7).acosh() / -TEMPERATURE).logsumexp(-1)

    functions = {"ours": ours, "eager": eager}
    return build_case("`matmul_logsumexp`, Lorentz", functions, batch, 64, 512, 64)


@compare_with("eager", "compiled", "attention", shapes=[TableShape(4096, 64)])
def test_info_nce_loss(shape):
    labels = torch.arange(shape.rows, device=DEVICE)

    def eager(queries, keys):
        logits = F.normalize(queries[0]) / TEMPERATURE @ F.normalize(keys[0]).T
        return F.cross_entropy(logits, labels)

    def with_attention(*tables):
        queries, keys = (F.normalize(x, dim=-1) for x in tables)
        totals = AttentionLogSumExp.apply(queries, keys, TEMPERATURE)
        return (totals - (queries * keys).sum(-1) / TEMPERATURE).mean()

    functions = {
        "ours": lambda *tables: hk.info_nce_loss(*tables, temperature=TEMPERATURE),
        "eager": eager,
        "attention": with_attention,
    }
    return build_case("`info_nce_loss`", functions, 1, shape.rows, shape.rows, shape.width)
