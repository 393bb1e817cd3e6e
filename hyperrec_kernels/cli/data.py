"""`hyperrec data`."""

import dataclasses
import json
from typing import Annotated, Any

from tyro.conf import Positional, arg

from hyperrec_kernels.cli.options import JsonOptions
from hyperrec_kernels.cli.source import DataFiles, assemble_source, declare_flags
from hyperrec_kernels.data import DataError, ReadOptions


@dataclasses.dataclass(kw_only=True)
class Options(JsonOptions):
    """Show what a data set holds, and what is dropped in reading it."""

    path: Annotated[Positional[list[str]], arg(metavar="PATH [PATH ...]")]
    """interactions: files, a directory, or the name of a public set such as filmtrust"""
    data: Annotated[dict[str, Any], declare_flags(DataFiles, exclude=["data"])]
    reading: Annotated[dict[str, Any], declare_flags(ReadOptions)]


def run_command(options: Options) -> None:
    data = assemble_source({"data": options.path} | options.data | options.reading)
    parts = [part for part in (data.main, data.valid, data.test) if part is not None]
    counts = {
        "users": len(data.users),
        "items": len(data.items),
        "interactions": sum(part.nnz for part in parts),
        "links": 0 if data.social is None else data.social.nnz,
    }
    try:
        sizes = (part.nnz for part in data.split(seed=0))  # the same for every seed
        counts |= zip(("train", "valid", "test"), sizes, strict=True)
    except DataError as error:  # a file too small to split can still be inspected
        data.report.notes.append(f"{error}.")
    if data.new_users is not None:
        counts["new_users"] = len(data.new_users.ids)
    if options.json:
        print(json.dumps(counts | dataclasses.asdict(data.report), indent=1))
        return
    for name, count in counts.items():
        print(f"{name:12}{count:14,}")
    for note in data.report.notes:
        print(f"note: {note}")
