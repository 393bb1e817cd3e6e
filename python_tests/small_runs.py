"""A data set and a model that train in milliseconds, and what the tests of runs share."""

import resource
import signal
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

import hyperrec_kernels as hk
from hyperrec_kernels.runs import storage

SAVED_RUNS = Path(__file__).parent / "runs"


def build_small_data(seed=0):
    """Users choose items and friends mostly from their own quarter of each."""
    generator = torch.Generator().manual_seed(0)

    def sample_matrix(width):
        is_same_community = torch.arange(24)[:, None] % 4 == torch.arange(width) % 4
        return (
            torch.rand(24, width, generator=generator) < 0.05 + 0.55 * is_same_community
        ).to_sparse_csr()

    return hk.Dataset.from_sparse(sample_matrix(60), social=sample_matrix(24), seed=seed)


def build_small_model(data, *, points=False, initial_seed=0, **training):
    config = hk.TrainConfig(**{"epochs": 3, "lr": 0.01, "min_steps": 2, "refit": False, **training})
    torch.manual_seed(initial_seed)
    settings = hk.models.HMGCN.recipes["minibatch"].but(dim=4, points=points, training=config)
    return hk.models.HMGCN(data.train, data.social, settings)


def get_bits(run):
    """All that a run holds, but for its timings."""
    tensors = [run.users, run.items, *run.weights.values(), *(run.before_refit or ())]
    records = [record | {"seconds": 0} for record in run.history + run.refit_history]
    return [x.numpy(force=True).tobytes() for x in tensors], records, run.best_epoch, run.metrics


def read_contents(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def interrupt_in(epoch):
    def callback(record):
        if record["epoch"] == epoch:
            raise KeyboardInterrupt

    return callback


@contextmanager
def set_sigint_handler(handler=signal.default_int_handler):
    """Child processes get SIGINT, even if the tests run as a job that ignores it."""
    before = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextmanager
def simulate_full_disk(file_name):
    """From the first write of `file_name` on, no file can exceed 500 bytes."""
    limits, write_atomically = resource.getrlimit(resource.RLIMIT_FSIZE), storage.write_atomically

    def limit_file_size(path, sources):
        if path.name == file_name:
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
        return write_atomically(path, sources)

    try:
        with mock.patch.object(storage, "write_atomically", limit_file_size):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def build_small_sht(data, **changes):
    config = hk.models.SHTConfig().but(dim=4, num_hyperedges=3, epochs=3, min_steps=3, refit=False)
    return hk.models.SHT(data.train, config.but(**changes))
