"""Dagster's SQLite event log, with connections that stay open.

Dagster's own opens and closes a database several times for each event. That was most of the time of loading many small
extracts, and a fifth of a small audit. The files are the same, so either class can read what the other wrote.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from threading import RLock
from typing import Any, Self

import sqlalchemy as sa
from dagster._core.storage.event_log import SqliteEventLogStorage

_INDEX_SHARD = "index"  # Dagster's name for the database that all runs share; each run also has its own
_BUSY_TIMEOUT_SECONDS = 30


class PooledSqliteEventLogStorage(SqliteEventLogStorage):
    def __init__(self, base_dir: str, inst_data: Any = None) -> None:
        self._engines: dict[str, sa.Engine] = {}
        self._engines_lock = RLock()
        self._known_tables: set[str] = set()
        super().__init__(base_dir, inst_data)

    @classmethod
    def from_config_value(cls, inst_data: Any, config_value: Any) -> Self:
        return cls(inst_data=inst_data, **config_value)

    @contextmanager
    def run_connection(self, run_id: str | None = None) -> Iterator[sa.Connection]:
        with self._engines_lock, self._get_engine(str(run_id)).begin() as connection:
            yield connection

    def index_connection(self) -> Any:
        return self.run_connection(_INDEX_SHARD)

    def has_table(self, table_name: str) -> bool:
        if table_name not in self._known_tables and super().has_table(table_name):
            self._known_tables.add(table_name)
        return table_name in self._known_tables

    def delete_events(self, run_id: str) -> None:
        """Delete the run's events and its database file, which Dagster's implementation would leave empty."""
        super().delete_events(run_id)
        with self._engines_lock, suppress(OSError):  # on Windows, while the UI has it open
            self._dispose_engines([run_id])
            Path(self.path_for_shard(run_id)).unlink()

    def dispose(self) -> None:
        super().dispose()
        self._dispose_engines(list(self._engines))

    def _get_engine(self, shard: str) -> sa.Engine:
        """Return the engine of `shard`. Only the index and the last run stay open, since the UI reads many runs."""
        if shard not in self._engines:
            if shard != _INDEX_SHARD:
                self._dispose_engines([name for name in self._engines if name != _INDEX_SHARD])
            if shard == _INDEX_SHARD or not self._copy_index_schema(shard):
                with super().run_connection(shard):  # creates any missing tables
                    pass
            engine = sa.create_engine(
                self.conn_string_for_shard(shard), connect_args={"timeout": _BUSY_TIMEOUT_SECONDS}
            )
            sa.event.listen(engine, "connect", _set_synchronous_normal)
            self._engines[shard] = engine
        return self._engines[shard]

    def _copy_index_schema(self, run_id: str) -> bool:
        """Give a new run's database the index's schema and revision. Return False if it already exists.

        Dagster would import all of its Alembic scripts twice, and commit each table and index separately.
        """
        if Path(self.path_for_shard(run_id)).exists():
            return False
        with self.index_connection() as index:
            schema_sql = "select sql from sqlite_master where name not glob 'sqlite_*' order by rowid"
            statements = index.exec_driver_sql(schema_sql).scalars().all()
            revision = index.exec_driver_sql("select version_num from alembic_version").scalar_one()
        with closing(sqlite3.connect(self.path_for_shard(run_id), _BUSY_TIMEOUT_SECONDS)) as database:
            database.execute("begin immediate")
            if database.execute("select 1 from sqlite_master").fetchall():  # another process is creating it
                return False
            for statement in statements:
                database.execute(statement)
            database.execute("insert into alembic_version values (?)", [revision])
            database.commit()
            with suppress(sqlite3.OperationalError):  # locked by a reader; the default mode is only slower
                database.execute("pragma journal_mode = wal")
        return True

    def _dispose_engines(self, shards: list[str]) -> None:
        with self._engines_lock:
            for shard in shards:
                self._engines.pop(shard).dispose()


def _set_synchronous_normal(connection: Any, _: Any) -> None:
    """Sync only at checkpoints. A power loss can drop events, which the sensor repairs, but corrupts nothing."""
    connection.execute("pragma synchronous = normal")
