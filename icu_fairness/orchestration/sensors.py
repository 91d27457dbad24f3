"""The sensors `new_extracts`, `study_edits` and `alerts`. retries.py limits how often `new_extracts` retries a run."""

import contextlib
import time

import dagster as dg
import filelock

from icu_fairness.errors import InputError, join_truncated
from icu_fairness.extracts.discovery import discover_extracts, get_last_change_time, list_table_files
from icu_fairness.orchestration.data_versions import find_unrecorded_config_edits
from icu_fairness.orchestration.graph import AUDIT_JOB
from icu_fairness.orchestration.graph_layout import GraphLayout
from icu_fairness.orchestration.planning import (
    RunPlan,
    is_asset_status_current,
    plan_audit,
    plan_loads,
    plan_status_repair,
    sync_partitions,
)
from icu_fairness.orchestration.retries import RetryNotAllowedError, build_run_requests_with_retry_limit
from icu_fairness.orchestration.standalone.runner import CALLER_ALERTS_TAG
from icu_fairness.orchestration.study_instance import StudyInstance
from icu_fairness.pipeline import publishing
from icu_fairness.pipeline.alerts import messages
from icu_fairness.pipeline.alerts.command_failures import has_running_markers, report_killed_commands
from icu_fairness.pipeline.alerts.dispatcher import deliver_pending_alerts, enqueue_or_send
from icu_fairness.pipeline.ingestion.delivery_warnings import ON_TIME_CHECK, detect_overdue_extracts
from icu_fairness.pipeline.staleness import StudyState, read_study_state
from icu_fairness.report.messages import render_messages
from icu_fairness.storage.durable_records import check_and_mark_records
from icu_fairness.storage.source_manifest import delete_withdrawn_data
from icu_fairness.storage.workspace import Workspace
from icu_fairness.study import Study, load_study

_DEAD_RUN_TIMEOUT_SECONDS = 15
_ACTIVE_RUN_STATUSES = [dg.DagsterRunStatus.QUEUED, dg.DagsterRunStatus.STARTING, dg.DagsterRunStatus.STARTED]
_ACTIVE_RUN_SKIP_REASON = "A run is in progress."
_MAX_SKIP_REASON_NOTES = 10
# An event may be stored later than its timestamp. The outbox deduplicates the alerts of events that are read twice.
_CURSOR_OVERLAP_SECONDS = 600


class SkipTick(Exception):
    """A sensor or schedule tick has no run to request. The message is its skip reason."""


def build_extracts_sensor(workspace: Workspace, layout: GraphLayout, graph: dg.Definitions) -> dg.SensorDefinition:
    """Build the sensor that launches the jobs of `graph`."""

    @dg.sensor(jobs=list(graph.jobs or []), minimum_interval_seconds=5, default_status=dg.DefaultSensorStatus.RUNNING)
    def new_extracts(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Waits until the extracts are complete and settled, loads what is stale, then launches one audit."""
        return _evaluate_extracts_sensor(context, workspace, layout)

    return new_extracts


def _evaluate_extracts_sensor(
    context: dg.SensorEvaluationContext, workspace: Workspace, layout: GraphLayout
) -> dg.SensorResult:
    instance, check_evaluations = StudyInstance(context.instance, workspace), []
    try:
        try:
            state = load_settled_state(instance, workspace, layout)
        except InputError as error:
            _delete_withdrawn_data_if_unlocked(workspace)
            # This run fails with the same error, which shows it in the UI and raises an alert.
            failing_plan = RunPlan(AUDIT_JOB, ["cohort"])
            return dg.SensorResult(build_run_requests_with_retry_limit(instance, [failing_plan], error))
        check_evaluations = _evaluate_overdue_check(context, state)
        requests = build_run_requests_with_retry_limit(instance, _plan_next_runs(instance, state), state)
        return dg.SensorResult(requests, asset_events=check_evaluations)
    except (SkipTick, RetryNotAllowedError) as reason:
        return dg.SensorResult(skip_reason=str(reason), asset_events=check_evaluations)


def load_settled_state(instance: StudyInstance, workspace: Workspace, layout: GraphLayout) -> StudyState:
    """Read the study's state. Raise SkipTick if a run is active, `layout` is outdated or an extract is unsettled."""
    if _has_active_run(instance, workspace):
        raise SkipTick(_ACTIVE_RUN_SKIP_REASON)
    study = load_study(workspace.study_directory)
    if GraphLayout.from_study(study) != layout:
        raise SkipTick("study.toml requires different assets. Waiting for the definitions to reload.")
    if not are_extracts_settled(study, workspace):
        with contextlib.suppress(InputError):  # so that the UI lists the partitions before the first run
            sync_partitions(instance, discover_extracts(study, workspace.extracts_directory))
        raise SkipTick(_describe_unsettled_extracts(study, workspace))
    _delete_withdrawn_data_if_unlocked(workspace)
    check_and_mark_records(workspace)
    return read_study_state(study, workspace)


def _has_active_run(instance: StudyInstance, workspace: Workspace) -> bool:
    """Return whether the store is locked, or a run of the study is queued or running. Dead runs are failed first."""
    try:
        with workspace.get_lock().acquire(blocking=False):
            _fail_dead_runs(instance)
    except filelock.Timeout:
        return True
    return next(instance.iter_runs(statuses=_ACTIVE_RUN_STATUSES), None) is not None


def _fail_dead_runs(instance: StudyInstance) -> None:
    """Fail each STARTED run that has no recent event. Dagster leaves a run as STARTED if its process is killed.

    The caller must hold the store's lock, which proves that no run holds it.
    """
    for run in instance.iter_runs(statuses=[dg.DagsterRunStatus.STARTED]):
        last_event_time = instance.get_last_event_timestamp(run.run_id)
        if last_event_time is None or time.time() - last_event_time > _DEAD_RUN_TIMEOUT_SECONDS:
            instance.fail_run(
                run,
                "The run's process has exited: it does not hold the store's lock, and has logged no event for "
                f"{_DEAD_RUN_TIMEOUT_SECONDS} seconds.",
            )


def are_extracts_settled(study: Study, workspace: Workspace) -> bool:
    """Return whether no extract has changed in the last `schedule.settle_seconds`."""
    return time.time() - get_last_change_time(study, workspace.extracts_directory) >= study.schedule.settle_seconds


def _describe_unsettled_extracts(study: Study, workspace: Workspace) -> str:
    settle_seconds = study.schedule.settle_seconds
    reason = f"Waiting until extracts/ has been unchanged for {settle_seconds:g} seconds (settle_seconds)."
    unsettled_names = [
        file.name
        for file in list_table_files(study, workspace.extracts_directory)
        if time.time() - file.change_time < settle_seconds
    ]
    return f"{reason} Recently changed: {join_truncated(unsettled_names)}." if unsettled_names else reason


def _delete_withdrawn_data_if_unlocked(workspace: Workspace) -> None:
    """Do nothing if the store is locked: the run that holds the lock deletes that data itself."""
    with contextlib.suppress(filelock.Timeout), workspace.get_lock().acquire(blocking=False):
        delete_withdrawn_data(workspace)


def _evaluate_overdue_check(context: dg.SensorEvaluationContext, state: StudyState) -> list[dg.AssetCheckEvaluation]:
    """Return an evaluation of `ON_TIME_CHECK` if its result differs from the one in the sensor's cursor.

    The sensor evaluates this check because no run is launched while no extract arrives.
    """
    overdue_warnings = render_messages(detect_overdue_extracts(state))
    if bool(overdue_warnings) == (context.cursor == "overdue"):
        return []
    context.update_cursor("overdue" if overdue_warnings else "on time")
    return [
        dg.AssetCheckEvaluation(
            asset_key=dg.AssetKey("cohort"),
            check_name=ON_TIME_CHECK,
            passed=not overdue_warnings,
            severity=dg.AssetCheckSeverity.WARN,
            metadata={"found": " ".join(overdue_warnings)},
        )
    ]


def _plan_next_runs(instance: StudyInstance, state: StudyState) -> list[RunPlan]:
    """Return the pending loads or, if there are none, the audit. Raise SkipTick if no run is needed now."""
    if load_plans := plan_loads(instance, state):
        return load_plans
    require_pending_work(instance, state)
    if not state.is_only_awaiting_files:
        return [plan_audit(instance, state)]
    if repair_plans := plan_status_repair(instance, state):
        return repair_plans
    notes = " ".join(render_messages(state.deliveries.incomplete_extract_notes)[:_MAX_SKIP_REASON_NOTES])
    raise SkipTick(f"{notes} If it is still incomplete at the nightly run, the report will say so.")


def require_pending_work(instance: StudyInstance, state: StudyState) -> None:
    """Raise SkipTick if the latest audit is up to date, and both reports/ and Dagster's asset status reflect it."""
    if state.is_run_due or state.latest_audit is None:
        return
    audit_id = state.latest_audit.audit_id
    if publishing.is_published_as_latest(state.workspace, audit_id) and is_asset_status_current(instance, state):
        notes = render_messages(state.deliveries.notes)[:_MAX_SKIP_REASON_NOTES]
        raise SkipTick(" ".join([f"Nothing has changed since audit {audit_id}.", *notes]))


def build_study_edits_sensor(workspace: Workspace, layout: GraphLayout) -> dg.SensorDefinition:
    @dg.sensor(minimum_interval_seconds=5, default_status=dg.DefaultSensorStatus.RUNNING)
    def study_edits(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Tells Dagster which stages an edit of study.toml has made stale. It launches no run."""
        try:
            # An active run keeps using the settings that it loaded, so an edit is recorded only after it ends.
            with workspace.get_lock().acquire(blocking=False):
                instance = StudyInstance(context.instance, workspace)
                edits = find_unrecorded_config_edits(instance, load_study(workspace.study_directory), layout)
        except filelock.Timeout:
            return dg.SensorResult(skip_reason=_ACTIVE_RUN_SKIP_REASON)
        except InputError:
            return dg.SensorResult(skip_reason="study.toml is not valid.")
        if edits:
            return dg.SensorResult(asset_events=list(edits))
        return dg.SensorResult(skip_reason="study.toml has not been edited.")

    return study_edits


def build_alerts_sensor(workspace: Workspace) -> dg.SensorDefinition:
    @dg.sensor(minimum_interval_seconds=10, default_status=dg.DefaultSensorStatus.RUNNING)
    def alerts(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Raises an alert for each failed run, and resends every alert until it is delivered. It launches no run."""
        tick_time = time.time()
        instance = StudyInstance(context.instance, workspace)
        for run_id in _list_run_ids_to_alert(instance, float(context.cursor or tick_time) - _CURSOR_OVERLAP_SECONDS):
            enqueue_or_send(workspace, messages.build_failed_run_alert(workspace, run_id))
        if has_running_markers(workspace):
            with contextlib.suppress(filelock.Timeout), workspace.get_lock().acquire(blocking=False):
                report_killed_commands(workspace)
        deliver_pending_alerts(workspace, use_backoff=True)
        skip_reason = "`icu-fairness history` lists any undelivered alerts."
        return dg.SensorResult(skip_reason=skip_reason, cursor=str(tick_time))

    return alerts


def _list_run_ids_to_alert(instance: StudyInstance, after_timestamp: float) -> list[str]:
    """Return the runs that failed after `after_timestamp`, except those whose caller raises the alert.

    Dagster's failure events also cover a failed resource or launch, a dead process and a run timeout.
    """
    failed_runs = instance.list_failed_runs(after_timestamp)
    # A re-execution from the UI inherits its parent's tags, but has no caller.
    return [run.run_id for run in failed_runs if CALLER_ALERTS_TAG not in run.tags or run.parent_run_id]
