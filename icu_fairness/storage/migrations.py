"""Migrate a stored result to the current revision on read. The stored data is never rewritten.

A change to types/result.py that invalidates old results, such as a new required field, increments REVISION there and
adds a function to `_MIGRATIONS`. Each function must also accept an `AuditSummary`, which has a subset of the keys.

No other module tests for an older version. Differences that a migration cannot express without changing a stored value
are normalized by the public functions below.
"""

from collections.abc import Callable
from typing import Any, Literal, Protocol

from icu_fairness.errors import InputError
from icu_fairness.types.result import REVISION, AttributeGate, BreachChange, GateState, Provenance

JsonObject = dict[str, Any]
NormalizedGateState = GateState | Literal["not_failed"]


class _GatedAudit(Protocol):
    """A result, or its summary in the history."""

    @property
    def gate(self) -> GateState: ...

    @property
    def gates(self) -> list[AttributeGate]: ...


def migrate_result(stored_result: JsonObject) -> JsonObject:
    """Mutate `stored_result`, and return a shallow copy at `REVISION`. Raise InputError if it is newer than that."""
    revision = stored_result.get("revision", 1)
    if revision > REVISION:
        raise InputError(
            f"The audit {stored_result['audit_id']} was made by a newer icu-fairness: its revision is {revision}, and "
            f"this version reads up to {REVISION}. Upgrade icu-fairness."
        )
    for source_revision in range(revision, REVISION):
        _MIGRATIONS[source_revision](stored_result)
    return stored_result | {"revision": REVISION}


def has_equivalence_tests(audit: _GatedAudit) -> bool:
    """Return False for version 0.1.0, which tested only for breaches, and so could not rule one out."""
    return bool(audit.gates)


def normalize_gate_state(audit: _GatedAudit) -> NormalizedGateState:
    """Return the state to display. Without equivalence tests, a stored "passed" means only "not_failed"."""
    return "not_failed" if audit.gate == "passed" and not has_equivalence_tests(audit) else audit.gate


def normalize_change_state(change: BreachChange, audit: _GatedAudit) -> str:
    """Return the state to display. Without equivalence tests, a stored "resolved" means only "unsettled"."""
    return "unsettled" if change.state == "resolved" and not has_equivalence_tests(audit) else change.state


def is_compressible(provenance: Provenance) -> bool:
    """Return False for version 0.1.0, which guaranteed that its report files stay uncompressed."""
    return provenance.versions["icu-fairness"] != "0.1.0"


def _add_message_codes(result: JsonObject) -> None:
    """Revision 1 stored rendered text without message codes. Add a code that holds each text verbatim."""
    recent_metrics = (result.get("monitoring") or {}).get("recent", [])
    text_fields = [
        ([result], ["notes"]),
        ([result["study"]], ["threshold_rule"]),
        ([result["provenance"]], ["left_out"]),
        ([result["recommendation"]], ["reason", "harm_not_excluded"]),
        (result.get("reviews", []), ["gains", "loses", "harm_not_excluded", "why_not"]),
        (
            [*result.get("models", []), *result.get("metrics", []), *recent_metrics, result.get("privacy") or {}],
            ["reason"],
        ),
    ]
    for records, field_names in text_fields:
        for record in records:
            for field_name in field_names:
                text = record.get(field_name)
                if isinstance(text, list):
                    record[f"{field_name}_codes"] = [_build_verbatim_message(line) for line in text]
                elif text is not None:
                    record[f"{field_name}_code"] = _build_verbatim_message(text)


def _add_gate_states(result: JsonObject) -> None:
    """Derive `gate` from revision 2's boolean. Keep its reasons verbatim, since their codes no longer exist."""
    result["gate"] = "passed" if result["gate_passed"] else "failed"
    result["gates"] = []
    recent_metrics = (result.get("monitoring") or {}).get("recent", [])
    for record in [result["recommendation"], *result.get("metrics", []), *recent_metrics]:
        if record.get("reason"):
            record["reason_code"] = _build_verbatim_message(record["reason"])


def _add_performance_checks(result: JsonObject) -> None:
    """The gate of revision 3 tested only gaps between groups, so it has no performance checks."""
    result["performance"] = []


def _build_verbatim_message(text: str) -> JsonObject:
    return {"code": "as_recorded", "parameters": {"text": text}}


# Keyed by source revision. Each function modifies the result in place.
_MIGRATIONS: dict[int, Callable[[JsonObject], None]] = {
    1: _add_message_codes,
    2: _add_gate_states,
    3: _add_performance_checks,
}
