"""Draws test Recall@20 against fit time, from a matrix in memory, on the CPU.

Every method fits the training and validation rows together. ALS's settings come from
bench/results/als_settings.json, which `--tune` fills by a search on the validation rows.
"""

import argparse
import json
import time
from pathlib import Path

import torch

import hyperrec_kernels as hk
from bench.accuracy.jobs import load_dataset
from bench.measure import describe_hardware
from bench.time_to_recall.baselines import AlsSettings, Task, run_als, run_lightgcn, tune_als
from hyperrec_kernels.serving.evaluation import merge_matrices

SETTINGS_PATH = Path(__file__).parents[1] / "results" / "als_settings.json"
MODELS = {
    "gowalla": ["sht", "lightgcn"],
    "yelp-social": ["hmgcn", "lightgcn"],
    "ciao": ["hmgcn", "lightgcn"],
}


def run_model(name, task, social):
    """One fit for each of a few epoch counts. The last is the default recipe, unchanged."""
    model_class, curve = hk.models.MODELS[name], []
    recipe = model_class.recipes["default"]
    for epochs in (1, 2, recipe.training.epochs):
        start = time.perf_counter()
        links = social if model_class.needs_social else None
        data = hk.Dataset.from_sparse(task.train, social=links, test=task.held_out, split="none")
        run = hk.fit(model_class, data, recipe.but(epochs=epochs, device="cpu"))
        curve.append((time.perf_counter() - start, run.metrics["test"]["recall@20"]))
    return curve


def measure_curves(name, als_settings):
    data = load_dataset(name, 0)
    task = Task(merge_matrices(data.train, data.valid).to_torch().float(), data.test)
    curves = {
        f"{hk.models.MODELS[model].__name__}, ours": run_model(model, task, data.social)
        for model in MODELS[name]
    }
    curves["implicit's ALS"], curves["ALS with our re-ranking"] = run_als(
        task, Task(data.train, data.valid), als_settings, [1, 2, 3, 4, 6, 10, 15]
    )
    curves["LightGCN in plain PyTorch"] = run_lightgcn(task, [2, 5, 10, 20])
    return {
        label: [(round(s, 2), round(r, 4)) for s, r in curve] for label, curve in curves.items()
    }


def draw_chart(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.6), layout="constrained")
    panels = figure.subplots(1, len(results["sets"]), squeeze=False)[0]
    colors = {}
    for axes, (name, curves) in zip(panels, results["sets"].items(), strict=True):
        for label, curve in curves.items():
            color = colors.setdefault(label, f"C{len(colors)}")
            style = "o-" if label.endswith("ours") else "s--"
            axes.plot(*zip(*curve, strict=True), style, color=color, label=label, markersize=4)
        axes.set(title=name, xscale="log", xlabel="seconds")
        axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("Recall@20")
    lines = {line.get_label(): line for axes in panels for line in axes.lines}
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=6, frameon=False)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.time_to_recall", description=__doc__)
    parser.add_argument("--data", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tune", action="store_true", help="search ALS's settings first")
    parser.add_argument("--json", type=Path, help="also write the curves here")
    parser.add_argument("--chart", type=Path, help="also draw them here")
    options = parser.parse_args()
    settings = json.loads(SETTINGS_PATH.read_text())
    results = {"hardware": describe_hardware(), "torch": str(torch.__version__), "sets": {}}
    hk.fit(hk.models.LightGCN, hk.data.synthetic(), hk.TrainConfig(epochs=1))  # untimed imports
    for name in options.data:
        if options.tune:
            data = load_dataset(name, 0)
            settings[name] = tune_als(Task(data.train, data.valid))._asdict()
            SETTINGS_PATH.write_text(json.dumps(settings, indent=1) + "\n")
        results["sets"][name] = measure_curves(name, AlsSettings(**settings[name]))
        print(
            name, *(f"{k}: {v}" for k, v in results["sets"][name].items()), sep="\n  ", flush=True
        )
    if options.json:
        options.json.write_text(json.dumps(results) + "\n")
    if options.chart:
        draw_chart(results, options.chart)


if __name__ == "__main__":
    main()
