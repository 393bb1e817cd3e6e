"""`hyperrec similar`."""

from dataclasses import dataclass

from hyperrec_kernels.cli.options import RankingOptions, RepeatedId, RunOptions, read_ids
from hyperrec_kernels.cli.output import OutputOptions, check_output_options, print_rows
from hyperrec_kernels.serving import Similar, load


@dataclass(kw_only=True)
class Options(OutputOptions, RankingOptions, RunOptions):
    """Print the items nearest to some items."""

    item: RepeatedId
    """an item; at least one is required"""


def run_command(options: Options) -> None:
    check_output_options(options)
    if not options.item:
        raise ValueError("similar needs --item")
    run = load(options.run_directory, device=options.device)
    rows = run.similar_items(
        options.item, options.k, candidates=read_ids(options.candidates), exclude=options.exclude
    )
    print_rows(Similar._fields, rows, options)
