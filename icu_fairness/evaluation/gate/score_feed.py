"""Find when a score was deployed, and signs that its feed broke in the latest weeks. Neither needs an outcome."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import ndtri

from icu_fairness.evaluation.gate.equivalence_test import Tolerance, run_equivalence_test
from icu_fairness.evaluation.groups import iter_single_groups
from icu_fairness.stats import intervals
from icu_fairness.types.arrays import BoolArray, FloatArray
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.months import DateArray, truncate_to_months
from icu_fairness.types.result import ALL

_MIN_DEPLOYED_SHARE = 0.5  # of the usual share of stays with a score
_MIN_GROUP_DEPLOYMENT_SCORES = 100  # so that a few late scores do not excuse a group's missing ones
_WINDOW_WEEKS = (4, 1)  # the longer first, so that a fault is reported with its full length
_BASELINE_LENGTH = np.timedelta64(365, "D")
_MIN_WEEKLY_VOLUME_SHARE = 0.25  # of a typical week; later stays are bookings or mistyped dates
# The limits are on the latest weeks against the baseline. They are wide, so that seasons raise no alert.
_SCORED_SHARE_RATIO = Tolerance((0.5, math.inf), 1)
_FLAG_RATE_RATIO = Tolerance((0.4, 2.5), 1)
_DISTRIBUTION_DISTANCE = Tolerance((-math.inf, 0.25), 0)  # the Kolmogorov-Smirnov statistic
_NIGHTLY_Z = -float(ndtri(1e-6))  # six tests of each group every night, for years


def find_stays_before_deployment(days: DateArray, has_score: BoolArray, groups: pd.DataFrame) -> BoolArray:
    """Return the mask of the unscored stays that precede the score's deployment, overall or in one of their groups."""
    is_before, is_dated = np.zeros(len(days), dtype=bool), ~np.isnat(days)
    if has_score.all() or not (has_score & is_dated).any():
        return is_before
    by_month = pd.Series(has_score[is_dated]).groupby(truncate_to_months(days[is_dated])).agg(["mean", "sum"])
    min_share = _MIN_DEPLOYED_SHARE * np.quantile(by_month["mean"], 0.5, weights=by_month["sum"], method="inverted_cdf")
    for (attribute, _), rows in iter_single_groups(groups):
        dated_rows = rows[is_dated[rows]]
        if has_score[dated_rows].sum() >= (1 if attribute == ALL else _MIN_GROUP_DEPLOYMENT_SCORES):
            is_earlier = days[dated_rows] < _find_deployment_day(days[dated_rows], has_score[dated_rows], min_share)
            if attribute == ALL or has_score[dated_rows[~is_earlier]].mean() >= min_share:
                is_before[dated_rows[is_earlier]] = True
    return is_before & ~has_score


def _find_deployment_day(days: DateArray, has_score: BoolArray, min_share: float) -> np.datetime64:
    """Return the change point at which the share of stays with a score rises above `min_share`.

    A few earlier scores do not move it. It precedes most of the scores, so a feed that later died is not taken for one.
    """
    by_day = pd.Series(has_score).groupby(days).agg(scored="sum", stays="size")
    earlier = (by_day.cumsum() - by_day).loc[lambda counts: counts["scored"] < has_score.sum() / 2]
    return np.datetime64((min_share * earlier["stays"] - earlier["scored"]).idxmax())


def find_feed_faults(
    days: DateArray, scores: FloatArray, threshold: float, groups: pd.DataFrame, months: DateArray, min_stay_count: int
) -> list[Message]:
    """Compare the latest weeks with the year before them, and return one message for each kind of large change.

    The arrays cover the stays since deployment, pending ones included. `scores` is NaN where a stay has none. `months`
    is the study period. A group is named only if all stays together do not show that change. Fewer than
    `min_stay_count` stays are not tested, since a finding would disclose their scores.
    """
    end = _find_latest_regular_day(days, months)
    baseline_end = end - np.timedelta64(max(_WINDOW_WEEKS), "W")
    is_compared = (days <= end) & (days > baseline_end - _BASELINE_LENGTH)
    days, scores = days[is_compared], scores[is_compared]
    faults: dict[Code, Message] = {}
    for (attribute, name), rows in iter_single_groups(groups[is_compared]):
        group_days, group_scores = days[rows], scores[rows]
        baseline = np.sort(group_scores[group_days <= baseline_end])
        for week_count in _WINDOW_WEEKS:
            window = np.sort(group_scores[group_days > end - np.timedelta64(week_count, "W")])
            for code in _iter_changes(window, baseline, threshold, max(min_stay_count, 1)):
                fault = make_message(code, weeks=week_count)
                group = make_message(Code.GROUP, attribute=attribute, group=name)
                faults.setdefault(
                    code, fault if attribute == ALL else make_message(Code.IN_GROUP, fault=fault, group=group)
                )
    return list(faults.values())


def _find_latest_regular_day(days: DateArray, months: DateArray) -> np.datetime64:
    """Return the last day that ends a week with a usual number of stays, up to the month after `months`; or NaT."""
    days = np.sort(days[(days >= months[0]) & (days < months[-1] + np.timedelta64(2, "M"))])
    if not len(days):
        return np.datetime64("NaT", "D")
    distinct_days, week = np.unique(days), np.timedelta64(1, "W")
    weekly_counts = np.searchsorted(days, distinct_days, "right") - np.searchsorted(days, distinct_days - week, "right")
    return np.datetime64(distinct_days[weekly_counts >= _MIN_WEEKLY_VOLUME_SHARE * np.median(weekly_counts)][-1])


def _iter_changes(window: FloatArray, baseline: FloatArray, threshold: float, min_stay_count: int) -> Iterator[Code]:
    """Yield each large change from `baseline` to `window`. Both are sorted scores, with NaN for a missing one."""
    if len(window) < min_stay_count or np.isnan(baseline).all():
        return
    if _is_share_changed(~np.isnan(window), ~np.isnan(baseline), _SCORED_SHARE_RATIO):
        yield Code.FEED_LACKS_SCORES
    window, baseline = window[~np.isnan(window)], baseline[~np.isnan(baseline)]
    if len(window) < min_stay_count:
        return
    if _is_share_changed(window >= threshold, baseline >= threshold, _FLAG_RATE_RATIO):
        yield Code.FEED_FLAG_RATE_MOVED
    if run_equivalence_test(_estimate_distance(window, baseline), _DISTRIBUTION_DISTANCE, _NIGHTLY_Z) == "breach":
        yield Code.FEED_SCORES_MOVED


def _is_share_changed(window: BoolArray, baseline: BoolArray, tolerance: Tolerance) -> bool:
    current, usual = (
        intervals.estimate_binomial_proportion(float(mask.mean()), len(mask)) for mask in (window, baseline)
    )
    ratio = intervals.estimate_ratio(current, usual, Code.ZERO_DENOMINATOR)
    return run_equivalence_test(ratio, tolerance, _NIGHTLY_Z) == "breach"


def _estimate_distance(first: FloatArray, second: FloatArray) -> intervals.Estimate:
    """Estimate the largest difference between the distribution functions of two sorted samples.

    The standard error makes the interval at least as wide as the Kolmogorov-Smirnov critical value, at 95% and above.
    """
    distance = max(
        np.abs(
            np.searchsorted(first, first, side) / len(first) - np.searchsorted(second, first, side) / len(second)
        ).max()
        for side in ("left", "right")
    )
    return intervals.make_normal_estimate(distance, 0.7 * math.sqrt(1 / len(first) + 1 / len(second)))
