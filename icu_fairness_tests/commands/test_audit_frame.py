import pandas as pd
import pytest

import icu_fairness
from icu_fairness import InputError
from icu_fairness.study import parse_study
from icu_fairness_support.studies import BASE_SETTINGS, SCORE_ONLY, generate_stays, get_metric_row

DEFAULT_ARGUMENTS = {
    "outcome": "outcome",
    "died": "death",
    "survived": "home",
    "score": "risk",
    "threshold": 0.2,
    "groups": {"sex": {"values": {"female": ["F"], "male": ["M"]}}, "age": {"bands": [60, 75]}},
    "methods": [],
}


def audit_score(rows, **overrides):
    return icu_fairness.audit_frame(rows, **DEFAULT_ARGUMENTS | overrides)


def test_dataframe_gives_metrics_of_equivalent_study_and_is_not_mutated(study_directory, audit_cache):
    expected = audit_cache.audit_study(study_directory.update_settings(**SCORE_ONLY).path).metrics
    rows = generate_stays(1200).sample(frac=1, random_state=0).rename(columns=str.upper)
    original_rows = rows.copy()
    metrics = audit_score(rows, patient="patient").metrics
    pd.testing.assert_frame_equal(metrics.drop(columns="model"), expected.drop(columns="model"))
    pd.testing.assert_frame_equal(rows, original_rows)


@pytest.mark.parametrize("dtype", ["bool", "int", "float", "Int8", "boolean", "category", "object"])
def test_binary_outcome_of_any_dtype_needs_no_positive_or_negative(dtype):
    rows = pd.DataFrame({"died": [1, 1, 0, 0, 1, 0], "risk": [0.9, 0.1, 0.5, 0.1, 0.8, 0.1], "sex": list("FFFFMM")})
    result = icu_fairness.audit_frame(
        rows.astype({"died": dtype}), outcome="died", score="risk", groups=["sex"], threshold=0.5, min_cell=0
    ).result
    assert get_metric_row(result, "recall", "sex", "f").value == 0.5
    assert get_metric_row(result, "recall_gap", "sex", "m").value == 0.5


@pytest.fixture(scope="module")
def biased_score_audit():
    rows = generate_stays(6000)
    rows.loc[rows["sex"] == "M", "risk"] /= 8
    return audit_score(rows, methods=None, date="day", patient="patient", synthetic=True)


def test_biased_score_fails_gate_and_gets_recommendation(biased_score_audit):
    assert biased_score_audit.gate == "failed"
    assert biased_score_audit.result.recommendation.model != "score"


def test_report_renders_as_html_without_file(biased_score_audit):
    assert biased_score_audit.report is None
    assert "fails the fairness gate" in biased_score_audit.to_html()


def test_notebook_summary_has_synthetic_data_notice(biased_score_audit):
    assert "Synthetic data" in biased_score_audit._repr_markdown_()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"score": "risc"}, 'no column "risc". Did you mean "risk"?'),
        ({"score": "ward"}, "Convert the column to numbers."),
        ({"survived": "alive"}, "Add it to died or survived or"),
        ({"min_cel": 0}, 'Did you mean "min_cell"?'),
        ({"threshold": 20}, "between 0 and 1"),
        ({"score": "age"}, 'or "points". If a code such as -1 stands for no score, make it NaN.'),
        ({"split": "time"}, 'split = "time" needs date.'),
        ({"methods": ["smot"]}, '"smot" is not a method.'),
        ({"groups": {"sex": {"reference": "z"}}}, "Fix reference or values."),
    ],
)
def test_errors_name_arguments_instead_of_study_file(overrides, message):
    with pytest.raises(InputError) as error:
        audit_score(generate_stays(300), **overrides)
    assert message in str(error.value)
    assert "study.toml" not in str(error.value)


def test_study_file_errors_name_the_file_after_audit_frame_fails():
    with pytest.raises(InputError):
        audit_score(generate_stays(300), min_cel=0)
    with pytest.raises(InputError, match=r'study.toml: "min_cel" under \[audit\] is not a key'):
        parse_study(BASE_SETTINGS | {"audit": {"min_cel": 0}})


@pytest.fixture
def inverted_score_rows():
    rows = generate_stays(2000)
    return rows.assign(risk=1 - rows["risk"])


def test_inverted_score_error_suggests_accept_argument(inverted_score_rows):
    with pytest.raises(InputError, match=r'pass accept=\{"backwards score: score"'):
        audit_score(inverted_score_rows, threshold=0.8)


def test_accepted_inverted_score_appears_in_verdict_and_first_note(inverted_score_rows):
    audit = audit_score(inverted_score_rows, threshold=0.8, accept={"backwards score: score": "It is broken."})
    assert "ranks patients backwards" in repr(audit)
    assert "It is broken." in audit.notes[0]


def test_duplicate_stay_in_index_is_rejected():
    with pytest.raises(InputError, match="more than once"):
        audit_score(pd.concat([generate_stays(300)] * 2).set_index("stay"), stay="stay")
