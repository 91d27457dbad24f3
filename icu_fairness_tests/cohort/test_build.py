import numpy as np
import pandas as pd
import pytest

from icu_fairness import InputError
from icu_fairness.types.messages import Code
from icu_fairness_support.studies import SCORE_ONLY, build_cohort_from_rows, build_study, generate_stays

PLACEHOLDERS = ["NULL", "#N/A", "-", "unknown"]


def test_missing_outcome_is_pending():
    rows = generate_stays(600)
    rows.loc[:9, "outcome"] = None
    cohort = build_cohort_from_rows(rows, build_study())
    assert (len(cohort.pending), len(cohort.labelled.y_true)) == (10, 590)
    assert (~cohort.labelled.y_true).sum() == (rows["outcome"] == "home").sum()


@pytest.mark.parametrize("cohort_settings", [{}, {"stay": None, "patient": None}], ids=["identifiers", "none"])
def test_cohort_is_invariant_to_row_order_case_and_whitespace(cohort_settings):
    rows, study = generate_stays(600), build_study(cohort=cohort_settings)
    shuffled = rows.sample(frac=1, random_state=1)
    shuffled = shuffled.assign(
        sex=" " + shuffled["sex"].str.lower(),
        outcome=shuffled["outcome"].str.upper(),
        ward=shuffled["ward"].str.title(),
    )
    expected, actual = (build_cohort_from_rows(version, study).labelled for version in (rows, shuffled))
    pd.testing.assert_frame_equal(actual.stays.features, expected.stays.features)
    pd.testing.assert_frame_equal(actual.stays.groups, expected.stays.groups)
    np.testing.assert_array_equal(actual.y_true, expected.y_true)
    np.testing.assert_array_equal(actual.stays.random_draw, expected.stays.random_draw)


def build_cohort_with_patient(identifier):
    rows = generate_stays(600)
    rows.loc[::2, "patient"] = identifier
    return build_cohort_from_rows(rows, build_study())


@pytest.fixture(scope="module")
def cohort_with_null_patients():
    return build_cohort_with_patient(None)


@pytest.mark.parametrize("placeholder", PLACEHOLDERS)
def test_placeholder_patient_is_treated_as_null(cohort_with_null_patients, placeholder):
    cohort = build_cohort_with_patient(placeholder)
    np.testing.assert_array_equal(cohort.patient_random_draw, cohort_with_null_patients.patient_random_draw)
    assert len(cohort.patient_random_draw) > 500
    assert Code.PLACEHOLDER_PATIENT in [note.code for note in cohort.notes]


@pytest.mark.parametrize("placeholder", PLACEHOLDERS)
def test_placeholder_stay_is_rejected(placeholder):
    rows = generate_stays(600)
    rows.loc[0, "stay"] = placeholder
    with pytest.raises(InputError, match="the stay is empty"):
        build_cohort_from_rows(rows, build_study())


@pytest.mark.parametrize("dtype", ["float32", "Float32", "float[pyarrow]"])
def test_float32_is_compared_with_thresholds_and_bands_by_its_decimal_value(dtype):
    rows = generate_stays(600).assign(risk=pd.Series([0.35, 0.1] * 300, dtype=dtype))
    study = build_study(**SCORE_ONLY, groups={"band": {"column": "risk", "bands": [0.35]}})
    stays = build_cohort_from_rows(rows, study).labelled.stays
    assert (stays.scores["vendor"] >= 0.35).sum() == 300
    assert (stays.groups["band"] == "0.35+").sum() == 300
