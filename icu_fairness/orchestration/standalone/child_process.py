"""Run a console script as a child process of `serve`, and terminate it when `serve` exits.

    python -m icu_fairness.orchestration.standalone.child_process PARENT_PID SCRIPT ARGUMENTS

SCRIPT is the name of a `console_scripts` entry point, which need not be on PATH.
"""

import os
import signal
import sys
from importlib.metadata import entry_points

from icu_fairness.pipeline.processes import call_on_process_exit

if __name__ == "__main__":
    parent_pid, script_name = int(sys.argv.pop(1)), sys.argv.pop(1)
    # If `serve` is killed, an orphaned child would keep its port, or run beside the next daemon.
    call_on_process_exit(parent_pid, lambda: os.kill(os.getpid(), signal.SIGTERM))
    entry_points(group="console_scripts")[script_name].load()()
