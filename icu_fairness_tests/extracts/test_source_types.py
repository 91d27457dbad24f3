"""What a typed source says about a cell decides its value: its epoch, its format, its precision and its code page."""

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from odf import opendocument, table, text

from icu_fairness import InputError
from icu_fairness_support.extract_files import read_rows, write_dbf, write_file

ONLY_DAY = {"key": [], "numbers": []}
ONLY_TEXT = {"key": [], "numbers": [], "dates": []}
DAY_NUMBER = 23_450  # 2024-03-15, from 1960


@pytest.mark.parametrize(
    ("suffix", "display_format", "number", "expected"),
    [
        ("dta", "%tdnn/dd/CCYY", DAY_NUMBER, "2024-03-15"),
        ("dta", "%dM_d,_CY", -1, "1959-12-31"),
        ("dta", "%tcDDmonCCYY_HH:MM", DAY_NUMBER * 86_400_000 + 3_600_000, "2024-03-15 01:00"),
        ("dta", "%tm", 770, "2024-03-01"),
        ("xpt", "WORDDATE18.", DAY_NUMBER, "2024-03-15"),
        ("xpt", "DATEAMPM20.", DAY_NUMBER * 86_400 + 60, "2024-03-15 00:01"),
    ],
)
def test_date_with_display_format_counts_from_1960(tmp_path, suffix, display_format, number, expected):
    write = pyreadstat.write_dta if suffix == "dta" else pyreadstat.write_xport
    rows = pd.DataFrame({"day": [float(number), np.nan], "ward": "a"})
    write(rows, path := tmp_path / f"t.{suffix}", variable_format={"day": display_format})
    assert [row["day"] for row in read_rows(path, **ONLY_DAY)] == [pd.Timestamp(expected), None]


@pytest.mark.parametrize(
    "write", [pyreadstat.write_sav, lambda rows, path: rows.to_parquet(path)], ids=["sav", "parquet"]
)
def test_day_number_without_epoch_is_rejected(tmp_path, write, request):
    write(pd.DataFrame({"day": [float(DAY_NUMBER)]}), path := tmp_path / f"t.{request.node.callspec.id}")
    with pytest.raises(InputError, match="does not say from which date they count"):
        read_rows(path, **ONLY_DAY)


def read_formatted_cells(tmp_path, cells, **settings):
    workbook = openpyxl.Workbook()
    workbook.active.append(["weight"])
    for row, (value, number_format) in enumerate(cells, 2):
        workbook.active.cell(row, 1, value).number_format = number_format
    workbook.save(tmp_path / "t.xlsx")
    return [row["weight"] for row in read_rows(tmp_path / "t.xlsx", key=[], dates=[], **settings)]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([(0.07, "0%"), (0.125, "0.0%"), (30, "General")], [7, 12.5, 30]),
        ([(0.07, "0%"), (0.3, "General")], [0.07, 0.3]),
        ([(0.07, "0.00%"), (1.5, "0.00%")], [0.07, 1.5]),
        ([(0.5, '0.0"%"'), (30, "General")], [0.5, 30]),
    ],
    ids=["among percents", "among fractions", "whole column", "literal sign"],
)
def test_percent_cell_is_on_scale_of_its_column(tmp_path, cells, expected):
    assert read_formatted_cells(tmp_path, cells) == expected


def test_zero_padded_cell_keeps_its_zeros(tmp_path):
    cells = [(123, "0000000"), (123, "0"), (1.5, "000"), ("45", "0000")]
    assert read_formatted_cells(tmp_path, cells, numbers=[]) == ["0000123", "123", "1.5", "45"]


def test_open_document_cells_are_read_as_displayed(tmp_path):
    rows = [
        [("string", None, "id"), ("string", None, "weight")],
        [("float", 12, "0012"), ("percentage", 0.07, "7%")],
        [("float", 13, "13"), ("float", 30, "30")],
    ]
    document, sheet = opendocument.OpenDocumentSpreadsheet(), table.Table(name="Stays")
    for cells in rows:
        sheet.addElement(row := table.TableRow())
        for value_type, value, display_text in cells:
            row.addElement(cell := table.TableCell(valuetype=value_type, **({"value": value} if value else {})))
            cell.addElement(text.P(text=display_text))
    document.spreadsheet.addElement(sheet)
    document.save(tmp_path / "t.ods")
    assert read_rows(tmp_path / "t.ods", dates=[]) == [{"id": "0012", "weight": 7}, {"id": "13", "weight": 30}]


@pytest.mark.parametrize(("language_driver", "encoding"), [(0x02, "cp850"), (0x03, "cp1252"), (0x24, "cp860")])
def test_dbase_code_page_decodes_text(tmp_path, language_driver, encoding):
    write_dbf(pd.DataFrame({"ward": ["São João"]}), path := tmp_path / "t.dbf", encoding)
    content = bytearray(path.read_bytes())
    content[29] = language_driver
    assert read_rows(write_file(tmp_path, bytes(content), "t.dbf"), **ONLY_TEXT) == [{"ward": "São João"}]


def test_boolean_listed_as_number_is_zero_or_one(tmp_path):
    pq.write_table(pa.table({"weight": [True, False, None]}), tmp_path / "t.parquet")
    assert [row["weight"] for row in read_rows(tmp_path / "t.parquet", key=[], dates=[])] == [1, 0, None]


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}])
def test_parquet_text_is_measured_before_it_is_unpacked(tmp_path, monkeypatch, options):
    pq.write_table(pa.table({"note": ["x" * 10_000] * 1_000}), tmp_path / "t.parquet", **options)
    assert len(read_rows(tmp_path / "t.parquet", **ONLY_TEXT)) == 1_000
    monkeypatch.setattr("icu_fairness.extracts.limits.MAX_BYTES", 5_000_000)
    monkeypatch.delattr(pq.ParquetFile, "read")
    with pytest.raises(InputError, match="limit of 5,000,000 bytes"):
        read_rows(tmp_path / "t.parquet", **ONLY_TEXT)
