"""Cells and tables of text, in which a user's text cannot become a formula or markup."""

__lazy_modules__ = ["statistics"]

import re
import statistics
from collections.abc import Iterable, Sequence

# Where a spreadsheet may see a formula begin: at the start, or after what it may split cells on.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=['"\s]*[-+=@－＋＝＠])""")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")
# The C0 and C1 controls other than tab and line breaks. A terminal interprets them.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
# An underscore between two alphanumeric characters is not markup.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])")


def escape_controls(label: str) -> str:
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", label)


def escape_formula(label: str) -> str:
    """`label` as a CSV cell that a spreadsheet reads as text, or as the number that it is."""
    return label if _NUMBER.fullmatch(label) else _FORMULA.sub(r"\1'", escape_controls(label))


def escape_markdown(label: str) -> str:
    """`label` as a cell of a Markdown table. Line breaks become spaces."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(escape_controls(label).splitlines()))


def format_mean(values: Sequence[float], digits: int = 4) -> str:
    """The mean and, for several values, ± their sample standard deviation."""
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{digits}f}{deviation}"


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table of Markdown cells, padded so that its columns also align as plain text."""
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
