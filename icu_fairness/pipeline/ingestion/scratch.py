"""Load and merge files in a temporary directory, bypassing the cache, for commands that publish nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from icu_fairness.cohort.merge import MergedRows
from icu_fairness.errors import InputError
from icu_fairness.extracts.discovery import ExtractFile
from icu_fairness.extracts.loading import describe_raw_file, load_files, write_raw_parquet
from icu_fairness.pipeline import stages
from icu_fairness.pipeline.cache_keys import compute_fingerprint
from icu_fairness.storage.workspace import RawFile, Workspace
from icu_fairness.study import Study
from icu_fairness.types.progress import ProgressCallback, discard_progress


class ScratchLoader:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def load_files(
        self, files: list[ExtractFile], study: Study, progress: ProgressCallback = discard_progress
    ) -> tuple[dict[ExtractFile, RawFile], dict[ExtractFile, InputError]]:
        """Parse `files` to Parquet. Return the `RawFile` of each, and the error of each that failed to load."""
        raw_files = {
            file: describe_raw_file(file, study.tables[file.table], self._get_path(file.name)) for file in files
        }
        parquet_paths = {file: raw_file.parquet_path for file, raw_file in raw_files.items()}
        return raw_files, load_files(parquet_paths, study.tables, progress)

    def write_rows(self, rows: pa.Table, table: str, extract: str, name: str) -> RawFile:
        """Write `rows`, which are already parsed, as one raw file of `table`."""
        raw_file = RawFile(table, extract, name, self._get_path(name))
        write_raw_parquet(rows, raw_file.parquet_path)
        return raw_file

    def _get_path(self, name: str) -> Path:
        return self._directory / f"{compute_fingerprint(name)}.parquet"

    def merge_tables(self, files: list[RawFile], study: Study) -> MergedRows:
        return stages.merge_tables(files, study, self._directory / "cohort.duckdb")


@contextmanager
def open_scratch_loader(workspace: Workspace) -> Iterator[ScratchLoader]:
    with workspace.create_temporary_directory() as directory:
        yield ScratchLoader(directory)
