"""Simulate gaps with a known cause, and pairs of scores of known quality."""

import numpy as np
import pandas as pd
from scipy.special import expit

from icu_fairness.study import Study
from icu_fairness_support.simulations.hospitals import Hospital, audit_simulated_rows

FEATURE_WEIGHTS = {"lactate": 1.0, "pulse": 0.7, "pressure": -0.6, "urea": 0.5, "sodium": 0.2, "height": 0.0}
FEATURES = [*FEATURE_WEIGHTS, "age", "ward"]


def generate_stays_with_cause(rng, cause, causal_feature, stay_count=16_000):
    """Generate stays whose score has a gap by sex, which `cause` produces in `causal_feature`.

    The features are correlated, and non-causal ones differ by sex too: women are older, and men are taller. The score
    is the true formula on the recorded values, and imputes a low-risk value for a missing one.
    """
    male = rng.random(stay_count) < 0.5
    true_features = pd.DataFrame(
        0.85 * rng.normal(size=(stay_count, len(FEATURE_WEIGHTS))) + 0.5 * rng.normal(size=(stay_count, 1)),
        columns=list(FEATURE_WEIGHTS),
    )
    true_features["height"] += 1.5 * male
    age = rng.normal(68 - 4 * male, 14).round()
    base_log_odds = -3.0 + 0.02 * (age - 66)
    y_true = rng.random(stay_count) < expit(base_log_odds + true_features @ pd.Series(FEATURE_WEIGHTS))
    recorded, imputed_value = true_features.copy(), 0.0
    if cause == "shifted":
        recorded[causal_feature] -= male * 1.0 / FEATURE_WEIGHTS[causal_feature]
    if cause == "missing":
        recorded[causal_feature] = recorded[causal_feature].mask(rng.random(stay_count) < np.where(male, 0.7, 0.1))
        imputed_value = -1.0 / FEATURE_WEIGHTS[causal_feature]
    score = expit(
        base_log_odds
        + recorded.fillna(imputed_value) @ pd.Series(FEATURE_WEIGHTS)
        - (cause == "in the score") * 1.0 * male
    )
    return recorded.assign(
        age=age,
        ward=rng.choice(["a", "b", "c"], stay_count),
        sex=np.where(male, "male", "female"),
        score=score,
        died=y_true * 1,
    )


def build_explanation_study(
    scores=("score",), features=FEATURES, groups=("sex",), flagging=(("threshold", 0.15),), **cohort
):
    return Study.model_validate(
        {
            "name": "Simulation",
            "synthetic": True,
            "tables": {"stays": {"files": "stays"}},
            "cohort": {"outcome": "died", "died": "1", "survived": "0", "features": features} | cohort,
            "groups": {name: {"column": name} for name in groups},
            "scores": {name: {"column": name, **dict(flagging)} for name in scores},
            "audit": {"model": scores[0] if scores else None, "methods": []},
        }
    )


def compare_scores(rng, second_noise=0.7, copies=1, count=12_000, **settings):
    """The review of a second score. Each score is the true log-odds with noise of its own."""
    rows = Hospital(max_stays_per_patient=copies).generate_stays(count, rng)
    for name, noise in (("first", 0.7), ("second", second_noise)):
        by_patient = rng.normal(0, noise, count)[rows["patient"].astype(int)]
        rows[name] = expit(np.log(rows["true_risk"] / (1 - rows["true_risk"])) + by_patient)
    study = build_explanation_study(
        ("first", "second"), [], ("group", "sex"), patient="patient", stay="stay", **settings
    )
    return audit_simulated_rows(rows, study)[0].scores[1]


def is_reported_as_different(rng, **truth):
    review = compare_scores(rng, **truth)
    return bool(
        review.switching != "no_difference" or review.helps_at_equal_load_codes + review.harms_at_equal_load_codes
    )
