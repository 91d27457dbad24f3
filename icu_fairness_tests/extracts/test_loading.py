"""What holds for every file format: equal rows, size limits, and errors that quote no cell."""

import gzip
import sys
from functools import cache

import numpy as np
import pandas as pd
import pytest

import icu_fairness
from icu_fairness import InputError
from icu_fairness.extracts import limits
from icu_fairness.extracts.discovery import ExtractFile
from icu_fairness.extracts.loading import read_file
from icu_fairness.study import Table
from icu_fairness_support.extract_files import WRITERS, make_zip_writer, read_rows, write_file
from icu_fairness_support.load_memory import measure_load_memory, write_large_csv
from icu_fairness_support.studies import (
    BASE_SETTINGS,
    SCORE_ONLY,
    StudyDirectory,
    generate_stays,
    get_deterministic_fields,
)

BINARY_EXTENSIONS = [extension for extension in WRITERS if extension != "csv"]
COMPRESSED_EXTENSIONS = ("dbc", "xlsm", "ods", "zsav", "zip")
STAYS_TABLE = Table.model_validate(BASE_SETTINGS["tables"]["stays"])
UNTYPED_TABLE = Table(files="t")
DATASETS = {
    "stays": generate_stays(60).assign(
        ward=["São João", "Niterói", None] * 20,
        code=["007", "250.00", "1"] * 20,
        severity=[1.125, np.nan, -2.375] * 20,  # as text, these could have a thousands separator
        risk=0.35,
        beds=[4, 12, 0] * 20,
    ),
    "zeros": pd.DataFrame(0.0, index=range(300), columns=[f"c{number}" for number in range(12)]),  # compresses well
}
CORRUPTIONS = {
    "last quarter missing": lambda content: content[: len(content) * 3 // 4 + 1],
    "first 50 bytes": lambda content: content[:50],
    "empty": lambda content: b"",
    "CSV content": lambda content: b"stay,name\n1,zqsecret\n" * 40,
}


def read_table(path, table=STAYS_TABLE):
    return read_file(ExtractFile("t", "", path, path.name, 0, 0), table).to_pylist()


@pytest.fixture(scope="module")
def get_sample_path(tmp_path_factory):
    """Writes each of `DATASETS` at most once per format. Tests must not change the files."""

    @cache
    def write_sample(extension, dataset="stays"):
        path = tmp_path_factory.mktemp(dataset) / f"t.{extension}"
        WRITERS[extension](DATASETS[dataset], path)
        return path

    return write_sample


@pytest.fixture(scope="module")
def csv_rows(get_sample_path):
    return read_table(get_sample_path("csv"))


@pytest.mark.parametrize("extension", BINARY_EXTENSIONS)
def test_format_gives_same_rows_as_csv(get_sample_path, csv_rows, extension):
    assert read_table(get_sample_path(extension)) == csv_rows


@pytest.mark.parametrize("member_extension", ["dbc", "xls", "ods", "sav"])
def test_zipped_format_gives_same_rows_as_csv(tmp_path, csv_rows, member_extension):
    make_zip_writer(member_extension)(DATASETS["stays"], tmp_path / "t.zip")
    assert read_table(tmp_path / "t.zip") == csv_rows


@pytest.mark.slow
def test_every_format_gives_same_audit_as_csv(tmp_path):
    def audit_format(extension):
        study_directory = StudyDirectory(tmp_path / extension)
        study_directory.update_settings(scores=SCORE_ONLY["scores"], cohort={"date": "day"})
        WRITERS[extension](generate_stays(1200), study_directory.workspace.extracts_directory / f"STAYS_1.{extension}")
        return get_deterministic_fields(icu_fairness.audit(study_directory.path))

    expected = audit_format("csv")
    assert [extension for extension in BINARY_EXTENSIONS if audit_format(extension) != expected] == []


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("extension", BINARY_EXTENSIONS)
def test_corrupt_file_is_rejected_without_quoting_content(tmp_path, get_sample_path, extension, corruption):
    content = CORRUPTIONS[corruption](get_sample_path(extension).read_bytes())
    with pytest.raises(InputError, match=rf"t\.{extension}: it is truncated") as raised:
        read_table(write_file(tmp_path, content, f"t.{extension}"))
    assert "zq" not in str(raised.value)


@pytest.mark.parametrize(
    ("file_name", "writer"), [("t.csv.gz", "to_csv"), ("t.xlsx", "to_excel"), ("t.parquet", "to_parquet")]
)
def test_file_without_its_last_bytes_is_rejected(tmp_path, file_name, writer):
    path = tmp_path / file_name
    getattr(DATASETS["stays"][:3], writer)(path, index=False)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="truncated"):
        read_table(path)


@pytest.mark.parametrize("extension", BINARY_EXTENSIONS)
def test_column_limit_applies_to_format(get_sample_path, monkeypatch, extension):
    monkeypatch.setattr(limits, "MAX_COLUMNS", 11)
    with pytest.raises(InputError, match="12 columns; the limit is 11"):
        read_table(get_sample_path(extension, "zeros"), UNTYPED_TABLE)


@pytest.mark.parametrize("extension", BINARY_EXTENSIONS)
def test_byte_limit_applies_to_uncompressed_size(get_sample_path, monkeypatch, extension):
    path = get_sample_path(extension, "zeros")
    monkeypatch.setattr(limits, "MAX_COLUMNS", 12)  # exactly at this limit, which must not be the cause
    monkeypatch.setattr(limits, "MAX_BYTES", path.stat().st_size - (0 if extension in COMPRESSED_EXTENSIONS else 1))
    with pytest.raises(InputError, match="uncompressed size is more than the limit"):
        read_table(path, UNTYPED_TABLE)


def test_byte_limit_applies_to_gzip_content(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 100_000)
    with pytest.raises(InputError, match="more than the limit"):
        read_rows(write_file(tmp_path, gzip.compress(b"0" * 1_000_000), "t.csv.gz"))


@pytest.mark.parametrize(
    ("extension", "library", "extra"), [("dbc", "datasus_dbc", "datasus"), ("dta", "pyreadstat", "statistics")]
)
def test_missing_optional_dependency_error_names_extra(get_sample_path, monkeypatch, extension, library, extra):
    path = get_sample_path(extension)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(InputError, match=rf't\.{extension}: .* pip install "\.\[{extra}\]"'):
        read_table(path)


@pytest.mark.slow
def test_peak_memory_is_bounded_by_multiple_of_file_size(tmp_path):
    path = tmp_path / "t.csv"
    write_large_csv(path, 48 * 2**20)
    assert measure_load_memory(path) < 120e6 + 4 * path.stat().st_size
