"""Unless the study sets `audit.mitigate`, the methods adjust for the attribute that fails the gate."""

import json

import numpy as np
import pytest
from scipy.special import expit

import icu_fairness
from icu_fairness.orchestration.standalone.instance import open_instance
from icu_fairness.types.messages import Code
from icu_fairness_support.dagster_status import get_asset_metadata
from icu_fairness_support.reports import audit_stays
from icu_fairness_support.studies import SCORE_ONLY, generate_stays, get_deterministic_fields, get_metric_row

METHODS = ["group_recalibration", "reject_option"]


def scale_down_risk(rows, row_mask):
    return rows.assign(risk=rows["risk"].mask(row_mask, rows["risk"] / 4))


@pytest.fixture(scope="module")
def ward_biased_rows():
    rows = generate_stays(12_000)
    return scale_down_risk(rows, rows["ward"] == "east")


def test_failing_attribute_is_mitigated(ward_biased_rows):
    result = audit_stays(ward_biased_rows, ["sex", "ward"], METHODS).result
    assert (result.study.mitigated, result.recommendation.model) == ("ward", "group_recalibration")
    assert result.recommendation.gate_with_fix != "failed"
    assert result.models[-1].uses_attributes == ["ward"]


def test_configured_attribute_overrides_failing_attribute(ward_biased_rows):
    result = audit_stays(ward_biased_rows, ["sex", "ward"], METHODS, mitigate="sex").result
    assert result.recommendation.reason_code.parameters["cause"].code == Code.BREACH_BY_ANOTHER_ATTRIBUTE


def test_first_attribute_is_mitigated_when_none_fails():
    assert audit_stays(generate_stays(3000), ["sex", "ward"], METHODS).result.study.mitigated == "sex"


def test_fixable_attribute_is_chosen_when_two_fail():
    rows, rng = generate_stays(16_000), np.random.default_rng(3)
    uninformative_risk = expit(-1.7 + 0.1 * rng.normal(size=len(rows)))
    rows["risk"] = rows["risk"].mask(rows["sex"] == "M", uninformative_risk)
    rows = scale_down_risk(rows, rows["ward"] == "east")
    tolerances = {"disparate_impact": [0.001, 1000], "recall_gap": 0.99, "average_abs_odds_difference": 0.99}
    result = audit_stays(rows, ["sex", "ward"], METHODS, tolerances=tolerances).result
    assert [gate.gate for gate in result.gates[:2]] == ["failed", "failed"]
    assert result.study.mitigated == "ward"


def test_large_other_group_is_mitigated():
    rows = generate_stays(12_000)
    row_mask = rows.index % 4 == 0
    rows = scale_down_risk(rows.assign(sex=rows["sex"].mask(row_mask, "Other")), row_mask)
    result = audit_stays(rows, methods=METHODS).result
    assert (result.recommendation.model, result.recommendation.harmed) == ("group_recalibration", ['sex "other"'])
    observed_expected = get_metric_row(result, "observed_expected", "sex", "other", "group_recalibration")
    assert observed_expected.value == pytest.approx(1, abs=0.15)
    assert {model.status for model in result.models} == {"ok"}, "a method that needs exactly two groups was skipped"


@pytest.mark.slow
def test_tolerance_that_changes_mitigated_attribute_refits_methods(study_directory, tmp_path):
    rows, export_path = generate_stays(12_000), tmp_path / "export.json"
    study_directory.update_settings(**SCORE_ONLY, audit={"methods": METHODS})
    study_directory.get_extract_path("2024-02").unlink()
    study_directory.write_extract("2024-01", scale_down_risk(rows, rows["age"] >= 75))
    default_audit = icu_fairness.audit(study_directory.path)
    icu_fairness.export(study_directory.path, out=export_path)
    assert default_audit.result.study.mitigated == json.loads(export_path.read_text())["groups"]["column"] == "age"

    ratio_tolerances = dict.fromkeys(["disparate_impact", "observed_expected_ratio"], (0.01, 100))
    study_directory.update_settings(
        tolerances=ratio_tolerances | {"recall_gap": 0.9, "average_abs_odds_difference": 0.9}
    )
    lenient_audit = icu_fairness.audit(study_directory.path)
    assert lenient_audit.result.study.mitigated == "sex"
    assert not study_directory.get_state().find_stale_assets()
    with open_instance(study_directory.workspace) as instance:
        assert get_asset_metadata(instance, "mitigated_attribute")["attribute"].value == "sex"
        assert "mitigated_attribute" in get_asset_metadata(instance, "reject_option")["why"].value
    forced_audit = icu_fairness.audit(study_directory.path, force=True)
    assert get_deterministic_fields(forced_audit) == get_deterministic_fields(lenient_audit)

    reverted_audit = icu_fairness.audit(study_directory.update_settings(tolerances=None).path)
    assert get_deterministic_fields(reverted_audit) == get_deterministic_fields(default_audit)
