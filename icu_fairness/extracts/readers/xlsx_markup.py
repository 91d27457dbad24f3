"""Rewrite an XLSX workbook's XML to work around limitations of python-calamine.

It reads a formula with no cached value as an empty cell. It also allocates every cell up to the furthest one, so an
outlier cell in the last row, even a space, costs gigabytes. It ignores the formats of cell_formats.py.
"""

import io
import itertools
import re
import zipfile
from collections import Counter
from functools import cache

from icu_fairness.errors import InputError
from icu_fairness.extracts.readers.cell_formats import apply_number_format, load_significant_formats

CellRange = tuple[tuple[int, int], tuple[int, int]]  # the first and the last cell, each as a row and a column
UNCOMPUTED_FORMULA = "\N{OBJECT REPLACEMENT CHARACTER}"  # the placeholder for a formula with no cached value

_FILLED_CELL_PATTERN = (
    rb'<(?P<prefix>(?:\w+:)?)c(?=[^>]* r="(?P<column>[A-Z]+)(?P<row>\d+)")(?P<attributes>[^>]*)(?<!/)>(?!</)'
)
_CELL_ELEMENT_PATTERN = re.compile(_FILLED_CELL_PATTERN + rb"(?P<content>.*?)</(?P=prefix)c>", re.DOTALL)
_FORMULA_PATTERN, _VALUE_PATTERN = re.compile(rb"<(?:\w+:)?f[ >/]"), re.compile(rb"<(?:\w+:)?v>([^<]+)")
_STYLE_PATTERN, _NON_NUMBER_TYPE_PATTERN = re.compile(rb' s="(\d+)"'), re.compile(rb' t="(?!n")')
_MAX_ROW_GAP, _MAX_COLUMN_GAP = 1_000, 100
_MIN_DATA_CELLS = 3
_MAX_UNCHECKED_CELLS, _MAX_CELLS_PER_FILLED_CELL = 5_000_000, 20


def sanitize_workbook_xml(archive: zipfile.ZipFile) -> io.BytesIO | None:
    """Return a copy without outlier cells, and with text for each uncomputed formula and formatted number.

    Return None if no sheet needs a change.
    """
    member_paths = archive.namelist()
    recalculates_on_load = any(
        b"fullCalcOnLoad" in archive.read(name) for name in member_paths if name.endswith("workbook.xml")
    )
    sheet_paths = [name for name in member_paths if re.search(r"worksheets/[^/]+\.xml$", name)]
    formats = load_significant_formats(archive)
    sanitized_sheets = {
        name: markup
        for name in sheet_paths
        if (markup := _sanitize_sheet_xml(archive.read(name), recalculates_on_load, formats))
    }
    if not sanitized_sheets:
        return None
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as target:
        for name in member_paths:
            target.writestr(name, sanitized_sheets.get(name) or archive.read(name))
    output.seek(0)
    return output


def check_sheet_density(last_row: int, last_column: int, filled_cell_count: int) -> None:
    """Raise InputError if a large sheet is so sparse that allocating all of its cells would waste memory."""
    if last_row * last_column > max(_MAX_UNCHECKED_CELLS, _MAX_CELLS_PER_FILLED_CELL * filled_cell_count):
        raise InputError(
            f"a sheet has cells up to row {last_row:,} and column {last_column:,}, but is nearly empty. "
            "Delete the rows and columns beyond the table, or save it as CSV."
        )


def _sanitize_sheet_xml(markup: bytes, recalculates_on_load: bool, formats: dict[bytes, str]) -> bytes | None:
    """Return one sheet's sanitized XML, or None if it needs no change."""
    last_row, last_column, has_outlier_cells = _find_data_extent(markup)
    uncomputed_offsets = _find_uncomputed_formulas(markup, recalculates_on_load)
    if not (has_outlier_cells or uncomputed_offsets or any(b' s="%b"' % style in markup for style in formats)):
        return None

    def sanitize_cell(cell: re.Match[bytes]) -> bytes:
        if int(cell["row"]) > last_row or _parse_column_letters(cell["column"]) > last_column:
            return b""
        text = UNCOMPUTED_FORMULA if cell.start() in uncomputed_offsets else _format_number_cell(cell, formats)
        if text is None:
            return cell[0]
        template = b'<{p}c r="%b%b" t="str"><{p}v>%b</{p}v></{p}c>'.replace(b"{p}", cell["prefix"])
        return template % (cell["column"], cell["row"], text.encode())

    return _CELL_ELEMENT_PATTERN.sub(sanitize_cell, markup)


def _format_number_cell(cell: re.Match[bytes], formats: dict[bytes, str]) -> str | None:
    style = _STYLE_PATTERN.search(cell["attributes"])
    if not style or style[1] not in formats or _NON_NUMBER_TYPE_PATTERN.search(cell["attributes"]):
        return None
    value = _VALUE_PATTERN.search(cell["content"])
    return apply_number_format(value[1].decode(), formats[style[1]]) if value else None


def _find_data_extent(markup: bytes) -> tuple[int, int, bool]:
    """Return the last row and column of the sheet's data, and whether there are outlier cells beyond them."""
    row_cell_counts: Counter[int] = Counter()
    column_cell_counts: Counter[int] = Counter()
    for cell in re.finditer(_FILLED_CELL_PATTERN, markup):
        row_cell_counts[int(cell["row"])] += 1
        column_cell_counts[_parse_column_letters(cell["column"])] += 1
    last_row = _find_last_data_index(row_cell_counts, _MAX_ROW_GAP)
    last_column = _find_last_data_index(column_cell_counts, _MAX_COLUMN_GAP)
    check_sheet_density(last_row, last_column, row_cell_counts.total())
    full_extent = (max(row_cell_counts, default=0), max(column_cell_counts, default=0))
    return last_row, last_column, (last_row, last_column) != full_extent


def _find_last_data_index(cell_counts: Counter[int], max_gap: int) -> int:
    """Return the last row or column of the data, given the `cell_counts` of each.

    The data ends at the first gap wider than `max_gap` after which no row or column has `_MIN_DATA_CELLS` cells.
    """
    filled_indices = sorted(cell_counts)
    last_data_index = max((index for index in filled_indices if cell_counts[index] >= _MIN_DATA_CELLS), default=0)
    for index, next_index in itertools.pairwise(filled_indices):
        if 0 < last_data_index <= index and next_index - index > max_gap:
            return index
    return max(filled_indices, default=0)


def _find_uncomputed_formulas(markup: bytes, recalculates_on_load: bool) -> set[int]:
    """Return the byte offsets in `markup` of the cells whose formulas have no computed value."""
    if not _FORMULA_PATTERN.search(markup):
        return set()
    values_by_offset = {}
    for cell in _CELL_ELEMENT_PATTERN.finditer(markup):
        if _FORMULA_PATTERN.search(cell["content"]):
            value = _VALUE_PATTERN.search(cell["content"])
            is_string_result = b't="str"' in cell["attributes"]
            values_by_offset[cell.start()] = value[1] if value else (b"" if is_string_result else None)
    # Some writers cache 0 for every formula, and set fullCalcOnLoad so that the spreadsheet program computes them.
    has_only_placeholders = recalculates_on_load and set(values_by_offset.values()) == {b"0"}
    return {offset for offset, value in values_by_offset.items() if value is None or has_only_placeholders}


@cache
def _parse_column_letters(letters: bytes) -> int:
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number
