"""Makes Ctrl-C end the command with a one-line message, even while torch is being imported."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

MESSAGE, EXIT_STATUS = "hyperrec: interrupted", 130


def _exit_immediately(*_: object) -> None:
    os.write(2, f"{MESSAGE}\n".encode())
    os._exit(EXIT_STATUS)  # an exception in the middle of torch's import can abort the process


def install_handler() -> None:
    """Exit on SIGINT, unless the process ignores it or already has a handler."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _exit_immediately)


@contextmanager
def raise_on_interrupt() -> Iterator[None]:
    """Within the block SIGINT raises KeyboardInterrupt as usual, so that clean-up code runs."""
    if signal.getsignal(signal.SIGINT) is not _exit_immediately:
        yield
        return
    is_interrupted = False

    def raise_interrupt(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, raise_interrupt)
    try:
        yield
    except Exception as error:
        if is_interrupted:  # a library may convert KeyboardInterrupt to an error of its own
            raise KeyboardInterrupt from error
        raise
    finally:
        signal.signal(signal.SIGINT, _exit_immediately)
