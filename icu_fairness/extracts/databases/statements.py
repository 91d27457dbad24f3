"""Validate that a query is a single read-only SELECT, before it is sent to a database."""

import logging
import re

import sqlglot
from sqlglot import TokenType, exp
from sqlglot.errors import ParseError, SqlglotError

from icu_fairness.errors import InputError

# SQLGlot's names, where they differ from SQLAlchemy's.
_SQLGLOT_DIALECTS = {"postgresql": "postgres", "mssql": "tsql", "mariadb": "mysql"}
_WRITE_EXPRESSIONS = (exp.DML, exp.DDL, exp.Drop, exp.Alter, exp.Command, exp.Into, exp.Lock, exp.NextValueFor)
_LOCKING_WORDS = frozenset(
    {"updlock", "xlock", "tablock", "tablockx", "holdlock", "serializable", "repeatableread", "nextval", "setval"}
)

logging.getLogger("sqlglot").setLevel(logging.ERROR)  # its warnings quote the SQL, which may hold identifiers


def validate_select_statement(query: str, backend: str) -> str:
    """Return `query` without semicolons around it. Raises InputError unless it is one read-only SELECT.

    `backend` is SQLAlchemy's backend name, such as "postgresql".
    """
    try:
        parsed = sqlglot.parse(query, _get_dialect(backend))
    except (SqlglotError, RecursionError) as error:
        parse_errors = error.errors if isinstance(error, ParseError) else []
        location = " near line {line}, character {col}".format(**parse_errors[0]) if parse_errors else ""
        raise InputError(
            f"query cannot be parsed{location}, so it cannot be verified as read-only, and was not run. Fix it or, if "
            "the database accepts it, make it a view there and select from that."
        ) from None
    statements = [statement for statement in parsed if statement and not isinstance(statement, exp.Semicolon)]
    if len(statements) != 1 or not isinstance(statements[0], exp.Query) or _has_write_or_lock(statements[0]):
        raise InputError("query must be one read-only SELECT, with no INTO, no lock and no nextval. It was not run.")
    tokens = _get_dialect(backend).tokenize(query)
    first_index = next(index for index, token in enumerate(tokens) if token.token_type != TokenType.SEMICOLON)
    end = next((token.start for token in tokens[first_index:] if token.token_type == TokenType.SEMICOLON), len(query))
    return query[tokens[first_index].start if first_index else 0 : end]


def _has_write_or_lock(statement: exp.Expr) -> bool:
    hints = [word for hint in statement.find_all(exp.WithTableHint) for word in re.findall(r"\w+", hint.sql().lower())]
    # Oracle writes sequence.nextval, and a T-SQL hint without WITH parses as a call or a column's name.
    names = {node.name.lower() for node in statement.find_all(exp.Identifier, exp.Anonymous)}
    return bool(statement.find(*_WRITE_EXPRESSIONS) or _LOCKING_WORDS & {*hints, *names})


def extract_identifiers(query: str, backend: str) -> set[str]:
    """Return the lower-case table, column and function names in a validated `query`, without its literals."""
    statement = sqlglot.parse(query, _get_dialect(backend))[0]
    return {node.name.lower() for node in statement.find_all(exp.Identifier, exp.Anonymous)} if statement else set()


def _get_dialect(backend: str) -> sqlglot.Dialect:
    name = _SQLGLOT_DIALECTS.get(backend, backend)
    return sqlglot.Dialect.get_or_raise(name if sqlglot.Dialect.get(name) else None)
