"""`fit_calibration_curve`, against scikit-learn's unpenalized logistic regression."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from icu_fairness.stats.calibration import fit_calibration_curve


@pytest.mark.parametrize("scale", [0.3, 1, 40])
@pytest.mark.parametrize("shift", [-6, 0, 100])
def test_calibration_curve_matches_sklearn_at_any_scale_and_shift(scale, shift):
    rng = np.random.default_rng(0)
    score = rng.normal(size=500)
    y_true = rng.random(500) < expit(1.5 * score - 2)
    reference = LogisticRegression(penalty=None, tol=1e-10).fit(score[:, None], y_true)
    points = scale * score + shift
    risk = fit_calibration_curve(points, y_true).predict_risk(points)
    assert risk == pytest.approx(reference.predict_proba(score[:, None])[:, 1], abs=1e-4)


def test_calibration_curve_warm_started_on_subsample_converges_to_exact_fit():
    rng = np.random.default_rng(0)
    score = rng.normal(-2, 1, 100_000)
    y_true = rng.random(len(score)) < expit(0.3 + 0.8 * score)
    reference = LogisticRegression(penalty=None, solver="newton-cholesky", tol=1e-12).fit(score[:, None], y_true)
    curve = fit_calibration_curve(score, y_true)
    assert [curve.intercept, curve.slope] == pytest.approx([reference.intercept_[0], reference.coef_[0, 0]], abs=1e-8)
