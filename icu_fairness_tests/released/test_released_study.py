"""Backward compatibility: every later version must read all that a released version stored."""

import gzip
import io
import json
import shutil
from datetime import UTC, datetime
from decimal import Decimal

import pandas as pd
import pytest

import icu_fairness
from icu_fairness.pipeline import publishing
from icu_fairness.report.messages import fill_text_fields
from icu_fairness.report.narrative.summary import build_english_summary
from icu_fairness.storage import history, ledger
from icu_fairness.storage.migrations import migrate_result
from icu_fairness.storage.workspace import Workspace
from icu_fairness.types.result import REVISION, Result
from icu_fairness_support.released_studies import AUDIT_IDS, read_audit_files, unpack_study
from icu_fairness_support.studies import get_metric_row, invoke_cli

FIRST_AUDIT_ID, SECOND_AUDIT_ID = AUDIT_IDS["0.1.0"]
for_every_version = pytest.mark.parametrize("version", AUDIT_IDS)


@pytest.fixture
def version():
    """The default for tests that are not parametrized by version."""
    return "0.1.0"


@pytest.fixture
def workspace(version, tmp_path):
    return unpack_study(version, tmp_path)


@pytest.fixture(scope="module", params=AUDIT_IDS)
def predicted_study(request, tmp_path_factory):
    """Each version's workspace after `predict`, which rebuilds its cohort, and the predictions. Do not modify it."""
    workspace = unpack_study(request.param, tmp_path_factory.mktemp("released"))
    return workspace, icu_fairness.predict(workspace.study_directory, str(workspace.study_directory / "model.json"))


def read_report_file(path):
    return path.read_bytes() if path.exists() else gzip.decompress(path.with_name(f"{path.name}.gz").read_bytes())


def assert_preserves_values(actual, expected, key_path="result"):
    """Assert that `actual` has every value of `expected` under the same key. It may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_preserves_values(actual[key], value, f"{key_path}.{key}")
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_preserves_values(actual_item, expected_item, key_path)
    else:
        assert actual == expected, key_path


@pytest.mark.parametrize(
    ("version", "audit_id", "expected_texts"),
    [
        ("0.1.0", FIRST_AUDIT_ID, ["Adopt group_recalibration", "is all nines", "is not a feature"]),
        ("0.1.0", SECOND_AUDIT_ID, ["Adopt group_recalibration", "is all nines", "is not a feature"]),
        ("0.2.0", AUDIT_IDS["0.2.0"][0], ["Undecided: the data cannot yet show", "This is the first audit."]),
        ("0.2.0", AUDIT_IDS["0.2.0"][1], ["--model group_recalibration", "New breaches", "is not a feature"]),
        ("0.2.0", AUDIT_IDS["0.2.0"][2], ["--model baseline", "Still in breach", "Deploy the fix."]),
    ],
)
def test_stored_audit_keeps_every_field_and_renders(workspace, audit_id, expected_texts):
    audit_directory = workspace.reports_directory / audit_id
    stored_result = json.loads(read_report_file(audit_directory / "result.json")) | {"revision": REVISION}
    table = pd.read_csv(io.BytesIO(read_report_file(audit_directory / "metrics.csv")))
    assert_preserves_values(history.load_result(workspace, audit_id).model_dump(mode="json"), stored_result)
    shutil.rmtree(workspace.reports_directory)
    publishing.restore_reports(workspace, audit_id)
    assert_preserves_values(json.loads((workspace.reports_directory / "latest.json").read_bytes()), stored_result)
    pd.testing.assert_frame_equal(pd.read_csv(workspace.reports_directory / "latest.csv")[table.columns], table)
    page = (workspace.reports_directory / "latest.html").read_text()
    assert [text for text in expected_texts if text not in page] == []


@pytest.mark.parametrize("audit_id", AUDIT_IDS["0.1.0"])
def test_migrated_codes_render_original_text(workspace, audit_id):
    result = history.load_result(workspace, audit_id)
    assert result.revision == REVISION
    assert fill_text_fields(result) == result


def test_migration_adds_codes_to_nested_fields(workspace):
    result = history.load_result(workspace, FIRST_AUDIT_ID)
    assert result.provenance.left_out_codes
    assert result.privacy.reason_code
    assert result.reviews[0].why_not_code


def test_failed_gate_is_migrated_as_failed(workspace):
    assert history.load_result(workspace, SECOND_AUDIT_ID).gate == "failed"


def test_passed_gate_without_equivalence_test_is_shown_with_caveat(workspace):
    stored_result = json.loads((workspace.reports_directory / SECOND_AUDIT_ID / "result.json").read_bytes())
    result = Result.model_validate(migrate_result(stored_result | {"gate_passed": True}))
    assert result.gate == "passed"
    assert "does not rule out harm" in build_english_summary(result).verdict
    history.record_audit(workspace, result.model_copy(update={"audit_id": "third"}))
    assert "passed*" in invoke_cli("history", workspace.study_directory).output


def test_resolved_breach_without_equivalence_test_is_shown_as_unsettled(workspace):
    stored_result = json.loads((workspace.reports_directory / SECOND_AUDIT_ID / "result.json").read_bytes())
    stored_result["changes"][0]["state"] = "resolved"
    sentences = build_english_summary(Result.model_validate(migrate_result(stored_result))).changes
    assert any(sentence.startswith("No longer an established breach") for sentence in sentences)


def test_audit_from_newer_version_is_rejected(workspace):
    second_result = history.load_result(workspace, SECOND_AUDIT_ID)
    history.record_audit(workspace, second_result.model_copy(update={"audit_id": "x", "revision": 99}))
    result = invoke_cli("history", workspace.study_directory)
    assert result.exit_code == 2
    assert "Upgrade" in result.output


@for_every_version
def test_history_lists_stored_audits_and_release(workspace, version):
    result = invoke_cli("history", workspace.study_directory)
    assert result.exit_code == 0
    expected_texts = (*AUDIT_IDS[version], "persisting", "0.7 spent of 1", "model.json")
    assert [text for text in expected_texts if text not in result.output] == []


def test_new_audit_continues_history_without_changing_earlier_audits(workspace):
    files_before, previous_result = (
        read_audit_files(workspace, "0.1.0"),
        history.load_result(workspace, SECOND_AUDIT_ID),
    )
    result = icu_fairness.audit(workspace.study_directory, force=True).result
    assert result.previous_audit_id == SECOND_AUDIT_ID
    assert [change.state for change in result.changes] == ["persisting"] * 4
    for metric in ("recall_gap", "disparate_impact", "observed_expected_ratio"):
        new_row, old_row = (get_metric_row(audit, metric, "sex", "male") for audit in (result, previous_result))
        assert old_row.low <= new_row.low < new_row.high <= old_row.high
        assert (new_row.verdict, new_row.fails_gate) == (old_row.verdict, old_row.fails_gate)
    assert result.study_edits is None
    assert read_audit_files(workspace, "0.1.0") == files_before
    assert history.load_result(workspace, SECOND_AUDIT_ID) == previous_result
    assert len(history.list_summaries(workspace)) == 3


@for_every_version
def test_epsilon_above_remaining_budget_is_rejected(workspace, tmp_path):
    rejection = invoke_cli("release", workspace.study_directory, "--epsilon", 0.31, "--out", tmp_path / "more.json")
    assert rejection.exit_code == 2
    assert "0.3 that is left" in rejection.output
    assert [charge.epsilon for charge in ledger.list_charges(workspace)] == [Decimal("0.7")]


def test_new_charge_is_added_to_stored_charges(predicted_study, tmp_path):
    original_workspace, _ = predicted_study
    workspace = Workspace(shutil.copytree(original_workspace.study_directory, tmp_path / "study"))
    release = invoke_cli("release", workspace.study_directory, "--epsilon", 0.3, "--out", tmp_path / "rest.json")
    assert release.exit_code == 0
    assert [charge.epsilon for charge in ledger.list_charges(workspace)] == [Decimal("0.7"), Decimal("0.3")]


@for_every_version
def test_loss_of_databases_is_detected_after_first_command(workspace, tmp_path):
    rejection = invoke_cli("release", workspace.study_directory, "--epsilon", 0, "--out", tmp_path / "none.json")
    assert rejection.exit_code == 2
    shutil.rmtree(workspace.store_directory)
    assert invoke_cli("history", workspace.study_directory).output.count("but this study had one") == 2


def test_released_private_model_predicts_stored_risks(predicted_study):
    workspace, predictions = predicted_study
    expected_predictions = pd.read_csv(workspace.study_directory / "model_risks.csv")
    pd.testing.assert_frame_equal(predictions, expected_predictions, check_dtype=False, atol=1e-9)


def test_reports_of_0_1_0_are_never_compressed(workspace):
    files_before = read_audit_files(workspace, "0.1.0")
    publishing.compress_old_audits(workspace, datetime(2100, 1, 1, tzinfo=UTC))
    assert read_audit_files(workspace, "0.1.0") == files_before
