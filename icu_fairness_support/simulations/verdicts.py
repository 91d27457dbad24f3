"""Simulate how often verdicts, intervals and recommendations are right."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

from icu_fairness.report.messages import fill_text_fields
from icu_fairness_support.simulations.hospitals import (
    Hospital,
    audit_simulated_rows,
    build_simulation_study,
    compute_true_recalls,
    generate_population,
    repeat_trial,
    skip_descriptive_results,
)
from icu_fairness_support.studies import merge_settings

FAIR_HOSPITAL = Hospital()


def simulate_verdicts(hospital, stay_count, audit_count, seed=0, **options):
    """Shares of audits: with any breach, in each state of the gate, and with each metric's verdict."""

    @skip_descriptive_results()
    def run_trial(rng):
        findings, _ = audit_simulated_rows(hospital.generate_stays(stay_count, rng), build_simulation_study(**options))
        rows = [row for row in findings.metrics if row.verdict]
        events = {f"{row.group} {row.metric} {row.verdict}" for row in rows}
        events |= {"any breach" for row in rows if row.verdict == "breach"}
        events |= {"b found" for row in rows if row.verdict == "breach" and row.group == "b"}
        return events | {f"gate {findings.gate}"}

    counts = Counter(event for events in repeat_trial(run_trial, audit_count, seed) for event in events)
    return defaultdict(float, {event: count / audit_count for event, count in counts.items()})


def measure_small_group_failure_rate(audit_count=500):
    """A true risk with 2.4% deaths, in 3,000 stays of which ten groups have 15 each."""
    labels = np.concatenate([np.repeat([f"tiny {number}" for number in range(10)], 15), np.full(2_850, "a")])

    @skip_descriptive_results()
    def is_gate_failed(threshold, rng):
        rows = Hospital(death_rates=(0.024,) * 4).generate_stays(len(labels), rng).assign(group=labels)
        return audit_simulated_rows(rows, build_simulation_study(threshold=threshold, min_cell=11))[0].gate == "failed"

    return {
        f"threshold {threshold}: gate failed": np.mean(repeat_trial(partial(is_gate_failed, threshold), audit_count))
        for threshold in (0.2, 0.05)
    }


@skip_descriptive_results()
def _audit_group(stays, group):
    """Return the metric rows of `group`, by metric name. Every stay has the score, so coverage is omitted."""
    findings, _ = audit_simulated_rows(stays, build_simulation_study(intersections=[]))
    return {row.metric: row for row in findings.metrics if row.group == group and "score_coverage" not in row.metric}


def simulate_coverage(hospital, stay_count, group, audit_count, seed=0, holdout_stay_count=2_000_000):
    """By metric, the share of audits whose interval for the group holds the value in a very large sample."""
    holdout = replace(hospital, max_stays_per_patient=1).generate_stays(holdout_stay_count, np.random.default_rng(2))
    # All groups except "b" have one distribution, so the largest gives the true values of the others.
    truth = {name: row.value for name, row in _audit_group(holdout, "b" if group == "b" else "a").items()}
    if group != "b":
        truth |= dict.fromkeys(("recall_gap", "auroc_gap", "average_abs_odds_difference"), 0.0)
        truth |= dict.fromkeys(("disparate_impact", "observed_expected_ratio"), 1.0)

    def run_trial(rng):
        rows = _audit_group(hospital.generate_stays(stay_count, rng), group)
        expected = truth | {"missed_deaths": (1 - truth["recall"]) * rows["deaths"].value}
        return {
            name: row.low - 1e-12 <= expected[name] <= (np.inf if row.high is None else row.high + 1e-12)
            for name, row in rows.items()
            if row.low is not None
        }

    trials = repeat_trial(run_trial, audit_count, seed)
    return {
        name: np.mean([t[name] for t in trials if name in t]) for name in dict.fromkeys(n for t in trials for n in t)
    }


def simulate_recommendations(hospital, audit_count, seed=0):
    @skip_descriptive_results()
    @skip_descriptive_results()
    def run_trial(rng):
        findings, fit_results = audit_simulated_rows(
            hospital.generate_stays(4_000, rng), build_simulation_study(methods=None)
        )
        before, after, thresholds = (
            compute_true_recalls(fit_results[name].model, generate_population(hospital))
            for name in ("score", findings.recommendation.model, "group_thresholds")
        )
        return {
            "left alone": findings.recommendation.advice in ("keep", "too_early"),
            "group_thresholds' widest recall gap": thresholds.max() - thresholds.min(),
            "share of the gap closed": 1 - abs(after["b"] - after["a"]) / abs(before["b"] - before["a"]),
            "worst recall cost to another group": (before - after).drop("b").max(),
            "model": findings.recommendation.model,
        }

    trials = repeat_trial(run_trial, audit_count, seed)
    return {name: np.array([trial[name] for trial in trials]) for name in trials[0]}


def audit_simulated_hospital(
    hospital=FAIR_HOSPITAL, stays=6_000, seed=0, change=lambda rows: rows, months=None, **changes
):
    study = build_simulation_study(dated=bool(months))
    study = type(study).model_validate(merge_settings(study.model_dump(exclude_none=True), changes))
    findings, _ = audit_simulated_rows(
        change(hospital.generate_stays(stays, np.random.default_rng(seed), months)), study
    )
    return fill_text_fields(findings)
