"""Runs and exports lose no data, expose none, and are verified when they are read."""

import json
import os
import shutil
import stat
import struct
import zipfile

import numpy as np
import pytest
import torch
from small_runs import (
    SAVED_RUNS,
    build_small_data,
    build_small_model,
    get_bits,
    interrupt_in,
    read_contents,
)

import hyperrec_kernels as hk
from hyperrec_kernels.cli import main, model_options
from hyperrec_kernels.runs import curves, manifest, storage
from hyperrec_kernels.training import loop

TRAIN = "train mf --dim 4 --epochs 1 --negatives 4 --min-steps 1"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """The working directory has `data.csv`, and the format-3 run `old`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(curves, "plot_curves", lambda run, file: storage.write_tensors(file, []))
    rows = (f"u{user},i{(user + 3 * step) % 30}" for user in range(20) for step in range(6))
    umask = os.umask(0o022)
    (tmp_path / "data.csv").write_text("\n".join(["user,item", *rows]))
    shutil.copytree(SAVED_RUNS / "format-3", "old", copy_function=shutil.copyfile)
    yield
    os.umask(umask)


@pytest.fixture
def hyperrec(capsys):
    def run_command(command):
        return main(command.split()), capsys.readouterr().err.splitlines()[-1]

    return run_command


@pytest.fixture(scope="module")
def data():
    return build_small_data()


def get_modes(path):
    files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
    return {stat.S_IMODE(file.stat().st_mode) for file in files if file.stat().st_size}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("kind", ["notes.txt", "plan.json", "a run", "a file", "a symlink"])
def test_a_partial_that_no_run_staged_is_kept(data, tmp_path, kind, overwrite):
    partial = tmp_path / "run" / ".partial"
    partial.parent.mkdir()
    if kind == "a run":
        shutil.copytree("old", partial)
    elif kind == "a file":
        partial.write_text("user data")
    elif kind == "a symlink":
        partial.symlink_to(tmp_path / "old")
    else:
        partial.mkdir()
        (partial / kind).write_text("user data")
    before = read_contents(tmp_path)
    with pytest.raises(FileExistsError, match=r"\.partial already exists and is not part of a run"):
        hk.fit(build_small_model(data), data, out="run", overwrite=overwrite)
    assert read_contents(tmp_path) == before


def test_a_file_put_among_the_staged_ones_is_kept(data, tmp_path):
    backup = tmp_path / "run" / ".partial" / "checkpoint.npz.backup"
    run = hk.fit(
        build_small_model(data), data, out="run", callback=lambda _: backup.write_text("user data")
    )
    assert backup.read_text() == "user data"
    assert get_bits(hk.load("run")) == get_bits(run)


def test_an_unfinished_run_of_format_2_resumes(data, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        hk.fit(build_small_model(data), data, out="run", callback=interrupt_in(2))
    staged = tmp_path / "run" / ".partial"
    record = json.loads((staged / "plan.json").read_text())
    record = {key: record[key] for key in ("model_name", "settings", "source")}
    (staged / "plan.json").write_text(json.dumps({"format_version": 2, **record}))
    for name in (".hyperrec", "pending"):
        (staged / name).unlink()
    hk.fit(build_small_model(data, initial_seed=1), data, out="run", resume=True)
    assert get_bits(hk.load("run")) == get_bits(hk.fit(build_small_model(data), data))
    assert not staged.exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "has no settings"), ("# comment\n", "has no settings"), ("lr = 0.1", "no --data")],
)
def test_a_config_without_data_cannot_replace_a_real_run(hyperrec, tmp_path, text, cause):
    (tmp_path / "best.toml").write_text(text)
    assert hyperrec(f"{TRAIN} --data data.csv --out shop")[0] == 0
    before = read_contents(tmp_path)
    status, message = hyperrec(f"{TRAIN} --config best.toml --out shop --overwrite")
    assert status == 1
    assert cause in message
    assert read_contents(tmp_path) == before


def test_a_synthetic_run_can_replace_another(hyperrec):
    for _ in range(2):
        assert hyperrec("train popular --out run --overwrite")[0] == 0


def test_resume_after_an_early_stop_does_not_report_the_earlier_run(hyperrec, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    command = f"{TRAIN} --data data.csv --out run --overwrite"
    assert hyperrec(command)[0] == 0
    assert hyperrec(f"{TRAIN} --data missing.csv --out run --overwrite")[0] == 1
    assert hyperrec("train --resume run")[0] == 0
    with monkeypatch.context() as patch:
        patch.setattr(model_options, "read_data", interrupt)
        assert hyperrec(f"{command} --seed 1")[0] == 130
    status, message = hyperrec("train --resume run")
    assert status == 1
    assert "stopped before saving anything" in message
    assert hk.load("run").settings["training"]["seed"] == 0
    assert hyperrec(f"{command} --seed 1 --resume")[0] == 0
    assert hk.load("run").settings["training"]["seed"] == 1
    assert hyperrec("train --resume run")[0] == 0


@pytest.fixture
def diverge_in(monkeypatch):
    """Set the weights to NaN in the given epoch, counted over training and refit."""

    def patch(epoch):
        train_epoch, losses = loop.train_epoch, []

        def diverge(model, *arguments):
            losses.append(train_epoch(model, *arguments))
            if len(losses) < epoch:
                return losses[-1]
            next(model.parameters()).data.fill_(torch.nan)
            return torch.nan

        monkeypatch.setattr(loop, "train_epoch", diverge)

    return patch


@pytest.mark.parametrize("out", [None, "run"])
@pytest.mark.parametrize(
    ("epochs", "message"), [(5, "training diverged in epoch 3"), (2, "refit diverged in epoch 1")]
)
def test_divergence_keeps_the_best_epoch_and_still_raises(data, diverge_in, out, epochs, message):
    expected = hk.fit(build_small_model(data, epochs=2), data)
    diverge_in(3)
    for _ in range(2 if out else 1):  # the second call finds it finished
        model = build_small_model(data, epochs=epochs, refit=True)
        with pytest.raises(hk.DivergenceError, match=message) as caught:
            hk.fit(model, data, out=out, resume=bool(out))
        assert get_bits(caught.value.run) == get_bits(expected)
        assert torch.equal(model()[1], expected.items)
    if out:
        assert get_bits(hk.load(out)) == get_bits(expected)


def test_a_diverged_run_is_saved_separately_from_the_run_that_it_was_to_replace(
    hyperrec, diverge_in, tmp_path
):
    before = read_contents(tmp_path / "old")
    diverge_in(2)
    status, message = hyperrec(f"{TRAIN} --epochs 3 --data data.csv --out old --overwrite")
    (saved,) = (tmp_path / "old").glob("diverged-*")
    assert status == 1
    assert f"saved in old/{saved.name}" in message
    assert hk.load(saved).best_epoch == 1
    assert read_contents(tmp_path / "old") == before | read_contents(saved)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644], ids=oct)
def test_a_run_and_its_export_inherit_the_mode_of_the_input(hyperrec, tmp_path, mode):
    os.chmod("data.csv", mode)
    dataset = hk.Dataset.from_files("data.csv")
    model = hk.models.MF(dataset.train, hk.models.MF.recipes["default"].but(dim=4, epochs=2))
    with pytest.raises(KeyboardInterrupt):
        hk.fit(model, dataset, out="run", callback=interrupt_in(2))
    assert get_modes(tmp_path / "run") <= {0o600, mode}
    assert hyperrec("train --resume run")[0] == 0
    assert hyperrec("export run --out vectors.npz")[0] == 0
    assert get_modes(tmp_path / "run") == get_modes(tmp_path / "vectors.npz") == {mode}


def test_an_input_in_a_private_directory_gives_a_private_run(hyperrec, tmp_path):
    os.mkdir("private", 0o700)
    shutil.copy("data.csv", "private")
    assert hyperrec("train popular --data private/data.csv --out run")[0] == 0
    assert get_modes(tmp_path / "run") == {0o600}


@pytest.mark.parametrize("can_chown", [False, True])
def test_group_access_goes_only_to_the_group_of_the_source(tmp_path, monkeypatch, can_chown):
    group_ids = []

    def chown(path, user_id, group_id):
        if not can_chown:
            raise PermissionError
        group_ids.append(group_id)

    os.chmod("data.csv", 0o640)
    monkeypatch.setattr(os, "chown", chown)
    storage.write_json(tmp_path / "out.json", {}, ["data.csv"])
    assert get_modes(tmp_path / "out.json") == {0o640 if can_chown else 0o600}
    assert group_ids == [os.stat("data.csv").st_gid] * can_chown


def test_overwriting_keeps_a_private_run_and_export_private(hyperrec, tmp_path):
    assert hyperrec("export old --out vectors.npz")[0] == 0
    os.chmod("vectors.npz", 0o600)
    assert hyperrec("export old --out vectors.npz --overwrite")[0] == 0
    os.chmod("old/data.npz", 0o600)
    assert hyperrec(f"{TRAIN} --data data.csv --out old --overwrite")[0] == 0
    assert get_modes(tmp_path / "old") == get_modes(tmp_path / "vectors.npz") == {0o600}


@pytest.mark.parametrize("has_hard_links", [False, True])
@pytest.mark.parametrize("overwrite", [False, True])
def test_overlapping_exports_leave_the_file_of_one_that_succeeded(
    tmp_path, monkeypatch, overwrite, has_hard_links
):
    outer, inner = hk.load("old"), hk.load(SAVED_RUNS / "format-1")
    write_archive = storage.write_archive

    def write_then_export(stream, arrays):
        write_archive(stream, arrays)
        monkeypatch.setattr(storage, "write_archive", write_archive)
        inner.export("out/vectors.npz")

    def refuse_link(*_):
        raise PermissionError

    monkeypatch.setattr(storage, "write_archive", write_then_export)
    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse_link)
    if overwrite:
        outer.export("out/vectors.npz", overwrite=True)
    else:
        with pytest.raises(FileExistsError):
            outer.export("out/vectors.npz")
    assert os.listdir("out") == ["vectors.npz"]
    with np.load("out/vectors.npz") as export:
        assert export["user_ids"].tolist() == (outer if overwrite else inner).data.user_ids


def test_one_long_id_does_not_inflate_an_archive(tmp_path):
    ids = ["é" * 2000, *map(str, range(2000))]
    with open("ids.npz", "wb") as stream:
        storage.write_archive(stream, [("ids", ids)])
    assert os.path.getsize("ids.npz") < 100_000
    with np.load("ids.npz") as archive:
        assert archive["ids"].tolist() == ids


def test_arrays_can_be_memory_mapped(data, tmp_path):
    run, file = hk.fit(build_small_model(data), data, out="run"), tmp_path / "run" / "tables.npz"
    with zipfile.ZipFile(file) as archive, file.open("rb") as stream:
        for name in ("users", "items"):
            stream.seek(archive.getinfo(f"{name}.npy").header_offset + 26)
            stream.seek(sum(struct.unpack("<HH", stream.read(4))), os.SEEK_CUR)
            np.lib.format.read_magic(stream)
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
            assert stream.tell() % storage.ALIGNMENT == 0
            mapped = np.memmap(file, dtype, "r", stream.tell(), shape)
            assert np.array_equal(mapped, getattr(run, name).cpu())


def flip_bits(file, count):
    """Flip one bit of `file` at a time, at seeded offsets."""
    original = file.read_bytes()
    for bit in torch.randint(8 * len(original), (count,), device="cpu").tolist():
        content = bytearray(original)
        content[bit // 8] ^= 1 << bit % 8
        file.write_bytes(content)
        yield content


@pytest.mark.parametrize("name", manifest.RUN_FILES)
def test_a_flipped_bit_or_a_file_of_another_run_is_refused(data, tmp_path, name):
    file = tmp_path / "old" / name
    for _ in flip_bits(file, 5):
        with pytest.raises(ValueError, match=f"{name} is damaged"):
            hk.load("old")
    assert main([*TRAIN.split(), "--data", "data.csv", "--out", "other"]) == 0
    shutil.copyfile(f"other/{name}", file)
    with pytest.raises(ValueError, match=f"{name} is damaged, or belongs to another run"):
        hk.load("old")


@pytest.mark.parametrize(
    ("version", "name"), [(3, "run.json"), (1, "tables.npz"), (2, "data.npz"), (2, "data.json")]
)
def test_a_flipped_bit_is_refused_unless_it_changes_nothing(tmp_path, version, name):
    def describe(run):
        tensors = [run.users, run.items, *run.weights.values()]
        return [x.tolist() for x in tensors], run.settings, run.history, run.split_hash

    directory = shutil.copytree(SAVED_RUNS / f"format-{version}", tmp_path / "run")
    expected, messages = describe(hk.load(directory)), []
    for _ in flip_bits(directory / name, 100):
        try:
            run = hk.load(directory)
        except ValueError as error:
            messages.append(str(error))
        else:
            assert describe(run) == expected
    assert len(messages) > 50
    assert all("is damaged" in message for message in messages)


def test_a_lowered_format_version_does_not_skip_the_checksums(tmp_path):
    file = tmp_path / "old" / "run.json"
    file.write_text(file.read_text().replace('"format_version": 3', '"format_version": 1'))
    with pytest.raises(ValueError, match="does not match its checksum"):
        hk.load("old")


def test_later_additions_are_ignored_unless_they_are_required(data, tmp_path):
    directory, expected = tmp_path / "old", get_bits(hk.load("old"))
    record = json.loads((directory / "run.json").read_text()) | {"new_key": 1}
    storage.write_tensors(directory / "neighbors.npz", [("rows", torch.arange(3))])
    values = storage.read_file(directory / "data.json")
    storage.write_json(directory / "data.json", values | {"new_field": 1})
    names = [*record["files"], "neighbors.npz"]
    manifest.write_manifest(
        directory / "run.json", record | {"required_features": ["x"]}, names, []
    )
    with pytest.raises(ValueError, match=r"needs x.*upgrade"):
        hk.load(directory)
    manifest.write_manifest(directory / "run.json", record, names, [])
    assert get_bits(hk.load(directory)) == expected
    hk.fit(build_small_model(data), data, out=directory, overwrite=True)
    assert not {"neighbors.npz", manifest.WEIGHTS_BEFORE_REFIT} & set(os.listdir(directory))


@pytest.mark.parametrize(("content", "is_only_file"), [("", True), ("", False), ('{"form', False)])
def test_overwrite_replaces_a_damaged_manifest(data, tmp_path, content, is_only_file):
    directory = tmp_path / ("empty" if is_only_file else "old")
    directory.mkdir(exist_ok=True)
    (directory / "run.json").write_text(content)
    with pytest.raises(FileExistsError, match="overwrite it"):
        hk.fit(build_small_model(data), data, out=directory)
    run = hk.fit(build_small_model(data), data, out=directory, overwrite=True)
    assert get_bits(hk.load(directory)) == get_bits(run)
