"""Our time against that of the stock libraries.

Run `make yardstick`, and then `python -m benchmarks.speed.against_libraries [PART ...]`.
"""

import json
import os
import statistics
import timeit
from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

from benchmarks.harness import clear_workspace, measure_command, run_selected_parts, select_median_pair
from icu_fairness.cohort.merge import MergedRows
from icu_fairness.evaluation.disparities import EvaluationCriteria, compute_disaggregated_metrics
from icu_fairness.evaluation.groups import build_stay_groups
from icu_fairness.mitigations.base import FitContext, PredictorInputs
from icu_fairness.mitigations.estimators import create_learner_and_grid
from icu_fairness.mitigations.inprocessing import adversarial_debiasing, prejudice_remover
from icu_fairness.mitigations.matrix import MatrixColumns
from icu_fairness.mitigations.postprocessing import reject_option
from icu_fairness.mitigations.thresholds import ThresholdPolicy
from icu_fairness.pipeline.stages import make_cohort
from icu_fairness.study import parse_study
from icu_fairness.types.patient_data import Prediction
from icu_fairness_support.dagster_server import CLI_COMMAND
from icu_fairness_support.public_data import REPOSITORY_ROOT, create_public_study

BASELINE_BIN_DIRECTORY = REPOSITORY_ROOT / ".venv-yardstick/bin"
ROUND_COUNT = 5


def measure_library_baseline(*arguments):
    # aif360's prejudice remover runs whichever `python` is first on the path.
    settings = {
        "PATH": f"{BASELINE_BIN_DIRECTORY}:{os.environ['PATH']}",
        "OPENBLAS_NUM_THREADS": "1",
        "OMP_NUM_THREADS": "1",
    }
    return measure_command(
        BASELINE_BIN_DIRECTORY / "python",
        REPOSITORY_ROOT / "benchmarks/speed/library_baseline.py",
        *arguments,
        env=os.environ | settings,
    )


def time_full_audit(path):
    for name in ("stroke-trial", "physionet-2012"):
        study = create_public_study(name, path / name)
        rounds = [
            (measure_library_baseline(study), measure_command(*CLI_COMMAND, "audit", clear_workspace(study)))
            for _ in range(ROUND_COUNT)
        ]
        library_run, our_run, ratios = select_median_pair(rounds)
        print(f"  {name}: {ratios}; yardstick {library_run}; ours {our_run}")


def time_stages(path):
    """One fit and its predictions, on the yardstick's own matrices."""
    library_seconds = json.loads(
        measure_library_baseline(create_public_study("stroke-trial", path), path / "saved.npz").output
    )
    saved = np.load(path / "saved.npz")

    def load_inputs(name):
        features, risk, y_true = (saved[f"{name}_{part}"] for part in ("features", "risk", "died"))
        return PredictorInputs(features.astype(np.float32), features[:, -1].astype(int), risk), y_true == 1

    (train, train_y_true), (test, y_true) = load_inputs("train"), load_inputs("test")
    threshold = ThresholdPolicy().choose_threshold(train.base_risk, train_y_true)
    every_column = np.ones(train.matrix.shape[1], dtype=bool)
    columns = MatrixColumns(every_column.astype(str), ~every_column, every_column)
    learner = (
        create_learner_and_grid("logistic", columns)[0]
        .with_parameters({"C": float(saved["c"])})
        .fit(train.matrix, train_y_true)
    )
    context = FitContext(2, columns, ~every_column, ~every_column, ThresholdPolicy(), 0, threshold, learner)
    # Under the paper's protocol, Reject Option tries aif360's own 5,000 candidates.
    paper_context = replace(context, threshold_policy=ThresholdPolicy(0.5, is_paper_protocol=True), base_threshold=0.5)
    tasks = {
        "reject_option": lambda: reject_option.fit(train, train_y_true, paper_context)(test),
        "prejudice_remover": lambda: prejudice_remover.fit(train, train_y_true, context)(test),
        "adversarial_debiasing": lambda: adversarial_debiasing.fit(train, train_y_true, context)(test),
        "intervals": make_interval_task(test, y_true),
    }
    with threadpool_limits(1):
        for name, task in tasks.items():
            seconds = statistics.median(timeit.repeat(task, number=1, repeat=ROUND_COUNT))
            ratio = library_seconds[name] / seconds
            print(f"  {name}: {ratio:,.0f} times; library {library_seconds[name]:.1f} s, ours {seconds:.4f} s")

    def measure_quality(risk):
        """At the baseline's own alert load: at 0.5, a model that flags almost nobody has almost no gap."""
        y_pred = risk >= np.quantile(risk, np.mean(test.base_risk < threshold))
        gaps = [np.diff([y_pred[rows & (test.group == g)].mean() for g in (0, 1)]) for rows in (y_true, ~y_true)]
        return roc_auc_score(y_true, risk), np.abs(gaps).mean()

    our_risks = [adversarial_debiasing.fit(train, train_y_true, replace(context, seed=seed))(test) for seed in range(5)]
    for name, risks in (("baseline", [test.base_risk]), ("aif360", saved["adversarial_risk"]), ("ours", our_risks)):
        print(
            "  adversarial, mean of 5 seeds, {}: AUROC {:.3f}, AAOD {:.3f}".format(
                name, *np.mean([*map(measure_quality, risks)], axis=0)
            )
        )


def make_interval_task(test, y_true):
    """Every metric of one model by sex, with its interval and verdict."""
    study = parse_study(
        {
            "name": "Stages",
            "tables": {"stays": {"files": "stays"}},
            "cohort": {"outcome": "died", "died": True, "survived": False},
            "groups": {"sex": {"column": "sex"}},
            "scores": {"risk": {"column": "risk", "threshold": 0.5}},
        }
    )
    cohort = make_cohort(
        MergedRows.from_frame(pd.DataFrame({"died": y_true, "sex": test.group, "risk": test.base_risk})), study
    )
    risk = cohort.labelled.stays.scores["risk"].to_numpy()

    def compute_intervals():
        groups = build_stay_groups(cohort.labelled, cohort.references)
        metrics = compute_disaggregated_metrics(
            Prediction(risk >= 0.5, risk), 0.5, groups, EvaluationCriteria.from_study(study, 1.0)
        )
        return [
            estimate.compute_interval()
            for measured in metrics.by_group.values()
            for estimate in measured.estimates.values()
        ]

    return compute_intervals


if __name__ == "__main__":
    run_selected_parts(time_full_audit, time_stages)
