import numpy as np
import pytest

from icu_fairness.types.messages import Code
from icu_fairness_support.sample_data import generate_monthly_extracts
from icu_fairness_support.studies import load_cohort_from_files

DRIFTS = {
    "row count": ("2024-04", lambda rows: rows[:100], Code.FAR_FEWER_ROWS),
    "missing share": ("2024-04", lambda rows: rows.assign(weight=np.nan), Code.EMPTY_SHARE_MOVED),
    "event rate": ("2024-04", lambda rows: rows.assign(outcome="home"), Code.DEATH_RATE_MOVED),
    "event rate of first extract": ("2024-01", lambda rows: rows.assign(outcome="home"), Code.DEATH_RATE_MOVED),
    "match rate": (
        "2024-03",
        lambda rows: rows.assign(ward=rows["ward"].mask(rows.index % 2 == 0, "closed")),
        Code.JOIN_RATE_MOVED,
    ),
    "median": ("2024-03", lambda rows: rows.assign(weight=rows["weight"] + 20), Code.VALUES_MOVED),
    "lower tail": (
        "2024-05",
        lambda rows: rows.assign(risk=rows["risk"] / np.where(rows.index % 5, 1, 100)),
        Code.VALUES_MOVED,
    ),
    "labels": ("2024-04", lambda rows: rows.assign(smoker=rows["smoker"].replace("1", "yes")), Code.MIX_MOVED),
}


@pytest.mark.parametrize(("extract", "modify", "expected_code"), DRIFTS.values(), ids=DRIFTS)
def test_drift_warning_names_only_the_drifted_extract(monthly_study, extract, modify, expected_code):
    extracts = generate_monthly_extracts(5)
    monthly_study.update_settings(cohort={"sql": "from stays where ward != 'closed'"})
    monthly_study.write_extract("2024-05", extracts["2024-05"])
    monthly_study.write_extract(extract, modify(extracts[extract]))
    cohort, _ = load_cohort_from_files(monthly_study.path)
    (note,) = cohort.notes
    assert (note.code, note.parameters["files"]) == (expected_code, [f"extracts/stays_{extract}.csv"])


def test_extract_with_few_labelled_stays_gives_no_event_rate_warning(monthly_study):
    rows = generate_monthly_extracts(5)["2024-05"]
    monthly_study.write_extract("2024-05", rows.assign(outcome=["death"] * 9 + [""] * 291))
    cohort, _ = load_cohort_from_files(monthly_study.path)
    assert not cohort.notes
