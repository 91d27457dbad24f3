"""How often the subgroup search raises a false finding, and how often it locates a planted error.

The covariates are the stroke trial's. The outcomes are synthetic: they are drawn from a known true risk.
Run with `python -m benchmarks.simulations.subgroups [PART ...]`.
"""

import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import icu_fairness
from benchmarks.harness import print_selected_parts
from benchmarks.speed.scale import write_synthetic_study
from icu_fairness.evaluation import evaluate
from icu_fairness.evaluation.diagnostics import subgroup_search
from icu_fairness_support.public_data import create_public_study
from icu_fairness_support.simulations.hospitals import repeat_trial
from icu_fairness_support.simulations.subgroup_errors import (
    has_finding_in_any_audit,
    has_subgroup_finding,
    is_error_located,
)


def measure_false_finding_rate():
    cases = {
        "the true risk": {},
        "the true risk, with up to 5 stays per patient": {"copies": 5},
        "one logit too low for everyone": {"score": lambda log_odds: log_odds - 1},
        "too extreme for everyone": {"score": lambda log_odds: 1.6 * log_odds + 0.5},
        "too low for every high risk": {"score": lambda log_odds: np.minimum(log_odds, 0.5 * log_odds - 1)},
    }
    audits = {"the true risk": 500}
    return {
        f"audits with a subgroup: {name}": np.mean(
            repeat_trial(partial(has_subgroup_finding, **truth), audits.get(name, 100))
        )
        for name, truth in cases.items()
    }


def measure_repeated_audits():
    return {
        "hospitals with a finding in any of 60 monthly audits": np.mean(
            repeat_trial(partial(has_finding_in_any_audit, audits=60), 200)
        )
    }


def measure_power():
    figures = {}
    for name, truth, audits in (
        ("one logit", {}, 300),
        ("half a logit", {"size": 0.5}, 100),
        ("one logit, in a score that is too low for everyone", {"score": lambda log_odds: log_odds - 0.5}, 100),
    ):
        located, reported = np.mean(repeat_trial(partial(is_error_located, **truth), audits), axis=0)
        figures |= {f"located: {name}": located, f"subgroups per audit: {name}": reported}
    return figures


def measure_search_time():
    """The search's share of a whole audit in a running Python, which so leaves out the imports."""
    seconds, search = [], subgroup_search.find_miscalibrated_subgroups

    def time_search(*arguments):
        start = time.perf_counter()
        subgroups = search(*arguments)
        seconds.append(time.perf_counter() - start)
        return subgroups

    shares = {}
    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(evaluate, search.__name__, time_search):
        studies = [
            create_public_study(name, Path(scratch, name)) for name in ("stroke-trial", "physionet-2012", "eicu-demo")
        ]
        studies.append(write_synthetic_study(Path(scratch, "100,000 synthetic stays"), 100_000))
        for path in studies:
            start = time.perf_counter()
            icu_fairness.audit(path)
            shares[f"share of the audit: {path.name}"] = seconds[-1] / (time.perf_counter() - start)
    return shares


if __name__ == "__main__":
    print_selected_parts(measure_false_finding_rate, measure_repeated_audits, measure_power, measure_search_time)
