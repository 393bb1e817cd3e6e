"""The subdirectory `.partial`, which holds a run until it is complete."""

__lazy_modules__ = ["hyperrec_kernels.runs.checkpoints"]

import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hyperrec_kernels.runs import atomic, manifest, run_files, storage
from hyperrec_kernels.runs.checkpoints import Weights
from hyperrec_kernels.runs.manifest import DATA_FILES, MANIFEST, RUN_FILES, WEIGHTS_BEFORE_REFIT
from hyperrec_kernels.runs.permissions import inherit_permissions
from hyperrec_kernels.runs.plans import Plan
from hyperrec_kernels.runs.run import Run


class StagingDirectory:
    """A marker file is created first and removed last. Without it no file here is modified.

    `plan.json` is the manifest of the unfinished run, and its mode is the one that the finished
    files may have. Until then the other files are owner-only.
    """

    def __init__(self, parent: Path) -> None:
        self.path = parent / ".partial"
        self.marker, self.plan = self.path / ".hyperrec", self.path / "plan.json"
        self.manifest, self.initial_weights = self.path / MANIFEST, self.path / "initial.npz"
        self.pending = self.path / "pending"  # exists from a run's request until its commit
        self.checkpoints = self.path / "checkpoint.npz", self.path / "refit-checkpoint.npz"

    @property
    def is_owned(self) -> bool:
        """Whether a run wrote this directory. Format 2 had no marker."""
        is_format_2 = self.initial_weights.is_file() and (
            self.plan.is_file() or self.manifest.is_file()
        )
        return not self.path.is_symlink() and (self.marker.is_file() or is_format_2)

    @property
    def is_foreign(self) -> bool:
        if self.path.is_symlink() or self.path.is_file():
            return True
        return self.path.exists() and not self.is_owned and any(self.path.iterdir())

    @property
    def is_committed(self) -> bool:
        return self.is_owned and self.manifest.is_file()

    @property
    def is_resumable(self) -> bool:
        return self.is_owned and self.plan.is_file() and not self.manifest.is_file()

    @property
    def is_pending(self) -> bool:
        """Whether a run was requested, and has not saved its plan."""
        is_started = self.plan.is_file() or self.manifest.is_file()
        return self.is_owned and self.pending.is_file() and not is_started

    def create(self) -> None:
        self.path.mkdir(exist_ok=True)
        self.marker.touch()
        self.pending.touch()

    def write_plan(self, plan: Plan, initial_weights: Weights) -> None:
        """Start a run from the weights `initial`, replacing any unfinished one."""
        self.create()
        self._remove_contents()
        storage.write_tensors(self.initial_weights, initial_weights.items())
        record, names = (
            run_files.write_plan(plan, self.path),
            [*DATA_FILES, self.initial_weights.name],
        )
        manifest.write_manifest(self.plan, record, names, plan.data.source_paths)

    def read_plan(self) -> Plan:
        with ExitStack() as stack:
            stream = stack.enter_context(self.plan.open("rb"))
            snapshot = manifest.Snapshot(stream, [self.path], stack)
            snapshot.verify_files()
            return run_files.read_plan(snapshot, [self.plan])

    def commit(
        self, run: Run, metrics: dict[str, Any], before_refit: Weights, replaced_files: list[Path]
    ) -> None:
        """Write the results and then the manifest, no more readable than `replaced_files`."""
        record = run_files.write_results(run, metrics, self.path)
        record["source"] = manifest.read_manifest(self.plan)["source"]
        if before_refit:
            storage.write_tensors(self.path / WEIGHTS_BEFORE_REFIT, before_refit.items())
        self._write_manifest(record, [self.plan, *replaced_files])

    def commit_whole(self, run: Run, metrics: dict[str, Any], replaced_files: list[Path]) -> None:
        """Write a run that has no plan here, in place of any unfinished one, and its manifest."""
        self.create()
        self._remove_contents()
        record = run_files.write_plan(Plan(run.model_name, run.settings, run.data), self.path)
        record |= run_files.write_results(run, metrics, self.path)
        self._write_manifest(record, [*map(Path, run.data.source_paths), *replaced_files])

    def _write_manifest(self, record: dict[str, Any], sources: list[Path]) -> None:
        names = [name for name in RUN_FILES if (self.path / name).exists()]
        for name in names:
            inherit_permissions(self.path / name, sources)
        manifest.write_manifest(self.manifest, record, names, sources)

    def move_files(self, names: list[str]) -> None:
        """Move the committed files to the run directory, in this order, and remove `.partial`."""
        self.marker.touch()
        # The manifest's move ends the commit, so these must not outlive it.
        for file in (self.plan, self.pending):
            file.unlink(missing_ok=True)
        for name in names:
            if (self.path / name).exists():
                (self.path / name).replace(self.path.parent / name)
        atomic.sync_directory(self.path.parent)
        self.remove()

    def remove(self) -> None:
        """Remove the files that a run wrote, and the directory if no others are left."""
        if self.is_owned:
            self.marker.touch()
            self._remove_contents()
            self.pending.unlink(missing_ok=True)
            self.marker.unlink()
        if self.path.exists() and not self.is_foreign:
            self.path.rmdir()

    def _remove_contents(self) -> None:
        files = [
            self.plan,
            self.initial_weights,
            *self.checkpoints,
            *map(self.path.joinpath, RUN_FILES),
        ]
        for pattern in (f"{atomic.TEMPORARY_PREFIX}*", ".*.draft"):  # the second is of format 2
            files += self.path.glob(pattern)
        for file in files:
            file.unlink(missing_ok=True)
        for file in self.checkpoints:  # format 2 wrote a sharded one as numbered directories
            for directory in self.path.glob(f"{file.name}.{'[0-9]' * 9}"):
                shutil.rmtree(directory)
