"""Raise an alert when the sensors of `serve` stop completing ticks."""

import time
import uuid

from icu_fairness.orchestration.standalone.instance import open_instance
from icu_fairness.orchestration.study_instance import StudyInstance
from icu_fairness.pipeline.alerts import messages
from icu_fairness.pipeline.alerts.dispatcher import deliver_pending_alerts, enqueue_or_send
from icu_fairness.storage.workspace import Workspace

_SENSOR_NAMES = ("new_extracts", "study_edits", "alerts")
_POLL_INTERVAL_SECONDS = 30
_MAX_TICK_AGE_SECONDS = 120
_UNHEALTHY_TIMEOUT_SECONDS = 180


class SensorWatchdog:
    """Watches the sensors from outside Dagster's daemon, which cannot report that it is stuck or cannot write."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._last_poll_time = self._last_healthy_time = time.monotonic()
        self._incident_id = uuid.uuid4().hex  # the alert's key, so that consecutive failed polls alert once

    def poll_sensors(self) -> None:
        """Alert if sensors have failed for `_UNHEALTHY_TIMEOUT_SECONDS`. Check at most once per poll interval."""
        if time.monotonic() - self._last_poll_time < _POLL_INTERVAL_SECONDS:
            return
        self._last_poll_time = time.monotonic()
        failing_sensors = self._list_failing_sensors()
        if not failing_sensors:
            self._last_healthy_time, self._incident_id = self._last_poll_time, uuid.uuid4().hex
        elif self._last_poll_time - self._last_healthy_time > _UNHEALTHY_TIMEOUT_SECONDS:
            alert = messages.build_failing_sensors_alert(self._workspace, self._incident_id, failing_sensors)
            enqueue_or_send(self._workspace, alert)
            deliver_pending_alerts(self._workspace, use_backoff=True)

    def _list_failing_sensors(self) -> list[str]:
        try:
            with open_instance(self._workspace) as instance:
                study_instance = StudyInstance(instance, self._workspace)
                return [name for name in _SENSOR_NAMES if not _is_sensor_healthy(study_instance, name)]
        except Exception:  # if Dagster's storage cannot be read, no sensor can work
            return list(_SENSOR_NAMES)


def _is_sensor_healthy(instance: StudyInstance, sensor_name: str) -> bool:
    """Return whether the sensor completed a tick in the last `_MAX_TICK_AGE_SECONDS`, or a user has disabled it."""
    states = instance.iter_sensor_ticks(sensor_name, after_timestamp=time.time() - _MAX_TICK_AGE_SECONDS)
    return any(not is_running or tick_statuses & {"SUCCESS", "SKIPPED"} for is_running, tick_statuses in states)
