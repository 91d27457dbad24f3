"""A broken feed in the latest weeks keeps the gate from passing, and raises an alert before any outcome is known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from icu_fairness.evaluation.gate.score_feed import find_feed_faults
from icu_fairness.pipeline.alerts.messages import build_breach_alert
from icu_fairness.types.messages import Code
from icu_fairness_support.audits import audit_without_dagster
from icu_fairness_support.simulations.gate_cases import HOSPITAL
from icu_fairness_support.studies import SCORE_ONLY, StudyDirectory, generate_stays


def find_faults(rows):
    """Return the weeks of each fault of all stays, by code, or the group and the code of a group's fault."""
    months, groups = np.arange("2020-01", "2022-01", dtype="datetime64[M]"), rows[["sex", "race"]].astype("category")
    faults = find_feed_faults(rows["day"].to_numpy(), rows["score"].to_numpy(), 0.2, groups, months, 11)
    return dict(
        (fault.parameters["group"].parameters["group"], fault.parameters["fault"].code)
        if fault.code == Code.IN_GROUP
        else (fault.code, fault.parameters["weeks"])
        for fault in faults
    )


@pytest.fixture(scope="module")
def rows():
    return HOSPITAL.generate_stays(24_000, np.random.default_rng(0), 24)


@pytest.mark.parametrize(
    ("first_day", "break_scores", "expected"),
    [
        ("2021-12-24", lambda scores: np.nan, {Code.FEED_LACKS_SCORES: 1}),
        ("2021-12-01", lambda scores: np.nan, {Code.FEED_LACKS_SCORES: 4}),
        ("2021-12-01", lambda scores: 0.0, {Code.FEED_FLAG_RATE_MOVED: 4, Code.FEED_SCORES_MOVED: 4}),
        ("2021-12-01", lambda scores: scores.clip(upper=0.19), {Code.FEED_FLAG_RATE_MOVED: 4}),
        ("2021-12-01", lambda scores: scores.clip(lower=0.1), {Code.FEED_SCORES_MOVED: 4}),
    ],
    ids=["dead for a week", "dead for a month", "zeros", "capped", "floored"],
)
def test_broken_feed_is_found(rows, first_day, break_scores, expected):
    assert find_faults(rows.assign(score=rows["score"].mask(rows["day"] >= first_day, break_scores))) == expected


def test_feed_that_is_dead_for_one_group_names_it(rows):
    is_dead = (rows["day"] >= "2021-12-01") & (rows["race"] == "c")
    assert find_faults(rows.assign(score=rows["score"].mask(is_dead))) == {"c": Code.FEED_LACKS_SCORES}


@pytest.mark.parametrize(("stay_count", "is_named"), [(10, False), (11, True)])
def test_group_with_few_recent_stays_is_not_named(rows, stay_count, is_named):
    is_recent = (rows["day"] >= "2021-11-25") & (rows["race"] == "c")
    rows = rows.drop(rows.index[is_recent][:-stay_count])
    assert ("c" in find_faults(rows.assign(score=rows["score"].mask(is_recent, 0.99)))) == is_named


def add_future_stays(rows, score):
    """Add 100 bookings over the next 40 days, and 30 stays with a mistyped year."""
    days = np.append(np.datetime64("2022-01-01") + np.arange(100) % 40, np.full(30, np.datetime64("2031-01-01")))
    return pd.concat([rows, rows[:130].assign(day=days.astype("datetime64[s]"), score=score)], ignore_index=True)


def test_future_stays_do_not_hide_dead_feed(rows):
    rows = rows.assign(score=rows["score"].mask(rows["day"] >= "2021-12-18"))
    assert Code.FEED_LACKS_SCORES in find_faults(add_future_stays(rows, 0.1))


def test_unscored_future_stays_are_no_fault(rows):
    assert find_faults(add_future_stays(rows, np.nan)) == {}


@pytest.mark.parametrize("stay_count", [500, 5_000, 50_000])
def test_seasons_and_drift_are_no_fault(stay_count):
    hospital = replace(HOSPITAL, season_amplitude=0.3, drift=0.4, missing_score_share=0.2)
    assert find_faults(hospital.generate_stays(stay_count, np.random.default_rng(0), 24)) == {}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The audits of a healthy feed, and of two deliveries of pending stays that have no score."""
    study_directory = StudyDirectory(tmp_path_factory.mktemp("feed") / "study")
    study_directory.update_settings(**SCORE_ONLY).update_settings(cohort={"date": "day"}, groups={"age": None})
    deliveries = [generate_stays(9_000)] + [
        generate_stays(150, seed).assign(day=day, risk=None, outcome=None)
        for seed, day in ((1, "2025-01-03"), (2, "2025-01-06"))
    ]
    results = []
    for index, delivery in enumerate(deliveries):
        study_directory.write_extract(str(index), delivery)
        results.append(audit_without_dagster(study_directory.path).result)
    return results


def test_dead_feed_ends_pass(results):
    assert [result.gate for result in results] == ["passed", "undecided", "undecided"]


def test_dead_feed_raises_one_alert(results):
    alerts = [build_breach_alert(result, []) for result in results]
    assert [bool(alert) for alert in alerts] == [False, True, False]
    assert alerts[1].text.endswith("In the latest week, far fewer stays have a score than usual.")
