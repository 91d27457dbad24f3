"""Mantel-Haenszel estimates: compare two samples' rates within strata, such as hospitals.

The variances are cluster-robust. They hold for a few large strata, and for thousands that have a few rows each.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import ndtri

from icu_fairness.stats.intervals import Estimate, make_normal_estimate, make_undefined_estimate
from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray
from icu_fairness.types.messages import Code

_PSEUDO_VARIANCE = 0.25  # that of one row, so that constant values do not give an interval of zero width
_CONTRIBUTION_ALPHA = 0.05  # for all strata together


class StratifiedSample(NamedTuple):
    """One item per row. A rate is the sum of `numerators` over the sum of `denominators`."""

    strata: NDArray[np.integer]
    numerators: FloatArray
    denominators: FloatArray
    cluster_ids: IndexArray


@dataclass(frozen=True, repr=False)
class StratifiedComparison:
    first: StratifiedSample
    second: StratifiedSample
    stratum_count: int

    @cached_property
    def _numerators(self) -> FloatArray:
        """The totals, with one row per sample and one column per stratum."""
        return np.array([np.bincount(item.strata, item.numerators, self.stratum_count) for item in self._samples])

    @cached_property
    def _denominators(self) -> FloatArray:
        return np.array([np.bincount(item.strata, item.denominators, self.stratum_count) for item in self._samples])

    @cached_property
    def _weights(self) -> FloatArray:
        """A sample's weight in a stratum is the other sample's share of it."""
        return _compute_ratios(self._denominators[::-1], self._denominators.sum(axis=0))

    @property
    def _samples(self) -> tuple[StratifiedSample, StratifiedSample]:
        return self.first, self.second

    @property
    def shared_strata(self) -> BoolArray:
        """The mask of the strata that have both samples. The others do not enter an estimate."""
        return np.asarray((self._denominators > 0).all(axis=0))

    def count_clusters(self) -> IndexArray:
        """Return the number of distinct clusters in each stratum."""
        pairs = np.concatenate([item.cluster_ids * self.stratum_count + item.strata for item in self._samples])
        return np.bincount(pd.unique(pairs) % self.stratum_count, minlength=self.stratum_count)

    def estimate_difference(self) -> Estimate:
        """Estimate the first sample's rate minus the second's."""
        if not (total_weight := self._weights[0] @ self._denominators[0]):
            return make_undefined_estimate(Code.NO_SHARED_SITES)
        first_total, second_total = (self._weights * self._numerators).sum(axis=1)
        difference = (first_total - second_total) / total_weight
        pooled_rates = _compute_ratios(self._numerators.sum(axis=0), self._denominators.sum(axis=0))
        signed_weights = self._weights * [[1], [-1]]
        variance = self._sum_squared_influence(pooled_rates + difference * signed_weights, signed_weights)
        return make_normal_estimate(difference, math.sqrt(variance) / total_weight)

    def estimate_ratio(self) -> Estimate:
        """Estimate the first sample's rate over the second's, with a Wald interval on the log scale."""
        first_total, second_total = (self._weights * self._numerators).sum(axis=1)
        if not first_total or not second_total:
            return make_undefined_estimate(Code.NO_SHARED_SITES)
        ratio = float(first_total / second_total)
        second_rates = _compute_ratios(self._numerators.sum(axis=0), [ratio, 1] @ self._denominators)
        variance = self._sum_squared_influence(np.outer([ratio, 1], second_rates), self._weights * [[1], [-ratio]])
        standard_error = min(math.sqrt(variance) / first_total, 10)  # the cap keeps exp() finite
        return Estimate(ratio, lambda z: (ratio * math.exp(-z * standard_error), ratio * math.exp(z * standard_error)))

    def compute_stratum_contributions(self) -> FloatArray:
        """Return what each stratum adds to the size of the crude difference, by its atypical rate and its mix.

        It is 0 for a stratum whose rate is not shown to differ from the typical one.
        """
        numerators, denominators = self._numerators.sum(axis=0), self._denominators.sum(axis=0)
        rates = _compute_ratios(numerators, denominators)
        deviations = rates - compute_typical_rate(rates, denominators)
        residuals = np.concatenate([item.numerators - rates[item.strata] * item.denominators for item in self._samples])
        critical_value = ndtri(_CONTRIBUTION_ALPHA / self.stratum_count / 2) ** 2
        is_atypical = deviations**2 * denominators > critical_value * (residuals @ residuals) / denominators.sum()
        first_shares, second_shares = self._denominators / self._denominators.sum(axis=1, keepdims=True)
        first_rate, second_rate = self._numerators.sum(axis=1) / self._denominators.sum(axis=1)
        return np.sign(first_rate - second_rate) * (first_shares - second_shares) * deviations * is_atypical

    def _sum_squared_influence(self, fitted_rates: FloatArray, weights: FloatArray) -> float:
        """Both arguments have one row per sample and one column per stratum."""
        row_counts = sum(np.bincount(item.strata, minlength=self.stratum_count) for item in self._samples)
        # Each stratum's fitted rate uses one degree of freedom, which is half of them in a stratum of two rows.
        weights = weights * np.sqrt(row_counts / np.maximum(row_counts - 1, 1))
        influence = [
            weight[item.strata] * (item.numerators - rate[item.strata] * item.denominators)
            for item, rate, weight in zip(self._samples, fitted_rates, weights, strict=True)
        ]
        cluster_ids = np.concatenate([item.cluster_ids for item in self._samples])
        cluster_influence = np.bincount(cluster_ids, np.concatenate(influence))
        return float(cluster_influence @ cluster_influence) + _PSEUDO_VARIANCE


def compute_typical_rate(rates: FloatArray, denominators: FloatArray) -> float:
    """Return a weighted median of `rates`. The weights grow slowly, so that one large stratum does not decide it."""
    return float(np.quantile(rates, 0.5, weights=np.sqrt(denominators), method="inverted_cdf"))


def compute_stratified_placements(y_true: BoolArray, y_score: FloatArray, strata: NDArray[np.integer]) -> FloatArray:
    """Return the share of its stratum's rows of the other outcome that each row is correctly ranked against.

    The mean over the events, or over the non-events, is the stratum's AUROC. It is NaN where the stratum lacks either.
    """
    scores = pd.Series(y_score)
    by_stratum, by_outcome = scores.groupby(strata), scores.groupby(2 * strata.astype(np.intp) + y_true)
    lower_share = (by_stratum.rank() - by_outcome.rank()) / (
        by_stratum.transform("size") - by_outcome.transform("size")
    )
    return np.where(y_true, lower_share, 1 - lower_share)


def _compute_ratios(numerators: FloatArray, denominators: FloatArray) -> FloatArray:
    """A ratio is 0 where its denominator is."""
    return numerators / np.where(denominators > 0, denominators, np.inf)
