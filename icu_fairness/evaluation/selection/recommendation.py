"""Turn the gate's state into advice: keep, recalibrate, too_early, adopt (a mitigation) or do_not_rely."""

from collections.abc import Callable
from dataclasses import replace

from icu_fairness.evaluation.disparities import DisaggregatedMetrics
from icu_fairness.evaluation.gate.gap_decision import select_reported_failures
from icu_fairness.evaluation.gate.overall_decision import GateDecision
from icu_fairness.evaluation.model_evaluation import AuditedModel, ModelEvaluation
from icu_fairness.evaluation.selection.comparison import (
    PairedComparison,
    build_group_messages,
    build_method_review,
    list_harmed_groups,
)
from icu_fairness.evaluation.selection.method_selection import MIN_GAP_REDUCTION, MethodSelection, select_method
from icu_fairness.evaluation.selection.targets import FailedGaps
from icu_fairness.stats.calibration import compute_log_odds
from icu_fairness.study import Study
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.result import (
    ALL,
    COVERAGE_CHECKS,
    MitigationReview,
    ModelSummary,
    Recalibration,
    Recommendation,
)

_RECALIBRATION_DECIMALS = 4


def build_recommendation(
    study: Study,
    model: AuditedModel,
    methods: list[ModelSummary],
    measure_on_training_set: Callable[[str], DisaggregatedMetrics | Message],
    test_metrics: dict[str, DisaggregatedMetrics],
    decide_method_gate: Callable[[str], GateDecision | None],
) -> tuple[Recommendation, list[MitigationReview]]:
    """Return the recommendation, and a review of each of `methods`.

    `measure_on_training_set` returns a model's out-of-fold metrics, or the reason why it has none. `decide_method_gate`
    returns a method's own gate, or None if it predicts no risks. Both are expensive, so they are called only if a gap
    fails the gate.
    """
    gate = model.evaluation.gate
    test_comparisons = {
        method.name: PairedComparison(test_metrics[study.audited_model_name], test_metrics[method.name], study)
        for method in methods
    }
    rejection_reasons = dict.fromkeys(
        test_comparisons, make_message(Code.NOT_NEEDED, attribute=study.mitigated_attribute)
    )
    has_data_fault = any(entry.faults_codes or entry.has_doubtful_outcomes for entry in gate.attribute_gates)
    if gate.state != "failed" and gate.is_miscalibrated and not has_data_fault:
        recommendation = Recommendation(
            advice="recalibrate",
            model=study.audited_model_name,
            reason_code=make_message(Code.RECALIBRATE),
            recalibration=_fit_recalibration(model.evaluation),
        )
    elif gate.state == "passed":
        recommendation = Recommendation(
            advice="keep", model=study.audited_model_name, reason_code=make_message(Code.KEEP_USING)
        )
    elif gate.state == "undecided":
        recommendation = Recommendation(
            advice="too_early", model=study.audited_model_name, reason_code=make_message(Code.TOO_EARLY)
        )
    elif cause := _find_unfixable_cause(gate):
        recommendation = _build_unfixable_recommendation(study, gate, cause)
        rejection_reasons = dict.fromkeys(test_comparisons, cause)
    else:
        failed_gaps = FailedGaps.from_audited_model(model)
        selection = select_method(
            study, failed_gaps, methods, measure_on_training_set, test_comparisons, decide_method_gate
        )
        method_gate = decide_method_gate(selection.model) if selection.model else None
        recommendation = _build_failed_gate_recommendation(study, gate, selection, test_comparisons, method_gate)
        rejection_reasons |= selection.rejection_reasons
        if selection.model:
            del rejection_reasons[selection.model]
    reviews = [
        build_method_review(method, test_comparisons[method.name], rejection_reasons.get(method.name))
        for method in methods
    ]
    return recommendation, reviews


def _fit_recalibration(evaluation: ModelEvaluation) -> Recalibration | None:
    """Return the logistic recalibration over all stays. None if it would not help, or would reverse the ranking."""
    windows = {test.is_recent for test in evaluation.gate.performance_tests if test.is_miscalibration}
    curve = evaluation.cumulative_metrics.overall.predictions.scores.calibration_curve
    intercept, slope = (round(value, _RECALIBRATION_DECIMALS) for value in (curve.intercept, curve.slope))
    if windows == {True} or slope <= 0:
        return None
    curve = replace(curve, intercept=intercept, slope=slope)
    threshold = float(curve.predict_risk(compute_log_odds(evaluation.gate_evaluator.threshold)))
    return Recalibration(intercept=intercept, slope=slope, threshold=threshold)


def _find_unfixable_cause(gate: GateDecision) -> Message | None:
    """Return why no mitigation can make the failed `gate` pass, or None if one might."""
    if gate.failed_checks - COVERAGE_CHECKS:
        return make_message(Code.NO_FIX_FOR_PERFORMANCE)
    if gate.failed_checks or any(decision.disparity_test.gap.is_about_coverage for decision in gate.failures):
        return make_message(Code.NO_FIX_FOR_MISSING_SCORES)
    return None


def _is_mitigated_attribute_failed(gate: GateDecision, study: Study) -> bool:
    return any(decision.disparity_test.key.attribute == study.mitigated_attribute for decision in gate.failures)


def _build_unfixable_recommendation(study: Study, gate: GateDecision, cause: Message) -> Recommendation:
    groups = list_harmed_groups(gate.failures)
    is_everyone_harmed = cause.code == Code.NO_FIX_FOR_PERFORMANCE or not groups
    harmed_groups = build_group_messages([(ALL, ALL), *groups] if is_everyone_harmed else groups)
    return Recommendation(
        advice="do_not_rely",
        model=study.audited_model_name,
        reason_code=make_message(Code.DO_NOT_RELY, groups=harmed_groups, cause=cause),
        harmed_codes=harmed_groups,
        prompted=_is_mitigated_attribute_failed(gate, study),
    )


def _build_failed_gate_recommendation(
    study: Study,
    gate: GateDecision,
    selection: MethodSelection,
    test_comparisons: dict[str, PairedComparison],
    method_gate: GateDecision | None,
) -> Recommendation:
    is_mitigated_attribute_failed = _is_mitigated_attribute_failed(gate, study)
    harmed_keys = list_harmed_groups(gate.failures)
    harmed_groups = build_group_messages(harmed_keys)
    training_comparison = selection.training_comparison
    if selection.model is None or training_comparison is None:
        reason = make_message(Code.DO_NOT_RELY, groups=harmed_groups, cause=selection.reason)
        return Recommendation(
            advice="do_not_rely",
            model=study.audited_model_name,
            reason_code=reason,
            harmed_codes=harmed_groups,
            prompted=is_mitigated_attribute_failed,
        )
    remaining_failures = [
        decision
        for decision in select_reported_failures(gate.failures)
        if min(training_comparison.compute_gap_reductions([decision.disparity_test.key]), default=1) < MIN_GAP_REDUCTION
    ]
    if method_gate:  # a gap that the method hardly reduces can still pass, if it is now explained by the calibrated gap
        passed_keys = {key for key, status in method_gate.cumulative_statuses.items() if status.state == "passed"}
        passed_keys -= {decision.disparity_test.key for decision in method_gate.failures}
        if method_gate.state == "passed":  # a gap between other groups has a status only while it blocks the gate
            passed_keys |= {item.disparity_test.key for item in remaining_failures if item.disparity_test.key.against}
        remaining_failures = [item for item in remaining_failures if item.disparity_test.key not in passed_keys]
    possibly_harmed = dict.fromkeys(
        training_comparison.possibly_harmed_groups + test_comparisons[selection.model].possibly_harmed_groups
    )
    # List the currently harmed groups first. The report names only the first few, and a reader would assume that an
    # omitted one is certain to benefit.
    harm_not_excluded = sorted(possibly_harmed, key=lambda group: group not in harmed_keys)
    return Recommendation(
        advice="adopt",
        model=selection.model,
        reason_code=selection.reason,
        harmed_codes=harmed_groups,
        still_harmed_codes=build_group_messages(list_harmed_groups(remaining_failures)),
        harm_not_excluded_codes=build_group_messages(harm_not_excluded),
        prompted=is_mitigated_attribute_failed,
        gate_with_fix=method_gate.state if method_gate else None,
        gates_with_fix=method_gate.build_summary().states if method_gate else {},
        group_blind_model=selection.group_blind_model,
    )
