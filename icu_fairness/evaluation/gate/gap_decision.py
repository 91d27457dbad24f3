"""Decide whether one gap passes or fails the gate, from its verdict and its excess over what a correct model has."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from scipy.special import ndtri

from icu_fairness.evaluation.disparities import DisaggregatedMetrics, DisparityTest, EvaluationCriteria
from icu_fairness.evaluation.gate.calibration_adjustment import (
    estimate_calibrated_gap,
    estimate_excess_gap,
)
from icu_fairness.evaluation.gate.equivalence_test import (
    EQUIVALENCE_Z,
    OneSidedInterval,
    Tolerance,
    estimate_sample_multiplier_to_breach,
)
from icu_fairness.evaluation.gate.event_rate_adjustment import (
    estimate_excess_over_event_rates,
    find_group_with_lower_event_rate,
)
from icu_fairness.evaluation.metrics import AUROC_GAP
from icu_fairness.stats.intervals import Z95, Estimate
from icu_fairness.types.result import GapCause, GroupKey, select_reported_attributes

# An interval whose half-width is this share of the distance to the margin lies within it with about 90% power.
_TARGET_HALF_WIDTH_SHARE = 0.55
_MAX_SPARSE_EVENT_COUNT = 10  # a group with no more events is never `is_likely_to_fail`, and has no established excess
# A strong signal's estimate exceeds this multiple of the margin, and differs from parity at 99%.
_STRONG_SIGNAL_MARGINS, _STRONG_SIGNAL_Z = 2, float(ndtri(0.995))


class _Direction(NamedTuple):
    """The intervals of a gap and of its excesses, toward one limit of the tolerance."""

    gap: OneSidedInterval
    excesses: list[OneSidedInterval]  # equal to [gap] if nothing can excuse the gap


@dataclass(frozen=True, repr=False)
class GapDecision:
    """The gate's decision on one gap. It can be neither passed nor failed."""

    disparity_test: DisparityTest
    tolerance: Tolerance
    is_strict: bool  # if so, the gap gets no calibration adjustment
    calibration_tolerance: Tolerance | None = None  # of the calibration gap; it defines `overpredicted_group`
    cumulative_decision: "GapDecision | None" = None  # for the recent window: the same gap over the whole period

    @cached_property
    def calibrated_gap(self) -> Estimate | None:
        """The gap after recalibration within each group. None where it does not apply, as for the AUROC gap."""
        test = self.disparity_test
        if not test.gap.is_threshold_dependent or test.group_metrics.threshold is None or not self._has_verdict:
            return None
        return estimate_calibrated_gap(test)

    @property
    def worse_off_group(self) -> GroupKey:
        """The attribute, and the group that is served worse if the gap is established."""
        test = self.disparity_test
        return test.key.attribute, test.disadvantaged_group or test.key.group

    @property
    def harmed_group(self) -> GroupKey:
        """The attribute, and the group that a failure of this gap is about."""
        attribute, worse_off_group = self.worse_off_group
        return attribute, self.overpredicted_group or worse_off_group

    @cached_property
    def overpredicted_group(self) -> str | None:
        """The one of the two groups whose risks are shown to be too high, if the other's are not shown to be wrong.

        That group's risks are then the fault, although the other is flagged less, and so is the disadvantaged one.
        """
        test = self.disparity_test
        depends_on_risks = test.gap.is_threshold_dependent or test.gap.is_gated_at_equal_score
        if self.calibration_tolerance is None or not depends_on_risks or self.cause == "ranking":
            return None
        min_ratio, max_ratio = self.calibration_tolerance.band
        for metrics, other_metrics in itertools.permutations((test.group_metrics, test.reference_metrics)):
            ratio, other_ratio = (item.estimates["observed_expected"] for item in (metrics, other_metrics))
            other_low, other_high = other_ratio.compute_interval()
            is_other_calibrated = other_ratio.value > min_ratio and (other_low <= 1 or other_high < max_ratio)
            if is_other_calibrated and ratio.compute_interval()[1] < min_ratio:
                return metrics.group.name
        # A recent window can have too few events to establish what the whole period shows of the same gap.
        cumulative = self.cumulative_decision
        is_same_gap = cumulative and cumulative.disparity_test.disadvantaged_group == test.disadvantaged_group
        return cumulative.overpredicted_group if cumulative and is_same_gap else None

    @cached_property
    def is_passed(self) -> bool:
        """Whether, in both directions, the gap or every excess is within the margin, by a one-sided test at 5%."""
        if self.disparity_test.verdict == "within":
            return True
        return self._has_verdict and all(
            gap.is_within_margin or all(excess.is_within_margin for excess in excesses)
            for gap, excesses in self._compute_directions(EQUIVALENCE_Z)
        )

    @cached_property
    def is_failed(self) -> bool:
        """Whether the gap is a breach, with an excess that is established after the Bonferroni correction."""
        test = self.disparity_test
        if not test.is_breach or (self.needs_finer_score and not test.gap.is_error_rate_gap):
            return False
        # A calibration curve from few events has unreliable tails. The calibration gap's exact test can still fail.
        if test.min_event_count <= _MAX_SPARSE_EVENT_COUNT and not self.is_strict and self.calibrated_gap is not None:
            return False
        return any(
            direction.gap.is_beyond_margin and _has_established_excess(adjusted)
            for direction, adjusted in zip(
                self._compute_directions(Z95), self._compute_directions(test.bonferroni_z), strict=True
            )
        )

    @cached_property
    def needs_finer_score(self) -> bool:
        """Whether the score is a flag, and the groups' event rates differ.

        A flag made from correct risks then has gaps in calibration, AUROC and DI, which it is too coarse to explain.
        """
        test = self.disparity_test
        is_flag = test.group_metrics.predictions.scores.prediction.is_binary
        return is_flag and not self.is_strict and find_group_with_lower_event_rate(test) is not None

    def is_likely_to_fail(self, is_required_group: bool) -> bool:
        """Return whether the gap would fail without the Bonferroni correction.

        Groups that need not pass are many, so for them the whole 95% interval of an excess must be beyond the margin.
        Groups with at most `_MAX_SPARSE_EVENT_COUNT` events are exempt. Among many such groups, one meets the condition
        by chance, and it would accrue events too slowly ever to pass.
        """
        if not self._has_verdict or self.disparity_test.min_event_count <= _MAX_SPARSE_EVENT_COUNT:
            return False
        if is_required_group:
            return self._has_excess_beyond(margin_count=1, z=Z95)
        return self.tolerance.is_exceeded_by(self.disparity_test.estimate) and any(
            gap.is_beyond_margin and any(excess.is_beyond_margin for excess in excesses)
            for gap, excesses in self._compute_directions(Z95)
        )

    @property
    def is_strong_signal(self) -> bool:
        return self._has_verdict and self._has_excess_beyond(_STRONG_SIGNAL_MARGINS, _STRONG_SIGNAL_Z)

    @property
    def cause(self) -> GapCause | None:
        """The cause of an established gap in the flags, if the audit establishes that too."""
        test = self.disparity_test
        if self.calibrated_gap is None or test.disadvantaged_group is None:
            return None
        group, reference = test.group_metrics, test.reference_metrics
        if self.is_passed:
            flagged_less = find_group_with_lower_event_rate(test)  # by a calibrated model
            is_explained = flagged_less and (flagged_less == test.disadvantaged_group) != test.gap.is_flagging_harmful
            return "event_rates" if is_explained else None
        if not test.gap.is_error_rate_gap or test.verdict != "breach" or group.predictions.scores.prediction.is_binary:
            return None
        auroc_test = DisparityTest(AUROC_GAP, group, reference, None, test.bonferroni_z)
        # The calibrated gap is what is left once the risks are right, so it shows the effect of the ranking.
        calibrated_low, calibrated_high = self.calibrated_gap.compute_interval()
        remains_if_calibrated = calibrated_high < 0 if test.estimate.value < 0 else calibrated_low > 0
        is_ranked_worse = auroc_test.disadvantaged_group == test.disadvantaged_group
        return "ranking" if is_ranked_worse and remains_if_calibrated else None

    @property
    def sample_multiplier_to_pass(self) -> float:
        """The factor by which the sample must grow for a pass, if the true gap is the smallest in its interval."""

        def estimate_multiplier(interval: OneSidedInterval) -> float:
            if interval.is_within_margin:
                return 1.0
            distance_to_margin = max(interval.margin - max(interval.lower, 0), interval.margin / 10)
            return ((interval.upper - interval.lower) / 2 / (_TARGET_HALF_WIDTH_SHARE * distance_to_margin)) ** 2

        if not self._has_verdict:
            return math.inf
        return max(
            min(estimate_multiplier(gap), max(map(estimate_multiplier, excesses)))
            for gap, excesses in self._compute_directions(EQUIVALENCE_Z)
        )

    @property
    def sample_multiplier_to_fail(self) -> float:
        """The factor by which the sample must grow for a failure, if the point estimate stays the same.

        It is infinite unless the lower confidence limit exceeds half the margin, since the gap could be sampling error.
        """
        if not self._has_verdict:
            return math.inf
        bonferroni_z = self.disparity_test.bonferroni_z
        multipliers = [
            max(estimate_sample_multiplier_to_breach(interval, bonferroni_z) for interval in (gap, excess))
            for gap, excesses in self._compute_directions(Z95)
            for excess in excesses
            if min(gap.lower, excess.lower) > gap.margin / 2
        ]
        return min(multipliers, default=math.inf)

    @property
    def _has_verdict(self) -> bool:
        return not self.disparity_test.has_group_below_min_size and self.disparity_test.estimate.is_defined

    def _has_excess_beyond(self, margin_count: float, z: float) -> bool:
        """Return whether the gap and an excess differ from parity at `z`, with estimates beyond that many margins."""
        return self.tolerance.excludes_point_estimate(self.disparity_test.estimate) and any(
            all(interval.value > margin_count * interval.margin and interval.lower > 0 for interval in (gap, excess))
            for gap, excesses in self._compute_directions(z)
            for excess in excesses
        )

    @cached_property
    def _excesses(self) -> list[Estimate]:
        """The gap's excesses over what may excuse it. A gap in an error rate has two, unless it may be 0."""
        test = self.disparity_test
        if self.is_strict or self.calibrated_gap is None:
            return [test.estimate]
        if test.gap.is_error_rate_gap and test.disadvantaged_group:
            over_calibrated_gap = [] if self.needs_finer_score else [estimate_excess_gap(test)]
            return [*over_calibrated_gap, estimate_excess_over_event_rates(test)]
        return [estimate_excess_gap(test)]

    def _compute_directions(self, z: float) -> list[_Direction]:
        estimates = [self.disparity_test.estimate, *self._excesses]
        intervals = [self.tolerance.compute_one_sided_intervals(estimate, z) for estimate in estimates]
        return [_Direction(gap, excesses) for gap, *excesses in zip(*intervals, strict=True)]


def _has_established_excess(direction: _Direction) -> bool:
    return any(excess.value > excess.margin and excess.lower > 0 for excess in direction.excesses)


def _build_decision(test: DisparityTest, criteria: EvaluationCriteria) -> GapDecision:
    assert test.tolerance is not None
    is_strict = test.key.attribute in criteria.strict_attributes
    # Where a flag is a burden, an overpredicted group is the disadvantaged one anyway.
    calibration_tolerance = (
        None if criteria.intervention == "punitive" else criteria.tolerances["observed_expected_ratio"]
    )
    return GapDecision(test, test.tolerance, is_strict, calibration_tolerance)


def select_reported_failures(failures: list[GapDecision]) -> list[GapDecision]:
    attributes = select_reported_attributes(decision.disparity_test.key.attribute for decision in failures)
    return [decision for decision in failures if decision.disparity_test.key.attribute in attributes]


def iter_reference_decisions(metrics: DisaggregatedMetrics) -> Iterator[GapDecision]:
    """Yield a decision on each gap against a reference group."""
    for test in metrics.disparity_tests:
        if test.tolerance:
            yield _build_decision(test.to_gate_test(), metrics.criteria)


def iter_other_pair_decisions(metrics: DisaggregatedMetrics, attribute: str) -> Iterator[GapDecision]:
    """Yield a decision on each other gap between two groups of `attribute`, if it could block the gate."""
    for test in metrics.iter_other_pair_tests(attribute):
        if not test.tolerance or not test.tolerance.excludes_point_estimate(test.estimate):
            continue
        # An intersection's pairs are many, and can only fail, which needs the whole interval outside the tolerance.
        if attribute in metrics.criteria.attributes or test.tolerance.is_exceeded_by(test.estimate):
            yield _build_decision(test, metrics.criteria)
