"""One training on one public data set, and a cache of the results."""

import dataclasses
import functools
import hashlib
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

import hyperrec_kernels as hk
from bench.accuracy import ease
from hyperrec_kernels.runs.building import build_model
from hyperrec_kernels.serving.evaluation import CUTOFFS, Evaluator
from hyperrec_kernels.serving.part_rankings import rank_part
from hyperrec_kernels.sparse import Entries, read_pattern

CACHE = Path(os.environ.get("HYPERREC_ACCURACY_CACHE", "build/accuracy"))
_PICKLES = {"path": "trnMat.pkl", "valid": "valMat.pkl", "test": "tstMat.pkl"}
FILES = {  # in a directory of the set's name under HYPERREC_DATA
    "filmtrust": {"path": "ratings.txt", "social": "trust.txt"},
    "lastfm": {"path": "user_artists.dat", "social": "user_friends.dat"},
    "yelp-social": {"path": "ratings.csv.gz", "social": "trust.csv.gz"},
    "ciao": {"path": "rating.mat", "social": "trustnetwork.mat"},
    "gowalla": {"path": "train.txt", "test": "test.txt"},
    "lastfm-adagcl": _PICKLES,
    "yelp-sparse": _PICKLES,
}
# As the published figures on these sets were made.
PROTOCOL = {
    "lastfm-adagcl": {"mask": "train"},
    "yelp-sparse": {"mask": "train"},
    "gowalla": {"refit": True},
}
DEGREE_DATASETS = "lastfm", "yelp-social", "ciao"


class Job(NamedTuple):
    data: str
    model: str
    recipe: str = "default"
    changes: tuple = ()  # pairs of a setting and its value
    seed: int = 0
    fake_share: float = 0.0
    withheld_share: float = 0.0
    weighting: str = ""  # "used" or "ignored": lastfm's play counts
    order: str = ""  # "file" or "shuffled": the times are the positions in gowalla's training file
    holds_out_fifth: bool = False  # as test data; validation is split from the rest

    def with_changes(self, **changes):
        return self._replace(changes=tuple(sorted((dict(self.changes) | changes).items())))

    @property
    def cache_path(self):
        """It changes with the recipe, the protocol and the source of the data."""
        recipe = self.model != "ease" and hk.models.MODELS[self.model].recipes[self.recipe]
        key = self, recipe, PROTOCOL.get(self.data), "HYPERREC_DATA" in os.environ
        return CACHE / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.json"


@functools.lru_cache(maxsize=3)
def load_dataset(name, seed, **options):
    if "HYPERREC_DATA" not in os.environ:
        return hk.datasets.load(name, seed=seed, split="random", **options)
    files = {part: Path(os.environ["HYPERREC_DATA"], name, x) for part, x in FILES[name].items()}
    return hk.Dataset.from_files(**files, seed=seed, split="random", **options)


def _load_sequences(order, seed):
    """gowalla's training file alone. The last 15% of each user's items in `order` are the test."""
    if "HYPERREC_DATA" in os.environ:
        path = Path(os.environ["HYPERREC_DATA"], "gowalla", FILES["gowalla"]["path"])
    else:
        path = Path(hk.datasets.fetch("gowalla")["path"])
    sequences = [np.array(line.split()[1:], int) for line in path.read_text().splitlines()]
    if order == "shuffled":
        sequences = list(map(np.random.default_rng(seed).permutation, sequences))
    lengths = np.array([len(sequence) for sequence in sequences])
    columns = {
        "user": np.arange(len(lengths)).repeat(lengths),
        "item": np.concatenate(sequences),
        "time": np.concatenate([np.arange(length) for length in lengths]),
    }
    is_test = columns["time"] >= (lengths - np.maximum((0.15 * lengths).round(), 1)).repeat(lengths)
    table = pa.table(columns)
    return hk.Dataset.from_frame(table.filter(~is_test), test=table.filter(is_test), seed=seed)


def _inject_fake_edges(data, share):
    """Replace the items of some training edges by random ones. Also returns the fakes' keys."""
    interactions = read_pattern(data.train, "train")
    users, items = interactions.get_row_indices(), interactions.columns.long()
    fake_indices = torch.randperm(len(users))[: round(share * len(users))]
    known = data.train.to_sparse_coo() + data.valid.to_sparse_coo() + data.test.to_sparse_coo()
    items[fake_indices] = hk.sample_negatives(known, users[fake_indices], 1)[:, 0]
    train = Entries(
        users, items, torch.ones_like(users, dtype=torch.bool), interactions.shape
    ).to_csr()
    return dataclasses.replace(data, train=train.to_torch().float()), (users << 32 | items)[
        fake_indices
    ]


def _compute_auc(scores, is_fake):
    """The probability that a real edge scores above a fake one, ties counting half."""
    fakes, reals = scores[is_fake].sort().values, scores[~is_fake]
    below = sum(torch.searchsorted(fakes, reals, right=right) for right in (False, True))
    return float(below.double().mean() / 2 / len(fakes))


def _withhold_users(data, share):
    """Leave `share` of the linked users only their links, and test on their test rows alone."""
    links = read_pattern(data.social, "social")
    is_linked = (links.offsets.diff() > 0).index_fill(0, links.columns.long(), True)
    generator = torch.Generator().manual_seed(1 + data.seed)
    is_withheld = is_linked & (torch.rand(data.num_users, generator=generator) < share)
    parts = {}
    for name, is_kept in (("train", ~is_withheld), ("valid", ~is_withheld), ("test", is_withheld)):
        part = read_pattern(getattr(data, name), name)
        part = part._replace(values=is_kept[part.get_row_indices()])
        parts[name] = read_pattern(part.to_torch(), name).to_torch().float()
    return dataclasses.replace(data, **parts, test_is_from_main=False)


def _compute_weighted_recall(run, weights):
    """The mean share of a user's test weight that lies on their first 20 items."""
    ranked, test = rank_part(run, "test", 20).expand_served(), read_pattern(run.data.test, "test")
    users = test.get_row_indices()
    is_hit = (ranked[users] == test.columns[:, None]).any(1)
    return float((users.bincount(weights * is_hit) / users.bincount(weights)).nanmean())


def _evaluate_ease(data, penalty, mask="seen"):
    table, cpu = ease.compute_scores(data.train, penalty), torch.device("cpu")
    parts = {
        "valid": Evaluator.for_validation(data, cpu),
        "test": Evaluator.for_test(data, mask, cpu),
    }
    return {
        n: e.compute_metrics(ease.rank_items(table, e, max(CUTOFFS)), len(table))
        for n, e in parts.items()
    }


def _train_job(job):
    data = _load_sequences(job.order, job.seed) if job.order else load_dataset(job.data, job.seed)
    if job.holds_out_fifth:
        test = data.valid + data.test
        data = hk.Dataset.from_sparse(data.train, social=data.social, test=test, seed=job.seed)
    settings = PROTOCOL.get(job.data, {}) | dict(job.changes)
    if job.model == "ease":
        return _evaluate_ease(data, **settings)
    if job.weighting:
        weighted = load_dataset(job.data, job.seed, weight_column="weight")
        data, test_weights = weighted if job.weighting == "used" else data, weighted.test_weights
    if job.fake_share:
        data, fakes = _inject_fake_edges(data, job.fake_share)
    if job.withheld_share:
        data = _withhold_users(data, job.withheld_share)
    model_class = hk.models.MODELS[job.model]
    config = model_class.recipes[job.recipe].but(
        seed=job.seed, device="cpu", **{"refit": False} | settings
    )
    model = build_model(model_class, data.train, data.social, config)
    try:
        run = hk.fit(model, data)
    except hk.DivergenceError:
        return {"diverged": True}
    result = {**run.metrics, "best_epoch": run.best_epoch, "recency": run.recency}
    if job.data in DEGREE_DATASETS and job == Job(job.data, job.model, seed=job.seed):
        groups = run.evaluate(cutoffs=20, by="user_degree")
        result["by degree"] = {label: x["recall@20"] for label, x in groups.items()}
    if job.weighting:
        result["weighted recall"] = _compute_weighted_recall(run, test_weights)
    if job.model == "sht" and job.fake_share:
        user_idx, item_idx = model.labeller.get_endpoints()
        is_fake = torch.isin(model.labeller.edges, fakes)
        ranking_scores = torch.linalg.vecdot(run.users[user_idx], run.items[item_idx])
        result["auc"] = {
            "solidity": _compute_auc(model.solidity(user_idx, item_idx), is_fake),
            "the ranking score": _compute_auc(ranking_scores, is_fake),
            "the item's popularity": _compute_auc(model.item_degrees[item_idx], is_fake),
        }
    return result


def _run_job(job):
    torch.set_num_threads(1)
    start_time = time.process_time()
    result = _train_job(job) | {"seconds": time.process_time() - start_time}
    job.cache_path.with_suffix(".tmp").write_text(json.dumps(result))
    job.cache_path.with_suffix(".tmp").replace(job.cache_path)
    print(f"{result['seconds']:5.0f} s  {job}", file=sys.stderr, flush=True)


def collect_results(jobs):
    """Each job's result. Those that are not in the cache run in parallel, one for each core."""
    CACHE.mkdir(parents=True, exist_ok=True)
    if missing := [job for job in dict.fromkeys(jobs) if not job.cache_path.exists()]:
        with multiprocessing.get_context("spawn").Pool(torch.get_num_threads()) as pool:
            pool.map(_run_job, missing, chunksize=1)
    return {job: json.loads(job.cache_path.read_text()) for job in jobs}
