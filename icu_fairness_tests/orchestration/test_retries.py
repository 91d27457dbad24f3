"""Which failed runs the `new_extracts` sensor retries, on a real Dagster instance."""

import dagster as dg
import pytest

from icu_fairness.orchestration.resources import INPUT_ERROR_TAG
from icu_fairness.orchestration.study_instance import load_identity
from icu_fairness_support.dagster_daemon import LOAD_AND_AUDIT_RUNS
from icu_fairness_support.studies import generate_stays


def count_attempts(daemon, status, tags):
    """End every run that the sensor requests with `status` and `tags`, and return how many it requests, up to 5."""
    study_tags = load_identity(daemon.study_directory.workspace).tags
    for attempt_count in range(5):
        if not (requests := daemon.evaluate_extract_sensor().run_requests):
            return attempt_count
        (request,) = requests
        daemon.instance.add_run(dg.DagsterRun(request.job_name, status=status, tags=request.tags | study_tags | tags))
    return 5


@pytest.mark.parametrize(
    ("status", "tags", "expected_count"),
    [
        pytest.param(dg.DagsterRunStatus.FAILURE, {}, 3, id="failure"),
        pytest.param(dg.DagsterRunStatus.FAILURE, {INPUT_ERROR_TAG: "true"}, 1, id="input error"),
        pytest.param(dg.DagsterRunStatus.CANCELED, {}, 1, id="canceled"),
    ],
)
def test_attempt_count_depends_on_how_run_ended(in_memory_daemon, status, tags, expected_count):
    assert count_attempts(in_memory_daemon, status, tags) == expected_count


@pytest.mark.slow
def test_invalid_extract_fails_only_its_partition_and_is_retried_once_changed(daemon, study_directory, webhook):
    study_directory.write_extract("2024-015", generate_stays(50, seed=1).assign(age="old"))
    runs, skip_reason = daemon.run_until_idle()
    assert runs == [("load_extracts", False)]
    for fragment in ("Fix its cause", "extracts/stays_2024-015.csv", '"age"'):
        assert fragment in skip_reason
    assert daemon.instance.get_materialized_partitions(dg.AssetKey("raw_stays")) == {"2024-01", "2024-02"}
    daemon.evaluate_alert_sensor()
    assert webhook.events == ["failed_run"]
    study_directory.write_extract("2024-015", generate_stays(50, seed=1))
    assert daemon.run_until_idle()[0] == LOAD_AND_AUDIT_RUNS


@pytest.mark.slow
def test_invalid_study_fails_one_run_each_time_it_recurs(audited_daemon, study_directory):
    study_directory.update_settings(audit={"sede": 1})
    audited_daemon.reload_definitions()
    assert audited_daemon.run_until_idle()[0] == [("audit", False)]
    study_directory.update_settings(audit={"sede": None, "seed": 1})
    assert audited_daemon.run_until_idle()[0] == [("audit", True)]
    assert study_directory.count_audits() == 2
    study_directory.update_settings(audit={"sede": 1})
    assert audited_daemon.run_until_idle()[0] == [("audit", False)]
