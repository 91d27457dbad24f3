"""The shipped OMOP study, on synthetic tables with the columns and types of CDM 5.3 and 5.4."""

import datetime
import shutil

import duckdb
import numpy as np
import pandas as pd
import pytest

import icu_fairness
from icu_fairness_support.public_data import REPOSITORY_ROOT
from icu_fairness_support.sample_data import OMOP_TABLES

FEMALE, MALE, INPATIENT, OUTPATIENT, RECORD, STILL_A_PATIENT = 8532, 8507, 9201, 9202, 32817, 32220
HOSPITAL_STAY, PATIENT_DIED, BLACK, AFRICAN_AMERICAN = 8717, 4216643, 8516, 38003599
CDM_5_3_NAMES = {"admitted_from": "admitting_source", "discharged_to": "discharge_to"}


def to_date(day_offset):
    return datetime.date(2022, 1, 1) + datetime.timedelta(int(day_offset))


# Visit, person, visit concept, start day, end day, type concept, and the expected outcome and visits in the last year.
WORKED_VISITS = [
    (1, 1, INPATIENT, 0, 5, RECORD, ("survived", 0)),
    (2, 1, OUTPATIENT, 50, 50, RECORD, None),
    (3, 1, INPATIENT, 100, 110, RECORD, ("died", 1)),  # on its last day
    (4, 2, INPATIENT, 0, 5, RECORD, ("survived", 0)),
    (5, 2, INPATIENT, 400, 409, RECORD, ("survived", 0)),  # died on the day after
    (6, 3, INPATIENT, 20, 20, RECORD, ("died", 0)),  # on its only day, with two rows in the death table
    (7, 4, INPATIENT, 700, 720, STILL_A_PATIENT, (None, 0)),
    (8, 4, OUTPATIENT, 10, 11, RECORD, None),  # overnight, and so counted as left out
    (9, 4, HOSPITAL_STAY, 30, 33, RECORD, ("survived", 0)),
    (10, 4, INPATIENT, 721, 730, RECORD, (None, 1)),  # it ends on the day of the extraction
    (11, 2, INPATIENT, 409, 409, RECORD, ("died", 1)),  # by its discharge concept, with a rounded death date
]
WORKED_DEATHS = [(1, 110), (2, 410), (3, 20), (3, 21)]


def write_omop_tables(warehouse, renamed_columns, person_count=3000):
    """Write the worked examples and random persons. Return the number of in-hospital deaths among the latter."""
    rng, ids = np.random.default_rng(0), np.arange(1, person_count + 1)
    birth_years, start_days = rng.integers(1930, 1990, person_count), rng.integers(0, 700, person_count)
    dies_in_hospital = rng.random(person_count) < (2022 - birth_years) / 500
    dies_after_discharge = ~dies_in_hospital & (rng.random(person_count) < 0.05)
    random_indices = ids[4:] - 1
    visits = [row[:6] for row in WORKED_VISITS] + [
        (100 + n, ids[n], INPATIENT, start_days[n], start_days[n] + 6, RECORD) for n in random_indices
    ]
    deaths = [
        (ids[n], start_days[n] + (3 if dies_in_hospital[n] else 30))
        for n in random_indices
        if dies_in_hospital[n] or dies_after_discharge[n]
    ]
    rows = {
        "person": {
            "person_id": ids,
            "gender_concept_id": rng.choice([FEMALE, MALE], person_count),
            "year_of_birth": birth_years,
            "race_concept_id": rng.choice([8527, BLACK, AFRICAN_AMERICAN, 0], person_count),
            "ethnicity_concept_id": rng.choice([38003563, 38003564], person_count),
        },
        "visit_occurrence": [
            {
                "visit_occurrence_id": visit,
                "person_id": person,
                "visit_concept_id": visit_concept,
                "visit_start_date": to_date(start),
                "visit_end_date": to_date(end),
                "visit_type_concept_id": type_concept,
                "admitted_from_concept_id": 8863 if visit % 5 else None,
                "discharged_to_concept_id": PATIENT_DIED if visit == 11 else 0,
            }
            for visit, person, visit_concept, start, end, type_concept in visits
        ],
        "death": [
            {"person_id": person, "death_date": to_date(death_day)} for person, death_day in WORKED_DEATHS + deaths
        ],
        "concept_ancestor": {
            "ancestor_concept_id": [INPATIENT, INPATIENT, OUTPATIENT, BLACK, BLACK],
            "descendant_concept_id": [INPATIENT, HOSPITAL_STAY, OUTPATIENT, BLACK, AFRICAN_AMERICAN],
        },
    }
    for table, columns in OMOP_TABLES.items():
        warehouse.execute_sql(f"create table {table} ({columns})")
        warehouse.write_table(pd.DataFrame(rows[table]), table, "append")
    for old, new in renamed_columns.items():
        warehouse.execute_sql(f"alter table visit_occurrence rename column {old}_concept_id to {new}_concept_id")
    return dies_in_hospital[random_indices].sum()


@pytest.mark.slow
def test_outcome_is_death_during_visit(warehouse, tmp_path, monkeypatch):
    random_event_count = write_omop_tables(warehouse, CDM_5_3_NAMES if warehouse.engine.name == "sqlite" else {})
    monkeypatch.setenv("OMOP_URL", warehouse.url)
    study_path = shutil.copytree(REPOSITORY_ROOT / "data/omop", tmp_path / "omop") / "study.toml"
    study_path.write_text(study_path.read_text() + "\n[audit]\nmin_cell = 0\n")
    result = icu_fairness.audit(study_path.parent).result
    with duckdb.connect(study_path.parent / "store/cohort.duckdb", read_only=True) as database:
        columns = "visit_occurrence_id::int, (outcome, visits_in_the_last_year)"
        actual_by_visit = dict(database.sql(f"select {columns} from cohort where person_id::int <= 4").fetchall())
    assert actual_by_visit == {row[0]: row[-1] for row in WORKED_VISITS if row[-1]}
    assert (result.cohort.stays, result.cohort.deaths, result.cohort.pending) == (3003, random_event_count + 3, 2)
    assert result.flow.left_out == 1
    assert {row.group for row in result.metrics if row.attribute == "race"} == {"white", "black", "unknown"}
    assert {model.status for model in result.models} == {"ok"}
    assert not result.notes
