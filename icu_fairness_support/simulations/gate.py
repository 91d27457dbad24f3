"""Simulate the distribution of the gate's state."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from icu_fairness.cohort.merge import MergedRows
from icu_fairness.pipeline import stages
from icu_fairness_support.simulations.hospitals import (
    HospitalByAge,
    build_simulation_study,
    repeat_trial,
    skip_descriptive_results,
)

CALIBRATED_HOSPITAL = HospitalByAge()


def build_simulated_cohort(rows, study):
    return stages.make_cohort(MergedRows.from_frame(rows[list(study.required_columns)]), study)


def decide_score_gate(cohort, study):
    """Return the `GateDecision` of the audited score, without the stages that follow the gate."""
    split = stages.make_split(cohort, study)
    output = stages.apply_score(study.audited_model_name, cohort, split, study)
    with skip_descriptive_results():
        return stages.evaluate_audited_model(cohort, split, output, study).evaluation.gate


def iter_monthly_gates(cohort, study):
    """Yield the gate as it would be decided at the end of each month of `cohort`."""
    settled, pending = cohort.labelled, cohort.pending
    for month in np.unique(settled.stays.day.astype("datetime64[M]")):
        end = month + 1
        truncated = replace(
            cohort,
            labelled=settled.select_rows(settled.stays.day < end),
            pending=pending.select_rows(pending.day < end),
        )
        yield decide_score_gate(truncated, study)


def count_shares(values):
    return defaultdict(float, {value: count / len(values) for value, count in Counter(values).items()})


def simulate_monthly_audits(hospital, monthly_stay_count, month_count, hospital_count, seed=0):
    """Audit each hospital every month. Return the shares of audits and of hospitals with a false alarm."""
    study = hospital.build_study()

    def run_trial(rng):
        cohort = build_simulated_cohort(
            hospital.generate_stays(monthly_stay_count * month_count, rng, month_count), study
        )
        return [
            (gate.state == "failed", bool(gate.attribute_gates[-1].faults_codes))
            for gate in iter_monthly_gates(cohort, study)
        ]

    is_failed, has_fault = np.transpose(repeat_trial(run_trial, hospital_count, seed), (2, 0, 1))
    return {
        "audits that fail": is_failed.mean(),
        "hospitals that ever fail": is_failed.any(axis=1).mean(),
        "hospitals that ever have a fault of performance or of the feed": has_fault.any(axis=1).mean(),
    }


def simulate_gate_states(
    hospital, stay_count, audit_count, months=None, seed=0, study=None, change=lambda rows, rng: rows, **options
):
    """The share of audits in each state of the gate. The default study is by sex and age."""
    study = study or build_simulation_study(dated=bool(months), by_age=True, min_cell=11, **options)

    def run_trial(rng):
        rows = change(hospital.generate_stays(stay_count, rng, months), rng)
        return decide_score_gate(build_simulated_cohort(rows, study), study).state

    return count_shares(repeat_trial(run_trial, audit_count, seed))
