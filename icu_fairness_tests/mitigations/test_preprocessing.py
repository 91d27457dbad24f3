"""The pre-processing methods, against their defining properties."""

from dataclasses import replace

import numpy as np
import pytest

from icu_fairness.mitigations.aif360_adapter import compute_reweighing_weights
from icu_fairness.mitigations.preprocessing.smote import oversample_minority_class
from icu_fairness.study import PAPER_THRESHOLD
from icu_fairness_support.studies import generate_stays


def compute_observed_expected_ratio(scenario, name):
    train = scenario.split.train
    return train.y_true.mean() / scenario.get_fit(name).model.predict(train.stays).risk.mean()


def compute_max_risk_change_on_sex_swap(scenario, name):
    model, stays = scenario.get_fit(name).model, scenario.split.test.stays
    swapped_sex = stays.features["sex"].cat.rename_categories({"f": "m", "m": "f"})
    swapped_stays = replace(stays, features=stays.features.assign(sex=swapped_sex))
    return np.abs(model.predict(stays).risk - model.predict(swapped_stays).risk).max()


@pytest.fixture(scope="module")
def sex_effect_scenario(scenario_factory):
    """Men have a higher event rate than women with the same other features."""
    rows = generate_stays(4000)
    rows.loc[(rows["sex"] == "M") & (rows.index % 4 == 0), "outcome"] = "death"
    return scenario_factory(rows)


def test_reweighing_equalizes_event_rates_of_three_groups():
    rng = np.random.default_rng(0)
    group_index = rng.integers(0, 3, 900)
    y_true = rng.random(900) < 0.1 * (group_index + 1)
    sample_weight = compute_reweighing_weights(group_index, y_true)
    event_rates = np.bincount(group_index, sample_weight * y_true) / np.bincount(group_index, sample_weight)
    assert event_rates == pytest.approx([y_true.mean()] * 3)


def test_smote_balances_classes_with_valid_one_hot_rows(get_scenario):
    training = get_scenario(1000).training
    columns = training.input_encoder.feature_encoder.columns_
    matrix, y_true = oversample_minority_class(training.inputs.matrix, training.y_true, columns.is_indicator, seed=0)
    ward_columns = matrix[:, columns.source_feature == "ward"]
    assert y_true.mean() == 0.5
    assert set(ward_columns.ravel()) == {0, 1}
    assert (ward_columns.sum(axis=1) == 1).all()


@pytest.mark.parametrize("name", ["undersampling", "smote"])
def test_prior_correction_restores_calibration_after_resampling(get_scenario, name):
    assert compute_observed_expected_ratio(get_scenario(6000), name) == pytest.approx(1, abs=0.07)


@pytest.mark.parametrize("name", ["undersampling", "smote"])
def test_paper_protocol_omits_prior_correction(get_scenario, name):
    assert compute_observed_expected_ratio(get_scenario(6000, threshold=PAPER_THRESHOLD), name) < 0.55


def test_baseline_risk_depends_on_sex(sex_effect_scenario):
    assert compute_max_risk_change_on_sex_swap(sex_effect_scenario, "baseline") > 0.2


@pytest.mark.parametrize(("name", "tolerance"), [("unaware", 0), ("counterfactual_augmentation", 1e-3)])
def test_mitigated_risk_is_invariant_to_sex(sex_effect_scenario, name, tolerance):
    assert compute_max_risk_change_on_sex_swap(sex_effect_scenario, name) <= tolerance
