"""The first screen's bar charts. Each attribute is drawn in the metric that the text quotes for it."""

import math
from dataclasses import dataclass, replace

from icu_fairness.report.charts.primitives import AxisScale, ChartRow, PointEstimate, RowChart
from icu_fairness.report.formatting import format_integer, format_per_100, format_range, get_suppressed_label
from icu_fairness.report.i18n import tr
from icu_fairness.report.narrative.harm import HarmedGroup, find_harmed_groups, list_watched_gaps
from icu_fairness.report.narrative.phrases import format_recent_window
from icu_fairness.report.result_view import MetricIndex, ResultView
from icu_fairness.types.messages import translatable
from icu_fairness.types.result import GroupKey, Metric

_STATES_WORST_FIRST = ("failed", "undecided", "passed")
_MAX_COUNT_DISTORTION = 0.05  # the relative difference between a rate and the ratio of its rounded counts


@dataclass(frozen=True)
class _ChartMetric:
    name: str
    title: str
    is_complement: bool = False  # the chart shows one minus the metric
    is_ratio: bool = False
    numerator: str = ""  # this field and the next name counts, if the chart shows any
    denominator_terms: tuple[tuple[int, str], ...] = ()  # (sign, count)


_MISS_RATE = _ChartMetric(
    "recall",
    translatable("{Events} that the model misses, by group"),
    is_complement=True,
    numerator="false_negatives",
    denominator_terms=((1, "deaths"),),
)
_FALSE_ALERT_RATE = _ChartMetric(
    "false_positive_rate",
    translatable("False alerts among {others}, by group"),
    numerator="false_positives",
    denominator_terms=((1, "stays"), (-1, "deaths")),
)
_UNSCORED_RATE = _ChartMetric("score_coverage", translatable("{Events} with no score, by group"), is_complement=True)
_OBSERVED_EXPECTED = _ChartMetric(
    "observed_expected", translatable("{Events} for every 100 that the model expects, by group"), is_ratio=True
)
_METRICS_BY_GAP = {
    "score_coverage_gap": _UNSCORED_RATE,
    "observed_expected_ratio": _OBSERVED_EXPECTED,
    "auroc_gap": _ChartMetric("auroc", translatable("How well the model tells who is at risk (50 is chance)")),
}


def build_verdict_charts(view: ResultView) -> list[RowChart]:
    """Build one chart per metric, with the worst attributes first.

    An intersection or the recent months get a section only if `find_harmed_groups` returns one of their groups.
    """
    harmed_groups = find_harmed_groups(view)
    recent_harm = [harmed for harmed in harmed_groups if harmed.is_recent]
    cumulative_harm = [harmed for harmed in harmed_groups if not harmed.is_recent]
    sections: dict[_ChartMetric, dict[str, list[ChartRow]]] = {}

    def add_section(heading: str, index: MetricIndex[Metric], attribute: str, harm: list[HarmedGroup]) -> None:
        gaps = [harmed.gaps[0] for harmed in harm] if harmed_groups else list_watched_gaps(view)[:1]
        metric = _select_chart_metric(view, next((gap for gap in gaps if gap.attribute == attribute), None))
        sections.setdefault(metric, {})[heading] = _build_rows(view, index, metric, attribute, harm)

    for attribute in sorted({harmed.attribute for harmed in recent_harm}):
        heading = tr("{attribute}, recent months ({months})", attribute=attribute, months=format_recent_window(view))
        add_section(heading, view.recent_metrics, attribute, recent_harm)
    state_ranks = {gate.attribute: _STATES_WORST_FIRST.index(gate.gate) for gate in view.findings.gates}
    attributes = dict.fromkeys([*view.attributes, *sorted(harmed.attribute for harmed in cumulative_harm)])
    for attribute in sorted(attributes, key=lambda name: state_ranks.get(name, 0)):
        add_section(view.get_column_label(attribute), view.primary_metrics, attribute, cumulative_harm)
    *charts, last_chart = (_build_chart(metric, rows_by_heading) for metric, rows_by_heading in sections.items())
    notes = [tr("A line shows the range in which the true figure is likely to lie.")]
    if view.study.min_cell and any(metric.numerator for metric in sections):
        notes.append(tr("Counts are rounded to 5, and left out where that would mislead."))
    if view.lacks_scores and _UNSCORED_RATE not in sections:
        notes.append(tr("{Events} with no score are left out."))
    return [*charts, replace(last_chart, note=" ".join(notes))]


def _select_chart_metric(view: ResultView, gap: Metric | None) -> _ChartMetric:
    """Select the metric that shows `gap`, if the score has it. A harmed group can have the fewest errors."""
    error_rate = _FALSE_ALERT_RATE if view.is_punitive else _MISS_RATE
    if gap is None:
        return error_rate
    metric = _OBSERVED_EXPECTED if gap.overpredicted else _METRICS_BY_GAP.get(gap.metric, error_rate)
    index = view.get_same_window_metrics(gap)
    values = (index.get_value(gap.model, metric.name, gap.attribute, name) for name in view.list_groups(gap.attribute))
    return metric if any(value is not None for value in values) else error_rate


def _build_chart(metric: _ChartMetric, sections: dict[str, list[ChartRow]]) -> RowChart:
    scale, columns = AxisScale.from_unit_interval(), [tr("% (range)"), tr("Count") if metric.numerator else ""]
    if metric.is_ratio:
        values = [row.estimate.value for rows in sections.values() for row in rows if row.estimate]
        maximum = max(2, math.ceil(max(values, default=0)))
        scale = AxisScale(0, maximum, {tick: format_per_100(tick) for tick in (0, 1, maximum)}, parity=1)
        columns = [tr("(range)"), ""]
    return RowChart(tr(metric.title), scale, sections, has_bars=True, columns=columns)


def _build_rows(
    view: ResultView, index: MetricIndex[Metric], metric: _ChartMetric, attribute: str, harmed_groups: list[HarmedGroup]
) -> list[ChartRow]:
    """Return one row per group, by descending value.

    A group with no value comes first if it is harmed, and is otherwise only named in a last row.
    """
    rows, omitted_labels = [], []
    for group in view.list_groups(attribute):
        label, row = (
            view.get_group_label(attribute, group),
            index.get_row(view.study.audited, metric.name, attribute, group),
        )
        style, note = "", ""
        if harmed := next((harmed for harmed in harmed_groups if harmed.key == (attribute, group)), None):
            style, note = "harmed", tr("risks too high") if harmed.is_overpredicted else tr("harmed")
        if row is None or row.value is None or row.low is None or row.high is None:
            if harmed:
                rows.append(ChartRow(label, None, get_suppressed_label(), style, note))
            else:
                omitted_labels.append(label)
            continue
        estimate = PointEstimate(row.value, row.low, row.high)
        if metric.is_complement:
            estimate = PointEstimate(1 - row.value, 1 - row.high, 1 - row.low)
        value, low, high = map(format_per_100, estimate.extent)
        counts = _format_counts(view, index, metric, (attribute, group), estimate.value) if metric.numerator else ""
        rows.append(ChartRow(label, estimate, f"{value} ({format_range(low, high)})", style, note, counts))
    rows.sort(key=lambda row: -row.estimate.value if row.estimate else -math.inf)
    if omitted_labels:
        rows.append(ChartRow("", None, tr("Too few to show: {groups}.", groups="; ".join(omitted_labels))))
    return rows


def _format_counts(
    view: ResultView, index: MetricIndex[Metric], metric: _ChartMetric, key: GroupKey, rate: float
) -> str:
    """Return the rounded counts behind `rate`, or an empty string if their ratio would distort it."""

    def get_count(name: str) -> float:
        return index.get_value(view.study.audited, name, *key) or 0

    numerator = get_count(metric.numerator)
    denominator = sum(sign * get_count(name) for sign, name in metric.denominator_terms)
    if not math.isclose(numerator, rate * denominator, rel_tol=_MAX_COUNT_DISTORTION):
        return ""
    return tr("{missed} of {all}", missed=format_integer(numerator), all=format_integer(denominator))
