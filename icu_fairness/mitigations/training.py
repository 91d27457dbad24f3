"""Fit any method in the same way: on the same folds, with its threshold tuned out of fold."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from icu_fairness.mitigations.base import FitContext, Method, Predictor
from icu_fairness.mitigations.estimators import Learner, create_learner_and_grid
from icu_fairness.mitigations.features import MIN_PATIENTS_PER_OUTCOME, TrainingSet
from icu_fairness.mitigations.prediction import (
    OUTPUT_DECIMALS,
    ScoreModel,
    TrainedModel,
    apply_predictor,
    apply_threshold,
    attach_base_risk,
    fill_flag_probabilities,
    sample_flags,
    to_risk_scale,
)
from icu_fairness.mitigations.thresholds import ThresholdPolicy
from icu_fairness.mitigations.tuning import (
    BaselineFits,
    TaskSubmitter,
    list_folds,
    select_tuning_folds,
    tune_and_fit_baseline,
)
from icu_fairness.study import PAPER_THRESHOLD, Study
from icu_fairness.types.arrays import FloatArray, to_indices
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.patient_data import Prediction

TARGET_TUNING_EVENT_COUNT = 2_000  # thresholds are tuned on the first folds that together have this many events


class NotApplicableError(Exception):
    """The method cannot be used on this training set."""

    def __init__(self, reason: Message) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass(frozen=True, repr=False)
class FitResult:
    model: TrainedModel | ScoreModel
    out_of_fold: Prediction | None  # of the training stays; None if deferred to `predict_out_of_fold`
    baseline_fits: BaselineFits | None = None  # set for the baseline only; the other methods warm-start from them


def fit_method(
    method: Method,
    training: TrainingSet,
    base: FitResult | None,
    study: Study,
    submit_task: TaskSubmitter | None = None,
) -> FitResult:
    """Fit `method` on `training`, and tune its threshold out of fold. Raise NotApplicableError if it does not apply.

    `base` is the unmitigated model, or None for the baseline. The baseline runs its fits through `submit_task`, or
    sequentially in this process if that is None.
    """
    training = training.select_inputs_for_method(method)
    require_applicable_method(method, training, study)
    fitter = _MethodFitter.from_base_model(method, training, base, study, submit_task)
    base_model = base.model if base else None
    model = TrainedModel(training.input_encoder, method, fitter.fit_all_folds(), threshold=None, base_model=base_model)
    if not method.outputs_risk:
        return FitResult(model, None)
    all_folds = list_folds(training.fold)
    tuning_folds = select_tuning_folds(training.fold, TARGET_TUNING_EVENT_COUNT, training.y_true)
    # Every method is tuned on `tuning_folds`. One that retrains per fold defers the other folds, unless it is audited.
    is_deferrable = method.stage in ("pre", "in") and method.name != study.audited_model_name
    is_deferred = is_deferrable and tuning_folds != all_folds
    risk = fitter.predict_held_out_folds(tuning_folds if is_deferred else all_folds)
    tuning_rows = to_indices((training.fold <= tuning_folds[-1]) & ~np.isnan(risk))
    threshold = fitter.context.threshold_policy.choose_threshold(risk[tuning_rows], training.y_true[tuning_rows])
    out_of_fold = None if is_deferred else apply_threshold(risk, threshold, fitter.unmitigated)
    return FitResult(replace(model, threshold=threshold), out_of_fold, None if base else fitter.baseline_fits)


def predict_out_of_fold(method: Method, training: TrainingSet, base: FitResult, study: Study) -> FloatArray:
    """Return each training stay's out-of-fold risk, or its flag probability if `method.outputs_risk` is False.

    Raise NotApplicableError if `method` cannot be fitted without one of the folds.
    """
    training = training.select_inputs_for_method(method)
    _check_fold_sets(method, training, _list_leave_fold_out_sets(training), study)
    fitter = _MethodFitter.from_base_model(method, training, base, study)
    output = fitter.predict_held_out_folds(list_folds(training.fold))
    return output if method.outputs_risk else fill_flag_probabilities(output, fitter.unmitigated)


def flag_out_of_fold(output: FloatArray, model: TrainedModel, base: FitResult, random_draw: FloatArray) -> Prediction:
    """Convert the `output` of `predict_out_of_fold` to flags. It reads `random_draw`, so no worker runs it."""
    assert base.out_of_fold is not None
    if model.threshold is None:
        return sample_flags(output, random_draw)
    return apply_threshold(output, model.threshold, to_risk_scale(base.out_of_fold))


def require_applicable_method(method: Method, training: TrainingSet, study: Study) -> None:
    """Raise NotApplicableError if `method` cannot be fitted on `training`. This fits nothing."""
    training = training.select_inputs_for_method(method)
    attribute, group_count = training.input_encoder.attribute, len(training.input_encoder.trainable_groups)
    if custom_learner := training.custom_learner:
        if method.learner_usage == "none":
            raise NotApplicableError(make_message(Code.TRAINS_ITS_OWN_MODEL))
        if method.learner_usage == "weighted" and not custom_learner.sample_weight_parameter:
            raise NotApplicableError(make_message(Code.LEARNER_TAKES_NO_WEIGHTS))
        if method.learner_usage == "encoded" and custom_learner.encoder:
            raise NotApplicableError(make_message(Code.LEARNER_PREPARES_COLUMNS))
    if not training.has_min_patients:
        raise NotApplicableError(make_message(Code.TOO_FEW_PATIENTS, fewest=MIN_PATIENTS_PER_OUTCOME))
    if method.fits_on_groups and group_count < 2:
        raise NotApplicableError(
            make_message(Code.TOO_FEW_GROUPS, attribute=attribute, fewest=MIN_PATIENTS_PER_OUTCOME)
        )
    if method.requires_two_groups and group_count > 2:
        raise NotApplicableError(make_message(Code.TOO_MANY_GROUPS, attribute=attribute, groups=group_count))
    fold_sets = [list_folds(training.fold)]
    if method.outputs_risk:
        fold_sets += _list_leave_fold_out_sets(training)
    _check_fold_sets(method, training, fold_sets, study)


def build_fit_context(training: TrainingSet, study: Study) -> FitContext:
    """Return the context for fits on `training`, with the default `base_threshold` and no `baseline_learner`."""
    columns, audit = training.input_encoder.feature_encoder.columns_, study.audit
    return FitContext(
        group_count=len(training.input_encoder.trainable_groups),
        columns=columns,
        mitigated_column_mask=columns.source_feature == study.groups[study.mitigated_attribute].column,
        group_column_mask=np.isin(columns.source_feature, [attribute.column for attribute in study.groups.values()]),
        threshold_policy=ThresholdPolicy(
            audit.threshold, audit.alert_rate, is_paper_protocol=audit.threshold == PAPER_THRESHOLD
        ),
        seed=audit.seed,
        correction_terms=training.input_encoder.correction_terms,
    )


def _submit_in_process(training: TrainingSet, task: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    return partial(task, training, *arguments)


def _list_leave_fold_out_sets(training: TrainingSet) -> list[list[int]]:
    folds = list_folds(training.fold)
    return [[other for other in folds if other != fold] for fold in folds]


def _check_fold_sets(method: Method, training: TrainingSet, fold_sets: list[list[int]], study: Study) -> None:
    """Raise NotApplicableError unless `method` applies to each of `fold_sets`, the training folds of one fit each."""
    context = build_fit_context(training, study)
    for folds in fold_sets:
        if method.fits_on_groups:
            _check_every_group_has_both_outcomes(training, folds)
        if reason := method.check_applicability(training.y_true[training.get_fold_mask(folds)], context):
            raise NotApplicableError(reason)


def _check_every_group_has_both_outcomes(training: TrainingSet, folds: list[int]) -> None:
    if not training.stay_counts_by_fold[folds].sum(axis=0).all():
        raise NotApplicableError(make_message(Code.GROUP_IN_ONE_FOLD))


@dataclass(frozen=True, repr=False)
class _MethodFitter:
    """Fits one method on the training set, or without one of its folds."""

    method: Method
    training: TrainingSet
    context: FitContext
    baseline_fits: BaselineFits | None  # None where the base is a score
    unmitigated: Prediction | None  # the base model's, out of fold

    @classmethod
    def from_base_model(
        cls,
        method: Method,
        training: TrainingSet,
        base: FitResult | None,
        study: Study,
        submit_task: TaskSubmitter | None = None,
    ) -> "_MethodFitter":
        context = build_fit_context(training, study)
        if base is None:
            learner_kind = training.custom_learner or study.audit.learner
            learner, parameter_grid = create_learner_and_grid(learner_kind, context.columns)
            submit_task = submit_task or partial(_submit_in_process, training)
            baseline_fits = tune_and_fit_baseline(learner, parameter_grid, training.fold, submit_task)
            return cls(method, training, context, baseline_fits, None)

        assert base.out_of_fold
        assert base.model.threshold is not None
        unmitigated = to_risk_scale(base.out_of_fold)
        context = replace(context, base_threshold=float(base.out_of_fold.to_probability(base.model.threshold)))
        if isinstance(base.model, ScoreModel):
            if base.model.points_to_risk and base.model.points_to_risk.slope <= 0:
                raise NotApplicableError(make_message(Code.POINTS_RANK_BACKWARDS))
            # The score's threshold expresses the hospital's trade-off between errors, so it is not retuned. It is
            # rounded like a predictor's output, so that an uncorrected score at the threshold keeps its flag.
            threshold = float(np.round(context.base_threshold, OUTPUT_DECIMALS))
            context = replace(context, threshold_policy=ThresholdPolicy(threshold))
        training = replace(training, inputs=attach_base_risk(training.inputs, unmitigated))
        return cls(method, training, context, base.baseline_fits, unmitigated)

    def fit_all_folds(self) -> Predictor:
        baseline_learner = self.baseline_fits.full_fit if self.baseline_fits else None
        return self._fit_on_folds(list_folds(self.training.fold), baseline_learner)

    def predict_held_out_folds(self, folds: list[int]) -> FloatArray:
        """Predict each of `folds` with a predictor fitted on the other folds. The remaining stays get NaN."""
        all_folds, output = list_folds(self.training.fold), np.full(len(self.training.y_true), np.nan)
        for fold in folds:
            baseline_learner = self.baseline_fits.fit_by_held_out_fold[fold] if self.baseline_fits else None
            predictor = self._fit_on_folds([other for other in all_folds if other != fold], baseline_learner)
            rows = to_indices(self.training.fold == fold)
            output[rows] = apply_predictor(predictor, self.method, self.training.inputs.select_rows(rows))
        return output

    def _fit_on_folds(self, folds: list[int], baseline_learner: Learner | None) -> Predictor:
        inputs = self.training.inputs
        row_mask = self.training.get_fold_mask(folds) & self.method.get_applicable_mask(inputs)
        if self.method.needs_group_to_predict:
            # `attach_base_risk` has set NO_GROUP on stays without the base score, so the earlier check is not
            # sufficient.
            _check_every_group_has_both_outcomes(self.training, folds)
        context = replace(self.context, baseline_learner=baseline_learner)
        with warnings.catch_warnings(action="ignore"):  # a library's warning may quote its input
            return self.method.fit(
                inputs if row_mask.all() else inputs.select_rows(row_mask), self.training.y_true[row_mask], context
            )
