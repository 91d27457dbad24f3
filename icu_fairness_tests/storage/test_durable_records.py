"""The loss of the audit history or the privacy ledger is detected, and can be recovered from."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from icu_fairness.storage import ledger
from icu_fairness_support.studies import invoke_cli

RELEASED_STUDY_ARCHIVE = Path(__file__).parents[1] / "released" / "study-0.1.0.zip"
# By name: the databases that are lost, and a function of the store directory that causes the loss.
LOSSES = {
    "history deleted": (["history"], lambda directory: (directory / "history.sqlite").unlink()),
    "history truncated": (["history"], lambda directory: (directory / "history.sqlite").write_bytes(b"")),
    "ledger deleted": (["ledger"], lambda directory: (directory / "ledger.sqlite").unlink()),
    "ledger truncated": (["ledger"], lambda directory: (directory / "ledger.sqlite").write_bytes(b"")),
    "store deleted": (["history", "ledger"], shutil.rmtree),
}


@pytest.fixture(params=LOSSES)
def lost_databases(request, audited_study):
    """The names of the databases that `audited_study` has just lost."""
    names, cause_loss = LOSSES[request.param]
    cause_loss(audited_study.workspace.store_directory)
    return names


def test_commands_fail_until_lost_database_is_restored(audited_study, audited_study_template, lost_databases, tmp_path):
    for command, *options in (["audit"], ["history"], ["release", "--epsilon", 0.1, "--out", tmp_path / "model.json"]):
        result = invoke_cli(command, audited_study.path, *options)
        assert result.exit_code == 2, command
        assert result.output.count("restore it from a backup") == len(lost_databases), command
    backup_directory = audited_study_template.workspace.store_directory
    for name in lost_databases:
        shutil.copy(backup_directory / f"{name}.sqlite", audited_study.workspace.store_directory)
    assert "0.7 spent" in invoke_cli("history", audited_study.path).output
    assert audited_study.count_audits() == 1


def test_moving_paths_named_in_error_resets_only_lost_database(audited_study, lost_databases, tmp_path):
    for line in invoke_cli("history", audited_study.path).output.splitlines():
        for name in line.rpartition("directory: ")[2].removesuffix(".").split(", "):
            if (audited_study.path / name).exists():
                (audited_study.path / name).rename(tmp_path / name.replace("/", "-"))
    assert invoke_cli("history", audited_study.path).exit_code == 0
    assert audited_study.count_audits() == (0 if "history" in lost_databases else 1)
    assert len(ledger.list_charges(audited_study.workspace)) == (0 if "ledger" in lost_databases else 1)


def test_study_without_store_and_reports_is_new_study(audited_study):
    shutil.rmtree(audited_study.workspace.store_directory)
    shutil.rmtree(audited_study.workspace.reports_directory)
    assert "no audits yet" in invoke_cli("history", audited_study.path).output
    assert not audited_study.workspace.store_directory.exists()


@pytest.mark.slow
def test_history_reads_read_only_study():
    program = """
import os, sys
from icu_fairness.cli.app import app
app(["history", sys.argv[1]], standalone_mode=False)  # completes the lazy imports before privileges are dropped
if os.getuid() == 0:
    os.setuid(65534)
assert not any(os.access(os.path.join(sys.argv[2], name), os.W_OK) for name in (".", "store", "store/history.sqlite"))
print("read-only")
app(["history", sys.argv[2]])
"""
    with tempfile.TemporaryDirectory() as directory:
        writable_path, read_only_path = Path(directory, "writable"), Path(directory, "read_only")
        for path in (writable_path, read_only_path):
            shutil.unpack_archive(RELEASED_STUDY_ARCHIVE, path)
        for path in [Path(directory), read_only_path, *read_only_path.rglob("*")]:
            path.chmod(0o555 if path.is_dir() else 0o444)
        command = [sys.executable, "-c", program, writable_path, read_only_path]
        process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0
    writable_output, read_only_output = process.stdout.split("read-only\n")
    assert read_only_output == writable_output
    assert "0.7 spent of 1" in read_only_output
