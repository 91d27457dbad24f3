import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from icu_fairness.stats.auroc import compute_auroc, compute_auroc_components, compute_placement_values


@pytest.fixture(params=[0, 10], ids=["tied scores", "distinct scores"])
def labelled_scores(request):
    rng = np.random.default_rng(0)
    y_true = rng.random(300) < 0.2
    return y_true, (rng.normal(size=300) + y_true).round(request.param)


def test_auroc_matches_scikit_learn(labelled_scores):
    assert compute_auroc(*labelled_scores) == pytest.approx(roc_auc_score(*labelled_scores), abs=1e-12)


def test_mean_placement_value_of_events_matches_scikit_learn_auroc(labelled_scores):
    y_true, y_score = labelled_scores
    placements = compute_placement_values(y_true, y_score)
    assert placements[y_true].mean() == pytest.approx(roc_auc_score(y_true, y_score), abs=1e-12)


def test_auroc_from_counts_matches_weighted_scikit_learn():
    event_counts, non_event_counts = np.array([1.0, 0, 0, 4, 7]), np.array([9.0, 5, 0, 3, 1])
    expected = roc_auc_score(
        np.repeat([True, False], 5), np.tile(np.arange(5), 2), sample_weight=np.append(event_counts, non_event_counts)
    )
    assert compute_auroc_components(event_counts, non_event_counts).auroc == pytest.approx(expected, abs=1e-12)


def test_placement_values_count_ties_as_half():
    components = compute_auroc_components(np.array([0.0, 1, 3]), np.array([2.0, 2, 0]))
    assert components.event_placements.tolist() == [0.25, 0.75, 1]
    assert components.non_event_placements.tolist() == [1, 0.875, 0.375]
