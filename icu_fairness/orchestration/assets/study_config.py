"""The config assets, which represent study.toml. Every run and the `study_edits` sensor update their data versions."""

from collections.abc import Iterator
from typing import Any

import dagster as dg

from icu_fairness.orchestration.data_versions import REPORT_CONFIG_KEY, compute_config_versions, get_config_asset_key
from icu_fairness.orchestration.graph_layout import GraphLayout
from icu_fairness.orchestration.redaction import redact_exceptions
from icu_fairness.orchestration.resources import StudyRun


def build_config_assets(layout: GraphLayout) -> dg.AssetsDefinition:
    descriptions = {REPORT_CONFIG_KEY: "All of study.toml but `schedule`, `compute` and `privacy.budget`."}
    for stage in layout.stages_with_config:
        keys = ", ".join(f"`{key}`" for key in sorted(set(stage.projection.keys)))
        descriptions[get_config_asset_key(stage)] = f"The keys of study.toml that this stage reads: {keys}."
    specs = [
        dg.AssetSpec(key, description=text, group_name="study", skippable=True) for key, text in descriptions.items()
    ]

    @dg.multi_asset(specs=specs, can_subset=True)
    @redact_exceptions
    def study(context: dg.AssetExecutionContext, run: dg.ResourceParam[StudyRun]) -> Iterator[Any]:
        for key, version in compute_config_versions(run.study, layout).items():
            if key in context.selected_asset_keys:
                yield dg.MaterializeResult(asset_key=key, data_version=dg.DataVersion(version))

    return study
