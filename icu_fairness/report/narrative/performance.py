"""Describe the model as a whole: its performance checks, its calibration, and its gate at other thresholds."""

from collections.abc import Iterator
from dataclasses import replace

from icu_fairness.report.formatting import format_general_number, format_per_100, format_range, format_threshold_value
from icu_fairness.report.i18n import tr
from icu_fairness.report.messages import render_faults
from icu_fairness.report.narrative.phrases import format_recent_window, get_attribute_label, get_state_label
from icu_fairness.report.result_view import ResultView
from icu_fairness.report.text_table import TableCell, TextTable, make_cells
from icu_fairness.types.messages import translatable
from icu_fairness.types.result import AttributeGate, PerformanceCheck

# The overall observed/expected interval must lie outside this range to be reported as miscalibration.
_MIN_CALIBRATED_RATIO, _MAX_CALIBRATED_RATIO = 0.9, 1.1
_MAX_UNMENTIONED_COVERAGE = 0.95
_MAX_FAULTS_IN_REMARK = 2  # "Findings in detail" has all of them
_CHECK_LABELS = {
    "auroc_drop": translatable("Change in AUROC"),
    "recall_drop": translatable("Change in recall"),
    "coverage_drop": translatable("Change in score coverage"),
    "coverage_shortfall": translatable("Score coverage, less that of {others}"),
}


def describe_performance_gate(view: ResultView, gate: AttributeGate) -> str:
    """Return the remark on the gate's entry for performance."""
    if messages := gate.faults_codes or list(filter(None, [gate.reason_code])):
        return render_faults(messages[:_MAX_FAULTS_IN_REMARK])
    return tr("It meets the study's minimum.")


def describe_overall_performance(view: ResultView) -> list[str]:
    """Return the sentences of "Alert load": the flag rate, the recall, missing scores and any miscalibration."""
    model, sentences = view.study.audited, []
    flag_rate, recall, coverage = (
        view.primary_metrics.get_value(model, metric) for metric in ("flag_rate", "recall", "score_coverage")
    )
    if flag_rate is not None:
        sentences.append(tr("The model raises an alert for {share} of 100 stays.", share=format_per_100(flag_rate)))
    if recall is not None:
        sentences.append(tr("It catches {share} of 100 {events}.", share=format_per_100(recall)))
    if coverage is not None and coverage < _MAX_UNMENTIONED_COVERAGE:
        text = tr(
            "{share} of 100 {events} have no score, and so no alert. The other figures leave them out.",
            share=format_per_100(1 - coverage),
        )
        sentences.append(text)
    return [*sentences, *_describe_miscalibration(view), *_describe_threshold_sensitivity(view)]


def _describe_miscalibration(view: ResultView) -> Iterator[str]:
    if view.has_doubtful_outcomes:
        return
    ratio = view.primary_metrics.get_row(view.study.audited, "observed_expected")
    if any(check.name == "observed_expected" and check.is_outdated for check in view.findings.performance):
        ratio = None
    breaches = {
        (check.name, check.is_recent): check
        for check in view.findings.performance
        if check.verdict == "breach" and not check.is_outdated
    }
    recent_ratio = breaches.get(("observed_expected", True))
    if ratio and ratio.value and ratio.low and ratio.low > _MAX_CALIBRATED_RATIO:
        yield tr(
            "Its risks are too low overall: there are {count} {events} for every 100 that it expects.",
            count=format_per_100(ratio.value),
        )
    elif ratio and ratio.value and ratio.high and ratio.high < _MIN_CALIBRATED_RATIO:
        yield tr(
            "Its risks are too high overall: there are {count} {events} for every 100 that it expects.",
            count=format_per_100(ratio.value),
        )
    elif recent_ratio and recent_ratio.value is not None and view.findings.recommendation.advice != "keep":
        yield tr(
            "In the recent months ({months}), there are {count} {events} for every 100 that it expects.",
            months=format_recent_window(view),
            count=format_per_100(recent_ratio.value),
        )
    slope = breaches.get(("calibration_slope", False)) or breaches.get(("calibration_slope", True))
    if view.findings.recommendation.advice == "recalibrate" and slope and slope.value is not None:
        yield tr("Its risks are too far apart.") if slope.value < 1 else tr("Its risks are too close together.")


def _describe_threshold_sensitivity(view: ResultView) -> Iterator[str]:
    for entry in view.findings.threshold_gates:
        if entry.gate != view.findings.gate:
            yield tr(
                "At a threshold of {threshold}, the gate would be: {state}.",
                threshold=_format_gate_threshold(view, entry.threshold),
                state=get_state_label(entry.gate),
            )


def _format_gate_threshold(view: ResultView, threshold: float) -> str:
    return format_threshold_value(view.models[view.study.audited].to_score_scale(threshold))


def build_threshold_gate_table(view: ResultView) -> TextTable:
    """Build a table of the gate's states, with one column per threshold."""
    entries, audited_threshold = view.findings.threshold_gates, view.models[view.study.audited].threshold
    columns = [
        tr("{threshold} (in use)", threshold=label) if entry.threshold == audited_threshold else label
        for entry in entries
        for label in [_format_gate_threshold(view, entry.threshold)]
    ]
    rows = [make_cells(tr("Gate"), *(get_state_label(entry.gate) for entry in entries))]
    for attribute in dict.fromkeys(name for entry in entries for name in entry.gates):
        # An intersection has an entry only where it keeps the gate from passing.
        states = (get_state_label(entry.gates[attribute]) if attribute in entry.gates else "" for entry in entries)
        rows.append(make_cells(get_attribute_label(attribute), *states))
    return TextTable([tr("Threshold"), *columns], rows)


def build_performance_check_table(view: ResultView) -> TextTable:
    def build_row(check: PerformanceCheck) -> list[TableCell]:
        label = tr(_CHECK_LABELS[check.name]) if check.name in _CHECK_LABELS else view.definitions[check.name].label
        period = format_recent_window(view) if check.is_recent else tr("the whole record")
        figure = TableCell.from_metric(check)
        return [*make_cells(label, period, _format_limits(check)), replace(figure, note=_describe_check_effect(check))]

    columns = [tr("Check"), tr("Period"), tr("Limit"), tr("Result")]
    return TextTable(columns, [build_row(check) for check in view.findings.performance], text_column_count=3)


def _format_limits(check: PerformanceCheck) -> str:
    if check.min_value is None:
        return tr("up to {limit}", limit=format_general_number(check.max_value or 0))
    if check.max_value is None:
        return tr("at least {limit}", limit=format_general_number(check.min_value))
    return format_range(format_general_number(check.min_value), format_general_number(check.max_value))


def _describe_check_effect(check: PerformanceCheck) -> str:
    if check.gate == "failed":
        return tr("fails the gate")
    if check.is_outdated:
        return tr("no longer so in the recent months")
    return tr("excused by calibration") if check.gate == "passed" and check.verdict != "within" else ""
