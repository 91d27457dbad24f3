"""What the Dagster UI shows, read from a real instance."""

import dagster as dg

from icu_fairness.orchestration.study_instance import load_identity


def get_latest_check(instance, asset, name):
    return instance.get_latest_asset_check_evaluation_record(dg.AssetCheckKey(dg.AssetKey(asset), name))


def get_check_colour(instance, asset, name):
    """A check without a result is red if its run failed, and grey otherwise."""
    record = get_latest_check(instance, asset, name)
    if record.status.name == "PLANNED":
        run = instance.get_run_by_id(record.run_id)
        return "red" if run and run.is_failure else "grey"
    if record.evaluation.passed:
        return "green"
    return "red" if record.evaluation.severity == dg.AssetCheckSeverity.ERROR else "yellow"


def get_check_colours(daemon):
    keys = daemon.defs.resolve_asset_graph().asset_check_keys
    return {key.to_user_string(): get_check_colour(daemon.instance, key.asset_key.path, key.name) for key in keys}


def get_failed_assets(instance):
    entries = [record.asset_entry for record in instance.get_asset_records()]
    runs = {entry.asset_key.to_user_string(): instance.get_run_by_id(entry.last_run_id) for entry in entries}
    return {asset for asset, run in runs.items() if run and run.is_failure}


def get_partition_statuses(instance, workspace):
    definition = load_identity(workspace).partitions_definition
    extracts = instance.get_dynamic_partitions(definition.name)
    statuses = instance.get_status_by_partition(dg.AssetKey("raw_stays"), extracts, definition)
    return {extract: status.name if status else "MISSING" for extract, status in statuses.items()}


def get_asset_metadata(instance, asset):
    return instance.get_latest_materialization_event(dg.AssetKey(asset)).asset_materialization.metadata


def get_plotted_series(instance, asset):
    """Return the values of each numeric metadata entry of `asset`, oldest first."""
    series = {}
    for record in instance.fetch_materializations(dg.AssetKey(asset), limit=100, ascending=True).records:
        for name, entry in record.asset_materialization.metadata.items():
            if isinstance(entry, dg.IntMetadataValue | dg.FloatMetadataValue):
                series.setdefault(name, []).append(entry.value)
    return series
