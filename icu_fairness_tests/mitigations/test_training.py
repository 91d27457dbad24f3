"""With more than TARGET_TUNING_EVENT_COUNT events, a method is tuned on the first folds and defers the others."""

from typing import NamedTuple

import numpy as np
import pytest

from icu_fairness.mitigations import training
from icu_fairness.mitigations.registry import select_methods
from icu_fairness.pipeline import stages
from icu_fairness.pipeline.executors import Executor
from icu_fairness_support.studies import build_study

STUDY = build_study(audit={"methods": ["reweighing", "prejudice_remover", "unaware"], "model": "unaware"})
METHOD_NAMES = ["baseline", "reweighing", "unaware", "prejudice_remover"]


class StageResults(NamedTuple):
    fits: dict
    cross_fits: dict

    def get_out_of_fold(self, name):
        return self.fits[name].out_of_fold or self.cross_fits[name]


def run_fit_stages(features):
    outputs = list(stages.fit_methods(select_methods(STUDY), features, [], STUDY, Executor()))
    cross_fits = stages.compute_cross_fits(outputs, features, STUDY, Executor(), is_randomized=False)
    return StageResults({output.name: output.fit_result for output in outputs}, cross_fits)


@pytest.fixture(scope="module")
def features(get_scenario):
    return get_scenario(4000, severity_gap=1).features


@pytest.fixture(scope="module")
def eager_results(features):
    return run_fit_stages(features)


@pytest.fixture(scope="module")
def deferred_results(features):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "TARGET_TUNING_EVENT_COUNT", 150)  # two folds
        return run_fit_stages(features)


def test_no_fold_is_deferred_below_target_event_count(eager_results):
    assert not eager_results.cross_fits


def test_only_unaudited_retraining_methods_defer_folds(deferred_results):
    assert set(deferred_results.cross_fits) == {"reweighing", "prejudice_remover"}


@pytest.mark.parametrize("name", METHOD_NAMES)
def test_deferral_does_not_change_out_of_fold_risks(eager_results, deferred_results, name):
    assert np.array_equal(deferred_results.get_out_of_fold(name).risk, eager_results.fits[name].out_of_fold.risk)


@pytest.mark.parametrize("name", METHOD_NAMES)
def test_out_of_fold_flags_use_tuned_threshold(deferred_results, name):
    out_of_fold = deferred_results.get_out_of_fold(name)
    assert np.array_equal(out_of_fold.y_pred, out_of_fold.risk >= deferred_results.fits[name].model.threshold)


@pytest.mark.parametrize("name", METHOD_NAMES)
def test_threshold_is_tuned_on_first_folds(features, deferred_results, name):
    in_first_folds = features.training.fold < 2
    risk, y_true = deferred_results.get_out_of_fold(name).risk, features.training.y_true
    policy = training.build_fit_context(features.training, STUDY).threshold_policy
    expected_threshold = policy.choose_threshold(risk[in_first_folds], y_true[in_first_folds])
    assert deferred_results.fits[name].model.threshold == expected_threshold
