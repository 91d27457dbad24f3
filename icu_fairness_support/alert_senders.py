"""Functions that raise an alert, directly or through an audit in a subprocess."""

import subprocess
import sys

from icu_fairness.pipeline.alerts import dispatcher
from icu_fairness.storage.outbox import Alert


def enqueue_alert(workspace, text="It failed.", key="first"):
    dispatcher.enqueue_for_destinations(workspace, Alert(key, "failed_run", text))


def send_alert(workspace, text="It failed."):
    enqueue_alert(workspace, text)
    dispatcher.deliver_pending_alerts(workspace, use_backoff=False)


def run_audit_subprocess(study_directory, setup_code="", **options):
    program = f"{setup_code}\nfrom icu_fairness.cli.app import main\nmain()"
    command = [sys.executable, "-c", program, "audit", study_directory.path]
    return subprocess.run(command, capture_output=True, **options)
