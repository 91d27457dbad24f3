"""The text of alerts. It never contains a metric's value, a patient value or an exception's message."""

from icu_fairness.errors import DISK_FULL_MESSAGE, InputError, format_redacted_error, join_truncated
from icu_fairness.storage.outbox import Alert
from icu_fairness.storage.workspace import Workspace
from icu_fairness.types.result import BreachChange, Result

_MAX_LISTED_BREACHES = 5
_GATE_STATE_PHRASES = {
    "passed": "passes the gate",
    "failed": "fails the gate",
    "undecided": "leaves the gate undecided",
}


def build_breach_alert(result: Result, previous_changes: list[BreachChange]) -> Alert | None:
    """Return one alert for new faults, and breaches that are new or have started to fail the gate; None for neither."""
    previously_failing_keys = {change.key for change in previous_changes if change.fails_gate}
    descriptions = [
        f"{change.attribute}: {change.worse_off or change.group} ({change.metric})"
        for change in result.changes
        if change.state == "new" or (change.fails_gate and change.key not in previously_failing_keys)
    ]
    if not descriptions and not result.new_faults:
        return None
    gate_phrase = _GATE_STATE_PHRASES[result.gate]
    sentences = [f"{result.study.name}: audit {result.audit_id} {gate_phrase}.", *result.new_faults]
    if descriptions:
        sentences.append(
            f"New breaches: {join_truncated(list(dict.fromkeys(descriptions)), _MAX_LISTED_BREACHES, '; ')}."
        )
    return Alert(result.audit_id, "breach", " ".join(sentences))


def build_failed_command_alert(workspace: Workspace, key: str, error: Exception) -> Alert:
    if isinstance(error, InputError):
        return _build_failure_alert(
            workspace, key, "a run was refused. `icu-fairness check` names the cause and the fix."
        )
    is_disk_full = DISK_FULL_MESSAGE in format_redacted_error(error)
    cause = DISK_FULL_MESSAGE if is_disk_full else "Its cause is in the command's output."
    return _build_failure_alert(workspace, key, f"a run failed. {cause}")


def build_killed_command_alert(workspace: Workspace, key: str) -> Alert:
    return _build_failure_alert(
        workspace, key, "a run was killed before it ended. Check the machine's memory and its system log."
    )


def build_failed_run_alert(workspace: Workspace, run_id: str) -> Alert:
    return _build_failure_alert(workspace, run_id, f"run {run_id} failed. Its cause is in the Dagster UI.")


def build_failing_sensors_alert(workspace: Workspace, key: str, sensors: list[str]) -> Alert:
    return _build_failure_alert(
        workspace,
        key,
        f"these sensors keep failing, so audits or alerts may be missed: {', '.join(sensors)}. Check the disk's free "
        "space, the output of `serve` and the Dagster UI.",
    )


def build_server_stopped_alert(workspace: Workspace, key: str) -> Alert:
    return _build_failure_alert(
        workspace, key, "`serve` has stopped, so new extracts are not audited. Its cause is in its output."
    )


def _build_failure_alert(workspace: Workspace, key: str, description: str) -> Alert:
    return Alert(key, "failed_run", f"{workspace.study_directory.name}: {description}")
