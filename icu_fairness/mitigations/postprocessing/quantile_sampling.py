"""Resample the training rows for the libraries that accept no sample weights and keep Python objects per row."""

from typing import NamedTuple

import numpy as np

from icu_fairness.mitigations.base import PredictorInputs
from icu_fairness.types.arrays import BoolArray, FloatArray, IndexArray, to_indices

MAX_ROWS = 50_000
MIN_ROWS_PER_STRATUM = 1_000


class QuantileSample(NamedTuple):
    group_index: IndexArray
    y_true: BoolArray
    risk: FloatArray


def sample_risk_quantiles(
    inputs: PredictorInputs, y_true: BoolArray, non_event_weight: float = 1, event_weight: float = 1
) -> QuantileSample:
    """Return evenly spaced risk quantiles of each stratum (group and outcome), as many as its weighted stay count.

    With both weights 1, these are the input rows. Above MAX_ROWS in total, all strata are subsampled in proportion, but
    none to below MIN_ROWS_PER_STRATUM. That changes a rate by at most 1 / MIN_ROWS_PER_STRATUM.
    """
    stratum_index = 2 * inputs.group_index + y_true
    stay_counts = np.bincount(stratum_index)
    weighted_counts = stay_counts * np.resize([non_event_weight, event_weight], len(stay_counts))
    max_counts = np.maximum(weighted_counts * MAX_ROWS / weighted_counts.sum(), MIN_ROWS_PER_STRATUM)
    sample_sizes = np.ceil(np.minimum(weighted_counts, max_counts)).astype(int)
    risks = []
    for stratum, sample_size in enumerate(sample_sizes):
        if sample_size:
            ranks = (2 * np.arange(sample_size) + 1) * stay_counts[stratum] // (2 * sample_size)
            risks.append(np.sort(inputs.base_risk[to_indices(stratum_index == stratum)])[ranks])
    group_index, outcome = np.divmod(np.repeat(np.arange(len(stay_counts)), sample_sizes), 2)
    return QuantileSample(group_index, outcome == 1, np.concatenate(risks))
