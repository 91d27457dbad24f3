"""Estimate a lower bound on epsilon, by distinguishing the models of two neighbouring data sets."""

import warnings

import numpy as np
import pandas as pd
from diffprivlib import BudgetAccountant
from diffprivlib.models import LogisticRegression
from joblib import Parallel, delayed
from scipy.stats import beta

from icu_fairness.cohort.merge import MergedRows
from icu_fairness.pipeline.stages import make_cohort
from icu_fairness.privacy.model import (
    build_private_training_data,
    build_public_inputs,
    fit_private_model,
    split_train_test,
)
from icu_fairness.study import Study

_STUDY = Study.model_validate(
    {
        "name": "Neighbours",
        "tables": {"stays": {"files": "stays"}},
        "cohort": {
            "outcome": "died",
            "died": "1",
            "survived": "0",
            "patient": "patient",
            "stay": "stay",
            "features": ["x"],
        },
        "groups": {"sex": {"column": "sex"}},
        "accept": {"shared patient: patient": "One patient is as exposed as can be."},
        "audit": {"test_share": 0.001},
        "privacy": {"budget": 1, "bounds": {"x": [-30, 30]}},
    }
)
# The one patient who differs: their stays' values of x, and outcome, in each of the two data sets.
NEIGHBOURING_DATASETS = {
    "an extreme outlier": (([1e9], "1"), ([0.0], "0")),
    "an outlier on either side": (([1e9], "1"), ([-1e9], "1")),
    "a patient with 50 stays": (([30.0] * 50, "1"), ([-30.0] * 50, "1")),
}


def _build_dataset(values, outcome):
    """Every other patient has x = 0, which maximises the influence of the target patient."""
    others = pd.DataFrame({"patient": [f"p{n}" for n in range(30)], "x": 0.0, "died": ["0", "1"] * 15})
    rows = pd.concat([others, pd.DataFrame({"patient": "target", "x": values, "died": outcome})], ignore_index=True)
    return rows.assign(stay=rows.index.astype(str), sex="female")


def _estimate_epsilon_lower_bound(first, second):
    """Choose the most discriminating threshold on one output or its magnitude, on half of the fits.

    Return a lower confidence bound on its log likelihood ratio, from the other half.
    """
    first, second = (np.hstack([outputs, np.abs(outputs)]) for outputs in (first, second))

    def bound_log_ratio(hits, other_hits, fit_count):
        low = beta.ppf(0.005, np.maximum(hits, 1e-9), fit_count - hits + 1)
        return np.log(
            np.maximum(low, 1e-12) / beta.ppf(0.995, other_hits + 1, np.maximum(fit_count - other_hits, 1e-9))
        )

    half, best = len(first) // 2, (-np.inf,)
    for column in range(first.shape[1]):
        for sign in (1, -1):
            for a, b in ((first, second), (second, first)):
                a, b = sign * a[:, column], sign * b[:, column]
                thresholds = np.quantile(a[:half], np.linspace(0.01, 0.995, 100))
                log_ratios = bound_log_ratio(
                    (a[:half, None] >= thresholds).sum(axis=0), (b[:half, None] >= thresholds).sum(axis=0), half
                )
                best = max(
                    best,
                    (log_ratios.max(), thresholds[log_ratios.argmax()], a[half:], b[half:]),
                    key=lambda choice: choice[0],
                )
    _, threshold, a, b = best
    return max(float(bound_log_ratio((a >= threshold).sum(), (b >= threshold).sum(), len(a))), 0.0)


def _sample_fits(fit, fit_count, offset):
    def fit_batch(seeds):
        with warnings.catch_warnings(action="ignore"):
            return [fit(int(seed)) for seed in seeds]

    batches = np.array_split(np.arange(fit_count) + offset * fit_count, 8)
    return np.vstack(Parallel(-1 if fit_count > 1_000 else 1)(delayed(fit_batch)(seeds) for seeds in batches))


def estimate_release_loss(case, epsilon, fit_count):
    def sample_outputs(dataset_index, patient):
        cohort = make_cohort(MergedRows.from_frame(_build_dataset(*patient)), _STUDY)
        data = build_private_training_data(
            build_public_inputs(_STUDY), split_train_test(cohort, _STUDY)[0], len(cohort.patient_random_draw), _STUDY
        )
        assert len(data.y_true) == 31, "the patient who differs must be on the training set"

        def fit(seed):
            model = fit_private_model(data, epsilon, seed)
            return [*model.coefficients, model.intercept, model.threshold]

        return _sample_fits(fit, fit_count, dataset_index)

    return _estimate_epsilon_lower_bound(*(sample_outputs(*side) for side in enumerate(NEIGHBOURING_DATASETS[case])))


def estimate_diffprivlib_loss(case, epsilon, fit_count):
    """Estimate the loss of diffprivlib alone, with the `data_norm` that the same bounds imply."""

    def sample_outputs(dataset_index, patient):
        rows = _build_dataset(*patient)

        def fit(seed):
            model = LogisticRegression(
                epsilon=epsilon, data_norm=30, fit_intercept=False, random_state=seed, accountant=BudgetAccountant()
            )
            return model.fit(rows[["x"]].to_numpy(), rows["died"] == "1").coef_[0]

        return _sample_fits(fit, fit_count, dataset_index)

    return _estimate_epsilon_lower_bound(*(sample_outputs(*side) for side in enumerate(NEIGHBOURING_DATASETS[case])))
