"""Read dBase tables, and the compressed ones (.dbc) in which DATASUS publishes Brazil's health data.

PyShp parses the field layout. The fixed-width cells are sliced here, because PyShp turns an unparsable number into an
empty cell, and takes seconds for one month of admissions.
"""

import io
import struct
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapefile
from numpy.typing import NDArray

from icu_fairness.errors import InputError
from icu_fairness.extracts.limits import check_byte_size
from icu_fairness.extracts.raw_table import RawTable
from icu_fairness.extracts.readers.encodings import detect_encoding
from icu_fairness.extracts.readers.optional_dependencies import import_optional_dependency
from icu_fairness.extracts.readers.source import ByteSource
from icu_fairness.extracts.typed_values import convert_arrow_table
from icu_fairness.study import Table, normalize_name

_HEADER_STRUCT = struct.Struct("<4xLHH")
_ACTIVE_MARKER, _DELETED_MARKER = b" *"
_CODE_PAGE_OFFSET = 29
_CODE_PAGES = {
    language_driver: f"cp{code_page}"
    for code_page, language_drivers in {
        437: b"\x01\x09\x0b\x0d\x0f\x11\x15\x18\x19\x1b",
        850: b"\x02\x0a\x0e\x10\x12\x14\x16\x1a\x1d\x25\x37",
        852: b"\x1f\x22\x23\x40\x64\x87",
        857: b"\x6b\x88",
        860: b"\x24",
        865: b"\x08\x17\x66",
        866: b"\x26\x65",
        1250: b"\xc8",
        1251: b"\xc9",
        1252: b"\x03\x57\x58\x59",
        1253: b"\xcb",
        1254: b"\xca",
    }.items()
    for language_driver in language_drivers
}
_CORRUPT_FILE_MESSAGE = (
    "it is truncated, or is not a dBase III or IV table. Deliver it again (by FTP, in binary mode), or save it as CSV."
)


class _HeaderSizes(NamedTuple):
    row_count: int
    header_bytes: int
    row_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.header_bytes + self.row_count * self.row_bytes


def read_dbase(source: ByteSource, table: Table) -> RawTable:
    content = source.read()
    fields, sizes = _read_header(content)
    check_byte_size(sizes.total_bytes)
    if source.suffix == ".dbc":
        content = _decompress_dbc(content)
    rows = _read_active_rows(content, sizes)
    code_page = _CODE_PAGES.get(content[_CODE_PAGE_OFFSET], "latin-1")
    encoding = table.encoding or detect_encoding(rows.tobytes(), ["utf-8", code_page])
    columns, offset = [], 1  # each row's first byte is its deletion marker
    for field in fields:
        text = _decode_column(rows[:, offset : offset + field.size], field.name, encoding)
        columns.append(_convert_field_values(text, field))
        offset += field.size
    raw_table = convert_arrow_table(pa.table(columns, [field.name for field in fields]), table)
    memo_columns = [normalize_name(field.name) for field in fields if field.field_type == "M"]
    memo_errors = {
        name: f'column "{name}" is a memo, whose text is in another file. Export it as text.' for name in memo_columns
    }
    return replace(raw_table, column_errors=raw_table.column_errors | memo_errors)


def _read_header(content: bytes) -> tuple[list[shapefile.Field], _HeaderSizes]:
    """Parse the header, which is uncompressed in both .dbf and .dbc."""
    try:
        # PyShp warns about a missing header terminator, which DATASUS often omits.
        with warnings.catch_warnings(action="ignore"):
            fields = shapefile.DbfReader(io.BytesIO(content), encoding="latin-1").data_fields
        sizes = _HeaderSizes(*_HEADER_STRUCT.unpack_from(content))
    except (shapefile.ShapefileException, struct.error, LookupError, ValueError):
        raise InputError(_CORRUPT_FILE_MESSAGE) from None
    if not fields or sizes.row_bytes != 1 + sum(field.size for field in fields):
        raise InputError(_CORRUPT_FILE_MESSAGE)
    return fields, sizes


def _decompress_dbc(content: bytes) -> bytes:
    try:
        datasus_dbc = import_optional_dependency("datasus_dbc", "datasus", max_python_version=(3, 13))
        return datasus_dbc.decompress_bytes(content)
    except ValueError:
        raise InputError(_CORRUPT_FILE_MESSAGE) from None


def _read_active_rows(content: bytes, sizes: _HeaderSizes) -> NDArray[np.uint8]:
    """Return the bytes of each row that is not marked as deleted. The row count must match the header's."""
    if not sizes.total_bytes <= len(content) < sizes.total_bytes + max(sizes.row_bytes, 2):
        raise InputError(_CORRUPT_FILE_MESSAGE)
    rows = np.frombuffer(content, np.uint8, sizes.row_count * sizes.row_bytes, sizes.header_bytes)
    rows = rows.reshape(sizes.row_count, sizes.row_bytes)
    if not np.isin(rows[:, 0], [_ACTIVE_MARKER, _DELETED_MARKER, 0]).all():
        raise InputError(_CORRUPT_FILE_MESSAGE)
    return rows[rows[:, 0] != _DELETED_MARKER]


def _decode_column(cells: NDArray[np.uint8], name: str, encoding: str) -> pa.Array:
    encoded = pa.array(np.ascontiguousarray(cells).view(f"S{cells.shape[1]}").ravel(), pa.binary()).dictionary_encode()
    try:
        distinct_values = [cell.decode(encoding).strip() for cell in encoded.dictionary.to_pylist()]
    except UnicodeError:
        raise InputError(f'column "{name}" is not in {encoding}. Fix the table\'s encoding in study.toml.') from None
    return pa.array([cell or None for cell in distinct_values], pa.string()).take(encoded.indices)


def _convert_field_values(text: pa.Array, field: shapefile.Field) -> pa.Array:
    """Convert logical (L), date (D) and numeric (N, F) fields, including their missing-value markers."""
    if field.field_type == "L":
        non_null_text = pc.if_else(pc.equal(text, "?"), None, text)
        return pc.match_substring_regex(non_null_text, "^[TtYy]$")
    if field.field_type == "D":
        return pc.replace_substring_regex(text, "^0+$", "")
    if field.field_type in ("N", "F"):
        text = pc.if_else(pc.match_substring_regex(text, r"^\*+$"), None, text)  # a missing number in R and GDAL
        if field.decimal:
            with suppress(pa.ArrowInvalid):  # coercion reports the cell if the study declares it a number
                return text.cast(pa.float64())
    return text
