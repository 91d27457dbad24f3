"""Logistic regression by Newton's method. scikit-learn takes no offset or prior mean, and gives no covariance."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

import numpy as np
from scipy.special import expit

from icu_fairness.types.arrays import BoolArray, FloatArray

_MIN_REGULARIZING_PRECISION = 1e-3


@dataclass(frozen=True)
class StepControl:
    """Step damping and convergence: a Newton step is clipped to `max_length`, and one below `tolerance` is the last."""

    norm: Literal["log_odds_rms", "max_coefficient"]
    """A step's length: the root mean square of the change in log-odds, or the largest change in a coefficient.

    The first ignores the features' scale. The second also limits a feature that is zero in nearly every row.
    """
    max_length: float
    tolerance: float  # the last step leaves an error of about its square
    max_iterations: int


class LogisticFit(NamedTuple):
    coefficients: FloatArray  # the intercept comes first
    covariance: FloatArray


def fit_logistic_regression(
    features: FloatArray,
    y_true: BoolArray | FloatArray,
    *,
    initial_coefficients: FloatArray,
    prior_mean: FloatArray,
    prior_precision: FloatArray,
    step_control: StepControl,
    offset: FloatArray | None = None,
    trial_counts: FloatArray | None = None,
) -> LogisticFit:
    """Return the posterior mode and its covariance, under independent normal priors on the coefficients.

    `features` has one row per feature and one column per observation. `y_true` is True for each event or, with
    `trial_counts`, is the number of events among each observation's trials. `offset` is added to each observation's
    log-odds. `initial_coefficients`, `prior_mean` and `prior_precision` start with the intercept.
    """
    coefficients, penalty = initial_coefficients, np.diag(prior_precision)
    information, gradient = np.empty_like(penalty), np.empty(len(coefficients))
    is_regularized = prior_precision.min() >= _MIN_REGULARIZING_PRECISION
    for _ in range(step_control.max_iterations):
        # np.dot is several times as fast as @ for a single feature.
        logits = np.dot(coefficients[1:], features)
        logits += coefficients[0]
        if offset is not None:
            logits += offset
        risk = expit(logits, out=logits)
        expected_events = risk if trial_counts is None else trial_counts * risk
        residuals, variances = y_true - expected_events, expected_events * (1 - risk)
        weighted_features, total_variance = features * variances, float(variances.sum())
        information[0, 0] = total_variance
        information[0, 1:] = information[1:, 0] = weighted_features.sum(axis=1)
        information[1:, 1:] = weighted_features @ features.T
        information += penalty
        gradient[0], gradient[1:] = residuals.sum(), features @ residuals
        covariance = _invert_information(information, is_regularized)
        step = covariance @ (gradient - prior_precision * (coefficients - prior_mean))
        if step_control.norm == "log_odds_rms":
            step_length = math.sqrt(max(float(step @ (information - penalty) @ step), 0) / max(total_variance, 1e-300))
        else:
            step_length = float(np.abs(step).max())
        coefficients = coefficients + step / max(1, step_length / step_control.max_length)
        if step_length < step_control.tolerance:
            break
    return LogisticFit(coefficients, covariance)


def _invert_information(information: FloatArray, is_regularized: bool) -> FloatArray:
    """Under a weak prior, a constant feature leaves `information` singular, which needs the slower pseudo-inverse."""
    if is_regularized:
        return cast(FloatArray, np.linalg.inv(information))
    eigenvalues, eigenvectors = np.linalg.eigh(information)  # a third of the cost of np.linalg.pinv at this size
    is_nonzero = np.abs(eigenvalues) > 1e-18 * np.abs(eigenvalues).max()
    return cast(FloatArray, (eigenvectors[:, is_nonzero] / eigenvalues[is_nonzero]) @ eigenvectors[:, is_nonzero].T)
