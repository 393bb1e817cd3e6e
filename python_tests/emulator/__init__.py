"""Builds and loads the module that runs the CUDA kernels on the CPU."""

import ctypes
import functools
import importlib
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
import pytest

SOURCE = Path(__file__).parent
# Set by python_tests/sanitize. The module then holds the CPU kernels too.
SANITIZED = "HYPERREC_SANITIZE" in os.environ
BUILD = Path(
    os.environ.get("HYPERREC_EMULATOR_BUILD")
    or SOURCE.parents[1] / "build" / f"emulator-{sys.implementation.cache_tag}"
) / ("sanitized" if SANITIZED else "plain")


@functools.cache
def load():
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    configure = [
        *("-S", SOURCE, "-B", BUILD, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=None"),
        f"-DSANITIZE={SANITIZED}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    environment = {**os.environ, "PATH": path, "LD_PRELOAD": ""}
    for arguments in (configure, ["--build", BUILD]):
        done = subprocess.run(
            ["cmake", *arguments], env=environment, capture_output=True, text=True
        )
        if done.returncode:
            pytest.exit(f"the CUDA emulator did not build:\n{done.stdout}{done.stderr}", 1)
    sys.path.append(str(BUILD))
    return importlib.import_module("_hyperrec_emulator")


@functools.cache
def load_controls():
    return ctypes.CDLL(load().__file__)


def get_launch_count():
    return load_controls().hk_emulator_get_launch_count()


def seed(value):
    """Fix the order in which blocks, warps and lanes are scheduled."""
    load_controls().hk_emulator_seed(value)
