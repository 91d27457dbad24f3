"""Normalize identifiers that a spreadsheet or pandas wrote as floats, and detect those that have lost digits."""

from collections.abc import Iterable, Iterator

from icu_fairness.cohort.lineage import Join, TableColumn
from icu_fairness.cohort.staging import StagingTable
from icu_fairness.cohort.validation.blocking_issues import IDENTIFIERS_SOUND, BlockingIssue
from icu_fairness.types.sql import quote_identifier

LinkedColumns = list[TableColumn]  # columns that hold the same identifiers

_FLOAT_INTEGER_PATTERN = r"(-?\d+)[.,]0+"
_FRACTIONAL_NUMBER_PATTERN = r"-?\d+[.,]\d*[1-9]\d*"
_SCIENTIFIC_NOTATION_PATTERN = r"\d([.,]\d+)?[eE]\+\d+"
_UUID_DIGITS = 32
_UUID_DIGITS_SQL = "replace(lower(translate(cell, '{}-', '')), '0x', '')"
_MAX_EXACT_FLOAT = 2**53
_HAS_DECIMAL_MARK_SQL = "contains(cell, '.') or contains(cell, ',')"  # a cheap filter before the regular expressions
_EXPORT_AS_TEXT_HINT = "Export the column as text, and do not save the file from a spreadsheet."


def group_linked_columns(identifiers: Iterable[TableColumn], joins: list[Join]) -> list[LinkedColumns]:
    """Partition `identifiers` and the columns of `joins` into sets of columns that joins connect."""
    components: list[LinkedColumns] = []
    for columns in [*map(list, joins), *([column] for column in identifiers)]:
        overlapping = [component for component in components if set(component) & set(columns)]
        merged = list(dict.fromkeys(column for component in [*overlapping, columns] for column in component))
        components = [*(component for component in components if component not in overlapping), merged]
    return components


def normalize_identifiers(
    linked_columns: LinkedColumns, staging_tables: dict[str, StagingTable]
) -> list[BlockingIssue]:
    """Rewrite 4.0 as 4 in the staged tables. Return an issue for lost digits, and for a UUID in two spellings."""
    issues = list(_detect_inexact_floats(linked_columns, staging_tables))
    linked_columns = [
        linked for linked in linked_columns if staging_tables[linked.table].column_types[linked.column] == "VARCHAR"
    ]
    if not linked_columns:
        return issues
    database = staging_tables[linked_columns[0].table].database
    cells_sql = " union all ".join(
        f"select {quote_identifier(column)} as cell, {index} as column_index, __extract "
        f"from {staging_tables[table].staged_table_sql}"
        for index, (table, column) in enumerate(linked_columns)
    )
    # One scan rules out every case below for most identifiers.
    suspect_sql = (
        f"{_HAS_DECIMAL_MARK_SQL} or starts_with(cell, '0') or contains(cell, '+') or strlen(cell) >= {_UUID_DIGITS}"
    )
    if not database.execute(f"select 1 from ({cells_sql}) where {suspect_sql} limit 1").fetchall():
        return issues
    aggregates_sql = ", ".join(
        f"bool_or(regexp_full_match(cell, '{pattern}'))"
        for pattern in (_FLOAT_INTEGER_PATTERN, _FRACTIONAL_NUMBER_PATTERN)
    )
    ((has_floats, has_fractions),) = database.execute(
        f"select {aggregates_sql} from ({cells_sql}) where {_HAS_DECIMAL_MARK_SQL}"
    ).fetchall()
    # Among codes such as 250.01, the zeros of 250.00 are part of the code.
    for table, column in linked_columns if has_floats and not has_fractions else []:
        name = quote_identifier(column)
        database.execute(
            f"update {staging_tables[table].staged_table_sql} "
            f"set {name} = regexp_replace({name}, '^{_FLOAT_INTEGER_PATTERN}$', '\\1') "
            f"where regexp_full_match({name}, '{_FLOAT_INTEGER_PATTERN}')"
        ).fetchall()
    return [*issues, *_detect_altered_identifiers(cells_sql, linked_columns, staging_tables)]


def _detect_inexact_floats(
    linked_columns: LinkedColumns, staging_tables: dict[str, StagingTable]
) -> Iterator[BlockingIssue]:
    """Yield an issue for each column that is a float, or was printed from one, with more digits than a float has."""
    for column in linked_columns:
        table, name = staging_tables[column.table], quote_identifier(column.column)
        condition = {
            "DOUBLE": f"abs({name}) > {_MAX_EXACT_FLOAT}",
            "VARCHAR": f"ends_with({name}, '.0') and try_cast({name} as double) > {_MAX_EXACT_FLOAT}",
        }.get(table.column_types[column.column], "false")
        query = f"select __extract from {table.staged_table_sql} where {condition} order by 1 limit 1"
        for (file_index,) in table.database.execute(query).fetchall():
            yield BlockingIssue(
                IDENTIFIERS_SOUND,
                f"rounded identifiers: {column}",
                f'{table.files[file_index].name}, column "{column.column}" has identifiers that were rounded, since '
                f"they are too long for a float. Do not list it in numbers. {_EXPORT_AS_TEXT_HINT}",
            )


def _detect_altered_identifiers(
    cells_sql: str, linked_columns: LinkedColumns, staging_tables: dict[str, StagingTable]
) -> Iterator[BlockingIssue]:
    def find_first_location(query: str) -> tuple[TableColumn, str] | None:
        matches = staging_tables[linked_columns[0].table].database.execute(f"{query} order by all limit 1").fetchall()
        for column_index, file_index in matches:
            column = linked_columns[column_index]
            file = staging_tables[column.table].files[file_index]
            return column, f'{file.name}, column "{column.column}"'
        return None

    zero_padded_sql = (
        f"select distinct cell from ({cells_sql}) "
        "where starts_with(cell, '0') and regexp_full_match(cell, '0+[1-9]\\d*')"
    )
    lost_zeros = find_first_location(
        f"select column_index, __extract from ({cells_sql}) short semi join ({zero_padded_sql}) long "
        "on ltrim(short.cell, '0') = ltrim(long.cell, '0') and length(short.cell) < length(long.cell)"
    )
    if lost_zeros:
        column, location = lost_zeros
        yield BlockingIssue(
            IDENTIFIERS_SOUND,
            f"lost zeros: {column}",
            f"{location} has identifiers that other rows have with more leading zeros, so they would count as "
            f"different ones. {_EXPORT_AS_TEXT_HINT}",
        )
    if respelled := find_first_location(
        f"select max(column_index), arg_max(__extract, (column_index, __extract)) from ({cells_sql}) "
        f"where strlen(cell) >= {_UUID_DIGITS} and regexp_full_match({_UUID_DIGITS_SQL}, '[0-9a-f]+') "
        f"group by {_UUID_DIGITS_SQL} having min(cell) != max(cell)"
    ):
        column, location = respelled
        yield BlockingIssue(
            IDENTIFIERS_SOUND,
            f"letter case: {column}",
            f"{location} has UUIDs that other rows have in another letter case, or with other punctuation, so they "
            "would count as different ones. Export them in one spelling.",
        )
    if rounded := find_first_location(
        f"select column_index, __extract from ({cells_sql}) where contains(cell, '+') "
        f"and regexp_full_match(cell, '{_SCIENTIFIC_NOTATION_PATTERN}')"
    ):
        column, location = rounded
        yield BlockingIssue(
            IDENTIFIERS_SOUND,
            f"rounded identifiers: {column}",
            f"{location} has identifiers that were rounded and written with an exponent, as in 1.23E+11. "
            f"{_EXPORT_AS_TEXT_HINT}",
        )
