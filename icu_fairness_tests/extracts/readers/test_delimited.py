import csv
import datetime as dt
import gzip
import io

import openpyxl
import pandas as pd
import pytest

from icu_fairness import InputError
from icu_fairness_support.extract_files import read_rows, write_file

HEADER = ["id", "sex", "code", "weight", "day", "note"]
ROWS = [
    ["00123", "F", "250.00", 1234.5, dt.datetime(2024, 3, 4), "São Paulo"],
    ["00124", "F", "NA", 1.6, dt.datetime(2024, 3, 25), 'two\nlines, "quoted"; |'],
    ["#125", "F", "None", None, None, None],
]
EXPECTED_ROWS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def format_csv(
    separator=",", format_number=str, date_format="%Y-%m-%d", header=HEADER, newline="\n", quoting=csv.QUOTE_MINIMAL
):
    output = io.StringIO()
    writer = csv.writer(output, delimiter=separator, lineterminator=newline, quoting=quoting)
    writer.writerow(header)
    for *text_cells, weight, day, note in ROWS:
        date_text = day and (date_format(day) if callable(date_format) else day.strftime(date_format))
        writer.writerow([*text_cells, weight and format_number(weight), date_text, note])
    return output.getvalue()


VARIANTS = {
    "default": format_csv(),
    **{f"separator {separator!r}": format_csv(separator) for separator in ";\t|"},
    **{encoding: format_csv().encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")},
    "windows lines": format_csv(newline="\r\n"),
    "all quoted": format_csv(";", quoting=csv.QUOTE_ALL),
    "thousands commas": format_csv(format_number=lambda n: f"{n:,}"),
    "decimal commas": format_csv(";", format_number=lambda n: f"{n:_}".replace(".", ",").replace("_", ".")),
    "thousands spaces": format_csv(";", format_number=lambda n: f"{n:_}".replace(".", ",").replace("_", "\xa0")),
    "exponents": format_csv(format_number=lambda n: f"{n:E}"),
    **{
        date: format_csv(date_format=date)
        for date in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y%m%d", "%d-%b-%y", "%B %d, %Y")
    },
    **{date: format_csv(date_format=date) for date in ("%Y-%m-%dT%H:%M:%S", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p")},
    "excel days": format_csv(date_format=lambda day: (day - dt.datetime(1899, 12, 30)).days),
    "title": "Surgery extract\nMarch 2024\n\n" + format_csv(),
    "padded title": "Surgery extract,,,,,\n,,,,,\n" + format_csv(),
    "sep line": "sep=;\n" + format_csv(";"),
    "empty rows": format_csv().replace("\n#125", "\n\n,,,,,\n   \n#125") + "\n\n",
    "sql footer": format_csv().replace("note\n", "note\n--,---,----,---,---,---\n") + "\n(3 rows affected)\n",
    "padded footer": format_csv() + "Total rows: 3,,,,,\n",
    "upper-case padded header": format_csv(header=[f" {name.upper()} " for name in HEADER]),
    "no last newline": format_csv().rstrip("\n"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_csv_dialect_gives_same_rows(tmp_path, variant):
    assert read_rows(write_file(tmp_path, VARIANTS[variant])) == EXPECTED_ROWS


def test_gzip_gives_same_rows_as_csv(tmp_path):
    assert read_rows(write_file(tmp_path, gzip.compress(format_csv().encode()), "t.csv.gz")) == EXPECTED_ROWS


def test_parquet_with_reversed_columns_gives_same_rows_as_csv(tmp_path):
    pd.DataFrame(EXPECTED_ROWS)[HEADER[::-1]].to_parquet(tmp_path / "t.parquet")
    assert read_rows(tmp_path / "t.parquet") == EXPECTED_ROWS


def test_workbook_with_title_and_footer_gives_same_rows_as_csv(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on this export"])
    sheet = workbook.create_sheet("Data")
    for row in [["Surgery extract"], [], HEADER, *ROWS, [], ["Total rows:", 3]]:
        sheet.append(row)
    workbook.save(tmp_path / "t.xlsx")
    assert read_rows(tmp_path / "t.xlsx") == EXPECTED_ROWS


VALID_CSV = "id,weight,day\n1,2,2024-01-01\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_CSV + "2,SECRET,2024-01-01\n", 'line 3, column "weight" is not a number'),
        (VALID_CSV + '"2\n2",3,2024-01-01\n\n3,4,SECRET\n', 'line 6, column "day" is not a date'),
        (VALID_CSV + "2,3,2024-02-30\n", 'line 3, column "day" is not a date'),
        (VALID_CSV + "2,3,25/03/2024\n3,3,03/25/2024\n", "in another order"),
        (VALID_CSV + '2,1.5,\n3,"1,5",\n', "another decimal mark"),
        (VALID_CSV + "2,1e999,\n", 'line 3, column "weight" is infinite'),
        (VALID_CSV + "2,3,2024-01-01,SECRET\n", "line 3 has 4 cells where 3 are expected"),
        (VALID_CSV + "SECRET,3", "line 3 has 2 cells"),
        (VALID_CSV + '2,3,"SECRET\n3,4,2024-01-01\n', "line 3 has a quotation mark that is not closed"),
        (VALID_CSV + "(5 rows affected)\n", "counts 5 rows, but the file has 1"),
        (VALID_CSV + "Total,2.5,\n", "line 3 appears to be a row of totals"),
        (VALID_CSV + "1,3,2024-01-01\n", "line 2 and line 3 have the same key"),
        (VALID_CSV + ",3,2024-01-01\n", 'line 3, column "id" is empty'),
        (VALID_CSV + f"2,3,{'x' * 200_000}\n", "line 3 has a cell of more than 131,072"),
        ("id,wieght,day\n1,2,3\n", 'no column "weight". Did you mean "wieght"?'),
        ("SECRET,weights,days\n", "no column"),
        ("id,weight,day,ID\n1,2,,3\n", "columns 1 and 4 have the same name"),
        (VALID_CSV + "2,#DIV/0!,\n", 'line 3, column "weight" is a spreadsheet\'s error'),
        ('id,weight,day,note\n1,2,,"SECRET\n2,3,,SECRET"\n', "line 2 has a quotation mark that is not closed"),
        (VALID_CSV + "2,3,15SECRET2024\n", 'line 3, column "day" is not a date'),
        ("id,weight,day," + ",".join(f"c{n}" for n in range(5000)), "the limit is 5,000"),
        ("", "the file is empty"),
        (b"\x00\x01\x02SECRET", "not text"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_invalid_file_error_gives_location_without_value(tmp_path, content, message):
    with pytest.raises(InputError) as raised:
        read_rows(write_file(tmp_path, content))
    assert str(raised.value).startswith("t.csv: ")
    assert message in str(raised.value)
    assert "secret" not in str(raised.value).lower()


@pytest.mark.parametrize("separator", "\t|")
@pytest.mark.parametrize("notes", [['"big" toe', "x", "y"], ['"open', "x", "y"], ['"open', "x", 'nail 5"']])
def test_unbalanced_quote_is_literal_in_unquoted_file(tmp_path, separator, notes):
    lines = ["id,weight,note,day", *(f"{number},1,{note},2024-01-01" for number, note in enumerate(notes))]
    path = write_file(tmp_path, "\n".join(lines).replace(",", separator))
    assert [row["note"] for row in read_rows(path)] == notes
