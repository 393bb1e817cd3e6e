"""The per-epoch records of a training, and the metric that selects its best epoch."""

SELECTION_CUTOFF = 20
SELECTION_METRIC = f"ndcg@{SELECTION_CUTOFF}"
Record = dict[str, float]


def find_best_epoch(history: list[Record]) -> int:
    """The first epoch with the highest `SELECTION_METRIC`, or without validation the last."""
    if not history or SELECTION_METRIC not in history[0]:
        return len(history)
    return int(max(history, key=lambda record: record[SELECTION_METRIC])["epoch"])
