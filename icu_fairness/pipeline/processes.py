"""Portable process control for child processes: detecting the parent's exit, and lowering priority."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

_NICE_INCREMENT = 10  # the default of nice(1)


def call_on_process_exit(pid: int, callback: Callable[[], None]) -> None:
    """Call `callback` in a daemon thread once the process `pid` has exited."""

    def wait_for_exit() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(1)
        callback()

    threading.Thread(target=wait_for_exit, daemon=True).start()


def lower_process_priority() -> None:
    process = psutil.Process(os.getpid())
    with suppress(psutil.AccessDenied):
        process.nice(psutil.BELOW_NORMAL_PRIORITY_CLASS if psutil.WINDOWS else process.nice() + _NICE_INCREMENT)
