"""Compute any model's metrics on any analysis set of one audit, under the same criteria."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Self

import numpy as np

from icu_fairness.evaluation.analysis_sets import AnalysisSet, AnalysisSets
from icu_fairness.evaluation.diagnostics.site_calibration import SiteCalibration, compute_site_calibration
from icu_fairness.evaluation.diagnostics.site_gaps import SiteGaps, estimate_site_gaps
from icu_fairness.evaluation.diagnostics.subgroup_search import ExactSubgroup, find_miscalibrated_subgroups
from icu_fairness.evaluation.disparities import (
    DisaggregatedMetrics,
    EvaluationCriteria,
    compute_disaggregated_metrics,
)
from icu_fairness.evaluation.gate.overall_decision import GateDecision
from icu_fairness.evaluation.gate_evaluation import GateEvaluator
from icu_fairness.study import Study
from icu_fairness.types.patient_data import Cohort, ModelRun, Prediction, Split

# Boosted trees vary between folds, and so differ from the deployed model. Without this factor, some of their 95%
# intervals cover the deployed model's metrics in only 91% of simulations (see `simulate_trained_coverage`). A custom
# learner may vary as much.
_NON_LOGISTIC_STANDARD_ERROR_FACTOR = 1.15


@dataclass(frozen=True, repr=False)
class ModelEvaluation:
    prediction: Prediction  # for every labelled stay
    gate_evaluator: GateEvaluator
    gate: GateDecision

    @property
    def cumulative_metrics(self) -> DisaggregatedMetrics:
        """The metrics over the whole study period."""
        return self.gate_evaluator.cumulative.scored


class ModelEvaluator:
    """Evaluates any model of one audit on any of its analysis sets, under the same criteria."""

    def __init__(self, study: Study, split: Split, analysis_sets: AnalysisSets, audited: ModelRun) -> None:
        self._study, self._split, self.analysis_sets = study, split, analysis_sets
        self.criteria = EvaluationCriteria.from_study(
            study, _compute_threshold_odds(audited), analysis_sets.schedule.cumulative_test_alpha
        )
        self.get_groups = cache(analysis_sets.grouping.build_groups)

    def evaluate_model(self, run: ModelRun, out_of_fold: Prediction | None) -> ModelEvaluation:
        """Decide the gate for a score, or a method that predicts risks, as if it were the audited model.

        `out_of_fold` is a fitted model's prediction for the training set, and None for a score.
        """
        prediction = self._assemble_cohort_prediction(run, out_of_fold)
        sets = self.analysis_sets.get_gate_sets(run.summary.name)
        criteria = self._adjust_criteria(self.criteria, run, sets.scored)
        gate_evaluator = GateEvaluator(
            self._study, self.analysis_sets, sets, self.get_groups, criteria, run, prediction
        )
        return ModelEvaluation(prediction, gate_evaluator, gate_evaluator.decide_gate())

    def measure_on_cohort(
        self,
        run: ModelRun,
        cohort_prediction: Prediction,
        analysis_set: AnalysisSet,
        criteria: EvaluationCriteria | None = None,
    ) -> DisaggregatedMetrics:
        """Compute the metrics on `analysis_set`. `cohort_prediction` covers every labelled stay."""
        criteria, row_mask = self._adjust_criteria(criteria or self.criteria, run, analysis_set), analysis_set.row_mask
        prediction = cohort_prediction if row_mask.all() else cohort_prediction.select_rows(row_mask)
        return self._measure_prediction(run, prediction, analysis_set, criteria)

    def measure_on_test_set(self, run: ModelRun, analysis_set: AnalysisSet) -> DisaggregatedMetrics:
        assert run.test is not None
        prediction = run.test.select_rows(analysis_set.row_mask[self._split.is_test])
        return self._measure_prediction(run, prediction, analysis_set, self.criteria)

    def measure_on_training_set(self, run: ModelRun, out_of_fold: Prediction) -> DisaggregatedMetrics:
        analysis_set = self.analysis_sets.training
        prediction = out_of_fold.select_rows(analysis_set.row_mask[self._split.is_train])
        return self._measure_prediction(run, prediction, analysis_set, self.criteria)

    def _adjust_criteria(
        self, criteria: EvaluationCriteria, run: ModelRun, analysis_set: AnalysisSet
    ) -> EvaluationCriteria:
        is_out_of_fold = (
            run.summary.name not in self._study.scores and analysis_set.row_mask[self._split.is_train].any()
        )
        if is_out_of_fold and self._study.audit.learner != "logistic":
            return replace(criteria, standard_error_factor=_NON_LOGISTIC_STANDARD_ERROR_FACTOR)
        return criteria

    def _measure_prediction(
        self, run: ModelRun, prediction: Prediction, analysis_set: AnalysisSet, criteria: EvaluationCriteria
    ) -> DisaggregatedMetrics:
        if analysis_set in self.analysis_sets.periods.values():  # a period is measured once, so it is not cached
            groups = self.analysis_sets.grouping.build_groups(analysis_set)
        else:
            groups = self.get_groups(analysis_set)
        return compute_disaggregated_metrics(prediction, run.summary.threshold, groups, criteria)

    def _assemble_cohort_prediction(self, run: ModelRun, out_of_fold: Prediction | None) -> Prediction:
        """Return a prediction for every labelled stay: a score's values, or out-of-fold and test predictions."""
        if run.full_cohort:
            return run.full_cohort
        split = self._split
        y_pred, risk = np.zeros(len(split.is_test), dtype=bool), np.full(len(split.is_test), np.nan)
        for row_mask, prediction in ((split.is_train, out_of_fold), (split.is_test, run.test)):
            assert prediction is not None
            y_pred[row_mask], risk[row_mask] = prediction.y_pred, prediction.risk
        return Prediction(y_pred, risk)


@dataclass(frozen=True, repr=False)
class AuditedModel:
    """The audited model's evaluation, which precedes fitting the mitigations. `evaluate_models` continues from it."""

    evaluator: ModelEvaluator
    evaluation: ModelEvaluation
    cohort: Cohort
    study: Study

    @classmethod
    def from_run(
        cls,
        study: Study,
        cohort: Cohort,
        split: Split,
        analysis_sets: AnalysisSets,
        run: ModelRun,
        out_of_fold: Prediction | None,
    ) -> Self:
        evaluator = ModelEvaluator(study, split, analysis_sets, run)
        return cls(evaluator, evaluator.evaluate_model(run, out_of_fold), cohort, study)

    @cached_property
    def subgroups(self) -> list[ExactSubgroup]:
        predictions = self.evaluation.cumulative_metrics.overall.predictions
        return find_miscalibrated_subgroups(predictions, self.cohort, self.evaluator.analysis_sets, self.study)

    @cached_property
    def site_calibration(self) -> SiteCalibration | None:
        if not self.study.cohort.site:
            return None
        criteria, predictions = self.evaluator.criteria, self.evaluation.cumulative_metrics.overall.predictions
        return compute_site_calibration(
            predictions, self.evaluator.analysis_sets, criteria.tolerances["observed_expected_ratio"], criteria.alpha
        )

    @cached_property
    def site_gaps(self) -> SiteGaps | None:
        if self.site_calibration is None:
            return None
        return estimate_site_gaps(self.evaluation.gate, self.evaluator.analysis_sets, self.site_calibration, self.study)


def _compute_threshold_odds(audited: ModelRun) -> float:
    """Return the odds of the audited model's threshold: the cost of a false positive, in true positives."""
    assert audited.test is not None
    assert audited.summary.threshold is not None
    threshold = float(np.clip(audited.test.to_probability(audited.summary.threshold), 1e-6, 1 - 1e-6))
    return threshold / (1 - threshold)
