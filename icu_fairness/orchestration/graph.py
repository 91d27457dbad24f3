"""Build one study's asset graph and its two asset jobs. pipeline/dag.py defines the stages and their order."""

import warnings

import dagster as dg

from icu_fairness.orchestration.assets import cohort, models, results
from icu_fairness.orchestration.assets.raw_tables import build_raw_asset
from icu_fairness.orchestration.assets.study_config import build_config_assets
from icu_fairness.orchestration.graph_layout import GraphLayout
from icu_fairness.orchestration.io_manager import artifact_io_manager
from icu_fairness.orchestration.resources import build_study_run_resource
from icu_fairness.orchestration.study_instance import load_identity
from icu_fairness.pipeline import dag
from icu_fairness.storage.workspace import Workspace
from icu_fairness.types.progress import ProgressCallback, discard_progress

# Two jobs, because a job with partitioned and unpartitioned assets would run the latter once per partition.
LOAD_JOB, AUDIT_JOB = "load_extracts", "audit"


def build_asset_graph(
    workspace: Workspace, layout: GraphLayout, progress: ProgressCallback = discard_progress
) -> dg.Definitions:
    """Build the raw tables, the config assets, an asset for each node of `layout` and the report, with their jobs."""
    identity = load_identity(workspace)
    with warnings.catch_warnings(action="ignore", category=dg.BetaWarning):  # BackfillPolicy is in beta
        assets = [
            build_raw_asset(table, is_partitioned, identity.partitions_definition)
            for table, is_partitioned in layout.is_partitioned_by_table.items()
        ]
    assets.append(build_config_assets(layout))
    for stage in layout.stages:
        assets += _build_stage_assets(stage, layout)
    assets.append(results.build_report_asset(layout))

    unpartitioned_assets = [asset for asset in assets if not asset.partitions_def]
    description = "Merge, train, evaluate and report."
    jobs = [dg.define_asset_job(AUDIT_JOB, unpartitioned_assets, description=description, run_tags=identity.tags)]
    if partitioned_assets := [asset for asset in assets if asset.partitions_def]:
        description = "Read the extracts that are new or changed."
        jobs.append(dg.define_asset_job(LOAD_JOB, partitioned_assets, description=description, run_tags=identity.tags))
    return dg.Definitions(
        assets=assets,
        jobs=jobs,
        resources={"run": build_study_run_resource(workspace, layout, progress), "io_manager": artifact_io_manager},
        # A process per step would spend more time on imports than on the step. Model fits use their own workers.
        executor=dg.in_process_executor,
    )


def _build_stage_assets(stage: dag.Stage, layout: GraphLayout) -> list[dg.AssetsDefinition]:
    match stage:
        case dag.COHORT:
            return [cohort.build_cohort_asset(layout)]
        case dag.SPLIT:
            return [cohort.split]
        case dag.FEATURES:
            return [models.features]
        case dag.SCORES:
            return [models.build_score_asset(score, asset_name) for score, asset_name in layout.asset_by_score.items()]
        case dag.MODELS:
            return models.build_method_assets(layout)
        case dag.MITIGATED_ATTRIBUTE:
            return [models.build_mitigated_attribute_asset(layout)]
        case dag.CORRECTION_TARGETS:
            return [models.build_correction_targets_asset(layout)]
        case dag.PRIVACY_CURVE:
            return [results.privacy_curve]
        case dag.METRICS:
            return [results.build_metrics_asset(layout)]
        case dag.PREDICTIONS:
            return [results.build_predictions_asset(layout)]
        case _:
            raise NotImplementedError(f'The stage "{stage.name}" has no Dagster asset. Add one in graph.py.')
