"""How often verdicts, intervals and recommendations are right, where the truth is known.

Run with `python -m benchmarks.simulations.verdicts [PART ...]`.
"""

from collections import Counter

import numpy as np
from scipy.optimize import brentq

from benchmarks.harness import print_selected_parts
from icu_fairness_support.simulations.hospitals import (
    THRESHOLD,
    Hospital,
    audit_simulated_rows,
    build_simulation_study,
    generate_population,
    repeat_trial,
    skip_descriptive_results,
)
from icu_fairness_support.simulations.verdicts import (
    FAIR_HOSPITAL,
    measure_small_group_failure_rate,
    simulate_coverage,
    simulate_recommendations,
    simulate_verdicts,
)


def compute_true_gaps(bias):
    rows = generate_population(FAIR_HOSPITAL, 1_000_000)[0]
    risk = rows["true_risk"].to_numpy()
    biased = risk / (risk + (1 - risk) * np.exp(bias))
    moved = (biased >= THRESHOLD).astype(float) - (risk >= THRESHOLD)
    recall, false_alerts = np.average(moved, weights=risk), np.average(moved, weights=1 - risk)
    return {
        "recall_gap": recall,
        "disparate_impact": np.mean(biased >= THRESHOLD) / np.mean(risk >= THRESHOLD),
        "average_abs_odds_difference": -(recall + false_alerts) / 2,
        "observed_expected_ratio": risk.mean() / biased.mean(),
    }


TOLERANCE_LIMITS = {
    "recall_gap": -0.1,
    "disparate_impact": 0.8,
    "average_abs_odds_difference": 0.1,
    "observed_expected_ratio": 1.25,
}


def solve_bias_at_tolerance(metric):
    return brentq(lambda bias: compute_true_gaps(bias)[metric] - TOLERANCE_LIMITS[metric], 0.01, 2, xtol=1e-4)


def measure_false_alarm_rate(audit_count=300):
    figures = {
        f"no bias, {n} stays: any breach": simulate_verdicts(FAIR_HOSPITAL, n, audit_count)["any breach"]
        for n in (400, 1_000, 4_000)
    }
    for metric in TOLERANCE_LIMITS:  # with many stays and no intersections, the correction helps least
        shares = simulate_verdicts(Hospital(solve_bias_at_tolerance(metric)), 10_000, audit_count, intersections=[])
        figures[f"{metric} at its tolerance: breach"] = shares[f"b {metric} breach"]
    return figures


def measure_power(audit_count=100):
    figures = {}
    cases = {"2 logits, 4000": (Hospital(2), 4_000), "2 logits, 1000": (Hospital(2), 1_000)}
    cases |= {"1 logit, 4000": (Hospital(1), 4_000), "noise, 4000": (Hospital(noise_for_b=True), 4_000)}
    for name, case in cases.items():
        shares = simulate_verdicts(*case, audit_count)
        figures |= {f"{name}: {event}": shares[event] for event in ("b found", "gate failed")}
        figures |= {f"{name}: {metric}": shares[f"b {metric} breach"] for metric in [*TOLERANCE_LIMITS, "auroc_gap"]}
    return figures


def measure_coverage(audit_count=3_000):
    cases = {
        "15 deaths": (FAIR_HOSPITAL, 2_500, "d"),
        "15 deaths, biased": (Hospital(1), 700, "b"),
        "repeat patients": (Hospital(max_stays_per_patient=4), 4_000, "c"),
        "15 deaths and repeat patients": (Hospital(max_stays_per_patient=3), 2_500, "d"),
        "large group": (FAIR_HOSPITAL, 16_000, "male"),
        "large group, biased": (Hospital(1), 16_000, "b"),
    }
    return {
        f"{name}: {metric}": share
        for name, case in cases.items()
        for metric, share in simulate_coverage(*case, audit_count).items()
    }


def measure_recommendations(audit_count=50):
    fair, biased = (
        simulate_recommendations(FAIR_HOSPITAL, audit_count),
        simulate_recommendations(Hospital(2), audit_count),
    )
    unequal = simulate_recommendations(Hospital(death_rates=(0.07, 0.13, 0.04, 0.07)), audit_count)
    closed, cost = biased["share of the gap closed"], biased["worst recall cost to another group"]
    return {
        "no bias: left alone": fair["left alone"].mean(),
        "death rates of 4, 7 and 13%: left alone": unequal["left alone"].mean(),
        "no bias: group_thresholds' widest recall gap, median": np.median(fair["group_thresholds' widest recall gap"]),
        "2 logits: share of the gap closed, median": np.median(closed),
        "2 logits: worst recall cost to another group, median": np.median(cost),
        "2 logits: closes 80% at a cost of at most 2 points": np.mean((closed >= 0.8) & (cost <= 0.02)),
    } | {
        f"2 logits: recommends {name}": count / audit_count for name, count in Counter(biased["model"].tolist()).items()
    }


def simulate_breach_months(hospital, hospital_count, months, metric=None, seed=0):
    """For each hospital, the months whose re-audit has a breach. Each month brings 1,000 stays."""

    def run_trial(rng):
        rows = hospital.generate_stays(1_000 * max(months), rng, max(months))
        with skip_descriptive_results():
            study = build_simulation_study(dated=True)
            audits = {month: audit_simulated_rows(rows[: 1_000 * month], study)[0].audited_metrics for month in months}
        return [
            m
            for m, metric_rows in audits.items()
            if any(r.verdict == "breach" and metric in (None, r.metric) for r in metric_rows)
        ]

    return repeat_trial(run_trial, hospital_count, seed)


def measure_monitoring(hospital_count=30):
    def measure_any_breach_rate(*case, **options):
        return np.mean([bool(months) for months in simulate_breach_months(*case, **options)])

    at_tolerance, from_month_13 = Hospital(solve_bias_at_tolerance("recall_gap")), Hospital(2, bias_from_month=13)
    return {
        "recall gap at its tolerance: ever breaches": measure_any_breach_rate(
            at_tolerance, hospital_count, range(1, 25), metric="recall_gap"
        ),
        "2 logits from month 13: flagged by month 15": measure_any_breach_rate(
            from_month_13, hospital_count, range(13, 16)
        ),
    }


if __name__ == "__main__":
    print_selected_parts(
        measure_false_alarm_rate,
        measure_small_group_failure_rate,
        measure_power,
        measure_coverage,
        measure_recommendations,
        measure_monitoring,
    )
