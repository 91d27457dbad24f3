"""`multicalibration` on scores whose errors are known."""

import numpy as np
import pytest
from scipy.special import expit, logit

from icu_fairness.mitigations.registry import load_method
from icu_fairness.mitigations.training import fit_method
from icu_fairness.pipeline import stages
from icu_fairness.types.conditions import CorrectionTargets
from icu_fairness_support.simulations.advice import BIASES, HOSPITAL, build_advice_study, generate_biased_stays
from icu_fairness_support.simulations.gate_cases import POINTS_HOSPITAL
from icu_fairness_support.studies import build_cohort_from_rows

STUDY = build_advice_study()


def fit_multicalibration(rows, study=STUDY, targets=None):
    """Return the model, and the test stays with the true log-odds as their feature."""
    study = study.model_copy(update={"cohort": study.cohort.model_copy(update={"features": ["log_odds"]})})
    cohort = build_cohort_from_rows(rows, study)
    split = stages.make_split(cohort, study)
    features, score = stages.encode_features(split, study), stages.apply_score("score", cohort, split, study)
    features = features.with_correction_targets(targets, split) if targets else features
    return fit_method(
        load_method("multicalibration"), features.training, score.fit_result, study
    ).model, split.test.stays


@pytest.mark.parametrize(
    "name", ["too low by sex and by race", "opposite in two intersections", "too flat for one race, too low for men"]
)
def test_true_risk_is_recovered(name):
    model, stays = fit_multicalibration(generate_biased_stays(BIASES[name], 30_000, np.random.default_rng(0)))
    score_error, error = (
        np.abs(logit(risk) - stays.features["log_odds"]).mean()
        for risk in (stays.scores["score"], model.predict(stays).risk)
    )
    assert error < 0.25 * score_error


def test_only_biased_intersection_is_corrected():
    rows = generate_biased_stays(BIASES["too low in one intersection"], 20_000, np.random.default_rng(0))
    model, _ = fit_multicalibration(rows)
    (correction,) = model.corrections
    assert [condition.labels for condition in correction.conditions] == [("male",), ("b",)]
    assert (correction.shift, correction.slope) == (pytest.approx(1.2, abs=0.2), 0)
    assert model.list_input_attributes() == ["sex", "race"]


def test_true_risk_is_left_unchanged():
    model, _ = fit_multicalibration(HOSPITAL.generate_stays(10_000, np.random.default_rng(0)))
    assert model.corrections == []


@pytest.mark.parametrize("is_blank", [True, False], ids=["unknown", "excluded"])
def test_error_in_unknown_or_excluded_group_changes_no_risk(is_blank):
    rows = generate_biased_stays(lambda rows: -1.5 * (rows["race"] == "b"), 10_000, np.random.default_rng(0))
    targets = CorrectionTargets(
        [["sex"], ["race"], ["sex", "race"]], excluded_groups=[] if is_blank else [(("race", "b"),)]
    )
    model, _ = fit_multicalibration(rows.replace({"race": {"b": None}}) if is_blank else rows, targets=targets)
    assert model.corrections == []


@pytest.mark.parametrize("threshold", [0.1, 0.15, 0.2, 0.3])
def test_uncorrected_points_at_threshold_keep_their_flag(threshold):
    rows = POINTS_HOSPITAL.generate_stays(2_000, np.random.default_rng(0))
    model, stays = fit_multicalibration(rows, POINTS_HOSPITAL.build_study(["sex"], threshold))
    assert np.array_equal(model.predict(stays).y_pred, model.base_model.predict(stays).y_pred)


def test_stays_without_score_get_no_risk():
    rows = HOSPITAL.generate_stays(4_000, np.random.default_rng(0))
    rows["score"] = expit(rows["log_odds"] - 1.5 * (rows["sex"] == "male")).mask(rows.index % 5 == 0)
    model, stays = fit_multicalibration(rows)
    assert model.corrections
    assert np.array_equal(np.isnan(model.predict(stays).risk), stays.scores["score"].isna())
