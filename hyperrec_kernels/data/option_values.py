"""Parses the read options whose text has a syntax: event weights, durations and times."""

import json
import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import numpy as np

from hyperrec_kernels.data.id_text import format_id
from hyperrec_kernels.data.messages import DataError
from hyperrec_kernels.data.pairs import Numbers

MAX_WEIGHT = float(np.finfo(np.float32).max)
_SECONDS_BY_UNIT = {
    unit: seconds
    for units, seconds in {
        "s sec second": 1,
        "min minute": 60,
        "h hour": 3600,
        "d day": 86_400,
        "w week": 7 * 86_400,
        "y year": 365.25 * 86_400,
    }.items()
    for name in units.split()
    for unit in (name, f"{name}s")
}


class Duration(NamedTuple):
    """`length` is in seconds if `has_unit`, and otherwise in the unit of the time column."""

    length: float
    has_unit: bool


def parse_half_life(value: str | float) -> Duration:
    match = re.fullmatch(r"(\d*\.?\d+(?:e[-+]?\d+)?) *([a-z]*)", str(value).strip().lower())
    if match and (not match[2] or match[2] in _SECONDS_BY_UNIT):
        length = float(match[1]) * _SECONDS_BY_UNIT.get(match[2], 1)
        if 0 < length < np.inf:
            return Duration(length, bool(match[2]))
    raise DataError(
        f"half_life must be a positive duration such as 30d (units: s, min, h, d, w, y), "
        f"got {value!r}"
    )


def parse_event_weights(value: str | Mapping[Any, Any]) -> dict[str, float]:
    """The weights by case-folded event, from a mapping, a JSON object or `view=1,purchase=5`."""
    try:
        if isinstance(value, str) and not value.lstrip().startswith("{"):
            entries: Any = [entry.rsplit("=", 1) for entry in value.split(",")]
        else:
            entries = (json.loads(value) if isinstance(value, str) else value).items()
        weights = {format_id(event).strip().casefold(): float(x) for event, x in entries}
    except (ValueError, TypeError):
        raise DataError(
            f"event_weights must map events to numbers, as in view=1,purchase=5, got {value!r}"
        ) from None
    if len(weights) < len(entries):
        raise DataError(f"event_weights lists an event twice, ignoring letter case: {value!r}")
    for event, weight in weights.items():
        if not 0 <= weight <= MAX_WEIGHT:
            raise DataError(
                f"event_weights must be finite and 0 or more, got {weight} for {event!r}"
            )
    if not any(weights.values()):
        raise DataError(f"event_weights must include a weight above 0, got {value!r}")
    return weights


def parse_time(value: str | float) -> Numbers:
    """A number or an ISO 8601 date, as an array of one element. With no time zone, it is UTC."""
    text = str(value).strip()
    if re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d\d?)?", text):
        return np.array([float(text)])
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise DataError(
            f"test_start_time must be a number or a date like 2024-01-31 09:30, got {value!r}"
        ) from None
    return np.array([time.replace(tzinfo=None) - (time.utcoffset() or timedelta())], "M8[us]")
