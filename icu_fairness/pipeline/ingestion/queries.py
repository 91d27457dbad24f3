"""Fetch the study's queries into store/fetched/. Later stages treat each result as an extract file."""

from icu_fairness.extracts.discovery import UNPARTITIONED, ExtractFile
from icu_fairness.storage import query_cache
from icu_fairness.storage.filesystem import get_change_time
from icu_fairness.storage.workspace import Workspace
from icu_fairness.study import Study
from icu_fairness.types.progress import ProgressCallback, ProgressUpdate


def refresh_query_results(study: Study, workspace: Workspace, progress: ProgressCallback) -> None:
    """Run every query. If any fails, keep all the previous results. The caller must hold the workspace lock."""
    if not study.query_tables:
        return
    progress(ProgressUpdate("Querying the database"))
    from icu_fairness.extracts.databases.fetching import fetch_queries  # only queries need SQLAlchemy

    with workspace.create_temporary_directory() as directory:
        query_cache.replace_results(study, workspace, fetch_queries(study, directory))


def ensure_query_results(study: Study, workspace: Workspace, progress: ProgressCallback) -> None:
    """Run the queries only if one is new or edited, or its result is missing."""
    if not query_cache.has_current_results(study, workspace):
        refresh_query_results(study, workspace, progress)


def list_query_result_files(study: Study, workspace: Workspace) -> list[ExtractFile]:
    """Return an `ExtractFile` for each query. Its timestamps are 0 if the result has not been fetched."""
    files = []
    for table in study.query_tables:
        name = query_cache.get_result_name(table)
        path = workspace.resolve_path(name)
        timestamps = (path.stat().st_mtime, get_change_time(path.stat())) if path.exists() else (0.0, 0.0)
        files.append(ExtractFile(table, UNPARTITIONED, path, name, *timestamps))
    return files
