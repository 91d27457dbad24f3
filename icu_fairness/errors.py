"""The errors that users see. Their messages name files, lines, columns and counts, never a patient's value."""

import difflib
import errno
import os
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

DISK_FULL_MESSAGE = "The disk is full, or cannot be written. Free some space, and run again."
_OUT_OF_MEMORY_MESSAGE = (
    "The machine ran out of memory. Close other programs, set workers = 1 under [compute], or keep fewer stays or "
    "columns with cohort.sql."
)
_DAGSTER_STORAGE_MESSAGE = (
    "Dagster's storage is damaged, or does not answer. If it is in PostgreSQL, check that server. Otherwise stop "
    "`serve` and delete store/dagster/, which loses only the UI's run history."
)


class InputError(Exception):
    """A bad study, bad data or a refused request. The message gives the cause and the fix."""


class DataValidationError(InputError):
    """The cohort failed the check `check_name`. The offending `rows` are written to a file in store/."""

    def __init__(self, check_name: str, message: str, rows: Any = None) -> None:
        super().__init__(message)
        self.check_name = check_name
        self.rows = rows


class ErrorCollector(InputError):
    """Collects several InputErrors, so that one run reports all of them. It can be raised itself."""

    def __init__(self, errors: Iterable[InputError] = ()) -> None:
        self.errors = list(errors)

    def __str__(self) -> str:
        return "\n".join(map(str, self.errors))

    def add_error(self, error: InputError) -> None:
        self.errors += flatten_errors(error)

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Catch an InputError that the block raises, and add it to `errors`."""
        try:
            yield
        except InputError as error:
            self.add_error(error)

    def raise_if_any(self) -> None:
        """Raise a single collected error as it is, or several as one `ErrorCollector`."""
        if self.errors:
            raise (self.errors[0] if len(self.errors) == 1 else ErrorCollector(self.errors)) from None


def flatten_errors(error: InputError) -> list[InputError]:
    return error.errors if isinstance(error, ErrorCollector) else [error]


class RunError(Exception):
    """A run failed for a reason other than its input, such as a full disk."""


class WorkersLostError(RunError):
    """The worker processes exited or are unreachable. Unlike the failure of one fit, this ends the run."""


class UnfamiliarData(UserWarning):
    """The stays to predict differ from the audited ones (serving skew), or some of them get no prediction."""


def join_truncated(names: list[str], max_items: int = 8, separator: str = ", ") -> str:
    """Join the first `max_items` of `names`, followed by the count of the rest."""
    items = names if len(names) <= max_items else [*names[:max_items], f"and {len(names) - max_items} more"]
    return separator.join(items)


def format_spelling_hint(word: str, choices: Iterable[str]) -> str:
    """Return ' Did you mean "..."?' with the closest of `choices` to `word`, or "" if none is close."""
    matches = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f' Did you mean "{matches[0]}"?' if matches else ""


def format_redacted_error(error: BaseException) -> str:
    """Return the cause and the fix for any `error`, without a library's message, which may quote a patient's row."""
    if isinstance(error, InputError | RunError):
        return str(error)
    if is_out_of_memory(error):
        return _OUT_OF_MEMORY_MESSAGE
    if re.search("No space left|quota exceeded|disk is full|disk I/O error", str(error)):  # also DuckDB's and SQLite's
        return DISK_FULL_MESSAGE
    if isinstance(error, OSError) and error.strerror:
        return _describe_os_error(error)
    if type(error).__module__.startswith("sqlalchemy."):  # errors of the study's queries are translated earlier
        return _DAGSTER_STORAGE_MESSAGE
    frames = traceback.extract_tb(error.__traceback__)
    package_frames = [frame for frame in frames if "icu_fairness" in Path(frame.filename).parts]
    location = (
        f" in {Path(package_frames[-1].filename).name}, line {package_frames[-1].lineno}" if package_frames else ""
    )
    return (
        "This is a bug in icu-fairness. Please report it to the maintainers with your version, your command and "
        f"this text, which contains no patient data: {type(error).__name__}{location}."
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` means out of memory. NumPy and Arrow raise MemoryError, but DuckDB does not."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryException"


def _describe_os_error(error: OSError) -> str:
    # Derive the text from `errno`, because a library may have put its own message in `strerror`.
    cause = os.strerror(error.errno or errno.EIO)
    if error.filename:
        return (
            f"{error.filename}: {cause}. Check that path, that this account may read and write there, and that no "
            "other program has it open."
        )
    return f"An operating system call failed: {cause}. Check this machine's disks and limits, and run again."
