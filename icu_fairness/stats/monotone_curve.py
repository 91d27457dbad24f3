"""Fit a smooth, increasing curve of the outcome on a score. It depends only on how the score ranks the stays."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import expit, ndtri

from icu_fairness.stats.calibration import compute_log_odds, fit_calibration_curve
from icu_fairness.stats.logistic import StepControl, fit_logistic_regression
from icu_fairness.types.arrays import FloatArray

# The next three are on the scale of the normal score: the standard normal quantile of a stay's mid-rank.
_KNOTS = np.arange(-2.5, 3.01, 0.25)
_BIN_WIDTH = 0.02  # the fit is on bins, so its cost does not grow with the number of stays
_MIN_SLOPE = 1e-3  # keeps distinct scores distinct where the fitted curve is flat
# Of the normal priors, with a mean of 0, on the slope and on its change at each knot.
_SLOPE_PRECISION, _SLOPE_CHANGE_PRECISION = 0.01, 1.0
_MISFIT_Z = 2.5
_STEP_CONTROL = StepControl("max_coefficient", max_length=0.5, tolerance=1e-4, max_iterations=200)


@dataclass(frozen=True, repr=False)
class MonotoneCurve:
    scores: FloatArray  # distinct and ascending
    log_odds: FloatArray  # of the event at each of `scores`

    def predict_log_odds(self, scores: FloatArray) -> FloatArray:
        return np.interp(scores, self.scores, self.log_odds)

    def find_threshold_step(self, threshold: float) -> FloatArray:
        """Return the log-odds of the highest score below `threshold` and of the lowest at or above it, if any."""
        index = int(np.searchsorted(self.scores, threshold))
        return self.log_odds[max(index - 1, 0) : index + 1]


def fit_monotone_curve(scores: FloatArray, event_counts: FloatArray, stay_counts: FloatArray) -> MonotoneCurve:
    """Fit a smooth curve, and replace it with the isotonic regression wherever that shows it to be wrong.

    `scores` are distinct and ascending. `event_counts` and `stay_counts` have one item for each, and the latter are
    positive. Isotonic regression alone has wide, noisy steps. A spline alone blurs a real jump, as between the scores
    of a ward and of an ICU.
    """
    normal_scores = ndtri((stay_counts.cumsum() - stay_counts / 2) / stay_counts.sum())
    log_odds = _fit_spline(normal_scores, event_counts, stay_counts)
    blocks = isotonic_regression(event_counts / stay_counts, weights=stay_counts).blocks
    risk = expit(log_odds)
    observed, expected, variance, block_sizes = (
        np.add.reduceat(values, blocks[:-1])
        for values in (event_counts, stay_counts * risk, stay_counts * risk * (1 - risk), stay_counts)
    )
    is_misfit = np.abs(observed - expected) > _MISFIT_Z * np.sqrt(variance + 1)
    block_log_odds = compute_log_odds((observed + 0.5) / (block_sizes + 1))
    log_odds = np.where(np.repeat(is_misfit, np.diff(blocks)), np.repeat(block_log_odds, np.diff(blocks)), log_odds)
    increasing_risk = isotonic_regression(expit(log_odds), weights=stay_counts).x
    return MonotoneCurve(scores, compute_log_odds(increasing_risk) + _MIN_SLOPE * normal_scores)


def _fit_spline(normal_scores: FloatArray, event_counts: FloatArray, stay_counts: FloatArray) -> FloatArray:
    """Return the log-odds at `normal_scores`, from a logistic regression on a penalized linear spline of them."""
    bin_starts = np.flatnonzero(np.diff(np.floor(normal_scores / _BIN_WIDTH), prepend=-np.inf))
    bin_events, bin_stays, bin_sums = (
        np.add.reduceat(values, bin_starts) for values in (event_counts, stay_counts, stay_counts * normal_scores)
    )
    centres = bin_sums / bin_stays
    features = np.vstack([centres, np.maximum(centres - _KNOTS[:, None], 0)])
    prior_mean = np.zeros(len(features) + 1)
    prior_mean[0] = compute_log_odds((event_counts.sum() + 0.5) / (stay_counts.sum() + 1))
    # From a flat start, Newton's first step overshoots in the upper tail, where few stays carry weight.
    line = fit_calibration_curve(centres, bin_events, (_SLOPE_PRECISION, _SLOPE_PRECISION), bin_stays)
    coefficients, _ = fit_logistic_regression(
        features,
        bin_events,
        initial_coefficients=np.concatenate([[line.intercept, line.slope], np.zeros(len(_KNOTS))]),
        prior_mean=prior_mean,
        prior_precision=np.array([_SLOPE_PRECISION] * 2 + [_SLOPE_CHANGE_PRECISION] * len(_KNOTS)),
        step_control=_STEP_CONTROL,
        trial_counts=bin_stays,
    )
    return np.interp(normal_scores, centres, coefficients[0] + coefficients[1:] @ features)
