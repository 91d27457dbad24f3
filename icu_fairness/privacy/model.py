"""Fit a logistic regression whose weights and threshold together are epsilon-differentially private per patient."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from diffprivlib import BudgetAccountant
from diffprivlib.mechanisms import Exponential, Geometric
from diffprivlib.models import LogisticRegression
from joblib import parallel_config
from scipy.linalg import helmert
from scipy.special import expit
from sklearn.linear_model import LogisticRegression as NonPrivateLogisticRegression

from icu_fairness.errors import InputError
from icu_fairness.privacy.artifact import (
    INTERCEPT_NORM_SHARE,
    CategoryInput,
    LogisticClassifier,
    NumberInput,
    PublicInputs,
    encode_unit_norm_rows,
)
from icu_fairness.privacy.stay_selection import get_test_mask, select_stay_per_patient
from icu_fairness.study import Study
from icu_fairness.types.arrays import BoolArray, FloatArray
from icu_fairness.types.patient_data import Cohort, LabelledStays

# The event count and the threshold each get an epsilon of this / `patient_count`, clipped to these shares of the total.
_STATISTIC_EPSILON_TIMES_PATIENTS = 100
_MIN_STATISTIC_EPSILON_SHARE, _MAX_STATISTIC_EPSILON_SHARE = 0.03, 0.12
_ALERTS_PER_EVENT = 3  # about where F2 peaks; a search for the peak would cost more of the budget
_FEATURE_SCALE, _INTERCEPT_SCALE = np.sqrt([1 - INTERCEPT_NORM_SHARE, INTERCEPT_NORM_SHARE])


@dataclass(frozen=True, repr=False)
class PrivateTrainingData:
    inputs: PublicInputs
    rows: FloatArray  # one per training patient, of norm 1 or 0
    y_true: BoolArray
    patient_count: int  # in the whole cohort; treated as public
    study: Study

    @cached_property
    def padded_arrays(self) -> tuple[FloatArray, BoolArray]:
        """The matrix and the outcomes, padded with zero rows to `patient_count` + 2 rows.

        Replacing a patient can change the size of the training set, so the row count is fixed at a public value. Zero
        rows add nothing to the gradient. The last two ensure that both outcomes occur.
        """
        matrix = np.zeros((self.patient_count + 2, self.rows.shape[1] + 1))
        matrix[: len(self.y_true)] = _append_intercept_column(self.rows)
        y_padded = np.zeros(self.patient_count + 2, dtype=bool)
        y_padded[: len(self.y_true)] = self.y_true
        y_padded[-1] = True
        return matrix, y_padded


def build_public_inputs(study: Study) -> PublicInputs:
    """Return the features' bounds and categories from [privacy]. Raise InputError if a feature has neither."""
    privacy = study.privacy
    if privacy is None or not study.cohort.features:
        raise InputError("A release needs features under [cohort], and [privacy] with budget, bounds and categories.")
    if features_without_domain := list_features_without_domain(study):
        raise InputError(
            f"[privacy] in study.toml has no bounds or categories for: {', '.join(features_without_domain)}. "
            "Add them from what is publicly known, not from the data; or list the features to use as features "
            "under [privacy]."
        )
    return [
        NumberInput(name=name, bounds=privacy.bounds[name])
        if name in privacy.bounds
        else build_category_input(name, privacy.categories[name])
        for name in privacy.features or study.cohort.features
    ]


def list_features_without_domain(study: Study) -> list[str]:
    """List the private model's features for which [privacy] gives neither bounds nor categories."""
    privacy = study.privacy
    assert privacy is not None
    features = privacy.features or study.cohort.features
    return [name for name in features if name not in privacy.bounds and name not in privacy.categories]


def build_category_input(name: str, labels: list[str]) -> CategoryInput:
    """Encode `labels` as Helmert contrasts: one dimension fewer than one-hot, since noise grows with the dimension."""
    vectors = helmert(len(labels)).T if len(labels) > 1 else np.ones((1, 1))
    return CategoryInput(name=name, categories=dict(zip(labels, vectors.tolist(), strict=True)))


def split_train_test(cohort: Cohort, study: Study) -> tuple[LabelledStays, LabelledStays]:
    """Return one stay of each training patient, and all test stays. Both depend on each patient's data only."""
    selected_rows, is_test = select_stay_per_patient(cohort.labelled.stays), get_test_mask(cohort, study)
    training_rows = selected_rows[~is_test[selected_rows]]
    return cohort.labelled.select_rows(training_rows), cohort.labelled.select_rows(is_test)


def build_private_training_data(
    inputs: PublicInputs, train: LabelledStays, patient_count: int, study: Study
) -> PrivateTrainingData:
    rows = encode_unit_norm_rows(inputs, train.stays.features)
    return PrivateTrainingData(inputs, rows, train.y_true, patient_count, study)


def compute_inverse_regularisation(epsilon: float, dimensions: int) -> float:
    """Return C from public values only. The noise norm grows as `dimensions` / `epsilon`, and so must the penalty."""
    return epsilon * min(1.5 / dimensions, 0.3)


def fit_private_model(
    data: PrivateTrainingData,
    epsilon: float,
    simulation_seed: int | None = None,
    warm_start: LogisticClassifier | None = None,
) -> LogisticClassifier:
    """Fit the private model, dividing `epsilon` between its weights and its threshold.

    Without `simulation_seed`, the noise comes from the system's secure random source. A fit with `simulation_seed` or
    `warm_start` must never be released.
    """
    random_state = None if simulation_seed is None else np.random.RandomState(simulation_seed)
    epsilon_bounds = _MIN_STATISTIC_EPSILON_SHARE * epsilon, _MAX_STATISTIC_EPSILON_SHARE * epsilon
    statistic_epsilon = float(np.clip(_STATISTIC_EPSILON_TIMES_PATIENTS / data.patient_count, *epsilon_bounds))
    weights_epsilon = epsilon - _count_noisy_statistics(data.study) * statistic_epsilon

    matrix, y_padded = data.padded_arrays
    model = LogisticRegression(
        epsilon=weights_epsilon,
        data_norm=1,  # diffprivlib's epsilon does not hold above 1
        fit_intercept=False,
        C=compute_inverse_regularisation(weights_epsilon, matrix.shape[1]),
        tol=1e-7,  # the guarantee is for the exact minimum
        max_iter=2_000,
        random_state=random_state,
        accountant=BudgetAccountant(),
        warm_start=True,
    )
    if warm_start:
        coefficients = np.array(warm_start.coefficients) / _FEATURE_SCALE
        model.coef_ = np.append(coefficients, warm_start.intercept / _INTERCEPT_SCALE)[None]
    # diffprivlib passes NumPy's global generator to a joblib task, which uses the secure source only if it receives
    # that identical object. Another process would receive a copy, and derive the noise from the caller's seed.
    with parallel_config(backend="sequential"), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        weights = model.fit(matrix, y_padded).coef_[0]

    def add_count_noise(count: int) -> float:
        return Geometric(epsilon=statistic_epsilon, random_state=random_state).randomise(count)

    def sample_best_index(utility: FloatArray) -> int:
        mechanism = Exponential(
            epsilon=statistic_epsilon, sensitivity=1, utility=utility.tolist(), random_state=random_state
        )
        return mechanism.randomise()

    return _build_thresholded_classifier(data, weights, add_count_noise, sample_best_index)


def _count_noisy_statistics(study: Study) -> int:
    """Return the number of noisy statistics that the threshold needs. Each takes a share of epsilon."""
    if study.audit.alert_rate:
        return 1  # the cutoff
    if study.audit.threshold == "f2":
        return 2  # the event count and the cutoff
    return 0


def fit_without_noise(data: PrivateTrainingData) -> LogisticClassifier:
    """Fit a non-private model with the same patients, encoding and threshold rule, to isolate the cost of the noise."""
    model = NonPrivateLogisticRegression(C=10, fit_intercept=False, solver="newton-cholesky")
    weights = model.fit(_append_intercept_column(data.rows), data.y_true).coef_[0]
    return _build_thresholded_classifier(data, weights, float, lambda utility: int(np.argmax(utility)))


def _append_intercept_column(rows: FloatArray) -> FloatArray:
    return np.column_stack([rows * _FEATURE_SCALE, np.full(len(rows), _INTERCEPT_SCALE)])


def _build_thresholded_classifier(
    data: PrivateTrainingData,
    weights: FloatArray,
    release_count: Callable[[int], float],
    select_best_index: Callable[[FloatArray], int],
) -> LogisticClassifier:
    """Build the classifier from `weights`, and choose its threshold.

    The data affects the threshold only through `release_count` and `select_best_index`, which add the noise.
    """
    coefficients, intercept = weights[:-1] * _FEATURE_SCALE, weights[-1] * _INTERCEPT_SCALE
    audit = data.study.audit
    threshold = audit.threshold
    if threshold == "f2":
        alert_rate = audit.alert_rate
        if alert_rate is None:
            event_count = release_count(int(data.y_true.sum()))
            expected_row_count = data.patient_count * (1 - audit.test_share)
            alert_rate = np.clip(_ALERTS_PER_EVENT * event_count / expected_row_count, 0.02, 0.5)
        # A unit-norm row's log-odds lie in this range, which depends only on the weights and so costs no epsilon.
        cutoffs = intercept + np.linalg.norm(coefficients) * np.linspace(-1, 1, 401)
        alert_counts = len(data.y_true) - np.searchsorted(np.sort(data.rows @ coefficients + intercept), cutoffs)
        utility = -np.abs(alert_counts - alert_rate * len(data.y_true))  # its sensitivity to one patient is 1
        threshold = float(expit(cutoffs[select_best_index(utility)]))
    return LogisticClassifier(
        features=data.inputs, coefficients=coefficients.tolist(), intercept=intercept, threshold=threshold
    )
