"""The effect of switching from the audited score to another."""

import re
from functools import partial

import numpy as np
import pytest
from scipy.special import expit

from icu_fairness.report.messages import fill_text_fields
from icu_fairness.report.narrative.summary import build_english_summary
from icu_fairness_support.reports import add_score_bias
from icu_fairness_support.simulations import explanations
from icu_fairness_support.simulations.gate_cases import audit_to_result
from icu_fairness_support.simulations.hospitals import (
    DiverseHospital,
    audit_simulated_rows,
    repeat_trial,
    skip_descriptive_results,
)
from icu_fairness_support.studies import build_study, generate_stays


def audit_two_scores(rows, first_threshold=0.2, audited="first"):
    """Audit the scores "first" and "second", which are the columns risk and v2."""
    scores = {"first": {"column": "risk", "threshold": first_threshold}, "second": {"column": "v2", "threshold": 0.2}}
    study = build_study(
        cohort={"features": None, "date": "day"}, scores=scores, audit={"model": audited, "min_cell": 0}
    )
    with skip_descriptive_results():
        return fill_text_fields(audit_simulated_rows(rows, study)[0])


@pytest.fixture(scope="module")
def rows():
    """The second score is biased against men, and is missing for a third of the stays."""
    rows = generate_stays(9000)
    return rows.assign(v2=add_score_bias(rows)["risk"].mask(rows.index % 3 == 0))


@pytest.fixture(scope="module")
def first_audited(rows):
    return audit_two_scores(rows)


@pytest.fixture(scope="module")
def second_audited(rows):
    return audit_two_scores(rows, audited="second")


def test_each_score_gets_same_gate_as_if_audited(first_audited, second_audited):
    gates = [(review.model, review.gate) for review in first_audited.scores]
    assert gates == [("first", first_audited.gate), ("second", "failed")]
    assert first_audited.gate != "failed"
    assert first_audited.scores[1].gates == second_audited.gates


def test_switching_to_biased_score_harms_only_affected_sex(first_audited):
    review = first_audited.scores[1]
    assert review.switching == "harms"
    assert 'sex "male"' in review.harms
    assert 'sex "female"' not in review.harms


def test_switching_names_group_that_loses_caught_events_although_net_benefit_rises():
    hospital, rng = DiverseHospital(race_shares=(0.88, 0.12)), np.random.default_rng(0)
    rows = hospital.generate_stays(20_000, rng, 1)
    rows["score"] = expit(rows["log_odds"] + rng.normal(size=len(rows)))
    rows["next"] = expit(rows["log_odds"] - (rows["race"] == "b"))
    result = audit_to_result(
        rows, hospital.build_study(["race"], scores={"next": {"column": "next", "threshold": 0.2}})
    )
    review, text = result.scores[1], " ".join(build_english_summary(result).secondary_sections["Other scores"])
    assert (review.catches_fewer, review.harmed) == (['race "b"'], ['race "b"'])
    assert re.search(r"In 1,000 stays of patients whose race is b, it catches \d+ fewer deaths", text)
    assert "not shown to harm" not in text


def test_switching_from_biased_score_helps(second_audited):
    assert second_audited.scores[1].switching == "helps"


def test_comparison_uses_stays_with_both_scores(rows, first_audited):
    overlap = rows.dropna(subset="v2")
    flag_changes = (overlap["v2"] >= 0.2).astype(int) - (overlap["risk"] >= 0.2)
    expected = 1000 * flag_changes[overlap["outcome"] == "death"].sum() / len(overlap)
    key = ("second", "all", "deaths_caught_per_1000", False)
    (change,) = (row for row in first_audited.comparisons if (row.model, row.group, row.metric, row.equal_load) == key)
    assert first_audited.scores[1].stays == len(overlap)
    assert change.value == pytest.approx(expected)


def test_different_threshold_has_no_effect_at_equal_load(rows):
    review = audit_two_scores(rows.assign(v2=rows["risk"]), first_threshold=0.6).scores[1]
    assert review.switching != "no_difference"
    assert review.helps_at_equal_load == review.harms_at_equal_load == []


def test_scores_without_common_stays_are_not_compared():
    rows = generate_stays(3000)
    review = audit_two_scores(rows.assign(risk=rows["risk"][:2000], v2=rows["risk"][2000:])).scores[1]
    assert (review.gate, review.switching, review.stays) == ("undecided", None, 0)


@pytest.mark.slow
def test_equivalent_scores_are_rarely_reported_as_different():
    assert sum(repeat_trial(partial(explanations.is_reported_as_different, count=3000), 40)) <= 4


@pytest.mark.slow
def test_switching_to_score_with_less_noise_helps():
    assert explanations.compare_scores(np.random.default_rng(0), second_noise=0).switching == "helps"
