"""Read Excel and OpenDocument workbooks as displayed: with merged cells filled, and across a table's sheets."""

import itertools
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any
from xml.etree.ElementTree import ParseError

from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from icu_fairness.errors import InputError
from icu_fairness.extracts.limits import MAX_HEADER_SEARCH_ROWS, check_byte_size, check_column_count
from icu_fairness.extracts.raw_table import (
    NumberedRow,
    RawTable,
    build_raw_table,
    concatenate_raw_tables,
    find_header_index,
)
from icu_fairness.extracts.readers.cell_formats import resolve_percent_cells
from icu_fairness.extracts.readers.ods_markup import SheetMarkup, is_open_document, parse_ods_markup
from icu_fairness.extracts.readers.source import ByteSource
from icu_fairness.extracts.readers.xlsx_markup import CellRange, sanitize_workbook_xml
from icu_fairness.extracts.typed_values import format_cell
from icu_fairness.study import Table, normalize_name
from icu_fairness.types.copy_detection import CopyDetector

_SHEET_KEY_HINT = "or name the table's sheet in study.toml"
_MAX_EXACT_INTEGER = 1e15  # a spreadsheet keeps 15 digits, and the exponent shows that an identifier has lost some
_COPY_DETECTOR = CopyDetector(min_distinct_count=20, min_distinct_share=0.95)


@dataclass(frozen=True, repr=False)
class _Sheet:
    number: int  # used in messages, because `name` may be a patient's name
    name: str
    rows: list[list[Any]]
    merged_ranges: list[CellRange]
    header: list[str]
    body_start: int  # the index of the first row under the header

    @property
    def column_names(self) -> set[str]:
        return set(map(normalize_name, self.header)) - {""}

    @property
    def column_indices(self) -> list[int]:
        """The indices of the non-empty header cells."""
        return [index for index, cell in enumerate(self.header) if cell.strip()]


def read_workbook(source: ByteSource, table: Table) -> RawTable:
    """Read the table from its sheet, or concatenate it from several. Raises InputError if the sheets are ambiguous."""
    try:
        with source.open() as stream:
            content, markup = _prepare_workbook(stream)
            content.seek(0)
            with CalamineWorkbook.from_filelike(content) as workbook:
                sheets = _read_sheets(workbook, markup, table)
    except (zipfile.BadZipFile, zlib.error, ParseError, CalamineError):
        raise InputError(
            f"it is truncated, is encrypted, or is not an {source.suffix[1:]} file. Deliver it again. Some programs "
            "give this extension to text or to a web page: save such a file as CSV."
        ) from None
    table_sheets = _select_table_sheets(sheets, table)
    if len(table_sheets) <= 1:
        rows = _iter_sheet_rows(table_sheets[0], table) if table_sheets else []
        return build_raw_table(rows, table.required_columns)
    if not table.key:
        _check_no_duplicate_sheets(table_sheets)
    raw_tables = {}
    for sheet in table_sheets:
        label = f"sheet {sheet.number}"
        try:
            raw_tables[label] = build_raw_table(_iter_sheet_rows(sheet, table), table.required_columns)
        except InputError as error:
            raise InputError(f"{label}: {error}") from None
    return concatenate_raw_tables(raw_tables)


def _prepare_workbook(stream: IO[bytes]) -> tuple[IO[bytes], dict[str, SheetMarkup]]:
    """Return the stream to pass to python-calamine and, for OpenDocument, the markup that it omits, by sheet name."""
    if not zipfile.is_zipfile(stream):  # Excel's format before 2007
        return stream, {}
    with zipfile.ZipFile(stream) as archive:
        check_byte_size(sum(member.file_size for member in archive.infolist()))
        if is_open_document(archive):
            return stream, parse_ods_markup(archive)
        return sanitize_workbook_xml(archive) or stream, {}


def _read_sheets(workbook: CalamineWorkbook, markup: dict[str, SheetMarkup], table: Table) -> list[_Sheet]:
    """Read the non-empty worksheets. A hidden one is read only if `table.sheet` names it."""
    if table.sheet and normalize_name(table.sheet) not in map(normalize_name, workbook.sheet_names):
        raise InputError(f'it has no sheet "{table.sheet}". Fix the table\'s sheet in study.toml.')
    sheets = []
    for number, metadata in enumerate(workbook.sheets_metadata, 1):
        is_named = normalize_name(metadata.name) == normalize_name(table.sheet or "")
        if metadata.typ == SheetTypeEnum.WorkSheet and (metadata.visible == SheetVisibleEnum.Visible or is_named):
            rows, merged_ranges = _read_sheet_cells(workbook, metadata.name, markup.get(metadata.name))
            resolve_percent_cells(rows)
            top_rows = [list(map(_format_workbook_cell, row)) for row in rows[:MAX_HEADER_SEARCH_ROWS]]
            if top_rows:
                header_index = find_header_index(top_rows, table.required_columns)
                header = top_rows[header_index]
                sheets.append(_Sheet(number, metadata.name, rows, merged_ranges, header, body_start=header_index + 1))
    return sheets


def _read_sheet_cells(
    workbook: CalamineWorkbook, name: str, markup: SheetMarkup | None
) -> tuple[list[list[Any]], list[CellRange]]:
    """Return a sheet's rows and its merged ranges. `markup` is None for an Excel workbook."""
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=markup is None)
    check_column_count(sheet.total_width)
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    if markup is None:
        return rows, sheet.merged_cell_ranges
    rows += [[] for _ in range(markup.height - len(rows))]  # the library ends the sheet at its last value
    for row in rows:
        row += [""] * (markup.width - len(row))
    for cell_range in markup.substituted_ranges:
        for row_index, column_index in itertools.product(cell_range.rows, cell_range.columns):
            rows[row_index][column_index] = cell_range.text
    return rows, markup.merged_ranges


def _select_table_sheets(sheets: list[_Sheet], table: Table) -> list[_Sheet]:
    """Return the sheets that have the table's header, each followed by its headerless continuation sheets."""
    if table.sheet:
        header_sheets = [sheet for sheet in sheets if normalize_name(sheet.name) == normalize_name(table.sheet)]
    else:
        header_sheets = [sheet for sheet in sheets if sheet.column_names.issuperset(table.required_columns)]
    if not header_sheets:
        return [] if table.sheet else sheets[:1]  # `parse_header` then reports the missing columns
    table_sheets: list[_Sheet] = []
    follows_table_sheet = False
    for sheet in sheets:
        if follows_table_sheet and _is_continuation_sheet(table_sheets[-1], sheet):
            table_sheets.append(replace(sheet, header=table_sheets[-1].header, body_start=0))
        elif any(sheet is header_sheet for header_sheet in header_sheets):
            table_sheets.append(sheet)
        elif not table.sheet and _is_similar_sheet(header_sheets[0], sheet):
            raise InputError(
                f"sheet {sheet.number} appears to continue the table on sheet {header_sheets[0].number}, but its "
                f"header is incomplete. Give it the same header, {_SHEET_KEY_HINT}."
            )
        follows_table_sheet = bool(table_sheets) and table_sheets[-1].number == sheet.number
    if mismatched_sheets := [sheet for sheet in table_sheets if sheet.column_names != table_sheets[0].column_names]:
        raise InputError(
            f"sheets {table_sheets[0].number} and {mismatched_sheets[0].number} could both be the table, but "
            f"their columns differ. Give them the same header, {_SHEET_KEY_HINT}."
        )
    return table_sheets


def _is_continuation_sheet(table_sheet: _Sheet, sheet: _Sheet) -> bool:
    """Return whether `sheet` continues `table_sheet` without a header.

    Its first row must fill most of the table's columns, with digits in each column where the table's rows have them.
    """
    column_indices = table_sheet.column_indices
    filled_rows = (row for row in sheet.rows if any(map(_format_workbook_cell, row)))
    first_row = _select_cells(next(filled_rows, []), column_indices)
    if sum(map(bool, first_row)) <= len(first_row) / 2 or len(sheet.column_names & table_sheet.column_names) > 1:
        return False
    top_rows = table_sheet.rows[table_sheet.body_start :][:MAX_HEADER_SEARCH_ROWS]
    body = [_select_cells(row, column_indices) for row in top_rows]
    cells_in_digit_columns = [
        cell
        for cell, *body_cells in zip(first_row, *body, strict=True)
        if cell and _has_digits_in_all_cells(body_cells)
    ]
    return _has_digits_in_all_cells(cells_in_digit_columns)


def _select_cells(row: list[Any], column_indices: list[int]) -> list[str]:
    return [_format_workbook_cell(row[index]) if index < len(row) else "" for index in column_indices]


def _has_digits_in_all_cells(cells: list[str]) -> bool:
    return any(cells) and all(re.search(r"\d", cell) for cell in cells if cell)


def _is_similar_sheet(table_sheet: _Sheet, sheet: _Sheet) -> bool:
    """Return whether `sheet` may contain stays although it lacks the header of `table_sheet`.

    It does if it has most of that header, or has a similar width and numbers in place of column names.
    """
    if len(sheet.column_names & table_sheet.column_names) > len(table_sheet.column_names) / 2:
        return True
    table_width = len(table_sheet.column_indices)
    has_similar_width = table_width / 2 < len(sheet.column_indices) <= table_width
    header_is_data = any(re.fullmatch(r"[\d\W]*\d[\d\W]*", name) for name in sheet.column_names)
    return has_similar_width and header_is_data


def _check_no_duplicate_sheets(table_sheets: list[_Sheet]) -> None:
    """Raise InputError if a sheet is a copy of earlier ones. Without a key, its stays would be counted twice."""
    earlier_rows: set[tuple[str, ...]] = set()
    for sheet in table_sheets:
        body = [tuple(map(_format_workbook_cell, row)) for row in sheet.rows[sheet.body_start :] if any(row)]
        distinct_rows = set(body)
        if not distinct_rows:
            continue
        overlap_share = len(distinct_rows & earlier_rows) / len(distinct_rows)
        if _COPY_DETECTOR.is_copy(len(body), len(distinct_rows), overlap_share):
            raise InputError(
                f"sheet {sheet.number} repeats many rows of an earlier sheet, and they would count twice. "
                f"Remove the copy, give the table a key, {_SHEET_KEY_HINT}."
            )
        earlier_rows |= distinct_rows


def _iter_sheet_rows(sheet: _Sheet, table: Table) -> Iterator[NumberedRow]:
    """Yield the header and the rows after it, as text. Columns with no header cell are omitted."""
    _fill_merged_cells(sheet)
    column_indices = sheet.column_indices
    is_number = [normalize_name(sheet.header[index]) in table.numbers for index in column_indices]
    yield sheet.body_start, [sheet.header[index] for index in column_indices]
    for line, row in enumerate(sheet.rows[sheet.body_start :], sheet.body_start + 1):
        row += [""] * (len(sheet.header) - len(row))  # a later sheet may leave the last columns empty
        yield line, list(map(_format_workbook_cell, map(row.__getitem__, column_indices), is_number))


def _fill_merged_cells(sheet: _Sheet) -> None:
    """Copy each merged range's value, which the file stores only in the first cell, to its other cells."""
    # An entirely empty row in a merged range only adds height to the row above, so it is not filled.
    is_row_filled = [any(cell != "" for cell in row) for row in sheet.rows] if sheet.merged_ranges else []
    for (top, left), (bottom, right) in sheet.merged_ranges:
        if not sheet.body_start <= top < len(sheet.rows) or left >= len(sheet.rows[top]):
            continue
        is_caption = left <= min(sheet.column_indices, default=0)  # such as a footer across the table
        columns = range(left, min(left if is_caption else right, len(sheet.rows[top]) - 1) + 1)
        for row in range(top, min(bottom + 1, len(sheet.rows))):
            for column in columns if is_row_filled[row] else []:
                sheet.rows[row][column] = sheet.rows[top][left]


def _format_workbook_cell(cell: object, in_number_column: bool = False) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, float) and abs(cell) >= _MAX_EXACT_INTEGER:
        return f"{cell:.15e}"
    return cell.value if isinstance(cell, CellError) else format_cell(cell, in_number_column)
