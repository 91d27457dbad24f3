"""Observed over expected events at each site, for the funnel plot, and the sites that differ from the typical one."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from icu_fairness.evaluation.analysis_sets import AnalysisSets
from icu_fairness.evaluation.exact_results import ExactGroup
from icu_fairness.evaluation.gate.equivalence_test import Tolerance, run_equivalence_test
from icu_fairness.evaluation.group_predictions import GroupPredictions
from icu_fairness.stats import intervals
from icu_fairness.stats.intervals import Estimate
from icu_fairness.stats.stratified import compute_typical_rate
from icu_fairness.types.messages import Code

_TYPICAL_RATIO_PASS_COUNT = 2


@dataclass(frozen=True, repr=False)
class ExactSite:
    index: int  # into the categories of `Stays.site`
    name: str
    group: ExactGroup
    expected_event_count: float
    observed_expected: Estimate
    is_outlier: bool


@dataclass(frozen=True, repr=False)
class SiteCalibration:
    sites: list[ExactSite]
    typical_ratio: float

    def list_better_calibrated_sites(self) -> list[int]:
        """Return the indices of the sites whose risks are nearer to correct than the typical site's."""
        return [
            site.index
            for site in self.sites
            if not _is_less_calibrated(site.observed_expected.value, self.typical_ratio)
        ]


def _is_less_calibrated(ratio: float, other_ratio: float) -> bool:
    return not min(other_ratio, 1 / other_ratio) <= ratio <= max(other_ratio, 1 / other_ratio)


def compute_site_calibration(
    predictions: GroupPredictions, analysis_sets: AnalysisSets, tolerance: Tolerance, alpha: float
) -> SiteCalibration:
    """Measure each site. `predictions` are the audited model's, for all stays of `analysis_sets.audited`.

    A site is an outlier if its ratio to the typical site is a breach of `tolerance`, with `alpha` shared by all sites,
    unless its risks are nearer to correct than the typical site's.
    """
    labels = analysis_sets.grouping.labelled_stays.stays.site
    assert labels is not None
    labels, risk = labels[analysis_sets.audited.row_mask], predictions.risk
    rows_by_site = dict(sorted(labels.groupby(labels.cat.codes).indices.items()))
    groups = [predictions.group.select_rows(rows) for rows in rows_by_site.values()]
    ratios = [
        intervals.estimate_poisson_rate(group.y_true, risk[rows], group.clusters, Code.RISKS_ALL_ZERO)
        for group, rows in zip(groups, rows_by_site.values(), strict=True)
    ]
    observed = np.array([group.y_true.sum() for group in groups], dtype=float)
    expected = np.array([risk[rows].sum() for rows in rows_by_site.values()])
    has_min_size = (
        np.array([group.clusters.cluster_count for group in groups]) >= analysis_sets.grouping.min_patient_count
    )
    bonferroni_z = -float(ndtri(alpha / len(groups) / 2))
    # Against the pooled ratio, one large outlier would make every other site an outlier too.
    typical_ratio = compute_typical_rate((observed + 0.5) / (expected + 0.5), expected + 0.5)
    for _ in range(_TYPICAL_RATIO_PASS_COUNT):
        relative_ratios = (intervals.scale_estimate(ratio, 1 / typical_ratio) for ratio in ratios)
        is_outlier = has_min_size & np.array(
            [run_equivalence_test(item, tolerance, bonferroni_z) == "breach" for item in relative_ratios]
        )
        typical_ratio = float((observed[~is_outlier].sum() + 0.5) / (expected[~is_outlier].sum() + 0.5))
    is_outlier &= np.array([_is_less_calibrated(ratio.value, typical_ratio) for ratio in ratios])
    sites = [
        ExactSite(index, labels.cat.categories[index], ExactGroup.from_group(group), float(total), ratio, bool(flag))
        for index, group, total, ratio, flag in zip(rows_by_site, groups, expected, ratios, is_outlier, strict=True)
    ]
    return SiteCalibration(sites, typical_ratio)
