import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

import icu_fairness

pytestmark = pytest.mark.slow


@pytest.fixture
def audit_command(study_directory):
    study_directory.update_settings(audit={"methods": ["unaware", "reweighing"]})
    return [sys.executable, "-m", "icu_fairness", "audit", study_directory.path, "--force"]


def test_terminal_shows_progress_bars_with_counts(audit_command):
    reader_fd, terminal_fd = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "80", "PATH": os.environ["PATH"]}
    with subprocess.Popen(audit_command, stdout=subprocess.DEVNULL, stderr=terminal_fd, env=environment) as process:
        os.close(terminal_fd)
        output = b""
        with suppress(OSError):  # on Linux, reading a closed pseudoterminal raises EIO
            while chunk := os.read(reader_fd, 65_536):
                output += chunk
    os.close(reader_fd)
    lines = re.split(r"[\r\n]", re.sub(r"\x1b\[[\d;?]*\w", "", output.decode()))
    assert process.returncode == 0
    assert max(map(len, lines)) <= 80
    assert any("Reading the extracts" in line and "2 of 2" in line for line in lines)
    assert any("Fitting the models" in line and "3 of 3" in line for line in lines)


def test_redirected_stderr_gets_one_line_per_task(audit_command, study_directory):
    icu_fairness.audit(study_directory.path)
    lines = subprocess.run(audit_command, capture_output=True, text=True, check=True).stderr.splitlines()
    assert lines == [
        "Starting Dagster...",
        "Building the cohort...",
        "Fitting the models...",
        "Measuring the gaps...",
        "Writing the report...",
    ]
