"""The Arrow fast path must give the same result as the row parser, for any file."""

import random
from functools import cache

import pyarrow as pa
import pytest

from icu_fairness import InputError
from icu_fairness.extracts import coercion, dates
from icu_fairness.extracts.discovery import ExtractFile
from icu_fairness.extracts.loading import load_files
from icu_fairness.extracts.readers import delimited, delimited_fast_path
from icu_fairness.study import Table
from icu_fairness.types.progress import discard_progress
from icu_fairness_support.extract_files import TABLE_SETTINGS, read_rows, write_file

IRREGULAR_CELLS = [
    "",
    " ",
    " x ",
    '"a"',
    ' "a"',
    '"a" ',
    '"a,b"',
    '"a\nb"',
    '"a""b"',
    'a"b',
    '"',
    '""',
    "é",
    "#N/A",
    "\x1a",
]
IRREGULAR_LINES = [
    "",
    " ",
    ",,,",
    " , , , ",
    "---,---,---,---",
    "(4 rows)",
    "Total: 4,,,",
    "Total,9,,",
    "a,b",
    "-1,2,,x",
]


def generate_file_content(rng):
    rows = [[f"S{number}", f"{rng.random():.2f}", f"2024-03-{number + 13}", "note"] for number in range(4)]
    if rng.random() < 0.3:
        rows = [[f'"{cell}"' for cell in row] for row in rows]
    for _ in range(rng.choice([0, 0, 1, 2])):
        rng.choice(rows)[rng.choice([0, 1, 2, 3, 3, 3])] = rng.choice(IRREGULAR_CELLS)
    lines = ["id,weight,day,note", *map(",".join, rows)]
    for _ in range(rng.choice([0, 0, 1, 2])):
        lines.insert(rng.choice([0, 1, 3, len(lines)]), rng.choice(IRREGULAR_LINES))
    text = rng.choice(["\n", "\r\n", "\r"]).join(lines) + rng.choice(["", "\n", "\n\n", " ", "\n\x1a"])
    return text.replace(",", rng.choice(",,;\t|")).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))


def read_rows_or_error(path):
    try:
        return read_rows(path)
    except InputError as error:
        return str(error)


@pytest.fixture
def memoize_date_parsing(monkeypatch):
    """The generated files share few distinct date columns, and parsing an invalid one costs more than the file."""
    parse_cells = cache(lambda cells, order: dates.parse_dates(pa.array(cells, pa.string()), order))
    monkeypatch.setattr(coercion, "parse_dates", lambda text, order: parse_cells(tuple(text.to_pylist()), order))


@pytest.mark.usefixtures("memoize_date_parsing")
def test_fast_path_and_row_parser_give_same_rows_or_error(tmp_path, monkeypatch):
    rng, fast_path_uses = random.Random(0), []

    def read_and_record_use(*arguments):
        columns = delimited_fast_path.read_columns_with_arrow(*arguments)
        fast_path_uses.append(columns is not None)
        return columns

    for _ in range(600):
        path = write_file(tmp_path, generate_file_content(rng))
        monkeypatch.setattr(delimited, "read_columns_with_arrow", read_and_record_use)
        actual = read_rows_or_error(path)
        monkeypatch.setattr(delimited, "read_columns_with_arrow", lambda *_: None)
        assert actual == read_rows_or_error(path), path.read_bytes()
    assert 150 < sum(fast_path_uses) < 500


@pytest.mark.parametrize("footer", ["(60000 rows)\n", ""])
def test_stored_parquet_is_independent_of_parser_and_line_ending(tmp_path, footer):
    body = "id,weight,day,note\n" + "".join(f"S{n},{n / 7:.2f},2024-03-14,{'long ' * 8}\n" for n in range(60_000))
    paths = [write_file(tmp_path, body, "a.csv"), write_file(tmp_path, body.replace("\n", "\r\n") + footer, "b.csv")]
    files = {
        ExtractFile("t", "", path, path.name, 0, path.stat().st_ctime): path.with_suffix(".parquet") for path in paths
    }
    assert not load_files(files, {"t": Table.model_validate(TABLE_SETTINGS)}, discard_progress)
    assert (tmp_path / "a.parquet").read_bytes() == (tmp_path / "b.parquet").read_bytes()


def test_footer_with_full_width_is_not_read_as_data(tmp_path):
    rows = read_rows(write_file(tmp_path, "id,weight,day\nS1,2,2024-03-14\nTotal rows: 1,,\n"))
    assert [row["id"] for row in rows] == ["S1"]
