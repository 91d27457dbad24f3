"""After an invalid extract or setting is reverted, Dagster again shows the status of the latest audit."""

import dagster as dg
import pytest

from icu_fairness_support import dagster_status
from icu_fairness_support.dagster_daemon import LOAD_AND_AUDIT_RUNS
from icu_fairness_support.studies import generate_stays

pytestmark = pytest.mark.slow

RENAMED_PARTITION_STATUSES = {"2024-01": "MATERIALIZED", "2024-03": "MATERIALIZED"}


def get_partition_statuses(daemon):
    return dagster_status.get_partition_statuses(daemon.instance, daemon.study_directory.workspace)


def get_ui_status(daemon):
    failed_assets = dagster_status.get_failed_assets(daemon.instance)
    return failed_assets, get_partition_statuses(daemon), dagster_status.get_check_colours(daemon)


def get_plots(daemon):
    return {asset: dagster_status.get_plotted_series(daemon.instance, asset) for asset in ("report", "split")}


@pytest.fixture
def revert_and_assert_restored(audited_daemon, study_directory):
    """Return a function that restores the audited files, and asserts that the sensor then restores the UI's status."""
    expected_status, expected_plots = get_ui_status(audited_daemon), get_plots(audited_daemon)
    valid_content = study_directory.get_extract_path("2024-02").read_bytes()

    def restore_files():
        study_directory.get_extract_path("2024-02").write_bytes(valid_content)
        study_directory.get_extract_path("2024-03").unlink(missing_ok=True)
        study_directory.update_settings(audit={"sede": None})
        assert "Nothing has changed" in audited_daemon.run_until_idle()[1]
        assert get_ui_status(audited_daemon) == expected_status
        assert get_plots(audited_daemon) == expected_plots, "one point per audit"
        assert study_directory.count_audits() == 1

    return restore_files


@pytest.mark.parametrize("extracts", [["2024-02"], ["2024-03", "2024-03"]], ids=["overwritten", "new twice"])
def test_status_is_restored_after_unreadable_extract(audited_daemon, revert_and_assert_restored, extracts):
    for extract in extracts:
        audited_daemon.study_directory.write_extract(extract, generate_stays(50, seed=1).assign(age="old"))
        assert audited_daemon.run_until_idle()[0] == [("load_extracts", False)]
        revert_and_assert_restored()


def test_status_is_restored_after_invalid_cohort(audited_daemon, study_directory, revert_and_assert_restored):
    study_directory.write_extract("2024-02", generate_stays(300, seed=1).assign(outcome="unlisted"))
    assert "Changed since the last audit: extracts/stays_2024-02.csv." in audited_daemon.run_until_idle()[1]
    revert_and_assert_restored()
    assert dagster_status.get_asset_metadata(audited_daemon.instance, "raw_stays")["rows"].value == 600


def test_status_is_restored_after_invalid_study(audited_daemon, study_directory, revert_and_assert_restored):
    study_directory.update_settings(audit={"sede": 1})
    assert "study.toml" in audited_daemon.run_until_idle()[1]
    assert dagster_status.get_failed_assets(audited_daemon.instance)
    revert_and_assert_restored()


def test_nightly_run_restores_status(audited_daemon, study_directory):
    expected_status = get_ui_status(audited_daemon)
    study_directory.update_settings(audit={"sede": 1})
    assert not audited_daemon.run_job("audit").success
    study_directory.update_settings(audit={"sede": None})
    assert audited_daemon.evaluate_nightly_schedule().run_requests
    assert audited_daemon.run_job("catch_up").success
    assert get_ui_status(audited_daemon) == expected_status
    assert "Nothing has changed" in audited_daemon.evaluate_nightly_schedule().skip_message


def test_status_of_snapshot_and_unpartitioned_tables_is_restored_while_extract_is_incomplete(daemon, study_directory):
    tables = {"beds": {"files": "beds_{extract}", "snapshot": True}, "wards": {"files": "wards_all"}}
    sql = "from stays left join beds using (ward) left join wards using (ward)"
    study_directory.update_settings(tables=tables, cohort={"sql": sql})
    wards = generate_stays(100)[["ward"]].drop_duplicates()
    for table, extract in (("beds", "2024-01"), ("beds", "2024-02"), ("wards", "all")):
        study_directory.write_extract(extract, wards, table)
    daemon.reload_definitions()
    assert all(succeeded for _, succeeded in daemon.run_until_idle()[0])
    _, partition_statuses, check_colours = get_ui_status(daemon)

    study_directory.write_extract("2024-03", generate_stays(300, seed=1))
    study_directory.update_settings(audit={"sede": 1})
    assert not daemon.run_job("audit", [dg.AssetKey("raw_wards"), dg.AssetKey("cohort")]).success
    study_directory.update_settings(audit={"sede": None})
    assert "no file yet for beds" in daemon.run_until_idle()[1]
    assert get_ui_status(daemon) == (set(), partition_statuses, check_colours | {"cohort:files_all_read": "yellow"})
    assert study_directory.count_audits() == 1


def test_renamed_extract_is_materialized(audited_daemon, study_directory):
    study_directory.get_extract_path("2024-02").rename(study_directory.get_extract_path("2024-03"))
    assert audited_daemon.run_until_idle()[0] == LOAD_AND_AUDIT_RUNS
    assert get_partition_statuses(audited_daemon) == RENAMED_PARTITION_STATUSES


def test_extract_renamed_by_copy_and_delete_is_materialized(audited_daemon, study_directory):
    old_path = study_directory.get_extract_path("2024-02")
    study_directory.get_extract_path("2024-03").write_bytes(old_path.read_bytes())  # its rows are already cached
    audited_daemon.run_until_idle()
    old_path.unlink()
    audited_daemon.run_until_idle()
    assert get_partition_statuses(audited_daemon) == RENAMED_PARTITION_STATUSES


def test_new_reference_group_keeps_plotted_series_names(audited_daemon, study_directory):
    study_directory.update_settings(groups={"sex": {"reference": "male"}})
    assert audited_daemon.run_until_idle()[0] == [("audit", True)]
    plots = dagster_status.get_plotted_series(audited_daemon.instance, "report")
    assert {len(points) for points in plots.values()} == {2}
    assert len(set(plots["widest recall_gap (sex)"])) == 1
