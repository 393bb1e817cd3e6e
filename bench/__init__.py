"""Benchmarks against plain PyTorch and the best peers. `python -m bench --help` runs them."""

from bench import jit_shim  # noqa: F401
