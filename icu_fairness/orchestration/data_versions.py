"""Data versions, and the config assets (`study_for_*`), each of which represents one stage's keys of study.toml.

A config asset's data version is a hash of those keys alone. After an edit, Dagster therefore marks exactly the stages
that read the edited key as stale, and shows the config asset as the cause.
"""

import dagster as dg

from icu_fairness.orchestration.graph_layout import GraphLayout
from icu_fairness.orchestration.study_instance import StudyInstance
from icu_fairness.pipeline import dag
from icu_fairness.pipeline.cache_keys import compute_fingerprint
from icu_fairness.pipeline.staleness import compute_study_version
from icu_fairness.study import Study

REPORT_CONFIG_KEY = dg.AssetKey("study_for_report")
_DATA_VERSION_TAG, _USER_PROVIDED_VERSION_TAG = "dagster/data_version", "dagster/data_version_is_user_provided"


def get_config_asset_key(stage: dag.Stage) -> dg.AssetKey:
    return dg.AssetKey(f"study_for_{stage.name}")


def list_config_asset_keys(layout: GraphLayout) -> list[dg.AssetKey]:
    return [*map(get_config_asset_key, layout.stages_with_config), REPORT_CONFIG_KEY]


def compute_config_versions(study: Study, layout: GraphLayout) -> dict[dg.AssetKey, str]:
    """Return the data version of each config asset."""
    versions = {
        get_config_asset_key(stage): compute_fingerprint(stage.projection.dump_settings(study))
        for stage in layout.stages_with_config
    }
    return versions | {REPORT_CONFIG_KEY: compute_study_version(study)}


def build_version_tags(version: str) -> dict[str, str]:
    """Return the tags that set an AssetMaterialization's data version to `version`."""
    return {_DATA_VERSION_TAG: version, _USER_PROVIDED_VERSION_TAG: "true"}


def get_data_version(materialization: dg.AssetMaterialization | None) -> str | None:
    return (materialization.tags or {}).get(_DATA_VERSION_TAG) if materialization else None


def find_unrecorded_config_edits(
    instance: StudyInstance, study: Study, layout: GraphLayout
) -> list[dg.AssetMaterialization]:
    """Return a materialization event for each config asset whose data version differs from Dagster's last record."""
    versions = compute_config_versions(study, layout)
    recorded_versions = {
        key: get_data_version(status.materialization.asset_materialization)
        for key, status in instance.get_asset_statuses(list(versions)).items()
        if status.materialization
    }
    return [
        dg.AssetMaterialization(key, tags=build_version_tags(version) | instance.identity.tags)
        for key, version in versions.items()
        if version != recorded_versions.get(key)
    ]
