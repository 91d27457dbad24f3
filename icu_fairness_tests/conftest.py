import gc
import os
from pathlib import Path

import numpy as np
import pytest
from alembic.script import ScriptDirectory
from filelock import FileLock

import icu_fairness
from icu_fairness.commands.demo import write_demo
from icu_fairness.pipeline import executors
from icu_fairness.pipeline.alerts.destinations import APPRISE_VARIABLE, WEBHOOK_VARIABLE
from icu_fairness.types.result import Result
from icu_fairness_support.alert_servers import serve_webhook
from icu_fairness_support.audits import AuditCache, SynchronousPool
from icu_fairness_support.public_data import DATA_DIRECTORY, create_public_study
from icu_fairness_support.reports import launch_browser
from icu_fairness_support.simulations.gate_cases import GATE_CASES
from icu_fairness_support.studies import StudyDirectory, generate_stays

_SLOW_TEST_TIMEOUT_SECONDS = 1800
_WORKER_IDLE_TIMEOUT_SECONDS = 3600


def pytest_configure():
    """A developer's own addresses must never get the tests' alerts."""
    for variable in (WEBHOOK_VARIABLE, APPRISE_VARIABLE):
        os.environ.pop(variable, None)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        # `make test` runs each test package in one process, so that its shared fixtures are built once.
        item.add_marker(pytest.mark.xdist_group(os.path.relpath(item.path, Path(__file__).parent).partition(os.sep)[0]))
        if item.get_closest_marker("slow") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(_SLOW_TEST_TIMEOUT_SECONDS))


def pytest_collection_finish():
    """Exclude the imported libraries' objects, which are never garbage, from every later collection."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Fit a quick test's models in its own process, since a worker process would import every library again.

    Slow tests, tests marked `process_pool` and audits in a subprocess use the real pool.
    """
    with pytest.MonkeyPatch.context() as patch:
        if not (item.get_closest_marker("slow") or item.get_closest_marker("process_pool")):
            patch.setattr(executors, "_get_process_pool", lambda study: SynchronousPool())
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With ICU_FAIRNESS_NO_SKIPS set, as it is in CI, a test that lacks its data or its browser fails."""
    report = yield
    if report.skipped and os.environ.get("ICU_FAIRNESS_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"ICU_FAIRNESS_NO_SKIPS is set, so no test may skip. {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def cache_migration_scripts():
    """Dagster has Alembic import all of its migration scripts for each database: a fifth of a small audit's time."""
    load_scripts, scripts_by_location = ScriptDirectory.from_config, {}

    def get_scripts(config):
        location = config.get_main_option("script_location")
        if location not in scripts_by_location:
            scripts_by_location[location] = load_scripts(config)
        return scripts_by_location[location]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ScriptDirectory, "from_config", staticmethod(get_scripts))
        yield


@pytest.fixture(scope="session", autouse=True)
def keep_idle_workers():
    """A worker process that exits between two tests is replaced by one that imports every library again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executors, "_IDLE_TIMEOUT_SECONDS", _WORKER_IDLE_TIMEOUT_SECONDS)
        yield


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory, worker_id):
    """A temporary directory that all of pytest's processes share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory if worker_id == "master" else base_directory.parent


@pytest.fixture(scope="session")
def audit_cache(shared_directory):
    return AuditCache(shared_directory / "audit_cache")


@pytest.fixture
def study_directory(tmp_path):
    """A study of one table, in two extracts, that audits a baseline alone."""
    directory = StudyDirectory(tmp_path / "study")
    rows = generate_stays(1200)
    directory.write_extract("2024-01", rows[:600])
    directory.write_extract("2024-02", rows[600:])
    return directory


@pytest.fixture
def webhook(monkeypatch):
    """A server on loopback that ICU_FAIRNESS_WEBHOOK names."""
    with serve_webhook() as endpoint:
        monkeypatch.setenv(WEBHOOK_VARIABLE, f"http://{endpoint.host}/zqtoken")
        yield endpoint


@pytest.fixture(scope="session")
def audited_demo(shared_directory):
    """The audited demo, which tests may read but not change. All of pytest's processes share it."""
    path = shared_directory / "demo"
    with FileLock(path.with_suffix(".lock")):
        write_demo(path)
    return path, icu_fairness.audit(path)


@pytest.fixture(scope="session")
def get_gate_case_result(shared_directory):
    """A function that returns the result of one of `GATE_CASES`. All of pytest's processes share each audit."""

    def load_result(name):
        path = shared_directory / f"gate_case_{list(GATE_CASES).index(name)}.json"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                path.write_text(GATE_CASES[name].audit(np.random.default_rng(0)).model_dump_json(), encoding="utf-8")
        return Result.model_validate_json(path.read_bytes())

    return load_result


@pytest.fixture(scope="session")
def public_study_factory(tmp_path_factory):
    """A function that creates a study of one of the public data sets."""

    def create_study(name, audit="", **options):
        if not (DATA_DIRECTORY / name).is_dir():
            pytest.skip(f"{name} is not under {DATA_DIRECTORY}; set ICU_FAIRNESS_DATA to the directory that holds it")
        return create_public_study(name, tmp_path_factory.mktemp(name), audit, **options)

    return create_study


@pytest.fixture
def browser():
    with launch_browser() as chromium:
        yield chromium
