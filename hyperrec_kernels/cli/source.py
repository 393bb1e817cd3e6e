"""The flags that name data files and say how to read them."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tyro

from hyperrec_kernels import datasets
from hyperrec_kernels._core.settings import Settings, list_settings, setting
from hyperrec_kernels.cli.console import print_status
from hyperrec_kernels.cli.parser import make_flag_group, parse_known_flags
from hyperrec_kernels.data import Dataset, ReadOptions, synthetic
from hyperrec_kernels.data.dataset import build_dataset
from hyperrec_kernels.data.preprocessing.assembly import UnsplitData, assemble_matrices
from hyperrec_kernels.data.readers.files import read_sources

# With these, the data flags are incomplete or unused, or the run directory must be marked first.
_DEFERRING_FLAGS = {"-h", "--help", "--config", "--resume", "--overwrite"}
_preloaded: list[UnsplitData] = []


@dataclass(frozen=True)
class DataFiles(Settings):
    data: str | None = setting(
        None,
        "interactions: files, a directory, or the name of a public set such as filmtrust "
        "(default: a synthetic set)",
        metavar="PATH [PATH ...]",
        is_variadic=True,
    )
    social: str | None = setting(None, "links between users", metavar="PATH")
    valid: str | None = setting(
        None, "validation interactions (default: split from the main data)", metavar="PATH"
    )
    test: str | None = setting(
        None, "test interactions (default: split from the main data)", metavar="PATH"
    )


def declare_flags(settings_class: type[Settings], exclude: Collection[str] = ()) -> Any:
    """The annotation for a dict field that receives the given flags of `settings_class`."""
    specs = (spec for spec in list_settings(settings_class) if spec.name not in exclude)
    return tyro.conf.arg(constructor=make_flag_group(specs))


def assemble_source(source: dict[str, Any]) -> UnsplitData:
    """The matrices for the given flags, which override a public set's own. This needs no torch."""
    flags = dict(source)
    paths = [data] if isinstance(data := flags.pop("data"), str) else data
    files, keywords = {"path": paths}, dict[str, Any]()
    if len(paths) == 1 and datasets.is_dataset_name(paths[0]):
        files, keywords = datasets.fetch_with_options(paths[0])
    files |= {name: flags.pop(name) for name in ("social", "valid", "test") if name in flags}
    options = ReadOptions(**keywords | flags)
    return assemble_matrices(read_sources(options, **files), options)


@contextmanager
def preload_source(arguments: Sequence[str]) -> Iterator[None]:
    """Read the data flags among `arguments` now, for the `read_source` call within the block.

    A bad file is then refused before torch is imported. Usage errors are left to the command.
    """
    flags = make_flag_group((*list_settings(DataFiles), *list_settings(ReadOptions)))
    is_deferred = any(argument.partition("=")[0] in _DEFERRING_FLAGS for argument in arguments)
    if not is_deferred and "data" in (source := parse_known_flags(flags, arguments)):
        _preloaded.append(assemble_source(source))
    try:
        yield
    finally:
        _preloaded.clear()


def read_source(source: dict[str, Any], seed: int) -> Dataset:
    """The data set that `source`, the given flags of `DataFiles` and `ReadOptions`, describes."""
    if "data" in source:
        return build_dataset(_preloaded.pop() if _preloaded else assemble_source(source), seed)
    if source:
        raise ValueError(f"--{next(iter(source)).replace('_', '-')} needs --data")
    print_status("no --data given: using the built-in synthetic data set")
    return synthetic(seed)
