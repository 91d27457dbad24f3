"""Simulate the advice after a failed gate, and test each recommended fix on fresh stays. All data is synthetic."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit

from icu_fairness.cohort.build import build_stays
from icu_fairness.types.result import split_intersection_name
from icu_fairness_support.simulations.hospitals import (
    THRESHOLD,
    DiverseHospital,
    audit_simulated_rows,
    repeat_trial,
    skip_descriptive_results,
)

HOSPITAL = DiverseHospital(race_shares=(0.55, 0.3, 0.15))
_MAX_WIDENING = 1.1  # as in the rule by which a fix is chosen


def _is_male(rows):
    return rows["sex"] == "male"


# The error in each stay's log-odds.
BIASES = {
    "too low by sex and by race": lambda rows: -0.8 * _is_male(rows) - 0.8 * (rows["race"] == "b"),
    "too low by race, too high by age": lambda rows: 0.9 * (rows["age"] > 75) - 0.9 * (rows["race"] == "c"),
    "too high for the young, too low for men": lambda rows: 1.5 * (rows["age"] < 60) - 0.7 * _is_male(rows),
    "too low in one intersection": lambda rows: -1.2 * (_is_male(rows) & (rows["race"] == "b")),
    "too high in one intersection": lambda rows: 1.0 * (~_is_male(rows) & (rows["age"] > 75)),
    "opposite in two intersections": lambda rows: np.where(_is_male(rows) == (rows["race"] == "a"), -0.6, 0.6),
    "too flat for one race, too low for men": lambda rows: (
        -0.5 * (rows["log_odds"] + 3) * (rows["race"] == "b") - 0.7 * _is_male(rows)
    ),
}


def generate_biased_stays(bias, stay_count, rng):
    rows = HOSPITAL.generate_stays(stay_count, rng)
    return rows.assign(score=expit(rows["log_odds"] + bias(rows)))


def build_advice_study(attributes=("sex", "age", "race"), cohort=None, groups=None, **audit):
    """Return an undated study of the score, with every method that applies to it unless `methods` is given."""
    cohort, audit = {"date": None} | (cohort or {}), {"methods": None} | audit
    return HOSPITAL.build_study(attributes, cohort=cohort, groups=groups or {}, audit=audit)


def _sum_by_group(groups, true_risk, y_pred, risk):
    """Counting the true risk in place of the outcome removes the outcomes' variance."""
    columns = {"stays": 1, "events": true_risk, "flags": y_pred, "true": y_pred * true_risk, "expected": risk}
    return groups.assign(**columns).groupby(list(groups)).sum()


def _compute_true_gap(gap, findings, totals):
    """Return the distance of `gap` from parity, in the `totals` of `_sum_by_group`."""

    def measure_group(name):
        labels = dict(zip(split_intersection_name(gap.attribute), name.split(", "), strict=True))
        stays, events, flags, true_positives, expected = totals.xs(
            tuple(labels.values()), level=list(labels), drop_level=False
        ).sum()
        false_positive_rate = (flags - true_positives) / (stays - events)
        return np.array(
            [true_positives / events, false_positive_rate, np.log(flags / stays), np.log(events / expected)]
        )

    recall, false_alerts, flags, calibration = np.abs(
        measure_group(gap.group) - measure_group(gap.against or findings.study.references[gap.attribute])
    )
    return {
        "recall_gap": recall,
        "average_abs_odds_difference": (recall + false_alerts) / 2,
        "disparate_impact": flags,
        "observed_expected_ratio": calibration,
    }[gap.metric]


def simulate_fixes(bias, stay_count, audit_count, seed=0, fresh_stay_count=200_000):
    """Return the share of audits with each result. A gap is widened as measured on `fresh_stay_count` new stays.

    Where the bias hides a gap that event rates cause, correct risks restore it. So a widening is also counted against
    the larger of the audited score's gap and the true risk's.
    """
    study = build_advice_study()
    fresh_rows = generate_biased_stays(bias, fresh_stay_count, np.random.default_rng(1))
    fresh_stays = build_stays(fresh_rows, study)[0]
    score, true_risk = fresh_rows["score"].to_numpy(), expit(fresh_rows["log_odds"].to_numpy())
    other_totals = [
        _sum_by_group(fresh_stays.groups, true_risk, risk >= THRESHOLD, risk) for risk in (score, true_risk)
    ]

    @skip_descriptive_results()
    def run_trial(rng):
        findings, fit_results = audit_simulated_rows(generate_biased_stays(bias, stay_count, rng), study)
        advice = findings.recommendation
        fixed = fit_results[advice.model].model.predict(fresh_stays)
        fixed_totals = _sum_by_group(
            fresh_stays.groups, true_risk, fixed.y_pred, score if fixed.risk is None else fixed.risk
        )
        failed_gaps = [row for row in findings.audited_metrics if row.fails_gate and row.metric != "auroc_gap"]
        gaps = [
            [_compute_true_gap(row, findings, totals) for totals in (fixed_totals, *other_totals)]
            for row in failed_gaps
        ]
        return {
            "gate failed": findings.gate == "failed",
            "a fix is recommended": advice.advice == "adopt",
            "it is multicalibration": advice.model == "multicalibration",
            "it passes": advice.gate_with_fix == "passed",
            "it widens a failed gap": any(after > _MAX_WIDENING * before for after, before, _ in gaps),
            "beyond the true risk's too": any(after > _MAX_WIDENING * max(others) for after, *others in gaps),
        }

    return _compute_shares(repeat_trial(run_trial, audit_count, seed))


@dataclass(frozen=True)
class HospitalNetwork:
    """Sites named h0, h1 and so on. The first has a quarter of the stays, and most patients of race "b"."""

    site_count: int = 8
    site_effect: float = 0.0  # added to the true log-odds at h0, and not to the score
    race_bias: float = 0.0  # subtracted from the score's log-odds for race "b", at every site
    race_b_shares: tuple = (0.7, 0.1)  # at h0, and elsewhere
    audit: dict = field(default_factory=lambda: {"methods": ["group_recalibration", "multicalibration"]})

    def generate_stays(self, stay_count, rng):
        rows = HOSPITAL.generate_stays(stay_count, rng)
        site = np.where(rng.random(stay_count) < 0.25, 0, rng.integers(1, self.site_count, stay_count))
        is_race_b = rng.random(stay_count) < np.where(site == 0, *self.race_b_shares)
        return rows.assign(
            hospital=np.char.add("h", site.astype(str)),
            race=np.where(is_race_b, "b", "a"),
            score=expit(rows["log_odds"] - self.race_bias * is_race_b),
            died=np.where(rng.random(stay_count) < expit(rows["log_odds"] + self.site_effect * (site == 0)), "1", "0"),
        )

    def build_study(self):
        return build_advice_study(["race"], cohort={"site": "hospital"}, **self.audit)


def simulate_site_advice(network, stay_count, audit_count, seed=0):
    @skip_descriptive_results()
    def run_trial(rng):
        findings, _ = audit_simulated_rows(network.generate_stays(stay_count, rng), network.build_study())
        analysis = findings.site_analysis
        return {
            "gate failed": findings.gate == "failed",
            "a fix is recommended": findings.recommendation.advice == "adopt",
            "h0 alone is named": any(finding.sites == ["h0"] for finding in analysis.findings),
            "another site is an outlier": any(site.outlier and site.name != "h0" for site in analysis.sites),
        }

    return _compute_shares(repeat_trial(run_trial, audit_count, seed))


def _compute_shares(trials):
    return {name: float(np.mean([trial[name] for trial in trials])) for name in trials[0]}
