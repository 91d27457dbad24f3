"""DuckDB connections, the database file in which a cohort is built, and helpers that build SQL."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import duckdb

from icu_fairness.types.sql import quote_identifier, quote_literal


@contextmanager
def create_database(path: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    """Yield a connection to a new database at `path`, in DuckDB 1.0's format. The file is complete on a clean exit."""
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "temp_directory": f"{path}.tmp",  # patients' rows would otherwise spill into the working directory
    }
    attach_database = _attach_via_temporary_file if "?" in str(path.resolve()) else _attach_directly
    with connect_duckdb(config=settings) as database, attach_database(database, path):
        yield database


@contextmanager
def _attach_directly(database: duckdb.DuckDBPyConnection, path: Path) -> Iterator[None]:
    _attach_database(database, path)
    yield
    database.execute("checkpoint __build")


@contextmanager
def _attach_via_temporary_file(database: duckdb.DuckDBPyConnection, path: Path) -> Iterator[None]:
    """Build the database in a temporary file and copy it to `path`, since DuckDB cannot write to a path with a "?".

    The temporary file is unlinked before it has a row, so that not even SIGKILL leaves patient data outside store/.
    """
    with tempfile.TemporaryDirectory() as directory:
        temporary_path = Path(directory, "build.duckdb")
        _attach_database(database, temporary_path)
        with temporary_path.open("rb") as source:
            temporary_path.unlink()
            yield
            database.execute("checkpoint __build")
            with path.open("wb") as destination:
                shutil.copyfileobj(source, destination)


def _attach_database(database: duckdb.DuckDBPyConnection, path: Path) -> None:
    """Make `path` the default database. It needs no write-ahead log, since the file is discarded after a crash."""
    literal = quote_literal(str(path))
    database.execute(f"attach {literal} as __build (storage_version 'v1.0.0', recovery_mode no_wal_writes)")
    database.execute("use __build")


def connect_duckdb(*arguments: Any, **options: Any) -> duckdb.DuckDBPyConnection:
    """Like `duckdb.connect`, without the progress bar that DuckDB would draw into a notebook or the log of `serve`."""
    return _disable_progress_bar(duckdb.connect(*arguments, **options))


def open_in_memory_cursor() -> duckdb.DuckDBPyConnection:
    """Open a cursor on this process's in-memory database, which is far cheaper than a new database per query.

    A cursor is a separate connection, so each thread can use its own. A frame registered on it is visible to no other
    cursor and is released when it closes. Create no tables: they would be shared, and outlive the cursor.
    """
    return _disable_progress_bar(_get_in_memory_database(os.getpid()).cursor())


@cache
def _get_in_memory_database(process_id: int) -> duckdb.DuckDBPyConnection:
    """Return one database per `process_id`, because a forked process does not inherit DuckDB's threads."""
    return duckdb.connect()


def _disable_progress_bar(connection: duckdb.DuckDBPyConnection) -> duckdb.DuckDBPyConnection:
    connection.execute("set enable_progress_bar = false").fetchall()
    return connection


def quote_identifier_if_needed(name: str) -> str:
    """Quote `name` only if SQL requires it, for a query that users will edit."""
    return (
        name
        if re.fullmatch(r"[a-z][a-z0-9_]*", name) and name not in _load_reserved_keywords()
        else quote_identifier(name)
    )


@cache
def _load_reserved_keywords() -> set[str]:
    with open_in_memory_cursor() as database:
        keywords = database.sql("select keyword_name from duckdb_keywords() where keyword_category != 'unreserved'")
        return {word for (word,) in keywords.fetchall()}


def query_scalar(database: duckdb.DuckDBPyConnection, query: str) -> int:
    return database.execute(query).fetchall()[0][0]


def get_column_types(database: duckdb.DuckDBPyConnection, table: str) -> dict[str, str]:
    """Return the SQL type of each column of `table`, by its name in lower case."""
    relation = database.table(quote_identifier(table))
    return {column.lower(): str(sql_type) for column, sql_type in zip(relation.columns, relation.types, strict=True)}


def build_equality_condition(first: str, first_type: str, second: str, second_type: str) -> str:
    """Return SQL that compares two expressions. A value that cannot be cast is no match, rather than an error."""
    if first_type == second_type:
        return f"{first} = {second}"
    if first_type == "VARCHAR":
        return f"try_cast({first} as {second_type}) = {second}"
    return f"{first} = try_cast({second} as {first_type})"
