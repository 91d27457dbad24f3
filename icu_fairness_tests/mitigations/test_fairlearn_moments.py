"""The vectorized constraint and objective give the values of the fairlearn classes that they override."""

import numpy as np
import pandas as pd
import pytest
from fairlearn.reductions import EqualizedOdds, ErrorRate

from icu_fairness.mitigations.inprocessing.fairlearn_moments import VectorizedEqualizedOdds, VectorizedErrorRate

pytestmark = pytest.mark.filterwarnings("ignore::pandas.errors.Pandas4Warning:fairlearn")

ROW_COUNT = 300
Y_PRED = np.random.default_rng(1).integers(0, 2, ROW_COUNT)


def load_moments(group_count, *moments):
    rng = np.random.default_rng(group_count)
    y_true, group_index = rng.integers(0, 2, ROW_COUNT), rng.integers(0, group_count, ROW_COUNT)
    for moment in moments:
        moment.load_data(np.arange(ROW_COUNT)[:, None], y_true, sensitive_features=group_index)
    return moments


def assert_series_close(actual, expected):
    pd.testing.assert_series_equal(actual, expected, check_names=False, rtol=1e-12, atol=1e-12)


@pytest.fixture(scope="module", params=[2, 5])
def constraints(request):
    """The vectorized constraint and fairlearn's, loaded with the same rows."""
    bound = {"difference_bound": 0.02}
    return load_moments(request.param, VectorizedEqualizedOdds(**bound), EqualizedOdds(**bound))


@pytest.fixture(scope="module")
def objectives():
    costs = {"fp": 0.2, "fn": 0.7}
    return load_moments(2, VectorizedErrorRate(costs=costs), ErrorRate(costs=costs))


@pytest.mark.parametrize("method_name", ["project_lambda", "signed_weights"])
def test_function_of_multipliers_matches_fairlearn(constraints, method_name):
    index = constraints[0].index
    multipliers = pd.Series(np.random.default_rng(0).exponential(size=len(index)), index)
    assert_series_close(*(getattr(moment, method_name)(multipliers) for moment in constraints))


def test_constraint_violations_match_fairlearn(constraints):
    assert_series_close(*(moment.gamma(lambda _: Y_PRED) - moment.bound() for moment in constraints))


def test_error_matches_fairlearn(objectives):
    assert_series_close(*(moment.gamma(lambda _: Y_PRED) for moment in objectives))


def test_error_weights_match_fairlearn(objectives):
    assert_series_close(*(moment.signed_weights() for moment in objectives))
