"""Public data sets by name: downloaded once, checked against their SHA-256, and credited."""

__lazy_modules__ = ["http.client", "urllib.error", "urllib.request"]

import http.client
import os
import sys
import time
import urllib.error
import urllib.request
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any

from hyperrec_kernels.data import DataError, Dataset
from hyperrec_kernels.data.registry import REGISTRY, PublicDataset
from hyperrec_kernels.runs.atomic import write_atomically
from hyperrec_kernels.runs.permissions import inherit_permissions

__all__ = ["fetch", "load", "names"]

_HOST = "https://raw.githubusercontent.com"
_READ_TIMEOUT_SECONDS, _TOTAL_TIMEOUT_SECONDS = 30, 600  # for each attempt
_RETRY_DELAY_SECONDS = (1, 3, 9)
_MAX_BYTES = 2**28  # far above any file in the registry


def names() -> list[str]:
    """The names of the public sets."""
    return list(REGISTRY)


def load(name: str, **options: Any) -> Dataset:
    """A public set, with its links and published split. `options` go to `Dataset.from_files`."""
    files, read_options = fetch_with_options(name)
    return Dataset.from_files(**(files | read_options | options))


def fetch(name: str) -> dict[str, Path]:
    """A set's files in the cache, under the argument names of `Dataset.from_files`."""
    entry = _get_entry(name)
    print(f"{name}: {entry.credit}", file=sys.stderr)
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    cache_directory = Path(os.environ.get("HYPERREC_CACHE") or Path(cache_home, "hyperrec"))
    host = (os.environ.get("HYPERREC_MIRROR") or _HOST).rstrip("/")
    paths = {}
    for part, (remote_path, sha256, member) in entry.files.items():
        path = cache_directory.expanduser() / name / PurePosixPath(remote_path).name
        _retrieve_file(f"{host}/{entry.origin}/{remote_path}", sha256, path)
        paths[part] = path if member is None else _extract_member(path, member)
    return paths


def is_dataset_name(text: str) -> bool:
    """Whether a command-line path means a public set. A file of that name has priority."""
    return text in REGISTRY and not os.path.isfile(text)


def fetch_with_options(name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The files of a set that has interactions, and the options that read them."""
    if "path" not in _get_entry(name).files:
        raise DataError(f"{name} has links and no interactions; count its motifs with --social")
    return dict(fetch(name)), dict(_get_entry(name).options)


def _get_entry(name: str) -> PublicDataset:
    if name not in REGISTRY:
        raise DataError(f"no public data set is named {name!r}; there are {', '.join(REGISTRY)}")
    return REGISTRY[name]


def _retrieve_file(url: str, sha256: str, path: Path) -> None:
    """Download `url` to `path`, unless `path` already has this checksum."""
    import pooch  # not at the top: Python 3.12 has no lazy imports, and may lack pooch

    try:
        pooch.retrieve(url, f"sha256:{sha256}", path.name, path.parent, downloader=_download_file)
    except (OSError, ValueError, http.client.HTTPException) as error:
        advice = f"try again, or save that file as {path}"
        raise DataError(f"{url}: the download failed ({error}); {advice}") from error


def _download_file(url: str, temporary_path: str, _pooch: object) -> None:
    """Pooch's own downloader has no limit on the total time or size, and no `file:` URLs."""
    for delay in (*_RETRY_DELAY_SECONDS, None):
        try:
            content = _request_content(url)
            break
        except (OSError, ValueError, http.client.HTTPException) as error:
            if delay is None or not _is_transient(error):
                raise
            print(f"the download failed ({error}); retrying in {delay} s", file=sys.stderr)
            time.sleep(delay)
    Path(temporary_path).write_bytes(content)
    inherit_permissions(Path(temporary_path), [])  # pooch creates it owner-only


def _request_content(url: str) -> bytes:
    deadline, content = time.monotonic() + _TOTAL_TIMEOUT_SECONDS, bytearray()
    with urllib.request.urlopen(url, timeout=_READ_TIMEOUT_SECONDS) as response:
        expected_size = int(response.headers.get("Content-Length", 0))
        while block := response.read1(2**16):
            content += block
            if max(len(content), expected_size) > _MAX_BYTES:
                raise ValueError(f"the response is above the limit of {_MAX_BYTES:,} bytes")
            if time.monotonic() > deadline:
                raise TimeoutError(f"timed out after {_TOTAL_TIMEOUT_SECONDS} s")
    if len(content) < expected_size:
        raise ConnectionError(f"cut off at {len(content):,} of {expected_size:,} bytes")
    return bytes(content)


def _is_transient(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        error.close()
        return error.code in (408, 429) or error.code >= 500
    return not isinstance(error, ValueError | http.client.InvalidURL)


def _extract_member(archive_path: Path, member: str) -> Path:
    """Extract the file named `member` next to its zip archive, unless it is there and intact."""
    with zipfile.ZipFile(archive_path) as archive:
        matches = [name for name in archive.namelist() if PurePosixPath(name).name == member]
        if len(matches) != 1:
            raise DataError(f"{archive_path}: expected one {member} among {archive.namelist()}")
        path, content = archive_path.with_name(member), archive.read(matches[0])
    if not path.is_file() or path.read_bytes() != content:
        with write_atomically(path, [archive_path]) as stream:
            stream.write(content)
    return path
