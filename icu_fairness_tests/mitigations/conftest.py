from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from icu_fairness.mitigations.registry import load_method
from icu_fairness.mitigations.training import fit_method
from icu_fairness.pipeline import stages
from icu_fairness_support.studies import BASE_SETTINGS, build_cohort_from_rows, build_study, generate_stays


class Scenario:
    """A study's split, its encoded features and its fitted baseline. Tests share it, and must not mutate it.

    Each `fold_merge_factor` consecutive folds of the five become one, since most methods are refitted once per fold.
    """

    def __init__(self, rows, fold_merge_factor=1, **settings):
        self.study = build_study(**settings)
        split = stages.make_split(build_cohort_from_rows(rows, self.study), self.study)
        self.split = replace(split, fold=split.fold // fold_merge_factor)
        self.features = stages.encode_features(self.split, self.study)
        self.training = self.features.training
        self.baseline = fit_method(load_method("baseline"), self.training, None, self.study)
        self._fit_by_name = {"baseline": self.baseline}

    def get_fit(self, name):
        """Return the cached fit of the method `name`. A test that patches the product calls `fit_uncached` instead."""
        if name not in self._fit_by_name:
            self._fit_by_name[name] = self.fit_uncached(load_method(name))
        return self._fit_by_name[name]

    def fit_uncached(self, method):
        return fit_method(method, self.training, None if method.stage == "baseline" else self.baseline, self.study)

    def compute_rates(self, fit_result, metrics, subset):
        """Return each of `metrics` on `subset` ("train" or "test"), with a column for women and one for men."""
        labelled = getattr(self.split, subset)
        y_true, y_pred = labelled.y_true, fit_result.model.predict(labelled.stays).y_pred
        is_female = (labelled.stays.groups["sex"] == "female").to_numpy()
        masks = {"flag_rate": np.ones_like(y_true), "recall": y_true, "false_positive_rate": ~y_true}
        return np.array([[y_pred[masks[name] & sex].mean() for sex in (is_female, ~is_female)] for name in metrics])

    def compute_gaps(self, fit_result, metrics, subset):
        """Return the absolute difference between women and men in each of `metrics`."""
        return np.abs(np.diff(self.compute_rates(fit_result, metrics, subset))).ravel()


@pytest.fixture(scope="session")
def scenario_factory():
    """`Scenario`, for a test that has its own rows."""
    return Scenario


@pytest.fixture(scope="session")
def get_scenario():
    """A cached function that builds a `Scenario` of generated stays.

    Each code feature has 300 categories, and two of them make the matrix sparse. `audit` has keys of [audit].
    """

    @cache
    def build_scenario(stay_count, severity_gap, code_feature_count, fold_merge_factor, **audit):
        rng = np.random.default_rng(0)
        codes = {f"code{index}": rng.integers(0, 300, stay_count).astype(str) for index in range(code_feature_count)}
        rows = generate_stays(stay_count, severity_gap=severity_gap).assign(**codes)
        features = [*BASE_SETTINGS["cohort"]["features"], *codes]
        return Scenario(rows, fold_merge_factor, cohort={"features": features}, audit=audit)

    # The defaults are applied outside the cache, which would distinguish an omitted argument from its default.
    def get_cached_scenario(stay_count, severity_gap=0.0, code_feature_count=0, fold_merge_factor=1, **audit):
        return build_scenario(stay_count, severity_gap, code_feature_count, fold_merge_factor, **audit)

    return get_cached_scenario


@pytest.fixture(scope="module", autouse=True)
def limit_threads():
    """Fit on one thread, as a worker process does. On small data, idle BLAS and OpenMP threads only spin."""
    with threadpool_limits(1):
        yield
