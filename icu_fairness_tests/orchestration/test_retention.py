"""After `keep_days`, Dagster's runs are deleted and an audit's large files are compressed. No audit is deleted."""

import gzip
import time
from types import SimpleNamespace

import dagster as dg
import pytest

import icu_fairness
from icu_fairness.orchestration.planning import is_asset_status_current
from icu_fairness.orchestration.standalone.instance import ensure_dagster_home, open_instance
from icu_fairness.orchestration.study_instance import StudyInstance
from icu_fairness_support.dagster_status import get_partition_statuses
from icu_fairness_support.studies import generate_stays

pytestmark = pytest.mark.slow

DAYS_PER_SECOND = 1 / 86_400


def list_runs(study_directory):
    """Return each run's job name and ID, oldest first, as Dagster's default storage classes read them."""
    with dg.DagsterInstance.from_config(str(ensure_dagster_home(study_directory.workspace))) as instance:
        assert all(instance.all_logs(run.run_id) for run in instance.get_runs())
        return [(run.job_name, run.run_id) for run in reversed(instance.get_runs())]


def read_audit_files(study_directory, audit_id):
    return {path.name: path.read_bytes() for path in (study_directory.workspace.reports_directory / audit_id).iterdir()}


@pytest.fixture(scope="module")
def history(create_score_study):
    """Three audits: two within `keep_days`, and a forced one when the first two have expired."""
    study = create_score_study()
    first_audit_id = icu_fairness.audit(study.path).result.audit_id
    original_files = read_audit_files(study, first_audit_id)
    study.write_extract("2024-03", generate_stays(600, seed=1))
    icu_fairness.audit(study.path)
    runs_before_expiry, files_before_expiry = list_runs(study), read_audit_files(study, first_audit_id)
    time.sleep(1.1)
    last_audit = icu_fairness.audit(study.update_settings(schedule={"keep_days": DAYS_PER_SECOND}).path, force=True)
    return SimpleNamespace(
        study=study,
        first_audit_id=first_audit_id,
        last_audit_id=last_audit.result.audit_id,
        original_files=original_files,
        runs_before_expiry=runs_before_expiry,
        files_before_expiry=files_before_expiry,
    )


def test_nothing_expires_within_keep_days(history):
    assert [job_name for job_name, _ in history.runs_before_expiry] == ["load_extracts", "audit"] * 2
    assert history.files_before_expiry == history.original_files


def test_old_run_is_deleted_unless_it_has_latest_materialization(history):
    first_load, _, second_load, second_audit = history.runs_before_expiry
    # While the third audit ran, the second still had the latest materialization of `report`.
    assert list_runs(history.study)[:-1] == [first_load, second_load, second_audit]


def test_deleted_run_leaves_no_file(history):
    _, deleted_run_id = history.runs_before_expiry[1]
    assert not list(ensure_dagster_home(history.study.workspace).rglob(f"{deleted_run_id}*"))


def test_asset_status_survives_expiry(history):
    workspace = history.study.workspace
    with open_instance(workspace) as instance:
        assert set(get_partition_statuses(instance, workspace).values()) == {"MATERIALIZED"}
        assert is_asset_status_current(StudyInstance(instance, workspace), history.study.get_state())


def test_large_files_of_old_audit_are_compressed_losslessly(history):
    files = read_audit_files(history.study, history.first_audit_id)
    assert {name for name in files if name.endswith(".gz")} == {"result.json.gz", "metrics.csv.gz"}
    for name, content in history.original_files.items():
        assert (files.get(name) or gzip.decompress(files[f"{name}.gz"])) == content, name


def test_latest_audit_is_not_compressed(history):
    assert "result.json" in read_audit_files(history.study, history.last_audit_id)


def test_audit_history_does_not_expire(history):
    assert history.study.count_audits() == 3
