"""Point estimates with cluster-robust confidence intervals that remain valid at small and zero counts.

All intervals are in closed form, so they cost one pass over the stays. Score intervals (Wilson, Poisson score) have
good coverage at 95%. With few events they are far too narrow at the critical values of a multiplicity-corrected test,
so exact intervals (Clopper-Pearson, Garwood) replace them above `_MIN_Z_FOR_EXACT_INTERVAL`. docs/methods.md lists the
interval of each metric.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, gammaincinv, ndtr, ndtri

from icu_fairness.types.arrays import BoolArray, FloatArray
from icu_fairness.types.messages import Code

Z95 = float(ndtri(0.975))
_MIN_Z_FOR_EXACT_INTERVAL = 2.3  # a 95% interval uses z up to 2.24, in `estimate_mean_absolute_value`
_PSEUDO_EVENT_COUNT = 4
_CLUSTERS_PER_CHUNK = 8_192  # a chunk's table of counts then fits in the CPU cache
Bounds = tuple[float, float]
NumericArray = NDArray[np.float64] | NDArray[np.bool_]


@dataclass(frozen=True)
class Estimate:
    """A point estimate, with its confidence interval at any confidence level."""

    value: float  # NaN if `undefined_reason` is set
    bounds: Callable[[float], Bounds] | None = None  # maps a critical value z to the interval; None for a count
    undefined_reason: Code | None = None

    def compute_interval(self, z: float = Z95) -> Bounds:
        """Return the (lower, upper) confidence limits at the critical value `z`."""
        return self.bounds(z) if self.bounds else (self.value, self.value)

    @property
    def is_defined(self) -> bool:
        return self.undefined_reason is None


def make_undefined_estimate(reason: Code) -> Estimate:
    return Estimate(math.nan, undefined_reason=reason)


class ClusterIndex:
    """Maps each row to its cluster (patient), the independent sampling unit.

    The rows of one cluster must be contiguous in `cluster_ids`.
    """

    def __init__(self, cluster_ids: NDArray[np.integer]) -> None:
        is_first = np.ones(len(cluster_ids), dtype=bool)
        is_first[1:] = cluster_ids[1:] != cluster_ids[:-1]
        self.row_clusters = is_first.cumsum(dtype=np.int32) - 1  # each row's cluster, numbered from 0
        self.cluster_count = int(np.count_nonzero(is_first))

    @property
    def _has_only_singletons(self) -> bool:
        return self.cluster_count == len(self.row_clusters)

    def sum_by_cluster(self, values: NumericArray) -> FloatArray:
        sums = values if self._has_only_singletons else np.bincount(self.row_clusters, values)
        return np.asarray(sums, dtype=np.float64)

    def count_clusters_with(self, row_mask: BoolArray) -> int:
        """Count the clusters that have at least one row in `row_mask`."""
        clusters = self.row_clusters[np.flatnonzero(row_mask)]
        return int(np.count_nonzero(clusters[1:] != clusters[:-1])) + bool(len(clusters))

    def compute_cell_moments(self, row_cells: NDArray[np.integer], cell_count: int) -> tuple[FloatArray, FloatArray]:
        """Return the column sums and the cross-product matrix of the clusters-by-cells table of row counts.

        `row_cells` is each row's cell, in range(`cell_count`). The two moments are sufficient for the cluster-robust
        variance of any ratio of weighted cell counts.
        """
        if self._has_only_singletons:
            totals = np.bincount(row_cells, minlength=cell_count).astype(float)
            return totals, np.diag(totals)
        totals, cross_products = np.zeros(cell_count), np.zeros((cell_count, cell_count))
        chunk_starts = np.arange(0, self.cluster_count, _CLUSTERS_PER_CHUNK, dtype=np.int32)
        for start, end in itertools.pairwise([*np.searchsorted(self.row_clusters, chunk_starts), len(row_cells)]):
            flat_indices = (self.row_clusters[start:end] - self.row_clusters[start]) * cell_count + row_cells[start:end]
            chunk_size = self.row_clusters[end - 1] - self.row_clusters[start] + 1
            counts = np.bincount(flat_indices, minlength=chunk_size * cell_count).reshape(-1, cell_count).astype(float)
            totals += np.ones(chunk_size) @ counts
            cross_products += counts.T @ counts
        return totals, cross_products


def estimate_binomial_proportion(proportion: float, sample_size: float) -> Estimate:
    """Return `proportion` with Wilson's interval or, at large z, Clopper-Pearson's. `sample_size` may be fractional."""

    def compute_lower_limit(p: float, z: float) -> float:
        if p <= 0:
            return 0.0
        if z > _MIN_Z_FOR_EXACT_INTERVAL:  # Clopper-Pearson
            return float(betaincinv(p * sample_size, (1 - p) * sample_size + 1, ndtr(-z)))
        half_width = z * math.sqrt(p * (1 - p) / sample_size + (z / (2 * sample_size)) ** 2)
        return max((p + z**2 / (2 * sample_size) - half_width) / (1 + z**2 / sample_size), 0.0)

    return Estimate(
        proportion, lambda z: (compute_lower_limit(proportion, z), 1 - compute_lower_limit(1 - proportion, z))
    )


def estimate_clustered_proportion(values: NumericArray, clusters: ClusterIndex) -> Estimate:
    """Return the mean of `values`, which lie in [0, 1], with a cluster-robust Wilson interval."""
    sums, sizes = clusters.sum_by_cluster(values), np.bincount(clusters.row_clusters).astype(float)
    cross_products = [[sums @ sums, sums @ sizes], [sums @ sizes, sizes @ sizes]]
    return estimate_proportion_from_moments(
        np.array([sums.sum(), len(values)]), np.array(cross_products), Code.NO_STAYS
    )


def estimate_proportion_from_moments(totals: FloatArray, cross_products: FloatArray, empty_reason: Code) -> Estimate:
    """Return a proportion with Wilson's interval on the effective sample size, which allows for clustering.

    `totals` is (numerator, denominator). `cross_products` is the 2 x 2 sum, over clusters, of the outer products of
    each cluster's (numerator, denominator). A denominator of 0 gives an undefined estimate with `empty_reason`.
    """
    numerator, denominator = totals.tolist()
    if not denominator:
        return make_undefined_estimate(empty_reason)
    proportion = min(numerator / denominator, 1.0)
    (numerator_squares, cross_term), (_, denominator_squares) = cross_products.tolist()
    squared_residuals = max(numerator_squares - 2 * proportion * cross_term + proportion**2 * denominator_squares, 0)
    # Few events estimate the design effect poorly, so add pseudo-events with an intraclass correlation of 1.
    variance = squared_residuals + _PSEUDO_EVENT_COUNT * denominator_squares / denominator
    binomial_variance = denominator * proportion * (1 - proportion) + _PSEUDO_EVENT_COUNT
    return estimate_binomial_proportion(proportion, denominator * binomial_variance / variance)


def estimate_poisson_rate(
    events: NumericArray, exposure: NumericArray, clusters: ClusterIndex, empty_reason: Code
) -> Estimate:
    """Return sum(`events`) / sum(`exposure`), with a quasi-Poisson score interval or, at large z, Garwood's.

    The dispersion is estimated from the residuals of `clusters`. Zero exposure gives an undefined estimate with
    `empty_reason`.
    """
    event_count, total_exposure = float(events.sum()), float(exposure.sum())
    if not total_exposure:
        return make_undefined_estimate(empty_reason)
    residuals = clusters.sum_by_cluster(events - event_count / total_exposure * exposure)
    dispersion = float(residuals @ residuals + 1) / (event_count + 1)

    def compute_bounds(z: float) -> Bounds:
        if z > _MIN_Z_FOR_EXACT_INTERVAL:  # Garwood
            scale = max(dispersion, 1.0)  # few events can underestimate the dispersion, so it may only widen
            low = gammaincinv(event_count / scale, ndtr(-z)) if event_count else 0.0
            high = gammaincinv(event_count / scale + 1, ndtr(z))
            return float(low) * scale / total_exposure, float(high) * scale / total_exposure
        centre = event_count + z**2 * dispersion / 2
        half_width = z * math.sqrt(dispersion * (event_count + z**2 * dispersion / 4))
        return max(centre - half_width, 0.0) / total_exposure, (centre + half_width) / total_exposure

    return Estimate(event_count / total_exposure, compute_bounds)


def estimate_mean_paired_difference(differences: FloatArray, clusters: ClusterIndex, step: float) -> Estimate:
    """Return the mean of the paired `differences`, with a cluster-robust Wald interval.

    A pseudo-count of 0.5 at each of +`step` and -`step` keeps the variance positive when few or no pairs differ.
    """
    if not len(differences):
        return make_undefined_estimate(Code.NO_STAYS)
    mean = float(differences.mean())
    residuals = clusters.sum_by_cluster(differences - mean)
    return make_normal_estimate(mean, math.sqrt(residuals @ residuals + step**2) / len(differences))


def make_normal_estimate(value: float, standard_error: float) -> Estimate:
    """Return `value` with a Wald interval."""
    return Estimate(float(value), lambda z: (value - z * standard_error, value + z * standard_error))


def scale_standard_error(estimate: Estimate, factor: float) -> Estimate:
    """Return `estimate` with its standard error multiplied by `factor`."""
    if estimate.bounds is None or factor == 1:
        return estimate
    return Estimate(estimate.value, lambda z: estimate.compute_interval(z * factor))


def scale_estimate(estimate: Estimate, factor: float, offset: float = 0.0) -> Estimate:
    """Return the estimate of `offset` + `factor` * `estimate`."""

    def compute_bounds(z: float) -> Bounds:
        low, high = sorted(offset + factor * bound for bound in estimate.compute_interval(z))
        return low, high

    return Estimate(offset + factor * estimate.value, compute_bounds) if estimate.is_defined else estimate


def estimate_difference(first: Estimate, second: Estimate, correlation: float = 0.0) -> Estimate:
    """Return `first` - `second`, with an interval by the method of variance estimates recovery (MOVER).

    `correlation` is that between the two estimates. For two independent proportions, this is Newcombe's interval.
    """
    if not (first.is_defined and second.is_defined):
        return second if first.is_defined else first
    value = first.value - second.value

    def combine_margins(a: float, b: float) -> float:
        return math.sqrt(max(a * a + b * b - 2 * correlation * a * b, 0))

    def compute_bounds(z: float) -> Bounds:
        (low_1, high_1), (low_2, high_2) = first.compute_interval(z), second.compute_interval(z)
        lower_margin = combine_margins(first.value - low_1, high_2 - second.value)
        upper_margin = combine_margins(high_1 - first.value, second.value - low_2)
        return value - lower_margin, value + upper_margin

    return Estimate(value, compute_bounds)


def estimate_ratio(first: Estimate, second: Estimate, zero_denominator_reason: Code) -> Estimate:
    """Return `first` / `second` for independent estimates, with a MOVER interval, which is finite when `first` is 0."""
    if not (first.is_defined and second.is_defined):
        return second if first.is_defined else first
    if not second.value:
        return make_undefined_estimate(zero_denominator_reason)

    def compute_lower_limit(
        numerator: float, numerator_low: float, denominator: float, denominator_high: float
    ) -> float:
        a, b = numerator_low * (2 * numerator - numerator_low), denominator_high * (2 * denominator - denominator_high)
        product = numerator * denominator
        return a / (product + math.sqrt(max(product**2 - a * b, 0))) if a > 0 else 0.0

    def compute_bounds(z: float) -> Bounds:
        (low_1, high_1), (low_2, high_2) = first.compute_interval(z), second.compute_interval(z)
        inverse_low = compute_lower_limit(second.value, low_2, first.value, high_1)
        high = 1 / inverse_low if inverse_low else math.inf
        return compute_lower_limit(first.value, low_1, second.value, high_2), high

    return Estimate(first.value / second.value, compute_bounds)


def estimate_absolute_value(estimate: Estimate) -> Estimate:
    """Return |`estimate`|. Its lower limit is 0 if the interval of `estimate` contains 0."""

    def compute_bounds(z: float) -> Bounds:
        low, high = estimate.compute_interval(z)
        return max(low, -high, 0.0), max(-low, high)

    return Estimate(abs(estimate.value), compute_bounds) if estimate.is_defined else estimate


def estimate_mean_absolute_value(first: Estimate, second: Estimate) -> Estimate:
    """Return (|`first`| + |`second`|) / 2, for two differences of proportions.

    It equals the larger of |first + second| / 2 and |first - second| / 2, each of which has a MOVER interval.
    """
    contrasts = [
        estimate_absolute_value(scale_estimate(estimate_difference(first, scale_estimate(second, sign)), 0.5))
        for sign in (1, -1)
    ]
    if not contrasts[0].is_defined:
        return contrasts[0]

    def compute_bounds(z: float) -> Bounds:
        bonferroni_z = -float(ndtri(ndtr(-z) / 2))  # two tests: either contrast can raise the lower limit above 0
        low = max(contrast.compute_interval(bonferroni_z)[0] for contrast in contrasts)
        return low, min(max(contrast.compute_interval(z)[1] for contrast in contrasts), 1.0)

    return Estimate((abs(first.value) + abs(second.value)) / 2, compute_bounds)
