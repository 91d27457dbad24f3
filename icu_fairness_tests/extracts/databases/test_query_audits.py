"""End-to-end tests of studies whose tables are queries."""

import pytest

import icu_fairness
from icu_fairness import InputError
from icu_fairness.extracts import limits
from icu_fairness.orchestration.standalone.instance import open_instance
from icu_fairness_support.audits import audit_without_dagster
from icu_fairness_support.dagster_daemon import InProcessDaemon
from icu_fairness_support.databases import DATABASE_PASSWORD, QUERY_TABLE_SETTINGS, WAREHOUSE_URL_VARIABLE
from icu_fairness_support.studies import (
    SCORE_ONLY,
    StudyDirectory,
    generate_stays,
    get_deterministic_fields,
    invoke_cli,
)

SENSITIVE_TABLE_SETTINGS = QUERY_TABLE_SETTINGS | {"query": "select * from stays where patient != 'zq-patient'"}


def read_all_files(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def audited_query_study(sqlite_template_path, tmp_path_factory):
    """An audited study whose query contains a patient's identifier. Tests must copy it before they change it."""
    study_directory = StudyDirectory(tmp_path_factory.mktemp("audited") / "study")
    study_directory.update_settings(tables={"stays": SENSITIVE_TABLE_SETTINGS}, **SCORE_ONLY)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(WAREHOUSE_URL_VARIABLE, f"sqlite:///{sqlite_template_path}")
        audit_without_dagster(study_directory.path)
    return study_directory


def test_reports_omit_query_text(audited_query_study):
    content = read_all_files(audited_query_study.workspace.reports_directory)
    assert b"tables.stays.query" in content
    assert b"zq-" not in content


@pytest.mark.parametrize("edit", [{"query": "select * from stays where age > 40"}, {"database": "OTHER_URL"}])
def test_table_edit_makes_result_stale_until_reverted(audited_query_study, tmp_path, edit):
    study_directory = audited_query_study.copy_to(tmp_path / "study")
    assert study_directory.update_settings(tables={"stays": edit}).get_state().unloaded_files
    assert not study_directory.update_settings(tables={"stays": SENSITIVE_TABLE_SETTINGS}).get_state().is_audit_due


@pytest.mark.slow
def test_query_gives_same_audit_as_csv(warehouse, query_study, tmp_path):
    csv_study = StudyDirectory(tmp_path / "csv").update_settings(scores=SCORE_ONLY["scores"], cohort={"date": "day"})
    csv_study.write_extract("1", generate_stays(1200))
    query_study.update_settings(cohort=csv_study.settings["cohort"])
    expected = get_deterministic_fields(icu_fairness.audit(csv_study.path))
    assert get_deterministic_fields(icu_fairness.audit(query_study.path)) == expected


@pytest.mark.slow
def test_reordered_rows_and_columns_trigger_no_audit(warehouse, query_study):
    icu_fairness.audit(query_study.path)
    warehouse.write_table(generate_stays(1200).sample(frac=1, random_state=0).iloc[:, ::-1])
    updates = []
    assert not icu_fairness.audit(query_study.path, progress=updates.append).is_new
    assert [update.task for update in updates] == ["Querying the database"]


@pytest.fixture
def daemon(warehouse, query_study, webhook):
    """A daemon whose sensor has run the first audit, for which it fetches because no result is cached yet."""
    with open_instance(query_study.workspace) as instance:
        daemon = InProcessDaemon(query_study, instance)
        assert daemon.run_until_idle()[0] == [("audit", True)]
        assert query_study.count_audits() == 1
        yield daemon
    assert DATABASE_PASSWORD.encode() not in read_all_files(query_study.path)


@pytest.mark.slow
def test_new_rows_are_audited_once_by_schedule_and_not_by_sensor(daemon, warehouse, query_study):
    warehouse.write_table(generate_stays(300, seed=1), mode="append")
    assert not daemon.run_until_idle()[0]
    for _ in range(2):
        assert len(daemon.evaluate_nightly_schedule().run_requests) == 1
        assert daemon.run_job("catch_up").success
        assert not daemon.run_until_idle()[0]
        assert query_study.count_audits() == 2
    assert query_study.get_state().latest_audit.cohort.stays == 1500


@pytest.mark.slow
def test_manual_run_fetches_new_rows(daemon, warehouse, query_study):
    warehouse.write_table(generate_stays(300, seed=1), mode="append")
    assert daemon.run_job("audit").success
    assert query_study.get_state().latest_audit.cohort.stays == 1500


@pytest.mark.slow
def test_only_sensor_runs_succeed_without_database(daemon, warehouse, query_study, webhook):
    warehouse.execute_sql("drop table stays")
    query_study.update_settings(tolerances={"recall_gap": 0.2})
    assert daemon.run_until_idle()[0] == [("audit", True)]  # from the cached result
    assert query_study.count_audits() == 2
    assert not daemon.run_job("catch_up").success
    assert not daemon.run_job("audit").success
    assert daemon.run_until_idle()[0] == [("audit", True)]
    assert query_study.count_audits() == 2
    daemon.evaluate_alert_sensor()
    assert webhook.events.count("failed_run") == 2


@pytest.fixture
def mixed_source_study(sqlite_warehouse, query_study):
    """A study that joins the query "stays" to the file table "beds"."""
    query_study.workspace.extracts_directory.mkdir()
    query_study.write_extract("1", generate_stays(1300)[["stay"]].assign(bed=1), "beds")
    return query_study.update_settings(
        tables={"beds": {"files": "beds_{extract}"}}, cohort={"sql": "from stays join beds using (stay)"}
    )


@pytest.mark.slow
def test_check_joins_query_to_files_and_writes_no_report(mixed_source_study):
    assert "1,200" in invoke_cli("check", mixed_source_study.path).output
    assert not mixed_source_study.workspace.reports_directory.exists()


@pytest.mark.slow
def test_predict_fetches_pending_stays(mixed_source_study, sqlite_warehouse):
    sqlite_warehouse.write_table(generate_stays(1300)[1200:].assign(outcome=None), mode="append")
    assert len(icu_fairness.predict(mixed_source_study.path)) == 100


@pytest.mark.slow
def test_predict_accepts_file_for_query_table(mixed_source_study, tmp_path):
    extracts_directory = tmp_path / "new"
    extracts_directory.mkdir()
    generate_stays(50).to_csv(extracts_directory / "stays.csv", index=False)
    generate_stays(50)[["stay"]].to_csv(extracts_directory / "beds_1.csv", index=False)
    mixed_source_study.update_settings(cohort={"sql": "from stays left join beds using (stay)"})
    assert len(icu_fairness.predict(mixed_source_study.path, extracts=extracts_directory)) == 50


@pytest.mark.slow
def test_removing_query_table_deletes_its_data(mixed_source_study):
    def list_stays_files():
        store_directory = mixed_source_study.workspace.store_directory
        return [*store_directory.glob("fetched/*.parquet"), *store_directory.glob("raw/stays/*")]

    icu_fairness.audit(mixed_source_study.path)
    assert list_stays_files()
    mixed_source_study.update_settings(tables={"stays": None}, cohort={"sql": None})
    assert invoke_cli("audit", mixed_source_study.path).exit_code == 2
    assert not list_stays_files()


@pytest.fixture
def assert_audit_fails_safely(postgres_warehouse, query_study, webhook):
    """Audits once, and returns a function that checks the exit code and the message of a second, failing audit.

    That audit must also send one alert, change no stored result, and disclose no password.
    """
    icu_fairness.audit(query_study.path)
    workspace = query_study.workspace
    paths = [
        workspace.reports_directory / "latest.json",
        workspace.store_directory / "cohort.duckdb",
        *workspace.store_directory.glob("fetched/*"),
    ]
    expected_contents = [path.read_bytes() for path in paths]

    def assert_failure(exit_code, cause):
        result = invoke_cli("audit", query_study.path)
        assert result.exit_code == exit_code
        assert cause in result.output
        assert "zq" not in result.output
        assert [path.read_bytes() for path in paths] == expected_contents
        assert webhook.events.count("failed_run") == 1
        assert query_study.count_audits() == 1

    return assert_failure


@pytest.mark.slow
def test_stopped_server_fails_safely(assert_audit_fails_safely, postgres_server):
    postgres_server.stop_server()
    try:
        assert_audit_fails_safely(1, "WAREHOUSE_URL cannot be reached")
    finally:
        postgres_server.start_server()


@pytest.mark.slow
def test_wrong_password_fails_safely(assert_audit_fails_safely, postgres_server, query_study, monkeypatch):
    monkeypatch.setenv(WAREHOUSE_URL_VARIABLE, postgres_server.get_url(password="zqwrong"))
    assert_audit_fails_safely(1, "refused the login")
    assert b"zqwrong" not in read_all_files(query_study.path)
    # A corrected URL, even with another driver, finds the previous audit still current.
    monkeypatch.setenv(WAREHOUSE_URL_VARIABLE, postgres_server.get_url("psycopg2"))
    assert not icu_fairness.audit(query_study.path).is_new


@pytest.mark.slow
def test_empty_result_fails_safely(assert_audit_fails_safely, postgres_warehouse):
    postgres_warehouse.execute_sql("delete from stays")
    assert_audit_fails_safely(2, "it has no rows")


@pytest.mark.slow
def test_result_that_lost_most_rows_is_rejected(sqlite_warehouse, query_study):
    icu_fairness.audit(query_study.path)
    sqlite_warehouse.write_table(generate_stays(400))
    with pytest.raises(InputError, match="under half the rows"):
        icu_fairness.audit(query_study.path)


def test_result_above_byte_limit_is_rejected(sqlite_warehouse, query_study, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 10_000)
    with pytest.raises(InputError, match=r"tables\.stays.*more than the limit"):
        icu_fairness.audit(query_study.path)
