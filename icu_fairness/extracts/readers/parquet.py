"""Read Parquet files. An oversized one is rejected before it fills the memory."""

from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from icu_fairness.errors import InputError
from icu_fairness.extracts.limits import BYTES_PER_CELL, check_byte_size
from icu_fairness.extracts.raw_table import RawTable, parse_header
from icu_fairness.extracts.readers.source import ByteSource
from icu_fairness.extracts.typed_values import convert_arrow_table
from icu_fairness.study import Table

_MEASURED_BATCH_ROWS, _DELTA_BATCH_ROWS = 65_536, 256


def read_parquet(source: ByteSource, table: Table) -> RawTable:
    try:
        with source.open() as stream, pq.ParquetFile(stream) as file:
            # Reject an invalid header before any row is read.
            parse_header(file.schema_arrow.names, table.required_columns)
            _check_unpacked_size(stream, file.metadata)
            data = file.read()
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, MemoryError | PermissionError):
            raise
        raise InputError("it is truncated, or is not a Parquet file. Deliver it again.") from None
    return convert_arrow_table(data, table)


def _check_unpacked_size(stream: IO[bytes], metadata: pq.FileMetaData) -> None:
    """Check the size in memory. The metadata does not bound that of text, which is stored once for many rows."""
    columns = [
        [metadata.row_group(group).column(index) for group in range(metadata.num_row_groups)]
        for index in range(metadata.num_columns)
    ]
    check_byte_size(sum(chunk.total_uncompressed_size for chunks in columns for chunk in chunks))
    total_bytes = sum(
        chunk.num_values * max(metadata.schema.column(index).length, BYTES_PER_CELL)
        for index, chunks in enumerate(columns)
        for chunk in chunks
    )
    check_byte_size(total_bytes)
    for chunks in (chunks for chunks in columns if chunks and chunks[0].physical_type == "BYTE_ARRAY"):
        path = chunks[0].path_in_schema
        # Arrow cannot read the delta encodings as a dictionary.
        is_delta = any(encoding.startswith("DELTA") for chunk in chunks for encoding in chunk.encodings)
        file = pq.ParquetFile(stream, metadata=metadata, read_dictionary=[] if is_delta else [path])
        for batch in file.iter_batches(_DELTA_BATCH_ROWS if is_delta else _MEASURED_BATCH_ROWS, columns=[path]):
            total_bytes += sum(map(_count_unpacked_bytes, batch.columns))
            check_byte_size(total_bytes)


def _count_unpacked_bytes(cells: pa.Array) -> int:
    if not isinstance(cells, pa.DictionaryArray):
        return int(cells.nbytes)
    return pc.sum(pc.binary_length(cells.dictionary).take(cells.indices)).as_py() or 0
