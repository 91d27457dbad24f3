"""The results of the study's queries, in store/fetched/. They are valid only as a complete set from one fetch."""

import filecmp
import hashlib
import json
from pathlib import Path

from icu_fairness.storage.filesystem import write_atomically
from icu_fairness.storage.source_manifest import delete_withdrawn_data
from icu_fairness.storage.workspace import Workspace
from icu_fairness.study import Study

_DIRECTORY_NAME = "fetched"
_MANIFEST_FILENAME = "queries.json"


def get_result_name(table: str) -> str:
    """Return the path of the result of `table`, relative to the study directory, as messages show it."""
    return f"store/{_DIRECTORY_NAME}/{table}.parquet"


def has_current_results(study: Study, workspace: Workspace) -> bool:
    """Return whether a result is cached for the current definition of every query."""
    try:
        stored_hashes = json.loads((workspace.store_directory / _DIRECTORY_NAME / _MANIFEST_FILENAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return stored_hashes == _hash_queries(study) and all(
        workspace.resolve_path(get_result_name(table)).exists() for table in study.query_tables
    )


def replace_results(study: Study, workspace: Workspace, result_paths: dict[str, Path]) -> None:
    """Move `result_paths`, keyed by table, into the cache. The caller must hold the workspace lock.

    A cached file with identical content is left in place, and so keeps its modification time.
    """
    manifest_path = workspace.prepare_path(_DIRECTORY_NAME, _MANIFEST_FILENAME)
    manifest_path.unlink(missing_ok=True)  # so that a kill cannot leave a valid mix of two fetches
    filecmp.clear_cache()
    for table, result_path in result_paths.items():
        cached_path = workspace.resolve_path(get_result_name(table))
        if not (cached_path.exists() and filecmp.cmp(result_path, cached_path, shallow=False)):
            with write_atomically(cached_path) as temporary_path:
                result_path.rename(temporary_path)
    with write_atomically(manifest_path) as temporary_path:
        temporary_path.write_text(json.dumps(_hash_queries(study)), encoding="utf-8")


def delete_unused_results(study: Study, workspace: Workspace) -> None:
    """Delete the results of removed queries, and all derived data. The caller must hold the workspace lock."""
    used_paths = {workspace.resolve_path(get_result_name(table)) for table in study.query_tables}
    unused_paths = [
        path
        for path in (workspace.store_directory / _DIRECTORY_NAME).glob("*")
        if path not in used_paths and path.name != _MANIFEST_FILENAME
    ]
    for path in unused_paths:
        path.unlink()
    if unused_paths:
        delete_withdrawn_data(workspace)


def _hash_queries(study: Study) -> dict[str, str]:
    return {
        name: hashlib.sha256(table.model_dump_json().encode()).hexdigest() for name, table in study.query_tables.items()
    }
