"""Errors that are planted in a known true risk, on the stroke trial's covariates. The outcomes are synthetic."""

import tomllib
from functools import cache

import duckdb
import numpy as np
import pandas as pd
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from icu_fairness.cohort.merge import MergedRows
from icu_fairness.evaluation.diagnostics.binning import build_binned_columns
from icu_fairness.evaluation.diagnostics.subgroup_search import search_subgroups
from icu_fairness.pipeline import stages
from icu_fairness.study import Study
from icu_fairness_support.public_data import DATA_DIRECTORY, REPOSITORY_ROOT
from icu_fairness_support.simulations.hospitals import audit_simulated_rows

FEATURES = [
    name.lower()
    for name in tomllib.loads((REPOSITORY_ROOT / "data/stroke-trial/study.toml").read_text())["cohort"]["features"]
]
NUMERIC_FEATURES = ["rdelay", "age", "rsbp"]


@cache
def load_stroke_trial():
    """The covariates, and the log-odds of a logistic regression of the real deaths on them, which is the truth."""
    rows = pd.read_csv(DATA_DIRECTORY / "stroke-trial/IST.csv.gz", low_memory=False).rename(columns=str.lower)
    covariates = rows[FEATURES].astype(dict.fromkeys(NUMERIC_FEATURES, float))
    matrix = pd.get_dummies(covariates, dtype=float)
    matrix = (matrix - matrix.mean()) / matrix.std()
    return covariates, LogisticRegression(max_iter=500).fit(matrix, rows["id14"]).decision_function(matrix)


def build_stroke_trial_study():
    cohort = {"outcome": "died", "died": "1", "survived": "0", "stay": "stay", "patient": "patient"}
    return Study.model_validate(
        {
            "name": "Simulation",
            "synthetic": True,
            "tables": {"stays": {"files": "stays"}},
            "cohort": cohort | {"features": FEATURES},
            "groups": {"sex": {"column": "sex"}, "age": {"column": "age", "bands": [60, 75]}},
            "scores": {"score": {"column": "score", "threshold": 0.1}},
            "audit": {"model": "score", "methods": []},
        }
    )


def simulate_stays(rng, error=0.0, score=lambda log_odds: log_odds, copies=1):
    """The true log-odds are higher by `error`. With `copies`, a patient has several stays with one outcome."""
    covariates, log_odds = load_stroke_trial()
    patient = np.repeat(rng.permutation(len(log_odds)), rng.integers(1, copies + 1, len(log_odds)))[: len(log_odds)]
    y_true = rng.random(len(log_odds)) < expit(log_odds + error)
    rows = covariates.assign(
        score=expit(score(log_odds)), died=np.where(y_true, "1", "0"), planted=error > 0 * log_odds
    )
    rows = rows.iloc[patient].reset_index(drop=True)
    return rows.assign(patient=patient.astype(str), stay=rows.index.astype(str))


def sample_subgroup(rng):
    """Two conditions on different columns, which 3 to 8% of the stays meet. A number is cut anywhere in its range."""
    covariates, _ = load_stroke_trial()

    def sample_condition(name):
        values = covariates[name]
        if name not in NUMERIC_FEATURES:
            return values == rng.choice(values.dropna().unique())
        threshold = values.quantile(rng.uniform(0.1, 0.9))
        return values >= threshold if rng.random() < 0.5 else values < threshold

    while True:
        first, second = map(sample_condition, rng.choice(FEATURES, 2, replace=False))
        if 0.03 <= (first & second).mean() <= 0.08:
            return (first & second).to_numpy()


def compute_jaccard_index(first, second):
    return (first & second).sum() / (first | second).sum()


def get_subgroup_mask(rows, subgroup):
    with duckdb.connect() as database:
        database.register("cohort", rows)
        return database.sql(f"select coalesce({subgroup.where}, false) as met from cohort").fetchnumpy()["met"]


def has_subgroup_finding(rng, **truth):
    return bool(audit_simulated_rows(simulate_stays(rng, **truth), build_stroke_trial_study())[0].subgroups)


def is_error_located(rng, size=1.0, **truth):
    rows = simulate_stays(rng, error=size * sample_subgroup(rng), **truth)
    subgroups = audit_simulated_rows(rows, build_stroke_trial_study())[0].subgroups
    return any(
        compute_jaccard_index(get_subgroup_mask(rows, subgroup), rows["planted"]) >= 0.7 for subgroup in subgroups
    ), len(subgroups)


@cache
def build_cumulative_samples(audit_count):
    """For each audit: the stays so far, their conditions and their true log-odds."""
    rows, study = simulate_stays(np.random.default_rng(0)), build_stroke_trial_study()
    cohort = stages.make_cohort(MergedRows.from_frame(rows[list(study.required_columns)]), study)
    samples = [
        cohort.labelled.stays.select_rows(np.arange(len(rows) * number // audit_count))
        for number in range(1, audit_count + 1)
    ]
    return [
        (stays, build_binned_columns(stays, cohort, study, 11), logit(stays.scores["score"].to_numpy()))
        for stays in samples
    ]


def has_finding_in_any_audit(rng, audits):
    """It calls the search alone, since as many whole audits would take hours."""
    samples = build_cumulative_samples(audits)
    y_true = rng.random(len(load_stroke_trial()[1])) < expit(samples[-1][2])
    return any(
        next(search_subgroups(columns, stays, y_true[: len(stays)], log_odds), None)
        for stays, columns, log_odds in samples
    )
