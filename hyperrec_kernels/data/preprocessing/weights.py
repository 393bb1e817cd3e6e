"""The weight of a row is its weight column × its event's weight × its decay. Repeats add up."""

from typing import NamedTuple

import numpy as np

from hyperrec_kernels.data.messages import DataError
from hyperrec_kernels.data.option_values import MAX_WEIGHT, parse_half_life
from hyperrec_kernels.data.options import ReadOptions
from hyperrec_kernels.data.pairs import Numbers, Pairs
from hyperrec_kernels.data.preprocessing.matrices import IdMap, Matrix, lookup_indices
from hyperrec_kernels.data.preprocessing.times import normalize_times, require_times

MIN_WEIGHT = float(np.finfo(np.float32).tiny)  # a decayed weight never underflows to 0
_MAX_HALF_LIVES = 30


class Decay(NamedTuple):
    """A weight halves with each `half_life` before `reference_time`, on the scale of `Times`."""

    reference_time: float
    half_life: float

    def compute_factors(self, times: Numbers | float) -> Numbers:
        return np.exp2(np.minimum(times - self.reference_time, 0) / self.half_life)

    def note_age(self, notes: list[str], subject: str, time: float) -> None:
        """Append a note if a weight from `time` has decayed so far that a time is likely wrong."""
        if (age := (self.reference_time - time) / self.half_life) > _MAX_HALF_LIVES:
            notes.append(
                f"{subject} is {age:,.0f} half-lives old and weighs almost nothing; "
                "check the unit of --half-life, and the latest time."
            )


def resolve_decay(pairs: Pairs, options: ReadOptions, notes: list[str]) -> Decay | None:
    """The decay of `options.half_life`, counted from the latest time of `pairs`."""
    if options.half_life is None:
        return None
    length, has_unit = parse_half_life(options.half_life)
    times = normalize_times(require_times(pairs, "--half-life"))
    if has_unit and not times.is_calendar:
        raise DataError(
            f"{pairs.name}: its times are neither dates nor Unix times; give --half-life as a "
            f"number in their unit, not {options.half_life!r}"
        )
    if not has_unit:
        if times.ticks is None:
            raise DataError(
                f"{pairs.name}: its times are dates, so --half-life needs a unit, as in {length:g}d"
            )
        length /= times.ticks
    decay = Decay(float(times.values.max()), length)
    decay.note_age(notes, f"{pairs.name}: the median row", float(np.median(times.values)))
    return decay


def check_weight_columns(pairs: Pairs, options: ReadOptions) -> None:
    """A matrix has no events, and the rows of a history column have no weights of their own."""
    for noun, flag, value in (
        ("weight", "--weight-column", options.weight_column),
        ("event", "--event-weights", options.event_weights),
    ):
        if value is not None and noun not in pairs.values:
            raise DataError(
                f"{pairs.name}: found no {noun}s for {flag}; pass --{noun}-column if it has them"
            )


def compute_row_weights(pairs: Pairs, decay: Decay | None) -> Numbers:
    """Positive float64 weights. A factor whose column `pairs` lacks is 1."""
    weights = np.ones(len(pairs))
    for noun in {"weight", "event"} & pairs.values.keys():
        weights *= pairs.values[noun]
    if decay is not None and "time" in pairs.values:
        weights *= decay.compute_factors(normalize_times(pairs.values["time"]).values)
    return weights.clip(MIN_WEIGHT, MAX_WEIGHT)


def build_weight_matrix(pairs: Pairs, users: IdMap, items: IdMap, decay: Decay | None) -> Matrix:
    import scipy.sparse

    indices = lookup_indices(pairs.left, users), lookup_indices(pairs.right, items)
    weights = compute_row_weights(pairs, decay)
    return scipy.sparse.csr_matrix((weights, indices), (len(users), len(items)))


def gather_weights(weights: Matrix, part: Matrix) -> Numbers:
    """The float32 weight of each entry of `part`, whose entries `weights` includes."""
    selected = weights.multiply(part).tocsr()
    selected.sort_indices()
    return selected.data.clip(max=MAX_WEIGHT).astype(np.float32)
