"""The memory that this process may use."""

import os
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_memory_limit() -> int:
    """The physical memory in bytes, or the limit of the process's cgroup if that is lower."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_read_cgroup_limits()])


def _read_cgroup_limits() -> Iterator[int]:
    """The limits of the process's cgroup and of its ancestors, in cgroup v1 and v2.

    A container may mount its own cgroup as the root, where the listed path does not exist.
    """
    for line in _read_optional(_MEMBERSHIP_FILE).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, file_name = _CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            root, file_name = _CGROUP_ROOT / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        for directory in (group, *group.parents):
            if (limit := _read_optional(root / directory / file_name).strip()).isdecimal():
                yield int(limit)


def _read_optional(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
