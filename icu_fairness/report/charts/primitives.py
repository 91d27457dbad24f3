"""The data types of charts: scales, points, rows and series.

templates/charts.html renders them as HTML and inline SVG instead of images, so that labels wrap instead of being
truncated, colors follow dark mode, and the font size does not depend on the width.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from icu_fairness.report.formatting import format_general_number, format_percent
from icu_fairness.report.i18n import tr
from icu_fairness.types.result import GlossaryEntry

MAX_SERIES_PER_CHART = 4  # the stylesheets define as many colors, and charts.html as many markers
# The ticks of a log scale whose high / low is up to 3, up to 25, and above 25.
_RATIO_TICKS = ((0.6, 0.8, 1, 1.25, 1.6), (0.25, 0.5, 1, 2, 4), (0.01, 0.1, 1, 10, 100))
_MIN_RATIO = 0.03  # smaller ratios are clamped, because a log scale cannot include 0


@dataclass(frozen=True)
class AxisScale:
    low: float
    high: float
    ticks: dict[float, str]
    label: str = ""
    is_log: bool = False
    band: tuple[float, float] | None = None  # the tolerance, which is shaded
    parity: float | None = None

    def to_position(self, value: float) -> float:
        """Map `value` to a percentage of the axis length. A value outside the scale is clamped to 0 or 100."""
        low, high, value = self.low, self.high, min(max(value, self.low), self.high)
        if self.is_log:
            low, high, value = map(math.log, (low, high, value))
        return round(100 * (value - low) / (high - low), 1)

    @classmethod
    def from_values(cls, values: Sequence[float], label: str = "") -> Self:
        """Return a linear scale that covers `values`, with 4% of padding and up to five round ticks."""
        low, high = min(values), max(values)
        spread = high - low or 1
        magnitude = 10 ** math.floor(math.log10(spread / 4))
        step = next(magnitude * factor for factor in (1, 2, 5, 10) if spread / (magnitude * factor) <= 4)
        ticks = [round(step * index, 10) for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
        padding = 0.04 * spread
        return cls(low - padding, high + padding, {tick: format_general_number(tick) for tick in ticks}, label)

    @classmethod
    def from_unit_interval(cls, label: str = "") -> Self:
        return cls(0, 1, {share: format_percent(share) for share in (0, 0.25, 0.5, 0.75, 1)}, label)

    @classmethod
    def from_gap(cls, gap: GlossaryEntry, values: Sequence[float]) -> Self:
        """Return a scale that covers `values` and the tolerance and parity of `gap`.

        A ratio gets a log scale, so that 2 and 1/2 are equally far from parity.
        """
        values = [*values, *(gap.tolerance or ()), gap.parity or 0]
        label = tr("{gap}; shaded: tolerance", gap=gap.label) if gap.tolerance else gap.label
        if not gap.parity:
            scale = cls.from_values(values if gap.signed else [max(value, 0) for value in values], label)
            return replace(scale, band=gap.tolerance, parity=0)
        low, high = max(min(values), _MIN_RATIO) / 1.1, max(values) * 1.1
        ticks = _RATIO_TICKS[(high / low > 3) + (high / low > 25)]
        tick_labels = {tick: format_general_number(tick) for tick in ticks if low <= tick <= high}
        return cls(low, high, tick_labels, label, is_log=True, band=gap.tolerance, parity=gap.parity)


class PointEstimate(NamedTuple):
    """A value with an optional interval. If `low` is set and `high` is None, the upper bound is infinite."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def extent(self) -> list[float]:
        """The numbers that an axis must cover to show the value and its interval."""
        return [number for number in self if number is not None]


class ChartRow(NamedTuple):
    label: str
    estimate: PointEstimate | None  # None for a row that has only its text
    text: str
    style: str = ""  # a verdict, or "harmed"
    note: str = ""  # highlighted after the label
    counts: str = ""
    secondary_estimate: PointEstimate | None = None  # drawn smaller, below `estimate`


@dataclass(frozen=True)
class RowChart:
    title: str
    scale: AxisScale
    sections: dict[str, list[ChartRow]]  # by heading, which may be empty
    has_bars: bool = False
    columns: Sequence[str] = ()  # the headers of the `ChartRow.text` and `ChartRow.counts` columns
    note: str = ""


SeriesPoints = Sequence[tuple[float, PointEstimate | None]]  # None is a break in the line, never a zero


@dataclass(frozen=True)
class LineSeries:
    name: str
    points: SeriesPoints
    reference_level: float | None = None  # the y value of a dashed horizontal line
    index: int = 0  # among all series of its kind, drawn or not, so that a group has one color in every chart
    is_joined: bool = True  # by lines

    @property
    def style_index(self) -> int:
        return self.index % MAX_SERIES_PER_CHART

    @property
    def extent(self) -> list[float]:
        """The y values that an axis must cover. It is empty if the series has no point to draw."""
        values = [number for _, estimate in self.points if estimate for number in estimate.extent]
        return values + ([self.reference_level] if values and self.reference_level is not None else [])


@dataclass(frozen=True)
class LineChart:
    title: str
    x_scale: AxisScale
    y_scale: AxisScale
    series: list[LineSeries]
    guide_lines: list[tuple[float, float, float, float]] = field(default_factory=list)  # dotted: (x1, y1, x2, y2)
    note: str = ""
    point_labels: list[tuple[float, float, str]] = field(default_factory=list)  # (x, y, text)

    def split_series(self) -> list["LineChart"]:
        """Split into charts with the same scales and at most `MAX_SERIES_PER_CHART` series each.

        A series with no points is named in the last chart's note instead.
        """
        nonempty_series = [series for series in self.series if series.extent]
        last_note = self.note
        if empty_names := [series.name for series in self.series if not series.extent]:
            last_note = (last_note + " " + tr("Too few to show: {groups}.", groups="; ".join(empty_names))).strip()
        blocks = itertools.groupby(nonempty_series, key=lambda series: series.index // MAX_SERIES_PER_CHART)
        parts, charts = [list(block) for _, block in blocks] or [[]], []
        for number, series in enumerate(parts, 1):
            title = tr("{title} ({number} of {count})", title=self.title, number=number, count=len(parts))
            charts.append(replace(self, title=title if len(parts) > 1 else self.title, series=series))
        return [*charts[:-1], replace(charts[-1], note=last_note)]
