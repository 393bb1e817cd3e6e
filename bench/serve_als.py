"""Times requests to implicit's ALS. It needs only implicit, so another interpreter can run it.

Usage: serve_als.py DIRECTORY THREADS
It reads DIRECTORY/als.npz, and prints as JSON the median wall and CPU seconds of each request.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np

REQUEST_COUNT = 200


def time_requests(request, user_count):
    """The median wall and CPU seconds of `request(user)` over different users, after a warm-up."""
    samples = []
    for index in range(-5, REQUEST_COUNT):
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        request(index * 7919 % user_count)
        samples.append((time.perf_counter() - wall_start, time.process_time() - cpu_start))
    return [statistics.median(times) for times in zip(*samples[5:], strict=True)]


def main():
    import scipy.sparse
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    arrays, thread_count = dict(np.load(Path(sys.argv[1], "als.npz"))), int(sys.argv[2])
    users, items, stock = arrays["users"], arrays["items"], arrays["stock"]
    ones = np.ones(len(arrays["columns"]), np.float32)
    seen = scipy.sparse.csr_matrix(
        (ones, arrays["columns"], arrays["offsets"]), (len(users), len(items))
    )
    model, restricted = (
        AlternatingLeastSquares(items.shape[1], num_threads=thread_count) for _ in range(2)
    )
    model.user_factors = restricted.user_factors = users
    model.item_factors, restricted.item_factors = items, items[stock]
    seen_in_stock, out_of_stock = seen[:, stock], np.setdiff1d(np.arange(len(items)), stock)
    requests = {
        "all items": lambda user: model.recommend(user, seen[user]),
        "items=": lambda user: model.recommend(user, seen[user], items=stock),
        "filter_items=": lambda user: model.recommend(user, seen[user], filter_items=out_of_stock),
        "prepared": lambda user: restricted.recommend(user, seen_in_stock[user]),
    }
    results = {}
    for name, request in requests.items():
        timings = []
        for blas_threads in {1, thread_count}:
            with threadpool_limits(blas_threads, "blas"):
                timings.append(time_requests(request, len(users)))
        results[name] = min(timings)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
