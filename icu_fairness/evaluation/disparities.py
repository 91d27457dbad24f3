"""Compute one model's metrics by group, and test the gaps between its groups.

`EvaluationCriteria.compute_bonferroni_z` applies the Bonferroni correction: it divides alpha among the tests.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Self

import numpy as np
from scipy.special import ndtri

from icu_fairness.evaluation.gate.alpha_spending import TOTAL_ALPHA
from icu_fairness.evaluation.gate.calibrated_rates import estimate_calibrated_rates
from icu_fairness.evaluation.gate.equivalence_test import (
    Tolerance,
    estimate_sample_multiplier_to_decide,
    round_to_1_significant_digit,
    run_equivalence_test,
)
from icu_fairness.evaluation.group_predictions import GroupPredictions, GroupScores
from icu_fairness.evaluation.groups import Group
from icu_fairness.evaluation.metrics import (
    GAPS_BY_INTERVENTION,
    METRICS,
    SCORE_COVERAGE,
    Estimates,
    GapDefinition,
    MetricDefinition,
    estimate_pooled_observed_expected,
)
from icu_fairness.stats.intervals import Estimate, make_undefined_estimate, scale_standard_error
from icu_fairness.study import Study
from icu_fairness.types.arrays import BoolArray, FloatArray
from icu_fairness.types.messages import Code
from icu_fairness.types.patient_data import Prediction
from icu_fairness.types.result import ALL, GapKey, Intervention, Verdict, format_intersection_name

_REFERENCE_REASON_CODES = {
    Code.NO_STAYS: Code.REFERENCE_HAS_NO_STAYS,
    Code.NO_DEATHS: Code.REFERENCE_HAS_NO_DEATHS,
    Code.NO_SURVIVORS: Code.REFERENCE_HAS_NO_SURVIVORS,
}


def _cache_bounds(estimate: Estimate) -> Estimate:
    """Return `estimate` with memoized intervals, since every pair that has its group asks for the same ones."""
    return Estimate(estimate.value, cache(estimate.bounds)) if estimate.bounds else estimate


class _LazyEstimates(Mapping[str, Estimate]):
    """Computes each metric on first access, since most callers need only a few."""

    def __init__(
        self, predictions: GroupPredictions, standard_error_factor: float, definitions: list[MetricDefinition]
    ) -> None:
        self._predictions, self._standard_error_factor = predictions, standard_error_factor
        self._definitions = {metric.name: metric for metric in definitions}
        self._cache: dict[str, Estimate] = {}

    def __getitem__(self, name: str) -> Estimate:
        if name not in self._cache:
            estimate = self._definitions[name].estimator(self._predictions)
            self._cache[name] = _cache_bounds(scale_standard_error(estimate, self._standard_error_factor))
        return self._cache[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._definitions)

    def __len__(self) -> int:
        return len(self._definitions)


@dataclass(frozen=True, repr=False, eq=False)
class GroupMetrics:
    """One model's metrics in one group, computed on demand."""

    predictions: GroupPredictions
    threshold: float | None  # on the scale of the model's scores; None if it has none
    standard_error_factor: float
    definitions: list[MetricDefinition]

    @property
    def group(self) -> Group:
        return self.predictions.group

    @property
    def event_count(self) -> float:
        return self.predictions.confusion.event_count

    @cached_property
    def estimates(self) -> Estimates:
        return _LazyEstimates(self.predictions, self.standard_error_factor, self.definitions)

    @cached_property
    def equal_score_estimates(self) -> Estimates:
        """Observed/expected, with the expected events read from the pooled curve of outcome on score."""
        estimate = scale_standard_error(estimate_pooled_observed_expected(self.predictions), self.standard_error_factor)
        return {"observed_expected": _cache_bounds(estimate)}

    @property
    def threshold_log_odds(self) -> float:
        """The log-odds of the event at `threshold`, over all groups together."""
        return float(self._threshold_step.mean())

    @property
    def _threshold_step(self) -> FloatArray:
        assert self.threshold is not None
        return self.predictions.scores.pooled_curve.find_threshold_step(self.threshold)

    @cached_property
    def calibrated_estimates(self) -> Estimates:
        """The flag rate, recall and false positive rate if the model were recalibrated within this group."""
        return estimate_calibrated_rates(self.predictions, self.threshold_log_odds, float(np.ptp(self._threshold_step)))


@dataclass(frozen=True, repr=False)
class DisparityTest:
    """One gap of a group against another, usually the reference: its estimate, and its verdict."""

    gap: GapDefinition
    group_metrics: GroupMetrics
    reference_metrics: GroupMetrics
    tolerance: Tolerance | None
    bonferroni_z: float
    is_at_equal_score: bool = False

    def to_gate_test(self) -> "DisparityTest":
        """Return the test of this gap that decides the gate."""
        return replace(self, is_at_equal_score=True) if self.gap.is_gated_at_equal_score else self

    @cached_property
    def estimate(self) -> Estimate:
        """The gap. If the second group is what makes it undefined, the reason code says so."""
        group, reference = self.group_estimates
        estimate = self.gap.estimator(group, reference)
        reason = estimate.undefined_reason
        if reason and self.gap.estimator(group, group).undefined_reason != reason:
            return make_undefined_estimate(_REFERENCE_REASON_CODES.get(reason, reason))
        return estimate

    @property
    def group_estimates(self) -> tuple[Estimates, Estimates]:
        if self.is_at_equal_score:
            return self.group_metrics.equal_score_estimates, self.reference_metrics.equal_score_estimates
        return self.group_metrics.estimates, self.reference_metrics.estimates

    @property
    def key(self) -> GapKey:
        group, against = self.group_metrics.group, self.reference_metrics.group.name
        return GapKey(group.attribute, group.name, self.gap.name, None if against == group.reference else against)

    @property
    def min_event_count(self) -> float:
        """The event count of the group or of the reference group, whichever is lower."""
        return min(self.group_metrics.event_count, self.reference_metrics.event_count)

    @property
    def has_group_below_min_size(self) -> bool:
        return self.group_metrics.group.is_below_min_size or self.reference_metrics.group.is_below_min_size

    @cached_property
    def verdict(self) -> Verdict | None:
        """The result of the equivalence test. None without a tolerance, or if either group is below min_cell."""
        if self.tolerance is None or self.has_group_below_min_size:
            return None
        return run_equivalence_test(self.estimate, self.tolerance, self.bonferroni_z)

    @property
    def is_breach(self) -> bool:
        """Whether `verdict` is "breach". Most gaps need no interval for that, since their estimate is in tolerance."""
        is_outside = self.tolerance is not None and self.tolerance.excludes_point_estimate(self.estimate)
        return is_outside and self.verdict == "breach"

    @property
    def additional_events_needed(self) -> int | None:
        """The estimated number of further events in the group that would resolve an inconclusive verdict."""
        if self.tolerance is None or self.verdict != "inconclusive":
            return None
        multiplier = estimate_sample_multiplier_to_decide(self.estimate, self.tolerance, self.bonferroni_z)
        if multiplier is None:
            return None
        return round_to_1_significant_digit(max(multiplier - 1, 0.05) * max(self.group_metrics.event_count, 1))

    @property
    def disadvantaged_group(self) -> str | None:
        """The name of the group or the reference, whichever is worse off. None if the 95% interval has parity."""
        if not self.estimate.is_defined:
            return None
        for component in self.gap.components or [self.gap]:
            estimate = component.estimator(*self.group_estimates)
            low, high = estimate.compute_interval()
            if not low <= component.parity <= high:
                is_group_worse_off = (low > component.parity) == component.higher_is_worse
                return (self.group_metrics if is_group_worse_off else self.reference_metrics).group.name
        return None


@dataclass(frozen=True)
class EvaluationCriteria:
    """The tolerances and the significance level that apply to every model of one audit."""

    tolerances: dict[str, Tolerance]  # by gap name; a gap without an entry gets no verdict
    attributes: frozenset[str]  # without the intersections
    strict_attributes: frozenset[str]  # attributes and intersections whose gaps get no calibration adjustment
    threshold_odds: float  # the cost of a false positive, in true positives
    alpha: float  # the family-wise error rate over all of a model's tests
    standard_error_factor: float = 1.0  # multiplies every standard error
    intervention: Intervention = "assistive"

    @classmethod
    def from_study(cls, study: Study, threshold_odds: float, alpha: float = TOTAL_ALPHA) -> Self:
        tolerances = {
            gap.name: Tolerance(band, gap.parity)
            for gap in GAPS_BY_INTERVENTION[study.audit.intervention]
            if (band := study.get_tolerance_band(gap.name))
        }
        strict = {name for name, attribute in study.groups.items() if attribute.strict}
        strict_intersections = {
            format_intersection_name(parts) for parts in study.intersections if strict.issuperset(parts)
        }
        attributes, strict_attributes = frozenset(study.groups), frozenset(strict | strict_intersections)
        return cls(
            tolerances, attributes, strict_attributes, threshold_odds, alpha, intervention=study.audit.intervention
        )

    @classmethod
    def create_without_tolerances(cls, intervention: Intervention = "assistive") -> Self:
        """Return criteria for descriptive metrics, whose gaps get no verdict."""
        return cls({}, frozenset(), frozenset(), 0.0, TOTAL_ALPHA, intervention=intervention)

    @property
    def gaps(self) -> list[GapDefinition]:
        return GAPS_BY_INTERVENTION[self.intervention]

    @property
    def harmful_error_gap(self) -> GapDefinition:
        """The recall gap or, if the intervention is punitive, the false positive rate gap."""
        return self.gaps[0]

    def compute_bonferroni_z(self, test_count: int) -> float:
        """Return the two-sided critical value in a family of `test_count` tests.

        Each attribute is one family, all intersections together are one, and so is performance. The families have equal
        shares of `alpha`, so that hundreds of small intersections do not weaken the test between the sexes.
        """
        return -float(ndtri(self.alpha / (len(self.attributes) + 2) / max(test_count, 1) / 2))


@dataclass(frozen=True, repr=False)
class DisaggregatedMetrics:
    """One model's metrics and gaps on one analysis set."""

    by_group: dict[tuple[str, str], GroupMetrics]  # by attribute and group
    gaps: list[GapDefinition]
    criteria: EvaluationCriteria

    @property
    def overall(self) -> GroupMetrics:
        return self.by_group[ALL, ALL]

    @cached_property
    def disparity_tests(self) -> list[DisparityTest]:
        """The test of each gap between a group and its reference group."""
        return [
            self._build_test(gap, metrics, self.by_group[attribute, reference])
            for (attribute, name), metrics in self.by_group.items()
            if (reference := metrics.group.reference) and reference != name
            for gap in self.gaps
        ]

    def iter_other_pair_tests(self, attribute: str) -> Iterator[DisparityTest]:
        """Yield the gate's test of each gap between two groups of `attribute` that `disparity_tests` lacks.

        A ratio whose denominator is 0 is undefined, so its inverse is tested instead.
        """
        pairs = itertools.combinations(self._testable_groups.get(attribute, []), 2)
        for (against, metrics), gap in itertools.product(pairs, self.gaps):
            test = self._build_test(gap, metrics, against).to_gate_test()
            if not test.estimate.is_defined:
                test = self._build_test(gap, against, metrics).to_gate_test()
            if test.key.against:
                yield test

    def find_gate_test(self, key: GapKey) -> DisparityTest | None:
        """Return the gate's test of the gap `key`, or None if these metrics lack that gap or one of its groups."""
        gap = next((gap for gap in self.gaps if gap.name == key.metric), None)
        metrics = self.by_group.get((key.attribute, key.group))
        against = metrics and self.by_group.get((key.attribute, key.against or str(metrics.group.reference)))
        return self._build_test(gap, metrics, against).to_gate_test() if gap and metrics and against else None

    def move_threshold(self, threshold: float) -> "DisaggregatedMetrics":
        """Return the metrics of the same scores, flagged at or above `threshold`."""
        prediction = self.overall.predictions.prediction
        assert prediction.risk is not None
        prediction = replace(prediction, y_pred=prediction.risk >= threshold)
        by_group = {
            key: replace(metrics, predictions=replace(metrics.predictions, prediction=prediction), threshold=threshold)
            for key, metrics in self.by_group.items()
        }
        return replace(self, by_group=by_group)

    def measure_subset(self, row_mask: BoolArray) -> GroupMetrics:
        """Return the metrics of the stays in `row_mask`, which covers the analysis set."""
        overall = self.overall.predictions
        scores = replace(overall.scores, group=overall.group.select_rows(row_mask), overall=overall.scores)
        return replace(self.overall, predictions=replace(overall, scores=scores))

    def _build_test(self, gap: GapDefinition, metrics: GroupMetrics, against: GroupMetrics) -> DisparityTest:
        tolerance = self.criteria.tolerances.get(gap.name)
        return DisparityTest(gap, metrics, against, tolerance, self._bonferroni_z[metrics.group.attribute])

    @cached_property
    def _testable_groups(self) -> dict[str, list[GroupMetrics]]:
        """By attribute or intersection: the groups that have min_cell patients, with the reference group first."""
        groups: dict[str, list[GroupMetrics]] = {attribute: [] for attribute, _ in self.by_group}
        for metrics in sorted(self.by_group.values(), key=lambda item: item.group.name != item.group.reference):
            if not metrics.group.is_below_min_size:
                groups[metrics.group.attribute].append(metrics)
        return groups

    @cached_property
    def _bonferroni_z(self) -> dict[str, float]:
        """By attribute or intersection. It counts every pair of groups, so it does not depend on the reference."""
        criteria = self.criteria
        pair_counts = {name: math.comb(len(groups), 2) for name, groups in self._testable_groups.items()}
        intersection_pair_count = sum(count for name, count in pair_counts.items() if name not in criteria.attributes)
        return {
            name: criteria.compute_bonferroni_z(
                len(criteria.tolerances) * (count if name in criteria.attributes else intersection_pair_count)
            )
            for name, count in pair_counts.items()
        }


def compute_disaggregated_metrics(
    prediction: Prediction, threshold: float | None, groups: list[Group], criteria: EvaluationCriteria
) -> DisaggregatedMetrics:
    """Return the metrics of each of `groups`, and the tests of the gaps between them.

    `prediction` has `y_pred` and, optionally, the risk for every stay of the groups' analysis set. Each group has its
    own `y_true`. With risks, the first of `groups` must be that of all stays. `threshold` is the model's decision
    threshold, or None if it has none.
    """
    by_group = _measure_groups(prediction, threshold, groups, criteria, METRICS)
    return DisaggregatedMetrics(by_group, [gap for gap in criteria.gaps if not gap.is_about_coverage], criteria)


def compute_score_coverage(
    has_score: BoolArray, groups: list[Group], criteria: EvaluationCriteria
) -> DisaggregatedMetrics:
    """Return the share of each group's events that have a score. `has_score` covers the groups' analysis set."""
    by_group = _measure_groups(Prediction(has_score, None), None, groups, criteria, [SCORE_COVERAGE])
    return DisaggregatedMetrics(by_group, [gap for gap in criteria.gaps if gap.is_about_coverage], criteria)


def _measure_groups(
    prediction: Prediction,
    threshold: float | None,
    groups: list[Group],
    criteria: EvaluationCriteria,
    definitions: list[MetricDefinition],
) -> dict[tuple[str, str], GroupMetrics]:
    overall = GroupScores(groups[0], prediction)
    return {
        (scores.group.attribute, scores.group.name): GroupMetrics(
            GroupPredictions(scores, prediction, criteria.threshold_odds),
            threshold,
            criteria.standard_error_factor,
            definitions,
        )
        for scores in [overall, *(GroupScores(group, prediction, overall) for group in groups[1:])]
    }
