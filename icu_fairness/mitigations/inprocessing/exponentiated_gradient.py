"""The exponentiated-gradient reduction of Agarwal et al. (2018), through fairlearn, for equalized odds."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from icu_fairness.mitigations.base import NO_GROUP, FitContext, LearnerPredictor, Method, Predictor, PredictorInputs
from icu_fairness.mitigations.estimators import Learner
from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray
from icu_fairness.types.messages import translatable

# Non-events are subsampled to about the smallest size that meets all three of these.
_MIN_NON_EVENTS = 25_000
_MIN_NON_EVENTS_PER_EVENT = 2
_MIN_NON_EVENTS_PER_GROUP = 2_500


class _WarmStartFitter:
    """Refits the learner on the same rows, warm-starting from the earlier fit with the closest sample weights."""

    def __init__(self, inputs: PredictorInputs, y_true: BoolArray, learner: Learner, stays_per_row: float) -> None:
        self.inputs, self._learner, self._stays_per_row = inputs, learner, stays_per_row
        # Sample weights are constant within each group and outcome, so compare them on one row of each.
        self._representative_rows = np.unique(2 * inputs.group_index + y_true, return_index=True)[1]
        self._previous_fits: list[tuple[FloatArray, Learner]] = []

    def fit(self, labels: BoolArray, sample_weight: FloatArray) -> Learner:
        signed_weights = np.where(labels, sample_weight, -sample_weight)[self._representative_rows]
        _, warm_start = min(
            self._previous_fits, key=lambda fit: np.abs(fit[0] - signed_weights).sum(), default=(None, self._learner)
        )
        fitted_learner = warm_start.fit(self.inputs.matrix, labels, sample_weight * self._stays_per_row)
        self._previous_fits.append((signed_weights, fitted_learner))
        return fitted_learner


class _Oracle:
    """The estimator that fairlearn refits. It receives row indices, since fairlearn accepts no sparse matrix."""

    predictor: Predictor

    def __init__(self, fitter: _WarmStartFitter) -> None:
        self.fitter = fitter

    def __sklearn_clone__(self) -> "_Oracle":
        return _Oracle(self.fitter)

    def fit(self, _rows: IndexArray, labels: IndexArray, sample_weight: FloatArray) -> Self:
        self.predictor = LearnerPredictor(self.fitter.fit(np.asarray(labels) == 1, np.asarray(sample_weight)))
        self._y_pred = self.predictor(self.fitter.inputs) >= 0.5
        return self

    def predict(self, _rows: IndexArray) -> IndexArray:
        return self._y_pred.astype(int)


@dataclass(frozen=True, repr=False)
class MixturePredictor:
    """Returns the flag probability of a weighted mixture of classifiers.

    fairlearn's `predict` is not used, since its random draws depend on the batch.
    """

    constant_probability: float  # the total weight of the classifiers that flag every stay
    weighted_predictors: list[tuple[float, Predictor]]

    def __call__(self, inputs: PredictorInputs) -> FloatArray:
        flag_probability = np.full(len(inputs.group_index), self.constant_probability)
        for weight, predictor in self.weighted_predictors:
            flag_probability += weight * (predictor(inputs) >= 0.5)
        return flag_probability


def _compute_non_event_sample_size(group_index: IndexArray, event_count: int) -> float:
    smallest_share = np.bincount(group_index).min() / len(group_index)
    return max(_MIN_NON_EVENTS, _MIN_NON_EVENTS_PER_EVENT * event_count, _MIN_NON_EVENTS_PER_GROUP / smallest_share)


def fit(inputs: PredictorInputs, y_true: BoolArray, context: FitContext, max_gap: float = 0.01) -> Predictor:
    """Fit a mixture of classifiers. `max_gap` is the `difference_bound` of the equalized-odds constraint."""
    from fairlearn.reductions import ExponentiatedGradient
    from sklearn.dummy import DummyClassifier

    from icu_fairness.mitigations.inprocessing.fairlearn_moments import VectorizedEqualizedOdds, VectorizedErrorRate

    has_group = inputs.group_index != NO_GROUP
    non_event_rows, event_rows = np.flatnonzero(has_group & ~y_true), np.flatnonzero(has_group & y_true)
    # Non-events far beyond the event count add little to a fit, so keep one in `stride`, at `stride` times the cost.
    # The constraints are on rates within each outcome, so they are unaffected.
    sample_size = _compute_non_event_sample_size(inputs.group_index[non_event_rows], len(event_rows))
    stride = math.ceil(len(non_event_rows) / sample_size)
    rows = np.union1d(non_event_rows[::stride], event_rows)
    inputs, y_true, sampled_share = inputs.select_rows(rows), y_true[rows], len(rows) / has_group.sum()
    # These costs put the unconstrained optimum at the baseline's threshold.
    costs = {"fp": context.base_threshold * stride * sampled_share, "fn": (1 - context.base_threshold) * sampled_share}
    reduction = ExponentiatedGradient(
        _Oracle(_WarmStartFitter(inputs, y_true, context.learner, 1 / sampled_share)),
        VectorizedEqualizedOdds(difference_bound=max_gap),
        objective=VectorizedErrorRate(costs=costs),
    )
    reduction.fit(np.arange(len(y_true))[:, None], y_true.astype(int), sensitive_features=inputs.group_index)
    components = [(weight, reduction.predictors_[index]) for index, weight in reduction.weights_.items() if weight > 0]
    constants = [weight * model.constant for weight, model in components if isinstance(model, DummyClassifier)]
    weighted_predictors = [(weight, model.predictor) for weight, model in components if isinstance(model, _Oracle)]
    return MixturePredictor(float(sum(constants)), weighted_predictors)


METHOD = Method(
    "exponentiated_gradient",
    "in",
    translatable("Random mix of constrained models"),
    translatable("Trains a random mix of models whose recall and false alerts match between the groups."),
    fit,
    learner_usage="weighted",
    outputs_risk=False,
    is_randomized=True,
)
