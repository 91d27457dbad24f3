import numpy as np
import pytest
from scipy.stats import binomtest, chi2, norm

from icu_fairness.stats.intervals import (
    ClusterIndex,
    estimate_binomial_proportion,
    estimate_difference,
    estimate_poisson_rate,
)

Z999 = norm.isf(0.0005)


def test_chunked_cell_moments_match_full_contingency_table():
    rng = np.random.default_rng(0)
    patient_indices, cells = np.sort(rng.integers(0, 30_000, 50_000)), rng.integers(0, 6, 50_000).astype(np.uint8)
    table = np.zeros((30_000, 6))
    np.add.at(table, (patient_indices, cells), 1)
    totals, cross_products = ClusterIndex(patient_indices).compute_cell_moments(cells, 6)
    assert np.array_equal(totals, table.sum(axis=0))
    assert np.array_equal(cross_products, table.T @ table)


def test_difference_of_proportions_has_newcombe_interval():
    """Newcombe's worked example: 56/70 minus 48/80 is 0.0524 to 0.3339 by the hybrid score method."""
    difference = estimate_difference(estimate_binomial_proportion(0.8, 70), estimate_binomial_proportion(0.6, 80))
    assert difference.compute_interval() == pytest.approx((0.0524, 0.3339), abs=1e-4)


def test_proportion_has_clopper_pearson_interval_at_large_z():
    expected = tuple(binomtest(2, 15).proportion_ci(0.999, "exact"))
    assert estimate_binomial_proportion(2 / 15, 15).compute_interval(Z999) == pytest.approx(expected)


def test_poisson_rate_has_garwood_interval_at_large_z():
    y_true, exposure = np.arange(15) < 2, np.full(15, 0.024)
    rate = estimate_poisson_rate(y_true, exposure, ClusterIndex(np.arange(15)), None)
    expected = np.array([chi2.ppf(0.0005, 4), chi2.isf(0.0005, 6)]) / 2 / exposure.sum()
    assert rate.compute_interval(Z999) == pytest.approx(expected)
