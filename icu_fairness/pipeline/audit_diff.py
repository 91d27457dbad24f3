"""Compare an audit with the previous one: the audited model's breaches, and the study's settings."""

from icu_fairness.study import find_edited_keys
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.result import (
    BreachChange,
    Findings,
    GapKey,
    Metric,
    Provenance,
    Result,
    StudyEdit,
    split_intersection_name,
)

_COHORT_DEFINITION_KEYS = ("cohort.sql", "cohort.outcome", "cohort.positive", "cohort.negative")
_GROUP_DEFINITION_KEYS = ("column", "values", "bands")
_TEMPORARY_REASON_CODES = (Code.GROUP_WITHHELD, Code.RECORD_ENDS_EARLIER)


def list_study_edits(provenance: Provenance, previous: Result | None) -> list[StudyEdit] | None:
    """Return the settings that changed since `previous`, or None if there are no recorded settings to compare with."""
    if previous is None or not previous.provenance.study_keys:
        return None
    before, after = previous.provenance.study_keys, provenance.study_keys
    return [StudyEdit(key=key, before=before.get(key), after=after.get(key)) for key in find_edited_keys(after, before)]


def compare_breaches(findings: Findings, previous: Result | None, edits: list[StudyEdit]) -> list[BreachChange]:
    """Return the state of each current breach, and of each open breach of `previous` that is no longer detected."""
    breaches: dict[GapKey, list[Metric]] = {}  # rows for the whole period, the recent months, or both
    for row in findings.audited_metrics:
        if row.is_breach:
            breaches.setdefault(row.key, []).append(row)
    if previous is None or previous.study.audited != findings.study.audited:
        return [_build_breach_change(rows, is_new=True) for rows in breaches.values()]
    open_breaches = {change.key: change for change in previous.changes if _is_breach_open(change)}
    current_changes = [
        _build_breach_change(rows, is_new=key not in open_breaches or _is_reversed(open_breaches[key], rows[0]))
        for key, rows in breaches.items()
    ]
    undetected_breaches = [change for key, change in open_breaches.items() if key not in breaches]
    return current_changes + [
        _classify_previous_breach(change, findings, previous, edits) for change in undetected_breaches
    ]


def list_new_faults(findings: Findings, previous: Result | None) -> list[Message]:
    """Return the faults of performance and of the feed whose kind the previous audit of this model did not have."""

    def get_kind(fault: Message) -> tuple[Code, str]:
        """Ignore the months and weeks, which move from one audit to the next."""
        inner_fault = fault.parameters.get("fault")
        return inner_fault.code if isinstance(inner_fault, Message) else fault.code, repr(fault.parameters.get("group"))

    is_same_model = previous is not None and previous.study.audited == findings.study.audited
    previous_kinds = set(map(get_kind, previous.performance_faults)) if previous and is_same_model else set()
    return [fault for fault in findings.performance_faults if get_kind(fault) not in previous_kinds]


def list_newly_harmed_groups(findings: Findings, previous: Result) -> list[Message]:
    return [
        group for group in findings.recommendation.harmed_codes if group not in previous.recommendation.harmed_codes
    ]


def _is_reversed(previous_change: BreachChange, row: Metric) -> bool:
    """Return whether the other group is now served worse, which is a different harm."""
    return None not in (previous_change.worse_off, row.worse_off) and previous_change.worse_off != row.worse_off


def _is_breach_open(change: BreachChange) -> bool:
    """Return whether to keep tracking the breach. It stays open through a truncated or partial delivery."""
    is_temporarily_incomparable = change.reason_code and change.reason_code.code in _TEMPORARY_REASON_CODES
    # A gap against another group than the reference is published only while it blocks the gate, so it cannot settle.
    is_unsettled = change.state == "unsettled" and not change.against
    return change.is_breach or is_unsettled or bool(is_temporarily_incomparable)


def _build_breach_change(rows: list[Metric], is_new: bool) -> BreachChange:
    return BreachChange(
        **rows[0].key._asdict(),
        state="new" if is_new else "persisting",
        fails_gate=any(row.fails_gate for row in rows),
        recent_only=all(row.side == "recent" for row in rows),
        worse_off=rows[0].worse_off,
    )


def _classify_previous_breach(
    previous_change: BreachChange, findings: Findings, previous: Result, edits: list[StudyEdit]
) -> BreachChange:
    """Classify a breach that is no longer detected as "not_comparable", "resolved" or "unsettled".

    A breach in the recent months is resolved only by a "within" verdict on the recent months, not on the whole period.
    """
    rows = [row for row in findings.audited_metrics if row.key == previous_change.key]
    reason = (
        _find_incomparability_reason(previous_change.key, rows, findings, previous)
        or _detect_redefinition(previous_change.key, edits)
        or _detect_truncated_period(previous_change, findings, previous)
    )
    if reason:
        state = "not_comparable"
    elif any(row.verdict == "within" and (row.side == "recent") == previous_change.recent_only for row in rows):
        state = "resolved"
    else:
        state = "unsettled"
    return previous_change.model_copy(update={"state": state, "fails_gate": False, "reason_code": reason})


def _find_incomparability_reason(
    key: GapKey, rows: list[Metric], findings: Findings, previous: Result
) -> Message | None:
    if key.attribute not in findings.study.references:
        return make_message(Code.GROUP_REMOVED)
    groups, previous_groups = (_get_group_names(audit, key.attribute) for audit in (findings, previous))
    if key.group not in groups:
        return make_message(Code.GROUP_RENAMED if groups - previous_groups else Code.GROUP_REMOVED)
    before, after = previous.study.references[key.attribute], findings.study.references[key.attribute]
    if before != after:
        return make_message(Code.REFERENCE_CHANGED, before=before, after=after)
    if _is_tolerance_widened(key.metric, findings, previous):
        return make_message(Code.TOLERANCE_WIDENED)
    if not rows:
        return None if key.against in groups else make_message(Code.GROUP_REMOVED)
    return make_message(Code.GROUP_WITHHELD) if rows[0].withheld else None


def _get_group_names(findings: Findings, attribute: str) -> set[str]:
    return {row.group for row in findings.population if row.attribute == attribute}


def _get_tolerance(findings: Findings, metric: str) -> tuple[float, float] | None:
    return {definition.name: definition.tolerance for definition in findings.definitions}.get(metric)


def _is_tolerance_widened(metric: str, findings: Findings, previous: Result) -> bool:
    after, before = _get_tolerance(findings, metric), _get_tolerance(previous, metric)
    return after is None or before is None or after[0] < before[0] or after[1] > before[1]


def _detect_truncated_period(previous_change: BreachChange, findings: Findings, previous: Result) -> Message | None:
    """Return a reason while the data ends earlier than it did before. Omitting recent months resolves no breach."""
    before, after = (audit.monitoring.window[-1:] if audit.monitoring else [] for audit in (previous, findings))
    if previous_change.reason_code and previous_change.reason_code.code == Code.RECORD_ENDS_EARLIER:
        before = [str(previous_change.reason_code.parameters["before"])]
    if before and after and after < before:
        return make_message(Code.RECORD_ENDS_EARLIER, before=before[0], after=after[0])
    return None


def _detect_redefinition(key: GapKey, edits: list[StudyEdit]) -> Message | None:
    """Return a reason if `edits` redefine the cohort or the groups of `key`, so that it refers to other patients."""
    group_keys = [
        f"groups.{name}.{part}" for name in split_intersection_name(key.attribute) for part in _GROUP_DEFINITION_KEYS
    ]
    keys = [edit.key for edit in edits if edit.key.startswith((*_COHORT_DEFINITION_KEYS, *group_keys))]
    return make_message(Code.REDEFINED, keys=keys) if keys else None
