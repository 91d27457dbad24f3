"""Fit a calibration curve: the logistic regression of the outcome on a score."""

import numpy as np
from scipy.special import logit

from icu_fairness.stats.logistic import StepControl, fit_logistic_regression
from icu_fairness.types.arrays import BoolArray, FloatArray
from icu_fairness.types.calibration import CalibrationCurve

# A warm start from a subsample of this size saves half of the iterations over all rows.
_WARM_START_ROW_COUNT, _MIN_WARM_START_EVENT_COUNT = 20_000, 200
_STEP_CONTROL = StepControl("log_odds_rms", max_length=2, tolerance=1e-5, max_iterations=100)


def fit_calibration_curve(
    y_score: FloatArray,
    y_true: BoolArray | FloatArray,
    prior_precision: tuple[float, float] = (1e-8, 1e-8),
    trial_counts: FloatArray | None = None,
) -> CalibrationCurve:
    """Fit logit P(event) = intercept + slope * `y_score`.

    `y_score` is normally the log-odds of the predicted risk. `y_true` is True for each event or, with `trial_counts`,
    is the number of events among the trials at each score.

    `prior_precision` is the precision of a normal prior on (intercept, slope), whose mean is (0, 1). It can regularize
    a small group's curve, or fix the slope at 1.
    """
    prior_mean = np.array([0.0, 1.0])
    counts = np.ones(len(y_score)) if trial_counts is None else trial_counts
    stride = len(y_score) // _WARM_START_ROW_COUNT
    if stride > 2 and _count_minority_class(y_true[::stride], counts[::stride]) >= _MIN_WARM_START_EVENT_COUNT:
        warm_start = fit_calibration_curve(y_score[::stride], y_true[::stride], prior_precision, counts[::stride])
        initial_coefficients = np.array([warm_start.intercept, warm_start.slope])
    elif prior_precision[1] < 1:
        initial_coefficients = np.array([float(compute_log_odds((y_true.sum() + 0.5) / (counts.sum() + 1))), 0.0])
    else:
        initial_coefficients = prior_mean
    (intercept, slope), covariance = fit_logistic_regression(
        y_score[None, :],
        y_true,
        initial_coefficients=initial_coefficients,
        prior_mean=prior_mean,
        prior_precision=np.array(prior_precision),
        step_control=_STEP_CONTROL,
        trial_counts=trial_counts,
    )
    return CalibrationCurve(float(intercept), float(slope), covariance)


def _count_minority_class(y_true: BoolArray | FloatArray, trial_counts: FloatArray) -> float:
    return float(min(y_true.sum(), (trial_counts - y_true).sum()))


def compute_log_odds(risk: FloatArray | float) -> FloatArray:
    """Return the log-odds of `risk`, clipped so that they are finite for a risk of 0 or 1."""
    return logit(np.clip(risk, 1e-6, 1 - 1e-6))
