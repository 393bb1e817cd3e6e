"""bench/lorentz_errors.py, whose exact Lorentz values come from mpmath."""

import importlib.util
from pathlib import Path

# By path: with the repository's root on sys.path, the source would hide the installed package.
spec = importlib.util.spec_from_file_location(
    "lorentz_errors", Path(__file__).parents[1] / "bench/lorentz_errors.py"
)
accuracy = importlib.util.module_from_spec(spec)
spec.loader.exec_module(accuracy)
