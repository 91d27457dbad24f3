"""Checks that cohort.sql compares values as what they are: numbers and times not as text, and times in one zone."""

from collections.abc import Iterator

from icu_fairness.cohort.comparisons import Sources
from icu_fairness.cohort.staging import StagingTable
from icu_fairness.cohort.validation.blocking_issues import IDENTIFIERS_SOUND, BlockingIssue
from icu_fairness.errors import InputError
from icu_fairness.study import Study
from icu_fairness.types.sql import quote_identifier

_MIN_PARSED_SHARE = 0.9  # the other cells may be placeholders, such as NULL
_YEAR_LAST_FORMATS = [f"%d{mark}%m{mark}%Y" for mark in "/.-"] + ["%m/%d/%Y"]
# By the table's key that would declare the column: the SQL that gives a cell's value.
_PARSERS = {
    "numbers": "try_cast(replace(cell, ',', '.') as double)",
    "dates": (
        "coalesce(try_cast(cell as timestamptz), "
        f"try_strptime(split_part(cell, ' ', 1), {_YEAR_LAST_FORMATS})::timestamptz)"
    ),
}


def detect_text_ordering(
    column_sets: list[Sources], staging_tables: dict[str, StagingTable]
) -> Iterator[BlockingIssue]:
    """Yield an issue for each of the ordered `column_sets` that is text, if its numbers or dates have another order."""
    for columns in map(sorted, column_sets):
        if any(staging_tables[table].column_types[column] != "VARCHAR" for table, column in columns):
            continue
        source, table = columns[0], staging_tables[columns[0].table]
        cells_sql = " union ".join(
            f"select distinct {quote_identifier(column)} as cell from {staging_tables[name].staged_table_sql}"
            for name, column in columns
        )
        if type_key := next(
            (key for key, parser in _PARSERS.items() if _is_misordered(table, cells_sql, parser)), None
        ):
            yield BlockingIssue(
                IDENTIFIERS_SOUND,
                f"text order: {source}",
                f'cohort.sql sorts or compares the column "{source.column}" of {table.files[-1].name} as text, which '
                f"gives another order than its {type_key} have. List it in {type_key} under [tables.{source.table}] "
                "in study.toml, or cast it in cohort.sql.",
            )


def _is_misordered(table: StagingTable, cells_sql: str, parser_sql: str) -> bool:
    ((is_misordered,),) = table.database.execute(
        f"""select count(value) >= {_MIN_PARSED_SHARE} * count(cell) - 1 and bool_or(value < previous) from (
                select cell, {parser_sql} as value, lag({parser_sql} ignore nulls) over (order by cell) as previous
                from ({cells_sql}))"""
    ).fetchall()
    return bool(is_misordered)


def check_time_zone_is_stated(staging_tables: dict[str, StagingTable], used_columns: set[str], study: Study) -> None:
    """Raise InputError if the study uses both instants and local times, and does not say the zone of the latter."""

    def find_location(is_instant: bool) -> str | None:
        matches = (table.find_timestamp_column(used_columns, is_instant) for table in staging_tables.values())
        return next((f'"{column}" of {file.name}' for file, column in filter(None, matches)), None)

    if not study.schedule.timezone and (instants := find_location(True)) and (local_times := find_location(False)):
        raise InputError(
            f"The column {instants} has UTC offsets, and {local_times} has none. Say which zone the latter is in "
            'under [schedule] in study.toml, as in timezone = "America/Sao_Paulo".'
        )
