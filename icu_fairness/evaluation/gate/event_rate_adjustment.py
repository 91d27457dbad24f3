"""Estimate the recall gap that two groups' event rates account for, and the excess of the observed gap over it.

A calibrated model also misses more events in a group that it ranks less well, and that excuses nothing. So the gap is
compared with that of a calibrated score that ranks both groups equally well. It is 0 where the event rates are equal.
The same holds for the false positive rate gap, which is the recall gap of the non-events.
"""

import math
from collections.abc import Callable
from statistics import fmean

import numpy as np
from scipy.special import expit, ndtr, ndtri

from icu_fairness.evaluation.disparities import DisparityTest, GroupMetrics
from icu_fairness.evaluation.metrics import estimate_event_rate
from icu_fairness.stats import intervals
from icu_fairness.stats.calibration import compute_log_odds
from icu_fairness.stats.intervals import Bounds, Estimate

_RecallModel = Callable[[float], float]  # maps an event rate to the share of events, or of non-events, that are flagged
_MODEL_ERROR_ALLOWANCE = 1.25  # neither model fits a real score exactly, so its gap is enlarged by this factor
_MIN_BINORMAL_AUROC, _MAX_BINORMAL_AUROC = 0.55, 0.99
_BIN_WIDTH, _MAX_DISTANCE = 0.1, 8  # in log-odds from the threshold
_SHIFTS = np.arange(-50, 51) * _BIN_WIDTH


def estimate_excess_over_event_rates(test: DisparityTest) -> Estimate:
    """Estimate the gap of `test` minus the larger of the gaps that two models give for its event rates.

    The shift model follows a score's own shape, but is a staircase if it has few values. The binormal one is smooth.
    """
    group, reference = test.group_metrics, test.reference_metrics
    direction = math.copysign(1, test.estimate.value)
    rates = estimate_event_rate(group.predictions), estimate_event_rate(reference.predictions)
    outcome_sign = 1 if test.gap.name == "recall_gap" else -1
    better_group = group if direction * outcome_sign > 0 else reference
    models = _build_binormal_model(group, reference, outcome_sign), _build_shift_model(better_group, outcome_sign)
    gaps = [
        intervals.estimate_difference(_estimate_recall(model, rates[0]), _estimate_recall(model, rates[1]))
        for model in models
    ]
    expected_gap = max(gaps, key=lambda gap: direction * gap.value)
    return intervals.estimate_difference(test.estimate, intervals.scale_estimate(expected_gap, _MODEL_ERROR_ALLOWANCE))


def find_group_with_lower_event_rate(test: DisparityTest) -> str | None:
    """Return the name of one of the two groups, or None if the 95% interval of the difference includes 0."""
    group, reference = test.group_metrics.predictions, test.reference_metrics.predictions
    low, high = intervals.estimate_difference(
        estimate_event_rate(group), estimate_event_rate(reference)
    ).compute_interval()
    return group.group.name if high < 0 else reference.group.name if low > 0 else None


def _estimate_recall(model: _RecallModel, event_rate: Estimate) -> Estimate:
    def compute_bounds(z: float) -> Bounds:
        low, high = event_rate.compute_interval(z)
        return model(low), model(high)

    return Estimate(model(event_rate.value), compute_bounds)


def _build_binormal_model(group: GroupMetrics, reference: GroupMetrics, outcome_sign: int) -> _RecallModel:
    """Model a score that is normal within each outcome, with the two groups' mean AUROC.

    `outcome_sign` is 1 for the share of events that are flagged, and -1 for that of non-events.
    """
    auroc = np.nan_to_num(fmean(metrics.estimates["auroc"].value for metrics in (group, reference)))
    separation = math.sqrt(2) * ndtri(np.clip(auroc, _MIN_BINORMAL_AUROC, _MAX_BINORMAL_AUROC))
    threshold_log_odds = group.threshold_log_odds
    offset = outcome_sign * separation / 2
    return lambda rate: float(ndtr((compute_log_odds(rate) - threshold_log_odds) / separation + offset))


def _build_shift_model(better_group: GroupMetrics, outcome_sign: int) -> _RecallModel:
    """Model the calibrated log-odds of `better_group`, all shifted by the constant that gives the event rate."""
    scores, threshold_log_odds = better_group.predictions.scores, better_group.threshold_log_odds
    distances = scores.pooled_calibration_curve.predict_log_odds(scores.pooled_log_odds) - threshold_log_odds
    bin_indices = (distances.clip(-_MAX_DISTANCE, _MAX_DISTANCE) + _MAX_DISTANCE) / _BIN_WIDTH
    stay_counts = np.bincount(bin_indices.astype(np.intp), scores.levels.stay_counts)
    shifted_distances = (np.arange(len(stay_counts)) + 0.5) * _BIN_WIDTH - _MAX_DISTANCE + _SHIFTS[:, None]
    event_counts = stay_counts * expit(shifted_distances + threshold_log_odds)
    rates = event_counts.sum(axis=1) / stay_counts.sum()
    outcome_counts = event_counts if outcome_sign > 0 else stay_counts - event_counts
    recalls = (outcome_counts * (shifted_distances > 0)).sum(axis=1) / outcome_counts.sum(axis=1)
    # Between two steps of a staircase recall can fall slightly, and an interval needs an increasing function.
    increasing_recalls = np.maximum.accumulate(recalls)
    return lambda rate: float(np.interp(rate, rates, increasing_recalls))
