"""Detects values in an id column that are more likely missing or damaged than ids."""

import re
import unicodedata
from itertools import islice

from hyperrec_kernels.data.id_text import find_inexact_floats
from hyperrec_kernels.data.messages import note_count
from hyperrec_kernels.data.pairs import Ids, Mask
from hyperrec_kernels.data.readers.columns import LINKS
from hyperrec_kernels.data.readers.tables import Table
from hyperrec_kernels.data.readers.values import MISSING_WORDS

_DECIMAL = re.compile(r"\d+\.\d+")
# Without a decimal separator or a sign, `12e34` may be a hexadecimal id.
_SCIENTIFIC = re.compile(r"-?\d([.,]\d+[eE]\+?|[eE]\+)\d+")
_LONG_FLOAT = re.compile(r"-?\d{16,}\.0+")


def _has_lost_digits(label: str) -> bool:
    if _LONG_FLOAT.fullmatch(label):
        return bool(find_inexact_floats(float(label)))
    return bool(_SCIENTIFIC.fullmatch(label))


def _list_non_integers(ids: Ids) -> list[str]:
    if (joined := "".join(ids.labels)).isascii() and joined.isdecimal():
        return []
    return [s for s in ids.labels if not (s.isascii() and s.removeprefix("-").isdecimal())]


def find_missing_ids(ids: Ids, *markers: str) -> Mask:
    """The empty ids, `markers`, and words such as `NA` if every other id is a number."""
    words = (label for label in _list_non_integers(ids) if not _DECIMAL.fullmatch(label))
    labels = list(islice(words, len(MISSING_WORDS)))
    is_numeric = len(labels) < len(ids.labels) and all(x.lower() in MISSING_WORDS for x in labels)
    return ids.find_label("", *markers, *(labels if is_numeric else ()))


def check_ids(table: Table, ids: Ids, noun: str) -> None:
    """Raise on damage, and note what is only doubtful."""

    def find_row(label: str) -> int:
        return int(ids.find_label(label).argmax())

    name, notes = table.name, table.report.notes
    if not (words := _list_non_integers(ids)):
        return
    if rounded := next(filter(_has_lost_digits, words), None):
        raise table.create_error(
            find_row(rounded),
            f"the {noun} {rounded!r} was rounded: ids written as floats lose digits, so different "
            "ids merge; export the column as text",
        )
    word, total = words[0], len(ids.labels)
    # An edge list numbers its nodes, whereas a catalog may mix numbers with other codes.
    is_stray = (
        noun in (role.noun for role in LINKS)
        and total >= 10
        and len(words) <= max(1, total // 100)
        and ids.find_label(word).sum() == 1
    )
    if is_stray and not any(f'"{word}"' in text for text in table.source_texts):
        raise table.create_error(
            find_row(word),
            f"the {noun} {word!r} is not a whole number like the others; "
            "correct it, or put it in double quotes if it is a real id",
        )
    if decimal := next(filter(_DECIMAL.fullmatch, words), None):
        notes.append(f"{name}: read decimals like {decimal!r} as {noun} ids, exactly as written.")
    elif 2 * len(words) <= total:
        template = f"kept {{}} like {word!r} among numbers"
        note_count(notes, table.get_location(find_row(word)), len(words), f"{noun} id", template)
    folded = {unicodedata.normalize("NFKC", label).casefold() for label in words}
    note_count(
        notes,
        name,
        len(words) - len(folded),
        f"{noun} id",
        "kept {} apart from others that differ only in letter case or Unicode form",
    )
