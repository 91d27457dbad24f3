"""Write "Since the last audit": the changes in the breaches and in the study's settings."""

from collections.abc import Iterator

from icu_fairness.report.formatting import join_truncated
from icu_fairness.report.i18n import tr
from icu_fairness.report.messages import render_faults
from icu_fairness.report.narrative.patients import list_patients_from_messages
from icu_fairness.report.narrative.phrases import format_gaps_by_group, get_state_label
from icu_fairness.report.result_view import ResultView
from icu_fairness.storage.migrations import normalize_change_state
from icu_fairness.types.messages import translatable
from icu_fairness.types.result import FINGERPRINT_MARK, BreachChange, Result, StudyEdit

_BREACH_CHANGE_TEXTS = {
    "new": translatable("New breaches: {gaps}."),
    "persisting": translatable("Still in breach: {gaps}."),
    "not_failing": translatable("Beyond tolerance, but not failing the gate: {gaps}."),
    "unsettled": translatable("No longer an established breach, but not shown to be within tolerance: {gaps}."),
    "resolved": translatable("Resolved, and now shown to be within tolerance: {gaps}."),
}
_DECISIONS_KEY = "decisions"
_MAX_LISTED_EDITS = 6
_MAX_VALUE_LENGTH = 30  # in characters; an edit with a longer value is listed by its key alone


def summarize_changes(result: Result, view: ResultView) -> Iterator[str]:
    """Yield the first screen's sentences on the gate, the harmed groups and the study."""
    if result.previous_audit_id is None:
        yield tr("This is the first audit.")
    elif result.previous_model != result.study.audited:
        yield tr("The last audit was of another model.")
    elif result.previous_gate == result.gate:
        yield tr("The answer is the same as at the last audit.")
    elif result.previous_gate:
        yield tr("At the last audit, the answer was: {state}.", state=get_state_label(result.previous_gate))
    if result.newly_harmed_codes and result.previous_gate == "failed":
        yield tr("Newly harmed: {groups}.", groups=list_patients_from_messages(view, result.newly_harmed_codes))
    if any(edit.key != _DECISIONS_KEY for edit in result.study_edits or []):
        yield tr("The study has changed since.")


def describe_changed_keys(descriptions_by_key: dict[str, str], max_key_count: int) -> Iterator[str]:
    """Describe edits of the study file. The committee's decisions are a record there, and not a setting."""
    if descriptions := [text for key, text in descriptions_by_key.items() if key != _DECISIONS_KEY]:
        yield tr("These keys of study.toml changed: {keys}.", keys=join_truncated(descriptions, max_key_count))
    if _DECISIONS_KEY in descriptions_by_key:
        yield tr("The committee's decisions were updated.")


def describe_changes_since_last_audit(result: Result, view: ResultView) -> list[str]:
    if result.previous_audit_id is None:
        return [tr("This is the first audit.")]
    if result.previous_model != result.study.audited:
        model = result.previous_model
        sentences = [
            tr('The last audit was of another model, "{model}", so its breaches are not compared.', model=model)
        ]
    elif not (sentences := list(_describe_breach_changes(result, view))):
        sentences = [tr("There was no breach between groups then, and there is none now.")]
    if result.new_faults_codes:
        sentences.insert(0, tr("New since the last audit: {faults}", faults=render_faults(result.new_faults_codes)))
    if result.study_edits is None:
        sentences.append(tr("The last audit did not record the study's keys, so edits since then cannot be listed."))
    else:
        edits = {edit.key: _describe_study_edit(edit) for edit in result.study_edits}
        sentences += describe_changed_keys(edits, _MAX_LISTED_EDITS)
    return sentences


def _describe_breach_changes(result: Result, view: ResultView) -> Iterator[str]:
    changes_by_state: dict[str, list[BreachChange]] = {}
    for change in result.changes:
        is_only_breach = change.is_breach and not change.fails_gate
        state = "not_failing" if is_only_breach else normalize_change_state(change, result)
        changes_by_state.setdefault(state, []).append(change)
    for state, template in _BREACH_CHANGE_TEXTS.items():
        if state in changes_by_state:
            yield tr(template, gaps=format_gaps_by_group(view, changes_by_state[state]))
    changes_by_reason: dict[str, list[BreachChange]] = {}
    for change in result.changes:
        if change.reason_code:
            changes_by_reason.setdefault(view.render_message(change.reason_code), []).append(change)
    for reason, changes in changes_by_reason.items():
        gaps = format_gaps_by_group(view, changes, worse_first=False)
        yield tr("Not resolved, but no longer comparable, because {reason}: {gaps}.", reason=reason, gaps=gaps)


def _describe_study_edit(edit: StudyEdit) -> str:
    if edit.before is None:
        return tr("{key} added", key=edit.key)
    if edit.after is None:
        return tr("{key} removed", key=edit.key)
    if any(value.startswith(FINGERPRINT_MARK) or len(value) > _MAX_VALUE_LENGTH for value in (edit.before, edit.after)):
        return edit.key
    if edit.key.startswith("cohort.event"):  # the report must not name the previous event
        return edit.key
    return tr("{key} from {before} to {after}", key=edit.key, before=edit.before, after=edit.after)
