"""A study's directories (extracts/, reports/ and store/), its lock, and cache eviction.

store/ is in the study directory, unless store.txt gives another path. That path is not a key of study.toml, because the
history and the alert outbox must be found even while study.toml is invalid.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from filelock import BaseFileLock, FileLock

from icu_fairness.errors import InputError
from icu_fairness.storage.filesystem import TEMPORARY_PREFIX, remove_path

# In a raw file's Parquet metadata, as JSON: the error message of each invalid column.
COLUMN_ERRORS_METADATA_KEY = b"column_faults"
SOURCE_MANIFEST_FILENAME = "sources.json"
_LOCK_FILENAME = "run.lock"
_GITIGNORE_CONTENT = "# This folder holds patient data.\n*\n"
_POINTER_FILENAME = "store.txt"
_OWNER_FILENAME = ".study"  # in a relocated store; holds the path of its study directory


def _get_row_number_locator() -> Callable[[int], str]:
    return lambda row: f"row {row + 1}"


@dataclass(frozen=True)
class RawFile:
    """An extract file, and the path of the Parquet file that caches its parsed rows."""

    table: str
    extract: str
    name: str
    parquet_path: Path
    # It reads the file again, to map a row's index to a location such as "line 12".
    load_row_locator: Callable[[], Callable[[int], str]] = field(default=_get_row_number_locator, compare=False)


@dataclass(frozen=True)
class Workspace:
    """The paths of one study. Constructing it creates nothing."""

    study_directory: Path

    @property
    def extracts_directory(self) -> Path:
        return self.study_directory / "extracts"

    @property
    def reports_directory(self) -> Path:
        return self.study_directory / "reports"

    @cached_property
    def store_directory(self) -> Path:
        """The location of store/, for reading. Unlike `prepare_path`, this creates and changes nothing."""
        return _resolve_store_directory(self.study_directory)

    def resolve_path(self, name: str) -> Path:
        """Resolve `name`, a path relative to the study directory such as "store/ledger.sqlite", following store.txt."""
        if name.startswith("store/"):
            return self.store_directory / name.removeprefix("store/")
        return self.study_directory / name

    @property
    def is_initialized(self) -> bool:
        """Whether a command has run here. An unrelated directory that contains a store/ must not be modified."""
        # The lock file alone is insufficient, since Windows deletes it on release.
        return any((self.store_directory / name).exists() for name in (_LOCK_FILENAME, SOURCE_MANIFEST_FILENAME))

    def prepare_path(self, *parts: str) -> Path:
        """Return store/`parts`, after creating its parent directories and making store/ owner-only and git-ignored."""
        root = self.store_directory
        root.mkdir(mode=0o700, exist_ok=True)
        if root.stat().st_mode & 0o077:
            root.chmod(0o700)
        if root != self.study_directory / "store":
            _write_if_absent(root / _OWNER_FILENAME, str(self.study_directory.resolve()))
        _write_if_absent(root / ".gitignore", _GITIGNORE_CONTENT)
        path = root.joinpath(*parts)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return path

    @contextmanager
    def create_temporary_directory(self) -> Iterator[Path]:
        """Yield a directory for patient data. It is in store/, so that `evict_unused_files` deletes it after a kill."""
        # On Windows, a file cannot be deleted while a worker still maps it.
        with tempfile.TemporaryDirectory(
            prefix=TEMPORARY_PREFIX, dir=self.prepare_path(), ignore_cleanup_errors=True
        ) as directory:
            yield Path(directory)

    def get_lock(self) -> BaseFileLock:
        """Return the workspace lock, which admits one writer. It is re-entrant, and released when its process exits."""
        return FileLock(self.prepare_path(_LOCK_FILENAME), is_singleton=True)

    def evict_unused_files(self, keep: set[Path]) -> None:
        """Delete cached files not in `keep`, and killed runs' temporary files. The caller must hold the lock."""
        root = self.prepare_path()
        cached_paths = [*root.glob("raw/*/*"), *root.glob("work/*"), *root.glob("rejected/*")]
        temporary_paths = [*root.glob(f"{TEMPORARY_PREFIX}*"), *self.reports_directory.glob(f"{TEMPORARY_PREFIX}*")]
        for path in [*cached_paths, *temporary_paths]:
            if path not in keep:
                remove_path(path)


def check_output_writable(output_path: Path, workspace: Workspace) -> None:
    """Raise InputError if `output_path` belongs to the study, is not a regular file, or cannot be written."""
    resolved_path = output_path.resolve()
    config_paths = [(workspace.study_directory / name).resolve() for name in ("study.toml", _POINTER_FILENAME)]
    if resolved_path in config_paths or any(
        resolved_path.is_relative_to(directory.resolve())
        for directory in (workspace.extracts_directory, workspace.reports_directory, workspace.store_directory)
    ):
        raise InputError(
            f"{output_path} is among the study's own files (extracts/, reports/, store/). Give another --out."
        )
    if output_path.exists() and not output_path.is_file():
        raise InputError(f"{output_path} is not an ordinary file. Give --out a file's name.")
    try:
        tempfile.TemporaryFile(dir=output_path.parent).close()
    except OSError as error:
        raise InputError(f"{output_path} cannot be written: {error.strerror}. Give another --out.") from None


def _write_if_absent(path: Path, text: str) -> None:
    if not path.exists() or not path.stat().st_size:
        with suppress(OSError):  # then no patient data can be written there either
            path.write_text(text, encoding="utf-8")


def _resolve_store_directory(study_directory: Path) -> Path:
    """Return the path in store.txt, or store/ if that file is absent. Raise InputError if the path is unusable."""
    pointer_path, default_directory = study_directory / _POINTER_FILENAME, study_directory / "store"
    if not pointer_path.is_file():
        # Windows hides extensions, so users may append a second one.
        if (study_directory / f"{_POINTER_FILENAME}.txt").exists():
            raise InputError(f"{pointer_path}.txt has its extension twice. Rename it to {_POINTER_FILENAME}.")
        return default_directory
    store_directory = (study_directory / _read_store_pointer(pointer_path)).resolve()
    if store_directory == default_directory.resolve():
        return default_directory
    if any(store_directory.is_relative_to((study_directory / name).resolve()) for name in ("extracts", "reports")):
        raise InputError(f"{pointer_path} names a directory inside extracts/ or reports/. Name one outside them.")
    if not store_directory.parent.is_dir():
        raise InputError(
            f"{pointer_path} names {store_directory}, but {store_directory.parent} does not exist. "
            "Create it, or connect its disk."
        )
    if default_directory.exists():
        raise InputError(
            f"{pointer_path} names {store_directory}, but {default_directory} still exists. It holds the history and "
            f"the privacy ledger, so move that directory to {store_directory}."
        )
    _check_store_ownership(store_directory, study_directory.resolve())
    return store_directory


def _read_store_pointer(pointer_path: Path) -> Path:
    try:
        lines = pointer_path.read_text(encoding="utf-8-sig").strip().splitlines()
    except UnicodeError:
        raise InputError(f"{pointer_path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(lines) != 1:
        raise InputError(f"{pointer_path} must have one line, with the path of the directory that replaces store/.")
    return Path(lines[0].strip('"')).expanduser()  # Windows' "Copy as path" adds the quotation marks


def _check_store_ownership(store_directory: Path, study_directory: Path) -> None:
    """Reject another study's store or an unrelated directory: a store's files are evicted, and it has one history."""
    owner_path = store_directory / _OWNER_FILENAME
    if owner_path.exists():
        owner = owner_path.read_text(encoding="utf-8")
        if owner and owner != str(study_directory):
            raise InputError(
                f"{store_directory} is the store of the study in {owner}. Name another directory in "
                f"{_POINTER_FILENAME} or, if this is that study and it has moved, delete {owner_path}."
            )
    elif store_directory.exists() and not _is_empty_or_store(store_directory):
        raise InputError(
            f"{_POINTER_FILENAME} names {store_directory}, which holds other files. Name a new or an empty directory."
        )


def _is_empty_or_store(path: Path) -> bool:
    """Return whether `path` is a directory that is empty, or holds a moved store or databases restored from a backup.

    This is not `Workspace.is_initialized`: a restored database is no evidence that a command has run, and a lock file
    may be another program's.
    """
    store_filenames = (SOURCE_MANIFEST_FILENAME, "history.sqlite", "ledger.sqlite")
    return path.is_dir() and (any((path / name).exists() for name in store_filenames) or not any(path.iterdir()))
