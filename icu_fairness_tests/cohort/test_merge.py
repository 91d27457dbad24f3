"""Joins of several tables, and the attrition and provenance of their rows."""

import numpy as np
import pandas as pd
import pytest

from icu_fairness import InputError
from icu_fairness_support.sample_data import ICU_JOIN_SQL
from icu_fairness_support.studies import load_cohort_from_files

EXTRACTS = ("2024-01", "2024-02")


@pytest.fixture
def icu_study(study_directory):
    """A study with a table "icu" that has two rows, versions "a" and "b", for a third of the stays."""
    for extract in EXTRACTS:
        stays = study_directory.read_extract(extract)[["stay"]][:200]
        study_directory.write_extract(extract, pd.concat([stays.assign(version="a"), stays.assign(version="b")]), "icu")
    return study_directory.update_settings(tables={"icu": {"files": "icu_{extract}"}})


@pytest.mark.parametrize(
    ("sql", "stay"),
    [(ICU_JOIN_SQL, "stay"), (ICU_JOIN_SQL, None), (f"{ICU_JOIN_SQL} where ward = 'north'", None)],
    ids=["stay column", "no stay column", "filter reduces row count"],
)
def test_join_fan_out_is_rejected(icu_study, sql, stay):
    with pytest.raises(InputError, match="join multiplies stays"):
        load_cohort_from_files(icu_study.update_settings(cohort={"sql": sql, "stay": stay}).path)


def test_attrition_counts_excluded_lead_rows(icu_study):
    sql = "from stays join icu using (stay) where version = 'a';"
    cohort, _ = load_cohort_from_files(icu_study.update_settings(cohort={"sql": sql}).path)
    assert (cohort.attrition.lead_table, cohort.attrition.left_out, cohort.attrition.rows) == ("stays", 800, 400)


def add_labs_table(study_directory, stay_suffix=""):
    """Give three of every four stays two laboratory tests. Both tables get an unrelated key named row_id."""
    for index, extract in enumerate(EXTRACTS):
        rows = study_directory.read_extract(extract)
        stay_numbers = rows.index + 1000 + 600 * index
        rows = rows.assign(stay=stay_numbers.astype(str), row_id=stay_numbers + 7)
        study_directory.write_extract(extract, rows)
        tested_stays = rows["stay"][rows.index % 4 > 0] + stay_suffix
        labs = pd.concat(pd.DataFrame({"stay": tested_stays, "test": test}) for test in ("Lactate", "urea"))
        labs = labs.assign(row_id=np.arange(len(labs)) + 9000 * (index + 1), value=np.arange(len(labs)) % 50 + 1)
        study_directory.write_extract(extract, labs.assign(encounter=labs["stay"]), "labs")
    labs_settings = {"files": "labs_{extract}", "key": ["row_id"], "numbers": ["value"]}
    study_directory.update_settings(tables={"stays": {"key": ["row_id"]}, "labs": labs_settings})


LACTATE_QUERIES = {
    "using": "select *, value as lactate from stays left join (from labs where test = 'Lactate') using (stay)",
    "on": "select s.*, l.value as lactate from stays s left join labs l on l.encounter = s.stay and test = 'Lactate'",
    "grouped": """with l as (select encounter as visit, max(value) filter (test = 'Lactate') as lactate
        from labs group by 1)        select * from stays left join l on visit = stay""",
    "pivot": "from stays left join (pivot labs on test using max(value) group by stay) using (stay)",
    "pivot with a list": "from stays left join (pivot labs on test in ('Lactate') using max(value) group by stay) "
    "using (stay)",
    "pivot in a cte": """with wide as (PIVOT (select stay, test, value from labs) ON lower(test) -- é, (
        USING max(value)) select * from stays natural left join wide""",
}


@pytest.mark.parametrize("query_name", LACTATE_QUERIES)
@pytest.mark.parametrize("stay", ["row_id", None])
def test_join_matches_float_formatted_keys_and_attrition_ignores_same_named_column(study_directory, query_name, stay):
    add_labs_table(study_directory, stay_suffix=".0")
    sql = LACTATE_QUERIES[query_name]
    study_directory.update_settings(cohort={"sql": sql, "stay": stay, "features": ["age", "lactate"]})
    cohort, merged = load_cohort_from_files(study_directory.path)
    assert cohort.labelled.stays.features["lactate"].count() == 900
    assert [table.unmatched for table in cohort.attrition.tables] == [0, 0]
    assert cohort.attrition.left_out == 0
    # With a PIVOT that has no value list, only a stay column can trace a row to its extract.
    if stay or query_name not in ("pivot", "pivot in a cte"):
        assert np.bincount(merged.provenance.extract_index).tolist() == [600, 600]


@pytest.mark.parametrize("select_list", ["*", "*, ldh as lactate"])
def test_absent_pivot_column_error_suggests_value_list(study_directory, select_list):
    add_labs_table(study_directory)
    sql = f"select {select_list} {LACTATE_QUERIES['pivot']}"
    with pytest.raises(InputError, match="list them all, as in ON test IN"):
        load_cohort_from_files(study_directory.update_settings(cohort={"sql": sql, "features": ["ldh"]}).path)


def test_attrition_counts_joined_rows_of_excluded_stays(study_directory):
    add_labs_table(study_directory)
    sql = f"{LACTATE_QUERIES['on']} where s.stay < '1100'"
    cohort, _ = load_cohort_from_files(study_directory.update_settings(cohort={"sql": sql, "stay": "row_id"}).path)
    assert [table.unmatched for table in cohort.attrition.tables] == [1100, 1800 - 2 * 75]
