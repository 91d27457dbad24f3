"""The manifest of extract files whose rows are in store/, so that deleting a file also deletes its patient data.

It depends on neither study.toml nor valid extracts, so the deletion also happens when an audit is rejected.
"""

import json
from collections.abc import Collection

from icu_fairness.storage.filesystem import write_atomically
from icu_fairness.storage.workspace import SOURCE_MANIFEST_FILENAME, RawFile, Workspace

# The write-ahead log that an analyst's connection may leave contains rows too.
_DERIVED_FILENAMES = ("cohort.duckdb", "cohort.duckdb.wal", "predictions.parquet")


def add_sources(workspace: Workspace, files: Collection[RawFile]) -> None:
    """Add `files` to the manifest, before any of their rows is stored. The caller must hold the workspace lock."""
    _write_manifest(workspace, (_read_manifest(workspace) or {}) | _build_entries(workspace, files))


def set_sources(workspace: Workspace, files: Collection[RawFile]) -> None:
    """Replace the manifest with `files`, once no other file's rows remain. The caller must hold the workspace lock."""
    _write_manifest(workspace, _build_entries(workspace, files))


def delete_withdrawn_data(workspace: Workspace) -> None:
    """Delete everything that may hold rows of a deleted extract file. The caller must hold the workspace lock."""
    entries = _read_manifest(workspace)
    remaining_entries = {
        name: raw_path for name, raw_path in (entries or {}).items() if workspace.resolve_path(name).exists()
    }
    if remaining_entries == entries:
        return
    for name in _DERIVED_FILENAMES:
        workspace.prepare_path(name).unlink(missing_ok=True)
    workspace.evict_unused_files(keep={workspace.store_directory / raw_path for raw_path in remaining_entries.values()})
    _write_manifest(workspace, remaining_entries)  # last, so that the next run repeats an interrupted deletion


def _build_entries(workspace: Workspace, files: Collection[RawFile]) -> dict[str, str]:
    return {file.name: file.parquet_path.relative_to(workspace.store_directory).as_posix() for file in files}


def _read_manifest(workspace: Workspace) -> dict[str, str] | None:
    """Return each extract file's raw Parquet path. None, for an unreadable manifest, invalidates the cache."""
    try:
        return dict(json.loads(workspace.prepare_path(SOURCE_MANIFEST_FILENAME).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _write_manifest(workspace: Workspace, entries: dict[str, str]) -> None:
    if entries != _read_manifest(workspace):
        with write_atomically(workspace.prepare_path(SOURCE_MANIFEST_FILENAME)) as temporary_path:
            temporary_path.write_text(json.dumps(entries), encoding="utf-8")
