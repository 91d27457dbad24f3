"""Parse a regular delimited file with Arrow, which is ten times as fast as the row parser.

A file is regular if each line after its header is one data row, with no separator or line break inside a cell. Any
other file needs the row parser in delimited.py, which can skip a line or report its number.
"""

import codecs

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from icu_fairness.extracts.limits import MAX_CELL_CHARACTERS
from icu_fairness.extracts.raw_table import is_non_data_row
from icu_fairness.extracts.readers.source import ByteSource

_SIMPLE_CELL_PATTERN = '^([^"\x1a]*|"[^"]*")$'
_MAX_IRREGULAR_ROWS = 1_000


def read_columns_with_arrow(
    source: ByteSource, encoding: str, separator: str, header_line: int, header: list[str]
) -> list[pa.ChunkedArray] | None:
    """Return the columns after `header_line`; None if the file is not regular. A ragged row raises ArrowInvalid."""
    if any("\n" in cell for cell in header):
        return None
    text = source.read()
    if codecs.lookup(encoding).name not in ("utf-8", "utf-8-sig"):
        text = text.decode(encoding).encode()
    names = [str(index) for index in range(len(header))]
    columns = csv.read_csv(
        pa.BufferReader(text),
        csv.ReadOptions(skip_rows=header_line, column_names=names),
        csv.ParseOptions(delimiter=separator, quote_char=False),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    ).columns
    has_quotes_or_eof = b'"' in text or b"\x1a" in text
    del text
    for index, cells in enumerate(columns):
        cells = pc.ascii_ltrim(cells, " ")
        if has_quotes_or_eof:
            if not pc.all(pc.match_substring_regex(cells, _SIMPLE_CELL_PATTERN)).as_py():
                return None
            cells = pc.ascii_trim(cells, '"')
        if (pc.max(pc.binary_length(cells)).as_py() or 0) > MAX_CELL_CHARACTERS:
            return None
        columns[index] = cells
    return columns if _has_only_data_rows(columns) else None


def _has_only_data_rows(columns: list[pa.ChunkedArray]) -> bool:
    """Return whether no row is empty, a divider or a footer; False also if too many rows would need checking.

    Only a row that starts with no letter or digit, or has no value after its second cell, needs checking.
    """
    is_short = pc.equal(columns[-1], "") if len(columns) > 2 else pc.is_valid(columns[0])
    for cells in columns[2:-1]:
        if pc.any(is_short).as_py():
            is_short = pc.and_(is_short, pc.equal(cells, ""))
    starts_with_symbol = pc.invert(pc.utf8_is_alnum(pc.utf8_slice_codeunits(columns[0], 0, 1)))
    is_irregular = pc.or_(is_short, starts_with_symbol)
    irregular_count = pc.sum(is_irregular).as_py() or 0
    if not 0 < irregular_count <= _MAX_IRREGULAR_ROWS:
        return not irregular_count
    rows = zip(*(cells.filter(is_irregular).to_pylist() for cells in columns), strict=True)
    return not any(is_non_data_row(list(row)) for row in rows)
