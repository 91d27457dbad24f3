"""Create and open the study's own Dagster instance, whose home is store/dagster/."""

import contextlib
import os
import re
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import dagster as dg
from dagster._core.instance import InstanceRef

from icu_fairness.errors import DISK_FULL_MESSAGE, RunError, format_redacted_error
from icu_fairness.orchestration.standalone.event_log import PooledSqliteEventLogStorage
from icu_fairness.pipeline.cache_keys import compute_fingerprint
from icu_fairness.storage.filesystem import write_atomically
from icu_fairness.storage.workspace import Workspace

_SPECIAL_CHARACTERS = re.compile(r"[][*?%#]")


def open_instance(workspace: Workspace) -> dg.DagsterInstance:
    """Open the instance, creating it if needed. Raise a RunError that omits the library's message if it is unusable."""
    home = workspace.prepare_path("dagster")
    try:
        instance = _load_instance(ensure_dagster_home(workspace))
        instance.run_storage  # noqa: B018 (connects on first use)
    except (OSError, MemoryError, RunError):
        raise
    except Exception as error:  # its message may hold a password
        if format_redacted_error(error) == DISK_FULL_MESSAGE:
            raise RunError(DISK_FULL_MESSAGE) from None
        raise RunError(
            f"Dagster's storage cannot be opened. If {home / 'dagster.yaml'} names "
            "PostgreSQL, check that the postgres extra is installed, that its variable is set and begins with "
            f"postgresql+psycopg2://, and that the server is reachable. Otherwise free disk space, or delete {home}."
        ) from None
    return instance


def ensure_dagster_home(workspace: Workspace) -> Path:
    """Return the Dagster home. Create it atomically if it is missing: a partly created schema would be unusable."""
    home = _get_glob_safe_path(workspace.prepare_path()) / "dagster"
    if not home.exists():
        with workspace.get_lock():
            if not home.exists():
                with write_atomically(home) as temporary_directory:
                    temporary_directory.mkdir(mode=0o700)
                    (temporary_directory / "dagster.yaml").write_bytes(
                        files(__package__).joinpath("dagster.yaml").read_bytes()
                    )
                    with _load_instance(temporary_directory) as instance:
                        instance.schedule_storage  # noqa: B018 (created on first use)
    return home


def build_instance_ref(home: Path) -> InstanceRef | None:
    """Return dagster.yaml's settings with PooledSqliteEventLogStorage, or None if that file configures `storage`."""
    configured_ref = InstanceRef.from_dir(str(home))
    if configured_ref.storage_data != InstanceRef.config_defaults(str(home))["storage"]:
        return None
    event_log = {
        "module": PooledSqliteEventLogStorage.__module__,
        "class": PooledSqliteEventLogStorage.__name__,
        "config": {"base_dir": str(home / "history" / "runs")},
    }
    return InstanceRef.from_dir(str(home), overrides={"event_log_storage": event_log})


def _load_instance(home: Path) -> dg.DagsterInstance:
    return dg.DagsterInstance.from_ref(build_instance_ref(home) or InstanceRef.from_dir(str(home)))


def _get_glob_safe_path(directory: Path) -> Path:
    """Return `directory`, or a symlink to it in the temporary directory if its path has `_SPECIAL_CHARACTERS`.

    Dagster passes its home to `glob` and builds SQLite URLs from it. With `[` in the path it would miss dagster.yaml,
    and so enable telemetry and log capture; `?` and `%` would break its storage. The symlink has a deterministic name
    and is never deleted, since a run may outlive the process that launched it.
    """
    directory = directory.absolute()
    if not _SPECIAL_CHARACTERS.search(str(directory)):
        return directory
    symlink_path = _ensure_symlink_directory() / compute_fingerprint(str(directory))
    with contextlib.suppress(FileExistsError):
        symlink_path.symlink_to(directory, target_is_directory=True)
    return symlink_path


def _ensure_symlink_directory() -> Path:
    """Return a directory for symlinks that only this user can write to. Raise RunError if there can be none."""
    if sys.platform == "win32":  # an unprivileged account cannot create symlinks
        raise RunError(
            "Dagster cannot use a store/ whose path has one of [ ] % #. Rename it, or name another in store.txt."
        )
    symlink_directory = Path(tempfile.gettempdir(), f"icu-fairness-{os.getuid()}")
    if not _SPECIAL_CHARACTERS.search(str(symlink_directory)):
        symlink_directory.mkdir(mode=0o700, exist_ok=True)
        directory_stat = symlink_directory.lstat()
        # Another user with write access could redirect the symlink.
        if directory_stat.st_uid == os.getuid() and not directory_stat.st_mode & 0o022:
            return symlink_directory
    raise RunError(
        f"Dagster needs a symlink to this study in {symlink_directory}, but other users can write there, or that path "
        "also has one of [ ] * ? % #. Set TMPDIR to a directory that you own, whose path has none of them."
    )
