"""The mapping from warning codes to Dagster asset checks, and the warnings that are not part of a result."""

import time

from icu_fairness.pipeline.staleness import StudyState
from icu_fairness.types.messages import Code, Message, make_message

ON_TIME_CHECK, _PLAUSIBILITY_CHECK = "extracts_on_time", "values_plausible"
# By check name: its description, and the warning codes that fail it.
_CHECKS = {
    "files_all_read": (
        "Every file under extracts/ belongs to a table, and every extract is complete.",
        [Code.FILE_UNMATCHED, Code.FORMAT_UNREADABLE, Code.OTHER_FILES_UNMATCHED, Code.EXTRACT_INCOMPLETE],
    ),
    "row_count_steady": (
        "Each extract has between half and twice the usual number of rows, and no month is missing.",
        [Code.FAR_FEWER_ROWS, Code.FAR_MORE_ROWS, Code.MONTHS_LACKING],
    ),
    "join_rate_steady": (
        "The share of each extract's rows that reach the cohort is within 20 points of the usual one.",
        [Code.JOIN_RATE_MOVED],
    ),
    "missing_share_steady": (
        "In each extract, each column's share of empty cells is within 20 points of the usual one.",
        [Code.EMPTY_SHARE_MOVED],
    ),
    "death_rate_steady": (
        "In each extract, the rate of the outcome is between half and twice the usual one.",
        [Code.DEATH_RATE_MOVED],
    ),
    "values_steady": (
        "No column's median, or mix of values, is far from the usual one in any extract.",
        [Code.VALUES_MOVED, Code.MIX_MOVED],
    ),
    _PLAUSIBILITY_CHECK: (
        "No value, date or score is implausible, and no suspected fault is overridden by [accept].",
        [],
    ),
    ON_TIME_CHECK: ("The newest extract is not older than schedule.overdue_days.", [Code.EXTRACTS_OVERDUE]),
}
WARNING_CHECK_DESCRIPTIONS = {name: description for name, (description, _) in _CHECKS.items()}
_SECONDS_PER_DAY = 86_400


def group_warnings_by_check(warnings: list[Message]) -> dict[str, list[Message]]:
    """Return `warnings` by check name. A code that no check lists belongs to `values_plausible`."""
    check_by_code = {code: name for name, (_, codes) in _CHECKS.items() for code in codes}
    return {
        name: [warning for warning in warnings if check_by_code.get(warning.code, _PLAUSIBILITY_CHECK) == name]
        for name in _CHECKS
    }


def detect_overdue_extracts(state: StudyState) -> list[Message]:
    """Warn if the newest extract is older than `schedule.overdue_days`.

    This depends on the clock, so it is never stored in a result.
    """
    overdue_days = state.study.schedule.overdue_days
    modification_times = [
        file.modification_time
        for file in state.deliveries.files
        if file.extract or file.table in state.study.query_tables
    ]
    if modification_times and time.time() - max(modification_times) > overdue_days * _SECONDS_PER_DAY:
        return [make_message(Code.EXTRACTS_OVERDUE, days=overdue_days)]
    return []


def list_terminal_only_warnings(state: StudyState) -> list[Message]:
    """Return the warnings that a report omits: the names of unmatched files, and overdue extracts."""
    other_files = state.deliveries.other_files
    return [
        *([make_message(Code.OTHER_FILES_NAMED, files=other_files)] if other_files else []),
        *detect_overdue_extracts(state),
    ]
