"""Fits in the local process pool, and on a real dask cluster on loopback."""

import importlib.util
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

import icu_fairness
from icu_fairness import RunError
from icu_fairness.pipeline import executors
from icu_fairness.pipeline.executors import SCHEDULER_VARIABLE, open_executor
from icu_fairness_support.dagster_server import wait_until
from icu_fairness_support.studies import build_study, generate_stays, get_deterministic_fields

pytestmark = pytest.mark.process_pool

SINGLE_WORKER_STUDY = build_study(compute={"workers": 1})


def start_cluster(worker_count):
    from distributed import LocalCluster  # slow to import, and only the slow tests need it

    return LocalCluster(n_workers=worker_count, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


def run_in_local_pool(workspace, task, *arguments):
    with open_executor(SINGLE_WORKER_STUDY, workspace) as executor:
        return executor.submit_task(task, *arguments)()


@pytest.mark.parametrize("module_name", executors._PRELOADED_MODULES)
def test_preloaded_module_exists(module_name):
    """A stale name would fail only in a worker's initializer, and be reported as a lack of memory."""
    assert importlib.util.find_spec(module_name) is not None


@pytest.fixture
def workspace(study_directory, monkeypatch):
    """A workspace whose pool preloads no library, since these tasks need none."""
    monkeypatch.setattr(executors, "_initialize_worker", abs)  # any picklable function of the parent's PID
    yield study_directory.workspace
    executors._get_process_pool(SINGLE_WORKER_STUDY).shutdown()


def test_worker_exception_is_redacted(workspace):
    with pytest.raises(RunError) as error:
        run_in_local_pool(workspace, float, "Mrs Secret")
    assert "ValueError" in str(error.value)
    assert "Secret" not in f"{error.value} {error.value.__cause__}"


def test_killed_worker_is_reported_and_replaced(workspace):
    with pytest.raises(RunError, match="lack of memory"):
        run_in_local_pool(workspace, partial(os._exit, 9))
    assert run_in_local_pool(workspace, abs, -1) == 1


@pytest.mark.slow
def test_workers_exit_when_run_is_killed(study_directory):
    study_directory.update_settings(audit={"methods": None})
    command = [sys.executable, "-m", "icu_fairness", "audit", study_directory.path]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if b"Fitting the models" in line)
        children = psutil.Process(process.pid).children()
        process.kill()
    assert children
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children), 30)


@pytest.mark.slow
def test_cluster_matches_local_results_even_if_worker_is_killed(study_directory):
    from distributed import Client, get_task_stream

    study_directory.write_extract("2024-03", generate_stays(6000, seed=1, severity_gap=1))
    study_directory.update_settings(audit={"methods": None}, groups={"sex": {"strict": True}}, compute={"workers": 2})
    expected_fields = get_deterministic_fields(icu_fairness.audit(study_directory.path))
    with start_cluster(worker_count=2) as cluster, Client(cluster, set_as_default=False) as client:
        study_directory.update_settings(compute={"scheduler": cluster.scheduler_address})
        assert not icu_fairness.audit(study_directory.path).is_new
        with get_task_stream(client) as task_stream:
            assert get_deterministic_fields(icu_fairness.audit(study_directory.path, force=True)) == expected_fields
        intervals = sorted(
            (span["start"], span["stop"])
            for task in task_stream.data
            for span in task["startstops"]
            if span["action"] == "compute"
        )
        assert len(intervals) > 14
        assert any(start < stop - 0.02 for (_, stop), (start, _) in itertools.pairwise(intervals)), "no tasks overlap"

        worker_pids, killed_workers = client.run(os.getpid), []

        def kill_busy_worker(update):
            if update.item == "undersampling":
                killed_workers.append(next(worker for worker, keys in client.processing().items() if keys))
                os.kill(worker_pids[killed_workers[0]], signal.SIGKILL)

        audit = icu_fairness.audit(study_directory.path, force=True, progress=kill_busy_worker)
        assert killed_workers
        assert get_deterministic_fields(audit) == expected_fields


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop_cluster", "expected_message"),
    [
        pytest.param(lambda cluster: cluster.scale(0), "has had no workers for 3 seconds", id="workers"),
        pytest.param(lambda cluster: cluster.close(), "was lost", id="scheduler"),
    ],
)
def test_run_fails_promptly_when_cluster_stops(study_directory, monkeypatch, stop_cluster, expected_message):
    monkeypatch.setattr(executors, "_WORKER_WAIT_TIMEOUT_SECONDS", 3)
    with start_cluster(worker_count=1) as cluster:
        study_directory.update_settings(audit={"methods": None}, compute={"scheduler": cluster.scheduler_address})
        stop_times = []

        def stop_after_baseline(update):
            if update.item == "baseline":
                stop_cluster(cluster)
                stop_times.append(time.monotonic())

        with pytest.raises(RunError, match=expected_message):
            icu_fairness.audit(study_directory.path, progress=stop_after_baseline)
        assert time.monotonic() - stop_times[0] < 40
        assert study_directory.count_audits() == 0


@pytest.mark.slow
def test_unreachable_scheduler_fails_run(study_directory, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:  # closed at once, which leaves its port unused
        monkeypatch.setenv(SCHEDULER_VARIABLE, f"tcp://127.0.0.1:{listener.getsockname()[1]}")
    monkeypatch.setattr(executors, "_CONNECT_TIMEOUT_SECONDS", 1)
    with pytest.raises(RunError, match="No dask scheduler answers"):
        icu_fairness.audit(study_directory.path)
