"""Plan the runs that bring stale assets up to date. The command line, the sensor and the schedule share these plans."""

import itertools
from dataclasses import dataclass, field

import dagster as dg

from icu_fairness.extracts.discovery import UNPARTITIONED, ExtractFile, FileInventory
from icu_fairness.orchestration.graph import AUDIT_JOB, LOAD_JOB
from icu_fairness.orchestration.graph_layout import GraphLayout, get_raw_asset_name
from icu_fairness.orchestration.reconciliation import StatusReconciler
from icu_fairness.orchestration.resources import FORCE_TAG, PLANNED_TAG
from icu_fairness.orchestration.study_instance import StudyInstance
from icu_fairness.pipeline import dag
from icu_fairness.pipeline.staleness import StudyState

_PARTITION_RANGE_TAGS = ("dagster/asset_partition_range_start", "dagster/asset_partition_range_end")
# These assets validate the extracts and the study, so every audit selects them, even if their values are cached.
_VALIDATING_ASSETS = (dag.COHORT.name, dag.SPLIT.name)


@dataclass(frozen=True)
class RunPlan:
    """One run to launch. `asset_names` is a selection: Dagster derives the order from the assets' dependencies."""

    job_name: str
    asset_names: list[str]
    tags: dict[str, str] = field(default_factory=dict)

    @property
    def run_tags(self) -> dict[str, str]:
        return self.tags | {PLANNED_TAG: "true"}

    @property
    def asset_keys(self) -> list[dg.AssetKey]:
        return [dg.AssetKey(name) for name in self.asset_names]


def sync_partitions(instance: StudyInstance, inventory: FileInventory) -> list[str]:
    """Make the dynamic partitions equal the complete extracts. Return their keys in Dagster's order, of insertion."""
    existing_keys, expected_keys = instance.list_partitions(), inventory.extracts
    for key in set(existing_keys) - set(expected_keys):
        instance.delete_partition(key)
    if new_keys := [key for key in expected_keys if key not in existing_keys]:
        instance.add_partitions(new_keys)
    return instance.list_partitions()


def plan_loads(instance: StudyInstance, state: StudyState) -> list[RunPlan]:
    """Sync the partitions, and plan one run for each contiguous range of them that needs the same tables loaded."""
    partition_keys = sync_partitions(instance, state.deliveries)
    assets_by_extract: dict[str, list[str]] = {}
    for file in StatusReconciler(instance, state).list_files_to_load():
        assets_by_extract.setdefault(file.extract, []).append(get_raw_asset_name(file.table))
    plans = []
    for asset_names, key_range in itertools.groupby(partition_keys, assets_by_extract.get):
        if asset_names:
            keys = list(key_range)
            range_tags = dict(zip(_PARTITION_RANGE_TAGS, (keys[0], keys[-1]), strict=True))
            plans.append(RunPlan(LOAD_JOB, asset_names, range_tags))
    return plans


def plan_audit(instance: StudyInstance, state: StudyState) -> RunPlan:
    """Plan a run of the stale assets, of those whose status in Dagster is out of sync, and of the report."""
    reconciler = StatusReconciler(instance, state)
    asset_names = [
        *_list_unpartitioned_raw_assets(reconciler.list_files_to_load()),
        *_VALIDATING_ASSETS,
        *state.list_possibly_stale_assets(),
        "report",
        *reconciler.list_out_of_sync_assets(),
    ]
    return RunPlan(AUDIT_JOB, list(dict.fromkeys(asset_names)))


def plan_status_repair(instance: StudyInstance, state: StudyState) -> list[RunPlan]:
    """Plan at most one run, of the out-of-sync assets. It excludes the report, so that it records no new audit."""
    reconciler = StatusReconciler(instance, state)
    asset_names = _list_unpartitioned_raw_assets(reconciler.list_files_to_load())
    asset_names += [name for name in reconciler.list_out_of_sync_assets() if name != "report"]
    return [RunPlan(AUDIT_JOB, asset_names)] if asset_names else []


def is_asset_status_current(instance: StudyInstance, state: StudyState) -> bool:
    """Return whether Dagster's status of every asset and partition matches `state`. If not, a run must repair it."""
    reconciler = StatusReconciler(instance, state)
    return not (reconciler.list_files_to_load() or reconciler.list_out_of_sync_assets())


def plan_forced_audit(state: StudyState) -> RunPlan:
    """Plan a run that recomputes every asset after the raw tables, and records an audit even if nothing has changed."""
    asset_names = [
        *_list_unpartitioned_raw_assets(state.unloaded_files),
        *GraphLayout.from_study(state.study).nodes,
        "report",
    ]
    return RunPlan(AUDIT_JOB, asset_names, {FORCE_TAG: "true"})


def plan_cohort(state: StudyState) -> RunPlan:
    return RunPlan(AUDIT_JOB, [*_list_unpartitioned_raw_assets(state.unloaded_files), dag.COHORT.name])


def _list_unpartitioned_raw_assets(files: list[ExtractFile]) -> list[str]:
    """Return the raw assets of the unpartitioned tables in `files`. The audit job loads these, not the load job."""
    return [get_raw_asset_name(file.table) for file in files if file.extract == UNPARTITIONED]
