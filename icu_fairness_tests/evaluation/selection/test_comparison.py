"""Paired comparisons of group_recalibration with a biased score, on the test set."""

import numpy as np
import pytest

from icu_fairness.cohort.split import split_cohort
from icu_fairness_support.simulations.hospitals import Hospital, build_simulation_study
from icu_fairness_support.simulations.verdicts import audit_simulated_hospital
from icu_fairness_support.studies import build_cohort_from_rows

HOSPITAL, STAY_COUNT, METHOD = Hospital(bias=2), 30_000, "group_recalibration"


@pytest.fixture(scope="module")
def findings():
    return audit_simulated_hospital(HOSPITAL, STAY_COUNT, audit={"methods": [METHOD]})


def get_test_set_metrics(findings, model):
    return {row.metric: row for row in findings.metrics if (row.model, row.side, row.group) == (model, "test", "all")}


def get_change(findings, metric, equal_load=False):
    (row,) = (
        row for row in findings.comparisons if (row.metric, row.group, row.equal_load) == (metric, "all", equal_load)
    )
    return row


def test_change_in_true_positives_equals_difference_of_counts(findings):
    before, after = get_test_set_metrics(findings, "score"), get_test_set_metrics(findings, METHOD)
    expected = 1000 * (after["true_positives"].value - before["true_positives"].value) / before["stays"].value
    assert get_change(findings, "deaths_caught_per_1000").value == pytest.approx(expected)


def test_alert_count_is_unchanged_at_equal_load(findings):
    true_positive_change = get_change(findings, "deaths_caught_per_1000", equal_load=True).value
    false_positive_change = get_change(findings, "false_alerts_per_1000", equal_load=True).value
    assert true_positive_change + false_positive_change == pytest.approx(0)


def test_equal_load_flags_highest_risks(findings):
    study, after = build_simulation_study(), get_test_set_metrics(findings, METHOD)
    rows = HOSPITAL.generate_stays(STAY_COUNT, np.random.default_rng(0))
    test_set = split_cohort(build_cohort_from_rows(rows, study), study).test
    alert_count = round(after["flag_rate"].value * after["stays"].value)
    y_pred = test_set.stays.scores["score"].rank(ascending=False) <= alert_count
    expected = 1000 * (after["true_positives"].value - test_set.y_true[y_pred].sum()) / len(test_set.y_true)
    assert get_change(findings, "deaths_caught_per_1000", equal_load=True).value == pytest.approx(expected)


def test_paired_interval_is_narrower_than_interval_of_metric(findings):
    change, recall = get_change(findings, "recall"), get_test_set_metrics(findings, "score")["recall"]
    assert change.high - change.low < recall.high - recall.low


def test_review_lists_benefited_group_and_use_of_attribute(findings):
    assert findings.reviews[0].gains[0] == 'group "b"'
    assert findings.reviews[0].needs_attribute
