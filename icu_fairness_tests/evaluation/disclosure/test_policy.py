"""Small cell suppression and rounding."""

import pytest

from icu_fairness.evaluation.disclosure.policy import DisclosurePolicy
from icu_fairness_support.simulations import disclosure
from icu_fairness_support.simulations.verdicts import audit_simulated_hospital
from icu_fairness_support.studies import get_metric_row

POLICY = DisclosurePolicy(min_cell=11)


@pytest.mark.parametrize(("count", "expected"), [(0, 0), (1, None), (10, None), (11, 10), (13, 15), (131, 130)])
def test_small_count_is_suppressed_and_other_count_is_rounded(count, expected):
    assert POLICY.suppress_or_round_count(count) == expected


def test_min_cell_0_publishes_exact_count():
    assert DisclosurePolicy(min_cell=0).suppress_or_round_count(3) == 3


@pytest.mark.parametrize(
    ("numerator", "denominator", "expected"), [(7, 13, 0.54), (77, 139, 0.554), (1000, 1781, 0.5615)]
)
def test_rate_is_rounded_to_step_of_at_most_one_stay(numerator, denominator, expected):
    assert POLICY.round_rate(numerator / denominator, denominator) == expected


@pytest.mark.slow
def test_rounding_preserves_true_positive_counts_and_gap_signs():
    max_error_in_events, sign_change_count, gap_count = disclosure.simulate_small_audits(8)
    assert 0 < max_error_in_events <= 0.5
    assert sign_change_count == 0
    assert gap_count > 100


@pytest.fixture(scope="module")
def few_events_findings():
    """The group "few" has 10 events and 300 non-events, and none of its stays is flagged."""

    def add_group(rows):
        group_rows = rows.index[rows["died"] == "1"][:10].union(rows.index[rows["died"] == "0"][:300])
        rows.loc[group_rows, ["group", "score"]] = ["few", 0.001]
        return rows

    return audit_simulated_hospital(change=add_group, audit={"min_cell": 11, "methods": ["group_recalibration"]})


def test_group_with_few_events_has_only_outcome_independent_metrics(few_events_findings):
    metric_rows = [row for row in few_events_findings.audited_metrics if row.group == "few"]
    expected = {"stays": 310, "flag_rate": 0, "alerts_per_100": 0, "disparate_impact": 0}
    assert {row.metric: row.value for row in metric_rows if not row.withheld} == expected
    assert {(row.value, row.low, row.high) for row in metric_rows if row.withheld} == {(None, None, None)}
    assert {(row.calibrated, row.more_deaths) for row in metric_rows} == {(None, None)}


def test_group_with_few_events_has_suppressed_comparisons(few_events_findings):
    comparisons = [row for row in few_events_findings.comparisons if row.group == "few"]
    assert {(row.withheld, row.value, row.low, row.high) for row in comparisons} == {(True, None, None, None)}


def test_breach_is_only_verdict_published_for_suppressed_gap(few_events_findings):
    assert get_metric_row(few_events_findings, "observed_expected_ratio", "group", "few").verdict == "breach"
    assert get_metric_row(few_events_findings, "auroc_gap", "group", "few").verdict in (None, "breach")
    assert few_events_findings.gate == "failed"


def test_group_with_few_events_has_size_but_no_event_count(few_events_findings):
    profile = next(row for row in few_events_findings.population if row.group == "few")
    assert (profile.stays, profile.deaths, profile.death_rate) == (310, None, None)


def test_group_with_few_events_has_no_calibration_curve(few_events_findings):
    assert not any(point.group == "few" for point in few_events_findings.calibration_curve)


def test_gaps_against_reference_with_few_events_are_suppressed():
    """A gap and the other group's metric would together disclose the reference group's metric."""

    def limit_reference_to_8_events(rows):
        return rows.drop(rows.index[(rows["group"] == "a") & (rows["died"] == "1")][8:])

    findings = audit_simulated_hospital(change=limit_reference_to_8_events, audit={"min_cell": 11})
    gaps = {gap.name: get_metric_row(findings, gap.name, "group", "b") for gap in findings.definitions if gap.is_gap}
    assert get_metric_row(findings, "recall", "group", "b").value
    assert gaps.pop("disparate_impact").value
    assert len(gaps) == 5
    for gap in gaps.values():
        assert (gap.withheld, gap.value, gap.low, gap.high, gap.calibrated) == (True, None, None, None, None)


def test_rounding_keeps_verdicts_and_widens_intervals():
    exact, published = (audit_simulated_hospital(audit={"min_cell": min_cell}) for min_cell in (0, 11))
    for exact_row, row in zip(exact.metrics, published.metrics, strict=True):
        if row.withheld:
            continue
        assert row.verdict == exact_row.verdict
        if exact_row.low is not None:
            assert row.low <= exact_row.low + 1e-9
            assert row.high >= exact_row.high - 1e-9
            assert row.low <= row.value <= row.high
