"""Sharded training on CPU ranks over loopback, against one process."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

import pytest
import sharded_runs
import torch
from support import assert_near

import hyperrec_kernels as hk
from hyperrec_kernels.cli import main
from hyperrec_kernels.distributed import ProcessGroup, use_process_group
from hyperrec_kernels.runs import curves, storage
from hyperrec_kernels.runs.devices import resolve_device


def start_torchrun(world_size, *arguments):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, *launcher, "--nproc-per-node", str(world_size), *map(str, arguments)]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | environment, **pipes)


def wait_for_output(process):
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return out, err


@pytest.fixture(scope="module")
def run_directories(tmp_path_factory):
    """Runs by one, two and three ranks, and runs that change their number of ranks midway."""
    root = tmp_path_factory.mktemp("ranks")

    def train_in_one_process(directory, stop_epoch=None):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(curves, "plot_curves", lambda *_: None)
            for name in sharded_runs.RUNS:
                sharded_runs.train_run(root / directory, name, stop_epoch)

    train_in_one_process("1")
    train_in_one_process("1 then 3", 2)
    script = sharded_runs.__file__
    wait_for_output(start_torchrun(3, script, root / "3", root / "1 then 3", root / "3 then 2"))
    shutil.copytree(root / "3 then 2", root / "3 then 1")
    wait_for_output(start_torchrun(2, script, root / "2", root / "3 then 2"))
    train_in_one_process("3 then 1")
    return root


@pytest.mark.parametrize(
    ("world_sizes", "name"),
    [
        *product(["2", "3", "1 then 3", "3 then 2", "3 then 1"], sharded_runs.RUNS),
        *product(["2/fixed shapes", "3/fixed shapes"], sharded_runs.FIXED_SHAPE_RUNS),
    ],
)
def test_ranks_train_what_one_process_trains(run_directories, world_sizes, name):
    actual, expected = (
        hk.load(run_directories / case / name, device="cpu") for case in (world_sizes, "1")
    )
    records = (run.history + run.refit_history for run in (actual, expected))
    for actual_record, expected_record in zip(*records, strict=True):
        assert actual_record | {"seconds": 0} == pytest.approx(
            expected_record | {"seconds": 0}, rel=1e-9
        )
    assert actual.weights.keys() == expected.weights.keys()
    for key, expected_weight in expected.weights.items():
        assert_near(actual.weights[key], expected_weight, 1e-8)
    assert_near(actual.users, expected.users, 1e-8)
    saved = storage.read_file(run_directories / world_sizes / name / "metrics.json")
    for split, metrics in expected.metrics.items():
        assert saved[split] == pytest.approx(metrics, rel=1e-9)
    assert [row.item for row in actual.recommend("0")] == [
        row.item for row in expected.recommend("0")
    ]


@pytest.mark.parametrize("name", ["sht weighted", "hmgcn weighted"])
def test_ranks_calibrate_as_one_process(run_directories, name):
    actual, expected = (hk.load(run_directories / case / name, device="cpu") for case in "21")
    assert expected.weights["base_popularity"] not in (pytest.approx(1.2), 0.5)
    assert_near(actual.items, expected.items, 1e-8)
    assert actual.recency == expected.recency
    for field in ("weight", "friend_weight", "popularity_weight", "rarity_weight"):
        assert getattr(actual.reranking, field, None) == getattr(expected.reranking, field, None)


def test_several_ranks_write_the_checkpoint_of_one_process(run_directories, tmp_path):
    sharded_runs.train_run(tmp_path, "sht", 2)
    actual, expected = (
        storage.read_file(root / "sht" / ".partial" / "checkpoint.npz")
        for root in (run_directories / "3" / "interrupted", tmp_path)
    )
    assert actual.keys() == expected.keys()
    for key in expected.keys() - {"history/json"}:
        torch.testing.assert_close(actual[key], expected[key])


def test_each_rank_takes_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with use_process_group(ProcessGroup(1, 3)):
        monkeypatch.setenv("LOCAL_RANK", "1")
        assert resolve_device("cuda:0") == torch.device("cuda")
        monkeypatch.setenv("LOCAL_RANK", "2")
        with pytest.raises(ValueError, match="each rank needs a GPU of its own"):
            resolve_device("cuda")


def test_only_train_runs_under_torchrun(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    assert main(["info"]) == 1
    assert "only train uses several ranks" in capsys.readouterr().err


def test_a_killed_rank_ends_the_job_which_then_resumes(tmp_path):
    flags = shlex.split("train hmgcn --dim 4 --negatives 2 --epochs 4 --patience 4 --device cpu")
    flags.append("--no-refit")
    process = start_torchrun(2, "-m", "hyperrec_kernels", *flags, "--out", tmp_path / "run")
    while not (tmp_path / "run/.partial/checkpoint.npz").exists():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.01)
    workers = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    os.kill(int(workers[-1]), signal.SIGKILL)
    process.communicate(timeout=120)
    assert process.returncode != 0

    out, err = wait_for_output(
        start_torchrun(2, "-m", "hyperrec_kernels", "train", "--resume", tmp_path / "run")
    )
    assert (out.count("valid mrr"), err.count("resuming on cpu × 2 ranks")) == (1, 1)
    assert main([*flags, "--out", str(tmp_path / "single")]) == 0
    actual, expected = (hk.load(tmp_path / name) for name in ("run", "single"))
    losses = (
        torch.tensor([record["loss"] for record in run.history]) for run in (actual, expected)
    )
    assert_near(*losses)
