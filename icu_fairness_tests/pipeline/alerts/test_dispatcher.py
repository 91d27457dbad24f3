"""Delivery from the outbox, with retries and without duplicates, to real servers on loopback."""

import signal
import subprocess
import sys
import time

import pytest

import icu_fairness
from icu_fairness.pipeline.alerts import destinations, dispatcher
from icu_fairness.pipeline.alerts.destinations import APPRISE_VARIABLE, WEBHOOK_VARIABLE
from icu_fairness.storage import outbox
from icu_fairness.storage.outbox import Alert
from icu_fairness_support.alert_senders import enqueue_alert, run_audit_subprocess, send_alert
from icu_fairness_support.alert_servers import open_unresponsive_port, serve_smtp, serve_webhook
from icu_fairness_support.reports import add_score_bias
from icu_fairness_support.studies import SCORE_ONLY, generate_stays, invoke_cli

pytestmark = pytest.mark.slow


@pytest.fixture
def biased_study(study_directory):
    study_directory.update_settings(**SCORE_ONLY, groups={"age": None})
    study_directory.get_extract_path("2024-02").unlink()
    study_directory.write_extract("2024-01", add_score_bias(generate_stays(5000), divisor=8))
    return study_directory


def test_breach_alert_is_retried_until_accepted_and_never_resent(biased_study, webhook):
    webhook.statuses = [503, 429, 302]
    for attempt_count, status in enumerate(list(webhook.statuses), 1):
        assert invoke_cli("audit", biased_study.path).exit_code == 0
        assert webhook.request_count == attempt_count
        history_output = invoke_cli("history", biased_study.path).output
        assert "Undelivered" in history_output
        assert str(status) in history_output.split(f"Tries: {attempt_count}.")[1]
    for _ in range(2):
        icu_fairness.audit(biased_study.path)
    icu_fairness.audit(biased_study.path, force=True)
    (message,) = webhook.accepted_messages
    assert set(message) == {"event", "text"}
    assert message["event"] == "breach"
    assert "sex: male" in message["text"]
    assert webhook.request_count == 4
    assert "Undelivered" not in invoke_cli("history", biased_study.path).output


def test_breach_alert_is_delivered_once_across_restarts(biased_study, webhook):
    webhook.statuses = [503, 429, 302]
    assert [run_audit_subprocess(biased_study).returncode for _ in range(5)] == [0] * 5
    assert webhook.events == ["breach"]
    assert webhook.request_count == 4


@pytest.mark.parametrize("calls", ["kill_self()", "(record_audit(*arguments), kill_self())"], ids=["before", "after"])
def test_kill_around_recording_audit_yields_exactly_one_breach_alert(biased_study, webhook, calls):
    setup_code = f"""
import os
from icu_fairness.storage import history
record_audit, kill_self = history.record_audit, lambda: os.kill(os.getpid(), 9)
history.record_audit = lambda *arguments: {calls}
"""
    assert run_audit_subprocess(biased_study, setup_code).returncode == -signal.SIGKILL
    audit_id = icu_fairness.audit(biased_study.path).result.audit_id
    icu_fairness.audit(biased_study.path)
    assert len(webhook.accepted_messages) == 2
    text_by_event = {message["event"]: message["text"] for message in webhook.accepted_messages}
    assert audit_id in text_by_event["breach"]
    assert "was killed" in text_by_event["failed_run"]


def test_concurrent_processes_send_alert_once(study_directory, webhook):
    icu_fairness.audit(study_directory.update_settings(**SCORE_ONLY).path)
    webhook.accepted_messages.clear()
    webhook.delay = 3
    enqueue_alert(study_directory.workspace)
    command = [sys.executable, "-m", "icu_fairness", "audit", study_directory.path]
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(3)]
    assert [process.wait() for process in processes] == [0] * 3
    assert len(webhook.accepted_messages) == 1


def test_alert_is_sent_once_when_outbox_is_corrupt(study_directory, webhook):
    workspace = study_directory.workspace
    outbox_path = workspace.prepare_path("alerts.sqlite")
    outbox_path.write_bytes(b"corrupt" * 1000)
    alert = Alert(str(study_directory.path), "failed_run", "It failed.")
    for _ in range(2):
        dispatcher.enqueue_or_send(workspace, alert)
    outbox_path.unlink()
    dispatcher.enqueue_or_send(workspace, alert)
    assert webhook.request_count == 1
    assert not outbox.list_pending_deliveries(workspace)


def test_unresponsive_destination_times_out_once_per_round_and_affects_no_other(study_directory, monkeypatch):
    workspace = study_directory.workspace
    monkeypatch.setattr(destinations, "_TIMEOUT_SECONDS", 0.2)
    with open_unresponsive_port() as unresponsive_host, serve_smtp() as smtp_server:
        monkeypatch.setenv(WEBHOOK_VARIABLE, f"http://{unresponsive_host}/")
        monkeypatch.setenv(APPRISE_VARIABLE, f"mailto://{smtp_server.host}?from=audit@example.org&to=a@example.org")
        for key in "abc":
            enqueue_alert(workspace, key=key)
        for _ in range(2):
            dispatcher.deliver_pending_alerts(workspace, use_backoff=False)
    assert len(smtp_server.accepted_messages) == 3
    assert [delivery.attempt_count for delivery in outbox.list_pending_deliveries(workspace)] == [1, 1, 0]


def test_backoff_doubles_up_to_one_hour(study_directory, webhook, monkeypatch):
    webhook.statuses = [503] * 8
    current_time = time.time()
    monkeypatch.setattr(time, "time", lambda: current_time)
    send_alert(study_directory.workspace)
    for attempt_count, backoff_minutes in enumerate([1, 2, 4, 8, 16, 32, 60, 60], 1):
        for elapsed_seconds, expected_count in ((backoff_minutes * 60 - 1, attempt_count), (2, attempt_count + 1)):
            current_time += elapsed_seconds
            dispatcher.deliver_pending_alerts(study_directory.workspace, use_backoff=True)
            assert webhook.request_count == expected_count
    assert len(webhook.accepted_messages) == 1


@pytest.mark.parametrize(
    ("variable", "invalid_address", "valid_address"),
    [(WEBHOOK_VARIABLE, "htp://{}/zqtoken", "http://{}/"), (APPRISE_VARIABLE, "jsn://{}/zqtoken", "json://{}/")],
)
def test_corrected_address_receives_alerts_of_invalid_address(
    study_directory, monkeypatch, caplog, variable, invalid_address, valid_address
):
    with serve_webhook() as server:
        monkeypatch.setenv(variable, invalid_address.format(server.host))
        invoke_cli("audit", study_directory.update_settings(audit={"sede": 1}).path)
        assert variable in caplog.text
        assert "will get no alert. It is not" in caplog.text
        assert "zq" not in caplog.text
        monkeypatch.setenv(variable, valid_address.format(server.host))
        dispatcher.deliver_pending_alerts(study_directory.workspace, use_backoff=True)
    assert len(server.accepted_messages) == 1
    assert not outbox.list_pending_deliveries(study_directory.workspace)
