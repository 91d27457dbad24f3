"""Every failed command raises exactly one alert."""

import resource
import shutil

import pytest

import icu_fairness
from icu_fairness.pipeline.alerts import dispatcher
from icu_fairness_support.alert_senders import run_audit_subprocess
from icu_fairness_support.studies import SCORE_ONLY, generate_stays, invoke_cli

pytestmark = pytest.mark.slow

FAILURES = {
    "invalid study": lambda study: study.update_settings(audit={"sede": 1}),
    "missing study": lambda study: shutil.rmtree(study.path),
    "duplicate extract": lambda study: shutil.copy(
        study.get_extract_path("2024-01"), study.get_extract_path("2024-01").with_suffix(".txt")
    ),
    "invalid cell": lambda study: study.write_extract("2024-03", generate_stays(50, seed=1).assign(age="zqold")),
    "invalid dagster.yaml": lambda study: study.workspace.prepare_path("dagster/dagster.yaml").write_text("storage: 1"),
    "empty history": lambda study: study.workspace.prepare_path("history.sqlite").touch(),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_failed_audit_alerts_once(study_directory, webhook, failure):
    FAILURES[failure](study_directory.update_settings(**SCORE_ONLY))
    assert invoke_cli("audit", study_directory.path).exit_code in (1, 2)
    dispatcher.deliver_pending_alerts(study_directory.workspace, use_backoff=False)
    assert webhook.events == ["failed_run"]
    assert "zq" not in webhook.accepted_messages[0]["text"]
    assert study_directory.path.exists() == (failure != "missing study")


def test_failure_alert_is_sent_once_when_no_file_can_be_written(study_directory, webhook):
    def set_zero_file_size_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    process = run_audit_subprocess(study_directory.update_settings(**SCORE_ONLY), preexec_fn=set_zero_file_size_limit)
    assert process.returncode == 1
    assert b"Traceback" not in process.stderr
    assert webhook.events == ["failed_run"]
    icu_fairness.audit(study_directory.path)
    assert webhook.events.count("failed_run") == 1
