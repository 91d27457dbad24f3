"""The subgroup search beside aif360's bias_scan and fairaudit, on the same planted errors and the same conditions.

Run with `python -m benchmarks.simulations.subgroup_libraries`, after `pip install fairaudit`.
"""

import itertools
import time

import numpy as np
import pandas as pd
from aif360.sklearn.detectors import bias_scan
from fairaudit.auditor import Auditor
from fairaudit.metrics import Metric

from icu_fairness.cohort.build import build_stays
from icu_fairness.cohort.merge import MergedRows
from icu_fairness.evaluation.diagnostics.binning import build_binned_columns
from icu_fairness.evaluation.diagnostics.subgroup_search import search_subgroups
from icu_fairness.pipeline import stages
from icu_fairness.stats.calibration import compute_log_odds
from icu_fairness_support.simulations.subgroup_errors import (
    NUMERIC_FEATURES,
    build_stroke_trial_study,
    compute_jaccard_index,
    load_stroke_trial,
    sample_subgroup,
    simulate_stays,
)

TRIAL_COUNT, PERMUTATION_COUNT = 20, 19


def run_subgroup_search(rows):
    study = build_stroke_trial_study()
    cohort = stages.make_cohort(MergedRows.from_frame(rows[list(study.required_columns)]), study)
    stays, start = cohort.labelled.stays, time.perf_counter()
    score = compute_log_odds(stays.scores["score"].to_numpy())
    subgroups = list(
        search_subgroups(build_binned_columns(stays, cohort, study, 11), stays, cohort.labelled.y_true, score)
    )
    seconds = time.perf_counter() - start
    in_file_order = build_stays(rows, study)[0]
    return [subgroup.compute_row_mask(in_file_order) for subgroup in subgroups], seconds


def bin_covariates():
    covariates, _ = load_stroke_trial()
    deciles = {name: pd.qcut(covariates[name], 10, labels=False, duplicates="drop") for name in NUMERIC_FEATURES}
    return covariates.assign(**deciles).astype(str).fillna("empty")


def run_bias_scan(rows, labels):
    """The best subgroup and its score. The penalty of 5 per value keeps the rules short."""
    y_true = rows["died"].astype(int)
    rule, score = bias_scan(labels, y_true, rows["score"], pos_label=1, overpredicted=False, num_iters=1, penalty=5)
    return np.logical_and.reduce([labels[name].isin(values) for name, values in rule.items()] or [y_true >= 0]), score


def simulate_sorted_stays(rng, error=0.0):
    rows = simulate_stays(rng, error)
    return rows.iloc[rows["patient"].astype(int).argsort()].reset_index(drop=True)


def enumerate_condition_pairs():
    covariates, conditions = load_stroke_trial()[0], []
    for name, values in covariates.items():
        if name in NUMERIC_FEATURES:
            cuts = values.quantile(np.arange(1, 10) / 10).unique()
            conditions += [(name, side) for cut in cuts for side in (values >= cut, values < cut)]
        else:
            conditions += [(name, values == label) for label in values.dropna().unique()]
    pairs = [
        (a & b).to_numpy()
        for (first_name, a), (second_name, b) in itertools.combinations(conditions, 2)
        if first_name != second_name
    ]
    return np.array([pair for pair in pairs if pair.sum() >= 30]).T


def run_fairaudit(rows, groups):
    """It flags many overlapping groups, so the one with the highest z score stands for its finding."""
    y_true, risk, start = rows["died"].astype(float).to_numpy(), rows["score"].to_numpy(), time.perf_counter()
    metric = Metric("excess", lambda z, y: y - z, lambda z, y, x: np.zeros_like(y))
    flags, excess = Auditor(groups[:, :1], y_true, risk, metric).flag_groups(
        groups, "lower", 0.05, bootstrap_params={"B": 200, "student": "mad"}
    )
    clearest = np.argmax(
        np.where(flags, excess[0] * groups.sum(axis=0) / np.sqrt((risk * (1 - risk)) @ groups), -np.inf)
    )
    return [groups[:, clearest]] if flags.any() else [], time.perf_counter() - start


def main():
    rng, labels, groups = np.random.default_rng(0), bin_covariates(), enumerate_condition_pairs()
    start = time.perf_counter()
    # The risks are the same in every trial, so one set of permutations serves them all. An audit would pay for it.
    critical = max(run_bias_scan(simulate_sorted_stays(rng), labels)[1] for _ in range(PERMUTATION_COUNT))
    permutation_seconds = time.perf_counter() - start

    def run_aif360_search(rows):
        start = time.perf_counter()
        masks, score = run_bias_scan(rows, labels)
        return [masks] if score > critical else [], time.perf_counter() - start + permutation_seconds

    planted = [simulate_sorted_stays(rng, 1.0 * sample_subgroup(rng)) for _ in range(TRIAL_COUNT)]
    for name, finder in (
        ("ours", run_subgroup_search),
        ("bias_scan", run_aif360_search),
        ("fairaudit", lambda rows: run_fairaudit(rows, groups)),
    ):
        results = [finder(rows) for rows in planted]
        located = sum(
            any(compute_jaccard_index(mask, rows["planted"].to_numpy()) >= 0.7 for mask in masks)
            for rows, (masks, _) in zip(planted, results, strict=True)
        )
        seconds = np.median([seconds for _, seconds in results])
        print(f"{name}: located {located} of {TRIAL_COUNT}, in {seconds:.2f} s per audit", flush=True)


if __name__ == "__main__":
    main()
