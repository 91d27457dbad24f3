import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from icu_fairness import InputError
from icu_fairness_support.studies import load_cohort_from_files


def test_later_row_replaces_earlier_row_and_all_rows_are_counted(study_directory):
    rows = study_directory.read_extract("2024-01")
    rows.loc[:29, "outcome"] = ""
    study_directory.write_extract("2024-01", pd.concat([rows, rows[:5]]))
    before, _ = load_cohort_from_files(study_directory.path)
    study_directory.write_extract("2024-03", rows[:20].assign(outcome="death"))
    after, _ = load_cohort_from_files(study_directory.path)
    assert (len(before.pending), len(after.pending)) == (30, 10)
    assert after.labelled.y_true.sum() == before.labelled.y_true.sum() + 20
    (table,) = after.attrition.tables
    assert (table.read, table.repeated, table.replaced, table.kept, after.attrition.rows) == (1225, 5, 20, 1200, 1200)


@pytest.fixture
def study_with_absent_column(study_directory):
    rows = study_directory.read_extract("2024-02")
    study_directory.write_extract("2024-02", rows.drop(columns="ward").assign(added="x"))
    return study_directory


def test_used_column_absent_from_one_extract_is_rejected(study_with_absent_column):
    with pytest.raises(InputError, match=r'stays_2024-02\.csv has no column "ward"'):
        load_cohort_from_files(study_with_absent_column.path)


def test_optional_column_may_be_absent_from_one_extract(study_with_absent_column):
    study_with_absent_column.update_settings(tables={"stays": {"optional": ["ward"]}})
    cohort, _ = load_cohort_from_files(study_with_absent_column.path)
    assert cohort.attrition.rows == 1200


INVALID_COLUMNS = {
    "bytes": pa.array([b"\xff"] * 600),
    "lists": pa.array([[1]] * 600),
    "long": pa.array(["x" * 200_000] + [""] * 599),
    "nul": pa.array(["a\0b"] * 600),
    "errors": pa.array(["#REF!"] * 600),
}


@pytest.fixture
def study_with_invalid_columns(study_directory):
    """Extract 2024-02 has INVALID_COLUMNS, and 2024-01 has "stay" twice and two different columns named "twice"."""
    table = pa.Table.from_pandas(study_directory.read_extract("2024-02"))
    for name, values in {**INVALID_COLUMNS, "huge": pa.array([1e300, np.inf] * 300)}.items():
        table = table.append_column(name, values)
    pq.write_table(table, study_directory.get_extract_path("2024-02").with_suffix(".parquet"))
    study_directory.get_extract_path("2024-02").unlink()
    rows = study_directory.read_extract("2024-01")
    duplicates = rows[["stay", "sex", "ward"]].set_axis(["stay", "twice", "twice"], axis=1)
    study_directory.write_extract("2024-01", pd.concat([rows, duplicates], axis=1))
    return study_directory


def test_unused_invalid_columns_are_ignored(study_with_invalid_columns):
    cohort, _ = load_cohort_from_files(study_with_invalid_columns.path)
    assert cohort.attrition.rows == 1200


def test_used_invalid_columns_are_all_reported(study_with_invalid_columns):
    features = [*INVALID_COLUMNS, "twice"]
    with pytest.raises(InputError) as error:
        load_cohort_from_files(study_with_invalid_columns.update_settings(cohort={"features": features}).path)
    for name in features:
        assert f'"{name}"' in str(error.value)
