"""The premises of the privacy proof, and an empirical lower bound on epsilon."""

import secrets
from dataclasses import replace

import joblib
import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from icu_fairness.privacy.model import (
    build_private_training_data,
    build_public_inputs,
    fit_private_model,
    fit_without_noise,
    split_train_test,
)
from icu_fairness_support.simulations import privacy_loss
from icu_fairness_support.studies import PRIVACY_SETTINGS, build_cohort_from_rows, build_study, generate_stays

STUDY = build_study(privacy=PRIVACY_SETTINGS)


def build_training_data(rows):
    cohort = build_cohort_from_rows(rows, STUDY)
    train, _ = split_train_test(cohort, STUDY)
    return build_private_training_data(build_public_inputs(STUDY), train, len(cohort.patient_random_draw), STUDY)


def fit_after_seeding_numpy(training_data):
    np.random.seed(0)
    return fit_private_model(training_data, epsilon=1.0)


@pytest.fixture(scope="module", autouse=True)
def limit_threads():
    """On small data, idle BLAS threads only spin."""
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="module")
def training_data():
    return build_training_data(generate_stays(600))


@pytest.fixture(scope="module")
def train_test_split():
    return split_train_test(build_cohort_from_rows(generate_stays(1000), STUDY), STUDY)


@pytest.fixture(scope="module")
def padded_matrix_and_patient_count():
    """From rows with extreme numbers, missing numbers and pending stays."""
    rows = generate_stays(600)
    rows.loc[::7, "age"] = 1e9
    rows.loc[::11, "severity"] = np.nan
    rows.loc[:40, "outcome"] = None
    return build_training_data(rows).padded_arrays[0], rows["patient"].nunique()


def test_training_set_has_one_stay_per_patient(train_test_split):
    train, _ = train_test_split
    assert len(set(train.stays.patient_index)) == len(train.y_true)


def test_training_and_test_patients_are_disjoint(train_test_split):
    train, test = train_test_split
    assert not set(train.stays.patient_index) & set(test.stays.patient_index)


def test_max_row_norm_is_one(padded_matrix_and_patient_count):
    matrix, _ = padded_matrix_and_patient_count
    assert np.linalg.norm(matrix, axis=1).max() == pytest.approx(1)


def test_row_count_depends_only_on_public_patient_count(padded_matrix_and_patient_count):
    matrix, patient_count = padded_matrix_and_patient_count
    assert len(matrix) == patient_count + 2


@pytest.mark.parametrize("stay_count_rank", range(8))
def test_replacing_patient_changes_at_most_one_row(training_data, stay_count_rank):
    rows = generate_stays(600)
    patient = rows["patient"].value_counts().index[stay_count_rank]
    rows.loc[rows["patient"] == patient, ["age", "severity", "outcome"]] = [1e9, -50, "death"]
    assert len(set(map(tuple, build_training_data(rows).rows)) ^ set(map(tuple, training_data.rows))) <= 2


@pytest.mark.parametrize("epsilon", [0.05, 1, 10])
@pytest.mark.parametrize(("audit", "mechanism_count"), [({}, 3), ({"alert_rate": 0.1}, 2), ({"threshold": 0.3}, 1)])
def test_mechanism_epsilons_sum_to_total(training_data, record_mechanisms, epsilon, audit, mechanism_count):
    with record_mechanisms() as mechanisms:
        fit_private_model(replace(training_data, study=build_study(privacy=PRIVACY_SETTINGS, audit=audit)), epsilon)
    weight_mechanism, *statistic_mechanisms = mechanisms
    assert len(mechanisms) == mechanism_count
    assert sum(mechanism.epsilon for mechanism in mechanisms) == pytest.approx(epsilon)
    assert weight_mechanism.data_sensitivity == 1
    assert all(mechanism.sensitivity == 1 for mechanism in statistic_mechanisms)


def test_noise_is_independent_of_study_seed_and_numpy_seed(training_data):
    first_model, second_model = (fit_after_seeding_numpy(training_data) for _ in range(2))
    assert first_model.coefficients != second_model.coefficients


def test_fit_leaves_numpy_global_random_state_unchanged(training_data):
    fit_after_seeding_numpy(training_data)
    assert np.random.random() == np.random.RandomState(0).random()


def test_noise_source_is_secure_under_multiprocess_joblib_backend(training_data, record_mechanisms):
    with record_mechanisms() as mechanisms, joblib.parallel_config(backend="loky", n_jobs=2):
        first_model, second_model = (fit_after_seeding_numpy(training_data) for _ in range(2))
    assert first_model.coefficients != second_model.coefficients
    assert [type(mechanism._rng) for mechanism in mechanisms] == [secrets.SystemRandom] * 6


def test_warm_started_fit_matches_cold_fit():
    data = build_training_data(generate_stays(3000))
    cold_model = fit_private_model(data, epsilon=1, simulation_seed=7)
    warm_model = fit_private_model(data, epsilon=1, simulation_seed=7, warm_start=fit_without_noise(data))
    assert warm_model.coefficients == pytest.approx(cold_model.coefficients, abs=1e-3)


@pytest.mark.parametrize("case", privacy_loss.NEIGHBOURING_DATASETS)
def test_empirical_privacy_loss_is_at_most_epsilon(case):
    assert privacy_loss.estimate_release_loss(case, 1.0, fit_count=300) <= 1.0


def test_empirical_privacy_loss_of_plain_diffprivlib_exceeds_epsilon_with_repeated_stays():
    assert privacy_loss.estimate_diffprivlib_loss("a patient with 50 stays", 1.0, fit_count=300) > 1.0
