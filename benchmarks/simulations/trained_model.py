"""A trained model, judged on every stay: how often a real gap is found, and whether the intervals cover the truth.

The truth is that of the deployed model, which is fitted on the whole training set, in a large fresh sample. All data is
synthetic. Run with `python -m benchmarks.simulations.trained_model [PART ...]`.
"""

from dataclasses import replace

from benchmarks.harness import print_selected_parts
from icu_fairness_support.simulations.trained_model import (
    LOW_MALE_RECALL_HOSPITAL,
    simulate_recall_gap,
    simulate_trained_coverage,
)


def measure_power(audit_count=100):
    cases = {
        "men missed, 16,000 stays": (LOW_MALE_RECALL_HOSPITAL, 16_000),
        "men missed, 8,000 stays": (LOW_MALE_RECALL_HOSPITAL, 8_000),
        "men missed, repeat patients, 16,000 stays": (
            replace(LOW_MALE_RECALL_HOSPITAL, max_stays_per_patient=2),
            16_000,
        ),
        "equal records, 16,000 stays": (replace(LOW_MALE_RECALL_HOSPITAL, feature_shift_in_men=0), 16_000),
    }
    return {
        f"{name}: {what}": figure
        for name, case in cases.items()
        for what, figure in zip(
            ("breach", "true gap"), simulate_recall_gap(*case, audit_count, holdout_stay_count=100_000), strict=True
        )
    }


def measure_coverage(audit_count=300):
    repeats = replace(LOW_MALE_RECALL_HOSPITAL, max_stays_per_patient=4)
    cases = {
        "logistic, repeat patients, 8,000 stays": (repeats, 8_000, audit_count),
        "boosting, 8,000 stays": (LOW_MALE_RECALL_HOSPITAL, 8_000, audit_count, "boosting", 1),
        "boosting, repeat patients, 20,000 stays": (repeats, 20_000, audit_count, "boosting"),
    }
    return {
        f"{name}: {metric}": share
        for name, case in cases.items()
        for metric, share in simulate_trained_coverage(*case).items()
    }


if __name__ == "__main__":
    print_selected_parts(measure_power, measure_coverage)
