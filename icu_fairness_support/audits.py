"""Audits that cost less CPU time than `icu_fairness.audit`, for tests whose subject is not the orchestration."""

import shutil
from concurrent.futures import Future

from filelock import FileLock

import icu_fairness
from icu_fairness.commands.audit import open_study
from icu_fairness.commands.audit_result import Audit
from icu_fairness.errors import ErrorCollector
from icu_fairness.extracts.loading import load_files
from icu_fairness.pipeline import publishing, stages
from icu_fairness.pipeline.cache_keys import compute_fingerprint
from icu_fairness.pipeline.in_process import audit_rows
from icu_fairness.pipeline.ingestion.queries import refresh_query_results
from icu_fairness.pipeline.ingestion.snapshots import check_snapshots
from icu_fairness.pipeline.privacy_curve import PrivacyCurve
from icu_fairness.pipeline.staleness import read_study_state
from icu_fairness.types.progress import discard_progress


def audit_without_dagster(path):
    """Run the stages on the study in `path`, record a new audit in its history, and write reports/.

    It stores no stage artifact, computes no privacy curve and sends no alert.
    """
    with open_study(path, discard_progress) as (study, workspace):
        refresh_query_results(study, workspace, discard_progress)
        state = read_study_state(study, workspace)
        errors = load_files(
            {file: state.raw_files[file].parquet_path for file in state.unloaded_files}, study.tables, discard_progress
        )
        ErrorCollector(errors.values()).raise_if_any()
        state = read_study_state(study, workspace)
        delivery_notes = [*state.deliveries.notes, *check_snapshots(state, state.raw_files)]
        with workspace.create_temporary_directory() as directory:
            merged_rows = stages.merge_tables(list(state.raw_files.values()), study, directory / "cohort.duckdb")
            findings, _ = audit_rows(merged_rows, study)
        findings = findings.model_copy(update={"notes_codes": [*delivery_notes, *findings.notes_codes]})
        result = publishing.publish_audit(findings, PrivacyCurve(), state.expected_provenance, study, workspace)
    return Audit(result, workspace.reports_directory / "latest.html", True, result.notes)


class SynchronousPool:
    """A substitute for the pool of worker processes, which runs each task in the calling process."""

    def submit(self, task, *arguments):
        future = Future()
        try:
            future.set_result(task(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    def shutdown(self, kill_workers=False):
        pass


class AuditCache:
    """Runs the first audit of each distinct study once per test session, across pytest's processes."""

    def __init__(self, directory):
        self._directory = directory

    def audit_study(self, path):
        """Leave store/ and reports/ in `path` as a first `icu_fairness.audit(path)` would, and return that audit.

        The cache key is the names and content of the files in `path`. The study must not query a database, and the
        test must not have patched the product or configured an alert destination.
        """
        assert not (path / "store").exists(), f"{path} already has a store/. Call icu_fairness.audit instead."
        files = sorted(file for file in path.rglob("*") if file.is_file())
        key = compute_fingerprint([(file.relative_to(path).as_posix(), file.read_bytes().hex()) for file in files])
        cached_path = self._directory / key
        with FileLock(cached_path.with_suffix(".lock")):
            shutil.copytree(path, cached_path, dirs_exist_ok=True)
            icu_fairness.audit(cached_path)  # runs nothing if that study is already audited
            for name in ("store", "reports"):
                shutil.copytree(cached_path / name, path / name)
        return icu_fairness.audit(path)
