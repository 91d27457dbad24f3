"""Assemble one study's Dagster definitions: the asset graph, the sensors and the nightly schedule."""

import dagster as dg

from icu_fairness.orchestration.graph import build_asset_graph
from icu_fairness.orchestration.graph_layout import GraphLayout, load_last_valid_study
from icu_fairness.orchestration.schedules import build_catch_up_job, build_nightly_schedule
from icu_fairness.orchestration.sensors import build_alerts_sensor, build_extracts_sensor, build_study_edits_sensor
from icu_fairness.storage.workspace import Workspace


def build_definitions(workspace: Workspace) -> dg.Definitions:
    """Build the definitions for the current study.toml, or for its last valid version if it is invalid."""
    layout = GraphLayout.from_study(load_last_valid_study(workspace))
    graph = build_asset_graph(workspace, layout)
    catch_up_job = build_catch_up_job(workspace)
    automation = dg.Definitions(
        jobs=[catch_up_job],
        sensors=[
            build_extracts_sensor(workspace, layout, graph),
            build_study_edits_sensor(workspace, layout),
            build_alerts_sensor(workspace),
        ],
        schedules=[build_nightly_schedule(workspace, layout, catch_up_job)],
    )
    return dg.Definitions.merge(graph, automation)
