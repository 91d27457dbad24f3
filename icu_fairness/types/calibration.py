"""Score normalization, and the logistic curve that maps a score to a risk."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from icu_fairness.types.arrays import FloatArray


def normalize_score(values: FloatArray | float, scale: str, higher_is: str) -> FloatArray:
    """Convert a score's `values`, or its threshold, to a risk from 0 to 1, or to points that increase with risk.

    `scale` and `higher_is` are the score's keys in the study.
    """
    values = np.asarray(values) / (100 if scale == "percent" else 1)
    if higher_is == "riskier":
        return values
    return 0 - values if scale == "points" else np.round(1 - values, 12)


@dataclass(frozen=True)
class CalibrationCurve:
    """A fitted logistic regression of the outcome on one score. `covariance` is that of (intercept, slope)."""

    intercept: float
    slope: float
    covariance: FloatArray

    def predict_log_odds(self, score: FloatArray | float) -> FloatArray:
        return self.intercept + self.slope * np.asarray(score)

    def predict_risk(self, score: FloatArray | float) -> FloatArray:
        return expit(self.predict_log_odds(score))
