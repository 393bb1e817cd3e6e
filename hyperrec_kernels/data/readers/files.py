"""Opens files and passes each to the reader of its format."""

import glob
import gzip
import io
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hyperrec_kernels.data.messages import DataError, NoRowsError, Report, make_line_error
from hyperrec_kernels.data.options import ReadOptions
from hyperrec_kernels.data.pairs import Pairs, Sources
from hyperrec_kernels.data.readers.columns import Roles
from hyperrec_kernels.data.readers.limits import MAX_ID_BYTES, MAX_LINE_BYTES, check_expansion

if TYPE_CHECKING:  # the parsers are imported only when a file is read
    from hyperrec_kernels.data.readers.tables import Table

FilePath = str | os.PathLike[str]
FileSource = FilePath | Sequence[FilePath]

_BLOCK_BYTES = 2**20
_PARQUET_SIGNATURE = b"PAR1\x15"
_BINARY_SIGNATURES = {
    "MATLAB": rb"MATLAB \d\.\d MAT-file",
    ".npz": rb"PK\x03\x04",
    ".npy": rb"\x93NUMPY",
    "pickle": rb"\x80[\x02-\x05]",
}
_UNSUPPORTED_SIGNATURES = {
    "bzip2": rb"BZh\d1AY",
    "xz": rb"\xfd7zXZ",
    "Excel": rb"\xd0\xcf\x11\xe0",
    "Matrix Market": rb"%%MatrixMarket",
    "HTML and XML": rb"(?i)\s*<(!doctype|html|\?xml)",
    "Git LFS pointer": rb"version https://git-lfs",
}
_JSON_START = r'\s*(\[\s*)?\{\s*"|\s*\[\s*\[\s*["\d]'
_ENCODINGS = ("utf-8", "windows-1252")  # in order of preference, after a byte-order mark


def read_sources(
    options: ReadOptions,
    path: FileSource,
    social: FileSource | None = None,
    valid: FileSource | None = None,
    test: FileSource | None = None,
) -> Sources:
    layout, to_split = options.layout, valid is None or test is None
    roles = options.get_interaction_roles(is_main=True, to_split=to_split, keeps_times=True)
    main = read_files(path, roles, layout)
    links = None if social is None else read_files(social, options.get_link_roles(), hint=layout)
    held_out = (
        None
        if source is None
        else read_files(source, options.get_interaction_roles(), layout, main.layout)
        for source in (valid, test)
    )
    return Sources(main, links, *held_out)


def read_files(
    source: FileSource, roles: Roles, layout: str | None = None, hint: str | None = None
) -> Pairs:
    """The rows of all the files of `source`, whose columns are selected together.

    `layout` overrides the inferred layout of a text file; `hint` applies only to an ambiguous one.
    """
    from hyperrec_kernels.data.readers.concatenation import concatenate_tables
    from hyperrec_kernels.data.readers.table_reader import read_table

    name, partitions = _list_files(source)
    if [*partitions] == [name]:
        content = _open_file(name, roles, layout, hint)
    else:
        tables, report = [], Report()
        for path, partition in partitions.items():
            try:
                content = _open_file(path, roles, layout, hint)
            except NoRowsError:
                report.notes.append(f"{path}: skipped, as it has no rows.")
                continue
            if isinstance(content, Pairs):
                raise DataError(f"{path}: only text, JSON and Parquet tables can be combined")
            tables.append(content.add_constant_columns(partition))
            hint = content.layout or hint
        content = concatenate_tables(name, tables, roles, report)
    pairs = content if isinstance(content, Pairs) else read_table(content, roles)
    return replace(pairs, paths=[os.path.abspath(path) for path in partitions])


def _list_files(source: FileSource) -> tuple[str, dict[str, dict[str, str]]]:
    """The name of `source`, and each of its files with the `key=value` directories above it."""
    given = [source] if isinstance(source, str | os.PathLike) else source
    patterns = [os.fspath(pattern) for pattern in given]
    if not patterns:
        raise DataError("the list of files is empty")
    paths = []
    for pattern in patterns:
        matches = [] if os.path.lexists(pattern) else sorted(glob.glob(pattern, recursive=True))
        for match in matches or [pattern]:
            paths += _list_directory(match) if os.path.isdir(match) else [match]
    unique_paths = {os.path.realpath(path): path for path in paths}.values()
    name = patterns[0] if len(patterns) == 1 else f"{patterns[0]} ... {patterns[-1]}"
    return name, {
        path: dict(part.split("=", 1) for part in Path(path).parent.parts if "=" in part)
        for path in unique_paths
    }


def _list_directory(directory: str) -> list[str]:
    """Names that start with `.` or `_` are metadata, such as Spark's `_SUCCESS`."""
    paths = []
    for name in sorted(os.listdir(directory)):
        if not name.startswith((".", "_")):
            path = os.path.join(directory, name)
            paths += _list_directory(path) if os.path.isdir(path) else [path]
    return paths


def _open_file(name: str, roles: Roles, layout: str | None, hint: str | None) -> "Table | Pairs":
    content, stored_bytes = _read_bytes(name)
    if content.startswith(_PARQUET_SIGNATURE):
        from hyperrec_kernels.data.readers.parquet import open_parquet

        return open_parquet(name, content, stored_bytes)
    for kind, signature in _BINARY_SIGNATURES.items():
        if re.match(signature, content):
            from hyperrec_kernels.data.readers.binary import BinaryFile, read_binary

            return read_binary(BinaryFile(name, content, stored_bytes, layout, hint), kind, roles)
    for kind, signature in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, content):
            raise DataError(f"{name}: {kind} files are not supported; save the data as CSV")

    from hyperrec_kernels.data.readers.json_records import open_json
    from hyperrec_kernels.data.readers.text import open_text

    report = Report()
    text = _decode_text(name, content, report.notes)
    del content  # as large as the text, and not needed beside it
    if re.match(_JSON_START, text):
        return open_json(name, text, roles, layout, hint, report)
    _check_line_lengths(name, text)
    return open_text(name, text, roles, layout, hint, report)


def _read_bytes(name: str) -> tuple[bytes, int]:
    """The decompressed content, and the size of the file."""
    try:
        content = Path(name).read_bytes()
        stored_bytes = len(content)
        if content.startswith(b"\x1f\x8b"):
            content = _decompress_gzip(name, content)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        cause = "cut off" if isinstance(error, EOFError) else "damaged"
        raise DataError(f"{name}: the gzip data is {cause}; copy or download it again") from None
    except OSError as error:
        raise DataError(f"{name}: {error.strerror}; check the path") from None
    if not content:
        raise NoRowsError(f"{name}: is empty; check the export")
    return content, stored_bytes


def _decompress_gzip(name: str, content: bytes) -> bytes:
    """The limit applies to the input consumed so far, so that a large file is refused early."""
    compressed, expanded = io.BytesIO(content), io.BytesIO()
    with gzip.GzipFile(fileobj=compressed) as stream:
        while block := stream.read(_BLOCK_BYTES):
            expanded.write(block)
            check_expansion(name, expanded.tell(), compressed.tell())
    return expanded.getvalue()


def _check_line_lengths(name: str, text: str) -> None:
    start = 0
    while (end := start + MAX_LINE_BYTES + 1) <= len(text):
        if (line_break := text.rfind("\n", start, end)) < 0:
            raise make_line_error(
                name,
                text.count("\n", 0, start) + 1,
                f"is longer than the limit of {MAX_LINE_BYTES >> 20} MiB, and an id may have "
                f"{MAX_ID_BYTES:,} bytes; check the export",
            )
        start = line_break + 1


def _decode_text(name: str, content: bytes, notes: list[str]) -> str:
    """The text, with every line ending as `\\n`."""
    from bs4 import UnicodeDammit

    decoded = UnicodeDammit(content, user_encodings=_ENCODINGS)
    if not (encoding := str(decoded.original_encoding)).startswith("utf"):
        notes.append(f"{name}: is not UTF-8, so it was read as {encoding}.")
    text = io.IncrementalNewlineDecoder(None, True).decode(decoded.unicode_markup or "", True)
    if (index := text.find("\0")) >= 0:
        line = text.count("\n", 0, index) + 1
        raise make_line_error(name, line, "holds a NUL byte; remove it, or save the file as UTF-8")
    return text
