"""Zhang, Lemoine and Mitchell's adversarial debiasing (2018), with their logistic predictor, for equalized odds."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from icu_fairness.mitigations.base import NO_GROUP, FitContext, Method, Predictor, PredictorInputs
from icu_fairness.mitigations.inprocessing.linear import compute_logits, compute_weight_gradient, mask_intercept
from icu_fairness.mitigations.matrix import Matrix
from icu_fairness.stats.calibration import compute_log_odds
from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray
from icu_fairness.types.messages import translatable

STEP_COUNT = 400
BATCH_SIZE = 1024


@dataclass(frozen=True, repr=False)
class LogisticPredictor:
    weights: FloatArray

    def __call__(self, inputs: PredictorInputs) -> FloatArray:
        return expit(compute_logits(inputs.matrix, self.weights))


def compute_gradients(
    weights: FloatArray,
    adversary_weights: FloatArray,
    batch: Matrix,
    y_true: BoolArray,
    group_index: IndexArray,
    threshold_log_odds: float,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return three gradients of mean log-losses.

    They are the predictor's loss with respect to `weights`, the adversary's loss with respect to `weights`, and the
    adversary's loss with respect to `adversary_weights`.

    The adversary is a softmax regression of `group_index` on `y_true` and a soft flag, sigmoid(logit -
    `threshold_log_odds`). It has an intercept and a slope for each outcome and group.
    """
    inverse_odds = np.exp(-np.clip(compute_logits(batch, weights.astype(batch.dtype)), -50, 50), dtype=float)
    risk, soft_flag = 1 / (1 + inverse_odds), 1 / (1 + inverse_odds * math.exp(threshold_log_odds))
    adversary_inputs = np.empty((4, len(y_true)))
    adversary_inputs[0], adversary_inputs[1] = ~y_true, y_true
    adversary_inputs[2:] = adversary_inputs[:2] * (soft_flag - 0.5)
    residual = np.exp(adversary_weights @ adversary_inputs)
    residual /= residual.sum(axis=0)
    residual -= group_index == np.arange(len(adversary_weights))[:, None]
    flag_gradient = (adversary_weights[:, 2:].T @ residual * adversary_inputs[:2]).sum(axis=0)
    logit_gradients = risk - y_true, flag_gradient * soft_flag * (1 - soft_flag)
    predictor_gradient, adversary_gradient = (
        compute_weight_gradient(batch, logit_gradient.astype(batch.dtype)).astype(float) / len(y_true)
        for logit_gradient in logit_gradients
    )
    return predictor_gradient, adversary_gradient, residual @ adversary_inputs.T / len(y_true)


def compute_debiased_gradient(
    predictor_gradient: FloatArray, adversary_gradient: FloatArray, alpha: float
) -> FloatArray:
    """Subtract from `predictor_gradient` its projection on `adversary_gradient`, and `alpha` times the latter."""
    squared_norm = adversary_gradient @ adversary_gradient + 1e-30
    projection = adversary_gradient * (predictor_gradient @ adversary_gradient) / squared_norm
    return predictor_gradient - projection - alpha * adversary_gradient


class _AdamOptimizer:
    def __init__(self, learning_rate: float) -> None:
        self.learning_rate, self.step_count = learning_rate, 0
        self.first_moment: FloatArray | float = 0.0
        self.second_moment: FloatArray | float = 0.0

    def compute_update(self, gradient: FloatArray) -> FloatArray:
        self.step_count += 1
        self.first_moment = 0.9 * self.first_moment + 0.1 * gradient
        self.second_moment = 0.999 * self.second_moment + 0.001 * gradient**2
        corrected_first_moment = self.first_moment / (1 - 0.9**self.step_count)
        corrected_second_moment = self.second_moment / (1 - 0.999**self.step_count)
        return self.learning_rate * corrected_first_moment / (np.sqrt(corrected_second_moment) + 1e-8)


def fit(inputs: PredictorInputs, y_true: BoolArray, context: FitContext, alpha: float = 3.0) -> Predictor:
    """Train the predictor and the adversary by minibatch Adam. `alpha` is the weight of the adversary's loss."""
    weights, c = context.learner.get_logistic_warm_start(inputs.matrix, y_true)
    grouped_rows = np.flatnonzero(inputs.group_index != NO_GROUP)
    threshold_log_odds = float(compute_log_odds(context.base_threshold))
    adversary_weights = np.zeros((context.group_count, 4))
    for outcome in (0, 1):
        stay_counts = np.bincount(inputs.group_index[grouped_rows], y_true[grouped_rows] == outcome)
        adversary_weights[:, outcome] = np.log(stay_counts + 1)
    predictor_optimizer, adversary_optimizer = _AdamOptimizer(0.01), _AdamOptimizer(0.1)
    rng, mean_weights = np.random.default_rng(context.seed), np.zeros_like(weights)
    for step, rows in enumerate(grouped_rows[rng.integers(len(grouped_rows), size=(STEP_COUNT, BATCH_SIZE))]):
        predictor_gradient, adversary_gradient, adversary_weight_gradient = compute_gradients(
            weights, adversary_weights, inputs.matrix[rows], y_true[rows], inputs.group_index[rows], threshold_log_odds
        )
        predictor_gradient += mask_intercept(weights) / (c * len(y_true))
        adversary_weights -= adversary_optimizer.compute_update(adversary_weight_gradient)
        debiased_gradient = compute_debiased_gradient(predictor_gradient, adversary_gradient, alpha)
        weights -= predictor_optimizer.compute_update(debiased_gradient)
        # The iterates oscillate around the saddle point, so average the second half of them.
        if step >= STEP_COUNT // 2:
            mean_weights += weights / (STEP_COUNT - STEP_COUNT // 2)
    return LogisticPredictor(mean_weights)


METHOD = Method(
    "adversarial_debiasing",
    "in",
    translatable("Training against a group detector"),
    translatable("Trains against an adversary that guesses the group from risk and outcome."),
    fit,
    learner_usage="none",
)
