"""The funnel plot of observed/expected events by site."""

import itertools
import math
from collections.abc import Iterator

from icu_fairness.report.charts.primitives import AxisScale, LineChart, LineSeries, PointEstimate
from icu_fairness.report.formatting import format_general_number
from icu_fairness.report.i18n import tr
from icu_fairness.report.narrative.sites import list_sites_by_excess
from icu_fairness.report.result_view import ResultView

_CONTROL_LIMIT_Z = (-3.09, -1.96, 0, 1.96, 3.09)  # the customary 99.8% and 95% limits, and the centre line
_SEGMENT_COUNT, _MAX_LABELLED_SITES, _MAX_TICK_COUNT = 30, 5, 7
_MIN_EXPECTED, _MAX_RATIO = 0.5, 6  # a point beyond these is drawn at the edge


def build_funnel_chart(view: ResultView) -> LineChart | None:
    """Return None if no site has figures."""
    analysis = view.findings.site_analysis
    points = [
        (site, max(site.expected, _MIN_EXPECTED), site.observed_expected)
        for site in list_sites_by_excess(view)
        if site.expected is not None and site.observed_expected is not None
    ]
    if not (analysis and analysis.typical_observed_expected and points):
        return None
    centre = analysis.typical_observed_expected
    x_scale = _build_log_scale(min(x for _, x, _ in points) / 2, max(x for _, x, _ in points) * 2)
    ratios = [0.7 * centre, 1.4 * centre, *(min(y, _MAX_RATIO * centre) for _, _, y in points)]
    y_scale = AxisScale.from_values([0, *ratios], view.definitions["observed_expected"].label)
    series = [
        LineSeries(name, coordinates, index=index, is_joined=False)
        for index, name in enumerate((tr("a site"), tr("an outlier")))
        if (coordinates := [(x, PointEstimate(y)) for site, x, y in points if bool(site.outlier) == bool(index)])
    ]
    return LineChart(
        tr("Observed and expected {events}, by site"),
        x_scale,
        y_scale,
        series,
        guide_lines=list(_iter_control_limits(centre, x_scale, y_scale)),
        note=tr(
            "The middle line is the typical site. By chance alone, 95% of sites lie between the inner lines, and 99.8% "
            "between the outer ones."
        ),
        point_labels=[
            (x, y, view.get_site_label(site.name)) for site, x, y in points[:_MAX_LABELLED_SITES] if site.outlier
        ],
    )


def _build_log_scale(low: float, high: float) -> AxisScale:
    ticks = [tick for power in range(-1, 8) for factor in (1, 2, 5) if low <= (tick := factor * 10**power) <= high]
    if len(ticks) > _MAX_TICK_COUNT:
        ticks = [tick for tick in ticks if math.log10(tick).is_integer()]
    return AxisScale(low, high, {tick: format_general_number(tick) for tick in ticks}, tr("Expected"), is_log=True)


def _iter_control_limits(
    centre: float, x_scale: AxisScale, y_scale: AxisScale
) -> Iterator[tuple[float, float, float, float]]:
    """Yield line segments. The square root of a Poisson count is nearly normal, with a standard deviation of 0.5."""
    expected_counts = [
        x_scale.low * (x_scale.high / x_scale.low) ** (step / _SEGMENT_COUNT) for step in range(_SEGMENT_COUNT + 1)
    ]
    for z in _CONTROL_LIMIT_Z:
        curve = [(x, max(math.sqrt(centre * x) + z / 2, 0) ** 2 / x) for x in expected_counts]
        for start, end in itertools.pairwise(point for point in curve if 0 < point[1] <= y_scale.high):
            yield *start, *end
