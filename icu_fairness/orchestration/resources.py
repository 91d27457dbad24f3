"""The `run` resource, which the assets of one run share: the study, the store's lock, the cache and the workers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

import dagster as dg

from icu_fairness.errors import InputError, RunError
from icu_fairness.evaluation.model_evaluation import AuditedModel
from icu_fairness.orchestration.data_versions import find_unrecorded_config_edits, get_data_version
from icu_fairness.orchestration.graph_layout import GraphLayout
from icu_fairness.orchestration.metadata import convert_numbers_to_text
from icu_fairness.orchestration.study_instance import StudyInstance
from icu_fairness.pipeline import dag, stages
from icu_fairness.pipeline.artifact_cache import ArtifactCache
from icu_fairness.pipeline.executors import Executor, open_executor
from icu_fairness.pipeline.ingestion.queries import ensure_query_results, refresh_query_results
from icu_fairness.pipeline.ingestion.snapshots import check_snapshots
from icu_fairness.pipeline.privacy_curve import PrivacyCurve
from icu_fairness.pipeline.staleness import StudyState, read_study_state
from icu_fairness.report.i18n import use_locale
from icu_fairness.storage.durable_records import check_and_mark_records
from icu_fairness.storage.query_cache import delete_unused_results
from icu_fairness.storage.source_manifest import add_sources, delete_withdrawn_data
from icu_fairness.storage.workspace import Workspace
from icu_fairness.study import Study, load_study
from icu_fairness.types.messages import Message
from icu_fairness.types.patient_data import Cohort
from icu_fairness.types.progress import FITTING_TASK, ProgressCallback, ProgressUpdate

INPUT_ERROR_TAG = "icu_fairness/refused"  # the run failed with an InputError, so it is not retried
FORCE_TAG = "icu_fairness/force"
PLANNED_TAG = "icu_fairness/planned"  # launched by a command, the sensor or the schedule, and not from the UI

_CHECK_PLANNED_EVENT = dg.DagsterEventType.ASSET_CHECK_EVALUATION_PLANNED
_CHECK_EVALUATED_EVENT = dg.DagsterEventType.ASSET_CHECK_EVALUATION


class StudyRun:
    """The state that the assets of one Dagster run share."""

    def __init__(
        self,
        context: dg.InitResourceContext,
        instance: StudyInstance,
        workspace: Workspace,
        layout: GraphLayout,
        progress: ProgressCallback,
        exit_stack: ExitStack,
    ) -> None:
        assert context.run
        self.workspace, self.progress = workspace, progress
        self.is_forced = FORCE_TAG in context.run.tags
        # A re-execution from the UI inherits its parent's tags.
        self._is_launched_from_ui = PLANNED_TAG not in context.run.tags or context.run.parent_run_id is not None
        self.instance, self._run_id = instance, context.run.run_id
        self._asset_selection = context.run.asset_selection
        self._layout, self._exit_stack = layout, exit_stack
        self._workers: Executor | None = None
        self._wait_for_privacy_curve: Callable[[], PrivacyCurve] | None = None

    @cached_property
    def study(self) -> Study:
        study = load_study(self.workspace.study_directory)
        if GraphLayout.from_study(study) != self._layout:
            raise RunError("study.toml requires different assets than the loaded graph has. Reload the definitions.")
        return study

    @cached_property
    def initial_state(self) -> StudyState:
        """The study's state before this run has loaded any file."""
        return self._refresh_state()

    def get_state_after_fetch(self) -> StudyState:
        """Return the state with the queries' results. The queries run at most once per run, even if they fail."""
        if isinstance(self._fetch_result, Exception):
            raise self._fetch_result
        return self._fetch_result

    @cached_property
    def _fetch_result(self) -> StudyState | InputError | RunError:
        """A planned run reuses cached query results: its caller has just refreshed them, or is the polling sensor."""
        fetch_results = refresh_query_results if self._is_launched_from_ui else ensure_query_results
        try:
            fetch_results(self.study, self.workspace, self.progress)
        except (InputError, RunError) as error:
            return error
        return self._refresh_state()

    @cached_property
    def artifacts(self) -> ArtifactCache:
        """The artifact cache. Its keys are fixed on first use, which must come after this run's raw assets."""
        return ArtifactCache(self._refresh_state(), discard=self.is_forced)

    @cached_property
    def delivery_warnings(self) -> list[Message]:
        """The warnings about the extract files. Raises InputError for an invalid snapshot."""
        state = self.artifacts.state
        return [*state.deliveries.notes, *check_snapshots(state, state.raw_files)]

    @cached_property
    def audited_model(self) -> AuditedModel:
        """The audited model's evaluation, for the gate's choices and `metrics`. It cannot be cached on disk."""
        load_value = self.artifacts.load_value
        cohort, split = load_value(dag.COHORT.name), load_value(dag.SPLIT.name)
        output = load_value(dag.get_model_node_name(self.study.audited_model_name, self.study))
        return stages.evaluate_audited_model(cohort, split, output, self.study)

    @property
    def mitigation_study(self) -> Study:
        """The study, with the attribute that the methods adjust for."""
        return self.study.with_mitigated_attribute(self.artifacts.mitigated_attribute)

    def _refresh_state(self) -> StudyState:
        delete_withdrawn_data(self.workspace)
        delete_unused_results(self.study, self.workspace)
        check_and_mark_records(self.workspace)
        state = read_study_state(self.study, self.workspace)
        add_sources(self.workspace, state.raw_files.values())
        return state

    def list_pending_fits(self) -> list[str]:
        """Return the stale assets in this run's selection that the workers compute."""
        stale_fits = self.artifacts.state.list_stale_fits()
        if self._asset_selection is None:
            return stale_fits
        return [name for name in stale_fits if dg.AssetKey(name) in self._asset_selection]

    def report_fit_progress(self, finished_method: str = "") -> None:
        """Report the number of fitted methods, including `finished_method`, whose output is not cached yet."""
        methods = self._layout.list_stage_assets(dag.MODELS)
        fitted_count = sum(name == finished_method or self.artifacts.is_fresh(name) for name in methods)
        self.progress(ProgressUpdate(FITTING_TASK, finished_method, fitted_count, len(methods)))

    def get_workers(self) -> Executor:
        """Return the run's executor, which is opened on the first call and closed when the run ends."""
        if self._workers is None:
            self._workers = self._exit_stack.enter_context(open_executor(self.study, self.workspace))
        return self._workers

    def start_privacy_curve(self, cohort: Cohort) -> Callable[[], PrivacyCurve]:
        """Submit the privacy curve to the workers, at most once per run. Return a function that waits for it."""
        if self._wait_for_privacy_curve is None:
            self._wait_for_privacy_curve = stages.submit_privacy_curve(cohort, self.study, self.get_workers())
        return self._wait_for_privacy_curve

    def get_chart_workers(self) -> Executor:
        """Return the local workers if this run started them, or else an inline executor, which starts no process."""
        return self._workers.get_local_executor() if self._workers else Executor()

    def record_study_edits(self) -> None:
        """Update the data versions of the config assets in Dagster."""
        for edit in find_unrecorded_config_edits(self.instance, self.study, self._layout):
            self.instance.report_materialization(edit)

    def build_result(
        self, asset_name: str, value: Any, metadata: dict[str, Any], **fields: Any
    ) -> dg.MaterializeResult[Any]:
        """Build an asset's result, with its cache key as the data version, and why it was computed or reused.

        If the data version is unchanged, the numbers in `metadata` become text, so that the UI plots no duplicate
        point. `fields` are passed to `dg.MaterializeResult`.
        """
        if reasons := self.artifacts.stale_at_start.get(asset_name):
            explanation = f"Made, because {'; '.join(reasons)}."
        else:
            explanation = "Reused, because nothing that it reads has changed."
        version = self.artifacts.state.expected_keys[asset_name].version
        if not self.is_forced and version == get_data_version(self.get_latest_materialization(asset_name)):
            metadata = convert_numbers_to_text(metadata)
        return dg.MaterializeResult(
            asset_key=asset_name,
            value=value,
            data_version=dg.DataVersion(version),
            metadata={"why": explanation, **metadata},
            **fields,
        )

    def get_latest_materialization(self, asset_name: str) -> dg.AssetMaterialization | None:
        record = self.instance.get_latest_materialization(dg.AssetKey(asset_name))
        return record.asset_materialization if record else None

    def tag_input_error(self) -> None:
        self.instance.add_run_tags(self._run_id, {INPUT_ERROR_TAG: "true"})


def build_study_run_resource(
    workspace: Workspace, layout: GraphLayout, progress: ProgressCallback
) -> dg.ResourceDefinition:
    @dg.resource(description="The study's directory. A run holds its lock from start to end.")
    def open_study_run(context: dg.InitResourceContext) -> Iterator[StudyRun]:
        assert context.instance
        assert context.run
        instance = StudyInstance(context.instance, workspace)
        instance.tag_run(context.run)  # before the lock, so that a failure to acquire it raises an alert
        with workspace.get_lock(), ExitStack() as exit_stack:
            run = StudyRun(context, instance, workspace, layout, progress, exit_stack)
            with suppress(InputError, RunError):  # the first asset fails with the same error, where the UI shows it
                exit_stack.enter_context(use_locale(run.study.cohort.event))
                run.record_study_edits()
            yield run
            _reset_unevaluated_checks(instance, context.run.run_id)

    return open_study_run


def _reset_unevaluated_checks(instance: StudyInstance, run_id: str) -> None:
    """Show the checks that the run did not reach as not evaluated. Call this after the run's steps have ended.

    Dagster shows every check that a failed run had planned as failed, which hides the check that stopped the run. A
    result can only pass or fail, but a check whose latest event is a runless "planned" event is shown as neither.
    """
    events = instance.get_run_events(run_id, {_CHECK_PLANNED_EVENT, _CHECK_EVALUATED_EVENT})
    evaluated_keys = {
        event.asset_check_evaluation_data.asset_check_key
        for event in events
        if event.event_type == _CHECK_EVALUATED_EVENT
    }
    planned_events = [event for event in events if event.event_type == _CHECK_PLANNED_EVENT]
    for event in planned_events:
        if event.asset_check_planned_data.asset_check_key not in evaluated_keys:
            instance.report_runless_event(event)
