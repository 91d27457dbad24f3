"""A unit change between extracts blocks the audit until the study accepts it."""

import numpy as np
import pandas as pd
import pytest

from icu_fairness import InputError
from icu_fairness_support.sample_data import generate_monthly_extracts
from icu_fairness_support.studies import load_cohort_from_files


def scale_second_half(values, factor):
    return values.where(np.arange(len(values)) < len(values) // 2, values * factor)


UNIT_CHANGES = {
    "kilograms to pounds": ("weight", lambda values: values * 2.2),
    "skewed column times 10": ("crp", lambda values: values * 10),
    "celsius to fahrenheit": ("temperature", lambda values: values * 1.8 + 32),
    "years to months": ("age", lambda values: values * 12),
    "score divided by 100": ("risk", lambda values: values / 100),
    "score inverted": ("risk", lambda values: 1 - values),
    "second half of the file": ("weight", lambda values: scale_second_half(values, 1000)),
}


@pytest.mark.parametrize(("column", "convert"), UNIT_CHANGES.values(), ids=UNIT_CHANGES)
def test_unit_change_blocks_until_accepted(monthly_study, assert_blocked_until_accepted, column, convert):
    rows = generate_monthly_extracts()["2024-04"]
    monthly_study.write_extract("2024-04", rows.assign(**{column: convert(rows[column])}))
    assert_blocked_until_accepted(monthly_study, "extracts/stays_2024-04.csv", f'"{column}"')


def test_accept_key_of_another_extract_does_not_accept_unit_change(monthly_study):
    monthly_study.update_settings(accept={"unit change: weight in 2024-03": "The children's unit."})
    rows = generate_monthly_extracts()["2024-04"]
    monthly_study.write_extract("2024-04", rows.assign(weight=rows["weight"] * 1000))
    with pytest.raises(InputError, match='"unit change: weight in 2024-04"'):
        load_cohort_from_files(monthly_study.path)


def test_unit_change_is_detected_in_extract_of_nine_rows(monthly_study):
    rows = generate_monthly_extracts(5)["2024-05"][:9]
    monthly_study.write_extract("2024-05", rows.assign(weight=rows["weight"] * 1000))
    with pytest.raises(InputError, match='"unit change: weight in 2024-05"'):
        load_cohort_from_files(monthly_study.path)


def test_unit_change_that_begins_inside_an_extract_is_detected_in_the_next(
    monthly_study, assert_blocked_until_accepted
):
    extracts = generate_monthly_extracts(5)
    april, may = extracts["2024-04"], extracts["2024-05"]
    monthly_study.write_extract("2024-04", april.assign(weight=scale_second_half(april["weight"], 2.2)))
    monthly_study.write_extract("2024-05", may.assign(weight=may["weight"] * 2.2))
    assert_blocked_until_accepted(monthly_study, "stays_2024-05.csv", '"weight"')


@pytest.mark.parametrize(
    ("settings", "is_snapshot"),
    [
        ({"cohort": {"stay": None, "patient": None}, "tables": {"stays": {"key": None}}}, False),
        ({"cohort": {"sql": "select distinct * from stays"}}, False),
        ({"cohort": {"date": "day"}, "tables": {"stays": {"snapshot": True}}}, True),
    ],
    ids=["by rowid", "by stay", "by month"],
)
def test_unit_change_is_detected_with_each_kind_of_provenance(
    monthly_study, assert_blocked_until_accepted, settings, is_snapshot
):
    extracts = generate_monthly_extracts()
    extracts["2024-04"]["weight"] *= 2.2
    monthly_study.update_settings(**settings)
    monthly_study.write_extract("2024-04", pd.concat(extracts.values()) if is_snapshot else extracts["2024-04"])
    assert_blocked_until_accepted(monthly_study, "stays_2024-04.csv", '"unit change: weight in 2024-04"')


def test_alternating_unit_is_reported_at_its_first_change(monthly_study, assert_blocked_until_accepted):
    for extract, rows in generate_monthly_extracts(6).items():
        factor = 1 if int(extract[-1]) % 2 else 2.2
        monthly_study.write_extract(extract, rows.assign(weight=rows["weight"] * factor))
    assert_blocked_until_accepted(monthly_study, '"unit change: weight in 2024-02"')


def test_unit_change_that_the_sql_converts_gives_no_note(monthly_study):
    rows = generate_monthly_extracts()["2024-04"]
    monthly_study.write_extract("2024-04", rows.assign(weight=rows["weight"] * 2.2))
    sql = "select * replace (if(day >= '2024-04-01', weight / 2.2, weight) as weight) from stays"
    cohort, _ = load_cohort_from_files(monthly_study.update_settings(cohort={"sql": sql}).path)
    assert not cohort.notes
