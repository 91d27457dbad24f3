"""The state of a breach from one audit to the next."""

import numpy as np
import pytest

from icu_fairness.pipeline.privacy_curve import PrivacyCurve
from icu_fairness.pipeline.publishing import build_result
from icu_fairness.pipeline.staleness import build_provenance
from icu_fairness.report.narrative.summary import build_english_summary
from icu_fairness.study import Study
from icu_fairness.types.messages import Code
from icu_fairness.types.result import GapKey
from icu_fairness_support.reports import add_score_bias
from icu_fairness_support.simulations import hospitals
from icu_fairness_support.studies import BASE_SETTINGS, SCORE_ONLY, generate_stays, merge_settings

UNBIASED_STAYS = generate_stays(8000)
BIASED_STAYS = add_score_bias(UNBIASED_STAYS)
SETTINGS = merge_settings(BASE_SETTINGS, SCORE_ONLY | {"groups": {"age": None}})


def compute_findings(rows, **changes):
    """Return the findings and the study. They do not depend on the previous audit, so tests can reuse them."""
    study = Study.model_validate(merge_settings(SETTINGS, changes))
    with hospitals.skip_descriptive_results():
        findings, _ = hospitals.audit_simulated_rows(rows, study)
    return findings, study


def build_next_result(findings_and_study, previous=None):
    findings, study = findings_and_study
    return build_result(findings, PrivacyCurve(), build_provenance(study, "data", {}), study, previous)


def run_audit(rows, previous=None, **changes):
    return build_next_result(compute_findings(rows, **changes), previous)


def get_recall_gap_change(result):
    return next((change for change in result.changes if change.key == GapKey("sex", "male", "recall_gap")), None)


def drop_all_but_two_male_events(rows):
    return rows.drop(rows.index[(rows["sex"] == "M") & (rows["outcome"] == "death")][2:])


@pytest.fixture(scope="module")
def biased_findings():
    return compute_findings(BIASED_STAYS)


@pytest.fixture(scope="module")
def breached_result(biased_findings):
    return build_next_result(biased_findings)


@pytest.fixture(scope="module")
def dated_findings():
    """By row count, the findings on 50 months of 400 stays each. Only rows 18,000 to 19,200 are biased."""
    rows = generate_stays(20_000)
    rows["day"] = (np.datetime64("2020-01") + rows.index.to_numpy() // 400).astype("datetime64[s]")
    rows = add_score_bias(rows, (rows.index >= 18_000) & (rows.index < 19_200), divisor=20)
    return {
        row_count: compute_findings(rows[:row_count], cohort={"date": "day"}) for row_count in (18_000, 19_200, 20_000)
    }


def test_reversed_gap_is_new_breach(breached_result):
    rows = UNBIASED_STAYS.assign(risk=UNBIASED_STAYS["risk"].mask(UNBIASED_STAYS["sex"] == "F", lambda risk: risk / 4))
    result = run_audit(rows, breached_result)
    change = get_recall_gap_change(result)
    assert (change.state, change.worse_off) == ("new", "female")
    assert build_english_summary(result).change_summary.endswith("as at the last audit. Newly harmed: women.")


def test_first_screen_gives_previous_answer(breached_result):
    summary = build_english_summary(run_audit(UNBIASED_STAYS[:1000], breached_result))
    assert summary.change_summary == "At the last audit, the answer was: failed."


def test_new_breach_names_disadvantaged_group(breached_result):
    assert get_recall_gap_change(breached_result).worse_off == "male"


def test_breach_is_resolved_only_by_verdict_within_tolerance(breached_result):
    results = [breached_result]
    unbiased_samples = [UNBIASED_STAYS[:row_count] for row_count in (1000, 1100, 8000, 7900)]
    for rows in (BIASED_STAYS[:7000], *unbiased_samples):
        results.append(run_audit(rows, results[-1]))
    states = [change and change.state for change in map(get_recall_gap_change, results)]
    assert states == ["new", "persisting", "unsettled", "unsettled", "resolved", None]
    assert results[1].study_edits == []


@pytest.mark.parametrize(
    ("rows", "changes", "expected_code"),
    [
        (BIASED_STAYS, {"tolerances": {"recall_gap": 0.9}}, Code.TOLERANCE_WIDENED),
        (BIASED_STAYS, {"groups": {"sex": {"values": {"male": None, "men": ["M"]}}}}, Code.GROUP_RENAMED),
        (BIASED_STAYS[BIASED_STAYS["sex"] == "F"], {}, Code.GROUP_REMOVED),
        (drop_all_but_two_male_events(UNBIASED_STAYS), {}, Code.GROUP_WITHHELD),
        (UNBIASED_STAYS, {"groups": {"sex": {"reference": "male"}}}, Code.REFERENCE_CHANGED),
        (UNBIASED_STAYS, {"cohort": {"sql": "from stays where patient != 'zqpatient'"}}, Code.REDEFINED),
    ],
)
def test_breach_that_disappears_with_changed_definition_is_not_comparable(
    breached_result, rows, changes, expected_code
):
    result = run_audit(rows, breached_result, **changes)
    change = get_recall_gap_change(result)
    assert (change.state, change.reason_code.code) == ("not_comparable", expected_code)
    assert f"because {change.reason}" in " ".join(build_english_summary(result).changes)
    assert "zqpatient" not in result.model_dump_json()


def test_change_of_default_reference_does_not_resolve_breach():
    changes = {"groups": {"sex": {"values": None, "reference": None}}}
    rows = BIASED_STAYS
    first_result = run_audit(rows[(rows["sex"] == "F") | (rows.index < 6000)], **changes)
    second_result = run_audit(rows[(rows["sex"] == "M") | (rows.index < 6000)], first_result, **changes)
    change = next(change for change in second_result.changes if change.group == "m")
    assert change.reason == 'the reference changed from "f" to "m"'
    assert second_result.study_edits == []


def test_whole_period_verdict_does_not_resolve_recent_breach(dated_findings):
    first_result = build_next_result(dated_findings[19_200])
    assert get_recall_gap_change(first_result).recent_only
    assert get_recall_gap_change(build_next_result(dated_findings[20_000], first_result)).state == "unsettled"


def test_recent_breach_stays_open_while_its_months_are_omitted(dated_findings):
    results = [None]
    for row_count in (19_200, 18_000, 18_000, 19_200):
        results.append(build_next_result(dated_findings[row_count], results[-1]))
    _, *truncated_changes, restored_change = map(get_recall_gap_change, results[1:])
    expected_reason = "the data now ends in 2023-09, and then it ended in 2023-12"
    assert [change.reason for change in truncated_changes] == [expected_reason] * 2
    assert restored_change.state == "persisting"


def test_breach_stays_open_through_partial_deliveries(breached_result, biased_findings):
    partial_findings = compute_findings(BIASED_STAYS[:100])
    partial_result = build_next_result(partial_findings, build_next_result(partial_findings, breached_result))
    assert get_recall_gap_change(partial_result).state == "not_comparable"
    assert get_recall_gap_change(build_next_result(biased_findings, partial_result)).state == "persisting"


def test_study_edits_are_listed_without_labels(breached_result):
    changes = {"tolerances": {"recall_gap": 0.15}, "groups": {"sex": {"values": {"male": ["M", "zq"]}}}}
    result = run_audit(BIASED_STAYS, breached_result, **changes)
    assert build_english_summary(result).changes[-1] == (
        "These keys of study.toml changed: groups.sex.values.male; tolerances.recall_gap from 0.1 to 0.15."
    )
    assert "zq" not in result.model_dump_json()
