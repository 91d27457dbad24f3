"""Fetch query results from SQLite, and from real PostgreSQL and MariaDB servers."""

import re
import socket
import sqlite3
import threading
import time

import pandas as pd
import pytest

from icu_fairness import InputError, RunError
from icu_fairness.extracts.databases import driver_errors, fetching
from icu_fairness.extracts.loading import read_file
from icu_fairness.pipeline.ingestion.queries import refresh_query_results
from icu_fairness.storage import query_cache
from icu_fairness.study import load_study
from icu_fairness.types.progress import discard_progress
from icu_fairness_support.databases import QUERY_TABLE_SETTINGS, WAREHOUSE_URL_VARIABLE
from icu_fairness_support.studies import generate_stays

UNTYPED_SETTINGS = {"key": None, "numbers": None, "dates": None}
MIXED_TYPE_CELLS = [None, None, 4, 2**62, 1.125, 4.0, "", "7", 1e-7, -0.5]


def fetch_tables(study_directory, **stays_settings):
    """Apply `stays_settings` to [tables.stays], run the queries, and return the typed rows by table name."""
    study = load_study(study_directory.update_settings(tables={"stays": stays_settings}).path)
    refresh_query_results(study, study_directory.workspace, discard_progress)
    files = study_directory.get_state().raw_files
    return {file.table: read_file(file, study.tables[file.table]).to_pandas() for file in files}


def test_sqlite_transaction_rejects_write_that_passes_validation(sqlite_warehouse, query_study, monkeypatch):
    monkeypatch.setattr(fetching, "validate_select_statement", lambda query, backend: query)
    with pytest.raises(InputError, match="it tried to write"):
        fetch_tables(query_study, query="delete from stays returning *")
    assert sqlite_warehouse.execute_sql("select count(*) from stays") == [(1200,)]


@pytest.mark.slow
def test_postgres_transaction_rejects_write_inside_function(postgres_warehouse, query_study):
    postgres_warehouse.execute_sql(
        "create function delete_stays() returns int language sql as 'delete from stays; select 1'"
    )
    with pytest.raises(InputError, match="it tried to write"):
        fetch_tables(query_study, query="select delete_stays()")
    assert postgres_warehouse.execute_sql("select count(*) from stays") == [(1200,)]


def test_placeholder_characters_in_query_are_literal(warehouse, query_study):
    query = "-- São João\nselect ward, ':a %s ? ;' as text from stays where ward like 'n%'; -- the end"
    rows = fetch_tables(query_study, query=query, **UNTYPED_SETTINGS)["stays"]
    assert rows.drop_duplicates().to_dict("records") == [{"ward": "north", "text": ":a %s ? ;"}]


def test_all_queries_read_same_snapshot(warehouse, query_study, monkeypatch):
    write_sorted_parquet = fetching.write_sorted_parquet

    def insert_stay_then_write(*arguments):
        row_count = len(warehouse.execute_sql("select 1 from stays"))
        warehouse.write_table(generate_stays(1, seed=row_count), mode="append")
        write_sorted_parquet(*arguments)

    monkeypatch.setattr(fetching, "write_sorted_parquet", insert_stay_then_write)
    monkeypatch.setenv("SAME_URL", warehouse.url)
    second_table = QUERY_TABLE_SETTINGS | {"database": "SAME_URL"}
    query_study.update_settings(tables={"second": second_table}, cohort={"sql": "from stays"})
    assert [len(rows) for rows in fetch_tables(query_study).values()] == [1200, 1200]
    assert warehouse.execute_sql("select count(*) from stays") == [(1202,)]


@pytest.fixture
def two_query_study(sqlite_warehouse, query_study):
    """A study that has fetched the tables "stays" and "second", after which "stays" changed in the database."""
    sqlite_warehouse.write_table(generate_stays(100), "second")
    second_table = {"database": WAREHOUSE_URL_VARIABLE, "query": "select * from second"}
    query_study.update_settings(tables={"second": second_table}, cohort={"sql": "from stays"})
    refresh_query_results(load_study(query_study.path), query_study.workspace, discard_progress)
    sqlite_warehouse.execute_sql("delete from stays where rowid > 900")
    return query_study


def test_failure_of_second_query_keeps_previous_results(sqlite_warehouse, two_query_study):
    expected_files = list(two_query_study.get_state().raw_files.values())
    sqlite_warehouse.execute_sql("delete from second")
    with pytest.raises(InputError, match=r"tables\.second.*no rows"):
        fetch_tables(two_query_study)
    assert list(two_query_study.get_state().raw_files.values()) == expected_files


def test_interrupt_between_results_invalidates_query_cache(two_query_study, monkeypatch):
    def raise_at_second_table(new_path, cached_path, shallow):
        if new_path.stem == "second":
            raise KeyboardInterrupt

    monkeypatch.setattr(query_cache.filecmp, "cmp", raise_at_second_table)
    with pytest.raises(KeyboardInterrupt):
        fetch_tables(two_query_study)
    assert not query_cache.has_current_results(load_study(two_query_study.path), two_query_study.workspace)


@pytest.mark.slow
def test_lost_connection_stores_no_partial_result(postgres_warehouse, query_study, monkeypatch):
    convert_rows_to_text = fetching.convert_rows_to_text

    def terminate_after_first_batch(batches):
        yield next(batches)
        postgres_warehouse.execute_sql(
            "select pg_terminate_backend(pid, 5000) from pg_stat_activity where state like 'idle in%'"
        )
        yield from batches

    def convert_with_disconnect(names, batches, table):
        return convert_rows_to_text(names, terminate_after_first_batch(batches), table)

    monkeypatch.setattr(fetching, "_BATCH_ROWS", 100)
    monkeypatch.setattr(fetching, "convert_rows_to_text", convert_with_disconnect)
    with pytest.raises(RunError, match="lost its connection"):
        fetch_tables(query_study)
    assert not any(query_study.workspace.store_directory.rglob("*.parquet"))


def test_slow_query_times_out_and_is_cancelled(warehouse, query_study):
    infinite_query = "select max(a.age * b.age * c.age * d.age) as slow_query from stays a, stays b, stays c, stays d"
    thread_count = threading.active_count()
    with pytest.raises(RunError, match=r"did not finish within 0\.5 seconds"):
        fetch_tables(query_study.update_settings(schedule={"query_timeout_seconds": 0.5}), query=infinite_query)
    deadline = time.monotonic() + 20
    list_queries_sql = {
        "sqlite": "select '' where false",
        "postgresql": "select query from pg_stat_activity where state = 'active'",
        "mysql": "select info from information_schema.processlist",
    }[warehouse.engine.name]
    while threading.active_count() > thread_count or "slow_query" in str(warehouse.execute_sql(list_queries_sql)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_connection_to_unresponsive_server_times_out(query_study, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        _, port = unresponsive_server.getsockname()
        monkeypatch.setenv(WAREHOUSE_URL_VARIABLE, f"postgresql+psycopg://a:zq@127.0.0.1:{port}/b")
        with pytest.raises(RunError, match="cannot be reached"):
            fetch_tables(query_study.update_settings(schedule={"query_timeout_seconds": 0.3}))


@pytest.mark.parametrize(
    ("query", "identifier"), [("select * from stayz", "stayz"), ("select agee from stays where stay = 'zq'", "agee")]
)
def test_query_error_names_unknown_identifier(warehouse, query_study, query, identifier):
    with pytest.raises(InputError, match=rf"an object that does not exist \({identifier}\)"):
        fetch_tables(query_study, query=query)


def test_query_error_omits_cell_that_driver_quotes(warehouse, query_study):
    warehouse.write_table(generate_stays(10).assign(ward="zqname"))
    query = {
        "sqlite": "select json_extract('{}', ward) from stays",
        "postgresql": "select ward::int from stays",
        "mysql": "select extractvalue('<a/>', concat('~', ward)) from stays",
    }[warehouse.engine.name]
    with pytest.raises((InputError, RunError), match="run the query in your SQL tool") as raised:
        fetch_tables(query_study, query=query)
    assert "zq" not in str(raised.value)
    assert raised.value.__context__ is None


def test_driver_error_with_leading_code_is_recognized():
    mysql_error = Exception(1054, "Unknown column 'agee' in 'SELECT'")
    assert "does not exist (agee)" in str(driver_errors.make_query_error("stays", {"agee", "stays"}, mysql_error))


def make_oracle_error(code, message):
    return Exception(type("Error", (), {"full_code": code, "__str__": lambda _: message})())


# As the drivers' documentation gives them. No SQL Server or Oracle is run.
@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (Exception("HYT00", "[HYT00] Login timeout expired (0) (SQLDriverConnect)"), r"cannot be reached.*HYT00"),
        (Exception("28000", "Login failed for user 'a'. (18456) (SQLDriverConnect)"), r"refused the login.*18456"),
        (Exception("28000", "Login failed. (18456) (SQLDriverConnect); Cannot open database (4060)"), "not exist"),
        (make_oracle_error("DPY-3015", "password verifier type is not supported"), "thick_mode=true"),
    ],
)
def test_connection_error_is_classified_by_code(error, expected):
    assert re.search(expected, str(driver_errors.make_connection_error("URL", error)))


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (make_oracle_error("ORA-01555", "snapshot too old: rollback segment too small"), "error ORA-01555. The"),
        (Exception("42000", "Snapshot isolation is not allowed. (3952) (SQLExecDirectW)"), "read+committed"),
        (Exception("22018", "Conversion failed for 'denied (1234);' (245) (SQLFetch)"), "error 22018: a type"),
    ],
)
def test_query_error_is_classified_by_code(error, expected):
    assert expected in str(driver_errors.make_query_error("stays", set(), error))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (":zq", ":x", "refused the login.*1045"),
        ("/warehouse", "/x", "no access.*1044"),
        ("socket=", "socket=/x", "2003"),
    ],
)
def test_mariadb_connection_error_shows_its_code(mariadb_url, query_study, monkeypatch, old, new, expected):
    monkeypatch.setenv(WAREHOUSE_URL_VARIABLE, mariadb_url.replace(old, new))
    with pytest.raises(RunError, match=expected):
        fetch_tables(query_study)


@pytest.mark.slow
def test_mariadb_bit_is_zero_or_one(mariadb_warehouse, query_study):
    mariadb_warehouse.execute_sql("create table bits (died bit(1))")
    mariadb_warehouse.execute_sql("insert into bits values (0), (1)")
    assert list(fetch_tables(query_study, query="select * from bits", **UNTYPED_SETTINGS)["stays"]["died"]) == [
        "0",
        "1",
    ]


def test_mixed_type_column_is_independent_of_batch_size(sqlite_warehouse, query_study, monkeypatch):
    with sqlite3.connect(sqlite_warehouse.engine.url.database) as database:
        database.execute("create table mixed (id, number, code)")
        values = [(index, cell, cell) for index, cell in enumerate(MIXED_TYPE_CELLS)]
        database.executemany("insert into mixed values (?, ?, ?)", values)
    settings = {"query": "select * from mixed", "key": ["id"], "numbers": ["number"], "dates": None}
    stored_contents = set()
    for batch_size in (1, 2, 100):
        monkeypatch.setattr(fetching, "_BATCH_ROWS", batch_size)
        rows = fetch_tables(query_study, **settings)["stays"]
        stored_contents.add((query_study.workspace.store_directory / "fetched/stays.parquet").read_bytes())
        assert rows["number"].dropna().tolist() == [4, 2**62, 1.125, 4, 7, 1e-7, -0.5]
        assert rows["code"].dropna().tolist()[:5] == ["4", str(2**62), "1.125", "4", "7"]
    assert len(stored_contents) == 1


def test_stored_result_is_independent_of_row_order(sqlite_warehouse, query_study):
    stored_contents = set()
    for direction in ("asc", "desc"):
        fetch_tables(query_study, query=f"select * from stays order by stay {direction}")
        stored_contents.add((query_study.workspace.store_directory / "fetched/stays.parquet").read_bytes())
    assert len(stored_contents) == 1


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_postgres_types_equal_their_csv_values(postgres_server, query_study, monkeypatch, driver):
    monkeypatch.setenv(WAREHOUSE_URL_VARIABLE, f"{postgres_server.get_url(driver)}&options=-ctimezone%3DEurope/Lisbon")
    query = """select 1.250::numeric(6, 3) as dose, 0.35::real as risk, 'NaN'::numeric as absent,
        12345678901234567890123::numeric as id, 250.00 as code, true as died, 'a'::char(3) as padded,
        '\\xab'::bytea as hash, '00000000-0000-0000-0000-000000000001'::uuid as uuid,
        day, day::date as date, null as nothing, 1 as twice, 1 as twice
        from (values ('2024-01-31 23:30'::timestamptz), ('2024-07-01 00:30')) as days(day)"""
    settings = {"query": query, "key": None, "numbers": ["dose", "risk", "absent"], "dates": ["day", "date"]}
    rows = fetch_tables(query_study, **settings)["stays"]
    assert list(rows.pop("day")) == [pd.Timestamp("2024-01-31 23:30Z"), pd.Timestamp("2024-06-30 23:30Z")]
    assert list(rows.pop("date")) == [pd.Timestamp("2024-01-31"), pd.Timestamp("2024-07-01")]
    assert rows.iloc[0].dropna().to_dict() == {
        "dose": 1.25,
        "risk": 0.35,
        "id": "12345678901234567890123",
        "code": "250.00",
        "died": "true",
        "padded": "a",
        "hash": "ab",
        "uuid": "00000000-0000-0000-0000-000000000001",
        "twice": "1",
    }
