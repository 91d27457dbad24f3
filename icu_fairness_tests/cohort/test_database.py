import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import duckdb
import pandas as pd
import pytest

from icu_fairness.cohort.database import open_in_memory_cursor, query_scalar


def test_progress_bar_is_disabled_in_interactive_program(tmp_path):
    # DuckDB enables the bar only if __main__ has no file, as in a notebook or under `python -c`.
    program = """
import pathlib, sys
from icu_fairness.cohort.database import create_database, open_in_memory_cursor
with create_database(pathlib.Path(sys.argv[1])) as database, open_in_memory_cursor() as cursor:
    for connection in (database, cursor):
        print(connection.sql("select current_setting('enable_progress_bar')").fetchall()[0][0])
"""
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "cohort.duckdb"], text=True)
    assert output.split() == ["False", "False"]


def test_concurrent_cursors_each_see_their_own_registered_frame():
    barrier = Barrier(4, timeout=60)

    def read_registered_value(value):
        with open_in_memory_cursor() as cursor:
            cursor.register("frame", pd.DataFrame({"value": [value]}))
            barrier.wait()
            return query_scalar(cursor, "from frame")

    with ThreadPoolExecutor(barrier.parties) as executor:
        assert list(executor.map(read_registered_value, range(4))) == [0, 1, 2, 3]


def test_registered_frame_does_not_outlive_its_cursor():
    with open_in_memory_cursor() as cursor:
        cursor.register("frame", pd.DataFrame({"value": [1]}))
    with open_in_memory_cursor() as cursor, pytest.raises(duckdb.CatalogException):
        query_scalar(cursor, "from frame")
