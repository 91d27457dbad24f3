"""Suppression of the points of the calibration curve, the decision curve and the threshold sweep."""

import numpy as np
import pytest
from scipy.linalg import orth

from icu_fairness_support.reports import audit_stays
from icu_fairness_support.simulations.verdicts import FAIR_HOSPITAL, audit_simulated_hospital
from icu_fairness_support.studies import generate_stays

GROUPS = {"sex": {"values": {"F": "F", "M": "M", "X": "X"}}, "ward": {}}


def test_calibration_bin_with_few_non_events_is_suppressed():
    """The 90 stays with the highest risks have 3 non-events."""

    def set_highest_risk_outcomes(rows):
        rows.loc[rows["score"].nlargest(90).index[3:], "died"] = "1"
        rows.loc[rows["score"].nlargest(3).index, "died"] = "0"
        return rows

    def audit_overall_curve(min_cell):
        findings = audit_simulated_hospital(change=set_highest_risk_outcomes, audit={"min_cell": min_cell})
        return [point for point in findings.calibration_curve if point.group == "all"]

    exact, published = audit_overall_curve(0), audit_overall_curve(11)
    assert 0.9 < exact[-1].death_rate < 1
    assert [point.mean_risk for point in published] == [point.mean_risk for point in exact[:-1]]


def test_decision_curve_has_no_small_cell_between_thresholds():
    rows = FAIR_HOSPITAL.generate_stays(500, np.random.default_rng(0))
    curve = audit_simulated_hospital(stays=len(rows), change=lambda _: rows, audit={"min_cell": 11}).decision_curve
    stay_counts, _ = np.histogram(rows["score"], [0, *(point.threshold for point in curve), 1])
    assert 5 < len(curve) < 20
    assert all(count == 0 or count >= 11 for count in stay_counts)


def can_isolate_small_cell(rows, result):
    """Return whether a linear combination of the published sets equals a run of 1 to 10 stays, in order of risk.

    A run lies within all stays, or within one group.
    """
    row_masks = [rows["risk"] >= point.threshold for point in result.decision_curve]
    row_masks += [rows[attribute] == group for attribute in GROUPS for group in set(rows[attribute])]
    for point in result.threshold_curve:
        row_masks.append((rows[point.attribute] == point.group) & (rows["risk"] >= point.threshold))
    basis, sorted_rows = orth(np.array(row_masks, dtype=float).T), rows.sort_values("risk", kind="stable")
    groups = [sorted_rows, *(group_rows for attribute in GROUPS for _, group_rows in sorted_rows.groupby(attribute))]
    for group_rows in groups:
        prefix_sums = np.vstack([np.zeros(basis.shape[1]), basis[group_rows.index]]).cumsum(axis=0)
        for size in range(1, 11):
            # A set's indicator lies in the span of the published sets if projecting it preserves its norm.
            if (np.square(prefix_sums[size:] - prefix_sums[:-size]).sum(axis=1) > size - 1e-6).any():
                return True
    return False


@pytest.fixture(params=range(4))
def rows_with_rare_group(request):
    rows = generate_stays(2500, seed=request.param)
    rows.loc[:119, "sex"] = "X"
    return rows


def test_threshold_sweep_isolates_no_small_cell(rows_with_rare_group):
    result = audit_stays(rows_with_rare_group, GROUPS).result
    assert not can_isolate_small_cell(rows_with_rare_group, result)
    assert all(sum(point.group == sex for point in result.threshold_curve) >= 4 for sex in "FM")


def test_threshold_sweep_isolates_small_cell_at_min_cell_0(rows_with_rare_group):
    result = audit_stays(rows_with_rare_group, GROUPS, min_cell=0, intersections=[]).result
    assert can_isolate_small_cell(rows_with_rare_group, result)
