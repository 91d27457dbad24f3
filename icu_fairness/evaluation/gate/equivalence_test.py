"""The equivalence test of one gap against its tolerance, and the sample size that would make it conclusive."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from scipy.special import ndtri

from icu_fairness.stats.intervals import Z95, Bounds, Estimate
from icu_fairness.types.result import Verdict

EQUIVALENCE_Z = float(ndtri(0.95))  # two one-sided tests at 5%, which is the 90% interval
_MAX_SAMPLE_SIZE_MULTIPLIER = 500


class OneSidedInterval(NamedTuple):
    """An estimate and its confidence limits, as signed distances from parity toward one limit of a tolerance."""

    lower: float
    value: float
    upper: float
    margin: float  # the equivalence margin: the distance from parity to that limit

    @property
    def is_within_margin(self) -> bool:
        return self.upper <= self.margin

    @property
    def is_beyond_margin(self) -> bool:
        return self.lower > self.margin


@dataclass(frozen=True)
class Tolerance:
    """The equivalence interval `band` of a gap. `parity` is 0 for a difference, and 1 for a ratio."""

    band: Bounds
    parity: float

    def compute_one_sided_intervals(
        self, estimate: Estimate, z: float = Z95
    ) -> tuple[OneSidedInterval, OneSidedInterval]:
        """Return the interval of `estimate` at `z`, oriented toward the lower and the upper limit of `band`."""
        low, high = map(self._compute_signed_distance, estimate.compute_interval(z))
        value = self._compute_signed_distance(estimate.value)
        band_low, band_high = self._band_distances
        return OneSidedInterval(-high, -value, -low, -band_low), OneSidedInterval(low, value, high, band_high)

    def excludes_point_estimate(self, estimate: Estimate) -> bool:
        """Return whether `estimate` is defined, and its point estimate is outside `band`."""
        return estimate.is_defined and not self.band[0] <= estimate.value <= self.band[1]

    def is_exceeded_by(self, estimate: Estimate) -> bool:
        """Return whether `estimate` is defined, and its whole 95% interval is outside `band`."""
        return self.excludes_point_estimate(estimate) and any(
            interval.is_beyond_margin for interval in self.compute_one_sided_intervals(estimate)
        )

    @cached_property
    def _band_distances(self) -> list[float]:
        return [self._compute_signed_distance(limit) for limit in self.band]

    def _compute_signed_distance(self, value: float) -> float:
        """Return the distance from parity. A ratio is on the log scale, so that 2 and 1/2 are equally distant."""
        if not self.parity:
            return value
        return math.log(value) if value else -math.inf


def run_equivalence_test(estimate: Estimate, tolerance: Tolerance, bonferroni_z: float) -> Verdict:
    """Return the verdict on a gap's `estimate`.

    - "within": the 90% interval lies inside `tolerance` (two one-sided tests at 5%).
    - "breach": the 95% interval lies outside `tolerance`, and the interval at `bonferroni_z` excludes parity.
    - "inconclusive": neither holds.

    The multiplicity correction applies to the test against parity, which is the true value of a fair model's gaps.
    Applying it to the test against the tolerance too would require several times as many patients.
    """
    if not estimate.is_defined:
        return "undefined"
    if all(interval.is_within_margin for interval in tolerance.compute_one_sided_intervals(estimate, EQUIVALENCE_Z)):
        return "within"
    if not tolerance.is_exceeded_by(estimate):
        return "inconclusive"
    adjusted = tolerance.compute_one_sided_intervals(estimate, bonferroni_z)
    return "breach" if any(interval.lower > 0 for interval in adjusted) else "inconclusive"


def estimate_sample_multiplier_to_breach(interval: OneSidedInterval, bonferroni_z: float) -> float:
    """Return the factor by which the sample must grow for a breach, if the point estimate stays the same.

    The standard error falls as 1 / sqrt(n). The factor is infinite unless the estimate is finite and beyond the margin.
    """
    if not interval.margin < interval.value < math.inf:
        return math.inf
    standard_error = (interval.value - interval.lower) / Z95
    against_tolerance = Z95 * standard_error / (interval.value - interval.margin)
    against_parity = bonferroni_z * standard_error / interval.value
    return max(against_tolerance, against_parity) ** 2


def estimate_sample_multiplier_to_decide(estimate: Estimate, tolerance: Tolerance, bonferroni_z: float) -> float | None:
    """Return the factor by which the sample must grow for a conclusive verdict, if the point estimate stays the same.

    Return None if it reaches `_MAX_SAMPLE_SIZE_MULTIPLIER`, as for an estimate at the limit of `tolerance`.
    """
    intervals = tolerance.compute_one_sided_intervals(estimate, EQUIVALENCE_Z)
    if all(interval.value < interval.margin for interval in intervals):
        ratios = [(interval.upper - interval.value) / (interval.margin - interval.value) for interval in intervals]
        multiplier = max(ratios) ** 2
    else:
        intervals = tolerance.compute_one_sided_intervals(estimate)
        multiplier = min(estimate_sample_multiplier_to_breach(interval, bonferroni_z) for interval in intervals)
    return multiplier if multiplier < _MAX_SAMPLE_SIZE_MULTIPLIER else None


def round_to_1_significant_digit(value: float) -> int:
    """Round `value` to one significant digit, with a minimum of 1."""
    return max(int(float(f"{value:.1g}")), 1)
