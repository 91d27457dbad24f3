"""Metrics, gaps and their intervals, against scikit-learn, fairlearn, aif360, SciPy and worked examples."""

import numpy as np
import pandas as pd
import pytest
from fairlearn import metrics as fairlearn
from scipy.stats import binomtest
from sklearn import metrics as sklearn
from sklearn.linear_model import LogisticRegression

from icu_fairness.evaluation.disparities import EvaluationCriteria, compute_disaggregated_metrics
from icu_fairness.evaluation.groups import build_stay_groups
from icu_fairness.mitigations.aif360_adapter import build_binary_label_dataset
from icu_fairness.stats.calibration import compute_log_odds
from icu_fairness.types.messages import Code
from icu_fairness.types.patient_data import LabelledStays, Prediction, Stays
from icu_fairness_support.simulations import verdicts
from icu_fairness_support.simulations.hospitals import Hospital
from icu_fairness_support.studies import build_study

CRITERIA = EvaluationCriteria.from_study(build_study(), threshold_odds=0.25)


def compute_metrics(y_true, y_pred, is_male, risk=None, patient_indices=None):
    """Return the estimates for all stays, the estimates for men, and the tests of the men's gaps, each by name."""
    stay_count = len(y_true)
    groups = pd.DataFrame({"sex": pd.Categorical.from_codes(np.asarray(is_male, int), ["female", "male"])})
    no_columns, zeros = pd.DataFrame(index=range(stay_count)), np.zeros(stay_count)
    patient_indices = np.arange(stay_count) if patient_indices is None else patient_indices
    stays = LabelledStays(
        Stays(no_columns, groups, no_columns, zeros, patient_indices, zeros), np.asarray(y_true, bool)
    )
    prediction = Prediction(np.asarray(y_pred, bool), risk)
    metrics = compute_disaggregated_metrics(prediction, None, build_stay_groups(stays, {"sex": "female"}), CRITERIA)
    return (
        metrics.by_group["all", "all"].estimates,
        metrics.by_group["sex", "male"].estimates,
        {test.gap.name: test for test in metrics.disparity_tests},
    )


def test_auroc_of_small_group_matches_scikit_learn():
    rng = np.random.default_rng(0)
    risk, is_male = rng.random(4000), rng.random(4000) < 0.03
    y_true = rng.random(4000) < risk
    men = compute_metrics(y_true, risk > 0.5, is_male, risk)[1]
    assert men["auroc"].value == pytest.approx(sklearn.roc_auc_score(y_true[is_male], risk[is_male]))


@pytest.mark.parametrize("seed", range(10))
def test_metrics_match_reference_libraries(seed):
    from aif360.metrics import ClassificationMetric

    rng = np.random.default_rng(seed)
    stay_count = rng.integers(150, 900)
    is_male, risk = rng.random(stay_count) < rng.uniform(0.3, 0.7), rng.beta(2, 4, stay_count).round(2).clip(0.01)
    y_true, y_pred = rng.random(stay_count) < risk, risk + 0.1 * is_male * rng.normal() > 0.35
    overall, men, gaps = compute_metrics(y_true, y_pred, is_male, risk)
    aif360_metrics = ClassificationMetric(
        build_binary_label_dataset(is_male, y_true),
        build_binary_label_dataset(is_male, y_pred),
        [{"group": 1}],
        [{"group": 0}],
    )
    by_sex = fairlearn.MetricFrame(
        metrics={"recall": fairlearn.true_positive_rate, "flags": fairlearn.selection_rate,
                 "fpr": fairlearn.false_positive_rate},
        y_true=y_true, y_pred=y_pred, sensitive_features=is_male,
    ).by_group  # fmt: skip
    expected_slope = (
        LogisticRegression(penalty=None, solver="newton-cholesky", tol=1e-12)
        .fit(compute_log_odds(risk)[:, None], y_true)
        .coef_[0, 0]
    )
    pairs = [
        (overall["accuracy"], aif360_metrics.accuracy()),
        (overall["recall"], aif360_metrics.recall()),
        (overall["precision"], aif360_metrics.precision()),
        (overall["true_positives"], aif360_metrics.num_true_positives()),
        (overall["false_positives"], aif360_metrics.num_false_positives()),
        (overall["missed_deaths"], aif360_metrics.num_false_negatives()),
        (overall["f2"], sklearn.fbeta_score(y_true, y_pred, beta=2)),
        (overall["auroc"], sklearn.roc_auc_score(y_true, risk)),
        (overall["brier"], sklearn.brier_score_loss(y_true, risk)),
        (men["recall"], by_sex["recall"][True]),
        (men["flag_rate"], by_sex["flags"][True]),
        (men["false_positive_rate"], by_sex["fpr"][True]),
        (gaps["disparate_impact"].estimate, aif360_metrics.disparate_impact()),
        (gaps["disparate_impact"].estimate, by_sex["flags"][True] / by_sex["flags"][False]),
        (gaps["recall_gap"].estimate, aif360_metrics.equal_opportunity_difference()),
        (gaps["average_abs_odds_difference"].estimate, aif360_metrics.average_abs_odds_difference()),
        (
            gaps["average_abs_odds_difference"].estimate,
            fairlearn.equalized_odds_difference(y_true, y_pred, sensitive_features=is_male, agg="mean"),
        ),
    ]
    assert [estimate.value for estimate, _ in pairs] == pytest.approx(
        [expected for _, expected in pairs], abs=1e-9, rel=0
    )
    assert overall["calibration_slope"].value == pytest.approx(expected_slope, abs=1e-6)


@pytest.mark.parametrize(
    ("confusion", "accuracy", "recall"),
    [
        ((3668, 57, 213, 102), 0.93, 0.32),
        ((266, 63, 44, 271), 0.83, 0.86),
        ((3526, 215, 323, 3372), 0.93, 0.91),
        ((3674, 51, 223, 92), 0.93, 0.29),
        ((4414, 65, 275, 94), 0.93, 0.25),
        ((4471, 8, 341, 28), 0.93, 0.08),
        ((3666, 59, 228, 87), 0.93, 0.28),
        ((3111, 614, 50, 265), 0.84, 0.84),
    ],
)
def test_paper_confusion_matrices_give_published_accuracy_and_recall(confusion, accuracy, recall):
    stay_cells = np.repeat(range(4), confusion)
    overall, *_ = compute_metrics(stay_cells // 2, stay_cells % 2, np.arange(len(stay_cells)) % 2)
    assert (round(overall["accuracy"].value, 2), round(overall["recall"].value, 2)) == (accuracy, recall)


def test_metrics_match_worked_example():
    overall, *_ = compute_metrics(
        [1, 1, 0, 0, 0], [1, 0, 1, 1, 0], [0, 1, 0, 1, 0], np.array([0.8, 0.1, 0.4, 0.2, 0.1])
    )
    assert overall["net_benefit"].value == pytest.approx((1 - 0.25 * 2) / 5)
    assert overall["observed_expected"].value == pytest.approx(2 / 1.6)
    assert overall["alerts_per_100"].value == pytest.approx(60)


def test_group_without_events_has_undefined_recall_and_gap():
    _, men, gaps = compute_metrics([1, 0, 0, 0], [1, 0, 1, 0], [0, 0, 1, 1])
    assert np.isnan(men["recall"].value)
    assert (gaps["recall_gap"].verdict, gaps["recall_gap"].estimate.undefined_reason) == ("undefined", Code.NO_DEATHS)


def test_model_without_risks_has_undefined_auroc():
    _, men, _ = compute_metrics([1, 0, 0, 0], [1, 0, 1, 0], [0, 0, 1, 1])
    assert men["auroc"].undefined_reason == Code.NO_RISKS


def test_reference_without_events_or_flags_has_undefined_gaps():
    *_, gaps = compute_metrics([1, 0, 0, 0], [1, 0, 0, 0], [1, 1, 0, 0])
    assert gaps["recall_gap"].estimate.undefined_reason == Code.REFERENCE_HAS_NO_DEATHS
    assert gaps["disparate_impact"].verdict == "undefined"


@pytest.mark.parametrize(("true_positives", "event_count"), [(0, 5), (5, 5), (7, 20), (131, 173)])
def test_recall_has_wilson_interval_without_repeat_patients(true_positives, event_count):
    overall, *_ = compute_metrics(np.ones(event_count), np.arange(event_count) < true_positives, np.zeros(event_count))
    expected = tuple(binomtest(true_positives, event_count).proportion_ci(method="wilson"))
    assert overall["recall"].compute_interval() == pytest.approx(expected)


@pytest.mark.parametrize(
    "metric", ["recall", "flag_rate", "auroc", "observed_expected", "net_benefit", "brier", "calibration_slope"]
)
def test_duplicate_stays_of_patient_do_not_narrow_interval(metric):
    rng = np.random.default_rng(0)
    risk = rng.beta(1, 3, 800)
    arrays = [rng.random(800) < risk, risk > 0.3, rng.random(800) < 0.5, risk]
    original, *_ = compute_metrics(*arrays)
    duplicated, *_ = compute_metrics(*(np.repeat(array, 5) for array in [*arrays, np.arange(800)]))
    expected_width = np.ptp(original[metric].compute_interval())
    assert np.ptp(duplicated[metric].compute_interval()) == pytest.approx(expected_width, rel=0.05)


@pytest.mark.slow
def test_intervals_cover_true_values_in_small_group_with_repeat_patients():
    coverage = verdicts.simulate_coverage(Hospital(max_stays_per_patient=3), 2_500, "d", 80, holdout_stay_count=100_000)
    assert min(coverage.values()) >= 0.87
    assert np.mean(list(coverage.values())) >= 0.93


@pytest.mark.parametrize(("multiplier", "expected_verdict"), [(0.5, "inconclusive"), (1.4, "breach")])
def test_additional_events_needed_predicts_when_verdict_is_conclusive(multiplier, expected_verdict):
    def run_recall_gap_test(event_count):
        y_pred = np.concatenate([np.arange(event_count) < recall * event_count for recall in (0.7, 0.5)])
        return compute_metrics(np.ones(2 * event_count), y_pred, np.repeat([0, 1], event_count))[2]["recall_gap"]

    initial_test = run_recall_gap_test(50)
    assert initial_test.verdict == "inconclusive"
    assert run_recall_gap_test(50 + int(multiplier * initial_test.additional_events_needed)).verdict == expected_verdict
