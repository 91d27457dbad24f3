"""Column lineage and joins of the study's SQL, read from DuckDB's syntax tree."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

SyntaxNode = dict[str, Any]


class TableColumn(NamedTuple):
    table: str
    column: str

    def __str__(self) -> str:
        return f"{self.table}.{self.column}"


class Join(NamedTuple):
    """Two columns of different tables that the SQL requires to be equal."""

    left: TableColumn
    right: TableColumn


def walk_nodes(tree: Any) -> Iterator[SyntaxNode]:
    """Yield each node before its children. It does not recurse, since a long sum is a deep tree."""
    stack = [tree] if isinstance(tree, dict) else list_child_nodes({"": tree})[::-1]
    while stack:
        node = stack.pop()
        yield node
        stack += list_child_nodes(node)[::-1]


def list_child_nodes(node: SyntaxNode) -> list[SyntaxNode]:
    def iter_nodes(values: Iterable[Any]) -> Iterator[SyntaxNode]:
        for value in values:
            if isinstance(value, list):
                yield from iter_nodes(value)
            elif isinstance(value, dict):
                yield value

    return list(iter_nodes(node.values()))


def copy_tree(tree: SyntaxNode) -> SyntaxNode:
    return json.loads(json.dumps(tree))  # `deepcopy` recurses twice as deep


def find_referenced_columns(tree: Any) -> set[str]:
    """Return the lower-case name of every column that `tree` refers to, including those in USING."""
    using_columns = {name.lower() for node in walk_nodes(tree) for name in node.get("using_columns", [])}
    return using_columns | {_get_column_name(node) for node in walk_nodes(tree) if _is_column_reference(node)}


def find_upstream_columns(outputs: set[str], statement: SyntaxNode) -> set[str]:
    """Return `outputs`, the columns that they are computed from, and those that filter, join or group the rows."""
    if any(node.get("type") == "SET_OPERATION_NODE" for node in walk_nodes(statement)):  # it matches by position
        return outputs | find_referenced_columns(statement)
    expressions: list[tuple[str, SyntaxNode]] = []
    columns = outputs | find_referenced_columns(_strip_named_outputs(statement, expressions))
    while True:
        inputs = find_referenced_columns([expression for name, expression in expressions if name in columns])
        if inputs <= columns:
            return columns
        columns |= inputs


def find_column_expressions(columns: set[str], statement: SyntaxNode) -> list[SyntaxNode]:
    """Return the expressions that compute `columns`, at any depth of `statement`, except plain column references."""
    nodes = list(walk_nodes(statement))
    expressions = [(_get_output_name(item), item) for node in nodes for item in node.get("select_list", [])]
    expressions += [(entry["key"].lower(), entry["value"]) for node in nodes for entry in node.get("replace_list", [])]
    return [expression for name, expression in expressions if name in columns and not _is_column_reference(expression)]


def _strip_named_outputs(statement: SyntaxNode, removed: list[tuple[str, SyntaxNode]]) -> SyntaxNode:
    """Copy `statement` without the expressions that only define a named output, and append those to `removed`."""
    statement = copy_tree(statement)
    for node in walk_nodes(statement):
        if "select_list" in node and not _is_grouped(node):
            removed += [(_get_output_name(item), item) for item in node["select_list"] if _get_output_name(item)]
            node["select_list"] = [item for item in node["select_list"] if not _get_output_name(item)]
        removed += [(entry["key"].lower(), entry["value"]) for entry in node.pop("replace_list", [])]
    return statement


def _is_grouped(select: SyntaxNode) -> bool:
    is_distinct = any(modifier["type"] == "DISTINCT_MODIFIER" for modifier in select["modifiers"])
    return is_distinct or select["aggregate_handling"] != "STANDARD_HANDLING"


@dataclass(frozen=True)
class Lineage:
    """Traces a column of the SQL to the table column that it copies unchanged."""

    statement: SyntaxNode
    columns_by_table: dict[str, list[str]]

    def trace_column(self, column: str) -> TableColumn | None:
        """Return the source of the result's `column`, or None if it is computed or cannot be traced."""
        return self._trace_in_select(self.statement, column, frozenset())

    def find_joins(self) -> list[Join]:
        """Return the equalities between two tables' columns in ON, USING, NATURAL and WHERE clauses."""
        selects = [node for node in walk_nodes(self.statement) if node.get("type") == "SELECT_NODE"]
        pairs = [pair for select in selects for pair in self._iter_equated_columns(select)]
        joins = [Join(left, right) for left, right in pairs if left and right and left.table != right.table]
        return list(dict.fromkeys(joins))

    @cached_property
    def _ctes(self) -> dict[str, SyntaxNode]:
        return find_ctes(self.statement)

    def _iter_equated_columns(self, select: SyntaxNode) -> Iterator[tuple[TableColumn | None, TableColumn | None]]:
        source, conditions = select["from_table"], [select["where_clause"]]
        all_columns = [column for columns in self.columns_by_table.values() for column in columns]
        for join in _iter_join_nodes(source):
            if join["join_type"] != "ANTI":  # an anti join is expected to match few rows
                conditions.append(join["condition"])
                # The last column of an ASOF join is compared by size.
                using_columns = join["using_columns"][: -1 if join["ref_type"] == "ASOF" else None]
                for column in all_columns if join["ref_type"] == "NATURAL" else using_columns:
                    left, right = (self._trace_in_source(join[side], column.lower()) for side in ("left", "right"))
                    yield left, right
        for equality in _iter_equalities(conditions):
            yield self._trace_reference(equality["left"], source), self._trace_reference(equality["right"], source)

    def _trace_in_select(self, select: SyntaxNode, column: str, active_ctes: frozenset[str]) -> TableColumn | None:
        for item in select.get("select_list", []):
            if _get_output_name(item) == column:
                return self._trace_reference(item, select["from_table"], active_ctes)
            if item["class"] == "STAR" and column not in map(str.lower, item["exclude_list"]):
                if any(entry["key"].lower() == column for entry in item["replace_list"]):
                    return None
                if origin := self._trace_in_source(select["from_table"], column, active_ctes, item["relation_name"]):
                    return origin
        return None

    def _trace_reference(
        self, item: SyntaxNode, source: SyntaxNode, active_ctes: frozenset[str] = frozenset()
    ) -> TableColumn | None:
        if not _is_column_reference(item):
            return None
        qualifier = item["column_names"][-2] if len(item["column_names"]) > 1 else ""
        return self._trace_in_source(source, _get_column_name(item), active_ctes, qualifier)

    def _trace_in_source(
        self, source: SyntaxNode, column: str, active_ctes: frozenset[str] = frozenset(), qualifier: str = ""
    ) -> TableColumn | None:
        """Trace `column` in a FROM clause. Inside one of `active_ctes`, its name means the table that it shadows."""
        if source["type"] == "JOIN":
            sides = source["left"], source["right"]
            origins = (self._trace_in_source(side, column, active_ctes, qualifier) for side in sides)
            return next(filter(None, origins), None)
        name = source.get("table_name", "").lower()
        if qualifier and qualifier.lower() != (source["alias"].lower() or name):
            return None
        if source["type"] == "SUBQUERY":
            return self._trace_in_select(source["subquery"]["node"], column, active_ctes)
        if source["type"] == "PIVOT":
            return self._trace_in_source(source["source"], column, active_ctes)
        if name not in active_ctes and (cte := self._ctes.get(name)):
            return self._trace_in_select(cte["query_node"], column, active_ctes | {name})
        tables = [
            table for table, columns in self.columns_by_table.items() if table.lower() == name and column in columns
        ]
        return TableColumn(tables[0], column) if tables else None


def find_ctes(statement: SyntaxNode) -> dict[str, SyntaxNode]:
    """Return each common table expression, by its lower-case name."""
    entries = [entry for node in walk_nodes(statement) if "cte_map" in node for entry in node["cte_map"]["map"]]
    return {entry["key"].lower(): entry["value"] for entry in entries}


def _iter_join_nodes(source: SyntaxNode) -> Iterator[SyntaxNode]:
    if source["type"] == "JOIN":
        yield from _iter_join_nodes(source["left"])
        yield from _iter_join_nodes(source["right"])
        yield source


def _iter_equalities(conditions: list[SyntaxNode | None]) -> Iterator[SyntaxNode]:
    for condition in filter(None, conditions):
        if condition["type"] == "CONJUNCTION_AND":
            yield from _iter_equalities(condition["children"])
        elif condition["type"] == "COMPARE_EQUAL":
            yield condition


def _is_column_reference(node: SyntaxNode) -> bool:
    return node.get("class") == "COLUMN_REF"


def _get_column_name(reference: SyntaxNode) -> str:
    return reference["column_names"][-1].lower()


def _get_output_name(item: SyntaxNode) -> str:
    """Return the column name of a select list's `item`, or "" for a star or an expression with no alias."""
    return item["alias"].lower() or (_get_column_name(item) if _is_column_reference(item) else "")
