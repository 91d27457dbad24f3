"""The performance checks, the score coverage and the recalibration, against independent answers."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.metrics import recall_score, roc_auc_score

from icu_fairness.types.messages import Code
from icu_fairness_support.simulations.gate_cases import HOSPITAL, LAST_QUARTER_START, shuffle_last_quarter
from icu_fairness_support.simulations.hospitals import audit_simulated_rows, skip_descriptive_results
from icu_fairness_support.studies import get_metric_row


def generate_rows(stay_count=6_000, hospital=HOSPITAL):
    return hospital.generate_stays(stay_count, np.random.default_rng(0), 24)


def audit_rows(rows, attributes=("sex",), **sections):
    with skip_descriptive_results():
        return audit_simulated_rows(rows, HOSPITAL.build_study(attributes, **sections))[0]


def get_check(findings, name, is_recent=True):
    return next(check for check in findings.performance if (check.name, check.is_recent) == (name, is_recent))


@pytest.fixture(scope="module")
def broken_rows():
    rows = generate_rows(hospital=replace(HOSPITAL, missing_score_share=0.2))
    return shuffle_last_quarter(rows, np.random.default_rng(1))


@pytest.fixture(scope="module")
def broken_findings(broken_rows):
    return audit_rows(broken_rows, audit={"min_cell": 0})


@pytest.mark.parametrize(
    ("name", "compute_metric"),
    [
        ("auroc_drop", lambda rows: roc_auc_score(rows.dropna()["died"] == "1", rows.dropna()["score"])),
        ("recall_drop", lambda rows: recall_score(rows.dropna()["died"] == "1", rows.dropna()["score"] >= 0.2)),
        ("coverage_drop", lambda rows: rows.query("died == '1'")["score"].notna().mean()),
    ],
)
def test_drop_equals_recent_minus_earlier_metric(broken_rows, broken_findings, name, compute_metric):
    is_recent = broken_rows["day"] >= LAST_QUARTER_START
    expected = compute_metric(broken_rows[is_recent]) - compute_metric(broken_rows[~is_recent])
    assert get_check(broken_findings, name).value == pytest.approx(expected)


def test_fault_names_recent_months(broken_findings):
    parameters = broken_findings.performance_faults[0].parameters
    assert (parameters["start"], parameters["end"]) == ("2021-10", "2021-12")


def test_coverage_gap_is_among_events(broken_rows, broken_findings):
    coverage = broken_rows.query("died == '1'").groupby("sex")["score"].agg(lambda scores: scores.notna().mean())
    gap = get_metric_row(broken_findings, "score_coverage_gap", "sex", "male")
    assert gap.value == pytest.approx(coverage["male"] - coverage["female"])


def test_study_limits_apply():
    findings = audit_rows(generate_rows(), performance={"min_recall": 0.8})
    assert [(fault.code, fault.parameters) for fault in findings.performance_faults] == [
        (Code.FLAGS_NOBODY, {"threshold": 0.2})
    ]


def test_few_events_leave_performance_undecided():
    gate = audit_rows(generate_rows(400), scores={"score": {"threshold": 0.99}}).gates[-1]
    assert (gate.attribute, gate.gate, gate.reason_code.code) == ("all", "undecided", Code.PERFORMANCE_UNDECIDED)


def test_milder_season_excuses_lower_recall():
    rows = generate_rows(30_000)
    risk = expit(rows["log_odds"] - 0.8 * (rows["day"] >= LAST_QUARTER_START))
    rows = rows.assign(score=risk, died=np.where(np.random.default_rng(1).random(len(rows)) < risk, "1", "0"))
    check = get_check(audit_rows(rows), "recall_drop")
    assert check.verdict == "breach"
    assert check.gate != "failed"


def test_stays_before_deployment_are_not_missing_scores():
    rows = generate_rows()
    is_early = rows["day"] < "2020-09-15"
    rows.loc[is_early, "sex"] = "male"
    rows.loc[is_early & (rows.index % 100 > 0), "score"] = np.nan
    assert get_metric_row(audit_rows(rows), "score_coverage", "sex", "male").value == 1


@pytest.mark.parametrize(("first_day", "expected_gate"), [("2020-12-01", "passed"), ("2021-12-28", "failed")])
def test_later_deployment_in_one_group_needs_regular_use(first_day, expected_gate):
    rows = generate_rows(16_000)
    rows.loc[(rows["sex"] == "male") & (rows["day"] < first_day), "score"] = np.nan
    assert audit_rows(rows).gate == expected_gate


def test_wait_is_at_pace_since_deployment():
    rows = generate_rows(24_000)
    findings = audit_rows(rows.assign(score=rows["score"].mask(rows["day"] < "2021-12-01")))
    assert findings.more_months == pytest.approx(findings.more_deaths / 100, rel=0.5)


def test_score_that_most_events_lack_fails():
    rows = generate_rows()
    findings = audit_rows(rows.assign(score=rows["score"].mask((rows["died"] == "1") & (rows.index % 5 > 1))))
    assert [fault.code for fault in findings.performance_faults] == [Code.EVENTS_LACK_THE_SCORE]
    assert findings.recommendation.advice == "do_not_rely"


def test_repaired_miscalibration_is_not_corrected_again():
    rows = generate_rows(20_000)
    findings = audit_rows(rows.assign(score=expit(rows["log_odds"] - 0.7 * (rows["day"] < "2021-04-01"))))
    assert get_check(findings, "observed_expected", is_recent=False).verdict == "breach"
    assert findings.recommendation.advice == "keep"


def test_coverage_of_few_unscored_recent_patients_is_withheld():
    rows = generate_rows()
    rows.loc[rows.index[(rows["day"] < "2021-06-01") & (rows.index % 10 == 0)], "score"] = np.nan
    rows.loc[rows.query("died == '1' and sex == 'male'").index[-1], "score"] = np.nan
    findings = audit_rows(rows)
    recent_coverage = {row.group: row for row in findings.monitoring.recent if row.metric == "score_coverage"}
    assert [recent_coverage[group].withheld for group in ("all", "male")] == [True, True]
    assert get_check(findings, "coverage_drop").withheld


def test_recalibration_recovers_true_risks_and_keeps_flags():
    rows = generate_rows(20_000)
    findings = audit_rows(rows.assign(score=expit((rows["log_odds"] - 0.5) / 0.7)))
    correction = findings.recommendation.recalibration
    assert (correction.intercept, correction.slope) == pytest.approx((0.5, 0.7), abs=0.08)
    assert logit(correction.threshold) == pytest.approx(correction.intercept + correction.slope * logit(0.2))


def test_recent_miscalibration_is_not_corrected_from_whole_period():
    rows, rng = generate_rows(20_000), np.random.default_rng(1)
    true_risk = expit(rows["log_odds"] + 0.8 * (rows["day"] >= LAST_QUARTER_START))
    advice = audit_rows(rows.assign(died=np.where(rng.random(len(rows)) < true_risk, "1", "0"))).recommendation
    assert (advice.advice, advice.recalibration) == ("recalibrate", None)


def test_gate_at_neighbouring_threshold_equals_its_own_audit():
    rows = generate_rows(9_000)
    rows["score"] = rows["score"].mask(rows["sex"] == "male", rows["score"].clip(upper=0.25))
    entries = audit_simulated_rows(rows, HOSPITAL.build_study(["sex"]))[0].threshold_gates
    expected_gates = [audit_rows(rows, threshold=threshold).gates for threshold in (0.1, 0.3)]
    assert [entry.threshold for entry in entries] == [0.1, 0.2, 0.3]
    assert [entry.gates for entry in entries[::2]] == [
        {gate.attribute: gate.gate for gate in gates} for gates in expected_gates
    ]
    assert entries[0].gate != entries[2].gate
