"""Load the stays for `predict --extracts`, requiring only the tables and columns that the model reads."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from icu_fairness.cohort.query import find_query_dependencies
from icu_fairness.errors import InputError, join_truncated
from icu_fairness.extracts.discovery import (
    UNPARTITIONED,
    ExtractFile,
    FileInventory,
    discover_extracts,
    resolve_extracts_directory,
)
from icu_fairness.extracts.loading import read_file
from icu_fairness.pipeline import stages
from icu_fairness.pipeline.ingestion.scratch import ScratchLoader, open_scratch_loader
from icu_fairness.pipeline.predictions import is_prediction_file
from icu_fairness.pipeline.staleness import StudyState
from icu_fairness.report.messages import render_message
from icu_fairness.storage.workspace import RawFile
from icu_fairness.study import Study, Table
from icu_fairness.types.patient_data import Stays, StaysToPredict


def load_prediction_input(
    extracts_directory: Path, input_columns: set[str], state: StudyState, audited_stays: Stays
) -> StaysToPredict:
    """Read and merge the files in `extracts_directory` as the audit does its own extracts.

    `input_columns` are the cohort columns that the model reads. A table that they do not depend on may be absent.
    """
    study = _replace_queries_with_files(state.study)
    extracts_directory = resolve_extracts_directory(extracts_directory)
    schemas = {table: _read_audited_schema(table, state) for table in study.tables}
    output_columns = {*input_columns, *filter(None, [study.cohort.stay or study.cohort.patient])}
    columns_by_table = {table: schema.names for table, schema in schemas.items()}
    dependencies = find_query_dependencies(output_columns, columns_by_table, study)
    inventory = discover_extracts(
        study, extracts_directory, required_tables=dependencies.tables, directory_label=str(extracts_directory)
    )
    _check_all_files_matched(inventory, extracts_directory)
    with open_scratch_loader(state.workspace) as scratch_loader:
        raw_files = [
            _load_input_file(file, study, dependencies.columns, schemas[file.table], scratch_loader)
            for file in inventory.files
        ]
        raw_files += [
            scratch_loader.write_rows(schemas[table].empty_table(), table, UNPARTITIONED, f'the absent table "{table}"')
            for table in study.tables
            if not any(file.table == table for file in raw_files)
        ]
        merged = scratch_loader.merge_tables(raw_files, study)
    if merged.attrition.left_out and not merged.attrition.rows:
        raise InputError(
            f'cohort.sql leaves out every row of "{merged.attrition.lead_table}" in {extracts_directory}. '
            "Check its filters, and deliver each table that it joins without LEFT."
        )
    return stages.make_stays_to_predict(merged, audited_stays, study)


def _replace_queries_with_files(study: Study) -> Study:
    """Return a copy of `study` in which each query table is read from a file with the table's name."""
    file_tables = {
        name: table.model_copy(update={"files": name, "database": None, "query": None})
        for name, table in study.query_tables.items()
    }
    return study.model_copy(update={"tables": study.tables | file_tables})


def _read_audited_schema(table: str, state: StudyState) -> pa.Schema:
    schemas = [pq.read_schema(file.parquet_path) for file in state.raw_files.values() if file.table == table]
    return pa.unify_schemas(schemas).remove_metadata()


def _check_all_files_matched(inventory: FileInventory, extracts_directory: Path) -> None:
    if inventory.incomplete:
        cause = render_message(inventory.incomplete_extract_notes[0])
        raise InputError(f"{extracts_directory}: {cause} Add the file, or remove the extract.")
    if unmatched_names := [name for name in inventory.unmatched_data_files if not is_prediction_file(Path(name))]:
        raise InputError(
            "The stays in these files would get no prediction, since the name or the format matches no table: "
            f"{join_truncated(unmatched_names)}. Give each a supported format and a name that matches its table's "
            f"files pattern in study.toml, or move it out of {extracts_directory}."
        )


def _load_input_file(
    file: ExtractFile,
    study: Study,
    required_columns: set[str],
    audited_schema: pa.Schema,
    scratch_loader: ScratchLoader,
) -> RawFile:
    """Load `file`, filling absent unused columns with nulls of their `audited_schema` type so that cohort.sql runs."""
    table = study.tables[file.table]
    # Without cohort.stay, the unused columns identify the rows in the output, so they keep their types.
    lenient_table = (
        _drop_unused_type_declarations(required_columns, table)
        if study.cohort.stay
        else _mark_unused_columns_optional(required_columns, table)
    )
    rows = read_file(file, lenient_table)
    unparsed_columns = {*table.numbers, *table.dates} - {*lenient_table.numbers, *lenient_table.dates}
    rows = rows.drop_columns([name for name in rows.column_names if name in unparsed_columns])
    for field in audited_schema:
        if field.name not in rows.column_names:
            if field.name in required_columns and field.name not in table.optional:
                raise InputError(f'{file.name} has no column "{field.name}", which the model needs. Add it.')
            rows = rows.append_column(field, pa.nulls(rows.num_rows, field.type))
    return scratch_loader.write_rows(rows, file.table, file.extract, file.name)


def _mark_unused_columns_optional(required_columns: set[str], table: Table) -> Table:
    return table.model_copy(update={"optional": [*table.optional, *(set(table.required_columns) - required_columns)]})


def _drop_unused_type_declarations(required_columns: set[str], table: Table) -> Table:
    used_columns = {*required_columns, *table.key}
    declarations = {
        kind: [column for column in getattr(table, kind) if column in used_columns] for kind in ("numbers", "dates")
    }
    return _mark_unused_columns_optional(required_columns, table).model_copy(update=declarations)
