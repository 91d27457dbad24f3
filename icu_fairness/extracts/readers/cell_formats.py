"""The two number formats that change what a workbook's cell means: percent, and leading zeros.

python-calamine returns only the stored number, so such a cell is passed through it as text.
"""

import re
import zipfile
from typing import Any
from xml.etree.ElementTree import fromstring

PERCENT_MARKER = "\N{INVISIBLE TIMES}%"  # follows the stored fraction of a cell that displays a percent sign
_BUILTIN_FORMATS = {"9": "0%", "10": "0.00%"}
_LITERAL_PATTERN = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]|[_*].')


def load_significant_formats(archive: zipfile.ZipFile) -> dict[bytes, str]:
    """Return an XLSX workbook's percent and zero-padded formats, by the style index that its cells have."""
    path = next((name for name in archive.namelist() if name.endswith("styles.xml")), None)
    if path is None:
        return {}
    styles = fromstring(archive.read(path))
    codes = _BUILTIN_FORMATS | {
        item.get("numFmtId", ""): _LITERAL_PATTERN.sub("", item.get("formatCode", "")).split(";")[0]
        for item in styles.iterfind("{*}numFmts/{*}numFmt")
    }
    formats = (codes.get(style.get("numFmtId", ""), "") for style in styles.iterfind("{*}cellXfs/{*}xf"))
    return {b"%d" % index: code for index, code in enumerate(formats) if re.fullmatch(r".*%.*|00+", code)}


def apply_number_format(stored_number: str, format_code: str) -> str | None:
    """Return the text that stands for the cell, or None if `format_code` does not change its meaning."""
    if "%" in format_code:
        return stored_number + PERCENT_MARKER
    digits = stored_number.removesuffix(".0")
    return digits.zfill(len(format_code)) if digits.isdigit() else None


def resolve_percent_cells(rows: list[list[Any]]) -> None:
    """Replace each marked cell with a number: as displayed if its column's other numbers are too, else as stored.

    A column of fractions has none above 1. A column of percents has 12 beside a cell that stores 0.12 and shows 12%.
    """
    rows_by_column: dict[int, list[list[Any]]] = {}
    for row in rows:
        for column, cell in enumerate(row):
            if isinstance(cell, str) and cell.endswith(PERCENT_MARKER):
                rows_by_column.setdefault(column, []).append(row)
    for column, marked_rows in rows_by_column.items():
        is_in_percent = any(type(row[column]) in (int, float) and row[column] > 1 for row in rows if column < len(row))
        for row in marked_rows:
            stored_number = float(row[column].removesuffix(PERCENT_MARKER))
            row[column] = float(f"{100 * stored_number:.15g}") if is_in_percent else stored_number
