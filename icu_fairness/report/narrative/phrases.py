"""Sentence fragments that several sections share: state labels, sample sizes, and lists of groups and gaps."""

from collections.abc import Iterable, Mapping

from icu_fairness.report.formatting import (
    format_integer,
    format_period,
    format_range,
    join_truncated,
    lower_first_letter,
)
from icu_fairness.report.i18n import tr, trn
from icu_fairness.report.result_view import ResultView
from icu_fairness.types.messages import translatable
from icu_fairness.types.result import ALL, AttributeGate, BreachChange, Findings, Metric

_MAX_WAIT_MONTHS, _MAX_WAIT_YEARS = 24, 10  # a longer wait is given in years, and then not at all
_STATE_LABELS = {
    "passed": translatable("passed"),
    "failed": translatable("failed"),
    "undecided": translatable("undecided"),
    "not_failed": translatable("not failed, by version 0.1.0"),
    "breach": translatable("breach"),
    "within": translatable("within"),
    "inconclusive": translatable("inconclusive"),
    "undefined": translatable("undefined"),
}


def get_state_label(state: str) -> str:
    """Return the translated label of a gate state or a verdict."""
    return tr(_STATE_LABELS[state])


def format_attribute_gates(states: Mapping[str, str]) -> str:
    return "; ".join(f"{get_attribute_label(name)}: {get_state_label(state)}" for name, state in states.items())


def get_attribute_label(attribute: str) -> str:
    """Return the label of one of the gate's entries."""
    return tr("performance") if attribute == ALL else attribute


def format_required_sample_size(gate: Findings | AttributeGate) -> str:
    """Format how many more events an undecided `gate` needs and, if known, how many months they would take."""
    event_count, month_count = gate.more_deaths or 0, gate.more_months
    text = trn(
        "about {count} more {case} at the least",
        "about {count} more {events} at the least",
        event_count,
        count=format_integer(event_count),
    )
    if not month_count:
        return text
    if month_count > 12 * _MAX_WAIT_YEARS:
        return tr("{needed}, which is more than waiting will bring", needed=text)
    if month_count > _MAX_WAIT_MONTHS:
        return tr("{needed}, or about {count} years at this pace", needed=text, count=format_integer(month_count / 12))
    return trn(
        "{needed}, or about {count} month at this pace",
        "{needed}, or about {count} months at this pace",
        month_count,
        needed=text,
        count=format_integer(month_count),
    )


def format_recent_window(view: ResultView) -> str:
    """Format the range of the recent months. The result must have a monitoring window."""
    assert view.findings.monitoring is not None
    window = view.findings.monitoring.window
    return format_range(format_period(window[0]), format_period(window[-1]))


def quote_group_label(view: ResultView, attribute: str, group: str) -> str:
    return f'"{view.get_group_label(attribute, group)}"'


def format_group(view: ResultView, attribute: str, group: str) -> str:
    """Return the attribute followed by the quoted label, as in: sex "male"."""
    return f"{attribute} {quote_group_label(view, attribute, group)}"


def get_worse_and_better_groups(view: ResultView, row: Metric | BreachChange) -> tuple[str, str]:
    """Return the two groups of the gap in `row`, with the worse-off one first, which may be the reference.

    If `row.worse_off` is None, `row.group` is first.
    """
    if row.worse_off in (None, row.group):
        return row.group, view.get_compared_group(row.key)
    return str(row.worse_off), row.group


def _format_group_pair(view: ResultView, row: Metric | BreachChange) -> str:
    if row.worse_off is None:
        return format_group(view, row.attribute, row.group)
    worse, better = (quote_group_label(view, row.attribute, group) for group in get_worse_and_better_groups(view, row))
    return tr("{attribute} {worse} against {better}", attribute=row.attribute, worse=worse, better=better)


def format_gaps_by_group(view: ResultView, rows: Iterable[Metric | BreachChange], worse_first: bool = True) -> str:
    """List the groups in `rows`, each with its gap metrics in parentheses.

    Intersections are only counted, unless `rows` has nothing else. With `worse_first`, a gap is written as "worse
    against better"; without it, only the non-reference group is named.
    """
    rows = list(rows)
    listed_rows = [row for row in rows if row.attribute not in view.study.intersections] or rows
    gap_labels_by_group: dict[str, list[str]] = {}
    for row in listed_rows:
        label = view.definitions[row.metric].label if row.metric in view.definitions else row.metric
        group = _format_group_pair(view, row) if worse_first else format_group(view, row.attribute, row.group)
        if isinstance(row, BreachChange) and row.recent_only:
            group = tr("{group} in the recent months", group=group)
        gap_labels_by_group.setdefault(group, []).append(lower_first_letter(label))
    items = []
    for group, gap_labels in gap_labels_by_group.items():
        gaps = tr("every gap") if len(gap_labels) == len(view.audited_gap_definitions) else ", ".join(gap_labels)
        items.append(f"{group} ({gaps})")
    text = join_truncated(items)
    unlisted_groups = {row.key[:2] for row in rows} - {row.key[:2] for row in listed_rows}  # by attribute and group
    if count := len(unlisted_groups):
        text += "; " + trn("also in {count} intersection", "also in {count} intersections", count, count=count)
    return text
