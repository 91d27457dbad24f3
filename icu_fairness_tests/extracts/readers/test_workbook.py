"""A workbook is read as a spreadsheet program displays it."""

import openpyxl
import pytest

from icu_fairness import InputError
from icu_fairness_support.extract_files import read_rows, replace_workbook_xml
from icu_fairness_support.load_memory import measure_load_memory

HEADER = ["id", "sex", "weight", "day"]
ROWS = [[f"S{number}", "FFMM"[number % 4], 60 + number, "2024-01-01"] for number in range(60)]
EXPECTED_CELLS = [row[:3] for row in ROWS]
ERROR_VALUES = ["#N/A", "#REF!", "#DIV/0!"]
LAYOUTS = {
    "a sheet per month": [[HEADER, *ROWS[:20]], [["April"], HEADER, *ROWS[20:40]], [HEADER, *ROWS[40:]]],
    "columns in another order": [[HEADER, *ROWS[:20]], [row[::-1] for row in [HEADER, *ROWS[20:]]]],
    "continuation without header": [[HEADER, *ROWS[:20]], ROWS[20:59], ROWS[59:]],
    "continuation with empty last column": [[HEADER, *ROWS[:20]], [row[:3] for row in ROWS[20:]]],
    "notes and a dictionary": [[["Made in 2024"]], [HEADER, *ROWS], [["name", "kind", "unit", "note"], HEADER[:1] * 4]],
    "a summary": [[HEADER, *ROWS], [["Total", 60]]],
    "a note beside the table": [[HEADER, *ROWS, [], [None] * 7 + ["checked"]]],
}
INVALID_SECOND_SHEETS = {
    "renamed column": ([["id", "sex", "peso", "day"], *ROWS], "sheet 2 appears to continue the table"),
    "title without header": ([["April"], *ROWS], "sheet 2 appears to continue the table"),
    "extra column": ([[*HEADER, "ward"], *ROWS], "their columns differ"),
    "copy": ([HEADER, *ROWS], "sheet 2 repeats many rows"),
    "invalid number": ([HEADER, ["S99", "F", "heavy", None]], 'sheet 2, line 2, column "weight" is not a number'),
}


def write_workbook(directory, *sheets, merged_ranges=(), extra_cells=None, hidden_indices=()):
    """Write `sheets`, each a list of rows. `merged_ranges` and `extra_cells` (by address) apply to the first."""
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for index, rows in enumerate(sheets):
        sheet = workbook.create_sheet()
        sheet.sheet_state = "hidden" if index in hidden_indices else "visible"
        for row in rows:
            sheet.append(row)
    for cell_range in merged_ranges:
        workbook.active.merge_cells(cell_range)
    for address, value in (extra_cells or {}).items():
        workbook.active[address] = value
    workbook.save(directory / "t.xlsx")
    return directory / "t.xlsx"


def write_formula_workbook(directory, cell_xml):
    """Write one data row, whose weight cell is `cell_xml` without its closing tag."""
    path = write_workbook(directory, [HEADER, ["S1", "F", "=2*30", None]])
    return replace_workbook_xml(path, rb'<c r="C2"><f>2\*30</f><v ?/?>(</v>)?', cell_xml)


def write_distant_row_workbook(directory, row_number, date_column):
    values = {"A": "S99", "B": "F", "C": 70, date_column: "2024-01-01"}
    extra_cells = {f"{column}{row_number}": value for column, value in values.items()}
    return write_workbook(directory, [HEADER, *ROWS], extra_cells=extra_cells)


def read_cells(path, **settings):
    return [[row["id"], row["sex"], row["weight"]] for row in read_rows(path, **settings)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("key", [["id"], []], ids=["key", "no key"])
def test_table_is_concatenated_from_all_of_its_sheets(tmp_path, layout, key):
    assert read_cells(write_workbook(tmp_path, *LAYOUTS[layout]), key=key) == EXPECTED_CELLS


@pytest.fixture(scope="module", params=INVALID_SECOND_SHEETS)
def invalid_second_sheet(request, tmp_path_factory):
    """The path of a workbook whose second sheet is ambiguous or invalid, and the expected error."""
    rows, message = INVALID_SECOND_SHEETS[request.param]
    return write_workbook(tmp_path_factory.mktemp("workbook"), [HEADER, *ROWS], rows), message


def test_invalid_second_sheet_is_rejected(invalid_second_sheet):
    path, message = invalid_second_sheet
    with pytest.raises(InputError, match=message):
        read_rows(path, key=[])


def test_sheet_key_excludes_invalid_second_sheet(invalid_second_sheet):
    path, _ = invalid_second_sheet
    assert read_cells(path, sheet="sheet") == EXPECTED_CELLS


def test_hidden_sheet_is_ignored(tmp_path):
    path = write_workbook(tmp_path, [HEADER, *ROWS], [HEADER, ["S99", "F", 1, None]], hidden_indices=[1])
    assert read_cells(path) == EXPECTED_CELLS


def test_merged_cell_fills_each_of_its_rows(tmp_path):
    merged_ranges = ["A1:D1", *(f"B{row}:B{row + 1}" for row in range(3, 62, 2)), "D3:D62", "A63:D63"]
    rows = read_rows(write_workbook(tmp_path, [["Stays"], HEADER, *ROWS, ["60 rows"]], merged_ranges=merged_ranges))
    assert [row["sex"] for row in rows] == [row[1] for row in ROWS]
    assert all(row["day"] for row in rows)


def test_fully_merged_rows_are_read_once(tmp_path):
    double_height_rows = [line for row in [HEADER, *ROWS] for line in (row, [])]
    merged_ranges = [f"{column}{row}:{column}{row + 1}" for column in "ABCD" for row in range(1, 122, 2)]
    path = write_workbook(tmp_path, double_height_rows, merged_ranges=merged_ranges)
    assert read_cells(path, key=[]) == EXPECTED_CELLS


def test_merged_cell_fills_each_of_its_columns(tmp_path):
    path = write_workbook(tmp_path, [[*HEADER, "died", "icu"], [*ROWS[0], "no"]], merged_ranges=["E2:F2"])
    assert read_rows(path)[0]["icu"] == "no"


@pytest.mark.parametrize("error_value", ERROR_VALUES)
def test_error_value_is_rejected(tmp_path, error_value):
    path = write_workbook(tmp_path, [HEADER, ROWS[0], ["S1", "F", error_value, None]])
    with pytest.raises(InputError, match='line 3, column "weight" is a spreadsheet\'s error'):
        read_rows(path)


@pytest.mark.parametrize("error_value", ERROR_VALUES)
def test_error_value_declared_as_missing_is_null(tmp_path, error_value):
    path = write_workbook(tmp_path, [HEADER, ROWS[0], ["S1", "F", error_value, None]])
    assert read_rows(path, missing=[error_value])[1]["weight"] is None


@pytest.mark.parametrize("value_xml", [b"<v/>", b"", b"<v>0</v>"], ids=["empty", "absent", "placeholder zero"])
def test_formula_without_cached_value_is_rejected(tmp_path, value_xml):
    path = write_formula_workbook(tmp_path, b'<c r="C2"><f>2*30</f>' + value_xml)
    with pytest.raises(InputError, match='line 2, column "weight" is a formula that was never computed'):
        read_rows(path)


@pytest.mark.parametrize(
    ("cell_xml", "expected"),
    [(b'<c r="C2"><f>2*30</f><v>60</v>', 60), (b'<c r="C2" t="str"><f>""</f><v></v>', None)],
    ids=["number", "empty string"],
)
def test_formula_gives_its_cached_value(tmp_path, cell_xml, expected):
    assert read_rows(write_formula_workbook(tmp_path, cell_xml))[0]["weight"] == expected


def test_numeric_cell_has_no_ambiguous_decimal_mark(tmp_path):
    path = write_workbook(tmp_path, [["id", "weight"], [7, 1.234]])
    assert read_rows(path, dates=[]) == [{"id": "7", "weight": 1.234}]


@pytest.mark.parametrize("outlier_cells", [{"XFD3": " "}, {"A900000": "checked"}, {"B5000": " ", "ZZ70000": 1}])
def test_outlier_cells_are_ignored(tmp_path, outlier_cells):
    assert read_cells(write_workbook(tmp_path, [HEADER, *ROWS], extra_cells=outlier_cells), key=[]) == EXPECTED_CELLS


def test_outlier_cell_in_last_row_does_not_allocate_whole_sheet(tmp_path):
    path = write_workbook(tmp_path, [HEADER, *ROWS], extra_cells={"CL1048576": " "})
    assert measure_load_memory(path) < 200e6
    assert read_cells(path) == EXPECTED_CELLS


def test_data_row_far_below_table_is_read(tmp_path):
    assert read_cells(write_distant_row_workbook(tmp_path, 5_000, "D")) == [*EXPECTED_CELLS, ["S99", "F", 70]]


def test_data_row_that_makes_sheet_too_sparse_is_rejected(tmp_path):
    with pytest.raises(InputError, match="cells up to row 1,000,000"):
        read_rows(write_distant_row_workbook(tmp_path, 1_000_000, "CL"))
