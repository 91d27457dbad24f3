"""Coerce a raw table's columns to the types that the study declares. An ambiguous format is an error."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from icu_fairness.errors import ErrorCollector, InputError
from icu_fairness.extracts.dates import DATE_ORDERS, has_swapped_days_and_months, parse_dates
from icu_fairness.extracts.limits import MAX_CELL_CHARACTERS, make_long_cell_error
from icu_fairness.extracts.numbers import parse_numbers
from icu_fairness.extracts.raw_table import RawTable
from icu_fairness.extracts.readers.xlsx_markup import UNCOMPUTED_FORMULA
from icu_fairness.study import Table
from icu_fairness.types.missing_values import NUMBER_OR_DATE_MISSING_TOKENS

RowLocator = Callable[[int], str]

# Excel's error values in English and Portuguese. A run of # signs is a number that was too wide for its cell.
_SPREADSHEET_ERROR_PATTERN = r"^#(N/[AD]|DIV/0!|(REF|VALUE|VALOR|NUM|NÚM|NULL|NULO|SPILL|CALC)!|(NAME|NOME)\?|#{3,})$"
_PROBE_VALUE_COUNT, _MAX_VALUES_WITHOUT_PROBE = 10, 300


@dataclass(frozen=True)
class _TypeParser:
    """The parser of one column type, its candidate formats (decimal marks or date orders) and its error messages."""

    parse: Callable[[pa.Array, str], pa.Array]
    formats: list[str]
    invalid_message: str
    ambiguous_message: str
    check_values: Callable[[str, pa.Array, pa.Array], None] | None = None  # of a column, its text and its values


def coerce_columns(raw_table: RawTable, table_name: str, table: Table) -> tuple[pa.Table, dict[str, str]]:
    """Return the typed rows, and the error message of each invalid column that `table` does not declare.

    Raises InputError for an invalid declared column. Empties `raw_table.columns` as it goes, so that a large file is
    not in memory twice.
    """
    section = f"under [tables.{table_name}] in study.toml"
    missing_hint = f"Fix the cell or, if it denotes a missing value, list its text in missing {section}."
    declared_columns, column_names = {*table.key, *table.numbers, *table.dates}, list(raw_table.columns)
    columns, column_errors = {}, dict(raw_table.column_errors)
    for column in column_names:
        cells = raw_table.columns.pop(column)
        if pa.types.is_string(cells.type):
            is_converted = column in table.numbers or column in table.dates
            cells = _clean_distinct_cells(cells, column, table) if is_converted else _clean_cells(cells, column, table)
            if message := _find_column_error(cells, column, raw_table.get_row_location, missing_hint):
                column_errors[column] = message
        columns[column] = cells
    declared_errors = [InputError(message) for column, message in column_errors.items() if column in declared_columns]
    ErrorCollector(declared_errors).raise_if_any()
    number_parser = _TypeParser(
        parse_numbers,
        [table.decimal] if table.decimal else [".", ","],
        f"is not a number, or has another decimal mark than the rest. {missing_hint} For cells such as <5, leave the "
        "column out of numbers, and convert it in cohort.sql.",
        f'could have a decimal mark or a thousands mark.\nAdd decimal = "." or "," {section}.',
    )
    date_parser = _TypeParser(
        parse_dates,
        [table.date_order] if table.date_order else list(DATE_ORDERS),
        f"is not a date, is in another order than the rest, or needs a four-digit year. {missing_hint} If only some "
        "cells have a UTC offset, leave the column out of dates, and cast it to timestamptz in cohort.sql.",
        f'could be day-first or month-first (or, with two-digit years, year-first).\nAdd date_order = "dmy", '
        f'"mdy" or "ymd" {section}.',
        _check_dates_not_swapped,
    )
    errors = ErrorCollector()
    for parser, typed_columns in ((number_parser, table.numbers), (date_parser, table.dates)):
        text_columns = [column for column in typed_columns if isinstance(columns.get(column), pa.DictionaryArray)]
        encoded_columns = {column: columns.pop(column) for column in text_columns}
        columns |= _parse_columns(encoded_columns, parser, raw_table.get_row_location, errors)
    errors.raise_if_any()
    for column in columns.keys() & table.numbers:
        columns[column] = _mask_missing_codes_and_check_finite(
            columns[column], column, table, raw_table.get_row_location
        )
    return pa.table({column: columns[column] for column in column_names}), column_errors


def _describe_invalid_cells(column: str, is_invalid: pa.Array, get_row_location: RowLocator) -> str:
    """Return the location of the first invalid cell and the count of the others, without any cell's value."""
    first_location = get_row_location(pc.index(is_invalid, True).as_py())
    other_count = _count_true(is_invalid) - 1
    count_suffix = f" ({other_count:,} more like it)" if other_count > 0 else ""
    return f'{first_location}, column "{column}"{count_suffix}'


def _clean_cells(cells: pa.ChunkedArray, column: str, table: Table) -> pa.ChunkedArray:
    """Trim whitespace, and replace empty cells and missing-value tokens with null."""
    missing_tokens = table.get_missing_tokens(column)
    missing_tokens += [f"{token}.0" for token in missing_tokens if re.fullmatch(r"-?\d+", token)]
    if column in table.numbers or column in table.dates:
        missing_tokens += NUMBER_OR_DATE_MISSING_TOKENS
    cells = pc.utf8_trim_whitespace(cells)
    is_missing = pc.is_in(pc.utf8_lower(cells) if missing_tokens else cells, pa.array(["", *missing_tokens]))
    return pc.if_else(is_missing, None, cells) if pc.any(is_missing).as_py() else cells


def _clean_distinct_cells(cells: pa.ChunkedArray, column: str, table: Table) -> pa.DictionaryArray:
    """Like `_clean_cells`, but dictionary-encoded, because numbers and dates have few distinct values."""
    encoded = cells.dictionary_encode().combine_chunks()
    cleaned = _clean_cells(encoded.dictionary, column, table).dictionary_encode()
    return pa.DictionaryArray.from_arrays(cleaned.indices.take(encoded.indices), cleaned.dictionary, safe=False)


def _find_column_error(
    cells: pa.ChunkedArray | pa.DictionaryArray, column: str, get_row_location: RowLocator, missing_hint: str
) -> str | None:
    """Return an error message for an overlong cell, an uncomputed formula, a NUL or a spreadsheet error, if any."""
    distinct_values = cells.dictionary if isinstance(cells, pa.DictionaryArray) else cells
    is_short = (pc.max(pc.binary_length(distinct_values)).as_py() or 0) <= MAX_CELL_CHARACTERS
    if is_short and not _contains_any_bytes(distinct_values, b"#", b"\0", UNCOMPUTED_FORMULA.encode()):
        return None
    cells = cells.cast(pa.string())
    describe_cells = partial(_describe_invalid_cells, column, get_row_location=get_row_location)
    if pc.any(is_too_long := pc.greater(pc.utf8_length(cells), MAX_CELL_CHARACTERS)).as_py():
        return str(make_long_cell_error(describe_cells(is_too_long)))
    if pc.any(is_uncomputed := pc.equal(cells, UNCOMPUTED_FORMULA)).as_py():
        return (
            f"{describe_cells(is_uncomputed)} is a formula that was never computed. "
            "Open the workbook in a spreadsheet program, and save it."
        )
    if pc.any(has_nul := pc.match_substring(cells, "\0")).as_py():
        return f"{describe_cells(has_nul)} has a NUL character, so the file may be corrupt. Deliver it again."
    if pc.any(is_error := pc.match_substring_regex(cells, _SPREADSHEET_ERROR_PATTERN)).as_py():
        return f"{describe_cells(is_error)} is a spreadsheet's error, such as #N/A or #REF!. {missing_hint}"
    return None


def _contains_any_bytes(cells: pa.Array | pa.ChunkedArray, *substrings: bytes) -> bool:
    """Search Arrow's data buffers for any of `substrings`, which is many times as fast as searching each cell."""
    chunks = cells.chunks if isinstance(cells, pa.ChunkedArray) else [cells]
    buffers = (bytes(chunk.buffers()[2] or b"") for chunk in chunks)
    return any(substring in buffer for buffer in buffers for substring in substrings)


def _parse_columns(
    encoded_columns: dict[str, pa.DictionaryArray],
    parser: _TypeParser,
    get_row_location: RowLocator,
    errors: ErrorCollector,
) -> dict[str, pa.Array]:
    """Parse each column in the format that fits it. An invalid or ambiguous one is omitted, and added to `errors`."""
    candidates_by_column = {}
    for column, cells in encoded_columns.items():
        with errors.collect_errors():
            candidates_by_column[column] = _parse_with_each_format(cells, column, parser, get_row_location)
    resolved_columns = resolve_ambiguous_formats(candidates_by_column)
    if ambiguous_columns := [column for column in candidates_by_column if column not in resolved_columns]:
        errors.add_error(InputError(f'column "{ambiguous_columns[0]}" {parser.ambiguous_message}'))
    for column, values in resolved_columns.items():
        if parser.check_values:
            with errors.collect_errors():
                parser.check_values(column, encoded_columns[column].dictionary, values)
    return {column: values.take(encoded_columns.pop(column).indices) for column, values in resolved_columns.items()}


def _check_dates_not_swapped(column: str, text: pa.Array, dates: pa.Array) -> None:
    if has_swapped_days_and_months(text, dates):
        raise InputError(
            f'column "{column}" has dates for the days 1 to 12 and text for the later days, so a spreadsheet has '
            "swapped its days and months. Export it again, and do not open it in a spreadsheet with another date order."
        )


def resolve_ambiguous_formats(candidates_by_column: dict[str, dict[str, pa.Array]]) -> dict[str, pa.Array]:
    """Choose each column's values among its candidates, which are keyed by format.

    If some formats fit every column, only those are considered. A column whose remaining candidates differ is
    ambiguous, and is omitted from the result.
    """
    format_sets = [set(candidates) for candidates in candidates_by_column.values()]
    common_formats = set.intersection(*format_sets) if format_sets else set()
    resolved_columns = {}
    for column, candidates in candidates_by_column.items():
        first, *others = (candidates[format_name] for format_name in common_formats or candidates)
        if all(first.equals(other) for other in others):
            resolved_columns[column] = first
    return resolved_columns


def _parse_with_each_format(
    cells: pa.DictionaryArray, column: str, parser: _TypeParser, get_row_location: RowLocator
) -> dict[str, pa.Array]:
    """Return the distinct values under each format that parses all of them. Raises InputError if there is none."""
    distinct_values, likely_formats = cells.dictionary, parser.formats
    if len(distinct_values) > _MAX_VALUES_WITHOUT_PROBE:  # a small sample eliminates most wrong formats
        sample = distinct_values[:_PROBE_VALUE_COUNT]
        likely_formats = [name for name in likely_formats if not parser.parse(sample, name).null_count]
    values_by_format = {format_name: parser.parse(distinct_values, format_name) for format_name in likely_formats}
    candidates = {format_name: values for format_name, values in values_by_format.items() if not values.null_count}
    if not candidates:
        invalid_masks = (
            parser.parse(distinct_values, format_name).is_null().take(cells.indices) for format_name in parser.formats
        )
        is_invalid = min(invalid_masks, key=_count_true)
        raise InputError(f"{_describe_invalid_cells(column, is_invalid, get_row_location)} {parser.invalid_message}")
    return candidates


def _count_true(mask: pa.Array) -> int:
    return pc.sum(mask).as_py()


def _mask_missing_codes_and_check_finite(
    numbers: pa.Array, column: str, table: Table, get_row_location: RowLocator
) -> pa.Array:
    if missing_tokens := table.get_missing_tokens(column):
        # Compare as numbers, so that "-1" in `missing` also matches "-1.0" and "-1,00".
        codes = parse_numbers(pa.array([code.replace(",", ".") for code in missing_tokens]), ".")
        numbers = pc.if_else(pc.is_in(numbers, codes.drop_null()), None, numbers)
    if pc.any(is_infinite := pc.is_inf(numbers)).as_py():
        raise InputError(f"{_describe_invalid_cells(column, is_infinite, get_row_location)} is infinite. Fix the cell.")
    return numbers
