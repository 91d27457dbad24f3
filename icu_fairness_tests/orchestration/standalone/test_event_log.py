import sqlite3
from contextlib import closing

from dagster._core.storage.event_log import SqliteEventLogStorage

from icu_fairness.orchestration.standalone.event_log import PooledSqliteEventLogStorage

DESCRIPTION_QUERIES = [
    "select type, name, sql from sqlite_master order by name",
    "select * from alembic_version",
    "pragma journal_mode",
]


def describe_run_database(storage):
    with storage.run_connection("run"):
        pass
    storage.dispose()
    with closing(sqlite3.connect(storage.path_for_shard("run"))) as database:
        return [database.execute(query).fetchall() for query in DESCRIPTION_QUERIES]


def test_new_run_database_equals_the_one_that_dagster_creates(tmp_path):
    expected = describe_run_database(SqliteEventLogStorage(str(tmp_path / "dagster")))
    assert describe_run_database(PooledSqliteEventLogStorage(str(tmp_path / "pooled"))) == expected
