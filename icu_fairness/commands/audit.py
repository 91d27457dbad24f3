"""Open a study, and bring its audit or its cohort up to date through Dagster."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from icu_fairness.commands.audit_result import Audit
from icu_fairness.errors import InputError, RunError
from icu_fairness.pipeline import publishing
from icu_fairness.pipeline.alerts.command_failures import mark_command_running, notify_on_failure
from icu_fairness.pipeline.artifact_cache import ArtifactCache, evict_unused_raw_files
from icu_fairness.pipeline.executors import start_local_workers
from icu_fairness.pipeline.ingestion.delivery_warnings import list_terminal_only_warnings
from icu_fairness.pipeline.ingestion.queries import refresh_query_results
from icu_fairness.pipeline.staleness import StudyState, read_study_state
from icu_fairness.report.i18n import use_locale
from icu_fairness.report.messages import render_messages
from icu_fairness.storage.durable_records import check_and_mark_records
from icu_fairness.storage.query_cache import delete_unused_results
from icu_fairness.storage.source_manifest import delete_withdrawn_data
from icu_fairness.storage.workspace import Workspace
from icu_fairness.study import Study, load_study
from icu_fairness.types.progress import ProgressCallback, ProgressUpdate

if TYPE_CHECKING:
    from icu_fairness.orchestration.standalone.runner import InProcessRunner


@contextmanager
def open_study(study_directory: Path, progress: ProgressCallback) -> Iterator[tuple[Study, Workspace]]:
    """Yield the study and its workspace, while holding the workspace lock and using the study's locale."""
    workspace = _resolve_workspace(study_directory)
    if not workspace.is_initialized:
        load_study(workspace.study_directory)  # raises before store/ is created in a directory that is not a study
    try:
        acquired_lock = workspace.get_lock().acquire(blocking=False)
    except filelock.Timeout:
        progress(ProgressUpdate("Waiting for another run"))
        acquired_lock = workspace.get_lock().acquire()
    with acquired_lock:
        delete_withdrawn_data(workspace)  # first, since it must run even if the study or its data is invalid
        study = load_study(workspace.study_directory)
        delete_unused_results(study, workspace)
        check_and_mark_records(workspace)
        with use_locale(study.cohort.event):
            yield study, workspace


def _resolve_workspace(study_directory: Path) -> Workspace:
    return Workspace(study_directory.expanduser().resolve())


def run_audit(study_directory: Path, progress: ProgressCallback, force: bool) -> Audit:
    """Audit the study if it is stale or `force` is set. Send an alert on failure, and retry undelivered alerts."""
    with (
        notify_on_failure(_resolve_workspace(study_directory)),
        open_study(study_directory, progress) as (study, workspace),
        mark_command_running(workspace),
    ):
        try:
            return _audit_if_stale(study, workspace, progress, force)
        except InputError:
            publishing.publish_refusal(workspace)
            raise


def _audit_if_stale(study: Study, workspace: Workspace, progress: ProgressCallback, force: bool) -> Audit:
    refresh_query_results(study, workspace, progress)
    initial_state = read_study_state(study, workspace)
    if force or initial_state.is_run_due:
        with _start_runner(initial_state, progress, will_fit=force or bool(initial_state.list_stale_fits())) as runner:
            runner.run_audit(force=force)
    else:
        evict_unused_raw_files(initial_state)
    result = publishing.restore_latest_reports(workspace)
    is_new = initial_state.latest_audit is None or initial_state.latest_audit.audit_id != result.audit_id
    notes = [*result.notes, *render_messages(list_terminal_only_warnings(initial_state))]
    return Audit(result, workspace.reports_directory / "latest.html", is_new, notes)


def refresh_models(study: Study, workspace: Workspace, progress: ProgressCallback) -> ArtifactCache:
    """Materialize the stale assets, including the audit and every model, and return the artifact cache."""
    state = read_study_state(study, workspace)
    if state.is_audit_due or state.find_stale_assets():
        with (
            notify_on_failure(workspace),
            mark_command_running(workspace),
            _start_runner(state, progress, will_fit=bool(state.list_stale_fits())) as runner,
        ):
            runner.materialize_stale_assets()
    return _open_artifact_cache(study, workspace)


def refresh_cohort(study: Study, workspace: Workspace, progress: ProgressCallback) -> ArtifactCache:
    """Materialize the cohort alone if it is stale, and return the artifact cache."""
    state = read_study_state(study, workspace)
    if state.get_stale_reasons("cohort"):
        with (
            notify_on_failure(workspace),
            mark_command_running(workspace),
            _start_runner(state, progress, will_fit=False) as runner,
        ):
            runner.materialize_cohort()
    return _open_artifact_cache(study, workspace)


def _open_artifact_cache(study: Study, workspace: Workspace) -> ArtifactCache:
    state = read_study_state(study, workspace)
    if state.get_stale_reasons("cohort"):
        raise RunError("The extracts changed during the run. Run again once they are delivered.")
    return ArtifactCache(state)


@contextmanager
def _start_runner(state: StudyState, progress: ProgressCallback, will_fit: bool) -> Iterator["InProcessRunner"]:
    """Yield a Dagster runner. With `will_fit`, start the worker processes first, so that they load in parallel."""
    progress(ProgressUpdate("Starting Dagster"))
    if will_fit:
        start_local_workers(state.study)
    # Imported lazily: Dagster is slow to import, and an up-to-date study does not need it.
    from icu_fairness.orchestration.standalone.instance import open_instance
    from icu_fairness.orchestration.standalone.runner import InProcessRunner

    with open_instance(state.workspace) as instance:
        yield InProcessRunner(instance, state.study, state.workspace, progress)
