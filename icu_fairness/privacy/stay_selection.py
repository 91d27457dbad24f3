"""Select the private model's training stays. A patient's split and stay depend on that patient's data only."""

from dataclasses import replace

import numpy as np
import pandas as pd

from icu_fairness.study import Study
from icu_fairness.types.arrays import BoolArray, IndexArray
from icu_fairness.types.patient_data import Cohort, Stays


def get_test_mask(cohort: Cohort, study: Study) -> BoolArray:
    """Return the mask of the labelled stays whose patient is in the test set."""
    return cohort.patient_random_draw[cohort.labelled.stays.patient_index] < study.audit.test_share


def select_stay_per_patient(stays: Stays) -> IndexArray:
    """Return the index of each patient's stay with the lowest `random_draw`."""
    return pd.Series(stays.random_draw).groupby(stays.patient_index).idxmin().to_numpy()


def strip_identifier_hashes(cohort: Cohort, study: Study) -> Cohort:
    """Return `cohort` without pending stays, and with each random draw reduced to a 0 or 1 that selects the same stays.

    A full draw is a hash of an identifier, which a worker process could invert by enumerating identifiers.
    """
    stays, empty_mask = cohort.labelled.stays, np.zeros(len(cohort.pending), dtype=bool)
    is_unselected = np.ones(len(stays))
    is_unselected[select_stay_per_patient(stays)] = 0
    return replace(
        cohort,
        labelled=replace(cohort.labelled, stays=replace(stays, random_draw=is_unselected)),
        pending=cohort.pending.select_rows(empty_mask),
        pending_ids=pd.DataFrame(),
        banded_values=pd.DataFrame(),
        patient_random_draw=(cohort.patient_random_draw >= study.audit.test_share).astype(float),
    )
