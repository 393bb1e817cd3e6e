"""Atomic and durable file writes."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from hyperrec_kernels.runs.permissions import inherit_permissions

TEMPORARY_PREFIX = ".hyperrec-tmp-"


@contextmanager
def open_directory(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync_directory(directory: Path) -> None:
    """Make the renames in `directory` durable."""
    with open_directory(directory) as descriptor:
        os.fsync(descriptor)


@contextmanager
def write_atomically(
    file: Path, sources: Iterable[str | Path] | None = None, *, overwrite: bool = True
) -> Iterator[BinaryIO]:
    """A stream whose content becomes `file` if the block ends without an error.

    The result is no more readable than `sources` or the file that it replaces. With
    `sources=None` only its owner can read it.
    """
    try:
        descriptor, name = tempfile.mkstemp(prefix=TEMPORARY_PREFIX, dir=file.parent)
        temporary_path = Path(name)
        try:
            with open(descriptor, "wb") as stream:
                yield stream
                stream.flush()
                os.fsync(descriptor)
            if sources is not None:
                inherit_permissions(temporary_path, [*map(Path, sources), *[file] * file.exists()])
            (os.replace if overwrite else _rename_exclusively)(temporary_path, file)
            sync_directory(file.parent)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file)) from error


def _rename_exclusively(source: Path, target: Path) -> None:
    """Raise FileExistsError if `target` exists. `source` may remain."""
    try:
        os.link(source, target)
    except FileExistsError:
        raise
    except OSError:  # a file system without hard links
        target.touch(0o600, exist_ok=False)
        source.replace(target)
