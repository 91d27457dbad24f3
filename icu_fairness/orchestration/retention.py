"""Delete a study's Dagster runs after `schedule.keep_days`. The audit history is separate, and never expires."""

from datetime import datetime

import dagster as dg

from icu_fairness.orchestration.study_instance import StudyInstance


def expire_runs(instance: StudyInstance, asset_keys: list[dg.AssetKey], updated_before: datetime) -> None:
    """Delete the finished runs that were last updated before `updated_before`.

    Keep a run that has the latest materialization of one of `asset_keys` or of a partition, which the UI would
    otherwise show as missing.
    """
    if expired_run_ids := instance.get_finished_run_ids(updated_before):
        for run_id in expired_run_ids - _get_latest_materialization_run_ids(instance, asset_keys):
            instance.delete_run(run_id)


def _get_latest_materialization_run_ids(instance: StudyInstance, asset_keys: list[dg.AssetKey]) -> set[str]:
    run_ids = set()
    for asset_key, status in instance.get_asset_statuses(asset_keys).items():
        if status.materialization:
            run_ids.add(status.materialization.run_id)
        if storage_ids := list(instance.get_latest_storage_id_by_partition(asset_key).values()):
            loads = instance.fetch_materializations(asset_key, len(storage_ids), storage_ids=storage_ids)
            run_ids.update(load.run_id for load in loads)
    return run_ids
