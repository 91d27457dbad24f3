"""Translate a database driver's error to a redacted one. The original may contain a password or a patient's value."""

import re
from typing import Any

from icu_fairness.errors import InputError, RunError, join_truncated

CausePatterns = dict[str, tuple[str | None, str | None]]
REPORT_UNCHANGED_NOTE = "The last report is unchanged."
# Each cause has a pattern for the error's code: an SQLSTATE, or else the vendor's own. The second pattern is for the
# message, and is used only where there is no code, as in libpq's connection errors and most of SQLite's.
_CONNECTION_CAUSES: CausePatterns = {
    "does not exist, or this account has no access to it. Check the database's name in the URL.": (
        r"3D000|MySQL (1044|1049)|SQL Server 4060|ORA-(12505|12514)|DPY-600[13]",
        r"database .* does not exist",
    ),
    "refused the login. Check the user and the password, whose special characters must be percent-encoded.": (
        r"28...|MySQL (1045|1130|1698)|SQL Server 18456|ORA-(01017|01045|28000|28001)",
        r"password|authentic|role .* does not exist|pg_hba",
    ),
    "needs Oracle's client libraries. Install them, and add thick_mode=true to the URL.": (
        r"DPY-30(01|10|15)|DPI-1047",
        None,
    ),
}
_UNREACHABLE_CAUSE = "cannot be reached. Check that the server runs, its certificate, and the URL's host and options."
_QUERY_CAUSES: CausePatterns = {
    "it tried to write in a read-only transaction": (r"25006|MySQL 1792|ORA-01456|SQLITE_READONLY\w*", None),
    "this account has no read permission on an object that it references": (
        r"42501|MySQL (1044|1142|1143|1370)|SQL Server (229|230|916)|ORA-(01031|41900)",
        None,
    ),
    "the database does not allow snapshot isolation; allow it, or add isolation_level=read+committed to the URL": (
        r"SQL Server 395[12]",
        None,
    ),
    "it references an object that does not exist": (
        r"42(P01|703|883|704|S02|S22)|3F000|MySQL (1049|1054|1146|1305)|SQL Server (195|207|208|4104)|ORA-009(04|42)",
        r"no such",
    ),
    "the database does not accept its syntax": (
        r"42...|MySQL 1064|SQL Server (102|156)|ORA-009\d\d",
        r"syntax error",
    ),
    "it returned a date outside the years 1 to 9999, such as infinity; use nullif": (None, r"too (large|small)"),
    "a type conversion or a calculation failed on a value": (
        r"22...|MySQL (1292|1365|1690)|SQL Server (241|245|8114|8115|8134)|ORA-0(1476|1722|18\d\d)",
        r"out of range|overflow",
    ),
}


def make_connection_error(url_variable: str, error: Exception) -> RunError:
    cause = _find_cause(error, _CONNECTION_CAUSES) or _UNREACHABLE_CAUSE
    code_sentence = f" Its error code is {code}." if (code := _get_error_code(error)) else ""
    return RunError(f"The database of {url_variable} {cause}{code_sentence} {REPORT_UNCHANGED_NOTE}")


def make_query_error(table_name: str, identifiers: set[str], error: Exception) -> InputError | RunError:
    """Return InputError if the cause is recognized as a mistake in the query, else RunError.

    Of the driver's message, only words in `identifiers` are quoted. They come from the query, so they are no patient
    data.
    """
    driver_message, subject = _get_driver_message(error), f"The query of [tables.{table_name}] in study.toml"
    if getattr(error, "connection_invalidated", False):
        return RunError(
            f"{subject} lost its connection. Check that the server runs, and run again. {REPORT_UNCHANGED_NOTE}"
        )
    code = _get_error_code(error)
    error_name = f"error {code}" if code else type(_get_driver_error(error)).__name__
    advice = "The database's own message is not shown, since it may quote a patient: run the query in your SQL tool."
    if (cause := _find_cause(error, _QUERY_CAUSES)) is None:
        return RunError(f"{subject} failed with {error_name}. {advice} {REPORT_UNCHANGED_NOTE}")
    quoted_text = " ".join(
        re.findall(r"""["'`].*?["'`]|no such \w+: .*|(?:table|relation|function|column) [\w.]+""", driver_message)
    )
    mentioned_identifiers = sorted(identifiers.intersection(re.findall(r"\w+", quoted_text.lower())))
    identifier_suffix = f" ({join_truncated(mentioned_identifiers)})" if mentioned_identifiers else ""
    return InputError(f"{subject} failed with {error_name}: {cause}{identifier_suffix}. {advice}")


def make_timeout_error(table_name: str, timeout_seconds: float) -> RunError:
    return RunError(
        f"The query of [tables.{table_name}] in study.toml did not finish within {timeout_seconds:g} seconds. "
        f"Make it faster, or raise query_timeout_seconds under [schedule]. {REPORT_UNCHANGED_NOTE}"
    )


def _find_cause(error: Exception, causes: CausePatterns) -> str | None:
    code, message = _get_error_code(error), _get_driver_message(error)
    for cause, (code_pattern, message_pattern) in causes.items():
        if code and code_pattern and re.fullmatch(code_pattern, code):
            return cause
        if not code and message_pattern and re.search(message_pattern, message, re.IGNORECASE):
            return cause
    return None


def _get_driver_error(error: Exception) -> Any:
    return getattr(error, "orig", None) or error


def _get_error_code(error: Exception) -> str | None:
    """Return the code from the driver's own field. Its message may quote a value that looks like a code."""
    error = _get_driver_error(error)
    first_argument = next(iter(error.args), None)
    if (name := getattr(error, "sqlite_errorname", None)) is not None:
        return None if name == "SQLITE_ERROR" else str(name)
    if isinstance(first_argument, int) and not isinstance(error, OSError):  # PyMySQL and mysqlclient
        return f"MySQL {first_argument}"
    if isinstance(first_argument, str) and re.fullmatch(r"[0-9A-Z]{5}", first_argument):  # pyodbc
        # These two SQLSTATEs stand for many errors, and quote no cell. Each record ends with the server's own number.
        numbers = re.findall(r"\(([1-9]\d{2,4})\)(?: \(SQL\w+\)|;|$)", str(error.args[-1]))
        is_generic = numbers and first_argument in ("42000", "28000")
        return f"SQL Server {min(numbers, key=int)}" if is_generic else first_argument
    codes = getattr(error, "sqlstate", None), getattr(error, "pgcode", None), getattr(first_argument, "full_code", None)
    return next(filter(None, codes), None)


def _get_driver_message(error: Exception) -> str:
    """Return the first line of the driver's message. The other lines, and SQLAlchemy's suffix, repeat the query."""
    return " ".join(map(str, _get_driver_error(error).args)).partition("\n")[0]
