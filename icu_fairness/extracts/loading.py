"""Load extract files of any supported format as typed rows with a validated key, and store them as Parquet."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from icu_fairness.errors import ErrorCollector, InputError, RunError, flatten_errors
from icu_fairness.extracts.coercion import RowLocator, coerce_columns
from icu_fairness.extracts.discovery import ExtractFile
from icu_fairness.extracts.raw_table import RawTable
from icu_fairness.extracts.readers.dbase import read_dbase
from icu_fairness.extracts.readers.delimited import read_delimited
from icu_fairness.extracts.readers.parquet import read_parquet
from icu_fairness.extracts.readers.sas_spss_stata import read_sas_spss_stata
from icu_fairness.extracts.readers.source import resolve_source
from icu_fairness.extracts.readers.workbook import read_workbook
from icu_fairness.storage.filesystem import get_change_time, write_atomically
from icu_fairness.storage.workspace import COLUMN_ERRORS_METADATA_KEY, RawFile
from icu_fairness.study import EXTRACT_COLUMN, Table
from icu_fairness.types import file_formats
from icu_fairness.types.arrays import IndexArray
from icu_fairness.types.progress import READING_TASK, ProgressCallback, ProgressUpdate

_READERS_BY_SUFFIX = {
    ".parquet": read_parquet,
    ".dbf": read_dbase,
    ".dbc": read_dbase,
    **dict.fromkeys(file_formats.WORKBOOK_EXTENSIONS, read_workbook),
    **dict.fromkeys(file_formats.SAS_SPSS_STATA_EXTENSIONS, read_sas_spss_stata),
}
_MAX_CONCURRENT_FILE_BYTES, _MAX_THREADS = 64 * 1024**2, 4


def read_file(file: ExtractFile, table: Table) -> pa.Table:
    """Read `file` as typed rows. Raises InputError, prefixed with the file's name, if it is invalid.

    Errors in columns that `table` does not declare go into the schema's metadata, because they matter only if the study
    uses those columns.
    """
    try:
        raw_table = _read_raw_table(file, table)
        rows, column_errors = coerce_columns(raw_table, file.table, table)
        key_columns = [column for column in table.key if column != EXTRACT_COLUMN]
        _check_primary_key(rows, key_columns, raw_table.get_row_location)
    except InputError as error:
        raise ErrorCollector(InputError(f"{file.name}: {cause}") for cause in flatten_errors(error)) from None
    return rows.replace_schema_metadata({COLUMN_ERRORS_METADATA_KEY: json.dumps(column_errors, sort_keys=True)})


def _read_raw_table(file: ExtractFile, table: Table) -> RawTable:
    source = resolve_source(file.path)
    return _READERS_BY_SUFFIX.get(source.suffix, read_delimited)(source, table)


def _load_row_locator(file: ExtractFile, table: Table) -> RowLocator:
    return _read_raw_table(file, table).get_row_location


def describe_raw_file(file: ExtractFile, table: Table, parquet_path: Path) -> RawFile:
    return RawFile(file.table, file.extract, file.name, parquet_path, partial(_load_row_locator, file, table))


def load_file(file: ExtractFile, table: Table, parquet_path: Path) -> None:
    """Write the typed rows of `file` to `parquet_path`. Raises RunError if the file changed after discovery."""
    rows = read_file(file, table)
    if get_change_time(file.path.stat()) != file.change_time:
        raise RunError(f"{file.name} changed while it was read. Run again once it is delivered.")
    write_raw_parquet(rows, parquet_path)


def load_files(
    parquet_paths: dict[ExtractFile, Path], tables: dict[str, Table], progress: ProgressCallback
) -> dict[ExtractFile, InputError]:
    """Write each file's typed rows to its path in `parquet_paths`. Return the error of each invalid file."""

    def try_load_file(file: ExtractFile) -> InputError | None:
        try:
            load_file(file, tables[file.table], parquet_paths[file])
        except InputError as error:
            return error
        return None

    is_concurrent = all(_is_small_text_file(file.path) for file in parquet_paths)
    executor = ThreadPoolExecutor(min(pa.cpu_count(), _MAX_THREADS) if is_concurrent else 1)
    errors_by_file = {}
    progress(ProgressUpdate(READING_TASK, total=len(parquet_paths)))
    try:
        errors = executor.map(try_load_file, parquet_paths)
        for completed_count, (file, error) in enumerate(zip(parquet_paths, errors, strict=True), 1):
            progress(ProgressUpdate(READING_TASK, file.name, completed_count, len(parquet_paths)))
            if error:
                errors_by_file[file] = error
    finally:
        executor.shutdown(cancel_futures=True)
    return errors_by_file


def _is_small_text_file(path: Path) -> bool:
    """Return whether `path` may be read concurrently with other files.

    Arrow releases the GIL while it parses text. A large or compressed file is read alone, to limit peak memory.
    """
    return path.suffix.lower() in file_formats.TEXT_EXTENSIONS and path.stat().st_size < _MAX_CONCURRENT_FILE_BYTES


def write_raw_parquet(rows: pa.Table, parquet_path: Path) -> None:
    """Write `rows` atomically. Equal rows give identical bytes, whatever their column order and chunking."""
    with write_atomically(parquet_path) as temporary_path:
        rows = rows.select(sorted(rows.column_names)).combine_chunks()
        pq.write_table(rows, temporary_path, use_dictionary=False, write_statistics=False)


def _check_primary_key(rows: pa.Table, key_columns: list[str], get_row_location: RowLocator) -> None:
    """Raise InputError if a key cell is empty, or if two different rows share a key. Exact duplicates are allowed."""
    for column in key_columns:
        if rows[column].null_count:
            location = get_row_location(pc.index(rows[column].is_null(), True).as_py())
            raise InputError(f'{location}, column "{column}" is empty, but it is part of the key. Fill it in.')
    if not key_columns:
        return
    duplicate_indices = _find_duplicate_key_rows(rows.select(key_columns))
    if not len(duplicate_indices):
        return
    distinct_rows = rows.take(duplicate_indices).to_pandas().set_axis(duplicate_indices).drop_duplicates()
    conflicts = distinct_rows[distinct_rows.duplicated(key_columns, keep=False)]
    if len(conflicts):
        has_first_key = (conflicts[key_columns] == conflicts[key_columns].iloc[0]).all(axis=1)
        first, second = map(get_row_location, conflicts.index[has_first_key][:2])
        raise InputError(
            f"{first} and {second} have the same key ({', '.join(key_columns)}) but differ; "
            f"{len(conflicts):,} rows conflict in total. Keep one row per key, or add a column to the table's key."
        )


def _find_duplicate_key_rows(keys: pa.Table) -> IndexArray:
    """Return the indices of the rows whose key is not unique. Sorting needs far less memory than a hash table."""
    order = pc.sort_indices(keys, [(column, "ascending") for column in keys.column_names]).to_numpy()
    same_as_next = np.ones(max(len(order) - 1, 0), dtype=bool)
    for cells in keys.take(order).columns:
        same_as_next &= pc.equal(cells[:-1], cells[1:]).to_numpy()
    return np.union1d(order[:-1][same_as_next], order[1:][same_as_next]).astype(np.intp)
