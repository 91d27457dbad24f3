"""Estimate the rates that a group would have if it were flagged at the same true risk as all stays together."""

import math
from functools import cache, partial

import numpy as np

from icu_fairness.evaluation.group_predictions import FlagChanges, GroupPredictions, OutcomeWeights
from icu_fairness.stats.intervals import Bounds, Estimate, make_undefined_estimate
from icu_fairness.types.arrays import FloatArray
from icu_fairness.types.messages import Code

# By metric: the (non-event, event) weights of its denominator, and the reason code if that denominator is 0.
_RATE_DENOMINATORS = {
    "flag_rate": ((1, 1), Code.NO_STAYS),
    "recall": ((0, 1), Code.NO_DEATHS),
    "false_positive_rate": ((1, 0), Code.NO_SURVIVORS),
}


def estimate_calibrated_rates(
    predictions: GroupPredictions, threshold_log_odds: float, step_size: float
) -> dict[str, Estimate]:
    """Return the flag rate, recall and false positive rate of the recalibrated risks at `threshold_log_odds`.

    `step_size` is the difference in log-odds between the two scores on either side of the threshold.

    The intervals are conditional on the model's observed rates. An observed gap outside the interval of the calibrated
    gap therefore differs from it significantly.
    """
    if not len(predictions):
        return {name: make_undefined_estimate(empty_reason) for name, (_, empty_reason) in _RATE_DENOMINATORS.items()}
    levels, group = predictions.scores.levels, predictions.group
    compute_flags = cache(partial(_compute_calibrated_flags, predictions, threshold_log_odds, step_size))
    is_level_flagged = compute_flags(0.0) >= 0.5
    y_pred_calibrated = levels.expand_to_stays(is_level_flagged, is_level_flagged)
    changes = FlagChanges.from_predictions(predictions.y_pred, y_pred_calibrated, group.y_true, group.clusters)

    def estimate_rate(outcome_weights: OutcomeWeights, empty_reason: Code) -> Estimate:
        mean_change = changes.estimate_mean_change((1, 1), outcome_weights, step=1)
        if mean_change is None:
            return make_undefined_estimate(empty_reason)
        _, paired_standard_error = mean_change
        level_weights = outcome_weights[0] * levels.non_event_counts + outcome_weights[1] * levels.event_counts

        def compute_rate(z: float) -> float:
            return float(level_weights @ compute_flags(z) / level_weights.sum())

        value = compute_rate(0.0)

        def compute_bounds(z: float) -> Bounds:
            # Combine the uncertainty of the calibration curve with the sampling error of the paired difference.
            lower_margin, upper_margin = (
                math.hypot(abs(compute_rate(shift) - value), z * paired_standard_error) for shift in (-z, z)
            )
            return max(value - lower_margin, 0.0), min(value + upper_margin, 1.0)

        return Estimate(value, cache(compute_bounds))

    return {name: estimate_rate(*denominator) for name, denominator in _RATE_DENOMINATORS.items()}


def _compute_calibrated_flags(
    predictions: GroupPredictions, threshold_log_odds: float, step_size: float, z: float
) -> FloatArray:
    """Return the share of each level that is flagged after recalibration, with the curve raised by `z` standard errors.

    A level is spread over `step_size`. Otherwise a small error in the curve would move a whole level of a score in
    points across the threshold, and the intervals would be too narrow for that jump.
    """
    curve, log_odds = predictions.scores.pooled_calibration_curve, predictions.scores.pooled_log_odds
    (intercept_variance, covariance), (_, slope_variance) = curve.covariance
    variance = intercept_variance + 2 * covariance * log_odds + slope_variance * log_odds**2
    standard_error = np.sqrt(np.maximum(variance, 0)) if z else 0
    distance = curve.predict_log_odds(log_odds) + z * standard_error - threshold_log_odds
    return np.clip(0.5 + distance / max(step_size, 1e-12), 0, 1)
