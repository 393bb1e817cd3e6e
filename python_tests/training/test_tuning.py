"""Hyperparameter search, through `hyperrec tune`."""

import shlex

import hyperrec_kernels as hk
from hyperrec_kernels.cli import main
from hyperrec_kernels.training import tuning


def test_a_search_that_cannot_start_says_why_and_keeps_its_directory(tmp_path, capsys):
    def get_last_message(flags):
        small = shlex.split(f"{flags} --dim 4 --epochs 1 --negatives 8 --trials 1")
        main(["tune", *small, "--out", f"/{tmp_path}"])
        return capsys.readouterr().err.splitlines()[-1]

    assert "heads must divide" in get_last_message("sht --heads 3")
    assert "needs a separate test set" in get_last_message("mf --mask train")
    given = "--lr 1 --temperature 1 --decoupled-decay 0 --weight-decay 0"
    assert "nothing is left to search" in get_last_message(f"mf --score cosine {given}")
    assert get_last_message("mf").startswith("trial 1: ndcg@20")
    (tmp_path / "trials.db").write_text("not a database" * 100)
    assert f"cannot open /{tmp_path}/trials.db" in get_last_message("mf")


def test_a_search_resumes_and_its_result_trains_to_the_same_metric(tmp_path, capsys, monkeypatch):
    flags = [
        *shlex.split("mf --dim 4 --epochs 2 --negatives 8 --no-refit --out"),
        str(tmp_path / "a b?%20"),
    ]

    def run_search(trials, *more):
        status = main(["tune", *flags, "--trials", str(trials), *more])
        out, err = capsys.readouterr()
        return (
            status,
            out,
            [line for line in err.splitlines() if line.startswith(("trial", "hyperrec"))],
        )

    first = run_search(2)[2]
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "run_trial", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        assert run_search(4)[0] == 130
    status, toml, later = run_search(4)
    assert status == 0
    assert [line.split(":")[0] for line in first + later] == [f"trial {n}" for n in (1, 2, 3, 4)]
    assert len({line.split(" with ")[1] for line in first + later}) == 4
    assert (tmp_path / "a b?%20" / "trials.db").is_file()
    assert "differs in dim" in run_search(5, "--dim", "6")[2][0]

    (tmp_path / "best.toml").write_text(toml)
    assert (
        main(
            ["train", "mf", "--config", str(tmp_path / "best.toml"), "--out", str(tmp_path / "run")]
        )
        == 0
    )
    metric = hk.load(tmp_path / "run").metrics["valid_without_reranking"]["ndcg@20"]
    assert toml.startswith(f"# validation ndcg@20 {metric:.4f}")
