"""Read CSV, TSV and other delimited text files, uncompressed or gzipped."""

import contextlib
import csv
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cache

import pyarrow as pa

from icu_fairness.errors import InputError
from icu_fairness.extracts.limits import MAX_HEADER_SEARCH_ROWS, make_long_cell_error
from icu_fairness.extracts.raw_table import (
    NumberedRow,
    RawTable,
    assign_column_names,
    build_raw_table,
    find_header,
    parse_header,
    reject_totals_row,
    score_header_row,
)
from icu_fairness.extracts.readers.delimited_fast_path import read_columns_with_arrow
from icu_fairness.extracts.readers.encodings import open_text, resolve_encoding
from icu_fairness.extracts.readers.source import ByteSource
from icu_fairness.study import Table

_SEPARATORS = ",;\t|"
_RARELY_QUOTED_SEPARATORS = "\t|"  # cells rarely contain these, so many exports that use them never quote


def read_delimited(source: ByteSource, table: Table) -> RawTable:
    """Detect the encoding and the separator, then parse with Arrow if the file allows it, else with the csv module."""
    encoding = resolve_encoding(source, table.encoding)

    def iter_lines() -> Iterator[str]:
        with open_text(source, encoding) as text:
            for line in text:
                # Trailing spaces and a DOS end-of-file character are not part of the last cell.
                yield line if line.endswith("\n") else line.rstrip(" \x1a")

    def parse_row_by_row() -> RawTable:
        try:
            return build_raw_table(_parse_quoted_rows(iter_lines(), separator), table.required_columns)
        except InputError:
            if separator in _RARELY_QUOTED_SEPARATORS:
                with contextlib.suppress(InputError):
                    return build_raw_table(_parse_unquoted_rows(iter_lines(), separator), table.required_columns)
            raise

    separator = _detect_separator(iter_lines, table.required_columns)
    # On any error, fall back to the row parser, which either handles the file or reports the line.
    with contextlib.suppress(InputError, pa.ArrowInvalid):
        header_line, header, _ = find_header(_parse_quoted_rows(iter_lines(), separator), table.required_columns)
        if arrow_columns := read_columns_with_arrow(source, encoding, separator, header_line, header):
            names = parse_header(header, table.required_columns)
            columns_by_index = {index: arrow_columns[index] for index, name in enumerate(names) if name}
            columns, column_errors = assign_column_names(names, columns_by_index)
            # Arrow gives no line numbers, so run the row parser lazily if an error message needs one.
            get_row_locator = cache(lambda: parse_row_by_row().get_row_location)
            return reject_totals_row(RawTable(columns, lambda row: get_row_locator()(row), column_errors))
    return parse_row_by_row()


def _detect_separator(iter_lines: Callable[[], Iterator[str]], required_columns: list[str]) -> str:
    sample = "".join(itertools.islice((line for line in iter_lines() if line != "\n"), MAX_HEADER_SEARCH_ROWS))
    present_separators = [separator for separator in _SEPARATORS if separator in sample]
    if len(present_separators) == 1:
        return present_separators[0]
    return max(_SEPARATORS, key=lambda separator: _score_separator(iter_lines(), separator, required_columns))


def _score_separator(lines: Iterable[str], separator: str, required_columns: list[str]) -> tuple[int, int]:
    """Return the best header score among the first rows, when they are split by `separator`."""
    scores = [(0, 0)]
    # A wrong separator can cause a quoting error; the rows before that error are still scored.
    with contextlib.suppress(InputError):
        for _, cells in itertools.islice(_parse_quoted_rows(lines, separator), MAX_HEADER_SEARCH_ROWS):
            scores.append(score_header_row(cells, required_columns))
    return max(scores)


def _parse_quoted_rows(lines: Iterable[str], separator: str) -> Iterator[NumberedRow]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line and _has_merged_rows(cells, separator):
                raise _make_unbalanced_quote_error(line)
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise make_long_cell_error(f"line {line}") from None
        raise _make_unbalanced_quote_error(line) from None


def _has_merged_rows(cells: list[str], separator: str) -> bool:
    """Return whether each line of a multi-line row is a complete row, so that two unbalanced quotes joined them."""
    lines = separator.join(cells).split("\n")
    return len(cells) > 1 and all(line.count(separator) == len(cells) - 1 for line in lines if line)


def _make_unbalanced_quote_error(line: int) -> InputError:
    return InputError(
        f"line {line} has a quotation mark that is not closed, or text right after a closing one. "
        "Fix the line or, if the file is truncated, deliver it again."
    )


def _parse_unquoted_rows(lines: Iterable[str], separator: str) -> Iterator[NumberedRow]:
    """Yield one row per line. A quotation mark is part of its cell, unless a pair of them encloses the cell."""
    for number, line in enumerate(lines, 1):
        cells = line.rstrip("\n").split(separator)
        yield number, list(map(_strip_enclosing_quotes, cells)) if '"' in line else cells


def _strip_enclosing_quotes(cell: str) -> str:
    is_enclosed = len(cell) > 1 and cell[0] == cell[-1] == '"'
    return cell[1:-1].replace('""', '"') if is_enclosed else cell
