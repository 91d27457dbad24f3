import pytest

from icu_fairness import InputError
from icu_fairness.cohort.query import find_query_dependencies
from icu_fairness_support.studies import build_study, load_cohort_from_files


@pytest.mark.parametrize(
    "sql",
    [
        "select distinct * from stays",
        "with recent as (select * from stays) select * from recent -- all of them",
        "select * from stays union all select * from stays where false",
        "select * from stays qualify row_number() over (partition by stay) = 1 order by age",
        "select stay, patient, age, sex, ward, outcome, max(severity) as severity from stays group by all",
        "select stay, patient, age, sex, ward, outcome, max(severity) as severity from stays group by 1, 2, 3, 4, 5, 6",
    ],
    ids=["distinct", "cte", "union", "qualify", "group by all", "group by position"],
)
def test_each_form_of_select_returns_all_stays(study_directory, sql):
    cohort, _ = load_cohort_from_files(study_directory.update_settings(cohort={"sql": sql, "stay": None}).path)
    assert cohort.attrition.rows == 1200


@pytest.mark.parametrize(
    ("sql", "expected_message"),
    [
        ("selec * from stays", "must be one SELECT"),
        ("drop table stays", "must be one SELECT"),
        ("select * from stay", "is not valid for the tables"),
        ("select * exclude (ward) from stays", 'no column "ward", which cohort.features'),
        ("select * replace (patient::int as patient) from stays", "cannot convert"),
        ("select * from read_csv('study.toml')", "is not valid for the tables"),
        ("select * from stays where outcome = 'home'", "no deaths"),
        ("select * from stays where false", "no deaths"),
    ],
)
def test_invalid_sql_error_names_cause_and_no_patient_value(study_directory, sql, expected_message):
    with pytest.raises(InputError, match=expected_message) as error:
        load_cohort_from_files(study_directory.update_settings(cohort={"sql": sql}).path)
    assert "P0-" not in str(error.value)


@pytest.mark.parametrize(
    ("sql", "expected_tables"),
    [
        ("select s.*, value as other, age * 2 as x from stays s left join icu using (stay)", ["stays"]),
        ("select s.*, value + 1 as x from stays s left join icu using (stay)", ["stays", "icu"]),
        ("select s.*, icu.stay is not null as x from stays s left join icu on s.stay = icu.stay", ["stays", "icu"]),
        ("from stays left join (select stay, count(*) as x from icu group by 1) using (stay)", ["stays", "icu"]),
    ],
)
def test_table_is_dependency_only_if_an_output_is_computed_from_it(sql, expected_tables):
    study = build_study(tables={"icu": {"files": "icu"}}, cohort={"sql": sql})
    columns_by_table = {"stays": ["stay", "age"], "icu": ["stay", "value"]}
    assert find_query_dependencies({"stay", "x"}, columns_by_table, study).tables == expected_tables
