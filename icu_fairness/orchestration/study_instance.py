"""One study's view of a Dagster instance. Every query of the instance and every write to it goes through this module.

Dagster's runs, events and dynamic partitions are global to an instance, which may hold other jobs and other studies.
"""

import json
import uuid
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import dagster as dg
from filelock import FileLock

from icu_fairness.storage.filesystem import write_atomically
from icu_fairness.storage.workspace import Workspace

STUDY_TAG = "icu_fairness/study"
LOCATION_NAME = "icu_fairness"  # the code location of `serve`
_LOCATION_TAG = "dagster/code_location"
_TAG_PREFIX = "icu_fairness/"
_STUDY_IDS_FILE = "study_ids.json"
_NO_RUN = ""  # the run ID of Dagster's runless events
_PAGE_SIZE = 100
# Each sensor tick searches this far for the study's latest materialization under a key that another job also uses.
# If it is older, the asset counts as missing, and the sensor materializes it again from the cache.
_MAX_MATERIALIZATION_LOOKBACK = 100


class StudyIdentity(NamedTuple):
    """A random ID for each path that the store has had, so that a copy never shares the ID of its original."""

    current_id: str
    all_ids: frozenset[str]

    @property
    def tags(self) -> dict[str, str]:
        return {STUDY_TAG: self.current_id}

    @property
    def partitions_name(self) -> str:
        return f"extracts_{self.current_id}"

    @property
    def partitions_definition(self) -> dg.DynamicPartitionsDefinition:
        return dg.DynamicPartitionsDefinition(name=self.partitions_name)


def load_identity(workspace: Workspace) -> StudyIdentity:
    """Read the study's identity, and create its ID on the first call at this path."""
    ids_path, store_path = workspace.prepare_path(_STUDY_IDS_FILE), str(workspace.store_directory.resolve())
    # Not the store's lock: Dagster's processes load the definitions concurrently, and while a run holds that lock.
    with FileLock(ids_path.with_suffix(".lock")):
        try:
            id_by_path = json.loads(ids_path.read_bytes())
        except (FileNotFoundError, ValueError):
            id_by_path = {}
        if store_path not in id_by_path:
            id_by_path[store_path] = uuid.uuid4().hex[:12]
            with write_atomically(ids_path) as temporary_path:
                temporary_path.write_text(json.dumps(id_by_path), encoding="utf-8")
    return StudyIdentity(id_by_path[store_path], frozenset(id_by_path.values()))


class AssetStatus(NamedTuple):
    materialization: dg.EventLogRecord | None  # the latest one by this study
    planned_run_id: str | None  # the latest run that planned the asset, if that run is the study's


class StudyInstance:
    """A Dagster instance, filtered to the runs, events and partitions of the study in `workspace`.

    An instance is standalone if it stores its runs under store/dagster/, and shared otherwise. A method that takes a
    run or a run ID does not filter: pass the current run, or one that this class returned.
    """

    def __init__(self, instance: dg.DagsterInstance, workspace: Workspace) -> None:
        self.identity = load_identity(workspace)
        self._instance = instance
        self._is_standalone = _is_stored_under(instance, workspace.store_directory / "dagster")

    def tag_run(self, run: dg.DagsterRun) -> None:
        """Tag a starting run. Dagster's implicit asset job has no tags; a re-execution has its parent's."""
        if run.tags.get(STUDY_TAG) != self.identity.current_id:
            self.add_run_tags(run.run_id, self.identity.tags)

    def add_run_tags(self, run_id: str, tags: dict[str, str]) -> None:
        self._instance.add_run_tags(run_id, tags)

    def iter_runs(self, tags: dict[str, str] | None = None, **filters: Any) -> Iterator[dg.DagsterRun]:
        """Yield the study's runs that match `tags` and the other `RunsFilter` arguments, newest first."""
        study_tags = {} if self._is_standalone else self.identity.tags
        runs_filter, cursor = dg.RunsFilter(tags=(tags or {}) | study_tags, **filters), None
        while True:
            runs = self._instance.get_runs(runs_filter, cursor, _PAGE_SIZE)
            yield from filter(self._is_study_run, runs)
            if len(runs) < _PAGE_SIZE:
                return
            cursor = runs[-1].run_id

    def list_failed_runs(self, after_timestamp: float) -> list[dg.DagsterRun]:
        """Return the study's runs with a failure event after `after_timestamp`, oldest first, of any final status."""
        failures = dg.RunStatusChangeRecordsFilter(dg.DagsterEventType.RUN_FAILURE, after_timestamp=after_timestamp)
        runs: list[dg.DagsterRun] = []
        cursor, has_more = None, True
        while has_more:
            records, cursor, has_more = self._instance.fetch_run_status_changes(failures, _PAGE_SIZE, cursor)
            runs += self._get_runs_by_id([record.run_id for record in records]).values()
        return runs[::-1]

    def get_finished_run_ids(self, updated_before: datetime) -> set[str]:
        statuses = [dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.CANCELED]
        return {run.run_id for run in self.iter_runs(statuses=statuses, updated_before=updated_before)}

    def delete_run(self, run_id: str) -> None:
        self._instance.delete_run(run_id)

    def fail_run(self, run: dg.DagsterRun, message: str) -> None:
        self._instance.report_run_failed(run, message)

    def get_run_events(self, run_id: str, event_types: set[dg.DagsterEventType]) -> list[dg.DagsterEvent]:
        return [entry.dagster_event for entry in self._instance.all_logs(run_id, event_types) if entry.dagster_event]

    def get_last_event_timestamp(self, run_id: str) -> float | None:
        records = self._instance.get_records_for_run(run_id, limit=1, ascending=False).records
        return records[0].timestamp if records else None

    def report_runless_event(self, event: dg.DagsterEvent) -> None:
        self._instance.report_dagster_event(event, run_id=_NO_RUN)

    def report_materialization(self, materialization: dg.AssetMaterialization) -> None:
        self._instance.report_runless_asset_event(materialization)

    def get_asset_statuses(self, asset_keys: Sequence[dg.AssetKey]) -> dict[dg.AssetKey, AssetStatus]:
        """Return the status of each of `asset_keys` that has events, ignoring other jobs' events under the same key."""
        entries = [record.asset_entry for record in self._instance.get_asset_records(asset_keys)]
        latest_records = [entry.last_materialization_record for entry in entries if entry.last_materialization_record]
        record_by_key = {record.asset_key: record for record in self._filter_materializations(latest_records)}
        planned_runs = self._get_runs_by_id([entry.last_run_id for entry in entries if entry.last_run_id])
        statuses = {}
        for entry in entries:
            record = record_by_key.get(entry.asset_key)
            if record is None and entry.last_materialization_record:
                record = next(iter(self.fetch_materializations(entry.asset_key, _MAX_MATERIALIZATION_LOOKBACK)), None)
            planned_run_id = entry.last_run_id if entry.last_run_id in planned_runs else None
            statuses[entry.asset_key] = AssetStatus(record, planned_run_id)
        return statuses

    def get_latest_materialization(self, asset_key: dg.AssetKey) -> dg.EventLogRecord | None:
        status = self.get_asset_statuses([asset_key]).get(asset_key)
        return status.materialization if status else None

    def fetch_materializations(self, asset_key: dg.AssetKey, limit: int, **filters: Any) -> list[dg.EventLogRecord]:
        """Fetch the newest `limit` materializations that match the `AssetRecordsFilter` arguments; keep the study's."""
        records = self._instance.fetch_materializations(dg.AssetRecordsFilter(asset_key, **filters), limit).records
        return self._filter_materializations(records)

    def get_latest_storage_id_by_partition(self, asset_key: dg.AssetKey) -> dict[str, int]:
        """Return each partition's latest materialization ID. Dagster cannot filter this query by study."""
        event_type = dg.DagsterEventType.ASSET_MATERIALIZATION
        return dict(self._instance.get_latest_storage_id_by_partition(asset_key, event_type))

    def get_materialized_partitions(self, asset_key: dg.AssetKey, partition_keys: list[str]) -> set[str]:
        """Return those of `partition_keys` whose latest load succeeded. Dagster cannot filter this query by study."""
        statuses = self._instance.get_status_by_partition(
            asset_key, partition_keys, self.identity.partitions_definition
        )
        return {key for key, status in (statuses or {}).items() if status and status.name == "MATERIALIZED"}

    def list_partitions(self) -> list[str]:
        return list(self._instance.get_dynamic_partitions(self.identity.partitions_name))

    def add_partitions(self, partition_keys: list[str]) -> None:
        self._instance.add_dynamic_partitions(self.identity.partitions_name, partition_keys)

    def delete_partition(self, partition_key: str) -> None:
        self._instance.delete_dynamic_partition(self.identity.partitions_name, partition_key)

    def iter_sensor_ticks(self, sensor_name: str, after_timestamp: float) -> Iterator[tuple[bool, set[str]]]:
        """For each stored state of `serve`'s sensor, yield (is enabled, tick statuses after `after_timestamp`)."""
        for state in self._instance.all_instigator_state():
            if (state.origin.location_name, state.instigator_name) == (LOCATION_NAME, sensor_name):
                ticks = self._instance.get_ticks(state.instigator_origin_id, state.selector_id, after=after_timestamp)
                yield state.is_running, {tick.status.name for tick in ticks}

    def _is_study_id(self, study_id: str) -> bool:
        """In a shared instance, an earlier ID may be that of the study that this one is a copy of."""
        return study_id in self.identity.all_ids if self._is_standalone else study_id == self.identity.current_id

    def _is_study_run(self, run: dg.DagsterRun) -> bool:
        if STUDY_TAG in run.tags:
            return self._is_study_id(run.tags[STUDY_TAG])
        # A run of 0.2.0, or an ad hoc materialization that has not started. A job's name does not identify it, since
        # another job may be called "audit". Dagster tags a run of `serve`, and 0.2.0 tagged each in-process run.
        is_from_serve = run.tags.get(_LOCATION_TAG) == LOCATION_NAME
        return self._is_standalone and (is_from_serve or any(tag.startswith(_TAG_PREFIX) for tag in run.tags))

    def _get_runs_by_id(self, run_ids: list[str]) -> dict[str, dg.DagsterRun]:
        # An empty `run_ids` would match every run.
        return {run.run_id: run for run in self.iter_runs(run_ids=list(set(run_ids)))} if run_ids else {}

    def _filter_materializations(self, records: Sequence[dg.EventLogRecord]) -> list[dg.EventLogRecord]:
        study_runs = self._get_runs_by_id([record.run_id for record in records if record.run_id != _NO_RUN])

        def is_study_event(record: dg.EventLogRecord) -> bool:
            if record.run_id != _NO_RUN:
                return record.run_id in study_runs
            tags = (record.asset_materialization and record.asset_materialization.tags) or {}
            return self._is_study_id(tags[STUDY_TAG]) if STUDY_TAG in tags else self._is_standalone

        return list(filter(is_study_event, records))


def _is_stored_under(instance: dg.DagsterInstance, directory: Path) -> bool:
    """Return whether `instance` stores its runs in files under `directory`, and not in a database server."""
    run_storage = None if instance.is_ephemeral else instance.get_ref().run_storage_data
    base_directory = run_storage.config_dict.get("base_dir") if run_storage else None
    return isinstance(base_directory, str) and Path(base_directory).resolve().is_relative_to(directory.resolve())
