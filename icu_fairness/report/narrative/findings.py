"""Write "Findings in detail", which follows the first screen and uses an analyst's terms."""

from collections.abc import Iterator

from icu_fairness.report.formatting import format_per_100, join_truncated, join_with_and
from icu_fairness.report.i18n import tr
from icu_fairness.report.narrative.phrases import format_gaps_by_group, format_recent_window, quote_group_label
from icu_fairness.report.result_view import ResultView
from icu_fairness.storage.migrations import has_equivalence_tests

_MAX_LISTED_RATES = 4  # with more groups, only their range is given
_MIN_EVENT_COUNT = 10  # a group with fewer events has no miss rate in the text


def describe_findings(view: ResultView) -> list[str]:
    describe_error_rates = _describe_false_alert_rates if view.is_punitive else _describe_miss_rates
    return [
        *filter(None, (describe_error_rates(view, attribute) for attribute in view.attributes)),
        *_describe_breaches(view),
        *_describe_recent_breaches(view),
        *_describe_other_score_breaches(view),
    ]


def _describe_false_alert_rates(view: ResultView, attribute: str) -> str | None:
    rates = [
        tr("{share} among {group}", share=format_per_100(rate), group=quote_group_label(view, attribute, group))
        for group in view.list_groups(attribute)
        if (rate := view.primary_metrics.get_value(view.study.audited, view.error_metric, attribute, group)) is not None
    ]
    if len(rates) < 2:
        return None
    return tr(
        "By {attribute}, the false alerts per 100 {others} are: {rates}.",
        attribute=attribute,
        rates=join_truncated(rates),
    )


def _describe_miss_rates(view: ResultView, attribute: str) -> str | None:
    """Describe each group's miss rate, in the study's order. Return None if fewer than two groups have one.

    Groups are called better or worse only if the interval of their recall gap excludes parity.
    """
    miss_rates = {}
    for group in view.list_groups(attribute):
        event_count = view.primary_metrics.get_value(view.study.audited, "deaths", attribute, group) or 0
        recall = view.primary_metrics.get_value(view.study.audited, "recall", attribute, group)
        if event_count >= _MIN_EVENT_COUNT and recall is not None:
            miss_rates[quote_group_label(view, attribute, group)] = 1 - recall
    if len(miss_rates) < 2:
        return None
    if len(miss_rates) > _MAX_LISTED_RATES:
        minimum, maximum = format_per_100(min(miss_rates.values())), format_per_100(max(miss_rates.values()))
        rates_text = tr("from {least} to {most} of 100 {events}, depending on the group", least=minimum, most=maximum)
    else:
        (first_label, first_rate), *remaining = miss_rates.items()
        phrases = [
            tr("{share} of 100 {events} among {group} patients", share=format_per_100(first_rate), group=first_label)
        ]
        phrases += [tr("{share} among {group}", share=format_per_100(rate), group=label) for label, rate in remaining]
        rates_text = join_with_and(phrases)
    sentence = tr("By {attribute}, it misses {rates}.", attribute=attribute, rates=rates_text)
    return " ".join([sentence, *_describe_significant_recall_gaps(view, attribute)])


def _describe_significant_recall_gaps(view: ResultView, attribute: str) -> Iterator[str]:
    reference = view.study.references[attribute]
    gaps = [row for row in view.reference_rows if (row.attribute, row.metric) == (attribute, "recall_gap")]
    worse_labels = [quote_group_label(view, attribute, row.group) for row in gaps if row.worse_off == row.group]
    better_labels = [quote_group_label(view, attribute, row.group) for row in gaps if row.worse_off == reference]
    reference_labels = [quote_group_label(view, attribute, reference)]
    for more_missed, fewer_missed in ((worse_labels, reference_labels), (reference_labels, better_labels)):
        if more_missed and fewer_missed:
            yield tr(
                "It misses more among {more} than among {fewer}.",
                more=_join_group_labels(more_missed),
                fewer=_join_group_labels(fewer_missed),
            )
    # A result without equivalence tests never sets `worse_off`, so the empty lists would prove nothing.
    if has_equivalence_tests(view.findings) and not (worse_labels or better_labels):
        yield tr("No group is shown to be missed more or less often than {reference}.", reference=reference_labels[0])


def _join_group_labels(labels: list[str]) -> str:
    return join_with_and(labels) if len(labels) <= _MAX_LISTED_RATES else join_truncated(labels, _MAX_LISTED_RATES)


def _describe_breaches(view: ResultView) -> Iterator[str]:
    breaches = [row for row in view.audited_rows if row.is_breach]
    if failures := [row for row in breaches if row.fails_gate]:
        yield tr("Served worse, in breaches that fail the gate: {gaps}.", gaps=format_gaps_by_group(view, failures))
    # Below, an intersection is mentioned only if it leaves the gate undecided.
    breaches = [row for row in breaches if row.attribute in view.attributes or row.gate == "undecided"]
    obstructed_attributes = {gate.attribute for gate in view.findings.gates if gate.reason_code}
    breaches = [row for row in breaches if not row.fails_gate and row.attribute not in obstructed_attributes]
    if undecided := [row for row in breaches if row.gate != "passed"]:
        yield tr(
            "Breaches that cannot yet be told from a calibrated model's gap: {gaps}.",
            gaps=format_gaps_by_group(view, undecided),
        )
    if excused := [row for row in breaches if row.gate == "passed" and row.at_equal_score is None]:
        yield tr("Breaches that a calibrated model shows too: {gaps}.", gaps=format_gaps_by_group(view, excused))
    if shared := [row for row in breaches if row.gate == "passed" and row.at_equal_score is not None]:
        yield tr(
            "Breaches that one correction for all groups would close: {gaps}.", gaps=format_gaps_by_group(view, shared)
        )


def _describe_recent_breaches(view: ResultView) -> Iterator[str]:
    cumulative_failure_keys = {row.key for row in view.audited_rows if row.fails_gate}
    if recent_failures := [row for row in view.gate_failures if row.key not in cumulative_failure_keys]:
        yield tr(
            "From {months} alone, these fail the gate: {gaps}.",
            months=format_recent_window(view),
            gaps=format_gaps_by_group(view, recent_failures),
        )


def _describe_other_score_breaches(view: ResultView) -> Iterator[str]:
    if view.findings.scores:  # `score_comparison` then reports each score's gate instead
        return
    breaches = [row for row in view.findings.metrics if row.side == "all" and row.verdict == "breach"]
    for score in view.score_names:
        breached_attributes = {row.attribute for row in breaches if row.model == score}
        attributes = [name for name in view.attributes if name in breached_attributes]
        if attributes and score != view.study.audited:
            yield tr(
                'The score "{score}", which is not under audit, has breaches by {attributes}.',
                score=score,
                attributes=join_with_and(attributes),
            )
