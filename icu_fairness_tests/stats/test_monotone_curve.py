import numpy as np
import pytest
from scipy.special import expit

from icu_fairness.stats.monotone_curve import fit_monotone_curve


def fit_curve(scores, y_true):
    levels, level_indices = np.unique(scores, return_inverse=True)
    return fit_monotone_curve(levels, np.bincount(level_indices, y_true), np.bincount(level_indices).astype(float))


def draw_outcomes(log_odds):
    return np.random.default_rng(1).random(len(log_odds)) < expit(log_odds)


def test_curve_recovers_true_log_odds_from_distorted_score():
    log_odds = np.random.default_rng(0).normal(-2.5, 1.5, 60_000)
    points = np.array([-4.0, -3, -2, -1, 0])
    curve = fit_curve(np.exp(3 * log_odds), draw_outcomes(log_odds))
    assert curve.predict_log_odds(np.exp(3 * points)) == pytest.approx(points, abs=0.15)


def test_curve_keeps_jump_between_two_populations():
    rng = np.random.default_rng(0)
    is_icu = rng.random(100_000) < 0.3
    log_odds = rng.normal(-5, 0.4, len(is_icu)) + 5 * is_icu
    y_true = draw_outcomes(log_odds)
    risk = expit(fit_curve(log_odds, y_true).predict_log_odds(log_odds))
    assert risk[~is_icu].sum() == pytest.approx(y_true[~is_icu].sum(), rel=0.1)


@pytest.mark.parametrize("seed", range(20))
def test_curve_is_finite_and_increasing_on_any_data(seed):
    rng = np.random.default_rng(seed)
    log_odds = rng.normal(rng.uniform(-8, 2), 10 ** rng.uniform(-1, 1.5), int(10 ** rng.uniform(0, 3.5)))
    curve = fit_curve(rng.choice([-1, 1]) * log_odds.round(seed % 3), draw_outcomes(log_odds))
    assert np.isfinite(curve.log_odds).all()
    assert (np.diff(curve.log_odds) > 0).all()
