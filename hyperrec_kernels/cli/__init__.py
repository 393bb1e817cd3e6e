"""The `hyperrec` command. Results go to standard output, and everything else to standard error."""

__lazy_modules__ = [
    "hyperrec_kernels.cli.parser",
    "hyperrec_kernels.cli.source",
    "hyperrec_kernels.distributed",
]

import gc
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext

from hyperrec_kernels.cli import interrupts
from hyperrec_kernels.cli.console import print_notes, print_status
from hyperrec_kernels.cli.parser import parse_flags, select_subcommand
from hyperrec_kernels.cli.source import preload_source
from hyperrec_kernels.distributed import is_under_torchrun

# Each command is the module of that name in this package, with _ for -. It is imported only when
# chosen, and defines `run_command`, and the dataclass `Options` or the function `parse_options`.
COMMANDS = {
    "train": "train a model, and save it with its metrics",
    "update": "add new events to a run, without retraining",
    "tune": "search a model's settings on validation data",
    "compare": "train several models, and test their differences",
    "evaluate": "recompute a run's metrics: overall, by group or by user",
    "recommend": "list the top items for users",
    "recommend-users": "list the top users for items",
    "score": "score pairs of a user and an item",
    "explain": "list the reasons for a score",
    "similar": "list the items most similar to given items",
    "solidity": "list the interactions that SHT scores as noise",
    "export": "write a run's ids and vectors",
    "data": "inspect or download a data set",
    "motifs": "count the motifs M1-M10 of a social graph",
    "info": "show versions, kernels and devices",
}
# Their other flags are those of a model, whose class needs torch.
_PRELOADING_COMMANDS = ("train", "tune")


def _dispatch_command(arguments: Sequence[str], is_own_process: bool) -> None:
    description = "Hypergraph and hyperbolic recommenders."
    name = select_subcommand("hyperrec", description, COMMANDS, arguments)
    with preload_source(arguments[1:]) if name in _PRELOADING_COMMANDS else nullcontext():
        _run_command(name, arguments[1:], is_own_process)


def _run_command(name: str, arguments: Sequence[str], is_own_process: bool) -> None:
    if is_own_process:  # the objects of imports live until exit, so scanning them is wasted
        gc.disable()
    # This imports torch, during which SIGINT must not raise.
    module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    if is_own_process:
        gc.freeze()
        gc.enable()
    if hasattr(module, "parse_options"):
        options = module.parse_options(f"hyperrec {name}", arguments)
    else:
        options = parse_flags(module.Options, f"hyperrec {name}", arguments)
    # `is_under_torchrun` imports torch, which `hyperrec data` does not otherwise need.
    if name != "train" and "WORLD_SIZE" in os.environ and is_under_torchrun():
        raise ValueError(f"only train uses several ranks; run {name} without torchrun")
    with interrupts.raise_on_interrupt(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print_notes([str(message)])
        module.run_command(options)


def _flush_stdout() -> None:
    """Raise a closed pipe's or a full disk's error here, and not again at interpreter exit."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. With no `arguments` it also handles SIGINT."""
    is_own_process = arguments is None
    if arguments is None:
        interrupts.install_handler()
        arguments = sys.argv[1:]
    try:
        try:
            _dispatch_command(arguments, is_own_process)
        finally:
            _flush_stdout()
    except BrokenPipeError:  # the reader closed the pipe, as `head` does
        return 141
    except SystemExit as request:  # tyro has printed the help or a usage error
        return int(request.code or 0)
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        message = " ".join(str(error).splitlines()) or type(error).__name__
        print_status(f"hyperrec: error: {message}")
        return 1
    except KeyboardInterrupt as interrupt:
        print_status("; ".join([interrupts.MESSAGE, *interrupt.args]))
        return interrupts.EXIT_STATUS
    return 0
