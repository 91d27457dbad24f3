"""How often a planted cause of a gap is ranked first, and how often two equally good scores are called different.

All of the data is synthetic. Run with `python -m benchmarks.simulations.explanations [PART ...]`.
"""

from functools import partial

import numpy as np

from benchmarks.harness import print_selected_parts
from icu_fairness_support.simulations.explanations import (
    FEATURES,
    build_explanation_study,
    generate_stays_with_cause,
    is_reported_as_different,
)
from icu_fairness_support.simulations.hospitals import audit_simulated_rows, repeat_trial


def run_attribution_trial(rng, cause, trained=False):
    """Whether the gate fails, whether the planted cause then comes first, and the share that remains."""
    causal_feature = rng.choice(["lactate", "pulse", "pressure", "urea"])
    features = [name for name in FEATURES if not (trained and name == "height")]  # a model would learn sex from it
    findings, _ = audit_simulated_rows(
        generate_stays_with_cause(rng, cause, causal_feature),
        build_explanation_study(() if trained else ("score",), features),
    )
    explanations = [
        explanation for explanation in findings.explanations if explanation.metric == "recall_gap"
    ] or findings.explanations
    if not explanations:
        return False, False, np.nan
    first = [(factor.feature, factor.is_emptiness) for factor in explanations[0].factors[:1]]
    return True, first == [(causal_feature, cause == "missing")], explanations[0].remains


def measure_attribution_accuracy():
    figures = {}
    for name, trial in (
        ("a shifted measurement, in a score", partial(run_attribution_trial, cause="shifted")),
        ("a test that is more often missing, in a score", partial(run_attribution_trial, cause="missing")),
        ("a shifted measurement, in a trained model", partial(run_attribution_trial, cause="shifted", trained=True)),
        (
            "a bias in the score itself, with no cause among the features",
            partial(run_attribution_trial, cause="in the score"),
        ),
    ):
        fails, is_first, remains = np.array(repeat_trial(trial, 200), dtype=float).T
        figures[f"gate fails: {name}"] = fails.mean()
        figures[f"  of those, the planted cause is first: {name}"] = is_first.sum() / fails.sum()
        figures[f"  mean share that remains: {name}"] = np.nanmean(remains)
    return figures


def measure_score_comparisons():
    cases = {
        "equally good": ({}, 1000),
        "equally good, with up to 5 stays per patient": ({"copies": 5}, 300),
        "equally good, on 1,500 stays": ({"count": 1500}, 300),
        "equally good, each flagging a fifth": ({"flagging": {"alert_rate": 0.2}}, 300),
        "the second has no noise": ({"second_noise": 0}, 100),
    }
    return {
        f"called different: {name}": np.mean(repeat_trial(partial(is_reported_as_different, **truth), audits))
        for name, (truth, audits) in cases.items()
    }


if __name__ == "__main__":
    print_selected_parts(measure_attribution_accuracy, measure_score_comparisons)
