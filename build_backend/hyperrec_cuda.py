"""Chooses the CUDA compiler and architectures. CMake runs this file and reads its JSON output."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

# The extras of one release. Only from CUDA 13 do the wheels hold nvcc itself.
TOOLKIT_REQUIREMENT = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]>=13,<14"
TOOLKIT_MINIMUM_DRIVER = 580
MINIMUM_CAPABILITY = 75
SYSTEM_TOOLKITS = "/usr/local/cuda", "/opt/cuda"
DISTRIBUTABLE_ARCHITECTURES = ["75-virtual", "80-real", "90-real", "100-real", "120"]
# With no GPU visible: one architecture, since each adds minutes. Its PTX serves all newer cards.
PORTABLE_ARCHITECTURES = ["80"]


class Gpu(NamedTuple):
    capability: int  # 90 for compute capability 9.0
    driver: int  # the major version


def read_output(*command: str) -> str:
    """The standard output of `command`, or nothing if it is missing, fails or hangs."""
    try:
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=60
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def is_distributable() -> bool:
    return os.environ.get("HYPERREC_DISTRIBUTABLE", "").upper() in ("ON", "1", "TRUE", "YES")


def list_gpus() -> list[Gpu]:
    """This machine's GPUs that the kernels support."""
    table = read_output("nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv")
    rows = re.findall(r"^(\d+)\.(\d), (\d+)", table, re.MULTILINE)
    gpus = [Gpu(int(major + minor), int(driver)) for major, minor, driver in rows]
    return [gpu for gpu in gpus if gpu.capability >= MINIMUM_CAPABILITY]


def find_nvcc() -> str | None:
    """The first nvcc that is new enough: C++20 needs 12.0, and sm_100 and sm_120 need 12.8."""
    roots = filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
    candidates = [os.environ.get("CUDACXX", ""), *(f"{root}/bin/nvcc" for root in roots)]
    candidates += [f"{directory}/nvcc" for directory in os.get_exec_path()]
    candidates += [f"{root}/bin/nvcc" for root in SYSTEM_TOOLKITS]
    candidates += [f"{directory}/nvidia/cu13/bin/nvcc" for directory in sys.path]
    minimum_version = (12, 8) if is_distributable() else (12, 0)
    for nvcc in filter(None, map(shutil.which, candidates)):
        release = re.search(r"release (\d+)\.(\d+)", read_output(nvcc, "--version"))
        if release and tuple(map(int, release.groups())) >= minimum_version:
            return str(Path(nvcc).absolute())
    return None


def list_build_requirements() -> list[str]:
    """nvcc's wheels, if CUDA is requested or a GPU could run it, and no nvcc is installed."""
    setting = os.environ.get("HYPERREC_CUDA", "AUTO").upper()
    if setting == "OFF" or find_nvcc():
        return []
    if is_distributable():
        return [TOOLKIT_REQUIREMENT]
    gpus = list_gpus()
    is_useful = (
        any(gpu.driver >= TOOLKIT_MINIMUM_DRIVER for gpu in gpus) if gpus else setting == "ON"
    )
    return [TOOLKIT_REQUIREMENT] if is_useful else []


def choose_architectures(nvcc: str) -> list[str]:
    """A value for CMAKE_CUDA_ARCHITECTURES."""
    if is_distributable():
        return DISTRIBUTABLE_ARCHITECTURES
    supported = list(map(int, re.findall(r"compute_(\d+)", read_output(nvcc, "--list-gpu-arch"))))
    architectures = []
    for capability in sorted({gpu.capability for gpu in list_gpus()}):
        # A card that is newer than nvcc gets PTX.
        nearest = max((c for c in supported if c <= capability), default=MINIMUM_CAPABILITY)
        architectures.append(f"{nearest}-{'real' if nearest == capability else 'virtual'}")
    return list(dict.fromkeys(architectures)) or PORTABLE_ARCHITECTURES


def main() -> None:
    """The optional argument is a compiler that CMake was given."""
    nvcc = sys.argv[1] if len(sys.argv) > 1 else find_nvcc()
    if nvcc is None and is_distributable():
        sys.exit("HYPERREC_DISTRIBUTABLE=ON needs nvcc 12.8 or newer; set CUDA_HOME")
    architectures = ";".join(choose_architectures(nvcc)) if nvcc else ""
    print(json.dumps({"compiler": nvcc or "", "architectures": architectures}))


if __name__ == "__main__":
    main()
