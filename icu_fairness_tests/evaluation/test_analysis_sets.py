"""The stays on which a model is evaluated, and the reference groups."""

import numpy as np
import pandas as pd
import pytest

from icu_fairness.evaluation.analysis_sets import CohortGrouping
from icu_fairness_support.simulations.hospitals import (
    HospitalByAge,
    audit_simulated_rows,
    build_simulation_study,
    skip_descriptive_results,
)
from icu_fairness_support.simulations.verdicts import audit_simulated_hospital
from icu_fairness_support.studies import SCORE_ONLY, build_cohort_from_rows, build_study, get_metric_row


def test_score_is_evaluated_on_every_stay_that_has_it():
    def remove_scores(rows):
        return rows.assign(score=rows["score"].mask((rows["group"] == "c") & (rows.index % 2 == 0)))

    findings = audit_simulated_hospital(stays=6_000, change=remove_scores)
    (unscored_count,) = (row.without_score["score"] for row in findings.population if row.group == "c")
    assert unscored_count > 300
    assert get_metric_row(findings, "stays").value == 6_000 - unscored_count
    assert {row.side for row in findings.metrics} == {"all"}


@pytest.fixture(scope="module")
def dated_rows():
    return HospitalByAge().generate_stays(3_000, np.random.default_rng(0), 12)


def test_trained_model_is_evaluated_on_test_set_and_out_of_fold(dated_rows):
    findings, fit_results = audit_simulated_rows(dated_rows, build_simulation_study(by_age=True, trained=True))
    cohort_metrics, test_metrics = (
        {row.metric: row.value for row in findings.metrics if (row.side, row.group) == (side, "all")}
        for side in ("all", "test")
    )
    cohort_flag_count, test_flag_count = (
        round(metrics["flag_rate"] * metrics["stays"]) for metrics in (cohort_metrics, test_metrics)
    )
    assert (cohort_metrics["stays"], test_metrics["stays"]) == (3_000, findings.cohort.test)
    assert cohort_flag_count - test_flag_count == fit_results["baseline"].out_of_fold.y_pred.sum()
    assert {row.side for row in findings.metrics if row.gate} == {"all"}


def test_trained_model_is_evaluated_only_on_test_set_under_temporal_split(dated_rows):
    study = build_simulation_study(dated=True, by_age=True, trained=True, split="time")
    with skip_descriptive_results():
        findings, _ = audit_simulated_rows(dated_rows, study)
    assert get_metric_row(findings, "stays").value == findings.cohort.test
    assert "all" not in {row.side for row in findings.metrics}


def choose_references(event_counts, declared_reference=None):
    """Return the reference groups for two age bands of 1,000 stays, whose events number `event_counts`."""
    y_true = np.concatenate([np.arange(1_000) < count for count in event_counts])
    rows = pd.DataFrame(
        {
            "stay": np.arange(2_000).astype(str),
            "age": np.repeat([40.0, 70.0], 1_000),
            "sex": np.resize(["M", "F"], 2_000),
            "risk": 0.1,
            "outcome": np.where(y_true, "death", "home"),
        }
    )
    study = build_study(
        cohort={"features": None, "patient": None},
        scores=SCORE_ONLY["scores"],
        groups={"sex": {"reference": None}, "age": {"bands": [60], "reference": declared_reference}},
    )
    cohort = build_cohort_from_rows(rows, study)
    return CohortGrouping.from_cohort(cohort, study.audit.min_cell, study.intersections).references


@pytest.mark.parametrize(
    ("event_counts", "expected"), [((70, 120), "<60"), ((12, 14), "<60"), ((8, 100), "60+"), ((40, 500), "60+")]
)
def test_default_reference_avoids_group_with_few_events(event_counts, expected):
    references = choose_references(event_counts)
    assert references["age"] == expected
    assert references["sex \N{MULTIPLICATION SIGN} age"].endswith(expected)


@pytest.mark.parametrize("event_counts", [(70, 120), (12, 14), (8, 100), (40, 500)])
def test_declared_reference_is_used_at_any_event_count(event_counts):
    assert choose_references(event_counts, "<60")["age"] == "<60"
