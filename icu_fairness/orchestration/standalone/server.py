"""`serve`: run Dagster's webserver and daemon for one study, and the reverse proxy in front of them, on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from datetime import date

import dagster as dg
import filelock

from icu_fairness.errors import InputError, RunError
from icu_fairness.orchestration.graph_layout import GraphLayout
from icu_fairness.orchestration.standalone.instance import build_instance_ref, ensure_dagster_home, open_instance
from icu_fairness.orchestration.standalone.proxy import DAGSTER_PORT_ENV_VAR, HOST, REPORTS_ENV_VAR
from icu_fairness.orchestration.standalone.report_files import REPORTS_URL_PATH
from icu_fairness.orchestration.standalone.watchdog import SensorWatchdog
from icu_fairness.orchestration.study_instance import LOCATION_NAME
from icu_fairness.pipeline.alerts import dispatcher, messages
from icu_fairness.storage.workspace import Workspace
from icu_fairness.study import load_study

STUDY_ENV_VAR = "ICU_FAIRNESS_STUDY"
_CHILD_MODULE = "icu_fairness.orchestration.standalone.child_process"
_PROXY_APP_FACTORY = "icu_fairness.orchestration.standalone.proxy:create_app_from_environment"
_SHUTDOWN_TIMEOUT_SECONDS = 30
_DAGSTER_WORKSPACE_CONFIG = {
    "load_from": [{"python_module": {"module_name": "icu_fairness.definitions", "location_name": LOCATION_NAME}}]
}


def serve_study(workspace: Workspace, port: int, print_message: Callable[[str], None]) -> None:
    """Serve the study on `port` until SIGINT or SIGTERM. Restart the child processes when its GraphLayout changes."""
    layout = GraphLayout.from_study(load_study(workspace.study_directory))
    _check_port_is_free(port)
    open_instance(workspace).dispose()  # so that bad storage fails here, with a clear message
    dispatcher.warn_of_invalid_addresses()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            filelock.FileLock(workspace.prepare_path("serve.lock"), blocking=False),
            contextlib.suppress(KeyboardInterrupt),
        ):
            while True:
                with _run_server_processes(workspace, port) as processes:
                    print_message(f"The Dagster UI is starting at http://{HOST}:{port}. Stop it with Ctrl-C.")
                    print_message(f"The reports are at http://{HOST}:{port}{REPORTS_URL_PATH}")
                    layout = _wait_for_layout_change(workspace, layout, processes)
    except filelock.Timeout:
        raise InputError(f"{workspace.study_directory} is already being served. Stop that first.") from None


def _check_port_is_free(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise InputError(f"Port {port} cannot be used: {os.strerror(error.errno or 0)}. Give another --port.") from None


def _find_free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def _run_server_processes(workspace: Workspace, port: int) -> Iterator[dict[str, subprocess.Popen[bytes]]]:
    """Start the webserver, the daemon and the proxy, yield them by script name, and terminate them on exit."""
    home = ensure_dagster_home(workspace)
    config_path = home / "workspace.yaml"
    config_path.write_text(json.dumps(_DAGSTER_WORKSPACE_CONFIG))
    dagster_port = str(_find_free_port())
    environment = os.environ | {
        "DAGSTER_HOME": str(home),
        "DAGSTER_DISABLE_TELEMETRY": "1",
        STUDY_ENV_VAR: str(workspace.study_directory),
        REPORTS_ENV_VAR: str(workspace.reports_directory),
        DAGSTER_PORT_ENV_VAR: dagster_port,
    }
    dagster_options = ["--workspace", str(config_path)]
    if instance_ref := build_instance_ref(home):
        dagster_options += ["--instance-ref", dg.serialize_value(instance_ref)]
    # At the default level, the webserver would print its internal port, which does not serve the reports.
    webserver_options = [*dagster_options, "--dagster-log-level", "warning"]
    commands = {
        "dagster-webserver": ["--host", HOST, "--port", dagster_port, *webserver_options],
        "dagster-daemon": ["run", *dagster_options],
        "uvicorn": ["--factory", _PROXY_APP_FACTORY, "--host", HOST, "--port", str(port), "--workers", "1"],
    }

    processes = {
        name: subprocess.Popen(
            [sys.executable, "-m", _CHILD_MODULE, str(os.getpid()), name, *arguments, "--log-level", "warning"],
            cwd=home,
            env=environment,
        )
        for name, arguments in commands.items()
    }
    try:
        yield processes
    finally:
        for process in processes.values():
            process.terminate()
        for process in processes.values():
            try:
                process.wait(_SHUTDOWN_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()


def _wait_for_layout_change(
    workspace: Workspace, layout: GraphLayout, processes: dict[str, subprocess.Popen[bytes]]
) -> GraphLayout:
    """Return the study's layout once it differs from `layout`. Alert and raise RunError if one of `processes` exits."""
    watchdog = SensorWatchdog(workspace)
    while True:
        time.sleep(1)
        watchdog.poll_sensors()
        for name, process in processes.items():
            if process.poll() is not None:
                # The date in the key limits this to one alert a day, since a service manager may restart `serve`.
                alert = messages.build_server_stopped_alert(workspace, f"serve stopped on {date.today()}")
                dispatcher.enqueue_or_send(workspace, alert)
                dispatcher.deliver_pending_alerts(workspace, use_backoff=False)
                raise RunError(f"{name} stopped with status {process.returncode}. Its messages are above.")
        with contextlib.suppress(InputError):  # the sensor reports an invalid study.toml
            if (current_layout := GraphLayout.from_study(load_study(workspace.study_directory))) != layout:
                return current_layout
