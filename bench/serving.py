"""Times one request beside implicit's ALS, and the start of `hyperrec recommend --user`.

Both serve the same random tables on the CPU, and half of the items are in stock. Ours also maps ids
and re-ranks, with full neighbour lists. A prepared ALS is a second model over the items in stock.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import hyperrec_kernels as hk
from bench.measure import describe_hardware
from bench.serve_als import time_requests
from bench.time_to_recall.baselines import ALS_PYTHON
from hyperrec_kernels.runs.directory import RunDirectory
from hyperrec_kernels.runs.run import Reranking
from hyperrec_kernels.sparse import Csr

ITEMS_PER_USER, NEIGHBOR_COUNT, RERANKING_DEPTH = 50, 100, 200
# The script runs the command as `python -m` does, and prints its CPU time after torch's import.
COMMAND_SCRIPT = """
import runpy, sys, time, torch
start = time.process_time()
sys.argv[0] = "hyperrec"
try:
    runpy.run_module("hyperrec_kernels", run_name="__main__")
finally:
    print(time.process_time() - start, file=sys.stderr)
"""


def draw_rows(row_count, row_size, width):
    """Each row has one random column from each of `row_size` equal ranges."""
    step = width // row_size
    columns = torch.randint(step, (row_count, row_size), dtype=torch.int32)
    columns += step * torch.arange(row_size, dtype=torch.int32)
    offsets, values = row_size * torch.arange(row_count + 1), torch.ones(columns.numel())
    return Csr(offsets, columns.flatten(), values, (row_count, width))


def build_run(user_count, items, neighbors):
    shape = user_count, len(items)
    train, empty = draw_rows(user_count, ITEMS_PER_USER, len(items)).to_torch(), torch.empty(2, 0)
    empty = torch.sparse_coo_tensor(
        empty.long(), empty[0], shape, check_invariants=False
    ).to_sparse_csr()
    ids = [
        [f"{prefix}{n}" for n in range(count)] for prefix, count in zip("ui", shape, strict=True)
    ]
    data = hk.Dataset(*ids, train, empty, empty, None, [], False, False)
    settings = dataclasses.asdict(hk.models.MF.recipes["default"].but(dim=items.shape[1]))
    users = F.normalize(torch.randn(user_count, items.shape[1]))
    reranking = Reranking(neighbors, 1.0, 0.1, RERANKING_DEPTH)
    return hk.Recommender("mf", settings, data, users, items, {}, [], 0, reranking=reranking)


def time_our_requests(run, stock):
    user_ids, stock_ids = run.data.user_ids, [run.data.item_ids[row] for row in stock]
    restricted, scores = run.restrict_items(stock_ids), run.items[stock] @ run.users[0]
    scores[np.isin(stock, run.data.train[0].to_dense().nonzero())] = -torch.inf
    expected = [stock_ids[index] for index in scores.topk(10).indices]
    assert [row.item for row in restricted.recommend("u0", rerank=False)] == expected
    requests = {
        "all items": lambda user: run.recommend(user_ids[user]),
        "all items, no re-ranking": lambda user: run.recommend(user_ids[user], rerank=False),
        "candidates=": lambda user: run.recommend(user_ids[user], candidates=stock_ids),
        "restrict_items": lambda user: restricted.recommend(user_ids[user]),
        "restrict_items, no re-ranking": lambda user: restricted.recommend(
            user_ids[user], rerank=False
        ),
    }
    return {name: time_requests(request, len(user_ids)) for name, request in requests.items()}


def time_als_requests(run, stock, directory):
    train = run.data.train
    arrays = {"offsets": train.crow_indices(), "columns": train.col_indices()}
    np.savez(Path(directory, "als.npz"), users=run.users, items=run.items, stock=stock, **arrays)
    script, thread_count = Path(__file__).with_name("serve_als.py"), str(torch.get_num_threads())
    return json.loads(subprocess.check_output([ALS_PYTHON, "-P", script, directory, thread_count]))


def time_command(run, directory):
    """The least CPU seconds of three starts, the first of which may compile bytecode."""
    run_directory = RunDirectory(Path(directory, "run"))
    with run_directory.lock_for_saving(overwrite=False):
        run_directory.save_run(run, {})
    arguments = [
        "recommend",
        run_directory.path,
        "--user",
        run.data.user_ids[-1],
        "--device",
        "cpu",
    ]
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-c", COMMAND_SCRIPT, *arguments]
    return min(
        float(subprocess.run(command, env=environment, capture_output=True, check=True).stderr)
        for _ in range(3)
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.serving", description=__doc__)
    parser.add_argument("--items", type=int, default=200_000)
    parser.add_argument(
        "--users",
        type=int,
        nargs="+",
        default=[100_000, 1_000_000],
        help="ALS and the command get the first",
    )
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    torch.manual_seed(0)
    # Lengths spread as the default recipes' factor for popularity spreads them.
    lengths = torch.rand(options.items, 1).pow(-0.12)
    items = F.normalize(torch.randn(options.items, options.dim)) * lengths
    neighbors = draw_rows(options.items, NEIGHBOR_COUNT, options.items)
    stock = torch.randperm(options.items)[: options.items // 2].sort().values.numpy()
    timings, command_seconds = {}, None
    for user_count in options.users:
        run = build_run(user_count, items, neighbors)
        timings[f"ours, {user_count:,} users"] = time_our_requests(run, stock)
        if command_seconds is None:
            with tempfile.TemporaryDirectory() as directory:
                timings["implicit's ALS"] = time_als_requests(run, stock, directory)
                command_seconds = time_command(run, directory)
    for method, requests in timings.items():
        for name, (wall, cpu) in requests.items():
            print(f"{method:24}{name:32}{1e3 * wall:7.2f} ms{1e3 * cpu:7.2f} CPU ms")
    print(f"hyperrec recommend --user: {command_seconds:.3f} CPU seconds after importing torch")
    if options.json:
        results = {"hardware": describe_hardware(), "requests": timings, "command": command_seconds}
        options.json.write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()
