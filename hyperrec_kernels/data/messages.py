"""Errors and notes about the input."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


class DataError(ValueError):
    """Input that cannot be used. The message is one line: the location, the cause and the fix."""


class NoRowsError(DataError):
    """A file has no rows, which is an error only if no other file is read with it."""


@contextmanager
def report_damage(name: str, kind: str) -> Iterator[None]:
    """Convert any error of the library that reads a file of this `kind` to a DataError."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # the libraries raise a dozen unrelated types on a damaged file
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        cause = cause if cause.isprintable() else repr(cause)
        advice = "with save -v7" if kind == "MATLAB" else "as CSV"
        raise DataError(
            f"{name}: cannot be read as a {kind} file ({cause}); copy it again, or save it {advice}"
        ) from error


def make_line_error(name: str, line: int, problem: str) -> DataError:
    return DataError(f"{name}, line {line}: {problem}")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def note_count(notes: list[str], name: str, count: int, noun: str, template: str) -> None:
    """Append `template` with `count` and `noun` substituted for `{}`, unless `count` is 0."""
    if count:
        notes.append(f"{name}: {template.replace('{}', format_count(count, noun), 1)}.")


@dataclass
class Report:
    """What was dropped or merged: `notes` in words, and `dropped` as counts by cause."""

    notes: list[str] = field(default_factory=list)
    dropped: dict[str, int] = field(default_factory=dict)

    def extend(self, other: "Report") -> None:
        self.notes += other.notes
        for cause, count in other.dropped.items():
            self.dropped[cause] = self.dropped.get(cause, 0) + count

    def record_dropped(self, cause: str, name: str, count: int, noun: str, template: str) -> None:
        self.dropped[cause] = self.dropped.get(cause, 0) + int(count)
        note_count(self.notes, name, int(count), noun, template)
