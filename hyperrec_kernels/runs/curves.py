"""Plots a run's loss and validation metrics against the epoch."""

from pathlib import Path

from hyperrec_kernels.runs.atomic import write_atomically
from hyperrec_kernels.runs.history import SELECTION_METRIC
from hyperrec_kernels.runs.run import Run


def plot_curves(run: Run, file: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(9, 3.5))
    figure.subplots_adjust(left=0.09, right=0.98, bottom=0.14, top=0.9)
    loss, validation = figure.subplots(1, 2)
    recall = SELECTION_METRIC.replace("ndcg", "recall")
    for axes, history, name, label in (
        (loss, run.history, "loss", "training"),
        (loss, run.refit_history, "loss", "refit"),
        (validation, run.history, recall, recall),
        (validation, run.history, SELECTION_METRIC, SELECTION_METRIC),
    ):
        if history and name in history[0]:
            axes.plot([r["epoch"] for r in history], [r[name] for r in history], ".-", label=label)
    for axes, title in ((loss, "loss"), (validation, "validation")):
        axes.axvline(run.best_epoch, color="grey", linestyle=":", label="best epoch")
        axes.set(title=f"{run.model_name}: {title}", xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    with write_atomically(file) as stream:
        figure.savefig(stream, format="png")
