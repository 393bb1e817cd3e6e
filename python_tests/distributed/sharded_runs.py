"""Trains every model on the ranks that torchrun starts: sharded_runs.py NEW RESUMED [SNAPSHOTS]

Each run starts in the directory NEW, and another resumes from RESUMED. SNAPSHOTS receives a copy
of each run in NEW from before its second epoch is saved.
"""

import dataclasses
import shutil
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import hyperrec_kernels as hk
from hyperrec_kernels.nn import support
from hyperrec_kernels.runs import checkpoints, curves
from hyperrec_kernels.runs.building import build_confidences, build_model
from hyperrec_kernels.sparse import read_pattern
from hyperrec_kernels.training import calibration, search, steps
from hyperrec_kernels.training.capture import CapturedStep

_SMALL = {"dim": 4, "epochs": 2, "min_steps": 2, "negatives": 5, "block_size": 4, "refit": False}
_SHT = _SMALL | {"num_hyperedges": 3, "solidity_weight": 0.1, "solidity_share": 0.4}
_TWO_ROWS = {"batch_size": 2, "pairs_per_user": 1, "epochs": 1}  # fewer rows than three ranks
RUNS = {
    "sht": ("sht", "default", _SHT | {"refit": True, "rerank_weight": 1}),
    "sht minibatch": ("sht", "minibatch", _SHT),
    "sht printed": ("sht", "paper", _SHT | {"printed": True, "pairs_per_user": 2}),
    "sht simplified": ("sht", "simplified", _SMALL | {"num_hyperedges": 3, "epochs": 1}),
    "sht -Trans": ("sht", "default", _SHT | {"attention": False, "l2": 0.01}),
    "hmgcn": ("hmgcn", "default", _SMALL | {"min_shared": 2}),
    "hmgcn, two rows a batch": ("hmgcn", "minibatch", _SMALL | _TWO_ROWS),
    "hmgcn paper": ("hmgcn", "paper", _SMALL | {"optimizer": "adam", "min_shared": 2}),
    "lightgcn": ("lightgcn", "paper", _SMALL),
    "lightgcn, one block": ("lightgcn", "default", _SMALL | {"block_size": 0, "l2": 0.01}),
    "sht weighted": (
        "sht",
        "default",
        _SHT | {"refit": True, "friend_weight": None, "recency_power": 1},
    ),
    "hmgcn weighted": ("hmgcn", "minibatch", _SMALL | {"denoise": True, "popularity": None}),
    "popular": ("popular", "default", {}),
    "custom": ("custom", "default", _SMALL | {"refit": True, "whole_graph": True}),
}
# The whole-graph runs that also take the path of a small graph on GPUs.
FIXED_SHAPE_RUNS = "sht", "hmgcn", "lightgcn, one block"


@hk.distributed.allow_sharding
class TransformedLightGCN(hk.models.Model):
    """A user's model that is built from the public layers."""

    name = "custom"
    table_names = ("embeddings",)

    def __init__(self, interactions, config=None):
        super().__init__(interactions, config)
        dim = self.config.dim
        self.embeddings = torch.nn.Parameter(0.1 * torch.randn(sum(interactions.shape), dim))
        self.conv = hk.nn.LGConv.from_interactions(interactions, [1, 1])
        self.transformer = hk.nn.HypergraphTransformer(dim, 2, 3, normalize=True)
        self.linear = torch.nn.Linear(dim, dim)

    def forward(self):
        return self.conv.split_nodes(self.linear(self.transformer(self.conv(self.embeddings))))


def create_dataset():
    """13 users and 23 items. On three ranks, the last holds no user or item that has an edge."""
    generator = torch.Generator().manual_seed(0)
    interactions, social = (torch.rand(13, width, generator=generator) < 0.5 for width in (23, 13))
    interactions[10:] = interactions[:, 16:] = social[10:] = social[:, 10:] = False
    return hk.Dataset.from_sparse(
        interactions.to_sparse_csr(), social=social.to_sparse_csr(), seed=0
    )


def add_weights_and_times(dataset):
    generator, splits = torch.Generator().manual_seed(0), ("train", "valid", "test")
    sizes = {f"{name}_weights": getattr(dataset, name).values().shape for name in splits}
    weights = {name: torch.randn(size, generator=generator).exp() for name, size in sizes.items()}
    times = {
        f"{name}_times": torch.randint(5, size, generator=generator).double()
        for name, size in zip(splits, sizes.values(), strict=True)
    }
    return dataclasses.replace(dataset, **weights, **times)


def remove_size_thresholds(patch):
    """Denoising, calibration and the temperature search then run on the small data set."""
    patch.setattr(support, "_MIN_NODE_COUNT", 0)
    patch.setattr(calibration, "_MIN_USER_COUNT", 1)
    patch.setattr(calibration, "_STANDARD_ERRORS", 0)
    patch.setattr(search, "_MIN_USER_COUNT", 1)
    patch.setattr(search, "_MAX_GRID_STEPS", 1)


class StopTraining(Exception):
    pass


def train_run(directory, name, stop_epoch=None, snapshot_directory=None):
    model_name, recipe, changes = RUNS[name]
    model_class, dataset = hk.models.MODELS.get(model_name, TransformedLightGCN), create_dataset()
    is_weighted = name.endswith("weighted")
    dataset = add_weights_and_times(dataset) if is_weighted else dataset
    model = build_model(
        model_class,
        dataset.train,
        dataset.social,
        model_class.recipes[recipe].but(device="cpu", **changes),
        confidences=build_confidences(dataset),
    )

    sharding = hk.distributed.get_sharding(model)
    for p in sharding.get_replicated_parameters():  # as when ranks are seeded differently
        p.data += sharding.process_group.rank

    def save_snapshot():
        is_writer = snapshot_directory and sharding.process_group.rank == 0
        if is_writer and not (path := Path(snapshot_directory, name)).exists():
            shutil.copytree(Path(directory, name), path)

    def interrupt_training(record):
        if record["epoch"] == 2:
            save_snapshot()
        if record["epoch"] == stop_epoch:
            raise StopTraining

    options = {"out": Path(directory, name), "resume": True, "callback": interrupt_training}
    try:
        with pytest.MonkeyPatch.context() as patch:  # other tests iterate over the registry
            patch.setitem(hk.models.MODELS, model_name, model_class)
            if is_weighted:
                remove_size_thresholds(patch)
            hk.fit(model.double(), dataset, **options)
    except StopTraining:
        return
    save_snapshot()  # of a run with fewer epochs


def check_sharded_layers(process_group):
    """A rank keeps only its own rows, whether motifs were counted before sharding or after it."""
    dataset, config = create_dataset(), hk.models.HMGCNConfig(dim=4, min_shared=2)

    def create_model():
        torch.manual_seed(0)
        return hk.models.HMGCN(dataset.train, dataset.social, config)

    with hk.distributed.use_process_group(hk.distributed.ProcessGroup()):
        counted = create_model()
    deferred, expected = create_model(), counted.compute_tables()
    assert len(deferred.motif_conv.channels) == 0
    rows = process_group.get_local_slice(dataset.num_users)
    for model in map(hk.distributed.parallelize_model, (counted, deferred)):
        assert len(model.users) == rows.stop - rows.start
        assert {a.local.shape[0] for a in model.motif_conv.channels} == {len(model.users)}
        matrices = [a for a in model.modules() if isinstance(a, hk.SparseMatrix)]
        assert max(a.shape[0] for a in matrices) == 2 * len(model.users) + len(model.items)
        torch.testing.assert_close(hk.distributed.get_sharding(model).gather_tables(), expected)


def check_single_rank_events(directory, process_group):
    dataset = create_dataset()
    config = hk.models.SHTConfig().but(device="cpu", **_SHT)
    run = hk.fit(hk.models.SHT(dataset.train, config), dataset)
    if process_group.rank == 1:  # a run needs no other rank
        assert len(run.likeliest_noise(None)) == len(dataset.train.values())
        assert run.metrics["test"] == pytest.approx(run.evaluate()["test"])

    config = hk.models.MF.recipes["paper"].but(device="cpu", l2=0.0, **_SMALL)
    model = hk.distributed.parallelize_model(hk.models.MF(dataset.train, config))
    if process_group.rank == 1:
        model.embeddings.data[0] = 1e19
    with pytest.raises(hk.DivergenceError):
        hk.fit(model, dataset, out=Path(directory, "diverged"))

    def fail_write(file, tensors):
        next(tensors)
        raise OSError("disk full")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr(checkpoints, "storage", SimpleNamespace(write_tensors=fail_write))
        hk.fit(hk.models.MF(dataset.train, config), dataset, out=Path(directory, "disk full"))


def record_collectives(name):
    """For each of four steps, the shapes and split sizes of its collectives, in order."""
    (model_name, recipe, changes), dataset = RUNS[name], create_dataset()
    model_class = hk.models.MODELS[model_name]
    config = model_class.recipes[recipe].but(device="cpu", **changes | {"min_steps": 4})
    model = build_model(model_class, dataset.train, dataset.social, config)
    epoch = steps.create_steps(model, read_pattern(dataset.train, "train"), config.training)
    recorder, records = mock.Mock(wraps=dist), []
    collectives = {name: getattr(recorder, name) for name in ("all_reduce", "all_to_all_single")}
    with mock.patch.multiple(dist, **collectives):
        for _ in epoch:
            calls = recorder.mock_calls
            records.append([(n, [getattr(x, "shape", x) for x in args]) for n, args, _ in calls])
            recorder.reset_mock()
    return records


def check_fixed_shapes(directory):
    first, *others = record_collectives("hmgcn")
    assert others != [first] * 3
    with mock.patch.object(steps, "should_use_fixed_shapes", return_value=True):
        for name in FIXED_SHAPE_RUNS:
            first, *others = record_collectives(name)
            assert first
            assert others == [first] * 3
            train_run(directory, name)


def check_capture_fallback(process_group):
    """If capture fails on the last rank, no rank replays its graph."""
    state = SimpleNamespace(is_capturing=False)

    @contextmanager
    def capture_graph(graph, **options):
        with mock.patch.object(state, "is_capturing", True):
            yield

    def take_step():
        if not state.is_capturing:
            return process_group.all_reduce_sum(torch.ones(()))
        if process_group.rank == process_group.world_size - 1:
            raise RuntimeError("out of memory")
        return torch.zeros(())

    graph, run_step = mock.Mock(), CapturedStep(torch.device("cuda"), process_group)
    runtime = {"device": nullcontext, "stream": nullcontext, "Stream": mock.Mock()}
    with (
        mock.patch.multiple(torch.cuda, CUDAGraph=lambda: graph, graph=capture_graph, **runtime),
        pytest.warns(UserWarning, match="capture failed( on another rank|: out of memory)"),
    ):
        results = [float(run_step(take_step)) for _ in range(4)]
    assert results == [process_group.world_size] * 4
    graph.replay.assert_not_called()


if __name__ == "__main__":
    curves.plot_curves = lambda *_: None
    with hk.across_ranks() as process_group:
        check_sharded_layers(process_group)
        check_single_rank_events(sys.argv[1], process_group)
        check_capture_fallback(process_group)
        check_fixed_shapes(Path(sys.argv[1], "fixed shapes"))
        train_run(Path(sys.argv[1], "interrupted"), "sht", stop_epoch=2)
        for name in RUNS:
            train_run(sys.argv[1], name, snapshot_directory=(sys.argv[3:] or [None])[0])
            train_run(sys.argv[2], name)
    # A gloo thread that outlives Python can abort a job that has succeeded.
    threads = [name.read_text() for name in Path("/proc/self/task").glob("*/comm")]
    assert not [name for name in threads if "gloo" in name]
