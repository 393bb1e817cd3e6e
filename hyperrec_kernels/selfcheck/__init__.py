"""Compares every op on a device with its reference, for `hyperrec info --check`."""

from hyperrec_kernels.selfcheck.runner import TOLERANCES, Result, run_checks

__all__ = ["TOLERANCES", "Result", "run_checks"]
