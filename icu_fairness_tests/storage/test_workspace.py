"""The store directory: its path, its protection from git, and its relocation through store.txt."""

import shutil
import subprocess

import pytest

import icu_fairness
from icu_fairness.orchestration.standalone.instance import open_instance
from icu_fairness.storage import history
from icu_fairness.storage.workspace import Workspace
from icu_fairness_support.studies import SPECIAL_CHARACTER_NAME, invoke_cli


def write_store_pointer(study_directory, text):
    """Write store.txt as Notepad does, with a BOM and CRLF."""
    (study_directory.path / "store.txt").write_text(f"{text}\r\n", encoding="utf-8-sig")


@pytest.fixture
def relocated_study(audited_study, tmp_path):
    """An audited study whose store/ was moved to `tmp_path`/local."""
    shutil.move(audited_study.path / "store", tmp_path / "local")
    write_store_pointer(audited_study, f'"{tmp_path / "local"}"')
    audited_study.workspace = Workspace(audited_study.path)
    assert not icu_fairness.audit(audited_study.path).is_new
    return audited_study


def test_commands_accept_path_with_special_characters(audited_study):
    assert invoke_cli("check", audited_study.path).exit_code == 0
    assert len(icu_fairness.predict(audited_study.path)) == 20
    assert [path.name for path in audited_study.path.parent.iterdir()] == [SPECIAL_CHARACTER_NAME]


def test_dagster_settings_apply_in_path_with_special_characters(audited_study):
    with open_instance(audited_study.workspace) as instance:
        assert not instance.telemetry_enabled
        assert instance.get_runs_count() == 2
        assert type(instance.compute_log_manager).__name__ == "NoOpComputeLogManager"
    assert [path.name for path in audited_study.path.parent.iterdir()] == [SPECIAL_CHARACTER_NAME]


def test_git_ignores_store(audited_study):
    subprocess.run(["git", "init", "--quiet"], cwd=audited_study.path, check=True)
    status = subprocess.check_output(["git", "status", "--porcelain", "-uall"], cwd=audited_study.path, text=True)
    assert "study.toml" in status
    assert "store/" not in status


def test_cohort_file_has_duckdb_1_0_format(audited_study_template):
    header = (audited_study_template.workspace.store_directory / "cohort.duckdb").read_bytes()[8:20]
    assert header[:4] == b"DUCK"
    assert int.from_bytes(header[4:], "little") == 64


def test_pointer_is_rejected_until_store_is_moved(audited_study, tmp_path):
    write_store_pointer(audited_study, f'"{tmp_path / "local"}"')
    assert "so move that directory" in invoke_cli("audit", audited_study.path).output


@pytest.mark.slow
def test_relocated_store_keeps_history_and_holds_all_patient_data(relocated_study, tmp_path):
    first_audit_id = history.load_latest_summary(relocated_study.workspace).audit_id
    relocated_study.get_extract_path("2024-01").unlink()
    assert icu_fairness.audit(relocated_study.path).result.previous_audit_id == first_audit_id
    assert {path.name for path in relocated_study.path.iterdir()} == {"study.toml", "store.txt", "extracts", "reports"}
    assert len(list(tmp_path.glob("local/raw/*/*"))) == 1
    assert not (tmp_path / "local").stat().st_mode & 0o077


def test_output_path_in_relocated_store_is_rejected(relocated_study, tmp_path):
    result = invoke_cli("predict", relocated_study.path, "--out", tmp_path / "local/ledger.sqlite")
    assert "study's own files" in result.output


def test_relocated_store_is_found_with_invalid_study_file(relocated_study):
    audit_id = history.load_latest_summary(relocated_study.workspace).audit_id
    (relocated_study.path / "study.toml").write_text("not TOML")
    assert audit_id in invoke_cli("history", relocated_study.path).output


def test_copy_of_study_cannot_share_relocated_store(relocated_study, tmp_path):
    copy_path = shutil.copytree(relocated_study.path, tmp_path / "copy")
    assert f"is the store of the study in {relocated_study.path}" in invoke_cli("audit", copy_path).output


def test_deleted_pointer_is_reported_as_lost_history(relocated_study):
    (relocated_study.path / "store.txt").unlink()
    assert "history.sqlite is missing" in invoke_cli("audit", relocated_study.path).output


@pytest.mark.parametrize("filename", ["history.sqlite", "ledger.sqlite"])
def test_directory_with_restored_database_is_accepted_as_store(study_directory, tmp_path, filename):
    (tmp_path / "local").mkdir()
    (tmp_path / "local" / filename).touch()
    write_store_pointer(study_directory, "../local")
    workspace = Workspace(study_directory.path)
    assert workspace.store_directory == tmp_path / "local"
    assert not workspace.is_initialized


@pytest.mark.parametrize(
    ("pointer_text", "expected_message"),
    [
        ("../documents", "holds other files"),
        ("../documents/work/letter.txt", "holds other files"),
        (".", "holds other files"),
        ("reports/store", "inside extracts/ or reports/"),
        ("../absent disk/store", "does not exist"),
        ("", "must have one line"),
    ],
)
def test_invalid_pointer_is_rejected_without_writing(study_directory, tmp_path, pointer_text, expected_message):
    (tmp_path / "documents/work").mkdir(parents=True)
    (tmp_path / "documents/work/letter.txt").touch()
    (tmp_path / "documents/run.lock").touch()  # another program's lock file does not make a store
    write_store_pointer(study_directory, pointer_text)
    paths_before = set(tmp_path.rglob("*"))
    for command in ("audit", "check", "history", "serve"):
        result = invoke_cli(command, study_directory.path)
        assert result.exit_code == 2, command
        assert expected_message in result.output, command
    assert set(tmp_path.rglob("*")) == paths_before


def test_pointer_with_double_extension_is_rejected(study_directory):
    (study_directory.path / "store.txt.txt").write_text("../local")
    assert "Rename it to store.txt" in invoke_cli("audit", study_directory.path).output
    assert not (study_directory.path / "store").exists()
