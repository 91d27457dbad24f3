"""A raw asset for each table, with a partition for each extract. DuckDB reads their Parquet files directly."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dagster as dg
import pyarrow.parquet as pq

from icu_fairness.errors import InputError
from icu_fairness.extracts.discovery import UNPARTITIONED, ExtractFile
from icu_fairness.extracts.loading import load_files
from icu_fairness.orchestration.data_versions import build_version_tags
from icu_fairness.orchestration.graph_layout import get_raw_asset_name
from icu_fairness.orchestration.redaction import redact_exceptions
from icu_fairness.orchestration.resources import StudyRun
from icu_fairness.pipeline import dag
from icu_fairness.pipeline.cache_keys import FileDigestCache
from icu_fairness.pipeline.cohort_sizes import suppress_small_count
from icu_fairness.storage.cache import evict_corrupt_files_on_error
from icu_fairness.study import Study

ROWS_VERSION_KEY = "rows_version"
_CODE_VERSION_TAG = "dagster/code_version"
_MAX_REPORTED_ERRORS = 5


def build_raw_asset(
    table: str, is_partitioned: bool, partitions_definition: dg.PartitionsDefinition
) -> dg.AssetsDefinition:
    code_version = dag.RAW.code_version

    @dg.asset(
        name=get_raw_asset_name(table),
        description=f'The rows of the table "{table}" as they were delivered, with the types that the study declares.',
        group_name="extracts",
        kinds={"parquet"},
        code_version=code_version,
        partitions_def=partitions_definition if is_partitioned else None,
        backfill_policy=dg.BackfillPolicy.single_run() if is_partitioned else None,
        output_required=not is_partitioned,
    )
    @redact_exceptions
    def raw_table(context: dg.AssetExecutionContext, run: dg.ResourceParam[StudyRun]) -> Iterator[Any]:
        extracts = set(context.partition_keys if is_partitioned else [UNPARTITIONED])
        state = run.get_state_after_fetch() if table in run.study.query_tables else run.initial_state
        path_by_file = {
            file: raw_file.parquet_path
            for file, raw_file in state.raw_files.items()
            if file.table == table and file.extract in extracts
        }
        unloaded_files = {file: path for file, path in path_by_file.items() if not path.exists()}
        error_by_file = load_files(unloaded_files, run.study.tables, run.progress)
        digests = FileDigestCache(run.workspace)
        for file, parquet_path in path_by_file.items():
            if file in error_by_file:
                continue
            version = digests.get_digest(parquet_path)
            metadata = {
                **_build_file_metadata(file, parquet_path, run.study),
                "read_again": file in unloaded_files,
                ROWS_VERSION_KEY: version,
            }
            if is_partitioned:
                # Not a MaterializeResult, which would cover the whole partition range, including failed partitions.
                tags = build_version_tags(version) | {_CODE_VERSION_TAG: code_version}
                yield dg.AssetMaterialization(context.asset_key, partition=file.extract, metadata=metadata, tags=tags)
            else:
                yield dg.MaterializeResult(metadata=metadata, data_version=dg.DataVersion(version))
        if error_by_file:
            raise InputError(_summarize_errors(list(map(str, error_by_file.values()))))

    return raw_table


def _build_file_metadata(file: ExtractFile, parquet_path: Path, study: Study) -> dict[str, Any]:
    with evict_corrupt_files_on_error([parquet_path]):
        parquet_metadata = pq.read_metadata(parquet_path)
    row_count = suppress_small_count(parquet_metadata.num_rows, study)
    return {
        "file": file.name,
        "key": ", ".join(study.tables[file.table].key) or "None, so no row replaces another.",
        "rows": "withheld" if row_count is None else row_count,
        "columns": parquet_metadata.num_columns,
    }


def _summarize_errors(messages: list[str]) -> str:
    lines = messages[:_MAX_REPORTED_ERRORS]
    if len(messages) > len(lines):
        lines.append(f"{len(messages) - len(lines)} more files of this table have errors.")
    return "\n".join(lines)
