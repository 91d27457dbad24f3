"""Metadata for the Dagster UI: the first screen's charts as images, and the metrics that it plots across audits."""

import base64
import io
import textwrap
import warnings

from icu_fairness.report.charts.primitives import RowChart
from icu_fairness.report.charts.verdict_charts import build_verdict_charts
from icu_fairness.report.i18n import use_locale
from icu_fairness.report.result_view import ResultView
from icu_fairness.report.text_table import escape_markdown
from icu_fairness.types.event import Event
from icu_fairness.types.result import ALL, Findings, Result

_LABEL_WIDTH = 36  # in characters
_INCHES_PER_LINE = 0.2
_BAR_COLORS = {"harmed": "#b3261e", "": "#7d93a8"}  # by `ChartRow.style`
_TRACKED_OVERALL_METRICS = ("stays", "recall", "auroc", "observed_expected")


def render_verdict_images(findings: Findings, event: Event) -> str:
    """Return the first screen's charts as Markdown images with inline PNGs.

    Dagster's Markdown cannot embed the page's HTML and SVG.
    """
    with use_locale(event):
        return "\n\n".join(map(_render_chart_image, build_verdict_charts(ResultView(findings))))


def _render_chart_image(chart: RowChart) -> str:
    from matplotlib.figure import Figure  # slow to import, and only a Dagster run needs it

    rows = {f"{heading}: {row.label}": row for heading, rows in chart.sections.items() for row in rows}
    bars = {
        textwrap.fill(label, _LABEL_WIDTH): (row.estimate, row.style) for label, row in rows.items() if row.estimate
    }
    if not bars:
        return "No group's figures can be shown."
    height = 0.7 + len(bars) * _INCHES_PER_LINE * (1.3 + max(label.count("\n") for label in bars))
    figure = Figure((7, height))
    axes = figure.add_axes((0.45, 0.35 / height, 0.51, 1 - 0.7 / height))
    axes.set(xlim=(chart.scale.low, chart.scale.high), ylim=(len(bars) - 0.5, -0.5))
    for index, (estimate, style) in enumerate(bars.values()):
        axes.barh(index, estimate.value, color=_BAR_COLORS[style])
        axes.plot(estimate.extent, [index] * len(estimate.extent), color="black")
    axes.set_xticks(list(chart.scale.ticks), list(chart.scale.ticks.values()))
    axes.set_yticks(range(len(bars)), list(bars), parse_math=False)
    axes.set_title(chart.title, parse_math=False, fontsize="medium", loc="right")
    png_buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # a missing glyph would warn
        figure.savefig(png_buffer, format="png", dpi=80)
    encoded_image = base64.b64encode(png_buffer.getvalue()).decode()
    return f"![{escape_markdown(chart.title)}](data:image/png;base64,{encoded_image})"


def collect_tracked_metrics(result: Result) -> dict[str, float]:
    """Return the numbers that Dagster plots across audits, by metadata key.

    No key or sign depends on which group is the reference, because the default reference can change as groups grow.
    """
    view = ResultView(result)

    def get_values_by_group(metric: str, attribute: str) -> dict[str, float]:
        rows = [row for row in view.reference_rows if (row.metric, row.attribute) == (metric, attribute)]
        return {row.group: row.value for row in rows if row.value is not None}

    tracked: dict[str, float] = {"breaches": sum(change.is_breach for change in result.changes)}
    for metric in _TRACKED_OVERALL_METRICS:
        if values := get_values_by_group(metric, ALL):
            tracked[metric] = values[ALL]
    for attribute in view.attributes:
        if gaps := get_values_by_group("recall_gap", attribute).values():
            tracked[f"widest recall_gap ({attribute})"] = max(map(abs, gaps))
        if ratios := get_values_by_group("disparate_impact", attribute).values():
            tracked[f"lowest ratio of flag rates ({attribute})"] = min(map(_invert_ratio_above_parity, ratios))
    for group, recall in get_values_by_group("recall", view.study.mitigated).items():
        tracked[f"recall ({view.study.mitigated}: {group})"] = recall
    return tracked


def _invert_ratio_above_parity(ratio: float) -> float:
    return ratio if ratio <= 1 else round(1 / ratio, 2)
