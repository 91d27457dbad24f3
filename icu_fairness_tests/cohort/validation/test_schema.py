"""The cohort's schema (schema.py), and the errors for rows that violate it (schema_checks.py)."""

import numpy as np
import pandas as pd
import pytest

from icu_fairness import InputError
from icu_fairness.cohort.validation.schema import build_cohort_schema, cast_to_schema_types
from icu_fairness.errors import flatten_errors
from icu_fairness_support.studies import SCORE_ONLY, build_cohort_from_rows, build_study, generate_stays

STUDY = build_study(cohort={"date": "day"}, scores={"vendor": {"column": "risk", "threshold": 0.2}})


def test_schema_declares_types_required_columns_uniqueness_and_ranges():
    columns = build_cohort_schema(STUDY).columns
    assert set(columns) == set(generate_stays(1))
    assert all(column.required for column in columns.values())
    assert [name for name, column in columns.items() if column.unique or not column.nullable] == ["stay"]
    assert [str(columns[name].dtype) for name in ("age", "risk", "day")] == ["float64", "float64", "datetime64[ns]"]
    assert columns["risk"].checks[0].error == "in_range(0, 1)"
    assert columns["outcome"].checks[0].statistics["allowed_values"] == ["death", "home"]


@pytest.mark.parametrize(
    "conversion",
    [
        {"age": lambda rows: rows["age"].astype("Int32").mask(rows.index == 0)},
        {"risk": lambda rows: rows["risk"].astype("float32")},
        {"day": lambda rows: rows["day"].astype("datetime64[s]")},
        {"day": lambda rows: rows["day"].dt.tz_localize("America/Sao_Paulo")},
        {"day": lambda rows: rows["day"].mask(rows.index == 0, pd.Timestamp("9999-12-31"))},
    ],
    ids=["nullable integer", "float32", "seconds", "time zone", "year 9999"],
)
def test_schema_accepts_each_numeric_and_date_type(conversion):
    rows = cast_to_schema_types(generate_stays(100).assign(**conversion), STUDY)
    assert len(build_cohort_schema(STUDY).validate(rows)) == 100


def test_each_violation_is_reported_once_with_its_rows():
    rows = generate_stays(600)
    rows.loc[[1, 2], "stay"], rows.loc[[4, 5], "stay"] = None, "zqtwice"
    rows.loc[7, "risk"], rows.loc[8, "severity"], rows.loc[9, "outcome"] = 1.5, np.inf, "zqleft"
    with pytest.raises(InputError) as raised:
        build_cohort_from_rows(rows.assign(day="zqsoon"), STUDY)
    violations = [
        (error.check_name, None if error.rows is None else list(error.rows.index))
        for error in flatten_errors(raised.value)
    ]
    assert violations[:3] == [("columns_present", None), ("one_row_a_stay", [1, 2]), ("one_row_a_stay", [4, 5])]
    assert sorted(violations[3:]) == [("values_valid", [7]), ("values_valid", [8]), ("values_valid", [9])]
    assert "zq" not in str(raised.value)
    assert "outside 0 to 1." in str(raised.value)


def test_duration_is_rejected_as_feature_and_as_date():
    rows = generate_stays(300).assign(ward=pd.Timedelta(days=1), day=pd.Timedelta(days=1))
    with pytest.raises(InputError, match=r'(?s)"ward" is a date or a duration.*"day", which is not a date'):
        build_cohort_from_rows(rows, STUDY)


def test_undeclared_outcome_is_rejected_and_is_not_quoted():
    rows = generate_stays(600)
    rows.loc[[3, 4], "outcome"] = "Went to Mrs Secret"
    with pytest.raises(InputError, match=r"2 of the cohort's rows.*does not list") as error:
        build_cohort_from_rows(rows, build_study())
    assert "secret" not in str(error.value).lower()
    assert list(error.value.rows["stay"]) == list(rows["stay"][[3, 4]])


def test_fractional_outcome_is_rejected_rather_than_rounded():
    rows = generate_stays(600).assign(outcome=[0.9] + [0.0, 1.0] * 299 + [0.0])
    with pytest.raises(InputError, match="1 of the cohort's rows"):
        build_cohort_from_rows(rows, build_study(cohort={"positive": [1], "negative": [0]}))


@pytest.mark.parametrize(
    ("settings", "values", "expected_message"),
    [
        (SCORE_ONLY, {"risk": 12.0}, "outside 0 to 1"),
        (SCORE_ONLY, {"risk": np.nan}, "No stay with a known outcome"),
        ({"scores": {"s": {"column": "risk", "threshold": 20, "scale": "percent"}}}, {}, "never above 1"),
        ({}, {"age": "old"}, "is not a number, but groups.age has bands"),
        ({"cohort": {"features": ["day"]}}, {}, "is a date"),
    ],
)
def test_invalid_column_is_rejected(settings, values, expected_message):
    with pytest.raises(InputError, match=expected_message):
        build_cohort_from_rows(generate_stays(600).assign(**values), build_study(**settings))
