"""The stage functions, which the assets, `check`, `predict`, `audit_frame` and the tests all call.

Each passes on only its stage's projection of the study (see dag.py), so a stage cannot read a setting that is not in
its cache key.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from icu_fairness.cohort.build import build_cohort, build_stays_to_predict
from icu_fairness.cohort.merge import MergedRows, merge_extracts
from icu_fairness.cohort.split import split_cohort
from icu_fairness.evaluation.analysis_sets import build_analysis_sets
from icu_fairness.evaluation.disclosure.suppression import apply_disclosure_control
from icu_fairness.evaluation.evaluate import evaluate_models
from icu_fairness.evaluation.model_evaluation import AuditedModel
from icu_fairness.evaluation.selection.targets import select_attribute_to_mitigate, select_correction_targets
from icu_fairness.mitigations.base import Method
from icu_fairness.mitigations.features import EncodedFeatures, encode_split
from icu_fairness.mitigations.prediction import TrainedModel
from icu_fairness.mitigations.registry import get_base_model_name
from icu_fairness.mitigations.runner import (
    FitFailure,
    ModelOutput,
    build_score_output,
    predict_test_set,
    try_cross_fit,
    try_fit_method,
)
from icu_fairness.mitigations.training import FitResult, flag_out_of_fold
from icu_fairness.pipeline import dag
from icu_fairness.pipeline.executors import Executor
from icu_fairness.pipeline.privacy_curve import PrivacyCurve, make_privacy_curve
from icu_fairness.pipeline.thread_limits import limit_to_one_thread
from icu_fairness.privacy.stay_selection import strip_identifier_hashes
from icu_fairness.storage.cache import evict_corrupt_files_on_error
from icu_fairness.storage.workspace import RawFile
from icu_fairness.study import Study
from icu_fairness.types.conditions import CorrectionTargets
from icu_fairness.types.messages import Message
from icu_fairness.types.patient_data import Cohort, ModelRun, Prediction, Split, Stays, StaysToPredict
from icu_fairness.types.result import Findings

if TYPE_CHECKING:
    from icu_fairness.mitigations.custom_learner import CustomLearner


CrossFits = dict[str, Prediction | Message]  # by method name: out-of-fold predictions, or the reason for failure


def merge_tables(files: list[RawFile], study: Study, database_path: Path) -> MergedRows:
    """Apply the corrections and `cohort.sql` to `files`, in a new DuckDB file at `database_path`."""
    with evict_corrupt_files_on_error([file.parquet_path for file in files]):
        return merge_extracts(dag.COHORT.projection.project_config(study), files, database_path)


def make_cohort(merged_rows: MergedRows, study: Study) -> Cohort:
    return build_cohort(merged_rows, dag.COHORT.projection.project_config(study))


def make_stays_to_predict(merged_rows: MergedRows, audited_stays: Stays, study: Study) -> StaysToPredict:
    return build_stays_to_predict(merged_rows, audited_stays, dag.COHORT.projection.project_config(study))


def make_split(cohort: Cohort, study: Study) -> Split:
    return split_cohort(cohort, dag.SPLIT.projection.project_config(study))


def encode_features(split: Split, study: Study, custom_learner: "CustomLearner | None" = None) -> EncodedFeatures:
    return encode_split(split, dag.FEATURES.projection.project_config(study), custom_learner)


def apply_score(name: str, cohort: Cohort, split: Split, study: Study) -> ModelOutput:
    """Return the predictions of the existing score `name`, in the same form as those of a fitted model."""
    return build_score_output(name, cohort, split, dag.SCORES.projection.project_config(study))


def fit_methods(
    methods: list[Method],
    features: EncodedFeatures,
    base_outputs: Sequence[ModelOutput],
    study: Study,
    executor: Executor,
) -> Iterator[ModelOutput]:
    """Fit `methods` in parallel on `executor`, and yield their outputs in order. The baseline, if any, must be first.

    `base_outputs` must hold the base models that `methods` depend on and do not include.
    """
    study = dag.MODELS.projection.project_config(study)
    features = features.with_mitigated_attribute(study.mitigated_attribute)
    fit_results = {output.name: output.fit_result for output in base_outputs}
    baseline_outputs = []

    def build_output(method: Method, fit: FitResult | FitFailure) -> ModelOutput:
        with limit_to_one_thread():  # as on a worker: more threads change the last digits between machines
            return predict_test_set(method, fit, features, study)

    def submit_with_training_set(task: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        return executor.submit_task(task, shared_training_set, *arguments)

    with executor.send_shared_value(features.training) as shared_training_set:
        if methods and methods[0].stage == "baseline":
            baseline, *methods = methods
            with limit_to_one_thread():
                fit = try_fit_method(baseline, features.training, None, study, submit_with_training_set)
            baseline_outputs.append(build_output(baseline, fit))
            fit_results[baseline.name] = baseline_outputs[0].fit_result
        slowest_first = sorted(methods, key=lambda method: method.stage != "in")  # in-processing methods are slowest
        result_getters = {
            method.name: executor.submit_task(
                try_fit_method, method, shared_training_set, _get_base_fit(method, fit_results, study), study
            )
            for method in slowest_first
        }
        yield from baseline_outputs
        for method in methods:
            yield build_output(method, result_getters.pop(method.name)())


def compute_cross_fits(
    outputs: Sequence[ModelOutput], features: EncodedFeatures, study: Study, executor: Executor, is_randomized: bool
) -> CrossFits:
    """Cross-fit the randomized models in `outputs`, or the others, unless threshold tuning has already done so."""
    study = dag.MODELS.projection.project_config(study)
    fit_results = {output.name: output.fit_result for output in outputs}
    models = [
        fit.model
        for fit in fit_results.values()
        if fit and isinstance(fit.model, TrainedModel) and not fit.out_of_fold
        if fit.model.method.is_randomized == is_randomized
    ]
    cross_fits: CrossFits = {}
    training_set = features.with_mitigated_attribute(study.mitigated_attribute).training
    with executor.send_shared_value(training_set) as shared_training_set:
        base_fits = [_get_base_fit(model.method, fit_results, study) for model in models]
        result_getters = deque(
            executor.submit_task(try_cross_fit, model.method, shared_training_set, base_fit, study)
            for model, base_fit in zip(models, base_fits, strict=True)
        )
        for model, base_fit in zip(models, base_fits, strict=True):
            assert base_fit is not None
            output = result_getters.popleft()()  # popped, so that each large output is freed after use
            cross_fits[model.method.name] = (
                output
                if isinstance(output, Message)
                else flag_out_of_fold(output, model, base_fit, features.training_random_draw)
            )
    return cross_fits


def _get_base_fit(method: Method, fit_results: dict[str, FitResult | None], study: Study) -> FitResult | None:
    name = get_base_model_name(method, study)
    return fit_results[name] if name else None


def submit_privacy_curve(cohort: Cohort, study: Study, executor: Executor) -> Callable[[], PrivacyCurve]:
    """Submit the privacy curve to `executor`, without identifier hashes. Return a function that waits for it."""
    study = dag.PRIVACY_CURVE.projection.project_config(study)
    return executor.submit_task(make_privacy_curve, strip_identifier_hashes(cohort, study), study)


def evaluate_audited_model(cohort: Cohort, split: Split, output: ModelOutput, study: Study) -> AuditedModel:
    """Evaluate `output`, the audited model, and decide its gate. This precedes fitting the mitigation methods."""
    assert output.fit_result is not None
    with limit_to_one_thread():  # more threads only spin, and change the last digits between machines
        analysis_sets = build_analysis_sets(cohort, split, dag.METRICS.projection.project_config(study))
        evaluation_study = dag.EVALUATION_PROJECTION.project_config(study)
        run = _add_pending_predictions(output, cohort)
        return AuditedModel.from_run(evaluation_study, cohort, split, analysis_sets, run, output.fit_result.out_of_fold)


def _add_pending_predictions(output: ModelOutput, cohort: Cohort) -> ModelRun:
    """Return the run of `output` with predictions for the pending stays, for the gate's sensitivity analysis."""
    if output.fit_result is None or not len(cohort.pending):
        return output.run
    return replace(output.run, pending=output.fit_result.model.predict(cohort.pending))


def choose_mitigated_attribute(audited_model: AuditedModel, study: Study) -> str:
    with limit_to_one_thread():
        return select_attribute_to_mitigate(audited_model, dag.EVALUATION_PROJECTION.project_config(study))


def choose_correction_targets(audited_model: AuditedModel, study: Study) -> CorrectionTargets:
    with limit_to_one_thread():
        return select_correction_targets(audited_model, dag.EVALUATION_PROJECTION.project_config(study))


def make_findings(
    cohort: Cohort,
    split: Split,
    audited_model: AuditedModel,
    outputs: Sequence[ModelOutput],
    get_cross_fits: Callable[[bool], CrossFits],
    study: Study,
) -> Findings:
    """Evaluate every model, then apply disclosure control. `get_cross_fits` is called only if the gate fails."""
    tuning_predictions = {output.name: output.fit_result.out_of_fold for output in outputs if output.fit_result}
    randomized_names = {output.name for output in outputs if output.run.summary.random}
    get_cross_fits = cache(get_cross_fits)

    def get_out_of_fold(name: str) -> Prediction | Message:
        return tuning_predictions[name] or get_cross_fits(name in randomized_names)[name]

    runs = [
        _add_pending_predictions(output, cohort) if output.name in study.scores else output.run for output in outputs
    ]
    with limit_to_one_thread():
        exact_results = evaluate_models(
            dag.EVALUATION_PROJECTION.project_config(study), cohort, split, audited_model, runs, get_out_of_fold
        )
        return apply_disclosure_control(
            exact_results, audited_model.evaluator.analysis_sets, dag.METRICS.projection.project_config(study)
        )
