"""A hash of the C++ sources that define the kernels' arguments, to detect a stale binary.

The build runs this file as a script, so it imports only the standard library.
"""

import hashlib
import re
from pathlib import Path

_SOURCE_DIRECTORY = Path(__file__).resolve().parents[2] / "csrc"
_SOURCE_PATTERNS = "module.cpp", "common/backend.h", "common/binding.h", "*/bind.cpp", "*/kernel.h"
_INSTALLED_HASH_FILE = Path(__file__).with_name("interface.txt")  # the build adds it to a wheel


def compute_hash(source_directory: Path) -> str:
    """Comments and whitespace do not affect the hash."""
    paths = sorted(path for pattern in _SOURCE_PATTERNS for path in source_directory.glob(pattern))
    code = b"".join(re.sub(rb"//.*|\s", b"", path.read_bytes()) for path in paths)
    return hashlib.sha256(code).hexdigest()[:16]


def get_expected_hash() -> str:
    """The hash that was installed with this package or, in a source checkout, that of csrc/."""
    if _INSTALLED_HASH_FILE.exists():
        return _INSTALLED_HASH_FILE.read_text()
    return compute_hash(_SOURCE_DIRECTORY)


if __name__ == "__main__":
    print(compute_hash(_SOURCE_DIRECTORY))
