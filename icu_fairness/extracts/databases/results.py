"""Convert a query's result to CSV-equivalent text, and store it in a deterministic row order."""

import datetime
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from icu_fairness.extracts.limits import check_byte_size, check_column_count
from icu_fairness.extracts.numbers import add_exponent
from icu_fairness.extracts.typed_values import check_no_day_numbers, format_cell, normalize_typed_column
from icu_fairness.study import Table, normalize_name

_ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), datetime.date: pa.date32()}


def convert_rows_to_text(names: list[str], batches: Iterable[Sequence[Sequence[Any]]], table: Table) -> pa.Table:
    """Convert `batches` of rows to a table of text, with one batch at a time in memory as Python objects."""
    check_column_count(len(names))
    schema = pa.schema((name, pa.string()) for name in names)
    converters = [partial(_convert_column, name=normalize_name(name), table=table) for name in names]
    record_batches, total_bytes = [], 0
    for rows in batches:
        columns = [convert(cells) for convert, cells in zip(converters, zip(*rows, strict=True), strict=True)]
        record_batches.append(pa.record_batch(columns, schema))
        total_bytes += record_batches[-1].nbytes
        check_byte_size(total_bytes)
    return pa.Table.from_batches(record_batches, schema)


def write_sorted_parquet(rows: pa.Table, table: Table, path: Path) -> None:
    """Sort the columns and rows, so that equal results give identical bytes, and write them to `path`.

    The key columns come first, because they decide the row order with the fewest comparisons.
    """
    column_sort_keys = [(normalize_name(name) not in table.key, name) for name in rows.column_names]
    rows = rows.select(sorted(range(len(column_sort_keys)), key=column_sort_keys.__getitem__)).combine_chunks()
    row_order = pc.sort_indices(rows, [(pc.field(index), "ascending") for index in range(len(column_sort_keys))])
    pq.write_table(rows.take(row_order), path)


def _convert_column(cells: Sequence[Any], name: str, table: Table) -> pa.Array:
    """Convert `cells` to text. Their types may differ between rows, as in SQLite."""
    cell_types = set(map(type, cells)) - {NoneType}
    if len(cell_types) > 1:
        cells_per_type = ([cell if type(cell) is cell_type else None for cell in cells] for cell_type in cell_types)
        return pc.coalesce(*(_convert_column(typed_cells, name, table) for typed_cells in cells_per_type))
    cell_type = next(iter(cell_types), str)
    is_number = name in table.numbers
    if cell_type in (Decimal, bool) and is_number:
        return _convert_column([None if cell is None else float(cell) for cell in cells], name, table)
    if cell_type in (Decimal, int, float) and name in table.dates:
        check_no_day_numbers(pa.array([float(cell) for cell in cells if cell is not None]), name)
    if cell_type in _ARROW_TYPES:
        with suppress(OverflowError):  # an integer of more than 64 bits
            return _format_arrow_values(pa.array(cells, _ARROW_TYPES[cell_type]), is_number)
    return pa.array([None if cell is None else _format_database_value(cell) for cell in cells], pa.string())


def _format_arrow_values(values: pa.Array, is_number: bool) -> pa.Array:
    text = normalize_typed_column(values, is_number=False)
    if is_number and pa.types.is_floating(values.type):
        is_ambiguous = pc.match_substring_regex(text, r"^-?\d+\.\d{3}$")
        replacements = pa.array(map(add_exponent, text.filter(is_ambiguous).to_pylist()), pa.string())
        return pc.replace_with_mask(text, is_ambiguous, replacements)
    return text


def _format_database_value(cell: object) -> str:
    if isinstance(cell, Decimal):
        return f"{cell:f}"
    if isinstance(cell, bytes) and cell in (b"\0", b"\1"):  # MySQL's BIT(1)
        return str(cell[0])
    return cell.hex() if isinstance(cell, bytes | memoryview) else format_cell(cell)
