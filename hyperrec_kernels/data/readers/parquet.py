"""Opens a Parquet file as a table whose columns are decoded on demand."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from hyperrec_kernels.data.messages import report_damage
from hyperrec_kernels.data.readers.limits import check_expansion, check_value_size
from hyperrec_kernels.data.readers.tables import SAMPLE_ROWS, Table, remove_view_types

_DECODED_ROW_BYTES = 8


def open_parquet(name: str, content: bytes, stored_bytes: int) -> Table:
    with report_damage(name, "Parquet"):
        buffer = pa.BufferReader(content)
        metadata = pyarrow.parquet.read_metadata(buffer)
        check_expansion(name, _estimate_decoded_bytes(metadata), stored_bytes)
        # As a dictionary, a long value that fills many rows is held once.
        paths = [column.path for column in metadata.schema]
        parquet = pyarrow.parquet.ParquetFile(buffer, read_dictionary=paths)
        header = parquet.schema_arrow.names
        # pandas stores a RangeIndex as metadata, and any other index as columns.
        indexes = (parquet.schema_arrow.pandas_metadata or {}).get("index_columns", ())
        index: Any = next(iter(indexes), None)

    @report_damage(name, "Parquet")
    def read_column(position: int) -> Any:
        return _check_value_sizes(parquet.read([header[position]])[0])

    @report_damage(name, "Parquet")
    def read_sample(position: int) -> Any:
        batch = next(parquet.iter_batches(SAMPLE_ROWS, columns=[header[position]]), None)
        if batch is None:
            return read_column(position)
        return _check_value_sizes(pa.chunked_array([batch[0]]))

    @report_damage(name, "Parquet")
    def read_index() -> Any:
        return pa.array(index["start"] + index["step"] * np.arange(metadata.num_rows))

    return Table(
        name,
        header,
        len(header),
        read_column,
        read_sample=read_sample,
        read_index=read_index if isinstance(index, dict) else None,
    )


def _estimate_decoded_bytes(metadata: Any) -> int:
    """The size of all pages, or of one decoded column if that is larger."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(n) for group in groups for n in range(group.num_columns)]
    row_count = sum(chunk.num_values for chunk in chunks) // max(metadata.num_columns, 1)
    return max(sum(x.total_uncompressed_size for x in chunks), row_count * _DECODED_ROW_BYTES)


def _check_value_sizes(values: Any) -> Any:
    """Refuses long text before the readers copy it."""
    values = remove_view_types(values)
    if pa.types.is_dictionary(values.type):
        for chunk in values.chunks:
            texts = chunk.dictionary.cast(pa.large_binary())
            check_value_size(pc.max(pc.binary_length(texts)).as_py() or 0)
    return values
