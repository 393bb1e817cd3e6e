"""Columns of Arrow values, whether from a text file, a data frame or a binary file."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hyperrec_kernels.data.id_text import find_inexact_floats, format_id
from hyperrec_kernels.data.messages import DataError, Report, format_count
from hyperrec_kernels.data.pairs import Ids, Indices, Mask
from hyperrec_kernels.data.readers.limits import MAX_ID_BYTES

SAMPLE_ROWS = 1000
SEQUENCE_TYPES = (list, tuple, set, frozenset, np.ndarray)
TOTAL_LABEL = re.compile(r"((grand|sub) ?)?totals?:?|sum:?", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    """`read_column(n)` gives Arrow values, and `locate_row(row)` a row's location, for messages.

    `read_sample(n)` gives the first `SAMPLE_ROWS` values, where that costs less than the column.
    `read_index()` gives the row labels of a data frame. Without labels, the rows and columns of a
    dense matrix are numbered from `first_index`. `source_texts` are the contents of the text files
    that the table was parsed from, and `layout` is their layout.
    """

    name: str
    header: Sequence[str] | None
    width: int
    read_column: Callable[[int], Any]
    locate_row: Callable[[int], str] | None = None
    read_sample: Callable[[int], Any] | None = None
    read_index: Callable[[], Any] | None = None
    first_index: int = 0
    report: Report = field(default_factory=Report)
    source_texts: Sequence[str] = ()
    layout: str | None = None

    def get_location(self, row: int) -> str:
        return self.locate_row(row) if self.locate_row else f"{self.name}, row {row + 1}"

    def create_error(self, row: int, problem: str) -> DataError:
        return DataError(f"{self.get_location(row)}: {problem}")

    def format_columns(self) -> str:
        if not self.header:
            return format_count(self.width, "column")
        return str([name[:60] for name in self.header[:30]])

    def add_constant_columns(self, constants: dict[str, str]) -> "Table":
        """Append a column for each key that the header lacks, as for the keys of a partition."""
        header = self.header
        if not header or not (keys := [key for key in constants if key not in header]):
            return self

        def extend_reader(read: Callable[[int], Any]) -> Callable[[int], Any]:
            def read_column(position: int) -> Any:
                if position < self.width:
                    return read(position)
                return pa.repeat(unquote(constants[keys[position - self.width]]), len(read(0)))

            return read_column

        return replace(
            self,
            header=[*header, *keys],
            width=self.width + len(keys),
            read_column=extend_reader(self.read_column),
            read_sample=self.read_sample and extend_reader(self.read_sample),
        )

    def get_name(self, position: int) -> str:
        return self.header[position] if self.header else ""

    def format_column(self, position: int) -> str:
        return repr(self.header[position][:60] if self.header else position + 1)

    def refuse_missing(self, missing: Mask, noun: str) -> None:
        if missing.any():
            raise self.create_error(
                int(missing.argmax()), f"the {noun} is missing; fill it in or remove the row"
            )


def wrap_arrow_table(name: str, table: Any) -> Table:
    """The fields of a struct column become columns with names like `user.id`."""
    table = table.flatten()
    return Table(name, table.column_names, table.num_columns, lambda n: remove_view_types(table[n]))


def wrap_records(
    name: str, records: Sequence[Any], locate_row: Callable[[int], str] | None = None
) -> Table:
    """A table of dicts. Its columns are the keys of the first rows, named as for a struct."""

    def get_value(value: Any, keys: tuple[Any, ...]) -> Any:
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def read_values(position: int, count: int | None = None) -> Any:
        return convert_objects([get_value(row, key_paths[position]) for row in records[:count]])

    table = Table(name, None, 0, read_values, locate_row, lambda n: read_values(n, SAMPLE_ROWS))
    for row, record in enumerate(records):
        if not isinstance(record, dict):
            raise table.create_error(row, f"expected an object, got {str(record)[:60]!r}")
    key_paths = list(
        dict.fromkeys(
            path
            for record in records[:SAMPLE_ROWS]
            for key, value in record.items()
            for path in ([(key, x) for x in value] if isinstance(value, dict) else [(key,)])
        )
    )
    header = [".".join(map(str, path)) for path in key_paths]
    return replace(table, header=header, width=len(header))


def remove_view_types(values: Any) -> Any:
    """polars stores text as `string_view`, which most of Arrow's compute functions lack."""
    value_type = getattr(values.type, "value_type", values.type)
    if not pa.types.is_string_view(value_type):
        return values
    if pa.types.is_dictionary(values.type):
        return values.cast(pa.dictionary(pa.int32(), pa.large_string()))
    is_list = pa.types.is_nested(values.type)
    return values.cast(pa.large_list(pa.large_string()) if is_list else pa.large_string())


def is_total_row(previous: Sequence[Any], last: Sequence[Any]) -> bool:
    """Whether the `last` row starts with a label such as `Total`, unlike the row before it."""
    label = next(filter(None, (str(value) for value in last if value is not None)), "")
    return bool(TOTAL_LABEL.fullmatch(label)) and label not in map(str, previous)


def convert_objects(values: Sequence[Any]) -> Any:
    """Python values, which may mix types, as Arrow text or lists of text."""

    def convert_value(value: Any) -> str | None:
        if value is None or value != value:
            return None
        text = format_id(value)  # JSON allows half of a surrogate pair, and Arrow does not
        return text if text.isascii() else text.encode(errors="backslashreplace").decode()

    if not any(isinstance(value, SEQUENCE_TYPES) for value in values):
        return pa.array(map(convert_value, values), pa.large_string())
    lists = (
        [*map(convert_value, value)] if isinstance(value, SEQUENCE_TYPES) else None
        for value in values
    )
    return pa.array(lists, pa.large_list(pa.large_string()))


def encode_values(values: Any) -> tuple[Any, Indices]:
    """The distinct values in order of appearance, null included, and each row's index in them."""
    if pa.types.is_dictionary(values.type):
        values = _combine_chunks(values)
        used, codes = encode_values(values.indices)
        return values.dictionary.take(used), codes
    encoded = _combine_chunks(values.dictionary_encode(null_encoding="encode"))
    return encoded.dictionary, encoded.indices.to_numpy()


def _combine_chunks(values: Any) -> Any:
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def encode_ids(table: Table, values: Any, noun: str) -> Ids:
    """`values` as text. A missing id becomes the empty label."""
    try:
        labels, codes = encode_values(values)
        if pa.types.is_floating(labels.type):
            labels = _format_floats(table, labels, codes, noun)
        texts = labels.cast(pa.large_string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise DataError(
            f"{table.name}: the {noun} column holds {values.type}; save it as text or numbers"
        ) from error
    if texts.null_count or pa.types.is_floating(values.type):  # 0.0 and -0.0 are one id
        texts, merged = encode_values(texts.fill_null(""))
        codes = merged[codes]
    sizes = np.asarray(pc.binary_length(texts))
    if (is_too_long := sizes > MAX_ID_BYTES).any():
        row = int(is_too_long[codes].argmax())
        raise table.create_error(
            row,
            f"the {noun} id has {sizes[codes[row]]:,} bytes, and the limit is {MAX_ID_BYTES:,}; "
            "check the column and its separators",
        )
    return Ids(texts.to_pylist(), codes)


def _format_floats(table: Table, labels: Any, codes: Indices, noun: str) -> Any:
    floats = labels.to_numpy(zero_copy_only=False)
    if (is_inexact := find_inexact_floats(floats) & ~np.isnan(floats)).any():
        raise table.create_error(
            int(is_inexact[codes].argmax()),
            f"the {noun} {floats[is_inexact][0]} is too large for a float to hold exactly; "
            "keep the column as text",
        )
    return convert_objects(floats.tolist())
