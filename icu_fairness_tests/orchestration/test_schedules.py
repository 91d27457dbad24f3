"""The nightly schedule and its `catch_up` job, on a real Dagster instance."""

import pytest

from icu_fairness_support.studies import generate_stays


def test_schedule_skips_unsettled_extracts(daemon, study_directory):
    study_directory.update_settings(schedule={"settle_seconds": 600})
    assert "unchanged for 600 seconds" in daemon.evaluate_nightly_schedule().skip_message


@pytest.mark.slow
def test_schedule_audits_new_study_and_then_skips(daemon, study_directory):
    assert daemon.evaluate_nightly_schedule().run_requests
    assert daemon.run_job("catch_up").success
    assert study_directory.count_audits() == 1
    assert "Nothing has changed" in daemon.evaluate_nightly_schedule().skip_message


@pytest.mark.slow
def test_schedule_restores_deleted_report_without_new_audit(audited_daemon, study_directory):
    report_path = study_directory.workspace.reports_directory / "latest.html"
    report_path.unlink()
    assert audited_daemon.evaluate_nightly_schedule().run_requests
    assert audited_daemon.run_job("catch_up").success
    assert report_path.exists()
    assert study_directory.count_audits() == 1


@pytest.mark.slow
def test_failed_catch_up_alerts_once_for_all_of_its_runs(daemon, study_directory, webhook):
    study_directory.write_extract("2024-03", generate_stays(50, seed=1).assign(age="old"))
    result = daemon.run_job("catch_up")
    daemon.evaluate_alert_sensor()
    daemon.evaluate_alert_sensor()
    (message,) = webhook.accepted_messages
    assert daemon.instance.get_runs_count() == 2
    assert result.run_id in message["text"]
