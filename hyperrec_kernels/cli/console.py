"""Status messages and the table of metrics."""

__lazy_modules__ = ["hyperrec_kernels.metrics", "hyperrec_kernels.serving.evaluation"]

import sys
from collections.abc import Iterable

from hyperrec_kernels.metrics import DEFAULT_NAMES, METRIC_NAMES
from hyperrec_kernels.serving.evaluation import WITHOUT_RERANKING, Metrics


def print_status(message: str) -> None:
    print(message, file=sys.stderr)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print_status(f"note: {note}")


def print_metrics(metrics: dict[str, Metrics]) -> None:
    if not metrics:
        print_notes(["there are no metrics, since the run has no validation or test data"])
        return
    reranked = {part: x for part, x in metrics.items() if not part.endswith(WITHOUT_RERANKING)}
    _print_table("", reranked, METRIC_NAMES)
    plain = {part: metrics.get(part + WITHOUT_RERANKING, x) for part, x in reranked.items()}
    if plain != reranked:
        _print_table("no re-ranking", plain, DEFAULT_NAMES)


def _print_table(title: str, metrics: dict[str, Metrics], names: Iterable[str]) -> None:
    cutoffs = dict.fromkeys(key.partition("@")[2] for values in metrics.values() for key in values)
    width = max(6, 1 + max(map(len, metrics)))
    print(f"{title:{width + 9}}" + "".join(f"{f'@{k}':>8}" for k in cutoffs))
    for part, values in metrics.items():
        for name in names:
            print(
                f"{part:{width}}{name:9}"
                + "".join(f"{values[f'{name}@{k}']:8.4f}" for k in cutoffs)
            )
