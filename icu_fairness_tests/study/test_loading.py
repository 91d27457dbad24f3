import pytest

from icu_fairness import InputError
from icu_fairness.mitigations.registry import select_methods
from icu_fairness.study import load_study
from icu_fairness_support.public_data import REPOSITORY_ROOT
from icu_fairness_support.studies import SCORE_ONLY, StudyDirectory, build_study


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cohort": {"featurs": ["age"]}}, '"featurs" under [cohort] is not a key. Did you mean "features"?'),
        (
            {"tables": {"stays": {"number": ["age"]}}},
            '"number" under [tables.stays] is not a key. Did you mean "numbers"?',
        ),
        ({"privacy": {"budget": 1, "bound": {}}}, 'Did you mean "bounds"?'),
        ({"audits": {"seed": 1}}, '"audits" at the top is not a key. Did you mean "audit"?'),
        ({"cohort": {"outcome": None}}, '"outcome" is missing under [cohort]'),
        ({"audit": {"threshold": 5}}, 'audit.threshold: write "f2", or a number between 0 and 1'),
        ({"audit": {"mitigate": "sexx"}}, 'Did you mean "sex"?'),
        ({"audit": {"methods": ["reweighting"]}}, 'Did you mean "reweighing"?'),
        ({"audit": {"model": "reject_option"}}, "gives no risks"),
        ({"audit": {"threshold": 0.3, "alert_rate": 0.1}}, "not both"),
        ({"audit": {"split": "time"}}, "needs date"),
        ({"cohort": {"features": ["age", "outcome"]}}, "is the outcome column"),
        ({"cohort": {"negative": ["Death"]}}, "both died and survived"),
        ({"cohort": {"event": "sepsis", "negative": ["Death"]}}, "both positive and negative"),
        ({"cohort": {"died": ["dead"]}}, "positive and died are the same key"),
        ({"cohort": {"positive": None}}, '"positive" (for death, "died") is missing under [cohort]'),
        ({"cohort": {"event": {"name": "fall", "plurals": "falls"}}}, 'Did you mean "plural"?'),
        ({"report": {"language": "fr"}}, "'en' or 'pt-BR'"),
        ({"decisions": {"date": "2027-01-15", "by": "Us", "text": "Go."}}, "in double brackets"),
        ({"decisions": [{"date": "15/01/2027", "by": "Us", "text": "Go."}]}, "as in 2027-01-15"),
        ({"decisions": [{"date": "2027-01-15", "by": "Us", "text": "Go.", "review": 1}]}, 'Did you mean "review_by"?'),
        ({"decisions": [{"date": "2027-01-15", "by": "Us", "text": "Go.", "review_by": "2026-01-15"}]}, "before its"),
        ({"groups": {"age": {"bands": [75, 60]}}}, "bands must be strictly increasing"),
        ({"tables": {"stays": {"files": "stays_*.csv"}}}, "no wildcard"),
        ({"scores": {"vendor": {"column": "risk", "threshold": 20}}}, 'scale = "percent"'),
        ({"scores": {"smote": {"column": "risk", "threshold": 0.2}}}, "name of a method"),
        ({"schedule": {"timezone": "Mars"}}, "write a zone"),
        ({"tolerances": {"disparate_impact": [1.1, 1.2]}}, "either side of 1"),
    ],
)
def test_invalid_setting_error_gives_key_and_fix(tmp_path, change, message):
    study_directory = StudyDirectory(tmp_path).update_settings(**change)
    with pytest.raises(InputError) as raised:
        select_methods(load_study(study_directory.path))
    assert message in str(raised.value)


def test_toml_syntax_error_gives_line(tmp_path):
    (tmp_path / "study.toml").write_text('name = "x"\n[cohort\n')
    with pytest.raises(InputError, match="line 2"):
        load_study(tmp_path)


def test_band_edges_give_group_names():
    assert build_study().groups["age"].declared_groups == ["<60", "60-74", "75+"]


def test_band_of_width_one_is_not_labelled_as_range():
    assert build_study(groups={"age": {"bands": [1, 2, 5]}}).groups["age"].declared_groups == [
        "<1",
        "1 to <2",
        "2-4",
        "5+",
    ]


def test_score_only_study_defaults_to_postprocessing_methods():
    methods = select_methods(build_study(**SCORE_ONLY, audit={"methods": None}))
    assert {method.stage for method in methods} == {"post"}


@pytest.mark.parametrize("path", sorted((REPOSITORY_ROOT / "data").iterdir()), ids=lambda path: path.name)
def test_shipped_study_is_valid_and_credited(path):
    study = load_study(path)
    assert study.synthetic or study.credit


def test_shipped_demo_study_equals_packaged_copy():
    packaged_text = (REPOSITORY_ROOT / "icu_fairness/commands/demo.toml").read_text()
    assert (REPOSITORY_ROOT / "data/demo/study.toml").read_text() == packaged_text


@pytest.mark.parametrize(
    "changes",
    [{"name": "a\x1b[2J"}, {"groups": {"sex\u202e": {"column": "sex"}}}, {"cohort": {"features": ["a\x07ge"]}}],
)
def test_control_character_is_rejected(changes):
    with pytest.raises(ValueError, match="it has the control character U"):
        build_study(**changes)
