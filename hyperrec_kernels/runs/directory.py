"""The life cycle of a run directory, which a kill at any moment leaves usable.

A run is staged in `.partial`, next to the run that it replaces, if any. Writing
`.partial/run.json` commits it. Its files then move to the run directory, the manifest last.
Until then a reader looks for each in `.partial` first.
"""

__lazy_modules__ = ["hyperrec_kernels.distributed", "hyperrec_kernels.runs.checkpoints"]

import fcntl
import os
import shlex
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from hyperrec_kernels.data import FilePath
from hyperrec_kernels.distributed import get_process_group
from hyperrec_kernels.runs import atomic, run_files
from hyperrec_kernels.runs.checkpoints import Weights
from hyperrec_kernels.runs.manifest import (
    MANIFEST,
    RUN_FILES,
    Snapshot,
    UnsupportedFormatError,
    read_manifest,
)
from hyperrec_kernels.runs.migrations import FORMAT_1_FILES
from hyperrec_kernels.runs.plans import Plan
from hyperrec_kernels.runs.run import Run
from hyperrec_kernels.runs.staging import StagingDirectory


class RunDirectory:
    def __init__(self, path: FilePath) -> None:
        self.path = Path(path)
        self.manifest, self.staging = self.path / MANIFEST, StagingDirectory(self.path)

    @property
    def resume_advice(self) -> str:
        is_distributed = get_process_group().is_distributed
        program = "torchrun ... -m hyperrec_kernels" if is_distributed else "hyperrec"
        return f"resume with `{program} train --resume {shlex.quote(str(self.path))}`"

    @property
    def is_finished(self) -> bool:
        return self.staging.is_committed or self.manifest.is_file()

    def _open_manifest(self) -> BinaryIO:
        if self.staging.is_owned:
            with suppress(FileNotFoundError):
                return self.staging.manifest.open("rb")
        return self.manifest.open("rb")

    @contextmanager
    def open_snapshot(self, *, mmap: bool = False) -> Iterator[Snapshot]:
        """The finished run. If a commit overlaps the opening of its files, they are reopened."""
        while True:
            with ExitStack() as stack:
                stream = stack.enter_context(self._open_manifest())
                snapshot = Snapshot(stream, [Path(stream.name).parent, self.path], stack, mmap=mmap)
                current = stack.enter_context(self._open_manifest())
                is_same_file = os.path.sameopenfile(stream.fileno(), current.fileno())
                if is_same_file and stream.name == current.name:
                    snapshot.verify_files()
                    yield snapshot
                    return

    def read_records(self) -> list[dict[str, Any]]:
        """The intact manifests of the finished and the unfinished run."""
        records = []
        for file in (self.manifest, self.staging.manifest, self.staging.plan):
            with suppress(OSError, ValueError):
                records.append(read_manifest(file))
        return records

    def find_plan(self, overwrite: bool) -> Plan | None:
        """The run to resume: the unfinished one or, without `overwrite`, the finished one."""
        if self.staging.is_resumable:
            return self.staging.read_plan()
        if overwrite or not self.is_finished:
            return None
        if self.staging.is_pending:
            raise ValueError(
                f"cannot resume {self.path}: a run that was to overwrite it stopped before saving "
                f"anything; repeat that command with --overwrite, or delete {self.staging.path} to "
                "keep the earlier run"
            )
        with self.open_snapshot() as snapshot:
            return run_files.read_plan(snapshot, snapshot.paths)

    def _list_run_files(self) -> list[Path]:
        """The existing files of the run at the top level, even if its manifest is damaged."""
        if not self.manifest.is_file():
            return []
        try:
            names = [*read_manifest(self.manifest)["files"], MANIFEST]
        except UnsupportedFormatError:
            raise
        except ValueError:
            if all((self.path / name).is_file() for name in FORMAT_1_FILES):
                names = [*RUN_FILES, MANIFEST]
            else:
                names = [] if self.manifest.stat().st_size else [MANIFEST]
        return [self.path / name for name in names if (self.path / name).is_file()]

    def check_writable(self, *, resume: bool, overwrite: bool) -> None:
        """Raise unless a run can be saved here without replacing more than was asked for."""
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            os.rmdir(tempfile.mkdtemp(dir=self.path.parent))
            return
        if not self.path.is_dir():
            raise FileExistsError(f"{self.path} already exists and is not a directory")
        files = set(self.path.iterdir()) - {self.staging.path}
        foreign_files = [self.staging.path] * self.staging.is_foreign
        if not self.staging.is_committed:
            unlisted_files = files.difference(self._list_run_files())
            foreign_files += sorted(
                file for file in unlisted_files if file.name in (*RUN_FILES, MANIFEST)
            )
        if foreign_files:
            raise FileExistsError(
                f"{foreign_files[0]} already exists and is not part of a run; "
                "move it, or choose another directory"
            )
        if overwrite or (resume and (self.is_finished or self.staging.is_resumable)):
            return
        if self.staging.is_resumable and self.staging.checkpoints[0].is_file():
            contents = f"an unfinished run; {self.resume_advice},"
        elif self.is_finished:
            contents = "a finished run;"
        elif files:
            contents = "other files;"
        else:
            return
        raise FileExistsError(
            f"{self.path} already exists and holds {contents} choose another directory, "
            "or overwrite it"
        )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other writers. The lock is released when the process ends."""
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        with atomic.open_directory(self.path) as descriptor:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FileExistsError(f"another run is writing to {self.path}") from None
            try:
                yield
            finally:
                if is_new and not any(self.path.iterdir()):
                    self.path.rmdir()

    def mark_overwrite(self) -> bool:
        """Record that the finished run is about to be replaced. True if not yet recorded."""
        if not self.is_finished:
            return False
        with self.lock():
            self._publish()
            is_new = not self.staging.is_pending
            self.staging.create()
        return is_new

    def unmark_overwrite(self) -> None:
        """Undo `mark_overwrite`, unless a run has started since."""
        with suppress(FileExistsError), self.lock():
            if self.staging.is_pending:
                self.staging.remove()

    def begin_run(
        self, plan: Plan, initial_weights: Weights, *, resume: bool, overwrite: bool
    ) -> bool:
        """Start a run from these weights, or check one that resumes. False if it is finished."""
        self.check_writable(resume=resume, overwrite=overwrite)
        self._publish()
        saved_plan = self.find_plan(overwrite) if resume else None
        if saved_plan is None:
            self.staging.write_plan(plan, initial_weights)
        elif differences := saved_plan.list_differences(plan):
            raise ValueError(f"cannot resume {self.path}: {'; '.join(differences)}")
        elif not self.staging.is_resumable:
            self.staging.remove()
        return self.staging.is_resumable

    def finish_run(self, run: Run, metrics: dict[str, Any], before_refit: Weights) -> Path:
        """Save `run`, and return its directory. One that diverged never replaces another."""
        target, replaced_files = self, self._list_run_files()
        if run.divergence is not None and self.is_finished:
            name = f"diverged-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
            target = RunDirectory(self.path / name)
            target.path.mkdir()
            self.staging.path.rename(target.staging.path)
        target.staging.commit(run, metrics, before_refit, replaced_files)
        target._publish()
        return target.path

    @contextmanager
    def lock_for_saving(self, overwrite: bool) -> Iterator[None]:
        """`lock`, if `save_run` could write here without replacing more than was asked for."""
        self.check_writable(resume=False, overwrite=overwrite)
        with self.lock():
            self.check_writable(resume=False, overwrite=overwrite)  # another run may have finished
            yield

    def save_run(self, run: Run, metrics: dict[str, Any]) -> None:
        """Save a run that was computed in memory. An error before its commit leaves no trace.

        The saved files become the `source_paths` of its data, as they would be after a load.
        """
        self._publish()
        try:
            self.staging.commit_whole(run, metrics, self._list_run_files())
        except BaseException:
            if not self.staging.is_committed:
                self.staging.remove()
            raise
        self._publish()
        run.data.source_paths[:] = (str(file.absolute()) for file in self._list_run_files())

    def _publish(self) -> None:
        """Move a committed run out of the staging directory, replacing the earlier one."""
        if not self.staging.is_committed:
            return
        names = [*read_manifest(self.staging.manifest)["files"], MANIFEST]
        for file in self._list_run_files():
            if file.name not in names:
                file.unlink()
        self.staging.move_files(names)
