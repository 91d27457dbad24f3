"""Enqueue alerts, and retry each until every destination accepts it. A failed delivery never fails a command."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import filelock

from icu_fairness.errors import InputError, RunError, format_redacted_error
from icu_fairness.pipeline.alerts.destinations import Destination, load_destinations, suppress_address_logging
from icu_fairness.storage import outbox
from icu_fairness.storage.outbox import Alert, PendingDelivery, Recipient
from icu_fairness.storage.workspace import Workspace

_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 60, 3_600
_DELIVERY_ROUND_TIMEOUT_SECONDS = 15  # the rest of the queue is then left for the next round
_STORAGE_ERRORS = (OSError, InputError, RunError)
_logger = logging.getLogger(__name__)
# Whether each alert sent without the outbox was accepted, by alert key and recipient. Without this, a sensor would
# resend it at every tick.
_unqueued_send_results: dict[tuple[str, Recipient], bool] = {}


def enqueue_for_destinations(workspace: Workspace, alert: Alert) -> None:
    """Add `alert` to the outbox for every configured destination."""
    if destinations := load_destinations():
        outbox.enqueue_alert(workspace, alert, [destination.recipient for destination in destinations])


def enqueue_or_send(workspace: Workspace, alert: Alert) -> None:
    """Enqueue `alert`. If the outbox cannot be written, as on a full disk, send it immediately, without retries."""
    destinations = [
        destination
        for destination in load_destinations()
        if not _unqueued_send_results.get((alert.key, destination.recipient))
    ]
    with suppress(*_STORAGE_ERRORS):
        # Never create store/ in a directory that is not a study.
        if destinations and (workspace.is_initialized or (workspace.study_directory / "study.toml").exists()):
            outbox.enqueue_alert(workspace, alert, [destination.recipient for destination in destinations])
            return
    unattempted_destinations = [
        destination for destination in destinations if (alert.key, destination.recipient) not in _unqueued_send_results
    ]
    _run_for_each_destination(unattempted_destinations, partial(_send_without_outbox, alert))


def deliver_pending_alerts(workspace: Workspace, *, use_backoff: bool) -> None:
    """Attempt the pending deliveries. A polling caller sets `use_backoff`, which delays retries exponentially."""
    destinations = load_destinations()
    try:
        if destinations and outbox.list_pending_deliveries(workspace):
            lock_timeout = 0 if use_backoff else _DELIVERY_ROUND_TIMEOUT_SECONDS
            with filelock.FileLock(workspace.prepare_path("alerts.lock"), timeout=lock_timeout):
                _redirect_orphaned_deliveries(workspace, destinations)
                deliveries = outbox.list_pending_deliveries(workspace)
                send_deliveries = partial(_send_pending_deliveries, workspace, deliveries, use_backoff)
                _run_for_each_destination(destinations, send_deliveries)
    except filelock.Timeout:
        pass  # another process is sending them
    except _STORAGE_ERRORS as error:
        _logger.warning("The alerts could not be sent. %s", format_redacted_error(error))


def warn_of_invalid_addresses() -> None:
    """Log a warning for each malformed address, so that it is noticed before an alert depends on it."""
    for destination in load_destinations():
        if error_message := destination.validate_address():
            _logger.warning("%s will get no alert. %s", destination.label, error_message)


def _run_for_each_destination(destinations: list[Destination], task: Callable[[Destination], None]) -> None:
    """Run `task` for all `destinations` concurrently, so that an unresponsive one delays no other."""
    for destination in destinations:
        destination.validate_address()  # Apprise loads its plugins on first use, which is not thread-safe
    with suppress_address_logging(), ThreadPoolExecutor() as pool:
        list(pool.map(task, destinations))


def _redirect_orphaned_deliveries(workspace: Workspace, destinations: list[Destination]) -> None:
    """Reassign deliveries whose address is no longer configured, as after a typo is fixed, within the same variable."""
    recipients = [destination.recipient for destination in destinations]
    configured_digests = {recipient.digest for recipient in recipients}
    for delivery in outbox.list_pending_deliveries(workspace):
        if delivery.recipient.digest not in configured_digests:
            for recipient in recipients:
                is_same_variable = recipient.variable == delivery.recipient.variable
                if is_same_variable and outbox.update_recipient(workspace, delivery, recipient):
                    break


def _send_pending_deliveries(
    workspace: Workspace, pending_deliveries: list[PendingDelivery], use_backoff: bool, destination: Destination
) -> None:
    """Send `destination` its pending alerts. Stop at the first failure, or when the round times out."""
    queue = [delivery for delivery in pending_deliveries if delivery.recipient.digest == destination.recipient.digest]
    if not queue or (use_backoff and time.time() < _compute_next_retry_time(queue)):
        return
    deadline = time.monotonic() + _DELIVERY_ROUND_TIMEOUT_SECONDS
    # Lowest attempt count first, so that an alert that is always rejected does not block the queue.
    for delivery in sorted(queue, key=lambda delivery: delivery.attempt_count):
        outbox.record_attempt(workspace, delivery)  # before sending, so that an unwritable outbox causes no duplicates
        error_message = destination.validate_address() or destination.send_alert(delivery.alert)
        outbox.record_attempt_result(workspace, delivery, error_message)
        if error_message:
            _logger.warning("%s did not get an alert, which will be sent again. %s", destination.label, error_message)
        if error_message or time.monotonic() > deadline:
            return


def _compute_next_retry_time(queue: list[PendingDelivery]) -> float:
    """Return when to retry `queue`. The backoff doubles with each attempt, and a new alert is due immediately."""
    attempt_count = min(delivery.attempt_count for delivery in queue)
    if not attempt_count:
        return 0
    backoff_seconds = min(_INITIAL_BACKOFF_SECONDS * 2 ** (attempt_count - 1), _MAX_BACKOFF_SECONDS)
    return max(delivery.last_attempt_time for delivery in queue) + backoff_seconds


def _send_without_outbox(alert: Alert, destination: Destination) -> None:
    error_message = destination.validate_address() or destination.send_alert(alert)
    _unqueued_send_results[alert.key, destination.recipient] = error_message is None
    if error_message:
        _logger.warning(
            "%s did not get an alert, which could not be recorded either. %s", destination.label, error_message
        )
