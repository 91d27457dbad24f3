"""Parse from an OpenDocument spreadsheet's XML what python-calamine omits.

The library reports no merged cells or formats, and reads an error or a formula with no cached value as an empty cell.
"""

import zipfile
from dataclasses import dataclass, field
from typing import NamedTuple
from xml.etree.ElementTree import Element, iterparse

from icu_fairness.extracts.limits import check_cell_count
from icu_fairness.extracts.readers.cell_formats import apply_number_format
from icu_fairness.extracts.readers.xlsx_markup import UNCOMPUTED_FORMULA, CellRange, check_sheet_density

_TABLE_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_VALUE_TYPE_ATTRIBUTE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"
_VALUE_ATTRIBUTE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value"
_LIBREOFFICE_TYPE_ATTRIBUTE = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}value-type"


class SubstitutedRange(NamedTuple):
    rows: range
    columns: range
    text: str  # the value to substitute in these cells


@dataclass(repr=False)
class SheetMarkup:
    merged_ranges: list[CellRange] = field(default_factory=list)
    substituted_ranges: list[SubstitutedRange] = field(default_factory=list)
    filled_cell_count: int = 0
    height: int = 0
    width: int = 0


def is_open_document(archive: zipfile.ZipFile) -> bool:
    return "content.xml" in archive.namelist()


def parse_ods_markup(archive: zipfile.ZipFile) -> dict[str, SheetMarkup]:
    """Return the markup by sheet name. Raises InputError for an oversized sheet, before its cells are allocated."""
    sheets, sheet, row = {}, SheetMarkup(), 0
    with archive.open("content.xml") as content:
        for _, element in iterparse(content):
            if element.tag == f"{_TABLE_NAMESPACE}table-row":
                _record_row(element, row, sheet)
                row += _get_count_attribute(element, "rows-repeated")
                element.clear()
            elif element.tag == f"{_TABLE_NAMESPACE}table":
                check_sheet_density(sheet.height, sheet.width, sheet.filled_cell_count)
                check_cell_count(sheet.height, sheet.width)
                sheets[element.get(f"{_TABLE_NAMESPACE}name", "")] = sheet
                sheet, row = SheetMarkup(), 0
    return sheets


def _record_row(row_element: Element, row: int, sheet: SheetMarkup) -> None:
    """Add the extent, merged ranges and substituted cells of `row_element`, which starts at index `row`, to `sheet`."""
    column, row_count = 0, _get_count_attribute(row_element, "rows-repeated")
    for cell in row_element:
        column_count, substitute = (
            _get_count_attribute(cell, "columns-repeated"),
            _get_cell_error(cell) or _format_number_cell(cell),
        )
        if substitute or cell.get(_VALUE_TYPE_ATTRIBUTE):
            sheet.filled_cell_count += row_count * column_count
            sheet.height, sheet.width = row + row_count, max(sheet.width, column + column_count)
            last_cell = (
                row + _get_count_attribute(cell, "rows-spanned") - 1,
                column + _get_count_attribute(cell, "columns-spanned") - 1,
            )
            if last_cell != (row, column):
                sheet.merged_ranges.append(((row, column), last_cell))
        if substitute:
            rows, columns = range(row, row + row_count), range(column, column + column_count)
            sheet.substituted_ranges.append(SubstitutedRange(rows, columns, substitute))
        column += column_count


def _get_cell_error(cell: Element) -> str | None:
    if cell.get(_LIBREOFFICE_TYPE_ATTRIBUTE) == "error":
        display_text = "".join(cell.itertext()).strip()
        return display_text if display_text.startswith("#") else "#VALUE!"  # LibreOffice-specific errors are numeric
    is_uncomputed = cell.get(f"{_TABLE_NAMESPACE}formula") and not cell.get(_VALUE_TYPE_ATTRIBUTE) and not len(cell)
    return UNCOMPUTED_FORMULA if is_uncomputed else None


def _format_number_cell(cell: Element) -> str | None:
    if (stored_number := cell.get(_VALUE_ATTRIBUTE)) is None:
        return None
    if cell.get(_VALUE_TYPE_ATTRIBUTE) == "percentage":
        return apply_number_format(stored_number, "%")
    display_text = "".join(cell.itertext()).strip()
    is_zero_padded = display_text.isdigit() and display_text.startswith("0") and len(display_text) > 1
    return apply_number_format(stored_number, "0" * len(display_text)) if is_zero_padded else None


def _get_count_attribute(element: Element, name: str) -> int:
    return int(element.get(f"{_TABLE_NAMESPACE}number-{name}", 1))
