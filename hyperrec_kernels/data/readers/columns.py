"""The roles that a column can have, and the names that indicate each."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from hyperrec_kernels.data.messages import DataError


class Role(NamedTuple):
    """What a column holds, and its usual names (as `normalize_name` spells them), likeliest first.

    `weak_names` indicate the role only if no other column competes for it. `chosen` is the name,
    or the position from 1, that the user gave. A `required` column needs a value in every row.
    `needs_exact_dates` is false where only the order of the times matters. `previous` is the
    column that had this role in earlier data: its name, or its index and the table's width.
    With `ignores_errors`, a column that cannot be parsed is skipped with a note.
    """

    noun: str
    names: Sequence[str]
    weak_names: Sequence[str] = ()
    chosen: str | int | None = None
    required: bool = True
    event_weights: Mapping[str, float] = {}
    needs_exact_dates: bool = False
    previous: str | Sequence[int] | None = None
    ignores_errors: bool = False

    def find_named(self, header: Sequence[str], taken: Collection[int] = ()) -> Iterator[int]:
        """The positions that have a usual name, likeliest first."""
        return _find_names(header, self.names, taken)

    def find(self, header: Sequence[str], taken: Collection[int | None] = ()) -> int | None:
        """The likeliest position by any name: chosen, previous, usual or weak."""
        names = [*self.names, *self.weak_names]
        for name in (self.previous, self.chosen):
            if isinstance(name, str) and not name.isdecimal():
                names.insert(0, normalize_name(name))
        return next(_find_names(header, names, taken), None)


Roles = tuple[Role, ...]  # the two ids come first

_ID_SUFFIXES = ("id", "uuid", "key", "idx", "no", "number", "code")


def _add_id_suffixes(stems: str) -> list[str]:
    suffixes = ("id", "", *_ID_SUFFIXES[1:], "name")
    return [stem + suffix for stem in stems.split() for suffix in suffixes]


USER = Role(
    "user",
    _add_id_suffixes("user uid customer member visitor reviewer client buyer account person"),
    _add_id_suffixes("email login"),
)
ITEM = Role(
    "item",
    [
        *_add_id_suffixes(
            "item iid product movie book track song artist business article sku asin isbn"
            " game video venue"
        ),
        "stockcode",
        "contentid",
    ],
    _add_id_suffixes("title location"),
)
INTERACTIONS = (USER, ITEM)
LINKS = (
    Role(
        "source",
        _add_id_suffixes(
            "source src from fromnode fromuser truster trustor follower user1 user uid"
        ),
    ),
    Role(
        "target",
        _add_id_suffixes(
            "target dst to tonode touser trustee followee followed following user2 friend"
        ),
    ),
)
_SCALE_NAMES = "rating stars score overall label liked clicked"
_COUNT_NAMES = "weight count plays value quantity"
RATING = Role("rating", f"{_SCALE_NAMES} {_COUNT_NAMES}".split())
LINK_WEIGHT = Role("rating", ["trust", "sign", *RATING.names], required=False)
WEIGHT = Role("weight", ())
_EVENT_STEMS = "event action behavior behaviour interaction activity"
EVENT = Role(
    "event",
    [*(x + suffix for x in _EVENT_STEMS.split() for suffix in ("type", "name", "")), "type"],
)
MATRIX_CELLS = "value"  # as `weight_column`, it selects the cells of a matrix
_TIME_NAMES = "timestamp datetime date time ts createdat eventtime unixreviewtime"
TIME = Role("time", _TIME_NAMES.split())

_ATTRIBUTE_WORDS = {"price", "amount", "type", "category", "genre", "genres", "status", "age"}
_TRANSACTION_WORDS = re.compile(
    r"(order|invoice|session|transaction|basket|cart|receipt|review|event|row)"
    rf"({'|'.join(_ID_SUFFIXES)})?"
)
# A date with such a name belongs to the user or the item, not to their interaction.
_ATTRIBUTE_DATE = re.compile("release|publi|birth|dob|signup|regist|join|expir")
_AGGREGATE_WORDS = {"avg", "average", "mean", "min", "max"}


def normalize_name(name: str) -> str:
    """Drop case, punctuation and RecBole's type: `User_ID:token` becomes `userid`."""
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name.casefold())


def _split_words(name: str) -> list[str]:
    """`InvoiceDate` and `invoice_date:float` both give ["invoice", "date"]."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|:(token|float)(_seq)?$", " ", name)
    return re.findall(r"[^\W_]+", spaced.casefold()) or [""]


def _find_names(
    header: Sequence[str], names: Sequence[str], taken: Collection[int | None]
) -> Iterator[int]:
    positions = {
        normalize_name(text): position
        for position, text in reversed(list(enumerate(header)))
        if position not in taken
    }
    return (positions[name] for name in names if name in positions)


def find_named_ids(header: Sequence[str], roles: Roles) -> tuple[int | None, int | None]:
    left = roles[0].find(header)
    return left, roles[1].find(header, taken=[left])


def has_id_suffix(name: str) -> bool:
    words = _split_words(name)
    return len(words) > 1 and words[-1] in _ID_SUFFIXES


def suggests_role(name: str, role: Role) -> bool:
    """Whether `name` is a usual or weak name of an id role, or has one among its words."""
    return not {*role.names, *role.weak_names}.isdisjoint(
        [normalize_name(name), *_split_words(name)]
    )


def suggests_value(name: str, role: Role) -> bool:
    """Whether `name` ends in a usual name of a rating or weight, as `Book-Rating` does."""
    words = _split_words(name)
    return words[-1] in role.names and _AGGREGATE_WORDS.isdisjoint(words)


def suggests_count(name: str) -> bool:
    return _split_words(name)[-1] in _COUNT_NAMES.split()


def suggests_time(name: str) -> bool:
    words = _split_words(name)
    return words[-1] == "at" or not set(TIME.names).isdisjoint(words)


def suggests_date(name: str) -> bool:
    """Unlike `suggests_time`, false for a name such as `watch_time`, which may be a duration."""
    return not {"date", "datetime", "timestamp"}.isdisjoint(_split_words(name))


def suggests_attribute_date(name: str) -> bool:
    return bool(_ATTRIBUTE_DATE.search(normalize_name(name)))


def suggests_transaction(name: str) -> bool:
    return bool(_TRANSACTION_WORDS.fullmatch(normalize_name(name)))


def suggests_row_index(name: str) -> bool:
    return bool(re.fullmatch(r"|id|index(level\d+)?|unnamed\d+", normalize_name(name)))


def suggests_non_id(name: str) -> bool:
    return (
        suggests_row_index(name)
        or normalize_name(name) in TIME.names
        or suggests_time(name)
        or _split_words(name)[-1] in {*LINK_WEIGHT.names, *_ATTRIBUTE_WORDS}
    )


def suggests_list(name: str, role: Role) -> bool:
    """Whether `name` denotes several ids of `role`, as `items` and `item_id_list` do."""
    normalized = normalize_name(name)
    stem = re.sub(r"(list|seq|sequence|history|s)$", "", normalized)
    is_sequence = stem != normalized or name.endswith(":token_seq")
    return normalized == "history" or (is_sequence and stem in role.names)


def selects_matrix_cells(role: Role) -> bool:
    return role.noun == WEIGHT.noun and role.chosen == MATRIX_CELLS


def refuse_chosen_columns(name: str, roles: Roles, description: str) -> None:
    for role in roles:
        if role.required and role.chosen is not None and not selects_matrix_cells(role):
            raise DataError(f"{name}: is {description}, so --{role.noun}-column does not apply")
