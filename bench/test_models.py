"""Forward pass, backward pass and optimiser. All implementations are given the same samples."""

import functools

import torch

import hyperrec_kernels as hk
from bench.baselines import models as baselines
from bench.harness import BenchmarkCase, compare_with, compile_static
from bench.inputs import generate_power_law, load_social_data
from hyperrec_kernels._core import native
from hyperrec_kernels.sparse import read_pattern
from hyperrec_kernels.training.steps import WholeGraphSteps, create_steps

TUNED = "tuned torch", "tuned torch, compiled"


def build_benchmark(title, model, interactions, baseline_class, literal_label, **loss_options):
    """In its first step, a baseline's loss and its first table's gradient must agree with ours."""
    steps = create_steps(model, read_pattern(interactions, "interactions"), model.config.training)
    if isinstance(steps, WholeGraphSteps):
        steps.graph_loss.temperature.fill_(model.temperature)
        blocks, batch = steps.sample_inputs()
        whole_graph = steps.graph_loss, blocks
        take_our_step = functools.partial(steps.take_graph_step, blocks, batch)
    else:
        whole_graph, batch = None, next(iter(steps.batches))
        take_our_step = functools.partial(steps.take_step, batch)
    model.loss = functools.partial(model.loss, **loss_options)

    def take_baseline_step(baseline):
        baseline.optimizer.zero_grad()
        loss = baseline.loss(*batch, **loss_options)
        loss.backward()
        baseline.optimizer.step()
        return loss.detach()

    @native.retain_freed_memory()  # as `fit` does, and here for every implementation
    def run_step(take_step, optimizer):
        if not optimizer.state:  # the same noise for all
            torch.manual_seed(0)
        return [take_step(), optimizer.param_groups[0]["params"][0].grad]

    implementations = {"ours": functools.partial(run_step, take_our_step, steps.optimizer)}
    options = {literal_label: [False], TUNED[0]: [True], TUNED[1]: [True, compile_static]}
    for label, arguments in options.items():
        baseline = baseline_class(model, whole_graph, *arguments)
        take_step = functools.partial(take_baseline_step, baseline)
        implementations[label] = functools.partial(run_step, take_step, baseline.optimizer)
    return BenchmarkCase(title, implementations)


@compare_with("literal, COO", *TUNED, variants=["paper", "default"])
def test_sht_step(recipe):
    interactions = generate_power_law(30_000, 25_000, 1_100_000)
    model = hk.models.SHT(interactions, recipe)
    edges = model.labeller.sample_edges(model.config.solidity_share, model.config.solidity_limit)
    title = (
        f"SHT step, `{recipe}` recipe, 30,000 × 25,000, {model.labeller.num_edges / 1e6:.2f}M edges"
    )
    return build_benchmark(title, model, interactions, baselines.SHT, "literal, COO", edges=edges)


@compare_with("literal, COO, geoopt", *TUNED, variants=["lastfm", "yelp-social"])
def test_hmgcn(name):
    label, social, interactions = load_social_data(name)
    model, title = hk.models.HMGCN(interactions, social), f"HMGCN step, `default` recipe, {label}"
    return build_benchmark(title, model, interactions, baselines.HMGCN, "literal, COO, geoopt")
