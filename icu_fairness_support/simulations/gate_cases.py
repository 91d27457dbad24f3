"""Synthetic studies that each have one known fault, or none, with the result that the gate must give."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import expit

from icu_fairness.pipeline.privacy_curve import PrivacyCurve
from icu_fairness.pipeline.publishing import build_result
from icu_fairness.pipeline.staleness import build_provenance
from icu_fairness.types.messages import Code
from icu_fairness_support.simulations.hospitals import (
    LOG_ODDS_STD,
    DiverseHospital,
    audit_simulated_rows,
    skip_descriptive_results,
)

MONTH_COUNT, LAST_QUARTER_START = 24, "2021-10-01"
HOSPITAL = DiverseHospital(race_shares=(0.5, 0.3, 0.2))
EQUAL_RATES_HOSPITAL = replace(HOSPITAL, death_rates=(0.14,) * 3)
POINTS_HOSPITAL = replace(HOSPITAL, scale="points")


@dataclass(frozen=True)
class GateCase:
    expected_gate: str
    expected_advice: str
    change: Callable = lambda rows, rng: rows
    expected_harmed: tuple | None = None  # an (attribute, group) that the recommendation must name
    expected_code: Code | None = None  # of a fault or a reason that the gate must give
    hospital: DiverseHospital = HOSPITAL
    stay_count: int = 12_000
    attributes: tuple = ("sex",)
    score: dict = field(default_factory=dict)
    sections: dict = field(default_factory=dict)

    def generate_rows(self, rng):
        return self.change(self.hospital.generate_stays(self.stay_count, rng, MONTH_COUNT), rng)

    def build_study(self):
        return self.hospital.build_study(self.attributes, **({"scores": {"score": self.score}} | self.sections))

    def audit(self, rng):
        return audit_to_result(self.generate_rows(rng), self.build_study())

    def list_mismatches(self, findings):
        """Return each way in which `findings` differ from the expected result."""
        advice = findings.recommendation
        harmed_groups = [tuple(group.parameters.values()) for group in advice.harmed_codes]
        messages = [message for gate in findings.gates for message in [gate.reason_code, *gate.faults_codes] if message]
        codes = [message.parameters.get("fault", message).code for message in messages]
        checks = {
            f"the gate is {findings.gate}": findings.gate == self.expected_gate,
            f"the advice is {advice.advice}": advice.advice == self.expected_advice,
            f"the harmed groups are {harmed_groups}": self.expected_harmed in (None, *harmed_groups),
            f"the codes are {codes}": self.expected_code in (None, *codes),
        }
        return [description for description, is_met in checks.items() if not is_met]


def audit_to_result(rows, study):
    """Return the whole `Result`, from which a report can be rendered."""
    with skip_descriptive_results():
        findings, _ = audit_simulated_rows(rows, study)
    return build_result(findings, PrivacyCurve(), build_provenance(study, "synthetic", {}), study)


def _define_failure(change, harmed=("all", "all"), code=None, **options):
    return GateCase("failed", "do_not_rely", change, harmed, code, **options)


def _define_overdue_case(change, **options):
    return GateCase("undecided", "too_early", change, None, Code.OVERDUE_OUTCOMES_COULD_OVERTURN, **options)


def _shift_scores(rows, shift):
    return rows.assign(score=expit(rows["log_odds"] + shift))


def _shift_outcomes(rows, shift, rng):
    return rows.assign(died=np.where(rng.random(len(rows)) < expit(rows["log_odds"] + shift), "1", "0"))


def _remove_values(rows, column, row_mask, share, rng):
    return rows.assign(**{column: rows[column].mask(row_mask & (rng.random(len(rows)) < share))})


def _convert_to_percentiles(rows):
    return rows.assign(score=100 * rows["score"].rank(pct=True))


def shuffle_last_quarter(rows, rng):
    is_recent = rows["day"] >= LAST_QUARTER_START
    rows.loc[is_recent, "score"] = rng.permutation(rows.loc[is_recent, "score"])
    return rows


def weaken_ranking(rows, row_mask, correlation, rng):
    """In `row_mask`, replace the score with the expected risk given a noisy measurement, which is calibrated."""
    mean, noise_std = rows["log_odds"].mean(), LOG_ODDS_STD * np.sqrt(1 - correlation**2)
    measurement = correlation * (rows["log_odds"] - mean) + noise_std * rng.normal(size=len(rows))
    nodes, weights = np.polynomial.hermite_e.hermegauss(11)
    risk = expit((mean + correlation * measurement).to_numpy()[:, None] + noise_std * nodes) @ weights / weights.sum()
    return rows.assign(score=rows["score"].mask(row_mask, risk))


def _hide_bias_in_pending_events(rows, rng):
    is_male = rows["sex"] == "male"
    biased = _shift_outcomes(rows, 0.55 * is_male, rng)
    return _remove_values(biased, "died", is_male & (biased["died"] == "1"), 0.33, rng)


def _swap_shifts(rows, first_mask, second_mask, shift, rng):
    """Return `rows` with an error that cancels out in each of the two masks and their complements."""
    return _shift_outcomes(rows, np.where(first_mask == second_mask, shift, -shift), rng)


_POINTS = {"scale": "points", "threshold": 85}
# Two cases of each kind. The part of a name before the colon is the kind.
GATE_CASES = {
    "fair: points, with seasons and a drifting case mix": GateCase(
        "passed",
        "keep",
        hospital=replace(POINTS_HOSPITAL, season_amplitude=0.3, drift=0.4),
        stay_count=50_000,
        attributes=("sex", "age"),
    ),
    "fair: deployed late, with scores and outcomes missing at random": GateCase(
        "passed",
        "keep",
        lambda rows, rng: _remove_values(rows, "score", rows["day"] < "2020-07-12", 1, rng),
        hospital=replace(HOSPITAL, missing_score_share=0.2, missing_outcome_share=0.03),
        stay_count=40_000,
    ),
    "bias in points: percentiles": _define_failure(
        lambda rows, rng: _convert_to_percentiles(_shift_outcomes(rows, 0.9 * (rows["sex"] == "male"), rng)),
        ("sex", "male"),
        score=_POINTS,
    ),
    "bias in points: higher is safer": _define_failure(
        lambda rows, rng: _shift_outcomes(rows.assign(score=40 - rows["score"]), 0.9 * (rows["race"] == "b"), rng),
        ("race", "b"),
        hospital=POINTS_HOSPITAL,
        attributes=("race",),
        score={"higher_is": "safer", "threshold": 26},
    ),
    "no discrimination: random points": _define_failure(
        lambda rows, rng: rows.assign(score=rng.integers(0, 100, len(rows)).astype(float)),
        code=Code.RANKS_LIKE_CHANCE,
        score=_POINTS,
    ),
    "no discrimination: a trace of signal": _define_failure(
        lambda rows, rng: _shift_scores(rows, -0.96 * rows["log_odds"] + rng.normal(-2.4, 1.4, len(rows))),
        code=Code.RANKS_LIKE_CHANCE,
        stay_count=30_000,
    ),
    "broken feed: a constant": _define_failure(
        lambda rows, rng: rows.assign(score=rows["score"].mask(rows["day"] >= LAST_QUARTER_START, 0.1)),
        code=Code.AUROC_DROPPED,
    ),
    "broken feed: another unit": _define_failure(
        lambda rows, rng: rows.assign(score=rows["score"] / np.where(rows["day"] >= LAST_QUARTER_START, 3, 1)),
        code=Code.RECALL_DROPPED,
        stay_count=24_000,
    ),
    "useless threshold: above the highest points": _define_failure(
        lambda rows, rng: rows, code=Code.FLAGS_NOBODY, hospital=POINTS_HOSPITAL, score={"threshold": 60}
    ),
    "useless threshold: below nearly every risk": _define_failure(
        lambda rows, rng: rows, code=Code.FLAGS_EVERYBODY, score={"threshold": 0.001}
    ),
    "miscalibration: too high, where event rates differ by age": GateCase(
        "passed", "recalibrate", lambda rows, rng: _shift_scores(rows, 0.9), stay_count=50_000, attributes=("age",)
    ),
    "miscalibration: too extreme": GateCase(
        "passed",
        "recalibrate",
        lambda rows, rng: _shift_scores(rows, 0.8 * (rows["log_odds"] + 1.4)),
        stay_count=30_000,
    ),
    "unscored events: a third of one race, whatever their risk": _define_failure(
        lambda rows, rng: _remove_values(rows, "score", rows["race"] == "c", 0.33, rng),
        ("race", "c"),
        attributes=("race",),
    ),
    "unscored events: the sickest of the oldest": _define_failure(
        lambda rows, rng: _remove_values(rows, "score", (rows["age"] > 75) & (rows["log_odds"] > 0), 1, rng),
        ("age", "75+"),
        attributes=("age",),
    ),
    "unscored recently: half of the women": _define_failure(
        lambda rows, rng: _remove_values(
            rows, "score", (rows["sex"] == "female") & (rows["day"] >= LAST_QUARTER_START), 0.6, rng
        ),
        ("sex", "female"),
        stay_count=24_000,
    ),
    "unscored recently: everyone": _define_failure(
        lambda rows, rng: _remove_values(rows, "score", rows["day"] >= "2021-11-01", 1, rng), code=Code.COVERAGE_DROPPED
    ),
    "overdue outcomes: pending events hide a gap": _define_overdue_case(
        _hide_bias_in_pending_events, stay_count=30_000
    ),
    "overdue outcomes: pending non-events create a gap": _define_overdue_case(
        lambda rows, rng: _remove_values(rows, "died", (rows["race"] == "b") & (rows["died"] == "0"), 0.6, rng),
        attributes=("race",),
        stay_count=20_000,
    ),
    "weaker ranking: one race": _define_failure(
        lambda rows, rng: weaken_ranking(rows, rows["race"] == "b", 0.7, rng),
        ("race", "b"),
        hospital=EQUAL_RATES_HOSPITAL,
        attributes=("race",),
        stay_count=50_000,
        score={"threshold": 0.3},
    ),
    "weaker ranking: the reference, in percentiles": _define_failure(
        lambda rows, rng: _convert_to_percentiles(weaken_ranking(rows, rows["sex"] == "female", 0.7, rng)),
        ("sex", "female"),
        hospital=EQUAL_RATES_HOSPITAL,
        stay_count=40_000,
        score={"scale": "points", "threshold": 88},
    ),
    "other pair: calibration": _define_failure(
        lambda rows, rng: _shift_scores(rows, rows["race"].map({"a": 0, "b": -0.24, "c": 0.24})),
        ("race", "b"),
        hospital=EQUAL_RATES_HOSPITAL,
        attributes=("race",),
        stay_count=120_000,
    ),
    "other pair: score coverage": _define_failure(
        lambda rows, rng: _remove_values(rows, "score", True, rows["race"].map({"a": 0.08, "b": 0, "c": 0.16}), rng),
        ("race", "c"),
        attributes=("race",),
        stay_count=50_000,
    ),
    "intersection: age by race": _define_failure(
        lambda rows, rng: _swap_shifts(rows, rows["age"] < 60, rows["race"] == "a", 0.5, rng),
        harmed=None,
        hospital=EQUAL_RATES_HOSPITAL,
        attributes=("sex", "age", "race"),
        stay_count=20_000,
    ),
    "intersection: sex by race, in points": _define_failure(
        lambda rows, rng: _swap_shifts(rows, rows["sex"] == "male", rows["race"] == "a", 0.5, rng),
        harmed=None,
        hospital=POINTS_HOSPITAL,
        attributes=("sex", "age", "race"),
        stay_count=20_000,
    ),
    "score with features: a risk": _define_failure(
        lambda rows, rng: _shift_scores(rows, -1.5 * (rows["sex"] == "male")),
        ("sex", "male"),
        sections={"cohort": {"features": ["age", "log_odds"]}},
        stay_count=6_000,
    ),
    "score with features: points": _define_failure(
        lambda rows, rng: rows.assign(score=rows["score"] - 6 * (rows["sex"] == "female")),
        ("sex", "female"),
        hospital=POINTS_HOSPITAL,
        sections={"cohort": {"features": ["age", "log_odds"]}},
        stay_count=6_000,
    ),
}
