import datetime as dt

import pytest

from icu_fairness import InputError
from icu_fairness_support.extract_files import read_rows, write_file


def test_decimal_and_leading_zero_are_preserved_after_many_integers(tmp_path):
    integer_lines = "".join(f"{number},{number},2024-01-01\n" for number in range(1000, 31_000))
    last_row = read_rows(write_file(tmp_path, f"id,weight,day\n{integer_lines}00123,1.6,2024-01-01\n"))[-1]
    assert (last_row["id"], last_row["weight"]) == ("00123", 1.6)


@pytest.mark.parametrize(
    ("line", "key"),
    [("1;1.234;2024-01-01", "decimal"), ("1;1;03/04/2024", "date_order"), ("1;1;03/04/24", "date_order")],
)
def test_ambiguous_format_error_names_key(tmp_path, line, key):
    with pytest.raises(InputError, match=f"Add {key} = "):
        read_rows(write_file(tmp_path, f"id;weight;day\n{line}\n"))


@pytest.mark.parametrize(
    ("line", "settings", "column", "expected"),
    [
        ("1;1.234;2024-01-01", {"decimal": "."}, "weight", 1.234),
        ("1;1.234;2024-01-01", {"decimal": ","}, "weight", 1234),
        ("1;1;03/04/2024", {"date_order": "dmy"}, "day", dt.datetime(2024, 4, 3)),
        ("1;1;03/04/24", {"date_order": "mdy"}, "day", dt.datetime(2024, 3, 4)),
    ],
)
def test_declared_format_resolves_ambiguity(tmp_path, line, settings, column, expected):
    assert read_rows(write_file(tmp_path, f"id;weight;day\n{line}\n"), **settings)[0][column] == expected


def test_missing_token_matches_any_letter_case_and_number_format(tmp_path):
    rows = read_rows(write_file(tmp_path, "id,weight,day\n1,-1.0,n/a\n2,-1,N/A\n3,N/A,\n"), missing=["-1", "n/a"])
    assert {(row["weight"], row["day"]) for row in rows} == {(None, None)}


def test_missing_tokens_apply_per_column(tmp_path):
    path = write_file(tmp_path, "id,weight,day,excess,ward\n1,-1,,-1,-1.0\n2,?,,?,?\n")
    rows = read_rows(path, numbers=["weight", "excess"], missing={"weight": "-1", "ward": ["-1"], "*": ["?"]})
    assert [(row["weight"], row["excess"], row["ward"]) for row in rows] == [(None, -1, None), (None, None, None)]


def test_missing_tokens_for_unknown_column_are_rejected(tmp_path):
    with pytest.raises(InputError, match='no column "wrad"'):
        read_rows(write_file(tmp_path, "id,weight,day,ward\n1,-1,,-1.0\n"), missing={"wrad": ["-1"]})


def test_standard_null_tokens_apply_only_to_numbers_and_dates(tmp_path):
    rows = read_rows(write_file(tmp_path, "id,weight,day,code\n1,NULL,NULL,NA\n2,NA,\\N,NA\n3,NaN,NaT,NA\n"))
    assert {(row["weight"], row["day"], row["code"]) for row in rows} == {(None, None, "NA")}
