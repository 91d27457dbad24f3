"""The order of the DAG's nodes, and the settings that each stage can read."""

from operator import attrgetter

import pytest

from icu_fairness.pipeline import dag
from icu_fairness_support.studies import SCORE_ONLY, build_study


@pytest.mark.parametrize("changes", [{}, SCORE_ONLY, {"audit": {"methods": None}}, {"audit": {"model": "reweighing"}}])
def test_nodes_are_in_topological_order(changes):
    earlier_names = set()
    for name, node in dag.build_dag(build_study(**changes)).items():
        assert set(node.inputs) <= earlier_names, name
        earlier_names.add(name)


def test_required_steps_are_transitive_inputs_in_order():
    nodes = dag.build_dag(build_study(audit={"methods": ["reweighing"]}))
    expected_names = ["cohort", "split", "features", "baseline", "mitigated_attribute", "reweighing", "metrics"]
    assert list(dag.select_required_steps(nodes, "metrics")) == expected_names


def test_method_depends_on_its_base_model():
    nodes = dag.build_dag(build_study(**SCORE_ONLY, audit={"methods": ["group_thresholds"]}))
    assert "score_vendor" in nodes["group_thresholds"].inputs


def test_stage_can_read_key_in_its_projection():
    assert dag.SPLIT.projection.project_config(build_study()).audit.test_share == 0.3


@pytest.mark.parametrize(
    ("projection", "key"),
    [
        (dag.SPLIT.projection, "audit.seed"),
        (dag.SPLIT.projection, "tolerances"),
        (dag.EVALUATION_PROJECTION, "audit.min_cell"),
    ],
)
def test_stage_cannot_read_key_outside_its_projection(projection, key):
    study, read_key = build_study(), attrgetter(key)
    projected_study = projection.project_config(study)
    assert read_key(study) is not None
    with pytest.raises(AttributeError):
        read_key(projected_study)
