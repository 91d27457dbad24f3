"""Estimate the gaps within sites, and decide whether differences between the sites account for a failed gap."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from icu_fairness.evaluation.analysis_sets import AnalysisSets
from icu_fairness.evaluation.diagnostics.site_calibration import SiteCalibration
from icu_fairness.evaluation.disparities import DisparityTest, GroupMetrics
from icu_fairness.evaluation.exact_results import ExactGroup
from icu_fairness.evaluation.gate.gap_decision import GapDecision, select_reported_failures
from icu_fairness.evaluation.gate.overall_decision import GateDecision
from icu_fairness.evaluation.metrics import CALIBRATION_GAP, GapDefinition
from icu_fairness.stats import intervals
from icu_fairness.stats.intervals import Estimate
from icu_fairness.stats.stratified import StratifiedComparison, StratifiedSample, compute_stratified_placements
from icu_fairness.study import Study
from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray
from icu_fairness.types.result import GapKey, GroupKey, SiteFinding

_MAX_REMAINING_SHARE = 0.5  # of a gap's distance from parity, if the sites are to account for it
_MAX_NAMED_SITES, _MIN_RELATIVE_CONTRIBUTION = 3, 0.25  # the latter is a share of the largest site's


@dataclass(frozen=True, repr=False)
class ExactSiteGap:
    key: GapKey
    is_recent: bool
    estimate: Estimate
    groups: list[ExactGroup]  # both groups, whole and within the sites that they share


class SiteGaps(NamedTuple):
    gaps: list[ExactSiteGap]
    findings: list[SiteFinding]  # one per harmed group


class _WithinSiteEstimator:
    """Compares two groups within the sites that have both, except those whose index is in `excluded_sites`."""

    def __init__(self, analysis_sets: AnalysisSets, excluded_sites: Sequence[int] = ()) -> None:
        stays = analysis_sets.grouping.labelled_stays.stays
        assert stays.site is not None
        self._site_names, self._site_indices = list(stays.site.cat.categories), stays.site.cat.codes.to_numpy()
        self._patient_indices, self._min_patient_count = stays.patient_index, analysis_sets.grouping.min_patient_count
        self._is_included = ~np.isin(np.arange(len(self._site_names)), excluded_sites)
        masks = {analysis_set.name: analysis_set.row_mask for analysis_set in analysis_sets.published}
        self._get_set_rows = cache(lambda name: np.flatnonzero(masks[name]))
        self._get_placements = cache(self._compute_placements)
        self._get_estimate = cache(self._estimate_gap)

    def estimate_gap(self, test: DisparityTest) -> Estimate:
        return self._get_estimate(test.gap, test.group_metrics, test.reference_metrics)

    def list_disclosed_groups(self, test: DisparityTest) -> list[ExactGroup]:
        pair = test.group_metrics, test.reference_metrics
        is_shared = self._compare_groups(test.gap, *pair).shared_strata
        subsets = [metrics.group.select_rows(is_shared[self._get_sites(metrics)]) for metrics in pair]
        return [ExactGroup.from_group(group) for group in (*(metrics.group for metrics in pair), *subsets)]

    def list_contributing_sites(self, test: DisparityTest, exempt_sites: list[int]) -> list[str]:
        comparison = self._compare_groups(test.gap, test.group_metrics, test.reference_metrics)
        contributions = comparison.compute_stratum_contributions() * (
            comparison.count_clusters() >= self._min_patient_count
        )
        min_contribution = max(_MIN_RELATIVE_CONTRIBUTION * contributions.max(), 0)
        contributions[exempt_sites] = 0
        largest = np.argsort(-contributions, kind="stable")[:_MAX_NAMED_SITES]
        return [self._site_names[index] for index in largest if contributions[index] > min_contribution]

    def _estimate_gap(self, gap: GapDefinition, group: GroupMetrics, reference: GroupMetrics) -> Estimate:
        if gap.components:
            first, second = (self._get_estimate(component, group, reference) for component in gap.components)
            return intervals.estimate_mean_absolute_value(first, second)
        comparison = self._compare_groups(gap, group, reference)
        estimate = comparison.estimate_ratio() if gap.parity else comparison.estimate_difference()
        if gap.name != "auroc_gap" or not estimate.is_defined:
            return estimate
        # DeLong's variance has a second term, from the non-events' placements.
        mirrored = self._compare_groups(gap, group, reference, outcome=False).estimate_difference()
        return intervals.estimate_difference(estimate, intervals.scale_estimate(mirrored, 1, -mirrored.value))

    def _compare_groups(
        self, gap: GapDefinition, group: GroupMetrics, reference: GroupMetrics, outcome: bool = True
    ) -> StratifiedComparison:
        name = (gap.components or [gap])[0].name
        first, second = (self._build_sample(name, metrics, outcome) for metrics in (group, reference))
        return StratifiedComparison(first, second, len(self._site_names))

    def _build_sample(self, gap_name: str, metrics: GroupMetrics, outcome: bool) -> StratifiedSample:
        """Return the rate that the gap compares. For the AUROC, it is the mean placement of stays with `outcome`."""
        predictions, y_true = metrics.predictions, metrics.group.y_true
        numerators, denominators = predictions.y_pred.astype(float), np.ones(len(y_true))
        row_mask: BoolArray = np.ones(len(y_true), dtype=bool)
        if gap_name == "auroc_gap":
            numerators = self._get_placements(metrics)
            row_mask = (y_true == outcome) & ~np.isnan(numerators)
        elif gap_name == CALIBRATION_GAP.name:
            risks = expit(predictions.scores.pooled_log_odds)
            numerators, denominators = y_true.astype(float), predictions.scores.levels.expand_to_stays(risks, risks)
        elif gap_name != "disparate_impact":
            row_mask = ~y_true if gap_name == "false_positive_rate_gap" else y_true
        row_mask = row_mask & self._is_included[self._get_sites(metrics)]
        rows = self._get_cohort_rows(metrics)[row_mask]
        return StratifiedSample(
            self._site_indices[rows], numerators[row_mask], denominators[row_mask], self._patient_indices[rows]
        )

    def _compute_placements(self, metrics: GroupMetrics) -> FloatArray:
        return compute_stratified_placements(
            metrics.group.y_true, metrics.predictions.y_score, self._get_sites(metrics)
        )

    def _get_sites(self, metrics: GroupMetrics) -> IndexArray:
        return self._site_indices[self._get_cohort_rows(metrics)]

    def _get_cohort_rows(self, metrics: GroupMetrics) -> IndexArray:
        return self._get_set_rows(metrics.group.analysis_set_name)[metrics.group.row_indices]


def estimate_site_gaps(
    gate: GateDecision, analysis_sets: AnalysisSets, calibration: SiteCalibration, study: Study
) -> SiteGaps:
    """Estimate within sites each attribute's gaps over the whole period, and each other that the report names.

    An attribute that is the site itself is left out, since its gaps are between sites by definition.
    """

    def is_by_site(test: DisparityTest) -> bool:
        return any(study.groups[name].column == study.cohort.site for name, _ in test.group_metrics.group.components)

    estimator = _WithinSiteEstimator(analysis_sets)
    failures = [item for item in select_reported_failures(gate.failures) if not is_by_site(item.disparity_test)]
    gaps = []
    for is_recent, statuses in ((False, gate.cumulative_statuses), (True, gate.recent_statuses)):
        for key, status in statuses.items():
            test, is_failure = status.decision.disparity_test, any(status.decision is item for item in failures)
            is_required = key.attribute in study.groups and not is_recent and not is_by_site(test)
            if (is_failure or is_required) and test.estimate.is_defined:
                gaps.append(
                    ExactSiteGap(key, is_recent, estimator.estimate_gap(test), estimator.list_disclosed_groups(test))
                )
    failures_by_group: dict[GroupKey, list[GapDecision]] = {}
    for decision in failures:
        failures_by_group.setdefault(decision.harmed_group, []).append(decision)
    outliers = [site for site in calibration.sites if site.is_outlier]
    typical_estimator = _WithinSiteEstimator(analysis_sets, [site.index for site in outliers])
    findings = []
    for decisions in failures_by_group.values():
        finding = _decide_finding(decisions, estimator, calibration)
        if finding.gap == "within_sites" and outliers and _is_confined(decisions, estimator, typical_estimator):
            finding = finding.model_copy(update={"gap": "at_outliers", "sites": [site.name for site in outliers]})
        findings.append(finding)
    return SiteGaps(gaps, findings)


def _list_equivalent_tests(decision: GapDecision) -> list[DisparityTest]:
    """Return the gaps of which any one, if the sites account for it, shows that they account for `decision`.

    A gap in the flags keeps, within sites, the part that event rates cause. Its excess lies in the calibration.
    """
    test = decision.disparity_test
    if test.gap.is_threshold_dependent and decision.cause != "ranking" and not decision.is_strict:
        return [_to_calibration_test(test), test]
    return [test]


def _to_calibration_test(test: DisparityTest) -> DisparityTest:
    return replace(test, gap=CALIBRATION_GAP, tolerance=None, is_at_equal_score=True)


def _decide_finding(
    failures: list[GapDecision], estimator: _WithinSiteEstimator, calibration: SiteCalibration
) -> SiteFinding:
    """Decide what the sites have to do with `failures`, which all harm one group."""
    attribute, group = failures[0].harmed_group
    explained_tests = []
    for decision in failures:
        test, tests = decision.disparity_test, _list_equivalent_tests(decision)
        if explained := [item for item in tests if _is_mostly_gone(item, item.estimate, estimator.estimate_gap(item))]:
            explained_tests.append(explained[0])
        elif _has_gap_within_sites(test, estimator.estimate_gap(test)):
            return SiteFinding(attribute=attribute, group=group, gap="within_sites")
    if not explained_tests:
        return SiteFinding(attribute=attribute, group=group, gap="confounded")
    sites = estimator.list_contributing_sites(explained_tests[0], calibration.list_better_calibrated_sites())
    return SiteFinding(attribute=attribute, group=group, gap="between_sites", sites=sites)


def _is_confined(failures: list[GapDecision], estimator: _WithinSiteEstimator, subset: _WithinSiteEstimator) -> bool:
    """Return whether the calibration gap of each of `failures` is mostly gone within the sites of `subset`."""
    tests = [_to_calibration_test(decision.disparity_test) for decision in failures]
    return all(_is_mostly_gone(test, estimator.estimate_gap(test), subset.estimate_gap(test)) for test in tests)


def _is_mostly_gone(test: DisparityTest, before: Estimate, after: Estimate) -> bool:
    """Return whether `after` is shown to be smaller than `before`, is at most half of it, and is no breach."""
    if not (after.is_defined and before.is_defined):
        return False
    low, high = after.compute_interval()
    whole, remaining = (
        math.log(max(value, 1e-9)) if test.gap.parity else value for value in (before.value, after.value)
    )
    is_breach = test.tolerance is not None and test.tolerance.is_exceeded_by(after)
    return not low <= before.value <= high and remaining * whole < _MAX_REMAINING_SHARE * whole**2 and not is_breach


def _has_gap_within_sites(test: DisparityTest, within: Estimate) -> bool:
    low, high = within.compute_interval()
    return low > test.gap.parity if test.estimate.value > test.gap.parity else high < test.gap.parity
