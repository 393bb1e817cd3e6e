"""How data is read, filtered and split. The keywords and the flags both derive from this."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import date, timedelta
from typing import Any

import numpy as np

from hyperrec_kernels._core.settings import Settings, setting
from hyperrec_kernels.data.messages import DataError
from hyperrec_kernels.data.option_values import parse_event_weights, parse_half_life, parse_time
from hyperrec_kernels.data.readers.columns import (
    EVENT,
    INTERACTIONS,
    LINK_WEIGHT,
    LINKS,
    RATING,
    TIME,
    WEIGHT,
    Roles,
)


def _declare_column(content: str) -> Any:
    description = f"name, or position from 1, of the column of {content}"
    # The reader checks a position against the table.
    return setting(None, description, allow_negative=True, metavar="COLUMN")


@dataclass(frozen=True)
class ReadOptions(Settings):
    """The keyword options of `Dataset`'s constructors and of `read_graph`."""

    layout: str | None = setting(
        None,
        "for an ambiguous file: one pair a line, or a user and then all their items",
        choices=("pairs", "lists"),
    )
    user_column: str | int | None = _declare_column("users")
    item_column: str | int | None = _declare_column("items")
    rating_column: str | int | None = _declare_column("ratings")
    time_column: str | int | None = _declare_column("times")
    weight_column: str | int | None = _declare_column("weights; value for the cells of a matrix")
    event_column: str | int | None = _declare_column("event types")
    source_column: str | int | None = _declare_column("the users who follow, in the links")
    target_column: str | int | None = _declare_column("the users who are followed, in the links")
    event_weights: str | None = setting(
        None, "the weight of each event type, as in view=1,purchase=5", metavar="EVENT=WEIGHT,..."
    )
    count_repeats: bool = setting(False, "weight each interaction by its number of rows")
    half_life: str | float | None = setting(
        None, "the age at which a row's weight is halved, as in 30d", metavar="DURATION"
    )
    min_rating: float | None = setting(
        None, "drop interactions rated below this", allow_negative=True
    )
    k_core: int | None = setting(None, "keep users and items with at least this many interactions")
    undirected: bool = setting(False, "count each link in both directions")
    drop_social_only: bool = setting(False, "drop the users who are known only from the links")
    split: str | None = setting(
        None,
        "how validation and test data are split from the main data; none trains on every row "
        "(default: latest if the data has times, otherwise random)",
        choices=("latest", "random", "per-user", "leave-last-out", "time", "none"),
    )
    test_start_time: str | float | None = setting(
        None,
        "test on the rows from this time on, as in 2024-01-31, and learn only from earlier ones",
        allow_negative=True,
        metavar="TIME",
    )

    def __post_init__(self) -> None:
        """Python objects become text, in which form the options are saved with a run."""
        given: dict[str, Any] = vars(self)
        if isinstance(given["event_weights"], Mapping | str):
            given["event_weights"] = json.dumps(parse_event_weights(given["event_weights"]))
        if isinstance(given["half_life"], timedelta):
            given["half_life"] = f"{given['half_life'].total_seconds()}s"
        if isinstance(given["test_start_time"], date | np.datetime64):
            given["test_start_time"] = str(given["test_start_time"])
        try:
            super().__post_init__()
        except (TypeError, ValueError) as error:
            raise DataError(str(error)) from None
        if self.half_life is not None:
            parse_half_life(self.half_life)
        if self.test_start_time is not None:
            parse_time(self.test_start_time)
        if self.event_column is not None and self.event_weights is None:
            raise DataError("--event-column needs --event-weights, as in view=1,purchase=5")

    def get_given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return {name: x for name, x in asdict(self).items() if x is not None and x is not False}

    @property
    def has_weights(self) -> bool:
        given = (self.weight_column, self.event_weights, self.half_life)
        return self.count_repeats or any(value is not None for value in given)

    @property
    def is_by_time(self) -> bool:
        return self.split in ("latest", "leave-last-out", "time")

    @property
    def ignores_order(self) -> bool:
        """A random split holds out rows from any time, so recency cannot be fitted on it."""
        return self.split in ("random", "per-user")

    def get_interaction_roles(
        self, *, is_main: bool = False, to_split: bool = False, keeps_times: bool = False
    ) -> Roles:
        """The columns to read. Other than the ids, one is required only if an option needs it.

        `keeps_times` also reads the times that no option needs, if they are valid.
        """
        user, item, rating, weight, event, time = self._apply_chosen_columns(
            (*INTERACTIONS, RATING, WEIGHT, EVENT, TIME)
        )
        needs_rating = self.min_rating is not None or (is_main and rating.chosen is not None)
        roles = [user, item, rating._replace(required=needs_rating)]
        if weight.chosen is not None:
            roles.append(weight._replace(required=is_main))
        if self.event_weights is not None:
            weights = parse_event_weights(self.event_weights)
            roles.append(event._replace(required=is_main, event_weights=weights))
        if (self.half_life, self.test_start_time) != (None, None):
            roles.append(time._replace(required=is_main, needs_exact_dates=True))
        elif to_split and (self.is_by_time or self.split is None):
            roles.append(time._replace(required=self.is_by_time or time.chosen is not None))
        elif keeps_times and not self.ignores_order:
            is_chosen = time.chosen is not None
            roles.append(
                time._replace(
                    required=is_chosen, needs_exact_dates=True, ignores_errors=not is_chosen
                )
            )
        return tuple(roles)

    def get_link_roles(self) -> Roles:
        roles = (*self._apply_chosen_columns(LINKS), LINK_WEIGHT)
        time = TIME._replace(required=False, needs_exact_dates=True)
        return roles if self.test_start_time is None else (*roles, time)

    def _apply_chosen_columns(self, roles: Roles) -> Roles:
        return tuple(role._replace(chosen=getattr(self, f"{role.noun}_column")) for role in roles)
