import random

import numpy as np
import torch

import hyperrec_kernels as hk
from bench.baselines import lorentz as baseline
from bench.baselines.motif import to_scipy
from bench.harness import BenchmarkCase, compare_with, compile_static, with_backward
from bench.inputs import generate_power_law, randn
from bench.measure import DEVICE, ON_GPU

USERS, ITEMS, D = 30_000, 24_704, 64


def randint(high, *shape):
    return torch.randint(high, shape, device=DEVICE)


@compare_with("eager", "tuned", "tuned, compiled")
def test_ranking_loss():
    tables = [randn(rows, D, scale=D**-0.5) for rows in (USERS, ITEMS)]
    user_idx, item_idx = randint(USERS, 2048), randint(ITEMS, 2048, 65)
    # No negative is its row's positive, which the baselines do not exclude.
    item_idx[:, 1:] = (item_idx[:, :1] + 1 + randint(ITEMS - 1, 2048, 64)) % ITEMS
    pos_idx, neg_idx = item_idx[:, 0].contiguous(), item_idx[:, 1:].contiguous()

    def ours(*tables):
        settings = {"score": "lorentz", "loss": "softmax", "temperature": 0.25}
        return hk.ranking_loss(*tables, user_idx, pos_idx, neg_idx, **settings)

    def eager(users, items):
        d = baseline.dist(
            baseline.exp_origin(users[user_idx, None]), baseline.exp_origin(items[item_idx])
        )
        return baseline.softmax_loss(d, 0.25).mean()

    def tuned(*tables):
        return baseline.softmax_loss(
            baseline.tangent_dist(*tables, user_idx, item_idx), 0.25
        ).mean()

    functions = {
        "ours": ours,
        "eager": eager,
        "tuned": tuned,
        "tuned, compiled": compile_static(tuned),
    }
    implementations = {
        name: with_backward(function, *tables) for name, function in functions.items()
    }
    return BenchmarkCase("`ranking_loss`, Lorentz softmax, 2,048 × 64 negatives", implementations)


TOPK_BASELINES = ["matmul and topk", *([] if ON_GPU else ["faiss flat"])]


@compare_with(*TOPK_BASELINES, variants=[64, 32, 128] if ON_GPU else [64, 48])
def test_topk(width):
    count, item_count = (29_858, 40_981) if ON_GPU else (4608, ITEMS)
    return build_topk_case(count, item_count, width, 20)


@compare_with(*TOPK_BASELINES)
def test_topk_for_reranking():
    return build_topk_case(2304, 40_981, 64, 200)


@compare_with(*TOPK_BASELINES)
def test_topk_for_one_request():
    return build_topk_case(1, 200_000, 64, 20, is_prepared=True)


def build_topk_case(count, item_count, width, k, *, is_prepared=False):
    users, items = randn(count, width), randn(item_count, width)
    table = hk.prepare_items(items) if is_prepared else items

    def search_in_chunks():
        parts = [(chunk @ items.T).topk(k) for chunk in users.split(8192 if ON_GPU else 256)]
        return [torch.cat(side) for side in zip(*parts, strict=True)]

    def with_faiss():
        import faiss

        faiss.omp_set_num_threads(torch.get_num_threads())
        return faiss.knn(users.numpy(), items.numpy(), k, faiss.METRIC_INNER_PRODUCT)

    def comparable(result):
        """Near ties may swap, so the chosen items are compared by their scores."""
        scores, indices = map(torch.as_tensor, result)
        return scores, torch.linalg.vecdot(users[:, None], items[indices])

    implementations = {
        "ours": lambda: hk.topk(users, table, k),
        "matmul and topk": search_in_chunks,
        "faiss flat": with_faiss,
    }
    title = f"`topk`, {count:,} × {item_count:,}{' prepared' * is_prepared}, d = {width}, k = {k}"
    return BenchmarkCase(
        title,
        implementations,
        comparable,
        flops=0 if ON_GPU or is_prepared else 2 * count * item_count * width,
    )


@compare_with("Python loop", "vectorised NumPy")
def test_sample_negatives():
    seen, user_idx, count = generate_power_law(USERS, ITEMS, 1_070_000), randint(USERS, 2048), 64
    prepared, matrix, users = hk.SparseMatrix(seen), to_scipy(seen), user_idx.cpu().numpy()
    sets = [set(row.tolist()) for row in np.split(matrix.indices, matrix.indptr[1:-1])]
    generator = np.random.default_rng(0)

    def sample_in_loop():
        drawn = []
        for user in users.repeat(count).tolist():
            while (item := random.randrange(ITEMS)) in sets[user]:
                pass
            drawn.append(item)
        return torch.tensor(drawn).view(-1, count)

    def sample_with_numpy():
        rows = users.repeat(count)
        drawn, pending = np.empty_like(rows), np.arange(len(rows))
        while len(pending):
            drawn[pending] = generator.integers(ITEMS, size=len(pending))
            pending = pending[matrix[rows[pending], drawn[pending]] != 0]
        return torch.from_numpy(drawn).view(-1, count)

    def comparable(drawn):
        """The draws differ, so compare their shape and that none is a seen item."""
        hits = matrix[users.repeat(count), drawn.cpu().flatten().numpy().copy()]
        return [torch.from_numpy(hits).long().view(drawn.shape)]

    implementations = {
        "ours": lambda: hk.sample_negatives(prepared, user_idx, count),
        "Python loop": sample_in_loop,
        "vectorised NumPy": sample_with_numpy,
    }
    return BenchmarkCase("`sample_negatives`, 2,048 × 64", implementations, comparable)
