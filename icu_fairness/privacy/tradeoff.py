"""Simulate the privacy-utility trade-off over EPSILONS. The models are discarded, so no budget is charged."""

import pandas as pd

from icu_fairness.privacy.artifact import NumberInput, PublicInputs, encode_unit_norm_rows
from icu_fairness.privacy.model import (
    build_category_input,
    build_private_training_data,
    build_public_inputs,
    fit_private_model,
    fit_without_noise,
    list_features_without_domain,
    split_train_test,
)
from icu_fairness.privacy.stay_selection import get_test_mask
from icu_fairness.study import Study, normalize_label
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.patient_data import Cohort, LabelledStays, PrivacyTrials

EPSILONS = (0.05, 0.1, 0.3, 0.5, 1.0, 2.0, 5.0, 10.0)
FITS_PER_EPSILON = 5
_LARGE_COHORT_PATIENT_COUNT = 50_000
_LARGE_COHORT_FITS_PER_EPSILON = 3  # the variance between fits falls with the patient count
_MAX_CATEGORIES = 12


def simulate_privacy_tradeoff(cohort: Cohort, study: Study) -> PrivacyTrials | None:
    """Predict the test set at each epsilon. Return None if it is empty, or if the training set lacks an outcome."""
    train, test = split_train_test(cohort, study)
    if train.y_true.all() or not train.y_true.any() or not len(test.y_true):
        return None
    inputs, illustrative_reason = choose_tradeoff_inputs(train, study)
    data = build_private_training_data(inputs, train, len(cohort.patient_random_draw), study)
    test_rows = encode_unit_norm_rows(inputs, test.stays.features)
    non_private_model = fit_without_noise(data)
    fit_count = FITS_PER_EPSILON if data.patient_count < _LARGE_COHORT_PATIENT_COUNT else _LARGE_COHORT_FITS_PER_EPSILON
    # Every epsilon uses the same seeds (common random numbers), so that only the noise scale varies along the curve.
    seeds = range(study.audit.seed, study.audit.seed + fit_count)
    private_predictions = {
        epsilon: [fit_private_model(data, epsilon, seed, non_private_model).predict(test_rows) for seed in seeds]
        for epsilon in EPSILONS
    }
    non_private_prediction = non_private_model.predict(test_rows)
    return PrivacyTrials(get_test_mask(cohort, study), non_private_prediction, private_predictions, illustrative_reason)


def choose_tradeoff_inputs(train: LabelledStays, study: Study) -> tuple[PublicInputs, Message | None]:
    """Return the inputs that a release would use, and None.

    If [privacy] does not define them, return inputs inferred from `train`, and the reason why the curve is
    illustrative.
    """
    if study.privacy is None:
        reason = make_message(Code.NO_PRIVACY_SECTION)
    elif features_without_domain := list_features_without_domain(study):
        reason = make_message(Code.NO_PUBLIC_BOUNDS, features=features_without_domain)
    else:
        return build_public_inputs(study), None
    return _infer_inputs_from_data(train.stays.features), reason


def _infer_inputs_from_data(features: pd.DataFrame) -> PublicInputs:
    inputs: PublicInputs = []
    for name, feature in features.items():
        if feature.dtype == float:
            low, high = feature.quantile([0.002, 0.998]).fillna(0)
            inputs.append(NumberInput(name=name, bounds=(low, high if high > low else low + 1)))
        else:
            label_counts = feature.value_counts(sort=False).sort_values(ascending=False, kind="stable")
            labels = dict.fromkeys(normalize_label(label) for label in label_counts.index[:_MAX_CATEGORIES])
            inputs.append(build_category_input(name, list(labels)))
    return inputs
