"""Assigns a table's columns to roles: as the user chose, or from their names and values together.

An id column is inferred only where one reading remains. Otherwise the error names the candidates.
"""

from collections.abc import Sequence
from itertools import chain

from hyperrec_kernels.data.messages import DataError
from hyperrec_kernels.data.readers import columns
from hyperrec_kernels.data.readers.columns import EVENT, WEIGHT, Role, Roles, normalize_name
from hyperrec_kernels.data.readers.profiles import Profile
from hyperrec_kernels.data.readers.tables import Table

HISTORY = "item list"  # a column of lists beside a column of single items


def select_columns(table: Table, roles: Roles) -> dict[str, int]:
    """Each role's position, by its noun. A rating, weight or time that is absent is left out."""
    selection = _Selection(table, roles)
    selection.assign_chosen()
    selection.assign_previous()
    if table.header:
        selection.assign_named_ids()
    selection.assign_event()
    selection.assign_remaining_ids()
    for role in roles[2:]:
        if role.noun not in (*selection.positions, EVENT.noun, WEIGHT.noun):
            find_column = selection.find_time if role.noun == "time" else selection.find_rating
            if (column := find_column(role)) is not None:
                selection.positions[role.noun] = column.position
    nouns = [*(role.noun for role in roles), HISTORY]
    return {noun: selection.positions[noun] for noun in nouns if noun in selection.positions}


class _Selection:
    def __init__(self, table: Table, roles: Roles) -> None:
        self.table, self.roles = table, roles
        self.profiles = [Profile(table, position) for position in range(table.width)]
        self.positions: dict[str, int] = {}

    def get_unassigned(self) -> list[Profile]:
        taken = set(self.positions.values())
        return [column for column in self.profiles if column.position not in taken]

    def get_named(self, role: Role) -> list[Profile]:
        positions = role.find_named(self.table.header or (), self.positions.values())
        return [self.profiles[position] for position in positions]

    def assign_chosen(self) -> None:
        for role in self.roles:
            if role.chosen is not None and (position := self._find_chosen(role)) is not None:
                self.positions[role.noun] = position
        # One column may be both the rating and the weight.
        if any(
            len(set(positions)) < len(positions)
            for ignored in ("rating", "weight")
            if (positions := [n for noun, n in self.positions.items() if noun != ignored])
        ):
            nouns = " and ".join(self.positions)
            raise DataError(f"{self.table.name}: one column was chosen twice, among {nouns}")

    def _find_chosen(self, role: Role) -> int | None:
        chosen, names = str(role.chosen), list(self.table.header or ())
        if chosen in names:
            return names.index(chosen)
        if chosen.isdecimal() and 1 <= int(chosen) <= self.table.width:
            return int(chosen) - 1
        if normalize_name(chosen) in (spellings := [normalize_name(name) for name in names]):
            return spellings.index(normalize_name(chosen))
        if not role.required:
            return None
        raise DataError(
            f"{self.table.name}: has no column {chosen!r} "
            f"{f'among {names}' if names else 'and no header'}; give --{role.noun}-column a name "
            f"in the header, or a position from 1 to {self.table.width}"
        )

    def assign_previous(self) -> None:
        """A few further rows may be too little evidence to infer the columns again."""
        for role in self.roles:
            for column in self.get_unassigned():
                if role.previous == (column.name or [column.position, self.table.width]):
                    self.positions.setdefault(role.noun, column.position)

    def assign_event(self) -> None:
        """The column that holds one of the listed events, or else has a usual name."""
        for role in self.roles:
            if role.event_weights and role.noun not in self.positions:
                named = self.get_named(role)
                # A numeric code is evidence only under a usual name.
                unnamed = [c for c in self.get_unassigned() if not c.is_numeric]
                matching = [
                    column
                    for column in (*named, *unnamed)
                    if any(text.casefold() in role.event_weights for text in column.texts)
                ]
                if found := matching or named:
                    self.positions[role.noun] = found[0].position

    def assign_named_ids(self) -> None:
        for role in self.roles[:2]:
            if role.noun not in self.positions and (named := self.get_named(role)):
                self.positions[role.noun] = self._select_named(role, named).position
        role = self.roles[1]
        if role.chosen is None:
            for column in self.get_unassigned():
                if columns.suggests_list(column.name, role) and holds_lists(column):
                    noun = HISTORY if role.noun in self.positions else role.noun
                    self.positions.setdefault(noun, column.position)

    def _select_named(self, role: Role, named: list[Profile]) -> Profile:
        """The likeliest name wins, unless it has few values and another id column has many."""
        best = named[0]
        if normalize_name(best.name).startswith(role.noun) or not best.is_categorical:
            return best
        other_role = self.roles[role is self.roles[0]]
        alternatives = [
            column
            for column in self.get_unassigned()
            if (column in named or columns.has_id_suffix(column.name))
            and other_role.find(self.table.header or ()) not in (None, column.position)
            and not columns.suggests_transaction(column.name)
            and column.has_id_cardinality
        ]
        if alternatives:
            raise self._create_ambiguity_error([role], [best, *alternatives])
        return best

    def assign_remaining_ids(self) -> None:
        roles = [role for role in self.roles[:2] if role.noun not in self.positions]
        if not roles:
            return
        candidates = [column for column in self.get_unassigned() if self._can_be_id(column)]
        if len(candidates) < len(roles):
            noun, table = roles[-1].noun, self.table
            raise DataError(
                f"{table.name}: found no {noun} column among "
                f"{table.format_columns()}; "
                f"name it {noun}, or pass --{noun}-column"
            )
        select = self._select_with_header if self.table.header else self._select_without_header
        selected = select(roles, candidates)
        if selected is None:
            raise self._create_ambiguity_error(roles, candidates)
        if len(roles) == 2 and any(
            columns.suggests_role(column.name, role)
            for column, role in zip(selected, reversed(roles), strict=True)
        ):
            selected.reverse()
        for role, column in zip(roles, selected, strict=True):
            self.positions[role.noun] = column.position

    def _can_be_id(self, column: Profile) -> bool:
        if self.table.header and columns.suggests_non_id(column.name):
            return False
        return not column.is_date and (bool(column.texts) or self.table.width == 2)

    def _select_without_header(
        self, roles: Sequence[Role], candidates: list[Profile]
    ) -> list[Profile] | None:
        """By convention the ids come first, unless the values contradict that."""
        count = len(roles)
        if len(candidates) == count:
            return candidates
        discrete = [c for c in candidates if not (c.is_fractional or _holds_unix_times(c))]
        if all(c.has_id_cardinality and c in discrete for c in candidates[:count]):
            return candidates[:count]
        plausible = [c for c in discrete if c.has_id_cardinality]
        if len(plausible) < count:
            return candidates[:count]
        return plausible[:count] if plausible[:count] == discrete[:count] else None

    def _select_with_header(
        self, roles: Sequence[Role], candidates: list[Profile]
    ) -> list[Profile] | None:
        def has_id_name(column: Profile) -> bool:
            is_weak = any(role.find([column.name]) is not None for role in roles)
            return is_weak or columns.has_id_suffix(column.name)

        def is_transaction(column: Profile) -> bool:
            return columns.suggests_transaction(column.name)

        count = len(roles)
        assigned = [role for role in self.roles[:2] if role not in roles]
        # Beside `user_id`, `user_name` and `email` describe the user.
        independent = [
            c for c in candidates if not any(columns.suggests_role(c.name, r) for r in assigned)
        ]
        candidates = independent if len(independent) >= count else candidates
        if len(candidates) == count:
            is_supported = self.table.width == 2 or all(
                has_id_name(c) or not c.is_categorical for c in candidates
            )
            return candidates if is_supported else None
        plausible = [c for c in candidates if c.has_id_cardinality and not c.is_fractional]
        # A session or a basket may stand for the user if no other column does.
        if self.roles[0] in assigned or any(
            columns.suggests_role(c.name, self.roles[0]) for c in plausible
        ):
            plausible = [c for c in plausible if not is_transaction(c)]
        if len(plausible) > count:
            plausible = [c for c in plausible if columns.has_id_suffix(c.name)]
        # Without a name to support it, a numeric column may be a quantity.
        first_positions = [c for c in candidates if not is_transaction(c)][:count]
        is_supported = all(
            has_id_name(c) or not c.is_numeric or c in first_positions for c in plausible
        )
        return plausible if len(plausible) == count and is_supported else None

    def _create_ambiguity_error(
        self, roles: Sequence[Role], candidates: list[Profile]
    ) -> DataError:
        def describe_column(column: Profile) -> str:
            doubt = " (few values)" * column.is_categorical + " (never repeats)" * column.is_unique
            return self.table.format_column(column.position) + doubt

        names = ", ".join(map(describe_column, candidates[:8])) + ", ..." * (len(candidates) > 8)
        return DataError(
            f"{self.table.name}: cannot tell which column holds "
            f"{' and '.join(f'the {role.noun}' for role in roles)} among {names}; "
            f"pass {' and '.join(f'--{role.noun}-column' for role in roles)}"
        )

    def _get_conventional(self, position: int, widths: Sequence[int]) -> list[Profile]:
        """Without a header, MovieLens's order applies: two ids, the rating and the time."""
        id_positions = {self.positions[role.noun] for role in self.roles[:2]}
        if self.table.width not in widths or id_positions != {0, 1}:
            return []
        return [column for column in self.get_unassigned() if column.position == position]

    def find_rating(self, role: Role) -> Profile | None:
        """The column of ratings, or of link weights."""
        if not self.table.header:
            found = self._get_conventional(2, widths=(3, 4))
            found = [c for c in found if not (c.is_date or c.is_unix_time)]
        else:
            unassigned = self.get_unassigned()
            found = self.get_named(role)
            found += [c for c in unassigned if columns.suggests_value(c.name, role)]
            if role is columns.LINK_WEIGHT:  # any signed column separates trust from distrust
                found += [c for c in unassigned if set(c.texts) in ({"1", "-1"}, {"1", "0", "-1"})]
        if role.required and not found and WEIGHT.noun in self.positions:
            weights = self.profiles[self.positions[WEIGHT.noun]]
            found = [weights] * (
                not self.table.header or columns.suggests_value(weights.name, role)
            )
        usable = (c for c in found if c.is_numeric or c.is_boolean)
        return next(usable, found[0] if found and role.required else None)

    def find_time(self, role: Role) -> Profile | None:
        """A time's name above values of an unknown format gives an error, not a random split."""
        named = self.get_named(role) if self.table.header else []
        others = [c for c in self.get_unassigned() if not columns.suggests_attribute_date(c.name)]
        by_priority = chain(
            (c for c in named if c.is_numeric or c.is_date),
            (c for c in others if c.is_date or _holds_unix_times(c)),
            (c for c in others if columns.suggests_date(c.name) and (c.is_numeric or c.has_years)),
            (c for c in named if role.required or c.has_years),
            self._get_conventional(3, widths=(4,))
            if role.required and not self.table.header
            else (),
        )
        return next(by_priority, None)


def _holds_unix_times(column: Profile) -> bool:
    """Unlike ids of the same length, times seldom repeat."""
    if not column.is_unix_time or columns.has_id_suffix(column.name):
        return False
    return columns.suggests_time(column.name) or column.distinct_ratio > 0.5


def holds_lists(column: Profile) -> bool:
    """Whether each value of an id column is a list of ids."""
    if column.is_nested or column.is_bracketed or column.name.endswith(":token_seq"):
        return True
    # A plural such as `movies` may head single titles, which contain spaces.
    suffixes = ("list", "seq", "sequence", "history", "ids")
    return normalize_name(column.name).endswith(suffixes)
