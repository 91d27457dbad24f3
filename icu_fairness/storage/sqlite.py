"""Transactions and schema migrations for the SQLite files in store/."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from icu_fairness.errors import InputError, RunError

_BUSY_TIMEOUT_SECONDS = 60
_DEFAULT_RECOVERY_HINT = "restore it from a backup"


@contextmanager
def open_transaction(
    path: Path, migrations: list[str], recovery_hint: str = _DEFAULT_RECOVERY_HINT
) -> Iterator[sqlite3.Connection]:
    """Open a write transaction on `path`, which is committed if the block succeeds and rolled back otherwise.

    A file at schema version n has had the first n `migrations`, and the rest are applied now. `recovery_hint` completes
    the error message for a corrupt file.
    """
    with _open_connection(path, "rwc", recovery_hint) as database, database:
        database.execute("begin immediate")
        _apply_migrations(database, _read_schema_version(database, path, migrations), migrations)
        yield database


@contextmanager
def open_for_reading(
    path: Path, migrations: list[str], recovery_hint: str = _DEFAULT_RECOVERY_HINT
) -> Iterator[sqlite3.Connection]:
    """Open `path` without modifying it. A missing file reads as empty, and an old schema is migrated in memory."""
    with closing(sqlite3.connect(":memory:")) as memory_database:
        version = 0
        if path.exists():
            # Unlike "ro", mode "rw" can roll back a killed writer's transaction. It still opens a read-only file.
            with _open_connection(path, "rw", recovery_hint) as database:
                version = _read_schema_version(database, path, migrations)
                if version == len(migrations):
                    yield database
                    return
                database.backup(memory_database)
        _apply_migrations(memory_database, version, migrations)
        yield memory_database


@contextmanager
def _open_connection(path: Path, mode: str, recovery_hint: str) -> Iterator[sqlite3.Connection]:
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    try:
        with closing(sqlite3.connect(uri, uri=True, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None)) as database:
            yield database
    except sqlite3.DatabaseError as error:
        raise RunError(f"{path}: {error}. Free disk space or, if it is damaged, {recovery_hint}.") from None


def _read_schema_version(database: sqlite3.Connection, path: Path, migrations: list[str]) -> int:
    (version,) = database.execute("pragma user_version").fetchone()
    if version > len(migrations):
        raise InputError(f"{path} was written by a newer icu-fairness. Upgrade icu-fairness.")
    return version


def _apply_migrations(database: sqlite3.Connection, version: int, migrations: list[str]) -> None:
    for new_version, migration in enumerate(migrations[version:], version + 1):
        database.execute(migration)
        database.execute(f"pragma user_version = {new_version}")
