"""The `new_extracts` and `alerts` sensors, on a real Dagster instance."""

import os
import time

import dagster as dg
import pytest

from icu_fairness.orchestration import sensors
from icu_fairness.orchestration.study_instance import load_identity
from icu_fairness.pipeline.alerts import dispatcher
from icu_fairness_support.dagster_daemon import LOAD_AND_AUDIT_RUNS
from icu_fairness_support.studies import generate_stays

SECOND_TABLE_SETTINGS = {
    "tables": {"icu": {"files": "icu_{extract}"}},
    "cohort": {"sql": "from stays left join icu using (stay)"},
}


def add_started_run(daemon):
    tags = load_identity(daemon.study_directory.workspace).tags
    return daemon.instance.add_run(dg.DagsterRun(job_name="audit", status=dg.DagsterRunStatus.STARTED, tags=tags))


def test_sensor_skips_recently_changed_file_despite_old_mtime(in_memory_daemon, study_directory):
    study_directory.update_settings(schedule={"settle_seconds": 600})
    os.utime(study_directory.get_extract_path("2024-02"), (0, 0))
    skip_reason = in_memory_daemon.evaluate_extract_sensor().skip_message
    assert "unchanged for 600 seconds" in skip_reason
    assert "stays_2024-02.csv" in skip_reason


@pytest.mark.slow
def test_sensor_waits_for_reload_after_layout_change(in_memory_daemon, study_directory):
    study_directory.update_settings(**SECOND_TABLE_SETTINGS)
    assert "reload" in in_memory_daemon.evaluate_extract_sensor().skip_message


@pytest.mark.slow
def test_sensor_waits_for_incomplete_extract_and_then_loads_only_that_extract(daemon, study_directory):
    study_directory.update_settings(**SECOND_TABLE_SETTINGS)
    daemon.reload_definitions()
    for extract in ("2024-01", "2024-02"):
        study_directory.write_extract(extract, study_directory.read_extract(extract)[["stay"]], "icu")
    assert daemon.run_until_idle()[0] == LOAD_AND_AUDIT_RUNS

    late_rows = generate_stays(600, seed=1)
    study_directory.write_extract("2023-12", late_rows)
    runs, skip_reason = daemon.run_until_idle()
    assert runs == []
    assert "no file yet for icu" in skip_reason

    study_directory.write_extract("2023-12", late_rows[["stay"]], "icu")
    assert daemon.run_until_idle()[0] == LOAD_AND_AUDIT_RUNS
    assert study_directory.count_audits() == 2
    loads = daemon.instance.fetch_materializations(dg.AssetKey("raw_stays"), limit=9).records
    assert sorted(load.partition_key for load in loads) == ["2023-12", "2024-01", "2024-02"]


@pytest.mark.slow
def test_dead_run_is_failed_after_timeout_and_does_not_block_sensor(daemon, monkeypatch, webhook):
    dead_run = add_started_run(daemon)
    daemon.instance.report_engine_event("Working.", dead_run)
    assert daemon.evaluate_extract_sensor().skip_message == "A run is in progress."
    monkeypatch.setattr(sensors, "_DEAD_RUN_TIMEOUT_SECONDS", 0)
    assert daemon.run_until_idle()[0] == LOAD_AND_AUDIT_RUNS
    assert daemon.instance.get_run_by_id(dead_run.run_id).is_failure
    daemon.evaluate_alert_sensor()
    assert webhook.events == ["breach", "failed_run"]


@pytest.mark.slow
def test_overdue_check_is_reported_once(audited_daemon, study_directory):
    old_timestamp = time.time() - 60 * 86_400
    for path in study_directory.workspace.extracts_directory.iterdir():
        os.utime(path, (old_timestamp, old_timestamp))
    events = audited_daemon.evaluate_extract_sensor().asset_events
    assert [(event.check_name, event.passed) for event in events] == [("extracts_on_time", False)]
    assert not audited_daemon.evaluate_extract_sensor().asset_events


@pytest.mark.slow
def test_sensor_deletes_withdrawn_data_while_study_is_invalid(audited_daemon, study_directory):
    study_directory.update_settings(audit={"sede": 1})
    audited_daemon.run_until_idle()
    study_directory.get_extract_path("2024-02").unlink()
    assert audited_daemon.run_until_idle()[0] == []
    assert not study_directory.workspace.prepare_path("cohort.duckdb").exists()


@pytest.mark.slow
def test_resource_failure_alerts_and_is_resent_after_backoff(daemon, study_directory, webhook, monkeypatch):
    webhook.statuses = [503]
    lock_path = study_directory.workspace.prepare_path("run.lock")
    lock_path.unlink()
    lock_path.mkdir()
    assert not daemon.run_job("audit").success
    daemon.evaluate_alert_sensor()
    daemon.evaluate_alert_sensor()
    assert (webhook.request_count, webhook.events) == (1, [])
    monkeypatch.setattr(dispatcher, "_INITIAL_BACKOFF_SECONDS", 0)
    daemon.evaluate_alert_sensor()
    daemon.evaluate_alert_sensor()
    assert (webhook.request_count, webhook.events) == (2, ["failed_run"])


def test_run_failed_by_monitoring_alerts_even_if_it_ends_as_canceled(in_memory_daemon, webhook):
    timed_out_run = add_started_run(in_memory_daemon)
    in_memory_daemon.instance.report_run_failed(timed_out_run)
    in_memory_daemon.instance.report_run_canceled(timed_out_run)
    in_memory_daemon.evaluate_alert_sensor()
    assert webhook.events == ["failed_run"]
