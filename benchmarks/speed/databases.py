"""The time to load the same synthetic rows from a CSV file, from SQLite and from PostgreSQL.

python -m benchmarks.speed.databases [ROWS]

Loading ends with the typed rows in store/, from where all three take one route. The server shares the machine's cores.
"""

import os
import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from icu_fairness.extracts.loading import load_file
from icu_fairness.pipeline.ingestion.queries import refresh_query_results
from icu_fairness.study import load_study
from icu_fairness.types.progress import discard_progress
from icu_fairness_support.databases import run_postgres
from icu_fairness_support.studies import StudyDirectory, generate_stays

COLUMN_DEFINITIONS = (
    "stay text, patient text, day date, sex text, age int, severity numeric, ward text, risk float, outcome text"
)
_ROUND_COUNT = 3


def time_load(study_directory):
    study, start = load_study(study_directory.path), time.perf_counter()
    refresh_query_results(study, study_directory.workspace, discard_progress)
    for file, raw in study_directory.get_state().raw_files.items():
        load_file(file, study.tables[file.table], raw.parquet_path)
    return time.perf_counter() - start


def main(row_count):
    rows = generate_stays(row_count).sample(frac=1, random_state=0).astype({"age": int, "day": str})
    with tempfile.TemporaryDirectory() as scratch, run_postgres() as server:
        csv_study, query_study = StudyDirectory(Path(scratch, "csv")), StudyDirectory(Path(scratch, "queried"))
        csv_study.write_extract("1", rows)
        query_study.update_settings(
            tables={"stays": {"files": None, "database": "URL", "query": "select * from stays"}}
        )
        with closing(sqlite3.connect(f"{scratch}/stays.db")) as database:
            rows.to_sql("stays", database, index=False)
        with server.connect() as connection:
            connection.execute(f"create table stays ({COLUMN_DEFINITIONS})")
            with connection.cursor().copy("copy stays from stdin (format csv, header)") as copy:
                copy.write(csv_study.get_extract_path("1").read_bytes())
            connection.execute("vacuum analyze")
        del rows
        sources = {
            "CSV": (csv_study, ""),
            "SQLite": (query_study, f"sqlite:///{scratch}/stays.db"),
            "PostgreSQL, psycopg": (query_study, server.get_url()),
            "PostgreSQL, psycopg2": (query_study, server.get_url("psycopg2")),
        }
        times = {name: [] for name in sources}
        for _ in range(_ROUND_COUNT):
            for name, (study_directory, url) in sources.items():
                os.environ["URL"] = url
                times[name].append(time_load(study_directory))
    for name, seconds in times.items():
        median = statistics.median(seconds)
        print(f"{name}: {median:.1f} s, {median / statistics.median(times['CSV']):.2f} times the CSV's")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
