"""The `nightly` schedule and its `catch_up` job, which run the queries and retry what the sensor left undone."""

import dagster as dg

from icu_fairness.errors import InputError, format_redacted_error
from icu_fairness.orchestration.graph_layout import GraphLayout, load_last_valid_study
from icu_fairness.orchestration.planning import sync_partitions
from icu_fairness.orchestration.sensors import SkipTick, are_extracts_settled, load_settled_state, require_pending_work
from icu_fairness.orchestration.standalone.runner import InProcessRunner
from icu_fairness.orchestration.study_instance import StudyInstance, load_identity
from icu_fairness.pipeline.ingestion.queries import refresh_query_results
from icu_fairness.storage.source_manifest import delete_withdrawn_data
from icu_fairness.storage.workspace import Workspace
from icu_fairness.study import load_study
from icu_fairness.types.progress import discard_progress


def build_nightly_schedule(
    workspace: Workspace, layout: GraphLayout, catch_up_job: dg.JobDefinition
) -> dg.ScheduleDefinition:
    """Build the schedule, which has no retry limit."""

    @dg.schedule(
        job=catch_up_job,
        cron_schedule=layout.cron_schedule,
        execution_timezone=layout.timezone,
        default_status=dg.DefaultScheduleStatus.RUNNING,
    )
    def nightly(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        """Runs the study's queries, and any load or audit that the sensor missed or no longer retries."""
        if load_last_valid_study(workspace).query_tables:  # only running the queries can detect a change
            return dg.RunRequest()
        instance = StudyInstance(context.instance, workspace)
        try:
            state = load_settled_state(instance, workspace, layout)
            sync_partitions(instance, state.deliveries)
            require_pending_work(instance, state)
        except (SkipTick, InputError) as reason:
            return dg.SkipReason(str(reason))
        return dg.RunRequest()

    return nightly


def build_catch_up_job(workspace: Workspace) -> dg.JobDefinition:
    @dg.op(out=dg.Out(dg.Nothing))
    def load_and_audit(context: dg.OpExecutionContext) -> None:
        try:
            StudyInstance(context.instance, workspace).tag_run(context.run)
            _refresh_queries_and_audit(context.instance, workspace)
            return
        except Exception as error:
            cause = format_redacted_error(error)
        # Outside the `except` block, or Dagster would store the chained exception, which may quote patient data.
        raise dg.Failure(cause, allow_retries=False)

    @dg.job(
        description="Runs the queries, and then loads and audits what is stale, in separate runs.",
        executor_def=dg.in_process_executor,
        run_tags=load_identity(workspace).tags,
    )
    def catch_up() -> None:
        load_and_audit()

    return catch_up


def _refresh_queries_and_audit(instance: dg.DagsterInstance, workspace: Workspace) -> None:
    with workspace.get_lock():
        delete_withdrawn_data(workspace)
        study = load_study(workspace.study_directory)
        refresh_query_results(study, workspace, discard_progress)
        # With queries, the schedule has not checked `settle_seconds`. The sensor audits unsettled extracts later.
        if not study.query_tables or are_extracts_settled(study, workspace):
            InProcessRunner(instance, study, workspace).run_audit()
