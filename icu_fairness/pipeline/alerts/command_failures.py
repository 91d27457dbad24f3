"""Raise exactly one alert for a command that fails or is killed, however many Dagster runs it launched."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from icu_fairness.pipeline.alerts import messages
from icu_fairness.pipeline.alerts.dispatcher import deliver_pending_alerts, enqueue_or_send, warn_of_invalid_addresses
from icu_fairness.storage.workspace import Workspace

_RUNNING_MARKER_PREFIX = ".under-way-"


@contextmanager
def notify_on_failure(workspace: Workspace) -> Iterator[None]:
    """Enqueue an alert if the block raises. In either case, then attempt every pending delivery."""
    warn_of_invalid_addresses()
    try:
        yield
    except Exception as error:
        enqueue_or_send(workspace, messages.build_failed_command_alert(workspace, uuid.uuid4().hex, error))
        raise
    finally:
        deliver_pending_alerts(workspace, use_backoff=False)


@contextmanager
def mark_command_running(workspace: Workspace) -> Iterator[None]:
    """Keep a marker file in store/ during the block. Only a kill leaves it behind. The caller must hold the lock."""
    report_killed_commands(workspace)
    marker_path = workspace.prepare_path(f"{_RUNNING_MARKER_PREFIX}{uuid.uuid4().hex}")
    marker_path.touch()
    try:
        yield
    finally:
        marker_path.unlink(missing_ok=True)


def has_running_markers(workspace: Workspace) -> bool:
    """Return whether a command is running or was killed."""
    return any(workspace.store_directory.glob(f"{_RUNNING_MARKER_PREFIX}*"))


def report_killed_commands(workspace: Workspace) -> None:
    """Enqueue an alert for each leftover marker file, and delete it. The caller must hold the workspace lock."""
    for marker_path in workspace.store_directory.glob(f"{_RUNNING_MARKER_PREFIX}*"):
        enqueue_or_send(workspace, messages.build_killed_command_alert(workspace, marker_path.name))
        with suppress(OSError):
            marker_path.unlink()
