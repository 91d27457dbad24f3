"""Compute the exact results of every model. Disclosure control is a later pass over `ExactEvaluation`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from icu_fairness.evaluation.analysis_sets import AnalysisSet, AnalysisSets
from icu_fairness.evaluation.cohort_profile import CohortProfile, profile_cohort
from icu_fairness.evaluation.curves import (
    DecisionCurve,
    GroupCalibration,
    ThresholdSweep,
    compute_decision_curve,
    compute_group_calibration,
    compute_threshold_sweep,
)
from icu_fairness.evaluation.diagnostics.attribution import ExactAttribution, explain_failed_gaps
from icu_fairness.evaluation.diagnostics.site_calibration import SiteCalibration
from icu_fairness.evaluation.diagnostics.site_gaps import SiteGaps
from icu_fairness.evaluation.diagnostics.subgroup_search import ExactSubgroup
from icu_fairness.evaluation.disparities import DisaggregatedMetrics, EvaluationCriteria, compute_disaggregated_metrics
from icu_fairness.evaluation.exact_results import (
    ExactComparison,
    ExactModelMetrics,
    ExactPerformanceCheck,
    iter_paired_comparisons,
)
from icu_fairness.evaluation.gate.alpha_spending import AlphaSpendingSchedule
from icu_fairness.evaluation.gate.overall_decision import GateDecision
from icu_fairness.evaluation.gate.overdue_outcomes import OVERDUE_DAYS, OutcomeScenario
from icu_fairness.evaluation.groups import Group
from icu_fairness.evaluation.model_evaluation import AuditedModel, ModelEvaluation
from icu_fairness.evaluation.selection.comparison import build_group_messages
from icu_fairness.evaluation.selection.recommendation import build_recommendation
from icu_fairness.evaluation.selection.score_comparison import compare_scores
from icu_fairness.study import Study
from icu_fairness.types.arrays import BoolArray
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.patient_data import Cohort, ModelRun, Prediction, Split
from icu_fairness.types.result import (
    ALL,
    Attrition,
    MitigationReview,
    ModelSummary,
    Recommendation,
    ScoreReview,
    Side,
    ThresholdGate,
)

_TREND_METRIC_NAMES = ("stays", "deaths", "recall")

OutOfFoldPredictor = Callable[[str], Prediction | Message]
"""Maps a model's name to its out-of-fold prediction for the training set, or to the reason why it has none."""


@dataclass(frozen=True, repr=False)
class ExactMonitoring:
    schedule: AlphaSpendingSchedule
    recent: ExactModelMetrics | None  # None if the study period is no longer than the window
    periods: dict[str, ExactModelMetrics]


@dataclass(frozen=True, repr=False)
class ExactSites:
    column: str
    site_count: int
    calibration: SiteCalibration
    gaps: SiteGaps


@dataclass(frozen=True, repr=False)
class ExactEvaluation:
    """All of an audit's results, before disclosure control."""

    cohort: CohortProfile
    attrition: Attrition
    notes: list[Message]
    references: dict[str, str]
    spellings: dict[str, dict[str, str]]
    models: list[ModelSummary]
    threshold_odds: float
    model_metrics: list[ExactModelMetrics]
    monitoring: ExactMonitoring | None
    gate: GateDecision
    performance_checks: list[ExactPerformanceCheck]
    threshold_gates: list[ThresholdGate]
    recommendation: Recommendation
    fix_metrics: ExactModelMetrics | None  # of the recommended method, on the stays that decide its own gate
    reviews: list[MitigationReview]
    comparisons: list[ExactComparison]
    score_reviews: list[ScoreReview]
    subgroups: list[ExactSubgroup]
    attributions: list[ExactAttribution]
    sites: ExactSites | None
    paper_threshold_metrics: list[ExactModelMetrics]
    calibration: list[GroupCalibration]
    decision_curve: DecisionCurve
    threshold_sweep: ThresholdSweep


def evaluate_models(
    study: Study,
    cohort: Cohort,
    split: Split,
    model: AuditedModel,
    runs: list[ModelRun],
    predict_out_of_fold: OutOfFoldPredictor,
) -> ExactEvaluation:
    """Evaluate the audited `model` and the other `runs`, select a mitigation, and run the diagnostics."""
    evaluator, evaluation, audited_name = model.evaluator, model.evaluation, study.audited_model_name
    analysis_sets, criteria, gate = evaluator.analysis_sets, evaluator.criteria, evaluation.gate
    cumulative_metrics = evaluation.cumulative_metrics
    successful_runs = {run.summary.name: run for run in runs if run.summary.status == "ok"}
    fitted_names = [name for name in successful_runs if name not in study.scores]
    methods = [successful_runs[name].summary for name in fitted_names if name != audited_name]
    test_sets = dict.fromkeys(fitted_names, analysis_sets.test) | (analysis_sets.scores_on_test if methods else {})
    is_gated_on_test_set = analysis_sets.audited is analysis_sets.test
    test_metrics = {
        name: cumulative_metrics
        if name == audited_name and is_gated_on_test_set
        else evaluator.measure_on_test_set(successful_runs[name], analysis_set)
        for name, analysis_set in test_sets.items()
    }
    score_comparison = compare_scores(model, [successful_runs[name] for name in study.scores], study)
    cohort_metrics = dict(score_comparison.metrics_by_score)
    if not is_gated_on_test_set:
        cohort_metrics[audited_name] = cumulative_metrics

    def measure_on_training_set(name: str) -> DisaggregatedMetrics | Message:
        out_of_fold = predict_out_of_fold(name)
        if isinstance(out_of_fold, Message):
            return out_of_fold
        return evaluator.measure_on_training_set(successful_runs[name], out_of_fold)

    @cache
    def evaluate_method(name: str) -> ModelEvaluation | None:
        out_of_fold = predict_out_of_fold(name)
        if isinstance(out_of_fold, Message) or out_of_fold.risk is None:
            return None
        return evaluator.evaluate_model(successful_runs[name], out_of_fold)

    def decide_method_gate(name: str) -> GateDecision | None:
        return fix.gate if (fix := evaluate_method(name)) else None

    def to_exact_metrics(metrics: DisaggregatedMetrics, name: str, side: Side) -> ExactModelMetrics:
        if metrics is cumulative_metrics:
            return ExactModelMetrics.from_window(
                evaluation.gate_evaluator.cumulative, name, side, gate.cumulative_statuses
            )
        return ExactModelMetrics.from_disaggregated_metrics(metrics, name, side)

    recommendation, reviews = build_recommendation(
        study, model, methods, measure_on_training_set, test_metrics, decide_method_gate
    )
    fix = evaluate_method(recommendation.model) if recommendation.advice == "adopt" else None
    metrics_by_side: dict[Side, dict[str, DisaggregatedMetrics]] = {"all": cohort_metrics, "test": test_metrics}
    attributes = (ALL, *study.groups)
    profile = profile_cohort(cohort, split, analysis_sets, evaluator.get_groups(analysis_sets.cohort), study)
    overall_predictions = cumulative_metrics.by_group[ALL, ALL].predictions
    subgroups = model.subgroups
    method_comparisons = [
        comparison
        for method in methods
        for comparison in iter_paired_comparisons(
            method.name, test_metrics[audited_name], test_metrics[method.name], attributes
        )
    ]
    return ExactEvaluation(
        cohort=profile,
        attrition=cohort.attrition,
        notes=[*_build_overdue_notes(evaluation.gate_evaluator.scenarios), *cohort.notes, *profile.notes],
        references=analysis_sets.grouping.references,
        spellings=cohort.spellings,
        models=[run.summary for run in runs],
        threshold_odds=criteria.threshold_odds,
        model_metrics=[
            to_exact_metrics(metrics_by_model[name], name, side)
            for name in successful_runs
            for side, metrics_by_model in metrics_by_side.items()
            if name in metrics_by_model
        ],
        monitoring=_evaluate_monitoring(model, successful_runs[audited_name]) if study.cohort.date else None,
        gate=gate,
        performance_checks=[ExactPerformanceCheck.from_test(test) for test in gate.performance_tests],
        threshold_gates=_decide_threshold_gates(evaluation),
        recommendation=recommendation,
        fix_metrics=_select_fix_gaps(fix, recommendation.model, analysis_sets) if fix else None,
        reviews=reviews,
        comparisons=method_comparisons + score_comparison.comparisons,
        score_reviews=score_comparison.reviews,
        subgroups=subgroups,
        attributions=list(explain_failed_gaps(evaluation, cohort, analysis_sets, study)),
        sites=_evaluate_sites(model),
        paper_threshold_metrics=[
            _evaluate_at_paper_threshold(
                name,
                run.paper_y_pred[analysis_sets.test.row_mask[split.is_test]],
                evaluator.get_groups(analysis_sets.test),
                criteria,
                study,
            )
            for name, run in successful_runs.items()
            if run.paper_y_pred is not None
        ],
        calibration=[
            compute_group_calibration(group_metrics.predictions)
            for (attribute, _), group_metrics in cumulative_metrics.by_group.items()
            if attribute in attributes
        ],
        decision_curve=compute_decision_curve(overall_predictions),
        threshold_sweep=compute_threshold_sweep(
            cumulative_metrics, attributes, [subgroup.row_mask for subgroup in subgroups]
        ),
    )


def _select_fix_gaps(fix: ModelEvaluation, name: str, analysis_sets: AnalysisSets) -> ExactModelMetrics:
    """Return the gaps of `fix` over the whole period, without their groups' other metrics."""
    side: Side = "test" if analysis_sets.fitted_gate.scored is analysis_sets.test else "all"
    return ExactModelMetrics.from_disaggregated_metrics(
        fix.cumulative_metrics, name, side, fix.gate.cumulative_statuses, metric_names=()
    )


def _evaluate_sites(model: AuditedModel) -> ExactSites | None:
    if not (model.study.cohort.site and model.site_calibration and model.site_gaps):
        return None
    return ExactSites(model.study.cohort.site, model.cohort.site_count, model.site_calibration, model.site_gaps)


def _build_overdue_notes(scenarios: list[OutcomeScenario]) -> list[Message]:
    """Name the groups whose overdue stays could matter. All stays are named only if no group is."""
    groups = list(dict.fromkeys(group for scenario in scenarios for group in scenario.affected_groups))
    named_groups = build_group_messages([group for group in groups if group != (ALL, ALL)] or groups)
    return [make_message(Code.OUTCOMES_OVERDUE, groups=named_groups, days=OVERDUE_DAYS)] if groups else []


def _decide_threshold_gates(evaluation: ModelEvaluation) -> list[ThresholdGate]:
    """Return the gate at the model's own threshold and at its neighbours, in ascending order."""
    evaluator = evaluation.gate_evaluator

    def build_entry(threshold: float) -> ThresholdGate:
        gate = evaluation.gate if threshold == evaluator.threshold else evaluator.decide_gate(threshold)
        return ThresholdGate(threshold=threshold, gate=gate.state, gates=gate.build_summary().states)

    return [
        build_entry(threshold) for threshold in sorted([evaluator.threshold, *evaluator.list_neighbouring_thresholds()])
    ]


def _evaluate_monitoring(model: AuditedModel, run: ModelRun) -> ExactMonitoring:
    """Return the audited model's metrics in the recent window, and its descriptive metrics by period."""
    evaluation, analysis_sets, name = model.evaluation, model.evaluator.analysis_sets, run.summary.name
    criteria = EvaluationCriteria.create_without_tolerances(model.study.audit.intervention)
    metric_names = _TREND_METRIC_NAMES + (("false_positive_rate",) if model.study.audit.is_punitive else ())

    def measure_period(analysis_set: AnalysisSet) -> ExactModelMetrics:
        metrics = model.evaluator.measure_on_cohort(run, evaluation.prediction, analysis_set, criteria)
        return ExactModelMetrics.from_disaggregated_metrics(metrics, name, "recent", metric_names=metric_names)

    recent = None
    if window := evaluation.gate_evaluator.recent:
        recent = ExactModelMetrics.from_window(window.metrics, name, "recent", evaluation.gate.recent_statuses)
    periods = {period: measure_period(analysis_set) for period, analysis_set in analysis_sets.periods.items()}
    return ExactMonitoring(analysis_sets.schedule, recent, periods)


def _evaluate_at_paper_threshold(
    name: str, y_pred: BoolArray, groups: list[Group], criteria: EvaluationCriteria, study: Study
) -> ExactModelMetrics:
    """Return the metrics of `y_pred`, the test-set flags at the paper's threshold, by the mitigated attribute."""
    reported_groups = [group for group in groups if group.attribute in (ALL, study.mitigated_attribute)]
    metrics = compute_disaggregated_metrics(Prediction(y_pred, None), None, reported_groups, criteria)
    return ExactModelMetrics.from_disaggregated_metrics(metrics, name, "test")
