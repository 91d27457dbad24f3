"""The contract of every method. A new method is tested here once it is listed in `registry.py`."""

import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy import sparse
from sklearn.metrics import fbeta_score

from icu_fairness.mitigations.registry import load_all_methods, load_method
from icu_fairness.mitigations.runner import predict_test_set, try_fit_method
from icu_fairness.mitigations.training import NotApplicableError, fit_method, predict_out_of_fold
from icu_fairness.pipeline.stages import make_split
from icu_fairness.types.messages import Code
from icu_fairness_support.studies import build_cohort_from_rows, build_study, generate_stays

METHODS = load_all_methods()
CASES = ["two_groups", "three_groups", "sparse", "boosting"]
APPLICABLE_CASES = [
    pytest.param(case, method, id=f"{case}-{method.name}")
    for case in CASES
    for method in METHODS
    if not (case == "three_groups" and method.requires_two_groups)
]
FOLD_MERGE_FACTOR = 2  # leaves three folds, the last with a fifth of the stays
SHUFFLED_FOLD = 2


def parametrize_methods(condition=lambda method: True):
    return pytest.mark.parametrize("method", list(filter(condition, METHODS)), ids=lambda method: method.name)


def generate_incomplete_stays():
    """Generate stays with missing values in three features, and a third sex of three stays."""
    rows = generate_stays(2500, severity_gap=1.0)
    rows.loc[::40, "sex"] = None
    rows.loc[1::11, "severity"] = np.nan
    rows.loc[2::13, "ward"] = None
    rows.loc[3:60:20, "sex"] = "X"
    return rows


def assert_predictions_equal(actual, expected):
    assert np.array_equal(actual.y_pred, expected.y_pred)
    assert np.array_equal(actual.risk, expected.risk)


@pytest.fixture(scope="module")
def get_case(scenario_factory):
    """A cached function that builds one of CASES. Those that are not tested out of fold have only two folds."""

    @cache
    def build_case(case):
        if case == "two_groups":
            return scenario_factory(generate_incomplete_stays(), FOLD_MERGE_FACTOR)
        if case == "sparse":
            codes = [f"c{code}" for code in np.random.default_rng(0).integers(0, np.arange(9000) % 3 * 300 + 1)]
            rows = generate_stays(9000).assign(code=codes, code2=codes[::-1])
            return scenario_factory(
                rows, fold_merge_factor=3, cohort={"features": ["sex", "severity", "code", "code2"]}
            )
        audit = {"three_groups": {"mitigate": "age"}, "boosting": {"learner": "boosting"}}[case]
        return scenario_factory(generate_incomplete_stays(), fold_merge_factor=3, audit=audit)

    return build_case


@pytest.fixture(scope="module")
def scenario(get_case):
    return get_case("two_groups")


@pytest.fixture(scope="module")
def get_test_prediction(get_case):
    @cache
    def predict_test_stays(method, case="two_groups"):
        scenario = get_case(case)
        return scenario.get_fit(method.name).model.predict(scenario.split.test.stays, scenario.features.test_matrix)

    return predict_test_stays


@pytest.fixture(scope="module")
def get_out_of_fold_flag_probabilities(scenario):
    return cache(lambda method: predict_out_of_fold(method, scenario.training, scenario.baseline, scenario.study))


@pytest.fixture(scope="module")
def shuffled_rows(scenario):
    """The indices of 300 test stays, in random order."""
    return np.random.default_rng(0).permutation(len(scenario.split.test.stays))[:300]


@pytest.fixture(scope="module")
def single_stay_batches(scenario, shuffled_rows):
    """The row index, the stay and the matrix of 25 batches of one. All methods share the encoder, which runs here."""
    encoder = scenario.training.input_encoder.feature_encoder
    batches = [(row, scenario.split.test.stays.select_rows(row)) for row in shuffled_rows[:25, None]]
    return [(row, stays, encoder.transform(stays.features)) for row, stays in batches]


@pytest.fixture(scope="module")
def random_test_outcome_scenario(scenario, scenario_factory):
    """`scenario`, rebuilt from rows whose test outcomes are random."""
    rows = generate_incomplete_stays().assign(row_index=lambda frame: np.arange(len(frame), dtype=float))
    index_study = build_study(cohort={"features": ["row_index"]})
    test_stays = make_split(build_cohort_from_rows(rows, index_study), index_study).test.stays
    is_test = rows["row_index"].isin(test_stays.features["row_index"])
    rows.loc[is_test, "outcome"] = np.random.default_rng(0).choice(["death", "home"], is_test.sum())
    changed_scenario = scenario_factory(rows, FOLD_MERGE_FACTOR)
    assert (changed_scenario.split.test.y_true != scenario.split.test.y_true).mean() > 0.3
    return changed_scenario


@pytest.fixture(scope="module")
def shuffled_fold_inputs(scenario):
    """The training set with the outcomes of SHUFFLED_FOLD permuted, and the baseline refitted on it."""
    in_fold = scenario.training.fold == SHUFFLED_FOLD
    y_true = scenario.training.y_true.copy()
    y_true[in_fold] = np.random.default_rng(0).permutation(y_true[in_fold])
    training = replace(scenario.training, y_true=y_true)

    def submit_with_original_loss(task, *arguments):
        """C depends on every fold by design, so select it by the loss on the original outcomes."""
        return lambda: (task(training, *arguments)[0], task(scenario.training, *arguments)[1])

    baseline = fit_method(load_method("baseline"), training, None, scenario.study, submit_with_original_loss)
    assert baseline.baseline_fits.parameters == scenario.baseline.baseline_fits.parameters
    return training, baseline


@pytest.fixture(scope="module")
def single_group_scenario(scenario_factory):
    rows = generate_stays(900)
    rows.loc[15:, "sex"] = "F"
    return scenario_factory(rows)


@pytest.fixture(scope="module")
def untrainable_group_stays(scenario):
    stays = scenario.split.train.stays
    return stays.select_rows(stays.groups["sex"].isin(["unknown", "other"]).to_numpy())


def run_method(method, scenario):
    base = None if method.stage == "baseline" else scenario.baseline
    fit_result = try_fit_method(method, scenario.training, base, scenario.study)
    return predict_test_set(method, fit_result, scenario.features, scenario.study).run.summary


@pytest.mark.parametrize("case", CASES)
def test_matrix_is_sparse_only_with_many_categories(get_case, case):
    assert sparse.issparse(get_case(case).training.inputs.matrix) == (case == "sparse")


@pytest.mark.parametrize(("case", "method"), APPLICABLE_CASES)
def test_prediction_has_flags_and_declared_risks(get_test_prediction, case, method):
    prediction = get_test_prediction(method, case)
    assert prediction.y_pred.dtype == bool
    assert (prediction.risk is not None) == method.outputs_risk
    if method.outputs_risk:
        assert ((prediction.risk >= 0) & (prediction.risk <= 1)).all()


@pytest.mark.parametrize(("case", "method"), APPLICABLE_CASES)
def test_f2_is_close_to_baseline(get_case, get_test_prediction, case, method):
    y_true = get_case(case).split.test.y_true
    baseline_f2 = fbeta_score(y_true, get_test_prediction(load_method("baseline"), case).y_pred, beta=2)
    assert fbeta_score(y_true, get_test_prediction(method, case).y_pred, beta=2) > 0.8 * baseline_f2


@parametrize_methods(lambda method: method.requires_two_groups)
def test_two_group_method_is_not_applicable_to_three_groups(get_case, method):
    with pytest.raises(NotApplicableError) as exception_info:
        get_case("three_groups").get_fit(method.name)
    assert exception_info.value.reason.code == Code.TOO_MANY_GROUPS


@parametrize_methods()
def test_unpickled_model_predicts_same_on_shuffled_subset(scenario, get_test_prediction, shuffled_rows, method):
    model = pickle.loads(pickle.dumps(scenario.get_fit(method.name).model))
    prediction = model.predict(scenario.split.test.stays.select_rows(shuffled_rows))
    assert_predictions_equal(prediction, get_test_prediction(method).select_rows(shuffled_rows))


@parametrize_methods()
def test_single_stay_prediction_equals_batch_prediction(scenario, get_test_prediction, single_stay_batches, method):
    model = scenario.get_fit(method.name).model
    for row, stays, matrix in single_stay_batches:
        assert_predictions_equal(model.predict(stays, matrix), get_test_prediction(method).select_rows(row))


@parametrize_methods()
def test_empty_batch_gives_empty_prediction(scenario, method):
    no_stays = scenario.split.test.stays.select_rows(np.arange(0))
    assert len(scenario.get_fit(method.name).model.predict(no_stays).y_pred) == 0


@parametrize_methods()
def test_refit_ignores_test_outcomes_and_global_random_state(random_test_outcome_scenario, get_test_prediction, method):
    """Exact equality also shows that a fit is reproducible."""
    _, key_before, position_before, *_ = np.random.get_state()
    model = random_test_outcome_scenario.fit_uncached(method).model
    prediction = model.predict(random_test_outcome_scenario.split.test.stays)
    _, key_after, position_after, *_ = np.random.get_state()
    assert_predictions_equal(prediction, get_test_prediction(method))
    assert np.array_equal(key_after, key_before)
    assert position_after == position_before


@parametrize_methods()
def test_stays_in_untrainable_groups_can_be_flagged(scenario, untrainable_group_stays, method):
    assert scenario.get_fit(method.name).model.predict(untrainable_group_stays).y_pred.any()


@parametrize_methods(lambda method: method.needs_group_to_predict)
def test_stays_in_untrainable_groups_keep_baseline_flags(scenario, untrainable_group_stays, method):
    y_pred = scenario.get_fit(method.name).model.predict(untrainable_group_stays).y_pred
    assert np.array_equal(y_pred, scenario.baseline.model.predict(untrainable_group_stays).y_pred)


@parametrize_methods()
def test_unseen_category_and_extreme_number_give_mixed_flags(scenario, method):
    stays = scenario.split.test.stays
    unseen_wards = stays.features["ward"].cat.rename_categories(lambda ward: f"new {ward}")
    stays = replace(stays, features=stays.features.assign(ward=unseen_wards, age=1e12))
    assert 0 < scenario.get_fit(method.name).model.predict(stays).y_pred.mean() < 1


@parametrize_methods()
def test_out_of_fold_flag_rate_matches_test_flag_rate(
    scenario, get_test_prediction, get_out_of_fold_flag_probabilities, method
):
    if method.outputs_risk:
        flag_rate = scenario.get_fit(method.name).out_of_fold.y_pred.mean()
    else:
        flag_rate = get_out_of_fold_flag_probabilities(method).mean()
    assert flag_rate == pytest.approx(get_test_prediction(method).y_pred.mean(), abs=0.08)


@parametrize_methods()
def test_out_of_fold_output_ignores_outcomes_of_held_out_fold(
    scenario, shuffled_fold_inputs, get_out_of_fold_flag_probabilities, method
):
    """This detects a warm start from a fit that included the fold, and the use of another fold's learner."""
    training, baseline = shuffled_fold_inputs
    # The base model's threshold and other folds' risks depend on SHUFFLED_FOLD by design, so they are held fixed.
    base = replace(scenario.baseline, baseline_fits=baseline.baseline_fits)
    if method.outputs_risk:
        fit_result = baseline if method.stage == "baseline" else fit_method(method, training, base, scenario.study)
        actual, expected = fit_result.out_of_fold.risk, scenario.get_fit(method.name).out_of_fold.risk
    else:
        actual = predict_out_of_fold(method, training, base, scenario.study)
        expected = get_out_of_fold_flag_probabilities(method)
    in_fold = training.fold == SHUFFLED_FOLD
    assert np.array_equal(actual[in_fold], expected[in_fold])


@parametrize_methods(lambda method: method.fits_on_groups)
def test_group_aware_method_is_skipped_with_one_trainable_group(single_group_scenario, method):
    summary = run_method(method, single_group_scenario)
    assert summary.status == "skipped"
    assert summary.reason_code.code == Code.TOO_FEW_GROUPS


@parametrize_methods(lambda method: not method.fits_on_groups)
def test_group_blind_method_runs_with_one_trainable_group(single_group_scenario, method):
    assert run_method(method, single_group_scenario).status == "ok"
