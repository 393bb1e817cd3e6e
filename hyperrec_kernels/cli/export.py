"""`hyperrec export`."""

from dataclasses import dataclass
from typing import Annotated

from tyro.conf import arg

from hyperrec_kernels.cli.console import print_notes, print_status
from hyperrec_kernels.cli.options import RunOptions
from hyperrec_kernels.cli.parser import Switch
from hyperrec_kernels.serving import load


@dataclass(kw_only=True)
class Options(RunOptions):
    """Write ids, vectors for an inner-product index, and the arrays of the run's re-ranking."""

    out: Annotated[str, arg(metavar="FILE")]
    """a new .npz file"""
    double: Switch = False
    """float64 rather than float32"""
    overwrite: Switch = False
    """replace the file"""


def run_command(options: Options) -> None:
    run = load(options.run_directory, device=options.device)
    run.export(options.out, double=options.double, overwrite=options.overwrite)
    print_status(f"wrote {len(run.users):,} users and {len(run.items):,} items to {options.out}")
    if run.reranking is not None:
        print_notes(
            ["this run re-ranks; inner products alone rank as `recommend --no-rerank` does"]
        )
