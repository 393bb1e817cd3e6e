"""JSON and NumPy files that are written atomically and hold no pickles."""

import json
import math
import mmap
import os
import struct
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from hyperrec_kernels.runs.atomic import write_atomically

ALIGNMENT = 64  # of each array's data in an archive, so that it can be memory-mapped
# A member's local header, with its ZIP64 field and the header of the padding field.
_ZIP_HEADER_BYTES, _ZIP_PADDING_ID = 30 + 20 + 4, 0xD935
_ZIP_NAME_LENGTH_OFFSET = 26  # in a local header; the length of the extra fields follows it
_STRING_CHUNK_BYTES = 1 << 22


def write_archive(stream: BinaryIO, arrays: Iterable[tuple[str, Tensor | Sequence[str]]]) -> None:
    """An .npz archive. Tensors are stored uncompressed and aligned, and strings compressed."""
    with zipfile.ZipFile(stream, "w") as archive:
        for key, array in arrays:
            info = zipfile.ZipInfo(f"{key}.npy")
            if isinstance(array, Tensor):
                size = (
                    -(stream.tell() + _ZIP_HEADER_BYTES + len(info.filename.encode())) % ALIGNMENT
                )
                info.extra = struct.pack("<HH", _ZIP_PADDING_ID, size) + bytes(size)
            else:
                info.compress_type = zipfile.ZIP_DEFLATED
            with archive.open(info, "w", force_zip64=True) as member:
                if isinstance(array, Tensor):
                    np.save(member, array.numpy(force=True), allow_pickle=False)
                else:
                    _write_strings(member, array)


def _write_strings(member: Any, strings: Sequence[str]) -> None:
    """NumPy pads every string to the longest, so the padded array is built a chunk at a time."""
    dtype = np.dtype(f"<U{max([1, *map(len, strings)])}")
    header = {"descr": dtype.str, "fortran_order": False, "shape": (len(strings),)}
    np.lib.format.write_array_header_1_0(member, header)
    step = max(_STRING_CHUNK_BYTES // dtype.itemsize, 1)
    for start in range(0, len(strings), step):
        member.write(np.array(strings[start : start + step], dtype).tobytes())


def write_json(
    file: Path, content: Mapping[str, Any], sources: Iterable[str | Path] | None = None
) -> None:
    """`sources` limit who can read the file, as in `write_atomically`."""
    with write_atomically(file, sources) as stream:
        stream.write(json.dumps(content, indent=1).encode() + b"\n")


def write_tensors(file: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """An .npz archive that only its owner can read."""
    with write_atomically(file, None) as stream:
        write_archive(stream, tensors)


@contextmanager
def _report_damage(stream: BinaryIO) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # zipfile and NumPy raise many types on corrupt input
        raise ValueError(f"{stream.name} is damaged: {error}") from error


def iterate_archive(stream: BinaryIO) -> Iterator[tuple[str, Tensor]]:
    """The name and the value of each tensor in an open .npz archive."""
    with _report_damage(stream), zipfile.ZipFile(stream) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                array = np.lib.format.read_array(member)
                if member.read(1):  # zipfile checks the CRC only at the end of a member
                    raise ValueError(f"{name} is longer than its header states")
            yield name.removesuffix(".npy"), torch.from_numpy(array)


def map_archive(stream: BinaryIO) -> dict[str, Tensor]:
    """The tensors of an open archive from `write_archive`, as copy-on-write maps of the file."""
    tensors = {}
    with _report_damage(stream), zipfile.ZipFile(stream) as archive:
        content = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
        for info in archive.infolist():
            content.seek(info.header_offset + _ZIP_NAME_LENGTH_OFFSET)
            content.seek(sum(struct.unpack("<HH", content.read(4))), os.SEEK_CUR)
            np.lib.format.read_magic(content)
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(content)
            array = np.frombuffer(content, dtype, math.prod(shape), content.tell())
            array = array.reshape(shape, order="F" if is_fortran else "C")
            tensors[info.filename.removesuffix(".npy")] = torch.from_numpy(array)
    return tensors


def parse_file(stream: BinaryIO) -> dict[str, Any]:
    """The content of an open .json or .npz file."""
    if not stream.name.endswith(".json"):
        return dict(iterate_archive(stream))
    with _report_damage(stream):
        return dict(json.load(stream))


def read_file(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        return parse_file(stream)
