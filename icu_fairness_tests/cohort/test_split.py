import itertools

import numpy as np
import pandas as pd
import pytest

from icu_fairness.cohort.split import FOLD_COUNT, split_cohort
from icu_fairness_support.studies import build_cohort_from_rows, build_study, generate_stays


def split_rows(rows, study):
    return split_cohort(build_cohort_from_rows(rows, study), study)


@pytest.mark.parametrize(
    "cohort_settings",
    [{}, {"patient": None}, {"stay": None, "patient": None}],
    ids=["by patient", "by stay", "by values"],
)
def test_split_is_stable_when_stays_are_added_and_outcomes_change(cohort_settings):
    rows, study = generate_stays(4000).assign(severity=np.arange(4000.0)), build_study(cohort=cohort_settings)
    before = split_rows(rows[:3000], study)
    after = split_rows(rows.assign(outcome=rows["outcome"].to_numpy()[::-1]), study)
    assert set(before.test.stays.features["severity"]) <= set(after.test.stays.features["severity"])
    assert set(before.train.stays.features["severity"]) <= set(after.train.stays.features["severity"])
    assert len(after.test.y_true) / 4000 == pytest.approx(0.3, abs=0.03)


@pytest.fixture(scope="module")
def split():
    return split_rows(generate_stays(3000), build_study())


def test_train_and_test_sets_share_no_patient(split):
    assert not set(split.train.stays.patient_index) & set(split.test.stays.patient_index)


def test_each_patient_is_in_one_fold(split):
    assert pd.Series(split.fold).groupby(split.train.stays.patient_index).nunique().max() == 1


def test_folds_have_balanced_event_counts(split):
    assert np.ptp(np.bincount(split.fold, split.train.y_true)) < 0.2 * split.train.y_true.sum() / FOLD_COUNT


def test_time_split_trains_on_earlier_stays_and_shares_no_patient():
    split = split_rows(generate_stays(3000), build_study(cohort={"date": "day"}, audit={"split": "time"}))
    assert split.train.stays.day.max() < split.test.stays.day.min()
    assert not set(split.train.stays.patient_index) & set(split.test.stays.patient_index)


def count_test_stays(rows):
    """Return the test set's stays by severity and outcome, for a study with no identifier and few distinct rows."""
    study = build_study(cohort={"stay": None, "patient": None, "features": ["severity"]})
    test = split_rows(rows, study).test
    return pd.Series(test.y_true).groupby([test.stays.features["severity"].to_numpy(), test.y_true]).size()


@pytest.fixture(scope="module")
def coarse_rows():
    return generate_stays(6000).assign(severity=np.arange(6000.0) % 3, age=70)


def test_stays_with_equal_values_are_on_both_sides(coarse_rows):
    shares = count_test_stays(coarse_rows).groupby(level=0).sum() / 2000
    assert list(shares) == pytest.approx([0.3] * 3, abs=0.04)


def test_split_of_equal_stays_ignores_row_order(coarse_rows):
    assert count_test_stays(coarse_rows).equals(count_test_stays(coarse_rows[::-1]))


def test_one_more_equal_stay_changes_split_by_at_most_one_stay(coarse_rows):
    counts = [count_test_stays(coarse_rows[:row_count]) for row_count in range(600, 612)]
    assert {(after - before).abs().sum() for before, after in itertools.pairwise(counts)} == {0, 1}
