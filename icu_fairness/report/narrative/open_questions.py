"""Write "What cannot be told yet": undecided gaps, undersized or suppressed groups, and pending outcomes."""

import math
from collections.abc import Iterator

from icu_fairness.report.formatting import format_period, join_truncated, join_with_and
from icu_fairness.report.i18n import tr
from icu_fairness.report.narrative.phrases import (
    format_gaps_by_group,
    format_group,
    format_required_sample_size,
)
from icu_fairness.report.result_view import ResultView
from icu_fairness.types.result import ALL, Metric


def list_undersized_groups(view: ResultView) -> list[tuple[str, str]]:
    """Return the (attribute, group) pairs that are too small for the gate to evaluate."""
    return [(gate.attribute, group) for gate in view.findings.gates for group in gate.too_small]


def find_likely_breaches(view: ResultView) -> list[Metric]:
    """Return the undecided gaps whose 95% interval is outside the tolerance, but whose verdict is not a breach."""
    return [row for row in _find_undecided_gaps(view) if _is_interval_outside_tolerance(row, view)]


def describe_open_questions(view: ResultView) -> Iterator[str]:
    yield from _describe_undecided_attributes(view)
    if likely_breaches := find_likely_breaches(view):
        gaps = format_gaps_by_group(view, likely_breaches)
        yield tr("Likely beyond tolerance, but not yet established: {gaps}.", gaps=gaps)
    if other_gaps := [row for row in _find_undecided_gaps(view) if not _is_interval_outside_tolerance(row, view)]:
        gaps = format_gaps_by_group(view, other_gaps, worse_first=False)
        yield tr("Not yet shown to be within tolerance: {gaps}.", gaps=gaps)
    undersized = [format_group(view, attribute, group) for attribute, group in list_undersized_groups(view)]
    if undersized:
        yield tr("Too small to judge, so the gate does not wait for them: {groups}.", groups=join_truncated(undersized))
    if suppressed := [group for group in _iter_suppressed_group_labels(view) if group not in undersized]:
        yield tr("Figures are withheld to protect patients: {groups}.", groups=join_truncated(suppressed))
    if (monitoring := view.findings.monitoring) and monitoring.still_pending:
        yield tr(
            "Many outcomes are still pending for {months}.",
            months=join_with_and(map(format_period, monitoring.still_pending)),
        )


def _find_undecided_gaps(view: ResultView) -> list[Metric]:
    return [row for row in view.audited_rows if row.gate == "undecided" and row.verdict != "breach"]


def _iter_suppressed_group_labels(view: ResultView) -> Iterator[str]:
    suppressed_rows = [row for row in view.audited_rows if row.metric == "deaths" and row.withheld]
    yield from (
        format_group(view, row.attribute, row.group) for row in suppressed_rows if row.attribute in view.attributes
    )
    for intersection in view.study.intersections:
        # A suppressed row has a `reason_code` only if its group is large enough to be shown otherwise.
        has_large_suppressed_group = any(row.attribute == intersection and row.reason_code for row in suppressed_rows)
        if has_large_suppressed_group:
            yield tr("parts of {intersection}", intersection=intersection)


def _describe_undecided_attributes(view: ResultView) -> Iterator[str]:
    for gate in view.findings.gates:
        if gate.attribute == ALL:
            yield from (
                view.render_message(reason) for reason in [gate.reason_code] if reason and gate.gate != "failed"
            )
        elif gate.reason_code:
            yield tr(
                "The gate cannot judge {attribute}. {reason}",
                attribute=gate.attribute,
                reason=view.render_message(gate.reason_code),
            )
        elif gate.more_deaths and gate.more_deaths != view.findings.more_deaths:
            yield tr(
                "By {attribute}, the gate needs {needed}.",
                attribute=gate.attribute,
                needed=format_required_sample_size(gate),
            )


def _is_interval_outside_tolerance(row: Metric, view: ResultView) -> bool:
    low, high = view.definitions[row.metric].tolerance or (-math.inf, math.inf)
    return (row.low is not None and row.low > high) or (row.high is not None and row.high < low)
