"""Spike-and-slab shrinkage of per-group estimates, so that a small group is not corrected for its sampling noise."""

import numpy as np

from icu_fairness.types.arrays import FloatArray

_SLAB_PROBABILITY = 0.1  # the prior probability that a group deviates from the common value


def shrink_group_estimates(
    estimates: FloatArray, variances: FloatArray, slab_scale: float, shrink_common_to_zero: bool
) -> tuple[float, FloatArray]:
    """Return the posterior means of the groups' common value, and of each group's deviation from it.

    Under the prior, most groups equal the common value (the spike), and a few deviate with the standard deviation
    `slab_scale` (the slab). Under a single normal prior, one biased group would weaken the shrinkage of all the others.
    With `shrink_common_to_zero`, the common value has the same prior around 0; otherwise its prior is flat.
    """
    standard_errors = np.sqrt(variances)
    # Integrate over the common value on a grid around the estimates, with a last point for the spike at 0.
    grid = np.unique(estimates[:, None] + np.minimum(standard_errors, slab_scale)[:, None] * np.linspace(-5, 5, 81))
    common_values = np.append(grid, 0.0)
    prior = np.append(np.gradient(grid), 0.0)
    if shrink_common_to_zero:
        prior *= _SLAB_PROBABILITY * np.exp(_compute_normal_log_density(common_values, slab_scale**2))
        prior[-1] = 1 - _SLAB_PROBABILITY
    residuals = estimates - common_values[:, None]
    log_slab_density = np.log(_SLAB_PROBABILITY) + _compute_normal_log_density(residuals, variances + slab_scale**2)
    log_spike_density = np.log(1 - _SLAB_PROBABILITY) + _compute_normal_log_density(residuals, variances)
    log_mixture_density = np.logaddexp(log_slab_density, log_spike_density)
    log_posterior = log_mixture_density.sum(axis=1) + np.log(np.maximum(prior, 1e-300))
    posterior = np.exp(log_posterior - log_posterior.max())
    posterior /= posterior.sum()
    slab_posterior = np.exp(log_slab_density - log_mixture_density)
    deviations = slab_posterior * residuals * slab_scale**2 / (slab_scale**2 + variances)
    return float(posterior @ common_values), posterior @ deviations


def _compute_normal_log_density(value: FloatArray, variance: FloatArray | float) -> FloatArray:
    return -0.5 * (value**2 / variance + np.log(2 * np.pi * variance))
