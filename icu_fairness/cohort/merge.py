"""Merge the extracts: stage and deduplicate each table in DuckDB, run the study's SQL, and trace its rows."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import duckdb
import numpy as np
import pandas as pd

from icu_fairness.cohort.attrition import TableLinkage
from icu_fairness.cohort.batches import RowProvenance
from icu_fairness.cohort.cell_sources import CellSource
from icu_fairness.cohort.comparisons import ComparisonFinder
from icu_fairness.cohort.database import create_database, get_column_types, query_scalar
from icu_fairness.cohort.identifiers import group_linked_columns, normalize_identifiers
from icu_fairness.cohort.lineage import Lineage, TableColumn, find_referenced_columns, find_upstream_columns
from icu_fairness.cohort.query import LEAD_ROW_COLUMN, CohortQuery
from icu_fairness.cohort.staging import StagingTable
from icu_fairness.cohort.validation.blocking_issues import BlockingIssue, raise_unless_accepted
from icu_fairness.cohort.validation.column_types import check_time_zone_is_stated, detect_text_ordering
from icu_fairness.cohort.validation.integrity import TableColumnRoles, detect_accidental_overwrites, detect_failed_joins
from icu_fairness.storage.workspace import RawFile
from icu_fairness.study import DEFAULT_TIME_ZONE, Study
from icu_fairness.types.arrays import IndexArray
from icu_fairness.types.messages import Message
from icu_fairness.types.patient_data import FileProfile
from icu_fairness.types.result import Attrition
from icu_fairness.types.sql import quote_identifier, quote_literal


@dataclass(frozen=True, repr=False)
class MergedRows:
    """The cohort's rows before they are validated."""

    rows: pd.DataFrame  # those of the study's required columns that the SQL returns
    all_columns: list[str]  # every column that the SQL returns, for spelling hints
    attrition: Attrition
    provenance: RowProvenance = field(default_factory=RowProvenance)
    file_profiles: list[list[FileProfile]] = field(default_factory=list)  # by table
    notes: list[Message] = field(default_factory=list)
    excluded_outcomes: pd.Series | None = None  # of the rows that the SQL leaves out, where they can be traced

    @classmethod
    def from_frame(cls, rows: pd.DataFrame) -> Self:
        return cls(rows, list(rows), Attrition(tables=[], lead_table=None, left_out=0, rows=len(rows)))


def merge_extracts(study: Study, files: list[RawFile], database_path: Path) -> MergedRows:
    """Write the cohort to a new database at `database_path`, and return its rows. `files` is ordered oldest first."""
    query = CohortQuery(study.sql)
    used_columns = find_referenced_columns(query.statement) | set(study.required_columns)
    with create_database(database_path) as database:
        # The default is the machine's zone.
        database.execute(f"set TimeZone = {quote_literal(study.schedule.timezone or DEFAULT_TIME_ZONE)}").fetchall()
        staging_tables = {
            name: StagingTable(database, study, name, [file for file in files if file.table == name])
            for name in study.tables
        }
        for table in staging_tables.values():
            table.load_extracts(used_columns)
        check_time_zone_is_stated(staging_tables, used_columns, study)
        lineage = Lineage(query.statement, {name: list(table.column_types) for name, table in staging_tables.items()})
        results = _deduplicate_tables(staging_tables, lineage, used_columns, study)
        notes = raise_unless_accepted((item for item in results if isinstance(item, BlockingIssue)), study.accept)
        notes += [item for item in results if isinstance(item, Message)]

        # The study's SQL may read these tables, but no file or URL.
        database.execute("set enable_external_access = false").fetchall()
        query.create_cohort(database)
        all_columns = list(get_column_types(database, "cohort"))
        lead_table = query.find_lead_table(list(staging_tables))
        columns = [column for column in study.required_columns if column in all_columns]
        rows, lead_row_ids = _fetch_cohort_rows(database, columns, query.build_traced_sql() if lead_table else None)

        excluded_count = None
        if lead_table:
            excluded_count = _count_excluded_lead_rows(database, lead_table, len(rows), lead_row_ids)
        has_all_lead_rows = lead_row_ids is not None and not excluded_count
        join_column_sets, linkages = group_linked_columns([], lineage.find_joins()), {}
        for name, table in staging_tables.items():
            is_lead = name == lead_table
            linkages[name] = TableLinkage(table, lineage, join_column_sets, is_lead, is_lead and has_all_lead_rows)
        provenance = _trace_row_provenance(rows, lead_row_ids, linkages)
        profiles = [linkage.profile_files() for linkage in linkages.values()]
        outcome = lineage.trace_column(study.cohort.outcome)
        excluded_outcomes = linkages[outcome.table].fetch_unmatched_values(outcome.column) if outcome else None
        attrition = Attrition(
            tables=[linkage.compute_attrition() for linkage in linkages.values()],
            lead_table=lead_table,
            left_out=excluded_count,
            rows=len(rows),
        )
        return MergedRows(rows, all_columns, attrition, provenance, profiles, notes, excluded_outcomes)


def _deduplicate_tables(
    staging_tables: dict[str, StagingTable], lineage: Lineage, used_columns: set[str], study: Study
) -> list[BlockingIssue | Message]:
    """Normalize the identifiers and deduplicate each table. Return the issues and warnings that this finds."""
    cohort, joins = study.cohort, lineage.find_joins()
    stay, patient, date = (
        lineage.trace_column(column) if column else None for column in (cohort.stay, cohort.patient, cohort.date)
    )
    keys = [TableColumn(name, column) for name in staging_tables for column in study.tables[name].key]
    identifiers, comparisons = list(filter(None, [stay, patient])), ComparisonFinder(lineage)
    lookups = comparisons.find_lookups()
    linked_column_sets = group_linked_columns([*keys, *identifiers], joins + lookups)
    identifier_issues = [
        issue for columns in linked_column_sets for issue in normalize_identifiers(columns, staging_tables)
    ]
    issues: list[BlockingIssue | Message] = [*identifier_issues]
    if all(issue.accept_key in study.accept for issue in identifier_issues):  # lost digits would explain a failed join
        for join in joins:
            issues += detect_failed_joins(join, identifiers, staging_tables)
        for lookup in lookups:  # it may be meant to match nothing, as in a list of exclusions
            issues += (
                item for item in detect_failed_joins(lookup, identifiers, staging_tables) if isinstance(item, Message)
            )
    ordered_columns = comparisons.find_ordered_columns([item for columns in linked_column_sets for item in columns])
    issues += detect_text_ordering(ordered_columns, staging_tables)

    row_selection_columns = find_upstream_columns(set(), lineage.statement)
    outcome_inputs = find_upstream_columns({cohort.outcome}, lineage.statement) - row_selection_columns
    outcome_columns = {cohort.outcome} | outcome_inputs
    for name, table in staging_tables.items():
        role_columns = [source.column for source in (stay, patient, date) if source and source.table == name]
        join_columns = list(dict.fromkeys(side.column for join in joins for side in join if side.table == name))
        roles = TableColumnRoles(used_columns, outcome_columns, role_columns or join_columns)
        issues += detect_accidental_overwrites(table, roles)
        table.deduplicate_rows()
    return issues


def _fetch_cohort_rows(
    database: duckdb.DuckDBPyConnection, columns: list[str], traced_sql: str | None
) -> tuple[pd.DataFrame, IndexArray | None]:
    """Return `columns` of the cohort and, if `traced_sql` is usable, each row's rowid in the lead table (or -1)."""
    names = ", ".join(f"{quote_identifier(column)} as {quote_identifier(column)}" for column in columns) or "null"
    if traced_sql and columns and _run_and_verify_traced_query(database, traced_sql, columns):
        rows = _convert_to_frame(
            database.sql(f"select {names}, coalesce({LEAD_ROW_COLUMN}, -1) as {LEAD_ROW_COLUMN} from __traced")
        )
        database.execute("drop table __traced").fetchall()
        return rows, rows.pop(LEAD_ROW_COLUMN).to_numpy()
    return _convert_to_frame(database.sql(f"select {names} from cohort")), None


def _convert_to_frame(rows: duckdb.DuckDBPyRelation) -> pd.DataFrame:
    """Fetch text columns through Arrow, since `df()` would create a Python object for every cell."""
    text_columns = [name for name, sql_type in zip(rows.columns, rows.types, strict=True) if sql_type == "VARCHAR"]
    other_columns = [name for name in rows.columns if name not in text_columns]
    parts = [rows.project(", ".join(map(quote_identifier, other_columns))).df()] if other_columns else []
    if text_columns:
        parts.append(rows.project(", ".join(map(quote_identifier, text_columns))).to_arrow_table().to_pandas())
    return pd.concat(parts, axis=1)[rows.columns]


def _run_and_verify_traced_query(database: duckdb.DuckDBPyConnection, traced_sql: str, columns: list[str]) -> bool:
    """Run `traced_sql` into the table __traced, and return whether it gives the same rows as the cohort.

    DuckDB regenerates `traced_sql` from the syntax tree, so it may not be equivalent to the study's SQL.
    """
    names = ", ".join(map(quote_identifier, columns))
    try:
        query = f"select {names}, {LEAD_ROW_COLUMN} from ({traced_sql})"
        database.execute(f"create temp table __traced as {query}").fetchall()
    except (duckdb.BinderException, duckdb.ParserException):
        return False
    digests = {query_scalar(database, f"select sum(hash({names})) from {table}") for table in ("cohort", "__traced")}
    return len(digests) == 1


def _count_excluded_lead_rows(
    database: duckdb.DuckDBPyConnection, lead_table: str, cohort_row_count: int, lead_row_ids: IndexArray | None
) -> int:
    lead_row_count = query_scalar(database, f"select count(*) from {quote_identifier(lead_table)}")
    if lead_row_ids is None:
        return max(lead_row_count - cohort_row_count, 0)
    return lead_row_count - int(np.count_nonzero(np.bincount(lead_row_ids + 1)[1:]))


def _trace_row_provenance(
    rows: pd.DataFrame, lead_row_ids: IndexArray | None, linkages: dict[str, TableLinkage]
) -> RowProvenance:
    """Find each row's extract: by its rowid in the lead table or else by its stay, in a table with several files."""
    primary = max(linkages.values(), key=lambda linkage: linkage.is_lead)
    sources = {column: primary.lineage.trace_column(column) for column in rows}
    files_by_column = {
        column: (linkages[source.table] if source else primary).staging_table.files
        for column, source in sources.items()
    }
    stay, patient = primary.staging_table.study.cohort.stay, primary.staging_table.study.cohort.patient
    cell_sources = {
        column: CellSource(
            files_by_column[column],
            source.column,
            {
                name: table_column
                for name in filter(None, (stay, patient))
                if (table_column := linkages[source.table].find_table_column(name))
            },
        )
        for column, source in sources.items()
        if source
    }
    for linkage in sorted(linkages.values(), key=lambda linkage: not linkage.is_lead):
        table = linkage.staging_table
        if len(table.files) > 1 and linkage.is_lead and lead_row_ids is not None:
            extract_index = np.append(table.get_extract_indices(), -1)[lead_row_ids]
        elif len(table.files) > 1 and (column := linkage.find_table_column(stay)):
            latest_extracts = table.database.sql(
                f"select {quote_identifier(column)} as stay, max(__extract) as extract_index "
                f"from {table.staged_table_sql} group by 1"
            ).df()
            extract_by_stay = latest_extracts.set_index("stay")["extract_index"]
            extract_index = rows[stay].map(extract_by_stay).fillna(-1).to_numpy(dtype=np.intp)
        else:
            continue
        return RowProvenance(files_by_column, cell_sources, table.files, extract_index, table.correction_extracts)
    return RowProvenance(files_by_column, cell_sources)
