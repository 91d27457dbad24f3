"""The post-processing methods, against aif360, fairlearn and their defining properties."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

from icu_fairness.mitigations.aif360_adapter import build_binary_label_dataset
from icu_fairness.mitigations.base import PredictorInputs
from icu_fairness.mitigations.postprocessing import quantile_sampling, reject_option, threshold_optimizer
from icu_fairness.mitigations.postprocessing.shrinkage import shrink_group_estimates
from icu_fairness.mitigations.thresholds import ThresholdPolicy
from icu_fairness.mitigations.training import build_fit_context


@pytest.fixture(scope="module")
def three_group_stays():
    """The inputs and outcomes of 50,000 stays with uniform risks."""
    rng = np.random.default_rng(0)
    return PredictorInputs(None, rng.integers(0, 3, 50_000), rng.random(50_000)), rng.random(50_000) < 0.2


@pytest.mark.parametrize(
    ("name", "metrics"),
    [
        ("equalized_odds", ["recall", "false_positive_rate"]),
        ("threshold_optimizer", ["recall"]),
        ("reject_option", ["flag_rate"]),
        ("group_thresholds", ["recall"]),
    ],
)
@pytest.mark.parametrize("severity_gap", [1.2, -1.2])
def test_method_closes_its_gap_in_either_direction(get_scenario, name, metrics, severity_gap):
    scenario = get_scenario(12_000, severity_gap=severity_gap)
    assert scenario.compute_gaps(scenario.baseline, metrics, "train").min() > 0.15
    assert scenario.compute_gaps(scenario.get_fit(name), metrics, "train").max() < 0.04


@pytest.mark.parametrize("seed", range(4))
def test_reject_option_matches_aif360(seed, monkeypatch):
    from aif360.algorithms.postprocessing import RejectOptionClassification

    rng = np.random.default_rng(seed)
    group_index = rng.integers(0, 2, 400)
    risk = rng.beta(2, 3 + 3 * group_index)
    y_true = rng.random(400) < risk
    labelled_dataset = build_binary_label_dataset(group_index, y_true)
    scored_dataset = labelled_dataset.copy(deepcopy=True)
    scored_dataset.scores = risk[:, None]
    reference = RejectOptionClassification([{"group": 1}], [{"group": 0}], num_class_thresh=20, num_ROC_margin=12)
    with warnings.catch_warnings(action="error", category=UserWarning):  # it warns when no candidate is feasible
        reference.fit(labelled_dataset, scored_dataset)

    monkeypatch.setattr(reject_option, "MARGIN_COUNT", 12)
    inputs, policy = PredictorInputs(None, group_index, risk), ThresholdPolicy(0.5, is_paper_protocol=True)
    predictor = reject_option.search_threshold_and_margin(inputs, y_true, 1, np.linspace(0.01, 0.99, 20), 0.05, policy)
    assert predictor.threshold == pytest.approx(reference.classification_threshold)
    assert predictor.margin == pytest.approx(reference.ROC_margin)
    assert (predictor(inputs) == reference.predict(scored_dataset).labels.ravel()).all()


@pytest.mark.filterwarnings("ignore:The value of `prefit`")  # fairlearn warns about its internal clone
def test_threshold_optimizer_matches_fairlearn_probabilities(get_scenario):
    from fairlearn.postprocessing import ThresholdOptimizer

    scenario = get_scenario(3000, severity_gap=1)
    training = scenario.training
    inputs = replace(training.inputs, base_risk=scenario.baseline.out_of_fold.risk)
    predictor = threshold_optimizer.fit(inputs, training.y_true, build_fit_context(training, scenario.study))

    identity = LinearRegression().fit([[0.0], [1.0]], [0.0, 1.0])
    reference = ThresholdOptimizer(
        estimator=identity, constraints="true_positive_rate_parity", prefit=True, predict_method="predict"
    )
    arguments = {"X": inputs.base_risk[:, None], "sensitive_features": inputs.group_index}
    reference.fit(**arguments, y=training.y_true.astype(int))
    assert predictor(inputs) == pytest.approx(reference._pmf_predict(**arguments)[:, 1])


@pytest.mark.filterwarnings("ignore:The value of `prefit`")
@pytest.mark.parametrize("decimals", [2, 6], ids=["tied risks", "distinct risks"])
def test_merging_non_event_runs_changes_no_threshold(get_scenario, monkeypatch, decimals):
    scenario = get_scenario(3000, severity_gap=1)
    training = scenario.training
    inputs = replace(training.inputs, base_risk=scenario.baseline.out_of_fold.risk.round(decimals))
    arguments = inputs, training.y_true, build_fit_context(training, scenario.study)
    actual = threshold_optimizer.fit(*arguments)
    monkeypatch.setattr(threshold_optimizer, "_merge_non_event_runs", lambda sample: sample.risk)
    np.testing.assert_equal(vars(actual), vars(threshold_optimizer.fit(*arguments)))


def test_unweighted_quantile_sample_equals_input_rows(three_group_stays):
    inputs, y_true = three_group_stays
    sample = quantile_sampling.sample_risk_quantiles(inputs, y_true)
    order = np.lexsort((inputs.base_risk, y_true, inputs.group_index))
    assert np.array_equal(sample.group_index, inputs.group_index[order])
    assert np.array_equal(sample.y_true, y_true[order])
    assert np.array_equal(sample.risk, inputs.base_risk[order])


def test_quantile_sample_above_max_rows_keeps_weighted_rates(three_group_stays, monkeypatch):
    inputs, y_true = three_group_stays
    monkeypatch.setattr(quantile_sampling, "MAX_ROWS", 10_000)
    sample = quantile_sampling.sample_risk_quantiles(inputs, y_true, event_weight=4)
    assert len(sample.y_true) <= 10_006
    assert sample.y_true.mean() == pytest.approx(4 * y_true.sum() / (3 * y_true.sum() + 50_000), abs=1e-3)
    sampled_risks = sample.risk[sample.y_true & (sample.group_index == 2)]
    input_risks = inputs.base_risk[y_true & (inputs.group_index == 2)]
    assert (sampled_risks > 0.3).mean() == pytest.approx((input_risks > 0.3).mean(), abs=1 / len(sampled_risks))


def test_quantile_sample_keeps_all_rows_of_small_group():
    rng = np.random.default_rng(0)
    inputs = PredictorInputs(None, np.repeat([0, 1], [400_000, 500]), rng.random(400_500))
    sample = quantile_sampling.sample_risk_quantiles(inputs, rng.random(400_500) < 0.2)
    assert np.bincount(sample.group_index).tolist() == [pytest.approx(50_000, rel=0.01), 500]


def test_shrinkage_keeps_large_deviation_and_removes_noise():
    estimates, variances = np.array([0.05, 2.0, -0.1, 0.35]), np.array([0.005, 0.03, 0.03, 0.09])
    common_value, deviations = shrink_group_estimates(estimates, variances, slab_scale=1.5, shrink_common_to_zero=True)
    assert common_value + deviations == pytest.approx([0, 2, 0, 0], abs=0.04)
