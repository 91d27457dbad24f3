import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from babel.dates import get_month_names

from icu_fairness import InputError
from icu_fairness.extracts import dates
from icu_fairness_support.extract_files import read_rows, write_file

NAMED_MONTH_DATES = {
    "15MAR2024": "2024-03-15",
    "15mar24": "2024-03-15",
    "15MAR2024:10:15:00": "2024-03-15 10:15",
    "15MAR2024:22:15:07.250": "2024-03-15 22:15:07",
    "15/fev/2024": "2024-02-15",
    "05/Set./2024 08:30": "2024-09-05 08:30",
    "5 de março de 2024": "2024-03-05",
    "05-dic-2024": "2024-12-05",
    "15-MAR-24 10.15.00.000000 AM": "2024-03-15 10:15",
    "15-MAR-24 12.15.00.000000 AM": "2024-03-15 00:15",
    "15-MAR-2024 10.15.00 PM": "2024-03-15 22:15",
    "Mar  5 2024 10:15PM": "2024-03-05 22:15",
    "March 5th, 2024": "2024-03-05",
    "2024-Mar-05": "2024-03-05",
}


def parse_with_fast_path(cells, order, monkeypatch):
    """Parse each of `cells` alone, and return the results of those that the fast path accepts, by cell."""
    with monkeypatch.context() as patch:
        patch.setattr(
            dates,
            "_parse_datetime_block",
            lambda text, order: (pa.array([], pa.timestamp("us")), pa.array([], pa.duration("s"))),
        )
        results = {cell: dates.parse_dates(pa.array([cell]), order) for cell in cells}
    return {cell: result[0] for cell, result in results.items() if len(result)}


@pytest.mark.parametrize("date_order", [None, *dates.DATE_ORDERS])
def test_dates_with_month_names_are_independent_of_date_order(tmp_path, date_order):
    lines = "".join(f"{number};2;{cell}\n" for number, cell in enumerate(NAMED_MONTH_DATES))
    rows = read_rows(write_file(tmp_path, f"id;weight;day\n{lines}"), date_order=date_order)
    assert [row["day"] for row in rows] == list(map(pd.Timestamp, NAMED_MONTH_DATES.values()))


@pytest.mark.parametrize("language", dates._MONTH_LANGUAGES)
def test_month_names_do_not_collide_across_languages(language):
    names = [
        get_month_names(width, locale=language)[month] for width in ("wide", "abbreviated") for month in range(1, 13)
    ]
    days = dates.parse_dates(pa.array([f"20 {name} 2024" for name in names]), "mdy")
    assert [day.month for day in days.to_pylist()] == 2 * list(range(1, 13))


def test_iso_date_parses_equally_alone_and_among_other_formats(monkeypatch):
    rng, cells = np.random.default_rng(0), []
    for _ in range(100):
        month, day, hour, minute, second = rng.integers(0, [14, 33, 26, 62, 62])
        time = rng.choice(["", f" {hour:02d}:{minute:02d}", f"T{hour:02d}:{minute:02d}:{second:02d}"])
        cells.append(f"2023-{month:02d}-{day:02d}{time}")
    expected = dict(zip(cells, dates.parse_dates(pa.array([*cells, "20240101"]), "dmy")[:-1], strict=True))
    actual = parse_with_fast_path(cells, "dmy", monkeypatch)
    assert len(actual) > 50
    assert actual == {cell: expected[cell] for cell in actual}


@pytest.mark.parametrize(("order", "has_fast_path"), [("dmy", True), ("mdy", True), ("ymd", False)])
def test_fast_path_equals_general_path_for_year_last_dates(monkeypatch, order, has_fast_path):
    rng, cells = random.Random(0), []
    for _ in range(600):
        first, second, year = rng.choice([0, 2, 12, 13, 29, 31]), rng.choice([2, 4, 12, 30]), rng.choice([1899, 2024])
        day = rng.choice("/.-").join([f"{first:02d}", f"{second:02d}", str(year)])
        cells.append(day + rng.choice(["", " 23:59", " 24:00", "T08:15:30", " 1:05 pm", "1"]))
    expected = dict(zip(cells, dates._parse_datetime_block(pa.array(cells), order)[0], strict=True))
    actual = parse_with_fast_path(cells, order, monkeypatch)
    assert bool(actual) == has_fast_path
    assert actual == {cell: expected[cell] for cell in actual}


def read_days(tmp_path, cells, **settings):
    path = write_file(tmp_path, "id;day\n" + "".join(f"{number};{cell}\n" for number, cell in enumerate(cells)))
    return [row["day"] for row in read_rows(path, numbers=[], **settings)]


def test_timestamp_with_offset_is_instant(tmp_path):
    cells = ["2024-03-15T22:15:00+01:00", "2024-03-15 21:15Z", "15-MAR-2024 06.15.00 PM -03", "16/03/2024 02:45+0530"]
    assert read_days(tmp_path, cells) == [pd.Timestamp("2024-03-15 21:15", tz="UTC")] * 4


def test_column_with_offsets_in_only_some_cells_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"line 4.*only some cells have a UTC offset"):
        read_days(tmp_path, ["2024-03-15 21:15Z", "2024-03-16 21:15Z", "2024-03-17 21:15"])


@pytest.mark.parametrize(
    ("cell", "date_order", "expected"),
    [
        ("05032024", "dmy", "2024-03-05"),
        ("05032024", "mdy", "2024-05-03"),
        ("5032024", "dmy", "2024-03-05"),
        ("20122012", "dmy", "2012-12-20"),
        ("20121220", "dmy", "2012-12-20"),
        ("202403051015", None, "2024-03-05 10:15"),
        ("05/03/39", "dmy", "2039-03-05"),
        ("05/03/69", "dmy", "1969-03-05"),
    ],
)
def test_short_date_has_one_meaning(tmp_path, cell, date_order, expected):
    assert read_days(tmp_path, [cell], date_order=date_order) == [pd.Timestamp(expected)]


@pytest.mark.parametrize("cells", [["05032024"], ["15/03/24", "31/03/24"], ["24.03.15", "24.03.31"]])
def test_ambiguous_short_dates_ask_for_order(tmp_path, cells):
    with pytest.raises(InputError, match="Add date_order"):
        read_days(tmp_path, cells)


@pytest.mark.parametrize(
    "format_converted_day",
    [lambda day: day.strftime("%Y-%m-%d"), lambda day: (day - pd.Timestamp("1899-12-30")).days],
    ids=["ISO", "serial"],
)
@pytest.mark.parametrize("text_format", ["%d/%m/%Y", "%m/%d/%Y"])
def test_days_and_months_swapped_by_spreadsheet_are_rejected(tmp_path, format_converted_day, text_format):
    cells = [
        format_converted_day(day.replace(month=day.day, day=day.month)) if day.day <= 12 else day.strftime(text_format)
        for day in pd.date_range("2024-03-01", "2024-03-31")
    ]
    with pytest.raises(InputError, match="swapped its days and months"):
        read_days(tmp_path, cells)


def test_change_of_format_on_day_13_is_read(tmp_path):
    days = pd.date_range("2024-03-01", "2024-03-31")
    assert read_days(tmp_path, [day.strftime("%Y-%m-%d" if day.day <= 12 else "%d/%m/%Y") for day in days]) == list(
        days
    )
