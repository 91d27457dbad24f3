"""Read the extracts as text, and infer the settings of each [tables.NAME] section."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd
import pyarrow as pa

from icu_fairness.commands.init.column_profile import ColumnKind, ColumnProfile
from icu_fairness.commands.init.file_patterns import derive_table_name, group_files_by_table
from icu_fairness.commands.init.name_patterns import NamePattern, is_identifier_name, is_post_outcome_name
from icu_fairness.errors import InputError
from icu_fairness.extracts.coercion import resolve_ambiguous_formats
from icu_fairness.extracts.dates import DATE_ORDERS
from icu_fairness.extracts.discovery import (
    ExtractFile,
    explain_unmatched_file,
    list_readable_files,
    list_unsupported_data_files,
)
from icu_fairness.extracts.loading import read_file
from icu_fairness.study import Table
from icu_fairness.types.extract_order import get_natural_sort_key
from icu_fairness.types.file_formats import SUPPORTED_EXTENSIONS_TEXT
from icu_fairness.types.progress import READING_TASK, ProgressCallback, ProgressUpdate

_MAX_TOTAL_ROWS = 2_000_000  # divided equally among the files; a longer file is truncated


@dataclass(frozen=True, repr=False)
class TableDraft:
    """One table's rows from all of its files, with the settings that the template reads."""

    name: str
    file_pattern: str
    rows: pd.DataFrame  # text, oldest extract first
    file_indices: pd.Series  # the index of each row's file
    optional_columns: list[str]

    @cached_property
    def columns(self) -> dict[str, ColumnProfile]:
        return {name: ColumnProfile(name, cells) for name, cells in self.rows.items()}

    @property
    def has_directory_per_extract(self) -> bool:
        return "/" in self.file_pattern.partition("{extract}")[2]

    def filter_columns_by_kind(self, kind: ColumnKind) -> list[ColumnProfile]:
        return [column for column in self.columns.values() if column.kind == kind]

    def is_unique(self, name: str) -> bool:
        """Return whether the column `name` is non-null and unique, after deduplication by `key`."""
        cells = self.rows.drop_duplicates(self.key, keep="last")[name] if self.key else self.rows[name]
        return bool(cells.notna().all() and cells.is_unique)

    @cached_property
    def key(self) -> str | None:
        """The table's key, or None if it is uncertain. A patient ID or row number as key would silently drop stays."""
        return next((column.name for column in self.candidate_keys if self._is_key(column)), None)

    @cached_property
    def candidate_keys(self) -> list[ColumnProfile]:
        """The non-null identifiers that are unique within each file, stay IDs first."""
        # In a short table, a code such as that of the cause of death can be unique by chance.
        candidates = [
            column
            for column in self.columns.values()
            if not NamePattern.CATEGORY_CODE.matches_name(column.name)
            if column.is_join_key and column.cells.notna().all()
            if not pd.DataFrame({"file": self.file_indices, "key": column.cells}).duplicated().any()
        ]
        return sorted(candidates, key=lambda column: not NamePattern.STAY.matches_name(column.name))

    @property
    def ambiguous_key(self) -> str | None:
        """A candidate key that later extracts repeat with different values: either corrections, or other stays."""
        if self.key:
            return None
        return next(
            (column.name for column in self.candidate_keys if self._count_conflicting_rows(column, list(self.rows))),
            None,
        )

    @property
    def stay_date_columns(self) -> list[str]:
        dates = [column.name for column in self.filter_columns_by_kind("date")]
        return [name for name in dates if not NamePattern.BIRTH.matches_name(name) and not is_post_outcome_name(name)]

    def _is_key(self, column: ColumnProfile) -> bool:
        if NamePattern.STAY.matches_name(column.name):
            # A correction seldom changes the admission date, whereas a reused ID usually does.
            date_conflict_count = self._count_conflicting_rows(column, self.stay_date_columns[:1])
            conflict_count = self._count_conflicting_rows(column, list(self.rows))
            return date_conflict_count <= conflict_count / 2 and conflict_count <= 0.2 * len(self.rows)
        if NamePattern.PATIENT.matches_name(column.name):
            # A patient ID is the key of a table of patients, but not of a table of stays.
            has_demographics = any(
                NamePattern.BIRTH.matches_name(name) or NamePattern.SEX.matches_name(name) for name in self.rows
            )
            return has_demographics and not self.stay_date_columns and not any(map(is_post_outcome_name, self.rows))
        if not is_identifier_name(column.name, self._is_row_entity_word):
            return False
        # The first extract of a series cannot show whether the next one restarts the numbering.
        is_start_of_series = "{extract}" in self.file_pattern and self.file_indices.max() == 0
        return not is_start_of_series and not self._count_conflicting_rows(column, list(self.rows))

    def _is_row_entity_word(self, word: str) -> bool:
        """Return whether `word`, without an "id" suffix, names what a row of this table is."""
        word = word.removesuffix("id")
        return word in ("row", "record", "registro", "study") or (len(word) > 2 and word in self.name)

    def _count_conflicting_rows(self, key: ColumnProfile, names: list[str]) -> int:
        """Count the rows that repeat an earlier value of `key` with different values in the columns `names`."""
        return int(key.cells.duplicated().sum() - self.rows.duplicated(list({key.name, *names})).sum())

    @cached_property
    def missing_tokens(self) -> list[str] | dict[str, list[str]]:
        """The table's `missing` setting. It is per column if -1 is a sentinel in some columns and a value in others."""
        typed_columns = [
            column
            for column in self.columns.values()
            if column.kind in ("number", "date") or column.has_low_cardinality
        ]
        tokens = sorted(
            {cell for column in typed_columns for cell in column.cells[column.is_missing_token].str.lower().unique()}
        )
        if not self.sentinel_coded_columns:
            return tokens
        if not self.negative_valued_columns:
            return [*tokens, "-1"]
        return {name: ["-1"] for name in self.sentinel_coded_columns} | ({"*": tokens} if tokens else {})

    @cached_property
    def sentinel_coded_columns(self) -> list[str]:
        """The numeric columns with more than four distinct values, of which -1 is the only negative one."""
        return [
            name
            for name, values in self._numbers_by_column.items()
            if set(values[values < 0]) == {-1} and len(values) > 4
        ]

    @cached_property
    def negative_valued_columns(self) -> list[str]:
        """The numeric columns with a negative value other than -1, in which -1 may be a real value."""
        return [name for name, values in self._numbers_by_column.items() if set(values[values < 0]) - {-1}]

    @cached_property
    def _numbers_by_column(self) -> dict[str, pd.Series]:
        return {column.name: column.distinct_numbers for column in self.filter_columns_by_kind("number")}

    @property
    def has_ambiguous_decimal_mark(self) -> bool:
        return not _are_parses_unambiguous(
            {column.name: column.numbers_by_decimal_mark for column in self.filter_columns_by_kind("number")}
        )

    @property
    def candidate_date_orders(self) -> list[str]:
        """The date orders that parse every order-dependent column: one if it is certain, and none if it is irrelevant.

        The draft declares even a certain order, since a single file may be ambiguous where all files together are not.
        """
        parses_by_column = {
            column.name: column.dates_by_order
            for column in self.filter_columns_by_kind("date")
            if len(column.dates_by_order) < len(DATE_ORDERS)
            or not _are_parses_unambiguous({column.name: column.dates_by_order})
        }
        if not parses_by_column:
            return []
        orders = [order for order in DATE_ORDERS if all(order in parses for parses in parses_by_column.values())]
        return orders[:1] if _are_parses_unambiguous(parses_by_column) else orders


def _are_parses_unambiguous(parses_by_column: dict[str, dict[str, pa.Array]]) -> bool:
    return len(resolve_ambiguous_formats(parses_by_column)) == len(parses_by_column)


def draft_tables(extracts_directory: Path, progress: ProgressCallback) -> tuple[list[TableDraft], list[str]]:
    """Return a draft of each table in `extracts_directory`, and a note on each file that could not be read."""
    files, rows_by_file = list_readable_files(extracts_directory), {}
    notes = [explain_unmatched_file(name) for name in list_unsupported_data_files(extracts_directory)]
    for index, (name, file) in enumerate(files.items()):
        progress(ProgressUpdate(READING_TASK, completed=index, total=len(files)))
        try:
            rows_by_file[name] = _read_as_text(file, _MAX_TOTAL_ROWS // len(files))
        except InputError as error:
            notes.append(str(error))
    if not rows_by_file:
        raise InputError(
            "\n".join(notes)
            or f"{extracts_directory} has no extracts. Put files there that end in {SUPPORTED_EXTENSIONS_TEXT}."
        )
    tables: list[TableDraft] = []
    headers = {name: set(rows) for name, rows in rows_by_file.items()}
    for pattern, names in group_files_by_table(headers).items():
        parts = [rows_by_file[name] for name in sorted(names, key=get_natural_sort_key)]
        rows = pd.concat(parts, keys=range(len(parts)))
        optional_columns = [column for column in rows if any(column not in part for part in parts)]
        table_name = derive_table_name(pattern, [table.name for table in tables])
        file_indices = pd.Series(rows.index.get_level_values(0))
        tables.append(TableDraft(table_name, pattern, rows.reset_index(drop=True), file_indices, optional_columns))
    return tables, [f"{note} The draft was made without this file." for note in notes]


def _read_as_text(file: ExtractFile, max_rows: int) -> pd.DataFrame:
    rows = read_file(file, Table(files="any")).slice(0, max_rows).to_pandas()
    names = rows.columns.to_series()
    # Without a header, the first patient's cells would be copied into the study as the columns' names.
    looks_like_data = names.str.contains(r"^[\d\W]+$|\d{5}").any() and not names.map(_is_recognized_column_name).any()
    if rows.columns.empty or looks_like_data or any((rows[name].str.lower() == name).mean() > 0.1 for name in names):
        raise InputError(f"{file.name} seems to have no header. Add a row that names its columns.")
    return rows


def _is_recognized_column_name(name: str) -> bool:
    return any(pattern.matches_name(name) for pattern in (NamePattern.ID, NamePattern.SEX, NamePattern.AGE))
