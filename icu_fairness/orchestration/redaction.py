"""Redact exceptions, whose messages may quote patient data, before Dagster records them.

Dagster stores an exception's whole chain, so each `dg.Failure` is raised outside the `except` block of its cause.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import dagster as dg

from icu_fairness.errors import InputError, format_redacted_error
from icu_fairness.orchestration.resources import StudyRun
from icu_fairness.pipeline.publishing import publish_refusal
from icu_fairness.storage.quarantine import write_rejected_rows

T = TypeVar("T")
# For each error: the name of the asset check that it fails, if any, and its redacted message.
FailureCauses = list[tuple[str | None, str]]


def redact_exceptions(asset_function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate an asset function, so that an exception fails its related checks and becomes a redacted `dg.Failure`.

    `asset_function` takes `context` and `run`, and returns one result or yields several.
    """

    @functools.wraps(asset_function)
    def run_asset(context: dg.AssetExecutionContext, run: StudyRun, **inputs: Any) -> Iterator[Any]:
        try:
            results = asset_function(context, run, **inputs)
            yield from results if isinstance(results, Iterator) else [results]
            return
        except Exception as error:
            causes = _record_failure_causes(error, run)
        for check_name in (key.name for key in context.selected_asset_check_keys):
            if cause := "\n".join(message for failed_check, message in causes if failed_check == check_name):
                metadata = {"cause": dg.MetadataValue.text(cause)}
                yield dg.AssetCheckResult(check_name=check_name, passed=False, metadata=metadata)
        raise _build_failure(causes)

    return run_asset


def call_with_redaction(run: StudyRun, function: Callable[[], T]) -> T:
    """Call `function`, and turn an exception into a redacted `dg.Failure`. For code outside an asset function."""
    try:
        return function()
    except Exception as error:
        causes = _record_failure_causes(error, run)
    raise _build_failure(causes)


def list_failure_descriptions(step_failure_events: Iterable[dg.DagsterEvent]) -> list[str]:
    """Return the distinct descriptions of `dg.Failure`s, which are redacted. Other exceptions' messages are omitted."""
    failures = [event.step_failure_data.user_failure_data for event in step_failure_events]
    return list(dict.fromkeys(failure.description for failure in failures if failure and failure.description))


def _record_failure_causes(error: Exception, run: StudyRun) -> FailureCauses:
    """Return the causes of `error`. An InputError is not retried, is noted on the index, and quarantines rows."""
    if not isinstance(error, InputError):
        return [(None, format_redacted_error(error))]
    run.tag_input_error()
    publish_refusal(run.workspace)
    return write_rejected_rows(error, run.workspace)


def _build_failure(causes: FailureCauses) -> dg.Failure:
    return dg.Failure("\n".join(message for _, message in causes), allow_retries=False)
