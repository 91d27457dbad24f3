"""A worker that can guess identifiers must be unable to link them to the rows that it receives."""

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

from icu_fairness.cohort.hashing import hash_rows
from icu_fairness.mitigations.registry import select_methods
from icu_fairness.pipeline import stages
from icu_fairness.pipeline.executors import Executor
from icu_fairness.privacy.model import split_train_test
from icu_fairness.privacy.stay_selection import strip_identifier_hashes
from icu_fairness_support.studies import build_cohort_from_rows, build_study, generate_stays

# `severity` holds the row index, by which a test finds each stay in the cohort.
INDEXED_STAYS = generate_stays(900).assign(severity=np.arange(900.0))


class RecordingExecutor(Executor):
    """Records the serialized arguments of each task."""

    def __init__(self):
        self.payloads = []

    def submit_task(self, task, *arguments):
        self.payloads.append(cloudpickle.dumps(arguments))
        return super().submit_task(task, *arguments)


def sort_in_cohort_order(rows):
    cohort = build_cohort_from_rows(rows, build_study())
    return rows.iloc[cohort.labelled.stays.features["severity"].astype(int)]


@pytest.fixture(scope="module")
def ordered_rows():
    return sort_in_cohort_order(INDEXED_STAYS)


def test_payloads_contain_no_identifier_or_random_draw():
    rows, executor = generate_stays(900), RecordingExecutor()
    rows.loc[:20, "outcome"] = None
    study = build_study(audit={"methods": ["equalized_odds"]})
    cohort = build_cohort_from_rows(rows, study)
    features = stages.encode_features(stages.make_split(cohort, study), study)
    outputs = list(stages.fit_methods(select_methods(study), features, [], study, executor))
    assert stages.compute_cross_fits(outputs, features, study, executor, is_randomized=True)[
        "equalized_odds"
    ].y_pred.any()
    stages.submit_privacy_curve(cohort, study, executor)

    baseline_fit_count = len(executor.payloads) - 3  # the others are the method, its cross-fit and the privacy curve
    assert baseline_fit_count >= 11
    payload = b"".join(executor.payloads)
    assert b"S0-0" not in payload
    assert b"P0-0" not in payload
    draws = np.concatenate([cohort.labelled.stays.random_draw, cohort.pending.random_draw, cohort.patient_random_draw])
    assert not any(draw.tobytes() in payload for draw in draws)


def test_row_order_is_uncorrelated_with_identifier_hash(ordered_rows):
    assert abs(spearmanr(hash_rows(ordered_rows[["patient"]]), np.arange(len(ordered_rows))).statistic) < 0.2


def test_row_order_differs_for_same_identifiers_with_other_values(ordered_rows):
    reordered_rows = sort_in_cohort_order(INDEXED_STAYS.assign(age=INDEXED_STAYS["age"].to_numpy()[::-1]))
    assert abs(spearmanr(np.argsort(ordered_rows.index), np.argsort(reordered_rows.index)).statistic) < 0.2


def test_pending_stays_do_not_change_row_order(ordered_rows):
    rows = pd.concat([INDEXED_STAYS, generate_stays(30, seed=1).assign(outcome=None)], ignore_index=True)
    assert list(sort_in_cohort_order(rows)["stay"]) == list(ordered_rows["stay"])


def test_privacy_curve_payload_has_same_stays_as_release():
    study = build_study()
    cohort = build_cohort_from_rows(INDEXED_STAYS, study)
    release_sets = split_train_test(cohort, study)
    worker_sets = split_train_test(strip_identifier_hashes(cohort, study), study)
    for release_set, worker_set in zip(release_sets, worker_sets, strict=True):
        pd.testing.assert_frame_equal(release_set.stays.features, worker_set.stays.features)
