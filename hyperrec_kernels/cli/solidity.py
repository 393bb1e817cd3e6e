"""`hyperrec solidity`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from tyro.conf import arg

from hyperrec_kernels._core import checks
from hyperrec_kernels.cli.options import OptionalFile, RepeatedId, RunOptions
from hyperrec_kernels.cli.output import OutputOptions, check_output_options, print_rows
from hyperrec_kernels.serving import load
from hyperrec_kernels.serving.recommender import Solidity
from hyperrec_kernels.serving.solidity_plot import plot_solidity


@dataclass(kw_only=True)
class Options(OutputOptions, RunOptions):
    """List the interactions that a trained SHT scores as the likeliest noise."""

    n: Annotated[int, arg(aliases=["-n"])] = 100
    """rows to list"""
    user: RepeatedId = field(default_factory=list)
    """only this user's interactions"""
    plot: OptionalFile = None
    """also plot that user's interactions, as a new .png or .svg"""


def run_command(options: Options) -> None:
    check_output_options(options)
    if options.plot is not None and len(options.user) != 1:
        raise ValueError("--plot needs one --user")
    checks.check_count("-n", options.n, 1)
    run = load(options.run_directory, device=options.device)
    rows = run.likeliest_noise(options.n, options.user or None)
    if options.plot is not None:
        plot_solidity(run, options.user[0], Path(options.plot))
    print_rows(Solidity._fields, rows, options)
