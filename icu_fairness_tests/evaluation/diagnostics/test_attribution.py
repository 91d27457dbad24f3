"""The attribution of failed gaps to features, on synthetic stays with a known cause."""

import numpy as np
import pytest
from lxml import html
from scipy.special import expit, logit

from icu_fairness.report.messages import fill_text_fields
from icu_fairness.report.narrative.summary import build_english_summary
from icu_fairness_support.reports import add_score_bias, audit_stays, get_element_text
from icu_fairness_support.simulations import explanations
from icu_fairness_support.simulations.hospitals import audit_simulated_rows, skip_descriptive_results
from icu_fairness_support.studies import generate_stays


def get_explanation(findings, metric):
    return next(explanation for explanation in findings.explanations if explanation.metric == metric)


@pytest.mark.parametrize(
    ("cause", "expected_description"),
    [("shifted", "their recorded pulse is lower"), ("missing", "their pulse is missing more often")],
)
def test_every_failed_gap_is_explained_with_true_cause_first(cause, expected_description):
    rows = explanations.generate_stays_with_cause(np.random.default_rng(0), cause, "pulse")
    findings = fill_text_fields(audit_simulated_rows(rows, explanations.build_explanation_study())[0])
    failed_gaps = {row.metric for row in findings.audited_metrics if row.fails_gate}
    assert failed_gaps <= {explanation.metric for explanation in findings.explanations}
    recall_explanation = get_explanation(findings, "recall_gap")
    assert recall_explanation.worse_off == "male"
    assert recall_explanation.factors[0].description == expected_description
    assert abs(recall_explanation.remains) < 0.25
    assert "height" not in {factor.feature for explanation in findings.explanations for factor in explanation.factors}


def test_bias_in_score_is_unexplained_by_features():
    result = audit_stays(add_score_bias(generate_stays(12_000)), features=["age", "severity", "ward", "sex"]).result
    assert len(result.explanations) >= 3
    for explanation in result.explanations:
        assert not explanation.factors
        assert explanation.low < 1 < explanation.high
    assert build_english_summary(result).sections["Why"] == [
        "Nothing in the records is shown to account for the gap in missed deaths.",
        "Among patients with like records, nearly all of the gap remains.",
    ]


def test_auroc_gap_is_attributed_to_uninformative_feature():
    rows = generate_stays(12_000)
    rows["severity"] = rows["severity"].mask(rows["sex"] == "M", np.random.default_rng(5).normal(size=len(rows)))
    rows["risk"] = expit(-2.1 + 1.3 * rows["severity"] + 0.02 * (rows["age"] - 60))
    audit = audit_stays(rows, features=["age", "severity", "ward"])
    factors = get_explanation(audit.result, "auroc_gap").factors
    assert [factor.description for factor in factors] == ["their severity says less about who is at risk"]
    heading = html.fromstring(audit.to_html()).get_element_by_id("why")
    assert "associations, and need not be causes" in get_element_text(heading.getnext())


def test_recent_gap_is_explained_on_recent_window():
    rows = generate_stays(40_000)
    is_biased = (rows["day"] >= "2024-10-01") & (rows["sex"] == "M")
    rows["severity"] -= 0.55 * is_biased
    rows["risk"] = expit(logit(rows["risk"]) - 0.715 * is_biased)
    with skip_descriptive_results():
        result = audit_stays(rows, features=["age", "severity"], date="day").result
    explanation = get_explanation(result, "recall_gap")
    assert explanation.side == "recent"
    assert explanation.factors[0].description == "their recorded severity is lower"


def test_report_states_that_explanations_require_features():
    audit = audit_stays(add_score_bias(generate_stays(6000)))
    assert audit.result.explanations == []
    assert "The study lists no features" in audit.to_html()


def test_feature_that_is_recorded_alike_is_not_suspected():
    """Men die more often at any severity, so those who die have a lower one."""
    rows, rng = generate_stays(20_000), np.random.default_rng(0)
    log_odds = -2.5 + 1.3 * rows["severity"]
    has_event = rng.random(len(rows)) < expit(log_odds + 1.2 * (rows["sex"] == "M"))
    rows = rows.assign(risk=expit(log_odds), outcome=np.where(has_event, "death", "home"))
    sections = build_english_summary(audit_stays(rows, features=["severity"]).result).sections
    assert sections["Why"][0].startswith("They differ in severity among stays with the same outcome")
    assert "recording" not in " ".join(sections["What to do"])
