"""Ordinary variation between extracts is neither a unit change nor a recoding."""

import pandas as pd
import pytest

from icu_fairness_support.sample_data import generate_monthly_extracts
from icu_fairness_support.simulations.drift import check_drifting_hospital
from icu_fairness_support.studies import load_cohort_from_files


def test_time_dependent_columns_and_extract_of_late_deaths_do_not_block(monthly_study):
    extracts = generate_monthly_extracts(6)
    for extract, rows in extracts.items():
        weeks = [f"{extract} week {number % 4}" for number in range(len(rows))]
        monthly_study.write_extract(extract, rows.assign(site=extract, week=weeks, surgeon=rows["patient"].str[-3:]))
    all_rows = pd.concat(monthly_study.read_extract(extract) for extract in extracts)
    monthly_study.write_extract("2024-07", all_rows.query("outcome == 'death'"))
    sql = "select *, month(day) as month, stay::int + 600 as count from stays"
    monthly_study.update_settings(
        cohort={"sql": sql, "features": ["month", "count", "week", "surgeon"]}, groups={"site": {"column": "site"}}
    )
    cohort, _ = load_cohort_from_files(monthly_study.path)
    assert cohort.attrition.rows == 1800


# Seeds 1162 and 2185 give very small hospitals, in which the labels of `surgeon` are gradually replaced.
@pytest.mark.parametrize("seed", [0, 1, 2, 1162, 2185])
def test_seasonality_and_case_mix_drift_do_not_block(tmp_path, seed):
    errors, _ = check_drifting_hospital(seed, tmp_path, max_stay_count=3_000)
    assert not errors
