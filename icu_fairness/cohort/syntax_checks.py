"""Faults that the syntax tree of cohort.sql shows: too deep a nesting, and a result that changes by itself."""

from icu_fairness.cohort.lineage import SyntaxNode, walk_nodes
from icu_fairness.errors import InputError

MAX_NESTING_DEPTH = 1_000  # DuckDB's own limit
_CLOCK_KEYWORDS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
_CLOCK_FUNCTIONS = _CLOCK_KEYWORDS | {
    "ago",
    "current_localtime",
    "current_localtimestamp",
    "get_current_time",
    "get_current_timestamp",
    "now",
    "pg_conf_load_time",
    "pg_postmaster_start_time",
    "today",
    "transaction_timestamp",
}
_RANDOM_FUNCTIONS = {"gen_random_uuid", "random", "uuid", "uuidv4", "uuidv7"}


def make_nesting_error() -> InputError:
    return InputError(
        f"cohort.sql in study.toml nests deeper than the limit of {MAX_NESTING_DEPTH:,} levels, as a sum of that many "
        "terms does. Group the terms in parentheses, or use list_sum([a, b, c])."
    )


def check_is_deterministic(statement: SyntaxNode) -> None:
    """Raise InputError if `statement` reads the clock or draws random numbers, since its result is cached."""
    cause = "so the same extracts could give another cohort, and a stored one would go stale."
    for node in walk_nodes(statement):
        function, column = node.get("function_name", "").lower(), ".".join(node.get("column_names", [])).lower()
        is_age_until_today = function == "age" and len(node["arguments"]) + bool(node.get("schema")) == 1  # day.age()
        if function in _CLOCK_FUNCTIONS or column in _CLOCK_KEYWORDS or is_age_until_today:
            raise InputError(
                f"cohort.sql in study.toml reads the clock with {function or column}, {cause} Use a date of the data, "
                "as in (select max(day) from stays), or a fixed one, as in date '2025-01-01'."
            )
        if function in _RANDOM_FUNCTIONS or node.get("sample"):
            raise InputError(
                f"cohort.sql in study.toml draws at random with {function or 'sample'}, {cause} Use a hash of an "
                "identifier, as in where md5_number_lower(stay) % 10 = 0."
            )
