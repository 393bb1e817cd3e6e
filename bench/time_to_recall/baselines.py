"""The baselines' curves. Each is a list of (seconds, Recall@20) on a `Task`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F

import hyperrec_kernels as hk
from bench.baselines.motif import to_scipy
from bench.baselines.sparse import BagProduct, to_bag_arguments
from hyperrec_kernels.ops.rerank.candidates import compute_affinities, rerank_candidates
from hyperrec_kernels.serving.neighbors import build_neighbors, compute_bias_terms
from hyperrec_kernels.sparse import read_pattern
from hyperrec_kernels.training.reranking import DEGREE_POWER, NEIGHBOR_POWER

ALS_PYTHON = os.environ.get("HYPERREC_ALS_PYTHON", sys.executable)
TUNING_ITERATIONS = 6
# The factors on the item neighbours' term and on the popularity's.
RERANKING_SCALES = [(0.0, 0.0)] + [
    (2.0**n, ratio * 2.0**n) for n in range(-6, 1) for ratio in (-0.45, -0.3, -0.15, 0.0, 0.25)
]


class Task(NamedTuple):
    """Fit on `train` and rank the items of `held_out`, both CSR tensors of one shape."""

    train: torch.Tensor
    held_out: torch.Tensor

    def compute_recall(self, users, items):
        return self.score_lists(hk.topk(users, items, 20, exclude=self.train)[1])

    def compute_reranked_recalls(self, users, items, neighbors, scales):
        """The recall under our re-ranking, for each pair of factors on its terms."""
        scores, candidates = hk.topk(users, items, 200, exclude=self.train)
        history, recalls = read_pattern(self.train, "train"), []
        affinities = compute_affinities(history, neighbors, candidates)
        biases = compute_bias_terms(history)["bias"][candidates].float()
        for scale, bias_scale in scales:
            biased = scores + bias_scale * biases
            ranked = rerank_candidates(biased, candidates, affinities, scale)[1]
            recalls.append(self.score_lists(ranked[:, :20]))
        return recalls

    def score_lists(self, ranked):
        user_idx, item_idx = self.held_out.to_sparse_coo().indices()
        is_hit = (ranked[user_idx] == item_idx[:, None]).any(1)
        counts = user_idx.bincount()
        return float((is_hit / counts[user_idx]).sum() / counts.count_nonzero())


class AlsSettings(NamedTuple):
    factors: int
    alpha: int
    regularization: int


def fit_als(task, settings, iterations):
    """The seconds, users and items after each of `iterations`."""
    with tempfile.TemporaryDirectory() as directory:
        matrix = scipy.sparse.csr_matrix(to_scipy(task.train))
        scipy.sparse.save_npz(Path(directory, "matrix.npz"), matrix, compressed=False)
        arguments = map(str, (*settings, torch.get_num_threads(), *iterations))
        script = Path(__file__).with_name("fit_als.py")
        subprocess.run([ALS_PYTHON, "-P", script, directory, *arguments], check=True)
        snapshots = (np.load(Path(directory, f"{iteration}.npz")) for iteration in iterations)
        return [
            (float(s["seconds"]), torch.from_numpy(s["users"]), torch.from_numpy(s["items"]))
            for s in snapshots
        ]


def run_als(task, validation, settings, iterations):
    """The curves without and with our re-ranking, whose scales are chosen on `validation`."""
    _, *tables = fit_als(validation, settings, [TUNING_ITERATIONS])[0]
    neighbors = build_neighbors(
        read_pattern(validation.train, "train"), NEIGHBOR_POWER, DEGREE_POWER
    )
    recalls = validation.compute_reranked_recalls(*tables, neighbors, RERANKING_SCALES)
    scale = RERANKING_SCALES[recalls.index(max(recalls))]
    print(f"ALS's re-ranking scales: {scale}", file=sys.stderr)
    start = time.perf_counter()
    neighbors = build_neighbors(read_pattern(task.train, "train"), NEIGHBOR_POWER, DEGREE_POWER)
    neighbor_seconds, plain, reranked = time.perf_counter() - start, [], []
    for seconds, *tables in fit_als(task, settings, iterations):
        recalls = task.compute_reranked_recalls(*tables, neighbors, [(0.0, 0.0), scale])
        plain.append((seconds, recalls[0]))
        reranked.append((seconds + neighbor_seconds, recalls[1]))
    return plain, reranked


def tune_als(validation):
    """Coordinate search, by factors of two, on the validation recall."""
    recalls = {}

    def get_recall(settings):
        if settings not in recalls:
            recalls[settings] = validation.compute_recall(
                *fit_als(validation, settings, [TUNING_ITERATIONS])[0][1:]
            )
            print(settings, f"{recalls[settings]:.4f}", file=sys.stderr)
        return recalls[settings]

    best, previous = AlsSettings(128, 32, 64), None
    while best != previous:
        previous = best
        for names in (["regularization"], ["alpha", "regularization"], ["factors"]):
            candidates = [
                best._replace(**{name: int(getattr(best, name) * factor) for name in names})
                for factor in (1, 2, 0.5)
            ]
            best = max((c for c in candidates if min(c) > 0 and c.factors <= 256), key=get_recall)
    return best


def run_lightgcn(task, time_limits):
    """He et al.'s recipe: three hops, BPR, and Adam on batches of 2,048 interactions."""
    start, curve = time.perf_counter(), []
    (user_count, item_count), (users, items) = (
        task.train.shape,
        task.train.to_sparse_coo().indices(),
    )
    weights = (users.bincount()[users] * items.bincount()[items]).rsqrt().repeat(2)
    ends = torch.stack([users, items + user_count])
    size = user_count + item_count
    graph = torch.sparse_coo_tensor(
        torch.cat([ends, ends.flip(0)], 1), weights, (size, size), check_invariants=False
    )
    graph = to_bag_arguments(graph.coalesce().to_sparse_csr())
    table = (0.1 * torch.randn(size, 64)).requires_grad_()
    optimizer = torch.optim.Adam([table], 1e-3, fused=True)

    def propagate():
        total = table
        for _ in range(3):
            total = table + BagProduct.apply(total, graph)
        return total / 4

    for limit in time_limits:
        while (elapsed := time.perf_counter() - start) < limit:
            pairs = ends[:, torch.randint(len(users), (2048,))]
            rows = torch.cat([pairs, user_count + torch.randint(item_count, (1, 2048))])
            user, positive, negative = propagate()[rows]
            loss = F.softplus((user * (negative - positive)).sum(1)).mean()
            optimizer.zero_grad()
            (loss + 1e-4 / 2 * table[rows].square().sum() / 2048).backward()
            optimizer.step()
        curve.append((elapsed, task.compute_recall(*propagate().detach().split(task.train.shape))))
        start = time.perf_counter() - elapsed
    return curve
