"""Keeps an output file no more readable than the files that it derives from."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_OWNER_ONLY = 0o600


def _get_umask() -> int:
    umask = os.umask(0o077)
    os.umask(umask)
    return umask


def _derive_permissions(directory: Path, sources: Iterable[Path]) -> tuple[int, int]:
    """The mode of a new file in `directory`, and its group id, or -1 if any group will do."""
    mode, group_ids = 0o666 & ~_get_umask(), set()
    for source in map(Path.resolve, sources):
        # A directory that holds both the source and the new file restricts both alike.
        parents = [parent for parent in source.parents if not directory.is_relative_to(parent)]
        try:
            mode &= source.stat().st_mode | _OWNER_ONLY
            barriers = [(source.stat(), stat.S_IROTH), *((x.stat(), stat.S_IXOTH) for x in parents)]
        except OSError:  # a pipe, or a file that has been removed since it was read
            return _OWNER_ONLY, -1
        for status, others_bit in barriers:
            if not status.st_mode & others_bit << 3:
                return _OWNER_ONLY, -1
            if not status.st_mode & others_bit:
                mode &= ~stat.S_IRWXO
                group_ids.add(status.st_gid)
    return (_OWNER_ONLY, -1) if len(group_ids) > 1 else (mode, min(group_ids, default=-1))


def inherit_permissions(file: Path, sources: Iterable[Path]) -> None:
    """Open the owner-only `file` to those who can read all `sources`, within the umask."""
    mode, group_id = _derive_permissions(file.parent.resolve(), sources)
    with suppress(OSError):  # if the group or the mode cannot be set, it stays owner-only
        if group_id >= 0:
            os.chown(file, -1, group_id)
        file.chmod(mode)
