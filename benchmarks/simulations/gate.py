"""How often the gate passes a true risk, and finds each kind of fault, in synthetic hospitals.

Run with `python -m benchmarks.simulations.gate [PART ...]`.
"""

from dataclasses import replace
from functools import cache, partial

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit

from benchmarks.harness import print_selected_parts
from icu_fairness_support.simulations.gate import CALIBRATED_HOSPITAL, simulate_gate_states, simulate_monthly_audits
from icu_fairness_support.simulations.gate_cases import (
    EQUAL_RATES_HOSPITAL,
    GATE_CASES,
    shuffle_last_quarter,
    weaken_ranking,
)
from icu_fairness_support.simulations.hospitals import (
    THRESHOLD,
    DiverseHospital,
    HospitalByAge,
    audit_simulated_rows,
    build_simulation_study,
    repeat_trial,
)

VALIDATION_SEED = 1_000  # the rules were chosen on seed 0, so no figure here comes from it
simulate_states = partial(simulate_gate_states, seed=VALIDATION_SEED)

SEASONAL_HOSPITAL = DiverseHospital(season_amplitude=0.3, drift=0.4)
FAIR_HOSPITALS = {
    "a risk": SEASONAL_HOSPITAL,
    "points": replace(SEASONAL_HOSPITAL, scale="points"),
    "20% of scores missing": replace(SEASONAL_HOSPITAL, missing_score_share=0.2),
    "3% of outcomes missing": replace(SEASONAL_HOSPITAL, missing_outcome_share=0.03),
}


def measure_known_faults(seed_count=10):
    def is_as_expected(case, rng):
        return not case.list_mismatches(case.audit(rng))

    return {
        f"{name}: as expected": np.mean(repeat_trial(partial(is_as_expected, case), seed_count, VALIDATION_SEED))
        for name, case in GATE_CASES.items()
    }


def measure_single_audit_false_alarms(audit_count=200):
    """Undated audits, which spend all of alpha at once."""
    return {
        f"{name}, {stay_count:,} stays: failed": simulate_states(
            hospital,
            stay_count,
            audit_count,
            24,
            seed=seed + stay_count,
            study=hospital.build_study(cohort={"date": None}),
        )["failed"]
        for seed, (name, hospital) in enumerate(FAIR_HOSPITALS.items(), VALIDATION_SEED)
        for stay_count in (3_000, 12_000)
    }


def measure_monthly_false_alarms(hospital_count=40):
    return {
        f"{name}: {label}": share
        for seed, (name, hospital) in enumerate(FAIR_HOSPITALS.items(), VALIDATION_SEED)
        for label, share in simulate_monthly_audits(hospital, 1_000, 24, hospital_count, seed).items()
    }


def measure_broken_feed_power(audit_count=100):
    study = DiverseHospital().build_study()
    states = simulate_states(DiverseHospital(), 24_000, audit_count, 24, study=study, change=shuffle_last_quarter)
    return {"a shuffled last quarter, 1,000 stays a month: failed": states["failed"]}


def measure_pass_rate_with_rare_events(audit_count=100):
    hospital = DiverseHospital(death_rates=(0.015, 0.03, 0.052))
    return {
        f"60,000 stays, 3% deaths, threshold {threshold}: {state}": shares[state]
        for threshold in (0.1, 0.2)
        for shares in [
            simulate_states(hospital, 60_000, audit_count, 24, study=hospital.build_study(threshold=threshold))
        ]
        for state in ("passed", "failed")
    }


def measure_calibrated_pass_rate(audit_count=100):
    steeper = HospitalByAge(death_rates=(0.03, 0.09, 0.216))
    cases = {
        "30,000 stays": simulate_states(CALIBRATED_HOSPITAL, 30_000, audit_count),
        "30,000 stays over 24 months": simulate_states(CALIBRATED_HOSPITAL, 30_000, audit_count, months=24),
        "30,000 stays, threshold 0.1": simulate_states(CALIBRATED_HOSPITAL, 30_000, audit_count, threshold=0.1),
        "30,000 stays, death rates of 3, 9 and 22%": simulate_states(steeper, 30_000, audit_count),
        "10,000 stays": simulate_states(CALIBRATED_HOSPITAL, 10_000, audit_count),
    }
    return {f"{name}: {state}": shares[state] for name, shares in cases.items() for state in ("passed", "failed")}


@cache
def solve_bias_for_gap(metric, size):
    """The bias at which men's true gap has this size. A true risk has none, so calibration explains none of it."""
    risk = CALIBRATED_HOSPITAL.generate_stays(1_000_000, np.random.default_rng(1))["true_risk"].to_numpy()

    def compute_gap(bias):
        biased = expit(logit(risk) - bias)
        return {
            "recall_gap": np.average(1.0 * (biased >= THRESHOLD) - (risk >= THRESHOLD), weights=risk),
            "disparate_impact": np.mean(biased >= THRESHOLD) / np.mean(risk >= THRESHOLD),
            "observed_expected_ratio": risk.sum() / biased.sum(),
        }[metric]

    return brentq(lambda bias: compute_gap(bias) - size, 0.01, 2, xtol=1e-4)


GAPS_BEYOND_TOLERANCE = {"recall_gap": -0.15, "disparate_impact": 0.8**1.5, "observed_expected_ratio": 1.25**1.5}


def measure_biased_pass_rate(audit_count=100):
    return {
        f"{metric} at 1.5 tolerances, {stays} stays: passed": simulate_states(
            HospitalByAge(bias=solve_bias_for_gap(metric, size)), stays, audit_count
        )["passed"]
        for metric, size in GAPS_BEYOND_TOLERANCE.items()
        for stays in (4_000, 12_000, 30_000)
    }


def measure_pass_rate_of_other_faults(audit_count=100):
    """Faults of 1.5 tolerances that a gap against the reference, or the calibration gap, would not show."""

    def remove_scores(rows, rng):
        return rows.assign(score=rows["score"].mask((rows["race"] == "b") & (rng.random(len(rows)) < 0.15)))

    def shift_other_groups(rows, rng):
        risk = expit(rows["log_odds"]) * rows["race"].map({"a": 1, "b": 1.25**-0.75, "c": 1.25**0.75})
        return rows.assign(died=np.where(rng.random(len(rows)) < risk, "1", "0"))

    changes = {
        "recall gap from weaker ranking": lambda rows, rng: weaken_ranking(rows, rows["race"] == "b", 0.7, rng),
        "coverage gap": remove_scores,
        "calibration gap between two other groups": shift_other_groups,
    }
    study = EQUAL_RATES_HOSPITAL.build_study(["race"], cohort={"date": None})
    return {
        f"{name}, {stay_count:,} stays: passed": simulate_states(
            EQUAL_RATES_HOSPITAL, stay_count, audit_count, study=study, change=change
        )["passed"]
        for name, change in changes.items()
        for stay_count in (4_000, 12_000, 30_000)
    }


def measure_pass_rate_at_tolerance(audit_count=100):
    """The hardest case for a pass: the scores of the young, who are seldom flagged, are a little too low."""
    return {
        f"their DI exceeds the calibrated one by 1.5 tolerances, {stays} stays: passed": simulate_states(
            HospitalByAge(bias_in_the_young=_solve_bias_in_youngest_band(0.8**1.5)), stays, audit_count
        )["passed"]
        for stays in (12_000, 30_000, 60_000)
    }


def _solve_bias_in_youngest_band(flags_kept):
    rows = CALIBRATED_HOSPITAL.generate_stays(1_000_000, np.random.default_rng(1))
    risk = rows.loc[rows["age"] < 60, "true_risk"]
    lowest_flagged = np.quantile(risk, 1 - flags_kept * np.mean(risk >= THRESHOLD))
    return float(logit(lowest_flagged) - logit(THRESHOLD))


def simulate_follow_up_audits(stay_count, audit_count, seed=VALIDATION_SEED):
    """Of undecided audits, the share that is decided with the deaths that it asked for, and with twice as many."""

    def run_trial(rng):
        rows, study = CALIBRATED_HOSPITAL.generate_stays(150_000, rng), build_simulation_study(by_age=True)
        first = audit_simulated_rows(rows[:stay_count], study)[0]
        if first.gate != "undecided":
            return None
        ends = (stay_count + int(times * first.more_deaths / first.cohort.deaths * stay_count) for times in (1, 2))
        return [audit_simulated_rows(rows[:end], study)[0].gate != "undecided" for end in ends]

    return np.mean([decided for decided in repeat_trial(run_trial, audit_count, seed) if decided], axis=0)


def measure_sample_size_accuracy(audit_count=60):
    return {
        f"{stays} stays: decided after {times} the deaths asked for": share
        for stays in (500, 4_000, 12_000)
        for times, share in zip(("once", "twice"), simulate_follow_up_audits(stays, audit_count), strict=True)
    }


if __name__ == "__main__":
    print_selected_parts(
        measure_known_faults,
        measure_single_audit_false_alarms,
        measure_monthly_false_alarms,
        measure_broken_feed_power,
        measure_pass_rate_with_rare_events,
        measure_calibrated_pass_rate,
        measure_biased_pass_rate,
        measure_pass_rate_of_other_faults,
        measure_pass_rate_at_tolerance,
        measure_sample_size_accuracy,
    )
