import numpy as np
import pytest

from icu_fairness import InputError
from icu_fairness_support.studies import build_cohort_from_rows, build_study, generate_stays

LEAKING_FEATURES = {
    "copy": lambda y_true, rng: y_true.astype(float),
    "noisy copy": lambda y_true, rng: (y_true ^ (rng.random(len(y_true)) < 0.01)).astype(float),
    "half of the events": lambda y_true, rng: np.where(y_true & (rng.random(len(y_true)) < 0.5), "morgue", "ward"),
    "missing for non-events": lambda y_true, rng: np.where(y_true, rng.random(len(y_true)), np.nan),
    "middle range": lambda y_true, rng: np.where(
        y_true, rng.random(len(y_true)), rng.choice([-1.0, 900.0], len(y_true))
    ),
}


@pytest.fixture(scope="module", params=LEAKING_FEATURES.values(), ids=list(LEAKING_FEATURES))
def leaking_rows(request):
    rows = generate_stays(2000)
    return rows.assign(later=request.param((rows["outcome"] == "death").to_numpy(), np.random.default_rng(0)))


def test_leaking_feature_is_rejected(leaking_rows):
    with pytest.raises(InputError, match='"later" leaks the outcome'):
        build_cohort_from_rows(leaking_rows, build_study(cohort={"features": ["age", "later"]}))


def test_leaking_feature_in_allow_leaks_is_accepted(leaking_rows):
    study = build_study(cohort={"features": ["age", "later"], "allow_leaks": ["later"]})
    assert build_cohort_from_rows(leaking_rows, study).attrition.rows == 2000


@pytest.mark.parametrize("seed", range(5))
def test_strong_predictor_and_high_cardinality_code_are_not_leakage(seed):
    rows = generate_stays(400, seed).assign(code=[f"c{number}" for number in range(400)])
    assert build_cohort_from_rows(rows, build_study(cohort={"features": ["risk", "code"]})).attrition.rows == 400
