"""`hyperrec tune`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hyperrec_kernels._core.settings import Settings, setting
from hyperrec_kernels.cli import model_options
from hyperrec_kernels.cli.console import print_status
from hyperrec_kernels.cli.model_options import ModelOptions
from hyperrec_kernels.cli.parser import select_subcommand
from hyperrec_kernels.models import MODELS
from hyperrec_kernels.runs.history import SELECTION_METRIC
from hyperrec_kernels.training.tuning import tune_settings

_DESCRIPTION = "Search a model's settings on validation, and print the best as TOML for `train`."


@dataclass(frozen=True)
class StudySettings(Settings):
    out: str | None = setting(
        None, "the study's directory; an existing study resumes", metavar="DIR"
    )
    trials: int = setting(20, "the total number of trials (default: 20)")


def parse_options(program: str, arguments: Sequence[str]) -> ModelOptions[StudySettings]:
    name = select_subcommand(program, _DESCRIPTION, model_options.list_model_titles(), arguments)
    return model_options.parse_model_options(StudySettings, program, name, arguments[1:])


def _report_trial(number: int, settings: dict[str, Any], metric: float | None) -> None:
    outcome = "diverged" if metric is None else f"{SELECTION_METRIC} {metric:.4f}"
    values = ", ".join(f"{name} {value:.3g}" for name, value in settings.items())
    print_status(f"trial {number}: {outcome} with {values}")


def run_command(options: ModelOptions[StudySettings]) -> None:
    assert options.model_name is not None  # only `train --resume` has none
    if options.model_name == "popular":
        raise ValueError("popular has nothing to tune")
    if options.command.out is None:
        raise ValueError("tune needs --out, a directory for the study")
    config = model_options.build_config(options.model_name, options.recipe, options.settings)
    data = model_options.read_data(options.model_name, options.source, config.training.get_seed())
    if not data.has_validation:
        raise ValueError("tune needs validation data; pass --valid, or a --split other than none")
    file = Path(options.command.out, "trials.db")
    file.parent.mkdir(parents=True, exist_ok=True)
    best_settings, metric = tune_settings(
        MODELS[options.model_name],
        data,
        config,
        file,
        trials=options.command.trials,
        fixed=options.settings,
        report=_report_trial,
    )
    flags = options.source | {"recipe": options.recipe or "default"} | options.settings
    print(f"# validation {SELECTION_METRIC} {metric:.4f}")
    for name, value in (flags | best_settings).items():
        print(f"{name} = {json.dumps(value, ensure_ascii=False)}")
