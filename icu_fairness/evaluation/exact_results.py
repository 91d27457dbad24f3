"""Exact aggregate results. They hold no patient-level rows, but must pass disclosure control before publication."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Self

from icu_fairness.evaluation.disparities import DisaggregatedMetrics, DisparityTest, GroupMetrics
from icu_fairness.evaluation.gate.attribute_decision import GapStatus
from icu_fairness.evaluation.gate.performance import PerformanceTest, WindowMetrics
from icu_fairness.evaluation.group_predictions import ConfusionMatrix, GroupPredictions
from icu_fairness.evaluation.groups import Group, PatientCounts
from icu_fairness.evaluation.metrics import Estimates, GapDefinition
from icu_fairness.evaluation.selection.comparison import PAIRED_EFFECTS, RECALL, PairedEffect, match_alert_count
from icu_fairness.stats.intervals import Estimate
from icu_fairness.types.result import ALL, GapCause, GapKey, GateState, PerformanceCheck, Side, Verdict


@dataclass(frozen=True, repr=False)
class ExactGroup:
    """A group's identity and counts, from which the disclosure policy decides whether to suppress it."""

    analysis_set_name: str
    attribute: str
    name: str
    reference: str | None
    patient_counts: PatientCounts
    stay_count: int
    event_count: int

    @classmethod
    def from_group(cls, group: Group) -> Self:
        stay_count, event_count = len(group.row_indices), int(group.y_true.sum())
        return cls(
            group.analysis_set_name,
            group.attribute,
            group.name,
            group.reference,
            group.patient_counts,
            stay_count,
            event_count,
        )


@dataclass(frozen=True, repr=False, eq=False)
class ExactGroupMetrics:
    """The metrics of one model in one group."""

    group: ExactGroup
    confusion: ConfusionMatrix
    estimates: Estimates
    scored_group: ExactGroup | None = None  # for score coverage: the stays of `group` that have the score, if any

    @property
    def disclosed_groups(self) -> list[ExactGroup]:
        """The groups whose counts follow from these metrics."""
        return [self.group, *filter(None, [self.scored_group])]

    @classmethod
    def from_group_metrics(
        cls,
        group_metrics: GroupMetrics,
        metric_names: Collection[str] | None = None,
        scored_metrics: DisaggregatedMetrics | None = None,
    ) -> Self:
        """`scored_metrics` is given if `group_metrics` is the score coverage of a larger set of stays."""
        group = group_metrics.group
        scored = scored_metrics and scored_metrics.by_group.get((group.attribute, group.name))
        scored_group = ExactGroup.from_group(scored.group) if scored and len(scored.predictions) else None
        estimates = {
            name: group_metrics.estimates[name]
            for name in group_metrics.estimates
            if metric_names is None or name in metric_names
        }
        return cls(ExactGroup.from_group(group), group_metrics.predictions.confusion, estimates, scored_group)


@dataclass(frozen=True, repr=False)
class ExactGap:
    definition: GapDefinition
    group_metrics: ExactGroupMetrics
    reference_metrics: ExactGroupMetrics
    estimate: Estimate
    verdict: Verdict | None
    disadvantaged_group: str | None
    additional_events_needed: int | None
    gate_state: GateState | None
    calibrated_gap: Estimate | None
    equal_score_gap: Estimate | None
    cause: GapCause | None
    overpredicted_group: str | None
    against: str | None


@dataclass(frozen=True, repr=False)
class ExactModelMetrics:
    """One model's metrics and gaps on one analysis set."""

    model: str
    side: Side
    metrics: list[ExactGroupMetrics]
    gaps: list[ExactGap]

    @classmethod
    def from_disaggregated_metrics(
        cls,
        disaggregated: DisaggregatedMetrics,
        model: str,
        side: Side,
        gap_statuses: Mapping[GapKey, GapStatus] | None = None,
        metric_names: Collection[str] | None = None,
        scored_metrics: DisaggregatedMetrics | None = None,
    ) -> Self:
        """Compute the metrics in `metric_names`, or all of them, and every gap against a reference group.

        `gap_statuses` is given only for the metrics that decide the gate. It adds the gaps between other groups.
        """
        to_exact_metrics = cache(
            partial(ExactGroupMetrics.from_group_metrics, metric_names=metric_names, scored_metrics=scored_metrics)
        )

        def to_exact_gap(disparity_test: DisparityTest) -> ExactGap:
            status = gap_statuses.get(disparity_test.key) if gap_statuses else None
            gate_test = status.decision.disparity_test if status else disparity_test
            return ExactGap(
                definition=disparity_test.gap,
                group_metrics=to_exact_metrics(disparity_test.group_metrics),
                reference_metrics=to_exact_metrics(disparity_test.reference_metrics),
                estimate=disparity_test.estimate,
                verdict=disparity_test.verdict,
                disadvantaged_group=(
                    gate_test if status and status.blocking_state else disparity_test
                ).disadvantaged_group,
                additional_events_needed=disparity_test.additional_events_needed,
                gate_state=status.state if status else None,
                calibrated_gap=status.decision.calibrated_gap if status else None,
                equal_score_gap=gate_test.estimate if gate_test.is_at_equal_score else None,
                cause=status.decision.cause if status else None,
                overpredicted_group=status.decision.overpredicted_group
                if status and status.blocking_state == "failed"
                else None,
                against=disparity_test.key.against,
            )

        groups = [to_exact_metrics(group_metrics) for group_metrics in disaggregated.by_group.values()]
        gap_names = [gap.name for gap in disaggregated.gaps]
        pair_tests = [
            replace(status.decision.disparity_test, is_at_equal_score=False)
            for key, status in (gap_statuses or {}).items()
            if key.against and key.metric in gap_names
        ]
        return cls(model, side, groups, [to_exact_gap(test) for test in (*disaggregated.disparity_tests, *pair_tests)])

    @classmethod
    def from_window(
        cls, window: WindowMetrics, model: str, side: Side, gap_statuses: Mapping[GapKey, GapStatus]
    ) -> Self:
        """Return the metrics that decide the gate, followed by the score coverage."""
        exact = cls.from_disaggregated_metrics(window.scored, model, side, gap_statuses)
        if window.coverage is None:
            return exact
        coverage = cls.from_disaggregated_metrics(
            window.coverage, model, side, gap_statuses, scored_metrics=window.scored
        )
        return cls(model, side, exact.metrics + coverage.metrics, exact.gaps + coverage.gaps)


@dataclass(frozen=True, repr=False)
class ExactPerformanceCheck:
    check: PerformanceCheck  # without its figures
    estimate: Estimate
    groups: list[ExactGroup]  # the stays that `estimate` rests on

    @classmethod
    def from_test(cls, test: PerformanceTest) -> Self:
        min_value, max_value = (limit if math.isfinite(limit) else None for limit in test.limits)
        check = PerformanceCheck(
            name=test.name,
            is_recent=test.is_recent,
            min_value=min_value,
            max_value=max_value,
            verdict=test.verdict,
            gate=test.state,
            is_outdated=test.is_outdated,
        )
        return cls(check, test.estimate, [ExactGroup.from_group(metrics.group) for metrics in test.groups])


@dataclass(frozen=True, repr=False)
class ExactChange:
    """The paired difference between a model and the audited model in one group."""

    group: ExactGroup
    effect: PairedEffect
    estimate: Estimate

    @classmethod
    def from_predictions(cls, effect: PairedEffect, before: GroupPredictions, after: GroupPredictions) -> Self:
        return cls(ExactGroup.from_group(before.group), effect, effect.estimate_change(before, after))


@dataclass(frozen=True, repr=False)
class ExactComparison:
    model: str
    is_at_equal_load: bool
    change: ExactChange
    reference_change: ExactChange | None = None  # set if the metric is a gap: `change` minus `reference_change`

    @property
    def metric(self) -> str:
        name = self.change.effect.name
        return f"{name}_gap" if self.reference_change else name


def iter_paired_comparisons(
    model_name: str, before: DisaggregatedMetrics, after: DisaggregatedMetrics, attributes: tuple[str, ...]
) -> Iterator[ExactComparison]:
    """Yield the paired differences of `after`, the model `model_name`, from `before`, the audited model.

    Each group of `attributes` is compared twice: at the audited model's own threshold, and at equal alert load, where
    that threshold is moved to flag as many stays as `after` does. The change in each recall gap follows.
    """
    alert_count = int(after.by_group[ALL, ALL].predictions.y_pred.sum())
    equal_load_prediction = match_alert_count(before.by_group[ALL, ALL].predictions.prediction, alert_count)

    def estimate_recall_change(attribute: str, group: str) -> ExactChange:
        key = attribute, group
        return ExactChange.from_predictions(RECALL, before.by_group[key].predictions, after.by_group[key].predictions)

    for (attribute, group), group_metrics in before.by_group.items():
        if attribute not in attributes:
            continue
        audited, candidate = group_metrics.predictions, after.by_group[attribute, group].predictions
        audited_at_equal_load = replace(audited, prediction=equal_load_prediction)
        for is_at_equal_load, comparator in ((False, audited), (True, audited_at_equal_load)):
            for effect in PAIRED_EFFECTS:
                change = ExactChange.from_predictions(effect, comparator, candidate)
                yield ExactComparison(model_name, is_at_equal_load, change)
        reference = audited.group.reference
        if reference is not None and reference != group:
            changes = estimate_recall_change(attribute, group), estimate_recall_change(attribute, reference)
            yield ExactComparison(model_name, False, *changes)
