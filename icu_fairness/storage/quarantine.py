"""Quarantine invalid rows in store/rejected/, so that an error can refer to them without quoting patient values."""

from collections import Counter

from icu_fairness.errors import DataValidationError, InputError, flatten_errors
from icu_fairness.storage.csv_escaping import to_escaped_csv
from icu_fairness.storage.workspace import Workspace


def write_rejected_rows(error: InputError, workspace: Workspace) -> list[tuple[str | None, str]]:
    """Write the rows of each validation error in `error` to a CSV file.

    Return, for each error, the name of the failed check (or None) and a message that is safe to log.
    """
    failures: list[tuple[str | None, str]] = []
    file_counts: Counter[str] = Counter()
    for cause in flatten_errors(error):
        message = str(cause)
        if isinstance(cause, DataValidationError) and cause.rows is not None:
            file_counts[cause.check_name] += 1
            path = workspace.prepare_path("rejected", f"{cause.check_name}-{file_counts[cause.check_name]}.csv")
            path.write_text(to_escaped_csv(cause.rows), encoding="utf-8")
            message += f"\nThe rows are in {path}."
        failures.append((cause.check_name if isinstance(cause, DataValidationError) else None, message))
    return failures
