"""The manifest of a run: its record, and the size and SHA-256 of each of its files.

Format 3 is extensible. Readers verify every listed file, and ignore the files, keys and arrays that
they do not know. An addition that must not be ignored is listed in `required_features`.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from hyperrec_kernels.runs import storage
from hyperrec_kernels.runs.migrations import FORMAT_1_FILES, migrate_record

FORMAT_VERSION = 3
MANIFEST = "run.json"
DATA_FILES = ("data.json", "data.npz")
WEIGHTS_BEFORE_REFIT = "weights-before-refit.npz"
# Every file of a finished run other than the manifest.
RUN_FILES = (*FORMAT_1_FILES, "curves.png", WEIGHTS_BEFORE_REFIT)
RERANKING_FEATURE = "reranking"
RERANKING_FEATURES = (
    RERANKING_FEATURE,
    "reranking_terms",  # its `neighbor_power`, friends and biases
    "reranking_degrees",  # its `degree_power` and `rarity_weight`
)
RECENCY_FEATURE = "recency"
_SUPPORTED_FEATURES = frozenset((*RERANKING_FEATURES, RECENCY_FEATURE))
_MIN_MAPPED_BYTES = 2**22


class UnsupportedFormatError(ValueError):
    """The run was written by a later release."""


@contextmanager
def report_missing_fields(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"{path} is damaged: a field is missing or invalid ({error})") from error


def _hash_record(record: dict[str, Any]) -> str:
    """The SHA-256 of the canonical JSON of `record`, without its `sha256` key."""
    content = {key: x for key, x in json.loads(json.dumps(record)).items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _describe_file(stream: BinaryIO) -> dict[str, Any]:
    digest = hashlib.file_digest(stream, "sha256")  # type: ignore[call-overload]
    entry = {"bytes": stream.tell(), "sha256": digest.hexdigest()}
    stream.seek(0)
    return entry


def write_manifest(
    file: Path, record: dict[str, Any], names: Iterable[str], sources: Iterable[str | Path]
) -> None:
    """Write `record` with the checksums of `names`, which are in the directory of `file`."""
    files = {}
    for name in names:
        with file.with_name(name).open("rb") as stream:
            files[name] = _describe_file(stream)
    record = {"format_version": FORMAT_VERSION, "required_features": [], **record, "files": files}
    storage.write_json(file, record | {"sha256": _hash_record(record)}, sources)


def parse_manifest(stream: BinaryIO) -> dict[str, Any]:
    """A verified manifest, migrated to the current format."""
    record, file = storage.parse_file(stream), Path(stream.name)
    with report_missing_fields(file):
        version = record["format_version"]
        has_checksum = version == FORMAT_VERSION or "sha256" in record
        if has_checksum and record["sha256"] != _hash_record(record):
            raise ValueError(f"{file} is damaged: its content does not match its checksum")
        features = sorted(set(record.get("required_features", ())) - _SUPPORTED_FEATURES)
        if features or version not in range(1, FORMAT_VERSION + 1):
            needed = f"needs {', '.join(features)}" if features else f"has format version {version}"
            raise UnsupportedFormatError(
                f"{file.parent} {needed}, which this release cannot read; upgrade hyperrec_kernels"
            )
        record = migrate_record(record)
        if invalid := [name for name in record["files"] if "/" in name or name[:1] in ("", ".")]:
            raise ValueError(f"{file} is damaged: it lists the file name {invalid[0]!r}")
    return record


def read_manifest(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        return parse_manifest(stream)


class Snapshot:
    """A manifest's record with its files held open, so that later renames do not affect a reader.

    Each file comes from the first of `directories` that has it. `stack` closes them. With `mmap`,
    the large archives that have a recorded size are mapped, and only that size is verified.
    """

    def __init__(
        self,
        manifest: BinaryIO,
        directories: Sequence[Path],
        stack: ExitStack,
        *,
        mmap: bool = False,
    ) -> None:
        self.record, self.directory = parse_manifest(manifest), directories[-1]
        self.streams: dict[str, BinaryIO] = {}
        for name in self.record["files"]:
            for directory in directories:
                with suppress(FileNotFoundError):
                    self.streams[name] = stack.enter_context((directory / name).open("rb"))
                    break
        self.mapped_names = {
            name
            for name, entry in self.record["files"].items()
            if mmap and name.endswith(".npz") and (entry or {}).get("bytes", 0) > _MIN_MAPPED_BYTES
        }

    @property
    def paths(self) -> list[Path]:
        """The final paths of the files."""
        return [self.directory / name for name in (*self.streams, MANIFEST)]

    def verify_files(self) -> None:
        """Check the files that exist. A missing one is an error only when it is read."""
        for name, stream in self.streams.items():
            if (entry := self.record["files"][name]) is None:
                continue
            if name in self.mapped_names:
                description = {"bytes": os.fstat(stream.fileno()).st_size}
            else:
                description = _describe_file(stream)
            if any(entry.get(key) != value for key, value in description.items()):
                raise ValueError(
                    f"{stream.name} is damaged, or belongs to another run: "
                    "it does not match its checksum in the manifest"
                )

    def read_file(self, name: str) -> dict[str, Any]:
        if name not in self.streams:
            raise ValueError(f"{self.directory} is damaged: {name} is missing")
        parse = storage.map_archive if name in self.mapped_names else storage.parse_file
        return parse(self.streams[name])
