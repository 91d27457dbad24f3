import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

from icu_fairness.stats.decomposition import Covariates, decompose_mean_difference


def simulate_two_groups(seed, row_count):
    """The first group's mean outcome is higher by 2 through x, by -0.5 through y, and by an unexplained 1.5."""
    rng = np.random.default_rng(seed)
    is_first = rng.random(row_count) < 0.4
    x, y = rng.normal(size=row_count) + is_first, rng.normal(size=row_count) + is_first
    return pd.DataFrame({"x": x, "y": y}), is_first, 2 * x - 0.5 * y + 1.5 * is_first + rng.normal(size=row_count)


def decompose_all_rows(features, is_first, outcome):
    row_mask, sample_weight = np.ones(len(outcome), dtype=bool), np.ones(len(outcome))
    return decompose_mean_difference(Covariates.from_features(features), is_first, row_mask, outcome, sample_weight)


def test_contributions_sum_to_mean_difference():
    features, is_first, outcome = simulate_two_groups(0, 4000)
    expected = outcome[is_first].mean() - outcome[~is_first].mean()
    assert decompose_all_rows(features, is_first, outcome).contributions.sum() == pytest.approx(expected)


def test_contributions_match_scikit_learn_regression():
    features, is_first, outcome = simulate_two_groups(0, 4000)
    coefficients = LinearRegression().fit(features.assign(group=is_first), outcome).coef_
    expected = coefficients * [*(features[is_first].mean() - features[~is_first].mean()), 1]
    assert decompose_all_rows(features, is_first, outcome).contributions == pytest.approx(expected, abs=0.01)


@pytest.fixture(scope="module")
def replicates():
    return [decompose_all_rows(*simulate_two_groups(seed, 1000)) for seed in range(300)]


def test_contributions_are_unbiased(replicates):
    mean_contributions = np.mean([replicate.contributions for replicate in replicates], axis=0)
    assert mean_contributions == pytest.approx([2, -0.5, 1.5], abs=0.03)


def test_standard_errors_match_sampling_deviation(replicates):
    standard_errors = np.mean([np.linalg.norm(replicate.influence, axis=0) for replicate in replicates], axis=0)
    expected = np.std([replicate.contributions for replicate in replicates], axis=0)
    assert standard_errors == pytest.approx(expected, rel=0.12)
