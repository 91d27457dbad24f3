"""Groups and features are named in plain words, and with the study's own labels."""

import numpy as np
import pytest
from pydantic import ValidationError

from icu_fairness.report.narrative.patients import describe_patients, list_patients
from icu_fairness.report.result_view import ResultView
from icu_fairness.types.messages import Code, make_message
from icu_fairness_support.simulations.gate_cases import HOSPITAL, audit_to_result

CROSS = " \N{MULTIPLICATION SIGN} "


def build_view(sex_labels=("female", "male"), **sections):
    rows = HOSPITAL.generate_stays(300, np.random.default_rng(0), 1).assign(rconsc=["U", "F", "D"] * 100)
    rows["sex"] = np.where(rows["sex"] == "female", *sex_labels)
    rows.loc[::10, "race"] = None
    settings = {"groups": {"sex": {"reference": sex_labels[0]}}, "cohort": {"date": None, "features": ["rconsc"]}}
    return ResultView(audit_to_result(rows, HOSPITAL.build_study(**settings, **sections)))


@pytest.fixture(scope="module")
def view():
    return build_view()


@pytest.fixture(scope="module")
def labelled_view():
    labels = {
        "RCONSC": {"label": "consciousness", "codes": {"U": "unconscious"}},
        "race": {"label": "ethnic group", "codes": {"B": "Black"}},
    }
    return build_view(("M", "H"), report={"labels": labels})


@pytest.mark.parametrize(
    ("attribute", "group", "expected"),
    [
        ("all", "all", "patients on average"),
        ("sex", "male", "men"),
        ("age", "<60", "patients aged under 60"),
        ("age", "60-74", "patients aged 60 to 74"),
        ("race", "b", "patients whose race is b"),
        ("race", "unknown", "patients whose race is not recorded"),
        (f"sex{CROSS}age", "female, 75+", "women aged 75 or over"),
        (f"age{CROSS}race", "<60, a", "patients aged under 60 whose race is a"),
    ],
)
def test_group_is_described(view, attribute, group, expected):
    assert describe_patients(view, attribute, group) == expected


def test_separate_groups_do_not_read_as_one(view):
    assert list_patients(view, [("sex", "male"), ("age", "75+")]) == "men, and also patients aged 75 or over"


def test_long_list_counts_omitted_groups(view):
    groups = [("sex", "male"), *(("race", race) for race in "abc"), ("age", "75+")]
    assert list_patients(view, groups).endswith("patients whose race is b, and also 2 more groups")


def test_letter_m_is_not_taken_for_men_without_letter_f(labelled_view):
    assert describe_patients(labelled_view, "sex", "m") == "patients whose sex is M"


def test_labels_apply_to_group(labelled_view):
    assert describe_patients(labelled_view, "race", "b") == "patients whose ethnic group is Black"


def test_labels_apply_to_subgroup_condition(labelled_view):
    condition = make_message(Code.FEATURE_HAS_LABEL, feature="rconsc", label="U")
    assert labelled_view.render_message(condition) == 'consciousness "unconscious"'


def test_warning_keeps_column_name(labelled_view):
    assert '"rconsc"' in labelled_view.render_message(make_message(Code.ALWAYS_EMPTY, feature="rconsc"))


def test_label_of_unknown_column_is_rejected():
    with pytest.raises(ValidationError, match=r'\[report.labels\] names "rase".*"race"'):
        HOSPITAL.build_study(report={"labels": {"rase": {"label": "ethnic group"}}})
