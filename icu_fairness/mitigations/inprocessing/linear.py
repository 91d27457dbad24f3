"""Linear algebra for the logistic models with custom objectives. A weight vector begins with the intercept."""

import numpy as np

from icu_fairness.mitigations.matrix import Matrix
from icu_fairness.types.arrays import FloatArray


def compute_logits(matrix: Matrix, weights: FloatArray) -> FloatArray:
    return weights[0] + matrix @ weights[1:]


def compute_weight_gradient(matrix: Matrix, logit_gradient: FloatArray) -> FloatArray:
    """Return a loss's gradient with respect to the weights, given its gradient with respect to the logits."""
    return np.append(logit_gradient.sum(), matrix.T @ logit_gradient)


def mask_intercept(weights: FloatArray) -> FloatArray:
    """Return a copy of `weights` with the intercept set to zero, since the ridge penalty excludes it."""
    slopes = weights.copy()
    slopes[..., 0] = 0
    return slopes
