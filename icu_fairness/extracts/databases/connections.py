"""Connect to a database by the URL in an environment variable, and begin a read-only transaction."""

import logging
import math
import os
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from icu_fairness.errors import InputError

_MYSQL_READ_ONLY_STATEMENTS = [
    "set transaction isolation level repeatable read",
    "start transaction with consistent snapshot, read only",
]
_READ_ONLY_STATEMENTS = {
    "postgresql": ["set transaction isolation level repeatable read, read only"],
    "sqlite": ["pragma query_only = on", "begin"],
    "mysql": _MYSQL_READ_ONLY_STATEMENTS,
    "mariadb": _MYSQL_READ_ONLY_STATEMENTS,
    "oracle": ["set transaction read only"],
}
# In order of preference: the earlier ones block fewer writers.
_SNAPSHOT_ISOLATION_LEVELS = ("SNAPSHOT", "REPEATABLE READ", "SERIALIZABLE")
_READ_COMMITTED = "READ COMMITTED"
_EXAMPLE_URL = "postgresql+psycopg://USER:PASSWORD@HOST/DATABASE"
_POOL_LOGGING_NAME = "icu_fairness"

# When a connection cannot be closed cleanly, the pool would log the driver's unredacted error.
logging.getLogger(f"sqlalchemy.pool.impl.NullPool.{_POOL_LOGGING_NAME}").disabled = True


def read_database_url(url_variable: str) -> sa.URL:
    """Parse the URL in the environment variable `url_variable`.

    No error quotes the URL, because a malformed one may have its password in any component.
    """
    if not (text := os.environ.get(url_variable, "").strip()):
        raise InputError(f"The environment variable {url_variable} is not set. Set it to a URL such as {_EXAMPLE_URL}.")
    try:
        url = sa.make_url(text)
        url.get_dialect()
    except (sa.exc.ArgumentError, ValueError):
        raise InputError(
            f"{url_variable} is not a URL with a known SQLAlchemy dialect. Write it as in {_EXAMPLE_URL}, with the "
            "password's special characters percent-encoded, or install that database's SQLAlchemy dialect."
        ) from None
    is_sqlite_path = url.get_backend_name() == "sqlite" and "uri" not in url.query
    if is_sqlite_path and not Path(url.database or "").is_file():  # connecting would create it
        raise InputError(
            f"{url_variable} names no SQLite file that exists. Give its full path: sqlite:////srv/stays.db"
        )
    return url


def create_database_engine(url: sa.URL, url_variable: str) -> sa.Engine:
    """Create the engine. The URL may have two options that SQLAlchemy takes only as arguments."""
    options: dict[str, Any] = {"poolclass": sa.NullPool, "hide_parameters": True}
    if isolation_level := url.query.get("isolation_level"):
        if url.get_backend_name() in _READ_ONLY_STATEMENTS or str(isolation_level).upper() != _READ_COMMITTED:
            raise InputError(
                f"{url_variable} may have only isolation_level=read+committed, and only for a database with no "
                "read-only transactions, such as SQL Server. Remove it."
            )
        options["isolation_level"] = _READ_COMMITTED
    if url.get_backend_name() == "oracle" and str(url.query.get("thick_mode")).lower() in ("true", "1"):
        options["thick_mode"] = True
    url = url.difference_update_query(["isolation_level", "thick_mode"])
    try:
        return sa.create_engine(url, pool_logging_name=_POOL_LOGGING_NAME, **options)
    except ImportError as error:
        driver = error.name or url.get_driver_name()
        raise InputError(
            f'{url_variable} needs the driver "{driver}", which is not installed or cannot be loaded. Install it in '
            "the environment of icu-fairness, or name another in the URL, as in postgresql+psycopg:// or "
            "mysql+pymysql://."
        ) from None


def start_read_only_transaction(connection: sa.Connection, needs_snapshot: bool, timeout_seconds: float) -> None:
    """Begin a transaction that is never committed. With `needs_snapshot`, all its queries see the same rows."""
    backend = connection.dialect.name
    if backend not in _READ_ONLY_STATEMENTS and needs_snapshot:
        connection.execution_options(isolation_level=_choose_isolation_level(connection))
    for statement in _READ_ONLY_STATEMENTS.get(backend, []):
        connection.exec_driver_sql(statement)
    _set_server_timeout(connection, timeout_seconds + 1)


def _set_server_timeout(connection: sa.Connection, timeout_seconds: float) -> None:
    """Make the server end a query itself. Some drivers cannot cancel one, and a request may not reach the server."""
    dialect, milliseconds = connection.dialect, round(1000 * timeout_seconds)
    dbapi_connection: Any = connection.connection.dbapi_connection
    if dialect.name == "postgresql":
        connection.exec_driver_sql(f"set local statement_timeout = {milliseconds}")
    elif getattr(dialect, "is_mariadb", False):
        connection.exec_driver_sql(f"set session max_statement_time = {milliseconds / 1000}")
    elif dialect.name == "mysql":
        connection.exec_driver_sql(f"set session max_execution_time = {milliseconds}")
    elif dialect.driver == "pyodbc":
        dbapi_connection.timeout = math.ceil(timeout_seconds)
    elif dialect.name == "oracle":
        dbapi_connection.call_timeout = milliseconds


def cancel_query(connection: sa.Connection) -> None:
    """Cancel the running query, if the driver supports it."""
    dbapi_connection = connection.connection.dbapi_connection
    if cancel := getattr(dbapi_connection, "cancel", None) or getattr(dbapi_connection, "interrupt", None):
        cancel()


def _choose_isolation_level(connection: sa.Connection) -> str:
    dbapi_connection = connection.connection.dbapi_connection
    assert dbapi_connection is not None
    try:
        supported_levels = connection.dialect.get_isolation_level_values(dbapi_connection)
    except NotImplementedError:
        supported_levels = []
    if level := next((level for level in _SNAPSHOT_ISOLATION_LEVELS if level in supported_levels), None):
        return level
    raise InputError(
        "This database has no isolation level that gives several queries one snapshot, so their rows might be "
        "inconsistent. Join the tables in one query."
    )
