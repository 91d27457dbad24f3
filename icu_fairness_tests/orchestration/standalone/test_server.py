"""End-to-end tests of a real `serve`. Each follows one server through several phases, since starting one is slow."""

import json

import psutil
import pytest
from websockets.sync.client import connect

from icu_fairness.orchestration.standalone import watchdog
from icu_fairness.orchestration.standalone.instance import open_instance
from icu_fairness.pipeline.alerts import dispatcher
from icu_fairness.storage import history, outbox
from icu_fairness_support.dagster_server import find_free_port, run_dagster_server, wait_until
from icu_fairness_support.studies import SCORE_ONLY, SPECIAL_CHARACTER_NAME, generate_stays, invoke_cli

pytestmark = pytest.mark.slow


def query_stale_assets(server):
    """Return the assets that Dagster's API reports as stale, each with the assets that cause it."""
    fields = "assetKey { path } groupName dataVersion staleStatus staleCauses { key { path } }"
    nodes = server.query_graphql(f"{{ assetNodes {{ {fields} }} }}")["assetNodes"]
    derived_nodes = [node for node in nodes if node["groupName"] != "extracts"]
    assert all(node["dataVersion"] for node in derived_nodes)
    return {
        node["assetKey"]["path"][0]: {cause["key"]["path"][0] for cause in node["staleCauses"]}
        for node in derived_nodes
        if node["staleStatus"] != "FRESH"
    }


def fetch_first_log_message(server, run_id):
    """Subscribe to the run's logs over the websocket, as the run's page does, and return the first message."""
    query = f'subscription {{ pipelineRunLogs(runId: "{run_id}") {{ __typename }} }}'
    with connect(f"{server.url.replace('http', 'ws')}/graphql", subprotocols=["graphql-ws"], proxy=None) as socket:
        socket.send(json.dumps({"type": "connection_init"}))
        socket.recv(60)
        socket.send(json.dumps({"type": "start", "id": "1", "payload": {"query": query}}))
        return json.loads(socket.recv(60))


def query_check_statuses(server, asset_name):
    """Return the status that Dagster's API reports for each evaluated check of the asset."""
    fields = "... on AssetChecks { checks { name executionForLatestMaterialization { status } } }"
    (node,) = server.query_graphql(
        f'{{ assetNodes(assetKeys: [{{path: ["{asset_name}"]}}]) {{ assetChecksOrError {{ {fields} }} }} }}'
    )["assetNodes"]
    checks = node["assetChecksOrError"]["checks"]
    executions = {check["name"]: check["executionForLatestMaterialization"] for check in checks}
    return {name: execution["status"] for name, execution in executions.items() if execution}


def are_all_runs_successful(server):
    return all(record.dagster_run.is_success for record in server.get_run_records())


def test_materialize_all_in_ui_writes_report_and_edit_shows_as_stale(study_directory, browser):
    # The long `settle_seconds` keeps the sensor from launching the audit.
    study_directory.update_settings(schedule={"settle_seconds": 3600}, audit={"methods": ["reweighing"]})
    with run_dagster_server(study_directory.path) as server:
        server.wait_until_idle("unchanged for")
        requested_urls = []

        def open_page(path):
            """Use a new browser context, since the UI caches an asset's data."""
            page = browser.new_page()
            page.set_default_timeout(120_000)
            page.on("request", lambda request: requested_urls.append(request.url))
            page.goto(server.url + path)
            return page

        page = open_page("/asset-groups")
        page.get_by_role("button", name="Materialize all").click()
        page.get_by_role("dialog").get_by_role("button", name="All", exact=True).click()
        page.get_by_role("button", name="Launch backfill").click()
        wait_until(lambda: study_directory.count_audits() and are_all_runs_successful(server))
        page.close()

        audit_id = history.load_latest_summary(study_directory.workspace).audit_id
        page = open_page("/assets/report")
        page.get_by_text(audit_id, exact=True).wait_for()
        with page.expect_popup() as popup:
            page.get_by_role("link", name="/report.html").click()
        popup.value.get_by_text("Test hospital").first.wait_for()
        assert popup.value.url == f"{server.url}/reports/{audit_id}/report.html"
        page.close()

        page = open_page("/assets/metrics?view=checks&checkDetail=recall_gap")
        page.get_by_role("columnheader", name="Tolerance").wait_for()
        assert fetch_first_log_message(server, server.get_run_records()[0].dagster_run.run_id)["type"] == "data"
        assert not [url for url in requested_urls if not url.startswith((server.url, "data:", "blob:"))]

        assert not query_stale_assets(server)
        study_directory.update_settings(tolerances={"recall_gap": 0.2})
        stale_assets = wait_until(lambda: "report" in (assets := query_stale_assets(server)) and assets)
        assert set(stale_assets) == {"mitigated_attribute", "metrics", "report"}
        assert stale_assets["mitigated_attribute"] == stale_assets["metrics"] == {"study_for_metrics"}

        children = psutil.Process(server.process.pid).children(recursive=True)
        connections = [connection for child in children if child.is_running() for connection in child.net_connections()]
        assert {connection.laddr.ip for connection in connections} == {"127.0.0.1"}
        assert "already being served" in invoke_cli("serve", study_directory.path, "--port", find_free_port()).output
    assert study_directory.count_audits() == 1
    assert (study_directory.workspace.reports_directory / "latest.html").exists()


def test_directory_with_special_characters_is_served_and_failures_alert(
    study_directory, tmp_path, webhook, monkeypatch
):
    study_directory = study_directory.update_settings(**SCORE_ONLY).copy_to(tmp_path / SPECIAL_CHARACTER_NAME)
    workspace = study_directory.workspace
    monkeypatch.setattr(watchdog, "_POLL_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(watchdog, "_UNHEALTHY_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(watchdog, "_MAX_TICK_AGE_SECONDS", 20)
    monkeypatch.setattr(dispatcher, "_INITIAL_BACKOFF_SECONDS", 0)
    with run_dagster_server(study_directory.path) as server:
        server.wait_until_idle()
        assert study_directory.count_audits() == 1
        assert not list(workspace.prepare_path("dagster").rglob("compute_logs"))
        wait_until(lambda: not outbox.list_pending_deliveries(workspace))
        messages = webhook.accepted_messages
        messages.clear()

        expected_statuses = query_check_statuses(server, "cohort"), query_check_statuses(server, "metrics")
        study_directory.write_extract("2024-03", generate_stays(50, seed=1).assign(outcome="unlisted"))
        wait_until(lambda: messages)
        assert query_check_statuses(server, "cohort") == {"values_valid": "FAILED"}
        assert not query_check_statuses(server, "metrics")
        study_directory.get_extract_path("2024-03").unlink()
        server.wait_until_idle()
        assert (query_check_statuses(server, "cohort"), query_check_statuses(server, "metrics")) == expected_statuses
        assert not query_stale_assets(server)
        assert study_directory.count_audits() == 1
        sensor_watchdog = watchdog.SensorWatchdog(workspace)
        sensor_watchdog.poll_sensors()
        assert webhook.events == ["failed_run"]

        workspace.prepare_path("history.sqlite").write_bytes(b"damaged" * 1000)  # fails every tick of `new_extracts`
        wait_until(lambda: sensor_watchdog.poll_sensors() or len(messages) > 1)
        sensor_watchdog.poll_sensors()
        assert len(messages) == 2
        assert "missed: new_extracts." in messages[1]["text"]

        daemon = next(child for child in psutil.Process(server.process.pid).children() if "run" in child.cmdline())
        daemon.terminate()
        assert server.process.wait(90) == 1
        assert "`serve` has stopped" in messages[2]["text"]
    with open_instance(workspace) as instance:
        assert not instance.telemetry_enabled
