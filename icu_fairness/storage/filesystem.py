"""Portable file operations: atomic writes, deletion and change times."""

import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from icu_fairness.errors import RunError

TEMPORARY_PREFIX = ".unfinished-"
_REPLACE_RETRY_DELAYS_SECONDS = (0.1, 0.4, 1.5)  # long enough for a virus scanner to close the file


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory. If the block succeeds, fsync it and rename it to `path`."""
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}")
    try:
        yield temporary_path
        for file in filter(Path.is_file, [temporary_path, *temporary_path.rglob("*")]):
            with file.open("rb+") as handle:
                os.fsync(handle)
        _replace_with_retry(temporary_path, path)
    finally:
        remove_path(temporary_path)


def _replace_with_retry(temporary_path: Path, path: Path) -> None:
    """Retry on PermissionError, which Windows raises while another program has `path` open."""
    for delay_seconds in (0, *_REPLACE_RETRY_DELAYS_SECONDS):
        time.sleep(delay_seconds)
        with suppress(PermissionError):
            temporary_path.replace(path)
            return
    raise RunError(
        f"{path} cannot be replaced. Close it in any program that has it open, such as Excel, check that this "
        "account may write there, and run again."
    )


def remove_path(path: Path) -> None:
    """Delete the file or directory tree at `path`, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def get_change_time(stat: os.stat_result) -> float:
    """Return the time at which the file was last written or copied.

    The modification time is insufficient, since a copy can preserve it. A copy always gets a new change time or, on
    Windows, a new creation time.
    """
    if sys.platform == "win32":  # st_ctime is the creation time there, which a write does not update
        return max(stat.st_ctime, stat.st_mtime)
    return stat.st_ctime
