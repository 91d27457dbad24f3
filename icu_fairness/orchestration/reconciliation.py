"""Find the assets and partitions whose status in Dagster does not match the study's files.

The store determines what is stale, while Dagster's status reflects only the last run. After an invalid extract is
removed, nothing is stale, but Dagster would show the failure indefinitely. The assets that this module finds are
materialized again from their cached values.
"""

import dagster as dg

from icu_fairness.extracts.discovery import UNPARTITIONED, ExtractFile
from icu_fairness.orchestration.assets.raw_tables import ROWS_VERSION_KEY
from icu_fairness.orchestration.data_versions import get_data_version, list_config_asset_keys
from icu_fairness.orchestration.graph_layout import GraphLayout, get_raw_asset_name
from icu_fairness.orchestration.study_instance import AssetStatus, StudyInstance
from icu_fairness.pipeline.staleness import StudyState

_MAX_LOAD_RECORDS = 5_000
_NO_EVENTS_STATUS = AssetStatus(materialization=None, planned_run_id=None)


def list_asset_keys(layout: GraphLayout) -> list[dg.AssetKey]:
    """Return the key of every asset in the study's graph."""
    return [*map(dg.AssetKey, [*layout.raw_assets, *layout.nodes, "report"]), *list_config_asset_keys(layout)]


class StatusReconciler:
    """Compares Dagster's asset status with `state`. The caller must first call `sync_partitions` for that state."""

    def __init__(self, instance: StudyInstance, state: StudyState) -> None:
        self._instance, self._state, self._layout = instance, state, GraphLayout.from_study(state.study)
        asset_keys = list_asset_keys(self._layout)
        statuses = instance.get_asset_statuses(asset_keys)
        self._status_by_asset = {key.to_user_string(): statuses.get(key, _NO_EVENTS_STATUS) for key in asset_keys}

    def list_files_to_load(self) -> list[ExtractFile]:
        """Return the files that are not loaded, or that Dagster shows as missing, failed or loaded with other rows."""
        files_to_load = set(self._state.unloaded_files)
        for table in self._layout.is_partitioned_by_table:
            files_to_load.update(self._list_out_of_sync_files(table))
        return [file for file in self._state.raw_files if file in files_to_load]

    def list_out_of_sync_assets(self) -> list[str]:
        """Return the assets, raw tables excluded, that Dagster shows as missing, failed or of another data version."""
        expected_versions = {name: self._state.expected_keys[name].version for name in self._layout.nodes}
        if self._state.expected_provenance:
            expected_versions["report"] = self._state.expected_provenance.fingerprint
        out_of_sync_assets = [
            name
            for name, version in expected_versions.items()
            if get_data_version(self._get_latest_materialization(name)) != version
        ]
        cohort_storage_id = self._get_latest_storage_id("cohort")
        if any(self._get_latest_storage_id(name) > cohort_storage_id for name in self._layout.raw_assets):
            out_of_sync_assets.append("cohort")  # after a later load, Dagster may show it as unsynced on the same rows
        config_assets = [key.to_user_string() for key in list_config_asset_keys(self._layout)]
        out_of_sync_assets += filter(self._has_last_attempt_failed, [*config_assets, *expected_versions])
        return list(dict.fromkeys(out_of_sync_assets))

    def _list_out_of_sync_files(self, table: str) -> list[ExtractFile]:
        asset_name = get_raw_asset_name(table)
        file_by_extract = {file.extract: file for file in self._state.raw_files if file.table == table}
        recorded_versions = self._get_row_versions_since_report(asset_name)
        out_of_sync_files = [
            file
            for extract, file in file_by_extract.items()
            if extract in recorded_versions and recorded_versions[extract] != self._state.row_digests.get(file)
        ]
        if self._layout.is_partitioned_by_table[table]:
            loaded_extracts = self._instance.get_materialized_partitions(dg.AssetKey(asset_name), list(file_by_extract))
            out_of_sync_files += [file for extract, file in file_by_extract.items() if extract not in loaded_extracts]
        if out_of_sync_files:
            return out_of_sync_files
        # The asset's overall status is that of its last run, even if that run's partition has since been deleted.
        # Loading any one file again repairs it.
        last_load = self._get_latest_materialization(asset_name)
        is_last_load_current = last_load is not None and (last_load.partition or UNPARTITIONED) in file_by_extract
        if is_last_load_current and not self._has_last_attempt_failed(asset_name):
            return []
        return [list(file_by_extract.values())[-1]]

    def _get_row_versions_since_report(self, asset_name: str) -> dict[str, object]:
        """Return the `rows_version` of each extract's last load after the latest report, which covers earlier loads."""
        records = self._instance.fetch_materializations(
            dg.AssetKey(asset_name), _MAX_LOAD_RECORDS, after_storage_id=self._get_latest_storage_id("report")
        )
        loads = [record.asset_materialization for record in reversed(records) if record.asset_materialization]
        return {
            load.partition or UNPARTITIONED: getattr(load.metadata.get(ROWS_VERSION_KEY), "value", None)
            for load in loads
        }

    def _get_latest_materialization(self, asset_name: str) -> dg.AssetMaterialization | None:
        record = self._status_by_asset[asset_name].materialization
        return record.asset_materialization if record else None

    def _get_latest_storage_id(self, asset_name: str) -> int:
        """Return the event log's sequence number of the asset's latest materialization, or 0 if it has none."""
        record = self._status_by_asset[asset_name].materialization
        return record.storage_id if record else 0

    def _has_last_attempt_failed(self, asset_name: str) -> bool:
        """Return whether the latest run that planned the asset did not materialize it."""
        record, planned_run_id = self._status_by_asset[asset_name]
        return bool(planned_run_id) and (record is None or record.run_id != planned_run_id)
