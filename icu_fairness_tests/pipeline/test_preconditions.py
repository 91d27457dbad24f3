"""Which conditions stop an audit and which do not, through `check`, `audit` and `audit_frame`."""

import contextlib

import numpy as np
import pandas as pd
import pytest

import icu_fairness
from icu_fairness.cohort.merge import MergedRows
from icu_fairness.pipeline import stages
from icu_fairness.pipeline.executors import Executor
from icu_fairness.pipeline.in_process import audit_rows
from icu_fairness.types.messages import Code
from icu_fairness_support.studies import (
    SCORE_ONLY,
    build_cohort_from_rows,
    build_study,
    generate_stays,
    get_metric_row,
    invoke_cli,
)

BOUNDS_ON_TEXT = {"privacy": {"budget": 1, "bounds": {"ward": [0, 9]}}}
MANY_GROUPS = {"groups": {"a": {"column": "a"}, "b": {"column": "b"}}, "audit": {"intersections": [["a", "b"]]}}
INVALID_SETTINGS_BY_MESSAGE = {
    '"ward" has bounds, but is not a number': BOUNDS_ON_TEXT,
    "has 441 groups; the limit is 400": MANY_GROUPS,
    '"baseline" cannot be fitted. It needs at least 10': {"cohort": {"sql": "from stays limit 50"}},
    '"unaware" cannot be fitted. Every feature is a group column. Change the features': {
        "cohort": {"features": ["sex", "age"]},
        "audit": {"model": "unaware"},
    },
    '"reweighing" cannot be fitted. It needs two groups': {
        "cohort": {"sql": "from stays where sex = 'F'"},
        "audit": {"model": "reweighing"},
    },
    '"counterfactual_augmentation" cannot be fitted': {
        "cohort": {"features": ["severity"]},
        "audit": {"model": "counterfactual_augmentation"},
    },
    "It needs at least 10 training patients": {
        "cohort": {"sql": "select * replace (date '2024-01-01' as day) from stays", "date": "day"},
        "audit": {"split": "time"},
    },
    "needs dates": {
        "cohort": {"sql": "select * replace (null::date as day) from stays", "date": "day"},
        "audit": {"split": "time"},
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("expected_message", INVALID_SETTINGS_BY_MESSAGE)
def test_check_and_audit_reject_with_same_message(study_directory, expected_message):
    for extract in ("2024-01", "2024-02"):
        rows = study_directory.read_extract(extract)
        study_directory.write_extract(extract, rows.assign(a=rows.index % 21, b=rows.index // 7 % 21))
    study_directory.update_settings(**INVALID_SETTINGS_BY_MESSAGE[expected_message])
    check_result, audit_result = invoke_cli("check", study_directory.path), invoke_cli("audit", study_directory.path)
    assert (check_result.exit_code, audit_result.exit_code) == (2, 2)
    assert expected_message in audit_result.output
    assert check_result.output.splitlines()[-1] == audit_result.output.splitlines()[-1]
    assert "Fitting the models" not in audit_result.output


@pytest.mark.slow
@pytest.mark.parametrize("audited_model", ["baseline", "vendor"])
def test_rejected_edit_of_audited_study_publishes_nothing(study_directory, audited_model):
    study_directory.update_settings(scores=SCORE_ONLY["scores"], audit={"model": audited_model})
    icu_fairness.audit(study_directory.path)
    study_directory.update_settings(**BOUNDS_ON_TEXT)
    assert invoke_cli("audit", study_directory.path).exit_code == 2
    assert study_directory.count_audits() == 1


def test_score_is_audited_with_empty_training_set():
    rows = generate_stays(900).assign(day=pd.Timestamp("2024-01-01"))
    study = build_study(
        scores=SCORE_ONLY["scores"], cohort={"date": "day"}, audit={"model": "vendor", "split": "time", "methods": None}
    )
    findings, _ = audit_rows(MergedRows.from_frame(rows[list(study.required_columns)]), study)
    assert get_metric_row(findings, "stays").value == 900
    assert {model.status for model in findings.models if model.name != "vendor"} == {"skipped"}


def generate_group_with_events_in_single_fold():
    """Return stays with a biased score and a third group by sex, whose events are all in fold 0."""
    rows, study = generate_stays(5000), build_study(**SCORE_ONLY)
    rows["risk"] = rows["risk"] / np.where(rows["sex"] == "M", 8, 1) + rows.index * 1e-9  # unique, to identify rows
    split = stages.make_split(build_cohort_from_rows(rows, study), study)
    risk, y_true = split.train.stays.scores["vendor"], split.train.y_true
    group_risks = pd.concat([risk[y_true & (split.fold == 0)][:15], risk[~y_true][:60]])
    rows.loc[rows["risk"].isin(group_risks), "sex"] = "X"
    return rows


def audit_as_study(rows, methods, study_directory):
    study_directory.get_extract_path("2024-02").unlink()
    study_directory.write_extract("2024-01", rows)
    return icu_fairness.audit(study_directory.update_settings(**SCORE_ONLY, audit={"methods": methods}).path)


def audit_as_frame(rows, methods, _):
    columns = {"outcome": "outcome", "died": "death", "survived": "home", "stay": "stay", "patient": "patient"}
    return icu_fairness.audit_frame(rows, **columns, score="risk", threshold=0.2, groups=["sex"], methods=methods)


@pytest.mark.slow
@pytest.mark.parametrize("run_audit", [audit_as_study, audit_as_frame])
def test_method_that_fails_in_a_fold_is_not_recommended(study_directory, run_audit):
    result = run_audit(generate_group_with_events_in_single_fold(), ["group_thresholds"], study_directory).result
    (review,) = result.reviews
    assert result.gate == "failed"
    assert review.why_not_code.code == Code.FAILED_IN_A_FOLD
    assert "all fell in one fold" in review.why_not
    assert result.recommendation.model == result.study.audited


@pytest.fixture
def inject_failure(monkeypatch):
    """A function that makes `target` raise an error with a patient's name. Fits run in-process, so that it applies."""

    def raise_with_patient_value(*_, **__):
        raise ValueError("the row of Mrs Secret")

    monkeypatch.setattr(
        "icu_fairness.orchestration.resources.open_executor", lambda *_: contextlib.nullcontext(Executor())
    )
    return lambda target: monkeypatch.setattr(target, raise_with_patient_value)


@pytest.mark.slow
def test_failures_of_optional_fits_are_reported_without_stopping_audit(study_directory, inject_failure):
    inject_failure("icu_fairness.privacy.tradeoff.fit_private_model")
    inject_failure("icu_fairness.mitigations.runner.predict_out_of_fold")
    study_directory.write_extract("2024-03", generate_stays(3000, seed=1, severity_gap=1.5))
    study_directory.update_settings(groups={"sex": {"strict": True}}, audit={"methods": ["group_thresholds"]})
    audit = icu_fairness.audit(study_directory.path)
    assert audit.result.privacy is None
    assert "The privacy curve could not be made" in audit.notes[-1]
    assert audit.result.reviews[0].why_not_code.code == Code.FAILED_IN_A_FOLD
    page = audit.report.read_text()
    assert "The privacy curve could not be made" in page
    assert "Secret" not in page


@pytest.mark.slow
def test_failure_of_audited_model_stops_audit_and_is_not_cached(study_directory, inject_failure):
    inject_failure("icu_fairness.mitigations.training.tune_and_fit_baseline")
    study_directory.update_settings(audit={"model": "reweighing"})
    expected_pattern = r'Fitting "baseline" failed: This is a bug.*ValueError in'
    with pytest.raises(icu_fairness.RunError, match=expected_pattern) as error:
        icu_fairness.audit(study_directory.path)
    assert "Secret" not in str(error.value)
    assert "baseline" in study_directory.get_state().find_stale_assets()
