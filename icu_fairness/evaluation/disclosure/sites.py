"""Disclosure control for the figures by site."""

from icu_fairness.evaluation.analysis_sets import AnalysisSet, AnalysisSets
from icu_fairness.evaluation.diagnostics.site_calibration import ExactSite, SiteCalibration
from icu_fairness.evaluation.diagnostics.site_gaps import ExactSiteGap
from icu_fairness.evaluation.disclosure.differencing import select_publishable_sites
from icu_fairness.evaluation.disclosure.policy import TWO_DECIMALS_DENOMINATOR, DisclosurePolicy
from icu_fairness.evaluation.evaluate import ExactSites
from icu_fairness.types.result import Site, SiteAnalysis, SiteGap


def suppress_small_cells_in_sites(
    exact: ExactSites, analysis_sets: AnalysisSets, subgroups: list[AnalysisSet], policy: DisclosurePolicy
) -> SiteAnalysis:
    """Like a breach, an outlier is still named if its figures are suppressed."""
    calibration = exact.calibration
    # Selecting by the observed events alone would show the small sites that happened to have many, or none.
    candidates = [
        site.index
        for site in calibration.sites
        if site.is_outlier or site.expected_event_count * calibration.typical_ratio >= policy.min_cell
        if site.observed_expected.is_defined and not policy.is_suppressed(site.group)
    ]
    publishable = select_publishable_sites(analysis_sets, subgroups, policy.differencing_risks, candidates)
    return SiteAnalysis(
        column=exact.column,
        count=exact.site_count,
        typical_observed_expected=policy.round_rate(calibration.typical_ratio, 1) if publishable else None,
        sites=[
            _build_site(site, calibration, site.index in publishable, policy)
            for site in calibration.sites
            if site.index in publishable or site.is_outlier
        ],
        gaps=[_build_site_gap(gap, policy) for gap in exact.gaps.gaps],
        findings=exact.gaps.findings,
    )


def _build_site(exact: ExactSite, calibration: SiteCalibration, is_publishable: bool, policy: DisclosurePolicy) -> Site:
    is_high = exact.observed_expected.value > calibration.typical_ratio
    site = Site(name=exact.name, outlier=("high" if is_high else "low") if exact.is_outlier else None)
    if not is_publishable:
        return site.model_copy(update={"withheld": True})
    fields = policy.build_observed_expected_fields(exact.group, exact.expected_event_count, exact.observed_expected)
    return site.model_copy(update=fields)


def _build_site_gap(exact: ExactSiteGap, policy: DisclosurePolicy) -> SiteGap:
    gap = SiteGap(**exact.key._asdict(), is_recent=exact.is_recent)
    if exact.estimate.is_defined and any(map(policy.is_suppressed, exact.groups)):
        return gap.model_copy(update={"withheld": True})
    return gap.model_copy(update=policy.round_estimate(exact.estimate, TWO_DECIMALS_DENOMINATOR))
