"""Describe and tabulate the audited model by site: what the sites account for, their outliers, and the gaps within."""

from collections.abc import Iterator

from icu_fairness.report.formatting import format_per_100
from icu_fairness.report.i18n import tr
from icu_fairness.report.messages import format_site_list
from icu_fairness.report.narrative.phrases import format_recent_window
from icu_fairness.report.result_view import ResultView
from icu_fairness.report.tables import build_observed_expected_row
from icu_fairness.report.text_table import TableCell, TextTable
from icu_fairness.types.messages import translatable
from icu_fairness.types.result import GroupKey, MetricEstimate, Site, SiteFinding, SiteGap

_MAX_TABULATED_SITES = 50
_OUTLIER_TEXTS = {
    "high": translatable("At {sites}, its risks are too low, compared with the other sites."),
    "low": translatable("At {sites}, its risks are too high, compared with the other sites."),
}


def find_site_finding(view: ResultView, harmed_group: GroupKey) -> SiteFinding | None:
    findings = view.findings.site_analysis.findings if view.findings.site_analysis else []
    return next((finding for finding in findings if (finding.attribute, finding.group) == harmed_group), None)


def list_responsible_sites(view: ResultView) -> list[str]:
    """Return the sites that contribute most to any failed gap that the sites account for."""
    findings = view.findings.site_analysis.findings if view.findings.site_analysis else []
    return list(dict.fromkeys(site for finding in findings for site in finding.sites))


def format_sites(view: ResultView, names: list[str]) -> str:
    return format_site_list([view.get_site_label(name) for name in names])


def describe_site_finding(view: ResultView, finding: SiteFinding, patients: str) -> Iterator[str]:
    """Yield the sentences of "Why" on the gaps of `patients`, the harmed group of `finding`."""
    if finding.gap == "within_sites":
        if view.findings.site_analysis and view.findings.site_analysis.count > 1:
            yield tr("The gap is found within sites too.")
    elif finding.gap == "at_outliers":
        yield tr(
            "For {groups}, the gap is found mostly at {sites}.",
            groups=patients,
            sites=format_sites(view, finding.sites),
        )
    elif finding.gap == "confounded":
        yield tr("For {groups}, the gap cannot be told from a difference between sites.", groups=patients)
    elif not finding.sites:
        yield tr("For {groups}, most of the gap is a difference between many sites.", groups=patients)
    else:
        yield tr(
            "For {groups}, most of the gap is a difference between sites, above all at {sites}.",
            groups=patients,
            sites=format_sites(view, finding.sites),
        )
        yield from _describe_site_calibration(view, finding.sites[0])
    if finding.gap == "between_sites" and _has_remaining_gap(view, finding):
        yield tr("A smaller gap remains within sites.")


def _has_remaining_gap(view: ResultView, finding: SiteFinding) -> bool:
    """Return whether a calibration gap of the finding's group differs from parity within sites, as it does overall."""
    gaps = (
        {(gap.key, gap.is_recent): gap for gap in view.findings.site_analysis.gaps}
        if view.findings.site_analysis
        else {}
    )
    for failure in view.gate_failures:
        overall = view.get_gap_row(failure, "observed_expected_ratio")
        if (
            (failure.attribute, failure.harmed_group) == (finding.attribute, finding.group)
            and overall
            and overall.value
        ):
            gap = gaps.get((overall.key, overall.side == "recent"))
            if gap and gap.low and gap.high and (gap.low > 1 if overall.value > 1 else gap.high < 1):
                return True
    return False


def _describe_site_calibration(view: ResultView, name: str) -> Iterator[str]:
    analysis = view.findings.site_analysis
    site = next((site for site in _list_outliers(view) if site.name == name), None)
    if analysis and analysis.typical_observed_expected and site and site.observed_expected is not None:
        yield tr(
            "At {sites}, all patients together have {own} {events} for every 100 that the model expects, against "
            "{other} at a typical site.",
            sites=format_sites(view, [name]),
            own=format_per_100(site.observed_expected),
            other=format_per_100(analysis.typical_observed_expected),
        )


def describe_outlying_sites(view: ResultView) -> list[str]:
    """Name the outliers that the rest of the first screen does not."""
    responsible_sites = list_responsible_sites(view)
    outliers = [site for site in _list_outliers(view) if site.name not in responsible_sites]
    return [
        tr(template, sites=format_sites(view, names))
        for direction, template in _OUTLIER_TEXTS.items()
        if (names := [site.name for site in outliers if site.outlier == direction])
    ]


def describe_site_actions(view: ResultView) -> Iterator[str]:
    """Yield the sentences of "What to do" on the sites: those that account for a gap, or else any others."""
    findings = view.findings.site_analysis.findings if view.findings.site_analysis else []
    if sites := list_responsible_sites(view):
        yield tr(
            "Do not rely on it for any patient at {sites} either. Have the data team find what differs there.",
            sites=format_sites(view, sites),
        )
    elif outliers := [site.name for site in _list_outliers(view)]:
        yield tr(
            "Take extra care at {sites}, and have the data team find what differs there.",
            sites=format_sites(view, outliers),
        )
    elif any(finding.gap == "between_sites" for finding in findings):
        yield tr("Have the data team find why the sites differ.")


def _list_outliers(view: ResultView) -> list[Site]:
    return [site for site in list_sites_by_excess(view) if site.outlier]


def list_sites_by_excess(view: ResultView) -> list[Site]:
    """Return the outliers and then the other sites, each by the distance of their events from the typical number."""
    if (analysis := view.findings.site_analysis) is None:
        return []
    typical_ratio = analysis.typical_observed_expected or 1
    return sorted(
        analysis.sites,
        key=lambda site: (not site.outlier, -abs((site.observed_expected or 0) - typical_ratio) * (site.expected or 0)),
    )


def build_site_table(view: ResultView) -> TextTable:
    rows = [
        build_observed_expected_row(
            TableCell(view.get_site_label(site.name), badge=tr("Outlier") if site.outlier else ""), site
        )
        for site in list_sites_by_excess(view)[:_MAX_TABULATED_SITES]
    ]
    return TextTable([tr("Site"), tr("Stays"), tr("{Events}"), tr("Expected"), tr("Ratio")], rows)


def build_site_gap_table(view: ResultView) -> TextTable:
    """Build a table of each gap within sites, with the overall gap as its note. It has one row per pair of groups."""
    definitions, gaps_by_pair = view.audited_gap_definitions, dict[tuple[str, str, str, bool], dict[str, SiteGap]]()
    overall_rows = {(row.key, row.side == "recent"): row for row in view.findings.audited_metrics}
    for gap in view.findings.site_analysis.gaps if view.findings.site_analysis else []:
        pair = gap.attribute, gap.group, view.get_compared_group(gap.key), gap.is_recent
        gaps_by_pair.setdefault(pair, {})[gap.metric] = gap

    def build_cell(gap: SiteGap | None) -> TableCell:
        if gap is None:
            return TableCell.from_metric(None)
        definition, overall = view.definitions[gap.metric], overall_rows[gap.key, gap.is_recent]
        if overall.at_equal_score is not None:
            overall = overall.model_copy(update={"value": overall.at_equal_score})
        cell = TableCell.from_metric(MetricEstimate(model=overall.model, **gap.model_dump()), definition)
        return TableCell(
            cell.text, cell.interval, note=tr("overall: {gap}", gap=TableCell.from_metric(overall, definition).text)
        )

    rows = []
    for (attribute, group, against, is_recent), gaps in gaps_by_pair.items():
        note = tr("against {better}", better=view.get_group_label(attribute, against))
        note += f" ({format_recent_window(view)})" if is_recent else ""
        name_cell = TableCell(view.get_qualified_group_label(attribute, group), note=note)
        rows.append([name_cell, *(build_cell(gaps.get(definition.name)) for definition in definitions)])
    return TextTable([tr("Within sites"), *(definition.label for definition in definitions)], rows)
