import numpy as np
import pandas as pd
import pytest

from icu_fairness import InputError
from icu_fairness_support.sample_data import generate_monthly_extracts
from icu_fairness_support.studies import load_cohort_from_files


@pytest.mark.parametrize(
    ("column", "corrupt"),
    [
        ("stay", lambda identifiers: identifiers.str.lstrip("0")),
        ("patient", lambda identifiers: identifiers.str.lstrip("0")),
        ("stay", lambda identifiers: identifiers.str[2:] + ".0"),
        ("patient", lambda identifiers: identifiers.mask(np.arange(len(identifiers)) == 0, "1,23457E+11")),
    ],
    ids=["zeros of key", "zeros of patient", "two zeros of float", "scientific notation"],
)
def test_lost_digits_block_until_accepted(monthly_study, assert_blocked_until_accepted, column, corrupt):
    corrections = generate_monthly_extracts()["2024-04"][:20]
    monthly_study.update_settings(cohort={"date": "day"})
    monthly_study.write_extract("2024-05", corrections.assign(**{column: corrupt(corrections[column])}))
    assert_blocked_until_accepted(monthly_study, f'extracts/stays_2024-05.csv, column "{column}"')


@pytest.fixture
def integer_key_study(study_directory):
    for extract, first_stay in (("2024-01", 1000), ("2024-02", 2000)):
        rows = study_directory.read_extract(extract)
        study_directory.write_extract(extract, rows.assign(stay=rows.index + first_stay, patient=rows.index % 500 + 1))
    return study_directory


def format_identifiers_as_floats(rows):
    return rows.assign(stay=rows["stay"] + ".0", patient=rows["patient"] + ",00")


def test_float_formatted_key_replaces_its_row_and_keeps_its_split_draw(integer_key_study):
    before, _ = load_cohort_from_files(integer_key_study.path)
    integer_key_study.write_extract("2024-03", format_identifiers_as_floats(integer_key_study.read_extract("2024-02")))
    after, _ = load_cohort_from_files(integer_key_study.path)
    assert after.attrition.rows == 1200
    np.testing.assert_array_equal(after.patient_random_draw, before.patient_random_draw)


def test_conflicting_rows_with_one_key_in_two_formats_are_rejected(integer_key_study):
    rows = integer_key_study.read_extract("2024-02")
    conflicting_rows = pd.concat([format_identifiers_as_floats(rows), rows[:1].assign(ward="west")])
    integer_key_study.write_extract("2024-03", conflicting_rows)
    with pytest.raises(InputError, match=r'once with and once without "\.0"'):
        load_cohort_from_files(integer_key_study.path)


def test_trailing_zeros_of_diagnosis_code_are_preserved_in_join(study_directory):
    codes = pd.DataFrame({"code": ["250", "250.0", "250.00", "250.01"], "name": list("abcd")})
    codes.to_csv(study_directory.workspace.extracts_directory / "codes.csv", index=False)
    for extract in ("2024-01", "2024-02"):
        rows = study_directory.read_extract(extract)
        study_directory.write_extract(extract, rows.assign(code=["250.00", "250.0"] * 300))
    study_directory.update_settings(
        tables={"codes": {"files": "codes", "key": "code"}},
        cohort={"sql": "from stays join codes using (code)", "features": ["name"]},
    )
    cohort, _ = load_cohort_from_files(study_directory.path)
    assert set(cohort.labelled.stays.features["name"]) == {"b", "c"}
