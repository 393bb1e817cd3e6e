"""`hyperrec evaluate`."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from tyro.conf import arg

from hyperrec_kernels.cli.console import print_metrics
from hyperrec_kernels.cli.options import CutoffList, JsonOptions, RunOptions, parse_integers
from hyperrec_kernels.cli.output import IdStyle, OutputOptions, check_output_options, print_rows
from hyperrec_kernels.metrics import DEFAULT_NAMES
from hyperrec_kernels.serving import load
from hyperrec_kernels.serving.evaluation import CUTOFFS, Metrics
from hyperrec_kernels.serving.text_tables import escape_markdown, format_markdown_table

_NO_HINT = arg(help_behavior_hint="")


@dataclass(kw_only=True)
class Options(JsonOptions, RunOptions):
    """Recompute the metrics of a saved run: overall, by group, or for each user."""

    cutoffs: CutoffList = tuple(map(str, CUTOFFS))
    """the values of K"""
    by: Annotated[Literal["user", "user-degree", "item-popularity"] | None, _NO_HINT] = None
    """one row for each user, or for each group of users or items of similar training degree"""
    part: Annotated[Literal["valid", "test"] | None, _NO_HINT] = None
    """the held-out part to score (default: both, and with --by the test part)"""
    groups: Annotated[tuple[str, ...], arg(metavar="N [N ...]"), _NO_HINT] = ()
    """the number of groups, or for several values the lowest degree of each (default: 5)"""
    format: Annotated[Literal["markdown", "csv", "jsonl", "parquet"] | None, _NO_HINT] = None
    """markdown has only recall and NDCG (default: markdown for groups, and csv for users)"""
    ids: IdStyle = None


def _choose_format(options: Options) -> str | None:
    if options.json and options.format is not None:
        raise ValueError("--json and --format exclude each other")
    if options.json or options.format or not options.by:
        return options.format
    return "csv" if options.by == "user" else "markdown"


def _print_markdown(label_name: str, results: dict[str, Metrics], keys: list[str]) -> None:
    keys = [key for key in keys if "@" not in key or key.partition("@")[0] in DEFAULT_NAMES]
    rows = (
        [escape_markdown(label), *(f"{x[key]:.4f}" if "@" in key else x[key] for key in keys)]
        for label, x in results.items()
    )
    print(format_markdown_table([label_name, *keys], rows))


def run_command(options: Options) -> None:
    output_format: Any = _choose_format(options)
    if options.ids is not None and output_format != "csv":
        raise ValueError("--ids applies only to CSV")
    check_output_options(output_options := OutputOptions(format=output_format, ids=options.ids))
    by, groups = (
        options.by and options.by.replace("-", "_"),
        parse_integers("--groups", options.groups),
    )
    results = load(options.run_directory, device=options.device).evaluate(
        cutoffs=parse_integers("--cutoffs", options.cutoffs),
        by=by,
        part=options.part,
        groups=groups[0] if len(groups) == 1 else groups or None,
    )
    label_name, keys = by or "part", list(next(iter(results.values()), ()))
    if options.json:
        print(json.dumps(results, indent=1))
    elif output_format is None:
        print_metrics(results)
    elif output_format == "markdown":
        _print_markdown(label_name, results, keys)
    else:
        rows = ((label, *values.values()) for label, values in results.items())
        print_rows([label_name, *keys], rows, output_options)
