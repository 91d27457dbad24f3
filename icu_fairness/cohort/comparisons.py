"""Find the table columns that cohort.sql sorts, compares by size, or looks up in a subquery.

Unlike `Lineage`, which gives the one column that a result copies, this follows a value to all that it may come from.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from icu_fairness.cohort.lineage import Join, Lineage, SyntaxNode, TableColumn, find_ctes, list_child_nodes, walk_nodes

Sources = frozenset[TableColumn]
_INEQUALITIES = {f"COMPARE_{side}THAN{suffix}" for side in ("LESS", "GREATER") for suffix in ("", "OREQUALTO")}
# The slice of its arguments that each function orders by.
_ORDERING_FUNCTIONS = {
    **dict.fromkeys(("min", "max", "median", "quantile", "quantile_disc"), slice(1)),
    **dict.fromkeys(("least", "greatest"), slice(None)),
    **dict.fromkeys(("arg_min", "arg_max", "argmin", "argmax", "min_by", "max_by"), slice(1, 2)),
    **dict.fromkeys(("arg_min_null", "arg_max_null"), slice(1, 2)),
}
# These return their first argument as it is written.
_TRANSPARENT_FUNCTIONS = {"any_value", "first", "last", "lag", "lead", "min", "max", "nullif", "trim"}


class _Column(NamedTuple):
    qualifier: str
    name: str
    sources: Sources


class ComparisonFinder:
    def __init__(self, lineage: Lineage) -> None:
        self._statement = lineage.statement
        self._columns_by_table = lineage.columns_by_table
        self._ctes = find_ctes(self._statement)
        self._outputs_by_query: dict[int, list[_Column] | None] = {}

    def find_ordered_columns(self, tie_breakers: list[TableColumn]) -> list[Sources]:
        """Return each set of columns whose values are ordered together, where that can change the result.

        `tie_breakers` count only as a first sort key.
        """
        modifiers = self._statement["modifiers"]
        selects_rows = any("LIMIT" in item["type"] or item.get("distinct_on_targets") for item in modifiers)
        column_sets = []
        for node, queries in self._walk_with_scope():
            if not selects_rows and any(node is item for item in modifiers):
                continue
            is_query_order = any(node is item for item in queries[0]["modifiers"])
            orders = [order["expression"] for order in node.get("orders", []) + node.get("arg_orders", [])]
            keys = [key for order in orders for key in self._list_sort_keys(order, queries, is_query_order)]
            if operands := _list_compared_operands(node):
                columns = [self._list_sort_keys(operand, queries) for operand in operands]
                keys = [frozenset[TableColumn]().union(*items) for items in zip(*columns, strict=False)]
            column_sets += [key for index, key in enumerate(keys) if key and not (index and key <= set(tie_breakers))]
        return sorted(set(column_sets), key=sorted)

    def find_lookups(self) -> list[Join]:
        """Return the pairs of columns that IN, or an equality in a subquery, matches across tables."""
        pairs: list[tuple[TableColumn, ...]] = []
        for node, queries in self._walk_with_scope():
            if node.get("subquery_type") == "ANY" and node["comparison_type"] == "COMPARE_EQUAL":
                for output in self._list_outputs(node["subquery"]["node"])[:1]:
                    pairs += itertools.product(self._find_sources(node["child"], queries), output.sources)
            elif node.get("type") == "COMPARE_EQUAL" and len(queries) > 1:
                left, right = (self._find_sources(node[side], queries[:1]) for side in ("left", "right"))
                if not (left and right):  # it is correlated with an outer query
                    pairs += itertools.product(*(self._find_sources(node[side], queries) for side in ("left", "right")))
        return sorted({Join(left, right) for left, right in pairs if left.table != right.table})

    def _walk_with_scope(self) -> Iterator[tuple[SyntaxNode, list[SyntaxNode]]]:
        """Yield each node with the queries that contain it, innermost first."""
        stack: list[tuple[SyntaxNode, list[SyntaxNode]]] = [(self._statement, [])]
        while stack:
            node, queries = stack.pop()
            queries = [node, *queries] if "modifiers" in node else queries
            yield node, queries
            stack += [(child, queries) for child in list_child_nodes(node)]

    def _list_sort_keys(
        self, key: SyntaxNode, queries: list[SyntaxNode], is_query_order: bool = False
    ) -> list[Sources]:
        """`key` may be a row, or in a query's own ORDER BY, ALL or the number or name of an output."""
        if key.get("function_name") == "row":
            return [self._find_sources(argument, queries) for argument in _list_arguments(key)]
        outputs = self._list_outputs(queries[0]) if is_query_order else []
        position = key.get("index") or key.get("literal", {}).get("text")
        matches = [
            output.sources
            for number, output in enumerate(outputs, 1)
            if key["class"] == "STAR" or str(number) == str(position) or [output.name] == _get_names(key)
        ]
        return matches or [self._find_sources(key, queries)]

    def _find_sources(self, expression: SyntaxNode, queries: Sequence[SyntaxNode]) -> Sources:
        """Return the table columns whose values `expression` may return unchanged."""
        if expression["type"] == "OPERATOR_COALESCE":
            return frozenset[TableColumn]().union(
                *(self._find_sources(child, queries) for child in expression["children"])
            )
        if expression.get("function_name", "").lower() in _TRANSPARENT_FUNCTIONS and expression["arguments"]:
            return self._find_sources(_list_arguments(expression)[0], queries)
        if names := _get_names(expression):
            for query in queries:
                for column in self._list_inputs(query.get("from_table", {})):
                    if names in ([column.name], [column.qualifier, column.name]):
                        return column.sources
            # An alias of the same select list, as in QUALIFY.
            return next((item.sources for item in self._list_outputs(queries[0]) if [item.name] == names), frozenset())
        return frozenset()

    def _list_outputs(self, query: SyntaxNode) -> list[_Column]:
        if id(query) not in self._outputs_by_query:
            self._outputs_by_query[id(query)] = None  # a query may refer to itself
            self._outputs_by_query[id(query)] = list(self._compute_outputs(query))
        return self._outputs_by_query[id(query)] or []

    def _compute_outputs(self, query: SyntaxNode) -> Iterator[_Column]:
        if "select_list" not in query:  # a union, by position or by name
            operands = [self._list_outputs(child) for child in list_child_nodes(query) if "modifiers" in child]
            is_by_name = query.get("setop_type") == "UNION_BY_NAME"
            merged: dict[int | str, _Column] = {}
            for index, column in itertools.chain(*map(enumerate, operands)):
                first = merged.setdefault(key := column.name if is_by_name else index, column)
                merged[key] = first._replace(sources=first.sources | column.sources)
            yield from merged.values()
            return
        for item in query["select_list"]:
            if item["class"] != "STAR" or item["columns"]:
                yield _Column(
                    "", item["alias"].lower() or "".join(_get_names(item)[-1:]), self._find_sources(item, [query])
                )
                continue
            replacements = {entry["key"].lower(): entry["value"] for entry in item["replace_list"]}
            new_names = {
                entry["key"]["column"].lower(): entry["value"].lower() for entry in item.get("rename_list", [])
            }
            for qualifier, name, sources in self._list_inputs(query["from_table"]):
                if item["relation_name"].lower() in ("", qualifier) and name not in map(
                    str.lower, item["exclude_list"]
                ):
                    replacement = replacements.get(name)
                    yield _Column(
                        "",
                        new_names.get(name, name),
                        self._find_sources(replacement, [query]) if replacement else sources,
                    )

    def _list_inputs(self, source: SyntaxNode) -> list[_Column]:
        """Return the columns of a FROM clause. A column of USING stands once, as in `select *`."""
        if source.get("type") == "JOIN":
            using = [name.lower() for name in source["using_columns"]]
            right_columns = [column for column in self._list_inputs(source["right"]) if column.name not in using]
            return self._list_inputs(source["left"]) + right_columns
        if source.get("type") == "PIVOT":
            return self._list_inputs(source["source"])
        name, aliases = source.get("table_name", "").lower(), source.get("column_name_alias", [])
        columns = [
            _Column("", column, frozenset([TableColumn(table, column)]))
            for table, table_columns in self._columns_by_table.items()
            for column in (table_columns if table.lower() == name else [])
        ]
        if source.get("type") == "SUBQUERY":
            columns = self._list_outputs(source["subquery"]["node"])
        elif (cte := self._ctes.get(name)) and not any(node is source for node in walk_nodes(cte)):
            columns, aliases = self._list_outputs(cte["query_node"]), aliases or cte["aliases"]
        names = [*map(str.lower, aliases), *(column.name for column in columns[len(aliases) :])]
        qualifier = source.get("alias", "").lower() or name
        return [_Column(qualifier, new_name, column.sources) for new_name, column in zip(names, columns, strict=False)]


def _list_compared_operands(node: SyntaxNode) -> list[SyntaxNode]:
    if node.get("type") in _INEQUALITIES:
        return [node["left"], node["right"]]
    if node.get("class") == "BETWEEN":
        return [node["input"], node["lower"], node["upper"]]
    if node.get("ref_type") == "ASOF" and node["using_columns"]:
        return [{"class": "COLUMN_REF", "type": "COLUMN_REF", "column_names": node["using_columns"][-1:]}]
    arguments = _ORDERING_FUNCTIONS.get(node.get("function_name", "").lower())
    return _list_arguments(node)[arguments] if arguments else []


def _list_arguments(function: SyntaxNode) -> list[SyntaxNode]:
    return [argument["expression"] for argument in function["arguments"]]


def _get_names(expression: SyntaxNode) -> list[str]:
    """Return a column reference's name after any qualifier, and nothing for another expression."""
    return [name.lower() for name in expression.get("column_names", [])[-2:]]
