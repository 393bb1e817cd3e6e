"""Options that several commands share. A field's docstring is its help text."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, UseAppendAction, arg

from hyperrec_kernels.cli.parser import Switch

OptionalFile = Annotated[str | None, arg(metavar="FILE", help_behavior_hint="")]
# It is empty unless the flag is given.
RepeatedId = Annotated[UseAppendAction[list[str]], arg(metavar="ID")]
CutoffList = Annotated[tuple[str, ...], arg(metavar="K [K ...]")]


@dataclass(kw_only=True)
class JsonOptions:
    json: Switch = False
    """print JSON rather than a table"""


@dataclass(kw_only=True)
class DeviceOptions:
    device: str = "auto"
    """cpu, cuda or cuda:N"""


@dataclass(kw_only=True)
class RunOptions(DeviceOptions):
    run_directory: Annotated[Positional[str], arg(metavar="DIR")]
    """a directory that `hyperrec train` wrote"""


@dataclass(kw_only=True)
class RankingOptions:
    k: Annotated[int, arg(aliases=["-k"])] = 10
    """items in each list"""
    candidates: OptionalFile = None
    """the items to choose from, one id on each line"""
    exclude: RepeatedId
    """an item to leave out"""


@dataclass(kw_only=True)
class ScoreOptions:
    include_seen: Switch = False
    """also offer a user the items that they have"""
    rerank: bool = True
    """apply the run's re-ranking; without it, rank as the exported vectors do"""


def parse_integers(flag: str, words: Iterable[str]) -> list[int]:
    """The values of `flag`, which are separated by spaces or by commas."""
    text = " ".join(words)
    try:
        return [int(word) for word in text.replace(",", " ").split()]
    except ValueError:
        raise ValueError(f"{flag} must be integers, got {text!r}") from None


def read_ids(path: str | None) -> list[str] | None:
    if path is None:
        return None
    try:
        return [line for line in Path(path).read_text("utf-8-sig").split("\n") if line.strip()]
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None


def join_ids(ids: list[str], path: str | None) -> list[str] | None:
    """The ids of a repeated flag and then those of a file, or None if neither was given."""
    return (ids or None) if path is None else [*ids, *(read_ids(path) or ())]
