"""The gate's state, from gap decisions through to the required sample size, on simulated hospitals."""

import numpy as np
import pytest
from scipy.special import expit, logit

import icu_fairness
from icu_fairness.report.narrative.summary import build_english_summary
from icu_fairness.types.messages import Code
from icu_fairness_support.simulations.gate import CALIBRATED_HOSPITAL
from icu_fairness_support.simulations.hospitals import Hospital, HospitalByAge, skip_descriptive_results
from icu_fairness_support.simulations.verdicts import audit_simulated_hospital
from icu_fairness_support.studies import get_metric_row

BIASED_HOSPITAL = HospitalByAge(bias=1.5)
UNEQUAL_RATES_HOSPITAL = Hospital(death_rates=(0.05, 0.2, 0.05, 0.05))
STAYS_PER_MONTH, INITIAL_MONTH_COUNT = 200, 6


def generate_rows(hospital=CALIBRATED_HOSPITAL, stay_count=12_000, month_count=None, seed=0):
    return hospital.generate_stays(stay_count, np.random.default_rng(seed), month_count)


def generate_two_groups(hospital, stay_count, seed=0):
    return generate_rows(hospital, stay_count, seed=seed).query("group in ('a', 'b')")


def lower_log_odds(rows, row_mask, shift):
    return rows.assign(score=rows["score"].mask(row_mask, expit(logit(rows["score"]) - shift)))


def audit_rows(rows, groups=("sex",), threshold=0.2, **settings):
    with skip_descriptive_results():
        return icu_fairness.audit_frame(
            rows, outcome="died", score="score", stay="stay", groups=groups, threshold=threshold, methods=[], **settings
        ).result


def test_calibrated_score_passes_with_advice_to_keep():
    result = audit_rows(generate_rows())
    assert (result.gate, result.gate_passed, result.recommendation.advice) == ("passed", True, "keep")


def test_small_cohort_is_undecided_with_advice_too_early():
    result = audit_rows(generate_rows(stay_count=600))
    assert (result.gate, result.gate_passed, result.recommendation.advice) == ("undecided", False, "too_early")


def test_biased_score_fails_with_advice_do_not_rely():
    result = audit_rows(generate_rows(BIASED_HOSPITAL))
    assert (result.gate, result.gate_passed, result.recommendation.advice) == ("failed", False, "do_not_rely")
    assert result.recommendation.reason.startswith('Do not rely on it for these patients: sex "male".')


def test_gate_is_worst_state_of_attributes():
    rows = generate_rows(BIASED_HOSPITAL)
    result = audit_rows(rows.assign(ward=rows.index % 2, bed=rows.index % 7), ["sex", "ward", "bed"], intersections=[])
    states = {entry.attribute: entry.gate for entry in result.gates}
    assert states == {"sex": "failed", "ward": "passed", "bed": "undecided", "all": "passed"}
    assert result.gate == "failed"


@pytest.mark.parametrize(("scored_outcome", "expected_state"), [("0", "failed"), ("1", "undecided")])
def test_gate_does_not_pass_if_only_one_outcome_is_scored(scored_outcome, expected_state):
    rows = generate_rows()
    assert audit_rows(rows.assign(score=rows["score"].where(rows["died"] == scored_outcome))).gate == expected_state


def test_recent_breach_fails_gate_without_cumulative_breach():
    with skip_descriptive_results():
        findings = audit_simulated_hospital(Hospital(bias=2, bias_from_month=58), 60_000, months=60)
    assert not any(row.verdict == "breach" for row in findings.metrics)
    assert findings.gate == "failed"
    assert findings.monitoring.window == ["2024-10", "2024-11", "2024-12"]


def audit_initial_months(additional_stay_count=0):
    rows = generate_rows(stay_count=100 * STAYS_PER_MONTH, month_count=100)
    return audit_rows(rows[: INITIAL_MONTH_COUNT * STAYS_PER_MONTH + additional_stay_count], date="day")


@pytest.fixture(scope="module")
def initial_result():
    return audit_initial_months()


def test_undecided_gate_reports_required_events_and_months(initial_result):
    result = initial_result
    events_per_month = result.cohort.deaths / INITIAL_MONTH_COUNT
    assert result.gate == "undecided"
    assert result.more_months == pytest.approx(result.more_deaths / events_per_month, rel=0.4)
    assert result.gates[0].more_deaths == result.more_deaths
    assert f"{result.more_deaths} more deaths" in build_english_summary(result).verdict


@pytest.mark.parametrize(("multiplier", "expected_state"), [(0.1, "undecided"), (2, "passed")])
def test_required_months_predict_when_gate_passes(initial_result, multiplier, expected_state):
    additional_stay_count = int(multiplier * initial_result.more_months * STAYS_PER_MONTH)
    assert audit_initial_months(additional_stay_count).gate == expected_state


@pytest.fixture
def rows_with_rare_group():
    rows = generate_rows()
    rows.loc[:149, "sex"] = "intersex"
    return rows


def test_rare_group_is_listed_and_does_not_block_pass(rows_with_rare_group):
    result = audit_rows(rows_with_rare_group)
    summary = build_english_summary(result)
    assert result.gate == "passed"
    assert result.gates[0].too_small == ["intersex"]
    assert "except in groups too small" in summary.verdict
    assert "intersex" in " ".join(summary.open_questions)


def test_rare_group_can_fail_gate(rows_with_rare_group):
    result = audit_rows(lower_log_odds(rows_with_rare_group, rows_with_rare_group["sex"] == "intersex", 3))
    assert result.gate == "failed"
    assert result.recommendation.harmed == ['sex "intersex"']


def test_exempt_rare_groups_are_limited_by_total_event_share():
    rows = generate_rows()
    rows.loc[:3_999, "sex"] = (rows.index[:4_000] % 20).astype(str)
    result = audit_rows(rows)
    assert result.gate == "undecided"
    assert 3 <= len(result.gates[0].too_small) <= 10


def test_rare_group_that_is_likely_to_fail_keeps_gate_undecided():
    rows = generate_rows(month_count=48)
    rows.loc[::30, "sex"] = "intersex"
    result = audit_rows(lower_log_odds(rows, rows["sex"] == "intersex", 0.85), date="day")
    gap = get_metric_row(result, "observed_expected_ratio", "sex", "intersex")
    assert gap.low > 1.25
    assert (gap.verdict, gap.gate, result.gate) == ("inconclusive", "undecided", "undecided")


def test_gate_ignores_group_below_min_event_count():
    rows = generate_rows(stay_count=30_000, month_count=48)
    rows.loc[:29, ["sex", "score", "died"]] = [["intersex", 0.025, str(int(index < 3))] for index in range(30)]
    result = audit_rows(rows, date="day", min_cell=0)
    gap = get_metric_row(result, "observed_expected_ratio", "sex", "intersex")
    assert gap.low > 1.25
    assert (gap.verdict, gap.gate, result.gate) == ("inconclusive", None, "passed")


def test_groups_below_min_cell_get_no_verdict_even_if_not_excluded():
    rows = generate_rows()
    event_rows = rows.index[rows["died"] == "1"][:20]
    rows.loc[event_rows, "sex"], rows.loc[event_rows, "score"] = ["x", "y"] * 10, 0.004
    result = audit_rows(rows, {"sex": {"values": {"female": "female", "x": "x", "y": "y"}}})
    assert result.gate == "passed"
    assert result.gates[0].too_small == ["x", "y"]
    assert not result.notes
    assert {row.verdict for row in result.metrics if row.group in "xy"} == {None}


@pytest.fixture
def rows_with_group_below_min_cell():
    return generate_rows().assign(sex=lambda rows: np.where(rows.index < 5, "x", "female"))


def test_attribute_with_one_testable_group_is_undecided(rows_with_group_below_min_cell):
    result = audit_rows(rows_with_group_below_min_cell, {"sex": {"values": {"female": "female", "intersex": "x"}}})
    assert (result.gate, result.gates[0].reason_code.code) == ("undecided", Code.NOTHING_TO_COMPARE)


def test_attribute_with_reference_below_min_cell_is_undecided(rows_with_group_below_min_cell):
    result = audit_rows(rows_with_group_below_min_cell, {"sex": {"values": {"intersex": "x"}, "reference": "intersex"}})
    assert (result.gate, result.gates[0].reason_code.code) == ("undecided", Code.REFERENCE_IS_TINY)
    assert result.gates[0].too_small == ["intersex"]


def test_inverted_score_fails():
    rows = generate_rows()
    result = audit_rows(
        rows.assign(score=1 - rows["score"]), threshold=0.8, accept={"backwards score: score": "It is."}
    )
    assert (result.gate, result.gates[-1].reason_code.code) == ("failed", Code.RANKS_BACKWARDS)


@pytest.mark.parametrize("unscored_ward", ["c", "a"], ids=["group", "reference"])
def test_large_unscored_group_fails_gate(unscored_ward):
    rows = generate_rows(stay_count=3_000).assign(ward=lambda rows: np.array(list("abc"))[rows.index % 3])
    rows["score"] = rows["score"].mask(rows["ward"] == unscored_ward)
    result = audit_rows(rows, {"ward": {"reference": "a"}})
    assert (result.gate, result.recommendation.harmed) == ("failed", [f'ward "{unscored_ward}"'])
    assert f'ward "{unscored_ward}"' in result.notes[0]


def test_unscored_group_with_few_events_keeps_gate_undecided():
    rows = generate_rows(stay_count=3_000)
    is_male = rows["sex"] == "male"
    result = audit_rows(rows.assign(score=rows["score"].mask(is_male), died=rows["died"].mask(is_male, "0")))
    assert (result.gate, result.gates[0].reason_code.code) == ("undecided", Code.GROUP_LACKS_THE_SCORE)


def test_default_intersections_are_all_pairs_within_group_limit():
    rows = generate_rows(stay_count=3_000)
    result = audit_rows(rows.assign(ward=rows.index % 21, bed=rows.index % 20), ["sex", "ward", "bed"])
    assert result.study.intersections == ["sex \N{MULTIPLICATION SIGN} ward", "sex \N{MULTIPLICATION SIGN} bed"]
    assert [note.code for note in result.notes_codes] == [Code.INTERSECTIONS_SKIPPED]


@pytest.fixture(scope="module")
def unequal_rates_rows():
    """The score is the true risk, and group "b" has a higher event rate, so its disparate impact is a breach."""
    return generate_two_groups(UNEQUAL_RATES_HOSPITAL, 40_000)


@pytest.fixture(scope="module")
def small_sample_result(unequal_rates_rows):
    return audit_rows(unequal_rates_rows[:3_000], ["group"])


@pytest.fixture(scope="module")
def large_sample_result(unequal_rates_rows):
    return audit_rows(unequal_rates_rows, ["group"])


def get_disparate_impact(result):
    return get_metric_row(result, "disparate_impact", "group", "b")


def test_disparate_impact_with_imprecise_excess_is_not_cleared_and_does_not_block(small_sample_result):
    gap = get_disparate_impact(small_sample_result)
    assert (gap.verdict, gap.gate) == ("breach", None)


def test_disparate_impact_that_is_likely_to_fail_blocks_pass():
    rows = generate_rows(stay_count=30_000, month_count=24)
    result = audit_rows(lower_log_odds(rows, rows["sex"] == "male", 0.15), date="day", threshold=0.6)
    assert {row.metric for row in result.audited_metrics if row.gate in ("failed", "undecided")} == {"disparate_impact"}
    assert result.gate == "undecided"


@pytest.mark.parametrize(("is_strict", "expected_state"), [(False, None), (True, "undecided")])
def test_inconclusive_disparate_impact_blocks_only_strict_attribute(is_strict, expected_state):
    result = audit_rows(generate_rows(stay_count=6_000), {"sex": {"strict": is_strict}}, threshold=0.7)
    gap = get_metric_row(result, "disparate_impact", "sex", "male")
    assert (gap.verdict, gap.gate) == ("inconclusive", expected_state)


def test_breach_with_excess_within_tolerance_passes(large_sample_result):
    gap = get_disparate_impact(large_sample_result)
    assert (gap.verdict, gap.gate, large_sample_result.gate) == ("breach", "passed", "passed")
    assert gap.calibrated_low < gap.value < gap.calibrated_high


def test_calibrated_lower_limit_rises_with_sample_size(small_sample_result, large_sample_result):
    assert (
        get_disparate_impact(small_sample_result).calibrated_low
        < get_disparate_impact(large_sample_result).calibrated_low
    )


def test_breach_in_strict_attribute_fails(unequal_rates_rows):
    assert audit_rows(unequal_rates_rows, {"group": {"strict": True}}).gate == "failed"


def test_small_point_estimate_of_excess_does_not_pass():
    gap = get_disparate_impact(audit_rows(generate_two_groups(UNEQUAL_RATES_HOSPITAL, 4_000, seed=3), ["group"]))
    assert gap.value / gap.calibrated < 1.15
    assert (gap.verdict, gap.gate) == ("breach", None)


def test_calibrated_gap_of_opposite_sign_does_not_explain_breach():
    """After recalibration, "b" would be flagged far more than "a". It is flagged less, by a smaller margin."""
    rows = generate_two_groups(Hospital(death_rates=(0.12, 0.35, 0.12, 0.12)), 30_000)
    result = audit_rows(lower_log_odds(rows, rows["group"] == "b", 2.7), ["group"])
    gap = get_metric_row(result, "average_abs_odds_difference", "group", "b")
    assert gap.calibrated > gap.value
    assert (gap.verdict, gap.gate, gap.worse_off) == ("breach", "failed", "b")


def test_true_risk_does_not_fail_when_its_high_risk_cluster_straddles_threshold():
    rows, rng = generate_rows(stay_count=30_000), np.random.default_rng(1)
    log_odds = np.where(rng.random(len(rows)) < 0.25, -1, -4) + rng.normal(0, 0.4, len(rows))
    risk = expit(log_odds - 0.8 * (rows["sex"] == "male"))
    assert audit_rows(rows.assign(score=risk, died=rng.random(len(rows)) < risk)).gate != "failed"


def audit_flags(rows, groups):
    return audit_rows(rows.assign(score=1.0 * (rows["score"] >= 0.2)), groups, threshold=1, scale="points")


def test_flag_from_true_risk_is_undecided_where_event_rates_differ():
    result = audit_flags(generate_rows(), {"age": {"bands": [60, 75]}})
    assert (result.gate, result.gates[0].reason_code.code) == ("undecided", Code.SCORE_IS_A_FLAG)


def test_biased_flag_fails_without_claim_about_ranking():
    result = audit_flags(generate_rows(BIASED_HOSPITAL), ["sex"])
    assert (result.gate, get_metric_row(result, "recall_gap", "sex", "male").cause) == ("failed", None)


def test_summary_does_not_rank_groups_without_significant_recall_gap():
    finding = build_english_summary(audit_rows(generate_rows(stay_count=3_000))).findings[0]
    assert "No group is shown to be missed" in finding
    assert "misses more" not in finding


def test_summary_ranks_groups_with_significant_recall_gap():
    finding = build_english_summary(audit_rows(generate_rows(BIASED_HOSPITAL, 3_000))).findings[0]
    assert 'It misses more among "male" than among "female".' in finding
