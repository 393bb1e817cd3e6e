import json
import os
import shutil
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from small_runs import (
    SAVED_RUNS,
    build_small_data,
    build_small_model,
    build_small_sht,
    get_bits,
    interrupt_in,
    read_contents,
    set_sigint_handler,
    simulate_full_disk,
)

import hyperrec_kernels as hk
from hyperrec_kernels.cli import main
from hyperrec_kernels.runs import atomic, checkpoints, curves, manifest
from hyperrec_kernels.runs.directory import RunDirectory
from hyperrec_kernels.runs.staging import StagingDirectory

# Format 1 stored no hash. This is the one that the release of format 2 computes for the fixture.
FORMAT_1_SPLIT_HASH = "778ba83974558244ca29285475947c8050368c4d99b4ad1842e6e31bbc55a445"


@pytest.fixture(scope="module")
def data():
    return build_small_data()


@pytest.fixture
def skip_plots(monkeypatch):
    monkeypatch.setattr(curves, "plot_curves", lambda run, file: file.touch())


@pytest.fixture
def checkpoint_every_epoch(monkeypatch):
    monkeypatch.setattr(checkpoints, "_INTERVAL_PER_WRITE_TIME", 0)


@pytest.fixture
def old_run(tmp_path):
    return shutil.copytree(SAVED_RUNS / "format-1", tmp_path / "run")


def assert_only_listed_files(directory):
    listed = json.loads((directory / "run.json").read_text())["files"]
    assert set(os.listdir(directory)) == {*listed, "run.json"}


def test_a_saved_run_loads_completely(data, tmp_path):
    directory = tmp_path / "a" / "run"
    run = hk.fit(build_small_model(data), data, out=directory)
    loaded = hk.load(directory)
    assert get_bits(loaded) == get_bits(run)
    assert (loaded.history, loaded.settings) == (run.history, run.settings)
    assert (loaded.data.user_ids, loaded.data.item_ids) == (data.user_ids, data.item_ids)
    assert_only_listed_files(directory)
    assert json.loads((directory / "metrics.json").read_text()) == run.evaluate()
    assert json.loads((directory / "run.json").read_text())["split_hash"] == loaded.split_hash
    assert (directory / "curves.png").read_bytes().startswith(b"\x89PNG")
    rebuilt = build_small_model(loaded.data, initial_seed=1).to(run.items.device)
    rebuilt.load_state_dict(loaded.weights)
    assert torch.equal(rebuilt()[1], run.items)


@pytest.mark.parametrize("version", range(1, manifest.FORMAT_VERSION + 1))
def test_a_directory_of_each_format_opens_serves_and_exports(version, tmp_path):
    directory = SAVED_RUNS / f"format-{version}"
    run, record = hk.load(directory), json.loads((directory / "run.json").read_text())
    assert record["format_version"] == version
    assert run.history == record["history"]
    assert (run.before_refit is not None) == run.settings["training"]["refit"] == (version > 1)
    with np.load(directory / "tables.npz") as tables, np.load(directory / "weights.npz") as weights:
        assert run.users.tolist() == tables["users"].tolist()
        assert run.items.tolist() == tables["items"].tolist()
        assert sorted(x.tobytes() for x in weights.values()) == sorted(
            x.numpy(force=True).tobytes() for x in run.weights.values()
        )
    with np.load(directory / "data.npz") as arrays:
        for name in ("train", "valid", "test", "social"):
            matrix = getattr(run.data, name)
            assert matrix.crow_indices().tolist() == arrays[f"{name}.offsets"].tolist()
            assert matrix.col_indices().tolist() == arrays[f"{name}.columns"].tolist()
    ids = json.loads((directory / "data.json").read_text())
    assert (run.data.user_ids, run.data.item_ids) == (ids["user_ids"], ids["item_ids"])
    assert run.best_epoch == record["best_epoch"]
    assert run.split_hash == (FORMAT_1_SPLIT_HASH if version == 1 else record["split_hash"])
    for part, saved in json.loads((directory / "metrics.json").read_text()).items():
        assert {name: run.metrics[part][name] for name in saved} == pytest.approx(saved)
    torch.testing.assert_close(run.model(), (run.users, run.items))
    run.export(tmp_path / "vectors.npz")
    with np.load(tmp_path / "vectors.npz") as export:
        scores = export["items"] @ export["users"][0]
        scores[export["seen_items"][: export["seen_offsets"][1]]] = -np.inf
        best = export["item_ids"][np.argsort(-scores)[:5]].tolist()
    assert [row.item for row in run.recommend("0", 5, rerank=False)] == best
    assert ("test_without_reranking" in run.metrics) == (version > 2)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tables.npz", b"PK", "tables.npz is damaged"),
        (
            "tables.npz",
            (SAVED_RUNS / "format-2" / "tables.npz").read_bytes,
            "belong to different runs",
        ),
        ("data.json", b"{", "data.json is damaged"),
        ("data.json", b"{}", "is damaged"),
        ("run.json", b"[]", "is damaged"),
        ("run.json", b'{"format_version": 1}', "is damaged"),
        ("run.json", b'{"format_version": 99}', "format version 99.*upgrade"),
    ],
)
def test_a_damaged_or_newer_run_is_refused(old_run, file, content, message):
    (old_run / file).write_bytes(content() if callable(content) else content)
    with pytest.raises(ValueError, match=message):
        hk.load(old_run)


@pytest.mark.parametrize("open_count", range(1, 9))
def test_loading_during_an_overwrite_gives_one_complete_run(
    data, tmp_path, monkeypatch, skip_plots, open_count
):
    expected = [get_bits(hk.fit(build_small_model(data, epochs=1), data, out=tmp_path))]
    opened, open_path = [], Path.open

    def open_then_overwrite(*arguments, **keywords):
        stream = open_path(*arguments, **keywords)
        opened.append(stream.name)
        if len(opened) == open_count:
            model = build_small_model(data, epochs=1, seed=1)
            expected.append(get_bits(hk.fit(model, data, out=tmp_path, overwrite=True)))
        return stream

    monkeypatch.setattr(Path, "open", open_then_overwrite)
    assert get_bits(hk.load(tmp_path)) in expected
    assert len(expected) == 2


@pytest.mark.parametrize("open_count", range(1, 9))
def test_loading_while_committed_files_move_gives_the_new_run(
    data, old_run, monkeypatch, skip_plots, open_count
):
    with monkeypatch.context() as patch:
        patch.setattr(StagingDirectory, "move_files", lambda *_: None)
        expected = hk.fit(build_small_model(data, epochs=1), data, out=old_run, overwrite=True)
    opened, open_path = [], Path.open

    def move_then_open(*arguments, **keywords):
        opened.append(arguments[0])
        if len(opened) == open_count:
            RunDirectory(old_run)._publish()
        return open_path(*arguments, **keywords)

    monkeypatch.setattr(Path, "open", move_then_open)
    assert get_bits(hk.load(old_run)) == get_bits(expected)
    assert_only_listed_files(old_run)


def test_overwriting_must_be_asked_for_and_keeps_other_files(data, old_run, skip_plots):
    (old_run / "notes.txt").write_text("user data")
    before = read_contents(old_run)
    with pytest.raises(FileExistsError, match="holds a finished run"):
        hk.fit(build_small_model(data), data, out=old_run)
    with pytest.raises(hk.DivergenceError):
        hk.fit(build_small_model(data, lr=1e9), data, out=old_run, overwrite=True)
    assert read_contents(old_run) == before
    run = hk.fit(build_small_model(data), data, out=old_run, overwrite=True)
    assert get_bits(hk.load(old_run)) == get_bits(run)
    assert (old_run / "notes.txt").read_text() == "user data"


@pytest.mark.parametrize("name", ["data.json", "run.json", "curves.png"])
def test_a_file_that_only_has_the_name_of_a_runs_is_never_replaced(data, tmp_path, name):
    if name == "curves.png":  # which format 1 did not write
        shutil.copytree(SAVED_RUNS / "format-1", tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text('{"user data": 1}')
    before = read_contents(tmp_path)
    with pytest.raises((FileExistsError, ValueError), match=r"not part of a run|damaged"):
        hk.fit(build_small_model(data), data, out=tmp_path, overwrite=True)
    assert read_contents(tmp_path) == before


def test_two_runs_cannot_write_to_one_directory(data, tmp_path, skip_plots):
    def fit_concurrently(_):
        with pytest.raises(FileExistsError, match="another run is writing"):
            hk.fit(build_small_model(data), data, out=tmp_path, overwrite=True)

    run = hk.fit(build_small_model(data, epochs=1), data, out=tmp_path, callback=fit_concurrently)
    assert get_bits(hk.load(tmp_path)) == get_bits(run)


def test_an_unfinished_run_resumes_only_with_the_same_inputs(
    data, tmp_path, checkpoint_every_epoch, skip_plots
):
    with pytest.raises(KeyboardInterrupt):
        hk.fit(build_small_model(data), data, out=tmp_path, callback=interrupt_in(3))
    before, other = read_contents(tmp_path), build_small_data(seed=1)
    with pytest.raises(FileNotFoundError, match=r"not a finished run.*--resume"):
        hk.load(tmp_path)
    with pytest.raises(FileExistsError, match=r"unfinished run.*--resume"):
        hk.fit(build_small_model(data), data, out=tmp_path)
    with pytest.raises(ValueError, match="points was False, now True; epochs was 3, now 4"):
        hk.fit(build_small_model(data, points=True, epochs=4), data, out=tmp_path, resume=True)
    with pytest.raises(ValueError, match="the data differ in train, valid, test"):
        hk.fit(build_small_model(other), other, out=tmp_path, resume=True)
    assert read_contents(tmp_path) == before

    records, expected = [], get_bits(hk.fit(build_small_model(data), data))
    for _ in range(2):  # the second time it is finished
        model = build_small_model(data, initial_seed=1)
        run = hk.fit(model, data, out=tmp_path, resume=True, callback=records.append)
        assert get_bits(run) == expected
        assert torch.equal(model()[1], run.items)
        assert [record["epoch"] for record in records] == [3]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_kill_between_any_two_file_operations_loses_nothing(
    data, tmp_path, monkeypatch, checkpoint_every_epoch, skip_plots, overwrite
):
    directory, states = tmp_path / "run", []
    if overwrite:
        old = get_bits(hk.load(shutil.copytree(SAVED_RUNS / "format-1", directory)))
    settings = {"epochs": 3, "patience": 1, "lr_decay": 0.8, "points": overwrite, "refit": True}

    def copy_first(operation):
        def spy(*arguments, **keywords):
            if not states or read_contents(directory) != states[-1][1]:
                states.append(
                    (
                        shutil.copytree(directory, tmp_path / str(len(states))),
                        read_contents(directory),
                    )
                )
            return operation(*arguments, **keywords)

        return spy

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(os, name, copy_first(getattr(os, name)))
        new = get_bits(
            hk.fit(build_small_model(data, **settings), data, out=directory, overwrite=overwrite)
        )
    assert any((state / ".partial" / "refit-checkpoint.npz").exists() for state, _ in states)
    for state, _ in states:
        if overwrite:
            assert get_bits(hk.load(state)) in (old, new)
        started = (state / ".partial" / "plan.json").exists() and not overwrite
        model = build_small_model(data, **settings, initial_seed=int(started))
        hk.fit(model, data, out=state, resume=True, overwrite=overwrite)
        assert get_bits(hk.load(state)) == new
        assert_only_listed_files(state)


def test_a_sharded_checkpoint_of_format_2_is_retrained_and_removed(data, tmp_path, skip_plots):
    with pytest.raises(KeyboardInterrupt):
        hk.fit(build_small_model(data), data, out=tmp_path, callback=interrupt_in(1))
    shard_directory = tmp_path / ".partial" / "checkpoint.npz.000000002"
    shard_directory.mkdir()
    (shard_directory / ".metadata").touch()
    run = hk.fit(build_small_model(data, initial_seed=1), data, out=tmp_path, resume=True)
    assert get_bits(run) == get_bits(hk.fit(build_small_model(data), data))
    assert_only_listed_files(tmp_path)


def test_slow_checkpoints_are_written_less_often(data, tmp_path, monkeypatch, skip_plots):
    now, epochs, saved = [0.0], [], []

    def epoch(record):
        epochs.append(record["epoch"])
        now[0] += 20

    def write(file, content):
        saved.append(epochs[-1])
        now[0] += 1

    monkeypatch.setattr(checkpoints, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(checkpoints, "storage", types.SimpleNamespace(write_tensors=write))
    hk.fit(build_small_model(data, epochs=8), data, out=tmp_path, callback=epoch)
    assert saved == [1, 4, 7, 8]


@pytest.fixture(scope="module")
def command(data, tmp_path_factory):
    """The arguments of a run of about a second, without its directory, and that run's bits."""
    directory = tmp_path_factory.mktemp("uninterrupted")
    pairs = data.train.to_sparse_coo().indices().T.tolist()
    (directory / "data.csv").write_text("\n".join(["user,item", *(f"{u},{i}" for u, i in pairs)]))
    flags = "--dim 8 --num-hyperedges 8 --min-steps 4 --epochs 20 --patience 20 --out"
    arguments = ["train", "sht", "--data", str(directory / "data.csv"), *flags.split()]
    assert main([*arguments, str(directory / "run")]) == 0
    return arguments, get_bits(hk.load(directory / "run"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_a_stopped_command_resumes_from_only_its_directory(command, tmp_path, signal_number):
    arguments, expected = command
    with set_sigint_handler():
        start = [sys.executable, "-m", "hyperrec_kernels", *arguments, tmp_path]
        process = subprocess.Popen(start, stderr=subprocess.PIPE, text=True)
    while process.poll() is None and not (tmp_path / ".partial" / "checkpoint.npz").exists():
        time.sleep(0.002)
    process.send_signal(signal_number)
    stderr = process.communicate()[1]
    assert process.returncode == (130 if signal_number == signal.SIGINT else -signal_number)
    assert "Traceback" not in stderr
    if signal_number == signal.SIGINT:
        assert stderr.endswith(f"interrupted; resume with `hyperrec train --resume {tmp_path}`\n")
    assert main(["train", "--resume", str(tmp_path)]) == 0
    assert get_bits(hk.load(tmp_path)) == expected


@pytest.mark.parametrize("file", ["data.npz", "refit-checkpoint.npz", "tables.npz"])
def test_a_full_disk_is_one_line_and_the_same_command_resumes(
    command, tmp_path, capsys, skip_plots, file
):
    arguments, expected = command
    with simulate_full_disk(file):
        assert main([*arguments, str(tmp_path)]) == 1
    assert file in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.rglob(f"{atomic.TEMPORARY_PREFIX}*"))
    assert main([*arguments, str(tmp_path), "--resume"]) == 0
    assert get_bits(hk.load(tmp_path)) == expected


@pytest.mark.parametrize("refit", [False, True])
def test_a_saved_run_rebuilds_its_model(tmp_path, refit):
    data = build_small_data()
    model = build_small_sht(data, refit=refit, heat=2.5, cooling=0.95)
    estimate = model.temperature
    hk.fit(model, data, out=tmp_path)
    run = hk.load(tmp_path)
    assert all(map(torch.equal, run.model(), (run.users, run.items)))
    assert run.model.temperature == pytest.approx(estimate * 2.5 * 0.95 ** (run.best_epoch - 1))


@pytest.mark.parametrize("refit", [False, True])
def test_a_finished_run_gives_its_model_the_best_epochs_state(tmp_path, refit):
    data = build_small_data()
    trained, again = build_small_sht(data, refit=refit), build_small_sht(data, refit=refit)
    hk.fit(trained, data, out=tmp_path)
    hk.fit(again, data, out=tmp_path, resume=True)
    assert again.temperature == trained.temperature
    assert all(map(torch.equal, again(), trained()))
    assert main(["train", "--resume", str(tmp_path), "--device", "cuda:99"]) == 1
    assert main(["train", "--resume", str(tmp_path), "--device", "cpu"]) == 0
    with pytest.raises(FileExistsError, match="part of a run"):
        hk.load(tmp_path).export(tmp_path / "tables.npz", overwrite=True)
    with pytest.raises(ValueError, match="cannot hold bfloat16"):
        hk.fit(again.bfloat16(), data, out=tmp_path / "other")
