"""Simulated hospitals whose truth is known. All of their data is synthetic."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from unittest import mock

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.optimize import brentq
from scipy.special import expit, logit

from icu_fairness.cohort.build import build_cohort, build_stays
from icu_fairness.cohort.merge import MergedRows
from icu_fairness.evaluation import analysis_sets, model_evaluation
from icu_fairness.evaluation.gate_evaluation import GateEvaluator
from icu_fairness.pipeline.in_process import audit_rows
from icu_fairness.study import Study
from icu_fairness_support.studies import merge_settings

GROUPS, GROUP_SHARES = np.array(["a", "b", "c", "d"]), [0.65, 0.18, 0.12, 0.05]
LOG_ODDS_STD, THRESHOLD = 1.42, 0.2
CLINICAL_FEATURES, _FEATURE_WEIGHTS = ["pulse", "pressure", "lactate", "urea"], np.array([0.7, 0.5, 0.5, 0.1])
_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.polynomial.hermite_e.hermegauss(60)


@cache
def _solve_intercept(death_rate):
    return brentq(
        lambda a: np.average(expit(a + LOG_ODDS_STD * _QUADRATURE_NODES), weights=_QUADRATURE_WEIGHTS) - death_rate,
        -12,
        5,
    )


def _draw_patient_indices(stay_count, max_stays_per_patient, rng):
    return np.repeat(np.arange(stay_count), rng.integers(1, max_stays_per_patient + 1, stay_count))[:stay_count]


@dataclass(frozen=True)
class Hospital:
    """Four groups of 65, 18, 12 and 5%, two sexes, 12% deaths, and a score that is the true risk.

    Its AUROC is near 0.82, and its threshold 0.2. A bias lowers the log-odds of the 18% group, "b".
    """

    bias: float = 0.0
    death_rates: tuple = (0.12, 0.12, 0.12, 0.12)
    noise_for_b: bool = False
    max_stays_per_patient: int = 1  # a patient's stays share a risk, and most often an outcome
    bias_from_month: int = 1

    def generate_stays(self, stay_count, rng, months=None):
        patient = _draw_patient_indices(stay_count, self.max_stays_per_patient, rng)
        group = rng.choice(4, stay_count, p=GROUP_SHARES)[patient]
        intercept = np.array([_solve_intercept(rate) for rate in self.death_rates])[group]
        log_odds = intercept + LOG_ODDS_STD * rng.normal(size=stay_count)[patient]
        outcome_draw = np.where(rng.random(stay_count) < 0.8, rng.random(stay_count)[patient], rng.random(stay_count))
        month = np.arange(stay_count) * (months or 1) // stay_count
        score = log_odds - self.bias * ((group == 1) & (month + 1 >= self.bias_from_month))
        if self.noise_for_b:
            score = np.where(group == 1, intercept + LOG_ODDS_STD * rng.normal(size=stay_count), score)
        return pd.DataFrame(
            {
                "patient": patient.astype(str),
                "stay": np.arange(stay_count).astype(str),
                "group": GROUPS[group],
                "sex": rng.choice(["female", "male"], stay_count)[patient],
                "score": expit(score),
                "true_risk": expit(log_odds),
                "died": np.where(outcome_draw < expit(log_odds), "1", "0"),
                "day": (np.datetime64("2020-01") + month).astype("datetime64[s]"),
            }
        )


@dataclass(frozen=True)
class HospitalByAge:
    """Two sexes and three age bands of 40, 33 and 27%, with 10% deaths, and features to train a model on.

    `bias` lowers men's score in log-odds, and `bias_in_the_young` that of the youngest band. `feature_shift_in_men`
    lowers men's recorded features, so that a trained model has a lower recall for them.
    """

    death_rates: tuple = (0.05, 0.1, 0.174)
    bias: float = 0.0
    bias_in_the_young: float = 0.0
    feature_shift_in_men: float = 0.0
    max_stays_per_patient: int = 1

    def generate_stays(self, stay_count, rng, months=None):
        patient = _draw_patient_indices(stay_count, self.max_stays_per_patient, rng)
        band = rng.choice(3, stay_count, p=[0.4, 0.33, 0.27])[patient]
        male = (rng.random(stay_count) < 0.5)[patient]
        shape = stay_count, len(CLINICAL_FEATURES)
        true_features = 0.8 * rng.normal(size=shape)[patient] + 0.6 * rng.normal(size=shape)
        intercept = np.array([_solve_intercept(rate) for rate in self.death_rates])[band]
        log_odds = intercept + LOG_ODDS_STD * true_features @ _FEATURE_WEIGHTS
        outcome_draw = np.where(rng.random(stay_count) < 0.8, rng.random(stay_count)[patient], rng.random(stay_count))
        recorded_features = (
            true_features + 0.5 * rng.normal(size=true_features.shape) - self.feature_shift_in_men * male[:, None]
        )
        return pd.DataFrame(
            {
                "patient": patient.astype(str),
                "stay": np.arange(stay_count).astype(str),
                "age": np.array([50.0, 67.0, 82.0])[band],
                "sex": np.where(male, "male", "female"),
                **dict(zip(CLINICAL_FEATURES, recorded_features.T, strict=True)),
                "score": expit(log_odds - self.bias * male - self.bias_in_the_young * (band == 0)),
                "true_risk": expit(log_odds),
                "died": np.where(outcome_draw < expit(log_odds), "1", "0"),
                "day": (np.datetime64("2020-01") + np.arange(stay_count) * (months or 1) // stay_count).astype(
                    "datetime64[s]"
                ),
            }
        )


@dataclass(frozen=True)
class DiverseHospital:
    """Two sexes, three age bands and several races, with a date for each stay. The score is the true risk.

    `season_amplitude` is the change in everyone's log-odds in midwinter. With `drift`, the log-odds rise by that much
    over the whole period, and the patients grow older and less often of the first race.
    """

    death_rates: tuple = (0.05, 0.1, 0.174)  # by age band
    race_shares: tuple = (0.62, 0.17, 0.13, 0.05, 0.03)
    season_amplitude: float = 0.0
    drift: float = 0.0
    scale: str = "probability"
    missing_score_share: float = 0.0
    missing_outcome_share: float = 0.0

    def generate_stays(self, stay_count, rng, months=None):
        start = np.datetime64("2020-01")
        day_count = ((start + (months or 1)).astype("datetime64[D]") - start.astype("datetime64[D]")).astype(int)
        day = np.sort(rng.integers(day_count, size=stay_count))
        trend = self.drift * (day / day_count - 0.5)
        band = np.searchsorted([0.4, 0.73], rng.random(stay_count) ** np.exp(-trend))
        race = np.searchsorted(np.cumsum(self.race_shares)[:-1], rng.random(stay_count) ** np.exp(-trend))
        log_odds = np.array([_solve_intercept(rate) for rate in self.death_rates])[band] + trend
        log_odds += self.season_amplitude * np.cos(2 * np.pi * day / 365) + LOG_ODDS_STD * rng.normal(size=stay_count)
        rows = pd.DataFrame(
            {
                "patient": np.arange(stay_count).astype(str),
                "stay": np.arange(stay_count).astype(str),
                "age": np.array([50.0, 67.0, 82.0])[band],
                "sex": rng.choice(["female", "male"], stay_count),
                "race": np.array(list("abcde"))[race],
                "log_odds": log_odds,
                "score": np.round(4 * log_odds + 20) if self.scale == "points" else expit(log_odds),
                "died": np.where(rng.random(stay_count) < expit(log_odds), "1", "0"),
                "day": (start.astype("datetime64[D]") + day).astype("datetime64[s]"),
            }
        )
        return rows.assign(
            score=rows["score"].mask(rng.random(stay_count) < self.missing_score_share),
            died=rows["died"].mask(rng.random(stay_count) < self.missing_outcome_share),
        )

    def build_study(self, attributes=("sex", "age", "race"), threshold=THRESHOLD, **sections):
        """Return a dated study of the score. `threshold` is a risk, and `sections` are merged into the settings."""
        groups = {
            "sex": {"column": "sex", "reference": "female"},
            "age": {"column": "age", "bands": [60, 75]},
            "race": {"column": "race", "reference": "a"},
        }
        if self.scale == "points":
            threshold = round(4 * logit(threshold) + 20)
        settings = build_simulation_study(dated=True, min_cell=11).model_dump(exclude_none=True) | {
            "groups": {name: groups[name] for name in attributes},
            "scores": {"score": {"column": "score", "scale": self.scale, "threshold": threshold}},
        }
        return Study.model_validate(merge_settings(settings, sections))


def build_simulation_study(methods=(), dated=False, by_age=False, trained=False, threshold=THRESHOLD, **audit):
    sex = {"sex": {"column": "sex", "reference": "female"}}
    if by_age:
        groups = sex | {"age": {"column": "age", "bands": [60, 75]}}
    else:
        groups = {"group": {"column": "group", "reference": "a"}} | sex
    cohort = {"outcome": "died", "died": "1", "survived": "0", "patient": "patient", "stay": "stay"}
    cohort |= {"date": "day" if dated else None, "features": ["age", *CLINICAL_FEATURES] if trained else []}
    return Study.model_validate(
        {
            "name": "Simulation",
            "synthetic": True,
            "tables": {"stays": {"files": "stays"}},
            "cohort": cohort,
            "groups": groups,
            "scores": {} if trained else {"score": {"column": "score", "threshold": threshold}},
            "audit": {"methods": methods, "min_cell": 0} | audit,
        }
    )


def audit_simulated_rows(rows, study):
    """Returns the findings, and the fitted models by name."""
    findings, outputs = audit_rows(MergedRows.from_frame(rows[list(study.required_columns)]), study)
    return findings, {output.name: output.fit_result for output in outputs}


@contextmanager
def skip_descriptive_results():
    """Omit what is slow and decides nothing: the metrics by period, the neighbouring thresholds and the subgroups."""
    with (
        mock.patch.object(analysis_sets, "split_into_periods", return_value={}),
        mock.patch.object(GateEvaluator, "list_neighbouring_thresholds", return_value=[]),
        mock.patch.object(model_evaluation, "find_miscalibrated_subgroups", return_value=[]),
    ):
        yield


def repeat_trial(trial, trial_count, seed=0):
    """Return the results of `trial(rng)`, each with its own random stream. Under pytest, it starts no workers."""
    streams = np.random.SeedSequence(seed).spawn(trial_count)
    return Parallel(1 if "pytest" in sys.modules else -1)(
        delayed(trial)(np.random.default_rng(stream)) for stream in streams
    )


def compute_true_recalls(model, population):
    """Return each group's recall in `population`. Weighting by the true risk removes the outcomes' variance."""
    rows, stays = population
    y_pred = model.predict(stays).y_pred
    return (rows["true_risk"] * y_pred).groupby(rows["group"]).sum() / rows["true_risk"].groupby(rows["group"]).sum()


@cache
def generate_holdout_stays(hospital, stay_count):
    """A large sample of a HospitalByAge, with its outcomes, that no model has seen."""
    study = build_simulation_study(by_age=True, trained=True)
    rows = replace(hospital, max_stays_per_patient=1).generate_stays(stay_count, np.random.default_rng(1))
    return build_cohort(MergedRows.from_frame(rows[list(study.required_columns)]), study).labelled


@cache
def generate_population(hospital, stay_count=200_000):
    rows = hospital.generate_stays(stay_count, np.random.default_rng(1))
    return rows, build_stays(rows, build_simulation_study())[0]
