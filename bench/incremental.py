"""Compares `fit_incremental` with retraining: recall and time after 1 and after 30 updates.

The rows of a public set are put in a random order in which some users and items arrive late. A
model trains on the first rows with its `default` recipe, and each update adds 1% of those. The
retraining is the same `fit` on the same rows. Recall@20 is that of `recommend`, on held-out rows.
"""

import argparse
import json
import statistics
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

import hyperrec_kernels as hk
from bench.accuracy.jobs import FILES, load_dataset
from bench.measure import describe_hardware

EVENT_SHARE = 0.01
LATE_USER_SHARE, LATE_ITEM_SHARE = 0.1, 0.05


def to_frame(matrix, columns=("user", "item")):
    return pd.DataFrame(matrix.to_sparse_coo().indices().T.numpy(), columns=columns)


def order_events(data, base_share, seed=0):
    """The training rows in the order of their simulated times."""
    generator, events = np.random.default_rng(seed), to_frame(data.train)

    def draw_arrivals(count, late_share):
        return generator.uniform(base_share, 1, count) * (generator.random(count) < late_share)

    arrivals = np.maximum(
        draw_arrivals(data.num_users, LATE_USER_SHARE)[events["user"]],
        draw_arrivals(data.num_items, LATE_ITEM_SHARE)[events["item"]],
    )
    return events.iloc[generator.uniform(arrivals, 1).argsort()]


def compute_recall(run, held_out):
    """The mean over the users of `held_out`. One whom the run does not know gets popular items."""
    pairs = set(zip(*(held_out[name].astype(str) for name in ("user", "item")), strict=True))
    counts = Counter(user for user, _ in pairs)
    rows = run.stream(list(counts), 20, unknown="popular")
    return sum(1 / counts[row.user] for row in rows if (row.user, row.item) in pairs) / len(counts)


def measure_call(function, *arguments, **keywords):
    """The result, and the CPU seconds that the call took."""
    start = time.process_time()
    return function(*arguments, **keywords), time.process_time() - start


def fit_model(model_class, events, links):
    data = hk.Dataset.from_frame(events, social=links, split="random")
    return hk.fit(model_class, data, model_class.recipes["default"].but(device="cpu"))


def compare_updates(name, model_name, part, update_count):
    data, model_class = load_dataset(name, 0), hk.models.MODELS[model_name]
    base_share = 1 / (1 + update_count * EVENT_SHARE)
    events, held_out = order_events(data, base_share), to_frame(getattr(data, part))
    bounds = np.linspace(base_share * len(events), len(events), update_count + 1).astype(int)
    links = to_frame(data.social, ("source", "target")) if model_class.needs_social else None
    run = fit_model(model_class, events[: bounds[0]], links)
    stale_recall, update_seconds = compute_recall(run, held_out), []
    for index in range(1, update_count + 1):
        added, known = events[bounds[index - 1] : bounds[index]], events[: bounds[index]]
        run, seconds = measure_call(run.fit_incremental, added)
        update_seconds.append(seconds)
        if index in (1, update_count):
            retrained, training_seconds = measure_call(fit_model, model_class, known, links)
            recall, retrained_recall = (compute_recall(x, held_out) for x in (run, retrained))
            yield {
                "data": name,
                "model": model_name,
                "updates": index,
                "recall without updates": round(stale_recall, 4),
                "recall": round(recall, 4),
                "recall of retraining": round(retrained_recall, 4),
                "recall ratio": round(recall / retrained_recall, 3),
                "update CPU seconds": round(statistics.median(update_seconds), 3),
                "training CPU seconds": round(training_seconds, 2),
                "speed-up": round(training_seconds / statistics.median(update_seconds), 1),
            }


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.incremental", description=__doc__)
    parser.add_argument("--data", nargs="+", choices=FILES, default=["lastfm"])
    parser.add_argument("--models", nargs="+", choices=hk.models.MODELS, default=["sht", "hmgcn"])
    parser.add_argument("--part", choices=("valid", "test"), default="test", help="rows to score")
    parser.add_argument("--updates", type=int, default=30)
    parser.add_argument("--json", type=Path, help="also write the rows here")
    options = parser.parse_args()
    rows = []
    for name in options.data:
        for model_name in options.models:
            for row in compare_updates(name, model_name, options.part, options.updates):
                print(json.dumps(row), flush=True)
                rows.append(row)
    if options.json:
        options.json.write_text(json.dumps({"hardware": describe_hardware(), "rows": rows}) + "\n")


if __name__ == "__main__":
    main()
