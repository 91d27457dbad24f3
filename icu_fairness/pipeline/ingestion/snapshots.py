"""Reject a snapshot that has lost most of its rows or is a backup copy, since it would replace the whole table."""

from collections.abc import Iterator

import pyarrow.parquet as pq

from icu_fairness.cohort.validation.blocking_issues import EXTRACTS_AGREE, BlockingIssue, raise_unless_accepted
from icu_fairness.cohort.validation.integrity import make_backup_copy_issue
from icu_fairness.errors import InputError
from icu_fairness.extracts.discovery import UNPARTITIONED, ExtractFile
from icu_fairness.extracts.loading import read_file
from icu_fairness.pipeline.staleness import StudyState
from icu_fairness.storage import history
from icu_fairness.storage.workspace import RawFile
from icu_fairness.study import Study, normalize_name
from icu_fairness.types.extract_order import is_backup_name
from icu_fairness.types.messages import Message

_MIN_ROWS_TO_COMPARE = 50  # a smaller table is likely a list of codes or exclusions, which may legitimately shrink


def check_snapshots(state: StudyState, raw_files: dict[ExtractFile, RawFile]) -> list[Message]:
    """Check each file that holds a whole table. Raise for an issue not in `accept`, and return a note for the others.

    All of `raw_files` must be loaded.
    """
    study = state.study
    full_table_files = [
        file for file in raw_files if file.extract == UNPARTITIONED or study.tables[file.table].snapshot
    ]
    row_counts = {file: pq.read_metadata(raw_files[file].parquet_path).num_rows for file in full_table_files}
    issues = [issue for file in full_table_files for issue in _compare_with_older_files(file, row_counts[file], state)]
    notes = raise_unless_accepted(issues, study.accept)
    # The older file may have been deleted or overwritten, so also compare with the latest audit. Discard the notes,
    # since a result must not depend on the history.
    raise_unless_accepted(_compare_with_latest_audit(row_counts, state), study.accept)
    return notes


def _compare_with_older_files(newest_file: ExtractFile, row_count: int, state: StudyState) -> Iterator[BlockingIssue]:
    older_files = [file for file in state.deliveries.superseded if file.table == newest_file.table]
    if older_files and is_backup_name(newest_file.extract):
        yield make_backup_copy_issue(newest_file.name, newest_file.extract, "would count as the newest snapshot")
        return
    accepted_indices = [
        index
        for index, file in enumerate(older_files)
        if normalize_name(_format_accept_key(file)) in state.study.accept
    ]
    for file in _select_larger_candidates(older_files[max(accepted_indices, default=0) :], newest_file):
        if _has_lost_most_rows(row_count, _count_rows(file, state.study)):
            yield _build_row_loss_issue(newest_file, _format_accept_key(newest_file), file.name)
            return


def _select_larger_candidates(older_files: list[ExtractFile], newest_file: ExtractFile) -> list[ExtractFile]:
    """Return the files worth counting: the largest of each format, since reading all of `older_files` is slow.

    A file in the format of `newest_file` is omitted unless it is larger in bytes.
    """
    files_by_size = sorted(older_files, key=lambda file: file.path.stat().st_size)
    largest_by_suffix = {file.path.suffix.lower(): file for file in files_by_size}
    same_format_file = largest_by_suffix.get(newest_file.path.suffix.lower())
    is_too_small = same_format_file and same_format_file.path.stat().st_size <= newest_file.path.stat().st_size
    return [file for file in largest_by_suffix.values() if not (file is same_format_file and is_too_small)]


def _count_rows(file: ExtractFile, study: Study) -> int:
    untyped_table = study.tables[file.table].model_copy(update={"key": [], "numbers": [], "dates": [], "missing": {}})
    try:
        return read_file(file, untyped_table).num_rows
    except InputError:  # a superseded file is not audited, so it must not stop the audit
        return 0


def _compare_with_latest_audit(row_counts: dict[ExtractFile, int], state: StudyState) -> Iterator[BlockingIssue]:
    if not row_counts or state.latest_audit is None:
        return
    audit_id = state.latest_audit.audit_id
    previous_row_counts = {
        table.table: table.kept for table in history.load_result(state.workspace, audit_id).flow.tables
    }
    for file, row_count in row_counts.items():
        if _has_lost_most_rows(row_count, previous_row_counts.get(file.table) or 0):
            accept_key = _format_accept_key(file) if file.extract else f"fewer rows: {file.table} after {audit_id}"
            yield _build_row_loss_issue(file, accept_key, f"the table in audit {audit_id}")


def _has_lost_most_rows(row_count: int, previous_row_count: int) -> bool:
    return previous_row_count >= _MIN_ROWS_TO_COMPARE and row_count < previous_row_count / 2


def _format_accept_key(file: ExtractFile) -> str:
    return f"fewer rows: {file.table} in {file.extract}"


def _build_row_loss_issue(file: ExtractFile, accept_key: str, comparison_label: str) -> BlockingIssue:
    return BlockingIssue(
        EXTRACTS_AGREE,
        accept_key,
        f'{file.name} has under half the rows of {comparison_label}, and stands for the whole table "{file.table}". '
        "Deliver the whole table or, if each file has only its own period, give the table a key in place of snapshot.",
    )
