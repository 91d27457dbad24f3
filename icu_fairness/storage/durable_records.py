"""The two databases that cannot be rebuilt: the audit history and the privacy ledger.

Marker files are written once a database has a row. If a marker or other evidence of use exists and the database is
missing or empty, it was lost: commands raise an error rather than silently create a new one.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from sqlite3 import Connection

from icu_fairness.errors import ErrorCollector, InputError
from icu_fairness.storage import sqlite
from icu_fairness.storage.filesystem import write_atomically
from icu_fairness.storage.workspace import Workspace


@dataclass(frozen=True)
class DurableRecord:
    """A SQLite database in store/ whose loss is detected before every read and write."""

    filename: str
    table: str
    migrations: list[str]
    marker_files: tuple[str, ...]  # empty files, created after the first row; relative to the study directory
    content_description: str
    reset_consequence: str  # the effect of starting with an empty database, for the error message
    has_report_evidence: bool = False  # whether an audit's directory in reports/ is also evidence of use

    @contextmanager
    def open_for_reading(self, workspace: Workspace) -> Iterator[Connection]:
        self.check_not_lost(workspace)
        with sqlite.open_for_reading(workspace.store_directory / self.filename, self.migrations) as connection:
            yield connection

    @contextmanager
    def open_transaction(self, workspace: Workspace) -> Iterator[Connection]:
        self.check_not_lost(workspace)
        self._create_database(workspace)
        with sqlite.open_transaction(workspace.prepare_path(self.filename), self.migrations) as connection:
            yield connection
        self.write_marker_files(workspace)

    def check_not_lost(self, workspace: Workspace) -> None:
        """Raise InputError if there is evidence of use but the database has no rows. Write nothing."""
        path = workspace.store_directory / self.filename
        # Read the evidence before the rows, since a concurrent writer commits its row before it writes the markers.
        evidence_paths = self._find_evidence_of_use(workspace)
        if evidence_paths and not self._has_rows(workspace):
            raise InputError(
                f"{path} is {'empty' if path.exists() else 'missing'}, but this study had one. It holds "
                f"{self.content_description}, so restore it from a backup. To reset it deliberately, "
                f"{self.reset_consequence}, move these out of the study directory: {', '.join(evidence_paths)}."
            )

    def write_marker_files(self, workspace: Workspace) -> None:
        """Create the missing markers if the database has a row. Ignore OSError, since the next command retries."""
        missing_markers = [marker for marker in map(workspace.resolve_path, self.marker_files) if not marker.exists()]
        if missing_markers and self._has_rows(workspace):
            for marker in missing_markers:
                with suppress(OSError):
                    marker.parent.mkdir(exist_ok=True)
                    marker.touch()

    def _find_evidence_of_use(self, workspace: Workspace) -> list[str]:
        path = workspace.store_directory / self.filename
        evidence_paths = [marker for marker in self.marker_files if workspace.resolve_path(marker).exists()]
        if path.exists() and not path.stat().st_size:
            evidence_paths.append(f"store/{self.filename}")
        if self.has_report_evidence and any(workspace.reports_directory.glob("[0-9]*-*/result.json*")):
            evidence_paths.append("reports/")
        return evidence_paths

    def _has_rows(self, workspace: Workspace) -> bool:
        with sqlite.open_for_reading(workspace.store_directory / self.filename, self.migrations) as connection:
            return connection.execute(f"select 1 from {self.table} limit 1").fetchone() is not None

    def _create_database(self, workspace: Workspace) -> None:
        """Create the file atomically, so that a zero-byte file always indicates data loss."""
        path = workspace.prepare_path(self.filename)
        if not path.exists():
            with workspace.get_lock():
                if not path.exists():
                    with (
                        write_atomically(path) as temporary_path,
                        sqlite.open_transaction(temporary_path, self.migrations),
                    ):
                        pass


HISTORY = DurableRecord(
    filename="history.sqlite",
    table="audits",
    migrations=[
        "create table audits (number integer primary key, audit_id text not null unique, "
        "summary text not null, result blob not null)"
    ],
    marker_files=("store/.had-history",),
    content_description="the record of audits",
    reset_consequence="with no earlier audits",
    has_report_evidence=True,
)
LEDGER = DurableRecord(
    filename="ledger.sqlite",
    table="charges",
    # Epsilon is stored as decimal text, so that ten releases at 0.1 sum to exactly 1.
    migrations=[
        "create table charges (number integer primary key, charged text not null, epsilon text not null, "
        "file text not null)"
    ],
    marker_files=("store/.had-ledger", "reports/.had-ledger"),
    content_description="the privacy budget that is spent",
    reset_consequence="which lets that budget be spent a second time",
)


def check_records_not_lost(workspace: Workspace) -> None:
    """Raise one InputError that names each lost database."""
    errors = ErrorCollector()
    for record in (HISTORY, LEDGER):
        with errors.collect_errors():
            record.check_not_lost(workspace)
    errors.raise_if_any()


def check_and_mark_records(workspace: Workspace) -> None:
    """Check both databases, then create any missing markers, as is needed after a restore from backup."""
    check_records_not_lost(workspace)
    for record in (HISTORY, LEDGER):
        record.write_marker_files(workspace)
