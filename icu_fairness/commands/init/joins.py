"""Draft cohort.sql: choose the base table, whose rows are the stays, and the joins that cannot duplicate them."""

from dataclasses import dataclass, field, replace

import pandas as pd

from icu_fairness.cohort.database import quote_identifier_if_needed
from icu_fairness.commands.init.column_profile import ColumnProfile
from icu_fairness.commands.init.name_patterns import NamePattern, is_outcome_name
from icu_fairness.commands.init.tables import TableDraft
from icu_fairness.types.sql import quote_identifier


@dataclass(frozen=True, repr=False)
class JoinPlan:
    base_table: TableDraft
    join_keys: dict[str, str]  # by joined table: the join column
    unjoined_tables: dict[str, str | None]  # by table: a shared key that is not unique in it, or None if it shares none
    tables_by_column: dict[str, TableDraft]  # by cohort column: the first table that has it
    repeat_markers: dict[str, str] = field(default_factory=dict)  # by table: see `PrimaryRows.repeat_marker`

    def get_column(self, name: str) -> ColumnProfile:
        return self.tables_by_column[name].columns[name]

    def select_columns(self, names: list[str]) -> pd.DataFrame:
        """Return the columns `names` as text, joined to one row per row of the base table."""

        def join_column(name: str, table: TableDraft) -> pd.Series:
            if table is self.base_table or name == self.join_keys[table.name]:
                return table.rows[name]
            join_key = self.join_keys[table.name]
            values_by_key = table.rows.drop_duplicates(join_key, keep="last").set_index(join_key)[name]
            return join_column(join_key, self.tables_by_column[join_key]).map(values_by_key)

        return pd.DataFrame({name: join_column(name, self.tables_by_column[name]) for name in names})

    def render_sql(self, tables: list[TableDraft], computed_columns: dict[str, str]) -> str | None:
        """Render cohort.sql, or return None if the study needs none. `computed_columns` maps names to expressions."""
        if len(tables) == 1 and not computed_columns and not self.repeat_markers:
            return None
        select_items = []
        for table in [self.base_table, *(table for table in tables if table.name in self.join_keys)]:
            excluded_names = [
                name for name in table.rows if self.tables_by_column[name] is not table or name in computed_columns
            ]
            if len(excluded_names) < len(table.columns):
                excluded_list = ", ".join(map(quote_identifier_if_needed, excluded_names))
                exclude_clause = f" exclude ({excluded_list})" if excluded_names else ""
                select_items.append(f"{quote_identifier_if_needed(table.name)}.*{exclude_clause}")
        select_items += [
            f"{expression} as {quote_identifier_if_needed(name)}" for name, expression in computed_columns.items()
        ]
        lines = [
            "select " + ",\n       ".join(select_items),
            f"from {quote_identifier_if_needed(self.base_table.name)}",
        ]
        for name, join_key in self.join_keys.items():
            conditions = [
                f"{_format_qualified_name(name, join_key)} = {self.get_qualified_name(join_key)}",
                *self._build_repeat_filter(name),
            ]
            lines.append(f"left join {quote_identifier_if_needed(name)} on {' and '.join(conditions)}")
        for condition in self._build_repeat_filter(self.base_table.name):
            lines.append(f"where {condition}  -- the other rows are repeated forms, and not stays")
        for name, shared_key in self.unjoined_tables.items():
            reason = (
                f"has several rows per {quote_identifier(shared_key)}: filter or aggregate it"
                if shared_key
                else "shares no key"
            )
            lines.append(f"-- Not joined: {name} {reason}.")
            if not shared_key:
                lines += self._render_join_suggestion(next(table for table in tables if table.name == name))
        return "\n".join(lines)

    def _render_join_suggestion(self, table: TableDraft) -> list[str]:
        table_key = _format_qualified_name(table.name, table.key or "its_key")
        base_key = _format_qualified_name(self.base_table.name, self.base_table.key or "its_key")
        return [
            "-- If it has the key under another name, select its columns above, and add a line such as:",
            f"-- left join {quote_identifier_if_needed(table.name)} on {table_key} = {base_key}",
        ]

    def _build_repeat_filter(self, table: str) -> list[str]:
        if table not in self.repeat_markers:
            return []
        return [f"{_format_qualified_name(table, self.repeat_markers[table])} is null"]

    def get_qualified_name(self, column: str) -> str:
        return _format_qualified_name(self.tables_by_column[column].name, column)


def _format_qualified_name(table: str, column: str) -> str:
    return f"{quote_identifier_if_needed(table)}.{quote_identifier_if_needed(column)}"


def choose_join_plan(tables: list[TableDraft], repeat_markers: dict[str, str]) -> JoinPlan:
    """Try each of `tables` as the base table, and return the plan that ranks highest."""
    plans = (_build_join_plan(base_table, tables) for base_table in tables)
    return replace(max(plans, key=_rank_join_plan), repeat_markers=repeat_markers)


def _rank_join_plan(join: JoinPlan) -> tuple[bool, bool, int, bool, bool, int]:
    """Return a sort key that is higher the more likely the base table is to have one row per stay."""
    table = join.base_table
    # A table that repeats another table's stay key holds details of stays, such as measurements.
    is_detail_table = any(
        NamePattern.STAY.matches_name(join_key) and join_key in table.rows and not table.is_unique(join_key)
        for join_key in join.join_keys.values()
    )
    is_death_table = NamePattern.DEATH.matches_name(table.name)
    has_outcome = any(map(is_outcome_name, table.rows))
    has_stay_key = NamePattern.STAY.matches_name(table.key or "")
    return not is_detail_table, not is_death_table, len(join.join_keys), has_outcome, has_stay_key, len(table.rows)


def _build_join_plan(base_table: TableDraft, tables: list[TableDraft]) -> JoinPlan:
    join_keys, tables_by_column = {}, dict.fromkeys(base_table.rows, base_table)
    remaining_tables = [table for table in tables if table is not base_table]
    while next_join := _find_next_join(remaining_tables, tables_by_column):
        table, join_key = next_join
        join_keys[table.name] = join_key
        tables_by_column |= {name: table for name in table.rows if name not in tables_by_column}
        remaining_tables = [other for other in remaining_tables if other is not table]
    unjoined_tables = {
        table.name: next(iter(_find_shared_keys(table, tables_by_column)), None) for table in remaining_tables
    }
    return JoinPlan(base_table, join_keys, unjoined_tables, tables_by_column)


def _find_next_join(
    unjoined_tables: list[TableDraft], tables_by_column: dict[str, TableDraft]
) -> tuple[TableDraft, str] | None:
    """Return a table that can be joined without duplicating stays, with its join key; None if there is none."""
    for table in unjoined_tables:
        for column in _find_shared_keys(table, tables_by_column):
            if table.is_unique(column):
                return table, column
    return None


def _find_shared_keys(table: TableDraft, tables_by_column: dict[str, TableDraft]) -> list[str]:
    """Return the identifiers of `table` that share a name and a value with a joined column, stay IDs first."""
    names = [
        name
        for name, column in table.columns.items()
        if name in tables_by_column
        and (column.is_join_key or column.kind == "identifier" or NamePattern.CODE.matches_name(name))
        and (NamePattern.PATIENT.matches_name(name) or not NamePattern.PERSONAL.matches_name(name))
        and column.distinct_values.isin(tables_by_column[name].columns[name].distinct_values).any()
    ]
    return sorted(
        names, key=lambda name: (NamePattern.CATEGORY_CODE.matches_name(name), not NamePattern.STAY.matches_name(name))
    )
