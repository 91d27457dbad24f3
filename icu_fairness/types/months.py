"""Determine the months that the cohort covers, so that a mistyped year is not taken for the newest month."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

DateArray = NDArray[np.datetime64]

_SPARSE_MONTH_SHARE = 0.25  # of a typical month's stay count
_MAX_SPARSE_MONTH_STAYS = 50
_MAX_GAP_MONTHS = 12
_MAX_OUTLIER_RUN_MONTHS, _MAX_OUTLIER_RUN_SHARE = 3, 0.1
_MAX_EXCLUDED_SHARE = 0.2


def truncate_to_months(days: DateArray) -> DateArray:
    return days.astype("datetime64[M]", copy=False)


def find_regular_months(days: DateArray) -> DateArray:
    """Return the sorted months of `days`, without sparse months and short runs of months far from all others.

    Each of the two filters applies only if it excludes at most `_MAX_EXCLUDED_SHARE` of the stays.
    """
    stay_months = truncate_to_months(days[~np.isnat(days)])
    counts_by_month = pd.Series(stay_months.view(np.int64)).value_counts().sort_index()
    months, stay_counts = counts_by_month.index.to_numpy(), counts_by_month.to_numpy()
    if not len(months):
        return truncate_to_months(days[:0])
    # The median is weighted by stay count, so that many sparse months do not lower it.
    typical_count = np.quantile(stay_counts, 0.5, weights=stay_counts, method="inverted_cdf")
    is_dense = stay_counts >= min(_SPARSE_MONTH_SHARE * typical_count, _MAX_SPARSE_MONTH_STAYS)
    if _is_within_exclusion_limit(stay_counts[~is_dense], stay_counts):
        months, stay_counts = months[is_dense], stay_counts[is_dense]
    run_index = np.cumsum(np.diff(months, prepend=months[0]) > _MAX_GAP_MONTHS)
    is_short_run = np.bincount(run_index) <= _MAX_OUTLIER_RUN_MONTHS
    is_small_run = np.bincount(run_index, stay_counts) <= _MAX_OUTLIER_RUN_SHARE * stay_counts.sum()
    is_outlier = (is_short_run & is_small_run)[run_index]
    # Where each patient's dates are shifted by years, as in MIMIC, a small data set has only short runs.
    if _is_within_exclusion_limit(stay_counts[is_outlier], stay_counts):
        months = months[~is_outlier]
    return months.astype("datetime64[M]")


def _is_within_exclusion_limit(excluded_counts: NDArray[np.int64], stay_counts: NDArray[np.int64]) -> bool:
    return excluded_counts.sum() <= _MAX_EXCLUDED_SHARE * stay_counts.sum()
