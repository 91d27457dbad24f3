"""The errors that the in-process runner raises."""

import signal

import dagster as dg
import pytest

from icu_fairness.errors import RunError
from icu_fairness.orchestration.standalone.runner import InProcessRunner
from icu_fairness.study import load_study
from icu_fairness_support.studies import SCORE_ONLY


@pytest.fixture
def protected_sigterm():
    """Make a SIGTERM that Dagster does not handle fail the test, instead of killing pytest."""
    original_handler = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("Dagster did not handle SIGTERM."))
    yield
    signal.signal(signal.SIGTERM, original_handler)


@pytest.mark.usefixtures("protected_sigterm")
def test_sigterm_during_run_is_reported_as_interruption(study_directory):
    def send_sigterm(progress_update):
        signal.raise_signal(signal.SIGTERM)

    study, workspace = load_study(study_directory.update_settings(**SCORE_ONLY).path), study_directory.workspace
    with dg.DagsterInstance.ephemeral() as instance, workspace.get_lock():
        runner = InProcessRunner(instance, study, workspace, send_sigterm)
        with pytest.raises(RunError, match=r"interrupted by SIGINT \(Ctrl-C\) or SIGTERM"):
            runner.run_audit()
