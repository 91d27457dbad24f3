"""The rules of disclosure control: small cell suppression and rounding.

A small cell is a count from 1 to min_cell - 1. `DisclosurePolicy.is_suppressed` decides whether a group's figures are
suppressed, which the report and latest.json call "withheld". Other counts are rounded to `COUNT_ROUNDING_BASE`.

Rates are rounded to a step of at most one stay, so a reader can recover the counts behind them. The protection is
therefore suppression: no published group, and no sum or difference of such groups, has fewer than min_cell patients.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from icu_fairness.evaluation.analysis_sets import AnalysisSet, CohortGrouping
from icu_fairness.evaluation.disclosure.differencing import PublishedGroupKey, find_differencing_risks
from icu_fairness.evaluation.exact_results import (
    ExactComparison,
    ExactGap,
    ExactGroup,
    ExactGroupMetrics,
    ExactModelMetrics,
    ExactPerformanceCheck,
)
from icu_fairness.evaluation.metrics import METRICS, SCORE_COVERAGE, GapDefinition, MetricDefinition
from icu_fairness.stats.intervals import Estimate, estimate_difference
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.result import Count, Metric, ModelDifference, PerformanceCheck

COUNT_ROUNDING_BASE = 5
TWO_DECIMALS_DENOMINATOR = 100  # makes `round_estimate` keep two decimals
ResultFields = dict[str, Any]
_SUPPRESSED_FIELDS: ResultFields = {"withheld": True}


@dataclass(frozen=True)
class DisclosurePolicy:
    """Converts exact figures to publishable ones, by suppressing small cells and rounding."""

    min_cell: int  # the suppression threshold, in patients; 0 disables suppression and rounding
    differencing_risks: frozenset[PublishedGroupKey] = frozenset()  # the groups under secondary suppression

    @classmethod
    def from_analysis_sets(
        cls, grouping: CohortGrouping, published: list[AnalysisSet], subgroups: Sequence[AnalysisSet] = ()
    ) -> Self:
        """Build the policy for figures that are published together, on the sets `published` and `subgroups`."""
        return cls(grouping.min_patient_count, find_differencing_risks(grouping, published, subgroups))

    def is_small_cell(self, count: float) -> bool:
        return 0 < count < self.min_cell

    def is_suppressed(self, group: ExactGroup, needs_outcomes: bool = True) -> bool:
        """Return whether a figure of `group` must be suppressed.

        Every figure is, if the group has fewer than `min_cell` patients or a differencing risk. A figure that
        `needs_outcomes` also is, if the patients with the event, or those without, are a small cell.
        """
        if group.patient_counts.total < self.min_cell or self._has_differencing_risk(group):
            return True
        return needs_outcomes and any(map(self.is_small_cell, group.patient_counts))

    def suppress_or_round_count(self, count: int | None) -> Count:
        """Return None for a small cell, and otherwise the rounded `count`."""
        return None if count is None or self.is_small_cell(count) else self.round_count(count)

    def round_count(self, count: float) -> int:
        """Round `count` to a multiple of `COUNT_ROUNDING_BASE`. A positive count is never rounded to 0."""
        if not self.min_cell or not count:
            return round(count)
        return COUNT_ROUNDING_BASE * max(math.floor(count / COUNT_ROUNDING_BASE + 0.5), 1)

    def round_rate(self, value: float, denominator: float) -> float:
        """Round `value` to the fewest decimals, and at least 2, whose step is at most 1 / `denominator`."""
        if not self.min_cell:
            return value
        return round(value, _count_decimals(denominator)) + 0.0  # adding zero turns -0.0 into 0.0

    def round_estimate(self, estimate: Estimate, denominator: float) -> ResultFields:
        """Return the fields `value`, `low` and `high`, with the 95% interval rounded outward. It suppresses nothing."""
        if not estimate.is_defined:
            return {}
        value = self.round_rate(estimate.value, denominator)
        if estimate.bounds is None:
            return {"value": value}
        low, high = estimate.compute_interval()
        if self.min_cell:
            scale = 10 ** _count_decimals(denominator)
            low, high = np.floor(low * scale + 1e-9) / scale + 0.0, np.ceil(high * scale - 1e-9) / scale + 0.0
        return {"value": value, "low": low, "high": high if math.isfinite(high) else None}

    def build_observed_expected_fields(self, group: ExactGroup, expected_count: float, ratio: Estimate) -> ResultFields:
        """Return the rounded counts and ratio of a subgroup or a site. It suppresses nothing."""
        ratio_fields = self.round_estimate(ratio, TWO_DECIMALS_DENOMINATOR)
        return {
            "stays": self.suppress_or_round_count(group.stay_count),
            "observed": self.suppress_or_round_count(group.event_count),
            "expected": self.round_count(expected_count) if self.min_cell else expected_count,
            "observed_expected": ratio_fields.pop("value", None),
            **ratio_fields,
        }

    def build_metric_rows(self, exact: ExactModelMetrics) -> list[Metric]:
        """Return a publishable row for each metric and gap of `exact`, either suppressed or rounded."""

        def build_row(group: ExactGroup, metric: str, fields: ResultFields) -> Metric:
            names: ResultFields = {"attribute": group.attribute, "group": group.name, "metric": metric}
            return Metric(model=exact.model, side=exact.side, **names, **fields)

        rows = [
            build_row(group_metrics.group, definition.name, self._build_metric_fields(group_metrics, definition))
            for group_metrics in exact.metrics
            for definition in (*METRICS, SCORE_COVERAGE)
            if definition.name in group_metrics.estimates
        ]
        return rows + [
            build_row(
                gap.group_metrics.group, gap.definition.name, self._build_gap_fields(gap) | {"against": gap.against}
            )
            for gap in exact.gaps
        ]

    def build_performance_check(self, exact: ExactPerformanceCheck) -> PerformanceCheck:
        """Add the rounded figures. If they are suppressed, only a breach keeps its verdict, as for a gap."""
        if not any(self.is_suppressed(group) for group in exact.groups if group.stay_count):
            return exact.check.model_copy(update=self.round_estimate(exact.estimate, exact.groups[0].event_count))
        verdict_fields = {} if exact.check.verdict == "breach" else {"verdict": None, "gate": None}
        return exact.check.model_copy(update=_SUPPRESSED_FIELDS | verdict_fields)

    def build_comparison_row(self, exact: ExactComparison) -> ModelDifference:
        change, reference_change = exact.change, exact.reference_change
        groups = [change.group, reference_change.group] if reference_change else [change.group]
        if any(map(self.is_suppressed, groups)):
            fields = _SUPPRESSED_FIELDS
        else:
            denominator = max(group.event_count if change.effect.is_per_event else group.stay_count for group in groups)
            estimate = change.estimate
            if reference_change:
                estimate = estimate_difference(estimate, reference_change.estimate)
            fields = self.round_estimate(estimate, denominator)
        names: ResultFields = {"model": exact.model, "attribute": change.group.attribute, "group": change.group.name}
        return ModelDifference(metric=exact.metric, equal_load=exact.is_at_equal_load, **names, **fields)

    def _build_suppressed_fields(self, *groups: ExactGroup) -> ResultFields:
        """Give a reason only for secondary suppression, which the size of `groups` does not explain to a reader."""
        has_small_group = any(group.patient_counts.total < self.min_cell for group in groups)
        if not has_small_group and any(map(self._has_differencing_risk, groups)):
            return _SUPPRESSED_FIELDS | {"reason_code": make_message(Code.WOULD_ISOLATE)}
        return _SUPPRESSED_FIELDS

    def _has_differencing_risk(self, group: ExactGroup) -> bool:
        return (group.analysis_set_name, group.attribute, group.name) in self.differencing_risks

    def _build_metric_fields(self, exact: ExactGroupMetrics, definition: MetricDefinition) -> ResultFields:
        if any(self.is_suppressed(group, definition.needs_outcomes) for group in exact.disclosed_groups):
            return self._build_suppressed_fields(*exact.disclosed_groups)
        estimate = exact.estimates[definition.name]
        if definition.unit == "count":
            return self._round_count_estimate(estimate)
        fields = self.round_estimate(estimate, _compute_denominator(definition, exact))
        return fields | {"reason_code": _describe_undefined_reason(estimate)}

    def _round_count_estimate(self, estimate: Estimate) -> ResultFields:
        value = self.round_count(estimate.value)
        if estimate.bounds is None:
            return {"value": value}
        low, high = estimate.compute_interval()
        if self.min_cell:
            low, high = min(math.floor(low), value), max(math.ceil(high), value)
        return {"value": value, "low": low, "high": high}

    def _build_gap_fields(self, gap: ExactGap) -> ResultFields:
        pair = gap.group_metrics, gap.reference_metrics
        verdict_fields = {
            "verdict": gap.verdict,
            "worse_off": gap.disadvantaged_group,
            "gate": gap.gate_state,
            "fails_gate": gap.gate_state == "failed",
            "overpredicted": gap.overpredicted_group,
        }
        groups = [group for metrics in pair for group in metrics.disclosed_groups]
        if any(self.is_suppressed(group, gap.definition.needs_outcomes) for group in groups):
            # Only a breach is published. Another verdict can disclose outcomes: "undefined" can mean no events.
            fields = self._build_suppressed_fields(*groups)
            if gap.verdict == "breach" or gap.gate_state == "failed":
                return fields | verdict_fields | {"verdict": "breach"}
            return fields
        denominator = max(_compute_denominator(gap.definition, metrics) for metrics in pair)
        fields = self.round_estimate(gap.estimate, denominator) | verdict_fields
        fields["reason_code"] = _describe_undefined_reason(gap.estimate)
        # The remaining fields depend on outcomes, even where the gap itself does not.
        if any(map(self.is_suppressed, groups)):
            return fields
        for name, estimate in (("calibrated", gap.calibrated_gap), ("at_equal_score", gap.equal_score_gap)):
            rounded = self.round_estimate(estimate, denominator) if estimate else {}
            fields |= {
                name: rounded.get("value"),
                f"{name}_low": rounded.get("low"),
                f"{name}_high": rounded.get("high"),
            }
        return fields | {"more_deaths": gap.additional_events_needed, "cause": gap.cause}


def _compute_denominator(definition: MetricDefinition | GapDefinition, exact: ExactGroupMetrics) -> float:
    return sum(weight * count for weight, count in zip(definition.denominator_weights, exact.confusion, strict=True))


def _count_decimals(denominator: float) -> int:
    return max(math.ceil(math.log10(max(denominator, 1))), 2)


def _describe_undefined_reason(estimate: Estimate) -> Message | None:
    return make_message(estimate.undefined_reason) if estimate.undefined_reason else None
