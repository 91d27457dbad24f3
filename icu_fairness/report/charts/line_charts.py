"""Line charts: calibration, the decision curve, the threshold sweep, trends and the privacy curve."""

import math
from collections.abc import Iterator

from icu_fairness.report.charts.primitives import AxisScale, LineChart, LineSeries, PointEstimate, SeriesPoints
from icu_fairness.report.formatting import format_general_number, format_period
from icu_fairness.report.i18n import tr
from icu_fairness.report.result_view import MetricIndex, ResultView
from icu_fairness.types.result import ALL, CalibrationPoint, GlossaryEntry, MetricEstimate, Result

_MAX_PERIOD_TICKS = 3


def build_calibration_charts(view: ResultView) -> Iterator[LineChart]:
    """Yield the calibration curves: for all stays, and then by each attribute."""
    curve = view.findings.calibration_curve
    for attribute in (ALL, *view.attributes):
        points = [point for point in curve if point.attribute == attribute]
        if not points:
            continue
        axis_max = max(max(point.high, point.mean_risk) for point in points)
        series = [
            _build_group_series(
                view, attribute, group, [_to_calibration_coordinates(point) for point in points if point.group == group]
            )
            for group in view.list_groups(attribute)
        ]
        yield from LineChart(
            tr("Calibration") if attribute == ALL else tr("Calibration by {attribute}", attribute=attribute),
            AxisScale.from_values([0, axis_max], tr("Predicted risk")),
            AxisScale.from_values([0, axis_max], tr("Rate of {event}")),
            series,
            guide_lines=[(0, 0, axis_max, axis_max)],
            note=tr("On the dotted line, risks are right."),
        ).split_series()


def _build_group_series(view: ResultView, attribute: str, group: str, points: SeriesPoints) -> LineSeries:
    return LineSeries(view.get_group_label(attribute, group), points, index=view.list_groups(attribute).index(group))


def _to_calibration_coordinates(point: CalibrationPoint) -> tuple[float, PointEstimate]:
    return point.mean_risk, PointEstimate(point.death_rate, point.low, point.high)


def build_decision_curve_charts(view: ResultView) -> Iterator[LineChart]:
    """Yield the chart of net benefit against the threshold, if the result has a decision curve."""
    if not (points := view.findings.decision_curve):
        return
    y_max = max(max(point.net_benefit, point.flag_all, 0.001) for point in points)
    y_min = min(-0.15 * y_max, *(point.net_benefit for point in points))
    flag_all_points = [(point.threshold, PointEstimate(point.flag_all)) for point in points if point.flag_all >= y_min]
    series = [
        LineSeries(tr("the model"), [(point.threshold, PointEstimate(point.net_benefit)) for point in points]),
        LineSeries(tr("flag every stay"), flag_all_points, index=1),
    ]
    max_threshold = points[-1].threshold
    yield LineChart(
        tr("Decision curve"),
        AxisScale.from_values([0, max_threshold], tr("Threshold")),
        AxisScale.from_values([y_min, y_max], view.definitions["net_benefit"].label),
        series,
        guide_lines=[(0, 0, max_threshold, 0)],
        note=tr("The dotted line is for flagging no stay."),
    )


def build_threshold_charts(view: ResultView, attribute: str) -> Iterator[LineChart]:
    """Yield the charts of each group's recall and flag rate against the threshold, including the one in use."""
    model, curve = view.models[view.study.audited], view.findings.threshold_curve
    if not curve or model.threshold is None:
        return
    current_threshold = model.to_score_scale(model.threshold)
    thresholds = [current_threshold, *(model.to_score_scale(point.threshold) for point in curve)]
    x_scale = AxisScale.from_values(thresholds, tr("Threshold"))
    titles = {
        "recall": (tr("Sensitivity by {attribute}", attribute=attribute), tr("{Events} caught")),
        "flag_rate": (tr("Alerts by {attribute}", attribute=attribute), tr("Stays flagged")),
    }
    for metric, (title, label) in titles.items():
        series = []
        for group in view.list_groups(attribute):
            points = [point for point in curve if (point.attribute, point.group) == (attribute, group)]
            rates = {model.to_score_scale(point.threshold): getattr(point, metric) for point in points}
            rates[current_threshold] = view.primary_metrics.get_value(model.name, metric, attribute, group)
            coordinates = sorted(
                (threshold, PointEstimate(rate)) for threshold, rate in rates.items() if rate is not None
            )
            series.append(_build_group_series(view, attribute, group, coordinates))
        note = tr("The dotted line is the threshold in use.")
        y_scale = AxisScale.from_unit_interval(label)
        guide_line = (current_threshold, 0, current_threshold, 1)
        yield from LineChart(title, x_scale, y_scale, series, [guide_line], note).split_series()


def build_trend_charts(view: ResultView, attribute: str) -> Iterator[LineChart]:
    """Yield the charts of each group's `error_metric` and `error_gap` by period, if there are at least two periods."""
    trends = view.findings.monitoring.trends if view.findings.monitoring else []
    periods = list(dict.fromkeys(row.period for row in trends))
    if len(periods) < 2:
        return
    tick_step = math.ceil((len(periods) - 1) / (_MAX_PERIOD_TICKS - 1))
    tick_indexes = dict.fromkeys([*range(0, len(periods) - tick_step // 2 - 1, tick_step), 0, len(periods) - 1])
    ticks: dict[float, str] = {index: format_period(periods[index]) for index in tick_indexes}
    x_scale = AxisScale(-0.5, len(periods) - 0.5, ticks, tr("Period"))
    rows = {(row.metric, row.group, row.period): row for row in trends if row.attribute == attribute}

    def build_series(metric: str, group: str) -> LineSeries:
        estimates = (_to_point_estimate(rows.get((metric, group, period))) for period in periods)
        return _build_group_series(view, attribute, group, list(enumerate(estimates)))

    reference, gap = view.study.references[attribute], view.definitions[view.error_gap]
    groups = view.list_groups(attribute)
    rate_series = [build_series(view.error_metric, group) for group in groups]
    title = tr("{Events} caught by {attribute}, over time", attribute=attribute)
    if view.is_punitive:
        title = tr("False alerts by {attribute}, over time", attribute=attribute)
    y_scale = AxisScale.from_unit_interval(view.definitions[view.error_metric].label)
    yield from LineChart(title, x_scale, y_scale, rate_series).split_series()
    gap_series = [build_series(gap.name, group) for group in groups if group != reference]
    if any(series.extent for series in gap_series):
        title = tr("{gap} against {reference}, over time", gap=gap.label, reference=view.get_reference_label(attribute))
        yield from LineChart(title, x_scale, _build_metric_scale(gap, gap_series), gap_series).split_series()


def build_privacy_charts(result: Result, view: ResultView) -> Iterator[LineChart]:
    """Yield the charts of accuracy (the paper's Figure 2), AUROC, recall and the recall gap against epsilon."""
    if not result.privacy or not result.privacy_curve:
        return
    curve = {point.epsilon or 1: MetricIndex(point.figures) for point in result.privacy_curve}
    non_private, attribute = MetricIndex(result.privacy.non_private.figures), view.study.mitigated
    ticks = {epsilon: format_general_number(epsilon) for epsilon in curve}
    x_scale = AxisScale(min(curve) / 1.4, max(curve) * 1.4, ticks, tr("Epsilon (lower is more private)"), is_log=True)

    def build_series(name: str, metric: str, *group_key: str) -> LineSeries:
        points = [
            (epsilon, _to_point_estimate(metric_index.get_row("private", metric, *group_key)))
            for epsilon, metric_index in curve.items()
        ]
        index = view.list_groups(attribute).index(group_key[1]) if group_key else 0
        return LineSeries(name, points, non_private.get_value("private", metric, *group_key), index)

    for metric in ("accuracy", "auroc", "recall", "recall_gap"):
        definition, lines = view.definitions[metric], [build_series(tr("the private model"), metric)]
        if definition.is_gap:
            lines = [
                build_series(view.get_qualified_group_label(attribute, group), metric, attribute, group)
                for group in view.list_compared_groups(attribute)
            ]
        if any(line.extent for line in lines):
            title = tr("{metric} against epsilon", metric=definition.label)
            note = tr("A dashed line is the same model with no noise.")
            y_scale = _build_metric_scale(definition, lines)
            yield from LineChart(title, x_scale, y_scale, lines, note=note).split_series()


def _build_metric_scale(definition: GlossaryEntry, lines: list[LineSeries]) -> AxisScale:
    values = [number for line in lines for number in line.extent]
    if definition.is_gap:
        return AxisScale.from_gap(definition, values)
    return AxisScale.from_values(values, definition.label)


def _to_point_estimate(row: MetricEstimate | None) -> PointEstimate | None:
    return None if row is None or row.value is None else PointEstimate(row.value, row.low, row.high)
