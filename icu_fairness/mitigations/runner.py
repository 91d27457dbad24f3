"""Run one method or score as a stage. A skipped or failed method gets a status and a reason, and does not raise."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.special import expit

from icu_fairness.errors import WorkersLostError, format_redacted_error
from icu_fairness.mitigations.base import LearnerPredictor, Method
from icu_fairness.mitigations.features import EncodedFeatures, TrainingSet
from icu_fairness.mitigations.prediction import ScoreModel, TrainedModel
from icu_fairness.mitigations.training import FitResult, NotApplicableError, fit_method, predict_out_of_fold
from icu_fairness.mitigations.tuning import TaskSubmitter
from icu_fairness.stats.calibration import fit_calibration_curve
from icu_fairness.stats.thresholds import compute_alert_rate_threshold
from icu_fairness.study import PAPER_THRESHOLD, Score, Study
from icu_fairness.types.arrays import BoolArray, FloatArray
from icu_fairness.types.calibration import normalize_score
from icu_fairness.types.messages import Code, Message, make_message, make_phrase
from icu_fairness.types.patient_data import Cohort, ModelRun, Prediction, Split
from icu_fairness.types.result import ModelSummary


@dataclass(frozen=True, repr=False)
class ModelOutput:
    """The artifact of the stage of one method or score."""

    run: ModelRun  # for evaluation
    fit_result: FitResult | None  # for the methods that build on it, and for predictions; None if it was not fitted

    @property
    def name(self) -> str:
        return self.run.summary.name


@dataclass(frozen=True)
class FitFailure:
    """The reason why a method has no fit. It contains no exception message, which could quote a patient's value."""

    status: Literal["skipped", "failed"]
    reason: Message

    @classmethod
    def from_exception(cls, error: Exception) -> "FitFailure":
        if isinstance(error, NotApplicableError):
            return cls("skipped", error.reason)
        return cls("failed", make_message(Code.METHOD_FAILED, error=format_redacted_error(error)))


def try_fit_method(
    method: Method,
    training: TrainingSet,
    base: FitResult | None,
    study: Study,
    submit_task: TaskSubmitter | None = None,
) -> FitResult | FitFailure:
    """Call `fit_method`, and return any exception other than WorkersLostError as a `FitFailure`.

    This runs in a worker process, except for the baseline, which sends its fits to the workers through `submit_task`.
    """
    if base is None and method.stage != "baseline":
        return FitFailure("skipped", make_message(Code.NO_BASELINE))
    try:
        return fit_method(method, training, base, study, submit_task)
    except WorkersLostError:
        raise
    except Exception as error:
        return FitFailure.from_exception(error)


def predict_test_set(
    method: Method, fit_result: FitResult | FitFailure, features: EncodedFeatures, study: Study
) -> ModelOutput:
    """Predict the test set with `fit_result`. This reads `random_draw`, so it never runs in a worker process."""

    def build_summary(**fields: Any) -> ModelSummary:
        return ModelSummary(
            name=method.name,
            stage=method.stage,
            label_code=make_phrase(method.label),
            description_code=make_phrase(method.description),
            random=method.is_randomized,
            **fields,
        )

    def build_failure_output(failure: FitFailure) -> ModelOutput:
        return ModelOutput(ModelRun(build_summary(status=failure.status, reason_code=failure.reason)), None)

    if isinstance(fit_result, FitFailure):
        return build_failure_output(fit_result)
    try:
        prediction = fit_result.model.predict(features.test_stays, features.test_matrix)
    except Exception as error:
        return build_failure_output(FitFailure.from_exception(error))
    assert isinstance(fit_result.model, TrainedModel)
    summary = build_summary(
        status="ok",
        threshold=fit_result.model.threshold,
        uses_attributes=_list_used_attributes(fit_result.model, study),
        corrected_codes=[
            make_message(Code.CONJUNCTION, conditions=[condition.description for condition in correction.conditions])
            for correction in fit_result.model.corrections
        ],
    )
    paper_y_pred = _flag_at_paper_threshold(fit_result.model, prediction)
    return ModelOutput(ModelRun(summary, prediction, paper_y_pred=paper_y_pred), fit_result)


def try_cross_fit(method: Method, training: TrainingSet, base: FitResult, study: Study) -> FloatArray | Message:
    """Return the result of `predict_out_of_fold`, or the reason why a fold could not be fitted."""
    try:
        return predict_out_of_fold(method, training, base, study)
    except Exception as error:
        return FitFailure.from_exception(error).reason


def _list_used_attributes(model: TrainedModel, study: Study) -> list[str]:
    """List the attributes that `model` reads at prediction time, as groups or as features."""
    attributes, features = model.list_input_attributes(), model.list_input_features(study)
    columns = {*features, *(study.groups[name].column for name in attributes)}
    return [name for name, attribute in study.groups.items() if attribute.column in columns]


def _flag_at_paper_threshold(model: TrainedModel, prediction: Prediction) -> BoolArray | None:
    """Return the flags at PAPER_THRESHOLD, with any prior correction undone."""
    if prediction.risk is None or model.method.stage == "post":
        return None
    if isinstance(model.predictor, LearnerPredictor) and model.predictor.log_odds_shift:
        return prediction.risk >= expit(model.predictor.log_odds_shift)
    return prediction.risk >= PAPER_THRESHOLD


def build_score_output(name: str, cohort: Cohort, split: Split, study: Study) -> ModelOutput:
    """Apply the threshold of the score `name`. For a score in points, also fit its calibration on the training set."""
    score, train = study.scores[name], split.train
    curve = None
    if score.scale == "points":
        points = train.stays.scores[name].to_numpy()
        curve = fit_calibration_curve(points[~np.isnan(points)], train.y_true[~np.isnan(points)])
    threshold = _resolve_score_threshold(score, cohort.labelled.stays.scores[name].dropna().to_numpy())
    model = ScoreModel(name, threshold, curve)
    summary = ModelSummary(
        name=name,
        stage="score",
        status="ok",
        description_code=make_message(Code.HOSPITAL_SCORE, column=score.column),
        threshold=model.threshold,
        in_points=score.scale == "points",
        in_percent=score.scale == "percent",
        higher_is=score.higher_is,
    )
    run = ModelRun(summary, test=model.predict(split.test.stays), full_cohort=model.predict(cohort.labelled.stays))
    # A score was not fitted here, so its values on the training set are already out of fold.
    return ModelOutput(run, FitResult(model, model.predict(train.stays)))


def _resolve_score_threshold(score: Score, values: FloatArray) -> float:
    if score.alert_rate:
        return compute_alert_rate_threshold(values, score.alert_rate)
    assert score.threshold is not None
    return float(normalize_score(score.threshold, score.scale, score.higher_is))
