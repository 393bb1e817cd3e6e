"""Times every op against its reference on small, narrow, odd, strided and skewed inputs.

For each op it prints the worst case of each kind, and how the time scales with rows and threads.
"""

import argparse
import functools
import statistics
import timeit

import torch
import torch.nn.functional as F

import hyperrec_kernels as hk
from bench.harness import with_backward
from bench.inputs import generate_power_law, randn
from bench.measure import DEVICE, with_synchronize
from hyperrec_kernels._core import native

WIDTHS = 2, 17, 33, 65, 100, 512
SMALL = [(1, 2), (1, 65), (64, 17), (64, 100), (512, 33)]
LARGE = [(4096, d) for d in WIDTHS] + [(60_000, 2), (60_000, 33)]


def randint(high, *shape):
    return torch.randint(high, shape, device=DEVICE)


def build_graph(kind, n):
    if kind == "power-law":
        return generate_power_law(n, n, 8 * n)
    ends = randint(n, 2, 8 * n)
    if kind == "star":
        ends = torch.cat([F.pad(ends[:1, :n], (0, 0, 1, 0)), F.pad(ends[1:, :n], (0, 0, 0, 1))], 1)
    return hk.SparseMatrix(ends, (n, n)).to_torch()


def build_cases(n, d):
    """Name → a factory that returns a function of (library, *inputs), and the inputs."""

    def draw_table(rows=n, scale=d**-0.5):
        return randn(rows, d, scale=scale)

    def draw_points():
        return hk.lorentz.expmap0(draw_table())

    def build_spmm_case(kind, prepare):
        a = prepare(build_graph(kind, n))
        return lambda lib, x: lib.spmm(a, x), [draw_table()]

    def build_propagate_case():
        a = hk.SparseMatrix(build_graph("power-law", n))
        return lambda lib, *inputs: lib.propagate(a, *inputs), [draw_table(), randn(3)]

    def build_ranking_case(score, loss, negatives):
        rows = min(n, 4096)
        shape = {"one": (rows,), "own": (rows, 8), "shared": (1, 100)}[negatives]
        batch = randint(n, rows), randint(n, rows), randint(n, *shape)
        return lambda lib, *t: lib.ranking_loss(*t, *batch, score=score, loss=loss), [
            draw_table(),
            draw_table(),
        ]

    def build_solidity_case():
        ends = randint(n, n), randint(n, n)
        inputs = [draw_table(), draw_table(), randn(d)]
        return lambda lib, u, v, w: lib.solidity_logits(u, v, *ends, w, 0.5), inputs

    def build_topk_case(users, score):
        tables = draw_table(users), draw_table()
        return lambda lib: lib.topk(*tables, min(n, 20), score=score), []

    def build_dense_case(name, *makers, **fixed):
        def call(lib, *inputs):
            return getattr(lib if hasattr(lib, name) else lib.lorentz, name)(*inputs, **fixed)

        return lambda: (call, [make() for make in makers])

    edges, square = functools.partial(draw_table, 32), functools.partial(draw_table, d)
    heads = lambda: draw_table()[:, None]  # noqa: E731
    factories = {
        "gram": build_dense_case("gram", draw_table),
        "kv_aggregate": build_dense_case("kv_aggregate", lambda: edges()[:, None], heads, heads),
        "hyperedge_aggregate": build_dense_case(
            "hyperedge_aggregate", draw_table, edges, square, square, heads=1
        ),
        "hyperedge_broadcast": build_dense_case(
            "hyperedge_broadcast", draw_table, edges, edges, square, square, heads=1
        ),
        "solidity_logits": build_solidity_case,
        "expmap0": build_dense_case("expmap0", draw_table),
        "projx": build_dense_case("projx", draw_table),
        "inner": build_dense_case("inner", draw_table, draw_table),
        "dist": build_dense_case("dist", draw_points, draw_points),
        "arcosh": build_dense_case("arcosh", lambda: 1.1 + draw_table().square()),
        "cdist": build_dense_case("cdist", draw_points, lambda: draw_points()[:4]),
        "propagate": build_propagate_case,
    }
    for kind in ("uniform", "power-law", "star"):
        factories[f"spmm, {kind}"] = functools.partial(build_spmm_case, kind, hk.SparseMatrix)
    factories["spmm, raw CSR"] = functools.partial(build_spmm_case, "power-law", lambda a: a)
    factories["spmm, raw COO"] = functools.partial(
        build_spmm_case, "power-law", torch.Tensor.to_sparse_coo
    )
    for options in ("dot margin one", "dot bpr own", "cosine softmax shared", "lorentz bpr one"):
        factories[f"ranking_loss, {options}"] = functools.partial(
            build_ranking_case, *options.split()
        )
    factories["topk, one user"] = functools.partial(build_topk_case, 1, "dot")
    factories["topk, 100 users"] = functools.partial(build_topk_case, 100, "cosine")
    return factories


def measure_seconds(case, library=hk, layout=lambda x: x):
    call, inputs = case
    call = functools.partial(call, library)
    run = with_synchronize(with_backward(call, *map(layout, inputs)) if inputs else call)
    run()
    rounds = min(int(0.03 / timeit.timeit(run, number=1)), 50)
    return statistics.median(timeit.repeat(run, number=1, repeat=max(rounds, 3)))


def to_column_major(x):
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def measure_single_threaded(case):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    elapsed = measure_seconds(case)
    torch.set_num_threads(threads)
    return elapsed


def format_row(name, max_rows):
    def measure_both(size, **options):
        case = build_cases(*size)[name]()
        return (
            measure_seconds(case, **options),
            measure_seconds(case, hk.reference, **options),
            size,
        )

    overhead, small = max(
        (ours - reference, size) for ours, reference, size in map(measure_both, SMALL)
    )
    speedup, large = min(
        (reference / ours, size) for ours, reference, size in map(measure_both, LARGE)
    )
    ours, reference, _ = measure_both((20_000, 33), layout=to_column_major)
    case = build_cases(60_000, 100)[name]()
    cells = [
        f"{overhead * 1e6:+.0f} µs at {small[0]} × {small[1]}",
        f"{speedup:.1f}× at {large[0]:,} × {large[1]}",
        f"{reference / ours:.1f}×",
        f"{measure_single_threaded(case) / measure_seconds(case):.1f}×",
    ]
    if max_rows:
        tenth, whole = (
            measure_seconds(build_cases(rows, 2)[name]()) for rows in (max_rows // 10, max_rows)
        )
        cells.append(f"{whole / tenth:.0f}×")
    return f"| {name} | {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument("-k", default="", help="only the ops whose names hold one of these, by ;")
    parser.add_argument("--rows", type=int, help="also time this many rows against a tenth of them")
    options = parser.parse_args()
    torch.manual_seed(0)
    titles = ["Op", "Under 4,096 rows: worst lag", "From 4,096 rows: least gain", "Column-major"]
    titles += [
        f"{torch.get_num_threads()} threads against 1",
        *["10× the rows"] * bool(options.rows),
    ]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for name in build_cases(1, 1):
        if any(part in name for part in options.k.split(";")):
            # Otherwise page faults dominate both timings.
            with native.retain_freed_memory():
                print(format_row(name, options.rows), flush=True)
