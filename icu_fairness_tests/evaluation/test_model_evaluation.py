"""The evaluation of trained models, and of scores on other scales."""

import numpy as np
import pytest
from scipy.stats import binomtest

from icu_fairness_support.simulations import trained_model
from icu_fairness_support.simulations.hospitals import (
    Hospital,
    HospitalByAge,
    audit_simulated_rows,
    build_simulation_study,
)
from icu_fairness_support.simulations.verdicts import audit_simulated_hospital
from icu_fairness_support.studies import get_metric_row

BIASED_HOSPITAL = Hospital(bias=2)


@pytest.mark.slow
def test_trained_model_intervals_cover_deployed_model_metrics():
    hospital = HospitalByAge(max_stays_per_patient=3)
    coverage = trained_model.simulate_trained_coverage(hospital, 2_500, 12, holdout_stay_count=30_000)
    assert np.mean(list(coverage.values())) >= 0.9


@pytest.fixture(scope="module")
def boosting_findings():
    rows = HospitalByAge().generate_stays(1_500, np.random.default_rng(0))
    return audit_simulated_rows(rows, build_simulation_study(by_age=True, trained=True, learner="boosting"))[0]


@pytest.mark.parametrize(("side", "expected_factor"), [("all", 1.15), ("test", 1)])
def test_boosting_intervals_are_widened_only_out_of_fold(boosting_findings, side, expected_factor):
    metrics = {row.metric: row for row in boosting_findings.metrics if (row.side, row.group) == (side, "all")}
    rate, stay_count = metrics["flag_rate"], int(metrics["stays"].value)
    wilson = binomtest(round(rate.value * stay_count), stay_count).proportion_ci(method="wilson")
    assert rate.high - rate.low == pytest.approx(expected_factor * (wilson.high - wilson.low), rel=0.01)


@pytest.fixture(scope="module")
def probability_findings():
    return audit_simulated_hospital(BIASED_HOSPITAL)


@pytest.fixture(scope="module")
def points_findings():
    return audit_simulated_hospital(
        BIASED_HOSPITAL,
        change=lambda rows: rows.assign(score=50 + 10 * np.log(4 * rows["score"] / (1 - rows["score"]))),
        scores={"score": {"scale": "points", "threshold": 50}},
        audit={"methods": None},
    )


def get_values(findings, *metrics):
    return [get_metric_row(findings, metric).value for metric in metrics]


def test_percent_score_has_same_metrics_as_probability(probability_findings):
    findings = audit_simulated_hospital(
        BIASED_HOSPITAL,
        change=lambda rows: rows.assign(score=rows["score"] * 100),
        scores={"score": {"scale": "percent", "threshold": 20}},
    )
    metrics = "recall", "auroc", "observed_expected"
    assert get_values(findings, *metrics) == pytest.approx(get_values(probability_findings, *metrics))


def test_point_score_has_same_recall_and_auroc_as_probability(points_findings, probability_findings):
    metrics = "recall", "auroc"
    assert get_values(points_findings, *metrics) == pytest.approx(get_values(probability_findings, *metrics))


def test_point_score_has_no_calibration_metrics(points_findings):
    assert get_metric_row(points_findings, "observed_expected").value is None
    assert not points_findings.calibration_curve


def test_biased_point_score_fails_gate_and_gets_mitigation(points_findings):
    assert points_findings.gate == "failed"
    assert points_findings.recommendation.model != "score"
