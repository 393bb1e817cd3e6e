"""The emulator runs a correct kernel correctly and notices each planted bug."""

import emulator
import pytest
import torch

from hyperrec_kernels._core import native

# In the order of emulator/planted.cpp.
MISSING_BARRIERS = ["no barrier after write", "no barrier before reuse", "no warp barrier"]
SILENT = ["unwritten read", "no wait for a copy"]
REPORTED = [
    "a block's warps diverged",
    "a warp's lanes diverged",
    "misaligned address",
    "write past the end of shared memory",
    "more shared memory than was launched",
    "outside CUDA's limits",
]
BUGS = [None, *MISSING_BARRIERS, *SILENT, *REPORTED]
RACES = {
    None: None,
    "no atomic": "follows a (read|write) by another lane",
    "read beside an atomic": "an atomic operation by .* follows a read by another lane",
    "write between blocks": "a write by .* follows a write by another block",
    "read between blocks": "a write by .* follows a read by another block",
}
needs_race_detector = pytest.mark.skipif(emulator.SANITIZED, reason="ASan excludes the detector")


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    monkeypatch.setitem(native.backends, "cpu", native.Backend(emulator.load(), "cuda"))


def is_result_correct(bug, seed):
    emulator.seed(seed)
    values, out = torch.arange(128.0), torch.zeros(128)
    native.launch_kernel("planted", values, values=values, out=out, bug=BUGS.index(bug))
    return torch.equal(out, values.view(2, 32, 2).flip(1).flatten())


def test_a_correct_kernel_is_right_in_every_order():
    assert all(is_result_correct(None, seed) for seed in range(50))


@pytest.mark.parametrize("bug", SILENT)
def test_a_stale_read_gives_a_wrong_result_in_every_order(bug):
    assert not any(is_result_correct(bug, seed) for seed in range(50))


@pytest.mark.parametrize("bug", REPORTED)
def test_a_fault_is_reported_and_the_next_launch_works(bug):
    with pytest.raises(RuntimeError, match=bug):
        is_result_correct(bug, 0)
    assert is_result_correct(None, 0)


@needs_race_detector
@pytest.mark.parametrize("bug", MISSING_BARRIERS)
def test_a_missing_barrier_is_a_race_in_every_order(bug):
    for seed in range(5):
        with pytest.raises(RuntimeError, match="data race in shared memory"):
            is_result_correct(bug, seed)


def count_threads(race, seed):
    emulator.seed(seed)
    total, block_totals = torch.zeros(1, dtype=torch.int32), torch.zeros(3, dtype=torch.int32)
    outputs = {
        "total": total,
        "visits": torch.zeros(128, dtype=torch.uint8),
        "block_totals": block_totals,
    }
    native.launch_kernel("planted_race", total, **outputs, race=list(RACES).index(race))
    return {name: x.tolist() for name, x in outputs.items()}


@needs_race_detector
@pytest.mark.parametrize("race", list(RACES)[1:])
def test_a_race_in_global_memory_is_reported_with_its_line(race):
    for seed in range(5):
        with pytest.raises(
            RuntimeError, match=rf"(?s)global memory.*{RACES[race]}.*planted\.cpp:\d"
        ):
            count_threads(race, seed)
        expected = {"total": [128], "visits": [1] * 128, "block_totals": [64, 64, 1]}
        assert count_threads(None, seed) == expected
