"""Simulate the rounding error of published figures, and a differencing attack on them."""

import itertools
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np

from icu_fairness.evaluation.disclosure.policy import DisclosurePolicy
from icu_fairness.stats.intervals import estimate_binomial_proportion
from icu_fairness_support.simulations.hospitals import (
    HospitalByAge,
    audit_simulated_rows,
    build_simulation_study,
    repeat_trial,
)

MIN_CELL = 11


def measure_rounding_errors(published_findings, exact_findings):
    """Return the largest error of a recall in events, the count of gaps whose sign changes, and the count of gaps."""

    def index_values(findings):
        rows = findings.metrics + (findings.monitoring.recent if findings.monitoring else [])
        return {(row.model, row.side, *row.key[:3]): row.value for row in rows if row.value is not None}

    published, exact = index_values(published_findings), index_values(exact_findings)
    parity = {definition.name: definition.parity for definition in exact_findings.definitions if definition.is_gap}
    recalls = [key for key in published if key[-1] == "recall"]
    event_errors = [abs(published[key] - exact[key]) * exact[(*key[:-1], "deaths")] for key in recalls]
    gaps = [(published[key] - parity[key[-1]], exact[key] - parity[key[-1]]) for key in published if key[-1] in parity]
    return (
        max(event_errors, default=0),
        sum(published_gap * exact_gap < 0 for published_gap, exact_gap in gaps),
        len(gaps),
    )


def simulate_small_audits(audit_count, seed=0):
    """Measure the rounding errors at 300 to 3,000 stays, of which up to five have no sex.

    The reference is an audit of the other stays without disclosure control.
    """

    def run_trial(rng):
        rows = HospitalByAge(bias=rng.uniform(0, 1), max_stays_per_patient=2).generate_stays(
            rng.integers(300, 3_000), rng
        )
        rows["sex"] = rows["sex"].mask(rows.index < rng.integers(6))
        published, _ = audit_simulated_rows(rows, build_simulation_study(by_age=True, min_cell=MIN_CELL))
        return measure_rounding_errors(
            published, audit_simulated_rows(rows.dropna(subset="sex"), build_simulation_study(by_age=True))[0]
        )

    event_errors, sign_changes, gap_counts = np.transpose(repeat_trial(run_trial, audit_count, seed))
    return event_errors.max(), sign_changes.sum(), gap_counts.sum()


def generate_stays_with_hidden_patient(rng, y_true, risk):
    rows = HospitalByAge().generate_stays(800, rng)
    rows.loc[0, ["sex", "died", "score"]] = [None, str(int(y_true)), risk]
    return rows


def _find_consistent_counts(rows, metric, rounded_denominator):
    """Return each numerator and denominator that would be published as this `metric` and its interval."""
    policy, row = DisclosurePolicy(MIN_CELL), rows[metric]
    return {
        (numerator, denominator)
        for denominator in range(max(int(rounded_denominator) - 5, 1), int(rounded_denominator) + 6)
        for numerator in range(
            max(int(row.value * denominator) - 1, 0), min(int(row.value * denominator) + 3, denominator + 1)
        )
        if policy.round_estimate(estimate_binomial_proportion(numerator / denominator, denominator), denominator)
        == {"value": row.value, "low": row.low, "high": row.high}
    }


def _find_consistent_denominators(by_group, metric, get_denominator):
    """Return the denominators (overall, women, men) that fit the rates with a residual of at most one stay."""
    candidates = [_find_consistent_counts(rows, metric, get_denominator(rows)) for rows in by_group]
    denominators = []
    for overall, women, men in itertools.product(*candidates):
        numerator_residual, denominator_residual = np.subtract(overall, women) - men
        if 0 <= numerator_residual <= denominator_residual <= 1:
            denominators.append([overall[1], women[1], men[1]])
    return np.array(denominators)


def _infer_hidden_patient(findings):
    """Infer the suppressed patient's outcome from the counts, and a high risk from the summed risks."""
    by_group = [
        {row.metric: row for row in findings.metrics if row.group == group} for group in ("all", "female", "male")
    ]
    contrast = np.array([1, -1, -1])
    event_counts = _find_consistent_denominators(by_group, "recall", lambda rows: rows["deaths"].value)
    non_event_counts = _find_consistent_denominators(
        by_group, "false_positive_rate", lambda rows: rows["stays"].value - rows["deaths"].value
    )
    summed_risks = event_counts / [rows["observed_expected"].value for rows in by_group]
    y_true = np.mean(event_counts @ contrast) > np.mean(non_event_counts @ contrast)
    return y_true, np.median(summed_risks @ contrast) > 0.35


@contextmanager
def disable_differencing_protection():
    """Only suppress small groups, which the differencing attack must be able to defeat."""
    with (
        mock.patch("icu_fairness.evaluation.analysis_sets._MAX_EXCLUDED_PATIENT_SHARE", 0),
        mock.patch("icu_fairness.evaluation.disclosure.policy.find_differencing_risks", return_value=frozenset()),
    ):
        yield


def simulate_differencing_attack(audit_count, is_protected=True, seed=0):
    """The share of right guesses at the outcome, and at the risk, of the one patient with no sex. Chance is 0.5."""

    def run_trial(rng):
        y_true, is_high_risk = rng.random(2) < 0.5
        rows = generate_stays_with_hidden_patient(rng, y_true, 0.65 if is_high_risk else 0.05)
        with nullcontext() if is_protected else disable_differencing_protection():
            findings, _ = audit_simulated_rows(rows, build_simulation_study(by_age=True, min_cell=MIN_CELL))
        return np.equal(_infer_hidden_patient(findings), (y_true, is_high_risk))

    return np.mean(repeat_trial(run_trial, audit_count, seed), axis=0)
