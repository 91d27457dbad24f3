"""Save a DataFrame in each format that we read, with other programs' writers where there is one."""

import datetime
import re
import struct
import zipfile

import pandas as pd
import pyreadstat
import pytest
import shapefile
import xlwt

from icu_fairness.extracts.discovery import ExtractFile
from icu_fairness.extracts.loading import read_file
from icu_fairness.study import Table

TABLE_SETTINGS = {"files": "t", "key": ["id"], "numbers": ["weight"], "dates": ["day"]}


def write_dbf(rows, path, encoding="latin-1"):
    with path.open("wb") as file, shapefile.Writer(dbf=file, encoding=encoding) as writer:
        for name, cells in rows.items():
            if cells.dtype.kind == "M":
                writer.field(name, "D")
            elif cells.dtype.kind in "if":
                writer.field(name, "N", 12, 4 if cells.dtype.kind == "f" else 0)
            else:
                writer.field(name, "C", max(cells.fillna("").str.encode(encoding).str.len().max(), 1))
        for row in rows.astype(object).where(rows.notna(), "").itertuples(index=False):
            writer.record(*row)


def write_dbc(rows, path):
    """As DATASUS does: the dBase header, four bytes of a checksum, and the rows under PKWARE's compression."""
    dclimplode = pytest.importorskip("dclimplode", reason="DATASUS's format needs Python 3.13 or older")
    write_dbf(rows, path)
    content = path.read_bytes()
    (header_bytes,) = struct.unpack_from("<H", content, 8)
    compressor = dclimplode.compressobj(dclimplode.CMP_BINARY)
    path.write_bytes(
        content[:header_bytes] + bytes(4) + compressor.compress(content[header_bytes:]) + compressor.flush()
    )


def write_xls(rows, path):
    workbook, date_style = xlwt.Workbook(), xlwt.easyxf(num_format_str="DD/MM/YYYY")
    sheet = workbook.add_sheet("Stays")
    for row_index, row in enumerate([rows.columns, *rows.itertuples(index=False)]):
        for column_index, cell in enumerate(row):
            if not pd.isna(cell):
                sheet.write(row_index, column_index, cell, *([date_style] if isinstance(cell, datetime.date) else []))
    workbook.save(path)


def make_zip_writer(inner_suffix):
    def write_zip(rows, path):
        table = path.with_name(f"any name.{inner_suffix}")
        WRITERS[inner_suffix](rows, table)
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(table, f"export/{table.name}")
            archive.writestr(f"__MACOSX/export/._{table.name}", "not a table")
            archive.writestr("README.txt", "nor is this")
        table.unlink()

    return write_zip


WRITERS = {
    "csv": lambda rows, path: rows.to_csv(path, index=False),
    "dbf": write_dbf,
    "dbc": write_dbc,
    "xls": write_xls,
    "xlsm": lambda rows, path: rows.to_excel(path, index=False, engine="openpyxl"),
    "ods": lambda rows, path: rows.to_excel(path, index=False, engine="odf"),
    "sas7bdat": pyreadstat.write_sas7bdat,
    "xpt": pyreadstat.write_xport,
    "sav": pyreadstat.write_sav,
    "zsav": lambda rows, path: pyreadstat.write_sav(rows, path, compress=True),
    "dta": lambda rows, path: rows.to_stata(path, write_index=False, version=118),
    "zip": make_zip_writer("csv"),
}


def read_rows(path, **changes):
    return read_file(
        ExtractFile("t", "", path, path.name, 0, 0), Table.model_validate(TABLE_SETTINGS | changes)
    ).to_pylist()


def write_file(tmp_path, content, name="t.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def replace_workbook_xml(path, pattern, replacement):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, re.sub(pattern, replacement, content))
    return path
