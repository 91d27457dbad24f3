"""The stage cache in store/work/: each stage's value with its cache key. Every entry can be recomputed."""

import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from icu_fairness.errors import InputError, RunError, is_out_of_memory, join_truncated
from icu_fairness.storage.filesystem import write_atomically
from icu_fairness.storage.workspace import Workspace


class StageCache:
    """One file per value: its key as a line of JSON, followed by its pickle. Loaded values are memoized."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._loaded_values: dict[str, Any] = {}

    def get_path(self, name: str) -> Path:
        return self._workspace.prepare_path("work", f"{name}.value")

    def read_key(self, name: str) -> dict[str, Any] | None:
        """Return the key of the stored value `name`, or None if its file is missing or its key is corrupt."""
        try:
            with self.get_path(name).open("rb") as file:
                return dict(json.loads(file.readline()))
        except (FileNotFoundError, ValueError, TypeError):
            return None

    def load_value(self, name: str) -> Any:
        """Return the stored value `name`. If its pickle is corrupt, delete the file and raise RunError."""
        if name not in self._loaded_values:
            with self.get_path(name).open("rb") as file:
                file.readline()
                try:
                    self._loaded_values[name] = pickle.load(file)
                except Exception as error:  # a corrupt pickle can raise any exception
                    if is_out_of_memory(error):
                        raise
                    raise _delete_files_and_build_error([self.get_path(name)]) from None
        return self._loaded_values[name]

    def save_value(self, name: str, key: dict[str, Any], value: Any) -> None:
        with write_atomically(self.get_path(name)) as temporary_path, temporary_path.open("wb") as file:
            file.write(f"{json.dumps(key)}\n".encode())
            pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
        self._loaded_values[name] = value

    def delete_value(self, name: str) -> None:
        self._loaded_values.pop(name, None)
        self.get_path(name).unlink(missing_ok=True)


@contextmanager
def evict_corrupt_files_on_error(parquet_paths: list[Path]) -> Iterator[None]:
    """If the block fails and any of `parquet_paths` is corrupt, delete those files and raise a RunError that names
    them.
    """
    try:
        yield
    except Exception as error:
        has_known_cause = isinstance(error, InputError) or is_out_of_memory(error)
        if not has_known_cause and (corrupt_paths := [path for path in parquet_paths if _is_corrupt_parquet(path)]):
            raise _delete_files_and_build_error(corrupt_paths) from None
        raise


def _is_corrupt_parquet(path: Path) -> bool:
    import pyarrow as pa  # imported lazily: an audit of an unchanged study does not need it
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as file:
            pq.ParquetFile(file).scan_contents()
    except (pa.ArrowException, OSError) as error:
        return not (is_out_of_memory(error) or isinstance(error, PermissionError))
    return False


def _delete_files_and_build_error(corrupt_paths: list[Path]) -> RunError:
    for path in corrupt_paths:
        path.unlink(missing_ok=True)
    names = join_truncated([str(path) for path in corrupt_paths], max_items=3)
    return RunError(f"The cache in store/ was damaged, so this was deleted: {names}. Run again to rebuild it.")
