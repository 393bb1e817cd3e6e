"""`hk.compare_models` and `hyperrec compare`."""

import csv
import io
import statistics

import numpy as np
import pytest
import scipy.stats
from small_runs import build_small_data

import hyperrec_kernels as hk
from hyperrec_kernels.cli import main
from hyperrec_kernels.models import HMGCN, MF, Popular
from hyperrec_kernels.training.model_specs import resolve_model_specs

SETTINGS = {"epochs": 2, "refit": False, "device": "cpu"}
CONFIG = MF.recipes["paper"].but(dim=4, **SETTINGS)


def test_a_comparison_summarizes_what_fit_gives():
    data, trials = build_small_data(seed=5), []
    models = {"base|line": "popular", "-mf": (MF, CONFIG), "same": Popular}
    comparison = hk.compare_models(models, data, 2, cutoffs=10, callback=trials.append)
    runs = [hk.fit(MF, data, CONFIG.but(seed=seed)) for seed in (5, 6)]
    values = [run.metrics["test"]["ndcg@10"] for run in runs]
    baseline, *user_values = (
        [x["ndcg@10"] for x in run.evaluate(by="user").values()]
        for run in (hk.fit(Popular, data), *runs)
    )
    p_value = scipy.stats.ttest_rel(np.mean(user_values, 0), baseline).pvalue
    first, second, third = comparison.rows
    expected = [statistics.mean(values), statistics.stdev(values), p_value]
    assert [second[f"ndcg@10{x}"] for x in ("", "_std", "_p")] == pytest.approx(expected)
    assert (first["ndcg@10_p"], third["ndcg@10_p"], third["ndcg@10_std"]) == (None, 1, 0)
    assert trials == comparison.trials
    assert second["seconds"] == pytest.approx(statistics.mean(x.seconds for x in trials[2:4]))

    lines = str(comparison).splitlines()
    assert lines[2].startswith(r"| base\|line | 2 ")
    assert f"{expected[0]:.4f} ± {expected[1]:.4f} | {p_value:.2g} " in lines[3]
    rows = list(csv.DictReader(io.StringIO(comparison.to_csv())))
    assert [row["model"] for row in rows] == ["base|line", "'-mf", "same"]
    assert (rows[0]["ndcg@10_p"], float(rows[1]["ndcg@10"])) == ("", second["ndcg@10"])


def test_a_model_that_diverges_does_not_lose_the_others():
    with pytest.warns(UserWarning, match="seed 0, is left out: training diverged"):
        comparison = hk.compare_models(
            ["popular", "mf:paper:lr=1e30"], build_small_data(), 1, settings=SETTINGS
        )
    first, second = comparison.rows
    assert (first["recall@20"] > 0, first["recall@20_std"]) == (True, None)
    assert (second["seeds"], second["recall@20"], second["recall@20_p"]) == (0, None, None)
    assert "| diverged " in comparison.to_markdown()


def test_a_name_may_have_a_recipe_and_settings():
    specs = ["hmgcn:paper:lr=1e-2:without=none:mean-aggregation=False", MF, "mf"]
    (label, candidate), *others = resolve_model_specs(specs, {"lr": 1.0, "epochs": 7}).items()
    expected = HMGCN.recipes["paper"].but(lr=0.01, epochs=7, mean_aggregation=False)
    assert (label, candidate) == (specs[0], (HMGCN, expected))
    assert [label for label, _ in others] == ["mf", "mf (3)"]


@pytest.mark.parametrize(
    ("models", "error", "message"),
    [
        ("mf", TypeError, "a list or a mapping of models, got 'mf'"),
        ([], ValueError, "at least one model"),
        (["mf", "nmf"], ValueError, "a model's name must be one of .* got 'nmf'"),
        (["mf", "mf:best"], ValueError, "the recipe of mf must be one of"),
        (["mf", "mf:paper:fast"], ValueError, "NAME=VALUE, got 'fast'"),
        (["mf", "mf:heads=2"], ValueError, "MF has no setting heads"),
        (["mf", ("sht", CONFIG)], TypeError, "must be a SHTConfig, got LightGCNConfig"),
        (["mf", "mf:mask=train"], ValueError, "needs a separate test set"),
        (["mf", "hmgcn"], ValueError, "needs social links"),
    ],
)
def test_invalid_models_are_refused_before_any_training(models, error, message):
    data = hk.Dataset.from_sparse(build_small_data().train)
    with pytest.raises(error, match=message):
        hk.compare_models(models, data, callback=lambda _: pytest.fail("a model was trained"))


def test_the_command_prints_markdown_or_csv(tmp_path, capsys):
    pairs = build_small_data().train.to_dense().nonzero().tolist()
    (file := tmp_path / "data.csv").write_text(
        "user,item\n" + "".join(f"{u},{i}\n" for u, i in pairs)
    )
    flags = "--seeds 2 --seed 3 --epochs 2 --no-refit --device cpu --cutoffs 5 --metrics mrr"
    command = ["compare", "popular", "mf:paper:dim=4", "--data", str(file), *flags.split()]
    data = hk.Dataset.from_files(file, seed=3)
    expected = hk.compare_models([Popular, (MF, CONFIG)], data, 2, cutoffs=5, names="mrr").rows[1]
    assert main([*command, "--format", "csv"]) == 0
    row = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))[1]
    assert all(float(row[key]) == expected[key] for key in ("mrr@5", "mrr@5_std", "mrr@5_p"))
    assert main(command) == 0
    assert f"| mf:paper:dim=4 | 2     | {expected['mrr@5']:.4f} ± " in capsys.readouterr().out
    assert main(["compare", "mf:dim=wide"]) == 1
    assert "dim must be of type int, got 'wide'" in capsys.readouterr().err
