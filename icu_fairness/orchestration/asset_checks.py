"""The asset checks of `metrics`: one for the gate, and one for each gap, with its verdicts by group."""

from typing import Any

import dagster as dg

from icu_fairness.orchestration.metadata import build_table_metadata
from icu_fairness.report.formatting import format_general_number, format_range
from icu_fairness.report.narrative.phrases import format_recent_window, format_required_sample_size
from icu_fairness.report.result_view import ResultView
from icu_fairness.report.text_table import TableCell
from icu_fairness.types.result import AttributeGate, Findings, GlossaryEntry, Metric

_GATE_CHECK_DESCRIPTION = (
    "Does the audited model work, and is harm beyond tolerance ruled out? It is an error if the gate has failed, and a "
    "warning if the gate is undecided."
)
_GAP_CHECK_DESCRIPTION = (
    "Is this gap of the audited model shown to be within tolerance? It is an error if a breach fails the gate, and a "
    "warning for any other breach, or if the gap is undecided."
)
_VERDICT_ORDER = ("breach", "inconclusive", "undefined", None, "within")
_EFFECT_ON_GATE = {"failed": "fails it", "undecided": "keeps it undecided", "passed": "clears it", None: ""}
_VERDICT_LEGEND = (
    'A "breach" is established to be beyond the tolerance, "within" is established to be inside it, and "inconclusive" '
    'is neither. A figure is "withheld" to protect a small group.'
)


def build_check_specs(gap_names: list[str]) -> list[dg.AssetCheckSpec]:
    return [
        dg.AssetCheckSpec("gate", asset="metrics", description=_GATE_CHECK_DESCRIPTION),
        *(dg.AssetCheckSpec(name, asset="metrics", description=_GAP_CHECK_DESCRIPTION) for name in gap_names),
    ]


def build_check_results(findings: Findings) -> list[dg.AssetCheckResult]:
    """Build a result for each of `build_check_specs`. `findings` must have been through `fill_text_fields`."""
    view = ResultView(findings)
    return [_build_gate_check(view), *(_build_gap_check(view, gap) for gap in view.gap_definitions if gap.tolerance)]


def _build_gate_check(view: ResultView) -> dg.AssetCheckResult:
    findings = view.findings
    attribute_table = build_table_metadata([_build_attribute_row(view, gate) for gate in findings.gates])
    metadata: dict[str, Any] = {
        "gate": findings.gate,
        "advice": findings.recommendation.advice,
        "by_attribute": attribute_table,
    }
    if findings.more_deaths:
        metadata["needs"] = format_required_sample_size(findings)
    if blocking_rows := [row for row in findings.audited_metrics if row.gate in ("failed", "undecided")]:
        rows = [
            {"Gap": view.definitions[row.metric].label} | _build_gap_row(view, row)
            for row in _sort_by_severity(blocking_rows)
        ]
        metadata |= {"gaps_in_the_way": build_table_metadata(rows), "key": _VERDICT_LEGEND}
    return dg.AssetCheckResult(
        check_name="gate",
        passed=findings.gate_passed,
        severity=_get_severity(fails_gate=findings.gate == "failed"),
        metadata=metadata,
    )


def _build_attribute_row(view: ResultView, gate: AttributeGate) -> dict[str, str]:
    return {
        "Attribute": gate.attribute,
        "Gate": gate.gate,
        "Needs": format_required_sample_size(gate) if gate.more_deaths else "",
        "Too small to judge": "; ".join(view.get_group_label(gate.attribute, group) for group in gate.too_small),
        "Note": " ".join(gate.faults) or gate.reason or "",
    }


def _build_gap_check(view: ResultView, gap: GlossaryEntry) -> dg.AssetCheckResult:
    rows = _sort_by_severity([row for row in view.findings.audited_metrics if row.metric == gap.name])
    breaches = [row for row in rows if row.is_breach]
    undecided_attributes = _list_undecided_attributes(view, rows)
    verdict = _describe_gap_verdict(breaches, undecided_attributes)
    return dg.AssetCheckResult(
        check_name=gap.name,
        passed=not breaches and not undecided_attributes,
        severity=_get_severity(fails_gate=any(row.fails_gate for row in breaches)),
        metadata={
            "finding": f'{gap.label} of "{view.study.audited}": {verdict}',
            "verdicts": build_table_metadata([_build_gap_row(view, row) for row in rows]),
            "key": f"{gap.meaning} {_VERDICT_LEGEND}",
        },
    )


def _list_undecided_attributes(view: ResultView, rows: list[Metric]) -> list[str]:
    """Return the attributes for which the gap in `rows` is not shown to be within tolerance.

    Like the gate, this ignores a group that is too small, an intersection and the recent months, unless that row itself
    makes the gate undecided.
    """
    small_groups = {(gate.attribute, group) for gate in view.findings.gates for group in gate.too_small}
    required_rows = [row for row in rows if row.side != "recent" and (row.attribute, row.group) not in small_groups]
    unproven_attributes = [
        attribute
        for attribute in view.attributes
        if {row.verdict for row in required_rows if row.attribute == attribute} != {"within"}
    ]
    return list(dict.fromkeys([*unproven_attributes, *(row.attribute for row in rows if row.gate == "undecided")]))


def _describe_gap_verdict(breaches: list[Metric], undecided_attributes: list[str]) -> str:
    if gate_failures := [row for row in breaches if row.fails_gate]:
        return f"a breach fails the gate, by {_format_breached_attributes(gate_failures)}."
    if breaches:
        return f"there is a breach by {_format_breached_attributes(breaches)}, which does not fail the gate."
    if undecided_attributes:
        names = ", ".join(undecided_attributes)
        return f"undecided by {names}. There is no breach, but it is not shown to be within tolerance."
    return "within tolerance for every group that the gate waits for."


def _format_breached_attributes(breaches: list[Metric]) -> str:
    whole_record_attributes = {row.attribute for row in breaches if row.side != "recent"}
    attributes = dict.fromkeys(row.attribute for row in breaches)
    return ", ".join(name if name in whole_record_attributes else f"{name} (recent months only)" for name in attributes)


def _sort_by_severity(rows: list[Metric]) -> list[Metric]:
    def get_sort_key(row: Metric) -> tuple[int, bool, bool]:
        return _VERDICT_ORDER.index(row.verdict), not row.fails_gate, row.gate != "undecided"

    return sorted(rows, key=get_sort_key)


def _build_gap_row(view: ResultView, row: Metric) -> dict[str, str]:
    gap = view.definitions[row.metric]
    cell = TableCell.from_metric(row, gap)
    return {
        "Verdict": row.verdict or ("withheld" if row.withheld else "none"),
        "Group": view.get_qualified_group_label(row.attribute, row.group),
        "Against": view.get_group_label(row.attribute, view.get_compared_group(row.key)),
        "Worse off": view.get_group_label(row.attribute, row.worse_off) if row.worse_off else "",
        "Value": cell.text,
        "95% interval": cell.interval,
        "Tolerance": _format_tolerance(gap),
        "Period": _format_period(view, row),
        "Gate": _describe_gate_effect(row),
        "Note": row.reason or "",
    }


def _format_tolerance(gap: GlossaryEntry) -> str:
    if gap.tolerance is None:
        return "none"
    lower, upper = gap.tolerance
    if gap.signed:
        return format_range(format_general_number(lower), format_general_number(upper))
    return f"up to {format_general_number(upper)}"


def _format_period(view: ResultView, row: Metric) -> str:
    if row.side == "recent":
        return f"recent months, {format_recent_window(view)}"
    return "test set" if row.side == "test" else "whole record"


def _describe_gate_effect(row: Metric) -> str:
    if row.gate == "passed" and row.verdict != "within":
        return "excused by calibration"
    return _EFFECT_ON_GATE[row.gate]


def _get_severity(fails_gate: bool) -> dg.AssetCheckSeverity:
    return dg.AssetCheckSeverity.ERROR if fails_gate else dg.AssetCheckSeverity.WARN
