import pytest

from icu_fairness import InputError
from icu_fairness.extracts.databases.statements import validate_select_statement
from icu_fairness_support.studies import invoke_cli


@pytest.mark.parametrize(
    "query",
    [
        "delete from stays",
        "delete from stays returning *",
        "select 1; delete from stays",
        "update stays set age = 1",
        "drop table stays",
        "select * into copy from stays",
        "select * from stays for update",
        "with deleted as (delete from stays returning *) select * from deleted",
        "with one as (select 1) delete from stays",
        "pragma user_version = 1",
        "call delete_stays()",
        "-- nothing",
    ],
)
def test_query_that_is_not_a_read_only_select_is_not_run(warehouse, query_study, query):
    result = invoke_cli("audit", query_study.update_settings(tables={"stays": {"query": query}}).path)
    assert result.exit_code == 2
    assert "tables.stays: query" in result.output
    assert "not run" in result.output
    assert warehouse.execute_sql("select count(*) from stays where age > 1") == [(1200,)]


@pytest.mark.parametrize(
    ("backend", "query"),
    [
        ("mssql", "select top 5 [from] from dbo.stays with (nolock)"),
        ("oracle", "select nvl(a, 0) from stays where rownum < 5"),
        ("mysql", "select `delete` from stays"),
        ("unknown_backend", "with a as (select 'drop; it' as b) select * from a union all (select 'c')"),
    ],
)
def test_select_in_other_dialect_is_accepted(backend, query):
    assert validate_select_statement(f"{query}; -- done\n", backend) == query


@pytest.mark.parametrize("prefix", [";", "-- a comment\n ;"])
def test_semicolon_before_with_is_accepted(prefix):
    query = "WITH a AS (select 1 as b) select * from a"
    assert validate_select_statement(f"{prefix}{query};", "mssql") == query


@pytest.mark.parametrize(
    ("backend", "query"),
    [
        ("mssql", "select * from stays with (UPDLOCK)"),
        ("mssql", "select * from stays s with (nowait, TABLOCKX)"),
        ("mssql", "select * from stays (xlock)"),
        ("oracle", "select numbers.NEXTVAL from dual"),
        ("postgresql", "select nextval('numbers')"),
    ],
)
def test_locking_hint_and_sequence_are_rejected(backend, query):
    with pytest.raises(InputError, match="no lock and no nextval"):
        validate_select_statement(query, backend)
