"""Upgrading the files that only the archive of 0.2.0 has: caches, an outbox, a compressed audit and an export."""

import json
from datetime import UTC, datetime

import duckdb
import pandas as pd
import pytest
import tomlkit

import icu_fairness
from icu_fairness.commands.export.schema import ExportedModel
from icu_fairness.commands.export.sql_builder import QueryBuilder
from icu_fairness.errors import RunError
from icu_fairness.pipeline import publishing
from icu_fairness.pipeline.alerts import dispatcher
from icu_fairness.pipeline.staleness import read_study_state
from icu_fairness.storage import history, outbox
from icu_fairness.storage.cache import StageCache
from icu_fairness.study import load_study
from icu_fairness_support.released_studies import AUDIT_IDS, read_audit_files, unpack_study
from icu_fairness_support.studies import invoke_cli

VERSION = "0.2.0"
COMPRESSED_AUDIT_ID, ALERTED_AUDIT_ID, LATEST_AUDIT_ID = AUDIT_IDS[VERSION]


@pytest.fixture
def workspace(tmp_path):
    return unpack_study(VERSION, tmp_path)


def set_study_key(workspace, section, key, value):
    path = workspace.study_directory / "study.toml"
    settings = tomlkit.parse(path.read_text())
    settings[section][key] = value
    path.write_text(tomlkit.dumps(settings))


def test_cached_value_with_removed_module_raises_run_error(workspace):
    with pytest.raises(RunError, match="Run again"):
        StageCache(workspace).load_value("cohort")


def test_every_cached_value_is_stale(workspace):
    stale_reasons = read_study_state(load_study(workspace.study_directory), workspace).find_stale_assets()
    assert set(stale_reasons) == {path.stem for path in workspace.store_directory.glob("work/*.value")}


@pytest.fixture(scope="module")
def exported_study(tmp_path_factory):
    """The study after `export`, which audits it again, with its audits' files from before. Do not modify it."""
    workspace = unpack_study(VERSION, tmp_path_factory.mktemp("exported"))
    set_study_key(workspace, "schedule", "keep_days", 36_500)  # the archive ages, and would be compressed
    files_before = read_audit_files(workspace, VERSION)
    icu_fairness.export(workspace.study_directory, "group_recalibration", out=workspace.study_directory / "export.json")
    return workspace, files_before


def test_audit_continues_history_without_changing_earlier_audits(exported_study):
    workspace, files_before = exported_study
    result = icu_fairness.audit(workspace.study_directory).result
    assert result.previous_audit_id == LATEST_AUDIT_ID
    assert {change.state for change in result.changes} == {"persisting"}
    assert result.study_edits == []
    assert read_audit_files(workspace, VERSION) == files_before


def test_export_audits_again_and_replaces_released_export(exported_study):
    workspace, _ = exported_study
    latest_audit = history.load_latest_summary(workspace)
    assert latest_audit.previous_audit_id == LATEST_AUDIT_ID
    assert json.loads((workspace.study_directory / "export.json").read_bytes())["audit_id"] == latest_audit.audit_id


@pytest.mark.parametrize("file_name", ["export.json", "export.sql"])
def test_released_export_gives_its_expected_risks(workspace, file_name):
    model = ExportedModel.model_validate_json((workspace.study_directory / "export.json").read_bytes())
    path = workspace.study_directory / file_name
    query = path.read_text() if path.suffix == ".sql" else QueryBuilder(model, model.stay, "duckdb").render_select()
    with duckdb.connect() as database:
        database.register("cohort", pd.DataFrame([row.inputs for row in model.test_rows]).assign(stay="S"))
        risks = database.sql(query).df()["risk"].tolist()
    assert risks == pytest.approx([row.risk for row in model.test_rows])


def test_history_lists_undelivered_alert(workspace):
    assert f"audit {ALERTED_AUDIT_ID} fails the gate" in invoke_cli("history", workspace.study_directory).output


def test_undelivered_alert_is_delivered_once(workspace, webhook):
    dispatcher.deliver_pending_alerts(workspace, use_backoff=False)
    assert webhook.events == ["breach"]
    assert ALERTED_AUDIT_ID in webhook.accepted_messages[0]["text"]
    assert outbox.list_pending_deliveries(workspace) == []


def test_every_audit_but_the_latest_is_compressible(workspace):
    publishing.compress_old_audits(workspace, datetime(2100, 1, 1, tzinfo=UTC))
    compressed_ids = {path.parent.name for path in workspace.reports_directory.glob("*/result.json.gz")}
    assert compressed_ids == {COMPRESSED_AUDIT_ID, ALERTED_AUDIT_ID}
