"""`hyperrec score`."""

from dataclasses import dataclass
from itertools import cycle

from hyperrec_kernels.cli.options import (
    OptionalFile,
    RepeatedId,
    RunOptions,
    ScoreOptions,
    join_ids,
)
from hyperrec_kernels.cli.output import OutputOptions, check_output_options, print_rows
from hyperrec_kernels.serving import load


@dataclass(kw_only=True)
class Options(OutputOptions, ScoreOptions, RunOptions):
    """Print the score of each user with the item at the same index.

    A single user or item is paired with all of the others.
    """

    user: RepeatedId
    """a user"""
    users: OptionalFile = None
    """user ids, one on each line"""
    item: RepeatedId
    """an item"""
    items: OptionalFile = None
    """item ids, one on each line"""


def run_command(options: Options) -> None:
    check_output_options(options)
    user_ids, item_ids = (
        join_ids(options.user, options.users),
        join_ids(options.item, options.items),
    )
    if user_ids is None or item_ids is None:
        raise ValueError("score needs --user or --users, and --item or --items")
    scores = load(options.run_directory, device=options.device).score_pairs(
        user_ids, item_ids, include_seen=options.include_seen, rerank=options.rerank
    )
    rows = zip(cycle(user_ids), cycle(item_ids), scores.tolist())
    print_rows(("user", "item", "score"), rows, options)
