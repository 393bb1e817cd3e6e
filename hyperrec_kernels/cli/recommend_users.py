"""`hyperrec recommend-users`."""

from dataclasses import dataclass
from typing import Annotated

from tyro.conf import arg

from hyperrec_kernels.cli.options import (
    OptionalFile,
    RepeatedId,
    RunOptions,
    ScoreOptions,
    join_ids,
)
from hyperrec_kernels.cli.output import OutputOptions, check_output_options, print_rows
from hyperrec_kernels.serving import RankedUser, load


@dataclass(kw_only=True)
class Options(OutputOptions, ScoreOptions, RunOptions):
    """Print the users with the highest scores for some items."""

    item: RepeatedId
    """an item"""
    items: OptionalFile = None
    """item ids, one on each line"""
    k: Annotated[int, arg(aliases=["-k"])] = 10
    """users in each list"""


def run_command(options: Options) -> None:
    check_output_options(options)
    if (item_ids := join_ids(options.item, options.items)) is None:
        raise ValueError("recommend-users needs --item or --items")
    rows = load(options.run_directory, device=options.device).recommend_users(
        item_ids, options.k, include_seen=options.include_seen, rerank=options.rerank
    )
    print_rows(RankedUser._fields, rows, options)
