"""Cache keys, and the fingerprints of settings, files, source code and libraries that they are built from."""

import contextlib
import hashlib
import json
import time
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from icu_fairness.errors import InputError, join_truncated
from icu_fairness.storage.filesystem import get_change_time, write_atomically
from icu_fairness.storage.workspace import Workspace
from icu_fairness.study import find_changed_keys, flatten_settings

_FINGERPRINT_LENGTH = 20
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_CORE_LIBRARIES = [
    "icu-fairness", "aif360", "diffprivlib", "duckdb", "fairlearn", "imbalanced-learn",
    "numpy", "pandas", "pyarrow", "scikit-learn", "scipy",
]  # fmt: skip
# On a file system with coarse timestamps, a file can change twice within this interval and keep the same times.
_TIMESTAMP_RESOLUTION_SECONDS = 2


def compute_fingerprint(*parts: Any) -> str:
    """Return a truncated SHA-256 of `parts`, which must be JSON-serializable. Key order matters, as in study.toml."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:_FINGERPRINT_LENGTH]


@cache
def get_core_library_versions() -> dict[str, str]:
    return {library: metadata.version(library) for library in _CORE_LIBRARIES}


@cache
def get_library_version(distribution: str) -> str | None:
    """Return the version of `distribution`, or None if it is not installed, as an optional one may not be."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def compute_code_fingerprint(excluded_packages: Collection[str] = ()) -> str:
    """Return a fingerprint of our source outside `excluded_packages`, and of the core libraries' versions."""
    return compute_fingerprint(_compute_source_fingerprint(frozenset(excluded_packages)), get_core_library_versions())


@cache
def _compute_source_fingerprint(excluded_packages: frozenset[str]) -> str:
    return compute_fingerprint(list(select_source_digests(excluded_packages).values()))


def select_source_digests(excluded_packages: Collection[str]) -> dict[Path, str]:
    """Return each source file's digest by relative path, omitting the top-level `excluded_packages` or modules."""
    digests = _hash_source_files()
    package_by_path = {path: path.parts[0].removesuffix(".py") for path in digests}
    if unknown_packages := set(excluded_packages) - set(package_by_path.values()):
        raise ValueError(
            f"excluded_packages has names that are not in {_PACKAGE_DIRECTORY.name}: {sorted(unknown_packages)}"
        )
    return {path: digest for path, digest in digests.items() if package_by_path[path] not in excluded_packages}


@cache
def _hash_source_files() -> dict[Path, str]:
    """Cached, so that the digests describe the code that this process loaded, even if the files change later."""
    sources = sorted(path for path in _PACKAGE_DIRECTORY.rglob("*") if path.suffix in (".py", ".html", ".css", ".po"))
    return {
        path.relative_to(_PACKAGE_DIRECTORY): compute_fingerprint(path.read_text(encoding="utf-8")) for path in sources
    }


class FileDigestCache:
    """Caches file digests by inode, size and timestamps, so that polling does not read every file again."""

    def __init__(self, workspace: Workspace) -> None:
        self._path = workspace.prepare_path("digests.json")
        self._stored_digests: dict[str, str] = {}
        self._current_digests: dict[str, str] = {}
        with contextlib.suppress(FileNotFoundError, ValueError):
            self._stored_digests = json.loads(self._path.read_bytes())

    def get_digest(self, path: Path) -> str:
        try:
            stat = path.stat()
            key = f"{path} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
            digest = self._stored_digests.get(key)
            if digest is None:
                with path.open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()[:_FINGERPRINT_LENGTH]
        except (PermissionError, FileNotFoundError) as error:
            raise InputError(f"{path}: {error.strerror}. Make it readable, or remove it.") from None
        if time.time() - get_change_time(stat) > _TIMESTAMP_RESOLUTION_SECONDS:
            self._current_digests[key] = digest
        return digest

    def save_digests(self) -> None:
        """Persist the digests that were requested from this instance, and drop all others."""
        if self._current_digests != self._stored_digests:
            with contextlib.suppress(OSError), write_atomically(self._path) as temporary_path:  # the cache is optional
                temporary_path.write_text(json.dumps(self._current_digests))


@dataclass(frozen=True)
class StageKey:
    """The cache key of one node: everything that its value depends on."""

    name: str
    inputs: dict[str, str]  # each input's version, by name
    settings: dict[str, Any]  # the stage's projection of the study
    code: str  # Stage.code_version

    @property
    def version(self) -> str:
        return compute_fingerprint(self.name, self.inputs, self.settings, self.code)

    def describe_changes_since(self, stored_key: "StageKey") -> list[str]:
        """Return how this key differs from `stored_key`, or an empty list if their versions are equal."""
        if self.version == stored_key.version:
            return []
        reasons = []
        if changed_settings := find_changed_keys(
            flatten_settings(self.settings), flatten_settings(stored_key.settings)
        ):
            reasons.append(f"study.toml has changed {join_truncated(changed_settings)}")
        if changed_inputs := find_changed_keys(self.inputs, stored_key.inputs):
            reasons.append(f"its input has changed: {join_truncated(changed_inputs)}")
        if self.code != stored_key.code:
            reasons.append("its code, or a library, has changed")
        return reasons or ["study.toml lists the same things in another order"]
