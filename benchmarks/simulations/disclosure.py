"""The accuracy of published figures, and the success of a differencing attack on them.

Run with `python -m benchmarks.simulations.disclosure [PART ...]`.
"""

import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import icu_fairness
from benchmarks.harness import print_selected_parts
from icu_fairness.evaluation.disclosure.policy import DisclosurePolicy
from icu_fairness_support.public_data import create_public_study
from icu_fairness_support.simulations.disclosure import (
    measure_rounding_errors,
    simulate_differencing_attack,
    simulate_small_audits,
)


@contextmanager
def disable_rounding():
    """The same stays are counted and the same groups withheld, but nothing is rounded."""
    with (
        mock.patch.object(DisclosurePolicy, "round_rate", lambda self, value, denominator: value),
        mock.patch.object(DisclosurePolicy, "round_count", lambda self, count: round(count)),
    ):
        yield


def measure_published_accuracy():
    cases = {"200 small synthetic audits": simulate_small_audits(200)}
    for name in ("eicu-demo", "physionet-2012", "stroke-trial"):
        with tempfile.TemporaryDirectory() as directory:
            path = create_public_study(name, Path(directory) / "shown")
            published = icu_fairness.audit(path).result
            with disable_rounding():
                cases[f"{name}, on the same stays"] = measure_rounding_errors(
                    published, icu_fairness.audit(path, force=True).result
                )
            unprotected = icu_fairness.audit(create_public_study(name, Path(directory) / "off", "min_cell = 0")).result
            cases[f"{name}, against protection off"] = measure_rounding_errors(published, unprotected)
    labels = "worst recall, deaths off", "gaps that change sign", "gaps"
    return {
        f"{name}: {label}": figure
        for name, errors in cases.items()
        for label, figure in zip(labels, errors, strict=True)
    }


def measure_attack_success(audit_count=1_000):
    return {
        f"{name}: right about the {secret}": share
        for name, is_protected in (("as published", True), ("with nobody set aside", False))
        for secret, share in zip(
            ("outcome", "risk"), simulate_differencing_attack(audit_count, is_protected), strict=True
        )
    }


if __name__ == "__main__":
    print_selected_parts(measure_published_accuracy, measure_attack_success)
