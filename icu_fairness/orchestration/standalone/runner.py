"""Execute the asset jobs in the current process, and record their runs in the Dagster instance."""

import warnings

import dagster as dg

from icu_fairness.errors import InputError, RunError
from icu_fairness.orchestration.graph import build_asset_graph
from icu_fairness.orchestration.graph_layout import GraphLayout
from icu_fairness.orchestration.planning import (
    RunPlan,
    is_asset_status_current,
    plan_audit,
    plan_cohort,
    plan_forced_audit,
    plan_loads,
)
from icu_fairness.orchestration.redaction import list_failure_descriptions
from icu_fairness.orchestration.resources import INPUT_ERROR_TAG
from icu_fairness.orchestration.study_instance import StudyInstance
from icu_fairness.pipeline import publishing
from icu_fairness.pipeline.artifact_cache import evict_unused_raw_files
from icu_fairness.pipeline.staleness import StudyState, read_study_state
from icu_fairness.storage.workspace import Workspace
from icu_fairness.study import Study
from icu_fairness.types.progress import ProgressCallback, discard_progress

# A command or `catch_up` launched the run, and raises one alert for all of its runs, so the alerts sensor skips it.
CALLER_ALERTS_TAG = "icu_fairness/caller_alerts"
_FAILURE_REASON_TAG = "dagster/failure_reason"
_QUIET_RUN_CONFIG = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


class InProcessRunner:
    """Each method first loads the extracts that are new or changed. The caller must hold the store's lock."""

    def __init__(
        self,
        instance: dg.DagsterInstance,
        study: Study,
        workspace: Workspace,
        progress: ProgressCallback = discard_progress,
    ) -> None:
        self._instance, self._study, self._workspace = StudyInstance(instance, workspace), study, workspace
        self._dagster_instance = instance  # only to execute jobs on
        self._definitions = build_asset_graph(workspace, GraphLayout.from_study(study), progress)

    def run_audit(self, force: bool = False) -> None:
        """Run an audit if one is due or `force` is set, and make reports/ and Dagster's status reflect the latest."""
        state = self._load_extracts()
        if not force and not state.is_run_due and is_asset_status_current(self._instance, state):
            publishing.restore_latest_reports(self._workspace)
            evict_unused_raw_files(state)
        else:
            self._execute_plans([plan_forced_audit(state) if force else plan_audit(self._instance, state)])

    def materialize_stale_assets(self) -> None:
        """Materialize every stale asset, even if the latest audit is up to date and only cached values are missing."""
        self._execute_plans([plan_audit(self._instance, self._load_extracts())])

    def materialize_cohort(self) -> None:
        self._execute_plans([plan_cohort(self._load_extracts())])

    def _load_extracts(self) -> StudyState:
        self._execute_plans(plan_loads(self._instance, read_study_state(self._study, self._workspace)))
        return read_study_state(self._study, self._workspace)

    def _execute_plans(self, plans: list[RunPlan]) -> None:
        """Execute all of `plans`, even after one fails, and then raise one error with the causes of every failure."""
        results = [self._execute_plan(plan) for plan in plans]
        if failed_results := [result for result in results if not result.success]:
            raise self._build_run_error(failed_results)

    def _execute_plan(self, plan: RunPlan) -> dg.ExecuteInProcessResult:
        """Raise RunError if a signal interrupts the run. Dagster handles the signal itself, and only fails the run."""
        with warnings.catch_warnings():
            # Dagster causes this warning inside a notebook's running event loop.
            warnings.filterwarnings("ignore", "coroutine .*shutdown_asyncgens", RuntimeWarning)
            result = self._definitions.resolve_job_def(plan.job_name).execute_in_process(
                _QUIET_RUN_CONFIG,
                self._dagster_instance,
                asset_selection=plan.asset_keys,
                tags=plan.run_tags | {CALLER_ALERTS_TAG: "true"},
                raise_on_error=False,
            )
        if result.dagster_run.tags.get(_FAILURE_REASON_TAG) == "UNEXPECTED_TERMINATION":
            raise RunError("The run was interrupted by SIGINT (Ctrl-C) or SIGTERM. Run it again to finish it.")
        return result

    def _build_run_error(self, failed_results: list[dg.ExecuteInProcessResult]) -> InputError | RunError:
        failure_events = [event for result in failed_results for event in result.get_step_failure_events()]
        message = "\n".join(list_failure_descriptions(failure_events))
        failed_runs = self._instance.iter_runs(run_ids=[result.run_id for result in failed_results])
        if any(INPUT_ERROR_TAG in run.tags for run in failed_runs):
            return InputError(message)
        return RunError(message or "Dagster could not run the audit. Check that the disk is not full.")
