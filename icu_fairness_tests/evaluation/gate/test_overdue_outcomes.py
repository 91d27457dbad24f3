"""A verdict stands only if the stays that are pending long after the others cannot plausibly overturn it."""

import numpy as np
import pytest
from scipy.special import expit

from icu_fairness.types.messages import Code
from icu_fairness_support.simulations.gate_cases import HOSPITAL
from icu_fairness_support.simulations.hospitals import audit_simulated_rows, skip_descriptive_results


@pytest.fixture(scope="module")
def rows():
    return HOSPITAL.generate_stays(12_000, np.random.default_rng(0), 24)


def audit_with_pending(rows, is_pending, **sections):
    with skip_descriptive_results():
        study = HOSPITAL.build_study(["sex"], **sections)
        return audit_simulated_rows(rows.assign(died=rows["died"].mask(is_pending)), study)[0]


def list_overdue_groups(findings):
    notes = [note for note in findings.notes_codes if note.code == Code.OUTCOMES_OVERDUE]
    return [group.parameters["group"] for note in notes for group in note.parameters["groups"]]


def get_pending_male_survivors(rows):
    return (rows["sex"] == "male") & (rows["died"] == "0") & (rows.index % 5 < 3)


def test_few_outcomes_missing_at_random_change_nothing(rows):
    findings = audit_with_pending(rows, rows.index % 33 == 0)
    assert (findings.gate, list_overdue_groups(findings)) == ("passed", [])


def test_newest_stays_are_not_overdue(rows):
    findings = audit_with_pending(rows, rows["day"] >= "2021-10-01")
    assert (findings.gate, list_overdue_groups(findings)) == ("passed", [])


def test_failure_that_no_scenario_overturns_stands(rows):
    biased = rows.assign(score=expit(rows["log_odds"] - 2 * (rows["sex"] == "male")))
    findings = audit_with_pending(biased, rows.index % 8 == 0)
    assert (findings.gate, list_overdue_groups(findings)) == ("failed", ["female", "male"])


@pytest.mark.parametrize(
    "sections",
    [
        {"audit": {"methods": ["group_recalibration"]}},
        {"cohort": {"date": None}},
        {"cohort": {"features": ["log_odds"]}, "audit": {"model": "baseline"}},
    ],
    ids=["with a fix", "undated", "trained"],
)
def test_gap_from_pending_survivors_is_undecided_and_gets_no_fix(rows, sections):
    findings = audit_with_pending(rows, get_pending_male_survivors(rows), **sections)
    assert (findings.gate, findings.recommendation.advice, findings.more_deaths) == ("undecided", "too_early", None)
    assert list_overdue_groups(findings) == ["male"]
    assert not any(row.fails_gate for row in findings.audited_metrics)


def test_recent_bias_fails_although_many_recent_outcomes_are_pending():
    rows = HOSPITAL.generate_stays(24_000, np.random.default_rng(0), 24)
    is_recent = rows["day"] >= "2021-10-01"
    biased = rows.assign(score=expit(rows["log_odds"] - 2.5 * ((rows["sex"] == "male") & is_recent)))
    assert audit_with_pending(biased, is_recent & (rows.index % 5 < 2)).gate == "failed"


def test_survivors_who_settle_late_give_no_recent_finding(rows):
    findings = audit_with_pending(rows, (rows["day"] >= "2021-10-15") & (rows["died"] == "0") & (rows.index % 5 < 4))
    assert [check.name for check in findings.performance if check.verdict == "breach"] == ["observed_expected"]
    assert findings.recommendation.advice == "keep"


def test_pending_survivors_in_every_group_give_no_recalibration(rows):
    findings = audit_with_pending(rows, (rows["died"] == "0") & (rows.index % 5 < 3))
    assert next(check.verdict for check in findings.performance if check.name == "observed_expected") == "breach"
    assert (findings.gate, findings.recommendation.advice) == ("undecided", "too_early")
