import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from icu_fairness.stats.stratified import StratifiedComparison, StratifiedSample, compute_stratified_placements


def build_comparison(is_first, strata, values, cluster_ids=None):
    cluster_ids = np.arange(len(values)) if cluster_ids is None else cluster_ids
    first, second = (
        StratifiedSample(strata[mask], values[mask].astype(float), np.ones(mask.sum()), cluster_ids[mask])
        for mask in (is_first, ~is_first)
    )
    return StratifiedComparison(first, second, strata.max() + 1)


def build_from_counts(*cells):
    """Each cell is (is_first, stratum, event count, row count)."""
    rows = [(is_first, stratum, index < events) for is_first, stratum, events, size in cells for index in range(size)]
    return build_comparison(*map(np.array, zip(*rows, strict=True)))


def test_estimates_equal_hand_worked_mantel_haenszel_values():
    """The weights n1 * n0 / n are 24 and 16, and the third stratum has only one sample."""
    comparison = build_from_counts(
        (True, 0, 20, 40), (False, 0, 18, 60), (True, 1, 16, 80), (False, 1, 2, 20), (True, 2, 9, 10)
    )
    assert comparison.estimate_difference().value == pytest.approx((24 * 0.2 + 16 * 0.1) / 40)
    assert comparison.estimate_ratio().value == pytest.approx((24 * 0.5 + 16 * 0.2) / (24 * 0.3 + 16 * 0.1))


def test_samples_without_shared_stratum_give_undefined_estimates():
    comparison = build_from_counts((True, 0, 5, 10), (False, 1, 2, 10))
    assert not comparison.estimate_difference().is_defined
    assert not comparison.estimate_ratio().is_defined


@pytest.mark.parametrize(("stratum_count", "rows_per_cluster"), [(4, 1), (600, 1), (40, 4)])
@pytest.mark.parametrize(("estimator", "true_value"), [("estimate_difference", 0.15), ("estimate_ratio", 1.5)])
def test_interval_has_nominal_coverage_under_confounding(stratum_count, rows_per_cluster, estimator, true_value):
    rng, is_covered = np.random.default_rng(0), []
    levels = np.linspace(0.1, 0.55, stratum_count)
    for _ in range(400):
        strata = rng.integers(stratum_count, size=1_500)
        is_first = rng.random(len(strata)) < 1.5 * levels[strata]
        first_rates = levels * true_value if estimator == "estimate_ratio" else levels + true_value
        values = rng.random(len(strata)) < np.where(is_first, first_rates[strata], levels[strata])
        columns = (column.repeat(rows_per_cluster) for column in (is_first, strata, values, np.arange(len(strata))))
        low, high = getattr(build_comparison(*columns), estimator)().compute_interval()
        is_covered.append(low <= true_value <= high)
    assert 0.92 <= np.mean(is_covered) <= 0.98


def test_interval_for_matched_pairs_equals_mcnemar_interval():
    """Of 1,000 pairs, 200 differ in each direction."""
    pairs = [(1, 0)] * 200 + [(0, 1)] * 200 + [(0, 0)] * 600
    comparison = build_comparison(np.tile([True, False], 1_000), np.arange(1_000).repeat(2), np.ravel(pairs))
    half_width = 1.96 * np.sqrt(400) / 1_000
    assert comparison.estimate_difference().compute_interval() == pytest.approx((-half_width, half_width), rel=0.01)


def test_only_atypical_stratum_contributes_even_if_it_is_largest():
    cells = [(is_first, stratum, 10, 100) for stratum in range(1, 6) for is_first in (True, False)]
    comparison = build_from_counts((True, 0, 600, 1_500), (False, 0, 40, 100), *cells)
    crude_difference = 650 / 2_000 - 90 / 600
    assert comparison.compute_stratum_contributions() == pytest.approx([crude_difference, 0, 0, 0, 0, 0])


@pytest.mark.parametrize("outcome", [True, False])
def test_mean_placement_equals_auroc_of_each_stratum(outcome):
    rng = np.random.default_rng(0)
    y_true, strata = rng.random(600) < 0.3, rng.integers(3, size=600)
    y_score = (y_true + strata + rng.normal(size=600)).round()
    placements = compute_stratified_placements(y_true, y_score, strata)
    for mask in (strata == stratum for stratum in range(3)):
        assert placements[mask & (y_true == outcome)].mean() == pytest.approx(
            roc_auc_score(y_true[mask], y_score[mask])
        )
