"""The retry policy of the `new_extracts` sensor: when a failed run is retried, and when it is not.

There is no retry loop. A failed run leaves its assets stale, so the sensor's next tick plans the same run again. Each
run is tagged with a retry key, which is a hash of its job and inputs, and the failed runs with that key are the earlier
attempts. A changed extract or study.toml gives a new key, and so restarts the count. Once the limit is reached, the
nightly schedule (schedules.py) still retries once a day. Dagster's step retries are disabled (`allow_retries=False`).
"""

import textwrap
from collections.abc import Sequence

import dagster as dg

from icu_fairness.errors import InputError, join_truncated
from icu_fairness.orchestration.planning import RunPlan
from icu_fairness.orchestration.redaction import list_failure_descriptions
from icu_fairness.orchestration.resources import INPUT_ERROR_TAG
from icu_fairness.orchestration.study_instance import StudyInstance
from icu_fairness.pipeline.cache_keys import compute_fingerprint
from icu_fairness.pipeline.staleness import StudyState, compute_study_version

MAX_ATTEMPTS = 3  # the first run and two retries
_RETRY_KEY_TAG = "icu_fairness/work"
_MAX_CAUSE_LENGTH = 1_000


class RetryNotAllowedError(Exception):
    """The sensor must not retry a run. The message is the tick's skip reason."""


def build_run_requests_with_retry_limit(
    instance: StudyInstance, plans: Sequence[RunPlan], inputs: StudyState | InputError
) -> list[dg.RunRequest]:
    """Return a run request, tagged with its retry key, for each of `plans`.

    `inputs` is the study's state, or the error that prevented reading it. Raise RetryNotAllowedError if a run on the
    same inputs failed with an InputError or was canceled, or if `MAX_ATTEMPTS` runs per plan have failed otherwise.
    """
    input_fingerprint = _compute_input_fingerprint(instance, inputs)
    requests = []
    for plan in plans:
        retry_tags = {_RETRY_KEY_TAG: compute_fingerprint(input_fingerprint, plan.job_name)}
        failed_runs = list(
            instance.iter_runs(retry_tags, statuses=[dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.CANCELED])
        )
        non_retryable_runs = [run for run in failed_runs if not _is_retryable(run)]
        # The plans of one tick have the same job, and so share a retry key.
        if non_retryable_runs or len(failed_runs) >= MAX_ATTEMPTS * len(plans):
            raise RetryNotAllowedError(
                _describe_skipped_retry(instance, (non_retryable_runs or failed_runs)[0], inputs)
            )
        requests.append(
            dg.RunRequest(job_name=plan.job_name, asset_selection=plan.asset_keys, tags=plan.run_tags | retry_tags)
        )
    return requests


def _is_retryable(run: dg.DagsterRun) -> bool:
    return INPUT_ERROR_TAG not in run.tags and run.status != dg.DagsterRunStatus.CANCELED


def _compute_input_fingerprint(instance: StudyInstance, inputs: StudyState | InputError) -> str:
    """Hash `inputs` with the ID of the last successful run, so that a success resets the count of attempts."""
    if isinstance(inputs, InputError):
        last_success = next(instance.iter_runs(statuses=[dg.DagsterRunStatus.SUCCESS]), None)
        return compute_fingerprint(str(inputs), last_success and last_success.run_id)
    last_report = instance.get_latest_materialization(dg.AssetKey("report"))
    return compute_fingerprint(
        inputs.study.model_dump_json(),
        *(f"{file.name} {raw_file.parquet_path.name}" for file, raw_file in inputs.raw_files.items()),
        *(file.name for file in inputs.deliveries.superseded),  # removing one may fix an InputError
        inputs.latest_audit and inputs.latest_audit.audit_id,
        last_report and last_report.run_id,
    )


def _describe_skipped_retry(instance: StudyInstance, run: dg.DagsterRun, inputs: StudyState | InputError) -> str:
    failure_events = instance.get_run_events(run.run_id, {dg.DagsterEventType.STEP_FAILURE})
    cause = textwrap.shorten(" ".join(list_failure_descriptions(failure_events)), _MAX_CAUSE_LENGTH)
    sentences = [f"Run {run.run_id} did not succeed on these same files.", cause]
    if isinstance(inputs, StudyState) and (changed_names := _list_changes_since_audit(inputs)):
        sentences.append(f"Changed since the last audit: {join_truncated(changed_names)}.")
    sentences.append("Fix its cause; the sensor retries as soon as a file changes.")
    return " ".join(filter(None, sentences))


def _list_changes_since_audit(state: StudyState) -> list[str]:
    """Return the names of the files that were added, changed or removed since the latest audit."""
    if state.latest_audit is None:
        return []
    provenance = state.latest_audit.provenance
    digests = {file.name: state.row_digests.get(file, "unread") for file in state.raw_files}
    changed_names = [name for name in digests | provenance.files if digests.get(name) != provenance.files.get(name)]
    return changed_names if compute_study_version(state.study) == provenance.study else ["study.toml", *changed_names]
