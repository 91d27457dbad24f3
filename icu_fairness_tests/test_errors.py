"""A redacted error gives the cause and the fix, and never a library's message."""

import duckdb
import numpy as np
import pyarrow as pa
import pytest
import sqlalchemy

from icu_fairness.errors import format_redacted_error


def raise_duckdb_out_of_memory():
    with duckdb.connect(config={"memory_limit": "2MB", "temp_directory": ""}) as database:
        database.sql("select list(range) from range(10_000_000)").fetchall()


def query_missing_table():
    with sqlalchemy.create_engine("sqlite://").connect() as connection:
        connection.exec_driver_sql("select * from zqsecret")


def raise_os_error_with_library_message():
    raise OSError(5, "cannot parse zqsecret")


@pytest.mark.parametrize(
    ("raise_error", "expected_text"),
    [
        (lambda: np.empty(2**58), "ran out of memory. Close"),
        (lambda: pa.allocate_buffer(2**60), "ran out of memory. Close"),
        (raise_duckdb_out_of_memory, "ran out of memory. Close"),
        (query_missing_table, "delete store/dagster/"),
        (raise_os_error_with_library_message, "Input/output error. Check"),
        (lambda: float("zqsecret"), "bug in icu-fairness. Please report"),
    ],
)
def test_redacted_error_gives_cause_and_fix(raise_error, expected_text):
    with pytest.raises(Exception) as raised:
        raise_error()
    message = format_redacted_error(raised.value)
    assert expected_text in message
    assert message.endswith(".")
    assert "zq" not in message
