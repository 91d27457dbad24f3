import shutil

import pytest
import sqlalchemy as sa

from icu_fairness_support.databases import QUERY_TABLE_SETTINGS, WAREHOUSE_URL_VARIABLE, run_mariadb, run_postgres
from icu_fairness_support.studies import SCORE_ONLY, StudyDirectory, generate_stays

STAY_COUNT = 1200


class Warehouse:
    """Write access to the database that a study queries."""

    def __init__(self, url):
        self.url, self.engine = url, sa.create_engine(url, poolclass=sa.NullPool)

    def write_table(self, rows, table="stays", mode="replace"):
        rows.to_sql(table, self.engine, index=False, if_exists=mode)

    def execute_sql(self, sql):
        with self.engine.begin() as connection:
            result = connection.exec_driver_sql(sql, execution_options={"no_parameters": True})
            return result.fetchall() if result.returns_rows else None


@pytest.fixture(scope="module")
def postgres_server():
    with run_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def sqlite_template_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("sqlite") / "warehouse.db"
    template = Warehouse(f"sqlite:///{path}")
    template.write_table(generate_stays(STAY_COUNT))
    template.execute_sql("pragma journal_mode = wal")  # so that a test can write during a read transaction
    return path


@pytest.fixture
def sqlite_warehouse(sqlite_template_path, tmp_path, monkeypatch):
    """A SQLite database with the table "stays". WAREHOUSE_URL is set to its URL."""
    warehouse = Warehouse(f"sqlite:///{shutil.copy(sqlite_template_path, tmp_path)}")
    monkeypatch.setenv(WAREHOUSE_URL_VARIABLE, warehouse.url)
    return warehouse


@pytest.fixture
def postgres_warehouse(postgres_server, monkeypatch):
    """Like `sqlite_warehouse`, in PostgreSQL."""
    warehouse = Warehouse(postgres_server.get_url())
    warehouse.execute_sql("drop schema public cascade; create schema public")
    warehouse.write_table(generate_stays(STAY_COUNT))
    monkeypatch.setenv(WAREHOUSE_URL_VARIABLE, warehouse.url)
    return warehouse


@pytest.fixture(scope="session")
def mariadb_url():
    with run_mariadb() as url:
        yield url


@pytest.fixture
def mariadb_warehouse(mariadb_url, monkeypatch):
    """Like `sqlite_warehouse`, in MariaDB."""
    warehouse = Warehouse(mariadb_url)
    for (table,) in warehouse.execute_sql("show tables"):
        warehouse.execute_sql(f"drop table `{table}`")
    warehouse.write_table(generate_stays(STAY_COUNT))
    monkeypatch.setenv(WAREHOUSE_URL_VARIABLE, warehouse.url)
    return warehouse


@pytest.fixture(params=["sqlite", *(pytest.param(name, marks=pytest.mark.slow) for name in ("postgres", "mariadb"))])
def warehouse(request):
    return request.getfixturevalue(f"{request.param}_warehouse")


@pytest.fixture
def query_study(tmp_path):
    """The directory of a study with one query and one score, and no extracts/."""
    study_directory = StudyDirectory(tmp_path / "query_study")
    study_directory.update_settings(tables={"stays": QUERY_TABLE_SETTINGS}, **SCORE_ONLY)
    study_directory.workspace.extracts_directory.rmdir()
    return study_directory
