import numpy as np
import pandas as pd
import pytest

from icu_fairness_support.studies import generate_stays


@pytest.fixture(scope="module")
def misleading_names_draft(draft_study):
    """A draft from a surgeon's sex, a gestational age, a doctor's name, and names in the column "patient"."""
    rows = generate_stays(900)
    misleading_columns = pd.DataFrame(
        {
            "surgeon_sex": rows["sex"][::-1].to_numpy(),
            "gestational_age": 38 + rows.index % 4,
            "death_certified_by": pd.Series(["zq one", "zq two"] * 450).where(rows["outcome"] == "death"),
        }
    )
    rows = misleading_columns.join(rows.assign(patient="Zq Name " + rows["ward"]))
    return draft_study({"stays.csv": rows.rename(columns={"sex": "patient_sex"}).drop(columns="age")})


def test_surgeon_sex_and_gestational_age_are_not_attributes(misleading_names_draft):
    groups = misleading_names_draft.settings["groups"]
    assert [group["column"] for group in groups.values()] == ["patient_sex", "TODO"]


def test_patient_name_is_not_patient_id(misleading_names_draft):
    assert "patient" not in misleading_names_draft.settings["cohort"]


def test_draft_quotes_no_patient_or_doctor_name(misleading_names_draft):
    assert "zq" not in misleading_names_draft.text.lower()


def test_numeric_sex_codes_are_left_as_todo(draft_study):
    settings = draft_study({"stays.csv": generate_stays(300).assign(sex=[1, 2] * 150)}).settings
    assert settings["groups"]["sex"]["values"]["male"] == ["TODO"]


@pytest.fixture(scope="module")
def encounters_draft(draft_study, encounters):
    return draft_study({"encounters.csv": encounters})


def test_stay_patient_and_readmission_event_are_inferred(encounters_draft):
    cohort = encounters_draft.settings["cohort"]
    assert (cohort["stay"], cohort["patient"], cohort["event"]) == ("encounter_id", "patient_nbr", "readmission")
    assert "readmitted" not in encounters_draft.remarks_by_feature


def test_counts_are_numbers_and_type_ids_are_categories(encounters_draft):
    count_columns = ["number_inpatient", "num_lab_procedures", "number_emergency", "ward_days"]
    assert encounters_draft.settings["tables"]["encounters"]["numbers"] == count_columns
    assert "categories" in encounters_draft.remarks_by_feature["admission_type_id"]


def test_readmission_draft_loads_with_its_patients_and_age_bands(encounters_draft, encounters):
    assert encounters_draft.settings["groups"]["age"] == {"column": "age"}
    stays = encounters_draft.load_cohort(['positive = ["<30"]', 'negative = ["*"]']).labelled.stays
    assert len(set(stays.patient_index)) == 2500
    assert set(stays.groups["age"]) == set(encounters["age"])


@pytest.mark.parametrize(
    "bands", [["18-39", "40-64", "65+"], ["<60", "60 to 74", "75 and over"], ["0 a 59 anos", "60+"]]
)
def test_age_band_formats_are_recognized(draft_study, bands):
    rows = generate_stays(300).drop(columns="age").assign(age_group=bands * (300 // len(bands)))
    assert draft_study({"stays.csv": rows}).settings["groups"]["age"] == {"column": "age_group"}


@pytest.mark.parametrize(
    "columns",
    [
        {"idade": np.arange(300) % 90, "cod_idade": [2, 3, 4] * 100},
        {"nu_idade_n": np.arange(300) % 90, "tp_idade": [2, 3] * 150},
        {"age_group": [1, 2, 3] * 100},
        {"age": np.arange(300) * 3},
    ],
)
def test_age_that_may_not_be_in_years_is_left_as_todo(draft_study, columns):
    rows = generate_stays(300).drop(columns="age").assign(**columns)
    assert draft_study({"stays.csv": rows}).settings["groups"]["age"]["column"] == "TODO"


@pytest.mark.parametrize(
    ("columns", "expected_patient"),
    [
        ({}, None),
        ({"patient_room_no": np.arange(3000) % 900}, "TODO"),
        ({"patient_id": np.arange(3000) % 900, "mrn": np.arange(3000) // 2}, "TODO"),
        ({"patient_id": np.arange(3000) % 900, "mrn": np.arange(3000) % 900 + 5000}, "patient_id"),
    ],
)
def test_patient_column_is_inferred_only_when_unambiguous(draft_study, encounters, columns, expected_patient):
    rows = encounters.drop(columns="patient_nbr").assign(**columns)
    assert draft_study({"encounters.csv": rows}).settings["cohort"].get("patient") == expected_patient


def test_death_flag_is_outcome_and_not_feature_candidate(draft_study):
    rows = generate_stays(900).rename(columns={"stay": "hadm_id"})
    rows["hospital_expire_flag"] = (rows.pop("outcome") == "death").astype(int)
    rows.insert(0, "dischtime", rows["day"])
    draft = draft_study({"admissions.csv": rows})
    cohort = draft.settings["cohort"]
    assert (cohort["outcome"], cohort["stay"], cohort["date"]) == ("hospital_expire_flag", "hadm_id", "day")
    assert "hospital_expire_flag" not in draft.remarks_by_feature


@pytest.fixture(scope="module")
def deidentified_draft(draft_study):
    """A draft from two outcome columns, dates shifted into the future, and a probability of survival."""
    rows = generate_stays(600).rename(columns={"risk": "survival_prob"})
    y_true = (rows.pop("outcome") == "death").astype(int)
    rows = rows.assign(death_1yr=y_true, alive_at_discharge=1 - y_true, day=rows["day"] + pd.DateOffset(years=130))
    return draft_study({"stays.csv": rows})


def test_outcome_is_todo_with_two_candidates(deidentified_draft):
    assert deidentified_draft.settings["cohort"]["outcome"] == "TODO"


def test_shifted_dates_are_not_used_for_trends(deidentified_draft):
    assert "date" not in deidentified_draft.settings["cohort"]


def test_survival_probability_is_suggested_with_higher_is_safer(deidentified_draft):
    assert '# higher_is = "safer"' in deidentified_draft.text
