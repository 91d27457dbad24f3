"""Executors for model fits: in the calling process, in a local process pool, or on a dask cluster."""

import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing import parent_process
from pathlib import Path
from typing import Any, TypeVar

from icu_fairness.errors import InputError, RunError, WorkersLostError, format_redacted_error
from icu_fairness.pipeline.cache_keys import compute_code_fingerprint
from icu_fairness.pipeline.garbage_collection import reduce_gc_frequency
from icu_fairness.pipeline.processes import call_on_process_exit, lower_process_priority
from icu_fairness.pipeline.thread_limits import limit_to_one_thread
from icu_fairness.storage.workspace import Workspace
from icu_fairness.study import Study

_DEFAULT_MAX_WORKERS = 4  # each fit copies most of the training set
_IDLE_TIMEOUT_SECONDS = 60
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# loky would treat the memory of a large fit as a leak, and restart the worker.
_NO_RESTART_ENVIRONMENT = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}
_PRELOADED_MODULES = [
    "icu_fairness.mitigations.encoding",
    "icu_fairness.mitigations.runner",
    "icu_fairness.pipeline.privacy_curve",
    "icu_fairness.privacy.tradeoff",
    "icu_fairness.mitigations.aif360_adapter",
    "fairlearn.reductions",
    "imblearn",
]
T = TypeVar("T")

SCHEDULER_VARIABLE = "ICU_FAIRNESS_SCHEDULER"
_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_WAIT_TIMEOUT_SECONDS = 30
_POLL_INTERVAL_SECONDS = 2


class Executor:
    """Runs tasks. This base class runs each lazily, in the calling process, when its result is requested."""

    @contextmanager
    def send_shared_value(self, value: Any) -> Iterator[Any]:
        """Yield a handle to pass to `submit_task` instead of `value`, a large argument that several tasks share."""
        yield value

    def submit_task(self, task: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        """Submit `task(*arguments)`, and return a function that waits for its result."""
        return partial(_run_with_redacted_errors, task, *arguments)

    def get_local_executor(self) -> "Executor":
        """Return an executor on this machine, for tasks that are too small to send to a cluster."""
        return self


@dataclass(frozen=True)
class _MemoryMappedValue:
    """A file that the worker processes memory-map, so that they share one copy of its arrays."""

    path: Path

    def load(self) -> Any:
        import joblib

        return joblib.load(self.path, mmap_mode="c")


class _LocalPoolExecutor(Executor):
    def __init__(self, study: Study, workspace: Workspace) -> None:
        self._pool, self._workspace = _get_process_pool(study), workspace
        self._pending_futures: list[Any] = []

    @contextmanager
    def send_shared_value(self, value: Any) -> Iterator[Any]:
        import joblib

        with self._workspace.create_temporary_directory() as directory:
            joblib.dump(value, directory / "shared")
            yield _MemoryMappedValue(directory / "shared")

    def submit_task(self, task: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        from loky import BrokenProcessPool

        future = self._pool.submit(_run_with_redacted_errors, task, *arguments)
        self._pending_futures.append(future)

        def wait_for_result() -> T:
            try:
                return future.result()
            except BrokenProcessPool:
                raise WorkersLostError(
                    "A worker process was killed, most likely for lack of memory. Set workers = 1 under [compute]."
                ) from None
            finally:
                self._pending_futures.remove(future)

        return wait_for_result

    def stop_unless_reusable(self) -> None:
        """Kill the workers, unless they are idle and the caller's next audit can reuse them.

        A failed run must not wait for its pending fits, and a process that Dagster launched cannot exit before its
        children.
        """
        if parent_process() or not all(future.done() for future in self._pending_futures):
            self._pool.shutdown(kill_workers=True)


class _DaskConnection:
    """A dask client whose failures are converted to errors that name the cause and the fix."""

    def __init__(self, client: Any, address: str) -> None:
        self.client, self._address = client, address
        self._has_worker_wait_timed_out = False  # so that the timeout applies once per run, not once per task

    def check_code_version(self) -> None:
        """Raise RunError if a worker's code or library versions differ from ours. Call this before sending any row."""
        self._require_worker()
        worker_fingerprints = self.client.run(compute_code_fingerprint, on_error="return")
        if mismatched_workers := [
            worker for worker, fingerprint in worker_fingerprints.items() if fingerprint != compute_code_fingerprint()
        ]:
            raise RunError(
                f"The dask worker at {mismatched_workers[0]} has other versions of icu-fairness or its libraries. "
                "Install the same versions as on this machine."
            )

    def wait_for_result(self, future: Any) -> Any:
        """Wait for `future` while the cluster has a worker. Without workers, dask itself would block indefinitely."""
        from distributed import KilledWorker

        try:
            while True:
                try:
                    return future.result(timeout=_POLL_INTERVAL_SECONDS)
                except TimeoutError:
                    self._require_worker()
        except KilledWorker:
            raise WorkersLostError(
                "One fit killed several dask workers in turn, most likely for lack of memory. "
                "Raise each worker's memory limit."
            ) from None
        except (CancelledError, OSError):
            raise WorkersLostError(
                f"The connection to the dask scheduler at {self._address} was lost. Start it, and run again."
            ) from None

    def _require_worker(self) -> None:
        if not self._has_worker_wait_timed_out:
            try:
                self.client.wait_for_workers(1, timeout=_WORKER_WAIT_TIMEOUT_SECONDS)
                return
            except TimeoutError:
                self._has_worker_wait_timed_out = True
        raise WorkersLostError(
            f"The dask scheduler at {self._address} has had no workers for {_WORKER_WAIT_TIMEOUT_SECONDS} seconds. "
            "Start a worker, and run again."
        )


class _DaskExecutor(Executor):
    def __init__(self, connection: _DaskConnection) -> None:
        self._connection = connection

    @contextmanager
    def send_shared_value(self, value: Any) -> Iterator[Any]:
        # Submitted as a task rather than scattered, so that the scheduler can resend it if a worker is lost.
        with warnings.catch_warnings(action="ignore"):  # dask warns of a large task graph
            shared_future = self._connection.client.submit(_forward_value, value, pure=False)
        yield shared_future

    def submit_task(self, task: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        with warnings.catch_warnings(action="ignore"):
            future = self._connection.client.submit(_run_with_redacted_errors, task, *arguments, pure=False)
        return partial(self._connection.wait_for_result, future)

    def get_local_executor(self) -> Executor:
        return Executor()


def start_local_workers(study: Study) -> None:
    """Start the local process pool early, so that the workers import their libraries while the extracts load."""
    if not _get_scheduler_address(study):
        _get_process_pool(study).submit(_run_noop)  # the pool starts its processes with its first task


@contextmanager
def open_executor(study: Study, workspace: Workspace) -> Iterator[Executor]:
    """Yield a dask executor if a scheduler address is configured, and otherwise the local process pool."""
    if address := _get_scheduler_address(study):
        with _connect_to_scheduler(address) as connection:
            yield _DaskExecutor(connection)
    else:
        executor = _LocalPoolExecutor(study, workspace)
        try:
            yield executor
        finally:
            executor.stop_unless_reusable()


def _get_process_pool(study: Study) -> Any:
    import loky

    worker_count = study.compute.workers or min(loky.cpu_count(), _DEFAULT_MAX_WORKERS)
    return loky.get_reusable_executor(
        worker_count,
        timeout=_IDLE_TIMEOUT_SECONDS,
        initializer=_initialize_worker,
        initargs=(os.getpid(),),
        env=_SINGLE_THREAD_ENVIRONMENT | _NO_RESTART_ENVIRONMENT,
    )


def _get_scheduler_address(study: Study) -> str | None:
    return os.environ.get(SCHEDULER_VARIABLE) or study.compute.scheduler


def _initialize_worker(parent_pid: int) -> None:
    # If the parent is killed, the worker would otherwise block indefinitely with patient data in memory.
    call_on_process_exit(parent_pid, partial(os._exit, 1))
    lower_process_priority()  # favours the run and the UI, especially while every process is importing libraries
    reduce_gc_frequency()
    for module in _PRELOADED_MODULES:
        importlib.import_module(module)


def _run_noop() -> None:
    pass


def _forward_value(value: T) -> T:
    return value


def _run_with_redacted_errors(task: Callable[..., T], *arguments: Any) -> T:
    """Run `task`, and redact any exception: workers log exceptions, and a library's may contain patient values."""
    try:
        # More BLAS threads would compete with other workers for cores, and change the last digits between machines.
        with limit_to_one_thread():
            return task(
                *(argument.load() if isinstance(argument, _MemoryMappedValue) else argument for argument in arguments)
            )
    except Exception as error:
        redacted_error = (InputError if isinstance(error, InputError) else RunError)(format_redacted_error(error))
    raise redacted_error  # outside the handler, so that the original exception is not chained to it


@contextmanager
def _connect_to_scheduler(address: str) -> Iterator[_DaskConnection]:
    try:
        from distributed import Client
    except ImportError:
        raise RunError("A scheduler is set, but dask is not installed. Install this project's dask extra.") from None
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError):
        raise RunError(
            f"No dask scheduler answers at {address}. Start it and check its address and TLS settings, or remove "
            f"scheduler from [compute] and {SCHEDULER_VARIABLE} to fit on this machine."
        ) from None
    with client:
        connection = _DaskConnection(client, address)
        connection.check_code_version()
        yield connection
