"""Where a flag burdens the patient, the group with more false alerts is the one that is served worse."""

import re

import numpy as np
import pytest
from lxml import html
from scipy.special import expit

from icu_fairness.report.narrative.summary import build_english_summary
from icu_fairness.report.page import render_page
from icu_fairness_support.reports import get_element_text
from icu_fairness_support.simulations.advice import HOSPITAL, build_advice_study, generate_biased_stays
from icu_fairness_support.simulations.gate_cases import audit_to_result
from icu_fairness_support.simulations.hospitals import audit_simulated_rows
from icu_fairness_support.studies import get_metric_row, merge_settings


def build_study(attributes=("sex",), methods=(), **sections):
    study = build_advice_study(attributes, intervention="punitive", methods=methods)
    return type(study).model_validate(merge_settings(study.model_dump(exclude_none=True), sections))


def generate_rows(male_bias, stay_count=6_000):
    return generate_biased_stays(lambda rows: male_bias * (rows["sex"] == "male"), stay_count, np.random.default_rng(0))


@pytest.fixture(scope="module")
def overstated_result():
    study = build_study(methods=["group_recalibration"], cohort={"event": {"name": "no-show", "plural": "no-shows"}})
    return audit_to_result(generate_rows(1.2), study)


@pytest.mark.parametrize(("male_bias", "expected_group"), [(1.2, "male"), (-1.2, "female")])
def test_every_failed_gap_names_group_with_more_false_alerts(male_bias, expected_group):
    result = audit_to_result(generate_rows(male_bias), build_study())
    failures = {row.metric: row.worse_off for row in result.audited_metrics if row.fails_gate}
    assert failures == dict.fromkeys(
        ["false_positive_rate_gap", "disparate_impact", "observed_expected_ratio"], expected_group
    )
    assert result.recommendation.harmed == [f'sex "{expected_group}"']


def test_false_alert_gap_is_difference_of_false_positive_rates(overstated_result):
    rows = generate_rows(1.2).query("died == '0'")
    rates = (rows["score"] >= 0.2).groupby(rows["sex"]).mean()
    gap = get_metric_row(overstated_result, "false_positive_rate_gap", "sex", "male")
    assert gap.value == pytest.approx(rates["male"] - rates["female"], abs=1e-4)


def test_first_screen_speaks_of_false_alerts(overstated_result):
    text = get_element_text(html.fromstring(render_page(overstated_result)).find(".//header"))
    assert re.search(r"Men\. The model wrongly flags [\d.]+ of 100 stays without no-show among them", text)
    assert "False alerts among stays without no-show, by group" in text
    assert not re.search("miss|levels down|understate", text)


def test_fix_that_removes_false_alerts_is_recommended(overstated_result):
    assert overstated_result.recommendation.advice == "adopt"


def test_fix_that_only_adds_false_alerts_to_other_group_is_rejected():
    result = audit_to_result(generate_rows(-1.2), build_study(methods=["multicalibration"]))
    assert (result.recommendation.advice, result.reviews[0].levels_down) == ("do_not_rely", True)


@pytest.mark.parametrize(("is_strict", "expected_gate"), [(False, "passed"), (True, "failed")])
def test_false_alerts_that_event_rates_cause_are_excused_unless_strict(is_strict, expected_gate):
    result = audit_to_result(generate_rows(0, 40_000), build_study(["age"], groups={"age": {"strict": is_strict}}))
    gap = get_metric_row(result, "false_positive_rate_gap", "age", "75+")
    assert (gap.verdict, gap.worse_off, result.gate) == ("breach", "75+", expected_gate)
    assert is_strict or "there are more false alerts" in build_english_summary(result).gate_rows[0].remark


def test_subgroup_search_finds_overstated_risks():
    rng = np.random.default_rng(0)
    rows = HOSPITAL.generate_stays(8_000, rng).assign(ward=rng.choice(["north", "south", "east"], 8_000))
    rows["score"] = expit(rows["log_odds"] + rows["ward"].map({"north": 1.2, "south": -1.2, "east": 0}))
    findings, _ = audit_simulated_rows(rows, build_study(cohort={"features": ["ward"]}))
    assert [subgroup.conditions_codes[0].parameters["label"] for subgroup in findings.subgroups] == ["north"]


def test_other_score_names_group_that_gains_false_alerts():
    rows = generate_rows(1.2).assign(old=lambda rows: expit(rows["log_odds"]))
    result = audit_to_result(
        rows, build_study(scores={"old": {"column": "old", "threshold": 0.2}}, audit={"model": "old"})
    )
    assert result.scores[1].more_false_alerts == ["all stays", 'sex "male"']
