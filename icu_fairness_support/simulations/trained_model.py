"""Simulate audits of a trained model, against its true metrics in a large holdout sample."""

from dataclasses import replace

import numpy as np

from icu_fairness.evaluation.disparities import EvaluationCriteria, compute_disaggregated_metrics
from icu_fairness.evaluation.groups import build_stay_groups
from icu_fairness.types.result import GapKey
from icu_fairness_support.simulations.hospitals import (
    HospitalByAge,
    audit_simulated_rows,
    build_simulation_study,
    generate_holdout_stays,
    repeat_trial,
    skip_descriptive_results,
)

# With 8% deaths. At this feature shift, the trained model's recall is 19 points lower for men.
LOW_MALE_RECALL_HOSPITAL = HospitalByAge(death_rates=(0.04, 0.08, 0.14), feature_shift_in_men=0.38)


def _compute_true_metrics(model, findings, hospital, stay_count):
    """The deployed model's figures, by attribute, group and metric."""
    holdout = generate_holdout_stays(hospital, stay_count)
    criteria = replace(EvaluationCriteria.create_without_tolerances(), threshold_odds=findings.study.exchange_rate)
    metrics = compute_disaggregated_metrics(
        model.predict(holdout.stays), None, build_stay_groups(holdout, findings.study.references), criteria
    )
    group_values = {
        (*key, name): estimate.value
        for key, group in metrics.by_group.items()
        for name, estimate in group.estimates.items()
    }
    return group_values | {test.key[:3]: test.estimate.value for test in metrics.disparity_tests}


def simulate_recall_gap(hospital, stay_count, audit_count, seed=0, holdout_stay_count=1_000_000):
    """Over 24 months: the share of audits with a breach of men's recall gap, and the mean of its true size."""

    def run_trial(rng):
        with skip_descriptive_results():
            study = build_simulation_study(dated=True, by_age=True, trained=True, min_cell=11)
            findings, fit_results = audit_simulated_rows(hospital.generate_stays(stay_count, rng, months=24), study)
        row = next(row for row in findings.audited_metrics if row.key == GapKey("sex", "male", "recall_gap"))
        holdout = generate_holdout_stays(hospital, holdout_stay_count)
        event_stays = holdout.stays.select_rows(holdout.y_true)
        y_pred, is_male = fit_results["baseline"].model.predict(event_stays).y_pred, event_stays.groups["sex"] == "male"
        return row.verdict == "breach", y_pred[is_male].mean() - y_pred[~is_male].mean()

    return np.mean(repeat_trial(run_trial, audit_count, seed), axis=0)


def simulate_trained_coverage(
    hospital, stay_count, audit_count, learner="logistic", seed=0, holdout_stay_count=250_000
):
    """Return, by metric, the share of the intervals that cover the deployed model's true value."""

    def run_trial(rng):
        study = build_simulation_study(by_age=True, trained=True, learner=learner, intersections=[])
        findings, fit_results = audit_simulated_rows(hospital.generate_stays(stay_count, rng), study)
        truth = _compute_true_metrics(fit_results["baseline"].model, findings, hospital, holdout_stay_count)
        rows = [
            row
            for row in findings.audited_metrics
            if row.high is not None and not row.against and row.metric != "missed_deaths"
        ]
        return [(row.metric, row.low <= truth[row.key[:3]] <= row.high) for row in rows]

    covered = [pair for trial_pairs in repeat_trial(run_trial, audit_count, seed) for pair in trial_pairs]
    return {
        name: np.mean([is_covered for metric, is_covered in covered if metric == name])
        for name, _ in dict(covered).items()
    }
