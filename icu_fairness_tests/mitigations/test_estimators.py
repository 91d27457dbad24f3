"""`Learner`, against plain scikit-learn."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from icu_fairness.mitigations.encoding import FeatureEncoder


def test_sklearn_pipeline_of_encoder_and_estimator_reproduces_baseline_risks(get_scenario):
    scenario = get_scenario(6000)
    train, test = scenario.split.train, scenario.split.test
    pipeline = clone(make_pipeline(FeatureEncoder(), scenario.baseline.baseline_fits.full_fit.estimator))
    expected_risk = pipeline.fit(train.stays.features, train.y_true).predict_proba(test.stays.features)[:, 1]
    assert scenario.baseline.model.predict(test.stays).risk == pytest.approx(expected_risk, abs=1e-3)


@pytest.mark.parametrize("code_feature_count", [0, 2])
def test_warm_started_fit_matches_cold_fit(get_scenario, code_feature_count):
    scenario = get_scenario(8000, code_feature_count=code_feature_count)
    matrix, y_true = scenario.training.inputs.matrix, scenario.training.y_true
    assert sparse.issparse(matrix) == bool(code_feature_count)
    baseline_fits = scenario.baseline.baseline_fits
    sample_weight = np.random.default_rng(1).exponential(size=len(y_true)) * np.where(y_true, 3, 1)
    cold_fit = LogisticRegression(**baseline_fits.parameters, solver="newton-cg", tol=1e-9)
    cold_fit.fit(matrix.astype(float), y_true, sample_weight)
    warm_fit = baseline_fits.full_fit.fit(matrix, y_true, sample_weight)
    assert warm_fit.predict_risk(matrix) == pytest.approx(cold_fit.predict_proba(matrix)[:, 1], abs=0.01)
