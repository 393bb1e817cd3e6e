"""`hyperrec explain`."""

from dataclasses import dataclass
from typing import Annotated

from tyro.conf import arg

from hyperrec_kernels.cli.options import RunOptions, ScoreOptions
from hyperrec_kernels.cli.output import OutputOptions, check_output_options, print_rows
from hyperrec_kernels.models.registry import load_entry_points
from hyperrec_kernels.serving import Reason, load


@dataclass(kw_only=True)
class Options(OutputOptions, ScoreOptions, RunOptions):
    """Print the items and friends of a user that most raise an item's score."""

    user: Annotated[str, arg(metavar="ID")]
    """the user"""
    item: Annotated[str, arg(metavar="ID")]
    """the item whose score is explained"""
    k: Annotated[int, arg(aliases=["-k"])] = 10
    """reasons to list"""


def run_command(options: Options) -> None:
    check_output_options(options)
    load_entry_points()
    rows = load(options.run_directory, device=options.device).explain_score(
        options.user,
        options.item,
        options.k,
        include_seen=options.include_seen,
        rerank=options.rerank,
    )
    print_rows(Reason._fields, rows, options)
