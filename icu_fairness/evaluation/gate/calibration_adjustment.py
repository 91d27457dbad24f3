"""Estimate the calibrated gap, and the excess of the observed gap over it.

Where event rates differ, even a model that is calibrated within each group has gaps in its flag rate and error rates.
That is the calibrated gap. Unless the attribute is strict, only the excess can fail the gate.
"""

import math
from statistics import fmean

from icu_fairness.evaluation.disparities import DisparityTest
from icu_fairness.evaluation.metrics import GapDefinition
from icu_fairness.stats import intervals
from icu_fairness.stats.intervals import Bounds, Estimate


def estimate_calibrated_gap(test: DisparityTest) -> Estimate:
    """Estimate the gap that the model would have if it were recalibrated within each of the two groups."""
    gap = test.gap
    group, reference = test.group_metrics.calibrated_estimates, test.reference_metrics.calibrated_estimates
    if not gap.components:
        return gap.estimator(group, reference)
    return _compute_mean_estimate(
        [intervals.estimate_absolute_value(component.estimator(group, reference)) for component in gap.components]
    )


def estimate_excess_gap(test: DisparityTest) -> Estimate:
    """Estimate the observed gap minus the calibrated gap or, for a ratio, divided by it. The gap must be defined."""
    if components := test.gap.components:
        return _compute_mean_estimate([_estimate_component_excess(component, test) for component in components])
    if test.gap.parity:
        return _estimate_ratio_excess(test)
    return intervals.scale_estimate(estimate_calibrated_gap(test), -1, test.estimate.value)


def _estimate_component_excess(component: GapDefinition, test: DisparityTest) -> Estimate:
    """Estimate the excess in the direction of the observed gap, and at least 0.

    A calibrated gap of the opposite sign therefore increases the excess.
    """
    group, reference = test.group_metrics, test.reference_metrics
    value = component.estimator(group.estimates, reference.estimates).value
    direction = math.copysign(1, value)
    calibrated = component.estimator(group.calibrated_estimates, reference.calibrated_estimates)
    signed_excess = intervals.scale_estimate(calibrated, -direction, abs(value))

    def compute_bounds(z: float) -> Bounds:
        low, high = signed_excess.compute_interval(z)
        return max(low, 0.0), max(high, 0.0)

    return Estimate(max(signed_excess.value, 0.0), compute_bounds)


def _compute_mean_estimate(components: list[Estimate]) -> Estimate:
    """Average the values and the confidence limits. One calibration curve makes `components` highly correlated."""

    def compute_bounds(z: float) -> Bounds:
        lows, highs = zip(*(component.compute_interval(z) for component in components), strict=True)
        return fmean(lows), fmean(highs)

    undefined = [component for component in components if not component.is_defined]
    return undefined[0] if undefined else Estimate(fmean(component.value for component in components), compute_bounds)


def _estimate_ratio_excess(test: DisparityTest) -> Estimate:
    """Estimate the observed ratio divided by the calibrated ratio, which can be 0, infinite or undefined."""
    value, pair = test.estimate.value, (test.group_metrics, test.reference_metrics)
    group, reference = (metrics.calibrated_estimates for metrics in pair)
    calibrated, inverse = test.gap.estimator(group, reference), test.gap.estimator(reference, group)

    def compute_bounds(z: float) -> Bounds:
        if calibrated.is_defined:
            low, high = calibrated.compute_interval(z)
            return value / high, value / low if low else math.inf
        if inverse.is_defined:  # after recalibration, no stay of the reference group is flagged
            return 0.0, value * inverse.compute_interval(z)[1]
        # After recalibration, no stay of either group is flagged. If that differs significantly from the observed flag
        # rates, the whole gap is excess.
        is_significant = any(
            metrics.estimates["flag_rate"].value > metrics.calibrated_estimates["flag_rate"].compute_interval(z)[1]
            for metrics in pair
        )
        return (value, value) if is_significant else (0.0, math.inf)

    if calibrated.value > 0:
        return Estimate(value / calibrated.value, compute_bounds)
    if calibrated.is_defined and value:
        return Estimate(math.inf, compute_bounds)
    return Estimate(0.0 if inverse.is_defined else value, compute_bounds)
