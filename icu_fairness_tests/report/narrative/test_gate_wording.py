"""The first screen says what the gate established, and gives a reason only where that is established too."""

import numpy as np
import pytest
from scipy.special import expit

from icu_fairness.report.narrative.phrases import format_required_sample_size
from icu_fairness.report.narrative.summary import build_english_summary
from icu_fairness.report.page import render_page
from icu_fairness.types.result import AttributeGate
from icu_fairness_support.simulations.gate_cases import HOSPITAL, audit_to_result
from icu_fairness_support.simulations.hospitals import DiverseHospital
from icu_fairness_support.studies import get_metric_row

EXPECTED_TEXTS = {
    "no discrimination: random points": ["does not work well enough", "Do not rely on it for any patient."],
    "broken feed: a constant": ["From 2021-10 to 2021-12, the model ranks patients little better than chance. The"],
    "useless threshold: above the highest points": ["flags almost nobody at its threshold of 60."],
    "miscalibration: too extreme": ["Recalibrate it.", "Its risks are too far apart.", "--model recalibration"],
    "unscored events: a third of one race, whatever their risk": ["among them have no score, and so no alert"],
    "unscored recently: half of the women": ["in the recent months (2021-10 to 2021-12)"],
    "unscored recently: everyone": ["Do not take a missing score for a low risk."],
    "weaker ranking: the reference, in percentiles": ["It knows less about them"],
    "other pair: score coverage": ["Between other groups", "against 0 among patients whose race is b"],
}


@pytest.mark.parametrize("name", EXPECTED_TEXTS)
def test_page_states_fault(name, get_gate_case_result):
    page = render_page(get_gate_case_result(name))
    assert [text for text in EXPECTED_TEXTS[name] if text not in page] == []
    assert "Keep using it" not in page


def test_undecided_gate_states_bound_before_wait():
    result = audit_to_result(HOSPITAL.generate_stays(2_000, np.random.default_rng(0)), HOSPITAL.build_study(["sex"]))
    gap, bound = get_metric_row(result, "recall_gap", "sex", "male"), result.gates[0].max_extra_misses
    assert 0 <= bound - 100 * max(-gap.low, gap.high) < 1
    assert (
        build_english_summary(result)
        .gate_rows[0]
        .remark.startswith(
            f"No group misses more than {bound} further deaths per 100, against any other. An answer needs"
        )
    )


def test_strong_signal_from_few_events_is_named():
    hospital = DiverseHospital(race_shares=(0.93, 0.07))
    rows = hospital.generate_stays(2_000, np.random.default_rng(0), 24)
    rows["score"] = expit(rows["log_odds"] - 1.3 * (rows["race"] == "b"))
    result = audit_to_result(rows, hospital.build_study(["race"]))
    assert result.gate == "undecided"
    assert "which rests on few deaths, for: patients whose race is b." in " ".join(
        build_english_summary(result).sections["Who is harmed"]
    )


@pytest.mark.parametrize(
    ("month_count", "expected"),
    [(20, "20 months at this pace"), (60, "5 years at this pace"), (300, "waiting will bring")],
)
def test_long_wait_is_not_given_in_months(month_count, expected):
    gate = AttributeGate(attribute="sex", gate="undecided", more_deaths=500, more_months=month_count)
    assert format_required_sample_size(gate).endswith(expected)


@pytest.mark.parametrize(("state", "is_reason_given"), [("passed", True), (None, False)])
def test_correct_risks_are_given_as_reason_only_for_cleared_breaches(age_result, state, is_reason_given):
    metrics = [
        row.model_copy(update={"gate": state}) if (row.metric, row.verdict) == ("disparate_impact", "breach") else row
        for row in age_result.metrics
    ]
    remark = build_english_summary(age_result.model_copy(update={"metrics": metrics})).gate_rows[0].remark
    assert ("as they would with correct risks: where deaths are rare" in remark) == is_reason_given


@pytest.fixture(scope="module")
def age_result():
    return audit_to_result(HOSPITAL.generate_stays(30_000, np.random.default_rng(0)), HOSPITAL.build_study(["age"]))
