"""Kamishima, Akaho, Asoh and Sakuma's prejudice remover (2012).

aif360's implementation writes patient data to temporary files and has an incorrect gradient, so SciPy's L-BFGS
minimises the objective here.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.special import expit, logit, xlogy

from icu_fairness.mitigations.base import FitContext, Method, Predictor, PredictorInputs
from icu_fairness.mitigations.inprocessing.linear import compute_logits, compute_weight_gradient, mask_intercept
from icu_fairness.mitigations.matrix import Matrix, to_dense
from icu_fairness.types.arrays import BoolArray, FloatArray
from icu_fairness.types.messages import translatable

_GroupTrainingData = tuple[Matrix, BoolArray]  # one group's features and outcomes
_GRADIENT_TOLERANCE = 0.01  # in standard errors of the weights
_MAX_HESSIAN_ROWS = 50_000  # a preconditioner needs only an approximate Hessian


@dataclass(frozen=True, repr=False)
class GroupLogisticPredictor:
    weights: FloatArray  # one row per group

    def __call__(self, inputs: PredictorInputs) -> FloatArray:
        logits = np.empty(len(inputs.group_index))
        for group, weights in enumerate(self.weights):
            row_mask = inputs.group_index == group
            logits[row_mask] = compute_logits(inputs.matrix[row_mask], weights)
        return expit(logits)


def compute_loss_and_gradient(
    weights: FloatArray, groups: list[_GroupTrainingData], eta: float, c: float
) -> tuple[float, FloatArray]:
    """Return the objective and its gradient with respect to `weights`, which has one row per group.

    The objective is the log-loss, plus `eta` times the mutual information of risk and group, plus a ridge penalty of
    strength 1 / `c`.
    """
    logits = [compute_logits(matrix, group_weights) for (matrix, _), group_weights in zip(groups, weights, strict=True)]
    risks = [expit(group_logits) for group_logits in logits]
    group_sizes = [len(risk) for risk in risks]
    mean_risks = np.clip([risk.mean() for risk in risks], 1e-12, 1 - 1e-12)
    pooled_risk = np.average(mean_risks, weights=group_sizes)
    divergences = xlogy(mean_risks, mean_risks / pooled_risk)
    divergences += xlogy(1 - mean_risks, (1 - mean_risks) / (1 - pooled_risk))

    gradient = mask_intercept(weights) / c
    loss = eta * divergences @ group_sizes + np.sum(gradient * weights) / 2
    for group, (matrix, y_true) in enumerate(groups):
        risk, penalty_slope = risks[group], eta * (logit(mean_risks[group]) - logit(pooled_risk))
        loss += np.logaddexp(0, logits[group]).sum() - logits[group] @ y_true
        gradient[group] += compute_weight_gradient(matrix, risk - y_true + penalty_slope * risk * (1 - risk))
    return float(loss), gradient


@dataclass(frozen=True, repr=False)
class _WhiteningPreconditioner:
    """A change of variables under which the Hessian of the ridge log-loss is near the identity.

    With it, L-BFGS takes about ten iterations instead of hundreds.
    """

    is_common: BoolArray  # one entry per weight, beginning with the intercept
    inverse_cholesky: FloatArray  # the inverse Cholesky factor of the common weights' block
    rare_scale: FloatArray  # the rare categories' weights are only scaled

    @classmethod
    def from_weights(cls, matrix: Matrix, weights: FloatArray, c: float, is_common_column: BoolArray) -> Self:
        risk = expit(compute_logits(matrix, weights).clip(-12, 12))
        variance, is_common = risk * (1 - risk), np.append(True, is_common_column)
        stride = math.ceil(len(risk) / _MAX_HESSIAN_ROWS)
        sampled_matrix = to_dense(matrix[::stride][:, is_common_column])
        common_matrix = np.column_stack([np.ones(len(sampled_matrix)), sampled_matrix])
        common_matrix *= np.sqrt(stride * variance[::stride, None])
        hessian = common_matrix.T @ common_matrix + np.diag(mask_intercept(np.full(is_common.sum(), 1 / c)))
        # The rare columns hold only 0 and 1, so each equals its square, and this is their Hessian diagonal.
        rare_diagonal = compute_weight_gradient(matrix, variance)[~is_common] + 1 / c
        return cls(is_common, solve_triangular(cholesky(hessian), np.eye(len(hessian))), rare_diagonal**-0.5)

    def to_weight_step(self, whitened_point: FloatArray) -> FloatArray:
        """Convert a point in the whitened variables to an offset from the initial weights."""
        return self._apply_factor(whitened_point, self.inverse_cholesky)

    def to_whitened_gradient(self, weight_gradient: FloatArray) -> FloatArray:
        """Convert a gradient with respect to the weights to one with respect to the whitened variables."""
        return self._apply_factor(weight_gradient, self.inverse_cholesky.T)

    def _apply_factor(self, vector: FloatArray, factor: FloatArray) -> FloatArray:
        scaled = np.empty_like(vector)
        scaled[self.is_common] = factor @ vector[self.is_common]
        scaled[~self.is_common] = self.rare_scale * vector[~self.is_common]
        return scaled


def fit(inputs: PredictorInputs, y_true: BoolArray, context: FitContext, eta: float = 25.0) -> Predictor:
    """Fit one logistic regression per group, starting from the pooled weights. `eta` is the weight of the penalty."""
    from scipy.optimize import minimize

    pooled_weights, c = context.learner.get_logistic_warm_start(inputs.matrix, y_true)
    group_masks = [inputs.group_index == group for group in range(context.group_count)]
    groups = [(inputs.matrix[row_mask].astype(float), y_true[row_mask]) for row_mask in group_masks]
    preconditioners = [
        _WhiteningPreconditioner.from_weights(matrix, pooled_weights, c, context.columns.is_common)
        for matrix, _ in groups
    ]

    def to_weights(whitened_point: FloatArray) -> FloatArray:
        pairs = zip(preconditioners, whitened_point.reshape(context.group_count, -1), strict=True)
        return pooled_weights + np.array([preconditioner.to_weight_step(point) for preconditioner, point in pairs])

    def compute_whitened_objective(whitened_point: FloatArray) -> tuple[float, FloatArray]:
        loss, gradients = compute_loss_and_gradient(to_weights(whitened_point), groups, eta, c)
        pairs = zip(preconditioners, gradients, strict=True)
        return loss, np.concatenate([preconditioner.to_whitened_gradient(row) for preconditioner, row in pairs])

    initial_point = np.zeros(context.group_count * len(pooled_weights))
    solution = minimize(
        compute_whitened_objective, initial_point, method="L-BFGS-B", jac=True, options={"gtol": _GRADIENT_TOLERANCE}
    )
    return GroupLogisticPredictor(to_weights(solution.x))


METHOD = Method(
    "prejudice_remover",
    "in",
    translatable("Training with a penalty on the gap"),
    translatable("Trains one logistic regression per group, with a penalty on the gap in mean risk."),
    fit,
    learner_usage="none",
    needs_group_to_predict=True,
)
