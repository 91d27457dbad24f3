"""Parse and run the study's SQL (cohort.sql), and find the tables and columns that its outputs depend on."""

import itertools
import json
import re
import sys
from dataclasses import dataclass

import duckdb

from icu_fairness.cohort.database import open_in_memory_cursor
from icu_fairness.cohort.lineage import (
    Lineage,
    SyntaxNode,
    TableColumn,
    copy_tree,
    find_column_expressions,
    find_ctes,
    find_referenced_columns,
    find_upstream_columns,
    walk_nodes,
)
from icu_fairness.cohort.syntax_checks import MAX_NESTING_DEPTH, check_is_deterministic, make_nesting_error
from icu_fairness.errors import InputError
from icu_fairness.study import Study

LEAD_ROW_COLUMN = "__lead_row"

_PIVOT_LIST_TERMINATORS = ("using", "group", "order", "limit", "union", ")", ";", "")


class CohortQuery:
    """The study's SQL with its syntax tree. The constructor raises InputError unless it is one SELECT statement."""

    def __init__(self, sql: str) -> None:
        self._sql = sql.strip().rstrip(";")
        # The json module recurses three times for each level of an expression.
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 4 * MAX_NESTING_DEPTH))
        try:
            self._tree = json.loads(_call_duckdb_function("json_serialize_sql", _insert_pivot_placeholders(self._sql)))
        except RecursionError:
            raise make_nesting_error() from None
        if "expression depth" in self._tree.get("error_message", ""):
            raise make_nesting_error()
        if self._tree["error"] or len(self._tree["statements"]) != 1:
            cause = self._tree.get("error_message", "it holds several statements, or none")
            raise InputError(
                f"cohort.sql in study.toml must be one SELECT statement, but cannot be parsed as one: {cause}. A name "
                'with a space in it needs double quotes, as in "Stay No".'
            )
        check_is_deterministic(self.statement)

    @property
    def statement(self) -> SyntaxNode:
        return self._tree["statements"][0]["node"]

    def find_lead_table(self, tables: list[str]) -> str | None:
        """Return the one of `tables` that comes first after FROM, or None if a subquery or a CTE comes first."""
        name = self._get_first_source().get("table_name", "").lower()
        if name in find_ctes(self.statement):
            return None
        return next((table for table in tables if table.lower() == name), None)

    def create_cohort(self, database: duckdb.DuckDBPyConnection) -> None:
        """Run the SQL into the table `cohort`. Raise InputError, with no patient value in its message, if it fails."""
        try:
            database.execute(f"create table cohort as {self._sql}").fetchall()
        except (duckdb.BinderException, duckdb.CatalogException, duckdb.PermissionException) as error:
            # These arise before any row is read, so they name only tables and columns.
            cause = str(error).split("\nLINE")[0].strip()
            raise InputError(
                f"cohort.sql in study.toml is not valid for the tables. {cause}{get_pivot_hint(self._sql)}"
            ) from None
        except (duckdb.DataError, duckdb.InvalidInputException, duckdb.NotImplementedException) as error:
            # DuckDB's own message quotes the value.
            column = re.search(r"from source column (\w+)\s*(\n|$)", str(error))
            location = f' in the column "{column[1]}"' if column else ""
            raise InputError(
                f"cohort.sql in study.toml cannot convert or compute with a value{location}. "
                "Use try_cast, or declare the column under its table's numbers or dates."
            ) from None

    def build_traced_sql(self) -> str | None:
        """Return the SQL with LEAD_ROW_COLUMN added, which holds each row's rowid in the lead table.

        Return None if the SQL has LIMIT, DISTINCT, GROUP BY ALL or a PIVOT without a value list, or is too deep.
        """
        source = self._get_first_source()
        has_limit_or_distinct = any(modifier["type"] != "ORDER_MODIFIER" for modifier in self.statement["modifiers"])
        if has_limit_or_distinct or self.statement["aggregate_handling"] != "STANDARD_HANDLING":
            return None
        if _insert_pivot_placeholders(self._sql) != self._sql:  # the tree has placeholders, so it cannot be run
            return None
        tree = copy_tree(self._tree)
        row_id = [source["alias"] or source["table_name"], "rowid"]
        row_id_node = {"class": "COLUMN_REF", "type": "COLUMN_REF", "alias": LEAD_ROW_COLUMN, "column_names": row_id}
        tree["statements"][0]["node"]["select_list"].append(row_id_node)
        try:
            return _call_duckdb_function("json_deserialize_sql", json.dumps(tree))
        except duckdb.SerializationException:
            return None

    def _get_first_source(self) -> SyntaxNode:
        source = self.statement.get("from_table", {})
        while source.get("type") == "JOIN":
            source = source["left"]
        return source


def _call_duckdb_function(function: str, text: str) -> str:
    # The syntax tree can depend on a connection's settings, so use one with the defaults.
    with open_in_memory_cursor() as database:
        return database.execute(f"select {function}(?)", [text]).fetchall()[0][0]


@dataclass
class _PivotScanState:
    """The scanner's state within one level of parentheses."""

    expects_on_keyword: bool = False
    in_column_list: bool = False
    column_has_values: bool = False


def get_pivot_hint(sql: str) -> str:
    """Return a hint with a leading space if `sql` has a PIVOT without a value list, and otherwise ""."""
    if _insert_pivot_placeholders(sql) == sql:
        return ""
    return " A PIVOT has columns only for the values that occur: list them all, as in ON test IN ('urea', 'lactate')."


def _insert_pivot_placeholders(sql: str) -> str:
    """Add `IN ('')` to each PIVOT column without a value list, for which DuckDB would give no syntax tree.

    The result refers to the same tables and columns as `sql`. It is only for parsing, and must not be run.
    """
    text = sql.encode()  # token offsets are in bytes
    starts = [start for start, _ in duckdb.tokenize(sql)]
    levels, insertions = [_PivotScanState()], []
    for start in [*starts, len(text)]:
        token = re.match(rb"\w+|.?", text[start : start + 20], re.DOTALL)
        word, level = token[0].decode("latin-1").lower() if token else "", levels[-1]
        if level.in_column_list and word in (",", *_PIVOT_LIST_TERMINATORS):
            if not level.column_has_values:
                insertions.append(start)
            level.in_column_list, level.column_has_values = word == ",", False
        if word in ("pivot", "pivot_wider"):
            level.expects_on_keyword = True
        elif word == "join":  # the next ON is the join's
            level.expects_on_keyword = False
        elif word == "on" and level.expects_on_keyword:
            levels[-1] = _PivotScanState(in_column_list=True)
        elif word == "in" and level.in_column_list:
            level.column_has_values = True
        elif word == "(":
            levels.append(_PivotScanState())
        elif word == ")" and len(levels) > 1:
            levels.pop()
    pieces = [text[start:end].decode() for start, end in itertools.pairwise([0, *insertions, len(text)])]
    return "\nIN ('') ".join(pieces)


@dataclass(frozen=True)
class QueryDependencies:
    columns: set[str]
    tables: list[str]


def find_query_dependencies(
    outputs: set[str], columns_by_table: dict[str, list[str]], study: Study
) -> QueryDependencies:
    """Return the columns and tables that the study's SQL needs to compute `outputs`.

    A table that supplies only its join columns is not needed, unless it is the lead table or links two other tables.
    """
    query = CohortQuery(study.sql)
    upstream_columns = find_upstream_columns(outputs, query.statement)
    lead_table = query.find_lead_table(list(columns_by_table))
    joins = Lineage(query.statement, columns_by_table).find_joins()

    # An expression such as "icu.stay is not null" or "count(*)" needs a table, though it uses only its join columns.
    expressions = find_column_expressions(upstream_columns, query.statement)
    expression_inputs = find_referenced_columns(expressions)
    counts_rows = any(_is_count_or_subquery(node) for node in walk_nodes(expressions))

    def is_needed(table: str) -> bool:
        join_columns = {side for join in joins if table in (join.left.table, join.right.table) for side in join}
        used_columns = upstream_columns.intersection(columns_by_table[table])
        supplies_values = any(
            TableColumn(table, name) not in join_columns or name in expression_inputs for name in used_columns
        )
        joined_tables = {side.table for side in join_columns} - {table}
        return counts_rows or supplies_values or len(joined_tables) > 1

    tables = [table for table in columns_by_table if lead_table in (None, table) or is_needed(table)]
    return QueryDependencies(upstream_columns, tables)


def _is_count_or_subquery(node: SyntaxNode) -> bool:
    return node.get("class") == "SUBQUERY" or node.get("function_name") in ("count", "count_star")
