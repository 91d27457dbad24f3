"""Convert typed values, as in Parquet or a workbook, to the text that an equivalent CSV would contain."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icu_fairness.errors import InputError
from icu_fairness.extracts.numbers import add_exponent
from icu_fairness.extracts.raw_table import RawTable, assign_column_names, parse_header
from icu_fairness.study import Table
from icu_fairness.types.floats import cast_to_float64_via_text

_MIN_COMPACT_DATE = 1_000_000  # as DMMYYYY; a smaller number counts days from some epoch


def convert_arrow_table(data: pa.Table, table: Table) -> RawTable:
    """Convert `data` to a raw table, without pandas' index columns. An unsupported type becomes a column error."""
    names = parse_header(data.column_names, table.required_columns)
    columns_by_index, type_errors = {}, {}
    for index, (name, column) in enumerate(zip(names, data.columns, strict=True)):
        if name and not name.startswith("__index_level_"):
            try:
                if name in table.dates:
                    check_no_day_numbers(column, name)
                columns_by_index[index] = normalize_typed_column(column, name in table.numbers)
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
                type_errors[name] = f'column "{name}" is not text, numbers or dates. Export it as one of these.'
    columns_by_name, name_errors = assign_column_names(names, columns_by_index)
    return RawTable(columns_by_name, lambda row: f"row {row + 1}", type_errors | name_errors)


def check_no_day_numbers(column: pa.Array | pa.ChunkedArray, name: str) -> None:
    """Raise InputError for numbers that count days. As text, they would be read with Excel's epoch."""
    if (
        _is_numeric(column.type)
        and pc.any(pc.and_(pc.greater(column, 9_999), pc.less(column, _MIN_COMPACT_DATE))).as_py()
    ):
        raise InputError(
            f'column "{name}" has numbers of days, and the source does not say from which date they count. Export it '
            f"as dates, or list it in numbers and convert it in cohort.sql, as in date '1960-01-01' + {name}::int."
        )


def _is_numeric(arrow_type: pa.DataType) -> bool:
    return bool(pa.types.is_floating(arrow_type) or pa.types.is_integer(arrow_type) or pa.types.is_decimal(arrow_type))


def normalize_typed_column(column: pa.ChunkedArray, is_number: bool) -> pa.ChunkedArray:
    """Return float64 if `is_number` and `column` is numeric; otherwise the text that a CSV would contain."""
    arrow_type = column.type
    if pa.types.is_floating(arrow_type):
        column = cast_to_float64_via_text(column)
        column = pc.if_else(pc.is_nan(column), None, column)
    if is_number and pa.types.is_boolean(arrow_type):
        return column.cast(pa.float64())
    if is_number and _is_numeric(arrow_type):
        return cast_to_float64_via_text(column)
    if not pa.types.is_floating(arrow_type):
        return column.cast(pa.string())
    # pandas stores identifiers as floats once one is empty, and long ones would print with an exponent. One that
    # is too long for its float keeps the exponent, by which the merge knows that it has lost digits.
    max_exact_integer = 2.0 ** (np.finfo(arrow_type.to_pandas_dtype()).nmant + 1)
    is_integral = pc.and_(pc.equal(pc.floor(column), column), pc.less_equal(pc.abs(column), max_exact_integer))
    integers = pc.if_else(is_integral, column, None).cast(pa.int64())
    text = pc.coalesce(integers.cast(pa.string()), column.cast(pa.string()))
    if pc.any(is_rounded := pc.greater(pc.abs(column), max_exact_integer)).as_py():
        text = pc.if_else(is_rounded, pa.array(np.char.mod("%.16e", column.to_numpy(zero_copy_only=False))), text)
    return text


def format_cell(cell: object, in_number_column: bool = False) -> str:
    """Format one typed value as CSV text. With `in_number_column`, a float parses equally under both decimal marks."""
    if isinstance(cell, float):
        if cell.is_integer():
            return str(int(cell))
        return add_exponent(repr(cell)) if in_number_column else repr(cell)
    return str(cell).lower() if isinstance(cell, bool) else str(cell)
