"""Integrity checks on keys and identifiers: accidental corrections, failed joins and placeholder identifiers."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_string_dtype

from icu_fairness.cohort.batches import RowProvenance
from icu_fairness.cohort.database import build_equality_condition
from icu_fairness.cohort.lineage import Join, TableColumn
from icu_fairness.cohort.staging import StagingTable
from icu_fairness.cohort.validation.blocking_issues import EXTRACTS_AGREE, IDENTIFIERS_SOUND, BlockingIssue
from icu_fairness.errors import InputError
from icu_fairness.study import EXTRACT_COLUMN, Study
from icu_fairness.study.config_source import format_section, select_wording
from icu_fairness.types.arrays import IndexArray
from icu_fairness.types.copy_detection import CopyDetector
from icu_fairness.types.extract_order import explain_ambiguous_order, is_backup_name
from icu_fairness.types.messages import Code, Message, make_message
from icu_fairness.types.missing_values import IDENTIFIER_MISSING_TOKENS
from icu_fairness.types.patient_data import CountRatio
from icu_fairness.types.sql import quote_identifier

_MIN_EMPTIED_CELLS = 10
_MIN_REUSED_KEYS = 3
_COPY_DETECTOR = CopyDetector(min_distinct_count=50, min_distinct_share=math.nextafter(0.999, 1))  # exclusive bound
_PER_HOSPITAL_KEY_HINT = f'If each extract is a hospital with its own numbers, add "{EXTRACT_COLUMN}" to the key.'

_MIN_JOIN_MATCH_RATE = 0.05
_MIN_JOIN_ROWS, _MIN_JOIN_ROWS_PER_EXTRACT = 3, 10
_MIN_UNMATCHED_ROWS, _MIN_UNMATCHED_SHARE = 25, 0.1
_FAILED_JOIN_HINT = "Check that the two columns hold the same identifier in one format, or convert one in cohort.sql."

_SHARED_IDENTIFIER_MIN_SHARE, _SHARED_IDENTIFIER_MIN_STAYS = 0.05, 30


def make_backup_copy_issue(file: str, extract: str, consequence: str) -> BlockingIssue:
    """Return the issue for a `file` whose name suggests a backup. `consequence` says what loading it would do."""
    return BlockingIssue(
        EXTRACTS_AGREE,
        f"copy: {extract}",
        f"{file} is named like a backup copy, and {consequence}. "
        "Move it out of extracts/, or replace the original with it.",
    )


class TableColumnRoles(NamedTuple):
    """The names of a table's columns, by what the study uses them for."""

    used: set[str]
    outcome: set[str]  # the outcome, and the columns that it is computed from
    identifying: list[str]  # the stay, patient and date or, if the table has none of them, its join columns


def detect_accidental_overwrites(staging_table: StagingTable, roles: TableColumnRoles) -> Iterator[BlockingIssue]:
    """Yield an issue for each file that would replace or duplicate earlier rows by accident.

    Raise InputError, which cannot be accepted, if the order of conflicting files is ambiguous or rows would count
    twice.
    """
    if len(staging_table.files) < 2:
        return
    if not staging_table.key_sql:
        _check_no_duplicate_extracts(staging_table)
        for file in staging_table.files:
            if is_backup_name(file.extract):
                yield make_backup_copy_issue(file.name, file.extract, "its rows would be added to the original's")
    elif staging_table.has_duplicate_keys:
        # Report only the first kind that is found, since each can cause the kinds after it.
        yield from (
            list(_detect_overriding_copies(staging_table))
            or list(_detect_reused_keys(staging_table, roles))
            or _detect_emptied_cells(staging_table, roles)
        )


def _build_row_hash_sql(table: StagingTable) -> str:
    cells = ", ".join(quote_identifier(column) for column in table.column_types if column != EXTRACT_COLUMN)
    return f"(select *, hash({cells}) as __content from {table.staged_table_sql})"


def _detect_overriding_copies(table: StagingTable) -> Iterator[BlockingIssue]:
    """Yield an issue for each file that is named like a backup and would change rows of an earlier file."""
    conflicts = table.database.execute(
        f"""select distinct __extract, __latest from (
                select __extract, max(__extract) over same_key as __latest,
                       __content != arg_max(__content, __extract) over same_key as __differs
                from {_build_row_hash_sql(table)} window same_key as (partition by {table.key_sql})
            ) where __differs order by all"""
    ).fetchall()
    for earlier, later in ((table.files[first], table.files[last]) for first, last in conflicts):
        if earlier is later:  # loading rejects this, unless the keys became equal by normalization
            raise InputError(
                f"{later.name} has different rows whose key ({table.key_sql}) is the same number, once with and once "
                'without ".0". Keep one row per key.'
            )
        if is_backup_name(later.extract):
            yield make_backup_copy_issue(later.name, later.extract, f"would replace rows of {earlier.name}")
        elif reason := explain_ambiguous_order(earlier.extract, later.extract):
            raise InputError(
                f"{earlier.name} and {later.name} give different rows for one key. {reason} {_PER_HOSPITAL_KEY_HINT}"
            )


def _count_replaced_rows(table: StagingTable, new_rows_sql: str, aggregates_sql: str) -> list[tuple[Any, ...]]:
    """Return (file, earlier file, replaced row count, *aggregates) for each file that replaces rows.

    `aggregates_sql` can refer to a row of `new_rows_sql` as `new`, and to the row that it replaces as `old`.
    """
    same_key = " and ".join(
        f"new.{name} = old.{name}" for name in map(quote_identifier, table.study.tables[table.name].key)
    )
    result = table.database.execute(
        f"""select new.__extract, max(old.__extract), count(*), {aggregates_sql} from {new_rows_sql} new
            asof join {table.staged_table_sql} old on {same_key} and new.__extract > old.__extract
            group by 1 order by 1"""
    )
    return [(table.files[later], table.files[earlier], *counts) for later, earlier, *counts in result.fetchall()]


def _detect_reused_keys(table: StagingTable, roles: TableColumnRoles) -> Iterator[BlockingIssue]:
    """Yield an issue for each file that reuses keys for other stays.

    A correction may change the patient or the date, so a key is reused only if most identifying columns differ.
    """
    columns = [column for column in roles.identifying if column not in table.study.tables[table.name].key]
    if not columns:
        return
    changed_column_count_sql = " + ".join(
        f"coalesce(old.{name} != new.{name}, false)::int" for name in map(quote_identifier, columns)
    )
    for later, earlier, replaced_count, reused_count in _count_replaced_rows(
        table, table.staged_table_sql, f"count_if({changed_column_count_sql} > {len(columns) / 2})"
    ):
        if len(columns) > 1:
            min_reused_count: float = min(_MIN_REUSED_KEYS, replaced_count)
        else:  # one changed column is weaker evidence
            min_reused_count = max(_MIN_REUSED_KEYS, replaced_count / 2)
        if reused_count >= min_reused_count:
            yield BlockingIssue(
                IDENTIFIERS_SOUND,
                f"reused keys: {table.name} in {later.extract}",
                f"{later.name} would replace rows of {earlier.name} that have the same key ({table.key_sql}) "
                f"but another {' or '.join(columns)}, so those rows would be lost. If the key restarts in each file "
                f"or year, add a column to key under [tables.{table.name}] in study.toml, or remove key. "
                f"{_PER_HOSPITAL_KEY_HINT}",
            )


def _detect_emptied_cells(table: StagingTable, roles: TableColumnRoles) -> Iterator[BlockingIssue]:
    """Yield an issue for each file that replaces many values with nulls, as an old copy or a partial row would."""
    columns = sorted(roles.used & set(table.column_types))
    if not columns:
        return
    aggregates_sql = ", ".join(
        f"count_if({before}.{name} is not null and {after}.{name} is null)"
        for name in map(quote_identifier, columns)
        for before, after in (("old", "new"), ("new", "old"))  # the emptied count, then the filled count
    )
    # Ignore rows that a still later extract replaces.
    latest_rows_sql = (
        f"(from {table.staged_table_sql} qualify __extract = max(__extract) over (partition by {table.key_sql}))"
    )
    for later, earlier, replaced_count, *counts in _count_replaced_rows(table, latest_rows_sql, aggregates_sql):
        for column, emptied_count, filled_count in zip(columns, counts[::2], counts[1::2], strict=True):
            is_material = column in roles.outcome or emptied_count >= replaced_count / 2
            if is_material and emptied_count >= max(_MIN_EMPTIED_CELLS, 2 * filled_count):
                yield BlockingIssue(
                    EXTRACTS_AGREE,
                    f"emptied cells: {table.name} in {later.extract}",
                    f'{later.name} would empty the column "{column}" in many rows that earlier files, such as '
                    f"{earlier.name}, have filled. A later row replaces the whole earlier one. If it is an older "
                    "copy, move it out of extracts/. If it has corrections, include all of their columns.",
                )
                break


def _check_no_duplicate_extracts(table: StagingTable) -> None:
    """Raise InputError for a copied or cumulative extract of a table with no key, whose stays would count twice."""
    overlaps = table.database.execute(
        f"""select __extract, min(__first), count(*), count(distinct __content), avg((__first < __extract)::int) from (
                select __extract, __content, min(__extract) over (partition by __content) as __first
                from {_build_row_hash_sql(table)}
            ) group by __extract order by __extract"""
    ).fetchall()
    for later, earlier, row_count, distinct_count, overlap_share in overlaps:
        if _COPY_DETECTOR.is_copy(row_count, distinct_count, overlap_share):
            raise InputError(
                f"{table.files[later].name} repeats many rows of earlier files, such as {table.files[earlier].name}, "
                "and they would count twice. Remove the copy, or add key = [...] or snapshot = true "
                f"under [tables.{table.name}] in study.toml."
            )


def detect_failed_joins(
    join: Join, identifiers: list[TableColumn], staging_tables: dict[str, StagingTable]
) -> Iterator[BlockingIssue | Message]:
    """Yield an issue if `join` matches almost no row of either table, overall or within one extract.

    A low match rate on one side alone is normal, as when stays are joined to a table of deaths. It gives a warning
    only on a side whose rows should each find one of `identifiers`, the cohort's stays or patients.
    """
    left_matches = _count_join_matches(join.left, join.right, staging_tables)
    right_matches = _count_join_matches(join.right, join.left, staging_tables)
    both_sides = left_matches, right_matches

    def make_issue(accept_key: str, extract: str | None) -> BlockingIssue:
        def describe_side(side: TableColumn) -> str:
            files = staging_tables[side.table].files
            file = next((file for file in files if file.extract == extract), files[-1])
            return f'"{side.column}" in {file.name}'

        scope = "" if extract else ", or in the other files of these tables"
        sides = " with ".join(map(describe_side, join))
        cause = f"The join of {sides} matches almost no row there{scope}."
        return BlockingIssue(IDENTIFIERS_SOUND, accept_key, f"{cause} {_FAILED_JOIN_HINT}")

    for side, other_side, matches in ((join.left, join.right, left_matches), (join.right, join.left, right_matches)):
        match_count, row_count = CountRatio.pool_counts(matches.values())
        if other_side in identifiers and row_count - match_count >= max(
            _MIN_UNMATCHED_ROWS, _MIN_UNMATCHED_SHARE * row_count
        ):
            yield make_message(Code.ROWS_FIND_NO_STAY, table=side.table, column=side.column, other=other_side.table)
    accept_key = f"empty join: {join.left} with {join.right}"
    if all(_has_low_match_rate(CountRatio.pool_counts(side.values()), _MIN_JOIN_ROWS) for side in both_sides):
        yield make_issue(accept_key, None)
        return
    for extract in left_matches:
        if extract in right_matches and all(
            _has_low_match_rate(side[extract], _MIN_JOIN_ROWS_PER_EXTRACT) for side in both_sides
        ):
            yield make_issue(f"{accept_key} in {extract}", extract)


def _has_low_match_rate(match_rate: CountRatio, min_rows: int) -> bool:
    return match_rate.denominator >= min_rows and match_rate.numerator < _MIN_JOIN_MATCH_RATE * match_rate.denominator


def _count_join_matches(
    side: TableColumn, other_side: TableColumn, staging_tables: dict[str, StagingTable]
) -> dict[str, CountRatio]:
    """Return, by extract, how many of the non-null values of `side` occur in `other_side`."""
    table, other_table = staging_tables[side.table], staging_tables[other_side.table]
    cell, other_cell = f"a.{quote_identifier(side.column)}", f"b.{quote_identifier(other_side.column)}"
    condition = build_equality_condition(
        cell, table.column_types[side.column], other_cell, other_table.column_types[other_side.column]
    )
    result = table.database.execute(
        f"select __extract, count_if(exists (from {other_table.staged_table_sql} b where {condition})), count(*) "
        f"from {table.staged_table_sql} a where {cell} is not null group by 1 order by 1"
    )
    return {
        table.files[index].extract: CountRatio(match_count, row_count)
        for index, match_count, row_count in result.fetchall()
    }


def is_missing_identifier(identifiers: pd.Series) -> pd.Series:
    """Return a mask of the `identifiers` that are a missing-value token, such as "NULL"."""
    if not is_string_dtype(identifiers.dtype):
        return pd.Series(False, index=identifiers.index)
    return identifiers.astype("str").str.lower().isin(IDENTIFIER_MISSING_TOKENS)


def detect_shared_patient_identifier(
    patient_index: IndexArray, provenance: RowProvenance, study: Study
) -> Iterator[BlockingIssue]:
    """Yield an issue if one patient has so many stays that the identifier is probably a placeholder."""
    column = study.cohort.patient
    min_stay_count = max(_SHARED_IDENTIFIER_MIN_STAYS, _SHARED_IDENTIFIER_MIN_SHARE * len(patient_index))
    if column and np.bincount(patient_index).max() >= min_stay_count:
        fix = select_wording(
            for_file="add it for this column to the key missing of its table", for_arguments="make it NaN"
        )
        yield BlockingIssue(
            IDENTIFIERS_SOUND,
            f"shared patient: {column}",
            f"{provenance.describe_column_location(column)} has one identifier on {_SHARED_IDENTIFIER_MIN_SHARE:.0%} "
            "of the stays or more, which would count as one patient. "
            f"If it is a placeholder, such as 0 or 999999, {fix}. "
            f"Otherwise check that patient{format_section('cohort')} names the right column.",
        )
