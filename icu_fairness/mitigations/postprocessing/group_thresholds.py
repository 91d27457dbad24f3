"""A deterministic threshold for each group that equalizes recall, shrunk toward the base threshold."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from icu_fairness.mitigations.base import FitContext, Method, Predictor, PredictorInputs
from icu_fairness.mitigations.postprocessing.shrinkage import shrink_group_estimates
from icu_fairness.stats.calibration import compute_log_odds
from icu_fairness.types.arrays import BoolArray, FloatArray
from icu_fairness.types.messages import translatable


@dataclass(frozen=True)
class GroupThresholdPredictor:
    threshold_log_odds: FloatArray  # by group

    def __call__(self, inputs: PredictorInputs) -> FloatArray:
        return (compute_log_odds(inputs.base_risk) >= self.threshold_log_odds[inputs.group_index]).astype(float)


def fit(inputs: PredictorInputs, y_true: BoolArray, context: FitContext) -> Predictor:
    base_log_odds, events = float(compute_log_odds(context.base_threshold)), inputs.select_rows(y_true)
    log_odds = compute_log_odds(events.base_risk)
    log_odds_by_group = [log_odds[events.group_index == group] for group in range(context.group_count)]
    miss_rate = float(np.clip(np.mean(log_odds < base_log_odds), 0.05, 0.95))
    # The threshold at which each group would have the pooled recall, and a quantile's large-sample variance.
    group_thresholds = np.array([np.quantile(values, miss_rate) for values in log_odds_by_group])
    pooled_variance = max(np.concatenate([values - values.mean() for values in log_odds_by_group]).var(), 1e-4)
    variance_per_event = pooled_variance * miss_rate * (1 - miss_rate) * 2 * np.pi * np.exp(ndtri(miss_rate) ** 2)
    variances = variance_per_event / np.array([len(values) for values in log_odds_by_group])
    _, deviations = shrink_group_estimates(group_thresholds, variances, slab_scale=1.5, shrink_common_to_zero=False)
    # Rounded, so that a group with a negligible deviation keeps the base threshold exactly.
    return GroupThresholdPredictor(base_log_odds + deviations.round(2))


METHOD = Method(
    "group_thresholds",
    "post",
    translatable("A threshold for each group"),
    translatable("Moves a group's threshold where its recall clearly differs from the others'."),
    fit,
    outputs_risk=False,
    needs_group_to_predict=True,
)
