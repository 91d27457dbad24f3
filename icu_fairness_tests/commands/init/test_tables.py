"""The keys, formats and joins that `init` infers for the tables."""

import numpy as np
import pandas as pd
import pytest

from icu_fairness_support.studies import generate_stays


@pytest.mark.parametrize("column", ["patient_id", "row_id", "registro", "admission_id"])
def test_id_reused_by_later_extract_is_not_inferred_as_key(draft_study, column):
    rows = generate_stays(400).drop(columns=["stay", "patient"]).assign(**{column: np.r_[:200, 190:390]})
    settings = draft_study({"s_1.csv": rows[:200], "s_2.csv": rows[200:]}).settings
    assert settings["tables"]["s"]["key"] == ["TODO"]
    assert "stay" not in settings["cohort"]


def test_keys_are_inferred_for_corrected_stays_and_monthly_patient_table(draft_study):
    rows = generate_stays(600).rename(columns={"stay": "stay_id", "patient": "patient_id"})
    files = {}
    for index, month in enumerate([rows[:300].assign(outcome=rows["outcome"][:280]), rows[280:]]):
        files[f"stays_{index}.csv"] = month.drop(columns="sex")
        files[f"people_{index}.csv"] = month[["patient_id", "sex"]].drop_duplicates()
    stays = draft_study(files).load_cohort().labelled.stays
    assert (stays.groups["sex"] == "male").sum() == (rows["sex"] == "M").sum()


def test_ambiguous_decimal_mark_and_date_order_are_left_as_todo(draft_study):
    rows = generate_stays(300).drop(columns=["risk", "age"])
    rows = rows.assign(day="03/04/2024", severity=["1.250", "2.500", "3"] * 100)
    table = draft_study({"stays.csv": rows}).settings["tables"]["stays"]
    assert table["decimal"] == "TODO"
    assert table["date_order"] == "TODO"


def test_minus_one_is_missing_only_in_sentinel_coded_columns(draft_study):
    rows = generate_stays(300).assign(sofa=[-1, *range(19)] * 15)
    assert draft_study({"stays.csv": rows}).settings["tables"]["stays"]["missing"] == {"sofa": ["-1"]}


@pytest.fixture(scope="module", params=[8, 40])
def event_count(request):
    return request.param


@pytest.fixture(scope="module", params=["cause_concept_id", "certifier_id"])
def code_column(request):
    return request.param


@pytest.fixture(scope="module")
def death_table_draft(draft_study, code_column, event_count):
    """A draft of visits and a table of deaths, whose `code_column` is unique by chance."""
    visits = generate_stays(900).drop(columns="outcome").rename(columns={"stay": "visit_id", "patient": "person_id"})
    death_rows = pd.DataFrame(
        {
            code_column: 4_000 + np.arange(event_count),
            "person_id": visits["person_id"].drop_duplicates()[:event_count],
            "place": ["a", "b"] * (event_count // 2),
        }
    )
    return draft_study({"visits.csv": visits, "death.csv": death_rows})


def test_code_that_is_unique_by_chance_is_not_key(death_table_draft):
    settings = death_table_draft.settings
    assert "key" not in settings["tables"]["death"]
    assert settings["tables"]["visits"]["key"] == ["visit_id"]
    assert "death.person_id = visits.person_id" in settings["cohort"]["sql"]


def test_death_table_columns_are_not_feature_candidates(death_table_draft, code_column):
    assert not {code_column, "place"} & set(death_table_draft.remarks_by_feature)


def test_visit_table_is_base_table_when_each_person_has_one_visit(draft_study):
    rows = generate_stays(600).rename(columns={"stay": "visit_id"}).assign(person_id=np.arange(600))
    files = {
        "death.csv": rows.query("outcome == 'death'")[["person_id", "day"]].rename(columns={"day": "death_date"}),
        "person.csv": rows[["person_id", "sex"]],
        "visit.csv": rows[["visit_id", "person_id"]],
    }
    assert "\nfrom visit\n" in draft_study(files).settings["cohort"]["sql"]
