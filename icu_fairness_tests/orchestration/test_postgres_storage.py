"""Dagster's run storage in PostgreSQL, configured as in docs/cluster.md."""

import re

import pytest

from icu_fairness.orchestration.standalone.instance import ensure_dagster_home
from icu_fairness_support.dagster_server import run_dagster_server
from icu_fairness_support.databases import DATABASE_PASSWORD, run_postgres
from icu_fairness_support.public_data import REPOSITORY_ROOT
from icu_fairness_support.studies import SCORE_ONLY, generate_stays, invoke_cli

pytestmark = pytest.mark.slow

RUNS_PER_AUDIT = [("load_extracts", "SUCCESS"), ("audit", "SUCCESS")]


def fetch_runs(server):
    with server.connect() as connection:
        return connection.execute("select pipeline_name, status from runs order by id").fetchall()


@pytest.fixture
def postgres_server(study_directory, monkeypatch):
    """A PostgreSQL server that `study_directory` uses as Dagster's storage."""
    settings_path = ensure_dagster_home(study_directory.update_settings(**SCORE_ONLY).workspace) / "dagster.yaml"
    documented_settings = re.search(r"(?s)```yaml\n(.*?)```", (REPOSITORY_ROOT / "docs/cluster.md").read_text())[1]
    settings_path.write_text(settings_path.read_text() + documented_settings)
    with run_postgres() as server:
        monkeypatch.setenv("DAGSTER_POSTGRES_URL", server.get_url("psycopg2"))
        yield server


def test_audit_and_serve_store_runs_in_postgres(postgres_server, study_directory):
    assert invoke_cli("audit", study_directory.path).exit_code == 0
    assert fetch_runs(postgres_server) == RUNS_PER_AUDIT
    with run_dagster_server(study_directory.path) as dagster_server:
        study_directory.write_extract("2024-03", generate_stays(600, seed=1))
        dagster_server.wait_until_idle()
    assert fetch_runs(postgres_server) == 2 * RUNS_PER_AUDIT
    assert study_directory.count_audits() == 2


def test_unreachable_storage_error_omits_password(postgres_server, study_directory):
    postgres_server.stop_server()
    try:
        result = invoke_cli("audit", study_directory.path, "--force")
    finally:
        postgres_server.start_server()
    assert result.exit_code == 1
    assert "Dagster's storage" in result.output
    assert DATABASE_PASSWORD not in result.output
