import numpy as np
import pandas as pd
import pytest

import icu_fairness
from icu_fairness import InputError
from icu_fairness.types.messages import Code
from icu_fairness_support.sample_data import generate_monthly_extracts
from icu_fairness_support.studies import (
    SCORE_ONLY,
    build_cohort_from_rows,
    build_study,
    generate_stays,
    get_metric_row,
    load_cohort_from_files,
)


def collect_warning_codes(rows):
    study = build_study(scores=SCORE_ONLY["scores"], cohort={"date": "day"})
    return [note.code for note in build_cohort_from_rows(rows, study).notes]


def generate_single_stay_patients():
    return generate_stays(2400).assign(patient=lambda rows: rows["stay"])


def set_cells(rows, selection, **values):
    for column, value in values.items():
        rows.loc[selection, column] = value
    return rows


def add_stay_after_death(rows):
    return set_cells(set_cells(rows, 5, outcome="death"), 2000, patient=rows["patient"][5], outcome="home")


ANOMALIES = {
    "negative age": (lambda rows: set_cells(rows, 5, age=-3), Code.IMPOSSIBLE_AGES),
    "age of 300, as in MIMIC": (lambda rows: set_cells(rows, 5, age=300), Code.IMPOSSIBLE_AGES),
    "inconsistent accents": (lambda rows: set_cells(rows, rows.index % 9 == 0, ward="nórth"), Code.ACCENTS_DIFFER),
    "sentinel -1": (
        lambda rows: set_cells(rows.assign(severity=rows["severity"].abs()), rows.index % 12 == 0, severity=-1),
        Code.LOW_CODE,
    ),
    "sentinel 0": (
        lambda rows: set_cells(rows.assign(severity=rows["severity"] + 70), rows.index % 12 == 0, severity=0),
        Code.LOW_CODE,
    ),
    "mixed units": (
        lambda rows: rows.assign(severity=(rows["severity"] + 9) * np.where(rows.index % 20, 1, 88)),
        Code.TWO_CLUSTERS,
    ),
    "many missing dates": (lambda rows: set_cells(rows, rows.index % 3 == 0, day=pd.NaT), Code.OFTEN_UNDATED),
    "empty feature": (lambda rows: rows.assign(severity=np.nan), Code.ALWAYS_EMPTY),
    "NULL as a group": (lambda rows: set_cells(rows, rows.index % 50 == 0, sex="NULL"), Code.PLACEHOLDER_GROUP),
    "mistyped year": (lambda rows: set_cells(rows, 5, day=pd.Timestamp("2042-01-01")), Code.FAR_OFF_DATES),
    "missing month": (lambda rows: rows[rows["day"].dt.month != 5], Code.MONTHS_LACKING),
    "month without events": (
        lambda rows: set_cells(rows, rows["day"].dt.month == 6, outcome="home"),
        Code.DEATH_RATE_MOVED,
    ),
    "stay after death": (add_stay_after_death, Code.STAYS_AFTER_DEATH),
    "score that leaks the outcome": (
        lambda rows: rows.assign(risk=rows["risk"] / 2 + 0.3 * (rows["outcome"] == "death")),
        Code.SCORE_TOO_ACCURATE,
    ),
}


@pytest.mark.parametrize(("modify", "expected_code"), ANOMALIES.values(), ids=ANOMALIES)
def test_anomaly_gives_exactly_its_warning(modify, expected_code):
    assert collect_warning_codes(modify(generate_single_stay_patients())) == [expected_code]


def test_two_stays_of_one_fatal_admission_give_no_warning():
    assert not collect_warning_codes(set_cells(generate_single_stay_patients(), [5, 30], patient="P", outcome="death"))


def test_partial_last_month_gives_no_warning():
    assert not collect_warning_codes(set_cells(generate_single_stay_patients(), 2399, day=pd.Timestamp("2025-01-01")))


@pytest.mark.parametrize(
    ("is_excluded", "expected_codes"),
    [
        (lambda rows: (rows["outcome"] == "death") & (rows.index % 2 == 0), [Code.DEATHS_LEFT_OUT]),
        (lambda rows: rows.index % 5 == 0, []),
    ],
    ids=["only events", "any outcome"],
)
def test_join_gives_warning_only_if_exclusion_depends_on_outcome(monthly_study, is_excluded, expected_codes):
    rows = pd.concat(generate_monthly_extracts().values())
    rows[~is_excluded(rows)][["stay"]].to_csv(monthly_study.workspace.extracts_directory / "labs.csv", index=False)
    sql = "from stays join labs using (stay)"
    monthly_study.update_settings(tables={"labs": {"files": "labs"}}, cohort={"sql": sql})
    cohort, _ = load_cohort_from_files(monthly_study.path)
    assert [note.code for note in cohort.notes] == expected_codes


AUDIT_ARGUMENTS = {
    "outcome": "outcome",
    "died": "death",
    "survived": "home",
    "groups": ["sex"],
    "stay": "stay",
    "score": "risk",
    "methods": [],
    "min_cell": 0,
}
# By scale: the function that inverts a risk, and the inverted value of the threshold 0.2.
INVERSIONS = {
    "probability": (lambda risk: (1 - risk).round(2), 0.8),
    "percent": (lambda risk: (100 - 100 * risk).round(), 80),
    "points": (lambda risk: (15 - 100 * risk).round(), -5),
}


@pytest.fixture(scope="module")
def scored_rows():
    """Stays of which some have a risk exactly at the threshold."""
    rows = generate_stays(1500).assign(risk=lambda rows: rows["risk"].round(2))
    assert (rows["risk"] == 0.2).any()
    return rows


@pytest.fixture(scope="module")
def uninverted_result(scored_rows):
    return icu_fairness.audit_frame(scored_rows, threshold=0.2, **AUDIT_ARGUMENTS).result


def audit_inverted_score(rows, scale, **arguments):
    invert, threshold = INVERSIONS[scale]
    rows = rows.assign(risk=invert(rows["risk"]))
    return icu_fairness.audit_frame(rows, scale=scale, threshold=threshold, **AUDIT_ARGUMENTS, **arguments)


@pytest.mark.parametrize("scale", INVERSIONS)
def test_inverted_score_blocks(scored_rows, scale):
    with pytest.raises(InputError, match=r'ranks patients backwards.*higher_is = "safer"'):
        audit_inverted_score(scored_rows, scale)


@pytest.mark.parametrize("scale", INVERSIONS)
def test_inverted_score_with_higher_is_safer_gives_same_metrics(scored_rows, uninverted_result, scale):
    audit = audit_inverted_score(scored_rows, scale, higher_is="safer")
    for metric in ("auroc", "recall", "flag_rate", *([] if scale == "points" else ["observed_expected"])):
        assert get_metric_row(audit.result, metric).value == get_metric_row(uninverted_result, metric).value
    if scale == "points":
        assert "at \N{MINUS SIGN}5 points or below" in audit.to_html()


def test_risk_with_higher_is_safer_blocks():
    study = build_study(scores={"vendor": {"column": "risk", "threshold": 0.2, "higher_is": "safer"}})
    with pytest.raises(InputError, match='higher_is = "riskier"'):
        build_cohort_from_rows(generate_stays(1500), study)


@pytest.mark.parametrize("seed", range(10))
def test_random_score_does_not_block(seed):
    rows = generate_stays(200, seed).assign(risk=np.random.default_rng(seed + 99).random(200))
    assert build_cohort_from_rows(rows, build_study(**SCORE_ONLY)).attrition.rows == 200
