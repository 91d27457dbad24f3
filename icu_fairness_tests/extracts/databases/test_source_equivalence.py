"""One seeded table gives the same cohort from every format and database. Each stores it in its own types."""

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa

from icu_fairness.pipeline.ingestion.queries import refresh_query_results
from icu_fairness.study import load_study
from icu_fairness.types.progress import discard_progress
from icu_fairness_support.databases import QUERY_TABLE_SETTINGS
from icu_fairness_support.extract_files import WRITERS
from icu_fairness_support.studies import SCORE_ONLY, generate_stays, load_cohort_from_files

ZONE, STAY_COUNT = "America/New_York", 150
# A leap day, a day that could be a month, both changes of the clocks, and a new year that UTC reaches first.
AWKWARD_INSTANTS = ["2024-02-29 12:00", "2024-03-04 05:00", "2024-03-10 07:00", "2024-11-03 05:30", "2025-01-01 02:00"]
AWKWARD_BIRTH_DATES = ["1920-02-29", "1959-12-31", "1960-01-01", "1969-12-31", "1970-01-01", "2000-01-02", None]
SQL = "select * replace (date_diff('day', born, day) as age) from stays"
COLUMNS = ["stay", "patient", "day", "age", "risk", "sex", "outcome"]
ALL_WRITERS = WRITERS | {
    "parquet": lambda rows, path: rows.to_parquet(path),
    "xlsx": lambda rows, path: rows.to_excel(path, index=False),
    "csv.gz": lambda rows, path: rows.to_csv(path, index=False, sep=";", decimal=","),
}


def generate_awkward_stays(seed):
    rng, rows = np.random.default_rng(seed), generate_stays(STAY_COUNT, seed=seed)[COLUMNS]
    minutes = pd.to_timedelta(rng.integers(0, 90, STAY_COUNT), "min")
    return rows.assign(
        stay=10**16 + 1 + 2 * rng.permutation(STAY_COUNT),  # no float holds these
        day=(pd.to_datetime(rng.choice(AWKWARD_INSTANTS, STAY_COUNT), utc=True) + minutes).tz_convert(ZONE),
        born=pd.to_datetime(rng.choice(AWKWARD_BIRTH_DATES, STAY_COUNT)),
        risk=rows["risk"].mask(rng.random(STAY_COUNT) < 0.1),
        sex=rows["sex"].astype("str").mask(rng.random(STAY_COUNT) < 0.1),
    ).astype({"outcome": "str", "patient": "str"})


def convert_to_text(rows, *columns):
    """Write as text what a source has no type for."""
    return rows.assign(**{column: rows[column].map(str).astype("str") for column in columns})


def configure_study(study_directory, **source):
    table = {"key": ["stay"], "numbers": ["risk"], "dates": ["day", "born"], **source}
    cohort = {"sql": SQL, "features": []}
    return study_directory.update_settings(tables={"stays": table}, cohort=cohort, schedule={"timezone": ZONE})


def assert_cohort_equals(merged, rows):
    ages = (rows["day"].dt.tz_localize(None).dt.normalize() - rows["born"]).dt.days
    expected = convert_to_text(rows.assign(age=ages), "stay").sort_values("stay")
    actual = merged.rows.sort_values("stay")
    for column in actual:
        assert list(actual[column].dropna()) == list(expected[column].dropna()), column
        assert list(actual[column].isna()) == list(expected[column].isna()), column


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("suffix", ALL_WRITERS)
def test_file_gives_expected_cohort(query_study, suffix, seed):
    rows = generate_awkward_stays(seed)
    query_study.workspace.extracts_directory.mkdir()
    stored_rows = rows if suffix == "parquet" else convert_to_text(rows, "stay", "day")
    ALL_WRITERS[suffix](stored_rows, query_study.workspace.extracts_directory / f"stays.{suffix}")
    configure_study(query_study, files="stays", database=None, query=None).update_settings(**SCORE_ONLY)
    assert_cohort_equals(load_cohort_from_files(query_study.path)[1], rows)


@pytest.mark.parametrize("seed", [0, 1])
def test_database_gives_expected_cohort(warehouse, query_study, seed):
    rows = generate_awkward_stays(seed)
    stored_rows = rows if warehouse.engine.name == "postgresql" else convert_to_text(rows, "day")
    stored_rows.to_sql("stays", warehouse.engine, index=False, if_exists="replace", dtype={"born": sa.Date})
    study = load_study(configure_study(query_study, **QUERY_TABLE_SETTINGS).path)
    refresh_query_results(study, query_study.workspace, discard_progress)
    assert_cohort_equals(load_cohort_from_files(query_study.path)[1], rows)
