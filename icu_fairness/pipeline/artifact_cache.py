"""A run's view of the stage cache, which loads only values that are fresh for its `StudyState`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from icu_fairness.errors import RunError, join_truncated
from icu_fairness.pipeline import dag
from icu_fairness.pipeline.staleness import StudyState, format_partition_name
from icu_fairness.storage.cache import StageCache
from icu_fairness.storage.filesystem import write_atomically
from icu_fairness.storage.source_manifest import set_sources

T = TypeVar("T")


class ArtifactCache:
    """Loads and saves node values under the keys of one `state`. The caller must hold the workspace lock."""

    def __init__(self, state: StudyState, discard: bool = False) -> None:
        """If `discard` is set, delete every cached value first, so that all are recomputed."""
        if state.unloaded_files:
            raise _build_staleness_error(state)
        self.state, self._cache = state, StageCache(state.workspace)
        if discard:
            for name in state.nodes:
                self._cache.delete_value(name)
        self.stale_at_start = state.find_stale_assets()

    def is_fresh(self, name: str) -> bool:
        return not self.state.get_stale_reasons(name)

    def load_value(self, name: str) -> Any:
        """Return the cached value `name`. Raise RunError, with the reasons, if it is stale."""
        if not self.is_fresh(name):
            raise _build_staleness_error(self.state)
        return self._cache.load_value(name)

    def save_value(self, name: str, value: Any) -> None:
        """Store `value` under the expected key of `name`, unless the cached value is fresh."""
        if not self.is_fresh(name):
            self._cache.save_value(name, asdict(self.state.expected_keys[name]), value)
            if self.state.nodes[name].stage.is_keyed_by_value:
                # Downstream keys contain this value. Copying the state clears its cached `expected_keys`.
                self.state = replace(self.state)
                self.stale_at_start = self.stale_at_start | self.state.find_stale_assets()

    @property
    def mitigated_attribute(self) -> str:
        """The attribute that the methods adjust for."""
        if dag.MITIGATED_ATTRIBUTE.name in self.state.nodes:
            return self.load_value(dag.MITIGATED_ATTRIBUTE.name)
        return self.state.study.mitigated_attribute

    def get_or_compute(self, name: str, compute: Callable[[], T]) -> T:
        """Return the cached value `name` if it is fresh, and otherwise `compute()`, which the caller must save."""
        return self._cache.load_value(name) if self.is_fresh(name) else compute()

    @contextmanager
    def publish_file(self, name: str) -> Iterator[Path]:
        """Yield a temporary path for the file that the node `name` publishes in store/. Rename it on success."""
        filename = self.state.nodes[name].stage.published_filename
        assert filename is not None
        with write_atomically(self.state.workspace.prepare_path(filename)) as temporary_path:
            yield temporary_path
            # Otherwise a crash after the rename would leave the old cache key marking the new file as fresh.
            self._cache.delete_value(name)

    def evict_unused_files(self) -> None:
        """Delete the cached files that `state` does not use, and remove their sources from the manifest."""
        raw_paths = [file.parquet_path for file in self.state.raw_files.values()]
        value_paths = [self._cache.get_path(name) for name in self.state.nodes if self.is_fresh(name)]
        self.state.workspace.evict_unused_files(keep={*raw_paths, *value_paths})
        publishing_nodes = [name for name, node in self.state.nodes.items() if node.stage.published_filename]
        if all(self.is_fresh(name) for name in publishing_nodes):
            set_sources(self.state.workspace, self.state.raw_files.values())


def _build_staleness_error(state: StudyState) -> RunError:
    """List every stale asset, not only the requested one, so that one more run is sufficient."""
    names_by_reason: dict[str, list[str]] = {}
    if state.unloaded_files:
        names_by_reason["new or changed files"] = [
            join_truncated([format_partition_name(file) for file in state.unloaded_files], max_items=20)
        ]
    for name, reasons in state.find_stale_assets().items():
        names_by_reason.setdefault("; ".join(reasons), []).append(name)
    descriptions = [f"{', '.join(names)} ({reason})" for reason, names in names_by_reason.items()]
    return RunError(
        f"These are stale: {'; '.join(descriptions)}. Materialize them together, or run `icu-fairness audit`."
    )


def evict_unused_raw_files(state: StudyState) -> None:
    """Delete the raw and quarantined rows of a rejected delivery, when no run is due. The caller must hold the lock."""
    raw_paths = [file.parquet_path for file in state.raw_files.values()]
    state.workspace.evict_unused_files(keep={*raw_paths, *state.workspace.prepare_path("work").glob("*.value")})
