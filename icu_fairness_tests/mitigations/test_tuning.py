"""The selection of the baseline's C, against scikit-learn's cross-validation."""

import statistics

import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from icu_fairness.mitigations import estimators, tuning
from icu_fairness.mitigations.registry import load_method
from icu_fairness.mitigations.training import fit_method
from icu_fairness.pipeline import stages
from icu_fairness.study import load_study
from icu_fairness_support.studies import load_cohort_from_files


@pytest.mark.parametrize("code_feature_count", [0, 1])
def test_selected_c_minimizes_cross_validated_log_loss(get_scenario, code_feature_count):
    scenario = get_scenario(6000, code_feature_count=code_feature_count)
    matrix, y_true = scenario.training.inputs.matrix, scenario.training.y_true

    def predict_held_out(c):
        estimator = LogisticRegression(C=c, tol=1e-7, solver="newton-cholesky")
        folds = PredefinedSplit(scenario.training.fold)
        return cross_val_predict(estimator, matrix, y_true, cv=folds, method="predict_proba")[:, 1]

    risk_by_c = {c: predict_held_out(c) for c in estimators.C_GRID}
    best_c = min(risk_by_c, key=lambda c: log_loss(y_true, risk_by_c[c]))
    assert scenario.baseline.baseline_fits.parameters == {"C": best_c}
    assert scenario.baseline.out_of_fold.risk == pytest.approx(risk_by_c[best_c], abs=0.01)


def test_all_folds_are_fitted_when_one_fold_selects_c(get_scenario, monkeypatch):
    scenario = get_scenario(6000)
    monkeypatch.setattr(tuning, "TARGET_VALIDATION_STAY_COUNT", 500)
    monkeypatch.setattr(estimators, "C_GRID", [scenario.baseline.baseline_fits.parameters["C"]])
    refit = scenario.fit_uncached(load_method("baseline"))
    assert refit.out_of_fold.risk == pytest.approx(scenario.baseline.out_of_fold.risk, abs=1e-3)


@pytest.mark.slow
def test_selected_c_on_stroke_trial_is_among_tied_best(public_study_factory):
    """The total log-loss is about 30 higher at 0.01. From 0.1 on it differs by under 2, so a few stays can decide."""
    path = public_study_factory("stroke-trial")
    base_study, (_, rows) = load_study(path), load_cohort_from_files(path)

    def select_parameters(seed):
        study = base_study.model_copy(update={"audit": base_study.audit.model_copy(update={"seed": seed})})
        features = stages.encode_features(stages.make_split(stages.make_cohort(rows, study), study), study)
        return fit_method(load_method("baseline"), features.training, None, study).baseline_fits.parameters

    assert statistics.median(values := [select_parameters(seed)["C"] for seed in range(4)]) == min(values) == 0.1
