"""Windows behaviour, simulated on Linux. `make lint` also type-checks the source for Windows and macOS."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from icu_fairness import RunError
from icu_fairness.cli.output import quote_shell_argument
from icu_fairness.storage import filesystem
from icu_fairness.storage.filesystem import get_change_time
from icu_fairness_support.public_data import REPOSITORY_ROOT
from icu_fairness_support.studies import invoke_cli


def test_source_avoids_unix_specific_calls():
    """mypy does not flag these. `get_change_time` is the one portable use of `st_ctime`."""
    package_directory = REPOSITORY_ROOT / "icu_fairness"
    matching_paths = {
        path.relative_to(package_directory).as_posix()
        for path in package_directory.rglob("*.py")
        if re.search(r"preexec_fn|getppid|st_ctime\b|fcntl", path.read_text())
    }
    assert matching_paths == {"storage/filesystem.py"}


@pytest.mark.parametrize(("creation_time", "modification_time"), [(1, 9), (9, 1)], ids=["written", "copied"])
def test_change_time_on_windows_covers_writing_and_copying(monkeypatch, creation_time, modification_time):
    monkeypatch.setattr(sys, "platform", "win32")
    assert get_change_time(SimpleNamespace(st_ctime=creation_time, st_mtime=modification_time)) == 9


def test_shell_argument_on_windows_has_double_quotes(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert quote_shell_argument(Path(r"C:\My studies\icu")) == r'"C:\My studies\icu"'


def write_locked_file(path, monkeypatch, failure_count):
    """Replace the text "old" with "new", while the first `failure_count` renames fail as for an open file."""
    original_replace, attempt_count = os.replace, 0

    def replace_unless_locked(source, target):
        nonlocal attempt_count
        attempt_count += 1
        if attempt_count <= failure_count:
            raise PermissionError(13, "Access is denied")
        original_replace(source, target)

    path.write_text("old")
    monkeypatch.setattr(os, "replace", replace_unless_locked)
    monkeypatch.setattr(filesystem, "_REPLACE_RETRY_DELAYS_SECONDS", (0, 0, 0))
    with filesystem.write_atomically(path) as temporary_path:
        temporary_path.write_text("new")


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def test_atomic_write_retries_while_file_is_locked(tmp_path, monkeypatch):
    write_locked_file(tmp_path / "latest.csv", monkeypatch, failure_count=2)
    assert read_files(tmp_path) == {"latest.csv": "new"}


def test_atomic_write_names_file_that_stays_locked(tmp_path, monkeypatch):
    with pytest.raises(RunError, match=r"latest\.csv cannot be replaced\. Close it"):
        write_locked_file(tmp_path / "latest.csv", monkeypatch, failure_count=99)
    assert read_files(tmp_path) == {"latest.csv": "old"}


def extract_vendor_gap(output):
    """Return the third figure in the row of the score "vendor", with its sign and its verdict symbol."""
    row = next(line for line in output.splitlines() if line.startswith("vendor"))
    return re.findall(r"\S?\d\.\d+ \S", row)[2]


def test_cp1252_output_has_distinct_fallbacks_for_sign_and_verdict(audited_demo):
    demo_path, _ = audited_demo
    unicode_gap = extract_vendor_gap(invoke_cli("audit", demo_path).output)
    assert re.fullmatch("\N{MINUS SIGN}.* \N{BLACK UP-POINTING TRIANGLE}", unicode_gap)
    command = [sys.executable, "-m", "icu_fairness", "audit", demo_path]
    process = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True, check=True)
    assert extract_vendor_gap(process.stdout.decode("cp1252")) == f"-{unicode_gap[1:-1]}!"
