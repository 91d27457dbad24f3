"""Assign each patient to the training set or the test set, and each training patient to a fold."""

import numpy as np

from icu_fairness.cohort.hashing import sort_row_indices
from icu_fairness.errors import InputError
from icu_fairness.study import Study
from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray
from icu_fairness.types.patient_data import Cohort, LabelledStays, Split, Stays

FOLD_COUNT = 5


def split_cohort(cohort: Cohort, study: Study) -> Split:
    """Split the labelled stays by time or by each patient's stable random draw, as `study.audit.split` says."""
    stays = cohort.labelled.stays
    if study.audit.split == "time":
        is_train, is_test = _split_by_time(stays, study.audit.test_share)
    else:
        is_test = cohort.patient_random_draw[stays.patient_index] < study.audit.test_share
        is_train = ~is_test
    train = cohort.labelled.select_rows(is_train)
    folds = _assign_stratified_folds(train, cohort.patient_random_draw)
    return Split(train, cohort.labelled.select_rows(is_test), folds, is_train, is_test)


def _split_by_time(stays: Stays, test_share: float) -> tuple[BoolArray, BoolArray]:
    """Return the train and test masks, cut at one day. Undated stays, and training patients' later stays, are in
    neither.
    """
    days = np.sort(stays.day[~np.isnat(stays.day)])
    if not len(days):
        raise InputError('split = "time" needs dates, but cohort.date is empty for every stay. Check that column.')
    first_test_day = days[int(len(days) * (1 - test_share))]
    is_train = stays.day < first_test_day
    return is_train, (stays.day >= first_test_day) & ~np.isin(stays.patient_index, stays.patient_index[is_train])


def _assign_stratified_folds(train: LabelledStays, patient_draw: FloatArray) -> IndexArray:
    """Return each stay's fold. Patients are assigned round-robin, those with an event first, to balance the events."""
    is_first_stay = np.diff(train.stays.patient_index, prepend=-1) != 0
    patient_of_stay = is_first_stay.cumsum() - 1
    draw = patient_draw[train.stays.patient_index[is_first_stay]]
    order = sort_row_indices(has_no_event=np.bincount(patient_of_stay, train.y_true) == 0, draw=draw)
    fold_of_patient: IndexArray = np.empty(len(order), dtype=np.int8)
    fold_of_patient[order] = np.arange(len(order)) % FOLD_COUNT
    return fold_of_patient[patient_of_stay]
