"""The structure of the asset graph, and runs of all of it or of a subset."""

import dagster as dg
import pytest

import icu_fairness
from icu_fairness.orchestration.definitions import build_definitions
from icu_fairness.pipeline import dag
from icu_fairness.storage.workspace import Workspace
from icu_fairness.study import load_study
from icu_fairness_support.studies import generate_stays


@pytest.fixture(scope="module")
def demo_definitions(audited_demo):
    return build_definitions(Workspace(audited_demo[0]))


def test_definitions_load_with_every_asset(demo_definitions):
    dg.Definitions.validate_loadable(demo_definitions)
    specs = demo_definitions.resolve_all_asset_specs()
    assert len(specs) == 35
    assert sum(spec.group_name != "study" for spec in specs) == 27


def test_every_asset_has_description_and_group(demo_definitions):
    for spec in demo_definitions.resolve_all_asset_specs():
        assert spec.description, spec.key
        assert spec.group_name != "default", spec.key


def test_asset_dependencies_equal_dag_inputs(demo_definitions, audited_demo):
    dependencies_by_asset = {
        spec.key.to_user_string(): {dependency.asset_key.to_user_string() for dependency in spec.deps}
        for spec in demo_definitions.resolve_all_asset_specs()
    }
    nodes = dag.build_dag(load_study(audited_demo[0]))
    for name in dag.select_asset_nodes(nodes):
        dependencies = {asset for asset in dependencies_by_asset[name] if not asset.startswith(("study_for_", "raw_"))}
        assert dependencies == set(nodes[name].inputs), name


def is_recomputed(result, asset_name):
    return result.asset_materializations_for_node(asset_name)[0].metadata["why"].value.startswith("Made,")


def run_failing_subset(daemon, *asset_names):
    """Return the description of the run's only step failure."""
    (event,) = daemon.run_job("audit", [dg.AssetKey(name) for name in asset_names]).get_step_failure_events()
    return event.step_failure_data.user_failure_data.description


def load_new_extract(daemon):
    daemon.study_directory.write_extract("2024-03", generate_stays(300, seed=1))
    daemon.run_job("load_extracts", tags=daemon.evaluate_extract_sensor().run_requests[0].tags)


@pytest.mark.slow
def test_full_run_after_edit_recomputes_only_stale_assets(audited_daemon, study_directory):
    study_directory.update_settings(tolerances={"recall_gap": 0.2})
    result = audited_daemon.run_job("audit")
    asset_names = ("cohort", "split", "score_vendor", "metrics", "predictions")
    assert [name for name in asset_names if is_recomputed(result, name)] == ["metrics"]
    assert study_directory.count_audits() == 2


@pytest.mark.slow
def test_full_run_without_changes_adds_no_audit(audited_daemon, study_directory):
    assert audited_daemon.run_job("audit").success
    assert study_directory.count_audits() == 1


@pytest.mark.slow
def test_subset_with_unloaded_extract_fails_and_names_stale_assets(audited_daemon, study_directory):
    study_directory.write_extract("2024-03", generate_stays(300, seed=1))
    description = run_failing_subset(audited_daemon, "report")
    for name in ("raw_stays [2024-03]", "cohort", "split", "score_vendor", "metrics"):
        assert name in description


@pytest.mark.slow
def test_subset_with_stale_input_fails_until_that_input_is_materialized(audited_daemon, study_directory):
    load_new_extract(audited_daemon)
    description = run_failing_subset(audited_daemon, "cohort", "split", "metrics", "report")
    assert "score_vendor (its input has changed: cohort, split)" in description
    assert study_directory.count_audits() == 1
    for asset_name in ("score_vendor", "metrics", "report"):
        assert audited_daemon.run_job("audit", [dg.AssetKey(asset_name)]).success
    assert study_directory.count_audits() == 2
    assert not icu_fairness.audit(study_directory.path).is_new
