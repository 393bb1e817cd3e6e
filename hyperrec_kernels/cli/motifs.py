"""`hyperrec motifs`."""

# These import torch, which is not needed to refuse an invalid file.
__lazy_modules__ = [
    "hyperrec_kernels.ops.motif.adjacency",
    "hyperrec_kernels.ops.motif.copurchases",
    "hyperrec_kernels.runs.devices",
    "hyperrec_kernels.sparse.motifs",
]

import json
from dataclasses import dataclass, field
from typing import Annotated, Any

from tyro.conf import arg

from hyperrec_kernels import datasets
from hyperrec_kernels.cli.console import print_notes
from hyperrec_kernels.cli.options import DeviceOptions, JsonOptions
from hyperrec_kernels.cli.source import declare_flags
from hyperrec_kernels.data import DataError, FilePath, Graph, ReadOptions, read_graph
from hyperrec_kernels.ops.motif.adjacency import motif_adjacency
from hyperrec_kernels.ops.motif.copurchases import (
    MatrixTotals,
    TooManyEntriesError,
    count_copurchases,
)
from hyperrec_kernels.runs.devices import resolve_device
from hyperrec_kernels.sparse.motifs import MOTIFS, resolve_motifs

_UNUSED_OPTIONS = (
    *("split", "time_column", "weight_column", "event_column", "event_weights"),
    *("count_repeats", "half_life", "test_start_time"),
)


@dataclass(kw_only=True)
class Options(JsonOptions, DeviceOptions):
    """Count the motifs M1-M7 of a social graph and, given interactions, M8-M10."""

    social: Annotated[str, arg(metavar="PATH")]
    """links: a file, or the name of a public set"""
    data: Annotated[str | None, arg(metavar="PATH", help_behavior_hint="")] = None
    """interactions: a file, or the name of a public set"""
    min_shared: int = 1
    """items that two users must share for M10"""
    max_item_degree: int | None = None
    """for M10, ignore items with more users than this"""
    motifs: Annotated[list[str], arg(metavar="M [M ...]", help_behavior_hint="")] = field(
        default_factory=list
    )
    """only these, of M1 to M10"""
    reading: Annotated[dict[str, Any], declare_flags(ReadOptions, exclude=_UNUSED_OPTIONS)]


def _read_graph(options: Options) -> Graph:
    social: FilePath = options.social
    data: FilePath | None = options.data
    reading = options.reading
    if datasets.is_dataset_name(options.social):
        if "social" not in (files := datasets.fetch(options.social)):
            raise DataError(f"{options.social} has no links between users")
        social = files["social"]
    if options.data is not None and datasets.is_dataset_name(options.data):
        files, default_options = datasets.fetch_with_options(options.data)
        data, reading = files["path"], default_options | reading
    return read_graph(social, data, **reading)


def _count_motifs(graph: Graph, options: Options) -> dict[str, MatrixTotals]:
    """M10 is never materialised, because its size is quadratic in the users of an item."""
    device = resolve_device(options.device)
    inputs = [a.to(device) for a in (graph.social, graph.interactions) if a is not None]
    names = resolve_motifs(options.motifs or None, graph.interactions is not None)
    totals = {}
    if "M10" in names:
        try:
            totals["M10"] = count_copurchases(
                inputs[0], inputs[1], options.min_shared, options.max_item_degree
            )
        except TooManyEntriesError as error:
            raise ValueError(
                f"{error}; raise --min-shared, set --max-item-degree, or leave M10 out of --motifs"
            ) from None
    if link_motifs := [name for name in names if name != "M10"]:
        for name, matrix in motif_adjacency(*inputs, motifs=link_motifs).items():
            totals[name] = MatrixTotals(int(matrix.values().sum()), len(matrix.values()))
    return {name: totals[name] for name in names}


def run_command(options: Options) -> None:
    counts = {"--min-shared": options.min_shared, "--max-item-degree": options.max_item_degree}
    for flag, count in counts.items():
        if count is not None and not 1 <= count < 2**31:
            raise ValueError(f"{flag} must be between 1 and 2^31 - 1, got {count}")
    graph = _read_graph(options)
    print_notes(graph.notes)
    report = {}
    for name, (value_sum, entry_count) in _count_motifs(graph, options).items():
        # An instance adds one to each ordered pair of its users: it has three, or two and an item.
        instances = value_sum // (6 if name in MOTIFS[:7] else 2)
        report[name] = {"instances": instances, "sum": value_sum, "entries": entry_count}
    if options.json:
        print(json.dumps(report, indent=1))
        return
    print(f"{'motif':5}{'instances':>16}{'matrix sum':>16}{'entries':>16}")
    for name, row in report.items():
        print(f"{name:5}" + "".join(f"{number:16,}" for number in row.values()))
