"""`hyperrec train`."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from hyperrec_kernels._core.settings import Settings, setting
from hyperrec_kernels.cli import model_options
from hyperrec_kernels.cli.console import print_metrics, print_notes, print_status
from hyperrec_kernels.cli.model_options import ModelOptions
from hyperrec_kernels.cli.parser import parse_flags, select_subcommand
from hyperrec_kernels.data.messages import format_count
from hyperrec_kernels.distributed import ProcessGroup, across_ranks
from hyperrec_kernels.models import MODELS
from hyperrec_kernels.models.config import ModelConfig
from hyperrec_kernels.runs.building import build_confidences, build_model
from hyperrec_kernels.runs.devices import resolve_device
from hyperrec_kernels.runs.directory import RunDirectory
from hyperrec_kernels.runs.plans import Plan, flatten_settings
from hyperrec_kernels.serving import Recommender
from hyperrec_kernels.serving.evaluation import check_mask
from hyperrec_kernels.training import fit

_DESCRIPTION = "Train a model, and save it with its metrics."


@dataclass(frozen=True)
class OutputSettings(Settings):
    out: str | None = setting(None, "a new directory (default: one under runs/)", metavar="DIR")
    resume: bool = setting(False, "continue the run in --out")
    overwrite: bool = setting(False, "replace the run in --out")


@dataclass
class ResumeOptions:
    model: Annotated[Positional[str | None], arg(metavar="MODEL", help_behavior_hint="")] = None
    """`hyperrec train MODEL --help` lists its flags"""
    resume: Annotated[str | None, arg(metavar="DIR", help_behavior_hint="")] = None
    """instead of MODEL: continue the run in this directory, with its own settings and data"""
    device: Annotated[str | None, arg(help_behavior_hint="")] = None
    """with --resume, another device"""


TrainOptions = ModelOptions[OutputSettings]


def parse_options(program: str, arguments: Sequence[str]) -> TrainOptions:
    titles = model_options.list_model_titles()
    if arguments and not arguments[0].startswith("-"):
        name = select_subcommand(program, _DESCRIPTION, titles, arguments)
        return model_options.parse_model_options(OutputSettings, program, name, arguments[1:])
    model_list = "\n\n".join(f"{name}: {title}" for name, title in titles.items())
    description = f"{_DESCRIPTION} MODEL is one of:\n\n{model_list}"
    options = parse_flags(ResumeOptions, program, arguments, description)
    if (options.model is None) == (options.resume is None):
        raise ValueError(f"train needs either a model ({', '.join(titles)}) or --resume DIR")
    if options.model is not None:
        raise ValueError("--device must come after the model's name")
    settings = {} if options.device is None else {"device": options.device}
    return ModelOptions(OutputSettings(options.resume, resume=True), settings=settings)


def _choose_directory(options: TrainOptions) -> RunDirectory:
    if options.command.out:
        return RunDirectory(options.command.out)
    if options.command.resume or options.command.overwrite:
        raise ValueError("--resume and --overwrite need --out, the directory of the run")
    # The process id distinguishes runs that start in the same second.
    name = f"{options.model_name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    return RunDirectory(Path("runs", name))


def _resolve_model_name(options: TrainOptions, saved_plan: Plan | None) -> str:
    """The model to train, which must be that of the resumed run, if there is one."""
    path = options.command.out
    if saved_plan is not None:
        saved_name = saved_plan.model_name
        if options.model_name not in (None, saved_name) or saved_name not in MODELS:
            raise ValueError(f"cannot resume {path}: the model was {saved_name}")
        return saved_name
    if options.model_name is None:
        raise ValueError(f"{path} holds no run to resume; repeat the original command")
    if options.command.resume:
        print_notes([f"{path} holds no run to resume, so one starts"])
    return options.model_name


def _check_synthetic_run(directory: RunDirectory) -> None:
    """A run on the synthetic set, whose `source` is empty, may replace only another such run."""
    if any(record["source"] != {} for record in directory.read_records()):
        raise ValueError(
            f"no --data was given, and a run on the synthetic data set cannot replace the run in "
            f"{directory.path}; pass --data, or another --out"
        )


@contextmanager
def _mark_overwrite(directory: RunDirectory, process_group: ProcessGroup) -> Iterator[None]:
    """If the block is interrupted, --resume will not mistake the earlier run for this one."""
    is_new = process_group.run_on_rank_zero(directory.mark_overwrite)
    try:
        yield
    except (ValueError, FileNotFoundError):  # invalid input: the run never started
        if is_new and process_group.rank == 0:
            directory.unmark_overwrite()
        raise


def run_command(options: TrainOptions) -> None:
    with across_ranks() as process_group, ExitStack() as stack:
        if process_group.rank > 0:  # only rank 0 prints, except for errors
            null_stream = stack.enter_context(open(os.devnull, "w"))
            stack.enter_context(redirect_stdout(null_stream))
            stack.enter_context(redirect_stderr(null_stream))
        _train_and_report(options, process_group)


def _train_and_report(options: TrainOptions, process_group: ProcessGroup) -> None:
    resume, overwrite = options.command.resume, options.command.overwrite
    # A generated name differs between ranks.
    directory = process_group.run_on_rank_zero(lambda: _choose_directory(options))
    saved_plan = directory.find_plan(overwrite) if resume else None
    model_name, settings = _resolve_model_name(options, saved_plan), options.settings
    if saved_plan is not None and options.recipe is None:
        settings = flatten_settings(saved_plan.settings) | settings
    config = model_options.build_config(model_name, options.recipe, settings)
    process_group.run_on_rank_zero(
        lambda: directory.check_writable(resume=resume, overwrite=overwrite)
    )
    if saved_plan is None and not options.source:
        process_group.run_on_rank_zero(lambda: _check_synthetic_run(directory))
    with _mark_overwrite(directory, process_group) if overwrite else nullcontext():
        run = _fit_model(options, model_name, config, directory, saved_plan, process_group)
    refit_summary = ", then refitted" * (run.before_refit is not None)
    summary = f"best epoch {run.best_epoch} of {len(run.history)}{refit_summary}; "
    if not run.data.has_validation:
        summary = f"{format_count(run.best_epoch, 'epoch')}; "
    if run.reranking is not None:
        summary += f"re-ranking weight {run.reranking.weight:g}; "
        if run.reranking.friend_weight:
            summary += f"friends' weight {run.reranking.friend_weight:g}; "
    if run.recency is not None:
        summary += f"recency power {run.recency.power:g}; "
    print_status(f"{summary * bool(run.history)}saved in {directory.path}")
    print_metrics(run.metrics)


def _fit_model(
    options: TrainOptions,
    model_name: str,
    config: ModelConfig,
    directory: RunDirectory,
    saved_plan: Plan | None,
    process_group: ProcessGroup,
) -> Recommender:
    device = resolve_device(config.training.device)
    config = config.but(device=str(device))
    saved_data = saved_plan.data if saved_plan else None
    data = model_options.read_data(
        model_name, options.source, config.training.get_seed(), saved_data
    )
    check_mask(data, config.training.mask)
    model = build_model(
        MODELS[model_name], data.train, data.social, config, confidences=build_confidences(data)
    )
    print_notes(model.notes)
    devices = f"{device}" + f" × {process_group.world_size} ranks" * process_group.is_distributed
    if saved_plan is None:
        recipe = options.recipe or "default"
        print_status(f"training {model_name}, {recipe} recipe, on {devices}, into {directory.path}")
    elif directory.staging.is_resumable:
        print_status(f"resuming on {devices}")
    else:
        print_status("the run is already finished; to replace it, train with --overwrite")
    try:
        return fit(
            model,
            data,
            out=directory.path,
            resume=options.command.resume,
            overwrite=options.command.overwrite,
            source=options.source,
            progress=True,
        )
    except (KeyboardInterrupt, OSError) as error:
        if isinstance(error, FileExistsError) or not directory.staging.is_resumable:
            raise
        advice = filter(None, [str(error), directory.resume_advice])
        raise type(error)("; ".join(advice)) from error
