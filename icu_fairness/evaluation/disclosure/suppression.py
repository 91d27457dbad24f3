"""Apply disclosure control to every table of an exact evaluation: suppress small cells, and round the rest.

policy.py has the rules for groups. This module adds those for the curves, whose points define further cells.
"""

import numpy as np

from icu_fairness.evaluation.analysis_sets import AnalysisSets
from icu_fairness.evaluation.curves import CalibrationBin, DecisionCurve, GroupCalibration, ThresholdSweep
from icu_fairness.evaluation.diagnostics.attribution import ExactAttribution
from icu_fairness.evaluation.diagnostics.subgroup_search import ExactSubgroup
from icu_fairness.evaluation.disclosure.cohort_counts import (
    suppress_small_attrition_counts,
    suppress_small_cells_in_profile,
    suppress_small_cohort_counts,
)
from icu_fairness.evaluation.disclosure.policy import TWO_DECIMALS_DENOMINATOR, DisclosurePolicy, ResultFields
from icu_fairness.evaluation.disclosure.sites import suppress_small_cells_in_sites
from icu_fairness.evaluation.evaluate import ExactEvaluation, ExactMonitoring
from icu_fairness.evaluation.exact_results import ExactGroup
from icu_fairness.evaluation.result_metadata import build_audit_settings, build_metric_definitions
from icu_fairness.stats.leverage import build_membership_matrix, compute_regression_weights, select_publishable_sets
from icu_fairness.study import Study
from icu_fairness.types.arrays import BoolArray
from icu_fairness.types.result import (
    AttributeGate,
    CalibrationPoint,
    DecisionPoint,
    Findings,
    GapExplanation,
    GapFactor,
    Metric,
    MetricEstimate,
    Monitoring,
    PeriodMetric,
    Recommendation,
    Subgroup,
    ThresholdPoint,
)


def apply_disclosure_control(exact: ExactEvaluation, analysis_sets: AnalysisSets, study: Study) -> Findings:
    """Return the publishable findings of `exact`, whose tables were computed on `analysis_sets`."""
    subgroup_sets = [subgroup.analysis_set for subgroup in exact.subgroups]
    policy = DisclosurePolicy.from_analysis_sets(analysis_sets.grouping, analysis_sets.published, subgroup_sets)
    gate = exact.gate
    # more_deaths / more_months is the number of events per month, which discloses the event count.
    is_month_forecast_suppressed = policy.is_small_cell(exact.decision_curve.group.event_count)
    decision_points = _suppress_small_decision_curve_steps(exact.decision_curve, policy)
    decision_thresholds = [point.threshold for point in decision_points]
    publishable_subgroups, threshold_curve = _suppress_small_cells_in_sweep(
        exact.threshold_sweep, decision_thresholds, policy
    )

    metric_rows = [row for model_metrics in exact.model_metrics for row in policy.build_metric_rows(model_metrics)]
    recent_rows = (
        policy.build_metric_rows(exact.monitoring.recent) if exact.monitoring and exact.monitoring.recent else []
    )

    gate_sides = {metrics.model: metrics.side for metrics in reversed(exact.model_metrics)}  # each model's first

    def suppress_gate_figures(attribute_gates: list[AttributeGate], model: str) -> list[AttributeGate]:
        """Omit the bound on extra errors if it rests on a group whose outcomes are suppressed."""
        suppressed_recalls = {
            (row.attribute, row.group)
            for row in metric_rows
            if (row.model, row.metric, row.withheld) == (model, "recall", True) and row.side == gate_sides[model]
        }
        published_gates = []
        for entry in attribute_gates:
            fields: ResultFields = {"more_months": None} if is_month_forecast_suppressed else {}
            if any(name == entry.attribute and group not in entry.too_small for name, group in suppressed_recalls):
                fields |= {"max_extra_misses": None, "max_extra_false_alerts": None}
            published_gates.append(entry.model_copy(update=fields))
        return published_gates

    return Findings(
        study=build_audit_settings(study, exact.references, exact.spellings, exact.threshold_odds),
        cohort=suppress_small_cohort_counts(exact.cohort.split_counts, exact.cohort.groups[0].group, policy),
        flow=suppress_small_attrition_counts(exact.attrition, policy),
        population=[suppress_small_cells_in_profile(profile, policy) for profile in exact.cohort.groups],
        notes_codes=exact.notes,
        models=exact.models,
        metrics=[row for row in metric_rows if not row.against],
        pair_gaps=[row for row in metric_rows + recent_rows if row.against],
        fix_gaps=policy.build_metric_rows(exact.fix_metrics) if exact.fix_metrics else [],
        performance=[policy.build_performance_check(check) for check in exact.performance_checks],
        gate=gate.state,
        gate_passed=gate.state == "passed",
        gates=suppress_gate_figures(gate.attribute_gates, study.audited_model_name),
        more_deaths=gate.required_sample_size.more_deaths,
        more_months=None if is_month_forecast_suppressed else gate.required_sample_size.more_months,
        recommendation=_suppress_recalibration(exact.recommendation, exact.decision_curve.group, policy),
        reviews=exact.reviews,
        comparisons=[policy.build_comparison_row(comparison) for comparison in exact.comparisons],
        scores=[
            score.model_copy(
                update={
                    "gates": suppress_gate_figures(score.gates, score.model),
                    "stays": policy.suppress_or_round_count(score.stays),
                }
            )
            for score in exact.score_reviews
        ],
        subgroups=[
            _suppress_small_cells_in_subgroup(subgroup, not is_publishable, policy)
            for subgroup, is_publishable in zip(exact.subgroups, publishable_subgroups, strict=True)
        ],
        searched_subgroups=True,
        explanations=[_suppress_small_cells_in_attribution(attribution, policy) for attribution in exact.attributions],
        site_analysis=suppress_small_cells_in_sites(exact.sites, analysis_sets, subgroup_sets, policy)
        if exact.sites
        else None,
        paper_view=[
            MetricEstimate(**row.model_dump(include=set(MetricEstimate.model_fields)))
            for model_metrics in exact.paper_threshold_metrics
            for row in policy.build_metric_rows(model_metrics)
            if row.value is not None or row.withheld
        ],
        calibration_curve=[
            point for curve in exact.calibration for point in _suppress_small_calibration_bins(curve, policy)
        ],
        decision_curve=decision_points,
        threshold_curve=threshold_curve,
        threshold_gates=exact.threshold_gates,
        monitoring=_suppress_small_cells_in_monitoring(exact.monitoring, recent_rows, study, policy)
        if exact.monitoring
        else None,
        definitions=build_metric_definitions(study),
    )


def _suppress_recalibration(exact: Recommendation, overall: ExactGroup, policy: DisclosurePolicy) -> Recommendation:
    return exact.model_copy(update={"recalibration": None}) if policy.is_suppressed(overall) else exact


def _suppress_small_calibration_bins(exact: GroupCalibration, policy: DisclosurePolicy) -> list[CalibrationPoint]:
    """Return the points of the finest binning with min_cell events per bin on average, without its suppressed bins."""

    def has_min_bin_size(bins: list[CalibrationBin]) -> bool:
        min_patient_count = min(risk_bin.group.patient_counts.total for risk_bin in bins)
        return min(exact.group.event_count / len(bins), min_patient_count) >= policy.min_cell

    def build_point(risk_bin: CalibrationBin) -> CalibrationPoint:
        fields = policy.round_estimate(risk_bin.event_rate, risk_bin.group.stay_count)
        return CalibrationPoint(
            attribute=exact.group.attribute,
            group=exact.group.name,
            mean_risk=round(risk_bin.mean_risk, 3),
            death_rate=fields["value"],
            low=fields["low"],
            high=fields["high"],
        )

    if policy.is_suppressed(exact.group):
        return []
    bins = next(filter(has_min_bin_size, (compute_bins() for compute_bins in exact.bin_factories)), [])
    return [build_point(risk_bin) for risk_bin in bins if not policy.is_suppressed(risk_bin.group)]


def _suppress_small_decision_curve_steps(exact: DecisionCurve, policy: DisclosurePolicy) -> list[DecisionPoint]:
    """Omit each point whose flagged patients, or whose difference from the previous point's, are a small cell.

    The difference between two adjacent points discloses the outcomes of the stays between their thresholds.
    """
    if policy.is_suppressed(exact.group):
        return []
    points, stay_count, event_count = [], exact.group.stay_count, exact.group.event_count
    previous_flagged_count = exact.group.patient_counts.total
    for threshold, (confusion, flagged_count) in exact.points.items():
        if policy.is_small_cell(previous_flagged_count - flagged_count) or policy.is_small_cell(flagged_count):
            continue
        odds, previous_flagged_count = threshold / (1 - threshold), flagged_count
        net_benefit = (confusion.true_positives - odds * confusion.false_positives) / stay_count
        flag_all = (event_count - odds * (stay_count - event_count)) / stay_count
        points.append(
            DecisionPoint(
                threshold=threshold,
                net_benefit=policy.round_rate(net_benefit, stay_count),
                flag_all=policy.round_rate(flag_all, stay_count),
            )
        )
    return points


def _suppress_small_cells_in_monitoring(
    exact: ExactMonitoring, recent_rows: list[Metric], study: Study, policy: DisclosurePolicy
) -> Monitoring:
    return Monitoring(
        looks=exact.schedule.look_count,
        window=list(exact.schedule.window_months.astype(str)),
        still_pending=list(exact.schedule.pending_months.astype(str)),
        recent=[row for row in recent_rows if not row.against],
        trends=[
            PeriodMetric(period=period, **row.model_dump(include=set(PeriodMetric.model_fields)))
            for period, model_metrics in exact.periods.items()
            for row in policy.build_metric_rows(model_metrics)
            if row.metric in model_metrics.metrics[0].estimates or study.get_tolerance_band(row.metric)
        ],
    )


def _suppress_small_cells_in_sweep(
    sweep: ThresholdSweep, decision_thresholds: list[float], policy: DisclosurePolicy
) -> tuple[BoolArray, list[ThresholdPoint]]:
    """Return the mask of the publishable subgroups, and the publishable points of the threshold sweep.

    Two points disclose the outcomes of the stays between their thresholds, in one group or, by subtraction, in the
    complement of other groups. So subgroups and then points are tested for differencing against what is already
    published: the groups, their flagged stays, and all flagged stays at each of `decision_thresholds`.
    """
    published_groups = [
        (group, cell_mask)
        for group, cell_mask in sweep.group_masks
        if not policy.is_suppressed(group, needs_outcomes=False)
    ]
    groups_by_size = sorted(published_groups, key=lambda item: -item[0].stay_count)
    # Every third threshold has priority, so that the points span the whole range even if few are publishable.
    candidates = [
        (group, threshold, cell_mask & sweep.y_pred_by_threshold[threshold])
        for start in (1, 0, 2)
        for group, cell_mask in groups_by_size
        for threshold in sweep.thresholds.get(group.attribute, [])[start::3]
        if group.stay_count
    ]
    published = [cell_mask for _, cell_mask in published_groups]
    published += [cell_mask & sweep.y_pred for _, cell_mask in published_groups]
    published += [sweep.y_pred_by_threshold[threshold] for threshold in decision_thresholds]
    is_accepted = _select_publishable_candidates(
        published, sweep.subgroup_masks + [cell_mask for _, _, cell_mask in candidates], sweep, policy.min_cell
    )
    publishable_subgroups, publishable_points = np.split(is_accepted, [len(sweep.subgroup_masks)])
    points = [
        _build_threshold_point(group, threshold, cell_mask, sweep, policy)
        for (group, threshold, cell_mask), is_publishable in zip(candidates, publishable_points, strict=True)
        if is_publishable
    ]
    return publishable_subgroups, sorted(points, key=lambda point: (point.attribute, point.group, point.threshold))


def _select_publishable_candidates(
    published: list[BoolArray], candidates: list[BoolArray], sweep: ThresholdSweep, min_patient_count: int
) -> BoolArray:
    """Return which `candidates` can be published beside `published`. Both are lists of masks over the sweep's cells."""
    if min_patient_count < 2 or not candidates:
        return np.ones(len(candidates), dtype=bool)
    patient_counts, cell_count = sweep.patient_counts, len(sweep.patient_counts)
    membership = build_membership_matrix([np.flatnonzero(mask) for mask in published + candidates], cell_count)
    group_membership = build_membership_matrix([np.flatnonzero(mask) for _, mask in sweep.group_masks], cell_count)
    regression_weights = compute_regression_weights(group_membership, patient_counts)
    is_accepted = select_publishable_sets(
        membership, patient_counts, regression_weights, min_patient_count, published_count=len(published)
    )
    return is_accepted[len(published) :]


def _build_threshold_point(
    group: ExactGroup, threshold: float, flagged_cell_mask: BoolArray, sweep: ThresholdSweep, policy: DisclosurePolicy
) -> ThresholdPoint:
    recall = None
    if group.event_count and not policy.is_suppressed(group):
        recall = policy.round_rate(
            float(sweep.event_counts[flagged_cell_mask].sum()) / group.event_count, group.event_count
        )
    flag_rate = policy.round_rate(
        float(sweep.stay_counts[flagged_cell_mask].sum()) / group.stay_count, group.stay_count
    )
    return ThresholdPoint(
        attribute=group.attribute, group=group.name, threshold=threshold, flag_rate=flag_rate, recall=recall
    )


def _suppress_small_cells_in_subgroup(
    exact: ExactSubgroup, has_differencing_risk: bool, policy: DisclosurePolicy
) -> Subgroup:
    """Return the publishable subgroup. Like a breach, it is still named if its figures are suppressed."""
    descriptions = [condition.description for condition in exact.conditions]
    subgroup = Subgroup(conditions_codes=descriptions, where=exact.sql_predicate)
    if has_differencing_risk or policy.is_suppressed(exact.group):
        return subgroup.model_copy(update={"withheld": True})
    fields = policy.build_observed_expected_fields(exact.group, exact.expected_event_count, exact.observed_expected)
    return subgroup.model_copy(update=fields)


def _suppress_small_cells_in_attribution(exact: ExactAttribution, policy: DisclosurePolicy) -> GapExplanation:
    explanation = GapExplanation(**exact.key._asdict(), side=exact.side, worse_off=exact.disadvantaged_group.name)
    if policy.is_suppressed(exact.disadvantaged_group) or policy.is_suppressed(exact.advantaged_group):
        return explanation.model_copy(update={"withheld": True})
    if exact.unexplained_share is None:
        return explanation
    factors = []
    for factor in exact.factors:
        share = policy.round_estimate(factor.share, TWO_DECIMALS_DENOMINATOR)
        factors.append(
            GapFactor(**factor.term._asdict(), description_code=factor.description, share=share.pop("value"), **share)
        )
    unexplained = policy.round_estimate(exact.unexplained_share, TWO_DECIMALS_DENOMINATOR)
    return explanation.model_copy(update={"remains": unexplained.pop("value"), "factors": factors, **unexplained})
