"""fairlearn's `ThresholdOptimizer`, constrained to equal recall (true positive rate parity)."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from icu_fairness.mitigations.base import FitContext, Method, Predictor, PredictorInputs
from icu_fairness.mitigations.postprocessing.quantile_sampling import QuantileSample, sample_risk_quantiles
from icu_fairness.types.arrays import BoolArray, FloatArray
from icu_fairness.types.messages import translatable


@dataclass(frozen=True, repr=False)
class RandomizedThresholdPredictor:
    """Returns the flag probability of a mixture of two thresholds per group.

    fairlearn's `predict` is not used, since its random draws depend on the batch.
    """

    thresholds: FloatArray  # one row per group, and one column for each of its two thresholds
    signs: FloatArray  # 1 flags above the threshold, and -1 below it
    probabilities: FloatArray  # the mixture weight of each threshold

    def __call__(self, inputs: PredictorInputs) -> FloatArray:
        distance = inputs.base_risk[:, None] - self.thresholds[inputs.group_index]
        is_flagged = self.signs[inputs.group_index] * distance > 0
        return (self.probabilities[inputs.group_index] * is_flagged).sum(axis=1)


def _merge_non_event_runs(sample: QuantileSample) -> FloatArray:
    """Return the risks, with the interior of each run of non-events between two events tied at its lowest risk.

    fairlearn loops in Python over every distinct risk. A threshold inside such a run has the recall of the one above
    the run and a lower accuracy, so it is never chosen. The ends of a run keep their risks, and so do the thresholds
    beside them.
    """
    merged_risk = sample.risk.copy()
    for group in np.unique(sample.group_index):
        in_group = sample.group_index == group
        distinct_risks, risk_index = np.unique(sample.risk[in_group], return_inverse=True)
        has_event = np.pad(np.bincount(risk_index, sample.y_true[in_group]) > 0, 1, constant_values=True)
        is_kept = has_event[:-2] | has_event[1:-1] | has_event[2:]
        merged_risk[in_group] = distinct_risks[is_kept][np.cumsum(is_kept) - 1][risk_index]
    return merged_risk


def fit(inputs: PredictorInputs, y_true: BoolArray, context: FitContext) -> Predictor:
    from fairlearn.postprocessing import ThresholdOptimizer
    from sklearn.base import BaseEstimator

    class IdentityEstimator(BaseEstimator):  # type: ignore[misc]
        def fit(self, *_: object) -> Self:
            return self

        def predict(self, risk: FloatArray) -> FloatArray:
            return risk[:, 0]

    # fairlearn maximises accuracy, and accepts no sample weights. Repeating rows gives a false negative the cost that
    # `base_threshold` implies, so that this method has the same trade-off as the others.
    odds = np.clip(context.base_threshold, 0.001, 0.999) / np.clip(1 - context.base_threshold, 0.001, 0.999)
    sample = sample_risk_quantiles(inputs, y_true, max(odds, 1), max(1 / odds, 1))
    optimizer = ThresholdOptimizer(
        estimator=IdentityEstimator(), constraints="true_positive_rate_parity", predict_method="predict"
    )
    risk = _merge_non_event_runs(sample)
    optimizer.fit(risk[:, None], sample.y_true.astype(int), sensitive_features=sample.group_index)
    mixture_by_group = optimizer.interpolated_thresholder_.interpolation_dict
    mixtures = [mixture_by_group[group] for group in range(context.group_count)]
    operation_pairs = [(mixture.operation0, mixture.operation1) for mixture in mixtures]
    operators = np.array([[operation.operator for operation in pair] for pair in operation_pairs])
    return RandomizedThresholdPredictor(
        thresholds=np.array([[operation.threshold for operation in pair] for pair in operation_pairs]),
        signs=np.where(operators == ">", 1.0, -1.0),
        probabilities=np.array([[mixture.p0, mixture.p1] for mixture in mixtures], dtype=float),
    )


METHOD = Method(
    "threshold_optimizer",
    "post",
    translatable("Random thresholds for each group"),
    translatable("Gives each group a random mix of two thresholds, so that recall matches."),
    fit,
    outputs_risk=False,
    needs_group_to_predict=True,
    is_randomized=True,
)
