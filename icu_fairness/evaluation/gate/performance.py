"""Test whether the model works at all, over all stays: its ranking, its alerts, its calibration and recent losses."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from icu_fairness.evaluation.disparities import DisaggregatedMetrics, DisparityTest, GroupMetrics
from icu_fairness.evaluation.gate.equivalence_test import Tolerance, run_equivalence_test
from icu_fairness.evaluation.gate.gap_decision import GapDecision
from icu_fairness.evaluation.metrics import (
    AUROC_GAP,
    RECALL_GAP,
    SCORE_COVERAGE_GAP,
    GapDefinition,
    estimate_recall_minus_false_positive_rate,
)
from icu_fairness.stats.intervals import Bounds, Estimate, scale_estimate
from icu_fairness.study.schema import PerformanceSection
from icu_fairness.types.arrays import BoolArray
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.result import MAX_BACKWARDS_AUROC, GateState, PerformanceCheckName, Verdict

_CHECK_COUNT = 8  # the most in one window, for the Bonferroni correction
# A gap is a breach only if it also differs from parity after that correction. For a floor or a ceiling, the value that
# stands for parity is this far inside the limit.
_PARITY_DISTANCE = 0.1
_FAULT_CODES: dict[PerformanceCheckName, Code] = {
    "auroc": Code.RANKS_LIKE_CHANCE,
    "recall": Code.FLAGS_NOBODY,
    "false_positive_rate": Code.FLAGS_EVERYBODY,
    "auroc_drop": Code.AUROC_DROPPED,
    "recall_drop": Code.RECALL_DROPPED,
    "coverage_drop": Code.COVERAGE_DROPPED,
    "coverage_shortfall": Code.EVENTS_LACK_THE_SCORE,
}


class WindowMetrics(NamedTuple):
    """A model's metrics over the whole study period, or over the recent window."""

    scored: DisaggregatedMetrics  # on the stays that have a prediction
    coverage: DisaggregatedMetrics | None  # on those stays and the ones that lack the score; None for a trained model


class RecentWindow(NamedTuple):
    metrics: WindowMetrics
    scored_mask: BoolArray  # its stays, among those of the whole period's `scored`
    coverage_mask: BoolArray  # its stays, among those of the whole period's `coverage`
    months: list[str]


@dataclass(frozen=True, repr=False)
class PerformanceTest:
    name: PerformanceCheckName
    is_recent: bool
    estimate: Estimate
    limits: Bounds  # infinite where there is none
    verdict: Verdict
    state: GateState | None  # None if the gate does not depend on it
    groups: list[GroupMetrics]  # the stays that `estimate` rests on
    is_outdated: bool = False  # a calibration test of the whole period, which the recent window contradicts

    @property
    def is_miscalibration(self) -> bool:
        return self.name not in _FAULT_CODES and self.verdict == "breach" and not self.is_outdated


def run_performance_tests(
    cumulative: WindowMetrics, recent: RecentWindow | None, limits: PerformanceSection
) -> list[PerformanceTest]:
    """Run every test. A pass requires those of the whole period, and the recent window can fail or delay it.

    Calibration decides no state, since the same flags and ranking must give the same gate on any scale.
    """
    tests = list(_iter_level_tests(cumulative.scored, limits, is_recent=False))
    if recent:
        recent_tests = list(_iter_level_tests(recent.metrics.scored, limits, is_recent=True))
        tests = [*map(_mark_if_outdated, tests, recent_tests), *recent_tests]
        tests += _iter_drop_tests(cumulative, recent, limits)
    if cumulative.coverage:
        tests.append(_run_shortfall_test(cumulative.coverage, cumulative.scored, limits.max_coverage_shortfall))
    return tests


def _mark_if_outdated(test: PerformanceTest, recent_test: PerformanceTest) -> PerformanceTest:
    """Mark a miscalibration whose correction would not suit the recent window, as after the model was repaired."""
    (low, high), recent, cumulative_value = test.limits, recent_test.estimate, test.estimate.value
    if not test.is_miscalibration or not recent.is_defined:
        return test
    recent_low, recent_high = recent.compute_interval()
    is_different = not recent_low <= cumulative_value <= recent_high
    is_correction_unsuitable = (
        low <= recent.value <= high or not low * cumulative_value <= recent.value <= high * cumulative_value
    )
    return replace(test, is_outdated=is_different and is_correction_unsuitable)


def _run_shortfall_test(coverage: DisaggregatedMetrics, scored: DisaggregatedMetrics, limit: float) -> PerformanceTest:
    """Test whether events have the score less often than non-events. Scores that are missing at random pass."""
    estimate, tolerance = (
        estimate_recall_minus_false_positive_rate(coverage.overall.predictions),
        Tolerance((-limit, math.inf), 0),
    )
    verdict = run_equivalence_test(estimate, tolerance, coverage.criteria.compute_bonferroni_z(_CHECK_COUNT))
    state = _decide_state(verdict == "breach", verdict == "within", tolerance.is_exceeded_by(estimate))
    groups = [coverage.overall, scored.overall]
    return PerformanceTest("coverage_shortfall", False, estimate, tolerance.band, verdict, state, groups)


def _iter_level_tests(
    metrics: DisaggregatedMetrics, limits: PerformanceSection, is_recent: bool
) -> Iterator[PerformanceTest]:
    overall, bonferroni_z = metrics.overall, metrics.criteria.compute_bonferroni_z(_CHECK_COUNT)
    one_sided_bands: dict[PerformanceCheckName, Bounds] = {
        "auroc": (limits.min_auroc, math.inf),
        "recall": (limits.min_recall, math.inf),
        "false_positive_rate": (-math.inf, limits.max_false_positive_rate),
    }
    for name, (low, high) in one_sided_bands.items():
        parity = low + _PARITY_DISTANCE if high == math.inf else high - _PARITY_DISTANCE
        distance = scale_estimate(overall.estimates[name], 1, -parity)
        tolerance = Tolerance((low - parity, high - parity), 0)
        verdict = run_equivalence_test(distance, tolerance, bonferroni_z)
        state = _decide_state(
            verdict == "breach", verdict == "within", not is_recent or tolerance.is_exceeded_by(distance)
        )
        yield PerformanceTest(name, is_recent, overall.estimates[name], (low, high), verdict, state, [overall])
    calibration_bands: dict[PerformanceCheckName, Bounds] = {
        "observed_expected": limits.observed_expected,
        "calibration_slope": limits.calibration_slope,
    }
    for name, (low, high) in {} if overall.predictions.prediction.points_to_risk else calibration_bands.items():
        distance = scale_estimate(overall.estimates[name], 1, -1)  # not a log ratio, since a slope can be negative
        verdict = run_equivalence_test(distance, Tolerance((low - 1, high - 1), 0), bonferroni_z)
        yield PerformanceTest(name, is_recent, overall.estimates[name], (low, high), verdict, None, [overall])


def _iter_drop_tests(
    cumulative: WindowMetrics, recent: RecentWindow, limits: PerformanceSection
) -> Iterator[PerformanceTest]:
    """Compare the recent window with the other stays, as if they were two groups.

    A season with milder patients lowers a correct model's recall, and is excused like a difference between groups.
    """
    bonferroni_z = recent.metrics.scored.criteria.compute_bonferroni_z(_CHECK_COUNT)
    scored_pair = [cumulative.scored.measure_subset(mask) for mask in (recent.scored_mask, ~recent.scored_mask)]
    comparisons: list[tuple[PerformanceCheckName, GapDefinition, float, list[GroupMetrics]]] = [
        ("auroc_drop", AUROC_GAP, limits.max_auroc_drop, [*scored_pair, recent.metrics.scored.overall]),
        ("recall_drop", RECALL_GAP, limits.max_recall_drop, [*scored_pair, recent.metrics.scored.overall]),
    ]
    if cumulative.coverage and recent.metrics.coverage:
        pair = [cumulative.coverage.measure_subset(mask) for mask in (recent.coverage_mask, ~recent.coverage_mask)]
        windows = [recent.metrics.coverage.overall, recent.metrics.scored.overall, cumulative.scored.overall]
        comparisons.append(("coverage_drop", SCORE_COVERAGE_GAP, limits.max_coverage_drop, pair + windows))
    for name, gap, max_drop, groups in comparisons:
        tolerance = Tolerance((-max_drop, math.inf), 0)
        test = DisparityTest(gap, groups[0], groups[1], tolerance, bonferroni_z)
        decision = GapDecision(test, tolerance, is_strict=False)
        state = _decide_state(
            decision.is_failed, decision.is_passed, decision.is_likely_to_fail(is_required_group=False)
        )
        yield PerformanceTest(name, True, test.estimate, tolerance.band, test.verdict or "undefined", state, groups)


def _decide_state(is_failed: bool, is_passed: bool, must_pass: bool) -> GateState | None:
    if is_failed or is_passed:
        return "failed" if is_failed else "passed"
    return "undecided" if must_pass else None


def describe_fault(test: PerformanceTest, threshold: float, recent_months: list[str]) -> Message:
    """Return the fault that `test` shows or suggests. `threshold` is on the score's own scale."""
    fault = make_message(_FAULT_CODES[test.name])
    if test.name in ("recall", "false_positive_rate"):
        fault = make_message(fault.code, threshold=threshold)
    elif test.name == "auroc" and test.estimate.compute_interval()[1] < MAX_BACKWARDS_AUROC:
        fault = make_message(Code.RANKS_BACKWARDS)
    if not test.is_recent:
        return fault
    return make_message(Code.IN_RECENT_MONTHS, fault=fault, start=recent_months[0], end=recent_months[-1])
