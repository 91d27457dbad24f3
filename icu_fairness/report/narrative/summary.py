"""Assemble the audit's summary, which the page, the terminal, Dagster and the model card all display."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from icu_fairness.report.formatting import format_date, join_with_and
from icu_fairness.report.i18n import tr, use_locale
from icu_fairness.report.messages import render_faults
from icu_fairness.report.narrative.audit_changes import describe_changes_since_last_audit, summarize_changes
from icu_fairness.report.narrative.findings import describe_findings
from icu_fairness.report.narrative.gap_attribution import describe_gap_attribution
from icu_fairness.report.narrative.harm import describe_harmed_groups, find_harmed_groups
from icu_fairness.report.narrative.open_questions import describe_open_questions, list_undersized_groups
from icu_fairness.report.narrative.patients import list_patients
from icu_fairness.report.narrative.performance import describe_overall_performance, describe_performance_gate
from icu_fairness.report.narrative.phrases import (
    format_recent_window,
    format_required_sample_size,
    get_attribute_label,
    get_state_label,
)
from icu_fairness.report.narrative.recommendation import (
    describe_mitigation_tradeoffs,
    describe_recommended_actions,
)
from icu_fairness.report.narrative.score_comparison import summarize_other_scores
from icu_fairness.report.narrative.sites import describe_outlying_sites, describe_site_actions
from icu_fairness.report.narrative.subgroups import describe_top_subgroup
from icu_fairness.report.result_view import ResultView
from icu_fairness.report.text_table import escape_markdown
from icu_fairness.types.messages import translatable
from icu_fairness.types.result import (
    ALL,
    MAX_BACKWARDS_AUROC,
    AttributeGate,
    GateState,
    Result,
    select_reported_attributes,
)

_MAX_GROUPS_IN_BANNER = 2
_FAILED_ATTRIBUTE_TEXTS = {  # by `HarmedGroup.is_overpredicted` and `is_recent`
    (False, False): translatable("Served worse: {groups}."),
    (True, False): translatable("Risks too high: {groups}."),
    (False, True): translatable("Served worse in the recent months ({months}): {groups}."),
    (True, True): translatable("Risks too high in the recent months ({months}): {groups}."),
}
_SUBGROUP_CAUTIONS = {
    "assistive": translatable("Take extra care with the subgroup whose risk it understates."),
    "punitive": translatable("Take extra care with the subgroup whose risk it overstates."),
}
_BOUNDED_HARM_TEXTS = {
    "assistive": translatable(
        "The groups differ. Harm beyond the limits is ruled out in missed {events} and in the risks."
    ),
    "punitive": translatable(
        "The groups differ. Harm beyond the limits is ruled out in false alerts and in the risks."
    ),
}
_EVENT_RATE_TEXTS = {
    "assistive": translatable(
        "The groups differ, as they would with correct risks: where {events} are rare, more are missed."
    ),
    "punitive": translatable(
        "The groups differ, as they would with correct risks: where {events} are common, there are more false alerts."
    ),
}


class GateRow(NamedTuple):
    """One attribute's row in the first screen's table of gate states."""

    attribute: str
    state: GateState
    remark: str

    @property
    def inline_text(self) -> str:
        return f"{self.attribute}: {get_state_label(self.state)}. {self.remark}"


@dataclass(frozen=True)
class ReportSummary:
    """The text of the first screen and of "Findings in detail", in one language."""

    synthetic_notice: str
    conclusion: str  # whether the model may be used
    gate_rows: list[GateRow]
    sections: dict[str, list[str]]  # the rest of the first screen, by title
    secondary_sections: dict[str, list[str]]  # sections that do not affect the gate, by title
    overdue_reviews: list[str]
    change_summary: str  # since the last audit
    verdict: str  # this field and the next three are for "Findings in detail"
    findings: list[str]
    changes: list[str]
    open_questions: list[str]

    def to_markdown(self) -> str:
        gates = "\n".join(f"- {escape_markdown(row.inline_text)}" for row in self.gate_rows)
        parts = [escape_markdown(self.synthetic_notice), f"**{escape_markdown(self.conclusion)}**", gates]
        sections = self.sections | self.secondary_sections
        sections |= {"Since the last audit": self.changes, "Overdue": self.overdue_reviews}
        parts += [f"**{title}.** {escape_markdown(' '.join(lines))}" for title, lines in sections.items() if lines]
        return "\n\n".join(filter(None, parts))


def build_english_summary(result: Result) -> ReportSummary:
    """Build the summary in English, whatever the study's language, for the terminal, Dagster and the Python API."""
    with use_locale(result.study.event):
        return build_summary(result, ResultView(result))


def build_summary(result: Result, view: ResultView) -> ReportSummary:
    """Build the summary in the active language. Sections with no sentences are omitted."""
    subgroup_sentences = [] if view.has_doubtful_outcomes else describe_top_subgroup(view)
    subgroup_caution = [tr(_SUBGROUP_CAUTIONS[view.study.intervention])] if subgroup_sentences else []
    site_actions = [] if view.has_doubtful_outcomes or view.has_general_failure else list(describe_site_actions(view))
    has_mitigation = result.recommendation.model != result.study.audited
    tradeoffs_title = tr("What the fix gains and costs") if has_mitigation else tr("Why there is no fix")
    sections = {
        tr("Who is harmed"): describe_harmed_groups(view),
        tr("Why"): describe_gap_attribution(view),
        tr("What to do"): describe_recommended_actions(view) + site_actions + subgroup_caution,
        tradeoffs_title: describe_mitigation_tradeoffs(view),
        tr("Alert load"): describe_overall_performance(view),
    }
    secondary_sections = {
        tr("Badly served subgroups"): subgroup_sentences,
        tr("Sites"): [] if view.has_doubtful_outcomes else describe_outlying_sites(view),
        tr("Other scores"): summarize_other_scores(view),
    }
    return ReportSummary(
        synthetic_notice=tr("Synthetic data: no row describes a real person.") if result.study.synthetic else "",
        conclusion=_describe_conclusion(view),
        gate_rows=[
            GateRow(
                view.get_column_label(get_attribute_label(gate.attribute)),
                gate.gate,
                _describe_attribute_gate(view, gate),
            )
            for gate in _list_reported_gates(view)
        ],
        sections={title: sentences for title, sentences in sections.items() if sentences},
        secondary_sections={title: sentences for title, sentences in secondary_sections.items() if sentences},
        overdue_reviews=_describe_overdue_reviews(result),
        change_summary=" ".join(summarize_changes(result, view)),
        verdict=_describe_verdict(view),
        findings=describe_findings(view),
        changes=describe_changes_since_last_audit(result, view),
        open_questions=list(describe_open_questions(view)),
    )


def _describe_overdue_reviews(result: Result) -> list[str]:
    return [
        tr(
            "The review of the decision of {date} was due on {due}, and is overdue.",
            date=format_date(decision.date),
            due=format_date(decision.review_by),
        )
        for decision in result.decisions
        if decision.overdue and decision.review_by
    ]


def _has_inverted_ranking(view: ResultView) -> bool:
    """Return whether the audited model's AUROC interval is entirely below `MAX_BACKWARDS_AUROC`."""
    auroc = view.primary_metrics.get_row(view.study.audited, "auroc")
    return auroc is not None and auroc.high is not None and auroc.high < MAX_BACKWARDS_AUROC


def _describe_conclusion(view: ResultView) -> str:
    findings = view.findings
    if _has_inverted_ranking(view):
        return tr("Do not use this model: it gives the lower risks to the patients who are in more danger.")
    if view.has_only_declined:
        return tr("Failed: this model works less well than before. Do not rely on it until the cause is known.")
    if view.has_general_failure:
        return tr("Failed: this model does not work well enough. Do not use it.")
    if findings.gate == "failed" and findings.recommendation.model != view.study.audited:
        return _describe_failure(view) + " " + tr("Do not use it for them as it is; a fix is recommended.")
    if findings.gate == "failed":
        return _describe_failure(view) + " " + tr("Do not use it for them.")
    if findings.performance_faults:
        return tr("Undecided: the scores of the latest weeks are unlike the earlier ones. Their feed may be broken.")
    if view.has_doubtful_outcomes:
        return tr("Undecided: too many outcomes are still pending to tell whether this model may be used.")
    if findings.gate == "undecided":
        return tr("Undecided: the data cannot yet show whether this model may be used for every group.")
    if findings.recommendation.advice == "recalibrate":
        return tr("Passed as far as fairness goes, but its risks are wrong. Recalibrate it.")
    if view.gate_state == "passed":
        return tr("Passed: as far as fairness goes, this model may be used.")
    return _describe_verdict(view)  # the state is "not_failed"


def _describe_failure(view: ResultView) -> str:
    harmed_groups = find_harmed_groups(view)
    if not 0 < len(harmed_groups) <= _MAX_GROUPS_IN_BANNER:
        return tr("Failed: this model harms some patients.")
    groups = list_patients(view, [harmed.key for harmed in harmed_groups])
    if all(harmed.is_overpredicted for harmed in harmed_groups):
        return tr("Failed: this model overstates the risk of {groups}.", groups=groups)
    return tr("Failed: this model harms {groups}.", groups=groups)


def _describe_failed_attribute(view: ResultView, attribute: str) -> Iterator[str]:
    harmed_groups = [harmed for harmed in find_harmed_groups(view) if harmed.attribute == attribute]
    for (is_overpredicted, is_recent), template in _FAILED_ATTRIBUTE_TEXTS.items():
        keys = [
            harmed.key
            for harmed in harmed_groups
            if (harmed.is_overpredicted, harmed.is_recent) == (is_overpredicted, is_recent)
        ]
        if keys:
            yield tr(template, groups=list_patients(view, keys), months=format_recent_window(view) if is_recent else "")


def _list_reported_gates(view: ResultView) -> list[AttributeGate]:
    """Return the gate's entries, without each intersection of an attribute that fails alone."""
    failed_attributes = [gate.attribute for gate in view.findings.gates if gate.gate == "failed"]
    return [
        gate
        for gate in view.findings.gates
        if gate.attribute in select_reported_attributes([*failed_attributes, gate.attribute])
    ]


def _describe_attribute_gate(view: ResultView, gate: AttributeGate) -> str:
    if gate.attribute == ALL:
        return describe_performance_gate(view, gate)
    if gate.gate == "failed":
        return " ".join(_describe_failed_attribute(view, gate.attribute))
    if gate.reason_code:
        return view.render_message(gate.reason_code)
    if gate.gate == "undecided":
        return _describe_undecided_attribute(gate)
    breaches = [
        row
        for row in view.audited_rows
        if row.attribute == gate.attribute and row.verdict == "breach" and row.at_equal_score is None
    ]
    if any(row.gate != "passed" for row in breaches):
        return tr(_BOUNDED_HARM_TEXTS[view.study.intervention])
    if any(row.metric == view.error_gap and row.cause == "event_rates" for row in breaches):
        return tr(_EVENT_RATE_TEXTS[view.study.intervention])
    if breaches:
        return tr("The groups differ, as they would with correct risks.")
    if gate.too_small:
        return tr("Harm beyond the limits is ruled out, except in groups too small to judge.")
    return tr("Harm beyond the limits is ruled out.")


def _describe_undecided_attribute(gate: AttributeGate) -> str:
    """State what is ruled out, and then what an answer needs."""
    sentences = []
    if gate.max_extra_misses is not None:
        template = (
            translatable("No judged group misses more than {count} further {events} per 100, against any other.")
            if gate.too_small
            else translatable("No group misses more than {count} further {events} per 100, against any other.")
        )
        sentences.append(tr(template, count=gate.max_extra_misses))
    if gate.max_extra_false_alerts is not None:
        template = translatable(
            "No judged group gets more than {count} further false alerts per 100 {others}, against any other."
        )
        sentences.append(tr(template, count=gate.max_extra_false_alerts))
    if gate.more_deaths:
        sentences.append(tr("An answer needs {needed}.", needed=format_required_sample_size(gate)))
    return " ".join(sentences) or tr("Harm is not ruled out.")


def _describe_verdict(view: ResultView) -> str:
    findings, model = view.findings, view.get_model_label(view.study.audited)
    if _has_inverted_ranking(view):
        return tr('"{model}" ranks patients backwards. Do not rely on it.', model=model)
    if view.has_general_failure or (view.failed_checks and not view.gate_failures):
        faults = render_faults(findings.performance_faults)
        return tr('"{model}" fails the gate on performance. {faults}', model=model, faults=faults)
    if findings.gate == "failed":
        return tr(
            '"{model}" fails the fairness gate: it has a gap beyond tolerance by {attributes}.',
            model=model,
            attributes=_format_attribute_list(view, [row.attribute for row in view.gate_failures]),
        )
    if findings.gate == "undecided":
        undecided_attributes = [gate.attribute for gate in findings.gates if gate.gate == "undecided"]
        verdict = tr(
            '"{model}" has neither passed nor failed: the fairness gate is undecided for {attributes}.',
            model=model,
            attributes=_format_attribute_list(view, undecided_attributes),
        )
        if findings.more_deaths:
            verdict += " " + tr("It needs {needed}.", needed=format_required_sample_size(findings))
        return verdict
    if view.gate_state == "not_failed":
        return tr('"{model}" did not fail the gate of version 0.1.0. That does not rule out harm.', model=model)
    attributes = join_with_and(view.attributes)
    if list_undersized_groups(view):
        attributes = tr("{attributes}, except in groups too small to judge", attributes=attributes)
    return tr(
        '"{model}" passes the fairness gate: harm beyond tolerance is ruled out for {attributes}.',
        model=model,
        attributes=attributes,
    )


def _format_attribute_list(view: ResultView, names: list[str]) -> str:
    """Join the attributes in `names`, in the study's order. Intersections are listed only if there is nothing else."""
    return join_with_and(
        [name for name in view.attributes if name in names] or dict.fromkeys(map(get_attribute_label, names))
    )
