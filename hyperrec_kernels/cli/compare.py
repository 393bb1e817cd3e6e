"""`hyperrec compare`."""

import dataclasses
from typing import Annotated, Any, Literal

from tyro.conf import Positional, arg

from hyperrec_kernels.cli.console import print_notes, print_status
from hyperrec_kernels.cli.options import CutoffList, parse_integers
from hyperrec_kernels.cli.source import DataFiles, declare_flags, read_source
from hyperrec_kernels.data import ReadOptions
from hyperrec_kernels.metrics import DEFAULT_NAMES
from hyperrec_kernels.models.config import TrainConfig
from hyperrec_kernels.training.comparison import Trial, compare_models
from hyperrec_kernels.training.model_specs import resolve_model_specs


@dataclasses.dataclass(kw_only=True)
class Options:
    """Train several models with several seeds, and test each one against the first."""

    models: Annotated[
        Positional[list[str]], arg(metavar="MODEL [MODEL ...]", help_behavior_hint="")
    ]
    """NAME[:RECIPE][:SETTING=VALUE...], as in lightgcn sht sht:paper sht:layers=0"""
    seed_count: Annotated[int, arg(aliases=["--seeds"])] = 3
    """trainings of each model, on one split; their seeds count from --seed"""
    cutoffs: CutoffList = ("20",)
    """the values of K"""
    metrics: Annotated[tuple[str, ...], arg(metavar="NAME [NAME ...]")] = DEFAULT_NAMES
    """of recall, ndcg, precision, hit_rate and mrr"""
    part: Annotated[Literal["valid", "test"] | None, arg(help_behavior_hint="")] = None
    """the held-out part to score (default: test, or without one valid)"""
    format: Literal["markdown", "csv"] = "markdown"
    """csv has a column for each mean, standard deviation and p-value"""
    data: Annotated[dict[str, Any], declare_flags(DataFiles)]
    reading: Annotated[dict[str, Any], declare_flags(ReadOptions)]
    training: Annotated[dict[str, Any], declare_flags(TrainConfig)]


def _report_trial(trial: Trial) -> None:
    values = ", ".join(f"{key} {value:.4f}" for key, value in trial.metrics.items())
    print_status(f"{trial.model}, seed {trial.seed}: {values or 'diverged'}, {trial.seconds:.1f} s")


def run_command(options: Options) -> None:
    cutoffs = parse_integers("--cutoffs", options.cutoffs)
    try:
        models = resolve_model_specs(options.models, options.training)
    except TypeError as error:  # a setting's value has the wrong type
        raise ValueError(str(error)) from None
    data = read_source(options.data | options.reading, options.training.get("seed", 0))
    print_status(repr(data))
    print_notes(data.notes)
    comparison = compare_models(
        models,
        data,
        options.seed_count,
        cutoffs=cutoffs,
        names=options.metrics,
        part=options.part,
        callback=_report_trial,
    )
    print_status(
        f"metrics of the {comparison.part} part; p is a paired t-test against the first row"
    )
    print(comparison.to_csv() if options.format == "csv" else f"{comparison}\n", end="")
