"""Opens a saved run as a `Recommender`."""

__lazy_modules__ = [
    "hyperrec_kernels.models",
    "hyperrec_kernels.models.registry",
    "hyperrec_kernels.runs.building",
]

import dataclasses

from hyperrec_kernels.data import FilePath
from hyperrec_kernels.models import Model
from hyperrec_kernels.models.registry import check_model_class
from hyperrec_kernels.runs.building import restore_config
from hyperrec_kernels.runs.devices import resolve_device
from hyperrec_kernels.runs.directory import RunDirectory
from hyperrec_kernels.runs.run_files import read_run
from hyperrec_kernels.serving.recommender import Recommender


def load(
    run_directory: FilePath,
    *,
    device: str = "auto",
    model: type[Model] | None = None,
    mmap: bool = False,
) -> Recommender:
    """Open a run directory that `fit` or `hyperrec train` wrote, and verify its checksums.

    Serving needs only the saved tables, and nothing is imported. `model` is the class from which
    `run.model` is rebuilt, by default the one that is registered under the run's model name.

    With `mmap`, archives of over 4 MB are memory-mapped, and only their sizes are verified. The
    run then opens at once and processes share its pages, but its files must not be edited in place.
    """
    if model is not None:
        check_model_class(model)
    directory, target = RunDirectory(run_directory), resolve_device(device)
    if not directory.is_finished:
        cause = "it has no run.json"
        if directory.staging.is_resumable:
            cause = f"it is still training, or has stopped; {directory.resume_advice}"
        raise FileNotFoundError(f"{run_directory} is not a finished run: {cause}")
    with directory.open_snapshot(mmap=mmap) as snapshot:
        run = read_run(snapshot, target, Recommender)
    if model is None:
        return run
    restore_config(model, run.settings, device)  # raises if the settings are another model's
    return dataclasses.replace(run, model_class=model)
