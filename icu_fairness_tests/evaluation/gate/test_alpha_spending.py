"""Which months count as looks, and which form the recent window."""

import numpy as np
import pandas as pd
import pytest

from icu_fairness.evaluation.gate.alpha_spending import AlphaSpendingSchedule
from icu_fairness_support.reports import audit_stays
from icu_fairness_support.simulations.verdicts import audit_simulated_hospital
from icu_fairness_support.studies import generate_stays

NO_DATES = np.array([], dtype="datetime64[D]")
REGULAR_YEAR = {f"2024-{month:02d}": 300 for month in range(1, 13)}


def build_dates(stay_counts_by_month):
    return np.repeat(np.array(list(stay_counts_by_month), dtype="datetime64[D]"), list(stay_counts_by_month.values()))


@pytest.mark.parametrize(
    "outliers",
    [
        pytest.param({"2042-01": 1, "2052-03": 1, "2205-06": 1}, id="decades later"),
        pytest.param({"2025-06": 2, "2025-07": 1, "2025-11": 3}, id="a year later"),
        pytest.param({"2025-01": 12}, id="partial month"),
        pytest.param({"9999-12": 200, "1900-01": 150}, id="sentinel dates"),
        pytest.param({"2042-03": 300}, id="whole extract"),
    ],
)
@pytest.mark.parametrize("are_pending", [False, True])
def test_outlier_months_do_not_change_window_or_look_count(outliers, are_pending):
    labelled_dates = build_dates(REGULAR_YEAR if are_pending else REGULAR_YEAR | outliers)
    schedule = AlphaSpendingSchedule.from_dates(labelled_dates, build_dates(outliers) if are_pending else NO_DATES)
    assert list(schedule.window_months.astype(str)) == ["2024-10", "2024-11", "2024-12"]
    assert schedule.look_count == 12
    assert not len(schedule.pending_months)


@pytest.mark.parametrize(
    "later_months",
    [
        pytest.param({"2025-01": 60, "2025-02": 60, "2025-03": 60}, id="lower volume"),
        pytest.param({f"2027-{month:02d}": 80 for month in range(1, 5)}, id="after a gap of years"),
    ],
)
def test_window_includes_later_regular_months(later_months):
    schedule = AlphaSpendingSchedule.from_dates(build_dates(REGULAR_YEAR | later_months), NO_DATES)
    assert list(schedule.window_months.astype(str)) == list(later_months)[-3:]


def test_window_excludes_month_with_many_pending_outcomes():
    monitoring = audit_simulated_hospital(
        months=6, change=lambda rows: rows.assign(died=rows["died"].mask(rows.index > 5_200))
    ).monitoring
    assert monitoring.window[-1] == "2020-05"
    assert monitoring.still_pending == ["2020-06"]
    assert monitoring.looks == 5


def test_mistyped_years_do_not_hide_recent_breach():
    rows = generate_stays(12_000)
    rows.loc[(rows["sex"] == "M") & (rows["day"] >= "2024-10-01"), "risk"] /= 6
    expected = audit_stays(rows, date="day").result.monitoring
    rows.loc[[10, 2000, 5000], "day"] = pd.to_datetime(["2042-01-15", "2052-03-02", "2205-06-09"])
    result = audit_stays(rows, date="day").result
    assert result.gate == "failed"
    assert any(row.fails_gate for row in result.monitoring.recent)
    assert result.monitoring.recent == expected.recent
    assert result.monitoring.looks == 12
    assert {row.period for row in result.monitoring.trends} == {row.period for row in expected.trends}
    assert "2042" not in result.model_dump_json(include={"notes": True, "monitoring": {"window", "still_pending"}})


@pytest.mark.parametrize("stay_count", [150, 6000])
def test_dates_shifted_by_up_to_100_years_are_not_outliers(stay_count):
    shifts = pd.to_timedelta(np.random.default_rng(0).integers(0, 36_500, stay_count), unit="D")
    rows = generate_stays(stay_count).assign(day=pd.Timestamp("2100-01-01") + shifts)
    result = audit_stays(rows, date="day").result
    assert result.cohort.stays == stay_count
    assert result.monitoring.window[-1] > "2198"
    assert result.monitoring.trends
    assert not any("mistyped" in note or "months have no stays" in note for note in result.notes)
