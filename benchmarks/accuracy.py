"""How good the models are on real data. Run with `python -m benchmarks.accuracy [PART ...]`."""

import warnings

import numpy as np
from diffprivlib.models import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

import icu_fairness
from benchmarks.harness import run_selected_parts
from icu_fairness.commands.demo import write_demo
from icu_fairness.mitigations.encoding import FeatureEncoder
from icu_fairness.mitigations.matrix import to_dense
from icu_fairness.privacy.artifact import encode_unit_norm_rows
from icu_fairness.privacy.model import build_private_training_data, fit_private_model, split_train_test
from icu_fairness.privacy.tradeoff import choose_tradeoff_inputs
from icu_fairness.storage.cache import StageCache
from icu_fairness.storage.workspace import Workspace
from icu_fairness.study import load_study
from icu_fairness_support.public_data import create_public_study

SEED_COUNT, FIT_COUNT = 8, 25


def measure_models(path):
    for name in ("stroke-trial", "physionet-2012", "eicu-demo"):
        rows = []
        for seed in range(SEED_COUNT):
            settings = f'seed = {seed}\nmin_cell = 0\nmitigate = "sex"'
            audit = icu_fairness.audit(create_public_study(name, path / f"{name}-{seed}", settings))
            assert (audit.models["status"] == "ok").all()
            figures = audit.metrics.query("group in ('all', 'male') and side == 'test'")
            value = figures.set_index(["model", "group", "metric"])["value"]
            rows.append(
                [
                    value["baseline", "all", "auroc"],
                    value["reject_option", "all", "f2"] / value["baseline", "all", "f2"],
                ]
                + [value[model, "male", "disparate_impact"] for model in ("baseline", "reject_option")]
            )
        auroc, f2_ratio, before, after = np.mean(rows, axis=0)
        print(
            f"  {name}: baseline AUROC {auroc:.3f}, DI {before:.2f}; reject_option DI {after:.2f}, {f2_ratio:.1%} of F2"
        )


def measure_private_models(path):
    """Median AUROC of the release's code, and of diffprivlib's defaults on z-scores, on the same patients."""
    write_demo(path / "demo")
    for study_directory in [
        *(create_public_study(name, path / name) for name in ("stroke-trial", "physionet-2012")),
        path / "demo",
    ]:
        icu_fairness.audit(study_directory)
        study, cohort = load_study(study_directory), StageCache(Workspace(study_directory)).load_value("cohort")
        train, test = split_train_test(cohort, study)
        inputs, _ = choose_tradeoff_inputs(train, study)
        data, rows = (
            build_private_training_data(inputs, train, len(cohort.patient_random_draw), study),
            encode_unit_norm_rows(inputs, test.stays.features),
        )
        encoder = FeatureEncoder().fit(train.stays.features[[public_input.name for public_input in inputs]])
        train_matrix, test_matrix = (
            to_dense(encoder.transform(side.stays.features)).astype(float) for side in (train, test)
        )
        scaler = StandardScaler().fit(train_matrix)
        for epsilon in (0.3, 1.0):
            our_risks = [fit_private_model(data, epsilon).predict(rows).risk for _ in range(FIT_COUNT)]
            with warnings.catch_warnings(action="ignore"):
                fits = [
                    LogisticRegression(epsilon=epsilon).fit(scaler.transform(train_matrix), train.y_true)
                    for _ in range(FIT_COUNT)
                ]
            library_risks = [fit.decision_function(scaler.transform(test_matrix)) for fit in fits]
            our_auroc, library_auroc = (
                np.median([roc_auc_score(test.y_true, risk) for risk in risks]) for risks in (our_risks, library_risks)
            )
            print(f"  {study_directory.name}, epsilon {epsilon:g}: ours {our_auroc:.3f}, defaults {library_auroc:.3f}")


if __name__ == "__main__":
    run_selected_parts(measure_models, measure_private_models)
