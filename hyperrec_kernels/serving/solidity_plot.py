"""Plots one user's interactions: items coloured by embedding, and edges labelled by solidity."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F

from hyperrec_kernels.runs.atomic import write_atomically
from hyperrec_kernels.serving.recommender import Recommender

_MAX_ITEMS = 24


def _compute_colors(run: Recommender, items: list[str]) -> list[list[float]]:
    """The first three principal components of the items' embeddings, as RGB."""
    rows = F.normalize(run.items[[run.data.item_ids.index(item) for item in items]].cpu().double())
    rows = rows - rows.mean(0)
    components = F.pad(rows @ torch.linalg.svd(rows).Vh[:3].T, (0, 3))[:, :3]
    return (0.55 + 0.45 * components / components.abs().max().clamp(min=1e-12)).clamp(0, 1).tolist()


def plot_solidity(run: Recommender, user: str, file: Path) -> None:
    from matplotlib.figure import Figure

    if file.suffix not in (".png", ".svg"):
        raise ValueError(f"the plot's name must end in .png or .svg, got {file}")
    if file.exists():
        raise FileExistsError(f"{file} already exists; choose another name")
    edges = run.likeliest_noise(None, user)
    if not edges:
        raise ValueError(f"user {user!r} has no interaction in the training data")
    title = f"User {user}"
    if len(edges) > _MAX_ITEMS:
        title += f": the least and the most solid of {len(edges)} interactions"
        edges = edges[: _MAX_ITEMS // 2] + edges[-_MAX_ITEMS // 2 :]

    figure = Figure(figsize=(7, 7), layout="constrained")
    axes = figure.subplots()
    text_style = {"ha": "center", "va": "center", "size": 8, "parse_math": False}
    for n, (edge, color) in enumerate(
        zip(edges, _compute_colors(run, [e.item for e in edges]), strict=True)
    ):
        x, y = math.sin(math.tau * n / len(edges)), math.cos(math.tau * n / len(edges))
        axes.plot([0, x], [0, y], color="grey", linewidth=0.3 + 2.5 * edge.solidity, zorder=0)
        axes.scatter(
            x, y, 900, [[0.35 + 0.65 * channel for channel in color]]
        )  # pale, under black text
        axes.text(x, y, edge.item, text_style)
        axes.text(0.7 * x, 0.7 * y, f"{edge.solidity:.2f}", text_style, backgroundcolor="white")
    axes.scatter(0, 0, 1500, "white", edgecolors="black")
    axes.text(0, 0, user, text_style)
    axes.set(aspect=1, xlim=(-1.15, 1.15), ylim=(-1.15, 1.15))
    axes.set_title(title, parse_math=False)
    axes.set_axis_off()
    with write_atomically(file, run.data.source_paths, overwrite=False) as stream:
        figure.savefig(stream, format=file.suffix[1:])
