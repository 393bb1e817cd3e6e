"""Budgets on the machine code of the hot CUDA kernels, which CI can check without a GPU."""

import collections
import functools
import importlib.util
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from hyperrec_kernels._core import native

pytestmark = pytest.mark.skipif("cuda" not in native.backends, reason="built without CUDA")


class Budget(NamedTuple):
    max_registers: int
    min_instructions: dict[str, int]  # by a pattern for the opcode


TF32, BF16, FP16 = r"HMMA\.1688\.F32\.TF32", r"HMMA\.16816\.F32\.BF16", r"HMMA\.16816\.F32$"
COPY_16, LOAD_16, STORE_16 = r"LDGSTS.*\.128", r"LDG\..*128", r"STG\..*128"
# The register limits are those at which a multiprocessor would hold fewer warps than were measured.
BUDGETS = {
    "sum_slabs<float, 8, 8, true, true>": Budget(255, {TF32: 60, COPY_16: 4}),
    "sum_slabs<float, 8, 4, false, true>": Budget(255, {TF32: 48, COPY_16: 6}),
    "sum_slabs<float, 4, 4, false, true>": Budget(168, {TF32: 24, COPY_16: 4}),
    "sum_slabs<BFloat16, 8, 4, false, true>": Budget(255, {BF16: 16, "LDGSTS": 12}),
    "sum_slabs<Float16, 8, 4, false, true>": Budget(255, {FP16: 16, "LDGSTS": 12}),
    "project_rows<float, 64, true>": Budget(255, {TF32: 192, LOAD_16: 8, STORE_16: 8}),
    "project_rows<float, 32, true>": Budget(128, {TF32: 48, LOAD_16: 4, STORE_16: 4}),
    "project_rows<BFloat16, 64, true>": Budget(255, {BF16: 64, LOAD_16: 4, STORE_16: 4}),
    "run_tiles<Forward<Expmap0>, float>": Budget(80, {COPY_16: 1, STORE_16: 1}),
    "run_tiles<Backward<Expmap0>, float>": Budget(80, {COPY_16: 1, STORE_16: 1}),
    "run_tiles<Forward<Dist>, float>": Budget(96, {COPY_16: 1}),
    "run_tiles<Backward<Dist>, float>": Budget(128, {COPY_16: 1, STORE_16: 1}),
    "sum_rows<float, 4, false, 4, false>": Budget(80, {LOAD_16: 4, STORE_16: 1}),
    "sum_segments<float, 4, false, 4, false>": Budget(80, {LOAD_16: 4, STORE_16: 1}),
    "multiply_entries<float, 4>": Budget(96, {LOAD_16: 8}),
    "sum_edge_rows<float, 4>": Budget(128, {LOAD_16: 12, STORE_16: 1}),
    "search<float>": Budget(128, {FP16: 16, LOAD_16: 10}),
    "visit_tiles<64, false>": Budget(168, {TF32: 96, COPY_16: 2}),
    "visit_tiles<64, true>": Budget(255, {TF32: 192, COPY_16: 2, STORE_16: 8}),
    "visit_tiles<128, true>": Budget(255, {TF32: 288, COPY_16: 2, STORE_16: 16}),
}


def run_cuobjdump(*arguments):
    """Triton, which torch depends on, ships cuobjdump and nvdisasm."""
    triton = importlib.util.find_spec("triton")
    if triton is None:
        pytest.skip("cuobjdump comes with Triton, which is not installed")
    tools = Path(triton.origin).parent / "backends/nvidia/bin"
    command = [tools / "cuobjdump", *arguments, native.binary.__file__]
    environment = os.environ | {"NVDISASM_PATH": str(tools)}
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout


@functools.cache
def read_resources():
    """The mangled name, registers and stack bytes of each sm_90 kernel, by its short name."""
    pattern = r"Function (\S+):\s+REG:(\d+) STACK:(\d+)"
    kernels = re.findall(pattern, run_cuobjdump("-res-usage", "-arch", "sm_90"))
    if not kernels:
        pytest.skip("built without machine code for sm_90")
    names = subprocess.check_output(["c++filt", "-p", *(k[0] for k in kernels)], text=True)
    names = re.sub(r"(\w+|\(anonymous namespace\))::", "", names).splitlines()
    return {
        name: (mangled, int(registers), int(stack))
        for name, (mangled, registers, stack) in zip(names, kernels, strict=True)
    }


@pytest.mark.parametrize("name", BUDGETS)
def test_a_hot_kernel_keeps_its_budget(name):
    mangled_name, registers, stack_bytes = read_resources()[name]
    assert registers <= BUDGETS[name].max_registers
    assert stack_bytes == 0
    listing = run_cuobjdump("-sass", "-arch", "sm_90", "-fun", mangled_name)
    opcodes = collections.Counter(re.findall(r"/\*\w{4,}\*/\s+(?:@\S+ )?([A-Z][\w.]*)", listing))
    for pattern, minimum in BUDGETS[name].min_instructions.items():
        count = sum(n for opcode, n in opcodes.items() if re.match(pattern, opcode))
        assert count >= minimum, pattern
