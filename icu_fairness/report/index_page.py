"""Render reports/index.html, which lists every audit with its gate state and its changes from the previous one."""

from collections.abc import Iterator, Sequence
from datetime import date
from typing import NamedTuple

from icu_fairness.report.formatting import format_count, format_date, format_integer, join_truncated
from icu_fairness.report.i18n import tr, use_locale
from icu_fairness.report.messages import render_faults
from icu_fairness.report.narrative.audit_changes import describe_changed_keys
from icu_fairness.report.narrative.phrases import format_attribute_gates, get_state_label
from icu_fairness.report.page import render_template
from icu_fairness.storage.history import AuditSummary
from icu_fairness.storage.migrations import normalize_gate_state
from icu_fairness.study import find_changed_keys, find_edited_keys
from icu_fairness.types.messages import translatable
from icu_fairness.types.result import BreachState

_ADVICE_TEXTS = {
    "keep": translatable("Keep using the model."),
    "recalibrate": translatable("Recalibrate the model."),
    "adopt": translatable("Switch to the recommended fix."),
    "do_not_rely": translatable("Do not rely on the model for the patients that the report names."),
    "too_early": translatable("It is too early to say."),
}
_BREACH_COUNT_TEXTS: dict[BreachState, str] = {
    "new": translatable("New breaches: {count}."),
    "persisting": translatable("Breaches that persist: {count}."),
    "resolved": translatable("Breaches resolved: {count}."),
    "unsettled": translatable("Breaches no longer established: {count}."),
    "not_comparable": translatable("Breaches no longer comparable: {count}."),
}


class IndexEntry(NamedTuple):
    audit_id: str
    date: str
    state: str
    state_label: str
    remarks: list[str]
    stay_count: str
    changes: list[str]


def render_index(audits: Sequence[AuditSummary], refused_on: date | None = None) -> str:
    """Return the page's HTML. `audits` must be sorted newest first; the newest one sets the language.

    `refused_on` is given while the present data is refused, so that the newest audit is out of date.
    """
    study = audits[0].study
    with use_locale(study.event, study.language):
        entries = list(map(_build_index_entry, audits, [*audits[1:], None]))
        return render_template("index.html", study=study, entries=entries, refused_on=refused_on)


def _build_index_entry(audit: AuditSummary, previous_audit: AuditSummary | None) -> IndexEntry:
    has_overdue_review = any(decision.overdue for decision in audit.decisions)
    remarks = [
        tr(_ADVICE_TEXTS[audit.recommendation.advice]) if audit.recommendation.advice else "",
        format_attribute_gates({gate.attribute: gate.gate for gate in audit.gates}),
        *(render_faults(gate.faults_codes) for gate in audit.gates),
        tr("A review by the committee was overdue.") if has_overdue_review else "",
        tr("Synthetic data.") if audit.study.synthetic else "",
    ]
    state = normalize_gate_state(audit)
    changes = [*_describe_provenance_changes(audit, previous_audit), *_describe_breach_counts(audit)]
    return IndexEntry(
        audit.audit_id,
        format_date(audit.created),
        state,
        get_state_label(state),
        list(filter(None, remarks)),
        format_count(audit.cohort.stays),
        changes,
    )


def _describe_provenance_changes(audit: AuditSummary, previous_audit: AuditSummary | None) -> Iterator[str]:
    if previous_audit is None:
        yield tr("This is the first audit.")
        return
    current, previous = audit.provenance, previous_audit.provenance
    if audit.gate != previous_audit.gate:
        yield tr(
            "The gate went from {before} to {now}.",
            before=get_state_label(previous_audit.gate),
            now=get_state_label(audit.gate),
        )
    if files := find_changed_keys(current.files, previous.files):
        yield tr("Files added, changed or removed: {files}.", files=join_truncated(files, 4, ", "))
    # If the previous audit recorded no keys, every key would be listed as changed.
    if previous.study_keys:
        keys = find_edited_keys(current.study_keys, previous.study_keys)
        yield from describe_changed_keys({key: key for key in keys}, 4)
    if current.code != previous.code:
        yield tr("The program was updated.")
    if current.fingerprint == previous.fingerprint:
        yield tr("It was repeated on request, with nothing changed.")
    elif (current.data, current.study, current.code) == (previous.data, previous.study, previous.code):
        yield tr("Only the warnings changed.")


def _describe_breach_counts(audit: AuditSummary) -> Iterator[str]:
    """Count a present breach only if it fails the gate. A correct model has the others too."""
    states = [change.state for change in audit.changes if change.fails_gate or not change.is_breach]
    for state, template in _BREACH_COUNT_TEXTS.items():
        if breach_count := states.count(state):
            yield tr(template, count=format_integer(breach_count))
