import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from icu_fairness.stats.calibration import fit_calibration_curve
from icu_fairness.stats.logistic import StepControl, fit_logistic_regression


def simulate_data(feature_count):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(feature_count, 500)).round(1)
    return features, rng.random(500) < expit(features.sum(axis=0) - 1)


def fit_from_zeros(features, y_true, prior_precision, norm="max_coefficient", offset=None):
    zeros = np.zeros(len(features) + 1)
    return fit_logistic_regression(
        features,
        y_true,
        initial_coefficients=zeros,
        prior_mean=zeros,
        prior_precision=zeros + prior_precision,
        step_control=StepControl(norm, max_length=1, tolerance=1e-6, max_iterations=30),
        offset=offset,
    )


def fit_scikit_learn(features, y_true, penalty=1e-12):
    model = LogisticRegression(C=1 / penalty, solver="newton-cholesky", tol=1e-10).fit(features.T, y_true)
    return np.append(model.intercept_, model.coef_)


@pytest.mark.parametrize("norm", ["log_odds_rms", "max_coefficient"])
def test_ridge_coefficients_match_scikit_learn(norm):
    features, y_true = simulate_data(3)
    fit = fit_from_zeros(features, y_true, [0, 5, 5, 5], norm)
    assert fit.coefficients == pytest.approx(fit_scikit_learn(features, y_true, penalty=5), abs=1e-6)


def test_offset_is_subtracted_from_coefficients():
    features, y_true = simulate_data(2)
    fit = fit_from_zeros(features, y_true, 0, offset=0.5 + 2 * features[0])
    assert fit.coefficients == pytest.approx(fit_scikit_learn(features, y_true) - [0.5, 2, 0], abs=1e-6)


def test_intercept_only_fit_has_closed_form():
    fit = fit_from_zeros(np.empty((0, 100)), np.arange(100) < 20, 0)
    assert fit.coefficients == pytest.approx([logit(0.2)])
    assert fit.covariance.item() == pytest.approx(1 / 20 + 1 / 80, rel=1e-5)


def test_rare_indicator_far_from_offset_converges():
    row_index = np.arange(20_000)
    is_member = row_index < 40
    y_true = np.where(is_member, row_index % 2 == 0, row_index % 10 == 0)
    fit = fit_from_zeros(is_member[None, :].astype(float), y_true, 0, offset=np.where(is_member, -7, logit(0.1)))
    assert fit.coefficients == pytest.approx([0, 7], abs=1e-6)


def test_calibration_curve_matches_scikit_learn():
    features, y_true = simulate_data(1)
    curve = fit_calibration_curve(features[0], y_true)
    assert [curve.intercept, curve.slope] == pytest.approx(fit_scikit_learn(features, y_true), abs=1e-6)


def test_calibration_curve_from_counts_matches_scikit_learn():
    features, y_true = simulate_data(1)
    scores, score_index, trial_counts = np.unique(features[0], return_inverse=True, return_counts=True)
    curve = fit_calibration_curve(scores, np.bincount(score_index, y_true), trial_counts=trial_counts)
    assert [curve.intercept, curve.slope] == pytest.approx(fit_scikit_learn(features, y_true), abs=1e-6)


def test_high_prior_precision_fixes_calibration_slope_at_1():
    features, y_true = simulate_data(1)
    assert fit_calibration_curve(3 * features[0], y_true, (1e-4, 1e12)).slope == pytest.approx(1)
