"""The in-processing methods, against finite differences, the papers' formulas and scikit-learn."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import approx_fprime
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from icu_fairness.mitigations.inprocessing import adversarial_debiasing, exponentiated_gradient, prejudice_remover
from icu_fairness.mitigations.registry import load_method
from icu_fairness.mitigations.training import build_fit_context

ERROR_RATES = ["recall", "false_positive_rate"]


def generate_batch(rng, group_count):
    """Return the features, outcomes and groups of 200 stays."""
    return rng.normal(size=(200, 3)), rng.random(200) < 0.3, rng.integers(0, group_count, 200)


def assert_gradient_matches(gradient, compute_loss, point):
    assert gradient.ravel() == pytest.approx(approx_fprime(point.ravel(), compute_loss, 1e-7), rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("group_count", [2, 3])
def test_prejudice_remover_gradient_matches_finite_differences(group_count):
    rng = np.random.default_rng(group_count)
    matrix, y_true, group_index = generate_batch(rng, group_count)
    groups = [(matrix[group_index == group] + group, y_true[group_index == group]) for group in range(group_count)]

    def compute_objective(flat_weights):
        return prejudice_remover.compute_loss_and_gradient(flat_weights.reshape(group_count, 4), groups, 25, 0.5)

    weights = rng.normal(size=group_count * 4)
    assert_gradient_matches(compute_objective(weights)[1], lambda point: compute_objective(point)[0], weights)


@pytest.mark.parametrize("group_count", [2, 3])
def test_adversarial_gradients_match_finite_differences(group_count):
    rng = np.random.default_rng(group_count)
    matrix, y_true, group_index = generate_batch(rng, group_count)
    weights, adversary_weights = rng.normal(size=4), rng.normal(size=(group_count, 4))

    def compute_predictor_loss(weights):
        return log_loss(y_true, expit(weights[0] + matrix @ weights[1:]))

    def compute_adversary_loss(weights, adversary_weights):
        intercepts, slopes = adversary_weights.reshape(group_count, 2, 2).transpose(1, 2, 0)[:, y_true.astype(int)]
        soft_flag = expit(weights[0] + matrix @ weights[1:] + 1)
        return log_loss(group_index, softmax(intercepts + slopes * (soft_flag[:, None] - 0.5), axis=1))

    gradients = adversarial_debiasing.compute_gradients(weights, adversary_weights, matrix, y_true, group_index, -1)
    assert_gradient_matches(gradients[0], compute_predictor_loss, weights)
    assert_gradient_matches(gradients[1], partial(compute_adversary_loss, adversary_weights=adversary_weights), weights)
    assert_gradient_matches(gradients[2], partial(compute_adversary_loss, weights), adversary_weights)


def test_debiased_gradient_removes_projection_on_adversary_gradient():
    gradient = adversarial_debiasing.compute_debiased_gradient(np.array([3.0, 4.0]), np.array([2.0, 0.0]), alpha=0.5)
    assert gradient == pytest.approx([-1, 4])


def test_prejudice_remover_objective_matches_paper():
    rng = np.random.default_rng(0)
    matrix = np.column_stack([np.ones(50), rng.normal(size=(50, 2))])
    y_true, group_index, weights = rng.random(50) < 0.4, np.arange(50) % 2, rng.normal(size=(2, 3))
    risk = expit((matrix * weights[group_index]).sum(axis=1))
    group_risk = np.array([risk[group_index == group].mean() for group in (0, 1)])[group_index]
    prejudice_index = np.sum(
        risk * np.log(group_risk / risk.mean()) + (1 - risk) * np.log((1 - group_risk) / (1 - risk.mean()))
    )
    expected = -np.log(np.where(y_true, risk, 1 - risk)).sum() + 7 * prejudice_index + np.sum(weights[:, 1:] ** 2) / 2
    groups = [(matrix[group_index == group, 1:], y_true[group_index == group]) for group in (0, 1)]
    assert prejudice_remover.compute_loss_and_gradient(weights, groups, eta=7, c=1)[0] == pytest.approx(expected)


@pytest.mark.parametrize("code_feature_count", [0, 2])
def test_prejudice_remover_without_penalty_matches_sklearn_per_group(get_scenario, code_feature_count):
    scenario = get_scenario(8000, code_feature_count=code_feature_count)
    inputs, y_true, baseline_fits = scenario.training.inputs, scenario.training.y_true, scenario.baseline.baseline_fits
    assert sparse.issparse(inputs.matrix) == bool(code_feature_count)
    context = replace(build_fit_context(scenario.training, scenario.study), baseline_learner=baseline_fits.full_fit)
    risk = prejudice_remover.fit(inputs, y_true, context, eta=0)(inputs)
    for row_mask in (inputs.group_index == 0, inputs.group_index == 1):
        matrix = inputs.matrix[row_mask].astype(float)
        reference = LogisticRegression(**baseline_fits.parameters, solver="newton-cg", tol=1e-9)
        expected_risk = reference.fit(matrix, y_true[row_mask]).predict_proba(matrix)[:, 1]
        assert risk[row_mask] == pytest.approx(expected_risk, abs=0.002)


@pytest.mark.parametrize(
    ("name", "parameter", "values", "metrics"),
    [
        pytest.param("prejudice_remover", "eta", (0, 2, 25), ["flag_rate"], id="prejudice_remover"),
        pytest.param("adversarial_debiasing", "alpha", (0, 0.01, 3), ERROR_RATES, id="adversarial_debiasing"),
        pytest.param("exponentiated_gradient", "max_gap", (0.5, 0.08, 0.01), ERROR_RATES, id="exponentiated_gradient"),
    ],
)
def test_gap_decreases_with_mitigation_strength(get_scenario, name, parameter, values, metrics):
    scenario, method = get_scenario(12_000, severity_gap=1.2, fold_merge_factor=3), load_method(name)
    fits = [scenario.fit_uncached(replace(method, fit=partial(method.fit, **{parameter: value}))) for value in values]
    gaps = [scenario.compute_gaps(fit_result, metrics, "test").mean() for fit_result in fits]
    assert gaps[0] > gaps[1] > gaps[2]
    assert gaps[2] < gaps[0] / 3


def test_exponentiated_gradient_keeps_rates_and_parity_when_non_events_are_subsampled(get_scenario, monkeypatch):
    scenario = get_scenario(16_000, severity_gap=1)
    full_rates = scenario.compute_rates(scenario.get_fit("exponentiated_gradient"), ERROR_RATES, "train")
    monkeypatch.setattr(exponentiated_gradient, "_compute_non_event_sample_size", lambda *_: 3_500)
    subsampled_fit = scenario.fit_uncached(exponentiated_gradient.METHOD)
    assert scenario.compute_gaps(scenario.baseline, ERROR_RATES, "train").min() > 0.15
    assert scenario.compute_gaps(subsampled_fit, ERROR_RATES, "train").max() < 0.04
    assert 0 < np.abs(scenario.compute_rates(subsampled_fit, ERROR_RATES, "train") - full_rates).max() < 0.04
