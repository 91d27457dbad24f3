"""A method is selected on the training set, and the test set can only veto it."""

import numpy as np
import pytest
from scipy.special import expit

from icu_fairness.cohort.split import split_cohort
from icu_fairness.report.narrative.summary import build_english_summary
from icu_fairness.types.messages import Code
from icu_fairness_support.simulations.advice import BIASES, build_advice_study, generate_biased_stays, simulate_fixes
from icu_fairness_support.simulations.gate_cases import EQUAL_RATES_HOSPITAL, audit_to_result
from icu_fairness_support.simulations.hospitals import (
    DiverseHospital,
    Hospital,
    build_simulation_study,
    skip_descriptive_results,
)
from icu_fairness_support.simulations.verdicts import audit_simulated_hospital
from icu_fairness_support.studies import build_cohort_from_rows


@skip_descriptive_results()
def test_method_that_reaches_parity_by_harming_group_is_rejected():
    hospital = Hospital(death_rates=(0.05, 0.3, 0.05, 0.05))
    findings = audit_simulated_hospital(hospital, 20_000, groups={"group": {"strict": True}}, audit={"methods": None})
    assert findings.recommendation.advice == "do_not_rely"
    assert "No fix that was tried closes" in findings.recommendation.reason
    assert all(review.why_not for review in findings.reviews)
    reviews = {review.model: review for review in findings.reviews}
    assert reviews["threshold_optimizer"].why_not_code.code == Code.HARMS_GROUPS
    assert 'group "b"' in reviews["threshold_optimizer"].why_not
    assert reviews["group_thresholds"].why_not_code.code == Code.LEAVES_HARMED_GROUP_UNCHANGED


@pytest.mark.parametrize(
    ("biased_subset", "expected_reason"),
    [("train", "but in a test on other patients it"), ("test", "do not show the gap")],
    ids=["train", "test"],
)
def test_bias_in_only_one_subset_gets_no_mitigation(biased_subset, expected_reason):
    study = build_simulation_study()

    def add_bias(rows):
        """Divide the odds of group "b" by 12 within `biased_subset`."""
        subset = getattr(split_cohort(build_cohort_from_rows(rows, study), study), biased_subset)
        risk = rows["score"]
        row_mask = risk.isin(subset.stays.scores["score"]) & (rows["group"] == "b")
        return rows.assign(score=risk.mask(row_mask, risk / (risk + (1 - risk) * 12)))

    methods = ["group_recalibration", "group_thresholds"]
    findings = audit_simulated_hospital(stays=20_000, change=add_bias, audit={"methods": methods})
    assert expected_reason in findings.recommendation.reason


def audit_with_fixes(rows, attributes, **audit):
    sections = {"audit": {"methods": ["group_recalibration"], **audit}, "cohort": {"date": None}}
    return audit_to_result(rows, EQUAL_RATES_HOSPITAL.build_study(attributes, **sections))


def test_method_that_widens_failed_gap_of_other_attribute_is_rejected():
    """Only the men of race "a" have risks that are too high. Race "b" is nearly all men, whose risks are right."""
    rng = np.random.default_rng(0)
    rows = DiverseHospital(race_shares=(0.8, 0.2)).generate_stays(30_000, rng)
    rows["sex"] = np.where(rng.random(len(rows)) < np.where(rows["race"] == "b", 0.95, 0.4), "male", "female")
    rows["score"] = expit(rows["log_odds"] + 1.2 * ((rows["sex"] == "male") & (rows["race"] == "a")))
    result = audit_with_fixes(rows, ["sex", "race"], mitigate="race")
    assert {gate.attribute for gate in result.gates if gate.gate == "failed"} >= {"sex", "race"}
    assert result.reviews[0].why_not_code.code == Code.WIDENS_ANOTHER_BREACH


def test_no_fix_is_recommended_for_unrecorded_group():
    rows = EQUAL_RATES_HOSPITAL.generate_stays(6_000, np.random.default_rng(0))
    is_blank = rows.index % 3 == 0
    rows = rows.assign(race=rows["race"].mask(is_blank), score=expit(rows["log_odds"] - 1.2 * is_blank))
    recommendation = audit_with_fixes(rows, ["race"]).recommendation
    assert (recommendation.advice, recommendation.harmed) == ("do_not_rely", ['race "unknown"'])
    assert recommendation.reason_code.parameters["cause"].code == Code.NO_FIX_FOR_UNRECORDED_GROUP


def test_unrecorded_group_keeps_its_risks_under_fix_for_another_group():
    rows = EQUAL_RATES_HOSPITAL.generate_stays(8_000, np.random.default_rng(0))
    rows = rows.assign(
        score=expit(rows["log_odds"] - 1.2 * (rows["race"] != "a")), race=rows["race"].replace("c", None)
    )
    result = audit_with_fixes(rows, ["race"])
    changes = {row.group: row.value for row in result.comparisons if row.metric == "recall" and not row.equal_load}
    assert (result.recommendation.advice, result.recommendation.still_harmed) == ("adopt", ['race "unknown"'])
    assert changes["unknown"] == 0 < changes["b"]


def audit_biased_stays(bias, stay_count, attributes=("sex", "race"), **settings):
    rows = generate_biased_stays(bias, stay_count, np.random.default_rng(0))
    settings = {"methods": ["group_recalibration", "multicalibration"]} | settings
    return audit_to_result(rows, build_advice_study(attributes, **settings))


@pytest.mark.parametrize(
    "name", ["too low by sex and by race", "too low in one intersection", "opposite in two intersections"]
)
def test_harm_in_two_attributes_gets_multicalibration(name):
    recommendation = audit_biased_stays(BIASES[name], 15_000).recommendation
    assert (recommendation.model, recommendation.still_harmed) == ("multicalibration", [])
    assert recommendation.gate_with_fix != "failed"


@pytest.mark.slow
def test_fix_may_restore_gap_that_event_rates_cause():
    """The bias reverses the gap by age. Correct risks flag the old far more often, which widens it."""
    assert simulate_fixes(BIASES["too high for the young, too low for men"], 60_000, 1) == {
        "gate failed": 1,
        "a fix is recommended": 1,
        "it is multicalibration": 1,
        "it passes": 1,
        "it widens a failed gap": 1,
        "beyond the true risk's too": 0,
    }


def lower_male_risks(rows):
    return -1.2 * (rows["sex"] == "male")


@pytest.fixture(scope="module")
def single_attribute_result():
    return audit_biased_stays(
        lower_male_risks, 8_000, ["sex"], methods=["group_recalibration", "multicalibration", "equalized_odds"]
    )


def test_simpler_method_is_preferred_where_it_does_as_well(single_attribute_result):
    assert single_attribute_result.recommendation.model == "group_recalibration"


def test_randomized_method_is_not_measured_if_another_qualifies(single_attribute_result):
    assert single_attribute_result.reviews[0].why_not_code.code == Code.RANDOM_IS_NOT_NEEDED


def test_gaps_of_fix_are_published_with_its_gate(single_attribute_result):
    gap = next(row for row in single_attribute_result.fix_gaps if row.metric == "observed_expected_ratio")
    assert single_attribute_result.recommendation.gates_with_fix.keys() == {"sex", "all"}
    assert (gap.model, gap.side, gap.low < 1 < gap.high) == ("group_recalibration", "all", True)


def audit_with_trained_model(noise, **settings):
    """The baseline reads no group. Its one feature is the true log-odds, with `noise` for men."""
    rng = np.random.default_rng(0)
    rows = generate_biased_stays(lower_male_risks, 12_000, rng)
    rows["severity"] = rows["log_odds"] + noise * rng.normal(size=len(rows)) * (rows["sex"] == "male")
    methods = ["baseline", "group_recalibration"]
    return audit_to_result(
        rows, build_advice_study(["sex"], {"features": ["severity"]}, methods=methods, threshold=0.2, **settings)
    )


@pytest.mark.parametrize(
    ("noise", "expected_models", "expected_sentence"),
    [
        (0, ("baseline", "baseline"), 'deploy the fix "Newly trained model". Until then'),
        (
            0.7,
            ("group_recalibration", "baseline"),
            'The best fix that ignores the groups, "Newly trained model", does less well.',
        ),
        (3, ("group_recalibration", None), "No fix that ignores the groups worked."),
    ],
)
def test_group_blind_fix_is_preferred_or_given_beside_other(noise, expected_models, expected_sentence):
    result = audit_with_trained_model(noise)
    assert (result.recommendation.model, result.recommendation.group_blind_model) == expected_models
    assert expected_sentence in " ".join(build_english_summary(result).sections["What to do"])


@pytest.mark.parametrize(("noise", "expected_model"), [(0.7, "baseline"), (3, "score")])
def test_fix_that_reads_forbidden_attribute_is_not_recommended(noise, expected_model):
    result = audit_with_trained_model(noise, groups={"sex": {"allow_as_input": False}})
    assert result.recommendation.model == expected_model
    assert result.reviews[1].why_not_code.code == Code.READS_FORBIDDEN_ATTRIBUTE


def test_multicalibration_omits_forbidden_attribute():
    result = audit_biased_stays(
        BIASES["too low by sex and by race"], 15_000, groups={"race": {"allow_as_input": False}}
    )
    assert [model.uses_attributes for model in result.models[1:]] == [["sex"], ["sex"]]
    assert result.models[2].corrected == ['sex "male"']


def test_punitive_gap_from_another_groups_low_risks_is_explained():
    methods = ["group_recalibration", "group_thresholds"]
    result = audit_biased_stays(lower_male_risks, 20_000, ["sex"], methods=methods, intervention="punitive")
    assert (result.recommendation.advice, result.recommendation.harmed) == ("do_not_rely", ['sex "female"'])
    assert 'too low for sex "male"' in build_english_summary(result).sections["Why there is no fix"][0]
