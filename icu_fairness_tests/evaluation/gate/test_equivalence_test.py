"""The boundaries between verdicts, under the Bonferroni correction and alpha spending, against SciPy's intervals."""

import math
from bisect import bisect_left

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

import icu_fairness
from icu_fairness_support.simulations.hospitals import skip_descriptive_results

EVENTS_PER_SEX, FEMALE_TRUE_POSITIVES = 1200, 960


def compute_recall_gap_interval(male_true_positives, alpha=0.05):
    """Return the interval of male minus female recall: Newcombe's up to 95%, and otherwise MOVER on exact intervals."""
    male, female = (binomtest(count, EVENTS_PER_SEX) for count in (male_true_positives, FEMALE_TRUE_POSITIVES))
    method = "wilson" if alpha >= 0.05 else "exact"
    male_interval, female_interval = (test.proportion_ci(1 - alpha, method) for test in (male, female))
    lower_margin = math.hypot(male.statistic - male_interval.low, female_interval.high - female.statistic)
    upper_margin = math.hypot(male_interval.high - male.statistic, female.statistic - female_interval.low)
    gap = male.statistic - female.statistic
    return gap - lower_margin, gap + upper_margin


def find_min_true_positives(predicate):
    """Return the lowest count of male true positives that satisfies the monotonic `predicate`."""
    return bisect_left(range(FEMALE_TRUE_POSITIVES), True, key=predicate)


def audit_recall_gap(
    male_true_positives, tolerance=0.1, month_count=None, ward_count=1, other_sex_count=0, is_recent=False
):
    """Return the verdict on the male recall gap. Each sex has EVENTS_PER_SEX events, and as many non-events.

    With `is_recent`, all of those stays are in the last three months, and the verdict is that of the recent window.
    """
    flag_counts = FEMALE_TRUE_POSITIVES, 200, male_true_positives, 200
    y_pred = np.concatenate([np.arange(EVENTS_PER_SEX) < count for count in flag_counts])
    rows = pd.DataFrame(
        {
            "sex": np.repeat(["f", "f", "m", "m"], EVENTS_PER_SEX),
            "y_true": np.repeat([1, 0, 1, 0], EVENTS_PER_SEX),
            "risk": np.where(y_pred, 0.8, 0.2),
            "ward": np.arange(4 * EVENTS_PER_SEX) % ward_count,
        }
    )
    rows = pd.concat(
        [rows, *(rows[::100].assign(sex=str(index)) for index in range(other_sex_count))], ignore_index=True
    )
    if is_recent:
        earlier_rows = rows[:: len(rows) // 480].assign(month=np.arange(480) % (month_count - 3))
        rows = pd.concat([earlier_rows, rows.assign(month=month_count - 1 - rows.index % 3)], ignore_index=True)
    else:
        rows["month"] = rows.index % (month_count or 1)
    rows["day"] = (np.datetime64("2020-01") + rows["month"].to_numpy()).astype("datetime64[s]")
    with skip_descriptive_results():
        audit = icu_fairness.audit_frame(
            rows,
            outcome="y_true",
            score="risk",
            threshold=0.5,
            groups={"sex": {"reference": "f"}} | ({"ward": {}} if ward_count > 1 else {}),
            date="day" if month_count else None,
            tolerances={"recall_gap": tolerance},
            intersections=[],
            methods=[],
            min_cell=0,
        )
    verdicts = audit.metrics.set_index(["metric", "group", "side"])["verdict"].to_dict()
    return verdicts["recall_gap", "m", "recent" if is_recent else "all"]


@pytest.mark.parametrize(
    ("design", "alpha"),
    [
        # The families are the attributes, the intersections and performance. The sexes are one pair, with six gaps.
        pytest.param({}, 0.05 / 3 / 6, id="3_families"),
        pytest.param({"ward_count": 8}, 0.05 / 4 / 6, id="4_families"),
        pytest.param({"other_sex_count": 3}, 0.05 / 3 / (10 * 6), id="10_pairs"),
        pytest.param({"month_count": 12}, 0.05 / 3 / 6 / (2 * 12), id="12_looks"),
        pytest.param({"month_count": 12, "is_recent": True}, 0.025 / 3 / 6 / (9 * 10), id="window_9"),
    ],
)
def test_breach_of_narrow_tolerance_requires_adjusted_interval_to_exclude_parity(design, alpha):
    boundary = find_min_true_positives(lambda count: compute_recall_gap_interval(count, alpha)[1] >= 0)
    assert compute_recall_gap_interval(boundary)[1] < -0.001, "without the correction, this must be a breach too"
    assert audit_recall_gap(boundary - 1, 0.001, **design) == "breach"
    assert audit_recall_gap(boundary, 0.001, **design) == "inconclusive"


def test_breach_of_wide_tolerance_requires_unadjusted_interval_outside_tolerance():
    boundary = find_min_true_positives(lambda count: compute_recall_gap_interval(count)[1] >= -0.1)
    assert audit_recall_gap(boundary - 1, month_count=12) == "breach"
    assert audit_recall_gap(boundary, month_count=12) == "inconclusive"


def test_within_requires_90_percent_interval_inside_tolerance():
    boundary = find_min_true_positives(lambda count: compute_recall_gap_interval(count, 0.1)[0] >= -0.1)
    assert audit_recall_gap(boundary) == "within"
    assert audit_recall_gap(boundary - 1) == "inconclusive"
