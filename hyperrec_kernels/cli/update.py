"""`hyperrec update`."""

from dataclasses import dataclass
from typing import Annotated, Any

from tyro.conf import arg

from hyperrec_kernels.cli.console import print_metrics, print_notes, print_status
from hyperrec_kernels.cli.options import OptionalFile, RunOptions
from hyperrec_kernels.cli.parser import Switch
from hyperrec_kernels.cli.source import declare_flags
from hyperrec_kernels.data import ReadOptions
from hyperrec_kernels.data.events import FIXED_OPTIONS
from hyperrec_kernels.data.messages import format_count
from hyperrec_kernels.models.registry import load_entry_points
from hyperrec_kernels.runs.directory import RunDirectory
from hyperrec_kernels.serving import load


@dataclass(kw_only=True)
class Options(RunOptions):
    """Write a new run that has also learned from further events.

    They are read as the run's data was; the reading flags override that.
    """

    data: Annotated[list[str], arg(metavar="PATH [PATH ...]")]
    """the new events: files or a directory"""
    out: Annotated[str, arg(metavar="DIR")]
    """a new directory"""
    social: OptionalFile = None
    """further links between users"""
    overwrite: Switch = False
    """replace the run in --out, which may be DIR itself"""
    steps: Annotated[int | None, arg(help_behavior_hint="")] = None
    """whole-graph steps, or epochs of minibatches (default: from the share of new events)"""
    reading: Annotated[dict[str, Any], declare_flags(ReadOptions, exclude=FIXED_OPTIONS)]


def run_command(options: Options) -> None:
    if not options.data:
        raise ValueError("--data needs at least one path")
    load_entry_points()
    directory = RunDirectory(options.out)
    # The lock precedes the load, so that concurrent updates in place lose no events.
    with directory.lock_for_saving(options.overwrite):
        run = load(options.run_directory, device=options.device).fit_incremental(
            options.data, social=options.social, steps=options.steps, **options.reading
        )
        print_notes(run.data.notes)
        directory.save_run(run, run.metrics)
    nouns = {"events": "event", "new_users": "new user", "new_items": "new item"}
    counts = (format_count(int(run.updates[-1][key]), noun) for key, noun in nouns.items())
    print_status(f"learned from {', '.join(counts)}; saved in {directory.path}")
    if run.metrics:
        print_metrics(run.metrics)
