"""Each study prints a Markdown table, and most also return a figure."""

import statistics

from matplotlib.figure import Figure

import hyperrec_kernels as hk
from bench.accuracy.jobs import DEGREE_DATASETS, Job, collect_results
from hyperrec_kernels.serving.evaluation import WITHOUT_RERANKING
from hyperrec_kernels.serving.text_tables import format_markdown_table, format_mean

NAMES = {
    "sht": "SHT",
    "hmgcn": "HMGCN",
    "lightgcn": "LightGCN",
    "mf": "MF",
    "popular": "Most popular",
    "ease": "EASE",
}
_SHT_RECIPES = "sht", "sht minibatch", "sht paper", "sht simplified"
_BASELINES = "lightgcn", "mf", "popular"
MODELS_BY_DATASET = {
    "lastfm-adagcl": (*_SHT_RECIPES, *_BASELINES, "lightgcn paper", "ease"),
    "yelp-sparse": (*_SHT_RECIPES, *_BASELINES),
    "gowalla": ("sht", "sht minibatch", *_BASELINES),
    "lastfm": ("hmgcn", "hmgcn minibatch", "hmgcn paper", "sht", *_BASELINES, "ease"),
    "filmtrust": ("hmgcn", "hmgcn minibatch", "hmgcn paper", "sht", *_BASELINES, "ease"),
    "yelp-social": ("hmgcn", "hmgcn minibatch", "sht", *_BASELINES, "ease"),
    "ciao": ("hmgcn", "hmgcn minibatch", "sht", *_BASELINES, "ease"),
}
LONGER_JOB = Job("gowalla", "sht").with_changes(
    dim=128, hops=3, self_weight=0.25, epochs=12, refit_epochs=4, temperature=0.1
)
VARIANTS = [
    Job("yelp-social", "hmgcn", holds_out_fifth=True).with_changes(refit=True),
    Job("yelp-social", "lightgcn").with_changes(friend_weight=None),
    # The sizes in the code of those who published a figure for it on this split.
    Job("lastfm-adagcl", "lightgcn", "paper").with_changes(dim=32, hops=2, batch_size=4096),
    *(  # its authors' values for Yelp
        Job(name, "sht", "simplified").with_changes(l2=3e-7, alignment_weight=1.0)
        for name in ("lastfm-adagcl", "yelp-sparse")
    ),
    LONGER_JOB,
    Job("gowalla", "sht", "paper").with_changes(solidity_scale=10.0),  # as its authors run it
]
ABLATIONS = {
    Job("lastfm-adagcl", "sht"): {
        "SHT": {},
        "-Pos": {"hops": 0},
        "-Trans": {"attention": False},
        "-DeepH": {"depth": 1},
        "-HighH": {"layers": 1},
        "-Hyper": {"layers": 0},
        "-Meta": {"meta": False},
        "-SAL": {"solidity_weight": 0.0},
        "-Denoise": {"denoise": False},
    },
    Job("lastfm", "hmgcn"): {
        "HMGCN": {},
        "-h": {"motif_layers": 0},
        "-g": {"curvature_k": 1e8},
        **{f"-m {name}": {"without": name} for name in ("social", "joint", "purchase")},
        "-Friends": {"friend_weight": 0.0},
    },
    Job("yelp-social", "hmgcn"): {
        "HMGCN": {},
        "-h": {"motif_layers": 0},
        "-Friends": {"friend_weight": 0.0},
    },
}
SIZES = {
    Job("lastfm-adagcl", "sht"): {
        "dim": (16, 32, 64, 128),
        "num_hyperedges": (16, 128, 256),
        "layers": (1, 2, 3),
        "hops": (1, 2, 3),
    },
    Job("lastfm", "hmgcn"): {
        "dim": (32, 64, 128),
        "layers": (1, 2, 3, 4),
        "motif_layers": (1, 2, 3),
    },
}
COMPARED_MODELS = "sht", "hmgcn", "lightgcn"


def _expand_seeds(job):
    is_slow = job.data == "gowalla" and job not in (Job("gowalla", "sht"), LONGER_JOB)
    return [job._replace(seed=seed) for seed in range(1 if is_slow else 3)]


def _collect_seed_results(jobs):
    """For each job, its results with every seed."""
    results = collect_results([seeded for job in jobs for seeded in _expand_seeds(job)])
    return {job: [results[seeded] for seeded in _expand_seeds(job)] for job in jobs}


def _select_best(groups):
    """The job of each group that does best on the validation data of seed 0."""
    results = collect_results([job for group in groups for job in group])
    return [
        max(group, key=lambda job: results[job].get("valid", {}).get("ndcg@20", 0))
        for group in groups
    ]


def _get_test_values(runs, metric):
    """Those of the ranking that is served."""
    return [run["test"][metric] for run in runs]


def _print_table(header, rows):
    print(format_markdown_table(header, rows), end="\n\n")


def _create_panels(count):
    figure = Figure(figsize=(min(4.5 * count, 14), 3.2), layout="constrained")
    return figure, figure.subplots(1, count)


def _plot_line(axes, labels, samples, name=None):
    means, deviations = ([f(x) for x in samples] for f in (statistics.mean, statistics.stdev))
    axes.errorbar([str(x) for x in labels], means, deviations, marker="o", capsize=3, label=name)


def _get_recipe_value(job, name):
    config = hk.models.MODELS[job.model].recipes[job.recipe]
    return getattr(config if hasattr(config, name) else config.training, name)


def _apply_changes(job, **changes):
    """Omits values that equal the recipe's, so that studies share their runs."""
    return job.with_changes(**{n: x for n, x in changes.items() if x != _get_recipe_value(job, n)})


def run_table(dataset_names, recipes=None):
    """Every model and baseline on each data set, or those with one of `recipes`."""
    for name in dataset_names or MODELS_BY_DATASET:
        jobs = [Job(name, *entry.split()) for entry in MODELS_BY_DATASET[name]]
        jobs += [job for job in VARIANTS if job.data == name]
        jobs = [job for job in jobs if not recipes or job.recipe in recipes]
        grids = [
            [j.with_changes(penalty=x) for x in (30, 100, 300, 1000)] if j.model == "ease" else [j]
            for j in jobs
        ]
        metrics, rows = ["recall@10", "ndcg@10", "recall@20", "ndcg@20"], []
        for job, runs in _collect_seed_results(_select_best(grids)).items():
            label = NAMES[job.model] + f", `{job.recipe}`" * (job.recipe != "default")
            label += "".join(f", `{n}={x}`" for n, x in job.changes)
            label += ", 80/20" * job.holds_out_fifth
            if any("diverged" in run for run in runs):
                rows.append([label, "diverges", *"–" * 4])
                continue
            seconds = statistics.mean(run["seconds"] for run in runs)
            if "test" + WITHOUT_RERANKING in runs[0]:
                plain = [run["test" + WITHOUT_RERANKING] for run in runs]
                rows.append([label, *(format_mean([x[m] for x in plain]) for m in metrics), "–"])
                label += ", re-ranked"
            cells = (format_mean(_get_test_values(runs, m)) for m in metrics)
            rows.append([label, *cells, f"{seconds:.0f} s"])
        _print_table([name, *metrics, "Time"], rows)


def run_ablations(_):
    """The papers' ablations and ours. Each chooses its temperature and weights on validation."""
    figure, panels = _create_panels(len(ABLATIONS))
    for axes, (base, variants) in zip(panels, ABLATIONS.items(), strict=True):
        results = _collect_seed_results([_apply_changes(base, **v) for v in variants.values()])
        rows, full = [], _get_test_values(results[base], "ndcg@20")
        for (label, changes), runs in zip(variants.items(), results.values(), strict=True):
            setting = "".join(f"`{name}={value!r}`" for name, value in changes.items())
            cells = (format_mean(_get_test_values(runs, m)) for m in ("recall@20", "ndcg@20"))
            gaps = [x - y for x, y in zip(_get_test_values(runs, "ndcg@20"), full, strict=True)]
            rows.append([label, setting or "–", *cells, format_mean(gaps) if changes else "–"])
        _print_table([base.data, "Setting", "Recall@20", "NDCG@20", "Change in NDCG@20"], rows)
        samples = [_get_test_values(runs, "ndcg@20") for runs in results.values()]
        means, deviations = ([f(x) for x in samples] for f in (statistics.mean, statistics.stdev))
        axes.errorbar(means, list(variants), xerr=deviations, fmt="o", capsize=3)
        axes.set(title=base.data, xlabel="test NDCG@20")
        axes.invert_yaxis()
    return figure


def run_noise(_):
    """Training on lastfm with 10–20% of the edges replaced by fakes, and finding those fakes."""
    fractions = 0.0, 0.1, 0.2
    labels = [f"{fraction:.0%}" for fraction in fractions]
    results = _collect_seed_results(
        [Job("lastfm", m, fake_share=fraction) for m in COMPARED_MODELS for fraction in fractions]
    )
    figure, (accuracy_axes, auc_axes) = _create_panels(2)
    rows = []
    for model in COMPARED_MODELS:
        samples = [
            _get_test_values(results[Job("lastfm", model, fake_share=s)], "recall@20")
            for s in fractions
        ]
        _plot_line(accuracy_axes, labels, samples, NAMES[model])
        rows.append([f"Recall@20, {NAMES[model]}", *(f"{statistics.mean(x):.3f}" for x in samples)])
    runs = [results[Job("lastfm", "sht", fake_share=fraction)] for fraction in fractions[1:]]
    for name in runs[0][0]["auc"]:
        samples = [[run["auc"][name] for run in seeds] for seeds in runs]
        _plot_line(auc_axes, labels[1:], samples, name)
        rows.append([f"AUC, {name}", "–", *(f"{statistics.mean(x):.3f}" for x in samples)])
    _print_table(["Fake edges", *labels], rows)
    for axes, measure in ((accuracy_axes, "test Recall@20"), (auc_axes, "AUC of SHT on the fakes")):
        axes.set(xlabel="fake edges", ylabel=measure)
        axes.legend()
    return figure


def run_degree(_):
    """Recall for each fifth of the users, by their training degree."""
    figure, panels = _create_panels(len(DEGREE_DATASETS))
    for axes, name in zip(panels, DEGREE_DATASETS, strict=True):
        rows = []
        for job, runs in _collect_seed_results([Job(name, m) for m in COMPARED_MODELS]).items():
            labels = list(runs[0]["by degree"])
            samples = list(zip(*(run["by degree"].values() for run in runs), strict=True))
            _plot_line(axes, labels, samples, NAMES[job.model])
            rows.append([NAMES[job.model], *(format_mean(x, 3) for x in samples)])
        _print_table([name, *labels], rows)
        axes.set(title=name, xlabel="training degree of the users", ylabel="test Recall@20")
        axes.legend()
    return figure


def run_weights(_):
    """Training on lastfm with and without its play counts."""
    jobs = [Job("lastfm", m, weighting=x) for m in ("sht", "hmgcn") for x in ("ignored", "used")]
    rows = [
        [
            NAMES[job.model],
            job.weighting,
            *(format_mean(_get_test_values(runs, m)) for m in ("recall@20", "ndcg@20")),
            format_mean([run["weighted recall"] for run in runs]),
        ]
        for job, runs in _collect_seed_results(jobs).items()
    ]
    _print_table(["Model", "Play counts", "Recall@20", "NDCG@20", "Share of plays"], rows)


def run_recency(_):
    """SHT with and without recency on gowalla's sequences, and on the same items shuffled."""
    jobs = {
        (order, label): Job("gowalla", "sht", order=order).with_changes(**changes)
        for order, label, changes in (
            ("file", "`recency_power=0`", {"recency_power": 0.0}),
            ("file", "default", {}),
            ("shuffled", "default", {}),
        )
    }
    seeded = {key: [job._replace(seed=seed) for seed in range(3)] for key, job in jobs.items()}
    results, rows = collect_results([job for group in seeded.values() for job in group]), []
    for key, group in seeded.items():
        runs = [results[job] for job in group]
        powers = ", ".join(f"{(run['recency'] or [0])[0]:g}" for run in runs)
        cells = (format_mean(_get_test_values(runs, m)) for m in ("recall@20", "ndcg@20"))
        rows.append([*key, powers, *cells])
    _print_table(["Order", "Setting", "Powers", "Recall@20", "NDCG@20"], rows)


def run_links(dataset_names):
    """Accuracy for 15% of the linked users, whose interactions are withheld from training."""
    dataset_names, models = dataset_names or ("lastfm", "filmtrust"), ("hmgcn", "popular")
    jobs = {m: [Job(name, m, withheld_share=0.15) for name in dataset_names] for m in models}
    results = _collect_seed_results([job for model_jobs in jobs.values() for job in model_jobs])

    def format_cell(job):
        metrics = "recall@20", "ndcg@20"
        return " / ".join(format_mean(_get_test_values(results[job], m), 3) for m in metrics)

    rows = ([NAMES[m], *map(format_cell, model_jobs)] for m, model_jobs in jobs.items())
    _print_table(["Recall@20 / NDCG@20", *dataset_names], rows)


def run_sizes(_):
    """The width, the hyperedge count and the layer counts, one at a time."""
    sweeps = [(base, name, xs) for base, axes in SIZES.items() for name, xs in axes.items()]
    results = _collect_seed_results(
        [_apply_changes(base, **{name: x}) for base, name, xs in sweeps for x in xs]
    )
    figure, panels = _create_panels(len(sweeps))
    rows = []
    for axes, (base, name, values) in zip(panels, sweeps, strict=True):
        samples = [
            _get_test_values(results[_apply_changes(base, **{name: x})], "ndcg@20") for x in values
        ]
        _plot_line(axes, values, samples)
        axes.set(title=NAMES[base.model], xlabel=name)
        cells = (f"{x}: {statistics.mean(s):.4f}" for x, s in zip(values, samples, strict=True))
        rows.append([f"{NAMES[base.model]}, {base.data}", f"`{name}`", ", ".join(cells)])
    panels[0].set(ylabel="test NDCG@20")
    _print_table(["Model", "Setting", "ndcg@20"], rows)
    return figure
