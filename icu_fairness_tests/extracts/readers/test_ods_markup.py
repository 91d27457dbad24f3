import pandas as pd
import pytest

from icu_fairness import InputError
from icu_fairness_support.extract_files import WRITERS, read_rows, replace_workbook_xml

MILLION_ROWS = 'table:number-rows-repeated="1000000"'


def write_ods(directory, *rows):
    """Write a sheet with a header, one data row and then `rows`, which are XML as LibreOffice writes it."""
    path = directory / "t.ods"
    WRITERS["ods"](pd.DataFrame({"id": ["first"], "sex": ["M"], "weight": [1]}), path)
    namespace = b'xmlns:calcext="urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0" '
    replace_workbook_xml(path, b"<office:document-content ", b"<office:document-content " + namespace)
    return replace_workbook_xml(path, b"</table:table>", "".join(rows).encode() + b"</table:table>")


def format_row(*cells, attributes=""):
    return f"<table:table-row {attributes}>{''.join(cells)}</table:table-row>"


def format_cell(text, attributes=""):
    return f'<table:table-cell office:value-type="string" {attributes}><text:p>{text}</text:p></table:table-cell>'


def test_merged_cell_fills_each_of_its_rows(tmp_path):
    path = write_ods(
        tmp_path,
        format_row(format_cell("a"), format_cell("F", 'table:number-rows-spanned="2"'), format_cell("2")),
        format_row(format_cell("b"), "<table:covered-table-cell/>", format_cell("3")),
    )
    assert [row["sex"] for row in read_rows(path, dates=[])] == ["M", "F", "F"]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (format_cell("#N/A", 'office:string-value="" calcext:value-type="error"'), "line 3.* a spreadsheet's error"),
        ('<table:table-cell table:formula="of:=1+1"/>', "line 3.* a formula that was never computed"),
    ],
    ids=["error value", "uncomputed formula"],
)
def test_invalid_cell_is_not_read_as_empty(tmp_path, cell, message):
    path = write_ods(tmp_path, format_row(format_cell("a"), format_cell("F"), cell))
    with pytest.raises(InputError, match=message):
        read_rows(path, dates=[])


def test_large_sparse_sheet_is_rejected(tmp_path):
    empty_rows = format_row("<table:table-cell/>", attributes=MILLION_ROWS)
    outlier_row = format_row('<table:table-cell table:number-columns-repeated="600"/>', format_cell("x"))
    with pytest.raises(InputError, match="nearly empty"):
        read_rows(write_ods(tmp_path, empty_rows, outlier_row), dates=[])


def test_repeated_cells_count_toward_size_limit(tmp_path):
    repeated_rows = format_row(format_cell("x", 'table:number-columns-repeated="1000"'), attributes=MILLION_ROWS)
    with pytest.raises(InputError, match="more than the limit"):
        read_rows(write_ods(tmp_path, repeated_rows), dates=[])
