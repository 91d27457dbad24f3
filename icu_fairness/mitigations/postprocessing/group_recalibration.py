"""Logistic recalibration for each group, with its slope and shift shrunk toward no correction."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from icu_fairness.mitigations.base import FitContext, Method, Predictor, PredictorInputs
from icu_fairness.mitigations.postprocessing.shrinkage import shrink_group_estimates
from icu_fairness.stats.calibration import compute_log_odds, fit_calibration_curve
from icu_fairness.types.arrays import BoolArray, FloatArray, to_indices
from icu_fairness.types.messages import translatable


@dataclass(frozen=True)
class GroupRecalibrationPredictor:
    """Applies one linear map of the log-odds per group, centred on the threshold, where a flag changes."""

    centre: float  # the log-odds of the threshold
    shifts: FloatArray
    slopes: FloatArray

    def __call__(self, inputs: PredictorInputs) -> FloatArray:
        distance = compute_log_odds(inputs.base_risk) - self.centre
        return expit(self.centre + self.shifts[inputs.group_index] + self.slopes[inputs.group_index] * distance)


def fit(inputs: PredictorInputs, y_true: BoolArray, context: FitContext) -> Predictor:
    centre, log_odds = float(compute_log_odds(context.base_threshold)), compute_log_odds(inputs.base_risk)
    rows_by_group = [to_indices(inputs.group_index == group) for group in range(context.group_count)]
    curves = [fit_calibration_curve(log_odds[rows], y_true[rows], (1e-4, 1e-2)) for rows in rows_by_group]
    slope_variances = np.array([curve.covariance[1, 1] for curve in curves])
    common_slope_change, slope_deviations = shrink_group_estimates(
        np.array([curve.slope for curve in curves]) - 1, slope_variances, slab_scale=0.5, shrink_common_to_zero=True
    )
    slopes = np.maximum(1 + common_slope_change + slope_deviations, 0.05)  # positive, to keep each group's ranking
    # Refit with each slope fixed by a large penalty, which lowers the variance of the shift.
    curves = [
        fit_calibration_curve(centre + slope * (log_odds[rows] - centre), y_true[rows], (1e-4, 1e12))
        for rows, slope in zip(rows_by_group, slopes, strict=True)
    ]
    shift_variances = np.array([curve.covariance[0, 0] for curve in curves])
    common_shift, shift_deviations = shrink_group_estimates(
        np.array([curve.intercept for curve in curves]), shift_variances, slab_scale=1.5, shrink_common_to_zero=True
    )
    return GroupRecalibrationPredictor(centre, common_shift + shift_deviations, slopes)


METHOD = Method(
    "group_recalibration",
    "post",
    translatable("Risks corrected for each group"),
    translatable("Corrects a group's risks where its {events} show them to be too low or too high."),
    fit,
    needs_group_to_predict=True,
)
