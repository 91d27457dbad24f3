"""The summary's sections on who is harmed and what to do."""

import re

import pytest

from icu_fairness.report.narrative.summary import build_english_summary
from icu_fairness_support.reports import add_score_bias, audit_stays
from icu_fairness_support.studies import generate_stays


def build_sections(audit):
    return build_english_summary(audit.result).sections


@pytest.fixture(scope="module")
def mildly_biased_audit():
    """An undecided audit with a mild bias against men, and an attribute, `unit`, that has a small group."""
    rows = generate_stays(2500).assign(unit=["small", *["large"] * 9] * 250)
    audit = audit_stays(add_score_bias(rows, divisor=1.3), ["sex", "unit"])
    assert audit.gate == "undecided"
    return audit


def test_undecided_summary_names_worse_off_group(mildly_biased_audit):
    assert "Watch most closely: men" in " ".join(build_sections(mildly_biased_audit)["Who is harmed"])


def test_undecided_summary_gives_largest_required_sample_size(mildly_biased_audit):
    result = mildly_biased_audit.result
    required_event_count = next(gate.more_deaths for gate in result.gates if gate.attribute == "unit")
    assert result.more_deaths < required_event_count
    text = " ".join(build_sections(mildly_biased_audit)["What to do"])
    assert f"An answer for unit needs about {required_event_count:,} more deaths" in text


def test_undecided_summary_without_worse_off_group_lists_undecided_groups(undecided_audit):
    assert "Not yet cleared: women." in " ".join(build_sections(undecided_audit)["Who is harmed"])


@pytest.fixture(scope="module")
def harmed_reference_result():
    rows = generate_stays(9_000)
    biased_rows = add_score_bias(rows.assign(sex="M"), rows["ward"] != "south")
    return audit_stays(biased_rows, {"ward": {"reference": "north"}}).result


def test_summary_names_group_that_is_harmed_against_another_than_reference(harmed_reference_result):
    harm_text = " ".join(build_english_summary(harmed_reference_result).sections["Who is harmed"])
    assert re.search(
        r"Patients whose ward is east\. The model misses .*? among patients whose ward is south", harm_text
    )


@pytest.fixture(scope="module")
def overpredicted_result():
    """Men's risks are too high, and women's are right."""
    rows = generate_stays(8_000)
    inflated_risk = (3 * rows["risk"] / (1 + 2 * rows["risk"])).where(rows["sex"] == "M", rows["risk"])
    return audit_stays(rows.assign(risk=inflated_risk), methods=["group_recalibration"]).result


def test_overpredicted_group_is_the_finding(overpredicted_result):
    summary = build_english_summary(overpredicted_result)
    assert overpredicted_result.recommendation.harmed == ['sex "m"']
    assert summary.conclusion.startswith("Failed: this model overstates the risk of men.")
    assert summary.gate_rows[0].remark == "Risks too high: men."
    assert summary.sections["Who is harmed"][0].startswith(
        "Men. Their risks are too high, so they get too many alerts."
    )
    assert "Until then, do not rely on the model for men." in summary.sections["What to do"]


def test_loss_stands_beside_recommended_fix(overpredicted_result):
    text = " ".join(build_english_summary(overpredicted_result).sections["What the fix gains and costs"])
    assert "It only levels down" in text
    assert re.search(r"In 1,000 stays of men, it catches \d+ fewer deaths", text)


def test_fix_that_reads_protected_attribute_needs_review(overpredicted_result):
    assert "legal and ethical review" in " ".join(build_english_summary(overpredicted_result).sections["What to do"])
