"""Build named columns from rows of cells: find the header, skip non-data rows, and reject ragged rows."""

import bisect
import itertools
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from icu_fairness.errors import InputError, format_spelling_hint
from icu_fairness.extracts.limits import MAX_HEADER_SEARCH_ROWS, check_column_count
from icu_fairness.study import normalize_name

NumberedRow = tuple[int, list[str]]  # the row's first line number, and its cells

_ROW_WORD_PATTERN = r"(?:rows?|records?|lines?|linhas?|registros?)(?:\(s\))?"
_ROW_COUNT_PATTERN = r"(\d[\d., ]*)"
_FOOTER_PATTERN = re.compile(
    rf"[(#\s]*(?:(?:total:? )?{_ROW_COUNT_PATTERN} {_ROW_WORD_PATTERN}(?: \w+)?"
    rf"|(?:(?:total|number)(?: of| de)? )?{_ROW_WORD_PATTERN}(?: count)?[:= ]+{_ROW_COUNT_PATTERN}"
    r"|total[:= ]+(\d+))[).\s]*"
)
# The dashes under an SQL tool's header, or an empty row.
_DIVIDER_PATTERN = re.compile(r"[\s+|=-]*[=-]{3}[\s+|=-]*|\s*")
_TOTAL_LABEL_PATTERN = re.compile(r"((grand|sub)[ -]?)?tota(ls?|is)( geral)?:?|(sum|soma):?")
_CHUNK_CELLS = 200_000


@dataclass(frozen=True)
class RawTable:
    """What every reader returns: a file's columns by normalized name, before type coercion."""

    columns: dict[str, pa.ChunkedArray]
    get_row_location: Callable[[int], str]  # maps a row index to its location in the file, such as "line 12"
    column_errors: dict[str, str]  # error messages by column; raised only if the study uses the column


def concatenate_raw_tables(parts: dict[str, RawTable]) -> RawTable:
    """Concatenate the rows of a file's `parts`, such as sheets. Each key prefixes its part's locations and errors."""
    column_errors = {
        name: f"{label}: {error}" for label, part in parts.items() for name, error in part.column_errors.items()
    }
    labels, raw_tables = list(parts), list(parts.values())
    names = [name for name in raw_tables[0].columns if name not in column_errors]
    columns = {
        name: pa.chunked_array([chunk for raw_table in raw_tables for chunk in raw_table.columns[name].chunks])
        for name in names
    }
    start_rows = [
        0,
        *itertools.accumulate(len(raw_table.columns[names[0]]) if names else 0 for raw_table in raw_tables),
    ]
    row_locators = [raw_table.get_row_location for raw_table in raw_tables]

    def get_row_location(row: int) -> str:
        part_index = bisect.bisect_right(start_rows, row) - 1
        return f"{labels[part_index]}, {row_locators[part_index](row - start_rows[part_index])}"

    return RawTable(columns, get_row_location, column_errors)


def score_header_row(cells: list[str], required_columns: list[str]) -> tuple[int, int]:
    """Return a sort key that is highest for the row most likely to be the header.

    It counts the `required_columns` in the row, then the distinct names (non-numeric ones, if no column is required).
    """
    names = {normalize_name(cell) for cell in cells} - {""}
    if required_columns:
        return len(names & set(required_columns)), len(names)
    return 0, sum(not re.fullmatch(r"[\d\W]+", name) for name in names)


def find_header_index(top_rows: list[list[str]], required_columns: list[str]) -> int:
    """Return the index of the row with the highest header score. The first row wins a tie."""
    return max(range(len(top_rows)), key=lambda index: score_header_row(top_rows[index], required_columns))


def parse_header(header: list[str], required_columns: list[str]) -> list[str]:
    """Return the normalized column names. Raises InputError if one of `required_columns` is missing."""
    check_column_count(len(header))
    names = [normalize_name(cell) for cell in header]
    if missing_columns := [column for column in required_columns if column not in names]:
        # A row with none of the required columns may be a patient's data, so no hint may quote it.
        is_header = missing_columns != required_columns
        hint = format_spelling_hint(missing_columns[0], set(names) - set(required_columns)) if is_header else ""
        quoted_names = ", ".join(f'"{column}"' for column in missing_columns)
        raise InputError(
            f"the header has no column {quoted_names}.{hint} "
            "Fix the file or study.toml, or list the column under the table's optional."
        )
    return names


def assign_column_names(
    names: list[str], columns_by_index: dict[int, pa.ChunkedArray]
) -> tuple[dict[str, pa.ChunkedArray], dict[str, str]]:
    """Return the columns by name, and an error message for each name that two different columns share."""
    columns: dict[str, pa.ChunkedArray] = {}
    column_errors = {}
    for index, cells in columns_by_index.items():
        name = names[index]
        if not columns.setdefault(name, cells).equals(cells):
            first_column_number = names.index(name) + 1
            column_errors[name] = (
                f'columns {first_column_number} and {index + 1} have the same name, "{name}", but differ. Rename one.'
            )
    return {name: cells for name, cells in columns.items() if name not in column_errors}, column_errors


def find_header(
    rows: Iterable[NumberedRow], required_columns: list[str]
) -> tuple[int, list[str], Iterator[NumberedRow]]:
    """Return the header's line number, its cells, and an iterator over the rows after it."""
    rows = iter(rows)
    top_rows = list(itertools.islice(rows, MAX_HEADER_SEARCH_ROWS))
    if not any(any(cells) for _, cells in top_rows):
        raise InputError("the file is empty. Deliver it again; a period with no stays needs its header.")
    header_index = find_header_index([cells for _, cells in top_rows], required_columns)
    return *top_rows[header_index], itertools.chain(top_rows[header_index + 1 :], rows)


def build_raw_table(rows: Iterable[NumberedRow], required_columns: list[str]) -> RawTable:
    """Find the header in `rows`, and convert the data rows after it to columns of text."""
    _, header, body = find_header(rows, required_columns)
    return reject_totals_row(_read_body(body, parse_header(header, required_columns)))


def is_non_data_row(cells: list[str]) -> bool:
    """Return whether the row is empty, a divider under the header, or a row-count footer."""
    text = " ".join(cells)
    return bool(_DIVIDER_PATTERN.fullmatch(text) or _FOOTER_PATTERN.fullmatch(normalize_name(text)))


def reject_totals_row(raw_table: RawTable) -> RawTable:
    """Return `raw_table`. Raises InputError if it ends in a row of totals, which would become a pending stay."""
    columns_with_last_cell = (cells for cells in raw_table.columns.values() if len(cells) and cells[-1].as_py().strip())
    column = next(columns_with_last_cell, None)
    if column is None:
        return raw_table
    is_total_label = _TOTAL_LABEL_PATTERN.fullmatch(normalize_name(column[-1].as_py()))
    last_row = len(column) - 1
    if is_total_label and column.index(column[-1]).as_py() == last_row:  # the label occurs in no other row
        raise InputError(f"{raw_table.get_row_location(last_row)} appears to be a row of totals, not data. Remove it.")
    return raw_table


def _read_body(rows: Iterable[NumberedRow], names: list[str]) -> RawTable:
    """Convert the rows after the header to columns. Skips dividers, and checks the row widths and any footer."""
    named_indices = [index for index, name in enumerate(names) if name]
    line_numbers, chunks = array("q"), []
    buffered_rows: list[list[str]] = []
    width, footer_line = 0, 0
    for line, cells in rows:
        if len(cells) != width or footer_line or not any(cells[2:]) or not cells[0][:1].isalnum():
            # Slow path: the condition above excludes nearly all data rows from these regular expressions.
            text = " ".join(cells)
            if _DIVIDER_PATTERN.fullmatch(text):
                continue
            if footer := _FOOTER_PATTERN.fullmatch(normalize_name(text)):
                _check_footer(footer, line, len(line_numbers))
                footer_line = line
                continue
            if footer_line:
                if normalize_name(text).startswith("completion time"):  # SQL Server's last line
                    continue
                raise InputError(f"line {line} follows the row count on line {footer_line}. Remove one.")
            width = width or _infer_row_width(cells, names)
            if len(cells) != width:
                raise InputError(
                    f"line {line} has {len(cells)} cells where {width} are expected; the mismatch starts at column "
                    f"{min(len(cells), width) + 1}. The file is truncated, a separator in a cell is not "
                    "quoted, or the line is not data. Fix the line, or deliver the file again."
                )
        line_numbers.append(line)
        buffered_rows.append(cells)
        if len(buffered_rows) * width >= _CHUNK_CELLS:
            chunks.append(_transpose_rows(buffered_rows, width, named_indices))
            buffered_rows = []
    chunks.append(_transpose_rows(buffered_rows, width or len(names), named_indices))
    columns_by_index = {index: pa.chunked_array([chunk[index] for chunk in chunks]) for index in named_indices}
    columns, column_errors = assign_column_names(names, columns_by_index)
    return RawTable(columns, lambda row: f"line {line_numbers[row]}", column_errors)


def _infer_row_width(first_row: list[str], names: list[str]) -> int:
    """Return the expected cells per row. Some tools add a trailing separator to every row, or only to the header."""
    common_width = min(len(first_row), len(names))
    return len(names) if any(first_row[common_width:]) or any(names[common_width:]) else len(first_row)


def _check_footer(footer: re.Match[str], line: int, row_count: int) -> None:
    footer_row_count = int(re.sub(r"\D", "", footer[1] or footer[2] or footer[3]))
    if footer_row_count != row_count:
        raise InputError(
            f"the footer on line {line} counts {footer_row_count} rows, but the file has {row_count}. "
            "Deliver the file again."
        )


def _transpose_rows(rows: list[list[str]], width: int, column_indices: list[int]) -> dict[int, pa.Array]:
    """Return the columns at `column_indices`. Every row must have `width` cells."""
    cells = pa.array(rows, pa.list_(pa.string())).flatten()
    return {index: cells.take(np.arange(index, len(cells), width)) for index in column_indices}
