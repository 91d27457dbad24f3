"""The paper's audit, written plainly on the stock libraries: no intervals, and no report.

It needs TensorFlow, so it runs in its own environment (`make yardstick`), and imports nothing of ours:
`python benchmarks/speed/library_baseline.py STUDY_DIRECTORY [OUT.npz]`. It prints the seconds of each stage as JSON.
With OUT, it also times fairlearn's bootstrap, and saves its inputs and predictions for the comparison by stage.
"""

import json
import sys
import time
import tomllib
import warnings
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
import tensorflow.compat.v1 as tf
from aif360.algorithms.inprocessing import AdversarialDebiasing, PrejudiceRemover
from aif360.algorithms.postprocessing import EqOddsPostprocessing, RejectOptionClassification
from aif360.algorithms.preprocessing import Reweighing
from aif360.datasets import BinaryLabelDataset
from diffprivlib.models import LogisticRegression as PrivateLogisticRegression
from fairlearn.metrics import MetricFrame, false_positive_rate, selection_rate
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import Pipeline
from imblearn.under_sampling import RandomUnderSampler
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, fbeta_score, make_scorer, recall_score
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

GROUPS = {"unprivileged_groups": [{"male": 1}], "privileged_groups": [{"male": 0}]}
METRICS = {"accuracy": accuracy_score, "recall": recall_score, "flags": selection_rate, "fpr": false_positive_rate}
stage_seconds = {}


@contextmanager
def time_stage(name):
    start = time.perf_counter()
    yield
    stage_seconds[name] = time.perf_counter() - start


def read_study_data(study_directory):
    study = tomllib.loads((study_directory / "study.toml").read_text())
    cohort, sex = study["cohort"], study["groups"]["sex"]
    rows = pd.concat(
        [pd.read_csv(path, na_values=[-1], low_memory=False) for path in study_directory.glob("extracts/*")]
    )
    rows = rows.dropna(subset=[sex["column"], cohort["outcome"]])
    male = rows[sex["column"]].astype(str).str.removesuffix(".0").isin(sex["values"]["male"])
    features = pd.get_dummies(rows[cohort["features"]].drop(columns=sex["column"]), dtype=float)
    return features.to_numpy(), male.to_numpy(dtype=float), rows[cohort["outcome"]].to_numpy(dtype=float)


def build_aif360_dataset(features, male, y_true):
    frame = pd.DataFrame(features).rename(columns=str).assign(male=male, died=y_true)
    return BinaryLabelDataset(df=frame, label_names=["died"], protected_attribute_names=["male"])


def fit_grid_search(train, sampler="passthrough", **fit_options):
    pipeline = Pipeline([("sampler", sampler), ("model", LogisticRegression(max_iter=1_000))])
    search = GridSearchCV(pipeline, {"model__C": [0.01, 0.1, 1, 10]}, scoring=make_scorer(fbeta_score, beta=2), cv=5)
    return search.fit(train.features, train.labels.ravel(), **fit_options)


def score_dataset(model, data):
    copy = data.copy(deepcopy=True)
    copy.scores = model.predict_proba(data.features)[:, 1:]
    copy.labels = (copy.scores >= 0.5).astype(float)
    return copy


def fit_adversarial_debiasing(train, test, seed):
    with tf.Graph().as_default(), tf.Session() as session, redirect_stdout(sys.stderr):
        return AdversarialDebiasing(**GROUPS, scope_name="model", sess=session, seed=seed).fit(train).predict(test)


def main(study_directory, output_path=None):
    sides = train_test_split(*read_study_data(study_directory), test_size=0.3, random_state=0)
    prepare = make_pipeline(SimpleImputer(strategy="median"), StandardScaler()).fit(sides[0])
    train, test = (
        build_aif360_dataset(prepare.transform(x), male, y_true) for x, male, y_true in (sides[::2], sides[1::2])
    )
    predictions = {}
    with time_stage("grid searches"):
        baseline = fit_grid_search(train)
        weights = Reweighing(**GROUPS).fit_transform(train).instance_weights
        predictions["baseline"] = baseline.predict(test.features)
        predictions["undersampling"] = fit_grid_search(train, RandomUnderSampler(random_state=0)).predict(test.features)
        predictions["smote"] = fit_grid_search(train, SMOTE(random_state=0)).predict(test.features)
        predictions["reweighing"] = fit_grid_search(train, model__sample_weight=weights).predict(test.features)
    with time_stage("prejudice_remover"):
        predictions["prejudice_remover"] = PrejudiceRemover(sensitive_attr="male").fit(train).predict(test).labels
    with time_stage("adversarial_debiasing"):
        predictions["adversarial_debiasing"] = fit_adversarial_debiasing(train, test, seed=0).labels
    on_train, on_test = score_dataset(baseline, train), score_dataset(baseline, test)
    with time_stage("equalized_odds"):
        predictions["equalized_odds"] = (
            EqOddsPostprocessing(**GROUPS, seed=0).fit(train, on_train).predict(on_test).labels
        )
    with time_stage("reject_option"):
        predictions["reject_option"] = RejectOptionClassification(**GROUPS).fit(train, on_train).predict(on_test).labels
    with time_stage("private fits"):
        for epsilon in np.geomspace(0.05, 10, 10):
            private = PrivateLogisticRegression(epsilon=epsilon).fit(train.features, train.labels.ravel())
            private.score(test.features, test.labels.ravel())
    metric_arguments = {
        "metrics": METRICS,
        "y_true": test.labels.ravel(),
        "sensitive_features": test.protected_attributes[:, 0],
    }
    with time_stage("metrics"):
        for predicted in predictions.values():
            MetricFrame(**metric_arguments, y_pred=predicted.ravel()).difference()
    if output_path:
        with time_stage("intervals"):
            MetricFrame(**metric_arguments, y_pred=predictions["baseline"], n_boot=1_000, ci_quantiles=[0.025, 0.975])
        np.savez(
            output_path,
            **{f"{name}_features": side.features for name, side in (("train", train), ("test", test))},
            **{f"{name}_died": side.labels.ravel() for name, side in (("train", train), ("test", test))},
            train_risk=on_train.scores.ravel(),
            test_risk=on_test.scores.ravel(),
            c=baseline.best_params_["model__C"],
            adversarial_risk=[fit_adversarial_debiasing(train, test, seed).scores.ravel() for seed in range(5)],
        )
    print(json.dumps(stage_seconds))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tf.disable_eager_execution()
    main(*map(Path, sys.argv[1:]))
