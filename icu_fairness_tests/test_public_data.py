"""The shipped studies, on the real data."""

import pytest

import icu_fairness
from icu_fairness_support.audits import audit_without_dagster
from icu_fairness_support.studies import get_metric_row, load_cohort_from_files


def audit_all_methods(path):
    result = icu_fairness.audit(path).result
    assert {model.status for model in result.models} == {"ok"}
    assert sum(m.stage != "score" for m in result.models) == 15
    return result


@pytest.mark.slow
def test_eicu(public_study_factory):
    result = audit_all_methods(public_study_factory("eicu-demo", "min_cell = 0"))
    assert (result.cohort.stays, result.cohort.deaths, result.cohort.pending) == (2492, 212, 28)
    stays, deaths, ratio, auroc = (
        get_metric_row(result, name, model="apache").value for name in ("stays", "deaths", "observed_expected", "auroc")
    )
    assert (stays, deaths, round(deaths / ratio, 1), round(auroc, 4)) == (1683, 139, 175.2, 0.8620)
    assert (result.gate, result.recommendation.advice) == ("undecided", "too_early")


@pytest.mark.slow
def test_physionet(public_study_factory):
    result = audit_all_methods(public_study_factory("physionet-2012", "min_cell = 0"))
    assert (result.cohort.stays, result.cohort.deaths) == (8000, 1122)
    assert get_metric_row(result, "auroc").value >= 0.83


@pytest.mark.slow
def test_stroke_trial(public_study_factory):
    result = audit_all_methods(public_study_factory("stroke-trial", "min_cell = 0"))
    deaths, ratio, auroc = (
        get_metric_row(result, name, model="expd14").value for name in ("deaths", "observed_expected", "auroc")
    )
    assert (deaths, round(deaths / ratio, 1), round(auroc, 4)) == (1781, 1830.1, 0.8027)
    assert get_metric_row(result, "auroc").value >= 0.79
    f2 = {row.model: row.value for row in result.metrics if (row.side, row.group, row.metric) == ("test", "all", "f2")}
    assert f2["reject_option"] >= 0.95 * f2["baseline"]
    curve = {point.epsilon: point.auroc for point in result.privacy_curve}
    assert curve[1.0] >= 0.77
    assert curve[0.3] >= 0.73
    assert not result.privacy.illustrative


def test_calibrated_score_does_not_fail_gate_by_age(public_study_factory):
    result = audit_without_dagster(public_study_factory("stroke-trial", "methods = []", model="expd14")).result
    oldest = get_metric_row(result, "disparate_impact", "age", "75+")
    assert (round(oldest.value, 1), oldest.verdict, oldest.fails_gate) == (3.3, "breach", False)
    assert result.gate != "failed"
    assert (result.gates[-1].attribute, result.gates[-1].gate) == ("all", "passed")
    assert result.site_analysis.count == 466


@pytest.mark.slow
def test_apache_passes_performance_checks(public_study_factory):
    result = audit_without_dagster(public_study_factory("eicu-demo", "methods = []", model="apache")).result
    assert (result.gates[-1].attribute, result.gates[-1].gate) == ("all", "passed")
    assert result.gate != "failed"


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        (
            "eicu-demo",
            '"age", "gender"',
            '"age", "diedinhospital", "gender"',
            '"diedinhospital" leaks the outcome',
        ),
        ("eicu-demo", '"age", "gender"', '"age", "unitdischargestatus", "gender"', "leaks the outcome"),
        ("eicu-demo", " and apacheversion = 'IVa'", "", "join multiplies stays"),
        ("physionet-2012", '"SAPS-I",', '"Survival", "SAPS-I",', '"survival" leaks the outcome'),
    ],
)
def test_known_data_fault_is_rejected(public_study_factory, name, old, new, message):
    study = public_study_factory(name) / "study.toml"
    study.write_text(study.read_text().replace(old, new))
    with pytest.raises(icu_fairness.InputError, match=message):
        load_cohort_from_files(study.parent)
