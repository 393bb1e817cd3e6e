"""Parses columns of ratings, weights, events and times."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hyperrec_kernels.data.option_values import MAX_WEIGHT
from hyperrec_kernels.data.pairs import Indices, Mask, Numbers
from hyperrec_kernels.data.readers.columns import Role, Roles, selects_matrix_cells
from hyperrec_kernels.data.readers.tables import Table, encode_ids, encode_values

BOOLEAN_WORDS = {
    **dict.fromkeys(["true", "yes", "like", "trust"], 1.0),
    **dict.fromkeys(["false", "no", "dislike", "distrust"], 0.0),
}
MISSING_WORDS = ("", "null", "\\n", "na", "n/a", "#n/a", "nan", "none", "-")
_FLOAT_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_OTHER_NEGATIVE_PATTERN = r"^(?:−([\d.]+)|\(([\d.]+)\)|([\d.]+)-)$"  # −1, (1) and 1-
_THOUSANDS_PATTERN = r"^(0|[1-9]\d{0,2}(\.\d{3})?)$"
_FLOAT64_DIGITS = 15
_DATE_FORMATS = (
    *("%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y"),
    *("%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y", "%a %b %d %H:%M:%S %z %Y"),
)
_CLOCK_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


def _is_number_type(values: Any) -> bool:
    return bool(pa.types.is_integer(values.type) or pa.types.is_floating(values.type))


def find_missing_values(texts: Any) -> Mask:
    words = pa.array(MISSING_WORDS, texts.type)
    return np.asarray(pc.is_in(pc.ascii_lower(texts).fill_null(""), words))


def parse_ratings(table: Table, values: Any, role: Role) -> Numbers:
    """A missing value becomes NaN. So does any other non-number, unless `role` is required."""
    if _is_number_type(values):
        return np.asarray(values)
    labels, codes = encode_values(values)
    texts = labels.cast(pa.large_string())
    # Three digits after a comma may be thousands, so they stay unreadable.
    cleaned = pc.replace_substring_regex(texts, r",(\d\d?)\b", r".\1")
    cleaned = pc.replace_substring_regex(cleaned, _OTHER_NEGATIVE_PATTERN, r"-\1\2\3")
    is_number = pc.match_substring_regex(cleaned, _FLOAT_PATTERN)
    word_indices = pc.index_in(pc.ascii_lower(texts), pa.array(BOOLEAN_WORDS, pa.large_string()))
    numbers = pc.coalesce(
        pc.if_else(is_number, cleaned, None).cast(pa.float64()),
        pa.array(BOOLEAN_WORDS.values()).take(word_indices),
    ).to_numpy(zero_copy_only=False)
    if role.required and (is_invalid := ~(np.isfinite(numbers) | find_missing_values(texts))).any():
        index = int(is_invalid.argmax())
        raise _create_error(table, texts, codes, index, role.noun, "a plain number like 4.5")
    if role.required and pc.all(pc.match_substring_regex(texts, _THOUSANDS_PATTERN)).as_py():
        has_point = np.asarray(pc.match_substring(texts, ".").fill_null(False))
        if has_point.any() and not has_point.all():
            expected = "clear, as its point may separate thousands; write 1200 or 1.2000"
            raise _create_error(table, texts, codes, int(has_point.argmax()), role.noun, expected)
    return np.asarray(numbers[codes])


def parse_weights(table: Table, values: Any, role: Role) -> Numbers:
    weights = parse_ratings(table, values, role._replace(required=True))
    table.refuse_missing(np.isnan(weights), role.noun)
    check_weights(weights, table.create_error)
    return weights


def check_weights(weights: Numbers, create_error: Callable[[int, str], Exception]) -> None:
    """`create_error` takes the index of the first invalid weight, and the problem."""
    if (is_invalid := (weights < 0) | (weights > np.float64(MAX_WEIGHT))).any():
        index = int(is_invalid.argmax())
        cause = "is negative" if weights[index] < 0 else "is not finite in float32"
        raise create_error(index, f"the weight {weights[index]:g} {cause}; correct or remove it")


def parse_events(table: Table, values: Any, role: Role) -> Numbers:
    """The weight of each row's event type."""
    labels, codes = encode_ids(table, values, role.noun)
    labels = [label.strip() for label in labels]
    weights = np.array([role.event_weights.get(x.casefold(), np.nan) for x in labels])[codes]
    if (is_unlisted := np.isnan(weights)).any():
        table.refuse_missing(is_unlisted & (np.array(labels, object) == "")[codes], role.noun)
        row = int(is_unlisted.argmax())
        unlisted = [x[:60] for x in labels if x.casefold() not in role.event_weights]
        raise table.create_error(
            row,
            f"the event {labels[codes[row]][:60]!r} has no weight; add "
            f"{', '.join(map(repr, unlisted[:8]))} to --event-weights, where 0 drops the rows",
        )
    return weights


def assign_cells(
    cells: Numbers, roles: Roles, create_error: Callable[[int, str], Exception]
) -> dict[str, Numbers]:
    """The `values` of a matrix's pairs: its cells are ratings, and also weights if so chosen."""
    if not any(map(selects_matrix_cells, roles)):
        return {"rating": cells}
    check_weights(cells, create_error)
    return {"rating": cells, "weight": cells}


def _create_error(
    table: Table, texts: Any, codes: Indices, index: int, noun: str, expected: str, advice: str = ""
) -> Exception:
    row, text = int((codes == index).argmax()), texts[index].as_py()
    if not text:
        return table.create_error(
            row, f"the {noun} is missing; fill it in or remove the row{advice}"
        )
    return table.create_error(row, f"the {noun} {text[:60]!r} is not {expected}{advice}")


def parse_times(table: Table, values: Any, role: Role) -> Numbers:
    """Dates as `datetime64`, and numbers as they are."""
    suggests_random_split = not (role.required or role.ignores_errors)
    advice = ", or pass --split random to ignore the times" * suggests_random_split
    if not values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False).any():
        if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
            return np.asarray(values)
        if _is_number_type(values) and np.isfinite(numbers := np.asarray(values)).all():
            return numbers
        if _try_cast(values[:1], pa.int64()) is not None:  # spares hashing mostly distinct values
            numbers = _try_cast(values, pa.int64())
            if numbers is not None:
                return np.asarray(numbers)
    labels, codes = encode_values(values)
    texts = labels.cast(pa.large_string()).fill_null("")
    texts = pc.if_else(pc.equal(texts, "nan"), "", texts)
    readings = _parse_all_formats(texts)
    if not readings:
        low, high = 0, len(texts)  # the shortest prefix that no format reads ends at the fault
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if _parse_all_formats(texts[:middle]) else (low, middle)
        expected = "a number or a date like 2024-01-31 09:30, written like the others"
        raise _create_error(table, texts, codes, low, "time", expected, advice)
    order = np.argsort(readings[0], kind="stable")
    if any(
        (np.diff(other[order].view(np.int64)) < 0).any()
        or (role.needs_exact_dates and (other != readings[0]).any())
        for other in readings[1:]
    ):
        raise table.create_error(
            0,
            f"cannot tell the day from the month in {texts[0].as_py()!r} or any later time; "
            f"write the dates like 2024-01-31{advice}",
        )
    return np.asarray(readings[0][codes])


def _try_cast(values: Any, arrow_type: Any) -> Any:
    try:
        return values.cast(arrow_type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def _parse_all_formats(texts: Any) -> list[Numbers]:
    """The times under each format that fits all of `texts`."""
    if (numbers := _try_cast(texts, pa.float64())) is not None:
        if not np.isfinite(numbers := np.asarray(numbers)).all():
            return []
        is_long = (pc.max(pc.binary_length(texts)).as_py() or 0) > _FLOAT64_DIGITS
        if is_long and not np.diff(np.sort(numbers)).all():  # float64 has merged distinct times
            return [np.array(texts.to_pylist(), np.longdouble)]
        return [numbers]
    iso = pc.replace_substring(texts, "/", "-")
    if " " in texts[0].as_py()[11:]:
        iso = pc.replace_substring_regex(iso, r" (UTC|GMT)$", "Z")
        iso = pc.replace_substring_regex(iso, r" ([-+][\d:]+)$", r"\1")
    for arrow_type in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        if _try_cast(iso[:1], arrow_type) and (times := _try_cast(iso, arrow_type)):
            return [np.asarray(times)]
    formats = [f for f in _DATE_FORMATS if not _parse_dates(texts[:1], f).null_count]
    readings = (_parse_dates(texts, date_format) for date_format in formats)
    return [np.asarray(times) for times in readings if not times.null_count]


def _parse_dates(texts: Any, date_format: str) -> Any:
    """Dates in `date_format`, each with an optional time of day. Other values become null."""
    formats = (date_format + clock_format for clock_format in _CLOCK_FORMATS)
    return pc.coalesce(*(pc.strptime(texts, f, "s", error_is_null=True) for f in formats))


PARSERS: dict[str, Callable[[Table, Any, Role], Numbers]] = {
    "rating": parse_ratings,
    "weight": parse_weights,
    "event": parse_events,
    "time": parse_times,
}
