"""The advice after a failed gate, and the groups that it names."""

import re

import numpy as np
import pytest
from scipy.special import expit, logit

import icu_fairness
from icu_fairness.report.narrative.summary import build_english_summary
from icu_fairness_support.simulations import verdicts
from icu_fairness_support.simulations.gate_cases import EQUAL_RATES_HOSPITAL, audit_to_result, weaken_ranking
from icu_fairness_support.simulations.hospitals import Hospital, HospitalByAge, skip_descriptive_results
from icu_fairness_support.studies import get_metric_row


def generate_biased_rows(male_bias, stay_count=12_000):
    return HospitalByAge(bias=male_bias).generate_stays(stay_count, np.random.default_rng(0))


@skip_descriptive_results()
def audit_with_recalibration(rows, groups=("sex",)):
    return icu_fairness.audit_frame(
        rows, outcome="died", score="score", stay="stay", groups=groups, threshold=0.2, methods=["group_recalibration"]
    ).result


@pytest.mark.slow
def test_fair_score_gets_no_mitigation():
    assert verdicts.simulate_recommendations(verdicts.FAIR_HOSPITAL, 5)["left alone"].all()


@pytest.mark.slow
def test_recommended_mitigation_closes_gap_without_harming_other_groups():
    trials = verdicts.simulate_recommendations(Hospital(bias=2), 5)
    assert np.median(trials["share of the gap closed"]) > 0.8
    assert np.median(trials["worst recall cost to another group"]) < 0.02


def test_summary_reports_group_that_loses_true_positives():
    rows = generate_biased_rows(1)
    rows["score"] = expit(logit(rows["score"]) + (rows["sex"] == "female"))
    sections = build_english_summary(audit_with_recalibration(rows)).sections
    assert re.search(r"of men, it catches \d+ more.*of women, it catches [\d.]+ fewer", str(sections))


@pytest.fixture(scope="module")
def disadvantaged_reference_result():
    return audit_with_recalibration(generate_biased_rows(1.5), {"sex": {"reference": "male"}})


def test_reference_group_can_be_worse_off(disadvantaged_reference_result):
    result = disadvantaged_reference_result
    breaches = {(row.group, row.worse_off) for row in result.audited_metrics if row.verdict == "breach"}
    assert breaches == {("female", "male")}
    assert get_metric_row(result, "auroc_gap", "sex", "female").worse_off is None
    assert 'fail the gate: sex "male" against "female"' in " ".join(build_english_summary(result).findings)


def test_recommendation_names_disadvantaged_reference_and_its_gain(disadvantaged_reference_result):
    result = disadvantaged_reference_result
    gain = next(
        row.value for row in result.comparisons if (row.group, row.metric) == ("male", "deaths_caught_per_1000")
    )
    section = " ".join(build_english_summary(result).sections["What the fix gains and costs"])
    assert (result.recommendation.advice, result.recommendation.harmed) == ("adopt", ['sex "male"'])
    assert gain > 20
    assert f"In 1,000 stays of men, it catches {gain:.0f} more deaths" in section


def test_recommendation_lists_groups_that_remain_harmed():
    """The risks of race "c" are too low. Those of race "b" are calibrated but rank less well, which no fix changes."""
    rng = np.random.default_rng(0)
    rows = EQUAL_RATES_HOSPITAL.generate_stays(12_000, rng)
    rows["score"] = expit(rows["log_odds"] - 1.5 * (rows["race"] == "c"))
    rows = weaken_ranking(rows, rows["race"] == "b", 0.5, rng)
    recommendation = audit_with_recalibration(rows, ["race"]).recommendation
    assert (recommendation.advice, recommendation.still_harmed) == ("adopt", ['race "b"'])


def test_harmed_group_is_first_in_harm_not_excluded():
    recommendation = audit_with_recalibration(generate_biased_rows(0.8, 6_000)).recommendation
    assert recommendation.harmed == ['sex "male"']
    assert recommendation.harm_not_excluded == ['sex "male"', 'sex "female"']


def test_recent_window_takes_overpredicted_group_from_whole_period():
    """The recent window alone has too few events to show that the men's observed/expected is beyond tolerance."""
    rows = EQUAL_RATES_HOSPITAL.generate_stays(36_000, np.random.default_rng(0), 24)
    rows["score"] = expit(rows["log_odds"] + np.where(rows["sex"] == "male", 0.42, -0.12))
    result = audit_to_result(rows, EQUAL_RATES_HOSPITAL.build_study(["sex"]))
    assert get_metric_row(result, "observed_expected", "sex", "male").high < 0.8
    assert next(row.high for row in result.monitoring.recent if row.key[1:3] == ("male", "observed_expected")) > 0.8
    assert any(row.fails_gate for row in result.monitoring.recent)
    assert result.recommendation.harmed == ['sex "male"']
