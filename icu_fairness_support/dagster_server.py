"""A real `icu-fairness serve`, for the checks and timings that need one."""

import contextlib
import json
import socket
import subprocess
import sys
import time
import urllib.request

from icu_fairness.orchestration.standalone.instance import open_instance
from icu_fairness.storage.workspace import Workspace

_REPOSITORY_SELECTOR = {"repositoryLocationName": "icu_fairness", "repositoryName": "__repository__"}

CLI_COMMAND = [sys.executable, "-m", "icu_fairness"]


def wait_until(condition, timeout_seconds=240):
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.5)
    return value


class DagsterServer:
    def __init__(self, path, port, process):
        self.workspace, self.url, self.process = Workspace(path), f"http://127.0.0.1:{port}", process

    def query_graphql(self, query, **variables):
        body = json.dumps({"query": query, "variables": variables}).encode()
        request = urllib.request.Request(f"{self.url}/graphql", body, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=60) as response:
            return json.load(response)["data"]

    def is_up(self):
        assert self.process.poll() is None, "serve stopped"
        with contextlib.suppress(OSError):
            return self.query_graphql("{ assetNodes { id } }")["assetNodes"]

    def get_run_records(self):
        with open_instance(self.workspace) as instance:
            return instance.get_run_records()

    def wait_until_idle(self, skip_reason="Nothing has changed"):
        """Wait for a sensor tick that starts after this call and is skipped with `skip_reason`."""
        start_time = time.time()

        def has_skipped_tick():
            with open_instance(self.workspace) as instance:
                sensors = [
                    state for state in instance.all_instigator_state() if state.instigator_name == "new_extracts"
                ]
                ticks = [
                    t
                    for s in sensors
                    for t in instance.get_ticks(s.instigator_origin_id, s.selector_id, after=start_time)
                ]
            return any(skip_reason in (tick.skip_reason or "") for tick in ticks)

        wait_until(has_skipped_tick)

    def launch_job(self, job):
        """Send the mutation that "Materialize all" sends from a job's page."""
        mutation = "mutation($p: ExecutionParams!) { launchRun(executionParams: $p) { __typename } }"
        response = self.query_graphql(mutation, p={"selector": _REPOSITORY_SELECTOR | {"jobName": job}})
        assert response["launchRun"]["__typename"] == "LaunchRunSuccess"

    def set_sensor_status(self, running):
        selector = _REPOSITORY_SELECTOR | {"sensorName": "new_extracts"}
        start = (
            "mutation($s: SensorSelector!) { startSensor(sensorSelector: $s) { ... on Sensor { sensorState { id } } } }"
        )
        sensor = self.query_graphql(start, s=selector)["startSensor"]["sensorState"]["id"]
        if not running:
            self.query_graphql("mutation($id: String!) { stopSensor(id: $id) { __typename } }", id=sensor)

    def run_backfill(self, assets=None):
        """Backfill every partition of `assets`, as "Materialize all" does, and return the final status."""
        assets = assets or [
            node["assetKey"]["path"][0]
            for node in self.query_graphql("{ assetNodes { assetKey { path } } }")["assetNodes"]
        ]
        mutation = (
            "mutation($p: LaunchBackfillParams!) "
            "{ launchPartitionBackfill(backfillParams: $p) { ... on LaunchBackfillSuccess { backfillId } } }"
        )
        response = self.query_graphql(
            mutation, p={"assetSelection": [{"path": [name]} for name in assets], "allPartitions": True}
        )

        def get_final_status():
            with open_instance(self.workspace) as instance:
                status = instance.get_backfill(response["launchPartitionBackfill"]["backfillId"]).status.value
            return status != "REQUESTED" and status

        return wait_until(get_final_status, 600)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def run_dagster_server(path, cli_command=CLI_COMMAND):
    port = find_free_port()
    process = subprocess.Popen([*cli_command, "serve", path, "--port", str(port)])
    try:
        server = DagsterServer(path, port, process)
        wait_until(server.is_up)
        yield server
    finally:
        process.terminate()
        process.wait(90)
