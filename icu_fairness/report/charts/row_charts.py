"""Bar charts and forest plots, which have one row per group or method."""

from collections.abc import Iterator
from dataclasses import replace

from icu_fairness.report.charts.primitives import AxisScale, ChartRow, PointEstimate, RowChart
from icu_fairness.report.formatting import (
    format_count,
)
from icu_fairness.report.i18n import tr
from icu_fairness.report.method_tables import list_compared_models, select_comparison_gaps
from icu_fairness.report.result_view import ResultView
from icu_fairness.report.text_table import TableCell
from icu_fairness.types.result import GlossaryEntry, Metric


def build_population_charts(view: ResultView) -> Iterator[RowChart]:
    """Yield the paper's Figure 1: patients and events by the first intersection, or else by the first attribute."""
    attribute = (view.study.intersections or view.attributes)[0]
    groups = [group for group in view.findings.population if group.attribute == attribute]
    titles = {
        "patients": tr("Patients by {attribute}", attribute=attribute),
        "deaths": tr("{Events} by {attribute}", attribute=attribute),
    }
    for field, title in titles.items():
        counts_by_label = {view.get_group_label(attribute, group.group): getattr(group, field) for group in groups}
        rows = [
            ChartRow(label, None if count is None else PointEstimate(count), format_count(count))
            for label, count in counts_by_label.items()
        ]
        max_count = max((count or 1 for count in counts_by_label.values()), default=1)
        yield RowChart(title, AxisScale(0, max_count, {}), {"": rows}, has_bars=True)


def build_gap_charts(view: ResultView) -> Iterator[RowChart]:
    """Yield one forest plot of the audited model per gap metric, with one section per attribute."""
    for gap in view.audited_gap_definitions:
        sections = {}
        for attribute in view.attributes:
            heading = tr(
                "{attribute}, against {reference}", attribute=attribute, reference=view.get_reference_label(attribute)
            )
            rows = [
                _build_gap_row(view.get_group_label(attribute, group), row, gap)
                for group in view.list_groups(attribute)
                if (row := view.primary_metrics.get_row(view.study.audited, gap.name, attribute, group))
            ]
            if rows:
                sections[heading] = rows
        if chart := _build_gap_chart(gap.label, gap, sections):
            has_calibrated_gap = any(row.secondary_estimate for rows in sections.values() for row in rows)
            note = tr("A hollow diamond is the gap if calibrated.") if has_calibrated_gap else ""
            yield replace(chart, note=note)


def build_methods_chart(view: ResultView) -> RowChart | None:
    """Build a forest plot of the most severe of the `select_comparison_gaps`, with one row per method."""
    if not (gaps := select_comparison_gaps(view)):
        return None
    gap, rows = view.definitions[gaps.metrics[0]], []
    for model in list_compared_models(view):
        if row := view.test_metrics.get_row(model.name, gap.name, gaps.attribute, gaps.group):
            rows.append(_build_gap_row(view.get_model_label(model.name), row, gap)._replace(secondary_estimate=None))
    group_label = view.get_qualified_group_label(gaps.attribute, gaps.group)
    title = tr("{gap} of {group}, by method", gap=gap.label, group=group_label)
    return _build_gap_chart(title, gap, {"": rows})


def _build_gap_row(label: str, row: Metric, gap: GlossaryEntry) -> ChartRow:
    estimate = None if row.value is None else PointEstimate(row.value, row.low, row.high)
    calibrated = None
    if row.calibrated is not None:
        calibrated = PointEstimate(row.calibrated, row.calibrated_low, row.calibrated_high)
    text = TableCell.from_metric(row, gap).inline_text
    return ChartRow(label, estimate, text, row.verdict or "", secondary_estimate=calibrated)


def _build_gap_chart(title: str, gap: GlossaryEntry, sections: dict[str, list[ChartRow]]) -> RowChart | None:
    """Return None if no row has an estimate."""
    rows = [row for section_rows in sections.values() for row in section_rows]
    estimates = [estimate for row in rows for estimate in (row.estimate, row.secondary_estimate) if estimate]
    values = [number for estimate in estimates for number in estimate.extent]
    return RowChart(title, AxisScale.from_gap(gap, values), sections) if values else None
