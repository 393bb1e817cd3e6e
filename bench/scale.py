"""Trains a model's `default` recipe on a large generated graph with planted communities.

python -m bench.scale MODEL prints the seconds of each stage, the process's peak memory, and the
Recall@20 of fresh interactions beside that of the most popular items and of the generating model.
"""

import argparse
import resource
import time

import torch

import hyperrec_kernels as hk
from hyperrec_kernels.serving.evaluation import Evaluator
from hyperrec_kernels.sparse import Entries, read_pattern

ITEMS_PER_USER, LINKS_PER_USER = 50, 10
COMMUNITY_SIZE = 1000  # items
IN_COMMUNITY_SHARE = 0.7
EVALUATED_USER_COUNT, HELD_OUT_PER_USER = 2000, 10


def run_stage(name, function):
    start_time = time.perf_counter()
    result = function()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{name:24}{time.perf_counter() - start_time:8.1f} s{peak:8.1f} GB at peak", flush=True)
    return result


def draw_rows(communities, members, count):
    """`count` draws a row, mostly from its community's row of `members`, and skewed within that."""
    shape = len(communities), count
    is_inside = torch.rand(shape) < IN_COMMUNITY_SHARE
    sources = communities[:, None].where(is_inside, torch.randint(len(members), shape))
    columns = members[sources, (torch.rand(shape).square() * members.shape[1]).long()]
    rows = torch.arange(shape[0]).repeat_interleave(count)
    values = torch.ones_like(rows, dtype=torch.bool)
    entries = Entries(rows, columns.sort().values.flatten(), values, (shape[0], members.numel()))
    return entries.to_csr().to_torch()


parser = argparse.ArgumentParser(prog="python -m bench.scale", description=__doc__)
parser.add_argument("model", choices=("sht", "hmgcn", "lightgcn", "mf"))
parser.add_argument("--users", type=int, default=1_000_000, help="twice the number of items")
options = parser.parse_args()
model_class = hk.models.MODELS[options.model]

torch.manual_seed(0)
community_count = max(options.users // 2 // COMMUNITY_SIZE, 1)
items, users = (
    torch.randperm(community_count * size).view(community_count, size)
    for size in (COMMUNITY_SIZE, 2 * COMMUNITY_SIZE)
)
communities = users.flatten().argsort() // users.shape[1]
train = run_stage("generate", lambda: draw_rows(communities, items, ITEMS_PER_USER))
social = draw_rows(communities, users, LINKS_PER_USER) if model_class.needs_social else None
data = run_stage("index", lambda: hk.Dataset.from_sparse(train, social=social, split="none"))
train = social = None  # free them
print(data)
run = run_stage("fit", lambda: hk.fit(model_class, data, progress=True))

sample = communities[:EVALUATED_USER_COUNT]
train, device = read_pattern(data.train, "train"), run.items.device
held_out = draw_rows(sample, items, HELD_OUT_PER_USER)
evaluator = Evaluator(held_out, train.take(torch.arange(len(sample))), device)
degrees = train.columns.bincount(minlength=train.shape[1]).float().to(device)[:, None]
for name, tables in {
    "the model": (run.users, run.items, run.score),
    "most popular": (degrees.new_ones(len(sample), 1), degrees, "dot"),
}.items():
    print(f"Recall@20 of {name}: {evaluator(*tables)['recall@20']:.4f}")
best_items = items[sample, : 20 + ITEMS_PER_USER].to(device)
excluded_keys = evaluator.excluded.get_row_indices() << 32 | evaluator.excluded.columns
keys = torch.arange(len(sample), device=device)[:, None] << 32 | best_items
best_items = best_items.gather(1, torch.isin(keys, excluded_keys).argsort(stable=True)[:, :20])
recall = evaluator.compute_metrics(best_items, train.shape[1], [20])["recall@20"]
print(f"Recall@20 of the generating model: {recall:.4f}")
