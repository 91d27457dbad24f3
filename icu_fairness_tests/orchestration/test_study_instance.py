"""A study reads and changes only its own runs and partitions, in a real Dagster instance that also has other jobs."""

from types import SimpleNamespace

import dagster as dg
import pytest

from icu_fairness.orchestration import study_instance
from icu_fairness.orchestration.definitions import build_definitions
from icu_fairness.orchestration.standalone.instance import open_instance
from icu_fairness.orchestration.study_instance import StudyInstance, load_identity
from icu_fairness.pipeline.alerts.destinations import WEBHOOK_VARIABLE
from icu_fairness_support import dagster_status
from icu_fairness_support.alert_servers import serve_webhook
from icu_fairness_support.dagster_daemon import LOAD_AND_AUDIT_RUNS, InProcessDaemon
from icu_fairness_support.studies import generate_stays

Status = dg.DagsterRunStatus
LOCATION_TAG = "dagster/code_location"
OTHER_JOB_RUNS = ["executed", "running", "starting", "failed", "other location", "copy", "running copy"]


def add_run(instance, status, tags=None, job_name="audit"):
    return instance.add_run(dg.DagsterRun(job_name=job_name, status=status, tags=tags)).run_id


def add_failed_run(instance, tags=None):
    run_id = add_run(instance, Status.STARTED, tags)
    instance.report_run_failed(instance.get_run_by_id(run_id))
    return run_id


def execute_other_job(instance):
    """Run an unrelated job whose names all collide with the study's: job, asset and dynamic partitions."""

    @dg.asset(name="report", partitions_def=dg.DynamicPartitionsDefinition(name="extracts"))
    def billing_report() -> None:
        pass

    instance.add_dynamic_partitions("extracts", ["invoices"])
    definitions = dg.Definitions(assets=[billing_report], jobs=[dg.define_asset_job("audit")])
    return definitions.resolve_job_def("audit").execute_in_process(instance=instance, partition_key="invoices").run_id


def collect_failure_alerts(daemon):
    with serve_webhook() as webhook, pytest.MonkeyPatch.context() as patch:
        patch.setenv(WEBHOOK_VARIABLE, f"http://{webhook.host}/")
        patch.setattr(study_instance, "_PAGE_SIZE", 1)  # so that the study's failure is not on the first page
        daemon.evaluate_alert_sensor()
    return [message["text"] for message in webhook.accepted_messages]


def get_run_statuses(instance, run_id_by_name):
    """Return each run's status, or None if the run was deleted."""
    runs = {name: instance.get_run_by_id(run_id) for name, run_id in run_id_by_name.items()}
    return {name: run and run.status for name, run in runs.items()}


@pytest.fixture(scope="module", params=["shared", "standalone"])
def scenario(request, create_score_study, audit_cache):
    """The state of an instance with other jobs, before and after a study's sensors alerted, audited and expired runs.

    The study is a copy of an audited original, and has itself been copied. Every finished run is past `keep_days`.
    """
    original = create_score_study()
    audit_cache.audit_study(original.path)
    original_tags = load_identity(original.workspace).tags
    study = original.copy_to(original.path.with_name("moved")).update_settings(schedule={"keep_days": 1e-9})
    study_tags = load_identity(study.workspace).tags
    copy_tags = load_identity(study.copy_to(study.path.with_name("copy")).workspace).tags
    (study.workspace.reports_directory / "latest.html").unlink()  # so that the sensor has a run to launch
    is_standalone = request.param == "standalone"
    with open_instance(study.workspace) if is_standalone else dg.DagsterInstance.ephemeral() as instance:
        run_id_by_name = {
            "own": add_run(instance, Status.SUCCESS, study_tags),
            "own failed": add_failed_run(instance, study_tags),
            "earlier ID": add_run(instance, Status.SUCCESS, original_tags),
            "running earlier ID": add_run(instance, Status.STARTED, original_tags),
            "0.2.0 command": add_run(instance, Status.SUCCESS, {"icu_fairness/planned": "true"}),
            "0.2.0 UI": add_run(instance, Status.SUCCESS, {LOCATION_TAG: "icu_fairness"}, "__ASSET_JOB"),
            "executed": execute_other_job(instance),
            "running": add_run(instance, Status.STARTED),
            "starting": add_run(instance, Status.STARTING),
            "failed": add_failed_run(instance),
            "other location": add_run(instance, Status.SUCCESS, {LOCATION_TAG: "finance"}),
            "copy": add_run(instance, Status.SUCCESS, copy_tags),
            "running copy": add_run(instance, Status.STARTED, copy_tags),
        }
        statuses_before = get_run_statuses(instance, run_id_by_name)
        latest_report = StudyInstance(instance, study.workspace).get_latest_materialization(dg.AssetKey("report"))
        daemon = InProcessDaemon(study, instance)
        alerts = collect_failure_alerts(daemon)
        launched_runs, _ = daemon.run_until_idle()
        yield SimpleNamespace(
            instance=instance,
            is_standalone=is_standalone,
            run_id_by_name=run_id_by_name,
            statuses_before=statuses_before,
            statuses_after=get_run_statuses(instance, run_id_by_name),
            latest_report_run_id=latest_report and latest_report.run_id,
            alerts=alerts,
            launched_runs=launched_runs,
        )


@pytest.mark.parametrize("run_name", OTHER_JOB_RUNS)
def test_run_of_other_job_is_neither_deleted_nor_failed(scenario, run_name):
    assert scenario.statuses_after[run_name] == scenario.statuses_before[run_name]


def test_sensor_does_not_wait_for_other_jobs(scenario):
    assert scenario.launched_runs == ([("audit", True)] if scenario.is_standalone else LOAD_AND_AUDIT_RUNS)


def test_only_failure_of_study_run_alerts(scenario):
    (alert,) = scenario.alerts
    assert scenario.run_id_by_name["own failed"] in alert


def test_partitions_of_other_job_are_kept(scenario):
    assert scenario.instance.get_dynamic_partitions("extracts") == ["invoices"]


def test_materialization_of_other_job_is_kept(scenario):
    assert scenario.instance.get_materialized_partitions(dg.AssetKey("report")) == {"invoices"}


def test_materialization_of_other_job_does_not_count_for_study(scenario):
    assert scenario.latest_report_run_id != scenario.run_id_by_name["executed"]
    assert (scenario.latest_report_run_id is not None) == scenario.is_standalone


@pytest.mark.parametrize("run_name", ["own", "own failed"])
def test_run_with_current_id_expires(scenario, run_name):
    assert scenario.statuses_after[run_name] is None


@pytest.mark.parametrize("run_name", ["earlier ID", "running earlier ID", "0.2.0 command", "0.2.0 UI"])
def test_run_without_current_id_expires_only_in_standalone_instance(scenario, run_name):
    assert scenario.statuses_after[run_name] == (None if scenario.is_standalone else scenario.statuses_before[run_name])


def test_storage_configured_in_dagster_yaml_counts_as_shared(study_directory, tmp_path):
    config_path = study_directory.workspace.prepare_path("dagster", "dagster.yaml")
    config_path.parent.mkdir(exist_ok=True)
    config_path.write_text(f"telemetry: {{enabled: false}}\nstorage:\n  sqlite:\n    base_dir: {tmp_path / 'host'}\n")
    with open_instance(study_directory.workspace) as instance:
        add_run(instance, Status.STARTED, {"icu_fairness/planned": "true"})
        assert list(StudyInstance(instance, study_directory.workspace).iter_runs()) == []


def test_jobs_tag_their_runs_before_they_start(create_score_study):
    workspace = create_score_study().workspace
    definitions = build_definitions(workspace)
    jobs = [definitions.resolve_job_def(name) for name in ("load_extracts", "audit", "catch_up")]
    jobs.append(jobs[1].get_subset(asset_selection={dg.AssetKey("cohort")}))  # as the sensor requests it
    assert [job.run_tags for job in jobs] == [load_identity(workspace).tags] * 4


@pytest.mark.parametrize("inherited_tags", [{}, {"icu_fairness/study": "parent"}])
def test_ad_hoc_materialization_gets_study_tag(in_memory_daemon, study_directory, inherited_tags):
    result = in_memory_daemon.run_job("__ASSET_JOB", [dg.AssetKey("study_for_report")], inherited_tags)
    run = in_memory_daemon.instance.get_run_by_id(result.run_id)
    assert run.tags["icu_fairness/study"] == load_identity(study_directory.workspace).current_id


@pytest.mark.slow
def test_audit_of_second_study_does_not_make_first_stale(audited_daemon, study_directory, tmp_path):
    second_study = study_directory.copy_to(tmp_path / "second").update_settings(audit={"seed": 1})
    second_study.get_extract_path("2024-01").unlink()
    second_study.write_extract("2024-02", generate_stays(1200, seed=1))
    assert InProcessDaemon(second_study, audited_daemon.instance).run_until_idle()[0] == LOAD_AND_AUDIT_RUNS
    assert "Nothing has changed" in audited_daemon.evaluate_extract_sensor().skip_message


@pytest.mark.slow
def test_moved_study_keeps_its_asset_status(daemon, study_directory, tmp_path):
    daemon.run_until_idle()
    moved_study = study_directory.copy_to(tmp_path / "moved")
    with open_instance(moved_study.workspace) as instance:
        assert "Nothing has changed" in InProcessDaemon(moved_study, instance).evaluate_extract_sensor().skip_message
        assert dagster_status.get_partition_statuses(instance, moved_study.workspace) == {
            "2024-01": "MATERIALIZED",
            "2024-02": "MATERIALIZED",
        }
