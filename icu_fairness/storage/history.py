"""The audit history in store/history.sqlite. It is the source of truth, from which reports/ is rendered."""

import json
import zlib

from pydantic import Field

from icu_fairness.storage.durable_records import HISTORY
from icu_fairness.storage.migrations import migrate_result
from icu_fairness.storage.workspace import Workspace
from icu_fairness.types.result import (
    AttributeGate,
    BreachChange,
    CohortCounts,
    CommitteeDecision,
    GateState,
    Provenance,
    Recommendation,
    Result,
    ResultHeader,
    StudySummary,
)


class AuditSummary(ResultHeader):
    """The fields of a result that are also stored uncompressed, so that listing audits is fast."""

    study: StudySummary
    cohort: CohortCounts
    gate: GateState
    gate_passed: bool
    gates: list[AttributeGate]
    recommendation: Recommendation
    changes: list[BreachChange]
    decisions: list[CommitteeDecision] = Field(default_factory=list)
    provenance: Provenance


def record_audit(workspace: Workspace, result: Result) -> None:
    summary = result.model_dump_json(include=set(AuditSummary.model_fields))
    with HISTORY.open_transaction(workspace) as database:
        row = (result.audit_id, summary, zlib.compress(result.model_dump_json().encode(), 3))
        database.execute("insert into audits (audit_id, summary, result) values (?, ?, ?)", row)


def list_summaries(workspace: Workspace, limit: int = -1) -> list[AuditSummary]:
    """Return at most `limit` summaries, newest first. A negative `limit` returns all."""
    with HISTORY.open_for_reading(workspace) as database:
        rows = database.execute("select summary from audits order by number desc limit ?", [limit]).fetchall()
    return [AuditSummary.model_validate(migrate_result(json.loads(summary))) for (summary,) in rows]


def load_latest_summary(workspace: Workspace) -> AuditSummary | None:
    return next(iter(list_summaries(workspace, 1)), None)


def load_latest_result(workspace: Workspace) -> Result:
    """Return the full result of the latest audit, which must exist."""
    return load_result(workspace, list_summaries(workspace, 1)[0].audit_id)


def has_audit(workspace: Workspace, audit_id: str) -> bool:
    with HISTORY.open_for_reading(workspace) as database:
        return database.execute("select 1 from audits where audit_id = ?", [audit_id]).fetchone() is not None


def load_result(workspace: Workspace, audit_id: str) -> Result:
    """Return the result of `audit_id`, which must exist, migrated to the current revision."""
    with HISTORY.open_for_reading(workspace) as database:
        (compressed_result,) = database.execute("select result from audits where audit_id = ?", [audit_id]).fetchone()
    return Result.model_validate(migrate_result(json.loads(zlib.decompress(compressed_result))))
