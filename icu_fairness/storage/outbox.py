"""The alert outbox in store/alerts.sqlite: each alert's delivery status per destination. It holds no address."""

import time
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from dataclasses import astuple, dataclass
from datetime import UTC, datetime
from sqlite3 import Connection
from typing import Literal

from icu_fairness.errors import InputError, RunError
from icu_fairness.storage import history
from icu_fairness.storage.sqlite import open_for_reading, open_transaction
from icu_fairness.storage.workspace import Workspace

_DATABASE_FILENAME = "alerts.sqlite"
_RECOVERY_HINT = "delete it, which loses only the alerts that are not yet delivered"
_MIGRATIONS = [
    "create table alerts (key text primary key, event text not null, text text not null, raised text not null)",
    "create table deliveries (number integer primary key, key text not null references alerts, "
    "variable text not null, digest text not null, label text not null, delivered integer not null default 0, "
    "tries integer not null default 0, last_try real not null default 0, problem text not null default '', "
    "unique (key, digest))",
]


@dataclass(frozen=True)
class Alert:
    key: str  # the deduplication key; for a breach, the audit ID
    event: Literal["breach", "failed_run"]
    text: str  # must contain no patient data


@dataclass(frozen=True)
class Recipient:
    """The non-secret identity of a destination, which is safe to store."""

    variable: str  # the environment variable that holds its address
    digest: str  # of the address
    label: str  # its name in messages


@dataclass(frozen=True)
class PendingDelivery:
    """An alert that one destination has not yet accepted."""

    row_id: int
    alert: Alert
    recipient: Recipient
    raised_at: str
    attempt_count: int
    last_attempt_time: float
    last_error: str


def enqueue_alert(workspace: Workspace, alert: Alert, recipients: Collection[Recipient]) -> None:
    """Queue `alert` for each of `recipients`. Do nothing if an alert with the same key exists."""
    row = (*astuple(alert), datetime.now(UTC).isoformat(timespec="seconds"))
    with _open_outbox_transaction(workspace) as database:
        if database.execute("insert or ignore into alerts values (?, ?, ?, ?)", row).rowcount:
            database.executemany(
                "insert or ignore into deliveries (key, variable, digest, label) values (?, ?, ?, ?)",
                [(alert.key, *astuple(recipient)) for recipient in recipients],
            )


def list_pending_deliveries(workspace: Workspace) -> list[PendingDelivery]:
    """Return the undelivered alerts, oldest first. Write nothing."""
    with open_for_reading(workspace.store_directory / _DATABASE_FILENAME, _MIGRATIONS, _RECOVERY_HINT) as database:
        rows = database.execute(
            "select number, key, event, text, variable, digest, label, raised, tries, last_try, problem "
            "from deliveries join alerts using (key) where not delivered order by number"
        ).fetchall()
    deliveries = [
        PendingDelivery(row_id, Alert(key, event, text), Recipient(variable, digest, label), *delivery_status)
        for row_id, key, event, text, variable, digest, label, *delivery_status in rows
    ]
    return [delivery for delivery in deliveries if _is_deliverable(workspace, delivery.alert)]


def update_recipient(workspace: Workspace, delivery: PendingDelivery, recipient: Recipient) -> bool:
    """Reassign `delivery` to `recipient`. Return False, and change nothing, if `recipient` already has that alert."""
    with _open_outbox_transaction(workspace) as database:
        statement = "update or ignore deliveries set digest = ?, label = ?, tries = 0 where number = ?"
        return bool(database.execute(statement, (recipient.digest, recipient.label, delivery.row_id)).rowcount)


def record_attempt(workspace: Workspace, delivery: PendingDelivery) -> None:
    with _open_outbox_transaction(workspace) as database:
        statement = "update deliveries set tries = tries + 1, last_try = ? where number = ?"
        database.execute(statement, (time.time(), delivery.row_id))


def record_attempt_result(workspace: Workspace, delivery: PendingDelivery, error_message: str | None) -> None:
    """Mark `delivery` as delivered if `error_message` is None. Otherwise store the error, and leave it pending."""
    with _open_outbox_transaction(workspace) as database:
        statement = "update deliveries set delivered = ?, problem = ? where number = ?"
        database.execute(statement, (error_message is None, error_message or "", delivery.row_id))


def _open_outbox_transaction(workspace: Workspace) -> AbstractContextManager[Connection]:
    return open_transaction(workspace.prepare_path(_DATABASE_FILENAME), _MIGRATIONS, _RECOVERY_HINT)


def _is_deliverable(workspace: Workspace, alert: Alert) -> bool:
    """Hold a breach alert until its audit is in the history. It is enqueued first, so that a kill cannot lose it."""
    if alert.event != "breach":
        return True
    with suppress(InputError, RunError):  # a lost history must not block the alert that reports the loss
        return history.has_audit(workspace, alert.key)
    return False
