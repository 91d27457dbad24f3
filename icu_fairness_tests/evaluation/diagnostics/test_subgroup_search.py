"""The subgroup search, on synthetic stays whose true risk is known."""

import duckdb
import numpy as np
import pytest
from scipy.special import expit, logit

import icu_fairness
from icu_fairness.evaluation.analysis_sets import build_analysis_sets
from icu_fairness.evaluation.diagnostics import subgroup_search
from icu_fairness.evaluation.group_predictions import GroupPredictions, GroupScores
from icu_fairness.pipeline import stages
from icu_fairness.report.narrative.summary import build_english_summary
from icu_fairness.types.messages import Code, make_message
from icu_fairness.types.patient_data import Prediction
from icu_fairness_support.reports import audit_stays
from icu_fairness_support.simulations import subgroup_errors
from icu_fairness_support.simulations.hospitals import repeat_trial
from icu_fairness_support.studies import SCORE_ONLY, build_cohort_from_rows, build_study, generate_stays

FEATURES = ["age", "severity", "ward", "heart_failure"]


def generate_rows(stay_count=9000, seed=0):
    has_heart_failure = np.random.default_rng(seed).random(stay_count) < 0.15
    return generate_stays(stay_count, seed).assign(heart_failure=has_heart_failure)


def resample_outcomes(rows, log_odds_shift):
    """Draw new outcomes, whose true log-odds are those of the score plus `log_odds_shift`."""
    y_true = np.random.default_rng(99).random(len(rows)) < expit(logit(rows["risk"]) + log_odds_shift)
    return rows.assign(outcome=np.where(y_true, "death", "home"))


def add_underprediction(rows, row_mask):
    return resample_outcomes(rows, 1.5 * row_mask)


def audit_subgroups(rows, features=FEATURES, **settings):
    return audit_stays(rows, features=features, **settings).result.subgroups


def prepare_search(rows):
    """Return a function that runs the search alone, on a transformation of the risks. That costs less than an audit."""
    study = build_study(
        cohort={"features": FEATURES, "patient": None},
        groups={"age": None},
        scores=SCORE_ONLY["scores"],
        audit={"model": "vendor"},
    )
    cohort = build_cohort_from_rows(rows, study)
    analysis_sets = build_analysis_sets(cohort, stages.make_split(cohort, study), study)
    overall_group = analysis_sets.grouping.build_groups(analysis_sets.audited)[0]

    def run_search(transform_risk=np.asarray):
        risk = transform_risk(cohort.labelled.stays.scores["vendor"].to_numpy())
        prediction = Prediction(risk >= 0.2, risk)
        predictions = GroupPredictions(GroupScores(overall_group, prediction), prediction, threshold_odds=0.25)
        return subgroup_search.find_miscalibrated_subgroups(predictions, cohort, analysis_sets, study)

    return run_search


def test_subgroup_of_two_conditions_is_found_with_exact_figures():
    rows = generate_rows()
    row_mask = (rows["sex"] == "M") & rows["heart_failure"]
    rows = add_underprediction(rows, row_mask)
    (subgroup,) = audit_subgroups(rows, min_cell=0)
    event_count, expected_count = (rows["outcome"][row_mask] == "death").sum(), rows["risk"][row_mask].sum()
    assert subgroup.conditions == ['sex "m"', 'heart_failure "1"']
    assert (subgroup.stays, subgroup.observed) == (row_mask.sum(), event_count)
    assert subgroup.expected == pytest.approx(expected_count)
    assert subgroup.low < event_count / expected_count < subgroup.high
    assert subgroup_errors.get_subgroup_mask(rows, subgroup).tolist() == row_mask.tolist()


def test_two_subgroups_are_found_including_triple_with_missing_value():
    rows = generate_rows(20_000)
    rows.loc[::3, "severity"] = None
    triple_mask = (rows["sex"] == "F") & (rows["ward"] == "east") & rows["severity"].isna()
    pair_mask = (rows["age"] >= 75) & rows["heart_failure"]
    rows = add_underprediction(rows, triple_mask | pair_mask)
    subgroups = audit_subgroups(rows, groups={"sex": {}, "age": {"bands": [60, 75]}})
    assert sorted(subgroup.conditions for subgroup in subgroups) == [
        ['age "75+"', 'heart_failure "1"'],
        ['sex "f"', "no severity recorded", 'ward "east"'],
    ]


@pytest.fixture(scope="module")
def search_true_risk():
    return prepare_search(generate_rows(20_000))


@pytest.mark.parametrize(
    "transform_risk",
    [
        pytest.param(lambda risk: risk, id="calibrated"),
        pytest.param(lambda risk: risk / 3, id="too low"),
        pytest.param(lambda risk: expit(2 * logit(risk)), id="too extreme"),
        pytest.param(lambda risk: risk / (1 + 4 * risk), id="saturating"),
    ],
)
def test_overall_miscalibration_gives_no_subgroup(search_true_risk, transform_risk):
    assert search_true_risk(transform_risk) == []


@pytest.mark.parametrize("seed", range(4))
def test_error_in_whole_group_gets_no_irrelevant_condition(seed):
    rows = generate_rows(12_000, seed)
    rows["risk"] = expit(logit(rows["risk"]) - 1.5 * (rows["sex"] == "F"))
    (subgroup,) = prepare_search(rows)()
    assert [condition.description for condition in subgroup.conditions] == [
        make_message(Code.GROUP, attribute="sex", group="female")
    ]


def test_overprediction_in_one_ward_gives_no_subgroup_in_others():
    rows = generate_rows(20_000)
    assert prepare_search(resample_outcomes(rows, -2 * (rows["ward"] == "east")))() == []


@pytest.fixture(scope="module")
def rows_with_repeat_patients():
    """The dialysis ward has 40 patients of 15 stays each, of whom 11 have the event in every stay."""
    rows = resample_outcomes(generate_rows(), 0)
    row_mask = rows.index < 600
    rows.loc[row_mask, ["patient", "ward", "risk"]] = [[f"F{index // 15}", "dialysis", 0.15] for index in range(600)]
    rows.loc[row_mask, "outcome"] = np.where(np.arange(600) < 11 * 15, "death", "home")
    return rows


def test_excess_in_repeat_patients_is_not_significant(rows_with_repeat_patients):
    assert audit_subgroups(rows_with_repeat_patients, patient="patient", event="readmission") == []


def test_same_excess_in_independent_stays_is_significant(rows_with_repeat_patients):
    assert audit_subgroups(rows_with_repeat_patients, event="readmission")[0].conditions == ['ward "dialysis"']


@pytest.fixture(scope="module")
def result_with_subgroup():
    rows = generate_rows(40_000)
    rows = add_underprediction(rows, (rows["ward"] == "east") & rows["heart_failure"])
    return audit_stays(rows, features=FEATURES).result


def test_subgroup_is_in_summary_and_does_not_affect_gate(result_with_subgroup):
    (subgroup,) = result_with_subgroup.subgroups
    summary = build_english_summary(result_with_subgroup)
    assert result_with_subgroup.gate == "passed"
    assert summary.secondary_sections["Badly served subgroups"][0].startswith(
        f'Patients with ward "east" and heart_failure "1" had {subgroup.observed} deaths where the model expected'
    )
    assert "Take extra care" in summary.sections["What to do"][-1]


def test_subgroup_counts_are_rounded(result_with_subgroup):
    (subgroup,) = result_with_subgroup.subgroups
    assert subgroup.observed % 5 == subgroup.stays % 5 == subgroup.expected % 5 == 0


@pytest.mark.slow
def test_sql_predicate_selects_subgroup_in_stored_cohort_for_any_spelling(study_directory):
    rows = generate_rows()
    row_mask = (rows["sex"] == "M") & (rows["ward"] == "east")
    rows = add_underprediction(rows, row_mask)
    rows["ward"] = rows["ward"].mask(rows["ward"] == "east", np.resize(["St Mary's", "ST  MARY'S"], len(rows)))
    rows["sex"] = rows["sex"].mask(rows["sex"] == "M", np.resize(["Other", "other", "Other"], len(rows)))
    rows.loc[rows.index[row_mask][:2], "sex"] = "Zqname"
    study_directory.update_settings(scores=SCORE_ONLY["scores"], audit={"model": "vendor"})
    study_directory.get_extract_path("2024-02").unlink()
    study_directory.write_extract("2024-01", rows)
    subgroup = icu_fairness.audit(study_directory.path).result.subgroups[0]
    with duckdb.connect(study_directory.workspace.prepare_path("cohort.duckdb"), read_only=True) as database:
        selected_stays = database.sql(f"select stay from cohort where {subgroup.where}").df()["stay"]
    assert set(selected_stays) == set(rows["stay"][row_mask])
    assert "zq" not in subgroup.model_dump_json().lower()


@pytest.mark.parametrize("min_risk", [pytest.param(0, id="all_men"), pytest.param(0.2, id="flagged_men")])
def test_subgroup_within_3_patients_of_published_set_is_suppressed(min_risk):
    rows = generate_rows(12_000)
    published_mask = (rows["sex"] == "M") & (rows["risk"] >= min_risk)
    omitted_rows = rows.index[published_mask][:3]
    subgroup_mask = published_mask & ~rows.index.isin(omitted_rows)
    rows = add_underprediction(rows.assign(unit=np.where(subgroup_mask, "theatre", "ward")), subgroup_mask)
    rows.loc[omitted_rows, "outcome"] = "home"
    published, exact = (audit_subgroups(rows, ["unit"], min_cell=min_cell)[0] for min_cell in (11, 0))
    assert published.conditions == exact.conditions == ['unit "theatre"']
    assert exact.observed
    assert published.withheld
    assert (published.stays, published.observed, published.expected, published.low) == (None,) * 4


def test_subgroup_with_differencing_risk_against_earlier_subgroup_is_suppressed():
    """The east ward, minus its men, minus its women with heart failure, is four patients."""
    rows = generate_rows(20_000)
    is_east, is_male = rows["ward"] == "east", rows["sex"] == "M"
    rows.loc[is_east & ~is_male, "heart_failure"] = True
    rows.loc[rows.index[is_east & ~is_male][:4], ["heart_failure", "risk"]] = False, 0.9
    rows = resample_outcomes(rows, 1.5 * is_east * (1 + 1.5 * is_male))
    rows.loc[rows["risk"] == 0.9, "outcome"] = "home"
    subgroups = audit_subgroups(rows, groups=["sex", "ward"], intersections=[])
    assert [(subgroup.conditions, subgroup.withheld) for subgroup in subgroups] == [
        (['sex "m"', 'ward "east"'], False),
        (['sex "f"', 'ward "east"', 'heart_failure "1"'], True),
    ]


def test_search_on_sample_reports_figures_of_all_stays(monkeypatch):
    monkeypatch.setattr(subgroup_search, "MAX_SEARCHED_STAYS", 4000)
    rows = generate_rows(12_000)
    row_mask = rows["ward"] == "east"
    assert prepare_search(add_underprediction(rows, row_mask))()[0].group.stay_count == row_mask.sum()


@pytest.mark.slow
def test_false_findings_are_rare_on_real_covariates(public_study_factory):
    public_study_factory("stroke-trial")
    assert sum(repeat_trial(subgroup_errors.has_subgroup_finding, 20, seed=1)) <= 1


@pytest.mark.slow
def test_simulated_error_is_located_on_real_covariates(public_study_factory):
    public_study_factory("stroke-trial")
    assert sum(is_located for is_located, _ in repeat_trial(subgroup_errors.is_error_located, 20, seed=1)) >= 17
