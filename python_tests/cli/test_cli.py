import csv
import importlib
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from small_runs import SAVED_RUNS, get_bits, set_sigint_handler

import hyperrec_kernels as hk
from hyperrec_kernels._core import native
from hyperrec_kernels.cli import COMMANDS, info, interrupts, main


@pytest.fixture
def hyperrec(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command):
        return main(command.split()), *capsys.readouterr()

    return run


@pytest.fixture
def files(tmp_path):
    rows = (f"u{user},i{(user + 3 * step) % 30}" for user in range(40) for step in range(6))
    (tmp_path / "ratings.csv").write_text("\n".join(["user,item", *rows]))
    (tmp_path / "trust.csv").write_text("source,target\nu0,u3\nu3,u6\nu6,u0\nu3,u0\n")
    shutil.copytree(SAVED_RUNS / "format-2", tmp_path / "run")


def parse_csv(stdout):
    return list(csv.reader(io.StringIO(stdout, newline="")))


@pytest.mark.parametrize("model", ["sht", "hmgcn"])
def test_train_on_the_built_in_data_and_evaluate(hyperrec, tmp_path, model):
    status, table, stderr = hyperrec(f"train {model} --epochs 1 --dim 8 --no-refit")
    assert status == 0
    assert "synthetic" in stderr
    assert "1/1" in stderr
    (directory,) = (tmp_path / "runs").iterdir()
    metrics = json.loads((directory / "metrics.json").read_text())
    measures = "recall", "ndcg", "precision", "hit_rate", "mrr", "coverage"
    names = {f"{name}@{k}" for name in measures for k in (5, 10, 20, 40, 50)}
    assert {part: set(actual) for part, actual in metrics.items()} == {
        "valid": names,
        "test": names,
        "valid_without_reranking": names,
        "test_without_reranking": names,
    }
    assert hyperrec(f"evaluate {directory}")[1] == table
    assert json.loads(hyperrec(f"evaluate {directory} --json")[1]) == metrics


def test_the_seed_flag_gives_the_run_of_the_same_seed_in_python(hyperrec, files):
    assert hyperrec("train mf --data ratings.csv --dim 4 --epochs 1 --seed 5 --out here")[0] == 0
    config = hk.models.MF.recipes["default"].but(dim=4, epochs=1)
    expected = hk.fit(hk.models.MF, hk.Dataset.from_files("ratings.csv", seed=5), config)
    assert get_bits(hk.load("here")) == get_bits(expected)
    assert hk.load("here").data.seed == 5


@pytest.mark.parametrize("test_flag", ["", "--test test.csv"])
def test_split_none_fits_once_on_every_row(hyperrec, files, test_flag):
    Path("test.csv").write_text("user,item\nu0,i18\nu1,i2\n")
    flags = f"mf --data ratings.csv --split none --dim 4 --epochs 3 --patience 1 {test_flag}"
    status, table, stderr = hyperrec(f"train {flags} --out here")
    assert status == 0, stderr
    run = hk.load("here")
    assert len(run.trained_on.values()) == 240
    assert ([record["epoch"] for record in run.history], run.best_epoch) == ([1, 2, 3], 3)
    assert (run.refit_history, run.before_refit) == ([], None)
    assert "valid" not in run.metrics
    assert ("test" in run.metrics) == ("recall" in table) == bool(test_flag)
    assert ("no metrics" in stderr) != bool(test_flag)
    assert hyperrec("evaluate here")[:2] == (0, table)
    assert [row.source for row in run.recommend("u0", 2)] == ["model", "model"]
    assert "tune needs validation data" in hyperrec(f"tune {flags} --out study")[2]


def test_flags_override_a_recipe(hyperrec, files, tmp_path):
    flags = "--recipe paper --epochs 2 --margin 0.5 --no-points --out here"
    assert hyperrec(f"train hmgcn --data ratings.csv --social trust.csv {flags}")[0] == 0
    record = json.loads((tmp_path / "here" / "run.json").read_text())
    assert len(record["history"]) == 2
    settings = record["settings"]
    assert (settings["margin"], settings["points"], settings["loss"]) == (0.5, False, "margin")


def test_settings_come_from_a_file_and_flags_override_it(hyperrec, files, tmp_path):
    (tmp_path / "a.toml").write_text(
        'data = "ratings.csv"\nsocial = "trust.csv"\nrecipe = "paper"\npoints = false\n'
        "[training]\nepochs = 5\nlr-decay = 0.5\nweight_decay = 1\n"
    )
    assert hyperrec("train hmgcn --config a.toml --epochs 1 --out here")[0] == 0
    run, record = hk.load("here"), json.loads((tmp_path / "here" / "run.json").read_text())
    assert record["source"] == {"data": "ratings.csv", "social": "trust.csv"}
    assert (run.data.num_users, run.settings["points"], run.score) == (40, False, "lorentz_sq")
    assert [run.settings["training"][n] for n in ("epochs", "lr_decay", "weight_decay")] == [
        1,
        0.5,
        1,
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[training]\nepoks = 3", "unknown setting epoks; did you mean epochs?"),
        ("epochs = 1.5", "invalid int value"),
        ("epochs = true", "must be a number"),
        ("refit = 'no'", "must be true or false"),
        ("loss = 'hinge'", "loss must be one of"),
        ("lr = 1\n[training]\nlr = 2", "lr is set twice"),
        ("overwrite = true", "unknown setting"),
        ("epochs 3", "line 1"),
    ],
)
def test_an_error_in_a_settings_file_is_named(hyperrec, tmp_path, text, cause):
    (tmp_path / "a.toml").write_text(text)
    status, _, stderr = hyperrec("train sht --config a.toml")
    assert (status, stderr.count("\n")) == (1, 1)
    assert stderr.startswith("hyperrec: error: a.toml: ")
    assert cause in stderr


def test_another_test_file_changes_neither_weights_nor_recommendations(hyperrec, files, tmp_path):
    actual = []
    for name, rows in {"a": "u0,i1\nu1,i2", "b": "new,i1\nu0,new\nu5,i3"}.items():
        (tmp_path / "test.csv").write_text(f"user,item\n{rows}")
        flags = f"--data ratings.csv --test test.csv --epochs 2 --dim 8 --refit --out {name}"
        assert hyperrec(f"train sht {flags}")[0] == 0
        weights = {key: x.tolist() for key, x in hk.load(name).weights.items()}
        actual.append((weights, hyperrec(f"recommend {name} -k 30")[1]))
    assert actual[0] == actual[1]
    assert hk.load("a").split_hash != hk.load("b").split_hash


def test_the_serving_commands_print_what_python_returns(hyperrec, files, tmp_path):
    run, candidate_ids = hk.load("run"), ["3", "5", "8", "13", "21"]
    (tmp_path / "stock.txt").write_text("\ufeff" + "\r\n".join([*candidate_ids, "", "gone"]))
    (tmp_path / "users.txt").write_text("nobody\n1\n")
    for command, header, rows in [
        ("recommend run", "user,rank,item,score", run.recommend()),
        (
            "recommend run --user 4 --users users.txt --unknown popular -k 2",
            "user,rank,item,score,source",
            run.recommend(["4", "nobody", "1"], 2, unknown="popular"),
        ),
        (
            "recommend run --item 3 --item 4 --friend 2",
            "user,rank,item,score",
            run.recommend_new([3, 4], friends=[2]),
        ),
        (
            "similar run --item 3 --candidates stock.txt",
            "item,rank,similar,score",
            run.similar_items(3, candidates=candidate_ids),
        ),
    ]:
        _, stdout, stderr = hyperrec(command)
        first, *lines = parse_csv(stdout)
        assert ",".join(first) == header
        assert [(a, int(n), b, float(x), *more) for a, n, b, x, *more in lines] == [
            pytest.approx(row[: len(first)]) for row in rows
        ]
    assert stderr == "note: candidates: skipped unknown item 'gone'\n"
    assert hyperrec("export run --out out/vectors.npz --double")[0] == 0
    with np.load("out/vectors.npz") as export:
        assert export["items"].dtype == np.float64


def test_motifs(hyperrec, files):
    report = json.loads(hyperrec("motifs --social trust.csv --data ratings.csv --json")[1])
    assert report["M2"] == {"instances": 1, "sum": 6, "entries": 6}
    assert [report[name]["instances"] for name in ("M1", "M8", "M9")] == [0, 5, 5 + 4]
    assert hyperrec("motifs --social trust.csv")[1].splitlines()[2].split() == ["M2", "1", "6", "6"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train sht --epochs 0", "epochs must be positive"),
        ("train", "needs either a model"),
        ("train --device cpu sht", "must come after"),
        ("similar run", "needs --item"),
        ("motifs --social trust.csv --motifs M11", "M11"),
        ("train sht --config missing.toml", "missing.toml"),
        ("train sht --resume", "need --out"),
        ("train --resume nowhere", "no run to resume"),
        ("train sht --out run", "holds a finished run"),
        ("train sht --out run --resume", "the model was hmgcn"),
        ("train hmgcn --out run --resume --lr 0.5", "lr was 0.01, now 0.5"),
        ("train hmgcn --out run --resume --data ratings.csv --social trust.csv", "data differ"),
        ("recommend run --user 0 --user nobody", "unknown user 'nobody'"),
        ("recommend run -k 0", "k must be"),
        ("recommend run --user 0 --item 1", "describe new users"),
        ("score run --user 0", "and --item or --items"),
        ("recommend run --candidates trust.csv", "at least one item"),
        ("recommend run --candidates run/tables.npz", "not UTF-8"),
        ("similar run --item nothing", "unknown item 'nothing'"),
        ("export run --out run/tables.npz", "already exists"),
        ("export run --out vectors.csv", "end in .npz"),
        ("train sht --heads 5", "heads must divide"),
        ("train sht --seed 99999999999999999999999", "seed must be"),
        ("train sht --device tpu", "device must be"),
        ("train sht --device cuda:63", "does not exist"),
        ("train sht --mask train", "needs a separate test set"),
        ("train sht --data missing.csv", "missing.csv"),
        ("train sht --test ratings.csv", "--test needs --data"),
        ("train sht --out ratings.csv", "already exists"),
        ("train hmgcn --data ratings.csv", "needs --social"),
        ("evaluate nowhere", "not a finished run"),
        ("motifs --social trust.csv --motifs M9", "M9 needs interactions"),
    ],
)
def test_invalid_input_gives_a_one_line_error(hyperrec, files, tmp_path, command, cause):
    status, stdout, stderr = hyperrec(command)
    assert status != 0
    assert not stdout
    assert stderr.splitlines()[-1].startswith("hyperrec")
    assert cause in stderr.splitlines()[-1]
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "Missing subcommand"),
        ("trian", "Available subcommands: train"),
        ("train lstm", "Available subcommands:"),
        ("tune lstm", "Available subcommands:"),
        ("train sht --epoch 3", "meant: --epochs"),
        ("train sht --epochs 1.5", "--epochs"),
        ("train sht --loss hinge", "invalid choice 'hinge'"),
        ("recommend run --usr 0", "meant: --user"),
        ("export run", "--out"),
    ],
)
def test_a_usage_error_names_its_cause(hyperrec, tmp_path, command, cause):
    status, stdout, stderr = hyperrec(command)
    assert (status, stdout) == (2, "")
    assert cause in " ".join(stderr.replace("│", " ").split())
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("command", [*COMMANDS, "train sht", "tune hmgcn"])
def test_help_lists_the_flags(hyperrec, command):
    status, stdout, _ = hyperrec(f"{command} --help")
    assert status == 0
    assert f"hyperrec {command}" in stdout


def test_every_flag_in_the_docs_exists(hyperrec):
    commands = [*COMMANDS, "train sht", "train hmgcn", "tune sht"]
    help_text = "".join(hyperrec(f"{command} --help")[1] for command in commands)
    pages = (f"{name}.md" for name in ("training", "serving", "data", "tutorial"))
    docs = "".join((Path(__file__).parents[2] / "docs" / page).read_text() for page in pages)
    documented, existing = (set(re.findall(r"--[a-z][a-z-]*", text)) for text in (docs, help_text))
    assert len(documented) > 25
    assert documented <= existing


def test_an_id_is_taken_literally(hyperrec, files):
    flags = "--user -9e1_a --user None --user=--a_b --unknown popular -k 1 --format jsonl"
    rows = map(json.loads, hyperrec(f"recommend run {flags}")[1].splitlines())
    assert [row["user"] for row in rows] == ["-9e1_a", "None", "--a_b"]


def run_python(*arguments, **variables):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
@pytest.mark.parametrize(
    ("start", "is_command"),
    [("-m hyperrec_kernels info", True), ("bin/hyperrec info", True), ("bin/other", False)],
)
def test_ctrl_c_while_torch_is_imported(tmp_path, monkeypatch, start, is_command):
    monkeypatch.chdir(tmp_path)
    Path("torch.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    Path("bin").mkdir()
    Path("bin/hyperrec").write_text("from hyperrec_kernels.cli import main\nmain()")
    Path("bin/other").write_text("import hyperrec_kernels.cli")
    path = os.pathsep.join([str(tmp_path), str(Path(hk.__file__).parents[1])])
    with set_sigint_handler():
        process = run_python(*start.split(), PYTHONPATH=path)
    assert ((process.returncode, process.stderr) == (130, "hyperrec: interrupted\n")) == is_command
    assert ("KeyboardInterrupt" in process.stderr) != is_command


def test_ctrl_c_that_a_library_turns_into_an_error(hyperrec, monkeypatch):
    def raise_import_error():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ImportError("initialization failed") from None

    monkeypatch.setattr(info, "collect_build_info", raise_import_error)
    with set_sigint_handler(interrupts._exit_immediately):
        assert hyperrec("info") == (130, "", "hyperrec: interrupted\n")


def test_a_closed_pipe_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "hyperrec_kernels", "recommend", SAVED_RUNS / "format-1"]
    process = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.returncode, process.stderr) == (128 + signal.SIGPIPE, b"")


def test_info_shows_a_forced_instruction_set():
    process = run_python("-m", "hyperrec_kernels", "info", "--json", HYPERREC_ISA="baseline")
    build_info = json.loads(process.stdout)
    assert (build_info["instruction set"], build_info["torch"]) == ("baseline", torch.__version__)
    if os.environ.get("HYPERREC_CUDA") == "ON":
        assert build_info["cuda kernels"].startswith("nvcc")


def test_a_bare_import_registers_every_op_and_defers_the_rest():
    code = (
        "import sys, hyperrec_kernels as hk, torch; print(*sys.modules, *dir(torch.ops.hyperrec));"
        "print(*(f'hk.{n}' for n, x in vars(hk).items() if type(x).__name__ != 'lazy_import'))"
    )
    loaded = set(run_python("-c", code).stdout.split())
    # torch.compile reads the package's dictionary, and cannot resolve a lazy import in it.
    assert {"hk.spmm", "hk.topk", "hk.SparseMatrix", "hk.lorentz", "hk.reference"} <= loaded
    assert {"spmm", "topk", "motif_counts", "lorentz_step"} <= loaded
    deferred = {"scipy", "pyarrow", "pandas", "matplotlib", "torch._dynamo", "geoopt"}
    if sys.version_info >= (3, 15):
        deferred |= {f"hyperrec_kernels.{name}" for name in ("data", "models", "training")}
    assert not deferred & loaded


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_help_does_not_import_torch():
    process = run_python("-X", "importtime", "-m", "hyperrec_kernels", "--help")
    assert "recommend" in process.stdout
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "tyro" in imported
    assert not {"torch", "numpy"} & imported


def test_fit_imports_no_dependency_of_the_command_line_or_of_downloads():
    code = (
        "import sys, hyperrec_kernels as hk; hk.fit, hk.load, hk.datasets.load; print(*sys.modules)"
    )
    modules = set(run_python("-c", code).stdout.split())
    assert "hyperrec_kernels.training.fitting" in modules
    assert not {"tyro", "pooch"} & modules


def test_geoopt_import_error_names_the_missing_decorator(tmp_path, monkeypatch):
    (tmp_path / "geoopt.py").write_text("import torch\ntorch.jit.script")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delattr(torch.jit, "script")
    for name in ("geoopt", "hyperrec_kernels.geoopt"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(ImportError, match=r"geoopt needs torch\.jit\.script"):
        importlib.import_module("hyperrec_kernels.geoopt")
    assert not hasattr(torch.jit, "script")


def test_a_binary_from_other_sources_is_refused():
    process = run_python(
        "-c", "import torch, _hyperrec_kernels_C as c; c.interface = 0; import hyperrec_kernels"
    )
    assert "built from other sources" in process.stderr


def test_a_cuda_tensor_without_cuda_kernels_says_how_to_rebuild(monkeypatch):
    monkeypatch.delitem(native.backends, "cuda", raising=False)
    with pytest.raises(RuntimeError, match=r"built without CUDA.*HYPERREC_CUDA=ON pip install"):
        native.get_backend(types.SimpleNamespace(is_cpu=False))
