"""Run a study's queries, with one transaction per database and a timeout per query."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import sqlalchemy as sa

from icu_fairness.errors import ErrorCollector, InputError, RunError, is_out_of_memory
from icu_fairness.extracts.databases import connections, driver_errors
from icu_fairness.extracts.databases.results import convert_rows_to_text, write_sorted_parquet
from icu_fairness.extracts.databases.statements import extract_identifiers, validate_select_statement
from icu_fairness.study import Study, Table

T = TypeVar("T")
_BATCH_ROWS = 10_000
_CONNECT_TIMEOUT_SECONDS, _CLOSE_TIMEOUT_SECONDS = 30, 2


def fetch_queries(study: Study, output_directory: Path) -> dict[str, Path]:
    """Write each query's rows to a Parquet file in `output_directory`, and return the paths by table name.

    No query runs unless all of them are validated as read-only.
    """
    queries_by_url: dict[sa.URL, dict[str, str]] = {}
    errors = ErrorCollector()
    for name, table in study.query_tables.items():
        url = connections.read_database_url(str(table.database))
        try:
            query = validate_select_statement(str(table.query), url.get_backend_name())
            queries_by_url.setdefault(url, {})[name] = query
        except InputError as error:
            errors.add_error(InputError(f"study.toml: tables.{name}: {error}"))
    errors.raise_if_any()
    paths = {name: output_directory / f"{name}.parquet" for name in study.query_tables}
    for url, queries in queries_by_url.items():
        url_variable = str(study.tables[next(iter(queries))].database)
        transaction = _ReadOnlyTransaction(url, url_variable, study.schedule.query_timeout_seconds)
        try:
            transaction.open(len(queries))
            for name, query in queries.items():
                table = study.tables[name]
                write_sorted_parquet(transaction.fetch_rows(name, query, table), table, paths[name])
        finally:
            transaction.close()
    return paths


class _ReadOnlyTransaction:
    """One read-only transaction, with redacted errors.

    Each error is raised outside the `except` block, so that its `__context__` does not expose the driver's message.
    """

    def __init__(self, url: sa.URL, url_variable: str, timeout_seconds: float) -> None:
        self._url, self._url_variable, self._timeout_seconds = url, url_variable, timeout_seconds
        self._connection: sa.Connection | None = None
        self._is_timed_out = False
        self._connection_lock = threading.Lock()  # a timed-out query may still be reading from the connection

    def open(self, query_count: int) -> None:
        def begin_transaction() -> None:
            self._connection = connections.create_database_engine(self._url, self._url_variable).connect()
            needs_snapshot = query_count > 1 and "isolation_level" not in self._url.query
            connections.start_read_only_transaction(self._connection, needs_snapshot, self._timeout_seconds)

        try:
            return _run_with_timeout(min(self._timeout_seconds, _CONNECT_TIMEOUT_SECONDS), begin_transaction)
        except InputError as error:
            failure: Exception = InputError(str(error))
        except Exception as error:
            failure = driver_errors.make_connection_error(self._url_variable, error)
        raise failure

    def fetch_rows(self, table_name: str, query: str, table: Table) -> pa.Table:
        try:
            return _run_with_timeout(self._timeout_seconds, partial(self._execute_query, query, table))
        except InputError as error:
            failure: Exception = InputError(f"The result of the query of [tables.{table_name}] in study.toml: {error}")
        except TimeoutError:
            self._is_timed_out = True
            failure = driver_errors.make_timeout_error(table_name, self._timeout_seconds)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            identifiers = extract_identifiers(query, self._url.get_backend_name())
            failure = driver_errors.make_query_error(table_name, identifiers, error)
        raise failure

    def close(self) -> None:
        """Roll back and disconnect, with a timeout so that an unresponsive server cannot block the run."""
        if self._connection is not None:
            if self._is_timed_out:
                with suppress(Exception):
                    _run_with_timeout(_CLOSE_TIMEOUT_SECONDS, partial(connections.cancel_query, self._connection))
            with suppress(Exception):
                _run_with_timeout(_CLOSE_TIMEOUT_SECONDS, self._close_connection)

    def _close_connection(self) -> None:
        assert self._connection is not None
        with self._connection_lock:
            self._connection.close()

    def _execute_query(self, query: str, table: Table) -> pa.Table:
        assert self._connection is not None
        # With `no_parameters`, the driver does not treat a % or a : in the query as a placeholder.
        options = {"stream_results": True, "no_parameters": True}
        with self._connection_lock, self._connection.exec_driver_sql(query, execution_options=options) as result:
            rows = convert_rows_to_text(list(result.keys()), self._iter_batches(result), table)
        if not rows.num_rows:
            raise InputError(
                "it has no rows, as when a warehouse is being loaded. Check the query, and run again once the table "
                f"is filled. {driver_errors.REPORT_UNCHANGED_NOTE}"
            )
        return rows

    def _iter_batches(self, result: sa.CursorResult[Any]) -> Iterator[Sequence[Sequence[Any]]]:
        for batch in result.partitions(_BATCH_ROWS):
            if self._is_timed_out:
                raise RunError("The query timed out.")
            yield batch


def _run_with_timeout(timeout_seconds: float, function: Callable[[], T]) -> T:
    """Return the result of `function`, or raise TimeoutError and leave it running in a daemon thread.

    Drivers have no common timeout option, and some block indefinitely on an unresponsive server.
    """
    future: Future[T] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()  # an executor's thread would block the process's exit
    return future.result(timeout_seconds)
