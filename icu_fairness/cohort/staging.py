"""Load all extracts of one table into DuckDB, and deduplicate its rows by key, so that the latest extract wins."""

import glob
import json
from dataclasses import dataclass
from functools import cached_property

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from icu_fairness.cohort.database import query_scalar
from icu_fairness.errors import DataValidationError, ErrorCollector, format_spelling_hint
from icu_fairness.storage.workspace import COLUMN_ERRORS_METADATA_KEY, RawFile
from icu_fairness.study import EXTRACT_COLUMN, Study
from icu_fairness.types.arrays import IndexArray
from icu_fairness.types.sql import quote_identifier


@dataclass(frozen=True)
class StagingTable:
    """One of the study's tables, held as two temporary DuckDB tables.

    The staged table has every delivered row, with its file's index in the column __extract. The deduplicated table,
    called `name`, has the latest row of each key, and is the one that the study's SQL reads.
    """

    database: duckdb.DuckDBPyConnection
    study: Study
    name: str
    files: list[RawFile]  # oldest first

    @property
    def staged_table_sql(self) -> str:
        """The quoted name of the staged table."""
        return quote_identifier(f"{self.name} as delivered")

    @property
    def key_sql(self) -> str:
        """The quoted key columns, separated by commas; empty if the table has no key."""
        return ", ".join(map(quote_identifier, self.study.tables[self.name].key))

    @cached_property
    def column_types(self) -> dict[str, str]:
        """The SQL type of each column of the staged table, except __extract."""
        table = self.database.table(self.staged_table_sql)
        return dict(zip(table.columns[1:], map(str, table.types[1:]), strict=True))

    def load_extracts(self, used_columns: set[str]) -> None:
        """Create the staged table. Raise if one of `used_columns` is invalid or absent in a file."""
        self._check_columns(used_columns)
        self.database.execute(
            f"create temp table {self.staged_table_sql} as select file_index::int as __extract, * "
            "from read_parquet(?, union_by_name = true, hive_partitioning = false)",
            [[glob.escape(str(file.parquet_path)) for file in self.files]],
        ).fetchall()
        # Add EXTRACT_COLUMN only if it is used, since it would change the result of `select *` and of a natural join.
        if EXTRACT_COLUMN in {*used_columns, *self.study.tables[self.name].key}:
            self._add_extract_names()

    def find_timestamp_column(self, columns: set[str], is_instant: bool) -> tuple[RawFile, str] | None:
        """Return a file and one of `columns` in which it has a timestamp, with a zone or else without one."""
        for file in self.files:
            for column in pq.read_schema(file.parquet_path):
                is_match = pa.types.is_timestamp(column.type) and bool(column.type.tz) == is_instant
                if (
                    is_match
                    and column.name in columns
                    and len(pq.read_table(file.parquet_path, columns=[column.name]).drop_null())
                ):
                    return file, column.name
        return None

    def _add_extract_names(self) -> None:
        if EXTRACT_COLUMN not in self.database.table(self.staged_table_sql).columns:  # keep a delivered column
            self.database.execute(f"alter table {self.staged_table_sql} add column {EXTRACT_COLUMN} varchar").fetchall()
            self.database.execute(
                f"update {self.staged_table_sql} set {EXTRACT_COLUMN} = nullif(?[__extract + 1], '')",
                [[file.extract for file in self.files]],
            ).fetchall()

    def deduplicate_rows(self) -> None:
        """Create the deduplicated table, which has the latest row of each key."""
        self.database.execute(
            f"create temp table {quote_identifier(self.name)} as select * exclude (__extract) {self._latest_rows_sql}"
        ).fetchall()

    def get_extract_indices(self) -> IndexArray:
        """Return the index in `files` of each row of the deduplicated table."""
        return np.asarray(self.database.sql(f"select __extract {self._latest_rows_sql}").fetchnumpy()["__extract"])

    @cached_property
    def has_duplicate_keys(self) -> bool:
        duplicates_sql = f"select 1 from {self.staged_table_sql} group by {self.key_sql} having count(*) > 1"
        return bool(self.key_sql and query_scalar(self.database, f"select count(*) from ({duplicates_sql})"))

    @cached_property
    def correction_extracts(self) -> set[str]:
        """The extracts in which most rows replace earlier ones. They are not a representative sample of stays."""
        if not self.has_duplicate_keys:
            return set()
        is_replacement_sql = f"__extract > min(__extract) over (partition by {self.key_sql})"
        result = self.database.execute(
            f"select __extract from (select __extract, {is_replacement_sql} as replaces from {self.staged_table_sql}) "
            "group by 1 having avg(replaces::int) > 0.5"
        )
        return {self.files[index].extract for (index,) in result.fetchall()}

    @property
    def _latest_rows_sql(self) -> str:
        if not self.has_duplicate_keys:
            return f"from {self.staged_table_sql}"
        latest_row_ids_sql = f"select max((__extract, rowid))[2] from {self.staged_table_sql} group by {self.key_sql}"
        return f"from {self.staged_table_sql} where rowid in ({latest_row_ids_sql}) order by rowid"

    def _check_columns(self, used_columns: set[str]) -> None:
        """Raise if one of `used_columns` is invalid or absent in a file, since it would be read as missing values."""
        schemas = {file.name: pq.read_schema(file.parquet_path) for file in self.files}
        ErrorCollector(
            DataValidationError("values_valid", f"{file}: {message}")
            for file, schema in schemas.items()
            for column, message in json.loads((schema.metadata or {}).get(COLUMN_ERRORS_METADATA_KEY, "{}")).items()
            if column in used_columns
        ).raise_if_any()
        columns_by_file = {file: set(schema.names) for file, schema in schemas.items()}
        required_columns = (set.union(*columns_by_file.values()) & used_columns) - set(
            self.study.tables[self.name].optional
        )
        for file, file_columns in columns_by_file.items():
            if absent_columns := sorted(required_columns - file_columns):
                raise DataValidationError(
                    "columns_present",
                    f'{file} has no column "{absent_columns[0]}", which the study uses and other extracts have.'
                    f"{format_spelling_hint(absent_columns[0], file_columns - used_columns)} Fix the file or, if the "
                    f"column is not always delivered, list it in optional under [tables.{self.name}] in study.toml.",
                )
